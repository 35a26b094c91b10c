//! Choosing the frozen set of a replay.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ReplayConfig;
use crate::intake::Intake;
use crate::model::{CauseId, Globs, Name, OTHER, Time};
use crate::sources::{Candidate, Selector, Survey};

/// Bounds the memory and the ledger space of one plan. Another plan takes the rest.
const MAX_ITEMS: u64 = 200_000;
const MAX_ROWS: usize = 20;
const WARNINGS: [&str; 2] = [
    "Handlers must be idempotent: a job that failed halfway repeats what it had done.",
    "Old events may overwrite newer ones, since they arrive after everything that was published meanwhile.",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    #[default]
    Replay,
    /// Take the dead letters out of the queue for good, without running them.
    Dismiss,
}

/// A dead letter must match everything that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = ReplayRequest)]
pub struct Request {
    pub action: Action,
    /// Needed only when several sources have the queue.
    pub source: Option<Name>,
    /// Needed unless the causes occur in one queue only.
    pub queue: Option<Name>,
    pub job_type: Globs,
    pub causes: Vec<CauseId>,
    /// Died at or after this time.
    pub since: Option<Time>,
    /// Died before this time.
    pub until: Option<Time>,
    /// Take no more than this many.
    pub limit: Option<u64>,
    /// Send them here, and not where they came from.
    pub target: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Plan {
    pub count: u64,
    /// How many go to each queue or topic.
    pub targets: BTreeMap<String, u64>,
    pub job_types: BTreeMap<String, u64>,
    /// By title.
    pub causes: BTreeMap<String, u64>,
    /// Those that match and are left out, by reason.
    pub skipped: BTreeMap<String, u64>,
    /// Those in the queue that do not match.
    pub unselected: u64,
    /// Success cannot be observed, only inferred from a message not coming back.
    pub inferred: bool,
    /// Other consumer groups that would get the records again. Approval must accept each by name.
    pub other_groups: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedItem {
    pub locator: String,
    pub job_type: Name,
}

pub struct Planner {
    request: Request,
    max_replays: u32,
    intake: Intake,
    plan: Plan,
    items: Vec<PlannedItem>,
}

impl Planner {
    pub fn new(request: Request, config: &ReplayConfig, intake: Intake) -> Self {
        Self { request, max_replays: config.max_replays, intake, plan: Plan::default(), items: Vec::new() }
    }
}

impl Selector for Planner {
    fn consider(&mut self, candidate: &Candidate<'_>) -> bool {
        let request = &self.request;
        let plan = &mut self.plan;
        let at = candidate.letter.at;
        let death = self.intake.death(candidate.letter);
        let selected = request.job_type.admits(&death.job_type)
            && (request.causes.is_empty() || request.causes.contains(&death.cause.id))
            && request.since.is_none_or(|since| at >= since)
            && request.until.is_none_or(|until| at < until);
        if !selected {
            plan.unselected += 1;
            return false;
        }
        let is_replay = request.action == Action::Replay;
        let limit = request.limit.unwrap_or(MAX_ITEMS).min(MAX_ITEMS);
        let skip = match candidate.obstacle {
            Some(obstacle) if is_replay => Some(obstacle.to_owned()),
            _ if is_replay && candidate.replays >= self.max_replays => {
                Some(format!("parked after {} replays", self.max_replays))
            }
            _ if plan.count >= limit => Some(format!("beyond the limit of {limit}")),
            _ => None,
        };
        if let Some(reason) = skip {
            count(&mut plan.skipped, &reason);
            return false;
        }
        plan.count += 1;
        if is_replay && let Some(sum) = plan.targets.get_mut(candidate.target) {
            *sum += 1;
        } else if is_replay {
            plan.targets.insert(candidate.target.into(), 1);
        }
        count(&mut plan.job_types, &death.job_type);
        count(&mut plan.causes, &death.cause.title);
        self.items.push(PlannedItem { locator: candidate.locator.into(), job_type: death.job_type });
        true
    }

    fn needs_contents(&self) -> bool {
        let Request { job_type, causes, since, until, .. } = &self.request;
        !job_type.is_empty() || !causes.is_empty() || since.is_some() || until.is_some()
    }
}

impl Planner {
    pub fn finish(mut self, survey: Survey) -> (Plan, Vec<PlannedItem>) {
        if self.request.action == Action::Dismiss {
            self.plan.warnings = vec!["Dismissed dead letters never run, and dlqd cannot bring them back.".into()];
        } else {
            self.plan.warnings = WARNINGS.map(String::from).into_iter().chain(survey.notes).collect();
            self.plan.inferred = survey.inferred;
            self.plan.other_groups = survey.other_consumers;
        }
        (self.plan, self.items)
    }
}

pub(super) fn count(rows: &mut BTreeMap<String, u64>, name: &str) {
    match rows.get_mut(name) {
        Some(sum) => *sum += 1,
        None => {
            let name = if rows.len() < MAX_ROWS { name } else { OTHER };
            *rows.entry(name.into()).or_default() += 1;
        }
    }
}
