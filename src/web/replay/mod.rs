//! The page of one replay, and the buttons that approve and steer it.

mod plan;
mod progress;

use axum::Form;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

pub use progress::progress_bar;

use super::layout::{self, Page, REFRESH_SECONDS};
use super::letters::selection;
use super::link::Link;
use super::session::{Admin, Visitor};
use super::{controls, format, timeline};
use crate::http::access::View;
use crate::http::{ApiError, QueryParams};
use crate::model::Time;
use crate::replay::{Action, Command, ReplayError, RunResult, RunState, RunView};

#[derive(Deserialize)]
pub struct ReplayPageQuery {
    id: String,
}

/// The query of a button that approves, pauses, resumes or cancels a replay.
#[derive(Deserialize)]
pub struct SteerQuery {
    id: String,
    command: Command,
}

/// What the page needs from the engine.
struct ReplayPage {
    run: RunView,
    /// True while the run can change without anybody's help.
    is_active: bool,
    now: Time,
}

pub async fn page(mut visitor: Visitor, QueryParams(query): QueryParams<ReplayPageQuery>) -> Result<Markup, ApiError> {
    let ReplayPage { run, is_active, now } = visitor.caller.read(move |view| gather(view, &query.id)).await??;
    visitor.visit_queue(&run.source, &run.queue);
    let causes = selection::cause_titles(&visitor.caller, &run.request.selection).await?;
    let trail = html! { a href=(Link::to("replays")) { "Replays" } span { (run.id) } };
    let about = html! {
        span { (badge(&run)) }
        @if let [only] = &run.queues[..] {
            span { "From " a href=(Link::queue(&only.source, &only.queue)) { (only.queue) } " on " (only.source) }
        } @else {
            span { "From " (run.place()) }
        }
        @if let Some(policy) = &run.policy { span { "Started by the policy " b { (policy.name) } } }
        @if let Some(by) = &run.approved_by { span { "Approved by " b { (by) } } }
    };
    let button = |label: &str| controls::button(&visitor, label, command_link(&run, &label.to_lowercase()));
    let actions = html! {
        @if run.state == RunState::Running { (button("Pause")) }
        @if matches!(run.state, RunState::Paused | RunState::Halted) { (button("Resume")) }
        @if !run.state.is_final() { (button("Cancel")) }
    };
    let content = html! {
        (layout::heading(trail, title(&run), about, actions))
        div.width.stack {
            div #verdict role="status" { (banner(&run)) }
            div.columns {
                div.stack {
                    @if run.approved_by.is_some() { (progress::outcomes_card(&run)) }
                    @if !run.stages.is_empty() { (progress::stages_card(&run)) }
                    @if let Some(plan) = &run.plan {
                        (plan::contents_card(&run, plan, &visitor))
                        @if run.state == RunState::Planned {
                            (plan::approval_card(&run, plan, &visitor.caller.config().replay, &visitor))
                        }
                    }
                }
                aside.stack { (plan::selection_card(&run, &causes)) (record_card(&run, now)) }
            }
        }
    };
    let refresh_seconds = if is_active { 1 } else { REFRESH_SECONDS };
    Ok(Page { title: &title(&run), section: "replays", refresh_seconds }.render(&visitor, content))
}

/// Carries out a button's command. Each `accept` field of the form names a consumer that may get the messages again.
pub async fn steer(
    Admin(visitor): Admin,
    QueryParams(SteerQuery { id, command }): QueryParams<SteerQuery>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Redirect, ApiError> {
    let accepted: Vec<_> = fields.into_iter().filter(|(name, _)| name == "accept").map(|(_, value)| value).collect();
    let run = visitor.caller.steer_replay(id, command, accepted).await?;
    Ok(Link::replay(&run.id).redirect())
}

pub fn title(run: &RunView) -> String {
    match &run.plan {
        Some(plan) => format!("{} {}", verb(run), format::counted(plan.count, "dead letter")),
        None => format!("{} dead letters", verb(run)),
    }
}

/// The run's state, or its result once it is completed, as a coloured label.
pub fn badge(run: &RunView) -> Markup {
    html! { span class={ "badge " (tone(run.state, run.result)) } {
        @if run.state == RunState::Planned { "awaits approval" } @else { (run.status()) }
    } }
}

fn gather(view: &View<'_>, id: &str) -> Result<ReplayPage, ReplayError> {
    let run = view.replay(id)?;
    Ok(ReplayPage { run: run.view.clone(), is_active: run.is_active(), now: view.now() })
}

fn verb(run: &RunView) -> &'static str {
    if run.request.action == Action::Dismiss { "Dismiss" } else { "Replay" }
}

/// The CSS class that gives a state its colour. Only a run that is known to have succeeded is green.
fn tone(state: RunState, result: Option<RunResult>) -> &'static str {
    match state {
        RunState::Planning | RunState::Planned | RunState::Running => "info",
        RunState::Paused => "warning",
        RunState::Halted | RunState::Refused => "critical",
        RunState::Cancelled => "neutral",
        RunState::Completed => match result {
            Some(RunResult::Succeeded) => "good",
            Some(RunResult::Failed) => "critical",
            _ => "warning",
        },
    }
}

fn command_link(run: &RunView, command: &str) -> Link {
    Link::replay(&run.id).with("command", command)
}

/// Says where the run stands, why, and what to do next.
fn banner(run: &RunView) -> Markup {
    let lead = match run.state {
        RunState::Planning => "reading the queue",
        RunState::Planned => "this is only a plan",
        RunState::Running if run.reason.is_some() => "held up",
        RunState::Running => return html! {},
        RunState::Halted => "it halted by itself",
        RunState::Refused => "no plan was made",
        RunState::Paused | RunState::Cancelled | RunState::Completed => run.status(),
    };
    html! { p class={ "banner " (tone(run.state, run.result)) } {
        b { span.sentence { (lead) "." } } " "
        @if let Some(reason) = &run.reason { span.sentence { (reason.trim_end_matches('.')) "." } " " }
        (run.advice().join(" "))
    } }
}

/// Who did what, newest first.
fn record_card(run: &RunView, now: Time) -> Markup {
    let approval = run.log.iter().position(|entry| entry.state == RunState::Running);
    let content = html! { ol.timeline { @for (index, entry) in run.log.iter().enumerate().rev() {
        @let what = match entry.state {
            RunState::Planning => "asked for",
            RunState::Running if Some(index) == approval => "approved",
            RunState::Running => "resumed",
            RunState::Completed => run.status(),
            state => state.as_str(),
        };
        @let text = html! {
            span.sentence { (what) }
            @if let Some(by) = &entry.by { " by " b { (by) } }
            @if let Some(reason) = &entry.reason { ": " (reason) }
        };
        (timeline::entry(tone(entry.state, run.result), text, format::ago(entry.at, now)))
    } } };
    layout::card("record", "Record", "", content)
}
