//! Writes an incident's report as Markdown, as the start of a post-mortem. Text from jobs and people stays plain text.

use super::IncidentReport;
use crate::model::spelling::{count, counted};
use crate::model::{Time, printable};

/// The characters that can start markup, a link, a mention or a table's cell in the middle of a line.
const SPECIAL_CHARACTERS: &str = "\\`*_[]<>|~&#@$";

impl IncidentReport {
    pub fn to_markdown(&self) -> String {
        let mut parts =
            vec![format!("# Incident {}: {}", self.incident.id, escape(&self.incident.title)), self.facts()];
        let sections = [
            ("What failed", self.groups_table()),
            ("Who was affected", self.affected_list()),
            ("Timeline", self.timeline_table()),
        ];
        for (heading, content) in sections.into_iter().filter(|(_, content)| !content.is_empty()) {
            parts.push(format!("## {heading}\n\n{content}"));
        }
        parts.push(format!("Times are in UTC. dlqd wrote this report at {}.\n", time(self.at)));
        parts.join("\n\n")
    }

    fn facts(&self) -> String {
        let incident = &self.incident;
        let mut blamed: Vec<String> = incident.alerts.iter().filter_map(|alert| alert.blamed()).collect();
        blamed.sort();
        blamed.dedup();
        let total = self.impact.statuses.total();
        let facts = [
            ("Status", Some(self.status.as_str().to_owned())),
            ("Severity", Some(incident.severity.as_str().to_owned())),
            ("Began", Some(time(incident.began_at))),
            ("First alert", Some(time(incident.opened_at))),
            ("Acknowledged", incident.acknowledged.as_ref().map(|it| format!("{} by {}", time(it.at), escape(&it.by)))),
            ("Resolved", incident.resolved_at.map(|at| format!("{}, after {}", time(at), self.duration().rounded()))),
            ("Deploy blamed", Some(if blamed.is_empty() { "none".into() } else { escape(&blamed.join(", ")) })),
            ("Dead letters", (total > 0).then(|| count(total))),
            ("Still dead", (!incident.places.is_empty()).then(|| self.remaining())),
            ("Page", Some(format!("<{}>", self.link))),
        ];
        let lines = facts.into_iter().filter_map(|(name, value)| Some(format!("- **{name}:** {}", value?)));
        lines.collect::<Vec<_>>().join("\n")
    }

    fn groups_table(&self) -> String {
        let rows = self.impact.groups.iter().map(|group| {
            let counts = group.statuses;
            let [source, queue, job_type] = [&group.source, &group.queue, &group.job_type].map(|name| escape(name));
            let [total, dead, unknown] = [counts.total(), counts.dead, counts.unknown].map(count);
            [source, queue, job_type, escape(&group.cause_title), total, dead, unknown]
        });
        table(["Source", "Queue", "Job type", "Cause", "Dead letters", "Still dead", "Status unknown"], rows)
    }

    fn affected_list(&self) -> String {
        let affected = &self.impact.affected;
        let mut lines = Vec::new();
        for field in affected.fields.iter().filter(|field| field.distinct > 0) {
            let at_least = if field.distinct_complete && affected.complete { "" } else { "at least " };
            let top: Vec<_> =
                field.top.iter().map(|it| format!("{} ({})", escape(&it.value), count(it.count))).collect();
            let values = counted(field.distinct, "value");
            lines.push(format!(
                "- **{}:** {at_least}{values}. Most frequent: {}",
                escape(&field.field),
                top.join(", ")
            ));
        }
        lines.join("\n")
    }

    fn timeline_table(&self) -> String {
        let rows = self.timeline.iter().map(|entry| {
            let by = escape(entry.by.as_deref().unwrap_or_default());
            [time(entry.at), entry.kind.label().into(), escape(&entry.text), by]
        });
        table(["Time", "Kind", "What happened", "By"], rows)
    }
}

/// A table of cells that are already escaped. With no rows, it is empty.
fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<String> = rows.map(|row| format!("| {} |", row.join(" | "))).collect();
    if rows.is_empty() {
        return String::new();
    }
    format!("| {} |\n|{}\n{}", header.join(" | "), " --- |".repeat(N), rows.join("\n"))
}

fn time(at: Time) -> String {
    at.utc().format("%Y-%m-%d %H:%M:%S").to_string()
}

/// Makes a text one line that Markdown shows as it is.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in printable(&text.replace('\n', " ")).chars() {
        if SPECIAL_CHARACTERS.contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    #[test]
    fn markup_in_an_error_stays_text() {
        assert_eq!(super::escape("![a](b) | <img>\n# `c`"), r"!\[a\](b) \| \<img\> \# \`c\`");
    }
}
