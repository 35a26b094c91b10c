//! The config file. Each module owns its table; this puts them together.

mod http;
mod load;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

pub use http::{HttpConfig, Scope, Token};
pub use load::{ConfigError, Overrides};

use crate::alerts::{QueueInfo, ReceiverConfig, Routing};
use crate::model::{Deploy, Globs, Name};
use crate::sources::SourceConfig;
use crate::{alerts, causes, detect, ledger, measures, replay, throttle};

/// The configuration of dlqd.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "dlqd")]
pub struct Config {
    /// The brokers to watch. A name is the `source` label, and the ledger's key for the source's totals and cursors.
    pub sources: BTreeMap<Name, SourceConfig>,
    /// Where alerts, throttle changes and heartbeats go.
    pub receivers: BTreeMap<Name, ReceiverConfig>,
    /// Owners and runbooks, by queue name or pattern.
    pub queues: BTreeMap<String, QueueInfo>,
    /// Which queues each service's deploys can affect.
    pub services: BTreeMap<String, Service>,
    pub alerts: alerts::AlertsConfig,
    pub causes: causes::CausesConfig,
    pub detect: detect::DetectConfig,
    pub throttle: throttle::ThrottleConfig,
    pub replay: replay::ReplayConfig,
    pub http: HttpConfig,
    pub ledger: ledger::LedgerConfig,
    pub metrics: measures::MetricsConfig,
}

/// One `[services.NAME]` table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// Used when a deploy notice names no queues.
    pub queues: Globs,
}

impl Config {
    /// Gives a deploy that names no queues those of its service.
    pub fn deploy_queues(&self, deploy: &mut Deploy) {
        if let Some(service) = self.services.get(&*deploy.service).filter(|_| deploy.queues.is_empty()) {
            deploy.queues = service.queues.clone();
        }
    }

    pub fn routing(&self) -> Routing {
        Routing { config: self.alerts.clone(), receivers: self.receivers.clone(), queues: self.queues.clone() }
    }
}
