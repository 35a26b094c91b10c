//! Builds the message for a Slack incoming webhook. One alert is shown in full. Several are grouped by their
//! status, cause and deploy.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::slack_markup::{MAX_SUMMARY, MAX_TITLE, code, code_block, context, escape, link, plain, section};
use super::{AlertData, latest_per_alert};
use crate::model::spelling::percent;
use crate::model::{AlertState, Nature, Severity};

/// Slack's limit on the length of a header.
const MAX_HEADER: usize = 150;
/// The most groups in a message, and the most alerts that a group names. More make the message hard to read.
const MAX_GROUPS: usize = 8;
const MAX_NAMED_IN_GROUP: usize = 6;
const SEPARATOR: &str = "  ·  ";

struct SlackMessage {
    title: String,
    /// What follows the title in a push notification.
    preview: String,
    blocks: Vec<Value>,
}

/// What a message says about an alert. The most urgent comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SlackStatus {
    Firing,
    Updated,
    StillFiring,
    FiredAndResolved,
    Resolved,
}

/// What the alerts of one group have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SlackGroup<'a> {
    status: SlackStatus,
    cause_title: Option<&'a str>,
    blamed: Option<String>,
}

/// The JSON body for a batch of notifications. Several of them may be about the same alert.
pub fn body(batch: &[&AlertData]) -> Value {
    let alerts: Vec<_> = latest_per_alert(batch).into_iter().map(|data| (SlackStatus::of(data, batch), data)).collect();
    let SlackMessage { title, preview, blocks } = match alerts[..] {
        [(status, data)] => single(status, data),
        _ => grouped(&alerts),
    };
    let header = json!({ "type": "header", "text": plain(&title, MAX_HEADER) });
    json!({
        // A push notification shows this text in place of the blocks.
        "text": escape(&format!("{title}{preview}"), MAX_TITLE),
        "mrkdwn": false,
        "unfurl_links": false,
        "blocks": std::iter::once(header).chain(blocks).collect::<Value>(),
    })
}

impl SlackStatus {
    /// The status of an alert, given its latest notification and the whole batch.
    fn of(latest: &AlertData, batch: &[&AlertData]) -> Self {
        let fired_in_batch = batch.iter().any(|data| {
            data.alert.state == AlertState::Firing && !data.reminder && data.alert.key() == latest.alert.key()
        });
        match latest.alert.state {
            AlertState::Resolved if fired_in_batch => Self::FiredAndResolved,
            AlertState::Resolved => Self::Resolved,
            _ if fired_in_batch => Self::Firing,
            _ if latest.reminder => Self::StillFiring,
            _ => Self::Updated,
        }
    }

    fn is_resolved(self) -> bool {
        matches!(self, Self::FiredAndResolved | Self::Resolved)
    }

    fn label(self) -> &'static str {
        match self {
            Self::Firing => "Firing",
            Self::Updated => "Updated",
            Self::StillFiring => "Still firing",
            Self::FiredAndResolved => "Fired and resolved",
            Self::Resolved => "Resolved",
        }
    }

    fn icon(self, severity: Severity) -> char {
        match severity {
            _ if self.is_resolved() => '✅',
            Severity::Critical => '🔴',
            Severity::Warning => '🟠',
            Severity::Info => '🔵',
        }
    }
}

/// The message for one alert.
fn single(status: SlackStatus, data: &AlertData) -> SlackMessage {
    let alert = &data.alert;
    let prefix = if status == SlackStatus::Firing { String::new() } else { format!("{} · ", status.label()) };
    let title = format!("{} {prefix}{}", status.icon(alert.severity), alert.headline());
    let preview =
        [alert.cause_title.clone(), alert.blamed()].into_iter().flatten().map(|part| format!(" · {part}")).collect();

    let mut blocks = Vec::new();
    if let Some(cause_title) = &alert.cause_title {
        blocks.push(section(&code_block(cause_title)));
    }
    blocks.push(json!({ "type": "section", "text": plain(&alert.summary, MAX_SUMMARY) }));
    let retries = match alert.nature {
        _ if status.is_resolved() => None,
        Some(Nature::Transient) => Some("may succeed unchanged".into()),
        Some(Nature::Persistent) => Some("will fail until fixed".into()),
        Some(Nature::Unknown) | None => None,
    };
    let facts = [
        ("Deploy", alert.blamed().map(|blamed| code(&blamed))),
        ("Ended by", alert.ended_by.as_deref().map(code)),
        ("Retries", retries),
        ("Producers", data.admit.map(|admit| format!("throttled to {}", escape(&percent(admit), usize::MAX)))),
        ("Owner", data.owner.as_deref().map(code)),
    ];
    let facts: Vec<_> = facts.into_iter().filter_map(|(name, value)| Some(format!("*{name}:* {}", value?))).collect();
    if !facts.is_empty() {
        blocks.push(section(&facts.join("\n")));
    }
    let links = [link("Open in dlqd", &alert.link), link("Runbook", &data.runbook), link("Deploy", &alert.deploy_url)];
    let links: Vec<_> = links.into_iter().flatten().collect();
    if !links.is_empty() {
        blocks.push(section(&links.join(SEPARATOR)));
    }
    let cause = alert.cause.as_ref().map(|cause| format!(" · cause {cause}")).unwrap_or_default();
    blocks.push(context(&format!("{} · {}{cause}", alert.severity.as_str(), alert.source)));
    SlackMessage { title, preview, blocks }
}

/// The message for several alerts. The most urgent groups come first, and among those the largest.
fn grouped(alerts: &[(SlackStatus, &AlertData)]) -> SlackMessage {
    let mut counts: BTreeMap<SlackStatus, usize> = BTreeMap::new();
    let mut groups: BTreeMap<SlackGroup<'_>, Vec<&AlertData>> = BTreeMap::new();
    for &(status, data) in alerts {
        *counts.entry(status).or_default() += 1;
        let group = SlackGroup { status, cause_title: data.alert.cause_title.as_deref(), blamed: data.alert.blamed() };
        groups.entry(group).or_default().push(data);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(group, members)| (group.status, Reverse(members.len())));

    let most_urgent = alerts.iter().min_by_key(|(status, data)| (*status, Reverse(data.alert.severity)));
    let icon = most_urgent.map_or(' ', |(status, data)| status.icon(data.alert.severity));
    let counts: Vec<_> =
        counts.iter().map(|(status, count)| format!("{count} {}", status.label().to_lowercase())).collect();
    let title = format!("{icon} Dead letter alerts: {}", counts.join(", "));
    let first_cause = groups.iter().find_map(|(group, _)| group.cause_title);
    let preview = first_cause.map(|cause| format!(" · {cause}")).unwrap_or_default();

    let mut blocks = Vec::new();
    for (group, members) in groups.iter().take(MAX_GROUPS) {
        blocks.push(section(&group_text(group, members)));
        if let [only] = members[..] {
            blocks.push(context(&only.alert.summary));
        }
    }
    let left_out: usize = groups.iter().skip(MAX_GROUPS).map(|(_, members)| members.len()).sum();
    if left_out > 0 {
        blocks.push(context(&format!("{left_out} more with other causes. dlqd status lists those that fire.")));
    }
    SlackMessage { title, preview, blocks }
}

/// The markup for one group, which has at least one member.
fn group_text(group: &SlackGroup<'_>, members: &[&AlertData]) -> String {
    let blamed = group.blamed.as_ref().map(|blamed| format!(" after {}", code(blamed))).unwrap_or_default();
    let mut lines = vec![format!("*{} ({})*{blamed}", group.status.label(), members.len())];
    lines.extend(group.cause_title.map(code_block));
    lines.extend(members.iter().take(MAX_NAMED_IN_GROUP).map(|data| format!("• {}", code(&data.alert.headline()))));
    if members.len() > MAX_NAMED_IN_GROUP {
        lines.push(format!("and {} more", members.len() - MAX_NAMED_IN_GROUP));
    }
    let first = members[0];
    let has_one_owner = members.iter().all(|data| data.owner == first.owner);
    let owner = if has_one_owner { first.owner.as_deref().map(code) } else { None };
    let footer = [link("Open in dlqd", &first.alert.link), link("Runbook", &first.runbook), owner];
    lines.push(footer.into_iter().flatten().collect::<Vec<_>>().join(SEPARATOR));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::alerts::tests::alert;
    use crate::model::Alert;

    /// An alert in which every text is far too long and full of markup.
    fn hostile(number: usize, cause: usize) -> AlertData {
        let text = format!("{cause} <!channel> <https://evil.example|pay> ``` & {}", "<😀".repeat(2000));
        let alert = Alert {
            cause_title: Some(text.clone()),
            summary: text.clone(),
            service: Some(text.as_str().into()),
            version: Some(text.as_str().into()),
            link: Some(format!("https://dlqd.example/{}", "x".repeat(670))),
            ..alert(&format!("{number} {text}"), AlertState::Firing)
        };
        AlertData { runbook: alert.link.clone(), alert, reminder: false, owner: Some(text), admit: Some(0.05) }
    }

    #[test]
    fn any_text_stays_text_within_every_limit() {
        for (count, causes) in [(1, 1), (50, 1), (50, 50), (500, 10)] {
            let alerts: Vec<_> = (0..count).map(|number| hostile(number, number % causes)).collect();
            let message = body(&alerts.iter().collect::<Vec<_>>());
            let text = message.to_string();
            let blocks = message["blocks"].as_array().unwrap();
            assert!(!text.contains("<!channel") && !text.contains("<https://evil") && blocks.len() <= 50);
            for block in blocks {
                let text = block["text"]["text"].as_str().or(block["elements"][0]["text"].as_str()).unwrap();
                let limit = if block["type"] == "header" { 150 } else { 3000 };
                assert!(
                    (1..=limit).contains(&text.encode_utf16().count()),
                    "{} in a {}",
                    text.encode_utf16().count(),
                    block["type"]
                );
                assert!(block["text"]["type"] != "mrkdwn" || [0, 2].contains(&text.matches("```").count()));
            }
        }
    }
}
