//! An AMQP 0-9-1 connection that leaves messages as bytes.
//!
//! Client libraries decode every property as UTF-8, and drop the connection at the first that is
//! not. Such a message is just what ends up in a dead letter queue, where it would stop a tap or a
//! replay for good. So the library's codec serves for methods, and never sees a message.

mod message;
pub mod methods;
mod table;
mod wire;

use std::io;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, channel, connection, gen_class, parse_class, queue};
use foldhash::{HashMap, HashSet};
use rustls::pki_types::ServerName;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::timeout;

pub use message::{Message, Properties, Property};
pub use table::{Field, Table, TableBuilder};

use self::table::{put_short, take_array, take_short};
use self::wire::{SILENCE, Wire};
use super::settings::Access;
use crate::sources::SourceError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_FRAME_BYTES: u32 = 128 << 10;
const BASIC_CLASS: [u8; 2] = [0, 60];

pub type Channel = u16;

/// For requests that need no channel to themselves.
pub const CONTROL: Channel = 1;

pub enum Event {
    Message(Message),
    /// One of ours that reached no queue.
    Returned(Message),
    Reply(AMQPClass),
    /// The broker closed the channel or cancelled its consumer.
    Ended(SourceError),
}

/// A queue at this moment, from the answer to a declare.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub ready: u64,
    pub consumers: u32,
}

/// A message whose frames are still coming.
#[derive(Default)]
struct Partial {
    message: Message,
    returned: bool,
    missing: u64,
}

pub struct Connection {
    /// A longer body is cut to this many bytes.
    pub body_limit: usize,
    pub frame_limit: usize,
    pub last_channel: Channel,
    wire: Wire,
    address: String,
    channels: HashSet<Channel>,
    partial: HashMap<Channel, Partial>,
    broken: bool,
}

impl Connection {
    /// Tries each host in turn.
    pub async fn open(access: &Access, vhost: &str) -> Result<Self, SourceError> {
        let mut failure = SourceError::Config("the URL has no host".into());
        for (host, port) in &access.hosts {
            let address = format!("{host}:{port}");
            let socket = timeout(CONNECT_TIMEOUT, dial(access, host, *port)).await;
            match socket.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(wire) => return Self::handshake(wire, address, access, vhost).await,
                Err(error) => failure = SourceError::Unavailable(format!("cannot connect to {address}: {error}")),
            }
        }
        Err(failure)
    }

    async fn handshake(wire: Wire, address: String, access: &Access, vhost: &str) -> Result<Self, SourceError> {
        use connection::AMQPMethod::{Open, StartOk, Tune, TuneOk};
        let mut this = Self {
            body_limit: usize::MAX,
            frame_limit: MAX_FRAME_BYTES as usize,
            last_channel: Channel::MAX,
            wire,
            address,
            channels: [0].into_iter().collect(),
            partial: HashMap::default(),
            broken: false,
        };
        this.reply(0, &mut ignore).await?;
        let start = connection::StartOk {
            client_properties: methods::table(&json!({
                "product": "dlqd",
                "version": env!("CARGO_PKG_VERSION"),
                "connection_name": "dlqd",
                "capabilities": { "authentication_failure_close": true, "consumer_cancel_notify": true },
            })),
            mechanism: "PLAIN".into(),
            response: format!("\0{}\0{}", access.username, access.password.expose()).into(),
            locale: "en_US".into(),
        };
        let AMQPClass::Connection(Tune(offer)) = this.call(0, AMQPClass::Connection(StartOk(start))).await? else {
            return Err(this.fail("the broker did not finish the handshake"));
        };
        // Zero stands for no limit.
        let frame_max = if offer.frame_max == 0 { MAX_FRAME_BYTES } else { offer.frame_max.max(4096) };
        this.frame_limit = frame_max as usize;
        this.last_channel = if offer.channel_max == 0 { Channel::MAX } else { offer.channel_max };
        let tune = connection::TuneOk { channel_max: this.last_channel, frame_max, heartbeat: wire::HEARTBEAT_SECONDS };
        this.send(0, &AMQPClass::Connection(TuneOk(tune)));
        this.call(0, AMQPClass::Connection(Open(connection::Open { virtual_host: methods::short(vhost) }))).await?;
        Ok(this)
    }

    /// After any other error only one channel is lost, and the next call on it opens it again.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    pub fn is_open(&self, channel: Channel) -> bool {
        self.channels.contains(&channel)
    }

    pub fn open_channels(&self) -> Vec<Channel> {
        self.channels.iter().copied().collect()
    }

    /// For a method whose answer, if it has one, is read with `next`.
    pub fn send(&mut self, channel: Channel, method: &AMQPClass) {
        match gen_class(method)(Vec::new().into()) {
            Ok(_) if !self.is_open(channel) => {}
            Ok(written) => self.wire.send(wire::METHOD, channel, &written.write),
            Err(_) => self.broken = true,
        }
    }

    /// Publishes as mandatory.
    pub fn publish(&self, channel: Channel, exchange: &str, key: &[u8], properties: &[u8], body: &[u8]) {
        let mut method = [BASIC_CLASS, [0, 40], [0, 0]].concat();
        put_short(&mut method, exchange.as_bytes());
        put_short(&mut method, key);
        method.push(1);
        self.wire.send(wire::METHOD, channel, &method);
        let header = [&BASIC_CLASS[..], &[0, 0], &(body.len() as u64).to_be_bytes(), properties].concat();
        self.wire.send(wire::HEADER, channel, &header);
        for part in body.chunks(self.frame_limit - 8) {
            self.wire.send(wire::BODY, channel, part);
        }
    }

    /// For a connection on which nothing else is expected meanwhile.
    pub async fn call(&mut self, channel: Channel, method: AMQPClass) -> Result<AMQPClass, SourceError> {
        self.call_amid(channel, method, &mut ignore).await
    }

    /// `meanwhile` gets all that comes before the answer.
    pub async fn call_amid(
        &mut self,
        channel: Channel,
        method: AMQPClass,
        meanwhile: &mut (dyn FnMut(Channel, Event) + Send),
    ) -> Result<AMQPClass, SourceError> {
        if self.channels.insert(channel) {
            self.send(channel, &AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})));
            self.reply(channel, meanwhile).await?;
        }
        self.send(channel, &method);
        self.reply(channel, meanwhile).await
    }

    pub async fn usage(&mut self, queue: &str) -> Result<Usage, SourceError> {
        self.call(CONTROL, methods::count(queue)).await.map(Usage::from)
    }

    /// Whatever the channel holds unacknowledged goes back to its queue.
    pub async fn close_channel(
        &mut self,
        channel: Channel,
        meanwhile: &mut (dyn FnMut(Channel, Event) + Send),
    ) -> Result<(), SourceError> {
        let close = channel::Close { reply_code: 200, ..Default::default() };
        self.send(channel, &AMQPClass::Channel(channel::AMQPMethod::Close(close)));
        if self.channels.remove(&channel) {
            // Answers to earlier requests may come first.
            while !matches!(
                self.reply(channel, meanwhile).await,
                Ok(AMQPClass::Channel(channel::AMQPMethod::CloseOk(_)))
            ) {
                if self.broken {
                    return Err(self.fail("the connection is lost"));
                }
            }
        }
        Ok(())
    }

    pub async fn close(&mut self) {
        let close = connection::Close { reply_code: 200, ..Default::default() };
        _ = timeout(CLOSE_TIMEOUT, self.call(0, AMQPClass::Connection(connection::AMQPMethod::Close(close)))).await;
    }

    async fn reply(
        &mut self,
        wanted: Channel,
        meanwhile: &mut (dyn FnMut(Channel, Event) + Send),
    ) -> Result<AMQPClass, SourceError> {
        loop {
            match self.expect().await? {
                (channel, Event::Reply(reply)) if channel == wanted => return Ok(reply),
                (channel, Event::Ended(error)) if channel == wanted && !self.is_open(channel) => return Err(error),
                (channel, event) => meanwhile(channel, event),
            }
        }
    }

    /// As `next`, when something is due: heartbeats alone do not keep it waiting.
    pub async fn expect(&mut self) -> Result<(Channel, Event), SourceError> {
        match timeout(SILENCE, self.next()).await {
            Ok(event) => event,
            Err(_) => Err(self.fail(format_args!("no answer in {SILENCE:?}"))),
        }
    }

    /// Safe to cancel. An error means that the connection is broken.
    pub async fn next(&mut self) -> Result<(Channel, Event), SourceError> {
        while !self.broken {
            let frame = match self.wire.next().await {
                Ok(frame) => frame,
                Err(error) => return Err(self.fail(error)),
            };
            let channel = frame.channel;
            let mut payload = frame.payload;
            let partial = match (frame.kind, self.partial.get_mut(&channel)) {
                (wire::METHOD, _) => {
                    if let Some(partial) = announced(payload) {
                        self.partial.insert(channel, partial);
                        continue;
                    }
                    return match parse_class(payload) {
                        Ok((_, method)) => Ok((channel, self.on_method(channel, method)?)),
                        Err(_) => Err(self.fail("the broker sent a method that cannot be read")),
                    };
                }
                (wire::HEADER, Some(partial)) => {
                    payload = payload.get(4..).unwrap_or_default();
                    partial.missing = take_array(&mut payload).map_or(0, u64::from_be_bytes);
                    partial.message.properties = payload.to_vec();
                    partial
                }
                (wire::BODY, Some(partial)) => {
                    let room = self.body_limit.saturating_sub(partial.message.body.len());
                    partial.message.body.extend(&payload[..payload.len().min(room)]);
                    partial.missing = partial.missing.saturating_sub(payload.len() as u64);
                    partial
                }
                _ => continue,
            };
            if partial.missing == 0 {
                let Partial { message, returned, .. } = std::mem::take(partial);
                return Ok((channel, if returned { Event::Returned(message) } else { Event::Message(message) }));
            }
        }
        Err(self.fail("the connection is lost"))
    }

    fn on_method(&mut self, channel: Channel, method: AMQPClass) -> Result<Event, SourceError> {
        const ACCESS_REFUSED: u16 = 403;
        const NOT_ALLOWED: u16 = 530;
        Ok(match method {
            AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
                let lost = self.fail(&close.reply_text);
                let denied = [ACCESS_REFUSED, NOT_ALLOWED].contains(&close.reply_code);
                return Err(if denied { SourceError::Denied(lost.to_string()) } else { lost });
            }
            AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                let confirmed = AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {}));
                self.channels.insert(channel);
                self.send(channel, &confirmed);
                self.channels.remove(&channel);
                let denied = close.reply_code == ACCESS_REFUSED && !close.reply_text.as_str().contains("exclusive");
                let error = if denied { SourceError::Denied } else { SourceError::Unavailable };
                Event::Ended(error(close.reply_text.into()))
            }
            AMQPClass::Basic(basic::AMQPMethod::Cancel(_)) => {
                Event::Ended(SourceError::Unavailable("the queue was deleted, or its node is down".into()))
            }
            reply => Event::Reply(reply),
        })
    }

    fn fail(&mut self, why: impl std::fmt::Display) -> SourceError {
        self.broken = true;
        SourceError::Unavailable(format!("AMQP at {}: {why}", self.address))
    }
}

pub fn ignore(_: Channel, _: Event) {}

impl From<AMQPClass> for Usage {
    fn from(reply: AMQPClass) -> Self {
        let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(declared)) = reply else { return Self::default() };
        Self { ready: declared.message_count.into(), consumers: declared.consumer_count }
    }
}

async fn dial(access: &Access, host: &str, port: u16) -> io::Result<Wire> {
    let host = host.trim_matches(['[', ']']);
    let socket = TcpStream::connect((host, port)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = &access.tls else { return Ok(Wire::new(socket)) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Wire::new(tokio_rustls::TlsConnector::from(tls.clone()).connect(name, socket).await?))
}

/// Reads the three methods that a message follows: deliver, get-ok and return.
fn announced(method: &[u8]) -> Option<Partial> {
    let rest = &mut method.strip_prefix(&BASIC_CLASS)?;
    let mut partial = Partial::default();
    match u16::from_be_bytes(take_array(rest)?) {
        50 => return Some(Partial { returned: true, ..partial }),
        60 => _ = take_short(rest)?,
        71 => {}
        _ => return None,
    }
    let message = &mut partial.message;
    message.tag = u64::from_be_bytes(take_array(rest)?);
    message.redelivered = take_array(rest)? != [0];
    message.exchange = take_short(rest)?.to_vec();
    message.routing_key = take_short(rest)?.to_vec();
    message.behind = take_array(rest).map_or(0, u32::from_be_bytes);
    Some(partial)
}
