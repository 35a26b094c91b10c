//! Publishes the copies of a replay with an idempotent producer, and reports the broker's answer for each.

use std::sync::mpsc;
use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientContext, Message};
use tokio_util::sync::CancellationToken;

use crate::sources::SourceError;
use crate::sources::kafka::config::ClientSettings;
use crate::sources::kafka::connection::{denied, refused_settings};
use crate::sources::kafka::native;
use crate::sources::kafka::record::KafkaRecord;
use crate::sources::kafka::sign_in::TokenRenewal;

/// How long one `poll` of the producer takes. It always waits this long, so a longer time would delay each batch.
const POLL: Duration = Duration::from_millis(2);

/// The partition and offset at which a copy was written, or why the topic will never take it.
pub type Landing = Result<(i32, i64), &'static str>;

/// The result of one try to publish a record: its partition and offset, or an error.
type PublishAttempt = Result<(i32, i64), Code>;
type DeliveryReport = (usize, PublishAttempt);

pub struct CopyPublisher {
    producer: BaseProducer<Reporter>,
    tokens: TokenRenewal,
    reports: mpsc::Receiver<DeliveryReport>,
    cancel: CancellationToken,
}

/// Passes each of librdkafka's delivery reports on, with the index of its record.
struct Reporter(mpsc::Sender<DeliveryReport>);

impl ClientContext for Reporter {}

impl ProducerContext for Reporter {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, index: usize) {
        let landed = result.as_ref().map(|message| (message.partition(), message.offset()));
        _ = self.0.send((index, landed.map_err(|(error, _)| code(error))));
    }
}

fn code(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Unknown)
}

impl CopyPublisher {
    pub fn new(config: &ClientSettings, cancel: CancellationToken) -> Result<Self, SourceError> {
        let (sender, reports) = mpsc::channel();
        let producer: BaseProducer<_> =
            config.properties.create_with_context(Reporter(sender)).map_err(refused_settings)?;
        let tokens = TokenRenewal::start(config.tokens.clone(), producer.client())?;
        Ok(Self { producer, tokens, reports, cancel })
    }

    /// Sends each record to its `topic`, and its `partition` unless that is negative, with a fresh timestamp.
    /// After an error any of them may have landed, and the publisher must not be used again.
    pub fn publish(&self, records: &[&KafkaRecord<'_>]) -> Result<Vec<Landing>, SourceError> {
        let mut results = self.attempt(records)?;
        let landing = |(record, result): (&KafkaRecord<'_>, &mut Result<_, _>)| {
            // The broker refuses a whole batch for one bad record.
            if records.len() > 1 && result.is_err_and(|code| refusal(code).is_some()) {
                *result = self.attempt(&[record])?.remove(0);
            }
            let topic = &record.topic;
            result.map(Ok).or_else(|code| match (refusal(code), code) {
                (Some(reason), _) => Ok(Err(reason)),
                (_, Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed) => {
                    Err(denied("Write", "topic", topic))
                }
                _ => Err(SourceError::Unavailable(format!("cannot publish to {topic}: {code}"))),
            })
        };
        records.iter().copied().zip(&mut results).map(landing).collect()
    }

    fn attempt(&self, records: &[&KafkaRecord<'_>]) -> Result<Vec<PublishAttempt>, SourceError> {
        let mut results = vec![Err(Code::Unknown); records.len()];
        let mut awaited = 0usize;
        for (index, record) in records.iter().enumerate() {
            let copy = BaseRecord::<[u8], [u8], _> {
                topic: &record.topic,
                partition: (record.partition >= 0).then_some(record.partition),
                key: record.key.as_deref(),
                payload: record.value.as_deref(),
                headers: Some(native::headers(&record.headers)),
                timestamp: None,
                delivery_opaque: index,
            };
            match self.producer.send(copy) {
                Ok(()) => awaited += 1,
                Err((error, _)) => results[index] = Err(code(&error)),
            }
        }
        // Every record is reported within message.timeout.ms.
        while awaited > 0 {
            if self.cancel.is_cancelled() {
                return Err(SourceError::Stopping);
            }
            self.tokens.renew_if_due(self.producer.client());
            self.producer.poll(POLL);
            for (index, result) in self.reports.try_iter() {
                results[index] = result;
                awaited -= 1;
            }
        }
        // A fatal error, such as being refused a producer id, shows in the reports only as a purge.
        if let Some((fatal, _)) = self.producer.client().fatal_error() {
            for result in &mut results {
                *result = result.map_err(|_| fatal);
            }
        }
        Ok(results)
    }
}

/// The reason to show, if the error means that the topic will never take the record.
fn refusal(code: Code) -> Option<&'static str> {
    match code {
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => Some("it is larger than the target topic allows"),
        Code::InvalidRecord => Some("the target topic refuses it (a compacted topic needs a key)"),
        _ => None,
    }
}
