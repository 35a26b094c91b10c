//! Opens the brokers that a command names, for the commands that need no daemon. Also holds `dlqd cleanup`.

use std::sync::Arc;

use anyhow::{Context, ensure};

use super::output::print_line;
use crate::config::{Config, Overrides};
use crate::model::Name;
use crate::sources::{self, Source};

#[derive(clap::Args)]
pub struct BrokerUrls {
    /// The brokers, such as redis://127.0.0.1, amqp://guest:guest@127.0.0.1 or kafka://127.0.0.1:9092
    #[arg(value_name = "URL")]
    pub urls: Vec<String>,
}

/// A source that is ready to use. It connects to its broker at first use.
pub struct NamedSource {
    pub name: Name,
    pub source: Arc<dyn Source>,
}

impl BrokerUrls {
    /// Loads the config, and keeps only the sources on the command line. With no URL, it keeps all of its sources.
    pub fn load_config(self, overrides: Overrides) -> anyhow::Result<Config> {
        let mut config = Overrides { urls: self.urls.clone(), ..overrides }.load()?;
        if !self.urls.is_empty() {
            config.sources.retain(|_, source| self.urls.iter().any(|url| url == source.url.expose()));
        }
        ensure!(!config.sources.is_empty(), "give a broker's URL, or a config that has sources");
        Ok(config)
    }
}

pub fn open_sources(config: &Config) -> anyhow::Result<Vec<NamedSource>> {
    let mut opened = Vec::new();
    for (name, source_config) in &config.sources {
        opened.push(NamedSource { name: name.clone(), source: sources::open(name, source_config)? });
    }
    Ok(opened)
}

/// Removes whatever dlqd has created on each broker.
pub async fn cleanup(urls: BrokerUrls, overrides: Overrides) -> anyhow::Result<()> {
    for NamedSource { name, source } in open_sources(&urls.load_config(overrides)?)? {
        let removed = source.cleanup().await.with_context(|| format!("cannot clean up {name}"))?;
        for thing in &removed {
            print_line(format!("Removed {thing}"))?;
        }
        if removed.is_empty() {
            print_line(format!("dlqd has left nothing on {name}."))?;
        }
    }
    Ok(())
}
