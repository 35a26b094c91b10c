//! The config of alert delivery: the `[alerts]`, `[receivers]` and `[queues]` tables.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Alert, Globs, Name, Rule, Secret, Severity, Span};

/// The `[alerts]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AlertsConfig {
    /// How often Slack and webhooks are reminded of an alert that still fires. "0s" turns reminders off.
    pub remind_every: Span,
}

impl Default for AlertsConfig {
    fn default() -> Self {
        Self { remind_every: Span::from_hours(4) }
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
                self.secret.is_some() && super::receivers::signing_key(self).is_none(),
                "secret must be whsec_ and then base64",
            ),
            (self.every.is_some() && self.kind != ReceiverKind::Heartbeat, "every is only for a heartbeat"),
            (self.every.is_some_and(|every| every < Span::from_secs(1)), "every must be at least 1s"),
        ];
        problems.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, problem)| Err(problem))
    }

    pub fn takes_alerts(&self) -> bool {
        !matches!(self.kind, ReceiverKind::ThrottleWebhook | ReceiverKind::Heartbeat)
    }

    /// Whether an alert passes the receiver's filters.
    pub(super) fn wants(&self, alert: &Alert) -> bool {
        if !self.takes_alerts() || self.min_severity.is_some_and(|least| alert.severity < least) {
            return false;
        }
        // An unreachable source may hide a problem in any queue, so that alert passes the other filters.
        if alert.rule == Rule::SourceDown {
            return true;
        }
        [&alert.queue, &alert.origin].into_iter().flatten().any(|queue| self.queue.admits(queue))
            && self.job_type.admits(alert.job_type.as_deref().unwrap_or_default())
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
            .filter_map(|(pattern, info)| Some((Globs::new([pattern]).specificity(queue)?, info)))
            .collect();
        matching.sort_by_key(|(specificity, _)| *specificity);
        let best =
            |field: fn(&QueueInfo) -> &Option<String>| matching.iter().rev().find_map(|(_, info)| field(info).clone());
        QueueInfo { owner: best(|info| &info.owner), runbook: best(|info| &info.runbook) }
    }
}
