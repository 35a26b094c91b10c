//! Joins the ledger, the measures, detection, delivery and throttling on one thread.
//!
//! Every decision is made in memory and queued in the ledger's `Writes`, so a batch of events, its
//! cursor, the alerts that it raises and their notifications all become durable in one transaction.

mod actions;
mod charts;
mod clock;
mod handle;
mod ingest;
mod restore;
mod status;
#[cfg(test)]
mod tests;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use actions::{EndedSilence, ResolvedMark};
pub use charts::{Chart, ChartQuery, ChartSeries, Range, UsualBand};
pub use handle::{EngineHandle, Stopped};
pub use ingest::{Pushed, Receipt};
pub use status::{AlertView, CauseFilter, DeployView, Health, SampleView, SourceView, Status};

use crate::alerts::Outbox;
use crate::config::Config;
use crate::detect::Detector;
use crate::intake::HashKey;
use crate::ledger::Ledger;
use crate::measures::Totals;
use crate::model::{Finding, Name, SourceStatus, Time};
use crate::replay::Runs;
use crate::throttle::Controller;

pub struct Engine {
    ledger: Ledger,
    totals: Totals,
    outbox: Outbox,
    throttles: Controller,
    replays: Runs,
    /// Why the latest reload was refused, if it was.
    config_error: Option<String>,
    config: Arc<Config>,
    key: HashKey,
    detector: Detector,
    /// The time of the latest step, and `seen_at` of whatever is recorded next.
    now: Time,
    sources: BTreeMap<Name, SourceState>,
    services: BTreeMap<Name, status::Service>,
    resolved: BTreeMap<Name, Time>,
    memory: ingest::Memory,
    upkeep: upkeep::Upkeep,
    /// Rises whenever producers should be told something new.
    throttle_revision: u64,
}

#[derive(Serialize, Deserialize)]
struct SourceState {
    name: Name,
    first_watched: Time,
    #[serde(skip)]
    broker: String,
    #[serde(skip, default = "removed")]
    sight: SourceStatus,
    #[serde(skip)]
    error: Option<String>,
    #[serde(skip)]
    cursors: BTreeMap<String, String>,
    /// `None` until the first audit, and while audits fail.
    #[serde(skip)]
    findings: Option<Vec<Finding>>,
}

fn removed() -> SourceStatus {
    SourceStatus::Removed
}

impl Engine {
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn throttles(&self) -> &Controller {
        &self.throttles
    }

    pub fn replays(&self) -> &Runs {
        &self.replays
    }

    pub fn hash_key(&self) -> HashKey {
        self.key
    }
}

/// The keys of `Record::Setting`.
mod setting {
    pub const HASH_KEY: &str = "hash_key";
    pub const ALIVE_AT: &str = "alive_at";
    pub const GROUPING: &str = "grouping";
    pub const THROTTLES: &str = "throttles";
}
