//! The `[throttle]` table of the config file, with its policies and their validation.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Globs, Name, Nature, Span};

/// A shorter lease would run out between two polls of a producer.
const SHORTEST_LEASE: Span = Span::from_secs(3);
/// A longer lease would keep producers throttled for too long after dlqd has died.
const LONGEST_LEASE: Span = Span::from_mins(10);

/// When producers are told to slow down. By default, that is when most jobs of a type with an alert fail.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ThrottleConfig {
    /// Throttle a job type that has an alert and no policy, once more than half of its jobs fail. The default is true.
    pub automatic: bool,
    /// Record and show what would be throttled, but tell no producer. Throttles set by hand still apply.
    pub report_only: bool,
    /// How long producers obey a throttle after they last heard from dlqd, from 3s to 10m. The default is 30s.
    pub lease: Span,
    /// What to throttle, and how far, when a spike or regression fires. The most exact policy wins.
    pub policies: BTreeMap<Name, ThrottlePolicy>,
}

impl Default for ThrottleConfig {
    fn default() -> Self {
        Self { automatic: true, report_only: false, lease: Span::from_secs(30), policies: BTreeMap::new() }
    }
}

/// What to throttle for the alerts that the policy matches.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ThrottlePolicy {
    /// The alert's queue: the dead letter queue, or the one that producers write to. Leave it out for all.
    pub queue: Globs,
    /// The alert's job type. Leave it out for all. A critical job type is throttled only if this names it exactly.
    pub job_type: Globs,
    /// Throttle only the event version that most of the dead letters carry, if it matches. `"*"` is any version.
    pub version: Globs,
    /// Apply only when the alert's cause is of this nature, such as `transient` for an outage downstream.
    pub nature: Option<Nature>,
    /// Apply only while more than this share of the job type's jobs fail. Leave it out to apply while the alert fires.
    pub failure_share: Option<f64>,
    /// The share of jobs to let through: 0 pauses, and 1 exempts. Leave it out for a trickle of about one a second.
    pub admit: Option<f64>,
    /// Throttle these job types in place of the alert's. A critical job type must be named exactly.
    pub shed: Globs,
    /// The queue that the job types in `shed` are published to. The default is the alert's.
    pub shed_queue: Option<Name>,
    /// How long a pause lasts before a trickle tests whether the fault is still there. The default is 1m.
    pub probe_after: Option<Span>,
    /// Only record and show what this policy would do. Producers are throttled as if it did not exist.
    pub report_only: bool,
}

impl ThrottleConfig {
    pub fn validate(&self) -> Result<(), String> {
        if !(SHORTEST_LEASE..=LONGEST_LEASE).contains(&self.lease) {
            return Err(format!("throttle.lease: give a time from {SHORTEST_LEASE} to {LONGEST_LEASE}"));
        }
        for (name, policy) in &self.policies {
            if let Some(problem) = policy.problem() {
                return Err(format!("throttle.policies.{name}.{problem}"));
            }
        }
        Ok(())
    }
}

impl ThrottlePolicy {
    /// Whether it throttles other job types in place of the alert's.
    pub(super) fn sheds(&self) -> bool {
        !self.shed.is_empty()
    }

    /// Whether it stops the alert's own jobs completely.
    pub(super) fn pauses(&self) -> bool {
        self.admit == Some(0.0) && !self.sheds()
    }

    /// The first setting that cannot work, as its key and what to do about it.
    fn problem(&self) -> Option<&'static str> {
        if self.admit.is_some_and(|admit| !(0.0..=1.0).contains(&admit)) {
            Some("admit: give a share from 0 to 1, such as 0.25")
        } else if self.failure_share.is_some_and(|share| !(share > 0.0 && share < 1.0)) {
            Some("failure_share: give a share above 0 and below 1, or leave it out")
        } else if self.sheds() && self.admit.is_none() {
            Some("admit: say what share of the job types in shed to let through")
        } else if self.sheds() && !self.version.is_empty() {
            Some("version: a policy throttles either one version or the job types in shed")
        } else if self.shed_queue.is_some() && !self.sheds() {
            Some("shed_queue: it does nothing without shed")
        } else if self.shed_queue.as_deref().is_some_and(|queue| queue.is_empty() || is_pattern(queue)) {
            Some("shed_queue: give one queue's name, not a pattern")
        } else if self.probe_after.is_some() && !self.pauses() {
            Some("probe_after: it is only for a pause, which is admit = 0 without shed")
        } else if self.probe_after == Some(Span::ZERO) {
            Some("probe_after: give a time above zero")
        } else {
            None
        }
    }
}

/// Whether a text holds a wildcard.
pub(super) fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?'])
}

/// Whether one of the patterns is the name itself. A wildcard that matches the name does not count.
pub(super) fn names_exactly(globs: &Globs, name: &str) -> bool {
    globs.patterns().any(|pattern| pattern == name)
}
