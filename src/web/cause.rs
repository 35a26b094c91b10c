//! The page of one cause: what it is, when it began, where it occurs, and samples of its dead letters.

use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::chart::{self, BarLayer};
use super::controls::{self, QueueAddress};
use super::layout::{self, Page};
use super::letters::affected;
use super::link::{Link, Subject};
use super::session::{Admin, Visitor};
use super::timeline::{self, QueueNames, Timeline};
use super::{alerts, cause_table, format, health, replays};
use crate::engine::{Range, SampleView, SourceView};
use crate::http::access::View;
use crate::http::{ApiError, CauseDetail, QueryParams, SampleFilter};
use crate::measures::CauseView;
use crate::model::{CauseId, Time};
use crate::replay::RunView;

/// How many job types the card "Where" lists before it offers to show all.
const MAX_PLACES: usize = 10;

#[derive(Deserialize)]
pub struct CausePageQuery {
    id: CauseId,
    range: Option<Range>,
    /// Lists every place where the cause occurs.
    #[serde(default)]
    all: bool,
}

/// What the page reads from the engine, beyond the cause itself.
struct CauseContext {
    /// The queues in which the cause occurs.
    queues: Vec<QueueNames>,
    sources: Vec<SourceView>,
    /// The replays that selected this cause.
    replays: Vec<RunView>,
    now: Time,
}

impl CauseContext {
    fn read(view: &View<'_>, cause: &CauseId, addresses: &[QueueAddress]) -> Self {
        let queues = addresses
            .iter()
            .filter_map(|address| view.queue(&address.source, &address.queue))
            .map(|totals| QueueNames { queue: totals.queue.clone(), origin: totals.origin.clone() })
            .collect();
        let mut replays = view.replays();
        replays.retain(|run| run.request.selection.causes.contains(cause));
        Self { queues, sources: view.sources(), replays, now: view.now() }
    }
}

pub async fn page(
    visitor: Visitor,
    QueryParams(query): QueryParams<CausePageQuery>,
    QueryParams(sample_filter): QueryParams<SampleFilter>,
) -> Result<Markup, ApiError> {
    let detail = CauseDetail::load(&visitor.caller, query.id.clone(), sample_filter.clone()).await?;
    let cause = &detail.cause;
    let addresses = queues_of(cause);
    let CauseContext { queues, sources, replays, now } = {
        let addresses = addresses.clone();
        visitor.caller.read(move |view| CauseContext::read(view, &query.id, &addresses)).await?
    };
    let timeline = Timeline::load(&visitor.caller, queues, |alert| alert.cause.as_ref() == Some(&cause.cause)).await?;

    let latest_alert = timeline.firing.iter().map(|view| &view.alert).chain(timeline.recently_resolved(now)).next();
    let fitting_range = chart::fitting_range(latest_alert.map(timeline::onset), Some(cause.last_seen), now);
    let range = query.range.unwrap_or(fitting_range);
    let subject = Subject { cause: Some(cause.cause.clone()), ..Subject::default() };
    let chart = visitor.caller.chart(subject.chart_query(range)).await?;
    let affected = affected::load(&visitor.caller, &subject.selection()).await?;
    let layers = chart.job_types.iter().map(|series| BarLayer {
        name: series.job_type.to_string(),
        link: None,
        counts: series.counts.clone(),
    });
    let trend = chart::inflow(&chart, layers.collect(), &timeline, now);

    let content = html! {
        (heading(&visitor, cause, &subject, &addresses, &sources, now))
        div.width.stack {
            (health::unobserved_sources(&sources))
            (resolved_banner(&detail, now))
            (figures(cause, &timeline, now))
            div.columns {
                div.stack {
                    @if !timeline.firing.is_empty() {
                        section #alerts .card { (alerts::short_list(&timeline.firing, &visitor, now)) }
                    }
                    (affected.card())
                    (layout::card("trend", "Trend", chart::range_links(range, &visitor.here), trend))
                    (samples_card(&detail, &sample_filter, &visitor.here, now))
                }
                aside.stack {
                    (places_card(cause, query.all, &visitor.here))
                    (replays::recent(&replays, now))
                    (timeline.card(now))
                }
            }
        }
    };
    Ok(Page::new(&cause.title, "causes").render(&visitor, content))
}

/// Marks a cause as resolved.
pub async fn resolve(
    Admin(visitor): Admin,
    QueryParams(query): QueryParams<CausePageQuery>,
) -> Result<Redirect, ApiError> {
    visitor.caller.resolve_cause(query.id).await?;
    Ok(visitor.here.redirect())
}

/// Each queue in which the cause occurs, once, the busiest first.
fn queues_of(cause: &CauseView) -> Vec<QueueAddress> {
    let mut seen = foldhash::HashSet::default();
    let mut queues = Vec::new();
    for place in &cause.places {
        let address = QueueAddress { source: place.source.clone(), queue: place.queue.clone() };
        if seen.insert(address.clone()) {
            queues.push(address);
        }
    }
    queues
}

fn heading(
    visitor: &Visitor,
    cause: &CauseView,
    subject: &Subject,
    queues: &[QueueAddress],
    sources: &[SourceView],
    now: Time,
) -> Markup {
    let trail = html! {
        a href=(Link::to("causes")) { "Causes" }
        @if let [only] = queues { a href=(Link::queue(&only.source, &only.queue)) { (only.queue) } }
        span { (cause.cause) }
    };
    let about = html! { span {
        (cause_table::status_badge(cause, now)) " " (format::nature(cause.nature)) " " (cause.retry_advice())
    } };
    let is_unresolved = cause.resolved_at.is_none_or(|resolved_at| cause.last_seen > resolved_at);
    let actions = html! {
        @if is_unresolved { (controls::button(visitor, "Mark resolved", Link::to("resolve").with("id", &cause.cause))) }
        (controls::silence(visitor, "Silence", subject))
        (controls::replay(visitor, subject, queues, sources))
    };
    layout::heading(trail, &cause.title, about, actions)
}

fn resolved_banner(detail: &CauseDetail, now: Time) -> Markup {
    let Some(resolved_at) = detail.cause.resolved_at else { return html! {} };
    let has_returned = detail.cause.last_seen > resolved_at;
    html! { p class={ "banner " (if has_returned { "warning" } else { "good" }) } {
        b {
            "Marked as resolved " (format::ago(resolved_at, now))
            @if let Some(by) = &detail.resolved_by { " by " bdi { (by) } }
            "."
        }
        @if has_returned { " It has been seen since." } @else { " If it comes back, dlqd reports a regression." }
    } }
}

fn figures(cause: &CauseView, timeline: &Timeline, now: Time) -> Markup {
    let last_hour = html! { (format::observed_count(cause.last_hour, cause.last_hour_complete)) " in the last hour" };
    let version = match &cause.first_version {
        Some(version) => html! { code { (version) } },
        None => format::unknown("Its first dead letter had no version, and no deploy had been announced"),
    };
    let after_deploy = html! { @if let Some(deploy) = timeline.deploy_before(cause.first_seen) {
        (format::age(cause.first_seen - deploy.at)) " after " (timeline::deploy_name(deploy))
    } };
    let replay_success = match cause.replays.success_rate {
        Some(rate) => html! { (format::percent(rate)) },
        None => format::unknown("dlqd has not seen the outcome of a replay of this cause"),
    };
    html! { dl #figures .card.figures {
        (format::figure("Dead letters seen", format::count(cause.dead_letters + cause.backlog), last_hour))
        (format::figure("Still dead", format::still_dead(cause), "in the queues now"))
        (format::figure("First seen", format::ago(cause.first_seen, now), format::date_time(cause.first_seen)))
        (format::figure("Last seen", format::ago(cause.last_seen, now), format::date_time(cause.last_seen)))
        (format::figure("Replay success", replay_success, cause.replay_summary().unwrap_or_default()))
        (format::figure("First version", version, after_deploy))
    } }
}

fn samples_card(detail: &CauseDetail, filter: &SampleFilter, here: &Link, now: Time) -> Markup {
    let content = html! {
        @for (index, sample) in detail.samples.iter().enumerate() {
            (sample_details(sample, index == 0, &detail.cause, now))
        }
        @if detail.samples.is_empty() {
            (format::empty_state("No sample is kept", "dlqd takes one when another job dies of this cause."))
        }
        @if let Some(queue) = &filter.queue { p.more {
            span { "Only samples from " b { (queue) } " are shown." }
            a href={ (here.set("source", None).set("queue", None)) "#samples" } { "Show all queues" }
        } }
    };
    layout::card("samples", "Samples", html! { small { "Personal data is masked" } }, content)
}

fn sample_details(sample: &SampleView, is_open: bool, cause: &CauseView, now: Time) -> Markup {
    // The key lets the script keep a sample open while someone reads it and a newer one arrives.
    let key = format!("{}/{}", sample.at.millis(), sample.id.as_deref().unwrap_or_default());
    let stack = sample.stack.as_deref().unwrap_or_default();
    let failing_line = failing_line(stack, cause);
    html! { details.sample data-key=(key) open[is_open] {
        summary { span.cut { (sample.error) } small { (format::ago(sample.at, now)) } }
        dl.pills {
            div { dt { "died" } dd { (format::date_time(sample.at)) } }
            div { dt { "queue" } dd { (sample.queue) } }
            div { dt { "job type" } dd { (sample.job_type) } }
            @if let Some(id) = &sample.id { div { dt { "id" } dd { (id) } } }
            @if let Some(attempts) = sample.attempts { div { dt { "attempts" } dd { (attempts) } } }
            @if let Some(version) = &sample.version { div { dt { "version" } dd { (version) } } }
            @for (name, value) in &sample.fields { div { dt { (name) } dd { (value) } } }
        }
        (format::trace(&sample.error, stack, failing_line))
        @if stack.is_empty() { p.hint { "This dead letter carried no stack trace." } }
    } }
}

/// The number of the first frame in `stack` that names the cause's function. Frames are the indented lines.
fn failing_line(stack: &str, cause: &CauseView) -> Option<usize> {
    let short_name = cause.function.as_deref()?.rsplit(['.', ':', '#']).next()?;
    stack.lines().position(|line| line.starts_with([' ', '\t']) && line.contains(short_name))
}

fn places_card(cause: &CauseView, lists_all: bool, here: &Link) -> Markup {
    let shown = if lists_all { usize::MAX } else { MAX_PLACES };
    let content = html! {
        ul.rows {
            @if let Some(function) = &cause.function { li { div { code { (function) } small { "Failing function" } } } }
            @for place in cause.places.iter().take(shown) {
                @let link = Link::queue(&place.source, &place.queue).with("job_type", &place.job_type);
                li data-key=(link) {
                    div { a.name.covers href=(link) { (place.job_type) } small { (place.queue) " on " (place.source) } }
                    span.number { (format::count(place.dead_letters + place.backlog)) }
                }
            }
        }
        (layout::show_all_link(cause.places.len(), shown, "place", here))
    };
    layout::card("places", "Where", "", content)
}
