//! Running totals by queue, job type and cause, and the views that every interface shows.

mod histogram;
mod queue;
mod totals;
mod view;

use serde::Deserialize;

pub use histogram::{BOUNDS, Histogram};
pub use queue::{JobTypeTotals, QueueTotals, Series};
pub use totals::{Counted, Totals};
pub use view::{CauseView, JobTypeView, Place, Quantiles, QueueView, Replays, TimeToDlq};

/// The `[metrics]` table. Beyond each cap, dead letters are counted under `other`.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsConfig {
    /// Queues, over all sources.
    pub max_queues: usize,
    /// Job types in one queue.
    pub max_job_types: usize,
    /// Pairs of job type and cause in one queue.
    pub max_causes: usize,
    /// Job types, and pairs of job type and cause, over all queues.
    pub max_total: usize,
    /// Adds each cause's masked title to `dlqd_cause_info`. Off because /metrics needs no token.
    pub cause_titles: bool,
}

impl Default for MetricsConfig {
    fn default() -> Self {
        Self { max_queues: 5000, max_job_types: 100, max_causes: 300, max_total: 30_000, cause_titles: false }
    }
}
