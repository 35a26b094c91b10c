//! Tells receivers when a replay that a person started halts, and again when it is no longer halted.
//!
//! That person may have left long ago, because a run goes on in the daemon. A policy reports its own replays.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::notices::died_of_section;
use crate::alerts::{Notice, NoticePaging, NoticeSection};
use crate::model::spelling::count;
use crate::model::{Severity, Span, Time};
use crate::replay::{RunState, RunView, Runs};

/// How long the message waits for the outcomes of replays that were on their way at the halt. They make its figures
/// complete, but a job with slow retries must not delay it for long.
const OUTCOME_WAIT: Span = Span::from_secs(10);

/// The ids of the replays of which receivers have been told that they are halted.
#[derive(Default, Serialize, Deserialize)]
pub struct HaltedReplays(BTreeSet<String>);

impl HaltedReplays {
    /// Returns a notice for each replay that has halted, or is no longer halted, together with that replay.
    pub fn poll(&mut self, runs: &Runs, now: Time) -> Vec<(RunView, Notice)> {
        let mut notices = Vec::new();
        for run in runs.all().filter(|run| run.policy.is_none()) {
            if run.state != RunState::Halted {
                if self.0.remove(&run.id) {
                    notices.push((run.clone(), no_longer_halted(run, now)));
                }
                continue;
            }
            let has_figures = run.awaiting_outcome() == 0 || now - run.changed_at() >= OUTCOME_WAIT;
            if has_figures && self.0.insert(run.id.clone()) {
                notices.push((run.clone(), halted(run, now)));
            }
        }
        notices
    }
}

fn halted(run: &RunView, now: Time) -> Notice {
    let reason = run.reason.as_deref().unwrap_or_default();
    let mut lines = vec![format!("{} of {} have succeeded.", count(run.successes()), count(run.planned()))];
    lines.extend(run.approved_by.as_ref().map(|name| format!("{name} approved it.")));
    lines.push(format!("What was not sent is still in the queue. After the fix, run: dlqd replay resume {}", run.id));
    let mut sections = Vec::from_iter(died_of_section([run]));
    sections.push(NoticeSection { heading: "Progress".into(), lines });
    Notice {
        kind: "replay.halted".into(),
        subject: format!("replay/{}", run.id),
        at: now,
        severity: Severity::Warning,
        title: format!("The replay {} of {} has halted: {reason}", run.id, run.queue),
        sections,
        link: None,
        incident: None,
        data: json!({
            "replay": run.id,
            "source": run.source,
            "queue": run.queue,
            "state": run.state,
            "reason": run.reason,
            "approved_by": run.approved_by,
            "planned": run.planned(),
            "progress": run.progress,
        }),
        paging: NoticePaging::Opens,
    }
}

fn no_longer_halted(run: &RunView, now: Time) -> Notice {
    let change = if run.state == RunState::Cancelled { "cancelled" } else { "resumed" };
    Notice {
        kind: format!("replay.{change}"),
        title: format!("The halted replay {} of {} was {change}", run.id, run.queue),
        sections: Vec::new(),
        paging: NoticePaging::Closes,
        ..halted(run, now)
    }
}
