//! Builds requests for Alertmanager's API v2.
//!
//! Alertmanager identifies an alert by its labels, so everything that can change while an alert fires is an annotation.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{AlertData, latest_per_alert};
use crate::model::{AlertState, Span, Time};

const PATH: &str = "/api/v2/alerts";
/// How long Alertmanager keeps an alert firing without hearing from dlqd. dlqd repeats it every minute, so this
/// survives three missed calls. A longer time keeps alerts firing for longer after dlqd has died.
const VALID_FOR: Span = Span::from_mins(4);

/// The URL to post to. `base` may already end with the API's path.
pub fn url(base: &str) -> String {
    format!("{}{PATH}", base.trim_end_matches('/').trim_end_matches(PATH))
}

pub fn body(alerts: &[&AlertData], now: Time) -> Value {
    let entry = |data: &AlertData| {
        let alert = &data.alert;
        // For example, "source_down" becomes "SourceDown".
        let name: String =
            alert.rule.family().split('_').flat_map(|word| [word[..1].to_uppercase(), word[1..].into()]).collect();
        let ends_at = if alert.state == AlertState::Resolved { alert.at } else { now + VALID_FOR };
        json!({
            "labels": known_values([
                ("alertname", Some(&format!("Dlq{name}"))),
                ("severity", Some(alert.severity.as_str())),
                ("source", Some(&alert.source)),
                ("queue", alert.queue.as_deref()),
                ("job_type", alert.job_type.as_deref()),
            ]),
            "annotations": known_values([
                ("summary", Some(&alert.headline())),
                ("description", Some(&alert.summary)),
                ("rule", Some(alert.rule.as_str())),
                ("cause", alert.cause.as_deref()),
                ("cause_title", alert.cause_title.as_deref()),
                ("service", alert.service.as_deref()),
                ("version", alert.version.as_deref()),
                ("owner", data.owner.as_deref()),
                ("runbook_url", data.runbook.as_deref()),
            ]),
            "startsAt": alert.fired_at.min(ends_at),
            "endsAt": ends_at,
            "generatorURL": alert.link.as_deref().unwrap_or_default(),
        })
    };
    latest_per_alert(alerts).into_iter().map(entry).collect()
}

/// A map of the pairs that have a value.
fn known_values<const N: usize>(pairs: [(&'static str, Option<&str>); N]) -> BTreeMap<&'static str, String> {
    pairs.into_iter().filter_map(|(name, value)| Some((name, value?.to_owned()))).collect()
}
