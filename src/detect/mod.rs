//! Decides which alerts fire. It reads no clock and does no I/O.

mod curve;
mod shares;

use serde::Deserialize;

pub use shares::{Share, Shares};

use crate::model::{Alert, Event, Time};

/// The `[detect]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "DetectConfig")]
pub struct Config {}

impl Config {
    pub fn is_critical(&self, _queue: &str, _job_type: &str) -> bool {
        false
    }
}

/// Dead letters that are usual in an interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Band {
    pub expected: f64,
    pub upper: f64,
}

/// Call `handle` for each event in order of `seen_at`, and `advance` as time passes. The alerts
/// depend on the events alone, never on when or how often `advance` is called.
pub struct Detector {}

impl Detector {
    pub fn new(_config: &Config) -> Self {
        Self {}
    }

    /// `None` when another release wrote the checkpoint: feed a new detector the retained history instead.
    pub fn restore(_config: &Config, _checkpoint: &[u8]) -> Option<Self> {
        None
    }

    pub fn checkpoint(&self) -> Vec<u8> {
        Vec::new()
    }

    pub fn reconfigure(&mut self, _config: &Config) {}

    /// After a restart, makes the firing alerts exactly those that receivers were told of.
    pub fn adopt(&mut self, _firing: &[Alert]) {}

    pub fn handle(&mut self, _event: &Event, _changes: &mut Vec<Alert>) {}

    pub fn advance(&mut self, _now: Time, _changes: &mut Vec<Alert>) {}

    /// The firing alerts with their latest evidence, which moves on without a change of state.
    pub fn firing(&self) -> Vec<Alert> {
        Vec::new()
    }

    /// What is usual between two times for a queue, or one job type in it. `None` while it is not known.
    pub fn usual(&self, _source: &str, _queue: &str, _job_type: Option<&str>, _from: Time, _to: Time) -> Option<Band> {
        None
    }
}
