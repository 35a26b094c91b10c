//! The format layer on the cases in `tests/fixtures/formats`, on the user's lookups, and on hostile bodies.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::*;
use crate::sources::SourceConfig;

/// One line of a file of cases.
#[derive(Deserialize)]
struct Case {
    name: String,
    #[serde(default)]
    headers: serde_json::Map<String, Value>,
    body: Box<RawValue>,
    /// The message is a BullMQ job.
    #[serde(default)]
    job: bool,
    /// The facts that must be read. An error, class or stack trace that is not listed must not be found.
    expect: serde_json::Map<String, Value>,
}

fn facts(reading: &Reading<'_>) -> Value {
    let original = reading.original();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let sends = match &original {
        Ok(original) => original.unwrapped.as_ref().map_or("the body".into(), |payload| text(&payload.bytes)),
        Err(reason) => format!("nothing: {}", reason.split(':').next().unwrap()),
    };
    let original = original.ok();
    let header =
        |header: &Header<'_>| format!("{}={}", text(&header.name), text(header.value.as_deref().unwrap_or_default()));
    json!({
        "framework": reading.framework.map(|framework| &framework.name),
        "error": reading.text(Field::Error),
        "class": reading.text(Field::ErrorClass),
        "stack": reading.text(Field::Stack),
        "job_type": reading.job_type(),
        "origin": reading.text(Field::Origin),
        "id": reading.text(Field::Id),
        "attempts": reading.attempts(),
        "failed_at": reading.time(Field::FailedAt).map(|time| time.millis() / 1000),
        "sends": sends,
        "key": original.as_ref().and_then(|it| if let OriginalKey::Present(key) = &it.key { Some(text(key)) } else { None }),
        "headers": original.map(|it| it.headers.iter().map(header).collect::<Vec<_>>()),
    })
}

fn check_cases(lines: &str) {
    let mut wrong = Vec::new();
    for line in lines.lines() {
        let mut case: Case = serde_json::from_str(line).unwrap();
        let header = |(name, value): (&String, &Value)| {
            Header::new(name, value.as_str().map_or(value.to_string(), str::to_owned))
        };
        let headers: Vec<_> = case.headers.iter().map(header).collect();
        let format = if case.job { Format::default().holding_jobs() } else { Format::default() };
        let facts = facts(&format.read(&headers, case.body.get().as_bytes()));
        for part in ["error", "class", "stack"] {
            case.expect.entry(part).or_insert(Value::Null);
        }
        for (fact, expected) in &case.expect {
            if facts[fact] != *expected {
                wrong.push(format!("{}: {fact} is {}, not {expected}", case.name, facts[fact]));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn each_framework_is_read() {
    check_cases(include_str!("../../../tests/fixtures/formats/frameworks.ndjson"));
}

#[test]
fn hand_written_formats_are_guessed() {
    check_cases(include_str!("../../../tests/fixtures/formats/hand-written.ndjson"));
}

#[test]
fn business_payloads_get_no_error_and_are_sent_whole() {
    check_cases(include_str!("../../../tests/fixtures/formats/business.ndjson"));
}

fn source(settings: &str) -> SourceConfig {
    built_in_table(&format!("url = 'kafka://a'\n{settings}"))
}

#[test]
fn the_most_exact_format_overrides_the_source_field_by_field() {
    let source = source(
        "error = 'why'\norigin = 'from'
        formats.all = { queue = '*', payload = '$' }
        formats.legacy = { queue = 'legacy-*', error = 'header:x-why#/text', payload = 'thing', payload_encoding = 'base64' }",
    );
    let headers = [Header::new("x-why", r#"{"text": "b"}"#), Header::new("trace", "1")];
    let body = br#"{"why": "a", "from": "orders", "thing": "/wA=", "error": "a guess"}"#;
    let plain = facts(&Format::of_queue(&source, "orders-dlq").read(&headers, body));
    assert_eq!([&plain["error"], &plain["origin"], &plain["sends"]], ["a", "orders", "the body"]);

    let format = Format::of_queue(&source, "legacy-dlq");
    let reading = format.read(&headers, body);
    let original = reading.original().unwrap();
    assert_eq!(*original.unwrapped.unwrap().bytes, [0xff, 0]);
    assert_eq!(original.headers, headers[1..]);
    assert_eq!(reading.report().taken.unwrap(), "error from header:x-why#/text, origin from from, payload from thing");
}

#[test]
fn a_lookup_that_finds_nothing_stops_the_guess_and_never_lets_a_wrapper_through() {
    let format = Format::of_queue(&source("error = 'why'\npayload = 'thing'"), "dlq");
    let reading = format.read(&[], br#"{"error": "a guess", "originalMessage": "{}"}"#);
    assert!(!reading.has_error() && reading.original().is_err());
}

#[test]
fn a_users_lookup_reaches_into_the_wrapped_message() {
    let format = Format::default();
    let reading = format.read(&[], br#"{"error": "no", "originalMessage": "{\"order\": {\"id\": 7}}"}"#);
    assert_eq!(reading.look_up(&"order.id".to_owned().into()).as_deref(), Some("7"));
    assert_eq!(reading.look_up(&"order".to_owned().into()), None);
}

#[test]
fn without_an_error_the_report_has_names_but_no_values() {
    let format = Format::default();
    let headers = [Header::new("x-trace", "secret")];
    let report = format.read(&headers, br#"{"why": "secret", "ann@example.com": 1, "4111111111111111": 2}"#).report();
    assert_eq!(report.field_names, ["why", "header:x-trace"]);
    let advice = report.advice("orders-dlq").unwrap();
    assert_eq!(source(advice.split_once("config: ").unwrap().1).formats["mine"].queue.to_string(), "orders-dlq");
}

#[test]
fn a_message_keeps_its_fingerprint_when_it_fails_again() {
    let format = Format::default();
    let fingerprint = |body: &str| format.read(&[], body.as_bytes()).fingerprint();
    let sent = fingerprint(r#"{"order": 1, "items": [2, 3]}"#);
    assert_eq!(sent, fingerprint(r#"{"error": "a", "originalMessage": "{\"items\":[2,3],\"order\":1}"}"#));
    assert_eq!(sent, fingerprint(r#"{"order": 1, "items": [2, 3], "lastError": "b", "retryCount": 4}"#));
    assert_ne!(sent, fingerprint(r#"{"order": 2, "items": [2, 3]}"#));
}

#[test]
fn deep_wide_and_nonstandard_wrappers_are_unwrapped_and_binary_bodies_are_left_alone() {
    let format = Format::default();
    let deep = "[".repeat(1_000_000) + &"]".repeat(1_000_000);
    let wide = format!("{{{}\"z\":1}}", "\"error\":{\"error\":{\"a\":1}},".repeat(50_000));
    for payload in [&deep, &wide, r#"{"price": NaN, "n": 1.10}"#] {
        let body = format!(r#"{{"originalMessage": {payload}, "error": "no"}}"#);
        let unwrapped = format.read(&[], body.as_bytes()).unwrapped().unwrap().unwrap();
        assert!(*unwrapped.bytes == *payload.as_bytes());
    }
    let gzip = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xab\xae\x05\x00";
    assert!(format.read(&[], gzip).original().unwrap().unwrapped.is_none());
}

/// What a plan says about a body: why it is not sent, or else its note.
fn plan_says(format: &Format, headers: &[Header<'_>], body: &[u8]) -> String {
    let reading = format.read(headers, body);
    match reading.unwrapped() {
        Ok(unwrapped) => reading.replay_note(unwrapped.as_ref()).unwrap_or_default(),
        Err(reason) => reason.into(),
    }
}

#[test]
fn a_wrapper_in_another_form_is_not_sent_unless_the_user_says_so() {
    use base64::Engine;
    let wrapper = r#"{"error": "no stock", "payload": {"order": 7}}"#;
    let bodies = [
        base64::engine::general_purpose::STANDARD.encode(wrapper),
        json!(wrapper).to_string(),
        format!("[{wrapper}, {wrapper}]"),
        format!("\0\0\0\0\x07{wrapper}"),
        r#"{"error": "no stock", "originalMessage": {"order": 7, "ite"#.into(),
        r#"{"letter": {"error": "no stock", "originalTopic": "orders", "order": 7}}"#.into(),
        "<letter><ErrorMessage>no stock</ErrorMessage><OriginalMessage>7</OriginalMessage></letter>".into(),
    ];
    let whole = Format::of_queue(&source("payload = '$'"), "dlq");
    for body in bodies {
        assert_eq!(plan_says(&Format::default(), &[], body.as_bytes()), unread::UNREADABLE_WRAPPER, "{body}");
        assert_eq!(plan_says(&whole, &[], body.as_bytes()), "", "{body}");
    }
    let holds_gzip = br#"{"id": 7, "error": "no stock", "data": "H4sIAAAAAAAAA6uuBQBDv6ajAgAAAA=="}"#;
    assert_eq!(plan_says(&Format::default(), &[], holds_gzip), original::UNCLEAR_BODY);
}

#[test]
fn a_plan_says_when_a_body_may_be_a_wrapper() {
    let format = Format::default();
    let gzip = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xab\xae\x05\x00";
    let own_header = [Header::new("x-error", "no stock")];
    assert!(plan_says(&format, &[], gzip).starts_with("The body is compressed, so dlqd cannot tell"));
    assert!(plan_says(&format, &own_header, gzip).starts_with("The body is compressed, so dlqd cannot tell"));
    for body in
        [&br#"{"why": "no stock", "thing": {"order": 7}}"#[..], b"\x08\x07", b"the original message had an error"]
    {
        assert!(
            plan_says(&format, &[], body).starts_with("No error was found in the dead letter, so dlqd cannot tell")
        );
        assert_eq!(plan_says(&format, &own_header, body), "");
    }
    let spring = [Header::new("kafka_dlt-original-topic", "orders")];
    let mapped = Format::of_queue(&source("payload = 'thing'"), "dlq");
    assert_eq!(plan_says(&mapped, &spring, gzip), "");
    assert_eq!(plan_says(&mapped, &[], gzip), unread::UNREADABLE_WRAPPER);
}

fn any_json() -> impl Strategy<Value = Value> {
    let name = "error|message|payload|originalMessage|metadata|headers|key|stack|dlq|failedAt|\\PC{0,4}";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        "[\\\\\"{}\\[\\],a é\n]{0,12}".prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 40, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((name, inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_json_reader_agrees_with_serde(value in any_json()) {
        let text = serde_json::to_string_pretty(&json!({ "before": value, "wanted": [value, value] })).unwrap();
        let found = Json::new(text.as_bytes()).at("/wanted/-").unwrap();
        prop_assert_eq!(serde_json::from_slice::<Value>(found.bytes()).unwrap(), value);
    }

    #[test]
    fn a_damaged_message_is_read_without_a_panic(value in any_json(), position: prop::sample::Index, byte: u8) {
        let mut body = value.to_string().into_bytes();
        let position = position.index(body.len());
        body[position] = byte;
        let headers = [Header::new("x-error", body.clone())];
        let format = Format::default();
        for reading in [format.read(&[], &body), format.read(&headers, b"")] {
            prop_assert!(facts(&reading)["sends"].is_string());
            prop_assert_eq!(reading.report().has_error, reading.has_error());
            prop_assert_eq!(reading.fingerprint(), reading.fingerprint());
        }
    }
}
