//! Talks to Redis, for every job library that keeps its jobs there.
//!
//! - `server` finds the masters behind a URL: one server, a cluster, or the master that Sentinels name.
//! - `connections` holds a connection to each master, and sends commands.
//! - `reply` reads the answers, and `errors` words the failures.
//! - `search` walks through the keys, and `eviction` is the audit of the server itself.

mod connections;
mod errors;
mod eviction;
mod reply;
mod search;
mod server;

pub use connections::{Connections, Master, command, concurrently};
pub use errors::{explain, refused_command};
pub use eviction::check_eviction;
pub use reply::ReplyExt;
pub use search::KeyWalk;
pub use server::{RedisServer, Topology};
