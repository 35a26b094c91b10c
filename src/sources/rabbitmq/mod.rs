//! RabbitMQ. Reading a queue changes it, so the daemon polls the management API and, where it is
//! asked to and it is safe, reads copies from a queue of its own: a tap.

mod amqp;
mod audit;
mod cleanup;
mod inspect;
mod letter;
mod management;
mod replay;
mod settings;
mod topology;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

pub use settings::RabbitMqConfig;

use self::management::Management;
use self::settings::Settings;
use self::topology::Vhost;
use super::{Feed, Inventory, Reach, Replayer, Source, SourceConfig, SourceError};
use crate::model::{Finding, Name};

/// Between unbinding a tap and deleting it, so that at-least-once dead letters on their way to it can settle.
const UNBIND_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct RabbitMq {
    settings: Arc<Settings>,
    management: Arc<Management>,
}

pub fn open(_name: &Name, config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    let settings = Arc::new(Settings::new(config)?);
    Ok(Arc::new(RabbitMq { management: Arc::new(Management::new(&settings.api)?), settings }))
}

impl RabbitMq {
    async fn vhosts(&self) -> Result<Vec<Vhost>, SourceError> {
        self.management.vhosts(&self.settings).await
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
        Ok(Box::new(replay::Replay::open(self, queue, target, feed).await?))
    }
}

/// Adds to the broker's refusal which permission is needed.
fn needing(error: SourceError, permission: impl FnOnce() -> String) -> SourceError {
    match error {
        SourceError::Denied(refusal) => SourceError::Denied(format!("{} ({refusal})", permission())),
        other => other,
    }
}

/// A name as one word of a shell command.
fn quoted(text: &str) -> String {
    let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(5672);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
