//! Reads the headers that a client framework adds when it publishes a failed message to an error queue itself.

use chrono::NaiveDateTime;

use super::OptionalText;
use crate::model::Time;
use crate::sources::rabbitmq::amqp::{AmqpMessage, HeaderTable, TableValue};
use crate::sources::rabbitmq::topology::{OWN_PREFIX, RabbitQueue, Vhost};

/// What is known about a failure.
#[derive(Default)]
pub struct FailureReport<'a> {
    pub id: OptionalText<'a>,
    pub job_type: OptionalText<'a>,
    /// The class, message and stack trace of the exception.
    pub class: OptionalText<'a>,
    pub message: OptionalText<'a>,
    pub stack: OptionalText<'a>,
    /// The name of the work queue in which the message failed.
    pub queue: OptionalText<'a>,
    pub attempts: Option<u32>,
    pub sent_at: Option<Time>,
    pub failed_at: Option<Time>,
}

impl<'a> FailureReport<'a> {
    /// Reads the headers of whichever framework wrote them. The report is empty if none did.
    pub fn read(headers: HeaderTable<'a>) -> Self {
        masstransit(headers).or_else(|| nservicebus(headers)).unwrap_or_else(|| spring(headers))
    }

    pub fn has_error(&self) -> bool {
        self.class.is_some() || self.message.is_some() || self.stack.is_some()
    }
}

/// Returns the number of attempts from a header that counts retries.
pub fn attempts(headers: HeaderTable<'_>, retries: &str) -> Option<u32> {
    headers.number::<u32>(retries).map(|retries| retries.saturating_add(1))
}

/// Reads Spring AMQP and Spring Cloud Stream. They give the exception's class only within the stack trace.
fn spring(headers: HeaderTable<'_>) -> FailureReport<'_> {
    let message = headers.text("x-exception-message");
    let stack = headers.text("x-exception-stacktrace");
    FailureReport { message, stack, ..FailureReport::default() }
}

/// Returns the routing key with which a message first reached its work queue, if Spring recorded it.
pub fn spring_routing_key(headers: HeaderTable<'_>) -> Option<&[u8]> {
    headers.get("x-original-routingKey").and_then(TableValue::bytes)
}

/// Returns the name of the work queue of a message that Spring published to `dlq`.
/// Spring records only the original exchange and key, so this follows them. It gives up if they reach several queues.
pub fn spring_origin<'a>(message: &AmqpMessage, vhost: &'a Vhost, dlq: &RabbitQueue) -> Option<&'a str> {
    let headers = message.properties().headers();
    let exchange = headers.text("x-original-exchange")?;
    let key = str::from_utf8(spring_routing_key(headers)?).ok()?;
    // A message that dlqd replayed came by a private exchange, which may be gone by now.
    if exchange.starts_with(OWN_PREFIX) {
        return None;
    }
    let mut reached = vhost.route(&exchange, Some(key)).queues;
    if reached.len() > 1 {
        let base_queue = vhost.base_queue(dlq).map(|queue| queue.name.as_str());
        reached.retain(|name| name.as_bytes() == message.routing_key || Some(*name) == base_queue);
    }
    if reached.len() == 1 { reached.pop_first() } else { None }
}

/// Returns the destination of a Spring Cloud Stream message, which is its original exchange.
/// That framework dead-letters through an exchange named `DLX`, with a key of the form `destination.group`.
pub fn spring_destination(message: &AmqpMessage) -> OptionalText<'_> {
    let exchange = message.properties().headers().text("x-original-exchange")?;
    let has_group_key = message.routing_key.starts_with(format!("{exchange}.").as_bytes());
    if message.exchange.ends_with(b"DLX") && has_group_key { Some(exchange) } else { None }
}

fn masstransit(headers: HeaderTable<'_>) -> Option<FailureReport<'_>> {
    let is_skipped = headers.text("MT-Reason")? != "fault";
    let job_type = headers.text("MT-Fault-MessageType").or_else(|| headers.text("MT-MessageType")).map(|types| {
        // One type is written as `Shop.OrderPlaced` in a fault, and as `urn:message:Shop:OrderPlaced` elsewhere.
        let first = types.split(';').next().unwrap_or_default();
        first.trim_start_matches("urn:message:").replace(':', ".").into()
    });
    // The address is a URL such as `rabbitmq://host/vhost/orders?bind=true`.
    let queue = headers.text("MT-Fault-InputAddress").and_then(|address| {
        let name = address.split('?').next()?.rsplit('/').next()?;
        Some(percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned().into())
    });
    Some(FailureReport {
        job_type,
        queue,
        class: headers.text("MT-Fault-ExceptionType"),
        message: (headers.text("MT-Fault-Message"))
            .or_else(|| is_skipped.then(|| "Skipped: no consumer handles this message type".into())),
        stack: headers.text("MT-Fault-StackTrace"),
        attempts: attempts(headers, "MT-Fault-RetryCount"),
        failed_at: headers.text("MT-Fault-Timestamp").and_then(|time| time.parse().ok()),
        ..FailureReport::default()
    })
}

fn nservicebus(headers: HeaderTable<'_>) -> Option<FailureReport<'_>> {
    let time = |name| {
        let time = NaiveDateTime::parse_from_str(&headers.text(name)?, "%Y-%m-%d %H:%M:%S:%6f Z").ok()?;
        Some(Time::from_millis(time.and_utc().timestamp_millis()))
    };
    Some(FailureReport {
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
