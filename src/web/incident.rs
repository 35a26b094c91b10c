//! The page of one incident, which every notification links to, and the handlers of its forms.
//!
//! It shows only what belongs to this incident, so it says the same when it is read weeks later for a post-mortem.
//! `incident_cards.rs` has its lists and tables.

use axum::Form;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use serde::Deserialize;

use super::chart::{self, BarLayer};
use super::controls::{self, QueueAddress};
use super::layout::{self, Page};
use super::link::{Link, Subject};
use super::session::{Admin, Visitor};
use super::timeline::Timeline;
use super::{alerts, format, health, incident_cards, incident_list, silences, throttle_controls};
use crate::engine::{AlertView, DeployView, Range, SourceView};
use crate::http::access::{Caller, View};
use crate::http::incidents::{self, NewNote};
use crate::http::{ApiError, QueryParams};
use crate::incidents::{Incident, IncidentReport, IncidentStatus};
use crate::model::{Alert, Name, Span};
use crate::throttle::Throttle;

/// For how long after its end an incident has a chart. A chart ends now, so later the incident would be a speck in it.
const CHART_SHOWN_FOR: Span = Span::from_days(1);

#[derive(Deserialize)]
pub struct IncidentId {
    id: Name,
}

/// What the page reads from the engine about the present.
struct IncidentSurroundings {
    /// The incident's alerts that are firing.
    firing: Vec<AlertView>,
    /// The throttles on its jobs, while it is open.
    throttles: Vec<Throttle>,
    /// The sources that it concerns.
    sources: Vec<SourceView>,
    /// The runbook of its first queue that has one.
    runbook: Option<String>,
    knows_deploys: bool,
}

pub async fn page(
    visitor: Visitor,
    QueryParams(IncidentId { id }): QueryParams<IncidentId>,
) -> Result<Markup, ApiError> {
    let report = visitor.caller.incident_report(id.clone()).await?;
    let incident = report.incident.clone();
    let around = visitor.caller.read(move |view| IncidentSurroundings::read(view, &incident)).await?;
    let incident = &report.incident;
    let deploys = report.deploys.iter().map(|it| DeployView { at: it.at, deploy: it.deploy.clone() });
    let timeline = Timeline {
        deploys: deploys.collect(),
        knows_deploys: around.knows_deploys,
        firing: around.firing.clone(),
        alert_changes: incident.alerts.clone(),
    };
    let chart = chart_card(&visitor.caller, &report, &timeline).await?;
    let has_dead_letters = !incident.places.is_empty();
    let content = html! {
        (heading(&report, &around, &visitor))
        div.width.stack {
            @if incident.is_open() { (health::unobserved_sources(&around.sources)) }
            (summary_card(&report, &around, &timeline, &visitor))
            div.columns {
                div.stack {
                    (chart)
                    @if has_dead_letters { (incident_cards::groups(&report)) (incident_cards::affected(&report)) }
                    (incident_cards::timeline(&report, &visitor))
                }
                aside.stack {
                    @if has_dead_letters {
                        (incident_cards::remaining(&report, replay_menu(incident, &around, &visitor)))
                    }
                    (incident_cards::alerts(&report, &around.firing))
                }
            }
        }
    };
    Ok(Page::new(&format!("Incident {id}"), "incidents").render(&visitor, content))
}

/// Serves the incident as a Markdown file.
pub async fn export(
    visitor: Visitor,
    QueryParams(IncidentId { id }): QueryParams<IncidentId>,
) -> Result<impl IntoResponse, ApiError> {
    let report = visitor.caller.incident_report(id).await?;
    let disposition = format!("attachment; filename=\"incident-{}.md\"", report.incident.id);
    Ok(([(CONTENT_TYPE, incidents::MARKDOWN.to_owned()), (CONTENT_DISPOSITION, disposition)], report.to_markdown()))
}

pub async fn acknowledge(
    Admin(visitor): Admin,
    QueryParams(IncidentId { id }): QueryParams<IncidentId>,
) -> Result<Redirect, ApiError> {
    let incident = visitor.caller.acknowledge(id).await?;
    Ok(Link::incident(&incident.id).redirect())
}

pub async fn add_note(
    Admin(visitor): Admin,
    QueryParams(IncidentId { id }): QueryParams<IncidentId>,
    Form(note): Form<NewNote>,
) -> Result<Redirect, ApiError> {
    note.add(&visitor.caller, id.clone()).await?;
    Ok(Link::incident(&id).redirect())
}

impl IncidentSurroundings {
    fn read(view: &View<'_>, incident: &Incident) -> Self {
        let mut firing = view.alerts();
        firing.retain(|firing| firing.alert.incident.as_ref() == Some(&incident.id));
        let mut throttles = view.throttles();
        throttles.retain(|throttle| incident.is_open() && incident.is_slowed_by(&throttle.lease));
        let mut sources = view.sources();
        sources.retain(|source| {
            incident.alerts.iter().any(|alert| alert.source == source.name)
                || incident.places.iter().any(|place| place.source == source.name)
        });
        let mut queues = incident.alerts.iter().filter_map(|alert| alert.queue.as_ref());
        let runbook = queues.find_map(|queue| view.queue_info(queue).runbook);
        Self { firing, throttles, sources, runbook, knows_deploys: view.knows_deploys() }
    }
}

fn heading(report: &IncidentReport, around: &IncidentSurroundings, visitor: &Visitor) -> Markup {
    let incident = &report.incident;
    let trail = html! { a href=(Link::to("incidents")) { "Incidents" } span { (incident.id) } };
    let mut owners: Vec<&String> = around.firing.iter().filter_map(|view| view.owner.as_ref()).collect();
    owners.sort();
    owners.dedup();
    let about = html! {
        span { @if incident.is_open() { "Going on for " } @else { "Lasted " } b { (format::age(report.duration())) } }
        @if let Some(acknowledged) = &incident.acknowledged { span { "Acknowledged by " b { (acknowledged.by) } } }
        @for owner in owners { span { "Owner " b { (owner) } } }
        @if let Some(url) = &around.runbook { span { (format::external_link(Some(url), "Runbook")) } }
    };
    let actions = html! {
        @if report.status == IncidentStatus::Open {
            (controls::button(visitor, "Acknowledge", Link::to("acknowledge").with("id", &incident.id)))
        }
        @if incident.is_open() { (silences::incident_menu(visitor, &incident.id)) }
        a.button href=(Link::to("incident.md").with("id", &incident.id)) title="Export as Markdown" { "Export" }
    };
    layout::heading(trail, incident.headline(), about, actions)
}

/// The card that says what broke, why, since when, and whether a deploy did it.
fn summary_card(
    report: &IncidentReport,
    around: &IncidentSurroundings,
    timeline: &Timeline,
    visitor: &Visitor,
) -> Markup {
    let incident = &report.incident;
    // An alert that blames a deploy explains the most. Among equals, the first one leads.
    let Some(lead) = incident.alerts.iter().rev().max_by_key(|alert| (alert.version.is_some(), alert.severity)) else {
        return html! {};
    };
    let tone = if incident.is_open() { incident.severity.as_str() } else { "good" };
    let is_silenced = !around.firing.is_empty() && around.firing.iter().all(|view| view.silenced);
    html! { section #summary class={ "card incident " (tone) } {
        div.lead {
            div {
                h2 {
                    (incident_list::badges(report.status, incident.severity))
                    @if is_silenced { a.badge href=(Link::to("silences")) { "silenced" } }
                    @if incident.alert_count > 1 {
                        bdi { (lead.headline()) }
                        a.tag href="#alerts" { "and " (format::counted(incident.alert_count as u64 - 1, "more alert")) }
                    }
                }
                p { (lead.summary) }
            }
            div.actions { (alerts::stack_trace_button(lead)) }
        }
        dl.answers {
            div { dt { "What broke" } (what_broke(report, lead)) }
            div.why { dt { "Why" } (why(report, lead)) }
            div { dt { "Since when" } (since_when(report)) }
            div { dt { "Was it a deploy?" } (alerts::which_deploy(lead, incident.began_at, timeline)) }
        }
        @for throttle in &around.throttles { (throttle_controls::line_with_lift(visitor, throttle, report.at)) }
    } }
}

fn what_broke(report: &IncidentReport, lead: &Alert) -> Markup {
    let jobs = report.incident.jobs();
    if jobs.len() <= 1 {
        return alerts::what_broke(lead, report.incident.began_at);
    }
    html! {
        dd.answer { (format::counted(jobs.len() as u64, "job type")) }
        dd { "In " (format::counted(queues_of(&report.incident).len() as u64, "queue")) }
    }
}

fn why(report: &IncidentReport, lead: &Alert) -> Markup {
    let causes = report.impact.causes();
    html! {
        @if let Some(title) = &lead.cause_title {
            dd.answer { @if let Some(link) = alerts::cause_in_queue(lead) { a href=(link) { (title) } } @else { (title) } }
            dd {
                @if let Some(nature) = lead.nature { (format::nature(nature)) " " (nature.meaning()) }
                @if causes.len() > 1 { " " a href="#failed" { (format::counted(causes.len() as u64, "cause")) " in all" } "." }
            }
        } @else if let Some(most_common) = causes.first() {
            dd.answer { (format::cause_link(&most_common.cause, Some(&most_common.cause_title))) }
            dd { "The alert names no single cause. This is the most common one here." }
        } @else {
            dd.answer { (format::unknown("dlqd has seen no error here")) }
        }
    }
}

fn since_when(report: &IncidentReport) -> Markup {
    let incident = &report.incident;
    html! {
        dd.answer { (format::ago(incident.began_at, report.at)) }
        dd { (format::date_time(incident.began_at)) @if let Some(end) = incident.resolved_at { br; "to " (format::date_time(end)) } }
    }
}

/// The chart of the incident's causes, in its queue and job type if it has only one.
async fn chart_card(caller: &Caller, report: &IncidentReport, timeline: &Timeline) -> Result<Markup, ApiError> {
    let incident = &report.incident;
    let is_recent = incident.resolved_at.is_none_or(|end| report.at - end < CHART_SHOWN_FOR);
    let causes = report.impact.causes();
    if !is_recent || causes.is_empty() {
        return Ok(html! {});
    }
    let mut subject = Subject::default();
    if let [QueueAddress { source, queue }] = &queues_of(incident)[..] {
        subject.source = Some(source.clone());
        subject.queue = Some(queue.clone());
    }
    if let [only] = &incident.jobs()[..] {
        subject.job_type = only.job_type.clone();
    }
    let range = Range::holding(report.at - incident.began_at);
    let chart = caller.chart(subject.chart_query(range)).await?;
    let layers = causes.iter().map(|group| BarLayer {
        name: group.cause_title.clone(),
        link: Some(Link::cause(&group.cause)),
        counts: chart.trend(&group.cause).to_vec(),
    });
    let layers = layers.filter(|layer| !layer.counts.is_empty()).collect();
    let inflow = chart::inflow(&chart, layers, timeline, report.at);
    Ok(layout::card("inflow", "Dead letters with its causes", format!("Last {}", range.as_str()), inflow))
}

/// The menu that plans a replay of all of the incident's dead letters.
fn replay_menu(incident: &Incident, around: &IncidentSurroundings, visitor: &Visitor) -> Markup {
    controls::replay_selection(visitor, &incident.selection(), &queues_of(incident), &around.sources)
}

fn queues_of(incident: &Incident) -> Vec<QueueAddress> {
    let addresses =
        incident.places.iter().map(|it| QueueAddress { source: it.source.clone(), queue: it.queue.clone() });
    let mut queues: Vec<_> = addresses.collect();
    queues.dedup();
    queues
}
