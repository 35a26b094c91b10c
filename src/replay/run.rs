//! One replay, from its plan to its end.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::staging::{Staging, Verdict};
use super::{Action, Plan, ReplayConfig, ReplayError, Request, Stage, plan};
use crate::model::{Name, Outcome, Span, Time};
use crate::sources::{Delivery, Pending};

const BACKED_UP_FOR: Span = Span::from_mins(1);
const DISMISS_CHUNK: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Planning,
    /// Awaits approval. Nothing has moved.
    Planned,
    Running,
    Paused,
    /// Stopped itself. It can be resumed.
    Halted,
    Completed,
    Cancelled,
    /// No safe plan could be made.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Approve,
    Pause,
    Resume,
    Cancel,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Replay)]
pub struct RunView {
    pub id: String,
    pub source: Name,
    pub queue: Name,
    pub request: Request,
    pub state: RunState,
    /// Why it was refused, has halted or is held up.
    pub reason: Option<String>,
    pub plan: Option<Plan>,
    pub approved_by: Option<String>,
    pub progress: Progress,
    pub stages: Vec<Stage>,
    /// Who did what, oldest first.
    pub log: Vec<Entry>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    /// Replayed or dismissed.
    pub sent: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub unknown: u64,
    /// Planned, but no longer there to send, by reason.
    pub skipped: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub at: Time,
    pub state: RunState,
    /// Null when dlqd did it by itself.
    pub by: Option<String>,
    pub reason: Option<String>,
}

/// What the driver should do next.
#[derive(Debug, PartialEq)]
pub enum Step {
    Plan,
    /// Send the items at these positions, which are in order, and report back with `on_sent`.
    Send {
        positions: Vec<u64>,
        resent: bool,
    },
    /// Look for outcomes, then ask again.
    Wait,
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub view: RunView,
    /// The position of the first item that has not been handed to the driver.
    next: u64,
    /// Items with no outcome yet.
    flights: BTreeMap<u64, Flight>,
    staging: Staging,
    backed_up_since: Option<Time>,
}

/// Stored before the broker is called, so after a crash one with no receipt is in doubt, and is offered again.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Flight {
    sent_at: Time,
    receipt: Option<(String, Name)>,
}

impl RunState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Cancelled | Self::Refused)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Planning => "planning",
            Self::Planned => "planned",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Halted => "halted",
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Refused => "refused",
        }
    }
}

impl RunView {
    pub fn planned(&self) -> u64 {
        self.plan.as_ref().map_or(0, |plan| plan.count)
    }

    /// Items that need nothing more.
    pub fn settled(&self) -> u64 {
        let Progress { sent, succeeded, failed, unknown, skipped } = &self.progress;
        skipped.values().sum::<u64>()
            + if self.request.action == Action::Dismiss { *sent } else { succeeded + failed + unknown }
    }

    pub fn changed_at(&self) -> Time {
        self.log.last().map_or(Time::EPOCH, |entry| entry.at)
    }
}

impl Run {
    pub(super) fn new(id: String, source: Name, queue: Name, request: Request, by: &str, now: Time) -> Self {
        let (reason, plan, approved_by, progress, stages, log) = Default::default();
        let view = RunView {
            id,
            source,
            queue,
            request,
            state: RunState::Planning,
            reason,
            plan,
            approved_by,
            progress,
            stages,
            log,
        };
        let mut run =
            Self { view, next: 0, flights: BTreeMap::new(), staging: Staging::default(), backed_up_since: None };
        run.enter(RunState::Planning, Some(by), None, now);
        run
    }

    pub fn replay_id(run: &str, position: u64) -> String {
        format!("{run}-{position}")
    }

    pub fn on_planned(&mut self, plan: Plan, now: Time) {
        if self.view.state == RunState::Planning {
            let (state, reason) = if plan.count > 0 {
                (RunState::Planned, None)
            } else {
                (RunState::Refused, Some("there is nothing to send".into()))
            };
            self.view.plan = Some(plan);
            self.enter(state, None, reason, now);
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

    pub(super) fn command(
        &mut self,
        command: Command,
        by: &str,
        accepted_groups: &[String],
        now: Time,
    ) -> Result<(), ReplayError> {
        let state = match (command, self.view.state) {
            (Command::Approve, RunState::Planned) => {
                let groups = self.view.plan.iter().flat_map(|plan| &plan.other_groups);
                let unaccepted: Vec<_> = groups.filter(|group| !accepted_groups.contains(group)).cloned().collect();
                if !unaccepted.is_empty() {
                    return Err(ReplayError::GroupsNotAccepted(unaccepted.join(", ")));
                }
                self.view.approved_by = Some(by.into());
                RunState::Running
            }
            (Command::Pause, RunState::Running) => RunState::Paused,
            (Command::Resume, RunState::Paused | RunState::Halted) => RunState::Running,
            (Command::Cancel, state) if !state.is_final() => RunState::Cancelled,
            (_, state) => return Err(ReplayError::WrongState(self.view.id.clone(), state.as_str())),
        };
        let accepted = (!accepted_groups.is_empty())
            .then(|| format!("accepted that {} get them again", accepted_groups.join(", ")));
        self.enter(state, Some(by), accepted, now);
        self.view.reason = None;
        self.backed_up_since = None;
        Ok(())
    }

    /// Whether a driver has anything to do.
    pub fn is_active(&self) -> bool {
        matches!(self.view.state, RunState::Planning | RunState::Running)
            || self.flights.values().any(|flight| flight.receipt.is_some())
    }

    /// Call it only when no `Send` is outstanding. `waiting` is the longest line in a target queue.
    pub fn poll(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> Step {
        let overdue = |flight: &Flight| flight.receipt.is_some() && now - flight.sent_at > config.outcome_timeout;
        for position in
            self.flights.iter().filter(|(_, flight)| overdue(flight)).map(|(position, _)| *position).collect::<Vec<_>>()
        {
            self.on_outcome(position, Outcome::Unknown);
        }
        match self.view.state {
            RunState::Planning => return Step::Plan,
            RunState::Running => self.view.reason = None,
            _ => return if self.is_active() { Step::Wait } else { Step::Stop },
        }
        let in_doubt: Vec<u64> =
            self.flights.iter().filter(|(_, flight)| flight.receipt.is_none()).map(|(position, _)| *position).collect();
        if !in_doubt.is_empty() {
            return Step::Send { positions: in_doubt, resent: true };
        }
        let left = self.view.planned() - self.next;
        if left == 0 && self.flights.is_empty() {
            self.enter(RunState::Completed, None, None, now);
            return Step::Stop;
        }
        let count = match self.view.request.action {
            Action::Dismiss => left.min(DISMISS_CHUNK),
            Action::Replay if left == 0 => 0,
            Action::Replay => self.allowance(waiting, config, now),
        };
        let positions: Vec<u64> = (self.next..self.next + count).collect();
        self.next += count;
        self.flights.extend(positions.iter().map(|position| (*position, Flight { sent_at: now, receipt: None })));
        if positions.is_empty() { Step::Wait } else { Step::Send { positions, resent: false } }
    }

    pub fn on_sent(&mut self, position: u64, job_type: Name, delivery: Delivery, now: Time) {
        // Its outcome may have come first.
        if self.flights.remove(&position).is_none() {
            return;
        }
        match delivery {
            Delivery::Unconfirmed => {
                self.flights.insert(position, Flight { sent_at: now, receipt: None });
                self.on_outcome(position, Outcome::Unknown);
            }
            Delivery::Skipped { reason } | Delivery::Left { reason } => {
                plan::count(&mut self.view.progress.skipped, &reason)
            }
            Delivery::Done { receipt } => {
                self.count_sent(position);
                if self.view.request.action == Action::Replay {
                    self.flights.insert(position, Flight { sent_at: now, receipt: Some((receipt, job_type)) });
                }
            }
        }
    }

    /// Takes back the end of the latest `Send`, which the replayer did not touch.
    pub fn on_not_tried(&mut self, positions: &[u64]) {
        for position in positions {
            self.flights.remove(position);
            self.next = self.next.min(*position);
        }
    }

    pub(super) fn on_outcome(&mut self, position: u64, outcome: Outcome) {
        let Some(flight) = self.flights.remove(&position) else { return };
        if flight.receipt.is_none() {
            self.count_sent(position);
        }
        let progress = &mut self.view.progress;
        *match outcome {
            Outcome::Succeeded => &mut progress.succeeded,
            Outcome::Failed => &mut progress.failed,
            Outcome::Unknown => &mut progress.unknown,
        } += 1;
        let is_current = self.view.stages.last().is_some_and(|stage| position >= stage.first);
        if let Some(stage) = stage_of(&mut self.view.stages, position) {
            stage.count(outcome);
        }
        if is_current && outcome == Outcome::Failed {
            self.staging.on_failure(position);
        }
    }

    /// Sent items that await an outcome, each with its job type.
    pub fn pending(&self) -> impl Iterator<Item = (Pending, Name)> {
        self.flights.iter().filter_map(|(position, flight)| {
            let (receipt, job_type) = flight.receipt.clone()?;
            Some((
                Pending { replay_id: Self::replay_id(&self.view.id, *position), receipt, sent_at: flight.sent_at },
                job_type,
            ))
        })
    }

    pub(super) fn awaits(&self, position: u64) -> bool {
        self.flights.contains_key(&position)
    }

    pub(super) fn enter(&mut self, state: RunState, by: Option<&str>, reason: Option<String>, now: Time) {
        let who = by.map(|by| format!(" by {by:?}"));
        let why = reason.as_ref().map(|reason| format!(": {reason}"));
        tracing::info!(
            "replay {} is {}{}{}",
            self.view.id,
            state.as_str(),
            who.unwrap_or_default(),
            why.unwrap_or_default()
        );
        self.view.state = state;
        self.view.reason = reason.clone();
        self.view.log.push(Entry { at: now, state, by: by.map(Into::into), reason });
    }

    /// How many may be sent now. It begins the next stage, or halts the run, where outcomes call for that.
    fn allowance(&mut self, waiting: Option<u64>, config: &ReplayConfig, now: Time) -> u64 {
        let verdict = match self.view.stages.last() {
            // Where outcomes were only unknown, whoever resumed has vouched for them.
            Some(stage) if self.staging.is_judged => return self.begin_stage(stage.failed == 0, config),
            Some(stage) => {
                let is_over = self.next == stage.end() && self.flights.range(stage.first..).next().is_none();
                self.staging.judge(stage, is_over, config)
            }
            None => Verdict::Passed,
        };
        match verdict {
            Verdict::Passed => return self.begin_stage(true, config),
            Verdict::Halt(reason) => {
                self.staging.is_judged = true;
                self.enter(RunState::Halted, None, Some(reason), now);
                return 0;
            }
            Verdict::GoOn => {}
        }
        let Some(stage) = self.view.stages.last().filter(|stage| self.next < stage.end()) else { return 0 };
        if let Some(waiting) = waiting.filter(|waiting| *waiting > config.max_waiting) {
            let reason = Some(format!(
                "the target queue has backed up: {waiting} wait, and the limit is {}",
                config.max_waiting
            ));
            if now - *self.backed_up_since.get_or_insert(now) >= BACKED_UP_FOR {
                self.enter(RunState::Halted, None, reason, now);
            } else {
                self.view.reason = reason;
            }
            return 0;
        }
        self.backed_up_since = None;
        self.staging.take(stage.end() - self.next, stage.rate, now)
    }

    /// After failures the run starts over with a sample. Nothing is sent before the next poll.
    fn begin_stage(&mut self, grow: bool, config: &ReplayConfig) -> u64 {
        let previous = self.view.stages.last().filter(|_| grow);
        let stage = Stage::after(previous, self.next, self.view.planned() - self.next, config);
        self.view.stages.pop_if(|previous| previous.sent == 0);
        self.view.stages.push(stage);
        self.staging = Staging::default();
        0
    }

    fn count_sent(&mut self, position: u64) {
        self.view.progress.sent += 1;
        stage_of(&mut self.view.stages, position).into_iter().for_each(|stage| stage.sent += 1);
    }
}

fn stage_of(stages: &mut [Stage], position: u64) -> Option<&mut Stage> {
    stages.iter_mut().rfind(|stage| stage.first <= position)
}
