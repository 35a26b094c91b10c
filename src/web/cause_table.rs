//! Tables of causes: the page that lists the causes of all queues, and the table on a queue's page.

use maud::{Markup, html};

use super::layout::{self, Page};
use super::link::Link;
use super::session::Visitor;
use super::{chart, format, health};
use crate::engine::{CauseFilter, Chart, Range};
use crate::http::ApiError;
use crate::http::access::View;
use crate::measures::CauseView;
use crate::model::{Span, Time};

/// How many causes the page of all causes lists. The browser fetches all of them again at each update.
const MAX_LISTED: usize = 100;
/// How long a cause keeps the badge "new".
const NEW_FOR: Span = Span::from_days(1);

/// How the rows of a queue's table are coloured.
#[derive(Clone, Copy, PartialEq)]
pub enum RowColours {
    /// Each cause has its colour in the chart above the table.
    AsInChart,
    /// The chart is not split by cause, so all rows have one colour.
    Uniform,
}

pub async fn page(visitor: Visitor) -> Result<Markup, ApiError> {
    let filter = CauseFilter { limit: Some(MAX_LISTED), ..CauseFilter::default() };
    let read = move |view: &View<'_>| (view.causes(&filter), view.sources(), view.now());
    let (causes, sources, now) = visitor.caller.read(read).await?;
    let table = html! { table {
        thead { tr {
            th { "Cause" } th.number { "Last hour" } th.number.wide { "All time" } th.number { "Still dead" } th.share.wide { "Share of all time" }
        } }
        tbody { @for cause in &causes { tr data-key=(cause.cause) {
            td { (title_cell(cause, &main_queue(cause), now)) }
            td.number { (format::observed_count(cause.last_hour, cause.last_hour_complete)) }
            td.number.wide { (format::count(cause.dead_letters + cause.backlog)) }
            td.number { (format::still_dead(cause)) }
            td.share.wide { (share_bar(cause.share, &chart::colour(0))) }
        } } }
    } };
    let about =
        "Each cause is one thing to fix, in whichever queues it occurs. The busiest in the last hour come first.";
    let content = html! {
        (layout::list_heading("Causes", about))
        div.width.stack {
            (health::unobserved_sources(&sources))
            section.card {
                @if causes.is_empty() {
                    (format::empty_state("No causes yet", "dlqd groups the errors on dead letters into causes as they arrive."))
                } @else {
                    (table)
                }
                @if causes.len() == MAX_LISTED {
                    p.more { "These are the busiest " (MAX_LISTED) ". A queue's page lists all of its own causes." }
                }
            }
        }
    };
    Ok(Page::new("Causes", "causes").render(&visitor, content))
}

/// The table of a queue's or a job type's causes. Its counts and shares cover the time range of `chart`.
pub fn in_range(causes: &[CauseView], chart: &Chart, range: Range, colours: RowColours, now: Time) -> Markup {
    let total_in_range: u64 = chart.causes.iter().map(|(_, count)| count).sum();
    let unobserved = chart::unobserved_steps(chart);
    let is_complete = !chart::has_interruption(chart);
    html! { table {
        thead { tr {
            th { "Cause" } th.trend.wide { "Trend" } th.number { "Last " (range.as_str()) }
            th.number.wide { "Still dead" }
            th.share.wide { "Share of last " (range.as_str()) }
        } }
        tbody { @for (index, cause) in causes.iter().enumerate() {
            @let colour = chart::colour(if colours == RowColours::AsInChart { index } else { 0 });
            @let counts = chart.trend(&cause.cause);
            @let in_range: u64 = counts.iter().sum();
            // The chart was read a moment after the totals, so it can be ahead of them.
            @let all_time = in_range.max(cause.dead_letters + cause.backlog);
            tr data-key=(cause.cause) {
                td { (title_cell(cause, &format!("{} in all", format::count(all_time)), now)) }
                td.trend.wide { (chart::sparkline(counts, &unobserved, &colour)) }
                td.number { (format::observed_count(in_range, is_complete)) }
                td.number.wide { (format::still_dead(cause)) }
                td.share.wide { (share_bar(in_range as f64 / total_in_range.max(1) as f64, &colour)) }
            }
        } }
    } }
}

/// The badge "new", "resolved" or "returned". Other causes have none.
pub fn status_badge(cause: &CauseView, now: Time) -> Markup {
    html! { @match cause.resolved_at {
        Some(resolved_at) if cause.last_seen > resolved_at => {
            span.badge.critical title="It has come back since it was marked as resolved" { "returned" }
        }
        Some(_) => span.badge.good title="Someone marked it as resolved" { "resolved" },
        None if now - cause.first_seen < NEW_FOR => span.badge.info title="First seen in the last day" { "new" },
        None => {}
    } }
}

/// The title is never cut, because its end is often what tells two causes apart.
fn title_cell(cause: &CauseView, detail: &str, now: Time) -> Markup {
    html! {
        a.name.covers.title href=(Link::cause(&cause.cause)) { (cause.title) }
        div.line {
            (status_badge(cause, now))
            (format::nature(cause.nature))
            small {
                @if let Some(basis) = cause.nature_basis { "based on " (basis.description()) " · " }
                @if let Some(summary) = cause.replay_summary() { (summary) " · " }
                (detail) " · last seen " (format::ago(cause.last_seen, now))
            }
        }
    }
}

/// The queue in which the cause is busiest, with "and more" if it occurs in other queues too.
fn main_queue(cause: &CauseView) -> String {
    let Some(busiest) = cause.places.first() else { return String::new() };
    let has_others = cause.places.iter().any(|place| place.source != busiest.source || place.queue != busiest.queue);
    if has_others { format!("{} and more", busiest.queue) } else { busiest.queue.to_string() }
}

fn share_bar(share: f64, colour: &str) -> Markup {
    let per_thousand = (share * 1000.0).ceil() as u64;
    html! { @if share > 0.0 { div { (chart::meter(&[(colour, per_thousand)], 1000)) span { (format::percent(share)) } } } }
}
