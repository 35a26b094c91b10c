//! Reads a dead letter: which work queue it came from, its job type, its error, and when it died.
//!
//! There are two writers. The broker adds `x-death` when it dead-letters a message, which `deaths` reads. A client
//! framework may instead publish the failed message itself, with headers that `frameworks` reads.

mod deaths;
mod frameworks;

use std::borrow::Cow;

use self::deaths::DeathEntry;
use self::frameworks::FailureReport;
use super::amqp::{AmqpMessage, Properties, Property};
use super::topology::{QueueRole, RabbitQueue, Vhost};
use crate::intake::DeadLetter;
use crate::model::{Failure, Time};
use crate::sources::{Payload, SourceConfig};

// The headers that dlqd adds to a message when it replays it.
pub const REPLAY_ID: &str = "x-dlqd-replay-id";
pub const REPLAY_COUNT: &str = "x-dlqd-replay-count";
pub const REPLAY_TARGET: &str = "x-dlqd-replay-target";

/// A time in the year 2001. An earlier timestamp is taken for a default value or a counter.
const FIRST_PLAUSIBLE_MILLIS: i64 = 1_000_000_000_000;

type OptionalText<'a> = Option<Cow<'a, str>>;

/// What a dead letter says about itself. It is not masked, so never store it or log it.
pub struct ParsedLetter<'a> {
    /// The name of the work queue that it failed in.
    pub origin: OptionalText<'a>,
    /// The key with which it had reached that work queue.
    pub routing_key: &'a [u8],
    /// When it died, if the message says.
    pub died_at: Option<Time>,
    /// The id that dlqd gave it at its last replay.
    pub replay_id: OptionalText<'a>,
    /// How often dlqd has replayed it.
    pub replays: u32,
    dlq_label: &'a str,
    origin_label: Option<String>,
    report: FailureReport<'a>,
    first_failed_at: Option<Time>,
    version: Option<String>,
    /// The fields that the user has asked dlqd to keep.
    fields: Vec<(String, String)>,
}

impl<'a> ParsedLetter<'a> {
    /// Reads a message of the dead letter queue `dlq`, or a copy of one. It never fails: what is unreadable is unknown.
    pub fn read(message: &'a AmqpMessage, vhost: &'a Vhost, dlq: &'a RabbitQueue, config: &SourceConfig) -> Self {
        let properties = message.properties();
        let headers = properties.headers();
        let mut report = FailureReport::read(headers);
        let is_republished = report.has_error();
        let deaths = DeathEntry::read_all(headers);
        let failure = last_failure(&deaths, vhost);
        // If a framework published the message, any other entry is left over from a retry loop.
        let death = if is_republished { failure } else { failure.or_else(|| likeliest_death(&deaths, vhost)) };

        // The clues to the work queue, with the most reliable first.
        let origin = (report.queue.take())
            .or_else(|| frameworks::spring_origin(message, vhost, dlq).map(Cow::from))
            .or_else(|| failure.map(|failure| failure.queue.clone()))
            .or_else(|| headers.text(REPLAY_TARGET))
            .or_else(|| death.map(|death| death.queue.clone()))
            .or_else(|| vhost.sole_origin(dlq).map(|origin| origin.name.as_str().into()));
        let recorded_key = frameworks::spring_routing_key(headers).or_else(|| death?.routing_key);
        let routing_key = recorded_key.unwrap_or(&message.routing_key);

        let header = |name: &str| headers.text(name);
        let payload = Payload::new(&message.body, &header);
        let look_up = |lookup: &Option<_>| Some(payload.get(lookup.as_ref()?)?.into_owned());
        let configured_job_type = look_up(&config.job_type).map(Cow::from);
        report.job_type = configured_job_type.or(report.job_type).or_else(|| Some(job_type(message, routing_key)));
        fill_gaps(&mut report, &properties, death);

        let was_retried = |death: &&DeathEntry<'_>| death.count > 1 || deaths.len() > 1 || is_republished;
        // An entry's time is that of its first death, so it dates this death only if there was no other.
        let broker_time = match deaths.first() {
            Some(latest) if latest.count == 1 && !is_republished => latest.time,
            _ => None,
        };
        Self {
            dlq_label: &dlq.label,
            origin_label: origin.as_deref().map(|origin| vhost.label(origin)),
            origin,
            routing_key,
            died_at: report.failed_at.or(broker_time),
            first_failed_at: death.filter(was_retried).and_then(|death| death.time),
            replay_id: headers.text(REPLAY_ID),
            replays: headers.number(REPLAY_COUNT).unwrap_or(0),
            version: look_up(&config.version),
            fields: payload.kept(&config.keep),
            report,
        }
    }

    /// Returns the best guess at the time of death, for a message whose arrival dlqd did not see.
    pub fn best_time(&self, now: Time) -> Time {
        self.died_at.or(self.first_failed_at).or(self.report.sent_at).unwrap_or(now).min(now)
    }

    /// Converts it to the form that all sources share. `at` is its time of death.
    pub fn dead_letter(&self, at: Time) -> DeadLetter<'_> {
        let FailureReport { id, job_type, class, message, stack, attempts, sent_at, .. } = &self.report;
        DeadLetter {
            queue: self.dlq_label,
            origin: self.origin_label.as_deref(),
            at,
            id: id.as_deref(),
            job_type: job_type.as_deref(),
            failure: Failure { class: class.as_deref(), message: message.as_deref(), stack: stack.as_deref() },
            attempts: *attempts,
            enqueued_at: *sent_at,
            first_failed_at: self.first_failed_at,
            version: self.version.as_deref(),
            fields: &self.fields,
            ..DeadLetter::default()
        }
    }
}

/// Reads a timestamp. AMQP says that it is in seconds, but some publishers send milliseconds.
pub fn plausible_time(epoch: u64) -> Option<Time> {
    Time::from_epoch(epoch as f64).ok().filter(|time| time.millis() >= FIRST_PLAUSIBLE_MILLIS)
}

/// Returns a property as text, unless it is missing or empty.
fn property<'a>(properties: &Properties<'a>, property: Property) -> OptionalText<'a> {
    properties.get(property).filter(|bytes| !bytes.is_empty()).map(String::from_utf8_lossy)
}

/// Returns the newest death in a work queue that was not an expiry.
/// Expiries are left out because a queue that delays retries by a TTL on each message looks like a work queue.
fn last_failure<'d, 'a>(deaths: &'d [DeathEntry<'a>], vhost: &Vhost) -> Option<&'d DeathEntry<'a>> {
    deaths.iter().find(|death| !death.has_reason("expired") && role_of(death, vhost) != QueueRole::DeadLetters)
}

/// Returns the newest death in a work queue, or else the newest of all.
fn likeliest_death<'d, 'a>(deaths: &'d [DeathEntry<'a>], vhost: &Vhost) -> Option<&'d DeathEntry<'a>> {
    deaths.iter().find(|death| role_of(death, vhost) == QueueRole::Work).or(deaths.first())
}

/// A queue that no longer exists is taken for a work queue.
fn role_of(death: &DeathEntry<'_>, vhost: &Vhost) -> QueueRole {
    vhost.queues.get(&*death.queue).map_or(QueueRole::Work, |queue| queue.role)
}

/// Returns the job type from the usual places. `task` is Celery's header, and `__TypeId__` is Spring's.
fn job_type<'a>(message: &'a AmqpMessage, routing_key: &'a [u8]) -> Cow<'a, str> {
    let properties = message.properties();
    let headers = properties.headers();
    (headers.text("task"))
        .or_else(|| headers.text("__TypeId__"))
        .or_else(|| property(&properties, Property::Type))
        .or_else(|| frameworks::spring_destination(message))
        .unwrap_or_else(|| String::from_utf8_lossy(routing_key))
}

/// Adds to the report what no framework said, from the message's properties, Celery's headers and the broker's entry.
fn fill_gaps<'a>(report: &mut FailureReport<'a>, properties: &Properties<'a>, death: Option<&DeathEntry<'a>>) {
    let headers = properties.headers();
    report.id = (report.id.take())
        .or_else(|| property(properties, Property::MessageId))
        .or_else(|| headers.text("id"))
        .or_else(|| property(properties, Property::CorrelationId));
    if !report.has_error() {
        report.message = death.and_then(DeathEntry::explanation).map(Cow::from);
    }
    let rejections = death.filter(|death| death.has_reason("rejected")).map(|death| death.count);
    report.attempts = report.attempts.or_else(|| frameworks::attempts(headers, "retries")).or(rejections);
    report.sent_at = report.sent_at.or_else(|| plausible_time(properties.timestamp()?));
}

#[cfg(test)]
mod tests;
