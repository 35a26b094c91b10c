//! Notices when someone other than dlqd takes messages out of a dead letter queue (DLQ).
//!
//! RabbitMQ does not say which message has left. So once the depth is lower than dlqd's own replays explain, the status
//! of every dead letter in the DLQ is unknown. Only an empty queue shows that they are all gone.

use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::letters::LetterStatus;
use crate::model::Time;
use crate::sources::depth::LONGEST_LAG;

/// What replayers have taken out of each DLQ, by label, since the watcher last asked.
#[derive(Default)]
pub struct OwnRemovalLog(Mutex<HashMap<String, OwnRemovals>>);

#[derive(Clone, Copy, Default)]
pub struct OwnRemovals {
    done: u64,
    /// How many a replayer is taking out now. The depth may or may not show that yet.
    under_way: u64,
}

impl OwnRemovalLog {
    pub fn begin(&self, label: &str, count: usize) {
        self.lock().entry(label.to_owned()).or_default().under_way = count as u64;
    }

    /// Ends what `begin` announced. `removed` messages have certainly left the queue.
    pub fn end(&self, label: &str, removed: usize) {
        let mut log = self.lock();
        let removals = log.entry(label.to_owned()).or_default();
        removals.under_way = 0;
        removals.done += removed as u64;
    }

    pub fn take(&self, label: &str) -> OwnRemovals {
        let mut log = self.lock();
        let removals = log.remove(label).unwrap_or_default();
        if removals.under_way > 0 {
            log.insert(label.to_owned(), OwnRemovals { done: 0, ..removals });
        }
        removals
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, OwnRemovals>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Compares the depth of one DLQ with what it would be if only dlqd removed messages. The depth is some seconds old.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RemovalDetector {
    /// How many messages the queue would hold.
    expected: u64,
    /// The least that the depth can show. It leaves out the arrivals that may be too recent to show.
    lowest: u64,
    /// What `expected` was at `noted_at`. The depth must have caught up with it `LONGEST_LAG` later.
    noted: u64,
    noted_at: Time,
    last_arrival_at: Time,
    /// Until when a depth may be from before dlqd's latest removal.
    stale_until: Time,
    /// Whether all dead letters so far have been reported as gone.
    is_known_empty: bool,
}

impl RemovalDetector {
    pub fn on_arrivals(&mut self, count: u64, now: Time) {
        if count > 0 {
            self.expected = self.expected.saturating_add(count);
            self.last_arrival_at = now;
            self.is_known_empty = false;
        }
    }

    /// Takes a reading of the depth. Returns the status that the DLQ's dead letters now have, if that has changed.
    /// `max_length` is the length at which the queue drops a message for each new one.
    pub fn read(&mut self, depth: u64, own: OwnRemovals, max_length: Option<u64>, now: Time) -> Option<LetterStatus> {
        self.subtract(own.done);
        if own.done + own.under_way > 0 {
            self.stale_until = now + LONGEST_LAG;
        }
        if now - self.noted_at >= LONGEST_LAG {
            self.lowest = self.lowest.max(self.noted);
            self.noted = self.expected;
            self.noted_at = now;
        }
        let has_shown_all_arrivals = self.lowest >= self.expected || now - self.last_arrival_at >= LONGEST_LAG;
        let taken = self.lowest.saturating_sub(depth + own.under_way);
        let dropped = self.expected.saturating_sub(max_length.unwrap_or(u64::MAX).saturating_add(own.under_way));
        let lost = taken.max(dropped);
        self.subtract(lost);
        self.lowest = self.lowest.max(if now < self.stale_until { depth.min(self.expected) } else { depth });

        if depth == 0 && has_shown_all_arrivals && own.under_way == 0 && !self.is_known_empty {
            self.is_known_empty = true;
            Some(LetterStatus::Gone)
        } else if lost > 0 {
            Some(LetterStatus::Unknown)
        } else {
            None
        }
    }

    fn subtract(&mut self, count: u64) {
        for figure in [&mut self.expected, &mut self.lowest, &mut self.noted] {
            *figure = figure.saturating_sub(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::LetterStatus::{Gone, Unknown};
    use super::*;

    /// Takes one step each minute: some arrivals, some removals by dlqd, and a reading of the depth.
    fn verdicts(steps: &[(u64, u64, u64)]) -> Vec<Option<LetterStatus>> {
        let mut detector = RemovalDetector::default();
        let step = |(&(arrivals, done, depth), minute): (&(u64, u64, u64), i64)| {
            let now = Time::from_millis(1_800_000_000_000 + minute * 60_000);
            detector.on_arrivals(arrivals, now);
            detector.read(depth, OwnRemovals { done, under_way: 0 }, None, now)
        };
        steps.iter().zip(0..).map(step).collect()
    }

    #[test]
    fn a_late_depth_and_dlqds_own_removals_change_nothing() {
        assert_eq!(verdicts(&[(10, 0, 0), (5, 0, 10), (0, 4, 15), (0, 0, 11), (0, 0, 11), (0, 0, 11)]), [None; 6]);
    }

    #[test]
    fn a_removal_by_others_makes_all_unknown_until_the_queue_is_empty() {
        assert_eq!(verdicts(&[(10, 0, 10), (0, 0, 9), (0, 0, 9), (0, 0, 0)]), [None, Some(Unknown), None, Some(Gone)]);
    }

    #[test]
    fn a_removal_that_an_arrival_hides_is_noticed_later() {
        assert!(verdicts(&[(10, 0, 10), (1, 0, 10), (0, 0, 10), (0, 0, 10), (0, 0, 10)]).contains(&Some(Unknown)));
    }

    #[test]
    fn an_empty_queue_says_nothing_about_a_recent_arrival() {
        assert_eq!(verdicts(&[(10, 0, 10), (1, 0, 0), (0, 0, 1)]), [None, Some(Unknown), None]);
    }
}
