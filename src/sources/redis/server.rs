//! Finds the Redis masters behind a URL, and connects to them.
//!
//! A URL can name one server, the Sentinels that know the current master, or any nodes of a cluster.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo,
    RedisFuture, RedisResult, TlsCertificates, Value, cmd,
};

use super::errors::explain;
use super::reply::ReplyExt;
use crate::model::Secret;
use crate::sources::{Endpoint, SourceConfig, SourceError};

/// A longer wait suits a slower link, and delays the move to the next host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A longer wait rides out a busy Redis, and delays the report that it hangs.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The addresses and credentials of one Redis deployment.
pub struct RedisServer {
    /// The nodes to ask for the topology: the URL's hosts, and the masters that a cluster has named since.
    seeds: Mutex<Vec<NodeAddress>>,
    /// The URL's hosts that are names, and not IP addresses.
    host_names: Vec<String>,
    login: RedisConnectionInfo,
    sentinel: Option<Sentinel>,
    tls: Option<TlsCertificates>,
}

struct Sentinel {
    /// The name under which the Sentinels know the master.
    master: String,
    login: RedisConnectionInfo,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeAddress {
    host: String,
    port: u16,
}

/// The masters that hold the data at one moment.
#[derive(Clone, Debug, PartialEq)]
pub enum Topology {
    /// One server, or a proxy that looks like one.
    Single(NodeAddress),
    SentinelMaster(NodeAddress),
    Cluster(Vec<Shard>),
}

/// A range of a cluster's hash slots, and the master that holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    pub slots: RangeInclusive<u16>,
    pub master: NodeAddress,
}

impl RedisServer {
    /// Checks the URL and reads the certificate files. It does not connect.
    pub fn new(endpoint: &Endpoint, config: &SourceConfig) -> Result<Self, SourceError> {
        let wrong = |problem: &str| SourceError::Config(problem.into());
        let (scheme, scheme_suffix) = endpoint.scheme.split_once('+').unwrap_or((&endpoint.scheme, ""));
        if !matches!((scheme, scheme_suffix), ("redis" | "rediss", "" | "cluster" | "sentinel")) {
            return Err(wrong("unknown scheme: use redis:// or redis+sentinel://, and rediss for TLS"));
        }
        let mut sentinel_password = config.bullmq.sentinel_password.clone();
        for (key, value) in endpoint.options() {
            match key {
                "sentinel_password" => sentinel_password = Some(value.into()),
                _ => {
                    return Err(wrong(&format!("unknown URL option {key}: use ca, replay, type or sentinel_password")));
                }
            }
        }
        let (sentinel, database) = match (scheme_suffix, endpoint.path.split_once('/').unwrap_or((&endpoint.path, "")))
        {
            ("sentinel", ("", _)) => return Err(wrong("the URL must name the master: redis+sentinel://host/mymaster")),
            ("sentinel", (master, database)) => {
                let login = login(config.bullmq.sentinel_username.as_deref(), sentinel_password.as_ref());
                (Some(Sentinel { master: master.into(), login }), database)
            }
            _ => (None, endpoint.path.trim_end_matches('/')),
        };
        let database: u32 = match database {
            "" => 0,
            number => number.parse().map_err(|_| wrong("the URL's path must be a database number, as in /0"))?,
        };
        let usual_port = if sentinel.is_some() { 26379 } else { 6379 };
        let node = |(host, port): &(String, Option<u16>)| NodeAddress {
            host: host.trim_matches(['[', ']']).into(),
            port: port.unwrap_or(usual_port),
        };
        let tls = certificates(endpoint)?;
        if scheme == "redis" && (tls.root_cert.is_some() || tls.client_tls.is_some()) {
            return Err(wrong("certificates are set, but the URL does not ask for TLS: start it with rediss"));
        }
        let seeds: Vec<NodeAddress> = endpoint.hosts.iter().map(node).collect();
        Ok(Self {
            host_names: seeds.iter().filter(|seed| seed.ip().is_none()).map(|seed| seed.host.clone()).collect(),
            seeds: Mutex::new(seeds),
            login: login(endpoint.username.as_deref(), endpoint.password.as_ref()).set_db(database.into()),
            sentinel,
            tls: (scheme == "rediss").then_some(tls),
        })
    }

    /// Fails if the masters are no longer the `known` ones. A master that was replaced can go on answering as if
    /// nothing had happened.
    pub async fn check_topology(&self, known: &Topology) -> Result<(), SourceError> {
        if !matches!(known, Topology::Single(_)) && self.topology().await.is_ok_and(|topology| topology != *known) {
            return Err(SourceError::Unavailable("Redis has failed over".into()));
        }
        Ok(())
    }

    /// Finds the current masters. It asks each seed in turn, until one answers.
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
                    // The seed that answered moves to the front, so that one that hangs is not asked first again.
                    self.seeds.lock().unwrap().sort_by_key(|node| *node != seed);
                    return Ok(topology);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| SourceError::Config("the URL has no host".into())))
    }

    pub async fn connect(&self, node: &NodeAddress) -> Result<MultiplexedConnection, SourceError> {
        self.connect_as(node, &self.login).await
    }

    async fn ask_sentinel(&self, seed: &NodeAddress, sentinel: &Sentinel) -> Result<Topology, SourceError> {
        let mut connection = self.connect_as(seed, &sentinel.login).await?;
        let reply: Value = cmd("SENTINEL")
            .arg(("get-master-addr-by-name", &sentinel.master))
            .query_async(&mut connection)
            .await
            .map_err(|error| explain(&error, &format!("asking the Sentinel at {seed} for the master")))?;
        let unknown = || SourceError::Unavailable(format!("the Sentinel at {seed} has no master {}", sentinel.master));
        seed.peer(&reply).map(Topology::SentinelMaster).ok_or_else(unknown)
    }

    /// Asks a server whether it is part of a cluster, and if so, which masters that has.
    async fn ask_server(&self, seed: &NodeAddress) -> Result<Topology, SourceError> {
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
                    Some(Shard { slots: slot(0)?..=slot(1)?, master: seed.peer(range.item(2))? })
                };
                let mut shards: Vec<_> = slots.items().iter().filter_map(shard).collect();
                if shards.is_empty() {
                    return Err(SourceError::Unavailable(format!("the cluster at {seed} has no slots assigned")));
                }
                shards.sort_by_key(|shard| *shard.slots.start());
                let mut seeds = self.seeds.lock().unwrap();
                for shard in &shards {
                    if !seeds.contains(&shard.master) {
                        seeds.push(shard.master.clone());
                    }
                }
                Ok(Topology::Cluster(shards))
            }
            _ => Ok(Topology::Single(seed.clone())),
        }
    }

    /// Connects to `node` with these credentials.
    async fn connect_as(
        &self,
        node: &NodeAddress,
        login: &RedisConnectionInfo,
    ) -> Result<MultiplexedConnection, SourceError> {
        let error = match self.open_connection(node, &node.host, login).await {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        // Some managed clusters announce their nodes by IP address, while each node's certificate holds only the name
        // in the URL. The user trusts that name, so a node that proves it is accepted.
        let may_be_wrong_name = self.tls.is_some() && node.ip().is_some() && error.is_io_error() && !error.is_timeout();
        if may_be_wrong_name {
            for name in &self.host_names {
                if let Ok(connection) = self.open_connection(node, name, login).await {
                    return Ok(connection);
                }
            }
        }
        Err(explain(&error, &format!("connecting to {node}")))
    }

    /// Connects to `node`. With TLS, its certificate must be valid for `server_name`.
    async fn open_connection(
        &self,
        node: &NodeAddress,
        server_name: &str,
        login: &RedisConnectionInfo,
    ) -> RedisResult<MultiplexedConnection> {
        let host = server_name.to_owned();
        let address = match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port: node.port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, node.port),
        };
        let info = address
            .into_connection_info()?
            .set_redis_settings(login.clone())
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = match &self.tls {
            Some(certificates) => Client::build_with_tls(info, certificates.clone())?,
            None => Client::open(info)?,
        };
        let mut settings = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(RESPONSE_TIMEOUT));
        if let Some(ip) = node.ip() {
            settings = settings.set_dns_resolver(FixedAddress(ip));
        }
        client.get_multiplexed_async_connection_with_config(&settings).await
    }
}

/// A resolver that gives one IP address for every name.
struct FixedAddress(IpAddr);

impl AsyncDNSResolver for FixedAddress {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        let addresses: Box<dyn Iterator<Item = SocketAddr> + Send> = Box::new(std::iter::once((self.0, port).into()));
        Box::pin(std::future::ready(Ok(addresses)))
    }
}

impl NodeAddress {
    fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// Reads a host and port from this node's reply. An empty host means the node's own.
    fn peer(&self, reply: &Value) -> Option<Self> {
        let host = reply.item(0).text().filter(|host| !host.is_empty()).unwrap_or(&self.host);
        Some(Self { host: host.into(), port: reply.item(1).number()?.try_into().ok()? })
    }
}

impl fmt::Display for NodeAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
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

/// Reads the certificate files that the URL or the config names.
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
