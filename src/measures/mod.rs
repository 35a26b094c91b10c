//! Running totals by queue, job type and cause, and the views of them that the API, the commands and the page show.
//!
//! The engine feeds events to [`Totals`]. The `limiter` decides which names get a label of their own in `/metrics`.

mod cause_view;
mod gaps;
mod histogram;
mod limiter;
mod queue;
mod totals;
mod view;

use serde::Deserialize;

pub use cause_view::{CauseView, Place};
pub use gaps::{Gap, GapLog, GapReason};
pub use histogram::Histogram;
pub use limiter::OTHER_CAUSES_TITLE;
pub use queue::{AuditProgress, JobTypeTotals, QueueTotals, Series};
pub use totals::Totals;
#[cfg(test)]
pub use view::ErrorsRecorded;
pub use view::{JobTypeView, Overall, Quantiles, QueueView, Replays, TimeToDlq, with_distinct_names};

/// The `[metrics]` table. It caps the label values in /metrics. Past a cap, dead letters get the label value `other`.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsConfig {
    /// The most queues, over all sources.
    pub max_queues: usize,
    /// The most job types in one queue.
    pub max_job_types: usize,
    /// The most pairs of job type and cause in one queue.
    pub max_causes: usize,
    /// The most job types, plus pairs of job type and cause, over all queues.
    pub max_total: usize,
    /// Adds each cause's masked title to `dlqd_cause_info`. It is off by default, because /metrics needs no token.
    pub cause_titles: bool,
}

impl Default for MetricsConfig {
    fn default() -> Self {
        Self { max_queues: 5000, max_job_types: 100, max_causes: 300, max_total: 30_000, cause_titles: false }
    }
}
