//! One queue, or one job type in it. Alerts link here.

use std::cmp::Reverse;

use axum::extract::State;
use axum::http::StatusCode;
use maud::{Markup, html};
use serde::Deserialize;

use super::alerts::{self, AlertContext};
use super::chart::{self, Layer};
use super::layout::{self, Page};
use super::link::{Link, Subject};
use super::session::Visitor;
use super::timeline::{self, Timeline};
use super::{cause_table, controls, format, health, replays, throttles};
use crate::alerts::QueueInfo;
use crate::engine::{Chart, Engine, Range, SourceView};
use crate::http::{ApiError, App, QueryParams};
use crate::measures::{CauseView, JobTypeView, Quantiles, QueueView};
use crate::model::{Alert, Name, PUSH, Time};
use crate::replay::RunView;
use crate::throttle::Throttle;

const MAX_INCIDENTS: usize = 3;
const MAX_ROWS: usize = 12;

#[derive(Clone, Deserialize)]
pub struct QueuePageQuery {
    source: Option<Name>,
    queue: Name,
    job_type: Option<Name>,
    range: Option<Range>,
    /// Lists every cause and job type.
    #[serde(default)]
    all: bool,
}

struct Facts {
    subject: Subject,
    queue: QueueView,
    /// With only this queue's findings. `None` once it has left the config.
    source: Option<SourceView>,
    info: QueueInfo,
    causes: Vec<CauseView>,
    throttles: Vec<Throttle>,
    replays: Vec<RunView>,
    now: Time,
}

pub async fn page(
    visitor: Visitor,
    State(app): State<App>,
    QueryParams(query): QueryParams<QueuePageQuery>,
) -> Result<Markup, ApiError> {
    let asked = query.clone();
    let mut facts = app.engine.call(move |engine| Facts::gather(engine, asked)).await?.ok_or_else(|| {
        let why = "It may have been deleted, or be watched by another instance";
        ApiError::new(StatusCode::NOT_FOUND, format!("dlqd knows no queue named “{}”. {why}.", query.queue))
    })?;
    let queue = &facts.queue;
    let job_type = facts.subject.job_type.as_ref();
    let now = facts.now;
    let concerns = |alert: &Alert| {
        (&alert.source, alert.queue.as_ref()) == (&queue.source, Some(&queue.queue))
            && alert.job_type.as_ref().zip(job_type).is_none_or(|(its, wanted)| its == wanted)
    };
    let mut timeline = Timeline::load(&app, vec![(queue.queue.clone(), queue.origin.clone())], concerns).await?;
    // The alert that was followed comes before those on the whole queue.
    timeline.firing.sort_by_key(|view| job_type.is_some() && view.alert.job_type.is_none());
    let ended = timeline.just_resolved(now).next().filter(|alert| {
        let is_followed = job_type.is_some() && alert.job_type.is_some();
        let hides = |other: &Alert| !is_followed || other.job_type.is_some();
        !timeline.firing.iter().any(|view| hides(&view.alert))
    });
    let onset = (timeline.firing.iter().map(|view| &view.alert).chain(ended))
        .find(|alert| alert.job_type.is_some())
        .map(timeline::onset);
    let last_seen = facts.causes.iter().map(|cause| cause.last_seen).max();
    let range = query.range.unwrap_or_else(|| chart::fitting_range(onset, last_seen, now));
    let chart = app.engine.chart(facts.subject.chart(range)).await??;
    facts.causes.sort_by_cached_key(|cause| Reverse(chart.trend(&cause.cause).iter().sum::<u64>()));

    let context = AlertContext {
        visitor: &visitor,
        timeline: &timeline,
        causes: &facts.causes,
        throttles: &facts.throttles,
        now,
    };
    let rows = if query.all { usize::MAX } else { MAX_ROWS };
    let inflow = chart::inflow(&chart, facts.layers(&chart, &visitor.here), &timeline, now);
    let content = html! {
        (facts.heading(&visitor))
        div.width.stack {
            @if let Some(source) = &facts.source { (health::blindness(source)) }
            (facts.warnings())
            @if let Some(alert) = ended { (alerts::ended(alert, &context)) }
            @for view in timeline.firing.iter().take(MAX_INCIDENTS) { (alerts::firing(view, &context)) }
            @if let Some(rest @ [_, ..]) = timeline.firing.get(MAX_INCIDENTS..) {
                (layout::card("alerts", "Also firing", "", alerts::list(rest, now)))
            }
            div.columns {
                div.stack {
                    (layout::card("inflow", "Inflow", chart::ranges(range, &visitor.here), inflow))
                    (facts.distribution(&chart, range, rows, &visitor.here))
                    @if facts.subject.job_type.is_none() { (facts.job_types(rows, &visitor.here)) }
                    @if let Some(source) = facts.source.as_ref().filter(|source| source.name != PUSH) {
                        (health::audit(source.findings.as_deref()))
                    }
                }
                aside.stack {
                    (facts.measures())
                    (throttles::card(&facts.throttles, now))
                    (replays::recent(&facts.replays, now))
                    (timeline.card(now))
                }
            }
        }
    };
    let title = job_type.map_or_else(|| queue.queue.to_string(), |job_type| format!("{job_type} in {}", queue.queue));
    Ok(Page::new(&title, "").render(&visitor, content))
}

impl Facts {
    fn gather(engine: &Engine, query: QueuePageQuery) -> Option<Self> {
        let now = engine.now();
        let totals = match &query.source {
            Some(source) => engine.totals().find(source, &query.queue)?,
            None => engine.totals().queues(now).find(|totals| totals.queue == query.queue)?,
        };
        let queue = QueueView::new(totals, now);
        let job_type = query.job_type.filter(|job_type| !job_type.is_empty());
        let subject = Subject { source: Some(queue.source.clone()), queue: Some(query.queue), job_type, cause: None };
        let written_to = queue.origin.as_ref().unwrap_or(&queue.queue);
        let mut source = engine.sources().into_iter().find(|source| source.name == queue.source);
        if let Some(findings) = source.as_mut().and_then(|source| source.findings.as_mut()) {
            findings.retain(|finding| [&queue.queue, written_to].contains(&&finding.queue));
        }
        let mut throttles = engine.throttles().list(now);
        throttles.retain(|Throttle { lease, .. }| lease.source == queue.source && lease.queue == *written_to);
        let mut replays = engine.replays().views();
        replays.retain(|run| run.source == queue.source && run.queue == queue.queue);
        let causes = engine.charted_causes(&subject.chart(Range::default()));
        let info = engine.outbox().routing().queue_info(&queue.queue);
        Some(Self { subject, queue, source, info, causes, throttles, replays, now })
    }

    fn heading(&self, visitor: &Visitor) -> Markup {
        let Self { queue, subject, info, .. } = self;
        let trail = html! {
            a href=(Link::home()) { "Queues" }
            a href=(Link::home().with("find", &queue.source)) { (queue.source) }
            @if subject.job_type.is_some() { a href=(visitor.here.set("job_type", None)) { (queue.queue) } }
        };
        let about = html! {
            @if subject.job_type.is_some() {
                span { "Job type in " a href=(visitor.here.set("job_type", None)) { (queue.queue) } }
            }
            @if let Some(source) = self.source.as_ref().filter(|source| source.name != PUSH) { span.wide { (source.broker) } }
            @if let Some(origin) = &queue.origin { span { "Dead letters from " b { (origin) } } }
            @if let Some(owner) = &info.owner { span { "Owner " b { (owner) } } }
            @if let Some(url) = &info.runbook { span { (format::outside(Some(url), "Runbook")) } }
            @if let Some(sees) = &queue.sees { span.wide { "dlqd sees " (sees) } }
        };
        let actions = html! {
            (controls::silence(visitor, "Silence", subject, None))
            (controls::replay(visitor, subject, &[(queue.source.clone(), queue.queue.clone())], self.source.as_slice()))
        };
        layout::heading(trail, subject.job_type.as_deref().unwrap_or(&queue.queue), about, actions)
    }

    fn warnings(&self) -> Markup {
        let QueueView { advice, missed_events, .. } = &self.queue;
        html! {
            @if let Some(advice) = advice { p.banner.info { b { "dlqd could see more here." } " " span.sentence { (advice) } } }
            @if *missed_events > 0 { p.banner.warning {
                b { "dlqd has missed " (format::counted(*missed_events, "broker event")) " here." } " Some may have been deaths."
            } }
        }
    }

    /// A queue's bars are split by job type, and a job type's by cause.
    fn layers(&self, chart: &Chart, here: &Link) -> Vec<Layer> {
        if self.subject.job_type.is_none() {
            let layer = |series: &crate::engine::ChartSeries| Layer {
                name: series.job_type.to_string(),
                link: Some(here.set("job_type", Some(&series.job_type))),
                counts: series.counts.clone(),
            };
            return chart.job_types.iter().map(layer).collect();
        }
        let layer = |cause: &CauseView| Layer {
            name: cause.title.clone(),
            link: Some(Link::cause(&cause.cause)),
            counts: chart.trend(&cause.cause).to_vec(),
        };
        self.causes.iter().map(layer).filter(|layer| !layer.counts.is_empty()).collect()
    }

    fn distribution(&self, chart: &Chart, range: Range, rows: usize, here: &Link) -> Markup {
        let listed = &self.causes[..rows.min(self.causes.len())];
        let content = html! {
            @if self.causes.is_empty() {
                (format::empty("No errors have been seen here", "When a job dies, its error is grouped into a cause and listed here."))
            } @else {
                (cause_table::distribution(listed, chart, range, self.subject.job_type.is_some(), self.now))
                (show_all(self.causes.len(), rows, "cause", here))
            }
        };
        layout::card("causes", "Causes", "", content)
    }

    fn job_types(&self, rows: usize, here: &Link) -> Markup {
        let jobs = &self.queue.job_types;
        let trust = self.queue.inflow;
        let content = html! {
            table {
                thead { tr {
                    th { "Job type" } th.number { "Last hour" } th.number { "In all" }
                    th.number.wide title="The median, from the first failure" { "Time to DLQ" } th.number.wide { "Replays OK" }
                } }
                tbody { @for job in jobs.iter().take(rows) { tr data-key=(job.job_type) {
                    td { a.name.covers href=(here.set("job_type", Some(&job.job_type))) { (job.job_type) } }
                    td.number { (format::inflow(job.last_hour, trust)) }
                    td.number { (format::inflow(job.dead_letters + job.backlog, trust)) }
                    td.number.wide { (median(job.time_to_dlq.since_first_failure.as_ref())) }
                    td.number.wide { (format::success_rate(&job.replays)) }
                } } }
            }
            (show_all(jobs.len(), rows, "job type", here))
        };
        html! { @if !jobs.is_empty() { (layout::card("job-types", "Job types", "", content)) } }
    }

    fn measures(&self) -> Markup {
        let queue = &self.queue;
        let whole = JobTypeView {
            job_type: Name::default(),
            dead_letters: queue.dead_letters,
            backlog: queue.backlog,
            last_hour: queue.last_hour,
            last_hour_complete: queue.last_hour_complete,
            replays: queue.replays.clone(),
            time_to_dlq: queue.time_to_dlq.clone(),
        };
        let (own, of_queue) = match &self.subject.job_type {
            Some(wanted) => (queue.job_types.iter().find(|job| job.job_type == *wanted), "in the whole queue"),
            None => (Some(&whole), "now"),
        };
        let repeats = queue.repeat_cause_ratio.map_or_else(
            || format::unknown("No inflow with a known cause"),
            |ratio| html! { (format::percent(ratio)) },
        );
        html! { dl #measures .card.figures.paired {
            (format::figure("Depth", format::depth(queue), of_queue))
            (format::figure("Oldest", format::oldest(queue), of_queue))
            @if let Some(JobTypeView { last_hour, dead_letters, replays, time_to_dlq, .. }) = own {
                (format::figure("Last hour", format::inflow(*last_hour, queue.inflow), html! { (format::inflow(*dead_letters, queue.inflow)) " while watched" }))
                (format::figure("Replay success", format::success_rate(replays), html! {
                    @if replays.success_rate.is_some() {
                        (format::count(replays.succeeded)) " of " (format::count(replays.succeeded + replays.failed))
                    }
                    @if replays.unknown > 0 { " (" (format::count(replays.unknown)) " unknown)" }
                }))
                (time_to_die("First failure to DLQ", time_to_dlq.since_first_failure.as_ref()))
                (time_to_die("Enqueue to DLQ", time_to_dlq.since_enqueue.as_ref()))
            }
            @if self.subject.job_type.is_none() {
                (format::figure("Repeat causes", repeats, "of inflow"))
                (format::figure("Expired", queue.expired.map_or_else(|| format::unknown("This broker gives no sign of what retention deletes"), |expired| html! { (format::count(expired)) }), html! {
                    @if let Some(at) = queue.expires_at { "next in " (format::age(at - self.now)) } @else { "lost to retention" }
                }))
            }
        } }
    }
}

fn time_to_die(label: &str, quantiles: Option<&Quantiles>) -> Markup {
    let tail = quantiles.map(|quantiles| format!("median · p95 ~{}", format::roughly(quantiles.p95_seconds)));
    format::figure(label, median(quantiles), tail.unwrap_or_default())
}

fn median(quantiles: Option<&Quantiles>) -> Markup {
    match quantiles {
        Some(quantiles) => format::estimate(format::roughly(quantiles.p50_seconds), true),
        None => format::unknown("No dead letter here has carried that time"),
    }
}

fn show_all(count: usize, shown: usize, noun: &str, here: &Link) -> Markup {
    html! { @if count > shown {
        p.more { a href=(here.set("all", Some("true"))) { "Show all " (format::counted(count as u64, noun)) } }
    } }
}
