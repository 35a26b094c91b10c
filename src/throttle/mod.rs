//! Decides how far producers should slow down. It reads no clock and does no I/O.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::detect;
use crate::model::{Alert, Event, Name, Time};

/// The `[throttle]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "ThrottleConfig")]
pub struct Config {}

impl Config {
    pub fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}

/// Tells producers what share of some jobs to let through, for a limited time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub source: Name,
    /// The queue that producers write to.
    pub queue: Name,
    /// Null means all.
    pub job_type: Option<Name>,
    /// Null means all.
    pub version: Option<Name>,
    pub admit: f64,
    pub ttl_seconds: u32,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Transition {
    Engaged,
    Changed,
    /// Nothing changed, but webhooks must hear of the lease again before it runs out.
    Renewed,
    Released,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub at: Time,
    pub transition: Transition,
    /// It is recorded and shown, but no producer is told.
    pub report_only: bool,
    #[serde(flatten)]
    pub lease: Lease,
}

/// What must outlive a restart. The ledger stores it as JSON after each change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Saved {}

/// Call `handle` for each event and `on_alert` for each change of an alert, then `poll`, several times a second.
pub struct Controller {}

impl Controller {
    pub fn new(_config: &Config, _detect: &detect::Config, _saved: Saved, _firing: &[Alert]) -> Self {
        Self {}
    }

    pub fn reconfigure(&mut self, _config: &Config, _detect: &detect::Config) {}

    pub fn handle(&mut self, _event: &Event) {}

    pub fn on_alert(&mut self, _alert: &Alert) {}

    pub fn poll(&mut self, _now: Time) -> Vec<Change> {
        Vec::new()
    }

    /// What producers are told.
    pub fn leases(&self, _now: Time) -> Vec<Lease> {
        Vec::new()
    }

    pub fn saved(&self) -> Saved {
        Saved {}
    }
}
