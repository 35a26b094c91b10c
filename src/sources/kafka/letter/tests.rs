//! What a Kafka dead letter says, for the headers of each framework that writes to Kafka.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::intake::HashKey;
use crate::sources::format::Header;

fn record(topic: &'static str, headers: &[(&str, &[u8])]) -> KafkaRecord<'static> {
    let headers = headers.iter().map(|&(name, value)| Header::new(name, value)).collect();
    KafkaRecord { topic: topic.into(), headers, ..KafkaRecord::default() }
}

/// The origin, partition, offset, group, class, message and attempts, with `-` for what is absent.
fn summary(record: &KafkaRecord<'_>) -> String {
    let format = Format::default();
    let letter = KafkaLetter::read(record, &format);
    let number = |number: Option<i64>| number.map(|number| Cow::Owned(number.to_string()));
    let parts = [
        letter.origin().map(Cow::from),
        number(letter.origin_partition().map(i64::from)),
        number(letter.reading.number(Field::Offset)),
        letter.group(),
        letter.reading.text(Field::ErrorClass),
        letter.reading.text(Field::Error),
        number(letter.reading.attempts().map(i64::from)),
    ];
    parts.map(|part| part.unwrap_or("-".into())).join(" ")
}

#[test]
fn spring_tells_of_the_last_death() {
    let record = record(
        "b-dlt",
        &[
            ("kafka_dlt-original-topic", b"a"),
            ("kafka_dlt-original-offset", &1i64.to_be_bytes()),
            ("kafka_dlt-exception-fqcn", b"Wrapper"),
            ("kafka_dlt-exception-cause-fqcn", b"Cause"),
            ("kafka_dlt-exception-message", b"boom"),
            ("kafka_dlt-original-topic", b"b"),
            ("kafka_dlt-original-partition", &3i32.to_be_bytes()),
            ("kafka_dlt-original-offset", &300i64.to_be_bytes()),
            ("kafka_dlt-original-consumer-group", b"billing"),
        ],
    );
    assert_eq!(summary(&record), "b 3 300 billing Cause boom -");
}

#[test]
fn retry_topics_have_short_timestamps_and_borrow_the_group_header() {
    let record = record(
        "a-dlt",
        &[
            ("kafka_original-topic", b"a"),
            ("retry_topic-attempts", &[2]),
            ("retry_topic-backoff-timestamp", &1_800_000_001_000i64.to_be_bytes()[2..]),
            ("kafka_key-exception-fqcn", b"BadKey"),
            ("retry_topic-attempts", &3i32.to_be_bytes()),
            ("retry_topic-backoff-timestamp", &1_800_000_001_500i64.to_be_bytes()[2..]),
            ("kafka_dlt-original-consumer-group", b"billing"),
        ],
    );
    assert_eq!(summary(&record), "a - - billing BadKey - 2");
    assert_eq!(KafkaLetter::read(&record, &Format::default()).first_retry(), Some(1_800_000_001_000));
}

#[test]
fn cloud_stream_names_its_group_in_the_topic() {
    let headers: &[(&str, &[u8])] =
        &[("x-original-topic", b"a.b"), ("x-original-partition", &[0, 0, 0, 1]), ("x-exception-fqcn", b"Boom")];
    assert_eq!(summary(&record("error.a.b.my.group", headers)), "a.b 1 - my.group Boom - -");
}

#[test]
fn an_application_may_use_cloud_streams_names_with_decimal_numbers() {
    let headers: &[(&str, &[u8])] = &[("x-original-topic", b"a"), ("x-original-partition", b"1"), ("x-error", b"boom")];
    assert_eq!(summary(&record("dlq", headers)), "a 1 - - - boom -");
}

#[test]
fn a_null_message_does_not_bring_back_an_older_one() {
    let mut record = record(
        "dlq",
        &[
            ("kafka_dlt-original-topic", b"older"),
            ("__connect.errors.exception.message", b"older"),
            ("__connect.errors.topic", b"a"),
            ("__connect.errors.offset", b"12"),
            ("__connect.errors.connector.name", b"sink"),
        ],
    );
    record.headers.push(Header { name: b"__connect.errors.exception.message".into(), value: None });
    assert_eq!(summary(&record), "a - 12 connect-sink - - -");
}

#[test]
fn streams_may_put_the_message_after_the_class() {
    let record = record("dlq", &[("__streams.errors.exception", b"a.Boom: no"), ("__streams.errors.topic", b"a")]);
    assert_eq!(summary(&record), "a - - - a.Boom - -");
}

#[test]
fn smallrye_puts_the_newest_first() {
    let twice = |prefix: &str| {
        let fields = [("reason", "new"), ("topic", "a_2000"), ("reason", "old"), ("topic", "a")];
        let headers = fields.map(|(field, value)| Header::new(&format!("{prefix}{field}"), value));
        summary(&KafkaRecord { headers: headers.into(), ..KafkaRecord::default() })
    };
    assert_eq!(twice("dead-letter-"), "a_2000 - - - - new -");
    assert_eq!(twice("delayed-retry-"), "a - - - - new -");
}

#[test]
fn a_lone_source_topic_header_is_the_users() {
    let own = record("dlq", &[("source_topic", b"a")]);
    assert_eq!(summary(&own), "- - - - - - -");
    assert!(!KafkaLetter::read(&own, &Format::default()).reading.is_failure_header(b"source_topic"));
    let karafka = record("dlq", &[("source_topic", b"a"), ("source_partition", b"1"), ("source_offset", b"2")]);
    assert_eq!(summary(&karafka), "a 1 2 - - - -");
}

#[test]
fn what_cannot_be_a_topic_or_a_number_is_absent() {
    let record = record(
        "dlq",
        &[
            ("kafka_dlt-original-topic", b"ann@example.com"),
            ("kafka_dlt-original-partition", &[0xff; 4]),
            ("kafka_dlt-original-offset", &[1; 9]),
        ],
    );
    assert_eq!(summary(&record), "- - - - - - -");
}

#[test]
fn the_job_type_comes_from_the_first_place_that_has_one() {
    let mut source = SourceConfig::default();
    source.fields.job_type = Some("kind".to_owned().into());
    let format = Format::of_queue(&source, "dlq");
    let died = DeathTime { at: Time::now(), exact: true };
    let context =
        LetterContext { source: &source, first_delays: &BTreeMap::new(), died, identity: None, backlog: false };
    let structured = ("content-type", "application/cloudevents+json");
    for (headers, body, expected) in [
        (&[("ce_type", "b")][..], r#"{"kind": "a"}"#, Some("a")),
        (&[("__TypeId__", "b"), ("ce_type", "a")], "", Some("a")),
        (&[("__TypeId__", "b"), structured], r#"{"type": "a"}"#, Some("a")),
        (&[("__TypeId__", "a")], r#"{"type": "b"}"#, Some("a")),
        (&[], r#"{"job_class": "a"}"#, Some("a")),
        (&[("__streams.errors.topic", "a")], "{}", Some("a")),
        (&[], r#"{"type": "b"}"#, None),
    ] {
        let headers = headers.iter().map(|&(name, value)| Header::new(name, value)).collect();
        let record = KafkaRecord { headers, value: Some(body.as_bytes().into()), ..KafkaRecord::default() };
        let letter = KafkaLetter::read(&record, &format);
        letter.with_dead_letter(&context, |letter| assert_eq!(letter.job_type, expected, "{body}"));
    }
}

#[test]
fn only_a_second_publish_of_one_failure_shares_its_identity() {
    let identity = |offset, connector, body: &'static str| {
        let fields = [("topic", "a"), ("partition", "0"), ("offset", "5"), ("connector.name", connector)];
        let headers = fields.map(|(field, value)| Header::new(&format!("__connect.errors.{field}"), value));
        let record = KafkaRecord {
            offset,
            headers: headers.into(),
            value: Some(body.as_bytes().into()),
            ..KafkaRecord::default()
        };
        HashKey::default().identity(KafkaLetter::read(&record, &Format::default()).coordinates())
    };
    assert_eq!(identity(0, "sink", "x"), identity(1, "sink", "x"));
    assert_ne!(identity(0, "sink", "x"), identity(1, "other", "x"));
    assert_ne!(identity(0, "sink", "x"), identity(1, "sink", "y"));
}

/// A header of a framework that appends its headers, or of nobody, with any value.
fn any_header() -> impl Strategy<Value = Header<'static>> {
    let bytes = || prop::collection::vec(any::<u8>(), 0..12);
    let known =
        "(kafka_dlt-original-|kafka_original-|x-original-|__connect\\.errors\\.)(topic|partition|offset|timestamp)";
    let retry = "retry_topic-(attempts|backoff-timestamp)|(x-|kafka_|kafka_dlt-)exception-(fqcn|message)";
    let name =
        prop_oneof![4 => known.prop_map(String::into_bytes), 2 => retry.prop_map(String::into_bytes), 1 => bytes()];
    let value = prop_oneof![bytes(), any::<i64>().prop_map(|number| number.to_string().into_bytes())];
    (name, prop::option::of(value)).prop_map(|(name, value)| Header { name: name.into(), value: value.map(Cow::Owned) })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_headers_give_sane_values_and_strip_clean(headers in prop::collection::vec(any_header(), 0..30)) {
        let format = Format::default();
        let record = KafkaRecord { topic: "error.a.b".into(), headers, ..KafkaRecord::default() };
        let letter = KafkaLetter::read(&record, &format);
        prop_assert!(letter.origin().is_none_or(names::is_legal));
        let numbers = [letter.origin_partition().map(i64::from), letter.reading.number(Field::Offset), letter.first_retry()];
        prop_assert!(numbers.into_iter().flatten().all(|number| number >= 0));
        let left = letter.reading.original().unwrap().headers;
        prop_assert!(format.read(&left, b"").framework.is_none());
    }

    #[test]
    fn the_newest_death_is_read_whatever_came_before(
        mut headers in prop::collection::vec(any_header(), 0..20),
        partition in 0..1_000_000i32,
        offset in 0..1i64 << 56,
    ) {
        headers.push(Header::new("kafka_dlt-original-partition", partition.to_be_bytes()));
        headers.push(Header::new("kafka_dlt-original-offset", offset.to_be_bytes()));
        let format = Format::default();
        let reading = format.read(&headers, b"");
        prop_assert_eq!(reading.framework_kind(), Some(FrameworkKind::Spring));
        prop_assert_eq!([Field::Partition, Field::Offset].map(|field| reading.number(field)), [Some(partition.into()), Some(offset)]);
    }

    #[test]
    fn a_timestamp_reads_back_from_a_big_integer(millis in EARLIEST_MILLIS..1i64 << 44) {
        let padding = (millis.leading_zeros() as usize - 1) / 8;
        let record = record("dlq", &[("kafka_original-topic", b"a"), ("retry_topic-backoff-timestamp", &millis.to_be_bytes()[padding..])]);
        prop_assert_eq!(KafkaLetter::read(&record, &Format::default()).reading.number(Field::FirstRetryAt), Some(millis));
    }
}
