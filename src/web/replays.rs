//! Lists of replays, and asking for a plan.

use axum::Form;
use axum::extract::State;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::{self, Page};
use super::link::{Link, Subject};
use super::session::{Admin, Visitor};
use super::{format, replay};
use crate::http::{ApiError, App, QueryParams};
use crate::model::{Globs, Span, Time};
use crate::replay::{Action, Request, RunView};

const MAX_LISTED: usize = 100;
const MAX_RECENT: usize = 4;

/// A field that was left blank arrives as empty text.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Choices {
    action: Action,
    newer_than: String,
    older_than: String,
    limit: String,
    target: String,
}

pub async fn page(visitor: Visitor, State(app): State<App>) -> Result<Markup, ApiError> {
    let (mut runs, now) = app.engine.call(|engine| (engine.replays().views(), engine.now())).await?;
    runs.sort_by_key(|run| run.state.is_final());
    let content = html! {
        (layout::list_heading("Replays", "Each runs in stages, and halts by itself when the replayed jobs fail."))
        div.width.stack { section.card {
            @if runs.is_empty() {
                (format::empty("No replays yet", html! {
                    "Open a " a href=(Link::to("causes")) { "cause" } " or a " a href=(Link::home()) { "queue" }
                    " and choose Replay. You see a plan before anything moves."
                }))
            } @else { table {
                thead { tr { th { "Replay" } th.share.wide { "Progress" } th.number.wide { "Succeeded" } th.number { "Changed" } } }
                tbody { @for run in runs.iter().take(MAX_LISTED) { tr data-key=(run.id) {
                    td {
                        div.line { a.name.covers href=(Link::replay(&run.id)) { (replay::title(run)) } (replay::state(run.state)) }
                        small.cut { (run.queue) " on " (run.source) @if let Some(by) = &run.approved_by { " · approved by " (by) } }
                    }
                    td.share.wide { div { (replay::progress(run)) } }
                    td.number.wide { @if run.request.action == Action::Replay { (format::count(run.progress.succeeded)) } }
                    td.number { (format::ago(run.changed_at(), now)) }
                } } }
            } }
            @if runs.len() > MAX_LISTED { p.more { "The latest " (MAX_LISTED) " of " (runs.len()) "." } }
        } }
    };
    Ok(Page::new("Replays", "replays").render(&visitor, content))
}

pub fn recent(runs: &[RunView], now: Time) -> Markup {
    let rows = html! { ul.rows { @for run in runs.iter().take(MAX_RECENT) { li data-key=(run.id) {
        div { a.name.covers href=(Link::replay(&run.id)) { (replay::title(run)) } small { (format::ago(run.changed_at(), now)) } }
        (replay::state(run.state))
    } } } };
    html! { @if !runs.is_empty() { (layout::card("replays", "Replays", "", rows)) } }
}

pub async fn plan(
    Admin(visitor): Admin,
    State(app): State<App>,
    QueryParams(subject): QueryParams<Subject>,
    Form(choices): Form<Choices>,
) -> Result<Redirect, ApiError> {
    let before_now = |text| {
        let span = filled(text).map(str::parse::<Span>).transpose().map_err(ApiError::bad_request)?;
        Ok::<_, ApiError>(span.map(|span| Time::now() - span))
    };
    let limit = filled(&choices.limit).map(str::parse).transpose();
    let request = Request {
        action: choices.action,
        job_type: Globs::literal(subject.job_type.as_deref()),
        source: subject.source,
        queue: subject.queue,
        causes: subject.cause.into_iter().collect(),
        since: before_now(&choices.newer_than)?,
        until: before_now(&choices.older_than)?,
        limit: limit.map_err(|_| ApiError::bad_request("“At most” takes a whole number"))?,
        target: filled(&choices.target).map(Into::into),
    };
    let run = app.engine.call(move |engine| engine.plan_replay(request, &visitor.caller.name)).await??;
    Ok(Link::replay(&run.id).redirect())
}

fn filled(field: &str) -> Option<&str> {
    Some(field.trim()).filter(|text| !text.is_empty())
}
