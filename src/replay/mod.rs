//! Staged replay: plans, their approval, and how fast a run may go. It reads no clock and calls no broker.

mod plan;
mod run;
mod runs;
mod staging;
#[cfg(test)]
mod tests;

use serde::Deserialize;

pub use plan::{Action, Plan, PlannedItem, Planner, Request};
pub use run::{Command, Entry, Progress, Run, RunState, RunView, Step};
pub use runs::{ReplayError, Runs};
pub use staging::{Stage, StageKind};

use crate::model::Span;

/// The `[replay]` table. Each source must also allow replay.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReplayConfig {
    /// How many are tried first. The batch after it is five times as large.
    pub sample: u64,
    /// A run halts when a smaller share than this succeeds.
    pub min_success: f64,
    /// Replays a second at the top of the ramp.
    pub max_rate: f64,
    /// Nothing is sent while more than this many wait in the target queue, and the run halts if that lasts a minute.
    pub max_waiting: u64,
    /// A replay with no outcome after this long counts as unknown. Keep it above the longest chain of retries.
    pub outcome_timeout: Span,
    /// A message that dlqd has replayed this many times is parked: plans leave it out.
    pub max_replays: u32,
}

impl Default for ReplayConfig {
    fn default() -> Self {
        Self {
            sample: 10,
            min_success: 0.9,
            max_rate: 200.0,
            max_waiting: 1000,
            outcome_timeout: Span::from_mins(30),
            max_replays: 3,
        }
    }
}

impl ReplayConfig {
    pub fn validate(&self) -> Result<(), String> {
        let problems = [
            (!(1..=1000).contains(&self.sample), "replay.sample must be from 1 to 1000"),
            (!(0.0..=1.0).contains(&self.min_success), "replay.min_success must be from 0 to 1"),
            (!(0.01..=100_000.0).contains(&self.max_rate), "replay.max_rate must be from 0.01 to 100000"),
        ];
        problems.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, problem)| Err(problem.into()))
    }
}
