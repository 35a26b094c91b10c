//! Starts and steers replays: finds the queues that a request selects, and stores the dead letters of a plan.

use super::Engine;
use crate::measures::QueueTotals;
use crate::model::{OTHER, PUSH};
use crate::replay::{
    Command, PlanOrder, PlannedItem, PolicyOrigin, ReplayError, Request, Run, RunQueue, RunState, RunView,
};

/// The most queues in one plan. They run one after another, and each makes the replay's record longer.
const MAX_QUEUES: usize = 100;

impl Engine {
    /// Starts to plan a replay or a dismissal. Nothing moves until the plan is approved.
    pub fn plan_replay(&mut self, request: Request, by: &str) -> Result<RunView, ReplayError> {
        self.start_plan(request, by.into(), None)
    }

    /// Like `plan_replay`, on behalf of a replay policy.
    pub fn plan_replay_for_policy(&mut self, request: Request, policy: PolicyOrigin) -> Result<RunView, ReplayError> {
        self.start_plan(request, format!("policy {}", policy.name), Some(policy))
    }

    fn start_plan(
        &mut self,
        mut request: Request,
        by: String,
        policy: Option<PolicyOrigin>,
    ) -> Result<RunView, ReplayError> {
        request.queue = request.queue.map(|queue| self.queue_mask.name(&queue));
        request.target = request.target.map(|target| self.queue_mask.name(&target).to_string());
        let queues = self.queues_to_replay(&request).map_err(ReplayError::Selection)?;
        self.check_some_allow_replay(&queues)?;
        self.replays.start(PlanOrder { queues, request, by, policy }, self.now)
    }

    /// The queues that may hold what a request selects. The error tells the user what to change.
    fn queues_to_replay(&self, request: &Request) -> Result<Vec<RunQueue>, String> {
        let is_selected = |queue: &&QueueTotals| {
            // Past the cap on causes, the totals no longer tell which causes a queue has.
            let has_cause = || {
                let mut causes = queue.series().map(|(_, _, series)| &series.cause.id);
                !request.causes.is_empty() && causes.any(|id| request.causes.contains(id) || *id == OTHER)
            };
            request.source.as_ref().is_none_or(|source| *source == queue.source)
                && request.queue.as_ref().map_or_else(has_cause, |name| *name == queue.queue)
        };
        let mut queues: Vec<_> = self.totals.queues(self.now).filter(is_selected).collect();
        if queues.is_empty() {
            return Err(match &request.queue {
                Some(queue) => format!("dlqd watches no queue named {queue:?}; dlqd status lists them"),
                None => "name a queue, or a cause that dlqd causes lists".into(),
            });
        }
        if queues.len() > MAX_QUEUES {
            queues.retain(|queue| queue.state.as_ref().is_none_or(|state| state.depth != Some(0)));
        }
        if queues.len() > MAX_QUEUES {
            let count = queues.len();
            return Err(format!("this selects {count} queues, and one plan covers up to {MAX_QUEUES}: name fewer"));
        }
        queues.sort_by_key(|queue| (&queue.source, &queue.queue));
        Ok(queues.iter().map(|queue| RunQueue::new(queue.source.clone(), queue.queue.clone())).collect())
    }

    /// Fails if none of the queues can be replayed. Where only some cannot, the plan names them as left out.
    fn check_some_allow_replay(&self, queues: &[RunQueue]) -> Result<(), ReplayError> {
        let allows_replay =
            |queue: &RunQueue| self.config.sources.get(&queue.source).is_some_and(|it| it.allows_replay());
        if queues.iter().any(allows_replay) {
            return Ok(());
        }
        Err(match queues.iter().find(|queue| queue.source != PUSH) {
            Some(queue) => ReplayError::NotAllowed(queue.source.clone()),
            None if queues.is_empty() => ReplayError::Selection("the selected queues are all empty".into()),
            None => ReplayError::Pushed,
        })
    }

    /// Approves, pauses, resumes or cancels a replay. `groups` are the other consumers that an approval accepts.
    pub fn steer_replay(
        &mut self,
        id: &str,
        command: Command,
        by: &str,
        groups: &[String],
    ) -> Result<RunView, ReplayError> {
        self.replays.command(id, command, by, groups, self.now)
    }

    /// Gives access to a replay in order to change it. The change is stored with the next commit.
    pub fn edit_replay(&mut self, id: &str) -> Result<&mut Run, ReplayError> {
        self.replays.edit(id)
    }

    /// Stores part of a plan's dead letters, from position `first` on, unless the plan was cancelled meanwhile.
    pub fn store_replay_items(&mut self, id: &str, first: u64, items: &[PlannedItem]) {
        if !self.replays.get(id).is_ok_and(|run| run.view.state == RunState::Planning) {
            return;
        }
        for (position, item) in (first..).zip(items) {
            self.ledger.writes.replay_item(id, position, item);
        }
    }
}
