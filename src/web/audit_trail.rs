//! The page that lists who did what, and when.

use maud::{Markup, html};

use super::format;
use super::layout::{self, Page};
use super::link::Link;
use super::session::Visitor;
use crate::engine::{TrailAction, TrailEntry};
use crate::http::{ApiError, AuditTrail, QueryParams, TrailQuery};

pub async fn page(visitor: Visitor, QueryParams(query): QueryParams<TrailQuery>) -> Result<Markup, ApiError> {
    let AuditTrail { entries, next } = AuditTrail::load(&visitor.caller, query.clone()).await?;
    let first_page = visitor.here.set("until", None);
    let is_filtered = query.action.is_some() || query.by.is_some();
    let content = html! {
        (layout::list_heading("Audit trail", "Who changed something or viewed a payload, in the last 92 days."))
        div.width.stack {
            div.filters { nav.segments aria-label="Kind of action" {
                (layout::segment("All", first_page.set("action", None), query.action.is_none()))
                @for (action, name, label) in TrailAction::ALL {
                    (layout::segment(label, first_page.set("action", Some(name)), query.action == Some(action)))
                }
            } }
            section #trail .card {
                @if entries.is_empty() {
                    (format::empty_state(if is_filtered { "No action matches" } else { "Nothing has been done yet" },
                        "Replays, dismissals, silences, throttles, resolved causes and views of payloads are listed here."))
                } @else { table {
                    thead { tr { th { "What" } th.who { "Who" } th.number.when { "When" } } }
                    tbody { @for entry in &entries { (row(entry, &first_page)) } }
                } }
                @if next.is_some() || query.by.is_some() { nav.more {
                    @if let Some(by) = &query.by {
                        span { "Only actions by " b { (by) } " are shown." }
                        a href=(first_page.set("by", None)) { "Show everyone's" }
                    }
                    @if let Some(next) = next { a.button href=(visitor.here.set("until", Some(&next.to_string()))) { "Older" } }
                } }
            }
        }
    };
    Ok(Page::new("Audit trail", "audit-trail").render(&visitor, content))
}

fn row(entry: &TrailEntry, first_page: &Link) -> Markup {
    html! { tr {
        td { a href=(link_to_subject(entry)) { (entry.text) } }
        td { a href=(first_page.set("by", Some(&entry.by))) { bdi { (entry.by) } } }
        td.number { (format::date_time(entry.at)) }
    } }
}

fn link_to_subject(TrailEntry { action, subject, .. }: &TrailEntry) -> Link {
    match action {
        TrailAction::Replay | TrailAction::Dismiss => Link::replay(subject),
        TrailAction::Silence => Link::to("silences"),
        TrailAction::Throttle => Link::to("throttles"),
        TrailAction::Resolve => Link::cause(subject),
        TrailAction::ViewPayload => Link::to("letter").with("id", subject),
        TrailAction::Incident => Link::incident(subject),
        TrailAction::Digest => Link::home(),
    }
}
