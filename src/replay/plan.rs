//! Chooses the dead letters of a replay. The set is frozen: a dead letter that arrives later is not added.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::items::{PlannedItem, PlannedItems};
use super::{Action, LeftOutQueue, ReplayConfig, Request, RunQueue};
use crate::intake::Intake;
use crate::letters::{Filter, LetterView};
use crate::model::spelling::counted;
use crate::model::{Death, Identity, LetterKey, Name, OTHER};
use crate::sources::{Candidate, Selector, SoughtLetters, Survey};

/// The most dead letters in one plan. A larger plan would need more memory and ledger space.
const MAX_ITEMS: u64 = 200_000;
/// The most rows in each table of a plan. The rest are added up as `other`, so that the plan stays readable.
pub(super) const MAX_ROWS: usize = 20;

const REPLAY_WARNINGS: [&str; 2] = [
    "Handlers must be idempotent: a job that failed halfway repeats what it had done.",
    "Old events may overwrite newer ones, since they arrive after everything that was published meanwhile.",
];
const NOT_FOUND: &str = "dlqd has a row for it, but did not find it in the queue";
const DISMISS_WARNING: &str = "Dismissed dead letters never run, and dlqd cannot bring them back.";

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
    /// How many of those that dlqd read do not match the request.
    pub unselected: u64,
    /// The queues that the plan should have covered and could not.
    #[serde(default)]
    pub left_out: Vec<LeftOutQueue>,
    /// True when success cannot be observed, and is inferred from a message not coming back.
    pub inferred: bool,
    /// Consumers, such as Kafka groups, that did not fail but would get the messages again. Approval must name each.
    #[serde(rename = "other_groups")]
    pub other_consumers: Vec<String>,
    pub warnings: Vec<String>,
}

/// Builds a plan, one queue at a time.
///
/// Call `begin_queue`, and let a source show the queue's dead letters to the result. Then call `end_queue` on that,
/// or `leave_out` if the source failed. After the last queue, `finish` gives the result.
pub struct Planner {
    request: Request,
    filter: Filter,
    max_replays: u32,
    plan: Plan,
    /// The queues from which the plan has taken dead letters.
    queues: Vec<RunQueue>,
    /// The deaths that were taken from earlier queues. One death can show in two queues, as a job and as its envelope.
    taken_earlier: HashSet<(Name, Identity)>,
}

/// The part of a planner that reads one queue. It works on a copy of the plan, so a read that fails leaves no trace.
pub struct QueuePlanner<'a> {
    planner: &'a mut Planner,
    /// Masks and classifies each candidate, so that it can be compared with the request.
    intake: Intake,
    queue: RunQueue,
    plan: Plan,
    items: PlannedItems,
    identities: Vec<Identity>,
    sought: Option<SoughtLetters>,
    /// How many of the rows given to `expect` have each key, and have not been found yet.
    /// Messages that are exactly alike share a key.
    unfound: HashMap<Option<LetterKey>, u64>,
}

impl Planner {
    /// The request must be masked. If it names rows or an incident, also call `with_filter`.
    pub fn new(request: Request, config: &ReplayConfig) -> Self {
        let filter = Filter::new(request.selection.clone());
        let warnings = match request.action {
            Action::Dismiss => vec![DISMISS_WARNING.into()],
            Action::Replay => REPLAY_WARNINGS.map(String::from).into(),
        };
        let plan = Plan { warnings, ..Plan::default() };
        Self {
            request,
            filter,
            max_replays: config.max_replays,
            plan,
            queues: Vec::new(),
            taken_earlier: HashSet::default(),
        }
    }

    /// Uses a filter for which the ledger has looked up the rows and the incident that the request names.
    pub fn with_filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    pub fn begin_queue(&mut self, queue: &RunQueue, intake: Intake) -> QueuePlanner<'_> {
        QueuePlanner {
            plan: self.plan.clone(),
            planner: self,
            intake,
            queue: RunQueue::new(queue.source.clone(), queue.queue.clone()),
            items: PlannedItems::default(),
            identities: Vec::new(),
            sought: None,
            unfound: HashMap::default(),
        }
    }

    /// Notes a queue that could not be read.
    pub fn leave_out(&mut self, queue: &RunQueue, reason: String) {
        self.plan.left_out.push(LeftOutQueue { source: queue.source.clone(), queue: queue.queue.clone(), reason });
    }

    /// Returns the summary, and the queues from which it has taken dead letters.
    pub fn finish(self) -> (Plan, Vec<RunQueue>) {
        (self.plan, self.queues)
    }
}

impl QueuePlanner<'_> {
    /// Takes in all open rows of this queue that the selection picks, so that the source need look only for those.
    pub fn expect(&mut self, rows: &[&LetterView]) {
        for row in rows {
            *self.unfound.entry(row.key).or_default() += 1;
        }
        if !rows.is_empty() && !self.unfound.contains_key(&None) {
            let keys = rows.iter().filter_map(|row| row.key).collect();
            self.sought =
                Some(SoughtLetters { keys, shown_ids: rows.iter().filter_map(|row| row.job_id.clone()).collect() });
        }
    }

    /// Adds the queue to the plan. Returns its chosen dead letters, in the order in which to send them.
    pub fn end_queue(mut self, survey: Survey) -> PlannedItems {
        let not_found: u64 = self.unfound.values().sum();
        if not_found > 0 {
            *self.plan.skipped.entry(NOT_FOUND.into()).or_default() += not_found;
        }
        if self.queue.count > 0 {
            if self.planner.request.action == Action::Replay {
                self.plan.inferred |= survey.inferred;
                add_new(&mut self.plan.warnings, survey.notes);
                add_new(&mut self.plan.other_consumers, survey.other_consumers);
            }
            let source = &self.queue.source;
            self.planner.taken_earlier.extend(self.identities.iter().map(|identity| (source.clone(), *identity)));
            self.planner.queues.push(self.queue);
        }
        self.planner.plan = self.plan;
        self.items
    }

    fn is_selected(&mut self, death: &Death, candidate: &Candidate<'_>) -> bool {
        let filter = &self.planner.filter;
        if !filter.admits_death(&self.queue.source, death, candidate.letter.at) {
            return false;
        }
        for key in [death.detail.key, None] {
            if let Some(unfound @ 1..) = self.unfound.get_mut(&key) {
                *unfound -= 1;
                return true;
            }
        }
        // One ticked row stands for one message, even where several are exactly alike.
        filter.named_rows.is_empty() || !filter.job_ids().is_empty()
    }

    /// Counts the candidate as skipped and returns true, if it must be left out although it matches.
    fn skip(&mut self, candidate: &Candidate<'_>) -> bool {
        let Planner { request, max_replays, .. } = &*self.planner;
        let is_replay = request.action == Action::Replay;
        let is_parked = candidate.replays >= *max_replays && !request.include_parked;
        let limit = request.limit.unwrap_or(MAX_ITEMS).min(MAX_ITEMS);
        let reason = if is_replay && let Some(obstacle) = candidate.obstacle {
            obstacle.to_owned()
        } else if is_replay && is_parked {
            self.plan.parked += 1;
            format!("parked after {}", counted(u64::from(*max_replays), "replay"))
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
        self.queue.count += 1;
        self.identities.extend(death.identity);
        if self.planner.request.action == Action::Replay {
            // No target is folded into `other`, because the run watches the length of each.
            *self.plan.targets.entry(candidate.target.into()).or_default() += 1;
            *self.queue.targets.entry(candidate.target.into()).or_default() += 1;
        }
        count_in(&mut self.plan.job_types, &death.job_type);
        count_in(&mut self.plan.causes, &death.cause.title);
        let cause = Some(death.cause.id.clone());
        self.items.push(PlannedItem {
            locator: candidate.locator.into(),
            job_type: death.job_type,
            cause,
            key: death.detail.key,
        });
    }
}

impl Selector for QueuePlanner<'_> {
    fn consider(&mut self, candidate: &Candidate<'_>) -> bool {
        let death = self.intake.death(candidate.letter);
        if !self.is_selected(&death, candidate) {
            self.plan.unselected += 1;
            return false;
        }
        let is_taken = |identity| self.planner.taken_earlier.contains(&(self.queue.source.clone(), identity));
        if death.identity.is_some_and(is_taken) || self.skip(candidate) {
            return false;
        }
        self.take(candidate, death);
        true
    }

    fn needs_contents(&self) -> bool {
        !self.planner.request.selection.takes_whole_queues()
    }

    fn sought(&self) -> Option<&SoughtLetters> {
        self.sought.as_ref()
    }
}

/// Adds to `list` the texts that it does not have yet.
fn add_new(list: &mut Vec<String>, texts: Vec<String>) {
    for text in texts {
        if !list.contains(&text) {
            list.push(text);
        }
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
