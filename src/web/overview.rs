//! The front page: the totals, the firing alerts, and every queue, with those that need attention first.

use std::cmp::Reverse;

use foldhash::HashMap;
use maud::{Markup, html};
use serde::Deserialize;

use super::chart::{self, BarLayer};
use super::focus::{self, FocusChoices};
use super::layout::{self, Page};
use super::link::Link;
use super::paging::Paged;
use super::session::Visitor;
use super::timeline::Timeline;
use super::{alerts, format, health, replays, throttles};
use crate::engine::{AlertView, Chart, Range, Status};
use crate::http::access::{Focus, View};
use crate::http::{ApiError, QueryParams};
use crate::measures::{QueueView, with_distinct_names};
use crate::model::{Name, SourceStatus, UNKNOWN};
use crate::replay::RunView;
use crate::throttle::{EndedThrottle, Throttle};

/// How many resolved alerts are shown while none is firing.
const MAX_RESOLVED: usize = 2;

#[derive(Deserialize)]
pub struct OverviewPageQuery {
    /// Lists only the queues whose name or source contains this text.
    #[serde(default)]
    find: String,
    #[serde(default)]
    page: usize,
}

/// What the page reads from the engine.
struct Overview {
    status: Status,
    /// The steps and the gaps of the last hour. The counts come from each queue's view.
    last_hour: Chart,
    /// For each source in the config, the steps of the last hour that dlqd did not observe.
    unobserved_by_source: HashMap<Name, Vec<bool>>,
    throttles: Vec<Throttle>,
    ended_throttles: Vec<EndedThrottle>,
    unfinished_replays: Vec<RunView>,
}

/// One row of the table of queues.
struct QueueRow<'a> {
    queue: &'a QueueView,
    /// The most severe alert. One that is not silenced goes before any that is.
    alert: Option<&'a AlertView>,
    /// The lowest share of jobs that a throttle lets through.
    admit: Option<f64>,
}

impl Overview {
    fn read(view: &View<'_>) -> Self {
        let now = view.now();
        let status = view.status();
        let last_hour_of = |source: Option<&str>| {
            let mut chart = Chart::empty(Range::Hour, now);
            chart.unobserved = view.unobserved_since(source, chart.from);
            chart
        };
        let mut unobserved_by_source = HashMap::default();
        for source in &status.sources {
            unobserved_by_source
                .insert(source.name.clone(), chart::unobserved_steps(&last_hour_of(Some(&source.name))));
        }
        let mut unfinished_replays = view.replays();
        unfinished_replays.retain(|run| !run.state.is_final());
        Self {
            status,
            last_hour: last_hour_of(None),
            unobserved_by_source,
            throttles: view.throttles(),
            ended_throttles: view.ended_throttles(),
            unfinished_replays,
        }
    }
}

pub async fn page(
    visitor: Visitor,
    QueryParams(query): QueryParams<OverviewPageQuery>,
    QueryParams(focus): QueryParams<Focus>,
) -> Result<Markup, ApiError> {
    let choices = visitor.caller.read(FocusChoices::read).await?;
    let caller = visitor.caller.focused(focus.clone());
    let overview = caller.read(Overview::read).await?;
    let timeline = Timeline::load(&caller, Vec::new(), |_| true).await?;
    let status = &overview.status;
    let now = status.at;
    let is_browsing_queues = !query.find.is_empty() || query.page > 1;
    let content = html! { div.width.stack {
        h1.unseen { "Overview" }
        (choices.links(&focus))
        (health::warnings(&status.health))
        (health::unobserved_sources(&status.sources))
        @if !status.queues.is_empty() {
            dl #totals .card.figures {
                (alerts_figure(status)) (last_hour_figure(status)) (depth_figure(status)) (oldest_figure(&status.queues))
            }
        }
        div.columns {
            div.stack {
                (alerts_card(status, &timeline, &visitor))
                @if status.queues.is_empty() { (welcome(status, &visitor, &focus)) } @else {
                    @if !is_browsing_queues { (inflow_card(&overview, &timeline)) }
                    (queues_card(&overview, &query, &focus, &visitor.here))
                }
            }
            aside.stack {
                (throttles::card(&overview.throttles, now))
                (throttles::ended_card(&overview.ended_throttles, now))
                (replays::recent(&overview.unfinished_replays, now))
                (health::sources_card(&status.sources, &status.health))
                (timeline.card(now))
            }
        }
    } };
    let title = match status.alerts.len() {
        0 => "Overview".into(),
        firing => format!("({firing}) Overview"),
    };
    Ok(Page::new(&title, "").render(&visitor, content))
}

fn alerts_figure(status: &Status) -> Markup {
    let firing = status.alerts.len();
    let silenced = status.alerts.iter().filter(|view| view.silenced).count();
    let unseen_sources = status.sources.iter().filter(|source| source.sight != SourceStatus::Up).count();
    let note = html! {
        @if firing > 0 {
            (silenced) " silenced"
        } @else if unseen_sources > 0 {
            span.state.warning { "Cannot see " (format::counted(unseen_sources as u64, "source")) }
        } @else {
            span.state.good { "All quiet" }
        }
    };
    format::figure("Alerts firing", html! { span.alarm[firing > silenced] { (format::count(firing as u64)) } }, note)
}

fn last_hour_figure(status: &Status) -> Markup {
    let totals = &status.totals;
    let active = status.queues.iter().filter(|queue| queue.last_hour > 0).count() as u64;
    let all = format::counted(status.queues.len() as u64, "queue");
    let value = format::observed_count(totals.last_hour, totals.last_hour_complete);
    format::figure("Died in the last hour", value, format!("seen in {} of {all}", format::count(active)))
}

fn depth_figure(status: &Status) -> Markup {
    let totals = &status.totals;
    let unknown_queues = status.queues.iter().filter(|queue| queue.depth.is_none() && !queue.gone).count() as u64;
    let is_estimated = status.queues.iter().any(|queue| queue.depth_estimated);
    let value = match totals.depth {
        Some(depth) if totals.depth_complete => format::estimate(format::count(depth), is_estimated),
        Some(depth @ 1..) => format::at_least(depth, "dlqd cannot see every queue"),
        _ => format::unknown("dlqd cannot see every queue"),
    };
    let note = match unknown_queues {
        0 => "dead letters".into(),
        _ => format!("unknown for {}", format::counted(unknown_queues, "queue")),
    };
    format::figure("In the queues now", value, note)
}

fn oldest_figure(queues: &[QueueView]) -> Markup {
    let with_age = queues.iter().filter_map(|queue| Some((queue.oldest_age_seconds?, queue)));
    let is_unknown = |queue: &QueueView| queue.oldest_age_seconds.is_none() && queue.depth != Some(0) && !queue.gone;
    let has_unknown = queues.iter().any(is_unknown);
    match with_age.max_by(|(one, _), (other, _)| one.total_cmp(other)) {
        Some((_, queue)) => {
            let label = if has_unknown { "Oldest known" } else { "Oldest" };
            format::figure(label, format::oldest(queue), format!("in {}", queue.queue))
        }
        None if has_unknown => {
            format::figure("Oldest", format::unknown("dlqd cannot see the age of any dead letter"), "")
        }
        None => format::figure("Oldest", format::no_figure("none"), "every known queue is empty"),
    }
}

/// The firing alerts or, while there are none, the latest that resolved.
fn alerts_card(status: &Status, timeline: &Timeline, visitor: &Visitor) -> Markup {
    let resolved: Vec<_> = timeline.recently_resolved(status.at).take(MAX_RESOLVED).collect();
    html! {
        @if !status.alerts.is_empty() {
            (layout::card("alerts", "Firing now", "", alerts::short_list(&status.alerts, visitor, status.at)))
        } @else if !resolved.is_empty() {
            (layout::card("resolved", "Resolved in the last day", "", alerts::resolved_list(&resolved, status.at)))
        }
    }
}

fn inflow_card(overview: &Overview, timeline: &Timeline) -> Markup {
    let active = with_distinct_names(&overview.status.queues).filter(|(_, queue)| queue.last_hour > 0);
    let layers = active.map(|(name, queue)| BarLayer {
        name,
        link: Some(Link::queue(&queue.source, &queue.queue)),
        counts: queue.per_minute.clone(),
    });
    let chart = chart::inflow(&overview.last_hour, layers.collect(), timeline, overview.status.at);
    layout::card("fleet", "Inflow in the last hour", "", chart)
}

/// What the page shows while it has no queue to show.
fn welcome(status: &Status, visitor: &Visitor, focus: &Focus) -> Markup {
    html! { section.card { div.empty {
        @if *focus != Focus::default() {
            h3 { "No queue matches this filter" }
            p { a href=(Link::home()) { "Show all queues" } }
        } @else if let Some(queues) = visitor.caller.read_limit() {
            h3 { "dlqd has found none of your queues yet" }
            p { "You may see " (queues) "." }
        } @else if status.sources.is_empty() {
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

/// The queues that match the search: those with alerts first, then the throttled, then the busiest and the deepest.
fn ranked_queues<'a>(status: &'a Status, search: &str) -> Vec<QueueRow<'a>> {
    // Both maps are keyed by source and queue. The alerts come most severe first.
    let mut worst_alerts: HashMap<(&Name, &Name), &AlertView> = HashMap::default();
    for view in &status.alerts {
        let Some(queue) = &view.alert.queue else { continue };
        let worst = worst_alerts.entry((&view.alert.source, queue)).or_insert(view);
        if worst.silenced && !view.silenced {
            *worst = view;
        }
    }
    let mut lowest_admits: HashMap<(&Name, &Name), f64> = HashMap::default();
    for lease in &status.throttles {
        let lowest = lowest_admits.entry((&lease.source, &lease.queue)).or_insert(lease.admit);
        *lowest = lowest.min(lease.admit);
    }

    let search = search.trim().to_lowercase();
    let matches = |name: &Name| name.to_lowercase().contains(&search);
    let mut rows = Vec::new();
    for queue in status.queues.iter().filter(|queue| matches(&queue.queue) || matches(&queue.source)) {
        let producers_queue = queue.origin.as_ref().unwrap_or(&queue.queue);
        let alert = worst_alerts.get(&(&queue.source, &queue.queue)).copied();
        let admit = lowest_admits.get(&(&queue.source, producers_queue)).copied();
        rows.push(QueueRow { queue, alert, admit });
    }
    // The sort is stable, and the status already has the busiest and deepest queues first.
    rows.sort_by_key(|row| {
        let urgency = row.alert.map(|view| (!view.silenced, view.alert.severity));
        Reverse((urgency, row.admit.is_some()))
    });
    rows
}

fn queues_card(overview: &Overview, query: &OverviewPageQuery, focus: &Focus, here: &Link) -> Markup {
    let rows = ranked_queues(&overview.status, &query.find);
    let paged = Paged::new(&rows, query.page);
    let search = html! { form role="search" action={ (Link::home()) "#queues" } {
        @for (name, value) in focus::parameters(focus) { input type="hidden" name=(name) value=(value); }
        input #find type="search" name="find" value=(query.find) placeholder="Find a queue" aria-label="Find a queue"
            autocomplete="off";
    } };
    let content = html! {
        @if rows.is_empty() {
            (format::empty_state("No queue has that in its name", html! { a href=(Link::home()) { "Show all queues" } }))
        } @else { table {
            thead { tr {
                th { "Queue" } th.trend.wide { "Trend" } th.number { "Last hour" } th.number { "Depth" }
                th.number.wide { "Oldest" }
            } }
            tbody { @for row in paged.items { (queue_row(row, overview)) } }
        } }
        (paged.links("queue", here))
    };
    layout::card("queues", "Queues", search, content)
}

fn queue_row(QueueRow { queue, alert, admit }: &QueueRow<'_>, overview: &Overview) -> Markup {
    let link = Link::queue(&queue.source, &queue.queue);
    let not_watched = vec![true; overview.last_hour.steps];
    let unobserved = overview.unobserved_by_source.get(&queue.source).unwrap_or(&not_watched);
    let colour = if alert.is_some() { "critical" } else { "series0" };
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
                @if !queue.observed { span.badge.warning { "not observed" } }
            }
            small.cut {
                (queue.source)
                @if let Some(busiest) = queue.job_types.first() {
                    @if busiest.last_hour > 0 && busiest.job_type != UNKNOWN { " · most from " (busiest.job_type) }
                }
            }
        }
        td.trend.wide { (chart::sparkline(&queue.per_minute, unobserved, colour)) }
        td.number { (format::inflow(queue.last_hour, queue.inflow, queue.last_hour_complete)) }
        td.number { (format::depth(queue)) }
        td.number.wide { (format::oldest(queue)) }
    } }
}
