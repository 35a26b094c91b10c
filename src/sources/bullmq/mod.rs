//! BullMQ on Redis. Dead letters are a queue's failed set, or the waiting jobs of an envelope queue such as `jobs-dlq`.

mod audit;
mod config;
mod contents;
mod discover;
mod job;
mod letter;
mod link;
mod queue;
mod replay;
mod reply;
mod scan;
mod server;
mod stream;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

pub use config::BullMqConfig;
use discover::{Directory, Roster};
use link::Link;
use server::Server;

use super::{Feed, Inventory, Lookup, Reach, Replayer, Source, SourceConfig, SourceError};
use crate::model::{Finding, Name};

struct BullMq {
    config: Arc<SourceConfig>,
    server: Server,
    roster: Roster,
}

pub fn open(_name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    let mut lookups = config.job_type.iter().chain(&config.version).chain(config.keep.values());
    if lookups.any(|lookup| matches!(lookup, Lookup::Header(_))) {
        return Err(SourceError::Config("BullMQ jobs have no headers: give a path into the job's data".into()));
    }
    Ok(Arc::new(BullMq {
        server: Server::new(&config.endpoint()?, &config.bullmq)?,
        config: Arc::new(config.clone()),
        roster: Roster::default(),
    }))
}

impl BullMq {
    async fn connect(&self) -> Result<(Link, Directory), SourceError> {
        let link = Link::open(&self.server).await?;
        Ok((link.clone(), Directory::new(link, self.config.clone(), self.roster.clone())))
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
        let (link, directory) = self.connect().await?;
        scan::scan(&link, &directory, &self.config, reach, inventory).await
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let (link, directory) = self.connect().await?;
        audit::audit(&link, &directory).await
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        Ok(Box::new(replay::Replay::open(&self.config, self.connect().await?, queue, target, feed).await?))
    }
}
