//! The interface between dlqd and the brokers: watching, scanning, auditing and replaying.
//!
//! Each broker implements it in a folder of its own, and the rest of dlqd knows nothing about that broker.

mod awaited;
mod aws;
mod bull;
mod bullmq;
mod config;
mod cursor;
mod depth;
mod feed;
mod format;
mod interval;
mod kafka;
mod masked;
mod payload;
mod polled;
mod postgres;
mod rabbitmq;
mod recent_format;
mod redis;
mod redis_source;
mod replay;
mod settle;
mod sidekiq;
mod sqs;
mod tls;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use config::{Endpoint, SourceConfig, TlsConfig};
pub use cursor::{Cursor, read_cursor};
pub use feed::{Batch, Feed, Known, ReplayEnded, Store};
pub use masked::MaskedSource;
pub use payload::Lookup;
pub use replay::{Candidate, Delivery, Item, Pending, Replayer, Selector, SoughtLetters, Survey};

use crate::intake::{DeadLetter, Intake};
use crate::model::{Finding, Name, QueueState};

/// A failed request to a broker. The variant says whether to try again.
/// The message says what was being done and to which queue. It holds no secret, and no user's payload or id.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    /// The URL or a setting is wrong; trying again will not help.
    #[error("{0}")]
    Config(String),
    /// The broker refused the credentials, or a permission is missing.
    #[error("{0}")]
    Denied(String),
    /// The broker cannot be reached, timed out or failed.
    #[error("{0}")]
    Unavailable(String),
    /// The request cannot be made safe. The message gives the reason and the alternative.
    #[error("{0}")]
    Refused(String),
    #[error("dlqd is stopping")]
    Stopping,
}

/// One broker that dlqd watches. Every call to it has a timeout, so a broker that hangs gives `Unavailable`.
#[async_trait]
pub trait Source: Send + Sync {
    /// The kind of broker as users see it, such as "BullMQ" or "Kafka".
    fn broker(&self) -> &'static str;

    /// Reports dead letters and the state of the queues to `feed`, until `stop`.
    ///
    /// After an error, the daemon discards what was not committed and calls this again.
    /// So each call must start from what `feed.saved` returns.
    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError>;

    /// Reports what is in the dead letter queues now, and leaves no state behind.
    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError>;

    /// Finds the settings of the broker that can lose dead letters.
    async fn audit(&self) -> Result<Vec<Finding>, SourceError>;

    /// Removes what dlqd created on the broker, and names each thing removed.
    async fn cleanup(&self) -> Result<Vec<String>, SourceError> {
        Ok(Vec::new())
    }

    /// Reads the payload of the one sought dead letter, or returns `None` if it has left `queue`. The result is not
    /// masked. A broker on which reading would hide, reorder or wear out a message keeps this refusal.
    async fn payload(
        &self,
        _queue: &str,
        _sought: &SoughtLetters,
        _feed: &Feed,
    ) -> Result<Option<Vec<u8>>, SourceError> {
        Err(SourceError::Refused(format!(
            "dlqd cannot read one message on {} without disturbing its queue",
            self.broker()
        )))
    }

    /// Opens `queue` with the replay credentials. Called only on a source that allows replay.
    /// `target` overrides where the messages go. The replayer commits its own durable state to `feed`.
    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError>;
}

/// A source that is in use, with what its watcher, its replays and the view of a payload need.
#[derive(Clone)]
pub struct OpenSource {
    pub source: Arc<dyn Source>,
    /// An empty feed. Each task forks its own from it.
    pub feed: Arc<Feed>,
    pub intake: Intake,
}

/// The sources as the latest config has them, by name.
pub type OpenSources = watch::Receiver<BTreeMap<Name, OpenSource>>;

/// How far a scan goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It lists only the queues, which is enough to prove the address, credentials and permissions.
    Queues,
    /// It also reads every dead letter that can be read without touching it.
    Contents,
    /// It also reads those that must be held for a moment to be read.
    Inspect,
}

/// The receiver of what a scan finds. Queues and dead letters may come in any order.
pub trait Inventory: Send {
    fn queue(&mut self, state: QueueState);
    fn dead_letter(&mut self, letter: &DeadLetter<'_>);
}

/// Checks the settings and builds the source, without connecting.
pub fn open(name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    let endpoint = config.endpoint()?;
    match endpoint.scheme.as_str() {
        "amqp" | "amqps" | "sqs" if config.show_payloads => Err(SourceError::Config(
            "remove show_payloads: on this broker, dlqd cannot read one message without disturbing its queue".into(),
        )),
        scheme if scheme.starts_with("redis") => redis_source::open(name, config),
        "amqp" | "amqps" => endpoint.wanted_types(&["rabbitmq"]).and_then(|_| rabbitmq::open(name, config)),
        scheme if scheme.starts_with("kafka") => {
            endpoint.wanted_types(&["kafka"]).and_then(|_| kafka::open(name, config))
        }
        "postgres" | "postgresql" => postgres::open(config),
        "sqs" => endpoint.wanted_types(&["sqs"]).and_then(|_| sqs::open(name, config)),
        scheme => Err(SourceError::Config(format!(
            "unknown scheme {scheme}://: use redis://, amqp://, kafka://, sqs:// or postgres://, or rediss://, amqps:// or kafkas:// for TLS"
        ))),
    }
}
