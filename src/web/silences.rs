//! The silences in force, and adding and ending one.

use axum::Form;
use axum::extract::State;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::{self, Page};
use super::link::{Link, Subject};
use super::session::{Admin, Visitor};
use super::{controls, format};
use crate::alerts::{Matcher, Silence};
use crate::engine::Engine;
use crate::http::{ApiError, App, NewSilence, QueryParams};
use crate::model::{Globs, Rule, Span};

#[derive(Deserialize)]
pub struct Terms {
    duration: Span,
    #[serde(default)]
    reason: String,
}

#[derive(Deserialize)]
pub struct OfRule {
    rule: Option<Rule>,
}

#[derive(Deserialize)]
pub struct Ending {
    id: String,
}

pub async fn page(visitor: Visitor, State(app): State<App>) -> Result<Markup, ApiError> {
    let list = |engine: &mut Engine| (engine.outbox().silences().cloned().collect::<Vec<_>>(), engine.now());
    let (mut silences, now) = app.engine.call(list).await?;
    silences.sort_by_key(|silence| silence.until);
    let content = html! {
        (layout::list_heading("Silences", "A silenced alert is not sent. It still shows here, and still throttles."))
        div.width.stack { section.card {
            @if silences.is_empty() {
                (format::empty("Nothing is silenced", html! {
                    "Choose Silence on an alert, a queue or a cause, or run " code { "dlqd silence" } "."
                }))
            } @else { ul.rows { @for Silence { id, matcher, until, by, reason } in &silences { li data-key=(id) {
                div {
                    span.name.sentence { (matcher) }
                    small { "For another " (format::age(*until - now)) " · by " (by) @if !reason.is_empty() { " · " (reason) } }
                }
                (controls::button(&visitor, "End", Link::to("unsilence").with("id", id)))
            } } } }
        } }
    };
    Ok(Page::new("Silences", "silences").render(&visitor, content))
}

pub async fn add(
    Admin(visitor): Admin,
    State(app): State<App>,
    QueryParams(subject): QueryParams<Subject>,
    QueryParams(OfRule { rule }): QueryParams<OfRule>,
    Form(Terms { duration, reason }): Form<Terms>,
) -> Result<Redirect, ApiError> {
    let [source, queue, job_type] =
        [subject.source, subject.queue, subject.job_type].map(|name| Globs::literal(name.as_deref()));
    let matcher = Matcher { source, queue, job_type, cause: subject.cause, rule };
    NewSilence { matcher, duration, reason }.add(&app, visitor.caller.name).await?;
    // An alert shows its silence where it is. Any other would leave no trace on the page that it came from.
    Ok(if rule.is_some() { visitor.here } else { Link::to("silences") }.redirect())
}

/// One that has ended already is no error.
pub async fn end(
    Admin(visitor): Admin,
    State(app): State<App>,
    QueryParams(Ending { id }): QueryParams<Ending>,
) -> Result<Redirect, ApiError> {
    let by = visitor.caller.name;
    app.engine.call(move |engine| engine.unsilence(&id, &by)).await?;
    Ok(visitor.here.redirect())
}
