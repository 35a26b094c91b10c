//! Hands an AMQP message to the format layer, and tells whether the broker or an application wrote the dead letter.

use std::borrow::Cow;

use super::deaths::DeathEntry;
use crate::model::Time;
use crate::sources::format::{BodyKind, Field, Header, Reading};
use crate::sources::rabbitmq::amqp::{AmqpMessage, DELIVERY_HEADERS, TableValue};
use crate::sources::rabbitmq::topology::{QueueRole, RabbitQueue, Vhost};
use crate::sources::recent_format::RecentFormat;

/// How deep a header that is a table or an array is read. The format layer looks no deeper for an error.
const MAX_HEADER_DEPTH: usize = 4;
/// The largest such header that is read. It is RabbitMQ's default size of a frame, and it bounds memory.
const MAX_NESTED_HEADER_BYTES: usize = 128 << 10;

/// A message of the dead letter queue `dlq`, or a copy of one. It is not masked, so never store it or log it.
pub struct RawLetter<'a> {
    pub message: &'a AmqpMessage,
    pub(super) vhost: &'a Vhost,
    pub(super) dlq: &'a RabbitQueue,
    /// The entries of `x-death`, with the newest first.
    pub(super) deaths: Vec<DeathEntry<'a>>,
    headers: Vec<Header<'a>>,
}

impl<'a> RawLetter<'a> {
    pub fn new(message: &'a AmqpMessage, vhost: &'a Vhost, dlq: &'a RabbitQueue) -> Self {
        let table = message.properties().headers();
        // These headers count the deliveries from the dead letter queue, and say nothing about the failure.
        let entries = table.entries().filter(|(name, _)| !DELIVERY_HEADERS.contains(name));
        let headers = entries.map(|(name, value)| Header { name: name.into(), value: as_text(name, value) }).collect();
        Self { message, vhost, dlq, deaths: DeathEntry::read_all(table), headers }
    }

    /// Reads the headers and the body by the queue's format.
    pub fn reading(&self) -> Reading<'_> {
        let mut reading = self.dlq.format.read(&self.headers, &self.message.body);
        // A wrapper that names its origin can have the `x-death` of an earlier death, if its writer copies headers.
        let is_plainly_wrapper =
            reading.body_kind == BodyKind::Wrapper && reading.has_error() && reading.has(Field::Origin);
        if self.died_into_a_dead_letter_queue() && !is_plainly_wrapper {
            reading.take_as_unchanged();
        } else if reading.only_resembles_report() {
            reading.body_kind = BodyKind::Message;
        }
        reading
    }

    /// Whether the broker dead-lettered it. It then has the body and the headers that the consumer got.
    pub fn is_from_broker(&self, reading: &Reading<'_>) -> bool {
        reading.body_kind == BodyKind::Message && self.died_into_a_dead_letter_queue()
    }

    /// Notes how it was read, unless the broker's reason is all that it has. No config could find more in that case.
    pub fn note_format(&self, reading: &Reading<'_>, format: &mut RecentFormat, now: Time) {
        if reading.has_error() || !self.is_from_broker(reading) {
            format.observe(reading, now);
        }
    }

    /// Whether its newest death took it from a work queue to a dead letter queue, and not round a retry loop.
    fn died_into_a_dead_letter_queue(&self) -> bool {
        let Some(death) = self.deaths.iter().find(|death| self.role_of(death) != QueueRole::DeadLetters) else {
            return false;
        };
        let Some(queue) = self.vhost.queues.get(&*death.queue) else {
            // A queue that delayed a retry is often deleted afterwards.
            return !death.has_reason("expired");
        };
        let holds_dead_letters =
            |target: &RabbitQueue| target.role == QueueRole::DeadLetters || target.name == self.dlq.name;
        queue.role == QueueRole::Work && self.vhost.queues_named(&queue.targets).any(holds_dead_letters)
    }

    /// Returns the role of the queue in which a death happened. One that no longer exists is taken for a work queue.
    pub(super) fn role_of(&self, death: &DeathEntry<'_>) -> QueueRole {
        self.vhost.queues.get(&*death.queue).map_or(QueueRole::Work, |queue| queue.role)
    }
}

/// Returns a header's value as the format layer takes it: bytes as they are, a table as JSON, and the rest as text.
fn as_text<'a>(name: &[u8], value: TableValue<'a>) -> Option<Cow<'a, [u8]>> {
    if let Some(bytes) = value.bytes() {
        Some(bytes.into())
    } else if !value.is_nested() {
        Some(value.text()?.into_owned().into_bytes().into())
    } else if name == b"x-death" || value.0.len() > MAX_NESTED_HEADER_BYTES {
        None
    } else {
        Some(value.to_json(MAX_HEADER_DEPTH).to_string().into_bytes().into())
    }
}
