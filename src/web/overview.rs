//! Every queue, the neediest first.

use std::cmp::Reverse;

use axum::extract::State;
use foldhash::HashMap;
use maud::{Markup, html};
use serde::Deserialize;

use super::chart::{self, Layer};
use super::layout::{self, Page};
use super::link::Link;
use super::session::Visitor;
use super::timeline::Timeline;
use super::{alerts, format, health, replays, throttles};
use crate::engine::{AlertView, Chart, Engine, Range, Status};
use crate::http::{ApiError, App, QueryParams};
use crate::measures::QueueView;
use crate::model::{Inflow, Name, UNKNOWN};

const PAGE_SIZE: usize = 50;
const MAX_RESOLVED: usize = 2;

#[derive(Deserialize)]
pub struct OverviewPageQuery {
    #[serde(default)]
    find: String,
    #[serde(default)]
    page: usize,
}

struct Row<'a> {
    queue: &'a QueueView,
    /// The most severe.
    alert: Option<&'a AlertView>,
    /// The lowest share that is let through.
    admit: Option<f64>,
}

pub async fn page(
    visitor: Visitor,
    State(app): State<App>,
    QueryParams(query): QueryParams<OverviewPageQuery>,
) -> Result<Markup, ApiError> {
    let gather = |engine: &mut Engine| {
        let ended = engine.throttles().effects().ended(engine.now());
        (engine.status(), engine.throttles().list(engine.now()), ended, engine.replays().views())
    };
    let (status, held, ended_throttles, mut runs) = app.engine.call(gather).await?;
    runs.retain(|run| !run.state.is_final());
    let timeline = Timeline::load(&app, Vec::new(), |_| true).await?;
    let alerts = &status.alerts;
    let now = status.at;
    let resolved: Vec<_> = timeline.just_resolved(now).take(MAX_RESOLVED).collect();
    let content = html! { div.width.stack {
        h1.unseen { "Overview" }
        (health::warnings(&status.health))
        @for source in &status.sources { (health::blindness(source)) }
        @if !status.queues.is_empty() { (totals(&status)) }
        div.columns {
            div.stack {
                @if !alerts.is_empty() { (layout::card("alerts", "Firing now", "", alerts::list(alerts, now))) }
                @else if !resolved.is_empty() {
                    (layout::card("resolved", "Resolved in the last day", "", alerts::resolved_list(&resolved, now)))
                }
                @if status.queues.is_empty() { (welcome(&status)) } @else {
                    @if query.find.is_empty() && query.page <= 1 { (inflow(&status, &timeline)) }
                    (queues(&status, &query, &visitor.here))
                }
            }
            aside.stack {
                (throttles::card(&held, now))
                (throttles::ended_card(&ended_throttles, now))
                (replays::recent(&runs, now))
                (health::sources(&status.sources, &status.health))
                (timeline.card(now))
            }
        }
    } };
    let title = if alerts.is_empty() { "Overview".into() } else { format!("({}) Overview", alerts.len()) };
    Ok(Page::new(&title, "").render(&visitor, content))
}

fn inflow(status: &Status, timeline: &Timeline) -> Markup {
    let layers = status.queues.iter().filter(|queue| queue.last_hour > 0).map(|queue| Layer {
        name: queue.queue.to_string(),
        link: Some(Link::queue(&queue.source, &queue.queue)),
        counts: queue.per_minute.clone(),
    });
    let chart = chart::inflow(&Chart::empty(Range::Hour, status.at), layers.collect(), timeline, status.at);
    layout::card("fleet", "Inflow in the last hour", "", chart)
}

fn welcome(status: &Status) -> Markup {
    html! { section.card { div.empty {
        @if status.sources.is_empty() {
            h3 { "Nothing is being watched yet" }
            p { "Give dlqd a broker's URL, and it finds the dead letter queues by itself." }
            pre { "dlqd run redis://localhost:6379\ndlqd run amqp://user:password@localhost\ndlqd run kafka://localhost:9092" }
            p { "Or send dead letters to " code { "POST /v1/events" } ". For a tour with no broker, run " code { "dlqd demo" } "." }
        } @else {
            h3 { "No dead letter queue has been found yet" }
            p { "Queues show here as dlqd discovers them. " code { "dlqd check" } " tries each source and says what it sees." }
        }
    } } }
}

fn totals(Status { queues, alerts, .. }: &Status) -> Markup {
    let deep = || queues.iter().filter(|queue| queue.depth.is_some());
    let unseen = (queues.len() - deep().count()) as u64;
    let depth = format::count(deep().filter_map(|queue| queue.depth).sum());
    let oldest = (queues.iter().filter_map(|queue| Some((queue.oldest_age_seconds?, queue))))
        .max_by(|(one, _), (other, _)| one.total_cmp(other));
    let is_short = queues.iter().any(|queue| queue.inflow == Inflow::LowerBound);
    let last_hour = queues.iter().map(|queue| queue.last_hour).sum();
    let active = queues.iter().filter(|queue| queue.last_hour > 0).count() as u64;
    let silenced = alerts.iter().filter(|view| view.silenced).count();
    html! { dl.card.figures {
        (format::figure(
            "Alerts firing",
            html! { span.alarm[alerts.len() > silenced] { (format::count(alerts.len() as u64)) } },
            html! { @if alerts.is_empty() { span.state.good { "All quiet" } } @else { (silenced) " silenced" } },
        ))
        (format::figure(
            "Died in the last hour",
            format::inflow(last_hour, if is_short { Inflow::LowerBound } else { Inflow::Exact }),
            format!("in {} of {}", format::count(active), format::counted(queues.len() as u64, "queue")),
        ))
        (format::figure(
            "In the queues now",
            html! { @if deep().next().is_none() { (format::unknown("dlqd cannot see the depth of any queue")) } @else {
                @if unseen > 0 { "≥" } (format::estimate(depth, deep().any(|queue| queue.depth_estimated)))
            } },
            html! { @if unseen > 0 { "unknown for " (format::counted(unseen, "queue")) } @else { "dead letters" } },
        ))
        @match oldest {
            Some((_, queue)) => (format::figure("Oldest", format::oldest(queue), format!("in {}", queue.queue))),
            None if !queues.is_empty() && queues.iter().all(|queue| queue.depth == Some(0)) => {
                (format::figure("Oldest", format::nothing("none"), "every queue is empty"))
            }
            None => (format::figure("Oldest", format::unknown("dlqd cannot see the age of any dead letter"), "")),
        }
    } }
}

/// Alerts first, then throttles. Among equals the status has the busiest first, then the deepest.
fn rank<'a>(status: &'a Status, find: &str) -> Vec<Row<'a>> {
    let mut alerts: HashMap<(&Name, &Name), &AlertView> = HashMap::default();
    for view in &status.alerts {
        if let Some(queue) = &view.alert.queue {
            let worst = alerts.entry((&view.alert.source, queue)).or_insert(view);
            *worst = if worst.silenced && !view.silenced { view } else { worst };
        }
    }
    let mut admits: HashMap<(&Name, &Name), f64> = HashMap::default();
    for lease in &status.throttles {
        let lowest = admits.entry((&lease.source, &lease.queue)).or_insert(lease.admit);
        *lowest = lowest.min(lease.admit);
    }
    let find = find.trim().to_lowercase();
    let has = |name: &Name| name.to_lowercase().contains(&find);
    let mut rows: Vec<_> = (status.queues.iter())
        .filter(|queue| find.is_empty() || has(&queue.queue) || has(&queue.source))
        .map(|queue| Row {
            queue,
            alert: alerts.get(&(&queue.source, &queue.queue)).copied(),
            admit: admits.get(&(&queue.source, queue.origin.as_ref().unwrap_or(&queue.queue))).copied(),
        })
        .collect();
    rows.sort_by_key(|row| Reverse((row.alert.map(|view| (!view.silenced, view.alert.severity)), row.admit.is_some())));
    rows
}

fn queues(status: &Status, query: &OverviewPageQuery, here: &Link) -> Markup {
    let rows = rank(status, &query.find);
    let pages = rows.len().div_ceil(PAGE_SIZE).max(1);
    let page = query.page.clamp(1, pages);
    let turn = |page: usize| here.set("page", Some(&page.to_string()));
    let search = html! { form role="search" action={ (Link::home()) "#queues" } {
        input #find type="search" name="find" value=(query.find) placeholder="Find a queue" aria-label="Find a queue"
            autocomplete="off";
    } };
    let content = html! {
        @if rows.is_empty() {
            (format::empty("No queue has that in its name", html! { a href=(Link::home()) { "Show all queues" } }))
        } @else { table {
            thead { tr {
                th { "Queue" } th.trend.wide { "Trend" } th.number { "Last hour" } th.number { "Depth" }
                th.number.wide { "Oldest" }
            } }
            tbody { @for found in rows.iter().skip((page - 1) * PAGE_SIZE).take(PAGE_SIZE) { (row(found)) } }
        } }
        @if pages > 1 { nav.more aria-label="Pages" {
            span { "Page " (page) " of " (pages) " · " (format::counted(rows.len() as u64, "queue")) }
            @if page > 1 { a.button data-key="previous" href=(turn(page - 1)) { "Previous" } }
            @if page < pages { a.button data-key="next" href=(turn(page + 1)) { "Next" } }
        } }
    };
    layout::card("queues", "Queues", search, content)
}

fn row(Row { queue, alert, admit }: &Row<'_>) -> Markup {
    let link = Link::queue(&queue.source, &queue.queue);
    let busiest = queue.job_types.first().filter(|job| job.last_hour > 0 && job.job_type != UNKNOWN);
    html! { tr data-key=(link) {
        td {
            div.line {
                a.name.covers href=(link) { (queue.queue) }
                @if let Some(AlertView { alert, silenced, .. }) = alert {
                    span class={ "badge " (if *silenced { "" } else { alert.severity.as_str() }) } {
                        (alerts::rule_name(alert.rule)) @if *silenced { ", silenced" }
                    }
                }
                @if let Some(admit) = admit { span.badge.warning { "throttled to " (format::percent(*admit)) } }
            }
            small.cut { (queue.source) @if let Some(job) = busiest { " · most from " (job.job_type) } }
        }
        td.trend.wide { (chart::sparkline(&queue.per_minute, if alert.is_some() { "critical" } else { "series0" })) }
        td.number { (format::inflow(queue.last_hour, queue.inflow)) }
        td.number { (format::depth(queue)) }
        td.number.wide { (format::oldest(queue)) }
    } }
}
