//! The Kafka source: it watches, scans, audits and replays dead letter topics.
//!
//! dlqd reads with a consumer that is in no group, so it cannot move a group's offsets. `connection` talks to the
//! cluster, `snapshot` describes its topics, and `letter` reads one record. `watch`, `scan`, `audit` and `replay` do
//! the four jobs.

mod audit;
mod config;
mod connection;
mod discovery;
mod letter;
mod names;
mod native;
mod offsets;
mod record;
mod replay;
mod scan;
mod shared;
mod sign_in;
mod snapshot;
mod sought;
mod status;
mod thread;
mod timeline;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

pub use self::config::KafkaConfig;
use self::connection::ClusterClient;
use self::shared::SharedState;
use super::{Feed, Inventory, Reach, Replayer, SoughtLetters, Source, SourceConfig, SourceError};
use crate::model::{Finding, Name};

struct Kafka {
    source: Arc<SourceConfig>,
    shared: Arc<SharedState>,
}

pub fn open(_name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    Ok(Arc::new(Kafka { source: Arc::new(config::resolve(config)?), shared: Arc::default() }))
}

impl Kafka {
    async fn connect(&self) -> Result<ClusterClient, SourceError> {
        ClusterClient::connect(self.source.kafka.consumer(&self.source.endpoint()?)).await
    }
}

#[async_trait]
impl Source for Kafka {
    fn broker(&self) -> &'static str {
        "Kafka"
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        watch::watch(&self.source, &self.shared, feed, stop).await
    }

    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        let client = self.connect().await?;
        let scanned = scan::scan(&client, &self.source, &self.shared, reach, inventory).await;
        client.close().await;
        scanned
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let client = self.connect().await?;
        let findings = audit::audit(&client, &self.source, &self.shared).await;
        client.close().await;
        findings
    }

    async fn payload(&self, queue: &str, sought: &SoughtLetters, _: &Feed) -> Result<Option<Vec<u8>>, SourceError> {
        let client = self.connect().await?;
        let payload = sought::read_payload(&client, &self.source, &self.shared, queue, sought).await;
        client.close().await;
        payload
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        Ok(Box::new(replay::TopicReplayer::open(&self.source, &self.shared, queue, target, feed).await?))
    }
}
