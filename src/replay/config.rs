//! The `[replay]` table of the config.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::ReplayPolicy;
use crate::model::{Name, Span};

/// The `[replay]` table. Each source must also allow replay.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReplayConfig {
    /// How many dead letters are tried first. The stage after this sample is five times as large.
    pub sample: u64,
    /// The share of a stage that must succeed. Below it, the run halts.
    pub min_success: f64,
    /// The highest number of replays a second. The first stages use an eighth of it.
    pub max_rate: f64,
    /// The most messages that may wait in the target queue. Above it nothing is sent, and after a minute the run halts.
    pub max_waiting: u64,
    /// How long to wait for a replay's outcome before it counts as unknown. Keep it above the longest chain of retries.
    pub outcome_timeout: Span,
    /// How often dlqd replays one message. After that it is parked: plans leave it out unless they include parked ones.
    pub max_replays: u32,
    /// The jobs that dlqd may replay by itself after an incident, by the name of the policy.
    pub policies: BTreeMap<Name, ReplayPolicy>,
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
            policies: BTreeMap::new(),
        }
    }
}

impl ReplayConfig {
    pub fn validate(&self) -> Result<(), String> {
        if !(1..=1000).contains(&self.sample) {
            return Err("replay.sample must be from 1 to 1000".into());
        }
        if !(0.0..=1.0).contains(&self.min_success) {
            return Err("replay.min_success must be from 0 to 1".into());
        }
        if !(0.01..=100_000.0).contains(&self.max_rate) {
            return Err("replay.max_rate must be from 0.01 to 100000".into());
        }
        Ok(())
    }
}
