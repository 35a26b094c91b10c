//! Bull 3 and 4, the Node job queue that came before BullMQ, as a library for the polled driver.
//!
//! Bull names its keys and stores its jobs almost as BullMQ does, so this module reads them with BullMQ's types. But
//! Bull has no stream of events, so the only trace of a death is the job's id in its queue's `failed` set.
//!
//! `discover` finds the queues and tells them from BullMQ's. `failed_set` is the list of one queue, and `replay` moves
//! its jobs and follows them.

mod discover;
mod failed_set;
mod replay;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::polled::{Finder, Library};
use super::redis::{Connections, RedisServer};
use super::{SourceConfig, SourceError};
use discover::BullFinder;

pub struct Bull(Arc<BullSettings>);

struct BullSettings {
    config: SourceConfig,
    server: RedisServer,
    /// The same server with the replay credentials.
    replay_server: RedisServer,
}

/// One session's connections, which all of its queues share.
struct BullConnections {
    settings: Arc<BullSettings>,
    reader: Connections,
    /// It is opened at first use, so that watching never logs in as that user.
    writer: OnceCell<Connections>,
}

impl Bull {
    /// Checks the settings, without connecting.
    pub fn new(config: &SourceConfig) -> Result<Self, SourceError> {
        Ok(Self(Arc::new(BullSettings {
            config: config.clone(),
            server: RedisServer::new(&config.endpoint()?, config)?,
            replay_server: RedisServer::new(&config.replay_endpoint()?, config)?,
        })))
    }
}

#[async_trait]
impl Library for Bull {
    fn name(&self) -> &'static str {
        "Bull"
    }

    async fn connect(&self) -> Result<Box<dyn Finder>, SourceError> {
        Ok(Box::new(BullFinder::connect(self.0.clone()).await?))
    }
}

impl BullConnections {
    async fn writer(&self) -> Result<&Connections, SourceError> {
        self.writer.get_or_try_init(|| Connections::open(&self.settings.replay_server)).await
    }
}
