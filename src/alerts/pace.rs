//! Decides how long to wait before the next call to a receiver: to group Slack messages, to stay under rate limits,
//! and to back off after a failure. The constants here are estimates unless a comment gives a source.

use std::time::Duration;

use super::{DeliveryFailure, ReceiverKind};

/// The pause in seconds after the first, second, third and each later Slack message of a busy period. Alerts that
/// fire during a pause are sent as one message. Longer pauses mean fewer messages, but later ones.
const SLACK_PAUSES: [u64; 4] = [4, 15, 30, 60];
/// How long Slack's first message waits for related alerts, with the same trade-off.
const SLACK_GROUP_WAIT: Duration = Duration::from_secs(1);
/// A busy period ends when nothing has been waiting for this long.
const BUSY_PERIOD_TIMEOUT: Duration = Duration::from_secs(45);
/// The pause after a call to PagerDuty, which accepts about 120 calls a minute.
const PAGERDUTY_PAUSE: Duration = Duration::from_millis(500);
/// The most notifications in one call to a receiver that takes several. More make larger requests.
const MAX_BATCH: usize = 500;
/// The delay before a retry doubles from the first value to the second. Shorter delays deliver sooner after an
/// outage, but put more load on a failing receiver.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// The longest `Retry-After` that is obeyed, so that a wrong header cannot stop alerts for days.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// The timing of the calls to one receiver.
pub struct Pace {
    kind: ReceiverKind,
    sent_in_busy_period: usize,
    /// The number of failed attempts in a row.
    failures: u32,
}

impl Pace {
    pub fn new(kind: ReceiverKind) -> Self {
        Self { kind, sent_in_busy_period: 0, failures: 0 }
    }

    /// How many notifications one call carries.
    pub fn batch(&self) -> usize {
        match self.kind {
            ReceiverKind::Slack | ReceiverKind::Alertmanager => MAX_BATCH,
            _ => 1,
        }
    }

    /// How long to wait for more notifications before sending, after the queue has been empty for `idle`.
    pub fn after_idle(&mut self, idle: Duration) -> Duration {
        if idle >= BUSY_PERIOD_TIMEOUT {
            self.sent_in_busy_period = 0;
        }
        if self.kind == ReceiverKind::Slack { SLACK_GROUP_WAIT } else { Duration::ZERO }
    }

    /// How long to wait after a call. `failure` is `None` if the call succeeded.
    pub fn after_attempt(&mut self, failure: Option<&DeliveryFailure>) -> Duration {
        if let Some(DeliveryFailure::Retry { after, .. }) = failure {
            let backoff = FIRST_RETRY.saturating_mul(1 << self.failures.min(16)).min(LONGEST_RETRY);
            self.failures += 1;
            let with_jitter = backoff.mul_f64(0.75 + fastrand::f64() / 4.0);
            return with_jitter.max(after.unwrap_or_default().min(LONGEST_RETRY_AFTER));
        }
        self.failures = 0;
        self.sent_in_busy_period += 1;
        match self.kind {
            ReceiverKind::Slack => {
                Duration::from_secs(SLACK_PAUSES[self.sent_in_busy_period.min(SLACK_PAUSES.len()) - 1])
            }
            ReceiverKind::Pagerduty => PAGERDUTY_PAUSE,
            _ => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_of_failures_is_retried_every_minute_and_retry_after_is_obeyed() {
        let mut pace = Pace::new(ReceiverKind::Webhook);
        let retry = |after| DeliveryFailure::Retry { reason: String::new(), after };
        let pauses: Vec<_> = (0..100).map(|_| pace.after_attempt(Some(&retry(None)))).collect();
        assert!(pauses[0] <= FIRST_RETRY && pauses[99] >= LONGEST_RETRY / 2 && pauses[99] <= LONGEST_RETRY);
        assert_eq!(pace.after_attempt(None), Duration::ZERO);
        assert_eq!(pace.after_attempt(Some(&retry(Some(Duration::from_secs(90))))), Duration::from_secs(90));
    }

    #[test]
    fn slack_slows_down_in_a_busy_period_and_is_prompt_again_after_it() {
        let mut pace = Pace::new(ReceiverKind::Slack);
        assert_eq!([(); 5].map(|()| pace.after_attempt(None).as_secs()), [4, 15, 30, 60, 60]);
        pace.after_idle(BUSY_PERIOD_TIMEOUT);
        assert_eq!(pace.after_attempt(None).as_secs(), 4);
    }
}
