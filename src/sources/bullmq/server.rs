//! From a URL to the masters behind it: one server, a Sentinel's choice, or a cluster's shards.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ErrorKind, IntoConnectionInfo, RedisConnectionInfo,
    RedisError, TlsCertificates, Value, cmd,
};

use super::BullMqConfig;
use super::reply::Reply;
use crate::model::Secret;
use crate::sources::{Endpoint, SourceError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Server {
    /// The URL's hosts, and then the masters that a cluster has named, in case those hosts are gone.
    seeds: Mutex<Vec<Node>>,
    login: RedisConnectionInfo,
    sentinel: Option<Sentinel>,
    tls: Option<TlsCertificates>,
}

struct Sentinel {
    master: String,
    login: RedisConnectionInfo,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    host: String,
    port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Topology {
    Alone(Node),
    /// The master that Sentinel names.
    Elected(Node),
    Cluster(Vec<(RangeInclusive<u16>, Node)>),
}

impl Server {
    pub fn new(endpoint: &Endpoint, config: &BullMqConfig) -> Result<Self, SourceError> {
        let wrong = |problem: &str| SourceError::Config(problem.into());
        let (scheme, form) = endpoint.scheme.split_once('+').unwrap_or((&endpoint.scheme, ""));
        if !matches!((scheme, form), ("redis" | "rediss", "" | "cluster" | "sentinel")) {
            return Err(wrong("unknown scheme: use redis:// or redis+sentinel://, and rediss for TLS"));
        }
        let mut sentinel_password = config.sentinel_password.clone();
        for (key, value) in endpoint.options() {
            match key {
                "sentinel_password" => sentinel_password = Some(value.into()),
                _ => return Err(wrong(&format!("unknown URL option {key}: use ca, replay or sentinel_password"))),
            }
        }
        let (sentinel, database) = match (form, endpoint.path.split_once('/').unwrap_or((&endpoint.path, ""))) {
            ("sentinel", ("", _)) => return Err(wrong("the URL must name the master: redis+sentinel://host/mymaster")),
            ("sentinel", (master, database)) => {
                let login = login(config.sentinel_username.as_deref(), sentinel_password.as_ref());
                (Some(Sentinel { master: master.into(), login }), database)
            }
            _ => (None, endpoint.path.trim_end_matches('/')),
        };
        let database: u32 = match database {
            "" => 0,
            number => number.parse().map_err(|_| wrong("the URL's path must be a database number, as in /0"))?,
        };
        let usual_port = if sentinel.is_some() { 26379 } else { 6379 };
        let node = |(host, port): &(String, Option<u16>)| Node {
            host: host.trim_matches(['[', ']']).into(),
            port: port.unwrap_or(usual_port),
        };
        let tls = certificates(endpoint)?;
        if scheme == "redis" && (tls.root_cert.is_some() || tls.client_tls.is_some()) {
            return Err(wrong("certificates are set, but the URL does not ask for TLS: start it with rediss"));
        }
        Ok(Self {
            seeds: Mutex::new(endpoint.hosts.iter().map(node).collect()),
            login: login(endpoint.username.as_deref(), endpoint.password.as_ref()).set_db(database.into()),
            sentinel,
            tls: (scheme == "rediss").then_some(tls),
        })
    }

    /// Asks each seed in turn, until one answers.
    pub async fn topology(&self) -> Result<Topology, SourceError> {
        let seeds = self.seeds.lock().unwrap().clone();
        let mut first_error = None;
        for seed in seeds {
            let answer = match &self.sentinel {
                Some(sentinel) => self.ask_sentinel(&seed, sentinel).await,
                None => self.ask_server(&seed).await,
            };
            match answer {
                Ok(topology) => {
                    // A seed that hangs is not asked first again.
                    self.seeds.lock().unwrap().sort_by_key(|node| *node != seed);
                    return Ok(topology);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| SourceError::Config("the URL has no host".into())))
    }

    pub async fn connect(&self, node: &Node) -> Result<MultiplexedConnection, SourceError> {
        self.connect_as(node, &self.login).await
    }

    async fn ask_sentinel(&self, seed: &Node, sentinel: &Sentinel) -> Result<Topology, SourceError> {
        let mut connection = self.connect_as(seed, &sentinel.login).await?;
        let reply: Value = (cmd("SENTINEL").arg("get-master-addr-by-name").arg(&sentinel.master))
            .query_async(&mut connection)
            .await
            .map_err(|error| explain(&error, &format!("asking the Sentinel at {seed} for the master")))?;
        let unknown = || SourceError::Unavailable(format!("the Sentinel at {seed} has no master {}", sentinel.master));
        seed.peer(&reply).map(Topology::Elected).ok_or_else(unknown)
    }

    async fn ask_server(&self, seed: &Node) -> Result<Topology, SourceError> {
        let mut connection = self.connect(seed).await?;
        let failed = |error| explain(&error, &format!("connecting to {seed}"));
        // HELLO needs no permission. Redis 5 and some proxies do not know it.
        let hello = match cmd("HELLO").arg(2).query_async(&mut connection).await {
            Err(error) if error.code() == Some("ERR") => Value::Nil,
            reply => reply.map_err(failed)?,
        };
        match hello.field("mode").text() {
            Some("sentinel") => Err(SourceError::Config(format!(
                "{seed} is a Sentinel: write the URL as redis+sentinel://{seed}/MASTER_NAME"
            ))),
            Some("cluster") => {
                let slots: Value = cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await.map_err(failed)?;
                let shard = |range: &Value| {
                    let slot = |index| u16::try_from(range.item(index).number()?).ok();
                    Some((slot(0)?..=slot(1)?, seed.peer(range.item(2))?))
                };
                let mut shards: Vec<_> = slots.items().iter().filter_map(shard).collect();
                if shards.is_empty() {
                    return Err(SourceError::Unavailable(format!("the cluster at {seed} has no slots assigned")));
                }
                shards.sort_by_key(|(slots, _)| *slots.start());
                let mut seeds = self.seeds.lock().unwrap();
                for (_, node) in &shards {
                    if !seeds.contains(node) {
                        seeds.push(node.clone());
                    }
                }
                Ok(Topology::Cluster(shards))
            }
            _ => Ok(Topology::Alone(seed.clone())),
        }
    }

    async fn connect_as(&self, node: &Node, login: &RedisConnectionInfo) -> Result<MultiplexedConnection, SourceError> {
        let Node { host, port } = node.clone();
        let address = match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let connect = async {
            let info = (address.into_connection_info()?)
                .set_redis_settings(login.clone())
                .set_tcp_settings(TcpSettings::default().set_nodelay(true));
            let client = match &self.tls {
                Some(certificates) => Client::build_with_tls(info, certificates.clone())?,
                None => Client::open(info)?,
            };
            let timeouts = AsyncConnectionConfig::new()
                .set_connection_timeout(Some(CONNECT_TIMEOUT))
                .set_response_timeout(Some(RESPONSE_TIMEOUT));
            client.get_multiplexed_async_connection_with_config(&timeouts).await
        };
        connect.await.map_err(|error| explain(&error, &format!("connecting to {node}")))
    }
}

impl Node {
    /// Reads a host and port that this node gave. No host means its own.
    fn peer(&self, reply: &Value) -> Option<Self> {
        let host = reply.item(0).text().filter(|host| !host.is_empty()).unwrap_or(&self.host);
        Some(Self { host: host.into(), port: reply.item(1).number()?.try_into().ok()? })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

/// Redis quotes keys and arguments in some errors, and those hold job ids, so they are put in other words.
pub fn explain(error: &RedisError, doing: &str) -> SourceError {
    let first_in_transaction = error.clone().into_server_errors().and_then(|all| Some(all.first()?.1.clone().into()));
    let error: &RedisError = first_in_transaction.as_ref().unwrap_or(error);
    let denied = |why: &str| SourceError::Denied(format!("{doing}: {why}"));
    let unavailable = |why: &str| SourceError::Unavailable(format!("{doing}: {why}"));
    let detail = error.detail().unwrap_or_default();
    match error.code() {
        _ if error.kind() == ErrorKind::AuthenticationFailed => denied("Redis refused the user name or password"),
        Some("NOAUTH" | "WRONGPASS") => denied("Redis asks for a password"),
        Some("NOPERM") => match refused_command(error) {
            Some(command) => denied(&format!("the Redis user lacks the permission +{command}")),
            None => denied("the Redis user has no access to these keys"),
        },
        Some(code) => unavailable(&format!("{code} {}", detail.split(", with args").next().unwrap_or_default())),
        None if error.is_timeout() => unavailable("Redis did not answer in time"),
        None if error.kind() == ErrorKind::Parse => unavailable("the answer is not Redis's; is it a TLS port?"),
        None => unavailable(&error.to_string()),
    }
}

pub fn refused_command(error: &RedisError) -> Option<&str> {
    error.detail()?.split_once("to run the '")?.1.split('\'').next()
}

fn login(username: Option<&str>, password: Option<&Secret>) -> RedisConnectionInfo {
    let login = RedisConnectionInfo::default().set_skip_set_lib_name();
    let password = password.map(Secret::expose);
    match (username, password) {
        // Without a password the client would skip AUTH, and silently be the default user.
        (Some(username), _) => login.set_username(username).set_password(password.unwrap_or_default()),
        (None, Some(password)) => login.set_password(password),
        (None, None) => login,
    }
}

fn certificates(endpoint: &Endpoint) -> Result<TlsCertificates, SourceError> {
    let read = |path: &Option<PathBuf>| {
        let Some(path) = path else { return Ok(None) };
        let unreadable = |error| SourceError::Config(format!("cannot read {}: {error}", path.display()));
        std::fs::read(path).map(Some).map_err(unreadable)
    };
    let client_tls = match (read(&endpoint.tls.cert)?, read(&endpoint.tls.key)?) {
        (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig { client_cert, client_key }),
        (None, None) => None,
        _ => return Err(SourceError::Config("tls.cert and tls.key must be set together".into())),
    };
    Ok(TlsCertificates { client_tls, root_cert: read(&endpoint.tls.ca)? })
}
