//! A request for a plan: which dead letters, and what to do with them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::letters::{LetterStatus, Selection};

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
    #[serde(flatten)]
    pub selection: Selection,
    /// The most dead letters to take.
    pub limit: Option<u64>,
    /// The queue or topic to send them to, in place of the one that they came from.
    pub target: Option<String>,
    /// Also takes parked dead letters, which dlqd has already replayed `max_replays` times.
    pub include_parked: bool,
}

impl Selection {
    /// Says why no plan can be made for this selection, and what to change.
    pub fn check_plannable(&self) -> Result<(), &'static str> {
        let names_a_group = !(self.queue.is_empty() && self.causes.is_empty() && self.job_type.is_empty());
        // A selection such as "the last hour" would take every queue, which is more often a slip than a wish.
        if !(names_a_group || self.incident.is_some() || self.picks_rows()) {
            return Err("name a queue, a job type, a cause, an incident, an id or a kept value. The queue * means all");
        }
        if !self.status.is_empty() && !self.status.contains(&LetterStatus::Dead) {
            return Err("a plan reads the queue, where every dead letter has the status dead: leave out the status");
        }
        Ok(())
    }

    /// Whether it picks dead letters by their ids, values or words. The ledger's index finds those quickly.
    pub fn picks_rows(&self) -> bool {
        !self.ids.is_empty() || !self.fields.is_empty() || self.search.is_some()
    }

    /// Whether a dead letter's queue is enough to say if it is selected.
    pub fn takes_whole_queues(&self) -> bool {
        let Self { source, queue, status, .. } = self.clone();
        *self == Self { source, queue, status, ..Self::default() }
    }
}
