//! The identity of an alert. At most one alert fires for each key, and the rules keep their state under it.

use serde::{Deserialize, Serialize};

use super::config::{DetectConfig, RuleSettings};
use crate::model::{Alert, Name, Rule, Time, layout};

/// A rule, and the source, queue or job type that it is applied to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AlertKey {
    /// `Rule::Spike` also stands for `Rule::Regression`, because a spike can turn into a regression.
    pub rule: Rule,
    pub source: Name,
    pub queue: Option<Name>,
    pub job_type: Option<Name>,
    /// Set for a further alert on a job type that already has one. Reviews are scheduled under the key without it.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub problem: Option<Name>,
}

impl AlertKey {
    pub fn new(rule: Rule, source: &Name, queue: Option<&Name>, job_type: Option<&Name>) -> Self {
        let rule = if rule.is_inflow() { Rule::Spike } else { rule };
        Self { rule, source: source.clone(), queue: queue.cloned(), job_type: job_type.cloned(), problem: None }
    }

    pub fn of(alert: &Alert) -> Self {
        Self::new(alert.rule, &alert.source, alert.queue.as_ref(), alert.job_type.as_ref()).for_problem(&alert.problem)
    }

    pub fn for_problem(&self, problem: &Option<Name>) -> Self {
        Self { problem: problem.clone(), ..self.clone() }
    }

    /// Whether the key belongs to this source and, if a queue is given, to that queue.
    pub fn is_within(&self, source: &Name, queue: Option<&Name>) -> bool {
        self.source == *source && queue.is_none_or(|queue| self.queue.as_ref() == Some(queue))
    }

    /// The settings that apply to this key. `origin` is the queue that producers write to, if that is another one.
    pub fn settings<'a>(&'a self, config: &'a DetectConfig, origin: Option<&'a Name>) -> RuleSettings<'a> {
        config.settings(self.queue.as_deref(), origin.map(|name| &**name), self.job_type.as_deref())
    }

    /// A new alert for this key. `ActiveAlerts::raise` fills in its times.
    pub fn new_alert(&self, rule: Rule, settings: RuleSettings<'_>, summary: String) -> Alert {
        Alert {
            queue: self.queue.clone(),
            job_type: self.job_type.clone(),
            problem: self.problem.clone(),
            summary,
            ..Alert::bare(rule, settings.severity(rule), self.source.clone(), Time::EPOCH)
        }
    }
}
