//! Makes one attempt to call a receiver, and says whether a failure is worth a retry. Each file here builds the
//! request of one protocol.

mod alertmanager;
mod pagerduty;
mod slack;
mod slack_markup;
mod webhook;

use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{Client, Response, StatusCode};

pub(super) use webhook::signing_key;

use super::{AlertData, Notification, ReceiverConfig, ReceiverKind};
use crate::model::Time;
use crate::net::describe;

/// How long a receiver may take to answer. A longer time delays the retry, and a shorter one causes duplicates.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Why a call failed. No message contains the URL, because that is a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeliveryFailure {
    /// The call should be made again, and no sooner than `after` if the receiver asked for that.
    #[error("{reason}")]
    Retry { reason: String, after: Option<Duration> },
    /// The receiver will never accept these notifications.
    #[error("refused for good with {0}")]
    Refused(StatusCode),
    /// The webhook wants no more calls.
    #[error("answered 410 Gone, and is not called again until the config is reloaded")]
    Gone,
}

impl ReceiverConfig {
    /// The URL to call. It is a secret, so never log it.
    pub fn url(&self) -> &str {
        self.url.as_ref().map_or(pagerduty::URL, |url| url.expose())
    }
}

/// Calls the receiver once. Give it at most `Pace::batch` notifications, and none for a heartbeat.
pub async fn send(
    client: &Client,
    receiver: &ReceiverConfig,
    notifications: &[Notification],
    now: Time,
) -> Result<(), DeliveryFailure> {
    let url = receiver.url();
    let alerts: Vec<&AlertData> = notifications.iter().filter_map(|it| it.message.as_alert()).collect();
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
        // The receiver's type was changed while these waited, and the new type cannot carry them.
        _ => return Ok(()),
    };
    let reply = request
        .timeout(TIMEOUT)
        .send()
        .await
        .map_err(|error| DeliveryFailure::Retry { reason: describe(error), after: None })?;
    let status = reply.status();
    match (receiver.kind, status.as_u16()) {
        (_, 200..300) => Ok(()),
        (ReceiverKind::Webhook | ReceiverKind::ThrottleWebhook, 410) => Err(DeliveryFailure::Gone),
        (ReceiverKind::Slack, 400 | 403 | 404 | 410) | (ReceiverKind::Alertmanager | ReceiverKind::Pagerduty, 400) => {
            Err(DeliveryFailure::Refused(status))
        }
        _ => Err(DeliveryFailure::Retry { reason: format!("answered {status}"), after: retry_after(&reply, now) }),
    }
}

/// The delay in a `Retry-After` header, which holds either seconds or a date.
fn retry_after(reply: &Response, now: Time) -> Option<Duration> {
    let text = reply.headers().get(RETRY_AFTER)?.to_str().ok()?;
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => Some((text.parse::<Time>().ok()? - now).duration()),
    }
}

/// Keeps only the last notification about each alert, because that one has its current state.
fn latest_per_alert<'a>(alerts: &[&'a AlertData]) -> Vec<&'a AlertData> {
    let mut seen = std::collections::HashSet::new();
    let mut latest = Vec::new();
    for &data in alerts.iter().rev() {
        if seen.insert(data.alert.key()) {
            latest.push(data);
        }
    }
    latest.reverse();
    latest
}
