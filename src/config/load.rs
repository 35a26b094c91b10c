//! Reads the file, the environment and the command line, in rising order of precedence.

use std::net::SocketAddr;
use std::path::PathBuf;

use config::{Environment, File, FileFormat};
use regex::Regex;

use super::Config;
use crate::alerts::{ReceiverConfig, ReceiverKind};
use crate::causes::Classifier;
use crate::model::{Name, PUSH};
use crate::sources::{self, SourceConfig};

/// One line that names what is wrong, and no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// What the command line gives. It is kept, so that a reload applies it again.
#[derive(Clone, Default)]
pub struct Overrides {
    pub file: Option<PathBuf>,
    pub urls: Vec<String>,
    pub listen: Option<SocketAddr>,
    pub data_dir: Option<PathBuf>,
    pub slack: Option<String>,
    pub webhook: Option<String>,
    pub webhook_secret: Option<String>,
}

impl Overrides {
    pub fn load(&self) -> Result<Config, ConfigError> {
        let mut builder = config::Config::builder();
        let mut place = String::from("the environment");
        if let Some(path) = &self.file {
            place = path.display().to_string();
            let text =
                std::fs::read_to_string(path).map_err(|error| ConfigError(format!("cannot read {place}: {error}")))?;
            builder = builder.add_source(File::from_str(&text, FileFormat::Toml));
        }
        let mut config: Config = builder
            .add_source(Environment::with_prefix("DLQD").separator("__"))
            .build()
            .and_then(config::Config::try_deserialize)
            .map_err(|error| ConfigError(format!("{place}: {}", without_values(&error.to_string()))))?;
        self.apply(&mut config).and_then(|()| validate(&config)).map_err(ConfigError)?;
        Ok(config)
    }

    fn apply(&self, config: &mut Config) -> Result<(), String> {
        for url in &self.urls {
            let source = SourceConfig::from_url(url);
            // Named by its address, so that totals and cursors never pass to another broker.
            let address = source.endpoint().map_err(|error| error.to_string())?.to_string();
            if config.sources.insert(address.replacen("://", ":", 1).into(), source).is_some() {
                return Err(format!("{address} is given twice"));
            }
        }
        if let Some(url) = &self.slack {
            config.receivers.insert("slack".into(), ReceiverConfig::new(ReceiverKind::Slack, url));
        }
        if let Some(url) = &self.webhook {
            let secret = self.webhook_secret.as_deref().map(Into::into);
            config
                .receivers
                .insert("webhook".into(), ReceiverConfig { secret, ..ReceiverConfig::new(ReceiverKind::Webhook, url) });
        }
        config.http.listen = self.listen.unwrap_or(config.http.listen);
        if let Some(folder) = &self.data_dir {
            config.ledger.data_dir.clone_from(folder);
        }
        Ok(())
    }
}

fn validate(config: &Config) -> Result<(), String> {
    if config.sources.contains_key(&Name::from(PUSH)) {
        return Err(format!("sources.{PUSH}: that name is taken by pushed events"));
    }
    for (name, source) in &config.sources {
        sources::open(name, source).map_err(|error| format!("source {name}: {error}"))?;
    }
    for (name, receiver) in &config.receivers {
        receiver.validate().map_err(|problem| format!("receivers.{name}.{problem}"))?;
    }
    Classifier::new(&config.causes).map_err(|error| error.to_string())?;
    config.http.validate()?;
    config.ledger.validate()?;
    config.detect.check()?;
    config.throttle.validate()?;
    config.replay.validate()
}

/// The parser quotes the line or the value at fault, which may be a secret.
fn without_values(message: &str) -> String {
    let is_excerpt = |line: &&str| line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|');
    let line = message.lines().filter(|line| !is_excerpt(line) && !line.is_empty()).collect::<Vec<_>>().join(": ");
    let quoted = Regex::new(r#"string ".*", expected"#).expect("the pattern is fixed");
    quoted.replace(&line, "text, expected").into_owned()
}
