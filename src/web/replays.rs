//! The lists of replays, and the handlers of the forms that ask for a plan.

use axum::Form;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::{self, Page};
use super::letters::selection::SelectionParams;
use super::link::Link;
use super::session::{Admin, Visitor};
use super::{format, replay};
use crate::http::{ApiError, QueryParams};
use crate::letters::Selection;
use crate::model::{Span, Time};
use crate::replay::{Action, Request, RunView};

/// The most rows on the page of replays. More would make it slow to draw and to refresh.
const MAX_LISTED: usize = 100;
/// The most replays in the card on other pages, where they compete with that page's own subject.
const MAX_RECENT: usize = 4;

/// The fields of the form that asks for a plan. A field that was left blank arrives as empty text.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PlanForm {
    action: Action,
    newer_than: String,
    older_than: String,
    limit: String,
    target: String,
}

/// The query of the button that repeats a plan with its parked dead letters.
#[derive(Deserialize)]
pub struct ParkedQuery {
    /// The id of the replay whose request is repeated.
    with_parked: Option<String>,
}

pub async fn page(visitor: Visitor) -> Result<Markup, ApiError> {
    let (mut runs, now) = visitor.caller.read(|view| (view.replays(), view.now())).await?;
    runs.sort_by_key(|run| run.state.is_final());
    let content = html! {
        (layout::list_heading("Replays", "Each runs in stages, and halts by itself when the replayed jobs fail."))
        div.width.stack { section.card {
            @if runs.is_empty() {
                (format::empty_state("No replays yet", html! {
                    "Open a " a href=(Link::to("causes")) { "cause" } " or a " a href=(Link::home()) { "queue" }
                    " and choose Replay. You see a plan before anything moves."
                }))
            } @else { table {
                thead { tr { th { "Replay" } th.share.wide { "Progress" } th.number.wide { "Succeeded" } th.number { "Changed" } } }
                tbody { @for run in runs.iter().take(MAX_LISTED) { tr data-key=(run.id) {
                    td {
                        div.line { a.name.covers href=(Link::replay(&run.id)) { (replay::title(run)) } (replay::badge(run)) }
                        small.cut { (run.place()) @if let Some(by) = &run.approved_by { " · approved by " (by) } }
                    }
                    td.share.wide { div { (replay::progress_bar(run)) } }
                    td.number.wide { @if run.request.action == Action::Replay { (format::count(run.progress.succeeded)) } }
                    td.number { (format::ago(run.changed_at(), now)) }
                } } }
            } }
            @if runs.len() > MAX_LISTED { p.more { "The latest " (MAX_LISTED) " of " (runs.len()) "." } }
        } }
    };
    Ok(Page::new("Replays", "replays").render(&visitor, content))
}

/// A card with the first few of `runs`, or nothing if there are none.
pub fn recent(runs: &[RunView], now: Time) -> Markup {
    let rows = html! { ul.rows { @for run in runs.iter().take(MAX_RECENT) { li data-key=(run.id) {
        div { a.name.covers href=(Link::replay(&run.id)) { (replay::title(run)) } small { (format::ago(run.changed_at(), now)) } }
        (replay::badge(run))
    } } } };
    html! { @if !runs.is_empty() { (layout::card("replays", "Replays", "", rows)) } }
}

/// Asks for a plan, and goes to its page.
pub async fn plan(
    Admin(visitor): Admin,
    SelectionParams(selection): SelectionParams,
    QueryParams(parked): QueryParams<ParkedQuery>,
    Form(form): Form<PlanForm>,
) -> Result<Redirect, ApiError> {
    let request = match parked.with_parked {
        Some(id) => {
            let earlier = visitor.caller.read(move |view| view.replay(&id).map(|run| run.view.clone())).await??;
            Request { include_parked: true, ..earlier.request }
        }
        None => form.request(selection)?,
    };
    go_to_plan(request, &visitor).await
}

/// Asks for a plan of the ticked rows of a list. Each `id` field of the form names one.
pub async fn plan_ticked(
    Admin(visitor): Admin,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Redirect, ApiError> {
    let mut request = Request::default();
    for (name, value) in fields {
        match (&*name, &*value) {
            ("id", _) => request.selection.ids.push(value),
            ("action", "dismiss") => request.action = Action::Dismiss,
            _ => {}
        }
    }
    if request.selection.ids.is_empty() {
        return Err(ApiError::bad_request("tick at least one dead letter first"));
    }
    go_to_plan(request, &visitor).await
}

async fn go_to_plan(request: Request, visitor: &Visitor) -> Result<Redirect, ApiError> {
    let run = visitor.caller.plan_replay(request).await?;
    Ok(Link::replay(&run.id).redirect())
}

impl PlanForm {
    fn request(&self, selection: Selection) -> Result<Request, ApiError> {
        let limit = filled(&self.limit).map(str::parse).transpose();
        let since = selection.since.max(time_ago(&self.newer_than)?);
        let until = selection.until.into_iter().chain(time_ago(&self.older_than)?).min();
        Ok(Request {
            action: self.action,
            selection: Selection { since, until, ..selection },
            limit: limit.map_err(|_| ApiError::bad_request("“At most” takes a whole number"))?,
            target: filled(&self.target).map(Into::into),
            include_parked: false,
        })
    }
}

/// Reads a field such as "2h" as the time that long ago.
fn time_ago(field: &str) -> Result<Option<Time>, ApiError> {
    let span = filled(field).map(str::parse::<Span>).transpose().map_err(ApiError::bad_request)?;
    Ok(span.map(|span| Time::now() - span))
}

/// The text of a field, unless it is blank.
fn filled(field: &str) -> Option<&str> {
    Some(field.trim()).filter(|text| !text.is_empty())
}
