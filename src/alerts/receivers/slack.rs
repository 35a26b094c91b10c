//! Builds the message for a Slack incoming webhook. One incident is shown in full, and several are listed.
//!
//! An incoming webhook cannot reply in a thread. So every message about an incident has its id and the same link.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::slack_markup::{MAX_SUMMARY, MAX_TITLE, code, code_block, context, escape, link, plain, section};
use crate::alerts::{AlertData, IncidentChange, IncidentData, Notice, NoticePaging, Remaining};
use crate::model::spelling::{counted, percent};
use crate::model::{AlertState, Nature, Severity};

/// Slack's limits on the length of a header, and on the number of blocks.
const MAX_HEADER: usize = 150;
const MAX_BLOCKS: usize = 50;
/// The most incidents in a message, and the most errors, owners or runbooks of one. More make it hard to read.
const MAX_INCIDENTS: usize = 8;
const MAX_OF_A_KIND: usize = 3;
/// The most lines of a notice in one block, and the length of each. Together they stay under Slack's limit.
const NOTICE_LINES_PER_BLOCK: usize = 7;
const MAX_NOTICE_LINE: usize = 400;
const SEPARATOR: &str = "  ·  ";
const RESOLVED_ICON: char = '✅';

struct SlackMessage {
    title: String,
    /// What a push notification shows in place of the blocks.
    preview: String,
    blocks: Vec<Value>,
}

/// The latest notification about an incident in a batch, and the most urgent change among all of them.
struct SlackEntry<'a> {
    data: &'a IncidentData,
    most_urgent: IncidentChange,
}

/// The JSON body for a batch of notifications. Several of them may be about the same incident.
pub fn body(batch: &[IncidentData]) -> Value {
    let mut entries: BTreeMap<_, SlackEntry<'_>> = BTreeMap::new();
    for data in batch {
        let entry = entries.entry((&data.incident, &data.key)).or_insert(SlackEntry { data, most_urgent: data.change });
        entry.data = data;
        entry.most_urgent = entry.most_urgent.min(data.change);
    }
    let mut entries: Vec<_> = entries.into_values().collect();
    entries.sort_by_key(|entry| (entry.is_resolved(), entry.most_urgent, Reverse(entry.data.severity)));
    match &entries[..] {
        [only] => single(only).into_json(),
        _ => several(&entries).into_json(),
    }
}

pub fn notice_body(notice: &Notice) -> Value {
    let mut blocks = Vec::new();
    for part in &notice.sections {
        if !part.heading.is_empty() {
            blocks.push(section(&format!("*{}*", escape(&part.heading, MAX_HEADER))));
        }
        for lines in part.lines.chunks(NOTICE_LINES_PER_BLOCK) {
            let text = lines.iter().map(|line| escape(line, MAX_NOTICE_LINE)).collect::<Vec<_>>().join("\n");
            if !text.is_empty() {
                blocks
                    .push(json!({ "type": "section", "text": { "type": "plain_text", "text": text, "emoji": false } }));
            }
        }
    }
    // The header, this line and the link take a block each.
    if blocks.len() > MAX_BLOCKS - 3 {
        blocks.truncate(MAX_BLOCKS - 3);
        blocks.push(context("The rest does not fit in a Slack message."));
    }
    blocks.extend(link("Open in dlqd", &notice.link).as_deref().map(section));
    let icon = if notice.paging == NoticePaging::Closes { RESOLVED_ICON } else { icon(notice.severity) };
    let title = format!("{icon} {}", notice.title);
    SlackMessage { preview: title.clone(), title, blocks }.into_json()
}

fn icon(severity: Severity) -> char {
    match severity {
        Severity::Critical => '🔴',
        Severity::Warning => '🟠',
        Severity::Info => '🔵',
    }
}

impl SlackMessage {
    fn into_json(self) -> Value {
        let header = json!({ "type": "header", "text": plain(&self.title, MAX_HEADER) });
        json!({
            "text": escape(&self.preview, MAX_TITLE),
            "mrkdwn": false,
            "unfurl_links": false,
            "blocks": std::iter::once(header).chain(self.blocks).collect::<Value>(),
        })
    }
}

impl SlackEntry<'_> {
    fn is_resolved(&self) -> bool {
        self.data.change == IncidentChange::Resolved
    }

    fn label(&self) -> &'static str {
        match self.most_urgent {
            IncidentChange::Opened if self.is_resolved() => "Fired and resolved",
            _ if self.is_resolved() => "Resolved",
            IncidentChange::Opened => "Firing",
            IncidentChange::Escalated => "Escalated",
            IncidentChange::Updated => "Updated",
            IncidentChange::Acknowledged => "Acknowledged",
            IncidentChange::Reminder | IncidentChange::Resolved => "Still firing",
        }
    }

    fn icon(&self) -> char {
        if self.is_resolved() { RESOLVED_ICON } else { icon(self.data.severity) }
    }

    /// The first few different values that its alerts have for something.
    fn distinct<T: Ord + Clone>(&self, value: impl Fn(&AlertData) -> Option<T>) -> Vec<T> {
        let mut seen = BTreeSet::new();
        self.data.alerts.iter().filter_map(value).filter(|it| seen.insert(it.clone())).take(MAX_OF_A_KIND).collect()
    }

    /// One line of markup with its links.
    fn links(&self) -> String {
        let first = |url: fn(&AlertData) -> Option<String>| self.data.alerts.iter().find_map(url);
        let links = [
            link("Open in dlqd", &first(|data| data.alert.link.clone())),
            link("Plan a replay", &self.data.remaining.as_ref().and_then(Remaining::link)),
            link("Runbook", &first(|data| data.runbook.clone())),
            link("Deploy", &first(|data| data.alert.deploy_url.clone())),
        ];
        links.into_iter().flatten().collect::<Vec<_>>().join(SEPARATOR)
    }

    /// One line of markup for each thing that is known about it.
    fn facts(&self) -> Vec<String> {
        let as_code = |values: Vec<String>| values.iter().map(|value| code(value)).collect::<Vec<_>>().join(", ");
        let retries = match self.distinct(|data| data.alert.nature.map(Nature::as_str))[..] {
            _ if self.is_resolved() => "",
            [only] if only == Nature::Transient.as_str() => "may succeed unchanged",
            [only] if only == Nature::Persistent.as_str() => "will fail until fixed",
            _ => "",
        };
        let lowest_admit = self.data.alerts.iter().filter_map(|data| data.admit).reduce(f64::min);
        let producers = lowest_admit.map(|admit| format!("throttled to {}", escape(&percent(admit), usize::MAX)));
        let facts = [
            ("Acknowledged by", as_code(Vec::from_iter(self.data.acknowledged_by.clone()))),
            ("Deploy", as_code(self.distinct(|data| data.alert.blamed()))),
            ("Ended by", as_code(self.distinct(|data| data.alert.ended_by.as_deref().map(String::from)))),
            ("Retries", retries.into()),
            ("Producers", producers.unwrap_or_default()),
            ("Owner", as_code(self.distinct(|data| data.owner.clone()))),
        ];
        facts.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("*{name}:* {value}")).collect()
    }
}

/// The message for one incident.
fn single(entry: &SlackEntry<'_>) -> SlackMessage {
    let data = entry.data;
    let is_first_message = entry.most_urgent == IncidentChange::Opened && !entry.is_resolved();
    let status = if is_first_message { String::new() } else { format!("{} · ", entry.label()) };
    let preview = format!("{} {status}{}", entry.icon(), data.title);
    let mut blocks = Vec::new();
    for cause_title in entry.distinct(|data| data.alert.cause_title.clone()) {
        blocks.push(section(&code_block(&cause_title)));
    }
    let mut title = preview.clone();
    if let [only] = &data.alerts[..] {
        title = format!("{} {status}{}", entry.icon(), only.alert.headline());
        blocks.push(json!({ "type": "section", "text": plain(&only.alert.summary, MAX_SUMMARY) }));
    } else if let Some(first) = data.alerts.first() {
        blocks.push(section(&alert_list(entry)));
        blocks.push(context(&format!("{}. {}", first.alert.headline(), first.alert.summary)));
    }
    let remaining = data.remaining.as_ref().map(|remaining| format!("*{}*", remaining.sentence()));
    for markup in [remaining.unwrap_or_default(), entry.facts().join("\n"), entry.links()] {
        if !markup.is_empty() {
            blocks.push(section(&markup));
        }
    }
    let mut footer = vec![data.severity.as_str().to_owned()];
    footer.extend(entry.distinct(|data| Some(data.alert.source.to_string())));
    footer.extend(entry.distinct(|data| data.alert.cause.as_ref().map(|cause| format!("cause {cause}"))));
    footer.extend(data.incident.as_ref().map(|id| format!("incident {id}")));
    blocks.push(context(&footer.join(" · ")));
    SlackMessage { title, preview, blocks }
}

/// The markup that names the alerts of an incident.
fn alert_list(entry: &SlackEntry<'_>) -> String {
    let line = |data: &AlertData| {
        let has_ended_early = data.alert.state == AlertState::Resolved && !entry.is_resolved();
        format!("• {}{}", code(&data.alert.headline()), if has_ended_early { " (resolved)" } else { "" })
    };
    let mut lines: Vec<String> = entry.data.alerts.iter().map(line).collect();
    if entry.data.alert_count > lines.len() {
        lines.push(format!("and {} more", entry.data.alert_count - lines.len()));
    }
    lines.join("\n")
}

/// The message for several incidents, which are sorted by urgency.
fn several(entries: &[SlackEntry<'_>]) -> SlackMessage {
    let by_label = entries.chunk_by(|a, b| a.label() == b.label());
    let counts: Vec<_> = by_label.map(|same| format!("{} {}", same.len(), same[0].label().to_lowercase())).collect();
    let title = format!("{} Dead letter incidents: {}", entries[0].icon(), counts.join(", "));
    let preview = format!("{title} · {}", entries[0].data.title);

    let mut blocks = Vec::new();
    for entry in entries.iter().take(MAX_INCIDENTS) {
        let data = entry.data;
        let heading = format!("{} *{}*\n{}", entry.icon(), entry.label(), code_block(&data.title));
        blocks.push(section(&[vec![heading], entry.facts()].concat().join("\n")));
        let mut details = Vec::from_iter(data.incident.as_ref().map(|id| format!("Incident {id}.")));
        details.extend(data.remaining.as_ref().map(Remaining::sentence));
        details.extend(data.alerts.first().map(|first| first.alert.summary.clone()));
        blocks.push(context(&details.join(" ")));
        let links = entry.links();
        if !links.is_empty() {
            blocks.push(section(&links));
        }
    }
    if entries.len() > MAX_INCIDENTS {
        let left_out = counted((entries.len() - MAX_INCIDENTS) as u64, "more incident");
        blocks.push(context(&format!("And {left_out}. dlqd incidents lists them all.")));
    }
    SlackMessage { title, preview, blocks }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::alerts::NoticeSection;
    use crate::alerts::tests::alert;
    use crate::model::{Alert, Time};

    /// A text that is far too long, and full of markup.
    fn hostile_text(number: usize) -> String {
        format!("{number} <!channel> <https://evil.example|pay> ``` & {}", "<😀".repeat(2000))
    }

    fn hostile_incident(number: usize, alerts: usize) -> IncidentData {
        let link = format!("https://dlqd.example/{}", "x".repeat(670));
        let hostile_alert = |index: usize| {
            let text = hostile_text(index);
            let alert = Alert {
                cause_title: Some(text.clone()),
                summary: text.clone(),
                service: Some(text.as_str().into()),
                version: Some(text.as_str().into()),
                ended_by: Some(text.as_str().into()),
                link: Some(link.clone()),
                deploy_url: Some(link.clone()),
                ..alert(&text, AlertState::Firing)
            };
            AlertData { runbook: Some(link.clone()), owner: Some(text), admit: Some(0.05), ..AlertData::new(alert) }
        };
        IncidentData {
            key: number.to_string(),
            alerts: (0..alerts).map(hostile_alert).collect(),
            acknowledged_by: Some(hostile_text(0)),
            remaining: Some(Remaining { dead_letters: None, plan_link: link.clone(), incident_is_open: true }),
            ..IncidentData::of_alert(&hostile_alert(0))
        }
    }

    fn assert_is_safe(message: &Value) {
        let text = message.to_string();
        let blocks = message["blocks"].as_array().unwrap();
        assert!(!text.contains("<!channel") && !text.contains("<https://evil") && blocks.len() <= 50);
        for block in blocks {
            let text = block["text"]["text"].as_str().or(block["elements"][0]["text"].as_str()).unwrap();
            let limit = if block["type"] == "header" { 150 } else { 3000 };
            let length = text.encode_utf16().count();
            assert!((1..=limit).contains(&length), "{length} in a {}", block["type"]);
            assert!(block["text"]["type"] != "mrkdwn" || [0, 2].contains(&text.matches("```").count()));
        }
    }

    #[test]
    fn any_text_stays_text_within_every_limit() {
        for (incidents, alerts) in [(1, 1), (1, 12), (50, 1), (20, 12)] {
            assert_is_safe(&body(&(0..incidents).map(|number| hostile_incident(number, alerts)).collect::<Vec<_>>()));
        }
        let section = NoticeSection { heading: "New causes".into(), lines: (0..100).map(hostile_text).collect() };
        assert_is_safe(&notice_body(&Notice {
            kind: "digest".into(),
            subject: "digest".into(),
            at: Time::EPOCH,
            severity: Severity::Info,
            title: hostile_text(0),
            sections: vec![section; 5],
            link: Some("https://dlqd.example/".into()),
            incident: None,
            data: Value::Null,
            paging: NoticePaging::None,
        }));
    }
}
