//! Starts and steers replays: finds the queues that a request selects, and stores the dead letters of a plan.

use std::collections::BTreeSet;

use super::{Engine, EngineHandle, LettersError};
use crate::letters::{Filter, LetterGroup, LetterStatus, LetterView, Selection};
use crate::measures::QueueTotals;
use crate::model::{Name, OTHER, PUSH, QueuePatterns};
use crate::replay::{
    Command, PlanOrder, PlannedItem, PolicyOrigin, ReplayError, Request, Run, RunQueue, RunState, RunView,
};

/// The most queues in one plan. They run one after another, and each makes the replay's record longer.
const MAX_QUEUES: usize = 100;
/// The most rows that a plan looks for one by one. They are held in memory. With more, it reads the whole queues.
const MAX_SOUGHT: usize = 10_000;

/// Some dead letter queues, each as its source and its name.
type QueueSet = BTreeSet<(Name, Name)>;

impl EngineHandle {
    /// Starts to plan a replay or a dismissal within `allowed`. Nothing moves until the plan is approved.
    pub async fn plan_replay(
        &self,
        request: Request,
        allowed: QueuePatterns,
        by: String,
    ) -> Result<Result<RunView, ReplayError>, LettersError> {
        let rows = self.picked_rows(&request.selection, &allowed).await?;
        let with_rows = rows.map(|rows| rows.into_iter().map(|row| (row.source, row.queue)).collect());
        Ok(self.call(move |engine| engine.plan_replay(request, allowed, with_rows, by)).await?)
    }

    /// The filter with which a plan chooses dead letters. It knows where the brokers have the rows that are named.
    pub async fn plan_filter(&self, selection: &Selection, queues: &QueuePatterns) -> Result<Filter, LettersError> {
        let mut filter = self.letter_filter(selection, queues).await?;
        let with_rows = self.read(move |ledger| {
            filter.named_rows = ledger.named_rows(&filter)?;
            Ok(filter)
        });
        Ok(with_rows.await?)
    }

    /// The open rows that a selection picks by id, value or words. It is `None` for any other selection, and when
    /// there are too many.
    pub async fn picked_rows(
        &self,
        selection: &Selection,
        queues: &QueuePatterns,
    ) -> Result<Option<Vec<LetterView>>, LettersError> {
        selection.validate()?;
        if !selection.picks_rows() {
            return Ok(None);
        }
        let open = Selection { status: vec![LetterStatus::Dead, LetterStatus::Unknown], ..selection.clone() };
        let page = self.letters(self.letter_filter(&open, queues).await?, None, MAX_SOUGHT).await?;
        Ok(page.next.is_none().then_some(page.letters))
    }
}

impl Engine {
    /// Starts to plan for a person. `with_rows` are the queues of the rows that the request picks, if those are known.
    pub(super) fn plan_replay(
        &mut self,
        request: Request,
        allowed: QueuePatterns,
        with_rows: Option<QueueSet>,
        by: String,
    ) -> Result<RunView, ReplayError> {
        let order = self.plan_order(request, allowed, with_rows, by.clone())?;
        let run = self.replays.start(order, self.now)?;
        self.record_replay_action(&run, None, &by);
        Ok(run)
    }

    /// Starts to plan on behalf of a replay policy.
    pub fn plan_replay_for_policy(&mut self, request: Request, policy: PolicyOrigin) -> Result<RunView, ReplayError> {
        let order = self.plan_order(request, QueuePatterns::all(), None, format!("policy {}", policy.name))?;
        self.replays.start(PlanOrder { policy: Some(policy), ..order }, self.now)
    }

    /// Masks a request, and finds its queues.
    fn plan_order(
        &self,
        mut request: Request,
        allowed: QueuePatterns,
        with_rows: Option<QueueSet>,
        by: String,
    ) -> Result<PlanOrder, ReplayError> {
        request.selection.check_plannable().map_err(|problem| ReplayError::Selection(problem.into()))?;
        let filter = self
            .filter_for_rows(&request.selection, allowed)
            .map_err(|error| ReplayError::Selection(error.to_string()))?;
        request.selection = filter.selection.clone();
        request.target = request.target.map(|target| self.queue_mask.name(&target).to_string());
        let queues = self.queues_to_replay(&filter, with_rows.as_ref()).map_err(ReplayError::Selection)?;
        self.check_some_allow_replay(&queues)?;
        if let Some(target) = &request.target
            && !queues.iter().all(|queue| filter.allowed.has_queue(&queue.source, target))
        {
            return Err(ReplayError::TargetNotAllowed(target.clone()));
        }
        Ok(PlanOrder { queues, request, by, allowed: filter.allowed, policy: None })
    }

    /// The queues that may hold what a filter admits. The error tells the user what to change.
    fn queues_to_replay(&self, filter: &Filter, with_rows: Option<&QueueSet>) -> Result<Vec<RunQueue>, String> {
        let selection = &filter.selection;
        let mut queues: Vec<_> =
            self.totals.queues(self.now).filter(|it| filter.admits_queue(&it.source, &it.queue)).collect();
        if queues.is_empty() && !selection.queue.is_empty() {
            return Err(format!(
                "dlqd watches no queue named {:?}; dlqd status lists them",
                selection.queue.to_string()
            ));
        }
        // A queue that is named in full is always read, because it may hold dead letters that are older than the ledger.
        let is_named = |queue: &QueueTotals| selection.queue.patterns().any(|pattern| *pattern == *queue.queue);
        queues.retain(|queue| match with_rows {
            _ if is_named(queue) || selection.takes_whole_queues() => true,
            Some(with_rows) => with_rows.contains(&(queue.source.clone(), queue.queue.clone())),
            None => has_had_deaths_for(filter, queue),
        });
        if queues.is_empty() {
            return Err(
                "dlqd knows of no such dead letter that is still in its queue. To look on the broker, name a queue"
                    .into(),
            );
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
        let run = self.replays.command(id, command, by, groups, self.now)?;
        self.record_replay_action(&run, Some(command), by);
        Ok(run)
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

/// Whether the queue's totals have a job type and cause that the filter admits, or may hide one under `other`.
fn has_had_deaths_for(filter: &Filter, queue: &QueueTotals) -> bool {
    queue.job_types.values().any(|job| {
        job.causes.values().any(|series| {
            let QueueTotals { source, queue, .. } = queue;
            let job_type = job.job_type.clone();
            let group =
                LetterGroup { source: source.clone(), queue: queue.clone(), job_type, cause: series.cause.clone() };
            job.job_type == OTHER || series.cause.id == OTHER || filter.admits_group(&group)
        })
    })
}
