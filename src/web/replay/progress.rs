//! The cards of a replay's page that show how far its run has come.

use maud::{Markup, html};

use super::badge;
use super::plan::breakdown;
use crate::replay::{Action, RunState, RunView, Stage};
use crate::web::{chart, format, layout};

/// The counts that a progress bar draws, from left to right.
struct BarCounts {
    succeeded: u64,
    failed: u64,
    /// Those that were skipped, or whose fate is unknown.
    neither: u64,
    awaiting_outcome: u64,
}

pub fn progress_bar(run: &RunView) -> Markup {
    let progress = &run.progress;
    let counts = BarCounts {
        succeeded: run.successes(),
        failed: progress.failed,
        neither: progress.unknown + progress.unconfirmed + progress.skipped_total(),
        awaiting_outcome: run.awaiting_outcome(),
    };
    bar(counts, run.planned())
}

pub fn outcomes_card(run: &RunView) -> Markup {
    let progress = &run.progress;
    let planned = run.planned();
    let is_inferred = run.plan.as_ref().is_some_and(|plan| plan.inferred);
    let content = html! {
        div.progress role="progressbar" aria-label="Dealt with" aria-valuemax=(planned) aria-valuenow=(run.settled()) {
            (progress_bar(run))
        }
        dl.figures { @if run.request.action == Action::Dismiss {
            (format::figure("Dismissed", format::count(progress.sent), ""))
        } @else {
            (format::figure("Succeeded", format::count(progress.succeeded), if is_inferred { "inferred: did not come back" } else { "" }))
            (format::figure("Failed", html! { span.alarm[progress.failed > 0] { (format::count(progress.failed)) } }, ""))
            (format::figure("Awaiting outcome", format::count(run.awaiting_outcome()), ""))
            (format::figure("Outcome unknown", format::count(progress.unknown), ""))
        } @if progress.unconfirmed > 0 {
            (format::figure("Unconfirmed", format::count(progress.unconfirmed), "not confirmed by the broker"))
        } }
        (breakdown("Skipped while running", &progress.skipped))
        (breakdown("Died again of", &progress.died_of_by_title()))
    };
    let summary = html! { b { (format::count(run.settled())) } " of " (format::count(planned)) };
    layout::card("progress", "Progress", summary, content)
}

pub fn stages_card(run: &RunView) -> Markup {
    let last = run.stages.len() - 1;
    let row = |(index, stage): (usize, &Stage)| {
        let Stage { size, sent, succeeded, failed, unknown, .. } = *stage;
        let awaiting_outcome = sent.saturating_sub(succeeded + failed + unknown);
        let counts = BarCounts { succeeded, failed, neither: unknown, awaiting_outcome };
        html! { tr {
            td {
                div.line { span.name.sentence { (run.stage_title(stage)) } @if index == last && run.state != RunState::Completed { (badge(run)) } }
                small { (format::count(size)) " at up to " ((stage.rate * 100.0).round() / 100.0) " a second" }
            }
            td.share.wide { div { (bar(counts, size)) } }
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

fn bar(counts: BarCounts, whole: u64) -> Markup {
    let BarCounts { succeeded, failed, neither, awaiting_outcome } = counts;
    chart::meter(
        &[("good", succeeded), ("critical", failed), ("neutral", neither), ("flying", awaiting_outcome)],
        whole,
    )
}
