//! Reads what each framework writes in a dead letter's headers.

use std::borrow::Cow;

use bstr::ByteSlice;

use super::names;
use super::record::{Header, Record};

pub const REPLAY_ID: &str = "dlqd-replay-id";
pub const REPLAY_COUNT: &str = "dlqd-replay-count";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dialect {
    Spring,
    SpringRetry,
    CloudStream,
    Connect,
    Streams,
    SmallRye,
    SmallRyeRetry,
    ShareGroup,
    Karafka,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Topic,
    Partition,
    Offset,
    Timestamp,
    Group,
    Class,
    Message,
    Stack,
    CauseClass,
    CauseMessage,
    Attempts,
    Backoff,
    FirstFailure,
    Key,
    /// The framework's, but of no use here.
    Other,
}

use Field::*;

type Fields = &'static [(&'static str, Field)];

const PLACE: Fields = &[("topic", Topic), ("partition", Partition), ("offset", Offset)];
const SPRING_ORIGIN: Fields = &[("timestamp", Timestamp), ("timestamp-type", Other), ("consumer-group", Group)];
const SPRING_ERROR: Fields =
    &[("fqcn", Class), ("cause-fqcn", CauseClass), ("message", Message), ("stacktrace", Stack)];
const SPRING_RETRY: Fields = &[("attempts", Attempts), ("backoff-timestamp", Backoff), ("original-timestamp", Other)];
const APACHE_ERROR: Fields = &[
    ("exception.class.name", Class),
    ("exception.message", Message),
    ("exception.stacktrace", Stack),
    ("exception.stack_trace", Stack),
];
const CONNECT: Fields = &[("connector.name", Group), ("task.id", Other), ("stage", Other), ("class.name", Other)];
const STREAMS: Fields = &[("exception", Class), ("message", Message), ("stacktrace", Stack)];
const SMALLRYE: Fields =
    &[("exception-class-name", Class), ("reason", Message), ("cause-class-name", CauseClass), ("cause", CauseMessage)];
const SMALLRYE_RETRY: Fields =
    &[("count", Attempts), ("original-timestamp", Timestamp), ("first-processing-timestamp", FirstFailure)];
const SMALLRYE_UNREADABLE: Fields = &[
    ("reason", Other),
    ("cause", Other),
    ("key", Other),
    ("topic", Other),
    ("deserializer", Other),
    ("data", Other),
    ("key-data", Other),
    ("value-data", Other),
    ("dlq", Other),
];
const SHARE_GROUP: Fields = &[("group", Group), ("delivery.count", Attempts), ("message", Message)];
const KARAFKA: Fields = &[("consumer_group", Group), ("attempts", Attempts), ("trace_id", Other), ("key", Key)];

/// A header's name is a prefix and then a field.
const FAMILIES: &[(&str, Dialect, &[Fields])] = &[
    ("kafka_dlt-original-", Dialect::Spring, &[PLACE, SPRING_ORIGIN]),
    ("kafka_dlt-exception-", Dialect::Spring, &[SPRING_ERROR]),
    ("kafka_dlt-key-exception-", Dialect::Spring, &[SPRING_ERROR]),
    ("springDeserializerException", Dialect::Spring, &[&[("Key", Other), ("Value", Other)]]),
    ("kafka_original-", Dialect::SpringRetry, &[PLACE, SPRING_ORIGIN]),
    ("kafka_exception-", Dialect::SpringRetry, &[SPRING_ERROR]),
    ("kafka_key-exception-", Dialect::SpringRetry, &[SPRING_ERROR]),
    ("retry_topic-", Dialect::SpringRetry, &[SPRING_RETRY]),
    ("x-original-", Dialect::CloudStream, &[PLACE, SPRING_ORIGIN]),
    ("x-exception-", Dialect::CloudStream, &[SPRING_ERROR]),
    ("__connect.errors.", Dialect::Connect, &[PLACE, APACHE_ERROR, CONNECT]),
    ("__streams.errors.", Dialect::Streams, &[PLACE, STREAMS, APACHE_ERROR]),
    ("dead-letter-", Dialect::SmallRye, &[PLACE, SMALLRYE]),
    ("deserialization-failure-", Dialect::SmallRye, &[SMALLRYE_UNREADABLE]),
    ("delayed-retry-", Dialect::SmallRyeRetry, &[PLACE, SMALLRYE, SMALLRYE_RETRY]),
    ("__dlq.errors.", Dialect::ShareGroup, &[PLACE, SHARE_GROUP]),
    ("source_", Dialect::Karafka, &[PLACE, KARAFKA]),
    ("original_", Dialect::Karafka, &[PLACE, KARAFKA]),
];

impl Dialect {
    pub fn name(self) -> &'static str {
        match self {
            Self::Spring | Self::SpringRetry => "Spring Kafka",
            Self::CloudStream => "Spring Cloud Stream",
            Self::Connect => "Kafka Connect",
            Self::Streams => "Kafka Streams",
            Self::SmallRye | Self::SmallRyeRetry => "SmallRye",
            Self::ShareGroup => "a share group",
            Self::Karafka => "Karafka",
        }
    }

    /// The dead letter has the timestamp of the record that failed, not of the failure.
    pub fn keeps_timestamp(self) -> bool {
        matches!(self, Self::Connect | Self::Streams)
    }

    fn puts_newest_first(self) -> bool {
        matches!(self, Self::SmallRye | Self::SmallRyeRetry)
    }

    fn has_binary_numbers(self) -> bool {
        matches!(self, Self::Spring | Self::SpringRetry | Self::CloudStream)
    }
}

/// What the headers tell of the latest failure. Unmasked: never store or log it.
#[derive(Default)]
pub struct FailureHeaders<'a> {
    pub dialect: Option<Dialect>,
    /// A legal topic name.
    pub topic: Option<&'a str>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    /// Of the record that failed, in epoch milliseconds like the other times.
    pub published: Option<i64>,
    /// The consumer group that failed.
    pub group: Option<Cow<'a, str>>,
    pub class: Option<Cow<'a, str>>,
    pub message: Option<Cow<'a, str>>,
    pub stack: Option<Cow<'a, str>>,
    pub attempts: Option<u32>,
    pub first_failed: Option<i64>,
    /// When the first retry was due: the first failure plus the first delay.
    pub first_retry: Option<i64>,
    /// The key of the record that failed, where the dead letter has another.
    pub key: Option<Option<&'a [u8]>>,
}

impl<'a> FailureHeaders<'a> {
    pub fn of(record: &'a Record<'_>) -> Self {
        let known = |header: &'a Header<'_>| {
            recognise(&header.name).map(|(dialect, field)| (dialect, field, header.value.as_deref()))
        };
        let mut found: Vec<_> = record.headers.iter().filter_map(known).collect();
        let Some(dialect) = latest_writer(&found) else { return Self::default() };
        // Retry topics keep the recoverer's name for the group header.
        let borrowed = |writer, field| (dialect, writer, field) == (Dialect::SpringRetry, Dialect::Spring, Group);
        found.retain(|&(writer, field, _)| writer == dialect || borrowed(writer, field));
        if dialect.puts_newest_first() {
            found.reverse();
        }
        let all = |wanted| found.iter().filter(move |(_, field, _)| *field == wanted).map(|&(.., value)| value);
        let newest = |field| all(field).next_back().flatten().filter(|value| !value.is_empty());
        // Later hops of a retry chain name the retry topics.
        let chained = matches!(dialect, Dialect::SpringRetry | Dialect::SmallRyeRetry);
        let origin = |field| if chained { all(field).next().flatten() } else { newest(field) };
        let number = |bytes: &[u8]| {
            let number = if dialect.has_binary_numbers() { big_endian(bytes) } else { decimal(bytes) };
            number.filter(|&number| number >= 0)
        };

        let mut failure = Self {
            dialect: Some(dialect),
            topic: origin(Topic).and_then(|name| str::from_utf8(name).ok()).filter(|name| names::is_legal(name)),
            partition: origin(Partition).and_then(number).and_then(|number| number.try_into().ok()),
            offset: origin(Offset).and_then(number),
            published: origin(Timestamp).and_then(number),
            group: origin(Group).map(ByteSlice::to_str_lossy),
            class: newest(CauseClass).or_else(|| newest(Class)).map(ByteSlice::to_str_lossy),
            message: newest(CauseMessage).or_else(|| newest(Message)).map(ByteSlice::to_str_lossy),
            stack: newest(Stack).map(ByteSlice::to_str_lossy),
            attempts: newest(Attempts).and_then(number).and_then(|number| number.try_into().ok()),
            first_failed: origin(FirstFailure).and_then(number),
            first_retry: None,
            key: all(Key).next_back().map(|key| key.filter(|key| !key.is_empty())),
        };
        match dialect {
            Dialect::SpringRetry => {
                // The header numbers the next attempt. Each failure adds a backoff, unless Spring keeps only the last.
                failure.attempts = failure.attempts.and_then(|next| next.checked_sub(1));
                let whole = failure.attempts == u32::try_from(all(Backoff).count()).ok();
                let first = origin(Backoff).and_then(number).filter(|_| whole);
                *(if failure.attempts == Some(1) { &mut failure.first_failed } else { &mut failure.first_retry }) =
                    first;
            }
            Dialect::CloudStream => {
                let after_origin =
                    |origin| record.topic.strip_prefix("error.")?.strip_prefix(origin)?.strip_prefix('.');
                failure.group = failure.topic.and_then(after_origin).map(Cow::Borrowed);
            }
            Dialect::Connect => failure.group = failure.group.map(|connector| format!("connect-{connector}").into()),
            // Some releases write the exception's message after its class.
            Dialect::Streams => {
                failure.class =
                    newest(Class).and_then(|it| it.split(|&b| b == b':').next()).map(ByteSlice::to_str_lossy)
            }
            // Before it wrote `original_key`, Karafka put the partition in the key's place and lost the key.
            Dialect::Karafka if failure.key.is_none() && record.header("original_partition").is_some() => {
                if record.key.as_deref() == origin(Partition) {
                    failure.key = Some(None);
                }
            }
            _ => {}
        }
        failure
    }

    /// Whether the header is a trace of dead-lettering or replay, and so not the user's.
    pub fn owns(&self, header: &Header<'_>) -> bool {
        let of_framework = recognise(&header.name)
            .is_some_and(|(dialect, _)| dialect != Dialect::Karafka || self.dialect == Some(Dialect::Karafka));
        of_framework || [REPLAY_ID, REPLAY_COUNT].iter().any(|name| *header.name == *name.as_bytes())
    }
}

fn recognise(name: &[u8]) -> Option<(Dialect, Field)> {
    let (rest, dialect, fields) =
        FAMILIES.iter().find_map(|(prefix, dialect, it)| Some((name.strip_prefix(prefix.as_bytes())?, dialect, it)))?;
    fields.iter().copied().flatten().find(|(suffix, _)| suffix.as_bytes() == rest).map(|&(_, field)| (*dialect, field))
}

/// A record that died before still has the headers of that death.
fn latest_writer(found: &[(Dialect, Field, Option<&[u8]>)]) -> Option<Dialect> {
    let telling = found.iter().filter(|(dialect, field, _)| {
        *dialect != Dialect::Karafka && matches!(field, Topic | Partition | Offset | Class | Message | Stack)
    });
    let mut writers = telling.map(|&(dialect, ..)| dialect);
    let writer = match writers.next() {
        Some(first) if first.puts_newest_first() => Some(first),
        first => writers.next_back().or(first),
    };
    // Karafka's names could be anyone's, so it takes all three.
    let has = |wanted| found.iter().any(|&(dialect, field, _)| (dialect, field) == (Dialect::Karafka, wanted));
    writer.or_else(|| [Topic, Partition, Offset].into_iter().all(has).then_some(Dialect::Karafka))
}

/// Java's `int`, `long` and `BigInteger` alike.
fn big_endian(bytes: &[u8]) -> Option<i64> {
    let sign = if *bytes.first()? >= 0x80 { -1 } else { 0 };
    (bytes.len() <= 8).then(|| bytes.iter().fold(sign, |number, &byte| number << 8 | i64::from(byte)))
}

fn decimal(bytes: &[u8]) -> Option<i64> {
    str::from_utf8(bytes).ok()?.parse().ok()
}

#[cfg(test)]
mod tests;
