//! The queues of a replay. One plan may span queues and sources, and its run takes them one after another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{RunView, Stage};
use crate::model::{Name, QueuePatterns};

/// One dead letter queue of a replay. Its dead letters follow those of the queue before it in the plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = ReplayQueue)]
pub struct RunQueue {
    pub source: Name,
    pub queue: Name,
    /// How many of its dead letters the plan holds. It is 0 until the plan is made.
    pub count: u64,
    /// How many of them go to each queue or topic.
    pub targets: BTreeMap<String, u64>,
}

/// A queue that may hold selected dead letters, but for which no plan could be made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LeftOutQueue {
    pub source: Name,
    pub queue: Name,
    pub reason: String,
}

impl RunQueue {
    pub fn new(source: Name, queue: Name) -> Self {
        Self { source, queue, ..Self::default() }
    }

    /// The queue and its source, as in "billing on main".
    pub fn place(&self) -> String {
        format!("{} on {}", self.queue, self.source)
    }
}

impl RunView {
    /// Whether the replay takes dead letters from this queue.
    pub fn covers(&self, source: &str, queue: &str) -> bool {
        self.queues.iter().any(|it| it.source == source && it.queue == queue)
    }

    /// Every dead letter queue that it names, including those that its plan left out.
    pub fn named_queues(&self) -> QueuePatterns {
        let left_out = self.plan.iter().flat_map(|plan| &plan.left_out).map(|it| (&*it.source, &*it.queue));
        let taken = self.queues.iter().map(|it| (&*it.source, &*it.queue));
        QueuePatterns::exactly(taken.chain(left_out).chain([(&*self.source, &*self.queue)]))
    }

    /// The queue that the run has reached.
    pub fn current_queue(&self) -> Option<&RunQueue> {
        self.queues.iter().find(|it| it.source == self.source && it.queue == self.queue)
    }

    /// The queue of the dead letter at this position in the plan.
    fn queue_at(&self, position: u64) -> Option<&RunQueue> {
        self.queues_with_ends().find(|(_, end)| position < *end).map(|(queue, _)| queue)
    }

    /// Where the dead letters are, as in "billing on main" or "3 queues".
    pub fn place(&self) -> String {
        match &self.queues[..] {
            [only] => only.place(),
            several => format!("{} queues", several.len()),
        }
    }

    /// The name of a stage, with its queue if the replay has several, as in "sample of billing".
    pub fn stage_title(&self, stage: &Stage) -> String {
        match self.queue_at(stage.first) {
            Some(queue) if self.queues.len() > 1 => format!("{} of {}", stage.name(), queue.queue),
            _ => stage.name().into(),
        }
    }

    /// Follows a source to its new name in the config.
    pub fn rename_source(&mut self, old: &Name, new: &Name) {
        let names = self
            .queues
            .iter_mut()
            .map(|queue| &mut queue.source)
            .chain([&mut self.source])
            .chain(&mut self.request.selection.source);
        for name in names.filter(|name| **name == *old) {
            *name = new.clone();
        }
    }

    /// The position just after the last dead letter of the current queue.
    pub(super) fn current_queue_end(&self) -> u64 {
        let current = self.queues_with_ends().find(|(it, _)| it.source == self.source && it.queue == self.queue);
        current.map_or(self.planned(), |(_, end)| end)
    }

    /// Makes the queue of the dead letter at this position the current one.
    pub(super) fn move_to_queue_at(&mut self, position: u64) {
        if let Some(RunQueue { source, queue, .. }) = self.queue_at(position).cloned() {
            self.source = source;
            self.queue = queue;
        }
    }

    /// Lists the one queue of a replay that was stored in ledger format 1, which had no list.
    pub(super) fn fill_in_queues(&mut self) {
        if self.queues.is_empty() {
            let targets = self.plan.as_ref().map(|plan| plan.targets.clone()).unwrap_or_default();
            let count = self.planned();
            self.queues.push(RunQueue { source: self.source.clone(), queue: self.queue.clone(), count, targets });
        }
    }

    /// Each queue, with the position just after its last dead letter.
    fn queues_with_ends(&self) -> impl Iterator<Item = (&RunQueue, u64)> {
        self.queues.iter().scan(0, |end, queue| {
            *end += queue.count;
            Some((queue, *end))
        })
    }
}
