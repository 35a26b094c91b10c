//! An AMQP message, and a reader and writer for its properties that keeps their bytes unchanged.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use super::table::{HeaderTable, put_long, put_short, take_array, take_long, take_short};
use crate::sources::rabbitmq::topology::QueueType;

/// The header in which a quorum queue says how often a message has come back to it.
pub const DELIVERY_COUNT: &str = "x-delivery-count";
/// The headers that a quorum queue changes at each delivery. RabbitMQ 4.3 added the second.
pub const DELIVERY_HEADERS: [&[u8]; 2] = [DELIVERY_COUNT.as_bytes(), b"x-acquired-count"];

/// A message as the broker sent it.
#[derive(Default)]
pub struct AmqpMessage {
    /// The number by which the message is acknowledged on its channel.
    pub tag: u64,
    /// Whether the queue has delivered this message before.
    pub redelivered: bool,
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    /// How many messages were ready behind it in the queue. Only the answer to a get says this.
    pub behind: u32,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

impl AmqpMessage {
    pub fn properties(&self) -> Properties<'_> {
        Properties::read(&self.properties)
    }

    pub fn size(&self) -> usize {
        self.properties.len() + self.body.len()
    }

    /// Returns a keyed hash of the message's content. It is the same at every delivery from a queue of this type.
    /// An AMQP message has no id of its own, so messages with identical content have the same fingerprint.
    pub fn fingerprint(&self, key: u64, queue_type: QueueType) -> u64 {
        let hash = |parts: &[&[u8]]| {
            let mut hasher = SipHasher13::new_with_keys(key, key);
            for part in parts {
                hasher.write(&(part.len() as u64).to_le_bytes());
                hasher.write(part);
            }
            hasher.finish()
        };
        let mut properties = self.properties();
        let is_stable = |name: &[u8]| queue_type != QueueType::Quorum || !DELIVERY_HEADERS.contains(&name);
        let headers = properties.headers().entries().filter(|(name, _)| is_stable(name));
        // The hashes are added up, because the broker may put the headers in another order after a restart.
        let headers = headers.map(|(name, value)| hash(&[name, value.0])).fold(0, u64::wrapping_add);
        properties.set(Property::Headers, None);
        hash(&[&self.exchange, &self.routing_key, &properties.write(), &headers.to_le_bytes(), &self.body])
    }
}

/// The properties that dlqd uses. Each is numbered by its position among the 14 that a message can have.
#[derive(Clone, Copy)]
pub enum Property {
    ContentType = 0,
    ContentEncoding = 1,
    Headers = 2,
    DeliveryMode = 3,
    Priority = 4,
    CorrelationId = 5,
    ReplyTo = 6,
    Expiration = 7,
    MessageId = 8,
    Timestamp = 9,
    Type = 10,
    UserId = 11,
    AppId = 12,
}

/// The bytes of each property that is set.
#[derive(Clone, Copy, Default)]
pub struct Properties<'a>([Option<&'a [u8]>; 14]);

/// How a property is written: with a length of one byte, with a length of four bytes, or in a fixed size.
enum Size {
    Short,
    Long,
    Fixed(usize),
}

fn size(place: usize) -> Size {
    match place {
        _ if place == Property::Headers as usize => Size::Long,
        _ if place == Property::DeliveryMode as usize || place == Property::Priority as usize => Size::Fixed(1),
        _ if place == Property::Timestamp as usize => Size::Fixed(8),
        _ => Size::Short,
    }
}

impl<'a> Properties<'a> {
    /// The first two bytes are flags that say which properties follow.
    pub fn read(mut rest: &'a [u8]) -> Self {
        let flags = take_array(&mut rest).map_or(0, u16::from_be_bytes);
        Self(std::array::from_fn(|place| match size(place) {
            _ if flags & (0x8000 >> place) == 0 => None,
            Size::Short => take_short(&mut rest),
            Size::Long => take_long(&mut rest),
            Size::Fixed(size) => rest.split_off(..size),
        }))
    }

    pub fn write(&self) -> Vec<u8> {
        let present = || self.0.iter().enumerate().filter_map(|(place, bytes)| Some((place, (*bytes)?)));
        let flags: u16 = present().map(|(place, _)| 0x8000 >> place).sum();
        let mut out = flags.to_be_bytes().to_vec();
        for (place, bytes) in present() {
            match size(place) {
                Size::Short => put_short(&mut out, bytes),
                Size::Long => put_long(&mut out, bytes),
                Size::Fixed(_) => out.extend(bytes),
            }
        }
        out
    }

    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    pub fn set(&mut self, property: Property, bytes: Option<&'a [u8]>) {
        self.0[property as usize] = bytes;
    }

    pub fn headers(&self) -> HeaderTable<'a> {
        HeaderTable(self.get(Property::Headers).unwrap_or_default())
    }

    pub fn timestamp(&self) -> Option<u64> {
        self.get(Property::Timestamp)?.try_into().ok().map(u64::from_be_bytes)
    }
}
