//! Reads a dead letter: which work queue it came from, its job type, its error, and when it died.
//!
//! There are two writers. An application may publish the failed message itself, and `raw` passes what it wrote to the
//! format layer. Or the broker dead-letters the message and adds `x-death`, which `deaths` reads. This file takes each
//! fact from the format layer first, and then from `x-death`, the AMQP properties and the vhost's routes.

mod deaths;
mod raw;

use std::borrow::Cow;

pub use raw::RawLetter;

use self::deaths::DeathEntry;
use super::amqp::{AmqpMessage, Property};
use super::topology::{OWN_PREFIX, QueueRole, RabbitQueue, Vhost};
use crate::intake::DeadLetter;
use crate::model::{Failure, Time};
use crate::sources::SourceConfig;
use crate::sources::format::{BodyKind, Field, Reading};

// The headers that dlqd adds to a message when it replays it.
pub const REPLAY_ID: &str = "x-dlqd-replay-id";
pub const REPLAY_COUNT: &str = "x-dlqd-replay-count";
pub const REPLAY_TARGET: &str = "x-dlqd-replay-target";

/// A time in the year 2001. An earlier timestamp is taken for a default value or a counter.
const FIRST_PLAUSIBLE: Time = Time::from_millis(1_000_000_000_000);

/// What a dead letter says about itself. It is not masked, so never store it or log it.
pub struct ParsedLetter<'a> {
    /// The name of the work queue that it failed in.
    pub origin: Option<String>,
    /// The key with which it had reached that work queue.
    pub routing_key: Vec<u8>,
    /// When it died, if the message says.
    pub died_at: Option<Time>,
    /// The id that dlqd gave it at its last replay.
    pub replay_id: Option<String>,
    /// How often dlqd has replayed it.
    pub replays: u32,
    dlq_label: &'a str,
    origin_label: Option<String>,
    id: Option<String>,
    /// Its id and a hash of its content. The id alone would not do, since different messages may share one.
    address: String,
    job_type: String,
    error_class: Option<String>,
    error: Option<String>,
    stack: Option<String>,
    attempts: Option<u32>,
    enqueued_at: Option<Time>,
    first_failed_at: Option<Time>,
    version: Option<String>,
    /// The fields that the user has asked dlqd to keep.
    fields: Vec<(String, String)>,
}

impl<'a> ParsedLetter<'a> {
    /// Reads a message of the dead letter queue `dlq`, or a copy of one. It never fails: what is unreadable is unknown.
    pub fn read(message: &'a AmqpMessage, vhost: &'a Vhost, dlq: &'a RabbitQueue, config: &SourceConfig) -> Self {
        let raw = RawLetter::new(message, vhost, dlq);
        let reading = raw.reading();
        Self::new(&raw, &reading, config)
    }

    /// Like `read`, for a caller that needs the format layer's reading too.
    pub fn new(raw: &RawLetter<'a>, reading: &Reading<'_>, config: &SourceConfig) -> Self {
        let is_republished =
            !raw.is_from_broker(reading) && (reading.has_error() || reading.body_kind != BodyKind::Message);
        // If an application published the message, any other entry is left over from a retry loop.
        let death = if is_republished { raw.last_failure() } else { raw.last_failure().or(raw.likeliest_death()) };
        let origin = raw.origin(reading, death);
        let routing_key = raw.routing_key(reading, death, origin.as_deref());

        let text = |field| reading.text(field).map(Cow::into_owned);
        let time = |field| reading.time(field).filter(|time| *time >= FIRST_PLAUSIBLE);
        let broker_reason = if reading.has_error() { None } else { death.and_then(DeathEntry::explanation) };
        let rejections = death.filter(|death| death.has_reason("rejected")).map(|death| death.count);
        let was_retried = |death: &&DeathEntry<'_>| death.count > 1 || raw.deaths.len() > 1 || is_republished;
        // An entry's time is that of its first death, so it dates this death only if there was no other.
        let broker_time = match raw.deaths.first() {
            Some(latest) if latest.count == 1 && !is_republished => latest.time,
            _ => None,
        };
        let replays = raw.header(reading, REPLAY_COUNT).and_then(|count| count.parse().ok());
        let id = raw.id(reading);
        Self {
            dlq_label: &raw.dlq.label,
            origin_label: origin.as_deref().map(|origin| raw.vhost.label(origin)),
            address: format!("{}#{:x}", id.as_deref().unwrap_or_default(), reading.fingerprint()),
            id,
            job_type: raw.job_type(reading).unwrap_or_else(|| String::from_utf8_lossy(&routing_key).into_owned()),
            error_class: text(Field::ErrorClass),
            error: text(Field::Error).or_else(|| broker_reason.map(str::to_owned)),
            stack: text(Field::Stack),
            attempts: reading.attempts().or(rejections),
            enqueued_at: time(Field::EnqueuedAt).or_else(|| plausible_time(raw.message.properties().timestamp()?)),
            first_failed_at: time(Field::FirstFailedAt).or_else(|| death.filter(was_retried)?.time),
            died_at: time(Field::FailedAt).or(broker_time),
            replay_id: raw.header(reading, REPLAY_ID),
            replays: replays.unwrap_or(0),
            version: config.version.as_ref().and_then(|lookup| reading.look_up(lookup)).map(Cow::into_owned),
            fields: reading.kept(&config.keep),
            origin,
            routing_key,
        }
    }

    /// Returns the best guess at the time of death, for a message whose arrival dlqd did not see.
    pub fn best_time(&self, now: Time) -> Time {
        self.died_at.or(self.first_failed_at).or(self.enqueued_at).unwrap_or(now).min(now)
    }

    /// What names the message within its queue. Identical messages share it.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Converts it to the form that all sources share. `at` is its time of death.
    pub fn dead_letter(&self, at: Time) -> DeadLetter<'_> {
        DeadLetter {
            queue: self.dlq_label,
            origin: self.origin_label.as_deref(),
            at,
            id: self.id.as_deref(),
            address: Some(self.address()),
            job_type: Some(self.job_type.as_str()),
            failure: Failure {
                class: self.error_class.as_deref(),
                message: self.error.as_deref(),
                stack: self.stack.as_deref(),
            },
            attempts: self.attempts,
            enqueued_at: self.enqueued_at,
            first_failed_at: self.first_failed_at,
            version: self.version.as_deref(),
            fields: &self.fields,
            ..DeadLetter::default()
        }
    }
}

/// Reads a timestamp. AMQP says that it is in seconds, but some publishers send milliseconds.
pub fn plausible_time(epoch: u64) -> Option<Time> {
    Time::from_epoch(epoch as f64).ok().filter(|time| *time >= FIRST_PLAUSIBLE)
}

impl<'a> RawLetter<'a> {
    /// Returns the newest death in a work queue that was not an expiry.
    /// Expiries are left out because a queue that delays retries by a TTL on each message looks like a work queue.
    fn last_failure(&self) -> Option<&DeathEntry<'a>> {
        self.deaths.iter().find(|death| !death.has_reason("expired") && self.role_of(death) != QueueRole::DeadLetters)
    }

    /// Returns the newest death in a work queue, or else the newest of all.
    fn likeliest_death(&self) -> Option<&DeathEntry<'a>> {
        self.deaths.iter().find(|death| self.role_of(death) == QueueRole::Work).or(self.deaths.first())
    }

    /// Returns the name of the work queue. The clues are tried with the most reliable first.
    fn origin(&self, reading: &Reading<'_>, death: Option<&DeathEntry<'_>>) -> Option<String> {
        let named = reading.text(Field::Origin).map(Cow::into_owned).filter(|name| *name != self.dlq.name);
        if named.as_ref().is_some_and(|name| self.vhost.queues.contains_key(name)) {
            return named;
        }
        let queue_of = |death: &DeathEntry<'_>| death.queue.to_string();
        (self.origin_by_route(reading).map(str::to_owned))
            .or_else(|| self.last_failure().map(queue_of))
            .or_else(|| self.header(reading, REPLAY_TARGET))
            .or_else(|| death.map(queue_of))
            .or(named)
            .or_else(|| self.vhost.sole_origin(self.dlq).map(|origin| origin.name.clone()))
    }

    /// Follows the original exchange and key, which are all that some writers record.
    /// It gives up if they reach several queues.
    fn origin_by_route(&self, reading: &Reading<'_>) -> Option<&'a str> {
        let exchange = reading.text(Field::Exchange).unwrap_or_default();
        // A message that dlqd replayed came by a private exchange, which may be gone by now.
        if !reading.has(Field::RoutingKey) || exchange.starts_with(OWN_PREFIX) {
            return None;
        }
        let key = reading.text(Field::RoutingKey).unwrap_or_default();
        let mut reached = self.vhost.route(&exchange, Some(&*key)).queues;
        reached.remove(self.dlq.name.as_str());
        if reached.len() > 1 {
            let base_queue = self.vhost.base_queue(self.dlq).map(|queue| queue.name.as_str());
            reached.retain(|name| name.as_bytes() == self.message.routing_key || Some(*name) == base_queue);
        }
        if reached.len() == 1 { reached.pop_first() } else { None }
    }

    /// Returns the key with which the message had reached its work queue, or the best guess at it.
    fn routing_key(&self, reading: &Reading<'_>, death: Option<&DeathEntry<'_>>, origin: Option<&str>) -> Vec<u8> {
        if reading.has(Field::RoutingKey) {
            return reading.text(Field::RoutingKey).unwrap_or_default().into_owned().into_bytes();
        }
        match (death.and_then(|death| death.routing_key), origin) {
            (Some(key), _) => key.to_vec(),
            // With the default exchange, the key is only the name of the dead letter queue.
            (None, Some(origin)) if self.message.exchange.is_empty() => origin.as_bytes().to_vec(),
            (None, _) => self.message.routing_key.clone(),
        }
    }

    fn id(&self, reading: &Reading<'_>) -> Option<String> {
        (reading.configured_id().or_else(|| reading.text(Field::Id)).map(Cow::into_owned))
            .or_else(|| self.property(Property::MessageId))
            .or_else(|| self.header(reading, "id"))
            .or_else(|| self.property(Property::CorrelationId))
    }

    fn job_type(&self, reading: &Reading<'_>) -> Option<String> {
        if let Some(declared) = reading.declared_job_type() {
            return Some(declared.into_owned());
        }
        let property = self.property(Property::Type);
        let guessed = || reading.job_type().map(Cow::into_owned);
        // A wrapper's `type` property may describe only the wrapper.
        let is_wrapper = reading.body_kind == BodyKind::Wrapper;
        let job_type = if is_wrapper { guessed().or(property) } else { property.or_else(guessed) };
        job_type.or_else(|| self.cloud_stream_destination(reading))
    }

    /// Returns the destination of a Spring Cloud Stream message, which is its original exchange.
    /// That framework dead-letters through an exchange named `DLX`, with a key of the form `destination.group`.
    fn cloud_stream_destination(&self, reading: &Reading<'_>) -> Option<String> {
        let exchange = reading.text(Field::Exchange)?;
        let has_group_key = self.message.routing_key.starts_with(format!("{exchange}.").as_bytes());
        if self.message.exchange.ends_with(b"DLX") && has_group_key { Some(exchange.into_owned()) } else { None }
    }

    /// Returns a header of the dead letter, or else of the message inside its wrapper.
    fn header(&self, reading: &Reading<'_>, name: &str) -> Option<String> {
        let own = self.message.properties().headers().text(name);
        own.map(Cow::into_owned).or_else(|| reading.kept_header(name))
    }

    /// Returns a property as text, unless it is missing or empty.
    fn property(&self, property: Property) -> Option<String> {
        let bytes = self.message.properties().get(property).filter(|bytes| !bytes.is_empty())?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    }
}

#[cfg(test)]
mod tests;
