//! Builds and signs webhook calls, following the Standard Webhooks specification.

use reqwest::RequestBuilder;
use serde_json::json;

use crate::alerts::{Message, Notification, ReceiverConfig};
use crate::model::{SigningKey, Time};

/// Adds the body and the headers for one notification to a request. It is `None` if a webhook cannot carry that.
pub fn request(
    request: RequestBuilder,
    receiver: &ReceiverConfig,
    notification: &Notification,
    now: Time,
) -> Option<RequestBuilder> {
    let body = match &notification.message {
        Message::Alert(data) => {
            let state = if data.reminder { "reminder" } else { data.alert.state.as_str() };
            json!({ "type": format!("alert.{state}"), "timestamp": data.alert.at, "data": data })
        }
        Message::Notice(notice) => json!({ "type": notice.kind, "timestamp": notice.at, "data": notice }),
        Message::Incident(_) => return None,
        Message::Throttle(change) => {
            // The lease is shortened by the time that it has waited, so that a late delivery does not extend it.
            let mut lease = change.lease.clone();
            lease.ttl_seconds = lease.ttl_seconds.saturating_sub((now - change.at).seconds() as u32);
            let transition = json!(change.transition);
            let kind = format!("throttle.{}", transition.as_str().unwrap_or_default());
            json!({ "type": kind, "timestamp": change.at, "data": lease })
        }
    }
    .to_string();
    let timestamp = now.millis() / 1000;
    let mut request = request
        .header("content-type", "application/json")
        .header("webhook-id", &notification.id)
        .header("webhook-timestamp", timestamp);
    if let Some(key) = receiver.secret.as_ref().and_then(SigningKey::parse) {
        request = request.header("webhook-signature", key.sign(&notification.id, timestamp, body.as_bytes()));
    }
    Some(request.body(body))
}
