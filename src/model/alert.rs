//! Alerts. The detector raises them, and the outbox delivers them to receivers such as Slack.
//!
//! The detector's checkpoint stores these types by the order of their fields and variants, so that order must not change.
//! `layout.rs` says how to add a field.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use siphasher::sip::SipHasher13;
use utoipa::ToSchema;

use super::{CauseId, Globs, Name, Nature, QueuePattern, QueuePatterns, Root, Time, UNKNOWN, layout};

/// An alert, as it was when it fired, was updated or resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(remote = "Self")]
pub struct Alert {
    /// When it entered this state.
    pub at: Time,
    pub state: AlertState,
    pub rule: Rule,
    /// This can rise while the alert fires, but it never falls.
    pub severity: Severity,
    pub source: Name,
    /// The dead letter queue. Null for an alert on a whole source.
    pub queue: Option<Name>,
    /// The queue that producers write to, where that is another.
    pub origin: Option<Name>,
    /// Null for an alert on a whole queue.
    pub job_type: Option<Name>,
    pub cause: Option<CauseId>,
    pub cause_title: Option<String>,
    pub nature: Option<Nature>,
    /// A sentence or two on what was seen, what was expected, and since when.
    pub summary: String,
    /// The service whose deploy is blamed.
    pub service: Option<Name>,
    /// The version of the deploy that is blamed. With no `service`, it is a new version seen on the dead letters.
    pub version: Option<Name>,
    pub deploy_url: Option<String>,
    /// The version that was deployed when the failures ended.
    pub ended_by: Option<Name>,
    pub evidence: Option<Evidence>,
    pub fired_at: Time,
    /// The address of the page that shows the alert. A backtest leaves it out.
    pub link: Option<String>,
    /// The id of this firing. The updates and the resolution have the same id, and a later firing has another.
    #[serde(default, deserialize_with = "layout::since::<2, _, _>")]
    pub id: Name,
    /// The id of the incident that the alert belongs to.
    #[serde(default, deserialize_with = "layout::since::<2, _, _>")]
    pub incident: Option<Name>,
    /// Null for the first alert of a job type. While that one fires, each unrelated problem gets an alert with
    /// another value here.
    #[serde(default, deserialize_with = "layout::since::<2, _, _>")]
    pub problem: Option<Name>,
    /// What went wrong, whichever function met it. Null while no cause is known.
    #[serde(default, deserialize_with = "layout::since::<2, _, _>")]
    pub root: Option<Root>,
    /// Every cause that the alert covers. It is empty if the alert is not limited to some causes.
    #[serde(default, deserialize_with = "layout::since::<2, _, _>")]
    pub causes: Vec<CauseId>,
    /// When the cause came back, if a person had marked it as resolved.
    #[serde(default, deserialize_with = "layout::since::<2, _, _>")]
    pub returned_at: Option<Time>,
}

impl Serialize for Alert {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Alert {
    /// Reads the fields as derived, and gives an id to an alert that was stored without one.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut alert = Self::deserialize(deserializer)?;
        if alert.id.is_empty() {
            alert.assign_id();
        }
        Ok(alert)
    }
}

impl Alert {
    /// A firing alert with only its rule, severity and source filled in.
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
            id: Name::default(),
            incident: None,
            problem: None,
            root: None,
            causes: Vec::new(),
            returned_at: None,
        }
    }

    /// Sets the id from the key and from the time at which the alert fired.
    pub fn assign_id(&mut self) {
        let firing = format!("{}@{}", self.key(), self.fired_at.millis());
        self.id = format!("{:012x}", SipHasher13::new().hash(firing.as_bytes()) >> 16).into();
    }

    /// The text that identifies the alert from firing to resolution.
    /// It stays the same when a spike becomes a regression, and it is the same on both instances of a redundant pair.
    pub fn key(&self) -> String {
        let escape = |name: &Option<Name>| name.as_deref().unwrap_or_default().replace('%', "%25").replace('/', "%2F");
        let key = format!("{}/{}/{}/{}", self.rule.family(), self.source, escape(&self.queue), escape(&self.job_type));
        if self.problem.is_some() { format!("{key}/{}", escape(&self.problem)) } else { key }
    }

    /// Its queue or, for an alert on a whole source, all queues of that source.
    pub fn queues(&self) -> QueuePattern {
        match &self.queue {
            Some(queue) => QueuePattern::exactly(&self.source, queue),
            None => QueuePattern { source: Globs::literal([&*self.source]), queue: Globs::default() },
        }
    }

    /// Whether all that it is about belongs to `queues`.
    pub fn is_within(&self, queues: &QueuePatterns) -> bool {
        match &self.queue {
            Some(queue) => queues.has_queue(&self.source, queue),
            None => queues.has_whole_source(&self.source),
        }
    }

    /// A title that says what is wrong and where.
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

    /// The deploy or version that is blamed, such as "billing 4f2a91c".
    pub fn blamed(&self) -> Option<String> {
        Some(format!("{} {}", self.service.as_deref().unwrap_or("version"), self.version.as_ref()?))
    }
}

/// The figures that made an alert fire.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Evidence {
    /// What was measured. The unit depends on the rule: dead letters, seconds, or a share of replays.
    pub observed: f64,
    /// What is usual, or the limit that was passed.
    pub expected: f64,
    /// The length of time over which it was measured.
    pub window_seconds: Option<f64>,
    /// When the problem began.
    pub since: Time,
    /// The share of the job type's jobs that die, where throughput is known.
    pub failure_share: Option<f64>,
}

/// What has just happened to an alert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AlertState {
    Firing,
    /// It is still firing, and something important about it has changed.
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

/// The reason for which an alert fires.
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
    /// A job type has far more dead letters than usual.
    Spike,
    /// Dead letters rose after a deploy or with a new version, or a resolved cause has returned.
    Regression,
    /// Fewer replays succeed than before.
    ReplayDrop,
    /// A job type that the config marks as critical has a dead letter.
    Critical,
    /// The oldest dead letter in a queue is older than its limit.
    OldestAge,
    /// A queue holds more dead letters than its limit.
    Depth,
    /// The broker will soon delete dead letters.
    Expiring,
    /// dlqd cannot reach a source.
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

    /// Whether this is `Spike` or `Regression`. The two are one alert on new dead letters, with different explanations.
    pub fn is_inflow(self) -> bool {
        matches!(self, Self::Spike | Self::Regression)
    }

    /// The name of the rule, except that a spike and a regression share the name "inflow".
    pub fn family(self) -> &'static str {
        if self.is_inflow() { "inflow" } else { self.as_str() }
    }
}

/// How urgent an alert is. Receivers can filter on it.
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
