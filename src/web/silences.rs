//! The page that lists the silences, the menus that silence one alert or incident, and the handlers of those forms.

use std::collections::BTreeMap;

use axum::Form;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::{self, Page};
use super::link::{Link, Subject};
use super::session::{Admin, Visitor};
use super::submission::FormValues;
use super::{controls, format};
use crate::alerts::{Matcher, NO_CAUSE, Silence};
use crate::engine::EndedSilence;
use crate::http::{ApiError, NewSilence, QueryParams, Silences};
use crate::model::{Alert, CauseId, Globs, Name, Rule, Severity, Span, Time};

#[derive(Deserialize)]
pub struct SilenceForm {
    duration: Span,
    #[serde(default)]
    reason: String,
}

/// What narrows a silence to one alert or one incident.
#[derive(Deserialize)]
pub struct SilencedProblem {
    rule: Option<Rule>,
    max_severity: Option<Severity>,
    incident: Option<Name>,
}

#[derive(Deserialize)]
pub struct SilenceId {
    id: String,
}

pub async fn page(visitor: Visitor) -> Result<Markup, ApiError> {
    let Silences { mut silences, ended, cause_titles } = Silences::load(&visitor.caller).await?;
    silences.sort_by_key(|silence| silence.until);
    let now = Time::now();
    let ended_rows = html! { ul.rows { @for ended in &ended { (ended_row(ended, &cause_titles, now)) } } };
    let content = html! {
        (layout::list_heading("Silences", "A silenced alert is not sent. It still shows here, and it still throttles producers."))
        div.width.stack {
            section #silences .card {
                @if silences.is_empty() {
                    (format::empty_state("Nothing is silenced", html! {
                        "Choose Silence on an alert, a queue or a cause, or run " code { "dlqd silence add" } "."
                    }))
                } @else {
                    ul.rows { @for silence in &silences { (active_row(silence, &cause_titles, &visitor, now)) } }
                }
            }
            @if !ended.is_empty() { (layout::card("ended", "Ended early", "", ended_rows)) }
        }
    };
    Ok(Page::new("Silences", "silences").render(&visitor, content))
}

pub async fn add(
    Admin(visitor): Admin,
    QueryParams(subject): QueryParams<Subject>,
    QueryParams(SilencedProblem { rule, max_severity, incident }): QueryParams<SilencedProblem>,
    Form(SilenceForm { duration, reason }): Form<SilenceForm>,
) -> Result<Redirect, ApiError> {
    // A silenced alert or incident gets a badge where it is. Any other silence shows only on the page of silences.
    let next_page = if rule.is_some() || incident.is_some() { visitor.here } else { Link::to("silences") };
    let matcher = Matcher {
        source: Globs::literal(subject.source.as_deref()),
        queue: Globs::literal(subject.queue.as_deref()),
        job_type: Globs::literal(subject.job_type.as_deref()),
        cause: subject.cause,
        rule,
        incident,
        max_severity,
    };
    NewSilence { matcher, duration, reason }.add(&visitor.caller).await?;
    Ok(next_page.redirect())
}

/// Ends a silence. It is no error if the silence has ended already.
pub async fn end(
    Admin(visitor): Admin,
    QueryParams(SilenceId { id }): QueryParams<SilenceId>,
) -> Result<Redirect, ApiError> {
    visitor.caller.unsilence(id).await?;
    Ok(visitor.here.redirect())
}

/// The menu that silences an alert as it is now: with its cause, its rule and its severity.
pub fn alert_menu(visitor: &Visitor, label: &str, alert: &Alert) -> Markup {
    let subject = Subject { cause: Some(alert.cause.clone().unwrap_or(NO_CAUSE.into())), ..Subject::of_alert(alert) };
    let action =
        subject.link("silences").with("rule", alert.rule.as_str()).with("max_severity", alert.severity.as_str());
    problem_menu(
        visitor,
        label,
        action,
        "Nothing is sent for this alert. Another cause or a higher severity is still sent.",
    )
}

pub fn incident_menu(visitor: &Visitor, id: &str) -> Markup {
    let action = Link::to("silences").with("incident", id);
    problem_menu(visitor, "Silence", action, "Nothing is sent for this incident, unless its severity rises.")
}

fn problem_menu(visitor: &Visitor, label: &str, action: Link, hint: &str) -> Markup {
    let fields = html! { p.hint { (hint) } (controls::silence_fields(&FormValues::default())) };
    controls::menu(visitor, label, controls::form(&action.back_to(&visitor.here), fields))
}

fn active_row(silence: &Silence, cause_titles: &BTreeMap<CauseId, String>, visitor: &Visitor, now: Time) -> Markup {
    html! { li data-key=(silence.id) {
        div {
            (what_is_silenced(silence, cause_titles))
            small { "For another " (format::age(silence.until - now)) " · " (who_and_why(silence)) }
        }
        (controls::button(visitor, "End", Link::to("unsilence").with("id", &silence.id)))
    } }
}

fn ended_row(ended: &EndedSilence, cause_titles: &BTreeMap<CauseId, String>, now: Time) -> Markup {
    html! { li data-key=(ended.silence.id) { div {
        (what_is_silenced(&ended.silence, cause_titles))
        small { "Ended " (format::ago(ended.ended_at, now)) " by " bdi { (ended.ended_by) } " · " (who_and_why(&ended.silence)) }
    } } }
}

fn what_is_silenced(silence: &Silence, cause_titles: &BTreeMap<CauseId, String>) -> Markup {
    let matcher = &silence.matcher;
    let Some(cause) = matcher.cause.as_ref().filter(|cause| **cause != NO_CAUSE) else {
        return html! { span.name.sentence { (silence) } };
    };
    let other_conditions =
        Silence { matcher: Matcher { cause: None, ..matcher.clone() }, ..silence.clone() }.to_string();
    html! { span.name {
        "Cause " (format::cause_link(cause, cause_titles.get(cause).map(String::as_str)))
        @if !other_conditions.is_empty() { ", " (other_conditions) }
    } }
}

fn who_and_why(silence: &Silence) -> Markup {
    html! { "added by " bdi { (silence.by) } @if !silence.reason.is_empty() { " · " (silence.reason) } }
}
