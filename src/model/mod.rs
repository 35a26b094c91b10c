//! The types that all other modules share. This module imports none of them.
//!
//! A *dead letter* is a job or message that has failed for good, and a *death* is the moment at which it did. Its
//! *job type* is the kind of work that it was, and its *cause* is the group of errors that one fix would end.
//! A *source* is a broker that dlqd watches. Each thing that dlqd learns becomes an [`Event`], so start there.

mod alert;
mod cause;
mod event;
mod glob;
pub mod layout;
mod name;
mod queue;
mod queue_patterns;
mod recent;
mod root;
mod secret;
mod signing_key;
mod span;
pub mod spelling;
mod text;
mod time;

pub use alert::{Alert, AlertState, Evidence, Rule, Severity};
pub use cause::{Cause, CauseId, Failure, NO_ERROR_TITLE, Nature, NatureBasis};
pub use event::{
    Death, Deploy, Event, Fact, Identity, LetterKey, Outcome, RowDetail, Sample, SharedStack, SourceStatus,
};
pub use glob::Globs;
pub use name::Name;
pub use queue::{Finding, Inflow, QueueState};
pub use queue_patterns::{QueuePattern, QueuePatterns, without_retrying};
pub use recent::Recent;
pub use root::{Root, RootKind};
pub use secret::Secret;
pub use signing_key::SigningKey;
pub use span::{Span, SpanError};
pub use text::{clip, printable, printable_lines};
pub use time::Time;

/// The job type of a dead letter that does not name one.
pub const UNKNOWN: &str = "unknown";

/// The name under which dlqd counts the queues, job types or causes for which it has no room.
pub const OTHER: &str = "other";

/// The name of the source for events that arrive over HTTP or from a file.
pub const PUSH: &str = "push";

/// What the queue of a first failure ends with. It keeps those apart from the queue's dead letters.
pub const RETRYING: &str = " (retrying)";
