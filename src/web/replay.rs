//! One replay: its plan, its approval, and its stages as they run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use axum::Form;
use axum::extract::State;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;

use super::layout::{self, Page, REFRESH_SECONDS};
use super::link::Link;
use super::session::{Admin, Visitor};
use super::{chart, controls, format, submission, timeline};
use crate::http::{ApiError, App, QueryParams};
use crate::model::Time;
use crate::replay::{Action, Command, Plan, ReplayConfig, RunState, RunView, Stage};

#[derive(Deserialize)]
pub struct ReplayPageQuery {
    id: String,
}

#[derive(Deserialize)]
pub struct Steering {
    id: String,
    command: Command,
}

pub async fn page(
    visitor: Visitor,
    State(app): State<App>,
    QueryParams(query): QueryParams<ReplayPageQuery>,
) -> Result<Markup, ApiError> {
    let find = move |engine: &mut crate::engine::Engine| {
        engine.replays().get(&query.id).map(|run| (run.view.clone(), run.is_active(), engine.now()))
    };
    let (run, is_active, now) = app.engine.call(find).await??;
    let trail = html! { a href=(Link::to("replays")) { "Replays" } span { (run.id) } };
    let about = html! {
        span { (state(run.state)) }
        span { "From " a href=(Link::queue(&run.source, &run.queue)) { (run.queue) } " on " (run.source) }
        @if let Some(by) = &run.approved_by { span { "Approved by " b { (by) } } }
    };
    let button = |label: &str| controls::button(&visitor, label, steering(&run, &label.to_lowercase()));
    let actions = html! {
        @if run.state == RunState::Running { (button("Pause")) }
        @if matches!(run.state, RunState::Paused | RunState::Halted) { (button("Resume")) }
        @if !run.state.is_final() { (button("Cancel")) }
    };
    let content = html! {
        (layout::heading(trail, title(&run), about, actions))
        div.width.stack {
            div #verdict role="status" { (verdict(&run)) }
            div.columns {
                div.stack {
                    @if run.approved_by.is_some() { (outcomes(&run)) }
                    @if !run.stages.is_empty() { (stages(&run)) }
                    @if let Some(plan) = &run.plan {
                        (contents(&run, plan))
                        @if run.state == RunState::Planned { (approval(&run, plan, &app.engine.config().replay, &visitor)) }
                    }
                }
                aside.stack { (selection(&run)) (record(&run, now)) }
            }
        }
    };
    let refresh_seconds = if is_active { 1 } else { REFRESH_SECONDS };
    Ok(Page { title: &title(&run), section: "replays", refresh_seconds }.render(&visitor, content))
}

/// Each field of the form is a consumer group that is accepted.
pub async fn steer(
    Admin(visitor): Admin,
    State(app): State<App>,
    QueryParams(Steering { id, command }): QueryParams<Steering>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Redirect, ApiError> {
    let groups: Vec<_> = fields.into_iter().filter(|(name, _)| name == "accept").map(|(_, group)| group).collect();
    let run = app.engine.call(move |engine| engine.steer_replay(&id, command, &visitor.caller.name, &groups)).await??;
    Ok(Link::replay(&run.id).redirect())
}

pub fn title(run: &RunView) -> String {
    match &run.plan {
        Some(plan) => format!("{} {}", verb(run), format::counted(plan.count, "dead letter")),
        None => format!("{} dead letters", verb(run)),
    }
}

pub fn state(state: RunState) -> Markup {
    html! { span class={ "badge " (tone(state)) } {
        @if state == RunState::Planned { "awaits approval" } @else { (state.as_str()) }
    } }
}

pub fn progress(run: &RunView) -> Markup {
    let done = &run.progress;
    let succeeded = if run.request.action == Action::Dismiss { done.sent } else { done.succeeded };
    bar([succeeded, done.failed, done.unknown + done.skipped.values().sum::<u64>(), in_flight(run)], run.planned())
}

fn bar([succeeded, failed, unknown, in_flight]: [u64; 4], whole: u64) -> Markup {
    chart::meter(&[("good", succeeded), ("critical", failed), ("neutral", unknown), ("flying", in_flight)], whole)
}

fn in_flight(run: &RunView) -> u64 {
    (run.progress.sent + run.progress.skipped.values().sum::<u64>()).saturating_sub(run.settled())
}

fn verb(run: &RunView) -> &'static str {
    if run.request.action == Action::Dismiss { "Dismiss" } else { "Replay" }
}

fn tone(state: RunState) -> &'static str {
    match state {
        RunState::Planning | RunState::Planned | RunState::Running => "info",
        RunState::Paused => "warning",
        RunState::Halted | RunState::Refused => "critical",
        RunState::Completed => "good",
        RunState::Cancelled => "neutral",
    }
}

fn steering(run: &RunView, command: &str) -> Link {
    Link::replay(&run.id).with("command", command)
}

fn verdict(run: &RunView) -> Markup {
    let (lead, advice) = match run.state {
        RunState::Planning => ("Reading the queue.", "Nothing moves while the plan is made."),
        RunState::Planned => ("This is only a plan.", "Nothing moves until someone approves it."),
        RunState::Running if run.reason.is_some() => ("Held up.", ""),
        RunState::Running => return html! {},
        RunState::Paused => ("Paused.", "Nothing more is sent until it is resumed."),
        RunState::Halted => ("It halted by itself.", "The rest are still in the queue. Resume once that is fixed."),
        RunState::Completed if run.progress.failed > 0 => {
            ("Completed.", "Those that failed are dead letters again: plan another replay for them.")
        }
        RunState::Completed => ("Completed.", "Every dead letter in the plan has been dealt with."),
        RunState::Cancelled => ("Cancelled.", "What was not sent is still in the queue."),
        RunState::Refused => ("No plan was made.", ""),
    };
    html! { p class={ "banner " (tone(run.state)) } {
        b { (lead) } " "
        @if let Some(reason) = &run.reason { span.sentence { (reason.trim_end_matches('.')) "." } " " }
        (advice)
    } }
}

fn outcomes(run: &RunView) -> Markup {
    let done = &run.progress;
    let planned = run.planned();
    let is_inferred = run.plan.as_ref().is_some_and(|plan| plan.inferred);
    let content = html! {
        div.progress role="progressbar" aria-label="Dealt with" aria-valuemax=(planned) aria-valuenow=(run.settled()) {
            (progress(run))
        }
        dl.figures { @if run.request.action == Action::Dismiss {
            (format::figure("Dismissed", format::count(done.sent), ""))
        } @else {
            (format::figure("Succeeded", format::count(done.succeeded), if is_inferred { "inferred: did not come back" } else { "" }))
            (format::figure("Failed", html! { span.alarm[done.failed > 0] { (format::count(done.failed)) } }, ""))
            (format::figure("Awaiting outcome", format::count(in_flight(run)), ""))
            (format::figure("Outcome unknown", format::count(done.unknown), ""))
        } }
        (breakdown("Skipped while running", &done.skipped))
    };
    let summary = html! { b { (format::count(run.settled())) } " of " (format::count(planned)) };
    layout::card("progress", "Progress", summary, content)
}

fn stages(run: &RunView) -> Markup {
    let last = run.stages.len() - 1;
    let row = |(index, stage): (usize, &Stage)| {
        let Stage { size, sent, succeeded, failed, unknown, .. } = *stage;
        let flying = sent.saturating_sub(succeeded + failed + unknown);
        html! { tr {
            td {
                div.line { span.name.sentence { (stage.name()) } @if index == last && run.state != RunState::Completed { (state(run.state)) } }
                small { (format::count(size)) " at up to " ((stage.rate * 100.0).round() / 100.0) " a second" }
            }
            td.share.wide { div { (bar([succeeded, failed, unknown, flying], size)) } }
            td.number { (format::count(succeeded)) }
            td.number { span.alarm[failed > 0] { (format::count(failed)) } }
        } }
    };
    let table = html! { table {
        thead { tr { th { "Stage" } th.share.wide { "Progress" } th.number { "Succeeded" } th.number { "Failed" } } }
        tbody { @for stage in run.stages.iter().enumerate() { (row(stage)) } }
    } };
    layout::card("stages", "Stages", html! { small { "Each waits for its outcomes" } }, table)
}

fn contents(run: &RunView, plan: &Plan) -> Markup {
    let content = html! {
        dl.figures {
            (format::figure(&format!("To {}", verb(run).to_lowercase()), format::count(plan.count), "a frozen set"))
            (format::figure("Skipped", format::count(plan.skipped.values().sum()), "match, but are left out"))
            (format::figure("Untouched", format::count(plan.unselected), "do not match"))
        }
        (breakdown("Sent to", &plan.targets))
        (breakdown("Job types", &plan.job_types))
        (breakdown("Causes", &plan.causes))
        (breakdown("Skipped", &plan.skipped))
    };
    layout::card("plan", "Plan", "", content)
}

fn breakdown(title: &str, counts: &BTreeMap<String, u64>) -> Markup {
    let mut rows: Vec<_> = counts.iter().collect();
    rows.sort_by_key(|(_, count)| Reverse(**count));
    html! { @if !rows.is_empty() { div.breakdown {
        h3 { (title) }
        ul { @for (name, count) in rows { li { span { (name) } span.number { (format::count(*count)) } } } }
    } } }
}

fn approval(run: &RunView, plan: &Plan, config: &ReplayConfig, visitor: &Visitor) -> Markup {
    let is_replay = run.request.action == Action::Replay;
    let label = format!("Approve and {}", title(run).to_lowercase());
    let content = html! { form.fields.inset method="post" action=(steering(run, "approve").back_to(&visitor.here)) {
        (submission::id_field())
        ul.cautions {
            @for warning in &plan.warnings { li { (warning) } }
            @if plan.inferred { li { "Success cannot be observed here. It is inferred from a message not coming back." } }
        }
        @if !plan.other_groups.is_empty() { fieldset {
            legend { "These other consumer groups would get the records again" }
            @for group in &plan.other_groups {
                label { input type="checkbox" name="accept" value=(group) required; span { "Accept for " b { (group) } } }
            }
            p.hint { "To spare them, cancel this plan and make one that sends to another topic." }
        } }
        div.line {
            (controls::for_admin(visitor, &label, html! { button.primary.danger[!is_replay] { (label) } }))
            @if is_replay { span.hint {
                "A sample of " (config.sample.min(plan.count)) " goes first. It halts if under "
                (format::percent(config.min_success)) " of a stage succeed."
            } }
        }
    } };
    layout::card("approval", "Before you approve", "", content)
}

fn selection(RunView { request, queue, .. }: &RunView) -> Markup {
    let content = html! { dl.terms {
        dt { "Queue" } dd { (queue) }
        dt { "Job type" } dd { @if request.job_type.is_empty() { "any" } @else { (request.job_type) } }
        dt { "Cause" }
        dd {
            @if request.causes.is_empty() { "any" }
            @for cause in &request.causes { a href=(Link::cause(cause)) { code { (cause) } } " " }
        }
        @if let Some(since) = request.since { dt { "Died after" } dd { (format::moment(since)) } }
        @if let Some(until) = request.until { dt { "Died before" } dd { (format::moment(until)) } }
        @if let Some(limit) = request.limit { dt { "At most" } dd { (format::count(limit)) } }
        @if let Some(target) = &request.target { dt { "Send to" } dd { (target) } }
    } };
    layout::card("selection", "Selection", "", content)
}

fn record(run: &RunView, now: Time) -> Markup {
    let approval = run.log.iter().position(|entry| entry.state == RunState::Running);
    let content = html! { ol.timeline { @for (index, entry) in run.log.iter().enumerate().rev() {
        @let what = match entry.state {
            RunState::Planning => "asked for",
            RunState::Running if Some(index) == approval => "approved",
            RunState::Running => "resumed",
            state => state.as_str(),
        };
        @let text = html! {
            span.sentence { (what) }
            @if let Some(by) = &entry.by { " by " b { (by) } }
            @if let Some(reason) = &entry.reason { ": " (reason) }
        };
        (timeline::entry(tone(entry.state), text, format::ago(entry.at, now)))
    } } };
    layout::card("record", "Record", "", content)
}
