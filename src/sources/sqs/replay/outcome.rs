//! Infers whether a replayed message succeeded.
//!
//! SQS does not record success. A replay has succeeded when its work queue has got through it, and it has not come
//! back to the dead letter queue. In a standard queue the run sees each message that comes back. In a FIFO queue it
//! sees only that the queue has grown.

use std::collections::{BTreeMap, HashSet};

use super::{DlqReader, SqsReplayer};
use crate::intake::DeadLetter;
use crate::model::{Identity, Outcome, Span, Time};
use crate::sources::awaited::AwaitedReplays;
use crate::sources::settle::SettleTimers;
use crate::sources::sqs::letter::SqsLetter;
use crate::sources::sqs::message::MAX_ATTRIBUTES;
use crate::sources::sqs::queue::SqsQueue;
use crate::sources::{Feed, Pending, ReplayEnded, SourceError};

/// A run that has sent within this time is still sending.
const BUSY_TIME: Span = Span::from_secs(1);

/// The replays that have come back to a standard queue.
#[derive(Default)]
pub struct ReturnWatch {
    /// The replay ids in the marks of the messages that dlqd holds.
    marked: HashSet<String>,
    /// For a message that comes back without its mark.
    awaited: AwaitedReplays,
    /// dlqd holds every message that came before this time.
    seen_until: Time,
}

/// The depth that a FIFO queue would have if no replay came back.
#[derive(Default)]
pub struct FifoBalance {
    expected_depth: u64,
    /// The replays that were sent since the depth was read.
    replays: HashSet<String>,
}

/// Tells when a work queue has got through a replay. SQS does not say which messages its consumers have taken.
#[derive(Default)]
pub struct TurnTimers {
    /// These run while the work queue is empty.
    since_empty: SettleTimers,
    /// These start when no message waits in the work queue. A busy queue is never empty.
    since_taken: SettleTimers,
}

/// A keyed hash of the message that failed, which stays the same when it fails again.
pub fn content_hash(letter: &SqsLetter<'_>, feed: &Feed) -> Identity {
    feed.identity((letter.queue(), letter.reading.fingerprint()))
}

impl ReturnWatch {
    pub fn restore(&mut self, saved: &BTreeMap<String, String>) -> Result<(), SourceError> {
        self.awaited.restore(saved)
    }

    /// Forgets what dlqd has seen, because it no longer holds those messages.
    pub fn start_again(&mut self) {
        self.marked = HashSet::new();
        self.seen_until = Time::EPOCH;
    }

    pub fn expect(&mut self, content: Identity, replay_id: &str, sent_at: Time, feed: &mut Feed) {
        self.awaited.add(feed, content, replay_id, sent_at);
    }

    /// Looks at a message that dlqd has not held before. If it is a replay that came back, that replay has failed.
    pub fn examine(&mut self, letter: &SqsLetter<'_>, feed: &mut Feed) {
        if let Some(mark) = letter.replay_mark() {
            self.marked.insert(mark.replay_id);
            return;
        }
        // SQS keeps the mark when it moves a message, so this one is a replay only if there was no room for a mark.
        if letter.message.redriven_from().is_some() && letter.message.attributes.len() < MAX_ATTRIBUTES {
            return;
        }
        let Some(sent_at) = letter.message.sent_at() else { return };
        let content = content_hash(letter, feed);
        if let Some(replay_id) = self.awaited.take(feed, content, None, sent_at) {
            letter.with_dead_letter(|&DeadLetter { queue, job_type, id, .. }| {
                let replay_id = Some(replay_id.as_str());
                let outcome = Outcome::Failed;
                feed.replay_ended(&ReplayEnded { queue, at: Time::now(), job_type, id, outcome, replay_id });
            });
        }
    }
}

impl FifoBalance {
    /// Whether no replay waits for its outcome, so that the next one needs a fresh depth.
    pub fn is_closed(&self) -> bool {
        self.replays.is_empty()
    }

    pub fn open(&mut self, depth: u64) {
        self.expected_depth = depth;
    }

    pub fn add_replay(&mut self, replay_id: &str) {
        self.replays.insert(replay_id.to_owned());
    }

    pub fn remove_messages(&mut self, count: u64) {
        self.expected_depth = self.expected_depth.saturating_sub(count);
    }

    /// Returns how many of `count` replays have surely stayed away, now that all have had their turn.
    /// A depth below the expected one shows that someone else removes messages, which could hide any number.
    fn close(&mut self, count: usize, depth: u64) -> usize {
        self.replays.clear();
        depth.checked_sub(self.expected_depth).map_or(0, |arrivals| count.saturating_sub(arrivals as usize))
    }
}

impl TurnTimers {
    /// Whether the replay has left `target`, at least `settle` before `seen_until`.
    fn has_settled(&mut self, replay_id: &str, target: &SqsQueue, settle: Span, seen_until: Time, now: Time) -> bool {
        if target.counts.total() > 0 {
            self.since_empty.stop(replay_id);
        } else if self.since_empty.has_settled(replay_id, settle, seen_until, now) {
            return true;
        }
        let all_tries = Span::from_millis(settle.millis().saturating_add(target.retry_time().millis()));
        target.counts.waiting == 0 && self.since_taken.has_settled(replay_id, all_tries, seen_until, now)
    }

    fn stop(&mut self, replay_id: &str) {
        self.since_empty.stop(replay_id);
        self.since_taken.stop(replay_id);
    }
}

impl SqsReplayer {
    pub(super) async fn judge(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        let reader = self.reader.clone();
        let reader = &mut *reader.lock().await;
        let mut targets = BTreeMap::new();
        for Pending { receipt, .. } in pending {
            if !targets.contains_key(receipt.as_str()) {
                targets.insert(receipt.as_str(), self.describe_target(receipt).await?);
            }
        }
        let now = Time::now();
        let is_fifo = self.dlq.queue.is_fifo();
        let seen_until = if is_fifo { now } else { self.look_for_returns(reader, now).await? };

        let settle = self.source.settings.source.sqs.settle;
        let mut outcomes = Vec::new();
        for Pending { replay_id, receipt, .. } in pending {
            outcomes.push(match &targets[receipt.as_str()] {
                _ if reader.returns.marked.contains(replay_id) => Some(Outcome::Failed),
                // After a restart, nobody knows how deep the queue was when it was sent.
                _ if is_fifo && !reader.balance.replays.contains(replay_id) => Some(Outcome::Unknown),
                None => Some(Outcome::Unknown),
                Some(target) if self.timers.has_settled(replay_id, target, settle, seen_until, now) => {
                    Some(Outcome::Succeeded)
                }
                Some(_) => None,
            });
        }
        if is_fifo {
            self.check_balance(reader, &mut outcomes).await?;
        }

        let judged = pending.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_some());
        let ended: HashSet<_> = judged.map(|(pending, _)| pending.replay_id.as_str()).collect();
        for replay_id in &ended {
            self.timers.stop(replay_id);
        }
        reader.returns.awaited.remove(&mut self.feed, &ended, now);
        // This also records the failures that `examine` found, which then outrank a success in `outcomes`.
        self.feed.commit().await?;
        Ok(outcomes)
    }

    /// Reads what has come to a standard queue, and returns the time up to which dlqd has seen everything.
    async fn look_for_returns(&mut self, reader: &mut DlqReader, now: Time) -> Result<Time, SourceError> {
        // Proving that nothing more has come takes a second. A run that is sending does that only now and then,
        // because the receives for its next items bring it the returns too.
        let is_sending = now - self.last_sent_at < BUSY_TIME;
        if !is_sending || now - reader.returns.seen_until > self.source.settings.source.sqs.settle {
            self.fetch_by_key(reader, &[]).await?;
            reader.returns.seen_until = now;
        }
        Ok(reader.returns.seen_until)
    }

    /// Corrects the successes in a FIFO queue. They stand only together, and only as far as the depth bears them out.
    async fn check_balance(&self, reader: &mut DlqReader, outcomes: &mut [Option<Outcome>]) -> Result<(), SourceError> {
        let is_stage_over = outcomes.iter().all(Option::is_some);
        let mut successes: Vec<_> = outcomes.iter_mut().filter(|it| **it == Some(Outcome::Succeeded)).collect();
        let mut certain = 0;
        if is_stage_over {
            certain = reader.balance.close(successes.len(), self.describe_dlq().await?.counts.total());
        }
        for outcome in successes.drain(certain..) {
            *outcome = is_stage_over.then_some(Outcome::Unknown);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::sqs::queue::{MessageCounts, RedrivePolicy};

    /// Each step is a time in seconds, and the messages that wait and are in flight in the work queue. Its three
    /// tries take 90 seconds, and the settle time is 60. Returns the time at which the replay has settled.
    fn settles_at(steps: &[(i64, u64, u64)]) -> Option<i64> {
        let mut timers = TurnTimers::default();
        let redrive = Some(RedrivePolicy { target: "dlq".into(), max_receives: 3 });
        let mut target = SqsQueue { visibility_timeout: Span::from_secs(30), redrive, ..SqsQueue::default() };
        let step = steps.iter().find(|&&(seconds, waiting, in_flight)| {
            target.counts = MessageCounts { waiting, in_flight };
            let now = Time::from_millis(seconds * 1000);
            timers.has_settled("a", &target, Span::from_secs(60), now, now)
        });
        step.map(|(seconds, ..)| *seconds)
    }

    #[test]
    fn an_empty_work_queue_must_stay_empty_because_its_counts_lag() {
        assert_eq!(settles_at(&[(0, 0, 0), (59, 0, 0), (60, 0, 0)]), Some(60));
        assert_eq!(settles_at(&[(0, 0, 0), (30, 0, 1), (70, 0, 0), (129, 0, 0), (130, 0, 0)]), Some(130));
    }

    #[test]
    fn a_busy_work_queue_gets_the_time_for_every_try() {
        assert_eq!(settles_at(&[(0, 9, 5), (10, 0, 5), (159, 0, 5), (160, 3, 5), (161, 0, 5)]), Some(161));
    }

    #[test]
    fn without_a_consumer_nothing_succeeds() {
        assert_eq!(settles_at(&[(0, 1, 0), (5000, 1, 0)]), None);
    }

    #[test]
    fn in_a_fifo_queue_each_arrival_casts_doubt_on_one_replay() {
        let certain = |depth| {
            let mut balance = FifoBalance::default();
            balance.open(50);
            balance.remove_messages(10);
            balance.close(10, depth)
        };
        assert_eq!([40, 43, 70, 39].map(certain), [10, 7, 0, 0]);
    }
}
