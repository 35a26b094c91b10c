//! The settings of a RabbitMQ source: its `rabbitmq` table and its URL, checked and combined.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::failover::Addresses;
use crate::model::{Globs, Secret, Span};
use crate::sources::tls::client_tls;
use crate::sources::{Endpoint, SourceConfig, SourceError};

/// The shortest `poll` that is accepted. Each poll lists the whole vhost, which costs the broker.
const SHORTEST_POLL: Span = Span::from_millis(100);
/// The highest `peek` that is accepted. Each read takes the whole queue, and the ledger has a hash of each message.
pub const HIGHEST_PEEK: u64 = 10_000;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RabbitMqConfig {
    /// The management API, if it is not on the broker's host at port 15672 (15671 with amqps://).
    /// For a cluster, list the URL of each node, separated by commas.
    /// It may hold credentials of its own. `?management=URL` in the source's URL does the same.
    pub management: Option<Secret>,
    /// Whether dlqd binds a queue of its own beside each dead letter queue, to see job types and causes.
    /// `?tap=on` in the URL does the same.
    pub tap: TapMode,
    /// Lets dlqd read a classic dead letter queue that has no tap and no consumer, while it holds at most this many
    /// messages. They keep their order. 0 is off, and the most is 10000. `?peek=1000` in the URL does the same.
    pub peek: u64,
    /// How often to read depths and look for new queues. `?poll=5s` in the URL does the same.
    pub poll: Span,
    /// Queues to treat as dead letter queues although nothing in the broker's set-up or their name says so.
    pub dead_letter_queues: Globs,
    /// A replayed message counts as a success when it has not come back this long after a worker
    /// took it. Set it above the time that a job needs to use up its retries.
    pub settle: Span,
}

impl Default for RabbitMqConfig {
    fn default() -> Self {
        Self {
            management: None,
            tap: TapMode::Off,
            peek: 0,
            poll: Span::from_secs(10),
            dead_letter_queues: Globs::default(),
            settle: Span::from_secs(30),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TapMode {
    /// dlqd creates nothing on the broker, and sees depth only.
    Off,
    /// Taps that go when dlqd does. Queues with an at-least-once source are left untapped.
    On,
    /// Taps that outlive dlqd and also cover at-least-once sources. `dlqd cleanup` removes them.
    Durable,
}

/// Everything that the source needs to reach its broker.
pub struct RabbitSettings {
    /// The source's config, with the URL's options applied to its `rabbitmq` table.
    pub source: SourceConfig,
    /// The vhost to watch. `None` means every vhost that the user can see.
    pub vhost: Option<String>,
    /// The AMQP access for taps, scans and cleanup.
    pub watcher: AmqpAccess,
    /// The AMQP access for replays, which may be another user's.
    pub replayer: AmqpAccess,
    pub api: Arc<ApiAccess>,
}

/// How to reach the broker over AMQP.
pub struct AmqpAccess {
    /// The host and port of each node.
    pub hosts: Addresses<(String, u16)>,
    pub username: String,
    pub password: Secret,
    pub tls: Option<Arc<ClientConfig>>,
}

/// How to reach the management API.
pub struct ApiAccess {
    /// The address of each node, without credentials.
    pub urls: Addresses<Url>,
    pub username: String,
    pub password: Secret,
    pub tls: Arc<ClientConfig>,
}

impl RabbitSettings {
    pub fn new(source: &SourceConfig) -> Result<Self, SourceError> {
        let endpoint = source.endpoint()?;
        let mut source = source.clone();
        apply_options(&endpoint, &mut source.rabbitmq).map_err(SourceError::Config)?;
        let urls = management_urls(&endpoint, &source.rabbitmq)?;
        let uses_tls = is_secure(&endpoint) || urls.iter().any(|url| url.scheme() == "https");
        let tls = client_tls(&endpoint.tls, uses_tls)?;
        let watcher = AmqpAccess::new(&endpoint, &tls);
        let replayer = AmqpAccess::new(&source.replay_endpoint()?, &tls);
        let api = Arc::new(ApiAccess::new(urls, &watcher, tls));
        let vhost = if endpoint.path.is_empty() { None } else { Some(endpoint.path) };
        Ok(Self { source, vhost, watcher, replayer, api })
    }

    pub fn config(&self) -> &RabbitMqConfig {
        &self.source.rabbitmq
    }
}

impl AmqpAccess {
    fn new(endpoint: &Endpoint, tls: &Arc<ClientConfig>) -> Self {
        let default_port = if is_secure(endpoint) { 5671 } else { 5672 };
        let hosts = endpoint.hosts.iter().map(|(host, port)| (host.clone(), port.unwrap_or(default_port)));
        Self {
            hosts: Addresses::new(hosts.collect()),
            username: endpoint.username.clone().unwrap_or_else(|| "guest".into()),
            password: endpoint.password.clone().unwrap_or_else(|| "guest".into()),
            tls: is_secure(endpoint).then(|| tls.clone()),
        }
    }
}

impl ApiAccess {
    /// Credentials in any of the `urls` serve for all of them. Without any, those of `amqp` are used.
    fn new(mut urls: Vec<Url>, amqp: &AmqpAccess, tls: Arc<ClientConfig>) -> Self {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut username = amqp.username.clone();
        let mut password = amqp.password.clone();
        for url in urls.iter_mut().filter(|url| !url.username().is_empty()) {
            username = decode(url.username());
            password = decode(url.password().unwrap_or("")).as_str().into();
            _ = url.set_username("");
            _ = url.set_password(None);
        }
        Self { urls: Addresses::new(urls), username, password, tls }
    }
}

fn is_secure(endpoint: &Endpoint) -> bool {
    endpoint.scheme == "amqps"
}

/// Returns the configured addresses of the management API, or else its usual port on each AMQP host.
fn management_urls(endpoint: &Endpoint, config: &RabbitMqConfig) -> Result<Vec<Url>, SourceError> {
    let (scheme, port) = if is_secure(endpoint) { ("https", 15671) } else { ("http", 15672) };
    let texts = match &config.management {
        Some(list) => split_urls(list.expose()),
        None => endpoint.hosts.iter().map(|(host, _)| format!("{scheme}://{host}:{port}")).collect(),
    };
    let parse = |text: &String| match Url::parse(text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) && !url.host_str().unwrap_or("").contains(',') => Ok(url),
        _ => Err(SourceError::Config(
            "each management address must be a URL, as in http://node1:15672,http://node2:15672".into(),
        )),
    };
    texts.iter().map(parse).collect()
}

/// Splits a list at each comma that is followed by a URL. Any other comma may be part of a password.
fn split_urls(list: &str) -> Vec<String> {
    let mut urls = Vec::<String>::new();
    for part in list.split(',') {
        match urls.last_mut() {
            Some(last) if !part.contains("://") => *last = format!("{last},{part}"),
            _ => urls.push(part.trim().to_owned()),
        }
    }
    urls
}

/// Copies the options in the URL, such as `?tap=on`, into the config.
fn apply_options(endpoint: &Endpoint, config: &mut RabbitMqConfig) -> Result<(), String> {
    for option in endpoint.options() {
        match option {
            ("management", url) => config.management = Some(url.into()),
            ("poll", span) => config.poll = span.parse().map_err(|error| format!("the URL option poll: {error}"))?,
            ("peek", depth) => {
                config.peek = depth.parse().map_err(|_| "the URL option peek must be a number of messages")?;
            }
            ("tap", "off") => config.tap = TapMode::Off,
            ("tap", "on") => config.tap = TapMode::On,
            ("tap", "durable") => config.tap = TapMode::Durable,
            ("tap", _) => return Err("the URL option tap must be off, on or durable".into()),
            (name, _) => {
                return Err(format!(
                    "unknown URL option {name}: RabbitMQ takes management, tap, peek, poll, ca and replay"
                ));
            }
        }
    }
    if config.peek > HIGHEST_PEEK {
        return Err(format!("peek must be at most {HIGHEST_PEEK}"));
    }
    if config.poll < SHORTEST_POLL { Err(format!("poll must be at least {SHORTEST_POLL}")) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(url: &str) -> Result<RabbitSettings, SourceError> {
        RabbitSettings::new(&SourceConfig::from_url(url))
    }

    #[test]
    fn the_management_address_follows_the_hosts() {
        let plain = settings("amqp://a,[::1]:5673/%2F").unwrap();
        assert_eq!(
            plain.api.urls.all.iter().map(Url::as_str).collect::<Vec<_>>(),
            ["http://a:15672/", "http://[::1]:15672/"]
        );
        assert_eq!((plain.vhost.as_deref(), plain.watcher.hosts.all[0].1), (Some("/"), 5672));
        let secure = settings("amqps://a/").unwrap();
        assert_eq!((secure.api.urls.all[0].as_str(), secure.watcher.hosts.all[0].1), ("https://a:15671/", 5671));
        assert_eq!(secure.vhost, None);
    }

    #[test]
    fn credentials_leave_the_management_address() {
        let api = settings("amqp://u:p@a?management=http://reader:hunter2@b/rabbit").unwrap().api;
        assert_eq!((api.urls.all[0].as_str(), &*api.username), ("http://b/rabbit", "reader"));
        assert_eq!(api.password.expose(), "hunter2");
    }

    #[test]
    fn several_management_addresses_are_split_at_commas_outside_passwords() {
        let api = settings("amqp://a?management=http://reader:x,y@a:1,https://b:2/rabbit").unwrap().api;
        assert_eq!(api.urls.all.iter().map(Url::as_str).collect::<Vec<_>>(), ["http://a:1/", "https://b:2/rabbit"]);
        assert_eq!(api.password.expose(), "x,y");
    }

    #[test]
    fn a_wrong_option_is_named() {
        for (option, named) in [
            ("tap=yes", "off, on or durable"),
            ("tapp=on", "unknown URL option tapp"),
            ("peek=on", "a number of messages"),
            ("peek=10001", "at most 10000"),
            ("poll=0s", "at least"),
            ("poll=5", "give a unit"),
            ("management=host:15672", "must be a URL"),
            ("management=http://a,b", "must be a URL"),
            ("ca=/no/such.pem", "cannot read /no/such.pem"),
        ] {
            let error = settings(&format!("amqp://a?{option}")).err().unwrap().to_string();
            assert!(error.contains(named), "{error}");
        }
    }
}
