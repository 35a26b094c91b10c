//! A connection to a Kafka cluster that asks questions and waits for the answers.
//!
//! Every call blocks, has a timeout, and fails with an error that names the cause. This file sends requests.
//! `topics` and `groups` hold the questions themselves, and `read` reads ranges of records.

mod groups;
mod read;
mod topics;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};
use tokio_util::sync::CancellationToken;

pub use self::groups::{GroupActivity, GroupOffsets};
#[cfg(test)]
pub use self::topics::TopicShape;
pub use self::topics::{ClusterListing, MissingSettings};
use super::config::ClientSettings;
use super::native::{AdminRequest, EventKind, NativeConsumer, NativeEvent, PartitionReport};
use super::sign_in::TokenRenewal;
use super::thread::BlockingThread;
use crate::sources::SourceError;

/// How long a request may take. A shorter time finds a dead broker sooner, but gives up on a busy one.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long to ignore "all brokers are down". librdkafka says so before it has tried every address of a host.
const CONNECT_GRACE: Duration = Duration::from_secs(2);
/// How soon a wait notices that it was cancelled. A shorter time wakes an idle thread more often.
pub const TICK: Duration = Duration::from_millis(100);

/// A topic's name, and the number of one of its partitions.
pub type TopicPartition = (String, i32);

/// A range of offsets for each of some partitions.
pub type OffsetRanges = BTreeMap<TopicPartition, Range<i64>>;

/// A connection on a thread of its own, for async callers.
pub type ClusterClient = BlockingThread<ClusterConnection>;

pub struct ClusterConnection {
    handle: NativeConsumer,
    /// The brokers' addresses, for error messages.
    servers: String,
    cancel: CancellationToken,
}

/// Creates a librdkafka consumer.
pub fn handle(config: &ClientSettings) -> Result<NativeConsumer, SourceError> {
    let consumer: BaseConsumer = config.properties.create().map_err(refused_settings)?;
    let tokens = TokenRenewal::start(config.tokens.clone(), consumer.client())?;
    Ok(NativeConsumer::new(consumer, tokens))
}

/// The error for settings from which librdkafka cannot create a client.
pub fn refused_settings(error: KafkaError) -> SourceError {
    SourceError::Config(match error {
        KafkaError::ClientCreation(reason) => format!("cannot set up the Kafka client: {reason}"),
        // Any other message would quote a value, which may be a secret.
        _ => "cannot set up the Kafka client: a setting is not valid".into(),
    })
}

/// The error for a missing permission.
pub fn denied(operation: &str, resource: &str, name: &str) -> SourceError {
    SourceError::Denied(format!("the Kafka user lacks the {operation} permission on the {resource} {name}"))
}

/// The error for a partition that cannot be read.
pub fn unreadable(PartitionReport { topic, partition, code, .. }: &PartitionReport) -> SourceError {
    match code {
        Code::TopicAuthorizationFailed => denied("Read", "topic", topic),
        _ => SourceError::Unavailable(format!("cannot read partition {partition} of {topic}: {code}")),
    }
}

impl ClusterClient {
    pub async fn connect(mut config: ClientSettings) -> Result<Self, SourceError> {
        // This client reads only records that exist already. A fetch that waited for more would delay its next request.
        config.properties.set("fetch.wait.max.ms", "5");
        Self::start(move |cancel| {
            let servers = config.properties.get("bootstrap.servers").unwrap_or_default().to_owned();
            Ok(ClusterConnection { handle: handle(&config)?, servers, cancel })
        })
        .await
    }
}

impl ClusterConnection {
    /// Sends the requests together, so that they share their round trips. The answers are in the same order.
    ///
    /// An error closes the connection, because answers may still come and would be taken for those of a later call.
    fn ask_all(&self, doing: &str, requests: &[AdminRequest<'_>]) -> Result<Vec<NativeEvent<'_>>, SourceError> {
        self.check_cancelled()?;
        let began = Instant::now();
        let mut last_error = None;
        self.drain_events(&mut last_error)?;
        for (number, request) in requests.iter().enumerate() {
            self.handle.request(request, number, TIMEOUT);
        }
        let mut answers = BTreeMap::new();
        while answers.len() < requests.len() {
            self.check_cancelled()?;
            let Some(event) = self.handle.poll(TICK) else { continue };
            let gives_up = match event.kind() {
                // Settings are optional, so a broker that never answers for them can still be watched.
                EventKind::Answer => {
                    let is_optional =
                        matches!(requests.get(event.request_number()), Some(AdminRequest::Configs { .. }));
                    event.code() == Code::OperationTimedOut && !is_optional
                }
                EventKind::Error => event.code() == Code::AllBrokersDown && began.elapsed() >= CONNECT_GRACE,
                EventKind::Record | EventKind::Log => false,
            };
            if gives_up {
                self.cancel.cancel();
                return Err(self.failed(doing, last_error.unwrap_or_else(|| event.reason())));
            }
            match event.kind() {
                EventKind::Answer => _ = answers.insert(event.request_number(), event),
                _ => self.note_error(&event, &mut last_error)?,
            }
        }
        Ok(answers.into_values().collect())
    }

    /// Fails if the answer says that its whole request failed.
    fn require_success(&self, doing: &str, answer: &NativeEvent<'_>) -> Result<(), SourceError> {
        if answer.code() == Code::NoError { Ok(()) } else { Err(self.failed(doing, answer.reason())) }
    }

    /// Takes the events that are waiting. Returns true if one says that every broker is down.
    fn drain_events(&self, last_error: &mut Option<String>) -> Result<bool, SourceError> {
        let mut all_down = false;
        while let Some(event) = self.handle.poll(Duration::ZERO) {
            self.note_error(&event, last_error)?;
            all_down |= event.code() == Code::AllBrokersDown;
        }
        Ok(all_down)
    }

    /// Remembers an error, which may explain a later timeout. Refused credentials end the connection at once.
    fn note_error(&self, event: &NativeEvent<'_>, last_error: &mut Option<String>) -> Result<(), SourceError> {
        match (event.kind(), event.code()) {
            (EventKind::Error, Code::Authentication | Code::SaslAuthenticationFailed) => {
                self.cancel.cancel();
                return Err(SourceError::Denied(format!("Kafka refused the credentials: {}", event.reason())));
            }
            (EventKind::Error, code) if code != Code::AllBrokersDown => *last_error = Some(event.reason()),
            _ => {}
        }
        Ok(())
    }

    fn check_cancelled(&self) -> Result<(), SourceError> {
        if self.cancel.is_cancelled() { Err(self.failed("asking", "the connection is closed")) } else { Ok(()) }
    }

    fn failed(&self, doing: &str, reason: impl std::fmt::Display) -> SourceError {
        SourceError::Unavailable(format!("Kafka at {}: {doing}: {reason}", self.servers))
    }
}

/// The partitions as librdkafka takes them, each with the same offset.
fn partition_list(topic_partitions: &[TopicPartition], offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::with_capacity(topic_partitions.len());
    for (topic, partition) in topic_partitions {
        _ = list.add_partition(topic, *partition).set_offset(offset);
    }
    list
}

/// The offsets in an answer. A partition that has an error or no offset is left out.
fn known_offsets(places: Vec<PartitionReport>) -> BTreeMap<TopicPartition, i64> {
    let known = places.into_iter().filter(|place| place.code == Code::NoError && place.offset >= 0);
    known.map(|place| ((place.topic, place.partition), place.offset)).collect()
}
