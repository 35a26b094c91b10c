//! The page of one queue, or of one job type in it.
//!
//! It shows the alerts, the chart of inflow and the causes. `queue_figures.rs` adds the cards with figures.

use std::cmp::Reverse;

use maud::{Markup, html};
use serde::Deserialize;

use super::alerts::{self, AlertContext};
use super::cause_table::{self, RowColours};
use super::chart::{self, BarLayer};
use super::controls::{self, QueueAddress};
use super::layout::{self, Page};
use super::letters::affected;
use super::link::{Link, Subject};
use super::session::Visitor;
use super::timeline::{self, QueueNames, Timeline};
use super::{format, health, queue_figures, replays, throttle_controls, throttles};
use crate::alerts::QueueInfo;
use crate::engine::{Chart, ChartSeries, Range, SourceView};
use crate::http::access::View;
use crate::http::{ApiError, QueryParams};
use crate::letters::Selection;
use crate::measures::{CauseView, QueueView};
use crate::model::{Alert, Name, OTHER, PUSH, Time, UNKNOWN};
use crate::replay::RunView;
use crate::throttle::{Throttle, ThrottleScope};

/// How many alerts get a whole card. The others are listed briefly, so that the chart stays within reach.
const MAX_ALERT_CARDS: usize = 3;
/// How many causes and job types are listed before the page offers to show all.
const MAX_ROWS: usize = 12;

#[derive(Clone, Deserialize)]
pub struct QueuePageQuery {
    /// Without it, the page shows the first source that has such a queue.
    source: Option<Name>,
    queue: Name,
    job_type: Option<Name>,
    range: Option<Range>,
    /// Lists every cause and job type.
    #[serde(default)]
    all: bool,
}

/// What the page reads from the engine.
struct QueuePage {
    subject: Subject,
    queue: QueueView,
    /// The source, with only this queue's audit findings. It is `None` if the source has left the config.
    source: Option<SourceView>,
    /// The queue's owner and runbook.
    info: QueueInfo,
    causes: Vec<CauseView>,
    throttles: Vec<Throttle>,
    replays: Vec<RunView>,
    now: Time,
}

pub async fn page(mut visitor: Visitor, QueryParams(query): QueryParams<QueuePageQuery>) -> Result<Markup, ApiError> {
    let asked = query.clone();
    let mut page = visitor.caller.read(move |view| QueuePage::read(view, asked)).await??;
    visitor.visit_queue(&page.queue.source, &page.queue.queue);
    let now = page.now;
    let names = QueueNames { queue: page.queue.queue.clone(), origin: page.queue.origin.clone() };
    let mut timeline = Timeline::load(&visitor.caller, vec![names], |alert| page.is_about(alert)).await?;
    page.check_job_type_exists(&timeline)?;
    if page.subject.job_type.is_some() {
        // The visitor followed an alert on this job type, so it goes before those on the whole queue.
        timeline.firing.sort_by_key(|view| view.alert.job_type.is_none());
    }
    let resolved_alert = page.resolved_alert_to_show(&timeline);

    let mut shown_alerts = timeline.firing.iter().map(|view| &view.alert).chain(resolved_alert);
    let onset = shown_alerts.find(|alert| alert.job_type.is_some()).map(timeline::onset);
    let last_seen = page.causes.iter().map(|cause| cause.last_seen).max();
    let range = query.range.unwrap_or_else(|| chart::fitting_range(onset, last_seen, now));
    let chart = visitor.caller.chart(page.subject.chart_query(range)).await?;
    page.causes.sort_by_cached_key(|cause| Reverse(chart.trend(&cause.cause).iter().sum::<u64>()));

    // Under an alert, the card counts the dead letters since the problem began.
    let affected = affected::load(&visitor.caller, &Selection { since: onset, ..page.subject.selection() }).await?;

    let context =
        AlertContext { visitor: &visitor, timeline: &timeline, causes: &page.causes, throttles: &page.throttles, now };
    let (alert_cards, other_alerts) = timeline.firing.split_at(timeline.firing.len().min(MAX_ALERT_CARDS));
    let max_rows = if query.all { usize::MAX } else { MAX_ROWS };
    let here = &visitor.here;
    let content = html! {
        (page.heading(&visitor))
        div.width.stack {
            (page.banners(here))
            @if let Some(alert) = resolved_alert { (alerts::resolved_card(alert, &context)) }
            @for view in alert_cards { (alerts::firing_card(view, &context)) }
            @if !other_alerts.is_empty() {
                (layout::card("alerts", "Also firing", "", alerts::short_list(other_alerts, &visitor, now)))
            }
            div.columns {
                div.stack {
                    @if !page.may_be_counted_as_other() {
                        @let inflow = chart::inflow(&chart, page.chart_layers(&chart, here), &timeline, now);
                        (layout::card("inflow", "Inflow", chart::range_links(range, here), inflow))
                        (page.causes_card(&chart, range, max_rows, here))
                    }
                    (affected.card())
                    @if page.subject.job_type.is_none() { (queue_figures::job_types_card(&page.queue, max_rows, here)) }
                    (page.audit_card())
                }
                aside.stack {
                    (queue_figures::measures_card(&page.queue, page.subject.job_type.as_ref(), now))
                    (throttles::card(&page.throttles, now))
                    (replays::recent(&page.replays, now))
                    (timeline.card(now))
                }
            }
        }
    };
    let title = match &page.subject.job_type {
        Some(job_type) => format!("{job_type} in {}", page.queue.queue),
        None => page.queue.queue.to_string(),
    };
    Ok(Page::new(&title, "").render(&visitor, content))
}

impl QueuePage {
    fn read(view: &View<'_>, query: QueuePageQuery) -> Result<Self, ApiError> {
        let now = view.now();
        let totals = match &query.source {
            Some(source) => view.queue(source, &query.queue),
            None => view.queues().find(|totals| totals.queue == query.queue),
        };
        let Some(totals) = totals else {
            let advice = "It may have been deleted, or another instance of dlqd may watch it.";
            return Err(ApiError::not_found(format!("dlqd knows no queue named “{}”. {advice}", query.queue)));
        };
        let queue = QueueView::new(totals, now);
        let job_type = query.job_type.filter(|job_type| !job_type.is_empty());
        let subject = Subject { source: Some(queue.source.clone()), queue: Some(query.queue), job_type, cause: None };
        let producers_queue = queue.origin.as_ref().unwrap_or(&queue.queue);

        let mut source = view.sources().into_iter().find(|source| source.name == queue.source);
        if let Some(findings) = source.as_mut().and_then(|source| source.findings.as_mut()) {
            findings.retain(|finding| finding.queue == queue.queue || finding.queue == *producers_queue);
        }
        let mut throttles = view.throttles();
        throttles.retain(|throttle| throttle.lease.source == queue.source && throttle.lease.queue == *producers_queue);
        let mut replays = view.replays();
        replays.retain(|run| run.covers(&queue.source, &queue.queue));
        let causes = view.charted_causes(&subject.chart_query(Range::default()));
        let info = view.queue_info(&queue.queue);
        Ok(Self { subject, queue, source, info, causes, throttles, replays, now })
    }

    /// Whether an alert belongs on this page. A job type's page also shows the alerts on its whole queue.
    fn is_about(&self, alert: &Alert) -> bool {
        let is_own_queue = alert.source == self.queue.source && alert.queue.as_ref() == Some(&self.queue.queue);
        match (&alert.job_type, &self.subject.job_type) {
            (Some(alerting), Some(shown)) => is_own_queue && alerting == shown,
            _ => is_own_queue,
        }
    }

    fn has_figures_for(&self, job_type: &str) -> bool {
        self.queue.job_types.iter().any(|job| job.job_type == job_type)
    }

    /// Whether the page's job type has no figures of its own, while some job types are added up as `other`.
    fn may_be_counted_as_other(&self) -> bool {
        let Some(job_type) = &self.subject.job_type else { return false };
        !self.has_figures_for(job_type) && self.has_figures_for(OTHER)
    }

    /// Fails if dlqd has never heard of the page's job type. A misspelt name must not look like a healthy job type.
    fn check_job_type_exists(&self, timeline: &Timeline) -> Result<(), ApiError> {
        let Some(job_type) = &self.subject.job_type else { return Ok(()) };
        let mut alerts = timeline.firing.iter().map(|view| &view.alert).chain(&timeline.alert_changes);
        let has_alerted = alerts.any(|alert| alert.job_type.is_some());
        if self.has_figures_for(job_type) || self.may_be_counted_as_other() || has_alerted {
            return Ok(());
        }
        Err(ApiError::not_found(format!(
            "dlqd has seen no dead letter of the job type “{job_type}” in “{}”. Check the spelling. The queue's page \
             lists its job types.",
            self.queue.queue
        )))
    }

    /// The latest alert that resolved in the last day, unless a firing alert takes its place.
    fn resolved_alert_to_show<'a>(&self, timeline: &'a Timeline) -> Option<&'a Alert> {
        let resolved = timeline.recently_resolved(self.now).next()?;
        let was_followed_here = self.subject.job_type.is_some() && resolved.job_type.is_some();
        let is_replaced = if was_followed_here {
            // An alert on the whole queue is about something else, so it does not hide the job type's own.
            timeline.firing.iter().any(|view| view.alert.job_type.is_some())
        } else {
            !timeline.firing.is_empty()
        };
        if is_replaced { None } else { Some(resolved) }
    }

    /// The source, unless the queue's events are pushed to dlqd.
    fn broker_source(&self) -> Option<&SourceView> {
        self.source.as_ref().filter(|source| source.name != PUSH)
    }

    fn heading(&self, visitor: &Visitor) -> Markup {
        let Self { queue, subject, info, .. } = self;
        let whole_queue = html! { a href=(visitor.here.set("job_type", None)) { (queue.queue) } };
        let trail = html! {
            a href=(Link::home()) { "Queues" }
            a href=(Link::home().with("source", &queue.source)) { (queue.source) }
            @if subject.job_type.is_some() { (whole_queue) }
        };
        let about = html! {
            @if subject.job_type.is_some() { span { "Job type in " (whole_queue) } }
            @if let Some(source) = self.broker_source() { span.wide { (source.broker) } }
            @if let Some(origin) = &queue.origin { span { "Dead letters from " b { (origin) } } }
            @if let Some(owner) = &info.owner { span { "Owner " a href=(Link::home().with("owner", owner)) { b { (owner) } } } }
            @if let Some(url) = &info.runbook { span { (format::external_link(Some(url), "Runbook")) } }
            @if queue.observed { @if let Some(sees) = &queue.sees { span.wide { "dlqd sees " (sees) } } }
        };
        let jobs = ThrottleScope {
            source: queue.source.clone(),
            queue: queue.origin.as_ref().unwrap_or(&queue.queue).clone(),
            job_type: subject.job_type.clone(),
            version: None,
        };
        // These two names stand for jobs that have other names, so no producer would match their throttle.
        let is_placeholder = matches!(subject.job_type.as_deref(), Some(OTHER | UNKNOWN));
        let address = QueueAddress { source: queue.source.clone(), queue: queue.queue.clone() };
        let actions = html! {
            a.button.wide href=(Link::letters(&subject.selection())) { "Dead letters" }
            (controls::silence(visitor, "Silence", subject))
            @if !is_placeholder { (throttle_controls::set_menu(visitor, &jobs)) }
            (controls::replay(visitor, subject, &[address], self.source.as_slice()))
        };
        layout::heading(trail, subject.job_type.as_deref().unwrap_or(&queue.queue), about, actions)
    }

    /// The banners that say what dlqd cannot see here.
    fn banners(&self, here: &Link) -> Markup {
        let QueueView { source, advice, missed_events, .. } = &self.queue;
        html! {
            (health::unobserved_sources(self.source.as_slice()))
            @if self.source.is_none() { p.banner.warning {
                b { "dlqd no longer watches " (source) "." } " This page shows what it saw before."
            } }
            @if self.queue.gone { p.banner.warning {
                b { "The broker no longer has this queue." } " This page shows what dlqd saw before."
            } }
            @if self.may_be_counted_as_other() { p.banner.warning {
                b { "The figures of this job type are unknown." }
                " This queue has more job types than dlqd keeps apart. If this one exists, it is counted under "
                a href=(here.set("job_type", Some(OTHER))) { (OTHER) } "."
            } }
            @if let Some(advice) = advice {
                p.banner.info { b { "dlqd could see more here." } " " span.sentence { (advice) } }
            }
            @if *missed_events > 0 { p.banner.warning {
                b { "dlqd has missed " (format::counted(*missed_events, "broker event")) " here." }
                " Some of them may have been dead letters."
            } }
        }
    }

    /// A queue's bars are split by job type, and a job type's bars by cause.
    fn chart_layers(&self, chart: &Chart, here: &Link) -> Vec<BarLayer> {
        if self.subject.job_type.is_none() {
            let layer = |series: &ChartSeries| BarLayer {
                name: series.job_type.to_string(),
                link: Some(here.set("job_type", Some(&series.job_type))),
                counts: series.counts.clone(),
            };
            return chart.job_types.iter().map(layer).collect();
        }
        let layer = |cause: &CauseView| BarLayer {
            name: cause.title.clone(),
            link: Some(Link::cause(&cause.cause)),
            counts: chart.trend(&cause.cause).to_vec(),
        };
        self.causes.iter().map(layer).filter(|layer| !layer.counts.is_empty()).collect()
    }

    fn causes_card(&self, chart: &Chart, range: Range, max_rows: usize, here: &Link) -> Markup {
        let listed = &self.causes[..self.causes.len().min(max_rows)];
        let colours = if self.subject.job_type.is_some() { RowColours::AsInChart } else { RowColours::Uniform };
        let content = html! {
            @if self.causes.is_empty() {
                (format::empty_state("dlqd has seen no error here", "When a job dies, its error is grouped into a cause and listed here."))
            } @else {
                (cause_table::in_range(listed, chart, range, colours, self.now))
                (layout::show_all_link(self.causes.len(), max_rows, "cause", here))
            }
        };
        layout::card("causes", "Causes", "", content)
    }

    fn audit_card(&self) -> Markup {
        let Some(source) = self.broker_source() else { return html! {} };
        health::audit_card(source.findings.as_deref().unwrap_or_default(), self.queue.audited)
    }
}
