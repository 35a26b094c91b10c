//! One cause: what it is, when it began, what it looks like, and what to do about it.

use axum::extract::State;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::chart::{self, Layer};
use super::frame::{self, Page};
use super::link::{Link, Subject};
use super::past::{self, Past};
use super::session::{Admin, Visit};
use super::{alerts, cause_table, controls, replays, show};
use crate::engine::{Range, SampleView};
use crate::http::{ApiError, App, CauseDetail, Params};
use crate::measures::CauseView;
use crate::model::{CauseId, Name, Time};

const MAX_PLACES: usize = 10;

#[derive(Deserialize)]
pub struct Query {
    id: CauseId,
    range: Option<Range>,
}

pub async fn page(visit: Visit, State(app): State<App>, Params(query): Params<Query>) -> Result<Markup, ApiError> {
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
    let past = Past::load(&app, queues, |alert| alert.cause.as_ref() == Some(&cause.cause)).await?;
    let subject = Subject { cause: Some(cause.cause.clone()), ..Subject::default() };
    let onset = past.firing.iter().map(|view| &view.alert).chain(past.just_resolved(now)).next().map(past::onset);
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
        span { (cause_table::status(&cause, now)) " " (show::nature(cause.nature)) " " (show::nature_meaning(cause.nature)) }
    };
    let actions = html! {
        @if cause.resolved_at.is_none_or(|at| cause.last_seen > at) {
            (controls::button(&visit, "Mark resolved", Link::to("resolve").with("id", &cause.cause)))
        }
        (controls::silence(&visit, "Silence", &subject, None))
        (controls::replay(&visit, &subject, &places, &sources))
    };
    let content = html! {
        (frame::heading(trail, &cause.title, about, actions))
        div.width.stack {
            @if let Some(at) = cause.resolved_at { (resolution(at, &cause, now)) }
            (figures(&cause, &past, now))
            div.columns {
                div.stack {
                    @if !past.firing.is_empty() { section #alerts .card { (alerts::list(&past.firing, now)) } }
                    (frame::card("trend", "Trend", chart::ranges(range, &visit.here), chart::inflow(&chart, layers.collect(), &past, now)))
                    (frame::card("samples", "Samples", html! { small { "Personal data is masked" } }, html! {
                        @for (index, found) in samples.iter().enumerate() { (sample(found, index, &cause, now)) }
                        @if samples.is_empty() { (show::empty("No sample is kept", "The next dead letter with this cause will be one.")) }
                    }))
                }
                aside.stack { (whereabouts(&cause)) (replays::recent(&runs, now)) (past.timeline(now)) }
            }
        }
    };
    Ok(Page::new(&cause.title, "causes").show(&visit, content))
}

pub async fn resolve(
    Admin(visit): Admin,
    State(app): State<App>,
    Params(query): Params<Query>,
) -> Result<Redirect, ApiError> {
    let by = visit.caller.name;
    match app.engine.call(move |engine| engine.resolve_cause(query.id, &by)).await? {
        true => Ok(visit.here.redirect()),
        false => Err(ApiError::not_found("dlqd does not know that cause")),
    }
}

fn resolution(at: Time, cause: &CauseView, now: Time) -> Markup {
    let is_back = cause.last_seen > at;
    html! { p class={ "banner " (if is_back { "warning" } else { "good" }) } {
        b { "Marked as resolved " (show::ago(at, now)) "." }
        @if is_back { " It has been seen since." } @else { " If it comes back, that is a regression." }
    } }
}

fn figures(cause: &CauseView, past: &Past, now: Time) -> Markup {
    let deploy = past.deploy_before(cause.first_seen);
    let version = match &cause.first_version {
        Some(version) => html! { code { (version) } },
        None => show::unknown("Its first dead letter had no version, and no deploy had been announced"),
    };
    html! { dl #figures .card.figures {
        (show::figure("Dead letters", show::count(cause.dead_letters + cause.backlog), html! {
            (show::count(cause.last_hour)) " in the last hour"
        }))
        (show::figure("First seen", show::ago(cause.first_seen, now), show::moment(cause.first_seen)))
        (show::figure("Last seen", show::ago(cause.last_seen, now), show::moment(cause.last_seen)))
        (show::figure("First version", version, html! { @if let Some(view) = deploy {
            (show::age(cause.first_seen - view.at)) " after " (past::deploy_name(view))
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
        summary { span.cut { (sample.error) } small { (show::ago(sample.at, now)) } }
        dl.pills {
            div { dt { "died" } dd { (show::moment(sample.at)) } }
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
                    span.number { (show::count(place.dead_letters + place.backlog)) }
                }
            }
        }
        @if cause.places.len() > MAX_PLACES { p.more { "And " (cause.places.len() - MAX_PLACES) " more." } }
    };
    frame::card("places", "Where", "", content)
}
