//! Tests of reading each framework's headers, and of reading headers that are arbitrary or damaged.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::sources::rabbitmq::amqp::{Properties, TableBuilder, methods};
use crate::sources::rabbitmq::seeded;
use crate::sources::rabbitmq::topology::QueueType;
use crate::sources::rabbitmq::topology::tests::{queue, vhost};

fn with_headers(headers: &[u8]) -> AmqpMessage {
    let mut properties = Properties::default();
    properties.set(Property::Headers, Some(headers));
    AmqpMessage { properties: properties.write(), routing_key: b"dead".to_vec(), ..AmqpMessage::default() }
}

/// Builds a message with the `amq_protocol` library, so that dlqd's reader is checked against an independent writer.
fn message(headers: &Value) -> AmqpMessage {
    let written = amq_protocol::types::generation::gen_field_table(&methods::table(headers))(Vec::new().into());
    with_headers(&written.unwrap().write[4..])
}

fn shop() -> Vhost {
    let wait = json!({ "dead-letter-exchange": "", "dead-letter-routing-key": "orders", "message-ttl": 1 });
    let queues = [queue("orders", json!({})), queue("orders.retry", wait), queue("dlq", json!({}))];
    vhost(&queues, &["topic1 order.* orders"], json!([]))
}

/// Reads a message with these headers, and compares the fields that `expected` names.
#[track_caller]
fn check(headers: &Value, expected: &Value) {
    check_with_body(headers, "", expected);
}

#[track_caller]
fn check_with_body(headers: &Value, body: &str, expected: &Value) {
    let message = AmqpMessage { body: body.into(), ..message(headers) };
    let vhost = shop();
    let letter = ParsedLetter::read(&message, &vhost, &vhost.queues["dlq"], &SourceConfig::default());
    let dead = letter.dead_letter(Time::EPOCH);
    let found = json!({
        "origin": dead.origin, "job_type": dead.job_type, "class": dead.failure.class, "error": dead.failure.message,
        "attempts": dead.attempts, "died_at": letter.died_at.map(Time::millis), "id": dead.id,
        "first_failed_at": dead.first_failed_at.map(Time::millis), "key": str::from_utf8(&letter.routing_key).unwrap(),
    });
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&found[name], value, "{name} in {found}");
    }
}

fn death(queue: &str, reason: &str, count: u32) -> Value {
    json!({ "queue": queue, "reason": reason, "count": count, "time": 1_700_000_000, "routing-keys": ["order.placed"] })
}

#[test]
fn a_rejection_gives_its_queue_key_and_time() {
    check(
        &json!({ "x-death": [death("orders", "rejected", 1)] }),
        &json!({
            "origin": "orders", "job_type": "order.placed", "error": "Rejected by the consumer", "attempts": 1,
            "died_at": 1_700_000_000_000_i64, "first_failed_at": null,
        }),
    );
}

#[test]
fn the_wait_queue_of_a_retry_loop_is_not_the_origin() {
    check(
        &json!({ "x-death": [death("orders.retry", "expired", 3), death("orders", "rejected", 3)] }),
        &json!({ "origin": "orders", "attempts": 3, "died_at": null, "first_failed_at": 1_700_000_000_000_i64 }),
    );
}

#[test]
fn springs_origin_is_found_by_its_route() {
    check(
        &json!({ "x-exception-message": "boom", "x-original-exchange": "topic1", "x-original-routingKey": "order.paid" }),
        &json!({ "origin": "orders", "job_type": "order.paid", "error": "boom", "key": "order.paid" }),
    );
}

#[test]
fn masstransit_faults_and_skips_are_read() {
    check(
        &json!({
            "MT-Reason": "fault", "MT-Fault-ExceptionType": "System.TimeoutException", "MT-Fault-Message": "slow",
            "MT-Fault-MessageType": "Shop.Submit", "MT-Fault-RetryCount": 2,
            "MT-Fault-InputAddress": "rabbitmq://host/vhost/orders?bind=true",
            "MT-Fault-Timestamp": "2023-11-14T22:13:20.1234567Z",
        }),
        &json!({
            "origin": "orders", "job_type": "Shop.Submit", "class": "System.TimeoutException", "error": "slow",
            "attempts": 3, "died_at": 1_700_000_000_123_i64,
        }),
    );
    check(
        &json!({ "MT-Reason": "dead-letter", "MT-MessageType": "urn:message:Shop:Submit;urn:message:Shop:ICommand" }),
        &json!({ "job_type": "Shop.Submit", "error": "Skipped: no consumer handles this message type" }),
    );
}

#[test]
fn nservicebus_failures_are_read() {
    check(
        &json!({
            "NServiceBus.FailedQ": "orders", "NServiceBus.EnclosedMessageTypes": "Shop.Submit, Shop, Version=1.0",
            "NServiceBus.ExceptionInfo.ExceptionType": "System.Exception", "NServiceBus.MessageId": "m1",
            "NServiceBus.TimeOfFailure": "2023-11-14 22:13:20:123456 Z",
        }),
        &json!({
            "origin": "orders", "job_type": "Shop.Submit", "class": "System.Exception", "id": "m1",
            "died_at": 1_700_000_000_123_i64,
        }),
    );
}

#[test]
fn springs_empty_exchange_and_key_are_kept() {
    let spring = |exchange: &str, key: &str| json!({ "x-exception-stacktrace": "boom", "x-original-exchange": exchange, "x-original-routingKey": key });
    check(&spring("", "orders"), &json!({ "origin": "orders", "key": "orders" }));
    check(&spring("fanout1", ""), &json!({ "key": "" }));
}

#[test]
fn an_error_is_found_in_a_header_that_is_a_table() {
    check(
        &json!({ "error": { "name": "RangeError", "message": "no stock" }, "x-original-queue": "orders", "x-retry-count": 2 }),
        &json!({ "origin": "orders", "class": "RangeError", "error": "no stock", "attempts": 3, "job_type": "orders" }),
    );
}

#[test]
fn a_body_is_a_wrapper_only_if_the_broker_did_not_dead_letter_it() {
    let body = r#"{"data": {"n": 1}, "error": "card declined"}"#;
    let rejected = json!({ "x-death": [death("deleted", "rejected", 1)] });
    check_with_body(&rejected, body, &json!({ "error": "Rejected by the consumer" }));
    let retried = json!({ "x-death": [death("orders.retry", "expired", 3), death("orders", "rejected", 3)] });
    check_with_body(&retried, body, &json!({ "error": "card declined", "origin": "orders" }));
}

#[test]
fn a_repeated_header_is_read_once() {
    let mut headers = TableBuilder::default();
    headers.text("task", b"first");
    headers.text("task", b"second");
    assert_eq!(with_headers(&headers.0).properties().headers().text("task").unwrap(), "first");
}

fn any_headers() -> impl Strategy<Value = Value> {
    let names = [
        "x-death",
        "queue",
        "reason",
        "count",
        "time",
        "routing-keys",
        "task",
        "retries",
        "MT-Reason",
        "MT-Fault-InputAddress",
        "MT-Fault-Timestamp",
        "MT-Fault-RetryCount",
        "MT-MessageType",
        "NServiceBus.FailedQ",
        "NServiceBus.TimeSent",
        "x-original-exchange",
        "x-original-routingKey",
        "x-exception-message",
        REPLAY_COUNT,
    ];
    let table = move |values: BoxedStrategy<Value>| {
        prop::collection::vec((prop::sample::select(names.to_vec()), values), 0..8).prop_map(Value::from_iter)
    };
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        ".{0,20}|topic1|orders".prop_map(Value::from),
    ];
    let nested = scalar.prop_recursive(3, 30, 5, move |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from), table(inner)]
    });
    table(nested.boxed())
}

/// Reads a message in every way that dlqd does. None of them may panic.
fn read_whole(message: &AmqpMessage) {
    let vhost = shop();
    let now = Time::from_millis(1_800_000_000_000);
    let letter = ParsedLetter::read(message, &vhost, &vhost.queues["dlq"], &SourceConfig::default());
    assert!(letter.best_time(now) <= now && letter.dead_letter(now).job_type.is_some());
    assert_eq!(message.fingerprint(1, QueueType::Classic), message.fingerprint(1, QueueType::Classic));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_value_that_the_library_writes_is_read_back(headers in any_headers()) {
        let message = message(&headers);
        let table = message.properties().headers();
        prop_assert_eq!(table.entries().count(), headers.as_object().unwrap().len());
        for (name, value) in headers.as_object().unwrap() {
            prop_assert!(value.as_i64().is_none_or(|number| table.number(name) == Some(number)));
            prop_assert!(value.as_str().is_none_or(|text| table.text(name).as_deref() == Some(text)));
            prop_assert!(value.as_array().is_none_or(|items| table.get(name).unwrap().items().count() == items.len()));
        }
        prop_assert_eq!(&message.properties().write(), &message.properties);
        read_whole(&message);
    }

    #[test]
    fn damaged_properties_still_give_a_dead_letter(
        headers in any_headers(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..6),
        end: prop::sample::Index,
    ) {
        let mut message = message(&headers);
        for (place, byte) in damage {
            *place.get_mut(&mut message.properties) = byte;
        }
        read_whole(&message);
        message.properties.truncate(end.index(message.properties.len()));
        read_whole(&message);
    }
}
