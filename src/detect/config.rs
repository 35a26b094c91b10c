//! The `[detect]` table, laid over the defaults in `rules/defaults.toml`.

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
    /// Settings for some queues or job types. For each setting, the most exact rule that has it wins.
    pub rules: BTreeMap<String, Override>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Sensitivity {
    /// Only trouble that is beyond doubt: later alerts, and hardly any false ones.
    Low,
    /// Early alerts, and false ones seldom enough to page a person.
    Normal,
    /// The first signs of trouble, at the cost of more false alerts.
    High,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "DetectRule")]
pub struct Override {
    /// The queues that this rule is for. Leave it out for all.
    pub queue: Globs,
    /// The job types that this rule is for. Leave it out for all.
    pub job_type: Globs,
    /// How readily `spike`, `regression` and `replay_drop` fire here.
    pub sensitivity: Option<Sensitivity>,
    /// Fewer dead letters than this are never a spike or regression. The default is 3.
    pub min_deaths: Option<NonZeroU32>,
    /// The shortest calm that resolves a spike or regression. Raise it for trouble that comes in waves. The default is 1m.
    pub resolve_after: Option<Span>,
    /// Fire `critical` when such a job dead-letters, however usual that is.
    pub critical: Option<bool>,
    /// How many dead letters within `critical_window` fire `critical`. The default is 1.
    pub critical_threshold: Option<NonZeroU32>,
    /// The time over which `critical_threshold` is counted, and the calm that resolves. The default is 15m.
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Defaults {
    source_grace: Span,
    every_queue: Override,
    severity: BTreeMap<Rule, Severity>,
}

static DEFAULTS: LazyLock<Defaults> = LazyLock::new(|| {
    let file = config::File::from_str(include_str!("../../rules/defaults.toml"), config::FileFormat::Toml);
    let defaults = config::Config::builder().add_source(file).build().and_then(config::Config::try_deserialize);
    defaults.expect("rules/defaults.toml is compiled in, and the tests load it")
});

impl DetectConfig {
    /// Refuses a rule that could never have the effect that its author meant.
    pub fn check(&self) -> Result<(), String> {
        for (name, rule) in &self.rules {
            let of_queue = rule.depth.is_some() || rule.oldest_age.is_some() || rule.expiring.is_some();
            let tunes_critical = rule.critical_threshold.is_some() || rule.critical_window.is_some();
            let problem = if of_queue && !rule.job_type.is_empty() {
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
    ) -> Settings<'a> {
        Settings { config: self, queue, origin, job_type }
    }
}

/// The settings for one source, queue or job type. Each is looked up when it is asked for.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    config: &'a DetectConfig,
    queue: Option<&'a str>,
    origin: Option<&'a str>,
    job_type: Option<&'a str>,
}

impl Settings<'_> {
    pub fn is_on(&self, rule: Rule) -> bool {
        !self.chosen(|given| Some(given.off.as_ref()?.contains(&rule))).unwrap_or_default()
    }

    pub fn severity(&self, rule: Rule) -> Severity {
        let usual = if self.critical() && rule.is_inflow() { Rule::Critical } else { rule };
        self.chosen(|given| given.severity).or(DEFAULTS.severity.get(&usual).copied()).unwrap_or(Severity::Warning)
    }

    /// Scales the evidence that a statistical rule asks for.
    pub fn caution(&self) -> f64 {
        match self.chosen(|given| given.sensitivity).or(self.config.sensitivity).or(DEFAULTS.every_queue.sensitivity) {
            Some(Sensitivity::Low) => 1.6,
            Some(Sensitivity::Normal) | None => 1.0,
            Some(Sensitivity::High) => 0.65,
        }
    }

    pub fn min_deaths(&self) -> f64 {
        self.get(|given| given.min_deaths).map_or(1, NonZeroU32::get).into()
    }

    pub fn resolve_after(&self) -> Span {
        self.get(|given| given.resolve_after).unwrap_or_default()
    }

    pub fn critical(&self) -> bool {
        self.get(|given| given.critical).unwrap_or_default()
    }

    pub fn critical_threshold(&self) -> u64 {
        self.get(|given| given.critical_threshold).map_or(1, NonZeroU32::get).into()
    }

    pub fn critical_window(&self) -> Span {
        self.get(|given| given.critical_window).unwrap_or_default()
    }

    pub fn depth(&self) -> Option<u64> {
        self.get(|given| given.depth).filter(|_| self.is_on(Rule::Depth))
    }

    pub fn oldest_age(&self) -> Option<Span> {
        self.get(|given| given.oldest_age).filter(|_| self.is_on(Rule::OldestAge))
    }

    pub fn expiring(&self) -> Option<Span> {
        self.get(|given| given.expiring).filter(|_| self.is_on(Rule::Expiring))
    }

    fn get<T>(&self, field: impl Fn(&Override) -> Option<T>) -> Option<T> {
        self.chosen(&field).or_else(|| field(&DEFAULTS.every_queue))
    }

    /// Between equally exact rules, the last name in the alphabet wins.
    fn chosen<T>(&self, field: impl Fn(&Override) -> Option<T>) -> Option<T> {
        let fit = |globs: &Globs, name: Option<&str>| match name {
            Some(name) => globs.specificity(name),
            None => globs.specificity("").filter(|&literals| literals == 0),
        };
        let candidates = self.config.rules.values().filter_map(|rule| {
            let value = field(rule)?;
            let queue = fit(&rule.queue, self.queue).max(fit(&rule.queue, self.origin))?;
            Some(((fit(&rule.job_type, self.job_type)?, queue), value))
        });
        candidates.max_by_key(|(exactness, _)| *exactness).map(|(_, value)| value)
    }
}
