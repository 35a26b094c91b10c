//! The lists and tables on an incident's page: what failed, what is left, who was affected, its alerts and its timeline.

use maud::{Markup, html};

use super::alerts::queue_link;
use super::letters::affected::Affected;
use super::link::Link;
use super::session::Visitor;
use super::submission::FormValues;
use super::{controls, format, layout, timeline};
use crate::engine::AlertView;
use crate::http::incidents::MAX_NOTE_LENGTH;
use crate::incidents::{EntryKind, ImpactGroup, IncidentReport, TimelineEntry};
use crate::letters::StatusCounts;
use crate::model::{Alert, AlertState};

/// How many groups of dead letters, and how many alerts, are listed. The export has more.
const MAX_ROWS: usize = 25;

/// The table of the incident's dead letters by job type and cause.
pub fn groups(report: &IncidentReport) -> Markup {
    let groups = &report.impact.groups;
    let content = html! {
        @if groups.is_empty() {
            p.hint.inset { "dlqd has no rows for the single dead letters of this incident." }
        } @else { table {
            thead { tr { th { "Job type and cause" } th.number { "Dead letters" } th.number { "Still dead" } } }
            tbody { @for group in groups.iter().take(MAX_ROWS) { (group_row(group, report.impact_is_current)) } }
        } }
        @if groups.len() > MAX_ROWS { p.more { "These are the " (MAX_ROWS) " largest groups. The export lists more." } }
        @if !report.incident.has_all_places { p.more { "It has too many job types and causes, so some are left out." } }
    };
    layout::card("failed", "What failed", "", content)
}

/// The card that says what is still dead. A resolution links here. `replay_menu` plans a replay of all of it.
pub fn remaining(report: &IncidentReport, replay_menu: Markup) -> Markup {
    let counts = report.impact.statuses;
    let may_have_some = counts.dead + counts.unknown > 0 || counts.total() == 0;
    let others = [("replayed", counts.replayed), ("dismissed", counts.dismissed), ("gone in another way", counts.gone)];
    let content = html! { div.inset.stack {
        div {
            p.answer { (report.remaining()) }
            @if counts.total() > 0 { p.hint {
                (format::count(counts.total())) " in all"
                @for (word, count) in others.into_iter().filter(|(_, count)| *count > 0) { " · " (format::count(count)) " " (word) }
            } }
        }
        @if may_have_some { div.actions { (replay_menu) } }
    } };
    layout::card("remaining", "Still dead", "", content)
}

pub fn affected(report: &IncidentReport) -> Markup {
    let affected = Affected { selection: report.incident.selection(), breakdown: report.impact.affected.clone() };
    if report.impact_is_current { affected.card() } else { affected.fields_card() }
}

/// The incident's alerts. `firing` are those that fire now.
pub fn alerts(report: &IncidentReport, firing: &[AlertView]) -> Markup {
    let incident = &report.incident;
    let is_silenced = |alert: &Alert| firing.iter().any(|view| view.silenced && view.alert.id == alert.id);
    let content = html! {
        ul.rows { @for alert in incident.alerts.iter().take(MAX_ROWS) { li data-key=(alert.id) {
            div {
                @if let Some(link) = queue_link(alert) {
                    a.name.covers href=(link) { (alert.headline()) }
                } @else {
                    span.name { (alert.headline()) }
                }
                small { "Fired " (format::date_time(alert.fired_at)) }
            }
            @if alert.state == AlertState::Resolved {
                span.badge.good { "resolved" }
            } @else if is_silenced(alert) {
                span.badge { "silenced" }
            } @else {
                span class={ "badge " (alert.severity.as_str()) } { (alert.severity.as_str()) }
            }
        } } }
        @if incident.alert_count > MAX_ROWS { p.more { "And " (format::count((incident.alert_count - MAX_ROWS) as u64)) " more." } }
    };
    layout::card("alerts", "Alerts", "", content)
}

pub fn timeline(report: &IncidentReport, visitor: &Visitor) -> Markup {
    let action = Link::to("note").with("id", &report.incident.id).back_to(&visitor.here);
    let add_note = controls::menu(visitor, "Add a note", controls::form(&action, note_fields(&FormValues::default())));
    let content = html! {
        ol.timeline { @for entry in &report.timeline { (timeline_entry(entry)) } }
        div.inset { div.actions { (add_note) } }
    };
    layout::card("timeline", "Timeline", "", content)
}

pub fn note_fields(values: &FormValues) -> Markup {
    html! {
        label {
            "Note"
            input name="text" value=[values.get("text")] maxlength=(MAX_NOTE_LENGTH) required autocomplete="off"
                placeholder="What you found or did";
        }
        button.primary { "Add the note" }
    }
}

fn group_row(group: &ImpactGroup, is_current: bool) -> Markup {
    let queue = Link::queue(&group.source, &group.queue);
    html! { tr {
        td {
            div.line { a.name href=(queue.clone().with("job_type", &group.job_type)) { (group.job_type) } small { "in " bdi { (group.queue) } } }
            small.cut.error title=(group.cause_title) { (format::cause_link(&group.cause, Some(&group.cause_title))) }
        }
        td.number { (format::count(group.statuses.total())) }
        td.number { @if is_current { (still_dead(group.statuses)) } @else { (format::unknown("Retention has deleted rows")) } }
    } }
}

fn still_dead(counts: StatusCounts) -> Markup {
    const REASON: &str = "dlqd cannot tell whether some are still in the queue";
    match (counts.dead, counts.unknown) {
        (dead, 0) => html! { (format::count(dead)) },
        (0, _) => format::unknown(REASON),
        (dead, _) => format::at_least(dead, REASON),
    }
}

fn timeline_entry(entry: &TimelineEntry) -> Markup {
    let tone = match entry.kind {
        EntryKind::Incident | EntryKind::Note => "info",
        EntryKind::Alert => "warning",
        EntryKind::Deploy => "deploy",
        EntryKind::Throttle => "series3",
        EntryKind::Replay => "good",
    };
    let note = html! {
        (format::date_time(entry.at)) " · " (entry.kind.label())
        @if let Some(by) = &entry.by { " · " bdi { (by) } }
        @if let Some(id) = &entry.replay { " · " a href=(Link::replay(id)) { "Open the replay" } }
    };
    timeline::entry(tone, html! { @for line in entry.text.lines() { p { (line) } } }, note)
}
