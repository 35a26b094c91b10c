//! Reads what the broker and the frameworks wrote on a dead letter.

use std::borrow::Cow;

use chrono::NaiveDateTime;

use super::amqp::{Field, Message, Properties, Property, Table};
use super::topology::{OWN_PREFIX, Queue, Role, Vhost};
use crate::intake::DeadLetter;
use crate::model::{Failure, Time};
use crate::sources::{Payload, SourceConfig};

pub const REPLAY_ID: &str = "x-dlqd-replay-id";
pub const REPLAY_COUNT: &str = "x-dlqd-replay-count";
pub const REPLAY_TARGET: &str = "x-dlqd-replay-target";

/// A real `x-death` has one entry for each queue and reason.
const MAX_DEATHS: usize = 64;
/// The year 2001. An earlier timestamp is a default or a counter.
const FIRST_PLAUSIBLE_MILLIS: i64 = 1_000_000_000_000;

type Text<'a> = Option<Cow<'a, str>>;

/// Unmasked: never store or log it.
pub struct Letter<'a> {
    /// The work queue's name within the vhost.
    pub origin: Text<'a>,
    /// The key with which it reached the work queue.
    pub routing_key: &'a [u8],
    /// When it died, if the message says.
    pub died_at: Option<Time>,
    pub replay_id: Text<'a>,
    pub replays: u32,
    queue: &'a str,
    origin_label: Option<String>,
    report: Report<'a>,
    first_failed_at: Option<Time>,
    version: Option<String>,
    fields: Vec<(String, String)>,
}

/// What a framework says of a failure.
#[derive(Default)]
struct Report<'a> {
    id: Text<'a>,
    job_type: Text<'a>,
    class: Text<'a>,
    message: Text<'a>,
    stack: Text<'a>,
    queue: Text<'a>,
    attempts: Option<u32>,
    sent_at: Option<Time>,
    failed_at: Option<Time>,
}

/// One entry of `x-death`.
struct Death<'a> {
    queue: Cow<'a, str>,
    reason: Text<'a>,
    count: u32,
    /// Of the first of `count` deaths.
    time: Option<Time>,
    routing_key: Option<&'a [u8]>,
}

impl<'a> Letter<'a> {
    pub fn read(message: &'a Message, vhost: &'a Vhost, queue: &'a Queue, config: &SourceConfig) -> Self {
        let properties = message.properties();
        let headers = properties.headers();
        let deaths = deaths(headers);
        let role = |death: &Death<'_>| vhost.queues.get(&*death.queue).map_or(Role::Work, |queue| queue.role);
        // A queue that delays by a TTL on each message looks like a work queue, so expiry is the last choice.
        let death = deaths.iter().find(|d| d.reason.as_deref() != Some("expired") && role(d) != Role::DeadLetters);
        let mut report = masstransit(headers).or_else(|| nservicebus(headers)).unwrap_or_else(|| spring(headers));
        let republished = report.class.is_some() || report.message.is_some() || report.stack.is_some();

        let spring_key = headers.get("x-original-routingKey").and_then(Field::bytes);
        let spring_exchange = headers.text("x-original-exchange");
        let spring_origin = || spring_origin(message, vhost, queue, spring_exchange.as_deref()?, spring_key?);
        let last_resort = || deaths.iter().find(|d| role(d) == Role::Work).or(deaths.first()).filter(|_| !republished);
        let origin = (report.queue.take().or_else(|| spring_origin().map(Cow::from)))
            .or_else(|| death.map(|death| death.queue.clone()))
            .or_else(|| headers.text(REPLAY_TARGET))
            .or_else(|| last_resort().map(|death| death.queue.clone()))
            .or_else(|| vhost.sole_origin(queue).map(|origin| origin.name.as_str().into()));
        let death = death.or_else(last_resort);
        let routing_key = spring_key.or_else(|| death?.routing_key).unwrap_or(&message.routing_key);

        let header = |name: &str| headers.text(name);
        let payload = Payload::new(&message.body, &header);
        let look_up = |lookup: &Option<_>| Some(payload.get(lookup.as_ref()?)?.into_owned());
        // Spring Cloud Stream names a consumer's queue after its destination, and dead-letters by that name.
        let destination = spring_exchange.clone().filter(|exchange| {
            message.exchange.ends_with(b"DLX") && message.routing_key.starts_with(format!("{exchange}.").as_bytes())
        });
        report.job_type = (look_up(&config.job_type).map(Cow::from).or(report.job_type))
            .or_else(|| headers.text("task"))
            .or_else(|| headers.text("__TypeId__"))
            .or_else(|| property(&properties, Property::Type))
            .or(destination)
            .or_else(|| Some(String::from_utf8_lossy(routing_key)));
        report.id = (report.id.or_else(|| property(&properties, Property::MessageId)))
            .or_else(|| headers.text("id"))
            .or_else(|| property(&properties, Property::CorrelationId));
        if !republished {
            report.message = death.and_then(|death| explain(death.reason.as_deref()?)).map(Cow::from);
        }
        report.attempts = (report.attempts.or_else(|| attempts(headers, "retries")))
            .or_else(|| Some(death.filter(|death| death.reason.as_deref() == Some("rejected"))?.count));
        report.sent_at = report.sent_at.or_else(|| plausible_time(properties.timestamp()?));

        let latest = deaths.first().filter(|latest| latest.count == 1 && !republished);
        let retried = |death: &&Death<'_>| death.count > 1 || deaths.len() > 1 || republished;
        Self {
            queue: &queue.label,
            origin_label: origin.as_deref().map(|origin| vhost.label(origin)),
            origin,
            routing_key,
            died_at: report.failed_at.or_else(|| latest?.time),
            first_failed_at: death.filter(retried).and_then(|death| death.time),
            replay_id: headers.text(REPLAY_ID),
            replays: headers.number(REPLAY_COUNT).unwrap_or(0),
            version: look_up(&config.version),
            fields: payload.kept(&config.keep),
            report,
        }
    }

    /// For one that is read from the queue, and whose arrival nobody saw.
    pub fn best_time(&self, now: Time) -> Time {
        self.died_at.or(self.first_failed_at).or(self.report.sent_at).unwrap_or(now).min(now)
    }

    pub fn dead_letter(&self, at: Time) -> DeadLetter<'_> {
        let Report { id, job_type, class, message, stack, attempts, sent_at, .. } = &self.report;
        DeadLetter {
            queue: self.queue,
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

/// Publishers send seconds, as AMQP says, or milliseconds.
pub fn plausible_time(epoch: u64) -> Option<Time> {
    Time::from_epoch(epoch as f64).ok().filter(|time| time.millis() >= FIRST_PLAUSIBLE_MILLIS)
}

fn property<'a>(properties: &Properties<'a>, property: Property) -> Text<'a> {
    properties.get(property).filter(|bytes| !bytes.is_empty()).map(String::from_utf8_lossy)
}

fn attempts(headers: Table<'_>, retries: &str) -> Option<u32> {
    headers.number::<u32>(retries).map(|retries| retries.saturating_add(1))
}

/// Newest first.
fn deaths<'a>(headers: Table<'a>) -> Vec<Death<'a>> {
    let death = |entry: Table<'a>| {
        Some(Death {
            queue: entry.text("queue")?,
            reason: entry.text("reason"),
            count: entry.number("count").unwrap_or(1),
            time: entry.number("time").and_then(plausible_time),
            routing_key: entry.get("routing-keys").and_then(|keys| keys.items().next()?.bytes()),
        })
    };
    let entries = headers.get("x-death").into_iter().flat_map(Field::items);
    entries.take(MAX_DEATHS).filter_map(Field::table).filter_map(death).collect()
}

fn explain(reason: &str) -> Option<&'static str> {
    Some(match reason {
        "rejected" => "Rejected by the consumer",
        "expired" => "Expired before a consumer took it",
        "maxlen" => "Pushed out of a full queue",
        "delivery_limit" => "Returned more often than the delivery limit allows",
        _ => return None,
    })
}

/// Spring AMQP and Spring Cloud Stream. The exception's class is only in the trace.
fn spring(headers: Table<'_>) -> Report<'_> {
    let message = headers.text("x-exception-message");
    let stack = headers.text("x-exception-stacktrace");
    Report { message, stack, ..Report::default() }
}

/// Spring records the exchange and key, which may have led to several queues.
fn spring_origin<'a>(
    message: &Message,
    vhost: &'a Vhost,
    queue: &Queue,
    exchange: &str,
    key: &[u8],
) -> Option<&'a str> {
    if exchange.starts_with(OWN_PREFIX) {
        return None;
    }
    let mut reached = vhost.route(exchange, Some(str::from_utf8(key).ok()?)).queues;
    if reached.len() > 1 {
        let namesake = vhost.namesake(queue).map(|namesake| namesake.name.as_str());
        reached.retain(|name| name.as_bytes() == message.routing_key || Some(*name) == namesake);
    }
    reached.first().copied().filter(|_| reached.len() == 1)
}

fn masstransit(headers: Table<'_>) -> Option<Report<'_>> {
    let skipped = headers.text("MT-Reason")? != "fault";
    let job_type = headers.text("MT-Fault-MessageType").or_else(|| headers.text("MT-MessageType")).map(|types| {
        // One type is written as `Shop.OrderPlaced` in a fault, and as `urn:message:Shop:OrderPlaced` elsewhere.
        let first = types.split(';').next().unwrap_or_default();
        first.trim_start_matches("urn:message:").replace(':', ".").into()
    });
    let queue = headers.text("MT-Fault-InputAddress").and_then(|address| {
        let name = address.split('?').next()?.rsplit('/').next()?;
        Some(percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned().into())
    });
    Some(Report {
        job_type,
        queue,
        class: headers.text("MT-Fault-ExceptionType"),
        message: (headers.text("MT-Fault-Message"))
            .or_else(|| skipped.then(|| "Skipped: no consumer handles this message type".into())),
        stack: headers.text("MT-Fault-StackTrace"),
        attempts: attempts(headers, "MT-Fault-RetryCount"),
        failed_at: headers.text("MT-Fault-Timestamp").and_then(|time| time.parse().ok()),
        ..Report::default()
    })
}

fn nservicebus(headers: Table<'_>) -> Option<Report<'_>> {
    let time = |name| {
        let time = NaiveDateTime::parse_from_str(&headers.text(name)?, "%Y-%m-%d %H:%M:%S:%6f Z").ok()?;
        Some(Time::from_millis(time.and_utc().timestamp_millis()))
    };
    Some(Report {
        queue: Some(headers.text("NServiceBus.FailedQ")?),
        id: headers.text("NServiceBus.MessageId"),
        job_type: (headers.text("NServiceBus.EnclosedMessageTypes"))
            .and_then(|types| Some(types.split([',', ';']).next()?.to_owned().into())),
        class: headers.text("NServiceBus.ExceptionInfo.ExceptionType"),
        message: headers.text("NServiceBus.ExceptionInfo.Message"),
        stack: headers.text("NServiceBus.ExceptionInfo.StackTrace"),
        attempts: None,
        sent_at: time("NServiceBus.TimeSent"),
        failed_at: time("NServiceBus.TimeOfFailure"),
    })
}

#[cfg(test)]
mod tests;
