//! The config of alert delivery: the `[alerts]`, `[receivers]` and `[queues]` tables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::incidents::IncidentPlace;
use crate::model::{Alert, Globs, Name, Rule, Secret, Severity, SigningKey, Span, without_retrying};

/// The `[alerts]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AlertsConfig {
    /// How often Slack and webhooks are reminded of a problem that nobody has acknowledged. "0s" turns reminders off.
    pub remind_every: Span,
    /// A name that keeps this instance's incidents apart from those of others in PagerDuty and Alertmanager.
    /// Give both instances of a redundant pair the same one.
    pub scope: String,
}

impl Default for AlertsConfig {
    fn default() -> Self {
        Self { remind_every: Span::from_hours(4), scope: String::new() }
    }
}

/// One `[queues."PATTERN"]` table. If several match a queue, each key comes from the most specific one that has it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QueueInfo {
    /// The team or person to name in alerts.
    pub owner: Option<String>,
    /// A link to instructions for the person on call.
    pub runbook: Option<String>,
}

/// One `[receivers.NAME]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReceiverConfig {
    #[serde(rename = "type")]
    pub kind: ReceiverKind,
    /// The URL to call. For Alertmanager, the address of one instance. PagerDuty needs it only for another region.
    pub url: Option<Secret>,
    /// The secret that signs a webhook's calls: whsec_ followed by a key in base64.
    pub secret: Option<Secret>,
    /// The integration key of a PagerDuty service.
    pub routing_key: Option<Secret>,
    /// Extra HTTP headers for each call, such as X-Scope-OrgID or Authorization. Each value is treated as a secret.
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
    /// A PEM file with the certificates to trust for this receiver, in place of the system's.
    pub ca: Option<PathBuf>,
    /// Send only the alerts of these sources.
    #[serde(default)]
    pub source: Globs,
    /// Send only the alerts of these queues.
    #[serde(default)]
    pub queue: Globs,
    /// Send only the alerts of these job types.
    #[serde(default)]
    pub job_type: Globs,
    /// Send only alerts of at least this severity.
    pub min_severity: Option<Severity>,
    /// How often a heartbeat is sent. One minute by default.
    pub every: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReceiverKind {
    Slack,
    Webhook,
    /// A webhook that receives changes of throttles, and no alerts.
    ThrottleWebhook,
    Alertmanager,
    Pagerduty,
    Heartbeat,
}

impl ReceiverConfig {
    pub fn new(kind: ReceiverKind, url: &str) -> Self {
        Self {
            kind,
            url: Some(url.into()),
            secret: None,
            routing_key: None,
            headers: BTreeMap::new(),
            ca: None,
            source: Globs::default(),
            queue: Globs::default(),
            job_type: Globs::default(),
            min_severity: None,
            every: None,
        }
    }

    /// Checks that the keys suit the type. The error starts with the wrong key. It never quotes a value, because
    /// values may be secrets.
    pub fn validate(&self) -> Result<(), &'static str> {
        let is_pagerduty = self.kind == ReceiverKind::Pagerduty;
        let is_webhook = matches!(self.kind, ReceiverKind::Webhook | ReceiverKind::ThrottleWebhook);
        let is_http =
            |url: &Secret| url::Url::parse(url.expose()).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
        let problems = [
            (self.url.is_none() && !is_pagerduty, "url is missing"),
            (!self.url.as_ref().is_none_or(is_http), "url is not an http:// or https:// URL"),
            (self.routing_key.is_none() && is_pagerduty, "routing_key is missing"),
            (self.routing_key.is_some() && !is_pagerduty, "routing_key is only for PagerDuty"),
            (self.secret.is_some() && !is_webhook, "secret is only for webhooks"),
            (
                self.secret.as_ref().is_some_and(|secret| SigningKey::parse(secret).is_none()),
                "secret must be whsec_ and then base64",
            ),
            (self.header_map().is_none(), "headers has a name or a value that HTTP does not allow"),
            (self.ca.is_some() && self.client().is_err(), "ca is not a readable file with certificates in PEM form"),
            (self.every.is_some() && self.kind != ReceiverKind::Heartbeat, "every is only for a heartbeat"),
            (self.every.is_some_and(|every| every < Span::from_secs(1)), "every must be at least 1s"),
        ];
        problems.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, problem)| Err(problem))
    }

    pub fn takes_alerts(&self) -> bool {
        !matches!(self.kind, ReceiverKind::ThrottleWebhook | ReceiverKind::Heartbeat)
    }

    /// The extra headers. It is `None` if one of them is not valid.
    pub(super) fn header_map(&self) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.headers {
            // A value that was read from a file may end in a line break.
            let mut value = HeaderValue::from_str(value.expose().trim()).ok()?;
            value.set_sensitive(true);
            headers.insert(HeaderName::from_bytes(name.as_bytes()).ok()?, value);
        }
        Some(headers)
    }

    /// Whether an alert passes the receiver's filters.
    pub(super) fn wants(&self, alert: &Alert) -> bool {
        if !self.takes_alerts() || !self.wants_severity(alert.severity) || !self.source.admits(&alert.source) {
            return false;
        }
        // An unreachable source may hide a problem in any of its queues, so that alert passes the other filters.
        if alert.rule == Rule::SourceDown {
            return true;
        }
        self.wants_queue([alert.queue.as_ref(), alert.origin.as_ref()])
            && self.job_type.admits(alert.job_type.as_deref().unwrap_or_default())
    }

    pub(super) fn wants_severity(&self, severity: Severity) -> bool {
        self.min_severity.is_none_or(|least| severity >= least)
    }

    /// Whether a place passes the receiver's filters. One that covers every job type passes any `job_type`.
    pub fn wants_place(&self, place: &IncidentPlace) -> bool {
        self.wants_queue_of(&place.source, &place.queue, place.origin.as_ref())
            && place.job_type.as_ref().is_none_or(|job_type| self.job_type.admits(job_type))
    }

    /// Whether a dead letter queue, or the queue that feeds it, passes the receiver's filters.
    pub fn wants_queue_of(&self, source: &str, queue: &Name, origin: Option<&Name>) -> bool {
        self.source.admits(source) && self.wants_queue([Some(queue), origin])
    }

    fn wants_queue(&self, names: [Option<&Name>; 2]) -> bool {
        names.into_iter().flatten().any(|name| self.queue.admits(name))
    }
}

impl ReceiverKind {
    /// Whether it is told of incidents. The other kinds that take alerts are told of each alert.
    pub(super) fn follows_incidents(self) -> bool {
        matches!(self, Self::Slack | Self::Pagerduty)
    }
}

/// The parts of the config that delivery depends on.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub config: AlertsConfig,
    pub receivers: BTreeMap<Name, ReceiverConfig>,
    pub queues: BTreeMap<String, QueueInfo>,
}

impl Routing {
    /// The owner and runbook of a queue, each from the most specific `[queues]` table that has it.
    pub fn queue_info(&self, queue: &str) -> QueueInfo {
        let mut matching: Vec<_> = self
            .queues
            .iter()
            .filter_map(|(pattern, info)| Some((Globs::new([pattern]).specificity(without_retrying(queue))?, info)))
            .collect();
        matching.sort_by_key(|(specificity, _)| *specificity);
        let best =
            |field: fn(&QueueInfo) -> &Option<String>| matching.iter().rev().find_map(|(_, info)| field(info).clone());
        QueueInfo { owner: best(|info| &info.owner), runbook: best(|info| &info.runbook) }
    }
}
