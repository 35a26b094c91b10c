//! Chooses the dead letters of a replay. The set is frozen: a dead letter that arrives later is not added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ReplayConfig;
use super::items::{PlannedItem, PlannedItems};
use crate::intake::Intake;
use crate::model::spelling::counted;
use crate::model::{CauseId, Death, Globs, Name, OTHER, Time};
use crate::sources::{Candidate, Selector, Survey};

/// The most dead letters in one plan. A larger plan would need more memory and ledger space.
const MAX_ITEMS: u64 = 200_000;
/// The most rows in each table of a plan. The rest are added up as `other`, so that the plan stays readable.
const MAX_ROWS: usize = 20;

const REPLAY_WARNINGS: [&str; 2] = [
    "Handlers must be idempotent: a job that failed halfway repeats what it had done.",
    "Old events may overwrite newer ones, since they arrive after everything that was published meanwhile.",
];
const DISMISS_WARNING: &str = "Dismissed dead letters never run, and dlqd cannot bring them back.";

/// What to do with the dead letters of a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    #[default]
    Replay,
    /// Take the dead letters out of the queue for good, without running them.
    Dismiss,
}

/// A request for a plan. A dead letter is selected when it matches every filter that is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = ReplayRequest)]
pub struct Request {
    pub action: Action,
    /// The source of the queue. It is needed only when several sources have the queue.
    pub source: Option<Name>,
    /// The dead letter queue. It is needed unless the causes occur in one queue only.
    pub queue: Option<Name>,
    pub job_type: Globs,
    pub causes: Vec<CauseId>,
    /// Selects those that died at or after this time.
    pub since: Option<Time>,
    /// Selects those that died before this time.
    pub until: Option<Time>,
    /// The most dead letters to take.
    pub limit: Option<u64>,
    /// The queue or topic to send them to, in place of the one that they came from.
    pub target: Option<String>,
    /// Also takes parked dead letters, which dlqd has already replayed `max_replays` times.
    pub include_parked: bool,
}

/// A summary of the chosen dead letters, for the person who approves them.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Plan {
    /// How many dead letters the plan holds.
    pub count: u64,
    /// How many go to each queue or topic.
    pub targets: BTreeMap<String, u64>,
    /// How many there are of each job type.
    pub job_types: BTreeMap<String, u64>,
    /// How many there are of each cause, by its title.
    pub causes: BTreeMap<String, u64>,
    /// Those that match the request but are left out, by reason.
    pub skipped: BTreeMap<String, u64>,
    /// How many of the skipped ones are parked. A request with `include_parked` takes them.
    #[serde(default)]
    pub parked: u64,
    /// How many in the queue do not match the request.
    pub unselected: u64,
    /// True when success cannot be observed, and is inferred from a message not coming back.
    pub inferred: bool,
    /// Consumers, such as Kafka groups, that did not fail but would get the messages again. Approval must name each.
    #[serde(rename = "other_groups")]
    pub other_consumers: Vec<String>,
    pub warnings: Vec<String>,
}

/// Builds a plan. A source shows it each dead letter in the queue, and then `finish` gives the result.
pub struct Planner {
    request: Request,
    max_replays: u32,
    /// Masks and classifies each candidate, so that it can be compared with the request.
    intake: Intake,
    plan: Plan,
    items: PlannedItems,
}

impl Planner {
    pub fn new(request: Request, config: &ReplayConfig, intake: Intake) -> Self {
        Self { request, max_replays: config.max_replays, intake, plan: Plan::default(), items: PlannedItems::default() }
    }

    /// Returns the summary and the chosen dead letters, in the order in which to send them.
    pub fn finish(mut self, survey: Survey) -> (Plan, PlannedItems) {
        match self.request.action {
            Action::Dismiss => self.plan.warnings.push(DISMISS_WARNING.into()),
            Action::Replay => {
                self.plan.warnings.extend(REPLAY_WARNINGS.map(String::from));
                self.plan.warnings.extend(survey.notes);
                self.plan.inferred = survey.inferred;
                self.plan.other_consumers = survey.other_consumers;
            }
        }
        (self.plan, self.items)
    }

    /// Counts the candidate as skipped and returns true, if it must be left out although it matches.
    fn skip(&mut self, candidate: &Candidate<'_>) -> bool {
        let is_replay = self.request.action == Action::Replay;
        let is_parked = candidate.replays >= self.max_replays && !self.request.include_parked;
        let limit = self.request.limit.unwrap_or(MAX_ITEMS).min(MAX_ITEMS);
        let reason = if is_replay && let Some(obstacle) = candidate.obstacle {
            obstacle.to_owned()
        } else if is_replay && is_parked {
            self.plan.parked += 1;
            format!("parked after {}", counted(self.max_replays.into(), "replay"))
        } else if self.plan.count >= limit {
            format!("beyond the limit of {limit}")
        } else {
            return false;
        };
        count_in(&mut self.plan.skipped, &reason);
        true
    }

    fn take(&mut self, candidate: &Candidate<'_>, death: Death) {
        self.plan.count += 1;
        if self.request.action == Action::Replay {
            // No target is folded into `other`, because the run watches the length of each.
            *self.plan.targets.entry(candidate.target.into()).or_default() += 1;
        }
        count_in(&mut self.plan.job_types, &death.job_type);
        count_in(&mut self.plan.causes, &death.cause.title);
        let cause = Some(death.cause.id.clone());
        self.items.push(PlannedItem { locator: candidate.locator.into(), job_type: death.job_type, cause });
    }
}

impl Selector for Planner {
    fn consider(&mut self, candidate: &Candidate<'_>) -> bool {
        let death = self.intake.death(candidate.letter);
        if !self.request.selects(&death, candidate.letter.at) {
            self.plan.unselected += 1;
            return false;
        }
        if self.skip(candidate) {
            return false;
        }
        self.take(candidate, death);
        true
    }

    fn needs_contents(&self) -> bool {
        let Request { job_type, causes, since, until, .. } = &self.request;
        !job_type.is_empty() || !causes.is_empty() || since.is_some() || until.is_some()
    }
}

impl Request {
    fn selects(&self, death: &Death, died_at: Time) -> bool {
        self.job_type.admits(&death.job_type)
            && (self.causes.is_empty() || self.causes.contains(&death.cause.id))
            && self.since.is_none_or(|since| died_at >= since)
            && self.until.is_none_or(|until| died_at < until)
    }
}

/// Adds one to the row `name` of a table, or to the row `other` if the table is full.
pub(super) fn count_in(rows: &mut BTreeMap<String, u64>, name: &str) {
    if let Some(count) = rows.get_mut(name) {
        *count += 1;
        return;
    }
    let name = if rows.len() < MAX_ROWS { name } else { OTHER };
    *rows.entry(name.into()).or_default() += 1;
}
