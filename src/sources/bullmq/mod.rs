//! The source for BullMQ, a Node job queue that keeps its jobs in Redis.
//!
//! A queue's dead letters are the jobs in its `failed` set. Some applications also copy each dead job into a queue
//! without a worker, such as `jobs-dlq`. Such a copy is called an envelope. The dead letters of an envelope queue are
//! its waiting jobs.
//!
//! - `commands` sends a queue's commands over the connections of `sources::redis`.
//! - `queue`, `job`, `dead_job`, `listing`, `snapshot`, `stream` and `stream_cursor` read BullMQ's keys.
//! - `envelope` reads an envelope, and `envelope_match` finds the failed job that it copies.
//! - `discover` finds the queues.
//! - `watch`, `scan`, `audit` and `replay` do what the `Source` trait asks for.

mod audit;
mod commands;
mod config;
mod dead_job;
mod discover;
mod envelope;
mod envelope_match;
mod job;
mod listing;
mod queue;
mod replay;
mod scan;
mod snapshot;
mod stream;
mod stream_cursor;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

pub use audit::{kept_failed_jobs, sample_jobs, worst_remove_on_fail};
pub use config::BullMqConfig;
pub use dead_job::DeadBullJob;
use discover::{Discovery, WatchedQueues};
pub use job::JobHash;
pub use queue::{BullQueue, label_of};
use replay::BullMqReplayer;

use super::{Feed, Inventory, Reach, Replayer, SoughtLetters, Source, SourceConfig, SourceError};
use crate::model::{Finding, Name};
use crate::sources::redis::{Connections, RedisServer};

struct BullMq {
    config: Arc<SourceConfig>,
    server: RedisServer,
    watched_queues: WatchedQueues,
}

/// Checks the settings and builds the source, without connecting.
pub fn open(_name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    let envelope_lookups = config.bullmq.envelope.lookups().map(|(_, lookup)| lookup);
    if config.lookups().chain(envelope_lookups).any(|lookup| lookup.header_name().is_some()) {
        return Err(SourceError::Config("BullMQ jobs have no headers: give a path into the job's data".into()));
    }
    config.bullmq.validate()?;
    Ok(Arc::new(BullMq {
        server: RedisServer::new(&config.endpoint()?, config)?,
        config: Arc::new(config.clone()),
        watched_queues: WatchedQueues::default(),
    }))
}

impl BullMq {
    /// Opens new connections for one scan, audit or replay.
    async fn connect(&self) -> Result<(Connections, Discovery), SourceError> {
        let connections = Connections::open(&self.server).await?;
        connections.compare_clocks().await?;
        let discovery = Discovery::new(connections.clone(), self.config.clone(), self.watched_queues.clone());
        Ok((connections, discovery))
    }
}

#[async_trait]
impl Source for BullMq {
    fn broker(&self) -> &'static str {
        "BullMQ"
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        watch::watch(self, feed, stop).await
    }

    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        let (redis, discovery) = self.connect().await?;
        scan::scan(&redis, &discovery, &self.config, reach, inventory).await
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let (redis, discovery) = self.connect().await?;
        audit::audit(&redis, &discovery).await
    }

    async fn payload(&self, queue: &str, sought: &SoughtLetters, feed: &Feed) -> Result<Option<Vec<u8>>, SourceError> {
        let (redis, discovery) = self.connect().await?;
        let queue = replay::queue_as_watched(&discovery, queue, feed).await?;
        replay::read_payload(&redis, feed, &queue, sought).await
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        let (reader, discovery) = self.connect().await?;
        Ok(Box::new(BullMqReplayer::open(&self.config, reader, discovery, queue, target, feed).await?))
    }
}
