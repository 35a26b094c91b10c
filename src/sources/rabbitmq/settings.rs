//! The `rabbitmq` table and the URL's options, checked and combined.

use std::path::Path;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::model::{Globs, Secret, Span};
use crate::sources::{Endpoint, SourceConfig, SourceError, TlsConfig};

const SHORTEST_POLL: Span = Span::from_millis(100);

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RabbitMqConfig {
    /// The management API, if it is not on the broker's host at port 15672 (15671 with amqps://).
    /// It may hold credentials of its own. `?management=URL` in the source's URL does the same.
    pub management: Option<Secret>,
    /// Whether dlqd binds a queue of its own beside each dead letter queue, to see job types and causes.
    /// `?tap=on` in the URL does the same.
    pub tap: TapMode,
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

pub struct Settings {
    /// With the URL's options applied to its `rabbitmq` table.
    pub source: SourceConfig,
    /// `None` is every vhost that the user can see.
    pub vhost: Option<String>,
    pub watcher: Access,
    pub replayer: Access,
    pub api: Api,
}

/// How to reach the broker over AMQP.
pub struct Access {
    pub hosts: Vec<(String, u16)>,
    pub username: String,
    pub password: Secret,
    pub tls: Option<Arc<ClientConfig>>,
}

/// How to reach the management API.
#[derive(Clone)]
pub struct Api {
    /// Without credentials.
    pub urls: Vec<Url>,
    pub username: String,
    pub password: Secret,
    pub tls: Arc<ClientConfig>,
}

impl Settings {
    pub fn new(source: &SourceConfig) -> Result<Self, SourceError> {
        let endpoint = source.endpoint()?;
        let mut source = source.clone();
        apply_options(&endpoint, &mut source.rabbitmq).map_err(SourceError::Config)?;
        let secure = endpoint.scheme == "amqps";
        let (scheme, port) = if secure { ("https", 15671) } else { ("http", 15672) };
        let urls: Vec<_> = match &source.rabbitmq.management {
            Some(url) => vec![url.expose().to_owned()],
            None => endpoint.hosts.iter().map(|(host, _)| format!("{scheme}://{host}:{port}")).collect(),
        };
        let parse = |url: &String| Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut urls: Vec<_> = urls.iter().map(parse).collect::<Option<_>>().ok_or_else(|| {
            SourceError::Config("the management address must be a URL such as http://host:15672".into())
        })?;
        let tls = client_tls(&endpoint.tls, secure || urls.iter().any(|url| url.scheme() == "https"))?;
        let access = |endpoint: &Endpoint| Access {
            hosts: (endpoint.hosts.iter())
                .map(|(host, port)| (host.clone(), port.unwrap_or(if secure { 5671 } else { 5672 })))
                .collect(),
            username: endpoint.username.clone().unwrap_or_else(|| "guest".into()),
            password: endpoint.password.clone().unwrap_or_else(|| "guest".into()),
            tls: secure.then(|| tls.clone()),
        };
        let watcher = access(&endpoint);
        let replayer = access(&source.replay_endpoint()?);
        let mut username = watcher.username.clone();
        let mut password = watcher.password.clone();
        for url in urls.iter_mut().filter(|url| !url.username().is_empty()) {
            let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
            username = decode(url.username());
            password = decode(url.password().unwrap_or("")).as_str().into();
            _ = (url.set_username(""), url.set_password(None));
        }
        let vhost = (!endpoint.path.is_empty()).then_some(endpoint.path);
        Ok(Self { source, vhost, watcher, replayer, api: Api { urls, username, password, tls } })
    }

    pub fn config(&self) -> &RabbitMqConfig {
        &self.source.rabbitmq
    }
}

fn apply_options(endpoint: &Endpoint, config: &mut RabbitMqConfig) -> Result<(), String> {
    for option in endpoint.options() {
        match option {
            ("management", url) => config.management = Some(url.into()),
            ("poll", span) => config.poll = span.parse().map_err(|error| format!("the URL option poll: {error}"))?,
            ("tap", "off") => config.tap = TapMode::Off,
            ("tap", "on") => config.tap = TapMode::On,
            ("tap", "durable") => config.tap = TapMode::Durable,
            ("tap", _) => return Err("the URL option tap must be off, on or durable".into()),
            (name, _) => {
                return Err(format!("unknown URL option {name}: RabbitMQ takes management, tap, poll, ca and replay"));
            }
        }
    }
    if config.poll < SHORTEST_POLL { Err(format!("poll must be at least {SHORTEST_POLL}")) } else { Ok(()) }
}

/// One configuration serves AMQP and HTTP. The system's roots are loaded only if they will be used.
fn client_tls(files: &TlsConfig, used: bool) -> Result<Arc<ClientConfig>, SourceError> {
    let wrong = |error: rustls::Error| SourceError::Config(format!("TLS: {error}"));
    let unreadable = |path: &Path, error| SourceError::Config(format!("cannot read {}: {error}", path.display()));
    let certificates = |path: &Path| {
        let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        match all.map_err(|error| unreadable(path, error))? {
            none if none.is_empty() => Err(SourceError::Config(format!("{} holds no certificate", path.display()))),
            all => Ok(all),
        }
    };
    crate::net::install_tls();
    let provider =
        CryptoProvider::get_default().cloned().ok_or_else(|| wrong(rustls::Error::General("no provider".into())))?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(wrong)?;
    let builder = if used && files.ca.is_none() {
        builder.with_platform_verifier().map_err(wrong)?
    } else {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(files.ca.as_deref().map(certificates).transpose()?.unwrap_or_default());
        builder.with_root_certificates(roots)
    };
    Ok(Arc::new(match (&files.cert, &files.key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(cert), Some(key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
            builder.with_client_auth_cert(certificates(cert)?, key).map_err(wrong)?
        }
        _ => return Err(SourceError::Config("tls.cert and tls.key must be given together".into())),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(url: &str) -> Result<Settings, SourceError> {
        Settings::new(&SourceConfig::from_url(url))
    }

    #[test]
    fn the_management_address_follows_the_hosts() {
        let plain = settings("amqp://a,[::1]:5673/%2F").unwrap();
        assert_eq!(
            plain.api.urls.iter().map(Url::as_str).collect::<Vec<_>>(),
            ["http://a:15672/", "http://[::1]:15672/"]
        );
        assert_eq!((plain.vhost.as_deref(), plain.watcher.hosts[0].1), (Some("/"), 5672));
        let secure = settings("amqps://a/").unwrap();
        assert_eq!((secure.api.urls[0].as_str(), secure.watcher.hosts[0].1), ("https://a:15671/", 5671));
        assert_eq!(secure.vhost, None);
    }

    #[test]
    fn credentials_leave_the_management_address() {
        let api = settings("amqp://u:p@a?management=http://reader:hunter2@b/rabbit").unwrap().api;
        assert_eq!((api.urls[0].as_str(), &*api.username), ("http://b/rabbit", "reader"));
        assert_eq!(api.password.expose(), "hunter2");
    }

    #[test]
    fn a_wrong_option_is_named() {
        for (option, named) in [
            ("tap=yes", "off, on or durable"),
            ("tapp=on", "unknown URL option tapp"),
            ("poll=0s", "at least"),
            ("poll=5", "give a unit"),
            ("management=host:15672", "must be a URL"),
            ("ca=/no/such.pem", "cannot read /no/such.pem"),
        ] {
            let error = settings(&format!("amqp://a?{option}")).err().unwrap().to_string();
            assert!(error.contains(named), "{error}");
        }
    }
}
