//! The `[detect]` table of the config, and the lookup of the settings for one queue or job type.
//!
//! A setting that the config does not give comes from `rules/defaults.toml`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Globs, Rule, Severity, Span};

/// Which alerts fire. Every rule but `critical`, `depth` and `oldest_age` works with no setting.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DetectConfig {
    /// How readily `spike`, `regression` and `replay_drop` fire. The default is `normal`.
    pub sensitivity: Option<Sensitivity>,
    /// How long a source may be unreachable before `source_down` fires. The default is 30s.
    pub source_grace: Option<Span>,
    /// Settings for some queues or job types. For each setting, the most specific rule that has it wins.
    pub rules: BTreeMap<String, RuleOverride>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Sensitivity {
    /// Alerts only on clear problems. Alerts come later, and very few are false.
    Low,
    /// Alerts early. False alerts are rare enough to page a person.
    Normal,
    /// Alerts at the first signs of a problem, with more false alerts.
    High,
}

/// One `[detect.rules.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "DetectRule")]
pub struct RuleOverride {
    /// The queues that this rule is for. Leave it out for all.
    pub queue: Globs,
    /// The job types that this rule is for. Leave it out for all.
    pub job_type: Globs,
    /// How readily `spike`, `regression` and `replay_drop` fire here.
    pub sensitivity: Option<Sensitivity>,
    /// Fewer dead letters than this are never a spike or regression. The default is 3.
    pub min_deaths: Option<NonZeroU32>,
    /// How long inflow must be normal before a spike or regression resolves. Raise it if failures come in waves.
    /// The default is 1m.
    pub resolve_after: Option<Span>,
    /// Whether a cause that often bursts and recovers by itself alerts only on a larger or longer burst. The default
    /// is true.
    pub ignore_usual_bursts: Option<bool>,
    /// Fire `critical` when such a job is dead-lettered, even if that is usual.
    pub critical: Option<bool>,
    /// How many dead letters within `critical_window` fire `critical`. The default is 1.
    pub critical_threshold: Option<NonZeroU32>,
    /// The time over which `critical_threshold` is counted. The alert resolves after this long below the threshold.
    /// The default is 15m.
    pub critical_window: Option<Span>,
    /// Fire `depth` when the queue holds more dead letters than this.
    pub depth: Option<u64>,
    /// Fire `oldest_age` when a dead letter has waited longer than this.
    pub oldest_age: Option<Span>,
    /// Fire `expiring` this long before retention or a TTL deletes dead letters. The default is 24h.
    pub expiring: Option<Span>,
    /// The severity of every alert here, in place of each rule's own.
    pub severity: Option<Severity>,
    /// Rules that never fire here, such as `["spike", "expiring"]`.
    pub off: Option<Vec<Rule>>,
}

/// The contents of `rules/defaults.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DefaultRules {
    source_grace: Span,
    every_queue: RuleOverride,
    severity: BTreeMap<Rule, Severity>,
}

static DEFAULTS: LazyLock<DefaultRules> = LazyLock::new(|| {
    let file = config::File::from_str(include_str!("../../rules/defaults.toml"), config::FileFormat::Toml);
    let defaults = config::Config::builder().add_source(file).build().and_then(config::Config::try_deserialize);
    defaults.expect("rules/defaults.toml is compiled in, and the tests load it")
});

impl DetectConfig {
    /// Refuses a rule that could never have the effect that its author meant.
    pub fn check(&self) -> Result<(), String> {
        for (name, rule) in &self.rules {
            let has_queue_limit = rule.depth.is_some() || rule.oldest_age.is_some() || rule.expiring.is_some();
            let tunes_critical = rule.critical_threshold.is_some() || rule.critical_window.is_some();
            let problem = if has_queue_limit && !rule.job_type.is_empty() {
                "depth, oldest_age and expiring are limits on a whole queue, so move them to a rule without job_type"
            } else if tunes_critical && self.rules.values().all(|rule| rule.critical != Some(true)) {
                "critical_threshold and critical_window do nothing without critical = true"
            } else if rule.critical_window == Some(Span::ZERO) {
                "critical_window must be longer than zero"
            } else {
                continue;
            };
            return Err(format!("detect.rules.{name}: {problem}"));
        }
        Ok(())
    }

    pub fn is_critical(&self, queue: &str, job_type: &str) -> bool {
        self.settings(Some(queue), None, Some(job_type)).critical()
    }

    pub(super) fn source_grace(&self) -> Span {
        self.source_grace.unwrap_or(DEFAULTS.source_grace)
    }

    pub(super) fn settings<'a>(
        &'a self,
        queue: Option<&'a str>,
        origin: Option<&'a str>,
        job_type: Option<&'a str>,
    ) -> RuleSettings<'a> {
        RuleSettings { config: self, queue, origin, job_type }
    }
}

/// The settings for one source, queue or job type. Each is looked up when it is asked for.
#[derive(Clone, Copy)]
pub(super) struct RuleSettings<'a> {
    config: &'a DetectConfig,
    queue: Option<&'a str>,
    origin: Option<&'a str>,
    job_type: Option<&'a str>,
}

impl RuleSettings<'_> {
    pub fn is_on(&self, rule: Rule) -> bool {
        let is_off = self.configured(|table| Some(table.off.as_ref()?.contains(&rule)));
        is_off != Some(true)
    }

    pub fn severity(&self, rule: Rule) -> Severity {
        // A spike of a critical job type is as severe as the `critical` rule.
        let default_of = if self.critical() && rule.is_inflow() { Rule::Critical } else { rule };
        self.configured(|table| table.severity)
            .or(DEFAULTS.severity.get(&default_of).copied())
            .unwrap_or(Severity::Warning)
    }

    /// The factor by which the sensitivity scales the surprise that a statistical rule needs. A higher factor
    /// alerts later, and less often by chance. docs/detection.md has the measured effect of these three estimates.
    pub fn threshold_factor(&self) -> f64 {
        match self.configured(|rule| rule.sensitivity).or(self.config.sensitivity).or(DEFAULTS.every_queue.sensitivity)
        {
            Some(Sensitivity::Low) => 1.6,
            Some(Sensitivity::Normal) | None => 1.0,
            Some(Sensitivity::High) => 0.65,
        }
    }

    pub fn min_deaths(&self) -> f64 {
        self.configured_or_default(|rule| rule.min_deaths).map_or(1, NonZeroU32::get).into()
    }

    pub fn resolve_after(&self) -> Span {
        self.configured_or_default(|rule| rule.resolve_after).unwrap_or_default()
    }

    pub fn ignore_usual_bursts(&self) -> bool {
        self.configured_or_default(|rule| rule.ignore_usual_bursts).unwrap_or_default()
    }

    pub fn critical(&self) -> bool {
        self.configured_or_default(|rule| rule.critical).unwrap_or_default()
    }

    pub fn critical_threshold(&self) -> u64 {
        self.configured_or_default(|rule| rule.critical_threshold).map_or(1, NonZeroU32::get).into()
    }

    pub fn critical_window(&self) -> Span {
        self.configured_or_default(|rule| rule.critical_window).unwrap_or_default()
    }

    pub fn depth(&self) -> Option<u64> {
        self.limit(Rule::Depth, |rule| rule.depth)
    }

    pub fn oldest_age(&self) -> Option<Span> {
        self.limit(Rule::OldestAge, |rule| rule.oldest_age)
    }

    pub fn expiring(&self) -> Option<Span> {
        self.limit(Rule::Expiring, |rule| rule.expiring)
    }

    /// The limit of a rule, or `None` if it has none or is turned off.
    fn limit<T>(&self, rule: Rule, field: impl Fn(&RuleOverride) -> Option<T>) -> Option<T> {
        if self.is_on(rule) { self.configured_or_default(field) } else { None }
    }

    fn configured_or_default<T>(&self, field: impl Fn(&RuleOverride) -> Option<T>) -> Option<T> {
        self.configured(&field).or_else(|| field(&DEFAULTS.every_queue))
    }

    /// The value from the most specific `[detect.rules]` table that matches and has this field. The job type counts
    /// before the queue. Between equally specific tables, the name that is last in the alphabet wins.
    fn configured<T>(&self, field: impl Fn(&RuleOverride) -> Option<T>) -> Option<T> {
        // An alert without a queue or job type matches only patterns that match everything.
        let specificity = |globs: &Globs, name: Option<&str>| match name {
            Some(name) => globs.specificity(name),
            None => globs.specificity("").filter(|&literals| literals == 0),
        };
        let candidates = self.config.rules.values().filter_map(|rule| {
            let value = field(rule)?;
            let queue = specificity(&rule.queue, self.queue).max(specificity(&rule.queue, self.origin))?;
            let job_type = specificity(&rule.job_type, self.job_type)?;
            Some((job_type, queue, value))
        });
        candidates.max_by_key(|(job_type, queue, _)| (*job_type, *queue)).map(|(.., value)| value)
    }
}
