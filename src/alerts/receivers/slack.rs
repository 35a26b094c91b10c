//! Slack's incoming webhooks: one alert in full, or several grouped by what they share.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{AlertData, latest};
use crate::model::spelling::percent;
use crate::model::{AlertState, Nature, Severity};

const MAX_HEADER: usize = 150;
const MAX_GROUPS: usize = 8;
const MAX_NAMED_IN_GROUP: usize = 6;
// These keep every section under Slack's 3,000 characters.
const MAX_SUMMARY: usize = 1500;
const MAX_TITLE: usize = 400;
const MAX_NAME: usize = 130;
const MAX_URL: usize = 700;

pub fn body(all: &[&AlertData]) -> Value {
    let is_news = |data: &AlertData| {
        all.iter().any(|told| {
            told.alert.state == AlertState::Firing && !told.reminder && told.alert.key() == data.alert.key()
        })
    };
    let alerts: Vec<_> = latest(all).into_iter().map(|data| (Status::of(data, is_news(data)), data)).collect();
    let (title, preview, blocks) = match alerts[..] {
        [(status, data)] => single(status, data),
        _ => grouped(&alerts),
    };
    let header = json!({ "type": "header", "text": plain(&title, MAX_HEADER) });
    json!({
        // Notifications show this in place of the blocks.
        "text": escape(&format!("{title}{preview}"), MAX_TITLE),
        "mrkdwn": false,
        "unfurl_links": false,
        "blocks": std::iter::once(header).chain(blocks).collect::<Value>(),
    })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Firing,
    Updated,
    StillFiring,
    FiredAndResolved,
    Resolved,
}

impl Status {
    fn of(data: &AlertData, is_news: bool) -> Self {
        match (data.alert.state, is_news) {
            (AlertState::Resolved, true) => Self::FiredAndResolved,
            (AlertState::Resolved, false) => Self::Resolved,
            (_, true) => Self::Firing,
            _ if data.reminder => Self::StillFiring,
            _ => Self::Updated,
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Firing => "Firing",
            Self::Updated => "Updated",
            Self::StillFiring => "Still firing",
            Self::FiredAndResolved => "Fired and resolved",
            Self::Resolved => "Resolved",
        }
    }

    fn light(self, severity: Severity) -> char {
        match severity {
            _ if self >= Self::FiredAndResolved => '✅',
            Severity::Critical => '🔴',
            Severity::Warning => '🟠',
            Severity::Info => '🔵',
        }
    }
}

fn single(status: Status, data: &AlertData) -> (String, String, Vec<Value>) {
    let alert = &data.alert;
    let prefix = if status == Status::Firing { String::new() } else { format!("{} · ", status.word()) };
    let title = format!("{} {prefix}{}", status.light(alert.severity), alert.headline());
    let preview =
        [alert.cause_title.clone(), alert.blamed()].into_iter().flatten().map(|part| format!(" · {part}")).collect();

    let mut blocks: Vec<Value> = alert.cause_title.iter().map(|title| section(&code_block(title))).collect();
    blocks.push(json!({ "type": "section", "text": plain(&alert.summary, MAX_SUMMARY) }));
    let retry = alert.nature.and_then(|nature| match nature {
        Nature::Transient => Some("may succeed unchanged".into()),
        Nature::Persistent => Some("will fail until fixed".into()),
        Nature::Unknown => None,
    });
    let facts = [
        ("Deploy", alert.blamed().map(|blamed| code(&blamed))),
        ("Ended by", alert.ended_by.as_deref().map(code)),
        ("Retries", retry.filter(|_| status < Status::FiredAndResolved)),
        ("Producers", data.admit.map(|admit| format!("throttled to {}", escape(&percent(admit), usize::MAX)))),
        ("Owner", data.owner.as_deref().map(code)),
    ];
    let facts: Vec<_> = facts.into_iter().filter_map(|(name, value)| Some(format!("*{name}:* {}", value?))).collect();
    let links = [link("Open in dlqd", &alert.link), link("Runbook", &data.runbook), link("Deploy", &alert.deploy_url)];
    let links = links.into_iter().flatten().collect::<Vec<_>>().join("  ·  ");
    blocks.extend([facts.join("\n"), links].iter().filter(|text| !text.is_empty()).map(|text| section(text)));
    let cause = alert.cause.iter().map(|cause| format!(" · cause {cause}")).collect::<String>();
    blocks.push(context(&format!("{} · {}{cause}", alert.severity.as_str(), alert.source)));
    (title, preview, blocks)
}

fn grouped(alerts: &[(Status, &AlertData)]) -> (String, String, Vec<Value>) {
    let mut counts: BTreeMap<Status, usize> = BTreeMap::new();
    let mut groups: BTreeMap<_, Vec<&AlertData>> = BTreeMap::new();
    for &(status, data) in alerts {
        *counts.entry(status).or_default() += 1;
        groups.entry((status, data.alert.cause_title.as_deref(), data.alert.blamed())).or_default().push(data);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|((status, ..), members)| (*status, Reverse(members.len())));

    let worst = alerts.iter().map(|(status, data)| (*status, Reverse(data.alert.severity))).min();
    let light = worst.map_or(' ', |(status, Reverse(severity))| status.light(severity));
    let counts: Vec<_> =
        counts.iter().map(|(status, count)| format!("{count} {}", status.word().to_lowercase())).collect();
    let title = format!("{light} Dead letter alerts: {}", counts.join(", "));
    let preview =
        groups.iter().find_map(|((_, cause, _), _)| *cause).map(|cause| format!(" · {cause}")).unwrap_or_default();

    let mut blocks = Vec::new();
    for ((status, cause, blamed), members) in groups.iter().take(MAX_GROUPS) {
        let blamed = blamed.iter().map(|blamed| format!(" after {}", code(blamed))).collect::<String>();
        let mut lines = vec![format!("*{} ({})*{blamed}", status.word(), members.len())];
        lines.extend(cause.map(code_block));
        lines.extend(members.iter().take(MAX_NAMED_IN_GROUP).map(|data| format!("• {}", code(&data.alert.headline()))));
        if members.len() > MAX_NAMED_IN_GROUP {
            lines.push(format!("and {} more", members.len() - MAX_NAMED_IN_GROUP));
        }
        let first = members[0];
        let owner = first.owner.as_deref().filter(|_| members.iter().all(|data| data.owner == first.owner));
        let footer = [link("Open in dlqd", &first.alert.link), link("Runbook", &first.runbook), owner.map(code)];
        lines.push(footer.into_iter().flatten().collect::<Vec<_>>().join("  ·  "));
        blocks.push(section(&lines.join("\n")));
        blocks.extend((members.len() == 1).then(|| context(&first.alert.summary)));
    }
    let left_out: usize = groups.iter().skip(MAX_GROUPS).map(|(_, members)| members.len()).sum();
    blocks.extend(
        (left_out > 0)
            .then(|| context(&format!("{left_out} more with other causes. dlqd status lists those that fire."))),
    );
    (title, preview, blocks)
}

fn section(markup: &str) -> Value {
    json!({ "type": "section", "text": { "type": "mrkdwn", "text": markup, "verbatim": true } })
}

fn context(text: &str) -> Value {
    json!({ "type": "context", "elements": [plain(text, MAX_SUMMARY)] })
}

fn plain(text: &str, limit: usize) -> Value {
    json!({ "type": "plain_text", "text": escape(text, limit), "emoji": false })
}

/// Slack has no escape for a backtick or, in a span, a line break, so a look-alike and a space stand in.
fn code(text: &str) -> String {
    format!("`{}`", escape(&text.replace('`', "ˋ").replace(['\n', '\r'], " "), MAX_NAME))
}

fn code_block(text: &str) -> String {
    format!("```{}```", escape(&text.replace('`', "ˋ"), MAX_TITLE))
}

/// A URL that would have to be cut is left out.
fn link(label: &str, url: &Option<String>) -> Option<String> {
    let url = escape(&url.as_ref()?.replace('|', "%7C"), usize::MAX);
    (url.len() <= MAX_URL).then(|| format!("<{url}|{label}>"))
}

/// Slack measures after escaping, in UTF-16 units.
fn escape(text: &str, limit: usize) -> String {
    let mut escaped = String::new();
    let mut length = 0;
    for character in text.chars() {
        let mut buffer = [0; 4];
        let piece = match character {
            '&' => "&amp;",
            '<' => "&lt;",
            '>' => "&gt;",
            other => other.encode_utf8(&mut buffer),
        };
        length += piece.encode_utf16().count();
        if length >= limit {
            escaped.push('…');
            break;
        }
        escaped.push_str(piece);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::alerts::tests::alert;
    use crate::model::Alert;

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
