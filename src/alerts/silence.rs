use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{Alert, CauseId, Globs, Name, Rule, Time};

/// Keeps matching alerts from being sent for a time. They still fire, show and throttle.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Silence {
    pub id: String,
    #[serde(flatten)]
    pub matcher: Matcher,
    pub until: Time,
    pub by: String,
    pub reason: String,
}

/// An alert must match everything that is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Matcher {
    pub source: Globs,
    pub queue: Globs,
    pub job_type: Globs,
    pub cause: Option<CauseId>,
    /// `spike` and `regression` stand for each other, being one alert.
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
        let globs = [("source", &self.source), ("queue", &self.queue), ("job type", &self.job_type)];
        let parts =
            (globs.iter().filter(|(_, globs)| !globs.is_empty()).map(|(name, globs)| format!("{name} {globs}")))
                .chain(self.cause.iter().map(|cause| format!("cause {cause}")))
                .chain(self.rule.map(|rule| format!("rule {}", rule.as_str())));
        out.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}
