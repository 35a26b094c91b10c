//! The page that lists every firing alert, and the alerts that resolved in the last day.

use maud::{Markup, html};

use super::layout::{self, Page};
use super::paging::{PageQuery, Paged};
use super::session::Visitor;
use super::timeline::Timeline;
use super::{alerts, format, health};
use crate::http::{ApiError, QueryParams};

/// How many resolved alerts are listed. The API's history has more.
const MAX_RESOLVED: usize = 20;

pub async fn page(visitor: Visitor, QueryParams(query): QueryParams<PageQuery>) -> Result<Markup, ApiError> {
    let (sources, own_health, now) = visitor.caller.read(|view| (view.sources(), view.health(), view.now())).await?;
    let timeline = Timeline::load(&visitor.caller, Vec::new(), |_| true).await?;
    let firing = Paged::new(&timeline.firing, query.page);
    let resolved: Vec<_> = timeline.recently_resolved(now).collect();

    let firing_list = html! {
        @if timeline.firing.is_empty() {
            (format::empty_state("No alert is firing", "dlqd raises alerts only for the sources that it can see."))
        }
        (alerts::firing_list(firing.items, &visitor, now))
        (firing.links("alert", &visitor.here))
    };
    let resolved_list = html! {
        (alerts::resolved_list(&resolved[..resolved.len().min(MAX_RESOLVED)], now))
        @if resolved.len() > MAX_RESOLVED {
            p.more { span { "These are the latest " (MAX_RESOLVED) ". " code { "/v1/alerts/history" } " lists more." } }
        }
    };
    let content = html! {
        (layout::list_heading("Alerts", "The most severe come first, and then the newest."))
        div.width.stack {
            (health::warnings(&own_health))
            (health::unobserved_sources(&sources))
            (layout::card("alerts", "Firing now", "", firing_list))
            @if !resolved.is_empty() { (layout::card("resolved", "Resolved in the last day", "", resolved_list)) }
        }
    };
    Ok(Page::new("Alerts", "alerts").render(&visitor, content))
}
