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

pub(super) use alertmanager::{AlertmanagerLabels, alertmanager_labels};
pub(super) use pagerduty::key_of_alert;

use super::{AlertData, IncidentData, Message, Notification, ReceiverConfig, ReceiverKind};
use crate::model::Time;
use crate::net::{client_for, describe, trusting};

/// How long a receiver may take to answer. A longer time delays the retry, and a shorter one causes duplicates.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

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

    /// The client for calls to this receiver, with its extra headers and its certificates.
    pub fn client(&self) -> anyhow::Result<Client> {
        let builder = client_for(self.url()).default_headers(self.header_map().unwrap_or_default());
        Ok(trusting(builder, self.ca.as_deref())?.build()?)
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
    let request = match (receiver.kind, notifications) {
        (ReceiverKind::Heartbeat, _) => Some(client.get(url)),
        (ReceiverKind::Webhook | ReceiverKind::ThrottleWebhook, [notification]) => {
            webhook::request(client.post(url), receiver, notification, now)
        }
        (kind, _) => {
            let url = if kind == ReceiverKind::Alertmanager { alertmanager::url(url) } else { url.into() };
            json_body(receiver, notifications, now).map(|body| client.post(url).json(&body))
        }
    };
    // The receiver's type was changed while these waited, and the new type cannot carry them.
    let Some(request) = request else { return Ok(()) };
    let reply = request
        .timeout(CALL_TIMEOUT)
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

/// The body of a call to Slack, Alertmanager or PagerDuty. It is `None` if the receiver can carry no notification.
fn json_body(receiver: &ReceiverConfig, notifications: &[Notification], now: Time) -> Option<serde_json::Value> {
    if let [Notification { message: Message::Notice(notice), .. }] = notifications {
        return match receiver.kind {
            ReceiverKind::Slack => Some(slack::notice_body(notice)),
            ReceiverKind::Alertmanager => Some(alertmanager::notice_body(notice, now)),
            _ => Some(pagerduty::notice_body(receiver, notice)),
        };
    }
    if receiver.kind == ReceiverKind::Alertmanager {
        let alerts: Vec<&AlertData> = notifications.iter().filter_map(|it| it.message.as_alert()).collect();
        return (!alerts.is_empty()).then(|| alertmanager::body(&alerts, now));
    }
    let as_incident = |notification: &Notification| match &notification.message {
        Message::Incident(data) => Some(IncidentData::clone(data)),
        other => other.as_alert().map(IncidentData::of_alert),
    };
    let incidents: Vec<IncidentData> = notifications.iter().filter_map(as_incident).collect();
    let first = incidents.first()?;
    Some(if receiver.kind == ReceiverKind::Slack { slack::body(&incidents) } else { pagerduty::body(receiver, first) })
}

/// The delay in a `Retry-After` header, which holds either seconds or a date.
fn retry_after(reply: &Response, now: Time) -> Option<Duration> {
    let text = reply.headers().get(RETRY_AFTER)?.to_str().ok()?;
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => Some((text.parse::<Time>().ok()? - now).duration()),
    }
}
