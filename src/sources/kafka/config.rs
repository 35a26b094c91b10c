//! The settings of a Kafka source, and the librdkafka properties that follow from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;
use serde::Deserialize;

use super::sign_in::{self, TokenSource};
use crate::model::{Globs, Secret, Span};
use crate::sources::{Endpoint, SourceConfig, SourceError};

const DEFAULT_PORT: u16 = 9092;
/// The shortest `refresh`. Each refresh asks for the metadata of the whole cluster, so a shorter one would load it.
const MIN_REFRESH: Span = Span::from_millis(100);

/// The properties that a user may not set, with their aliases. They keep watching harmless, and counts and replays
/// right.
const RESERVED: &[&str] = &[
    "acks",
    "allow.auto.create.topics",
    "auto.commit.enable",
    "auto.offset.reset",
    "bootstrap.servers",
    "delivery.report.only.error",
    "delivery.timeout.ms",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.idempotence",
    "enable.metrics.push",
    "enable.partition.eof",
    "group.id",
    "isolation.level",
    "message.timeout.ms",
    "metadata.broker.list",
    "offset.store.method",
    "request.required.acks",
    "security.protocol",
    "transactional.id",
];

/// The `[sources.NAME.kafka]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KafkaConfig {
    /// The dead letter topics, if they do not have the usual names. `?topics=a,b-*` in the URL does the same.
    pub topics: Globs,
    /// Your own groups that work off dead letter topics. What they have committed leaves the depth.
    pub replay_groups: Vec<String>,
    /// How often to look for new topics and partitions, retention and the replay groups' offsets. Records are read as
    /// they arrive.
    pub refresh: Span,
    /// How long a replayed record must stay out of the dead letter topics, once consumed, to count as a success.
    pub settle: Span,
    /// The token endpoint of an OIDC issuer. The source's user and password are then the client's id and secret.
    pub token_url: Option<String>,
    /// The scope to ask the issuer for.
    pub scope: Option<String>,
    /// The audience to ask the issuer for.
    pub audience: Option<String>,
    /// SASL extensions to send with the token, such as Confluent Cloud's `logicalCluster` and `identityPoolId`.
    pub extensions: BTreeMap<String, String>,
    /// The region of an Amazon MSK cluster, to sign in with IAM.
    pub aws_region: Option<String>,
    /// The profile in AWS's config files from which to take the credentials for MSK.
    pub aws_profile: Option<String>,
    /// librdkafka properties, such as "sasl.mechanism" = "SCRAM-SHA-512". In the URL, any option with a dot is one.
    pub properties: BTreeMap<String, Secret>,
}

impl Default for KafkaConfig {
    fn default() -> Self {
        Self {
            topics: Globs::default(),
            replay_groups: Vec::new(),
            refresh: Span::from_secs(5),
            settle: Span::from_secs(30),
            token_url: None,
            scope: None,
            audience: None,
            extensions: BTreeMap::new(),
            aws_region: None,
            aws_profile: None,
            properties: BTreeMap::new(),
        }
    }
}

/// All that is needed to create one librdkafka client.
#[derive(Clone)]
pub struct ClientSettings {
    pub properties: ClientConfig,
    /// `None` unless the client signs in with a token.
    pub tokens: Option<Arc<TokenSource>>,
}

/// Checks the source's config, and returns it with the URL's options moved into its `kafka` table.
pub fn resolve(source: &SourceConfig) -> Result<SourceConfig, SourceError> {
    let wrong = |problem: String| Err(SourceError::Config(problem));
    let endpoint = source.endpoint()?;
    let mut source = source.clone();
    if !matches!(endpoint.scheme.as_str(), "kafka" | "kafkas") {
        return wrong(format!("unknown scheme {}://: use kafka://, or kafkas:// for TLS", endpoint.scheme));
    }
    if !endpoint.path.is_empty() {
        return wrong("a Kafka URL has no path: name topics with ?topics=NAME".into());
    }
    if endpoint.scheme == "kafka" && endpoint.tls != Default::default() {
        return wrong("certificates are set, but kafka:// does not use TLS: use kafkas://".into());
    }
    let config = &mut source.kafka;
    for (key, value) in endpoint.options() {
        let span = || value.parse().map_err(|error| SourceError::Config(format!("the URL option {key}: {error}")));
        match key {
            "topics" => config.topics = Globs::new(value.split(',')),
            "replay_group" | "replay_groups" => config.replay_groups.extend(value.split(',').map(str::to_owned)),
            "refresh" => config.refresh = span()?,
            "settle" => config.settle = span()?,
            "token_url" => config.token_url = Some(value.into()),
            "scope" => config.scope = Some(value.into()),
            "audience" => config.audience = Some(value.into()),
            "extensions" => config.extensions = parse_extensions(value)?,
            "aws_region" => config.aws_region = Some(value.into()),
            "aws_profile" => config.aws_profile = Some(value.into()),
            _ if key.contains('.') => _ = config.properties.insert(key.to_owned(), value.into()),
            _ => {
                return wrong(format!(
                    "unknown URL option {key}: use topics, replay_groups, refresh, settle, token_url, scope, audience, \
                     extensions, aws_region, aws_profile, ca, replay or a librdkafka property"
                ));
            }
        }
    }
    if config.refresh < MIN_REFRESH {
        return wrong(format!("refresh must be at least {MIN_REFRESH}"));
    }
    if config.replay_groups.iter().any(String::is_empty) {
        return wrong("a replay group has no name".into());
    }
    for (key, value) in &config.properties {
        check_property(key, value)?;
    }
    sign_in::check(config, &endpoint).map_err(|problem| SourceError::Config(problem.into()))?;
    Ok(source)
}

fn parse_extensions(list: &str) -> Result<BTreeMap<String, String>, SourceError> {
    let pairs = list.split(',').map(|pair| pair.split_once('=').map(|(name, value)| (name.into(), value.into())));
    let extensions: Option<_> = pairs.collect();
    extensions.ok_or_else(|| SourceError::Config("the URL option extensions must be NAME=VALUE,NAME=VALUE".into()))
}

/// Checks one librdkafka property. The error is dlqd's own, because librdkafka's would quote a value that may be
/// secret.
fn check_property(key: &str, value: &Secret) -> Result<(), SourceError> {
    // librdkafka also takes a topic's property with this prefix.
    let problem = if RESERVED.contains(&key.strip_prefix("topic.").unwrap_or(key)) {
        "is set by dlqd and cannot be changed"
    } else if key.starts_with("sasl.oauthbearer.") && key != "sasl.oauthbearer.config" {
        "is not used: for OIDC, set token_url, and give the client's id and secret as the user and password"
    } else {
        match ClientConfig::new().set(key, value.expose()).create_native_config() {
            Ok(_) => return Ok(()),
            Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..)) => "does not exist",
            Err(_) => "has a value that is not valid, or not supported by this build",
        }
    };
    Err(SourceError::Config(format!("the librdkafka property {key} {problem}")))
}

impl KafkaConfig {
    /// The properties of a consumer that reads dead letters.
    pub fn consumer(&self, endpoint: &Endpoint) -> ClientSettings {
        // A larger fetch is faster over a slow link. But it is decompressed whole, and stack traces grow thirty times,
        // so its size sets the memory. The broker still returns a record that is larger than this, on its own.
        let tuning = [
            ("fetch.max.bytes", "1048576"),
            ("queued.max.messages.kbytes", "4096"),
            ("queued.min.messages", "5000"),
            ("fetch.queue.backoff.ms", "2"),
            ("fetch.wait.max.ms", "250"),
            ("topic.metadata.refresh.interval.ms", "30000"),
        ];
        let safety = [
            ("enable.auto.commit", "false"),
            ("auto.commit.enable", "false"),
            ("enable.auto.offset.store", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("isolation.level", "read_committed"),
        ];
        self.client(endpoint, &tuning, &safety)
    }

    /// The properties of the producer that publishes replays.
    pub fn producer(&self, endpoint: &Endpoint) -> ClientSettings {
        // Keys go where Java's producer would put them, and the topic alone limits a record's size.
        let tuning = [("partitioner", "murmur2_random"), ("message.max.bytes", "100000000"), ("batch.size", "16384")];
        self.client(endpoint, &tuning, &[("enable.idempotence", "true"), ("message.timeout.ms", "30000")])
    }

    /// The properties that every client shares. The user may override `tuning`, but not `safety`.
    fn client(&self, endpoint: &Endpoint, tuning: &[(&str, &str)], safety: &[(&str, &str)]) -> ClientSettings {
        let mut client = ClientConfig::new();
        client.set_log_level(RDKafkaLogLevel::Emerg);
        client.set("client.id", "dlqd").set("socket.keepalive.enable", "true").set("reconnect.backoff.max.ms", "2000");
        for &(key, value) in tuning {
            client.set(key, value);
        }
        let files = [("ca", &endpoint.tls.ca), ("certificate", &endpoint.tls.cert), ("key", &endpoint.tls.key)];
        for (kind, path) in files {
            if let Some(path) = path {
                client.set(format!("ssl.{kind}.location"), path.to_string_lossy());
            }
        }
        for (key, value) in &self.properties {
            client.set(if key == "sasl.mechanisms" { "sasl.mechanism" } else { key }, value.expose());
        }
        if endpoint.scheme == "kafkas" {
            trust_system_certificates(&mut client, |variable| std::env::var_os(variable).is_some());
        }
        let tokens = TokenSource::new(self, endpoint).map(Arc::new);
        if tokens.is_some() {
            client.set("sasl.mechanism", "OAUTHBEARER");
        } else {
            if let Some(username) = &endpoint.username {
                client.set("sasl.username", username);
            }
            if let Some(password) = &endpoint.password {
                client.set("sasl.password", password.expose());
            }
        }
        let sasl = ["sasl.username", "sasl.password", "sasl.mechanism"].iter().any(|key| client.get(key).is_some());
        if sasl {
            let mechanism = client.get("sasl.mechanism").unwrap_or("PLAIN").to_ascii_uppercase();
            client.set("sasl.mechanism", mechanism);
        }
        let transport = if endpoint.scheme == "kafkas" { "ssl" } else { "plaintext" };
        client.set("security.protocol", if sasl { format!("sasl_{transport}") } else { transport.to_owned() });
        let servers = endpoint.hosts.iter().map(|(host, port)| format!("{host}:{}", port.unwrap_or(DEFAULT_PORT)));
        client.set("bootstrap.servers", servers.collect::<Vec<_>>().join(","));
        for &(key, value) in safety {
            client.set(key, value);
        }
        client.set("allow.auto.create.topics", "false").set("enable.metrics.push", "false");
        ClientSettings { properties: client, tokens }
    }
}

/// Makes librdkafka search the usual places for the system's certificates, unless the user has named others.
/// A bundled OpenSSL would look only in a folder that most systems do not have.
fn trust_system_certificates(client: &mut ClientConfig, is_in_environment: impl Fn(&str) -> bool) {
    let is_configured = ["ssl.ca.location", "ssl.ca.pem"].iter().any(|key| client.get(key).is_some());
    if !is_configured && !is_in_environment("SSL_CERT_FILE") && !is_in_environment("SSL_CERT_DIR") {
        client.set("ssl.ca.location", "probe");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn consumer(url: &str) -> Result<ClientConfig, String> {
        let source = resolve(&SourceConfig::from_url(url)).map_err(|error| error.to_string())?;
        Ok(source.kafka.consumer(&source.endpoint().unwrap()).properties)
    }

    #[test]
    fn the_url_chooses_the_protocol() {
        for (url, protocol, mechanism) in [
            ("kafka://a", "plaintext", None),
            ("kafkas://a", "ssl", None),
            ("kafka://me:pw@a", "sasl_plaintext", Some("PLAIN")),
            ("kafkas://me:pw@a?sasl.mechanisms=scram-sha-512", "sasl_ssl", Some("SCRAM-SHA-512")),
        ] {
            let client = consumer(url).unwrap();
            assert_eq!((client.get("security.protocol"), client.get("sasl.mechanism")), (Some(protocol), mechanism));
            assert_eq!(client.get("bootstrap.servers"), Some("a:9092"));
        }
    }

    #[test]
    fn the_systems_certificates_are_trusted_unless_others_are_named() {
        let location = |property: &str, variable: &str| {
            let mut client = ClientConfig::new();
            client.set(property, "named");
            trust_system_certificates(&mut client, |name| name == variable);
            client.get("ssl.ca.location").map(str::to_owned)
        };
        assert_eq!(location("client.id", "HOME").as_deref(), Some("probe"));
        assert_eq!(location("ssl.ca.location", "HOME").as_deref(), Some("named"));
        assert_eq!(location("ssl.ca.pem", "HOME"), None);
        assert_eq!(location("client.id", "SSL_CERT_FILE"), None);
    }

    #[test]
    fn a_property_changes_tuning_but_not_safety() {
        assert_eq!(consumer("kafka://a?fetch.wait.max.ms=7").unwrap().get("fetch.wait.max.ms"), Some("7"));
        for option in ["enable.auto.commit=true", "group.id=billing", "topic.auto.offset.reset=latest"] {
            let error = consumer(&format!("kafka://a?{option}")).unwrap_err();
            assert!(error.ends_with("is set by dlqd and cannot be changed"), "{error}");
        }
    }

    #[test]
    fn a_mistake_is_named_without_its_value() {
        for (url, named) in [
            ("kafka://a?sasl.pasword=hunter2", "sasl.pasword does not exist"),
            ("kafka://a?socket.timeout.ms=hunter2", "socket.timeout.ms has a value"),
            ("kafka://a?password=hunter2", "unknown URL option password"),
            ("kafka://a/orders-dlt", "no path"),
            ("kafka://a?ca=ca.pem", "use kafkas://"),
            ("kafka://a?refresh=0s", "at least"),
            ("kafka://a?token_url=https://issuer/token", "needs the client's id"),
            ("kafka://a?sasl.oauthbearer.client.secret=hunter2", "set token_url"),
            ("kafka://me:hunter2@a?token_url=https://issuer&sasl.mechanism=PLAIN", "remove sasl.mechanism"),
            ("kafka://a?aws_region=eu-west-1", "needs TLS"),
            ("kafkas://a?aws_region=on", "must be a region"),
            ("kafkax://a", "unknown scheme"),
        ] {
            let error = consumer(url).unwrap_err();
            assert!(error.contains(named) && !error.contains("hunter2"), "{error}");
        }
    }
}
