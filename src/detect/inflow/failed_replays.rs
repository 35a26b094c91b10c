//! Keeps the dead letters of dlqd's own failed replays out of the inflow.
//!
//! Those are no new problem. The replay halts and reports them, and `replay_drop` watches their rate. Most sources
//! report such a dead letter just before the outcome of its replay, so each failed outcome cancels the job type's *next*
//! dead letter. Of a series of failed replays, only the first then counts. A polled source learns the outcome
//! separately, so it announces each such dead letter with `Fact::ReplayReturned`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::detect::alert_key::AlertKey;
use crate::model::{Death, Name, Rule, Span, Time};

/// How long a failed outcome can cancel a dead letter. A longer time covers a slower replay, but is more likely to
/// cancel a dead letter that no replay caused.
const LIFETIME: Span = Span::from_secs(30);
/// The most job types to remember. It only limits memory.
const MAX_JOB_TYPES: usize = 1000;

/// When each job type last had a failed replay that has not yet cancelled a dead letter.
#[derive(Default, Serialize, Deserialize)]
pub struct FailedReplays(BTreeMap<AlertKey, Time>);

impl FailedReplays {
    pub fn add(&mut self, source: &Name, queue: &Name, job_type: &Name, now: Time) {
        if self.0.len() >= MAX_JOB_TYPES {
            self.0.retain(|_, failed_at| now - *failed_at <= LIFETIME);
        }
        if self.0.len() < MAX_JOB_TYPES {
            self.0.insert(AlertKey::new(Rule::Spike, source, Some(queue), Some(job_type)), now);
        }
    }

    /// Uses up a failed replay of the dead letter's job type, and returns whether there was one.
    pub fn cancel(&mut self, source: &Name, death: &Death, now: Time) -> bool {
        if self.0.is_empty() || death.backlog || death.count != 1 {
            return false;
        }
        let key = AlertKey::new(Rule::Spike, source, Some(&death.queue), Some(&death.job_type));
        self.0.remove(&key).is_some_and(|failed_at| now - failed_at <= LIFETIME)
    }
}
