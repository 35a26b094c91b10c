//! Infers the success of a replay by waiting, on brokers that do not record success.
//!
//! dlqd sees only a replay that fails, because that one comes back to the dead letter queue. So a replay has succeeded
//! when a worker has taken it, and it has then stayed away for a settle time. Each broker has its own way to tell
//! that a worker has taken a message, and its own rule for giving up.

use foldhash::HashMap;

use crate::model::{Span, Time};

/// The time at which each open replay was first known to be taken by a worker, by replay id.
#[derive(Default)]
pub struct SettleTimers(HashMap<String, Time>);

impl SettleTimers {
    /// Notes that a worker has taken the replay, and returns whether it has since stayed away for `settle`.
    /// `seen_until` is the time up to which dlqd has seen everything that came to the dead letter queue.
    pub fn has_settled(&mut self, replay_id: &str, settle: Span, seen_until: Time, now: Time) -> bool {
        let taken_at = *self.0.entry(replay_id.to_owned()).or_insert(now);
        seen_until >= taken_at + settle
    }

    /// Stops the replay's timer, because it has an outcome or because it still waits for a worker.
    pub fn stop(&mut self, replay_id: &str) {
        self.0.remove(replay_id);
    }
}
