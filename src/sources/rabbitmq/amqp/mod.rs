//! A small AMQP 0-9-1 client that leaves messages as bytes.
//!
//! Client libraries decode every property as UTF-8, and drop the connection at the first one that is not. Such
//! messages do end up in dead letter queues, where one of them would stop a tap or a replay for good. So the
//! `amq_protocol` library encodes and decodes only methods here, and never sees a message.
//!
//! This file turns frames into events. `handshake` opens a connection, and `calls` sends requests and awaits replies.

mod calls;
mod handshake;
mod message;
pub mod methods;
mod table;
mod wire;

use amq_protocol::protocol::{AMQPClass, basic, channel, connection, gen_class, parse_class};
use foldhash::{HashMap, HashSet};
use tokio::time::timeout;

pub use calls::{QueueCounts, Replies, Requests};
pub use message::{AmqpMessage, DELIVERY_COUNT, DELIVERY_HEADERS, Properties, Property};
pub use table::{HeaderTable, TableBuilder, TableValue};

use self::table::{put_short, take_array, take_short};
use self::wire::{SILENCE, Wire};
use crate::sources::SourceError;

// The numbers that the AMQP specification gives to the class `basic`, to its methods, and to errors.
const BASIC_CLASS: [u8; 2] = [0, 60];
const PUBLISH: u16 = 40;
const RETURN: u16 = 50;
const DELIVER: u16 = 60;
const GET_OK: u16 = 71;
const ACCESS_REFUSED: u16 = 403;
const NOT_ALLOWED: u16 = 530;

/// The number of a channel. A connection carries many channels, and an error on one closes only that one.
pub type Channel = u16;

/// The channel for requests that need no channel of their own.
pub const CONTROL: Channel = 1;

/// Something that the broker sent on a channel.
pub enum ChannelEvent {
    /// A message for a consumer, or in answer to a get.
    Message(AmqpMessage),
    /// A message that dlqd published and that reached no queue.
    Returned(AmqpMessage),
    /// The answer to a request, or the confirm of a publish.
    Reply(AMQPClass),
    /// The broker closed the channel or cancelled its consumer.
    Ended(SourceError),
}

/// A message whose frames are still arriving.
#[derive(Default)]
struct PartialMessage {
    message: AmqpMessage,
    is_returned: bool,
    missing_bytes: u64,
}

pub struct AmqpConnection {
    /// The most bytes of a body that are kept. The rest of a longer body is dropped as it arrives.
    pub body_limit: usize,
    /// The size of the largest frame that the broker accepts.
    pub frame_limit: usize,
    /// The highest channel number that the broker allows.
    pub last_channel: Channel,
    wire: Wire,
    address: String,
    open_channels: HashSet<Channel>,
    partial_messages: HashMap<Channel, PartialMessage>,
    /// Why the broker has stopped reading from this connection, as in "low on disk".
    blocked_by: Option<String>,
    is_broken: bool,
}

impl AmqpConnection {
    /// Whether the whole connection is lost. After any other error, the next call opens the lost channel again.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn is_open(&self, channel: Channel) -> bool {
        self.open_channels.contains(&channel)
    }

    pub fn open_channels(&self) -> Vec<Channel> {
        self.open_channels.iter().copied().collect()
    }

    /// Sends a method without waiting. Read its answer, if it has one, with `next`. A closed channel sends nothing.
    pub fn send(&mut self, channel: Channel, method: &AMQPClass) {
        if !self.is_open(channel) {
            return;
        }
        match gen_class(method)(Vec::new().into()) {
            Ok(written) => self.wire.send(wire::METHOD, channel, &written.write),
            Err(_) => self.is_broken = true,
        }
    }

    /// Publishes a message as `mandatory`, so that the broker returns it if it reaches no queue.
    pub fn publish(&self, channel: Channel, exchange: &str, key: &[u8], properties: &[u8], body: &[u8]) {
        const UNUSED_FIELD: [u8; 2] = [0, 0];
        const MANDATORY: u8 = 1;
        let mut method = [BASIC_CLASS, PUBLISH.to_be_bytes(), UNUSED_FIELD].concat();
        put_short(&mut method, exchange.as_bytes());
        put_short(&mut method, key);
        method.push(MANDATORY);
        self.wire.send(wire::METHOD, channel, &method);
        let header = [&BASIC_CLASS[..], &UNUSED_FIELD, &(body.len() as u64).to_be_bytes(), properties].concat();
        self.wire.send(wire::HEADER, channel, &header);
        for part in body.chunks(self.frame_limit - wire::FRAME_OVERHEAD) {
            self.wire.send(wire::BODY, channel, part);
        }
    }

    /// Like `next`, for when an answer is due. It gives up when the broker sends only heartbeats.
    pub async fn expect(&mut self) -> Result<(Channel, ChannelEvent), SourceError> {
        if let Ok(event) = timeout(SILENCE, self.next()).await {
            return event;
        }
        Err(match self.blocked_by.clone() {
            Some(reason) => self.fail(format_args!("the broker has an alarm ({reason}) and blocks all publishers")),
            None => self.fail(format_args!("no answer in {SILENCE:?}")),
        })
    }

    /// Waits for the next event on any channel. It is safe to cancel. An error means that the connection is broken.
    pub async fn next(&mut self) -> Result<(Channel, ChannelEvent), SourceError> {
        while !self.is_broken {
            let frame = match self.wire.next().await {
                Ok(frame) => frame,
                Err(error) => return Err(self.fail(error)),
            };
            let channel = frame.channel;
            // A message is a method frame, then a header frame, then as many body frames as its size needs.
            if frame.kind == wire::METHOD {
                if let Some(partial) = PartialMessage::start(frame.payload) {
                    self.partial_messages.insert(channel, partial);
                    continue;
                }
                return match parse_class(frame.payload) {
                    Ok((_, method)) => Ok((channel, self.on_method(channel, method)?)),
                    Err(_) => Err(self.fail("the broker sent a method that cannot be read")),
                };
            }
            let Some(partial) = self.partial_messages.get_mut(&channel) else { continue };
            match frame.kind {
                wire::HEADER => partial.add_header(frame.payload),
                wire::BODY => partial.add_body(frame.payload, self.body_limit),
                _ => continue,
            }
            if partial.missing_bytes == 0 {
                return Ok((channel, std::mem::take(partial).into_event()));
            }
        }
        Err(self.fail("the connection is lost"))
    }

    fn on_method(&mut self, channel: Channel, method: AMQPClass) -> Result<ChannelEvent, SourceError> {
        match &method {
            AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
                let lost = self.fail(&close.reply_text);
                let is_denied = [ACCESS_REFUSED, NOT_ALLOWED].contains(&close.reply_code);
                return Err(if is_denied { SourceError::Denied(lost.to_string()) } else { lost });
            }
            AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                // The broker needs this answer even if dlqd was closing the channel too.
                self.open_channels.insert(channel);
                self.send(channel, &AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})));
                self.open_channels.remove(&channel);
                let text = close.reply_text.to_string();
                // The broker uses the same code when another consumer has the queue to itself.
                let is_denied = close.reply_code == ACCESS_REFUSED && !text.contains("exclusive");
                let error = if is_denied { SourceError::Denied(text) } else { SourceError::Unavailable(text) };
                return Ok(ChannelEvent::Ended(error));
            }
            AMQPClass::Basic(basic::AMQPMethod::Cancel(_)) => {
                let error = SourceError::Unavailable("the queue was deleted, or its node is down".into());
                return Ok(ChannelEvent::Ended(error));
            }
            AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked)) => {
                self.blocked_by = Some(blocked.reason.to_string());
            }
            AMQPClass::Connection(connection::AMQPMethod::Unblocked(_)) => self.blocked_by = None,
            _ => {}
        }
        Ok(ChannelEvent::Reply(method))
    }

    /// Marks the connection as broken, and returns the error to report.
    fn fail(&mut self, why: impl std::fmt::Display) -> SourceError {
        self.is_broken = true;
        SourceError::Unavailable(format!("AMQP at {}: {why}", self.address))
    }
}

impl PartialMessage {
    /// Reads a method frame. Returns `None` unless it is one of the three methods that a message follows.
    fn start(method: &[u8]) -> Option<Self> {
        let rest = &mut method.strip_prefix(&BASIC_CLASS)?;
        match u16::from_be_bytes(take_array(rest)?) {
            RETURN => return Some(Self { is_returned: true, ..Self::default() }),
            DELIVER => {
                let _consumer_tag = take_short(rest)?;
            }
            GET_OK => {}
            _ => return None,
        }
        // The fields are read in the order in which they are on the wire.
        let message = AmqpMessage {
            tag: u64::from_be_bytes(take_array(rest)?),
            redelivered: take_array(rest)? != [0],
            exchange: take_short(rest)?.to_vec(),
            routing_key: take_short(rest)?.to_vec(),
            behind: take_array(rest).map_or(0, u32::from_be_bytes),
            ..AmqpMessage::default()
        };
        Some(Self { message, ..Self::default() })
    }

    /// A header frame holds the class, an unused field, the size of the body, and then the properties.
    fn add_header(&mut self, payload: &[u8]) {
        let mut rest = payload.get(4..).unwrap_or_default();
        self.missing_bytes = take_array(&mut rest).map_or(0, u64::from_be_bytes);
        self.message.properties = rest.to_vec();
    }

    fn add_body(&mut self, payload: &[u8], body_limit: usize) {
        let room = body_limit.saturating_sub(self.message.body.len());
        self.message.body.extend(&payload[..payload.len().min(room)]);
        self.missing_bytes = self.missing_bytes.saturating_sub(payload.len() as u64);
    }

    fn into_event(self) -> ChannelEvent {
        if self.is_returned { ChannelEvent::Returned(self.message) } else { ChannelEvent::Message(self.message) }
    }
}
