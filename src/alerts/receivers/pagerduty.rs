//! Builds requests for PagerDuty's Events API v2. All events of one incident have the same `dedup_key`.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::alerts::{IncidentChange, IncidentData, Notice, NoticePaging, ReceiverConfig, Remaining};
use crate::model::{Alert, clip};

/// The default URL. The config can name that of another region.
pub const URL: &str = "https://events.pagerduty.com/v2/enqueue";
/// PagerDuty's limit on the length of a summary.
const MAX_SUMMARY: usize = 1024;

pub fn body(receiver: &ReceiverConfig, data: &IncidentData) -> Value {
    let action = match data.change {
        IncidentChange::Resolved => "resolve",
        IncidentChange::Acknowledged => "acknowledge",
        _ => "trigger",
    };
    let mut event = event(receiver, action, &data.key);
    // Only a trigger needs more than the key, and a trigger always has an alert.
    let Some(first) = data.alerts.first() else { return event };
    let alert = &first.alert;
    let summary = match &data.remaining {
        Some(remaining) => format!("{} {}", remaining.sentence(), data.title),
        None => data.title.clone(),
    };
    let mut details = json!(first);
    details["alerts"] = data.alerts.iter().map(|it| format!("{}. {}", it.alert.headline(), it.alert.summary)).collect();
    details["alert_count"] = json!(data.alert_count);
    details["remaining"] = json!(data.remaining);
    event["payload"] = json!({
        "summary": clip(&summary, MAX_SUMMARY),
        "source": alert.source,
        "severity": data.severity,
        "timestamp": data.alerts.iter().map(|it| it.alert.fired_at).min(),
        "class": alert.rule,
        "custom_details": details,
    });
    event["links"] = links([
        ("Open in dlqd", &alert.link),
        ("Plan a replay", &data.remaining.as_ref().and_then(Remaining::link)),
        ("Runbook", &first.runbook),
        ("Deploy", &alert.deploy_url),
    ]);
    event
}

pub fn notice_body(receiver: &ReceiverConfig, notice: &Notice) -> Value {
    let action = if notice.paging == NoticePaging::Closes { "resolve" } else { "trigger" };
    let mut event = event(receiver, action, &hashed_key(&notice.subject));
    event["payload"] = json!({
        "summary": clip(&notice.title, MAX_SUMMARY),
        "source": "dlqd",
        "severity": notice.severity,
        "timestamp": notice.at,
        "class": notice.kind,
        "custom_details": { "text": notice.text(), "incident": notice.incident, "data": notice.data },
    });
    event["links"] = links([("Open in dlqd", &notice.link)]);
    event
}

/// The key of an alert that is not sent as a part of an incident.
pub fn key_of_alert(alert: &Alert) -> String {
    hashed_key(&alert.key())
}

/// The text is hashed, because it may be longer than PagerDuty's limit of 255 characters.
fn hashed_key(text: &str) -> String {
    format!("dlqd-{}", URL_SAFE_NO_PAD.encode(Sha256::digest(text)))
}

fn event(receiver: &ReceiverConfig, action: &str, key: &str) -> Value {
    json!({
        "routing_key": receiver.routing_key.as_ref().map(|key| key.expose()),
        "event_action": action,
        "dedup_key": key,
        "client": "dlqd",
    })
}

fn links<const N: usize>(links: [(&str, &Option<String>); N]) -> Value {
    links.iter().filter_map(|(text, href)| Some(json!({ "text": text, "href": href.as_ref()? }))).collect()
}
