//! What a source reports about a dead letter queue as a whole: its present contents, and the findings of an audit.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Name, Time};

/// What a source knows about one dead letter queue now. `None` means unknown, and never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QueueState {
    pub queue: Name,
    /// The number of dead letters in the queue.
    pub depth: Option<u64>,
    pub depth_estimated: bool,
    /// How many of `depth` are copies of dead letters that another queue also holds.
    pub copies: u64,
    /// When the oldest dead letter in the queue died.
    pub oldest_at: Option<Time>,
    pub oldest_estimated: bool,
    /// When retention or a TTL will next delete a dead letter that nobody has dealt with.
    pub expires_at: Option<Time>,
    pub inflow: Inflow,
    /// True when the source reads back the deaths of a time in which dlqd was away, or reports them as missed.
    pub catches_up: bool,
    /// How long dlqd could be stopped before the broker drops events that dlqd has not read.
    pub cover_seconds: Option<f64>,
    /// What dlqd can see in this queue, as a phrase such as "depth only".
    pub sees: String,
    /// What the user could change to let dlqd see more.
    pub advice: Option<String>,
}

impl QueueState {
    /// Adds to `advice`, after what is already there.
    pub fn add_advice(&mut self, advice: Option<String>) {
        let all: Vec<_> = self.advice.take().into_iter().chain(advice).collect();
        if !all.is_empty() {
            self.advice = Some(all.join("; "));
        }
    }
}

/// How far dlqd's count of a queue's new dead letters (its inflow) can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Inflow {
    /// dlqd sees each death.
    #[default]
    Exact,
    /// dlqd sees only that the queue grows. It misses a dead letter that is removed between two looks.
    LowerBound,
    /// The queue holds copies of dead letters that are counted on another queue.
    Elsewhere,
}

/// A broker setting that can lose dead letters, as found by an audit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub queue: Name,
    /// The name of the check, in snake_case. It is also a metric label.
    pub check: String,
    /// True when ignoring it loses nothing. `dlqd audit` then still exits with 0.
    pub advice_only: bool,
    /// What the setting is, and what will happen because of it.
    pub problem: String,
    /// What to change.
    pub fix: String,
}
