//! Decides whether live jobs succeed again after an incident, so that a sample of its dead letters is worth a try.
//!
//! This only chooses the moment. The sample's outcome is what decides whether the other dead letters are sent.
//! The constants trade an early replay against a wasted attempt. They are estimates.

use serde::{Deserialize, Serialize};

use crate::incidents::Incident;
use crate::model::{AlertState, Span, Time};

/// The time with no dead letter after which an incident that has resolved in part counts as over. Without this, the
/// alert of one rare job type would hold up every queue, because it needs minutes to tell that its failures have ended.
const QUIET_WHILE_OPEN: Span = Span::from_secs(30);
/// The time with no job at all after which the sample is tried anyway. A nightly batch has no live job to wait for.
const LONGEST_IDLE: Span = Span::from_mins(15);

/// What has been seen of the live jobs of an incident's job types.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Healing {
    /// When dlqd learned of the incident's latest dead letter.
    last_death_at: Time,
    /// Whether throughput is reported for these job types. If not, no success can ever be seen.
    sees_jobs: bool,
    /// The jobs since the latest dead letter, less those that died of other causes.
    #[serde(skip)]
    successes: i64,
}

/// How far an incident's alerts have resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum IncidentProgress {
    Firing,
    PartlyResolved,
    Resolved,
}

impl IncidentProgress {
    pub fn of(incident: &Incident) -> Self {
        if !incident.is_open() {
            Self::Resolved
        } else if incident.alerts.iter().any(|alert| alert.state == AlertState::Resolved) {
            Self::PartlyResolved
        } else {
            Self::Firing
        }
    }
}

impl Healing {
    pub fn new(now: Time) -> Self {
        Self { last_death_at: now, sees_jobs: false, successes: 0 }
    }

    /// Starts the quiet time again. Call it for each dead letter of the incident, and when some may have gone unseen.
    pub fn restart(&mut self, now: Time) {
        self.last_death_at = now;
        self.successes = 0;
    }

    /// Notes dead letters of the same job types with another cause. Throughput includes them, but they are no successes.
    pub fn on_other_deaths(&mut self, count: u32) {
        self.successes = self.successes.saturating_sub(count.into());
    }

    /// Notes jobs that have finished, well or badly.
    pub fn on_jobs(&mut self, count: u64) {
        self.sees_jobs = true;
        self.successes = self.successes.saturating_add_unsigned(count);
    }

    pub fn is_healed(&self, alerts: IncidentProgress, now: Time) -> bool {
        let quiet = now - self.last_death_at;
        let jobs_succeed = self.successes > 0;
        match alerts {
            IncidentProgress::Firing => false,
            IncidentProgress::PartlyResolved => jobs_succeed && quiet >= QUIET_WHILE_OPEN,
            // Alerts also resolve when the producers have stopped, which they often do in an outage.
            IncidentProgress::Resolved => jobs_succeed || !self.sees_jobs || quiet >= LONGEST_IDLE,
        }
    }
}
