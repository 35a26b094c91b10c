//! The state machine of one replay, from its plan to its end.
//!
//! The driver calls `poll` for the next step, carries it out, and reports back through the `on_` methods.
//! A dead letter is known here only by its position in the plan.

mod pacing;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::plan::{MAX_ROWS, count_in};
use super::staging::CurrentStage;
use super::view::{FailureCause, Progress, StateChange};
use super::{Action, Plan, PolicyOrigin, ReplayConfig, ReplayError, Request, RunQueue, RunState, RunView, Stage};
use crate::model::{Cause, CauseId, Name, Outcome, QueuePatterns, Time};
use crate::sources::{Delivery, Pending};

/// What a person can ask of a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Approve,
    Pause,
    Resume,
    Cancel,
}

/// What the driver should do next.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Read the queues, and report back with `on_planned`.
    Plan,
    /// Send the items at these positions, which are in order, and report back with `on_sent`.
    Send {
        positions: Vec<u64>,
        /// True when an earlier attempt may already have sent them.
        resent: bool,
    },
    /// Look for outcomes, and then ask again.
    Wait,
    /// Let go of the queue. If the run is still active, it goes on with its next queue.
    Stop,
}

/// What a new replay is to plan, and for whom.
pub struct PlanOrder {
    /// The queues to read. There is at least one.
    pub queues: Vec<RunQueue>,
    pub request: Request,
    pub by: String,
    /// The queues that whoever asks may change.
    pub allowed: QueuePatterns,
    pub policy: Option<PolicyOrigin>,
}

/// One replay. The ledger stores it as JSON after each change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub view: RunView,
    /// The position of the first item that has not been handed to the driver.
    next: u64,
    /// The items that were handed to the driver and have no outcome yet, by position.
    #[serde(rename = "flights")]
    in_flight: BTreeMap<u64, InFlight>,
    #[serde(rename = "staging")]
    current_stage: CurrentStage,
    /// Since when more than `max_waiting` messages have waited in a target queue.
    backed_up_since: Option<Time>,
}

/// An item on its way. It is stored before the broker is called, so that a crash cannot forget it.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct InFlight {
    sent_at: Time,
    /// The source's receipt and the item's job type. Without them the item is in doubt, and is offered again.
    receipt: Option<(String, Name)>,
    /// The cause that the item first died of, to which its outcome is credited.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<CauseId>,
}

/// A sent item that waits for its outcome.
pub struct PendingReplay {
    pub item: Pending,
    pub job_type: Name,
}

impl Run {
    pub(super) fn new(id: String, order: PlanOrder, now: Time) -> Self {
        let PlanOrder { queues, request, by, policy, .. } = order;
        let RunQueue { source, queue, .. } = queues.first().cloned().unwrap_or_default();
        let view = RunView {
            id,
            source,
            queue,
            queues,
            request,
            policy,
            state: RunState::Planning,
            result: None,
            reason: None,
            plan: None,
            approved_by: None,
            progress: Progress::default(),
            stages: Vec::new(),
            log: Vec::new(),
        };
        let current_stage = CurrentStage::default();
        let mut run = Self { view, next: 0, in_flight: BTreeMap::new(), current_stage, backed_up_since: None };
        run.enter(RunState::Planning, Some(&by), None, now);
        run
    }

    /// The id that a replayed message carries, by which its outcome finds its way back.
    pub fn replay_id(run: &str, position: u64) -> String {
        format!("{run}-{position}")
    }

    /// Whether a driver has anything to do.
    pub fn is_active(&self) -> bool {
        match self.view.state {
            RunState::Planning | RunState::Running => true,
            RunState::Cancelled => !self.in_flight.is_empty(),
            _ => self.in_flight.values().any(|item| item.receipt.is_some()),
        }
    }

    /// Decides the next step. Call it only when no `Send` is being carried out.
    /// `waiting` is the number of messages in the longest target queue, where that is known.
    pub fn poll(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> Step {
        let is_overdue = |item: &InFlight| item.receipt.is_some() && now - item.sent_at > config.outcome_timeout;
        for position in self.positions(is_overdue) {
            self.on_outcome(position, Outcome::Unknown);
        }
        match self.view.state {
            RunState::Planning => return Step::Plan,
            RunState::Running => return self.next_send(waiting, config, now),
            // Nothing will offer these again, so dlqd will never learn whether they were sent.
            RunState::Cancelled => self.view.progress.unconfirmed += self.forget_items_in_doubt(),
            _ => {}
        }
        if self.is_active() { Step::Wait } else { Step::Stop }
    }

    /// Takes in the finished plan. `queues` are those from which it has taken dead letters.
    pub fn on_planned(&mut self, plan: Plan, queues: Vec<RunQueue>, now: Time) {
        if self.view.state != RunState::Planning {
            return;
        }
        let is_empty = plan.count == 0;
        self.view.plan = Some(plan);
        if is_empty {
            self.enter(RunState::Refused, None, Some("there is nothing to send".into()), now);
        } else {
            self.view.queues = queues;
            self.view.move_to_queue_at(0);
            self.enter(RunState::Planned, None, None, now);
        }
    }

    /// The broker cannot be reached for now. The driver will try again.
    pub fn on_unavailable(&mut self, reason: String, now: Time) {
        if self.view.state == RunState::Running {
            self.view.reason = Some(reason);
        } else {
            self.on_refused(reason, now);
        }
    }

    /// The broker refused, so trying again would not help.
    pub fn on_refused(&mut self, reason: String, now: Time) {
        match self.view.state {
            RunState::Planning => self.enter(RunState::Refused, None, Some(reason), now),
            RunState::Running => self.enter(RunState::Halted, None, Some(reason), now),
            _ => {}
        }
    }

    /// Notes an item's cause. Call it before the item is sent, because a quick worker's outcome may come at once.
    pub fn set_cause(&mut self, position: u64, cause: Option<CauseId>) {
        if let Some(item) = self.in_flight.get_mut(&position) {
            item.cause = cause;
        }
    }

    /// Records what became of one item of a `Send`.
    pub fn on_sent(&mut self, position: u64, job_type: Name, delivery: Delivery, now: Time) {
        // A quick worker's outcome may have come first, and has then counted the item.
        let Some(item) = self.in_flight.remove(&position) else { return };
        let progress = &mut self.view.progress;
        match delivery {
            Delivery::Skipped { reason } => count_in(&mut progress.skipped, &reason),
            Delivery::Left { reason } => {
                count_in(&mut progress.skipped, &reason);
                progress.left_in_queue += 1;
            }
            Delivery::Unconfirmed => progress.unconfirmed += 1,
            Delivery::Done { receipt } => {
                self.count_sent(position);
                if self.view.request.action == Action::Replay {
                    let receipt = Some((receipt, job_type));
                    self.in_flight.insert(position, InFlight { sent_at: now, receipt, cause: item.cause });
                }
            }
        }
    }

    /// Takes back the last items of a `Send`, which the source did not touch.
    pub fn on_not_tried(&mut self, positions: &[u64]) {
        for position in positions {
            self.in_flight.remove(position);
            self.next = self.next.min(*position);
        }
    }

    /// The sent items that wait for an outcome.
    pub fn pending(&self) -> impl Iterator<Item = PendingReplay> {
        self.in_flight.iter().filter_map(|(position, item)| {
            let (receipt, job_type) = item.receipt.clone()?;
            let replay_id = Self::replay_id(&self.view.id, *position);
            Some(PendingReplay { item: Pending { replay_id, receipt, sent_at: item.sent_at }, job_type })
        })
    }

    /// Carries out a person's command. `accepted` names the other consumers that may get the messages again.
    pub(super) fn command(
        &mut self,
        command: Command,
        by: &str,
        accepted: &[String],
        now: Time,
    ) -> Result<(), ReplayError> {
        let state = match (command, self.view.state) {
            (Command::Approve, RunState::Planned) => {
                self.check_accepted(accepted)?;
                self.view.approved_by = Some(by.into());
                RunState::Running
            }
            (Command::Pause, RunState::Running) => RunState::Paused,
            (Command::Resume, RunState::Paused | RunState::Halted) => RunState::Running,
            (Command::Cancel, RunState::Halted) => {
                // The broker refused these items, so they are known not to have been sent.
                self.forget_items_in_doubt();
                RunState::Cancelled
            }
            (Command::Cancel, state) if !state.is_final() => RunState::Cancelled,
            (_, state) => return Err(ReplayError::WrongState(self.view.id.clone(), state.as_str())),
        };
        let note = (!accepted.is_empty()).then(|| format!("accepted that {} get them again", accepted.join(", ")));
        self.enter(state, Some(by), note, now);
        // The note belongs in the log only. `reason` is for what stops a run.
        self.view.reason = None;
        self.backed_up_since = None;
        Ok(())
    }

    pub(super) fn on_outcome(&mut self, position: u64, outcome: Outcome) {
        let Some(item) = self.in_flight.remove(&position) else { return };
        if item.receipt.is_none() {
            self.count_sent(position);
        }
        match outcome {
            Outcome::Succeeded => self.view.progress.succeeded += 1,
            Outcome::Failed => self.view.progress.failed += 1,
            Outcome::Unknown => self.view.progress.unknown += 1,
        }
        if let Some(stage) = self.stage_of(position) {
            stage.count(outcome);
        }
        let is_in_current_stage = self.view.stages.last().is_some_and(|stage| position >= stage.first);
        if is_in_current_stage && outcome == Outcome::Failed {
            self.current_stage.on_failure(position);
        }
    }

    /// Counts the cause of which a replayed item died again.
    pub(super) fn on_failed_with(&mut self, cause: &Cause) {
        let died_of = &mut self.view.progress.died_of;
        if died_of.len() < MAX_ROWS || died_of.contains_key(&cause.id) {
            let unseen = || FailureCause { title: cause.title.clone(), count: 0 };
            died_of.entry(cause.id.clone()).or_insert_with(unseen).count += 1;
        }
    }

    /// The cause of an item that has no outcome yet.
    pub(super) fn cause_of(&self, position: u64) -> Option<&CauseId> {
        self.in_flight.get(&position)?.cause.as_ref()
    }

    /// Whether the item at this position has no outcome yet.
    pub(super) fn awaits(&self, position: u64) -> bool {
        self.in_flight.contains_key(&position)
    }

    /// Changes the state, and writes the change to the run's record and to the log.
    pub(super) fn enter(&mut self, state: RunState, by: Option<&str>, reason: Option<String>, now: Time) {
        self.view.state = state;
        self.view.reason = reason.clone();
        self.view.conclude();
        let who = by.map(|by| format!(" by {by:?}")).unwrap_or_default();
        let why = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        tracing::info!("replay {}: {}{who}{why}", self.view.id, self.view.status());
        self.view.log.push(StateChange { at: now, state, by: by.map(Into::into), reason });
    }

    fn check_accepted(&self, accepted: &[String]) -> Result<(), ReplayError> {
        let consumers = self.view.plan.iter().flat_map(|plan| &plan.other_consumers);
        let missing: Vec<_> = consumers.filter(|consumer| !accepted.contains(consumer)).cloned().collect();
        if missing.is_empty() { Ok(()) } else { Err(ReplayError::ConsumersNotAccepted(missing.join(", "))) }
    }

    fn count_sent(&mut self, position: u64) {
        self.view.progress.sent += 1;
        if let Some(stage) = self.stage_of(position) {
            stage.sent += 1;
        }
    }

    fn stage_of(&mut self, position: u64) -> Option<&mut Stage> {
        self.view.stages.iter_mut().rfind(|stage| stage.first <= position)
    }

    /// The positions of the items in flight that pass `test`.
    fn positions(&self, test: impl Fn(&InFlight) -> bool) -> Vec<u64> {
        self.in_flight.iter().filter(|(_, item)| test(item)).map(|(position, _)| *position).collect()
    }

    /// Drops the items that have no receipt, and returns how many there were.
    fn forget_items_in_doubt(&mut self) -> u64 {
        self.in_flight.extract_if(.., |_, item| item.receipt.is_none()).count() as u64
    }
}
