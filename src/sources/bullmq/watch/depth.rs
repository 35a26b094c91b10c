//! Compares a queue's depth with what its events explain.
//!
//! Two things change the depth without an event. `removeOnFail` deletes dead jobs, and a restore from a backup adds
//! them. Both show only as a difference between the depth and the events.

use serde::{Deserialize, Serialize};

/// The depth at the last check, and the events since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DepthBalance {
    /// `None` before the first check, and after a gap in the events.
    checked_depth: Option<u64>,
    /// How many jobs became dead letters.
    pub arrivals: u64,
    /// How many jobs may have been retried or removed. It errs on the high side.
    pub departures: u64,
    /// How many of the departures had an event that names the job.
    #[serde(default)]
    pub named_departures: u64,
}

#[derive(Debug, PartialEq)]
pub enum DepthCheck {
    Explained,
    /// At least this many jobs were deleted by `removeOnFail`.
    Deleted(u64),
    /// The queue holds jobs that no event announced.
    Unannounced,
}

impl DepthBalance {
    /// Whether the events that name their jobs account for exactly this depth.
    pub fn predicts(&self, depth: u64) -> bool {
        self.checked_depth.is_some_and(|before| before + self.arrivals == depth + self.named_departures)
    }

    /// Checks `depth`, and starts counting again from it. Every event up to that instant must have been counted.
    pub fn check(&mut self, depth: u64) -> DepthCheck {
        let before = std::mem::replace(self, Self { checked_depth: Some(depth), ..Self::default() });
        // An unknown start counts as empty, which can only make the number of deletions too low.
        let highest = before.checked_depth.unwrap_or(0) + before.arrivals;
        let lowest = highest.saturating_sub(before.departures);
        if depth > highest && before.checked_depth.is_some() {
            DepthCheck::Unannounced
        } else if depth < lowest && before.arrivals > 0 {
            // BullMQ applies `removeOnFail` only when a job fails.
            // Without an arrival, something else emptied the queue.
            DepthCheck::Deleted(lowest - depth)
        } else {
            DepthCheck::Explained
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_event_explains_is_reported() {
        let check = |checked_depth, arrivals, departures, depth| {
            DepthBalance { checked_depth, arrivals, departures, named_departures: 0 }.check(depth)
        };
        assert_eq!(check(Some(3), 4, 2, 5), DepthCheck::Explained);
        assert_eq!(check(Some(5), 20, 1, 5), DepthCheck::Deleted(19));
        assert_eq!(check(None, 20, 0, 5), DepthCheck::Deleted(15));
        assert_eq!(check(None, 2, 0, 500), DepthCheck::Explained);
        assert_eq!(check(Some(5), 0, 0, 0), DepthCheck::Explained);
        assert_eq!(check(Some(5), 1, 0, 9), DepthCheck::Unannounced);
    }
}
