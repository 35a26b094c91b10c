//! One cause: what it is, when it began, what it looks like, and what to do about it.

use axum::extract::State;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::chart::{self, Layer};
use super::layout::{self, Page};
use super::link::{Link, Subject};
use super::session::{Admin, Visitor};
use super::timeline::{self, Timeline};
use super::{alerts, cause_table, controls, format, replays};
use crate::engine::{Range, SampleView};
use crate::http::{ApiError, App, CauseDetail, QueryParams};
use crate::measures::CauseView;
use crate::model::{CauseId, Name, Time};

const MAX_PLACES: usize = 10;

#[derive(Deserialize)]
pub struct CausePageQuery {
    id: CauseId,
    range: Option<Range>,
}

pub async fn page(
    visitor: Visitor,
    State(app): State<App>,
    QueryParams(query): QueryParams<CausePageQuery>,
) -> Result<Markup, ApiError> {
    let CauseDetail { cause, samples } = CauseDetail::load(&app, query.id).await?;
    let mut seen = foldhash::HashSet::default();
    let mut places: Vec<(Name, Name)> =
        cause.places.iter().map(|place| (place.source.clone(), place.queue.clone())).collect();
    places.retain(|place| seen.insert(place.clone()));
    let busiest = places[..places.len().min(MAX_PLACES)].to_vec();
    let (queues, sources, mut runs, now) = (app.engine)
        .call(move |engine| {
            let tallies = busiest.iter().filter_map(|(source, queue)| engine.totals().find(source, queue));
            let queues = tallies.map(|totals| (totals.queue.clone(), totals.origin.clone())).collect();
            (queues, engine.sources(), engine.replays().views(), engine.now())
        })
        .await?;
    runs.retain(|run| run.request.causes.contains(&cause.cause));
    let timeline = Timeline::load(&app, queues, |alert| alert.cause.as_ref() == Some(&cause.cause)).await?;
    let subject = Subject { cause: Some(cause.cause.clone()), ..Subject::default() };
    let onset =
        timeline.firing.iter().map(|view| &view.alert).chain(timeline.just_resolved(now)).next().map(timeline::onset);
    let range = query.range.unwrap_or_else(|| chart::fitting_range(onset, Some(cause.last_seen), now));
    let chart = app.engine.chart(subject.chart(range)).await??;
    let layers = (chart.job_types.iter()).map(|series| Layer {
        name: series.job_type.to_string(),
        link: None,
        counts: series.counts.clone(),
    });

    let trail = html! {
        a href=(Link::to("causes")) { "Causes" }
        @if let [(source, queue)] = &places[..] { a href=(Link::queue(source, queue)) { (queue) } }
        span { (cause.cause) }
    };
    let about = html! {
        span { (cause_table::status(&cause, now)) " " (format::nature(cause.nature)) " " (cause.retry_advice()) }
    };
    let actions = html! {
        @if cause.resolved_at.is_none_or(|at| cause.last_seen > at) {
            (controls::button(&visitor, "Mark resolved", Link::to("resolve").with("id", &cause.cause)))
        }
        (controls::silence(&visitor, "Silence", &subject, None))
        (controls::replay(&visitor, &subject, &places, &sources))
    };
    let content = html! {
        (layout::heading(trail, &cause.title, about, actions))
        div.width.stack {
            @if let Some(at) = cause.resolved_at { (resolution(at, &cause, now)) }
            (figures(&cause, &timeline, now))
            div.columns {
                div.stack {
                    @if !timeline.firing.is_empty() { section #alerts .card { (alerts::list(&timeline.firing, now)) } }
                    (layout::card("trend", "Trend", chart::ranges(range, &visitor.here), chart::inflow(&chart, layers.collect(), &timeline, now)))
                    (layout::card("samples", "Samples", html! { small { "Personal data is masked" } }, html! {
                        @for (index, found) in samples.iter().enumerate() { (sample(found, index, &cause, now)) }
                        @if samples.is_empty() { (format::empty("No sample is kept", "The next dead letter with this cause will be one.")) }
                    }))
                }
                aside.stack { (whereabouts(&cause)) (replays::recent(&runs, now)) (timeline.card(now)) }
            }
        }
    };
    Ok(Page::new(&cause.title, "causes").render(&visitor, content))
}

pub async fn resolve(
    Admin(visitor): Admin,
    State(app): State<App>,
    QueryParams(query): QueryParams<CausePageQuery>,
) -> Result<Redirect, ApiError> {
    let by = visitor.caller.name;
    match app.engine.call(move |engine| engine.resolve_cause(query.id, &by)).await? {
        true => Ok(visitor.here.redirect()),
        false => Err(ApiError::not_found("dlqd does not know that cause")),
    }
}

fn resolution(at: Time, cause: &CauseView, now: Time) -> Markup {
    let is_back = cause.last_seen > at;
    html! { p class={ "banner " (if is_back { "warning" } else { "good" }) } {
        b { "Marked as resolved " (format::ago(at, now)) "." }
        @if is_back { " It has been seen since." } @else { " If it comes back, that is a regression." }
    } }
}

fn figures(cause: &CauseView, timeline: &Timeline, now: Time) -> Markup {
    let deploy = timeline.deploy_before(cause.first_seen);
    let version = match &cause.first_version {
        Some(version) => html! { code { (version) } },
        None => format::unknown("Its first dead letter had no version, and no deploy had been announced"),
    };
    let replay_success = match cause.replays.success_rate {
        Some(rate) => html! { (format::percent(rate)) },
        None => format::unknown("dlqd has not seen the outcome of a replay of this cause"),
    };
    html! { dl #figures .card.figures {
        (format::figure("Dead letters", format::count(cause.dead_letters + cause.backlog), html! {
            (format::count(cause.last_hour)) " in the last hour"
        }))
        (format::figure("First seen", format::ago(cause.first_seen, now), format::moment(cause.first_seen)))
        (format::figure("Last seen", format::ago(cause.last_seen, now), format::moment(cause.last_seen)))
        (format::figure("Replay success", replay_success, html! { (cause.replay_summary().unwrap_or_default()) }))
        (format::figure("First version", version, html! { @if let Some(view) = deploy {
            (format::age(cause.first_seen - view.at)) " after " (timeline::deploy_name(view))
        } }))
    } }
}

/// Keyed by its contents, so that one being read stays open when a newer arrives.
fn sample(sample: &SampleView, index: usize, cause: &CauseView, now: Time) -> Markup {
    let function = cause.function.as_deref().and_then(|name| name.rsplit(['.', ':', '#']).next());
    let lines: Vec<&str> = sample.stack.iter().flat_map(|stack| stack.lines()).collect();
    let is_failing = |line: &&str| line.starts_with([' ', '\t']) && function.is_some_and(|name| line.contains(name));
    let failing = lines.iter().position(is_failing);
    html! { details.sample data-key={ (sample.at.millis()) "/" (sample.id.as_deref().unwrap_or_default()) } open[index == 0] {
        summary { span.cut { (sample.error) } small { (format::ago(sample.at, now)) } }
        dl.pills {
            div { dt { "died" } dd { (format::moment(sample.at)) } }
            div { dt { "queue" } dd { (sample.queue) } }
            div { dt { "job type" } dd { (sample.job_type) } }
            @if let Some(id) = &sample.id { div { dt { "id" } dd { (id) } } }
            @if let Some(attempts) = sample.attempts { div { dt { "attempts" } dd { (attempts) } } }
            @if let Some(version) = &sample.version { div { dt { "version" } dd { (version) } } }
            @for (name, value) in &sample.fields { div { dt { (name) } dd { (value) } } }
        }
        pre.trace {
            @if !sample.stack.as_ref().is_some_and(|stack| stack.contains(&sample.error)) { span { (sample.error) "\n" } }
            @for (number, line) in lines.iter().enumerate() { span.failing[Some(number) == failing] { (line) "\n" } }
        }
        @if lines.is_empty() { p.hint { "This dead letter carried no stack trace." } }
    } }
}

fn whereabouts(cause: &CauseView) -> Markup {
    let content = html! {
        ul.rows {
            @if let Some(function) = &cause.function { li { div { code { (function) } small { "Failing function" } } } }
            @for place in cause.places.iter().take(MAX_PLACES) {
                @let link = Link::queue(&place.source, &place.queue).with("job_type", &place.job_type);
                li data-key=(link) {
                    div { a.name.covers href=(link) { (place.job_type) } small { (place.queue) " on " (place.source) } }
                    span.number { (format::count(place.dead_letters + place.backlog)) }
                }
            }
        }
        @if cause.places.len() > MAX_PLACES { p.more { "And " (cause.places.len() - MAX_PLACES) " more." } }
    };
    layout::card("places", "Where", "", content)
}
