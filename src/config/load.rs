//! Loads and validates the config. The environment overrides the file, and the command line overrides both.

use std::net::SocketAddr;
use std::path::PathBuf;

use config::{Environment, File, FileFormat};
use regex::Regex;

use super::{BrokerAddress, Config, ConfigFiles, address};
use crate::alerts::{ReceiverConfig, ReceiverKind};
use crate::causes::Classifier;
use crate::model::{Name, PUSH};
use crate::sources::{self, SourceConfig};

/// A mistake in the config. The message is one line, and holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// The settings from the command line. The daemon keeps them, so that a reload applies them again.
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
    /// Reads the file and the environment, applies these overrides, and validates the result.
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.load_noting_files(&mut ConfigFiles::default())
    }

    /// Like `load`, and adds to `files` each file that the outcome depends on, even if it is an error.
    /// A file is added before it is used, so that a change in between is not missed.
    pub fn load_noting_files(&self, files: &mut ConfigFiles) -> Result<Config, ConfigError> {
        let mut builder = config::Config::builder();
        let mut origin = String::from("the environment");
        if let Some(path) = &self.file {
            files.add(path);
            origin = path.display().to_string();
            let text =
                std::fs::read_to_string(path).map_err(|error| ConfigError(format!("cannot read {origin}: {error}")))?;
            builder = builder.add_source(File::from_str(&text, FileFormat::Toml));
        }
        let mut config: Config = builder
            .add_source(Environment::with_prefix("DLQD").separator("__"))
            .build()
            .inspect(|settings| files.add_secrets(&settings.cache))
            .and_then(config::Config::try_deserialize)
            .map_err(|error| ConfigError(format!("{origin}: {}", without_values(&error.to_string()))))?;
        self.add_sources(&mut config).map_err(ConfigError)?;
        self.apply_settings(&mut config);
        files.add_certificates(&config);
        validate(&config).map_err(ConfigError)?;
        Ok(config)
    }

    /// Adds a source for each URL. If one source in the file already has that broker, the URL replaces its own.
    fn add_sources(&self, config: &mut Config) -> Result<(), String> {
        let mut given = Vec::new();
        for url in &self.urls {
            let source = SourceConfig::from_url(url);
            let endpoint = source.endpoint().map_err(|error| error.to_string())?;
            let address = BrokerAddress::of(&source);
            if given.contains(&address) {
                return Err(format!("{endpoint} is given twice"));
            }
            let mut same_broker = config.sources.values_mut().filter(|other| BrokerAddress::of(other) == address);
            if let (Some(configured), None) = (same_broker.next(), same_broker.next()) {
                configured.url = source.url;
            } else if config.sources.insert(address::source_name(&endpoint), source).is_some() {
                return Err(format!("{endpoint} is given twice"));
            }
            given.push(address);
        }
        Ok(())
    }

    fn apply_settings(&self, config: &mut Config) {
        if let Some(url) = &self.slack {
            config.receivers.insert("slack".into(), ReceiverConfig::new(ReceiverKind::Slack, url));
        }
        if let Some(url) = &self.webhook {
            let mut webhook = ReceiverConfig::new(ReceiverKind::Webhook, url);
            webhook.secret = self.webhook_secret.as_deref().map(Into::into);
            config.receivers.insert("webhook".into(), webhook);
        }
        if let Some(listen) = self.listen {
            config.http.listen = listen;
        }
        if let Some(folder) = &self.data_dir {
            config.ledger.data_dir.clone_from(folder);
        }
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
    for (name, link) in &config.links {
        link.validate().map_err(|problem| format!("links.{name}.url {problem}"))?;
    }
    Classifier::new(&config.causes).map_err(|error| error.to_string())?;
    config.http.validate()?;
    config.ledger.validate()?;
    config.deploys.validate()?;
    config.detect.check()?;
    config.throttle.validate()?;
    config.digest.validate(&config.receivers)?;
    let replay_sources: Vec<_> =
        config.sources.iter().filter(|(_, it)| it.allows_replay()).map(|(name, _)| name).collect();
    for (name, policy) in &config.replay.policies {
        policy.validate(&replay_sources).map_err(|problem| format!("replay.policies.{name}.{problem}"))?;
    }
    config.replay.validate()
}

/// Removes the quoted line or value from a parser's message, because it may be a secret.
fn without_values(message: &str) -> String {
    // The TOML parser quotes a line as `12 | text`.
    let is_excerpt = |line: &&str| line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|');
    let line = message.lines().filter(|line| !is_excerpt(line) && !line.is_empty()).collect::<Vec<_>>().join(": ");
    let quoted = Regex::new(r#"string ".*", expected"#).expect("the pattern is fixed");
    quoted.replace(&line, "text, expected").into_owned()
}
