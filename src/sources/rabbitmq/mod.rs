//! The RabbitMQ source.
//!
//! Reading a RabbitMQ queue changes it, so by default the daemon only polls the management API for depths. When the
//! user asks for it and it is safe, the daemon also reads copies of new dead letters from a *tap*: a queue of dlqd's
//! own that has the same bindings as the dead letter queue (DLQ). Or it *peeks*: it reads a small classic DLQ itself.
//!
//! `management` and `amqp` talk to the broker. `topology` works out which queues are DLQs, and `letter` reads a
//! dead letter. `watch`, `inspect`, `audit`, `replay` and `cleanup` each carry out one method of `Source`.

mod amqp;
mod audit;
mod cleanup;
mod counts;
mod failover;
mod inspect;
mod letter;
mod management;
mod peek;
mod peeked;
mod removals;
mod replay;
mod settings;
mod topology;
mod watch;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

pub use settings::RabbitMqConfig;

use self::counts::ConsumerCounts;
use self::management::Management;
use self::peeked::ReadingTurns;
use self::removals::OwnRemovalLog;
use self::settings::RabbitSettings;
use self::topology::Vhost;
use super::awaited::AwaitedReplays;
use super::format::Format;
use super::{Feed, Inventory, Reach, Replayer, Source, SourceConfig, SourceError};
use crate::model::{Finding, Name};

/// The wait between unbinding a tap and deleting it. At-least-once dead letters that are on their way to a deleted
/// queue get stuck in their work queue. In tests on RabbitMQ 3.10 and 4.2, none did after a wait of this length.
const UNBIND_WAIT: Duration = Duration::from_secs(2);

/// One broker, which may be a cluster.
#[derive(Clone)]
struct RabbitMq {
    settings: Arc<RabbitSettings>,
    management: Arc<Management>,
    consumer_counts: Arc<ConsumerCounts>,
    /// The replayer adds to these, and the watcher looks new dead letters up in them.
    awaited: Arc<Mutex<AwaitedReplays>>,
    turns: Arc<ReadingTurns>,
    own_removals: Arc<OwnRemovalLog>,
}

/// Checks the settings and builds the source, without connecting.
pub fn open(_name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    let settings = Arc::new(RabbitSettings::new(config)?);
    let management = Arc::new(Management::new(&settings.api)?);
    Ok(Arc::new(RabbitMq {
        settings,
        management,
        consumer_counts: Arc::default(),
        awaited: Arc::default(),
        turns: Arc::default(),
        own_removals: Arc::default(),
    }))
}

impl RabbitMq {
    /// Reads the vhost that the URL names, or every vhost that the user can see.
    async fn vhosts(&self) -> Result<Vec<Vhost>, SourceError> {
        let mut vhosts = self.management.vhosts(&self.settings).await?;
        for vhost in &mut vhosts {
            self.consumer_counts.fill_in(vhost, &self.settings).await;
            for queue in vhost.queues.values_mut() {
                queue.format = Format::of_queue(&self.settings.source, &queue.label);
            }
        }
        Ok(vhosts)
    }

    fn awaited(&self) -> MutexGuard<'_, AwaitedReplays> {
        self.awaited.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Source for RabbitMq {
    fn broker(&self) -> &'static str {
        "RabbitMQ"
    }

    async fn watch(&self, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
        watch::watch(self, feed, stop).await
    }

    async fn scan(&self, reach: Reach, inventory: &mut dyn Inventory) -> Result<(), SourceError> {
        inspect::scan(self, reach, inventory).await
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        Ok(self.vhosts().await?.iter().flat_map(|vhost| audit::audit(vhost, &self.settings.source)).collect())
    }

    async fn cleanup(&self) -> Result<Vec<String>, SourceError> {
        cleanup::cleanup(self).await
    }

    async fn replayer(&self, queue: &str, target: Option<&str>, feed: Feed) -> Result<Box<dyn Replayer>, SourceError> {
        Ok(Box::new(replay::RabbitReplayer::open(self, queue, target, feed).await?))
    }
}

/// Puts `hint`, which names the permission that is needed, before a refusal by the broker. Other errors pass through.
fn with_permission_hint(error: SourceError, hint: &str) -> SourceError {
    match error {
        SourceError::Denied(refusal) => SourceError::Denied(format!("{hint} ({refusal})")),
        other => other,
    }
}

/// Writes a name as one word of a shell command, for the commands that dlqd suggests.
fn quoted(text: &str) -> String {
    let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Makes a property test try the same cases on every run.
#[cfg(test)]
pub(super) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(5672);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
