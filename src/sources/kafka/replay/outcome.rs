//! Judges the outcome of a replayed record.
//!
//! Kafka does not record success. dlqd infers it when the record was consumed and then did not come back as a dead
//! letter.

use super::groups::Consumed;
use crate::model::{Outcome, Span, Time};
use crate::sources::Pending;
use crate::sources::settle::SettleTimers;

/// How many settle times to wait before an outcome is unknown, when no single group can be followed.
/// A longer wait lets slow groups catch up, but holds up the next stage.
const PATIENCE: i64 = 10;

pub struct OutcomeJudge {
    /// How long a consumed record must stay out of the dead letter topics.
    settle: Span,
    timers: SettleTimers,
}

impl OutcomeJudge {
    pub fn new(settle: Span) -> Self {
        Self { settle, timers: SettleTimers::default() }
    }

    /// Returns the outcome, or `None` while it is too early to say.
    ///
    /// `chain` is how long the record's retries took last time. `seen_until` is how far the watcher has read, so a
    /// failure before that time would have been reported.
    pub fn judge(
        &mut self,
        pending: &Pending,
        chain: Span,
        consumed: Consumed,
        seen_until: Time,
        now: Time,
    ) -> Option<Outcome> {
        // A group commits when it hands a record to the first retry topic, long before the last.
        let wait = self.settle.millis().saturating_add(chain.millis());
        let gives_up_at = pending.sent_at + Span::from_millis(wait.saturating_mul(PATIENCE));
        let outcome = match consumed {
            Consumed::Yes if self.timers.has_settled(&pending.replay_id, Span::from_millis(wait), seen_until, now) => {
                Outcome::Succeeded
            }
            Consumed::CannotTell if seen_until >= gives_up_at => Outcome::Unknown,
            _ => return None,
        };
        self.timers.stop(&pending.replay_id);
        Some(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts<const N: usize>(chain: i64, steps: [(Consumed, i64, i64); N]) -> [Option<Outcome>; N] {
        let second = |second: i64| Time::from_millis(second * 1000);
        let pending = Pending { replay_id: "a".into(), receipt: String::new(), sent_at: second(0) };
        let mut judge = OutcomeJudge::new(Span::from_secs(30));
        let chain = Span::from_secs(chain);
        steps.map(|(consumed, seen, now)| judge.judge(&pending, chain, consumed, second(seen), second(now)))
    }

    #[test]
    fn success_waits_for_the_group_the_settle_time_and_the_watcher() {
        use Consumed::{NotYet, Yes};
        let steps = [(NotYet, 900, 900), (Yes, 1000, 1000), (Yes, 1029, 1029), (Yes, 1029, 2000), (Yes, 1030, 2001)];
        assert_eq!(verdicts(0, steps), [None, None, None, None, Some(Outcome::Succeeded)]);
    }

    #[test]
    fn a_retry_chain_lengthens_the_wait() {
        let steps = [0, 89, 90].map(|now| (Consumed::Yes, now, now));
        assert_eq!(verdicts(60, steps), [None, None, Some(Outcome::Succeeded)]);
    }

    #[test]
    fn without_a_group_to_follow_the_outcome_is_unknown() {
        let steps = [299, 300].map(|now| (Consumed::CannotTell, now, now));
        assert_eq!(verdicts(0, steps), [None, Some(Outcome::Unknown)]);
    }
}
