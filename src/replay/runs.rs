//! Every replay that the ledger remembers.

use std::collections::{BTreeMap, BTreeSet};

use super::{Command, Request, Run, RunState, RunView};
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Name, Outcome, Span, Time};

const PLAN_VALID_FOR: Span = Span::from_days(1);
const MAX_OPEN: usize = 20;
const MAX_KEPT: usize = 500;

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("there is no replay {0}")]
    NotFound(String),
    #[error("replay {0} is {1}")]
    WrongState(String, &'static str),
    #[error("replay {0} is already running on this queue: wait for it, or pause or cancel it")]
    Busy(String),
    #[error("{MAX_OPEN} replays are open: cancel some first")]
    TooMany,
    #[error(
        "these consumer groups would get the records again: {0}. Accept each by name, or plan with another target topic"
    )]
    GroupsNotAccepted(String),
    #[error("replay is off for the source {0}: add ?replay=on to its URL, or set replay.allow in its config")]
    NotAllowed(Name),
    #[error("{0}")]
    Selection(String),
}

#[derive(Default)]
pub struct Runs {
    runs: BTreeMap<String, Run>,
    changed: BTreeSet<String>,
}

impl Runs {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let runs = ledger.records(Record::Replay)?.into_iter().map(|run: Run| (run.view.id.clone(), run)).collect();
        Ok(Self { runs, changed: BTreeSet::new() })
    }

    pub fn start(
        &mut self,
        source: Name,
        queue: Name,
        request: Request,
        by: &str,
        now: Time,
    ) -> Result<RunView, ReplayError> {
        self.check_free("", &source, &queue)?;
        // Plans that nobody approved give way, the oldest first.
        if self.runs.values().filter(|run| !run.view.state.is_final()).count() >= MAX_OPEN {
            let unapproved = self.runs.values().filter(|run| run.view.state == RunState::Planned);
            let oldest =
                unapproved.min_by_key(|run| run.view.changed_at()).ok_or(ReplayError::TooMany)?.view.id.clone();
            self.edit(&oldest)?.enter(RunState::Cancelled, None, Some("newer plans took its place".into()), now);
        }
        // Letters only, so that no masking rule mistakes a replay id for a number.
        let id: String =
            std::iter::repeat_with(|| char::from(b"bcdfghjkmnpqrstvwxz"[fastrand::usize(..19)])).take(8).collect();
        self.runs.insert(id.clone(), Run::new(id.clone(), source, queue, request, by, now));
        Ok(self.edit(&id)?.view.clone())
    }

    pub fn command(
        &mut self,
        id: &str,
        command: Command,
        by: &str,
        groups: &[String],
        now: Time,
    ) -> Result<RunView, ReplayError> {
        let this = &self.get(id)?.view;
        if matches!(command, Command::Approve | Command::Resume) {
            self.check_free(id, &this.source, &this.queue)?;
        }
        let run = self.edit(id)?;
        run.command(command, by, groups, now)?;
        Ok(run.view.clone())
    }

    /// Fails when a replay other than `id` is running on the queue.
    fn check_free(&self, id: &str, source: &Name, queue: &Name) -> Result<(), ReplayError> {
        let is_rival =
            |it: &&RunView| it.id != id && it.state == RunState::Running && (&it.source, &it.queue) == (source, queue);
        self.runs
            .values()
            .map(|run| &run.view)
            .find(is_rival)
            .map_or(Ok(()), |it| Err(ReplayError::Busy(it.id.clone())))
    }

    pub fn get(&self, id: &str) -> Result<&Run, ReplayError> {
        self.runs.get(id).ok_or_else(|| ReplayError::NotFound(id.into()))
    }

    /// The run is stored again at the next `save`.
    pub fn edit(&mut self, id: &str) -> Result<&mut Run, ReplayError> {
        let run = self.runs.get_mut(id).ok_or_else(|| ReplayError::NotFound(id.into()))?;
        self.changed.insert(id.into());
        Ok(run)
    }

    /// Newest first.
    pub fn views(&self) -> Vec<RunView> {
        let mut views: Vec<_> = self.runs.values().map(|run| run.view.clone()).collect();
        views.sort_by_key(|view| std::cmp::Reverse(view.log.first().map(|entry| entry.at)));
        views
    }

    pub fn active(&self) -> BTreeSet<String> {
        self.runs.values().filter(|run| run.is_active()).map(|run| run.view.id.clone()).collect()
    }

    pub fn awaits(&self, replay_id: &str) -> bool {
        split(replay_id).is_some_and(|(id, position)| self.runs.get(id).is_some_and(|run| run.awaits(position)))
    }

    pub fn on_outcome(&mut self, replay_id: &str, outcome: Outcome) {
        if let Some((id, position)) = split(replay_id)
            && let Ok(run) = self.edit(id)
        {
            run.on_outcome(position, outcome);
        }
    }

    /// Ends stale plans, and forgets the oldest finished runs.
    pub fn expire(&mut self, now: Time) {
        for run in self.runs.values_mut() {
            if run.view.state == RunState::Planned && now - run.view.changed_at() > PLAN_VALID_FOR {
                run.enter(RunState::Cancelled, None, Some("nobody approved it within a day".into()), now);
                self.changed.insert(run.view.id.clone());
            }
        }
        let finished = self.runs.values().filter(|run| run.view.state.is_final());
        if self.runs.len() > MAX_KEPT
            && let Some(id) = finished.min_by_key(|run| run.view.changed_at()).map(|run| run.view.id.clone())
        {
            self.runs.remove(&id);
            self.changed.insert(id);
        }
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for id in std::mem::take(&mut self.changed) {
            let run = self.runs.get(&id);
            match run {
                Some(run) => writes.put(Record::Replay, &id, run),
                None => writes.delete(Record::Replay, &id),
            }
            if run.is_none_or(|run| run.view.state.is_final()) {
                writes.delete_replay_items(&id);
            }
        }
    }
}

fn split(replay_id: &str) -> Option<(&str, u64)> {
    let (id, position) = replay_id.rsplit_once('-')?;
    Some((id, position.parse().ok()?))
}
