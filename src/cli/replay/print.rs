//! Prints replays for a terminal: the list, a plan, and the record of a run.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use crate::cli::output::{print_line, print_table};
use crate::model::spelling::{counted, shorten};
use crate::model::{Time, printable};
use crate::replay::{Action, LeftOutQueue, RunState, RunView, Stage};

/// The most characters of a cause's title or a reason. More would wrap over many lines.
const MAX_NAME_CHARS: usize = 300;

pub fn list(replays: &[RunView]) -> io::Result<()> {
    if replays.is_empty() {
        return print_line("No replay yet. Plan one with dlqd replay --cause ID, or --queue NAME.");
    }
    let row = |view: &RunView| {
        let since = format!("{} ago", (Time::now() - view.changed_at()).rounded());
        let approver = view.approved_by.clone().unwrap_or_default();
        [view.id.clone(), view.place(), view.status().into(), since, outcomes(view), approver]
    };
    print_table(["ID", "QUEUE", "STATE", "SINCE", "PROGRESS", "APPROVED BY"], replays.iter().map(row))
}

/// Prints what the plan holds and what its approver must know. It prints nothing while there is no plan.
pub fn plan(view: &RunView) -> io::Result<()> {
    let Some(plan) = &view.plan else { return Ok(()) };
    let verb = if view.request.action == Action::Dismiss { "dismiss" } else { "replay" };
    let others = if plan.unselected > 0 { format!("; {} others do not match", plan.unselected) } else { String::new() };
    print_line(format!("Plan {}: {verb} {} of {}{others}", view.id, counted(plan.count, "dead letter"), view.place()))?;
    if view.queues.len() > 1 {
        counts("From", &view.queues.iter().map(|queue| (queue.place(), queue.count)).collect())?;
    }
    counts("To", &plan.targets)?;
    counts("Job types", &plan.job_types)?;
    counts("Causes", &plan.causes)?;
    counts("Skipped", &plan.skipped)?;
    print_line("")?;

    let warn = |warning: &str| print_line(format!("  ! {warning}"));
    for LeftOutQueue { source, queue, reason } in &plan.left_out {
        warn(&format!("{queue} on {source} is left out: {reason}"))?;
    }
    if plan.parked > 0 {
        warn("Parked dead letters failed in every earlier replay. To try them again, add --include-parked.")?;
    }
    if !plan.other_consumers.is_empty() {
        warn(&format!("These consumer groups would get the records again: {}.", plan.other_consumers.join(", ")))?;
    }
    if plan.inferred {
        warn("Success cannot be seen here. It is inferred when a message does not come back.")?;
    }
    if plan.count > 0 {
        for warning in &plan.warnings {
            warn(warning)?;
        }
    }
    print_line("")
}

/// Prints the stages, who did what, where the run stands, and what to do next.
pub fn record(view: &RunView) -> io::Result<()> {
    let row = |stage: &Stage| {
        let [size, sent, succeeded, failed, unknown] =
            [stage.size, stage.sent, stage.succeeded, stage.failed, stage.unknown].map(|count| count.to_string());
        [view.stage_title(stage), size, format!("{}/s", stage.rate), sent, succeeded, failed, unknown]
    };
    print_table(["STAGE", "SIZE", "RATE", "SENT", "SUCCEEDED", "FAILED", "UNKNOWN"], view.stages.iter().map(row))?;
    counts("Skipped", &view.progress.skipped)?;
    counts("Died of", &view.progress.died_of_by_title())?;
    for change in &view.log {
        let who = change.by.as_ref().map(|by| format!(" by {by}")).unwrap_or_default();
        let why = change.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        print_line(format!("{}  {}{who}{why}", change.at, change.state.as_str()))?;
    }
    print_line(format!("Replay {}: {}. {}.", view.id, view.status(), outcomes(view)))?;
    for sentence in view.advice() {
        print_line(sentence)?;
    }
    if matches!(view.state, RunState::Halted | RunState::Paused) {
        print_line(format!("Continue with dlqd replay resume {0}, or end it with dlqd replay cancel {0}", view.id))?;
    }
    Ok(())
}

/// The text beside the progress bar: the stage, the counts, and why the run is held up if it is.
pub fn progress_message(view: &RunView) -> String {
    let stage = view.stages.last().map(|stage| format!("{}: ", view.stage_title(stage))).unwrap_or_default();
    let held_up = view.reason.as_ref().map(|reason| format!(" ({})", printable(reason))).unwrap_or_default();
    format!("{stage}{}{held_up}", outcomes(view))
}

/// The counts in one phrase, as in "10 of 50 sent, 9 succeeded, 1 failed".
fn outcomes(view: &RunView) -> String {
    let progress = &view.progress;
    let mut text = format!("{} of {}", progress.sent, view.planned());
    if view.request.action == Action::Dismiss {
        text += " dismissed";
    } else {
        let inferred = if view.plan.as_ref().is_some_and(|plan| plan.inferred) { " (inferred)" } else { "" };
        text += &format!(" sent, {} succeeded{inferred}, {} failed", progress.succeeded, progress.failed);
    }
    let others =
        [(progress.unknown, "unknown"), (progress.unconfirmed, "unconfirmed"), (progress.skipped_total(), "skipped")];
    for (count, what) in others {
        if count > 0 {
            text += &format!(", {count} {what}");
        }
    }
    text
}

/// Prints a table of counts, largest first, with its heading beside the first row.
fn counts(heading: &str, counts: &BTreeMap<String, u64>) -> io::Result<()> {
    let mut rows: Vec<_> = counts.iter().collect();
    rows.sort_by_key(|(_, count)| Reverse(**count));
    for (index, (name, count)) in rows.into_iter().enumerate() {
        let heading = if index == 0 { heading } else { "" };
        print_line(format!("  {heading:<10} {count:>7}  {}", shorten(name, MAX_NAME_CHARS)))?;
    }
    Ok(())
}
