//! The vocabulary that every other module shares. It imports none of them.

mod alert;
mod cause;
mod event;
mod glob;
mod name;
mod queue;
mod recent;
mod secret;
mod span;
pub mod spelling;
mod time;

pub use alert::{Alert, AlertState, Evidence, Rule, Severity};
pub use cause::{Cause, CauseId, Failure, Nature};
pub use event::{Death, Deploy, Event, Fact, Identity, Outcome, Sample, SourceStatus};
pub use glob::Globs;
pub use name::Name;
pub use queue::{Finding, Inflow, QueueState};
pub use recent::Recent;
pub use secret::Secret;
pub use span::Span;
pub use time::Time;

/// The job type of a dead letter that does not name one.
pub const UNKNOWN: &str = "unknown";

/// Stands for every value beyond a cap on distinct values.
pub const OTHER: &str = "other";

/// The source of events that arrive over HTTP or from a file.
pub const PUSH: &str = "push";

/// Cuts `text` to at most `max_bytes`, at a character boundary.
pub fn clip(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
