//! Standard Webhooks.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::RequestBuilder;
use serde_json::json;
use sha2::Sha256;

use crate::alerts::{Message, Notification, ReceiverConfig};
use crate::model::Time;

pub fn request(
    request: RequestBuilder,
    receiver: &ReceiverConfig,
    notification: &Notification,
    now: Time,
) -> RequestBuilder {
    let body = match &notification.message {
        Message::Alert(data) => {
            let state = if data.reminder { "reminder" } else { data.alert.state.as_str() };
            json!({ "type": format!("alert.{state}"), "timestamp": data.alert.at, "data": data })
        }
        Message::Throttle(change) => {
            // A late delivery must not stretch the lease.
            let mut lease = change.lease.clone();
            lease.ttl_seconds = lease.ttl_seconds.saturating_sub((now - change.at).seconds() as u32);
            let transition = json!(change.transition);
            json!({ "type": format!("throttle.{}", transition.as_str().unwrap_or_default()), "timestamp": change.at, "data": lease })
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
    request.body(body)
}

pub fn signing_key(receiver: &ReceiverConfig) -> Option<Hmac<Sha256>> {
    let key = STANDARD
        .decode(receiver.secret.as_ref()?.expose().strip_prefix("whsec_")?)
        .ok()
        .filter(|key| !key.is_empty())?;
    Hmac::new_from_slice(&key).ok()
}
