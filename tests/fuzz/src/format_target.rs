//! Fuzzes the format reader. An input is a name and a value for each header, and then the body, with `SEPARATOR`
//! between them.

use std::hint::black_box;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::SEPARATOR;
use crate::sources::format::{Field, Format, Header, Json, PayloadEncoding, Reading};

/// The reader with no config, for a queue of jobs, and with a user's lookups.
static FORMATS: LazyLock<[Format; 3]> = LazyLock::new(|| {
    let lookups = json!({
        "error": "header:x-error#/message",
        "stack": "/errors/-/stack",
        "payload": "originalMessage",
        "job_type": "header:type",
        "id": "order.id",
    });
    let source = serde_json::from_value(lookups).unwrap();
    [Format::default(), Format::default().holding_jobs(), Format::of_queue(&source, "orders.dlq")]
});

pub fn check(input: &[u8]) {
    let mut parts: Vec<_> = input.split(|&byte| byte == SEPARATOR).collect();
    let body = parts.pop().unwrap_or_default();
    let headers: Vec<_> =
        parts.chunks(2).map(|pair| Header { name: pair[0].into(), value: pair.get(1).map(|&it| it.into()) }).collect();
    for format in &*FORMATS {
        let reading = format.read(&headers, body);
        read_every_fact(&reading);
        check_replay(&reading, input);
        let report = format!("{:?}", reading.report());
        assert!(!report.contains("\\u{"), "the report shows a name that is not printable: {report}");
    }
    if let Ok(expected) = serde_json::from_slice(body) {
        check_json(Json::new(body), &expected);
    }
}

fn read_every_fact(reading: &Reading<'_>) {
    for field in [Field::Error, Field::ErrorClass, Field::Stack, Field::Origin, Field::Id, Field::Group] {
        assert_ne!(reading.text(field).as_deref(), Some(""), "an empty {field:?} must count as absent");
    }
    for field in [Field::FailedAt, Field::FirstFailedAt, Field::FirstRetryAt, Field::EnqueuedAt] {
        black_box(reading.time(field).map(|time| time.to_string()));
    }
    black_box((reading.job_type(), reading.attempts(), reading.configured_id(), reading.number(Field::Offset)));
    black_box((reading.fingerprint(), reading.is_surely_dead_letter(), reading.kept_header("traceparent")));
}

/// A replay agrees with its plan, has no header about the failure, and sends a JSON payload byte for byte.
fn check_replay(reading: &Reading<'_>, input: &[u8]) {
    let original = reading.original();
    assert_eq!(original.as_ref().err(), reading.unwrapped().as_ref().err());
    let Ok(original) = original else { return };
    black_box(reading.replay_note(original.unwrapped.as_ref()));
    assert!(!original.headers.iter().any(|header| reading.is_failure_header(&header.name)));
    if let Some(payload) = original.unwrapped
        && payload.encoding == PayloadEncoding::Json
    {
        assert!(memchr::memmem::find(input, &payload.bytes).is_some(), "the payload was changed");
    }
}

/// dlqd's JSON reader finds the same structure and strings as `serde_json`.
fn check_json(json: Json<'_>, expected: &Value) {
    match expected {
        Value::Object(members) => {
            for (name, value) in members {
                // Of the members with one name, `serde_json` keeps the last.
                let member = json.members().filter(|member| member.is_named(name)).last();
                check_json(member.expect("a member was missed").value, value);
            }
        }
        Value::Array(items) => {
            assert_eq!(json.items().count(), items.len());
            for (item, value) in json.items().zip(items) {
                check_json(item, value);
            }
        }
        _ => assert_eq!(json.string().as_deref(), expected.as_str()),
    }
}
