//! The settings of one source, and the parsing of its URL.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;

use super::format::{FieldLookups, FormatConfig};
use super::{Lookup, SourceError, bullmq, kafka, postgres, rabbitmq, sidekiq, sqs};
use crate::model::{Globs, Secret, Span};

/// One `[sources.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceConfig {
    /// The broker: redis://, amqp://, kafka://, postgres:// or one of their other forms.
    pub url: Secret,
    /// Replaces the password in the URL.
    pub password: Option<Secret>,
    /// The job libraries to watch on this server, separated by commas, such as "sidekiq". By default, all that dlqd finds. `?type=` in the URL does the same.
    #[serde(rename = "type")]
    pub types: Option<String>,
    /// How often to ask Sidekiq, Bull or PostgreSQL for new dead jobs, from 100ms to 1m. The default is 250ms.
    pub poll_interval: Option<Span>,
    /// Watch only the dead letter queues that match.
    #[serde(default)]
    pub include: Globs,
    /// Leave out the dead letter queues that match.
    #[serde(default)]
    pub exclude: Globs,
    #[serde(flatten)]
    pub fields: FieldLookups,
    /// Lookups for some of the queues only. They override those of the source.
    #[serde(default)]
    pub formats: BTreeMap<String, FormatConfig>,
    /// Where a message names the version of its producer or schema.
    pub version: Option<Lookup>,
    /// Payload fields or headers to store with each dead letter, by the name to show. Nothing else of a payload is stored.
    #[serde(default)]
    pub keep: BTreeMap<String, Lookup>,
    /// Lets an admin view the payload of a dead letter. It is read from the broker and masked, and the view is recorded.
    #[serde(default)]
    pub show_payloads: bool,
    #[serde(default)]
    pub tls: TlsConfig,
    #[serde(default)]
    pub replay: ReplayAccess,
    #[serde(default)]
    pub bullmq: bullmq::BullMqConfig,
    #[serde(default)]
    pub rabbitmq: rabbitmq::RabbitMqConfig,
    #[serde(default)]
    pub kafka: kafka::KafkaConfig,
    #[serde(default)]
    pub sidekiq: sidekiq::SidekiqConfig,
    #[serde(default)]
    pub postgres: postgres::PostgresConfig,
    #[serde(default)]
    pub sqs: sqs::SqsConfig,
}

/// The PEM files for TLS. Without them, the system's roots are trusted. `?ca=PATH` in the URL also sets `ca`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// Whether dlqd may change this source, and as which user.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReplayAccess {
    /// Lets dlqd replay and dismiss this source's dead letters. `?replay=on` in the URL does the same.
    pub allow: bool,
    /// A user with write access, so that watching can stay read-only.
    pub username: Option<String>,
    pub password: Option<Secret>,
}

/// A broker URL taken apart. It displays without credentials or options.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub scheme: String,
    pub username: Option<String>,
    pub password: Option<Secret>,
    /// One or more hosts, each with its port if one was given. An IPv6 address keeps its brackets.
    pub hosts: Vec<(String, Option<u16>)>,
    /// The decoded path, without its first slash.
    pub path: String,
    pub tls: TlsConfig,
    /// The job libraries that `type` names. It is empty when all are wanted.
    pub types: Vec<String>,
    replay: bool,
    options: Vec<(String, Secret)>,
}

impl SourceConfig {
    pub fn from_url(url: &str) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    pub fn watches(&self, queue: &str) -> bool {
        self.include.admits(queue) && !self.exclude.matches(queue)
    }

    pub fn allows_replay(&self) -> bool {
        self.replay.allow || self.endpoint().is_ok_and(|endpoint| endpoint.replay)
    }

    /// The certificate and key files that the table or the URL names.
    pub fn tls_files(&self) -> Vec<PathBuf> {
        let Ok(Endpoint { tls, .. }) = self.endpoint() else { return Vec::new() };
        [tls.ca, tls.cert, tls.key].into_iter().flatten().collect()
    }

    /// The address and credentials for watching.
    pub fn endpoint(&self) -> Result<Endpoint, SourceError> {
        let mut endpoint = Endpoint::parse(self.url.expose().trim(), self.tls.clone())?;
        endpoint.password = self.password.clone().or(endpoint.password);
        if let Some(types) = &self.types
            && endpoint.types.is_empty()
        {
            endpoint.types = split_types(types);
        }
        Ok(endpoint)
    }

    /// The address and credentials for replay.
    pub fn replay_endpoint(&self) -> Result<Endpoint, SourceError> {
        let mut endpoint = self.endpoint()?;
        endpoint.username = self.replay.username.clone().or(endpoint.username);
        endpoint.password = self.replay.password.clone().or(endpoint.password);
        Ok(endpoint)
    }
}

impl Endpoint {
    /// Takes a URL apart. The `url` crate cannot do this, because it takes one host and a cluster has several.
    /// No error quotes the URL, which may hold a password.
    fn parse(url: &str, mut tls: TlsConfig) -> Result<Self, SourceError> {
        let wrong = |problem: &str| SourceError::Config(format!("the URL {problem}"));
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (scheme, rest) = url
            .split_once("://")
            .filter(|(scheme, _)| scheme.chars().all(|c| c.is_ascii_alphabetic() || c == '+'))
            .ok_or_else(|| wrong("has no scheme: start it with redis://, amqp:// or kafka://"))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        if path.contains('@')
            || query.split('&').any(|option| option.split('=').next().is_some_and(|key| key.contains('@')))
        {
            return Err(wrong("has a password with / or ? in it: write them as %2F and %3F"));
        }
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (username, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let host = |address: &str| {
            let (host, port) = match address.rsplit_once(':') {
                // An IPv6 address without a port has colons too, but ends in a bracket.
                Some((host, port)) if !address.ends_with(']') => {
                    (host, Some(port.parse().map_err(|_| wrong("has a port that is not a number up to 65535"))?))
                }
                _ => (address, None),
            };
            url::Host::parse(host).map_err(|_| wrong("has a missing or malformed host"))?;
            Ok((host.to_owned(), port))
        };
        let mut replay = false;
        let mut types = Vec::new();
        let mut options = Vec::new();
        for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
            match (&*key, &*value) {
                ("ca", path) => tls.ca = Some(path.into()),
                ("type", names) => types.extend(split_types(names)),
                ("replay", "on" | "off") => replay = value == "on",
                ("replay", _) => return Err(wrong("option replay must be on or off")),
                (key, value) => options.push((key.to_owned(), value.into())),
            }
        }
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            username: (!username.is_empty()).then(|| decode(username)),
            password: (!password.is_empty()).then(|| decode(password).as_str().into()),
            hosts: hosts.split(',').map(host).collect::<Result<_, SourceError>>()?,
            path: decode(path),
            tls,
            types,
            replay,
            options,
        })
    }

    /// Picks the job libraries that the user wants from those that this kind of server can hold.
    pub fn wanted_types<'a>(&self, possible: &[&'a str]) -> Result<Vec<&'a str>, SourceError> {
        if let Some(unknown) = self.types.iter().find(|name| !possible.contains(&name.as_str())) {
            let scheme = &self.scheme;
            return Err(SourceError::Config(format!(
                "unknown type {unknown:?} for {scheme}://: use {}",
                possible.join(", ")
            )));
        }
        Ok(possible
            .iter()
            .copied()
            .filter(|it| self.types.is_empty() || self.types.iter().any(|name| name == it))
            .collect())
    }

    /// The URL's options other than `ca`, `replay` and `type`. A source refuses those that it does not know.
    pub fn options(&self) -> impl Iterator<Item = (&str, &str)> {
        self.options.iter().map(|(key, value)| (key.as_str(), value.expose()))
    }
}

fn split_types(names: &str) -> Vec<String> {
    names.split(',').map(|name| name.trim().to_ascii_lowercase()).collect()
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address =
            |(host, port): &(String, Option<u16>)| port.map_or_else(|| host.clone(), |port| format!("{host}:{port}"));
        write!(out, "{}://{}", self.scheme, self.hosts.iter().map(address).collect::<Vec<_>>().join(","))?;
        if self.path.is_empty() { Ok(()) } else { write!(out, "/{}", self.path.replace('/', "%2F")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_with_several_hosts_is_taken_apart() {
        let config = SourceConfig::from_url("kafka://me:p%40ss@a:9092,[::1]/x?ca=ca.pem&replay=on&tap=on");
        let endpoint = config.endpoint().unwrap();
        assert_eq!(endpoint.to_string(), "kafka://a:9092,[::1]/x");
        assert_eq!(endpoint.password.as_ref().unwrap().expose(), "p@ss");
        assert_eq!(endpoint.options().collect::<Vec<_>>(), [("tap", "on")]);
        assert!(config.allows_replay());
    }

    #[test]
    fn no_error_prints_a_password() {
        for url in [
            "hunter2@host",
            "redis://u:hunter2",
            "redis://u:hunter2/x@host",
            "redis://u:1?hunter2@host",
            "redis://:hunter2@",
        ] {
            let error = SourceConfig::from_url(url).endpoint().unwrap_err().to_string();
            assert!(error.starts_with("the URL") && !error.contains("hunter2"), "{error}");
        }
    }
}
