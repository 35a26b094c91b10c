//! Records for the cases that no framework produces on demand.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rdkafka::ClientContext;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};

use crate::support::PATIENCE;

pub const HOUR: i64 = 3_600_000;

#[derive(Clone, Default)]
pub struct TestRecord {
    pub partition: i32,
    pub stamp: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

impl TestRecord {
    pub fn of(value: impl Into<Vec<u8>>) -> Self {
        Self { value: Some(value.into()), ..Self::default() }
    }

    /// As Spring's recoverer writes the failure of `origin`'s record at `offset`, in the group `workers`.
    pub fn spring(origin: &str, offset: i64) -> Self {
        Self::of(format!("payload-{offset}"))
            .header("kafka_dlt-exception-fqcn", "java.lang.IllegalStateException")
            .header("kafka_dlt-exception-message", format!("order {offset} is closed"))
            .header("kafka_dlt-original-topic", origin)
            .header("kafka_dlt-original-partition", 0i32.to_be_bytes())
            .header("kafka_dlt-original-offset", offset.to_be_bytes())
            .header("kafka_dlt-original-consumer-group", "workers")
    }

    /// As Connect writes it, with the timestamp of the record that failed.
    pub fn connect(origin: &str, offset: i64, stamp: i64) -> Self {
        Self::of("{")
            .stamped(stamp)
            .header("__connect.errors.topic", origin)
            .header("__connect.errors.partition", "0")
            .header("__connect.errors.offset", offset.to_string())
            .header("__connect.errors.exception.class.name", "org.apache.kafka.connect.errors.DataException")
    }

    pub fn header(mut self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.to_owned(), Some(value.into())));
        self
    }

    pub fn stamped(self, millis: i64) -> Self {
        Self { stamp: Some(millis), ..self }
    }

    pub fn keyed(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub fn on(self, partition: i32) -> Self {
        Self { partition, ..self }
    }
}

/// Spring's dead letters of these offsets of `orders`.
pub fn deaths(offsets: std::ops::Range<i64>) -> impl Iterator<Item = TestRecord> {
    offsets.map(|offset| TestRecord::spring("orders", offset))
}

/// Fails the test when the broker refuses a record.
#[derive(Default)]
pub struct FailOnRefusal;

impl ClientContext for FailOnRefusal {}

impl ProducerContext for FailOnRefusal {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        // A second panic, as a failed test drops its producer, would abort every test.
        if let Err((error, _)) = result
            && !std::thread::panicking()
        {
            panic!("a record was not delivered: {error}");
        }
    }
}

pub fn produce(producer: &BaseProducer<FailOnRefusal>, topic: &str, records: impl IntoIterator<Item = TestRecord>) {
    for record in records {
        let add = |list: OwnedHeaders, (key, value): &(String, Option<Vec<u8>>)| {
            list.insert(Header { key, value: value.as_ref() })
        };
        let message = BaseRecord::<[u8], [u8]> {
            partition: Some(record.partition),
            timestamp: record.stamp,
            key: record.key.as_deref(),
            payload: record.value.as_deref(),
            headers: Some(record.headers.iter().fold(OwnedHeaders::new(), add)),
            ..BaseRecord::to(topic)
        };
        producer.send(message).map_err(|(error, _)| error).unwrap();
    }
}

pub fn flush(producer: &BaseProducer<FailOnRefusal>) {
    let began = std::time::Instant::now();
    while producer.in_flight_count() > 0 {
        assert!(began.elapsed() < PATIENCE, "records were not delivered");
        producer.poll(Duration::from_millis(5));
    }
}
