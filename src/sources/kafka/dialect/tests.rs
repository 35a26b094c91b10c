use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn record(topic: &'static str, headers: &[(&str, &[u8])]) -> Record<'static> {
    let headers = headers.iter().map(|&(name, value)| Header::new(name, value)).collect();
    Record { topic: topic.into(), headers, ..Record::default() }
}

fn summary(record: &Record<'_>) -> String {
    let failure = FailureHeaders::of(record);
    let number = |number: Option<i64>| number.map(|number| Cow::Owned(number.to_string()));
    let partition = number(failure.partition.map(i64::from));
    let attempts = number(failure.attempts.map(i64::from));
    let parts = [
        failure.topic.map(Cow::from),
        partition,
        number(failure.offset),
        failure.group,
        failure.class,
        failure.message,
        attempts,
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
    assert_eq!(FailureHeaders::of(&record).first_retry, Some(1_800_000_001_000));
}

#[test]
fn cloud_stream_names_its_group_in_the_topic() {
    let headers: &[(&str, &[u8])] =
        &[("x-original-topic", b"a.b"), ("x-original-partition", &[0, 0, 0, 1]), ("x-exception-fqcn", b"Boom")];
    assert_eq!(summary(&record("error.a.b.my.group", headers)), "a.b 1 - my.group Boom - -");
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
        summary(&Record { headers: headers.into(), ..Record::default() })
    };
    assert_eq!(twice("dead-letter-"), "a_2000 - - - - new -");
    assert_eq!(twice("delayed-retry-"), "a - - - - new -");
}

#[test]
fn a_lone_source_topic_header_is_the_users() {
    let own = record("dlq", &[("source_topic", b"a")]);
    assert!(FailureHeaders::of(&own).dialect.is_none() && !FailureHeaders::of(&own).owns(&own.headers[0]));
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

fn any_header() -> impl Strategy<Value = Header<'static>> {
    let known = FAMILIES.iter().flat_map(|(prefix, _, fields)| {
        fields.iter().copied().flatten().map(move |(suffix, _)| format!("{prefix}{suffix}").into_bytes())
    });
    let bytes = || prop::collection::vec(any::<u8>(), 0..12);
    let name = prop_oneof![5 => prop::sample::select(known.collect::<Vec<_>>()), 1 => bytes()];
    let value = prop_oneof![bytes(), any::<i64>().prop_map(|number| number.to_string().into_bytes())];
    (name, prop::option::of(value)).prop_map(|(name, value)| Header { name: name.into(), value: value.map(Cow::Owned) })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_headers_give_sane_values_and_strip_clean(headers in prop::collection::vec(any_header(), 0..30)) {
        let record = Record { topic: "error.a.b".into(), headers, ..Record::default() };
        let failure = FailureHeaders::of(&record);
        prop_assert!(failure.topic.is_none_or(names::is_legal));
        let numbers = [failure.partition.map(i64::from), failure.offset, failure.published, failure.first_retry];
        prop_assert!(numbers.into_iter().flatten().all(|number| number >= 0));
        let headers = record.headers.iter().filter(|header| !failure.owns(header)).cloned().collect();
        let left = FailureHeaders::of(&Record { headers, ..Record::default() }).dialect;
        prop_assert!(matches!(left, None | Some(Dialect::Karafka)));
    }

    #[test]
    fn the_newest_death_is_read_whatever_came_before(
        older in prop::collection::vec(any_header(), 0..20),
        partition in 0..i32::MAX,
        offset in 0..i64::MAX,
    ) {
        let not_first = |header: &Header<'_>| recognise(&header.name).is_none_or(|(it, _)| !it.puts_newest_first());
        let mut headers: Vec<_> = older.into_iter().filter(not_first).collect();
        headers.push(Header::new("kafka_dlt-original-partition", partition.to_be_bytes()));
        headers.push(Header::new("kafka_dlt-original-offset", offset.to_be_bytes()));
        let record = Record { headers, ..Record::default() };
        let failure = FailureHeaders::of(&record);
        prop_assert_eq!((failure.dialect, failure.partition, failure.offset), (Some(Dialect::Spring), Some(partition), Some(offset)));
    }

    #[test]
    fn a_big_integer_of_any_length_reads_back(number in 0..i64::MAX, shift in 0..63) {
        let number: i64 = number >> shift;
        let padding = (number.leading_zeros() as usize - 1) / 8;
        prop_assert_eq!(big_endian(&number.to_be_bytes()[padding..]), Some(number));
    }
}
