use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Name, Time};

/// What a source knows of one dead letter queue now. `None` is unknown, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QueueState {
    pub queue: Name,
    pub depth: Option<u64>,
    pub depth_estimated: bool,
    /// When the oldest dead letter in the queue died.
    pub oldest_at: Option<Time>,
    pub oldest_estimated: bool,
    /// When retention or a TTL will delete the first unresolved dead letter.
    pub expires_at: Option<Time>,
    pub inflow: Inflow,
    /// How long dlqd could be away before the broker forgets events that it needs.
    pub cover_seconds: Option<f64>,
    /// What dlqd can see here, as a phrase: "depth only".
    pub sees: String,
    /// What would let it see more.
    pub advice: Option<String>,
}

/// How far a queue's inflow can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Inflow {
    #[default]
    Exact,
    /// Derived from rises in depth.
    LowerBound,
    /// The queue holds copies of dead letters that are counted on another queue.
    Elsewhere,
}

/// A broker setting that loses dead letters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub queue: Name,
    /// A fixed snake_case name, used as a metric label.
    pub check: String,
    /// Nothing is lost by ignoring it, and `dlqd audit` still exits with 0.
    pub advice_only: bool,
    /// The setting, and what will happen.
    pub problem: String,
    pub fix: String,
}
