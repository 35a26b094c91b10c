//! When a receiver may next be called.

use std::time::Duration;

use super::{Failure, ReceiverKind};

/// The pauses after each Slack message in a busy spell. What fires meanwhile is sent as one message.
const SLACK_PAUSES: [u64; 4] = [4, 15, 30, 60];
const QUIET_SPELL: Duration = Duration::from_secs(45);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

pub struct Pace {
    kind: ReceiverKind,
    sent_in_spell: usize,
    failures: u32,
}

impl Pace {
    pub fn new(kind: ReceiverKind) -> Self {
        Self { kind, sent_in_spell: 0, failures: 0 }
    }

    /// How many notifications one call carries.
    pub fn batch(&self) -> usize {
        match self.kind {
            ReceiverKind::Slack | ReceiverKind::Alertmanager => 500,
            _ => 1,
        }
    }

    /// How long to wait for company after the outbox has been empty for `idle`.
    pub fn after_idle(&mut self, idle: Duration) -> Duration {
        if idle >= QUIET_SPELL {
            self.sent_in_spell = 0;
        }
        if self.kind == ReceiverKind::Slack { Duration::from_secs(1) } else { Duration::ZERO }
    }

    pub fn after_attempt(&mut self, failure: Option<&Failure>) -> Duration {
        if let Some(Failure::Retry { after, .. }) = failure {
            let backoff = FIRST_RETRY.saturating_mul(1 << self.failures.min(16)).min(LONGEST_RETRY);
            self.failures += 1;
            return backoff
                .mul_f64(0.75 + fastrand::f64() / 4.0)
                .max(after.unwrap_or_default().min(LONGEST_RETRY_AFTER));
        }
        self.failures = 0;
        self.sent_in_spell += 1;
        match self.kind {
            ReceiverKind::Slack => Duration::from_secs(SLACK_PAUSES[self.sent_in_spell.min(SLACK_PAUSES.len()) - 1]),
            // PagerDuty takes about 120 calls a minute.
            ReceiverKind::Pagerduty => Duration::from_millis(500),
            _ => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_of_failures_is_retried_every_minute_and_retry_after_is_honoured() {
        let mut pace = Pace::new(ReceiverKind::Webhook);
        let retry = |after| Failure::Retry { reason: String::new(), after };
        let pauses: Vec<_> = (0..100).map(|_| pace.after_attempt(Some(&retry(None)))).collect();
        assert!(pauses[0] <= FIRST_RETRY && pauses[99] >= LONGEST_RETRY / 2 && pauses[99] <= LONGEST_RETRY);
        assert_eq!(pace.after_attempt(None), Duration::ZERO);
        assert_eq!(pace.after_attempt(Some(&retry(Some(Duration::from_secs(90))))), Duration::from_secs(90));
    }

    #[test]
    fn slack_slows_down_in_a_busy_spell_and_is_prompt_again_after_it() {
        let mut pace = Pace::new(ReceiverKind::Slack);
        assert_eq!([(); 5].map(|()| pace.after_attempt(None).as_secs()), [4, 15, 30, 60, 60]);
        pace.after_idle(QUIET_SPELL);
        assert_eq!(pace.after_attempt(None).as_secs(), 4);
    }
}
