//! Sidekiq 6 to 8, a Ruby job queue on Redis, as a library for the polled driver.
//!
//! Sidekiq keeps the dead jobs of all queues in one sorted set, `dead`. Each member is a job's whole JSON, and its
//! score is the time of death. With redis-namespace, every key has a prefix, and each namespace is a list of its own.
//!
//! - `discover` finds the namespaces, and `keys` names and reads the keys of one.
//! - `dead_set` is the list. `job` reads and rewrites its members.
//! - `retry_set` finds first failures, `replay` moves jobs and follows them, and `audit` looks for losses.

mod audit;
mod dead_set;
mod discover;
mod job;
mod keys;
mod replay;
mod retry_set;

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::polled::{Finder, Library};
use super::redis::RedisServer;
use super::{SourceConfig, SourceError};
use crate::model::Span;
use discover::SidekiqFinder;

/// The `sidekiq` table of a source.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SidekiqConfig {
    /// The namespaces of redis-namespace to watch, with "" for none. Setting it turns the search for namespaces off.
    pub namespaces: Vec<String>,
    /// How long a replayed job must be in no queue, worker or set to count as a success. Keep it above Sidekiq's heartbeat of 10 seconds.
    pub settle: Span,
}

impl Default for SidekiqConfig {
    fn default() -> Self {
        Self { namespaces: Vec::new(), settle: Span::from_secs(15) }
    }
}

pub struct Sidekiq(Arc<SidekiqSettings>);

struct SidekiqSettings {
    config: SidekiqConfig,
    server: RedisServer,
    /// The same server with the replay credentials.
    replay_server: RedisServer,
    /// True when the source also watches libraries whose queues can have the same names.
    has_neighbours: bool,
}

impl Sidekiq {
    /// Checks the settings, without connecting.
    pub fn new(config: &SourceConfig, has_neighbours: bool) -> Result<Self, SourceError> {
        Ok(Self(Arc::new(SidekiqSettings {
            config: config.sidekiq.clone(),
            server: RedisServer::new(&config.endpoint()?, config)?,
            replay_server: RedisServer::new(&config.replay_endpoint()?, config)?,
            has_neighbours,
        })))
    }
}

#[async_trait]
impl Library for Sidekiq {
    fn name(&self) -> &'static str {
        "Sidekiq"
    }

    async fn connect(&self) -> Result<Box<dyn Finder>, SourceError> {
        Ok(Box::new(SidekiqFinder::connect(self.0.clone()).await?))
    }
}
