//! Silences, which stop the notifications of matching alerts for a time. The outbox applies them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{Alert, CauseId, Globs, Name, Rule, Time};

/// A silence. Matching alerts are not sent until it ends, but they still fire, are shown, and throttle producers.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Silence {
    pub id: String,
    #[serde(flatten)]
    pub matcher: Matcher,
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
    pub cause: Option<CauseId>,
    /// `spike` and `regression` each match both, because one alert can turn from one into the other.
    pub rule: Option<Rule>,
}

impl Matcher {
    pub fn matches(&self, alert: &Alert) -> bool {
        let admits = |globs: &Globs, name: &Option<Name>| globs.admits(name.as_deref().unwrap_or_default());
        self.source.admits(&alert.source)
            && (admits(&self.queue, &alert.queue) || admits(&self.queue, &alert.origin))
            && admits(&self.job_type, &alert.job_type)
            && (self.cause.is_none() || self.cause == alert.cause)
            && self.rule.is_none_or(|rule| rule.family() == alert.rule.family())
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
        out.write_str(&parts.join(", "))
    }
}
