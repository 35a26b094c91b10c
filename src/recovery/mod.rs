//! Carries out replay policies: after an incident, it replays the incident's dead letters with no person involved.
//!
//! A *recovery* is the work of one policy for one incident. It waits until live jobs succeed again (`healing`), and
//! then plans and approves an ordinary staged replay for each queue (`queue`). [`Recoveries`] holds all of them.
//! [`HaltedReplays`] tells receivers when a person's replay halts. `notices` has the words of both.
//!
//! This module reads no clock and does no I/O. It reaches the replays through [`ReplayControl`].

mod halts;
mod healing;
mod incident_recovery;
mod notices;
mod queue;
mod recoveries;

pub use halts::HaltedReplays;
pub use notices::RecoveryResult;
pub use queue::{QueueRecoveryState, ReplayControl};
pub use recoveries::Recoveries;
