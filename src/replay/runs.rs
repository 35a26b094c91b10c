//! The set of all replays. It applies the rules that concern more than one, and saves each change to the ledger.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Command, PlanOrder, Run, RunQueue, RunState, RunView};
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Cause, CauseId, Name, Outcome, Span, Time};

/// How long a plan can be approved. A longer time allows a slow approval, but the queue drifts from the plan.
const PLAN_VALID_FOR: Span = Span::from_days(1);
/// The most replays that have not ended. Each keeps its planned items in the ledger.
/// This limit and the next apply to people and to policies apart, so that policies cannot crowd people out.
const MAX_OPEN: usize = 20;
/// The most replays in the history. All of them are held in memory.
const MAX_KEPT: usize = 500;
/// The characters of a run's id. With no digit, masking never takes an id for a number. With no vowel, it spells no word.
const ID_LETTERS: &[u8] = b"bcdfghjkmnpqrstvwxz";
const ID_LENGTH: usize = 8;

/// Why a request about a replay was turned down.
#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("there is no replay {0}")]
    NotFound(String),
    #[error("replay {0} is {1}")]
    WrongState(String, &'static str),
    #[error("replay {id} is already running on {place}: wait for it, or pause or cancel it")]
    Busy { id: String, place: String },
    #[error("{MAX_OPEN} replays are open: cancel some first")]
    TooMany,
    #[error("these consumers would get the messages again: {0}. Accept each by name, or plan with another target")]
    ConsumersNotAccepted(String),
    #[error("replay is off for the source {0}: add ?replay=on to its URL, or set replay.allow in its config")]
    NotAllowed(Name),
    #[error("you may not send dead letters to {0:?}, because it is not among your queues")]
    TargetNotAllowed(String),
    #[error("dlqd has no way to reach a queue whose events are pushed to it")]
    Pushed,
    #[error("{0}")]
    Selection(String),
}

/// Every replay that dlqd remembers, by id.
#[derive(Default)]
pub struct Runs {
    runs: BTreeMap<String, Run>,
    /// The ids of the runs that the next `save` must store or delete.
    changed: BTreeSet<String>,
}

impl Runs {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let mut runs = BTreeMap::new();
        for mut run in ledger.records::<Run>(Record::Replay)? {
            // A run in ledger format 1 was stored without its result, and without a list of queues.
            run.view.conclude();
            run.view.fill_in_queues();
            runs.insert(run.view.id.clone(), run);
        }
        Ok(Self { runs, changed: BTreeSet::new() })
    }

    /// Adds a replay in the state `Planning`.
    pub fn start(&mut self, order: PlanOrder, now: Time) -> Result<RunView, ReplayError> {
        self.check_none_running(&order.queues)?;
        self.make_room(&order, now)?;
        let random_letter = |_| char::from(ID_LETTERS[fastrand::usize(..ID_LETTERS.len())]);
        let id: String = (0..ID_LENGTH).map(random_letter).collect();
        self.runs.insert(id.clone(), Run::new(id.clone(), order, now));
        Ok(self.edit(&id)?.view.clone())
    }

    /// Carries out a person's command. `accepted` names the other consumers that may get the messages again.
    pub fn command(
        &mut self,
        id: &str,
        command: Command,
        by: &str,
        accepted: &[String],
        now: Time,
    ) -> Result<RunView, ReplayError> {
        let view = &self.get(id)?.view;
        if matches!(command, Command::Approve | Command::Resume) && view.state != RunState::Running {
            self.check_none_running(&view.queues)?;
        }
        let run = self.edit(id)?;
        run.command(command, by, accepted, now)?;
        Ok(run.view.clone())
    }

    pub fn get(&self, id: &str) -> Result<&Run, ReplayError> {
        self.runs.get(id).ok_or_else(|| ReplayError::NotFound(id.into()))
    }

    /// Gives access to a run in order to change it. The next `save` stores it.
    pub fn edit(&mut self, id: &str) -> Result<&mut Run, ReplayError> {
        let run = self.runs.get_mut(id).ok_or_else(|| ReplayError::NotFound(id.into()))?;
        self.changed.insert(id.into());
        Ok(run)
    }

    /// Every replay, newest first.
    pub fn views(&self) -> Vec<RunView> {
        let mut views: Vec<_> = self.all().cloned().collect();
        views.sort_by_key(|view| Reverse(view.log.first().map(|change| change.at)));
        views
    }

    /// The ids of the runs that need a driver.
    pub fn active(&self) -> BTreeSet<String> {
        self.runs.values().filter(|run| run.is_active()).map(|run| run.view.id.clone()).collect()
    }

    /// Whether the replayed message with this id has no outcome yet.
    pub fn awaits(&self, replay_id: &str) -> bool {
        let Some((id, position)) = split_replay_id(replay_id) else { return false };
        self.runs.get(id).is_some_and(|run| run.awaits(position))
    }

    /// The cause that a replayed message had died of. It is known until `on_outcome` is called for that message.
    pub fn cause_of(&self, replay_id: &str) -> Option<&CauseId> {
        let (id, position) = split_replay_id(replay_id)?;
        self.runs.get(id)?.cause_of(position)
    }

    pub fn on_outcome(&mut self, replay_id: &str, outcome: Outcome) {
        if let Some((id, position)) = split_replay_id(replay_id)
            && let Ok(run) = self.edit(id)
        {
            run.on_outcome(position, outcome);
        }
    }

    /// Notes the cause of which a replayed message died again.
    pub fn on_failed_with(&mut self, replay_id: &str, cause: &Cause) {
        if let Some((id, _)) = split_replay_id(replay_id)
            && let Ok(run) = self.edit(id)
        {
            run.on_failed_with(cause);
        }
    }

    /// Follows a source to its new name in the config.
    pub fn rename_source(&mut self, old: &Name, new: &Name) {
        for (id, run) in &mut self.runs {
            run.view.rename_source(old, new);
            self.changed.insert(id.clone());
        }
    }

    /// Cancels plans that nobody approved in time, and forgets the oldest ended run if there are too many.
    pub fn expire(&mut self, now: Time) {
        for run in self.runs.values_mut() {
            if run.view.state == RunState::Planned && now - run.view.changed_at() > PLAN_VALID_FOR {
                run.enter(RunState::Cancelled, None, Some("nobody approved it within a day".into()), now);
                self.changed.insert(run.view.id.clone());
            }
        }
        for is_of_policy in [false, true] {
            if self.of_kind(is_of_policy).count() > MAX_KEPT
                && let Some(id) = self.oldest_ended(is_of_policy)
            {
                self.runs.remove(&id);
                self.changed.insert(id);
            }
        }
    }

    /// Queues every changed run for the next commit. An ended run no longer needs its planned items.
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

    /// Every replay, in no useful order.
    pub fn all(&self) -> impl Iterator<Item = &RunView> {
        self.runs.values().map(|run| &run.view)
    }

    /// Either the replays that policies started, or those that people started.
    fn of_kind(&self, is_of_policy: bool) -> impl Iterator<Item = &RunView> {
        self.all().filter(move |run| run.policy.is_some() == is_of_policy)
    }

    /// The id of the run of one kind that ended first.
    fn oldest_ended(&self, is_of_policy: bool) -> Option<String> {
        let ended = self.of_kind(is_of_policy).filter(|run| run.state.is_final());
        ended.min_by_key(|run| run.changed_at()).map(|run| run.id.clone())
    }

    fn check_none_running(&self, queues: &[RunQueue]) -> Result<(), ReplayError> {
        for running in self.all().filter(|run| run.state == RunState::Running) {
            if let Some(shared) = queues.iter().find(|it| running.covers(&it.source, &it.queue)) {
                return Err(ReplayError::Busy { id: running.id.clone(), place: shared.place() });
            }
        }
        Ok(())
    }

    /// Makes room for a new replay. Only a plan that nobody approved may give way, or a policy's halted run.
    /// A team's limit counts only its own replays, so that it can neither cancel nor crowd out another team's.
    fn make_room(&mut self, order: &PlanOrder, now: Time) -> Result<(), ReplayError> {
        let is_of_policy = order.policy.is_some();
        let own = self.of_kind(is_of_policy).filter(|run| order.allowed.contains(&run.named_queues()));
        let open: Vec<&RunView> = own.filter(|run| !run.state.is_final()).collect();
        if open.len() < MAX_OPEN {
            return Ok(());
        }
        let gives_way = |state| state == RunState::Planned || (is_of_policy && state == RunState::Halted);
        let oldest = open.iter().filter(|run| gives_way(run.state)).min_by_key(|run| run.changed_at());
        let id = oldest.ok_or(ReplayError::TooMany)?.id.clone();
        self.edit(&id)?.enter(RunState::Cancelled, None, Some("newer plans took its place".into()), now);
        Ok(())
    }
}

/// Takes apart what `Run::replay_id` made: the run's id and the item's position.
fn split_replay_id(replay_id: &str) -> Option<(&str, u64)> {
    let (id, position) = replay_id.rsplit_once('-')?;
    Some((id, position.parse().ok()?))
}
