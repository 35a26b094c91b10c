use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{CauseId, Name, Nature, Time, UNKNOWN};

/// An alert as of one change of state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Alert {
    pub at: Time,
    pub state: AlertState,
    pub rule: Rule,
    /// Fixed from firing to resolution, because Alertmanager takes it as part of the identity.
    pub severity: Severity,
    pub source: Name,
    pub queue: Option<Name>,
    /// The queue that producers write to, where that is another.
    pub origin: Option<Name>,
    pub job_type: Option<Name>,
    pub cause: Option<CauseId>,
    pub cause_title: Option<String>,
    pub nature: Option<Nature>,
    /// What was seen, what was expected, over what window and since when, in a sentence or two.
    pub summary: String,
    /// The service whose deploy is blamed.
    pub service: Option<Name>,
    /// The deploy that is blamed or, without a `service`, the new version on the dead letters.
    pub version: Option<Name>,
    pub deploy_url: Option<String>,
    /// The version that was deployed when the trouble ended.
    pub ended_by: Option<Name>,
    pub evidence: Option<Evidence>,
    pub fired_at: Time,
    /// The page that shows it. Only the daemon sets this.
    pub link: Option<String>,
}

impl Alert {
    /// A firing alert that says nothing yet beyond its rule and source.
    pub fn bare(rule: Rule, severity: Severity, source: Name, at: Time) -> Self {
        Self {
            at,
            state: AlertState::Firing,
            rule,
            severity,
            source,
            queue: None,
            origin: None,
            job_type: None,
            cause: None,
            cause_title: None,
            nature: None,
            summary: String::new(),
            service: None,
            version: None,
            deploy_url: None,
            ended_by: None,
            evidence: None,
            fired_at: at,
            link: None,
        }
    }

    /// Names the alert from firing to resolution, whatever explains it, and alike on both of a redundant pair.
    pub fn key(&self) -> String {
        let part = |name: &Option<Name>| name.as_deref().unwrap_or_default().replace('%', "%25").replace('/', "%2F");
        format!("{}/{}/{}/{}", self.rule.family(), self.source, part(&self.queue), part(&self.job_type))
    }

    /// What is wrong and where, in a few words.
    pub fn headline(&self) -> String {
        let place = match (&self.job_type, &self.queue) {
            (Some(job_type), Some(queue)) if *job_type != UNKNOWN => format!("{job_type} in {queue}"),
            (_, Some(queue)) => queue.to_string(),
            (_, None) => self.source.to_string(),
        };
        match self.rule {
            Rule::Spike => format!("Spike: {place}"),
            Rule::Regression => format!("Regression: {place}"),
            Rule::ReplayDrop => format!("Replays are failing: {place}"),
            Rule::Critical => format!("Critical job failed: {place}"),
            Rule::OldestAge => format!("Old dead letters: {place}"),
            Rule::Depth => format!("Too many dead letters: {place}"),
            Rule::Expiring => format!("Dead letters are about to expire: {place}"),
            Rule::SourceDown => format!("Cannot see {place}"),
        }
    }

    /// The deploy or version that is blamed, as "billing 4f2a91c".
    pub fn blamed(&self) -> Option<String> {
        Some(format!("{} {}", self.service.as_deref().unwrap_or("version"), self.version.as_ref()?))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Evidence {
    /// Dead letters, or the rule's own unit: seconds of age, a share of replays.
    pub observed: f64,
    /// What is usual, or the limit that was passed.
    pub expected: f64,
    pub window_seconds: Option<f64>,
    /// When the trouble began.
    pub since: Time,
    /// The share of the job type's jobs that die, where throughput is known.
    pub failure_share: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AlertState {
    Firing,
    Updated,
    Resolved,
}

impl AlertState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Firing => "firing",
            Self::Updated => "updated",
            Self::Resolved => "resolved",
        }
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
    ToSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Rule {
    Spike,
    Regression,
    ReplayDrop,
    Critical,
    OldestAge,
    Depth,
    Expiring,
    SourceDown,
}

impl Rule {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Spike => "spike",
            Self::Regression => "regression",
            Self::ReplayDrop => "replay_drop",
            Self::Critical => "critical",
            Self::OldestAge => "oldest_age",
            Self::Depth => "depth",
            Self::Expiring => "expiring",
            Self::SourceDown => "source_down",
        }
    }

    /// `spike` and `regression` are two explanations of one alert on inflow.
    pub fn is_inflow(self) -> bool {
        matches!(self, Self::Spike | Self::Regression)
    }

    pub fn family(self) -> &'static str {
        if self.is_inflow() { "inflow" } else { self.as_str() }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, schemars::JsonSchema, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

impl Severity {
    pub const ALL: [Self; 3] = [Self::Info, Self::Warning, Self::Critical];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}
