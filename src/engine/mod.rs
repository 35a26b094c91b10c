//! The engine joins the totals, the detector, the outbox, the throttles and the replays, on one thread.
//!
//! It makes every decision in memory, and queues the resulting changes in the ledger's `Writes`. So a batch of
//! events, its cursor, the alerts that it raises and their notifications all reach the disk in one transaction.
//!
//! Start with `ingest`, the path of an event. Each other file adds the methods for one topic to [`Engine`].
//! Async tasks reach the engine through [`EngineHandle`].

mod actions;
mod announce;
mod audit_trail;
mod charts;
mod clock;
mod deploys;
mod depths;
mod digest;
mod duplicates;
mod handle;
mod incident_replays;
mod incident_reports;
mod incidents;
mod ingest;
mod letters;
mod notifications;
mod privacy;
mod push;
mod recovery;
mod regroup;
mod rename;
mod replays;
mod restore;
mod sources;
mod status;
#[cfg(test)]
mod tests;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use audit_trail::{TrailAction, TrailEntry};
pub use charts::{Chart, ChartPlan, ChartQuery, ChartSeries, Range};
pub use deploys::DeployView;
pub use handle::{EngineHandle, Stopped};
pub use ingest::{Pushed, Receipt};
pub use letters::LettersError;
pub use notifications::EndedSilence;
pub use sources::SourceView;
pub use status::{AlertView, CauseFilter, Health, SampleView, Status};

use crate::alerts::Outbox;
use crate::config::Config;
use crate::detect::Detector;
use crate::incidents::Incidents;
use crate::intake::{HashKey, QueueMask, SealKey};
use crate::ledger::Ledger;
use crate::measures::Totals;
use crate::model::{CauseId, Name, Time};
use crate::recovery::{HaltedReplays, Recoveries};
use crate::replay::Runs;
use crate::throttle::Controller;

/// All the state of a running dlqd.
///
/// Call `open` and then `configure`. After that, repeat: `advance` to the present, make changes, and `commit`.
pub struct Engine {
    config: Arc<Config>,
    /// Why the latest reload of the config was refused, if it was.
    config_error: Option<String>,
    ledger: Ledger,
    key: HashKey,
    seal_key: SealKey,
    queue_mask: QueueMask,
    /// The time given to the latest `advance`. It is the `seen_at` of whatever is recorded next.
    now: Time,

    totals: Totals,
    detector: Detector,
    incidents: Incidents,
    /// The time before which every change of a replay has been copied to the timelines of its incidents.
    replays_copied_until: Time,
    outbox: Outbox,
    throttles: Controller,
    /// A number that rises whenever producers should be told something new.
    throttle_revision: u64,
    replays: Runs,
    recoveries: Recoveries,
    halted_replays: HaltedReplays,
    /// When the latest daily digest was sent, or else when the digest was turned on. `None` while it is off.
    last_digest_at: Option<Time>,

    sources: BTreeMap<Name, sources::SourceState>,
    journal_names: rename::JournalNames,
    services: BTreeMap<Name, deploys::ServiceDeploys>,
    /// When each cause was marked as resolved.
    resolved: BTreeMap<CauseId, Time>,
    recent_deaths: duplicates::RecentDeaths,
    pushes: push::PushState,
    depths: depths::DepthLog,
    upkeep: upkeep::Upkeep,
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

/// The keys under which the engine stores single values as `Record::Setting`.
mod setting {
    pub const HASH_KEY: &str = "hash_key";
    /// The time of the latest commit. After a crash, it tells since when dlqd was not running.
    pub const ALIVE_AT: &str = "alive_at";
    /// The classifier's method, to notice when errors start to get other cause ids.
    pub const GROUPING: &str = "grouping";
    pub const REPLAYS_COPIED_UNTIL: &str = "replays_copied_until";
    pub const THROTTLES: &str = "throttles";
    pub const THROTTLED_NAMES: &str = "throttled_names";
    pub const HALTED_REPLAYS: &str = "halted_replays";
    pub const LAST_DIGEST_AT: &str = "last_digest_at";
    pub const REFUSED_BATCHES: &str = "refused_batches";
}
