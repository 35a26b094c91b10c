//! One attempt to call a receiver. Each file here knows one protocol.

mod alertmanager;
mod pagerduty;
mod slack;
mod webhook;

use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{Client, StatusCode};
use serde::{Deserialize, Serialize};

pub(super) use webhook::signing_key;

use super::{Message, Notification, ReceiverConfig, ReceiverKind};
use crate::model::{Alert, Time};
use crate::net::describe;

const TIMEOUT: Duration = Duration::from_secs(10);

/// An alert with what the config and the throttles add to it. A webhook carries this in `data`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlertData {
    #[serde(flatten)]
    pub alert: Alert,
    pub reminder: bool,
    pub owner: Option<String>,
    pub runbook: Option<String>,
    /// The share of the job type that producers are told to let through, if it is throttled.
    pub admit: Option<f64>,
}

/// No message holds the URL, which is a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{reason}")]
    Retry { reason: String, after: Option<Duration> },
    #[error("refused for good with {0}")]
    Refused(StatusCode),
    #[error("answered 410 Gone, and is not called again until the config is reloaded")]
    Gone,
}

impl ReceiverConfig {
    /// A secret.
    pub fn url(&self) -> &str {
        self.url.as_ref().map_or(pagerduty::URL, |url| url.expose())
    }
}

/// `notifications` are as many as `Pace::batch` allows, and none for a heartbeat.
pub async fn send(
    client: &Client,
    receiver: &ReceiverConfig,
    notifications: &[Notification],
    now: Time,
) -> Result<(), Failure> {
    let url = receiver.url();
    let alerts: Vec<&AlertData> = (notifications.iter())
        .filter_map(|notification| if let Message::Alert(data) = &notification.message { Some(&**data) } else { None })
        .collect();
    let request = match (receiver.kind, notifications, &alerts[..]) {
        (ReceiverKind::Heartbeat, ..) => client.get(url),
        (ReceiverKind::Webhook | ReceiverKind::ThrottleWebhook, [notification], _) => {
            webhook::request(client.post(url), receiver, notification, now)
        }
        (ReceiverKind::Slack, _, [_, ..]) => client.post(url).json(&slack::body(&alerts)),
        (ReceiverKind::Alertmanager, _, [_, ..]) => {
            client.post(alertmanager::url(url)).json(&alertmanager::body(&alerts, now))
        }
        (ReceiverKind::Pagerduty, _, [data]) => client.post(url).json(&pagerduty::body(receiver, data)),
        // The receiver changed its type while these waited, and has no form for them.
        _ => return Ok(()),
    };
    let reply = request
        .timeout(TIMEOUT)
        .send()
        .await
        .map_err(|error| Failure::Retry { reason: describe(error), after: None })?;
    let status = reply.status();
    match (receiver.kind, status.as_u16()) {
        (_, 200..300) => Ok(()),
        (ReceiverKind::Webhook | ReceiverKind::ThrottleWebhook, 410) => Err(Failure::Gone),
        (ReceiverKind::Slack, 400 | 403 | 404 | 410) | (ReceiverKind::Alertmanager | ReceiverKind::Pagerduty, 400) => {
            Err(Failure::Refused(status))
        }
        _ => {
            let after = reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()).and_then(|text| {
                text.parse()
                    .map(Duration::from_secs)
                    .ok()
                    .or_else(|| Some((text.parse::<Time>().ok()? - now).duration()))
            });
            Err(Failure::Retry { reason: format!("answered {status}"), after })
        }
    }
}

/// Of several notifications about one alert, the last says it all.
fn latest<'a>(alerts: &[&'a AlertData]) -> Vec<&'a AlertData> {
    let mut seen = std::collections::HashSet::new();
    let mut latest: Vec<_> = alerts.iter().rev().copied().filter(|data| seen.insert(data.alert.key())).collect();
    latest.reverse();
    latest
}
