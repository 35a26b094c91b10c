//! Infers that a replay succeeded. No tap sees a worker's ack, only a message that comes back.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::model::{Outcome, Span, Time};

/// A message that no worker has taken by then is given up as unknown.
const LONGEST_WAIT: Span = Span::from_mins(15);

#[derive(Default, Serialize, Deserialize)]
pub struct Receipt {
    /// The queue's name. `None` when a second failure would not come back to the tap, or the send is in doubt.
    pub target: Option<String>,
    /// The target's total of finished messages at which this one has had its turn.
    pub turn: u64,
}

/// A target queue now.
#[derive(Clone, Copy)]
pub struct Progress {
    pub idle: bool,
    /// `None` while it has no consumer.
    pub finished: Option<u64>,
}

pub struct Judge {
    settle: Span,
    /// Since when each replay has been through its target.
    through: HashMap<String, Time>,
}

pub struct Case<'a> {
    pub replay_id: &'a str,
    pub sent_at: Time,
    pub turn: u64,
    /// `None` when a return could not be seen.
    pub progress: Option<Progress>,
    /// The time in which the tap has seen every arrival.
    pub cover: Option<(Time, Time)>,
}

impl Judge {
    pub fn new(settle: Span) -> Self {
        Self { settle, through: HashMap::default() }
    }

    /// `None` means that it is too early to say.
    pub fn outcome(&mut self, case: &Case<'_>, now: Time) -> Option<Outcome> {
        let outcome = match (case.progress, case.cover) {
            (Some(progress), Some((since, until))) if since <= case.sent_at => {
                // Silence means nothing while the message still waits for a worker.
                let through = progress.idle || progress.finished >= Some(case.turn);
                let through_at = through.then(|| *self.through.entry(case.replay_id.to_owned()).or_insert(now));
                match through_at {
                    Some(at) if until >= at + self.settle => Some(Outcome::Succeeded),
                    _ if now > case.sent_at + self.settle + LONGEST_WAIT => Some(Outcome::Unknown),
                    Some(_) => return None,
                    None => None,
                }
            }
            _ => (now - case.sent_at >= self.settle).then_some(Outcome::Unknown),
        };
        self.through.remove(case.replay_id);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Progress = Progress { idle: true, finished: None };

    /// The message was sent at 100 s, and the settle time is 30 s.
    fn ask(judge: &mut Judge, now: i64, progress: Progress, cover: Option<(i64, i64)>) -> Option<Outcome> {
        let at = |seconds: i64| Time::from_millis(seconds * 1000);
        let cover = cover.map(|(since, until)| (at(since), at(until)));
        judge.outcome(&Case { replay_id: "a", sent_at: at(100), turn: 50, progress: Some(progress), cover }, at(now))
    }

    fn judge() -> Judge {
        Judge::new(Span::from_secs(30))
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
        let busy = |finished| Progress { idle: false, finished: Some(finished) };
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
