//! The BullMQ source, against real Redis servers and real workers.

mod harness;
mod rig;

pub use harness::{App, Redis, VERSIONS};
pub use rig::BullRig;
