//! Builds requests for Alertmanager's API v2.
//!
//! Alertmanager identifies an alert by its labels, so figures and explanations are annotations. When a label has to
//! change, the outbox first ends the alert with the old labels.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::alerts::{AlertData, Notice, NoticePaging, Remaining};
use crate::intake::without_ledger_hash;
use crate::model::{Alert, AlertState, Span, Time};

const PATH: &str = "/api/v2/alerts";
/// How long Alertmanager keeps an alert firing without hearing from dlqd. dlqd repeats it every minute, so this
/// survives three missed calls. A longer time keeps alerts firing for longer after dlqd has died.
const VALID_FOR: Span = Span::from_mins(4);
/// The same time for a notice, which is sent only once. It must outlast any `group_wait`.
const NOTICE_VALID_FOR: Span = Span::from_hours(1);

pub type AlertmanagerLabels = BTreeMap<&'static str, String>;

/// The URL to post to. `base` may already end with the API's path, and may have a query.
pub fn url(base: &str) -> String {
    let Ok(mut url) = url::Url::parse(base) else { return base.into() };
    let path = format!("{}{PATH}", url.path().trim_end_matches('/').trim_end_matches(PATH));
    url.set_path(&path);
    url.into()
}

/// The labels of an alert. Both instances of a redundant pair give it the same ones.
pub fn alertmanager_labels(alert: &Alert, incident_key: Option<&str>) -> AlertmanagerLabels {
    // For example, "source_down" becomes "SourceDown".
    let name: String =
        alert.rule.family().split('_').flat_map(|word| [word[..1].to_uppercase(), word[1..].into()]).collect();
    // An alert that has no key was first sent with the whole name, and has to keep that.
    let queue =
        alert.queue.as_deref().map(|queue| if incident_key.is_some() { without_ledger_hash(queue) } else { queue });
    known_values([
        ("alertname", Some(&format!("Dlq{name}"))),
        ("severity", Some(alert.severity.as_str())),
        ("source", Some(&alert.source)),
        ("queue", queue),
        ("job_type", alert.job_type.as_deref()),
        ("incident_key", incident_key),
        // Only a new label makes Alertmanager notify again.
        ("returned", alert.returned_at.map(|_| "true")),
    ])
}

pub fn body(alerts: &[&AlertData], now: Time) -> Value {
    // Of several notifications with the same labels, the last one has the current state.
    let latest: BTreeMap<_, _> =
        alerts.iter().map(|data| (alertmanager_labels(&data.alert, data.incident_key.as_deref()), data)).collect();
    latest.iter().map(|(labels, data)| entry(labels, data, now)).collect()
}

pub fn notice_body(notice: &Notice, now: Time) -> Value {
    let ends_at = if notice.paging == NoticePaging::Closes { now } else { now + NOTICE_VALID_FOR };
    json!([{
        // The notices that open and close a subject must have the same labels, so the severity is fixed.
        "labels": { "alertname": "DlqNotice", "severity": "warning", "incident_key": notice.subject },
        "annotations": known_values([
            ("summary", Some(&notice.title)),
            ("description", Some(&notice.text())),
            ("incident", notice.incident.as_deref()),
        ]),
        "startsAt": notice.at.min(ends_at),
        "endsAt": ends_at,
        "generatorURL": notice.link.as_deref().unwrap_or_default(),
    }])
}

fn entry(labels: &AlertmanagerLabels, data: &AlertData, now: Time) -> Value {
    let alert = &data.alert;
    let ends_at = if alert.state == AlertState::Resolved { alert.at } else { now + VALID_FOR };
    json!({
        "labels": labels,
        "annotations": known_values([
            ("summary", Some(&alert.headline())),
            ("description", Some(&alert.summary)),
            ("rule", Some(alert.rule.as_str())),
            ("incident", alert.incident.as_deref()),
            ("cause", alert.cause.as_deref()),
            ("cause_title", alert.cause_title.as_deref()),
            ("service", alert.service.as_deref()),
            ("version", alert.version.as_deref()),
            ("owner", data.owner.as_deref()),
            ("runbook_url", data.runbook.as_deref()),
            ("remaining", data.remaining.as_ref().map(Remaining::sentence).as_deref()),
            ("plan_url", data.remaining.as_ref().and_then(Remaining::link).as_deref()),
        ]),
        "startsAt": alert.fired_at.min(ends_at),
        "endsAt": ends_at,
        "generatorURL": alert.link.as_deref().unwrap_or_default(),
    })
}

/// A map of the pairs that have a value.
fn known_values<const N: usize>(pairs: [(&'static str, Option<&str>); N]) -> BTreeMap<&'static str, String> {
    pairs.into_iter().filter_map(|(name, value)| Some((name, value?.to_owned()))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_path_is_added_once_and_the_query_is_kept() {
        for base in ["https://mimir/am?org=a", "https://mimir/am/?org=a", "https://mimir/am/api/v2/alerts?org=a"] {
            assert_eq!(super::url(base), "https://mimir/am/api/v2/alerts?org=a");
        }
        assert_eq!(super::url("http://am:9093"), "http://am:9093/api/v2/alerts");
    }
}
