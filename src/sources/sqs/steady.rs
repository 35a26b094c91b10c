//! Turns SQS's approximate counts into a depth that rises only when dead letters have really arrived.
//!
//! The counts can dip and come back, and a message that was just received can show as both waiting and in flight.
//! Taken as they are, both would count as deaths. A replay would also hide new deaths behind its own deletions.
//! This file does no I/O.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use foldhash::HashMap;

use super::queue::MessageCounts;
use crate::model::{Span, Time};

/// How long a deletion counts as under way if its end is never noted. It is longer than any call to SQS.
const LONGEST_DELETION: Span = Span::from_mins(1);

/// The depth of one queue. It rises at once, but falls only when a fall has lasted for the settle time.
pub struct SettledDepth {
    depth: u64,
    settle: Span,
    /// The readings that cover the last settle time, with the oldest first.
    readings: VecDeque<DepthReading>,
}

struct DepthReading {
    at: Time,
    total: u64,
    in_flight: u64,
}

/// The messages that dlqd has deleted and the watcher has not yet allowed for, by queue.
#[derive(Default)]
pub struct OwnDeletions(Mutex<HashMap<String, VecDeque<DeletedBatch>>>);

struct DeletedBatch {
    at: Time,
    count: u64,
}

/// dlqd's own deletions from one queue since the last poll.
#[derive(Clone, Copy, Default)]
pub struct DeletionNews {
    /// How many are now old enough to show in the counts for certain.
    pub settled: u64,
    /// Whether there are newer ones, which may or may not show.
    pub has_unsettled: bool,
}

impl SettledDepth {
    pub fn new(depth: u64, settle: Span, now: Time) -> Self {
        Self { depth, settle, readings: [DepthReading { at: now, total: depth, in_flight: 0 }].into() }
    }

    /// Lowers the depth by dlqd's own settled deletions, and returns it. Call it before each `read`.
    pub fn remove(&mut self, deletions: DeletionNews) -> u64 {
        for reading in &mut self.readings {
            reading.total = reading.total.saturating_sub(deletions.settled);
        }
        self.depth = self.depth.saturating_sub(deletions.settled);
        self.depth
    }

    /// Takes a new reading, and returns the depth.
    pub fn read(&mut self, counts: MessageCounts, deletions: DeletionNews, now: Time) -> u64 {
        self.readings.push_back(DepthReading { at: now, total: counts.total(), in_flight: counts.in_flight });
        // A fall that dlqd's own deletions may have caused must not be believed, or `remove` would repeat it.
        while !deletions.has_unsettled && self.readings.get(1).is_some_and(|next| now - next.at >= self.settle) {
            self.readings.pop_front();
        }
        let highest = self.readings.iter().map(|reading| reading.total).max().unwrap_or(0);
        let is_being_received = self.readings.iter().any(|reading| reading.in_flight != counts.in_flight);
        let certain = if is_being_received { counts.waiting.max(counts.in_flight) } else { counts.total() };
        self.depth = self.depth.min(highest).max(certain);
        self.depth
    }
}

impl OwnDeletions {
    /// Notes that a deletion is about to be made, because the watcher may see its effect before `finish` is called.
    pub fn start(&self, queue: &str, now: Time) {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.entry(queue.to_owned()).or_default().push_back(DeletedBatch { at: now + LONGEST_DELETION, count: 0 });
    }

    /// Notes how many messages that deletion has surely removed.
    pub fn finish(&self, queue: &str, count: u64, now: Time) {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(started) = queues.get_mut(queue).and_then(VecDeque::back_mut) {
            *started = DeletedBatch { at: now, count };
        }
    }

    /// Takes the deletions that were made up to `settled_until`.
    pub fn take(&self, queue: &str, settled_until: Time) -> DeletionNews {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(deletions) = queues.get_mut(queue) else { return DeletionNews::default() };
        let old = deletions.iter().take_while(|deletion| deletion.at <= settled_until).count();
        let settled = deletions.drain(..old).map(|deletion| deletion.count).sum();
        DeletionNews { settled, has_unsettled: !deletions.is_empty() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTLE: Span = Span::from_mins(1);

    /// One poll: the messages that wait, those in flight, and how many dlqd deleted just before it.
    type Poll = (u64, u64, u64);

    /// Polls every 10 seconds, from a depth of 100, and returns how many deaths were counted.
    fn deaths(polls: impl IntoIterator<Item = Poll>) -> u64 {
        let own = OwnDeletions::default();
        let mut now = Time::from_millis(1_800_000_000_000);
        let mut depth = SettledDepth::new(100, SETTLE, now);
        let mut counted = 0;
        for (waiting, in_flight, deleted) in polls {
            now += Span::from_secs(10);
            if deleted > 0 {
                own.start("dlq", now);
                own.finish("dlq", deleted, now);
            }
            let news = own.take("dlq", now - SETTLE);
            let before = depth.remove(news);
            counted += depth.read(MessageCounts { waiting, in_flight }, news, now).saturating_sub(before);
        }
        counted
    }

    fn stays(waiting: u64) -> impl Iterator<Item = Poll> {
        std::iter::repeat_n((waiting, 0, 0), 10)
    }

    #[test]
    fn a_rise_counts_at_once_and_a_dip_does_not() {
        assert_eq!(deaths([(105, 0, 0)]), 5);
        assert_eq!(deaths([(80, 0, 0), (0, 0, 0), (100, 0, 0)]), 0);
    }

    #[test]
    fn after_a_lasting_fall_rises_count_again() {
        assert_eq!(deaths(stays(0).chain([(7, 0, 0)])), 7);
    }

    #[test]
    fn a_message_that_shows_as_both_waiting_and_in_flight_is_no_death() {
        assert_eq!(deaths([(100, 60, 0), (30, 100, 0), (100, 100, 0)].into_iter().chain(stays(100))), 0);
    }

    #[test]
    fn a_replay_neither_hides_deaths_nor_makes_them_up() {
        // Ten replays fail and come back before the next poll.
        assert_eq!(deaths([(100, 0, 10)].into_iter().chain(stays(100))), 10);
        // A long replay succeeds, and the counts show it at once or half a minute late.
        for lag in [0, 3] {
            let polls = (1..=20_u64).map(|poll| (100 - 5 * poll.saturating_sub(lag), 0, 5));
            assert_eq!(deaths(polls.chain(stays(0))), 0, "{lag}");
        }
    }
}
