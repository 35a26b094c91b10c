//! Builds requests for PagerDuty's Events API v2. All events of one alert have the same `dedup_key`.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::AlertData;
use crate::alerts::ReceiverConfig;
use crate::model::{AlertState, clip};

/// The default URL. The config can name that of another region.
pub const URL: &str = "https://events.pagerduty.com/v2/enqueue";
/// PagerDuty's limit on the length of a summary.
const MAX_SUMMARY: usize = 1024;

pub fn body(receiver: &ReceiverConfig, data: &AlertData) -> Value {
    let alert = &data.alert;
    let blamed = alert.blamed().map(|blamed| format!("after {blamed}"));
    let summary = [Some(alert.headline()), alert.cause_title.clone(), blamed]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" · ");
    let links = [("Open in dlqd", &alert.link), ("Runbook", &data.runbook), ("Deploy", &alert.deploy_url)];
    let links: Value =
        links.iter().filter_map(|(text, href)| Some(json!({ "text": text, "href": href.as_ref()? }))).collect();
    json!({
        "routing_key": receiver.routing_key.as_ref().map(|key| key.expose()),
        "event_action": if alert.state == AlertState::Resolved { "resolve" } else { "trigger" },
        // The key is hashed, because it may be longer than PagerDuty's limit of 255 characters.
        "dedup_key": format!("dlqd-{}", URL_SAFE_NO_PAD.encode(Sha256::digest(alert.key()))),
        "client": "dlqd",
        "payload": {
            "summary": clip(&summary, MAX_SUMMARY),
            "source": alert.source,
            "severity": alert.severity,
            "timestamp": alert.fired_at,
            "class": alert.rule,
            "custom_details": data,
        },
        "links": links,
    })
}
