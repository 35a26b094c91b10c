//! The state machine of one replay, from its plan to its end.
//!
//! The driver calls `poll` for the next step, carries it out, and reports back through the `on_` methods.
//! A dead letter is known here only by its position in the plan.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::plan::count_in;
use super::staging::{CurrentStage, StageVerdict};
use super::view::{Progress, StateChange};
use super::{Action, Plan, ReplayConfig, ReplayError, Request, RunState, RunView, Stage};
use crate::model::{CauseId, Name, Outcome, Span, Time};
use crate::sources::{Delivery, Pending};

/// How long a target queue may stay too long before the run halts. A shorter time would halt on every brief backlog.
const LONGEST_BACKLOG: Span = Span::from_mins(1);
/// How many dead letters one call dismisses. More would be faster, but leave more in doubt after a crash.
const DISMISS_CHUNK: u64 = 200;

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
    /// Read the queue, and report back with `on_planned`.
    Plan,
    /// Send the items at these positions, which are in order, and report back with `on_sent`.
    Send {
        positions: Vec<u64>,
        /// True when an earlier attempt may already have sent them.
        resent: bool,
    },
    /// Look for outcomes, and then ask again.
    Wait,
    Stop,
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
    pub(super) fn new(id: String, source: Name, queue: Name, request: Request, by: &str, now: Time) -> Self {
        let view = RunView {
            id,
            source,
            queue,
            request,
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
        run.enter(RunState::Planning, Some(by), None, now);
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

    pub fn on_planned(&mut self, plan: Plan, now: Time) {
        if self.view.state != RunState::Planning {
            return;
        }
        let is_empty = plan.count == 0;
        self.view.plan = Some(plan);
        if is_empty {
            self.enter(RunState::Refused, None, Some("there is nothing to send".into()), now);
        } else {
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

    /// The step of a running replay: first whatever is in doubt, and then new items as far as the stage allows.
    fn next_send(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> Step {
        self.view.reason = None;
        let in_doubt = self.positions(|item| item.receipt.is_none());
        if !in_doubt.is_empty() {
            return Step::Send { positions: in_doubt, resent: true };
        }
        let remaining = self.view.planned() - self.next;
        if remaining == 0 && self.in_flight.is_empty() {
            self.enter(RunState::Completed, None, None, now);
            return Step::Stop;
        }
        let count = match self.view.request.action {
            _ if remaining == 0 => 0,
            Action::Dismiss => remaining.min(DISMISS_CHUNK),
            Action::Replay => self.allowance(waiting, config, now),
        };
        if count == 0 {
            return Step::Wait;
        }
        let positions: Vec<u64> = (self.next..self.next + count).collect();
        self.next += count;
        for position in &positions {
            self.in_flight.insert(*position, InFlight { sent_at: now, receipt: None, cause: None });
        }
        Step::Send { positions, resent: false }
    }

    /// How many items may be sent now. It begins the next stage, or halts the run, where the outcomes call for that.
    fn allowance(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> u64 {
        let Some(stage) = self.view.stages.last().cloned() else {
            self.begin_stage(None, config);
            return 0;
        };
        if self.current_stage.has_halted_run {
            // A person resumed the run. After failures it starts over with a sample.
            // If outcomes were only unknown, that person has vouched for them.
            let passed = if stage.failed == 0 { Some(&stage) } else { None };
            self.begin_stage(passed, config);
            return 0;
        }
        let is_over = self.next == stage.end() && self.in_flight.range(stage.first..).next().is_none();
        match self.current_stage.judge(&stage, is_over, config) {
            StageVerdict::Passed => self.begin_stage(Some(&stage), config),
            StageVerdict::Halt(reason) => {
                self.current_stage.has_halted_run = true;
                self.enter(RunState::Halted, None, Some(reason), now);
            }
            StageVerdict::Undecided => {
                if self.next < stage.end() && self.target_has_room(waiting, config, now) {
                    return self.current_stage.take(stage.end() - self.next, stage.rate, now);
                }
            }
        }
        0
    }

    /// Holds the run while too many messages wait in a target queue, and halts it if that lasts.
    fn target_has_room(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> bool {
        let limit = config.max_waiting;
        let Some(waiting) = waiting.filter(|waiting| *waiting > limit) else {
            self.backed_up_since = None;
            return true;
        };
        let reason = Some(format!("the target queue has backed up: {waiting} wait, and the limit is {limit}"));
        let since = *self.backed_up_since.get_or_insert(now);
        if now - since >= LONGEST_BACKLOG {
            self.enter(RunState::Halted, None, reason, now);
        } else {
            self.view.reason = reason;
        }
        false
    }

    /// Begins the stage that follows `passed`, or a sample if there is none.
    fn begin_stage(&mut self, passed: Option<&Stage>, config: &ReplayConfig) {
        let stage = Stage::after(passed, self.next, self.view.planned() - self.next, config);
        // A stage that sent nothing is not worth showing.
        self.view.stages.pop_if(|previous| previous.sent == 0);
        self.view.stages.push(stage);
        self.current_stage = CurrentStage::default();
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
