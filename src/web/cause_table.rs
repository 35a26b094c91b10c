//! Lists of causes: one queue's error distribution, and the page of all.

use axum::extract::State;
use maud::{Markup, html};

use super::layout::{self, Page};
use super::link::Link;
use super::session::Visitor;
use super::{chart, format};
use crate::engine::{CauseFilter, Chart, Range};
use crate::http::{ApiError, App};
use crate::measures::CauseView;
use crate::model::{Span, Time};

const MAX_LISTED: usize = 100;
const NEW_FOR: Span = Span::from_days(1);

pub async fn page(visitor: Visitor, State(app): State<App>) -> Result<Markup, ApiError> {
    let filter = CauseFilter { limit: Some(MAX_LISTED), ..CauseFilter::default() };
    let (causes, now) = app.engine.call(move |engine| (engine.causes(&filter), engine.now())).await?;
    let content = html! {
        (layout::list_heading("Causes", "Each is one thing to fix, whichever queues it shows in. The busiest come first."))
        div.width.stack { section.card {
            @if causes.is_empty() {
                (format::empty("No causes yet", "dlqd groups the errors on dead letters into causes as they arrive."))
            } @else { table {
                thead { tr { th { "Cause" } th.number { "Last hour" } th.number { "In all" } th.share.wide { "Share" } } }
                tbody { @for cause in &causes { tr data-key=(cause.cause) {
                    td { (name(cause, place(cause), now)) }
                    td.number { (format::count(cause.last_hour)) }
                    td.number { (format::count(cause.dead_letters + cause.backlog)) }
                    td.share.wide { (share((cause.share * 1e6).ceil() as u64, 1_000_000, &chart::colour(0))) }
                } } }
            } }
            @if causes.len() == MAX_LISTED { p.more { "The busiest " (MAX_LISTED) ". A queue's page lists all of its own." } }
        } }
    };
    Ok(Page::new("Causes", "causes").render(&visitor, content))
}

/// Shares are of the dead letters in the chart. With `is_legend`, each cause has its colour in it.
pub fn distribution(causes: &[CauseView], chart: &Chart, range: Range, is_legend: bool, now: Time) -> Markup {
    let all = chart.causes.iter().map(|(_, count)| count).sum();
    html! { table {
        thead { tr {
            th { "Cause" } th.trend.wide { "Trend" } th.number { "Last " (range.as_str()) } th.share.wide { "Share" }
        } }
        tbody { @for (index, cause) in causes.iter().enumerate() {
            @let colour = chart::colour(if is_legend { index } else { 0 });
            @let counts = chart.trend(&cause.cause);
            @let count: u64 = counts.iter().sum();
            // The chart was read a moment after the totals.
            @let in_all = count.max(cause.dead_letters + cause.backlog);
            tr data-key=(cause.cause) {
                td { (name(cause, format!("{} in all", format::count(in_all)), now)) }
                td.trend.wide { (chart::sparkline(counts, &colour)) }
                td.number { (format::count(count)) }
                td.share.wide { (share(count, all, &colour)) }
            }
        } }
    } }
}

pub fn status(cause: &CauseView, now: Time) -> Markup {
    html! { @match cause.resolved_at {
        Some(at) if cause.last_seen > at => span.badge.critical title="It has come back since it was marked as resolved" { "returned" },
        Some(_) => span.badge.good { "resolved" },
        None if now - cause.first_seen < NEW_FOR => span.badge.info title="First seen in the last day" { "new" },
        None => {}
    } }
}

fn name(cause: &CauseView, detail: String, now: Time) -> Markup {
    html! {
        a.name.covers.clamp href=(Link::cause(&cause.cause)) { (cause.title) }
        div.line {
            (status(cause, now))
            (format::nature(cause.nature))
            small {
                @if let Some(basis) = cause.nature_basis { "based on " (basis.description()) " · " }
                @if let Some(summary) = cause.replay_summary() { (summary) " · " }
                (detail) " · last " (format::ago(cause.last_seen, now))
            }
        }
    }
}

fn place(cause: &CauseView) -> String {
    let Some(first) = cause.places.first() else { return String::new() };
    let is_elsewhere = cause.places.iter().any(|place| (&place.source, &place.queue) != (&first.source, &first.queue));
    format!("{}{}", first.queue, if is_elsewhere { " and more" } else { "" })
}

fn share(part: u64, whole: u64, colour: &str) -> Markup {
    html! { @if part > 0 { div { (chart::meter(&[(colour, part)], whole)) span { (format::percent(part as f64 / whole as f64)) } } } }
}
