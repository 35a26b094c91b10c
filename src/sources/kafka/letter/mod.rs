//! Turns a Kafka record into a dead letter. The format layer reads its fields, and this file adds what is Kafka's own:
//! the time of death, the identity of a failure, and the consumer group that failed.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;
use siphasher::sip::SipHasher13;

use super::names;
use super::record::KafkaRecord;
use crate::intake::DeadLetter;
use crate::model::{Failure, Identity, Span, Time};
use crate::sources::SourceConfig;
use crate::sources::format::{BodyKind, Field, Format, FrameworkKind, Reading};

/// The headers that dlqd adds to a replayed record.
pub const REPLAY_ID: &str = "dlqd-replay-id";
pub const REPLAY_COUNT: &str = "dlqd-replay-count";

/// The start of 2011, the year of Kafka's first release. An earlier timestamp is a default or a counter.
const EARLIEST_MILLIS: i64 = 1_293_840_000_000;
/// A timestamp further ahead than this is wrong, and not merely from a clock that runs a little fast.
const MAX_LEAD: Span = Span::from_mins(1);
/// The longest chain of retries that a replay waits for. A longer one is more likely a slow consumer or a wrong clock.
const MAX_CHAIN: Span = Span::from_mins(10);

/// When a record died.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeathTime {
    pub at: Time,
    /// False when `at` is only the earliest time at which it can have died.
    pub exact: bool,
}

/// A record, and what it says about its failure. It is unmasked: never store or log it.
pub struct KafkaLetter<'a> {
    pub record: &'a KafkaRecord<'a>,
    pub reading: Reading<'a>,
    /// The topic on which it failed. It is always a legal topic name.
    origin: Option<Cow<'a, str>>,
}

/// What a dead letter needs beyond its record.
pub struct LetterContext<'a> {
    pub source: &'a SourceConfig,
    /// The delay before the first retry, by the name of the original topic.
    pub first_delays: &'a BTreeMap<String, Span>,
    pub died: DeathTime,
    pub identity: Option<Identity>,
    pub backlog: bool,
}

/// The time, unless it is absurd. One that is a little ahead of `now` becomes `now`.
fn plausible(millis: i64, now: Time) -> Option<Time> {
    (EARLIEST_MILLIS..=(now + MAX_LEAD).millis()).contains(&millis).then(|| Time::from_millis(millis).min(now))
}

impl<'a> KafkaLetter<'a> {
    pub fn read(record: &'a KafkaRecord<'a>, format: &'a Format) -> Self {
        let reading = format.read(&record.headers, record.value.as_deref().unwrap_or_default());
        let origin = reading.text(Field::Origin).filter(|topic| names::is_legal(topic));
        Self { record, reading, origin }
    }

    pub fn origin(&self) -> Option<&str> {
        self.origin.as_deref()
    }

    /// The partition of the origin on which it failed.
    pub fn origin_partition(&self) -> Option<i32> {
        self.reading.number(Field::Partition)?.try_into().ok()
    }

    /// The consumer group in which it failed.
    pub fn group(&self) -> Option<Cow<'_, str>> {
        if self.reading.framework_kind() != Some(FrameworkKind::CloudStream) {
            return self.reading.text(Field::Group);
        }
        // Spring Cloud Stream names the dead letter topic `error.ORIGIN.GROUP`.
        let group = self.record.topic.strip_prefix("error.")?.strip_prefix(self.origin()?)?.strip_prefix('.')?;
        Some(group.into())
    }

    /// The time of death that the record gives, unless it is absurd.
    pub fn stamped(&self, now: Time) -> Option<DeathTime> {
        let Self { record, reading, .. } = self;
        if !record.stamped_by_broker
            && let Some(at) = reading.time(Field::FailedAt).and_then(|at| plausible(at.millis(), now))
        {
            return Some(DeathTime { at, exact: true });
        }
        let is_new_record = match reading.framework {
            Some(framework) => !framework.keeps_timestamp && (self.origin.is_some() || reading.has_error()),
            None => reading.body_kind != BodyKind::Message,
        };
        plausible(record.stamp, now).map(|at| DeathTime { at, exact: record.stamped_by_broker || is_new_record })
    }

    /// The best guess of the time of death, for a record that dlqd did not see arrive.
    pub fn found(&self, now: Time) -> DeathTime {
        self.stamped(now).unwrap_or(DeathTime { at: now, exact: false })
    }

    /// Values that are the same for two publishes of one failure, and for nothing else. Their hash is its identity.
    pub fn coordinates(&self) -> impl Serialize + '_ {
        let Self { record, reading, .. } = self;
        // Guessed fields are left out, so that a wrong guess cannot make two deaths look like one.
        let known = reading.framework.map(|_| reading);
        let number = |field| known?.number(field);
        let origin = self.origin().zip(self.origin_partition()).zip(number(Field::Offset));
        let own = origin.is_none().then_some((record.partition, record.offset, record.stamp));
        let published = number(Field::EnqueuedAt);
        // A recreated topic uses its offsets again. Without the original timestamp, only the content tells them apart.
        let hash = |bytes: &Option<Cow<'_, [u8]>>| bytes.as_deref().map(|bytes| SipHasher13::new().hash(bytes));
        let content = (origin.is_some() && published.is_none()).then(|| (hash(&record.key), hash(&record.value)));
        // Without a group, only the error tells apart two applications that share the topic.
        let consumer = known.and_then(|reading| self.group().or_else(|| reading.text(Field::ErrorClass)));
        let attempts = known.and_then(Reading::attempts);
        (&*record.topic, origin, own, published, content, consumer, attempts, record.header(REPLAY_ID))
    }

    /// The id of the replay that this record came back from, if its writer kept dlqd's header.
    pub fn replay_id(&self) -> Option<Cow<'a, str>> {
        self.own_header(REPLAY_ID)
    }

    /// How often dlqd has replayed the message before.
    pub fn replays(&self) -> u32 {
        self.own_header(REPLAY_COUNT).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    fn own_header(&self, name: &str) -> Option<Cow<'a, str>> {
        self.record.header(name).or_else(|| self.reading.kept_header(name).map(Cow::Owned))
    }

    /// When Spring's first retry was due. It is known only if the record still has a backoff header for each failure.
    fn first_retry(&self) -> Option<i64> {
        let due = self.reading.number(Field::FirstRetryAt)?;
        let backoffs = self.record.headers.iter().filter(|header| *header.name == *b"retry_topic-backoff-timestamp");
        (self.reading.attempts()? as usize == backoffs.count()).then_some(due)
    }

    fn millis(&self, field: Field) -> Option<i64> {
        self.reading.time(field).map(Time::millis)
    }

    /// When it failed for the first time, in epoch milliseconds.
    fn first_failure(&self, first_delays: &BTreeMap<String, Span>) -> Option<i64> {
        let Some(first_retry) = self.first_retry() else { return self.millis(Field::FirstFailedAt) };
        // A record that went straight to the dead letter topic had no delay.
        let delay = if self.reading.attempts() == Some(1) { Span::ZERO } else { *first_delays.get(self.origin()?)? };
        Some(first_retry - delay.millis())
    }

    /// How long the record spent in retry topics, at most.
    pub fn retry_chain(&self) -> Span {
        let since = |millis: Option<i64>| Some(Span::from_millis(self.record.stamp.saturating_sub(millis?)));
        let attempts = self.reading.attempts();
        let chain = match (self.reading.framework_kind(), since(self.first_retry())) {
            (Some(FrameworkKind::SpringRetry), _) if attempts == Some(1) => None,
            // The first delay is not recorded, but it is no longer than the later ones.
            (Some(FrameworkKind::SpringRetry), Some(rest)) if attempts > Some(2) => {
                Some(Span::from_millis(rest.millis().saturating_mul(2)))
            }
            (Some(FrameworkKind::SpringRetry), _) => since(self.millis(Field::EnqueuedAt)),
            _ => since(self.millis(Field::FirstFailedAt)),
        };
        chain.map_or(Span::ZERO, |chain| chain.clamp(Span::ZERO, MAX_CHAIN))
    }

    /// The values that the source's `keep` setting names. A key that is not text is given in hexadecimal.
    fn kept_fields(&self, source: &SourceConfig) -> Vec<(String, String)> {
        let mut fields = self.reading.kept(&source.keep);
        let Some(key) = self.record.key.as_deref().filter(|key| !key.is_empty()) else { return fields };
        for (name, _) in source.keep.iter().filter(|(_, lookup)| lookup.is_kafka_key()) {
            let text = str::from_utf8(key).ok().filter(|text| !text.contains(char::is_control));
            let in_hex = || key.iter().map(|byte| format!("{byte:02x}")).collect();
            fields.push((name.clone(), text.map_or_else(in_hex, String::from)));
        }
        fields
    }

    /// Builds the dead letter, and lends it to `use_letter`.
    pub fn with_dead_letter<R>(&self, context: &LetterContext<'_>, use_letter: impl FnOnce(&DeadLetter<'_>) -> R) -> R {
        let Self { record, reading, .. } = self;
        let LetterContext { source, died, .. } = context;
        let job_type = reading.job_type();
        let version = source.version.as_ref().and_then(|lookup| reading.look_up(lookup));
        let [class, message, stack] = [Field::ErrorClass, Field::Error, Field::Stack].map(|field| reading.text(field));
        let address = format!("{}@{}", record.partition, record.offset);
        let id = reading.configured_id();

        let has_original_stamp = reading.framework.is_some_and(|it| it.keeps_timestamp) && !record.stamped_by_broker;
        let published = self.millis(Field::EnqueuedAt).or(has_original_stamp.then_some(record.stamp));
        // How long it took to die is known only if the time of death is.
        let before_death = |millis: Option<i64>| if died.exact { plausible(millis?, died.at) } else { None };
        use_letter(&DeadLetter {
            queue: &record.topic,
            origin: self.origin(),
            at: died.at,
            id: Some(id.as_deref().unwrap_or(&address)),
            address: Some(&address),
            identity: context.identity,
            job_type: job_type.as_deref().or(self.origin()),
            failure: Failure { class: class.as_deref(), message: message.as_deref(), stack: stack.as_deref() },
            attempts: reading.attempts(),
            enqueued_at: before_death(published),
            first_failed_at: before_death(self.first_failure(context.first_delays)),
            version: version.as_deref(),
            fields: &self.kept_fields(source),
            backlog: context.backlog,
        })
    }
}

#[cfg(test)]
mod tests;
