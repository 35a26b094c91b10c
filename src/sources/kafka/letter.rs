//! Turns a record into a dead letter.

use std::borrow::Cow;
use std::collections::BTreeMap;

use memchr::memmem;
use serde::Serialize;
use siphasher::sip::SipHasher13;

use super::dialect::{Dialect, FailureHeaders, REPLAY_COUNT, REPLAY_ID};
use super::record::Record;
use crate::intake::DeadLetter;
use crate::model::{Failure, Identity, Span, Time};
use crate::sources::{Payload, SourceConfig};

/// The start of 2011, the year of Kafka's first release.
const EARLIEST_MILLIS: i64 = 1_293_840_000_000;
/// A timestamp further ahead than this is wrong, not merely from a clock that runs a little fast.
const MAX_LEAD: Span = Span::from_mins(1);
/// A longer retry chain is more likely a lagging consumer or a wrong clock. `settle` covers a real one.
const MAX_CHAIN: Span = Span::from_mins(10);

/// When a record died.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeathTime {
    pub at: Time,
    pub exact: bool,
}

/// A record with its headers read.
pub struct Letter<'a> {
    pub record: &'a Record<'a>,
    pub failure: FailureHeaders<'a>,
}

/// What the record alone cannot say.
pub struct Context<'a> {
    pub source: &'a SourceConfig,
    /// See `ClusterSnapshot::first_delays`.
    pub first_delays: &'a BTreeMap<String, Span>,
    pub died: DeathTime,
    pub identity: Option<Identity>,
    pub backlog: bool,
}

fn plausible(millis: i64, now: Time) -> Option<Time> {
    (EARLIEST_MILLIS..=(now + MAX_LEAD).millis()).contains(&millis).then(|| Time::from_millis(millis).min(now))
}

impl<'a> Letter<'a> {
    pub fn read(record: &'a Record<'a>) -> Self {
        Self { record, failure: FailureHeaders::of(record) }
    }

    /// The record's timestamp, unless it is absurd. It is exact if it is known to be that of the death,
    /// and otherwise the earliest that the death can have been.
    pub fn stamped(&self, now: Time) -> Option<DeathTime> {
        let exact = self.record.stamped_by_broker || self.failure.dialect.is_some_and(|it| !it.keeps_timestamp());
        plausible(self.record.stamp, now).map(|at| DeathTime { at, exact })
    }

    /// The best guess for a record that dlqd did not see arrive.
    pub fn found(&self, now: Time) -> DeathTime {
        self.stamped(now).unwrap_or(DeathTime { at: now, exact: false })
    }

    /// The same for two publishes of one failure, and for nothing else.
    pub fn coordinates(&self) -> impl Serialize + '_ {
        let record = self.record;
        let failure = &self.failure;
        let origin = failure.topic.zip(failure.partition).zip(failure.offset);
        let own = origin.is_none().then_some((record.partition, record.offset, record.stamp));
        // A recreated topic reuses its offsets.
        let hash = |bytes: &Option<Cow<'_, [u8]>>| bytes.as_deref().map(|bytes| SipHasher13::new().hash(bytes));
        let content = failure.published.is_none().then(|| (hash(&record.key), hash(&record.value)));
        // Without a group, only the error tells apart two applications that share the topic.
        let who = failure.group.as_deref().or(failure.class.as_deref());
        (&*record.topic, origin, own, failure.published, content, who, failure.attempts, self.replay_id())
    }

    pub fn replay_id(&self) -> Option<Cow<'a, str>> {
        self.record.header(REPLAY_ID)
    }

    pub fn replays(&self) -> u32 {
        self.record.header(REPLAY_COUNT).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// How long the record spent in retry topics, at most.
    pub fn retry_chain(&self) -> Span {
        let Self { record, failure } = self;
        let since = |millis: Option<i64>| Some(Span::from_millis(record.stamp.saturating_sub(millis?)));
        match (failure.dialect, since(failure.first_retry)) {
            (Some(Dialect::SmallRyeRetry), _) => since(failure.first_failed),
            (Some(Dialect::SpringRetry), _) if failure.attempts == Some(1) => None,
            // The first delay is not recorded, but it is no longer than the later ones.
            (Some(Dialect::SpringRetry), Some(rest)) if failure.attempts > Some(2) => {
                Some(Span::from_millis(rest.millis().saturating_mul(2)))
            }
            (Some(Dialect::SpringRetry), _) => since(failure.published),
            _ => None,
        }
        .map_or(Span::ZERO, |chain| chain.min(MAX_CHAIN))
    }

    pub fn show<R>(&self, context: &Context<'_>, to: impl FnOnce(&DeadLetter<'_>) -> R) -> R {
        let record = self.record;
        let failure = &self.failure;
        let Context { source, died, .. } = context;
        let header = |name: &str| record.header(name);
        let payload = Payload::new(record.value.as_deref().unwrap_or_default(), &header);
        let job_type = source.job_type.as_ref().and_then(|it| payload.get(it)).or_else(|| self.job_type(&payload));
        let version = source.version.as_ref().and_then(|lookup| payload.get(lookup));

        let kept_stamp = failure.dialect.is_some_and(Dialect::keeps_timestamp) && !record.stamped_by_broker;
        let delay = || context.first_delays.get(failure.topic?);
        let first_failed = failure.first_failed.or_else(|| Some(failure.first_retry? - delay()?.millis()));
        // How long it took to die is known only if the time of death is.
        let earlier = |millis: Option<i64>| plausible(millis?, died.at).filter(|_| died.exact);
        to(&DeadLetter {
            queue: &record.topic,
            origin: failure.topic,
            at: died.at,
            id: Some(&format!("{}@{}", record.partition, record.offset)),
            identity: context.identity,
            job_type: job_type.as_deref().or(failure.topic),
            failure: Failure {
                class: failure.class.as_deref(),
                message: failure.message.as_deref(),
                stack: failure.stack.as_deref(),
            },
            attempts: failure.attempts,
            enqueued_at: earlier(failure.published.or(kept_stamp.then_some(record.stamp))),
            first_failed_at: earlier(first_failed),
            version: version.as_deref(),
            fields: &payload.kept(&source.keep),
            backlog: context.backlog,
        })
    }

    /// Where CloudEvents, Spring's JSON serializer and Karafka's ActiveJob put it.
    fn job_type<'p>(&'p self, payload: &'p Payload<'_>) -> Option<Cow<'p, str>> {
        let record = self.record;
        let in_body = |key: &str| payload.json().get(key)?.as_str().map(Cow::Borrowed);
        let is_event = || record.header("content-type").is_some_and(|it| it.starts_with("application/cloudevents"));
        let is_job = || {
            matches!(self.failure.dialect, None | Some(Dialect::Karafka))
                && record.value.as_deref().is_some_and(|body| memmem::find(body, b"\"job_class\"").is_some())
        };
        (record.header("ce_type"))
            .or_else(|| is_event().then(|| in_body("type")).flatten())
            .or_else(|| record.header("__TypeId__"))
            .or_else(|| is_job().then(|| in_body("job_class")).flatten())
    }
}

#[cfg(test)]
mod tests {
    use super::super::record::Header;
    use super::*;
    use crate::intake::HashKey;

    fn record(headers: &[(&str, &str)], body: &'static str) -> Record<'static> {
        let headers = headers.iter().map(|&(name, value)| Header::new(name, value)).collect();
        Record { topic: "dlq".into(), headers, value: Some(body.as_bytes().into()), ..Record::default() }
    }

    #[test]
    fn the_job_type_comes_from_the_first_place_that_has_one() {
        let source = SourceConfig { job_type: Some("kind".to_owned().into()), ..SourceConfig::default() };
        let died = DeathTime { at: Time::now(), exact: true };
        let context = Context { source: &source, first_delays: &BTreeMap::new(), died, identity: None, backlog: false };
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
            let record = record(headers, body);
            Letter::read(&record).show(&context, |letter| assert_eq!(letter.job_type, expected, "{headers:?} {body}"));
        }
    }

    #[test]
    fn only_a_second_publish_of_one_failure_shares_its_identity() {
        let identity = |offset, connector, body| {
            let fields = [("topic", "a"), ("partition", "0"), ("offset", "5"), ("connector.name", connector)];
            let headers = fields.map(|(field, value)| Header::new(&format!("__connect.errors.{field}"), value));
            let record = Record { offset, headers: headers.into(), ..record(&[], body) };
            HashKey::default().identity(Letter::read(&record).coordinates())
        };
        assert_eq!(identity(0, "sink", "x"), identity(1, "sink", "x"));
        assert_ne!(identity(0, "sink", "x"), identity(1, "other", "x"));
        assert_ne!(identity(0, "sink", "x"), identity(1, "sink", "y"));
    }
}
