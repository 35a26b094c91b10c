//! Opens an AMQP connection: chooses a node, connects, signs in, and agrees on limits.

use std::io;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use foldhash::HashMap;
use rustls::pki_types::ServerName;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::wire::{HEARTBEAT_SECONDS, Wire};
use super::{AmqpConnection, Channel, methods};
use crate::sources::SourceError;
use crate::sources::rabbitmq::settings::AmqpAccess;

/// How long one node may take to connect and sign in. RabbitMQ gives a client the same time.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a node has before the next one is tried too. A shorter time would open spare connections on slow links.
const HEAD_START: Duration = Duration::from_secs(1);
/// The frame size to use when the broker sets no limit. It is RabbitMQ's default.
const DEFAULT_FRAME_BYTES: u32 = 128 << 10;
/// The smallest frame size that AMQP allows.
const MIN_FRAME_BYTES: u32 = 4096;

impl AmqpConnection {
    /// Connects to the first node that completes the handshake.
    pub async fn open(access: &AmqpAccess, vhost: &str) -> Result<Self, SourceError> {
        access.hosts.first_answer(HEAD_START, |(host, port)| Self::open_node(access, host, *port, vhost)).await
    }

    async fn open_node(access: &AmqpAccess, host: &str, port: u16, vhost: &str) -> Result<Self, SourceError> {
        let address = format!("{host}:{port}");
        let unreachable = |why: String| SourceError::Unavailable(format!("cannot connect to {address}: {why}"));
        let connect = async {
            let wire = dial(access, host, port).await.map_err(|error| unreachable(error.to_string()))?;
            let mut connection = Self {
                body_limit: usize::MAX,
                frame_limit: DEFAULT_FRAME_BYTES as usize,
                last_channel: Channel::MAX,
                wire,
                address: address.clone(),
                // Channel 0 belongs to the connection itself, and is always open.
                open_channels: [0].into_iter().collect(),
                partial_messages: HashMap::default(),
                blocked_by: None,
                is_broken: false,
            };
            connection.sign_in(access, vhost).await?;
            Ok(connection)
        };
        match timeout(HANDSHAKE_TIMEOUT, connect).await {
            Ok(connected) => connected,
            Err(_) => Err(unreachable(format!("no answer in {HANDSHAKE_TIMEOUT:?}"))),
        }
    }

    async fn sign_in(&mut self, access: &AmqpAccess, vhost: &str) -> Result<(), SourceError> {
        use connection::AMQPMethod::{Open, StartOk, Tune, TuneOk};
        let _greeting = self.expect().await?;
        let credentials = connection::StartOk {
            client_properties: methods::table(&json!({
                "product": "dlqd",
                "version": env!("CARGO_PKG_VERSION"),
                "connection_name": "dlqd",
                "capabilities": {
                    "authentication_failure_close": true,
                    "connection.blocked": true,
                    "consumer_cancel_notify": true,
                },
            })),
            mechanism: "PLAIN".into(),
            response: format!("\0{}\0{}", access.username, access.password.expose()).into(),
            locale: "en_US".into(),
        };
        let AMQPClass::Connection(Tune(offer)) = self.call(0, AMQPClass::Connection(StartOk(credentials))).await?
        else {
            return Err(self.fail("the broker did not finish the handshake"));
        };
        // In the broker's offer, zero means no limit.
        let frame_max = if offer.frame_max == 0 { DEFAULT_FRAME_BYTES } else { offer.frame_max.max(MIN_FRAME_BYTES) };
        self.frame_limit = frame_max as usize;
        self.last_channel = if offer.channel_max == 0 { Channel::MAX } else { offer.channel_max };
        let limits = connection::TuneOk { channel_max: self.last_channel, frame_max, heartbeat: HEARTBEAT_SECONDS };
        self.send(0, &AMQPClass::Connection(TuneOk(limits)));
        self.call(0, AMQPClass::Connection(Open(connection::Open { virtual_host: methods::short(vhost) }))).await?;
        Ok(())
    }
}

async fn dial(access: &AmqpAccess, host: &str, port: u16) -> io::Result<Wire> {
    // A URL puts brackets around an IPv6 address.
    let host = host.trim_matches(['[', ']']);
    let socket = TcpStream::connect((host, port)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = &access.tls else { return Ok(Wire::new(socket)) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Wire::new(tokio_rustls::TlsConnector::from(tls.clone()).connect(name, socket).await?))
}
