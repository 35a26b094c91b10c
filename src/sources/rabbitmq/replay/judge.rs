//! Infers whether a replayed message succeeded. This file does no I/O.
//!
//! dlqd cannot see a worker's ack. It sees only a message that comes back to the dead letter queue, through the tap
//! there or by `peek`, which this file treats as a tap. So a message has succeeded when its work queue has got through it, and the tap has then not seen it return
//! for the settle time. The watcher reports the messages that do return.

use serde::{Deserialize, Serialize};

use crate::model::{Outcome, Span, Time};
use crate::sources::interval::Interval;
use crate::sources::settle::SettleTimers;

/// How long a message may wait for a worker. After that its outcome is unknown, so that the run does not wait forever.
const LONGEST_WAIT: Span = Span::from_mins(15);

/// What is stored about a sent message until its outcome is known.
#[derive(Default, Serialize, Deserialize)]
pub struct SendReceipt {
    /// The name of the work queue. It is `None` if a second failure there would not come back to the tap.
    pub target: Option<String>,
    /// The total of finished messages that the work queue will show once it has got through this one.
    pub turn: u64,
}

/// The state of a work queue now.
#[derive(Clone, Copy)]
pub struct TargetProgress {
    /// Whether it has no message, waiting or in progress.
    pub is_idle: bool,
    /// Its running total of finished messages. It is `None` while the queue has no consumer.
    pub finished: Option<u64>,
}

pub struct SuccessJudge {
    settle: Span,
    timers: SettleTimers,
}

pub struct SentMessage<'a> {
    pub replay_id: &'a str,
    pub sent_at: Time,
    /// See `SendReceipt::turn`.
    pub turn: u64,
    /// The state of its work queue. It is `None` if a return from there could not be seen.
    pub progress: Option<TargetProgress>,
    /// The period in which the tap has seen every arrival.
    pub fully_seen: Option<Interval>,
}

impl SuccessJudge {
    pub fn new(settle: Span) -> Self {
        Self { settle, timers: SettleTimers::default() }
    }

    /// Returns the outcome, or `None` if it is too early to say.
    pub fn outcome(&mut self, sent: &SentMessage<'_>, now: Time) -> Option<Outcome> {
        let outcome = match (sent.progress, sent.fully_seen) {
            (Some(progress), Some(seen)) if seen.from <= sent.sent_at => self.judge_silence(sent, progress, seen, now),
            _ if now - sent.sent_at >= self.settle => Some(Outcome::Unknown),
            _ => None,
        };
        if outcome.is_some() {
            self.timers.stop(sent.replay_id);
        }
        outcome
    }

    /// Judges a message that the tap would have seen if it had come back.
    fn judge_silence(
        &mut self,
        sent: &SentMessage<'_>,
        progress: TargetProgress,
        seen: Interval,
        now: Time,
    ) -> Option<Outcome> {
        // Silence means nothing while the message still waits for a worker.
        if progress.is_idle || progress.finished >= Some(sent.turn) {
            if self.timers.has_settled(sent.replay_id, self.settle, seen.until, now) {
                return Some(Outcome::Succeeded);
            }
        } else {
            self.timers.stop(sent.replay_id);
        }
        if now > sent.sent_at + self.settle + LONGEST_WAIT { Some(Outcome::Unknown) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: TargetProgress = TargetProgress { is_idle: true, finished: None };

    /// Asks about a message that was sent at 100 s, with a settle time of 30 s. All times are in seconds.
    fn ask(judge: &mut SuccessJudge, now: i64, progress: TargetProgress, seen: Option<(i64, i64)>) -> Option<Outcome> {
        let at = |seconds: i64| Time::from_millis(seconds * 1000);
        let fully_seen = seen.map(|(from, until)| Interval { from: at(from), until: at(until) });
        judge.outcome(
            &SentMessage { replay_id: "a", sent_at: at(100), turn: 50, progress: Some(progress), fully_seen },
            at(now),
        )
    }

    fn judge() -> SuccessJudge {
        SuccessJudge::new(Span::from_secs(30))
    }

    #[test]
    fn success_waits_until_the_tap_has_seen_the_whole_settle_time() {
        let judge = &mut judge();
        assert_eq!(ask(judge, 101, IDLE, Some((0, 95))), None);
        assert_eq!(ask(judge, 140, IDLE, Some((0, 125))), None);
        assert_eq!(ask(judge, 141, IDLE, Some((0, 135))), Some(Outcome::Succeeded));
    }

    #[test]
    fn the_settle_time_starts_when_the_message_has_had_its_turn() {
        let judge = &mut judge();
        let busy = |finished| TargetProgress { is_idle: false, finished: Some(finished) };
        assert_eq!(ask(judge, 200, busy(49), Some((0, 200))), None);
        assert_eq!(ask(judge, 300, busy(50), Some((0, 300))), None);
        assert_eq!(ask(judge, 330, busy(90), Some((0, 330))), Some(Outcome::Succeeded));
        assert_eq!(ask(judge, 2000, busy(0), Some((0, 2000))), Some(Outcome::Unknown));
    }

    #[test]
    fn without_an_unbroken_tap_nothing_is_known() {
        assert_eq!(ask(&mut judge(), 110, IDLE, None), None);
        assert_eq!(ask(&mut judge(), 130, IDLE, None), Some(Outcome::Unknown));
        assert_eq!(ask(&mut judge(), 200, IDLE, Some((105, 200))), Some(Outcome::Unknown));
    }
}
