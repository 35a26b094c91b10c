//! Silences, which stop the notifications of matching alerts for a time. The outbox applies them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{Alert, CauseId, Globs, Name, QueuePattern, QueuePatterns, Rule, Severity, Time, without_retrying};

/// The `cause` of a matcher that selects the alerts which name no cause.
pub const NO_CAUSE: &str = "none";

/// A silence. Matching alerts are not sent until it ends, but they still fire, are shown, and throttle producers.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Silence {
    pub id: String,
    #[serde(flatten)]
    pub matcher: Matcher,
    /// The queues of whoever added it, if their rights were limited. It holds back no alert outside them.
    #[serde(default, skip_serializing_if = "QueuePatterns::is_all")]
    pub limited_to: QueuePatterns,
    /// When it was added. Null if that is not known.
    #[serde(default)]
    pub since: Option<Time>,
    pub until: Time,
    pub by: String,
    pub reason: String,
}

/// Which alerts a silence applies to. An alert must match every field that is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Matcher {
    pub source: Globs,
    pub queue: Globs,
    pub job_type: Globs,
    /// The cause that the alert names. "none" matches the alerts that name no cause.
    pub cause: Option<CauseId>,
    pub rule: Option<Rule>,
    /// The id of an incident.
    pub incident: Option<Name>,
    /// The highest severity that matches. If it is left out of a silence of a cause or an incident, it is set to the
    /// highest severity that the matching alerts have at that time.
    pub max_severity: Option<Severity>,
}

impl Silence {
    /// Whether it holds an alert back.
    pub fn covers(&self, alert: &Alert, now: Time) -> bool {
        // Whoever silenced one problem did not mean its return after it was marked as resolved.
        let is_later_return = self.matcher.names_a_problem() && alert.returned_at > self.since;
        self.until > now && self.matcher.matches(alert) && !is_later_return && alert.is_within(&self.limited_to)
    }

    /// Queues that are certain to include all those that it applies to.
    pub fn queues(&self) -> QueuePatterns {
        let named = self.matcher.queues();
        if self.limited_to.contains(&named) { named } else { self.limited_to.clone() }
    }
}

impl Matcher {
    /// Whether it selects one known problem, and not whatever happens in a place.
    pub fn names_a_problem(&self) -> bool {
        self.cause.is_some() || self.incident.is_some()
    }

    /// The queues that its patterns name.
    pub fn queues(&self) -> QueuePatterns {
        let queue = self.queue.map_text(|pattern| without_retrying(pattern).to_owned());
        QueuePattern { source: self.source.clone(), queue }.into()
    }

    pub fn matches(&self, alert: &Alert) -> bool {
        let admits = |globs: &Globs, name: &Option<Name>| globs.admits(name.as_deref().unwrap_or_default());
        self.source.admits(&alert.source)
            && (admits(&self.queue, &alert.queue) || admits(&self.queue, &alert.origin))
            && admits(&self.job_type, &alert.job_type)
            && self.cause.as_deref().is_none_or(|cause| cause == alert.cause.as_deref().unwrap_or(NO_CAUSE))
            && self.rule.is_none_or(|rule| rule == alert.rule)
            && (self.incident.is_none() || self.incident == alert.incident)
            && self.max_severity.is_none_or(|highest| alert.severity <= highest)
    }
}

impl std::fmt::Display for Silence {
    /// Says what is silenced.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let conditions = self.matcher.to_string();
        if self.limited_to.contains(&self.matcher.queues()) {
            return out.write_str(&conditions);
        }
        let comma = if conditions.is_empty() { "" } else { ", " };
        write!(out, "{conditions}{comma}only in {}", self.limited_to)
    }
}

impl std::fmt::Display for Matcher {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut parts = Vec::new();
        for (name, globs) in [("source", &self.source), ("queue", &self.queue), ("job type", &self.job_type)] {
            if !globs.is_empty() {
                parts.push(format!("{name} {globs}"));
            }
        }
        if let Some(cause) = &self.cause {
            parts.push(format!("cause {cause}"));
        }
        if let Some(rule) = self.rule {
            parts.push(format!("rule {}", rule.as_str()));
        }
        if let Some(incident) = &self.incident {
            parts.push(format!("incident {incident}"));
        }
        if let Some(severity) = self.max_severity {
            parts.push(format!("severity up to {}", severity.as_str()));
        }
        out.write_str(&parts.join(", "))
    }
}
