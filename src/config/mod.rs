//! The config file. Each module defines its own table, and [`Config`] puts them together.
//!
//! The doc comments on these types are shown to users, as the descriptions in `docs/config.schema.json`.

mod address;
mod deploys;
mod files;
mod http;
mod links;
mod load;
mod oidc;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

pub use address::BrokerAddress;
pub use deploys::{DeploysConfig, GitHubHookConfig, GitLabHookConfig, ServiceConfig};
pub use files::ConfigFiles;
pub use http::{Grant, HttpConfig, Scope, Token};
pub use links::{LinkTemplate, LinkValues};
pub use load::Overrides;
pub use oidc::OidcConfig;

use crate::alerts::{QueueInfo, ReceiverConfig, Routing};
use crate::model::{Deploy, Name};
use crate::sources::SourceConfig;
use crate::{alerts, causes, detect, digest, ledger, measures, replay, throttle};

/// The configuration of dlqd.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "dlqd")]
pub struct Config {
    /// The brokers to watch, by name. The name is the `source` label in metrics and alerts.
    pub sources: BTreeMap<Name, SourceConfig>,
    /// Where alerts, throttle changes and heartbeats go.
    pub receivers: BTreeMap<Name, ReceiverConfig>,
    /// Owners and runbooks, by queue name or pattern.
    pub queues: BTreeMap<String, QueueInfo>,
    /// Which queues each service's deploys can affect.
    pub services: BTreeMap<String, ServiceConfig>,
    /// Links from the page of a dead letter to your traces, logs or admin pages, by the name to show.
    pub links: BTreeMap<String, LinkTemplate>,
    pub alerts: alerts::AlertsConfig,
    pub deploys: DeploysConfig,
    pub digest: digest::DigestConfig,
    pub causes: causes::CausesConfig,
    pub detect: detect::DetectConfig,
    pub throttle: throttle::ThrottleConfig,
    pub replay: replay::ReplayConfig,
    pub http: HttpConfig,
    pub ledger: ledger::LedgerConfig,
    pub metrics: measures::MetricsConfig,
}

impl Config {
    /// If a deploy names no queues, fills in the queues of its service.
    pub fn fill_in_deploy_queues(&self, deploy: &mut Deploy) {
        if deploy.queues.is_empty()
            && let Some(service) = self.services.get(&*deploy.service)
        {
            deploy.queues = service.queues.clone();
        }
    }

    /// The settings that decide which receiver gets which alert.
    pub fn routing(&self) -> Routing {
        Routing { config: self.alerts.clone(), receivers: self.receivers.clone(), queues: self.queues.clone() }
    }
}
