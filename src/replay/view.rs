//! A replay as the API, the command line and the page show it. The ledger stores the same JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Action, Plan, Request, RunQueue, Stage};
use crate::model::{CauseId, Name, Time};

/// One replay or dismissal: what was asked for, what was planned, and how far it has come.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Replay)]
pub struct RunView {
    pub id: String,
    /// The source of `queue`.
    pub source: Name,
    /// The dead letter queue. With several, it is the one that the run has reached.
    pub queue: Name,
    /// Every queue that it takes dead letters from, in the order in which they run.
    #[serde(default)]
    pub queues: Vec<RunQueue>,
    pub request: Request,
    /// The replay policy that asked for it. Null when a person did.
    #[serde(default)]
    pub policy: Option<PolicyOrigin>,
    pub state: RunState,
    /// How it ended. Null unless the state is `completed`.
    #[serde(default)]
    pub result: Option<RunResult>,
    /// Why it was refused, has halted or is held up.
    pub reason: Option<String>,
    pub plan: Option<Plan>,
    pub approved_by: Option<String>,
    pub progress: Progress,
    pub stages: Vec<Stage>,
    /// Each change of state, oldest first.
    pub log: Vec<StateChange>,
}

/// The replay policy that started a replay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PolicyOrigin {
    pub name: Name,
    /// The id of the incident whose dead letters it replays.
    pub incident: Option<String>,
}

/// Where a replay is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    /// dlqd is reading the queue.
    Planning,
    /// The plan waits for approval. Nothing has moved.
    Planned,
    Running,
    Paused,
    /// It stopped by itself, and can be resumed.
    Halted,
    /// It reached the end of its plan. `result` says how well that went.
    Completed,
    Cancelled,
    /// No safe plan could be made.
    Refused,
}

/// How a completed replay or dismissal ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunResult {
    /// Every planned dead letter that was still in the queue succeeded, or was dismissed.
    Succeeded,
    /// Some failed or had to stay in the queue, but not all.
    PartlyFailed,
    /// All failed or had to stay in the queue.
    Failed,
    /// None is known to have failed, but dlqd cannot confirm that all went well.
    Unconfirmed,
}

/// What has become of the dead letters in a plan so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Progress {
    /// Those that the broker confirmed as replayed or dismissed.
    pub sent: u64,
    pub succeeded: u64,
    pub failed: u64,
    /// Those that were sent, and whose outcome cannot be known.
    pub unknown: u64,
    /// Those for which dlqd cannot tell whether they were sent.
    pub unconfirmed: u64,
    /// Those that were not sent, by reason.
    pub skipped: BTreeMap<String, u64>,
    /// How many of the skipped ones are still in the queue. The others had already left it.
    pub left_in_queue: u64,
    /// What the failed replays died of, by the id of the cause, as far as dlqd saw it.
    pub died_of: BTreeMap<CauseId, FailureCause>,
}

/// A cause of which replayed dead letters died again.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FailureCause {
    pub title: String,
    pub count: u64,
}

/// One line of a replay's record.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Entry)]
pub struct StateChange {
    pub at: Time,
    pub state: RunState,
    /// Who asked for the change. Null when dlqd made it by itself.
    pub by: Option<String>,
    pub reason: Option<String>,
}

impl RunView {
    /// How many dead letters the plan holds.
    pub fn planned(&self) -> u64 {
        self.plan.as_ref().map_or(0, |plan| plan.count)
    }

    /// How many dead letters were replayed with success, or were dismissed.
    pub fn successes(&self) -> u64 {
        match self.request.action {
            Action::Replay => self.progress.succeeded,
            Action::Dismiss => self.progress.sent,
        }
    }

    /// How many dead letters were sent and have no outcome yet.
    pub fn awaiting_outcome(&self) -> u64 {
        self.progress.sent.saturating_sub(self.successes() + self.progress.failed + self.progress.unknown)
    }

    /// How many dead letters need nothing more from this run.
    pub fn settled(&self) -> u64 {
        self.progress.sent - self.awaiting_outcome() + self.progress.unconfirmed + self.progress.skipped_total()
    }

    pub fn approved_at(&self) -> Option<Time> {
        self.log.iter().find(|change| change.state == RunState::Running).map(|change| change.at)
    }

    pub fn changed_at(&self) -> Time {
        self.log.last().map_or(Time::EPOCH, |change| change.at)
    }

    /// The word that people see: the result of a completed run, and otherwise the state.
    pub fn status(&self) -> &'static str {
        self.result.map_or(self.state.as_str(), RunResult::as_str)
    }

    /// Sets `result` from the counts, if the run is completed.
    pub(super) fn conclude(&mut self) {
        if self.state != RunState::Completed {
            return;
        }
        let successes = self.successes();
        let failures = self.progress.failed + self.progress.left_in_queue;
        let doubts = self.progress.unknown + self.progress.unconfirmed;
        let result = if failures > 0 && successes + doubts == 0 {
            RunResult::Failed
        } else if failures > 0 {
            RunResult::PartlyFailed
        } else if doubts > 0 || successes == 0 {
            RunResult::Unconfirmed
        } else {
            RunResult::Succeeded
        };
        self.result = Some(result);
    }
}

impl Progress {
    pub fn skipped_total(&self) -> u64 {
        self.skipped.values().sum()
    }

    /// How many replays died of each cause, by its title.
    pub fn died_of_by_title(&self) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        for cause in self.died_of.values() {
            *counts.entry(cause.title.clone()).or_default() += cause.count;
        }
        counts
    }
}

impl RunState {
    /// Whether the state can never change again.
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

impl RunResult {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::PartlyFailed => "partly failed",
            Self::Failed => "failed",
            Self::Unconfirmed => "unconfirmed",
        }
    }
}
