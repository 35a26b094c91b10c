//! The page that lists the incidents: those that are open, and then those that have resolved.

use maud::{Markup, html};

use super::layout::{self, Page};
use super::link::Link;
use super::paging::{PageQuery, Paged};
use super::session::Visitor;
use super::{format, health};
use crate::http::{ApiError, QueryParams};
use crate::incidents::{IncidentStatus, IncidentSummary};
use crate::model::{Severity, Time};

/// The most incidents that can be paged through. Each is read from the ledger at every update of the page.
const MAX_LISTED: u32 = 500;
/// How many queues a row names. It counts the rest.
const MAX_NAMED_QUEUES: usize = 4;

pub async fn page(visitor: Visitor, QueryParams(query): QueryParams<PageQuery>) -> Result<Markup, ApiError> {
    let (sources, own_health, now) = visitor.caller.read(|view| (view.sources(), view.health(), view.now())).await?;
    let incidents = visitor.caller.incidents(MAX_LISTED).await?;
    let paged = Paged::new(&incidents, query.page);
    let (open, resolved) = paged.items.split_at(paged.items.partition_point(|it| it.resolved_at.is_none()));
    let content = html! {
        (layout::list_heading("Incidents", "Alerts with the same root error or the same deploy are one incident."))
        div.width.stack {
            (health::warnings(&own_health))
            (health::unobserved_sources(&sources))
            @if incidents.first().is_none_or(|first| first.resolved_at.is_some()) {
                section.card { (format::empty_state("No incident is open", "An incident opens when an alert fires.")) }
            }
            @if !open.is_empty() { (layout::card("open", "Open", "", rows(open, now))) }
            @if !resolved.is_empty() { (layout::card("resolved", "Resolved", "", rows(resolved, now))) }
            div.card { (paged.links("incident", &visitor.here)) }
        }
    };
    Ok(Page::new("Incidents", "incidents").render(&visitor, content))
}

/// The badges that say how bad an incident is, and where it is in its life.
pub fn badges(status: IncidentStatus, severity: Severity) -> Markup {
    html! {
        @if status == IncidentStatus::Resolved {
            span.badge.good { "resolved" }
        } @else {
            span class={ "badge " (severity.as_str()) } { (severity.as_str()) }
        }
        @if status == IncidentStatus::Acknowledged { span.badge.info { "acknowledged" } }
    }
}

fn rows(incidents: &[IncidentSummary], now: Time) -> Markup {
    html! { ul.alerts { @for incident in incidents { li data-key=(incident.id) { div.alert-text {
        div.line {
            (badges(incident.status, incident.severity))
            a.name.covers href=(Link::incident(&incident.id)) { (incident.title) }
            small { (format::ago(incident.began_at, now)) }
        }
        p.hint {
            (format::counted(incident.alert_count as u64, "alert"))
            @if let Some(end) = incident.resolved_at { " · lasted " (format::age(end - incident.began_at)) }
            @if let Some(acknowledged) = &incident.acknowledged { " · acknowledged by " bdi { (acknowledged.by) } }
            @for queue in incident.queues.iter().take(MAX_NAMED_QUEUES) { " · " bdi { (queue) } }
            @if incident.queues.len() > MAX_NAMED_QUEUES { " and " (incident.queues.len() - MAX_NAMED_QUEUES) " more" }
        }
    } } } } }
}
