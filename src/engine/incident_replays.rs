//! Copies what happens to replays into the timelines of their incidents.
//!
//! The list of replays forgets old ones, and a timeline has to stay whole. So this writes entries of its own.

use std::collections::BTreeSet;

use super::{Engine, setting};
use crate::incidents::{EntryKind, Incident, TimelineEntry};
use crate::ledger::Record;
use crate::model::Name;
use crate::model::spelling::{count, counted};
use crate::replay::{Action, RunState, RunView, StateChange};

impl Engine {
    /// Copies the changes since the last call. Call it before anything else happens at the present time.
    pub(super) fn copy_replays_to_timelines(&mut self) {
        let period = self.replays_copied_until..self.now;
        self.replays_copied_until = self.now;
        let mut entries = Vec::new();
        for run in self.replays.all().filter(|run| run.changed_at() >= period.start && run.approved_by.is_some()) {
            let incidents = self.incidents_of(run);
            for entry in run.log.iter().filter(|it| period.contains(&it.at)).filter_map(|it| entry_for(run, it)) {
                entries.extend(incidents.iter().map(|id| (id.clone(), entry.clone())));
            }
        }
        for (incident, entry) in entries {
            self.write_timeline(&incident, &entry);
            self.ledger.writes.put(Record::Setting, setting::REPLAYS_COPIED_UNTIL, &self.now);
        }
    }

    /// The incident that a replay names, or else the recent ones whose dead letters it seems to take.
    fn incidents_of(&self, run: &RunView) -> BTreeSet<Name> {
        let of_policy = run.policy.as_ref().and_then(|policy| policy.incident.as_deref());
        match of_policy.or(run.request.selection.incident.as_deref()) {
            Some(id) => BTreeSet::from([id.into()]),
            None => self.incidents.iter().filter(|it| takes_from(run, it)).map(|it| it.id.clone()).collect(),
        }
    }
}

/// Whether a replay's plan has a queue, a job type and a cause of an incident.
fn takes_from(run: &RunView, incident: &Incident) -> bool {
    let Some(plan) = &run.plan else { return false };
    let has_place = incident.places.iter().any(|place| {
        run.covers(&place.source, &place.queue)
            && place.job_type.as_deref().is_none_or(|job_type| plan.job_types.contains_key(job_type))
    });
    let has_cause = |title: &String| plan.causes.contains_key(title);
    has_place && incident.alerts.iter().any(|alert| alert.cause_title.as_ref().is_none_or(has_cause))
}

fn entry_for(run: &RunView, change: &StateChange) -> Option<TimelineEntry> {
    let progress = &run.progress;
    let (name, outcome) = match run.request.action {
        Action::Replay => {
            ("Replay", format!("{} succeeded and {} failed", count(progress.succeeded), count(progress.failed)))
        }
        Action::Dismiss => ("Dismissal", format!("{} left the queue", count(progress.sent))),
    };
    let planned = counted(run.planned(), "dead letter");
    let what = match change.state {
        RunState::Planning | RunState::Planned | RunState::Refused => return None,
        RunState::Running => format!("is running on {planned}."),
        RunState::Paused => "was paused.".into(),
        RunState::Halted => format!("halted. Of {planned}, {outcome}."),
        RunState::Cancelled => format!("was cancelled. Of {planned}, {outcome}."),
        RunState::Completed => format!("ended as {}. Of {planned}, {outcome}.", run.status()),
    };
    let reason = change.reason.as_ref().map(|reason| format!(" Reason: {reason}")).unwrap_or_default();
    let entry = TimelineEntry::new(EntryKind::Replay, format!("{name} {} {what}{reason}", run.id));
    Some(TimelineEntry { by: change.by.clone(), ..entry.with_replay(&run.id).about(run.named_queues()).at(change.at) })
}
