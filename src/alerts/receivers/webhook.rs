//! Builds and signs webhook calls, following the Standard Webhooks specification.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::RequestBuilder;
use serde_json::json;
use sha2::Sha256;

use crate::alerts::{Message, Notification, ReceiverConfig};
use crate::model::Time;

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
    if let Some(mut mac) = signing_key(receiver) {
        mac.update(format!("{}.{timestamp}.{body}", notification.id).as_bytes());
        request = request.header("webhook-signature", format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes())));
    }
    Some(request.body(body))
}

/// The key in the receiver's `secret`. It is `None` if there is no secret, or if the secret is malformed.
pub fn signing_key(receiver: &ReceiverConfig) -> Option<Hmac<Sha256>> {
    let encoded = receiver.secret.as_ref()?.expose().strip_prefix("whsec_")?;
    let key = STANDARD.decode(encoded).ok().filter(|key| !key.is_empty())?;
    Hmac::new_from_slice(&key).ok()
}
