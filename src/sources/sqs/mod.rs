//! The Amazon SQS source.
//!
//! SQS has no way to look at a message without receiving it, and a receive changes the message and hides it. So
//! watching reads only the attributes of queues. Messages are received only for `scan --inspect` and for a replay.
//!
//! `client` sends signed requests. `queue` and `discovery` describe the queues, and `message` and `letter` one message.
//! `hold` receives messages and keeps them hidden. `watch`, `scan`, `audit` and `replay` each carry out one method of
//! `Source`, and `status` builds the state of a queue for the first two.

mod audit;
mod client;
mod config;
mod discovery;
mod hold;
mod letter;
mod message;
mod queue;
mod replay;
mod scan;
mod status;
mod steady;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use self::client::SqsClient;
pub use self::config::SqsConfig;
use self::config::SqsSettings;
use self::discovery::RegionListing;
use self::replay::SharedReaders;
use self::steady::OwnDeletions;
use super::{Feed, Inventory, Reach, Replayer, Source, SourceConfig, SourceError};
use crate::model::{Finding, Name};

/// The queues of one account in one region.
#[derive(Clone)]
struct Sqs {
    settings: Arc<SqsSettings>,
    /// A replay adds to these, and the watcher allows for them when it counts deaths.
    deletions: Arc<OwnDeletions>,
    readers: Arc<SharedReaders>,
}

/// Checks the settings and builds the source, without connecting.
pub fn open(_name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    let settings = Arc::new(SqsSettings::new(config)?);
    Ok(Arc::new(Sqs { settings, deletions: Arc::default(), readers: Arc::default() }))
}

impl Sqs {
    /// Builds a client for reading. Each job gets a new one, so that keys which were replaced in a file are read again.
    fn client(&self) -> Result<SqsClient, SourceError> {
        let source = &self.settings.source;
        SqsClient::new(&self.settings, &source.endpoint()?, source.sqs.profile.as_deref())
    }
}

#[async_trait]
impl Source for Sqs {
    fn broker(&self) -> &'static str {
        "SQS"
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        match stop.run_until_cancelled(watch::watch(self, feed)).await {
            Some(Err(error)) => Err(error),
            _ => Ok(()),
        }
    }

    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        scan::scan(&self.client()?, &self.settings.source, reach, inventory).await
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let source = &self.settings.source;
        Ok(audit::audit(&RegionListing::read(&self.client()?, source).await?, source))
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        Ok(Box::new(replay::SqsReplayer::open(self, queue, target, feed).await?))
    }
}
