//! Reads a message of a dead letter queue: its work queue, job type, error and time of death.
//!
//! SQS's own redrive policy records only the work queue. Lambda, EventBridge and applications record more, and the
//! format layer reads that.

use std::borrow::Cow;

use super::discovery::SqsDlq;
use super::message::{REPLAY_MARK, ReplayMark, SqsMessage};
use super::queue::last_part;
use crate::intake::DeadLetter;
use crate::model::{Failure, Time};
use crate::sources::format::{BodyKind, Field, Format, FrameworkKind, Json, Reading};
use crate::sources::{Lookup, SourceConfig};

/// What is needed to read the messages of one dead letter queue.
pub struct LetterReader<'a> {
    dlq: &'a SqsDlq,
    source: &'a SourceConfig,
    format: Format,
}

/// One dead letter. It is not masked, so never store it or log it.
pub struct SqsLetter<'a> {
    pub message: &'a SqsMessage,
    pub reading: Reading<'a>,
    /// The application's own message, if SNS put it in an envelope. A replay keeps that envelope.
    inside_sns: Option<Reading<'a>>,
    reader: &'a LetterReader<'a>,
}

impl<'a> LetterReader<'a> {
    pub fn new(dlq: &'a SqsDlq, source: &'a SourceConfig) -> Self {
        Self { dlq, source, format: Format::of_queue(source, &dlq.queue.name) }
    }

    /// Reads a message and passes it to `then`. It never fails: what is unreadable is unknown.
    pub fn read<T>(&self, message: &SqsMessage, then: impl FnOnce(&SqsLetter<'_>) -> T) -> T {
        let headers = message.headers();
        let mut reading = self.format.read(&headers, message.body.as_bytes());
        if message.redriven_from().is_some() {
            reading.take_as_unchanged();
        } else if reading.only_resembles_report() {
            reading.body_kind = BodyKind::Message;
        }
        let is_from_sns = reading.framework_kind() == Some(FrameworkKind::AmazonSns);
        let published = if is_from_sns { Json::new(message.body.as_bytes()).member("Message") } else { None };
        let published = published.and_then(Json::string);
        let inside_sns = published.as_ref().map(|text| self.format.read(&[], text.as_bytes()));
        then(&SqsLetter { message, reading, inside_sns, reader: self })
    }
}

impl SqsLetter<'_> {
    /// The name of its dead letter queue.
    pub fn queue(&self) -> &str {
        &self.reader.dlq.queue.name
    }

    /// The name of the work queue in which it failed.
    pub fn origin(&self) -> Option<String> {
        if let Some(origin) = self.message.redriven_from() {
            return Some(origin.to_owned());
        }
        if let Some(named) = self.reading.text(Field::Origin) {
            return Some(last_part(&named).to_owned());
        }
        // These services write a dead letter when they cannot deliver it, so it has never been in a work queue.
        if self.is_from_aws_service() { None } else { self.reader.dlq.sole_origin().map(str::to_owned) }
    }

    /// Whether Lambda, EventBridge or SNS gave the message its form.
    pub fn is_from_aws_service(&self) -> bool {
        matches!(self.reading.framework_kind(), Some(FrameworkKind::AwsService | FrameworkKind::AmazonSns))
    }

    /// The mark of its latest replay, if it has had one and its writer kept the mark.
    pub fn replay_mark(&self) -> Option<ReplayMark> {
        ReplayMark::parse(&self.reading.look_up(&Lookup::Header(REPLAY_MARK.into()))?)
    }

    /// Converts it to the form that all sources share, and passes that to `then`.
    pub fn with_dead_letter<T>(&self, then: impl FnOnce(&DeadLetter<'_>) -> T) -> T {
        let reading = &self.reading;
        let source = self.reader.source;
        let origin = self.origin();
        let job_type = self.inside_sns.as_ref().and_then(Reading::job_type).or_else(|| reading.job_type());
        let [class, error, stack] = [Field::ErrorClass, Field::Error, Field::Stack].map(|field| reading.text(field));
        let id = reading.configured_id().or_else(|| reading.text(Field::Id));
        let version = source.version.as_ref().and_then(|lookup| self.look_up(lookup));
        let kept = source.keep.iter().filter_map(|(name, lookup)| Some((name.clone(), self.look_up(lookup)?.into())));
        let fields: Vec<(String, String)> = kept.collect();
        then(&DeadLetter {
            queue: self.queue(),
            origin: origin.as_deref(),
            at: self.died_at(),
            id: Some(id.as_deref().unwrap_or(&self.message.message_id)),
            address: Some(&self.message.message_id),
            job_type: job_type.as_deref().or(origin.as_deref()),
            failure: Failure { class: class.as_deref(), message: error.as_deref(), stack: stack.as_deref() },
            attempts: reading.attempts(),
            enqueued_at: reading.time(Field::EnqueuedAt),
            first_failed_at: reading.time(Field::FirstFailedAt),
            version: version.as_deref(),
            fields: &fields,
            ..DeadLetter::default()
        })
    }

    /// The best guess at when it died. SQS does not record when it moves a standard message, so the first failure
    /// stands in for that.
    pub fn died_at(&self) -> Time {
        let message = self.message;
        let first_failure = if message.redriven_from().is_some() { message.first_received_at() } else { None };
        let recorded = self.reading.time(Field::FailedAt).or(first_failure.max(message.sent_at()));
        recorded.unwrap_or(Time::MAX).min(Time::now())
    }

    fn look_up(&self, lookup: &Lookup) -> Option<Cow<'_, str>> {
        self.reading.look_up(lookup).or_else(|| self.inside_sns.as_ref()?.look_up(lookup))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::sources::sqs::message::SqsAttribute;

    const ACCOUNT: &str = "eu-west-1:123456789012";

    pub fn message(body: &Value, attributes: &[(&str, &str)]) -> SqsMessage {
        let attribute = |(name, value): &(&str, &str)| (name.to_string(), SqsAttribute::from_bytes(value.as_bytes()));
        SqsMessage {
            body: body.to_string(),
            attributes: attributes.iter().map(attribute).collect(),
            ..Default::default()
        }
    }

    pub fn redriven(mut message: SqsMessage, origin: &str) -> SqsMessage {
        message.system.insert("DeadLetterQueueSourceArn".into(), format!("arn:aws:sqs:{ACCOUNT}:{origin}"));
        message
    }

    /// The origin, job type, error class and error, with `-` for what is unknown.
    fn facts(message: &SqsMessage) -> String {
        let dlq = SqsDlq { origins: vec!["only".into()], ..SqsDlq::default() };
        LetterReader::new(&dlq, &SourceConfig::default()).read(message, |letter| {
            letter.with_dead_letter(|dead| {
                let facts = [dead.origin, dead.job_type, dead.failure.class, dead.failure.message];
                facts.map(|fact| fact.unwrap_or("-")).join(" | ")
            })
        })
    }

    #[test]
    fn a_message_that_sqs_moved_has_no_error_even_if_its_body_names_one() {
        let body = json!({ "order": 7, "error": "card declined" });
        assert_eq!(facts(&redriven(message(&body, &[]), "orders")), "orders | orders | - | -");
        assert_eq!(facts(&message(&json!("not an object"), &[])), "only | only | - | -");
    }

    #[test]
    fn lambda_gives_its_error_in_attributes_or_in_a_record() {
        let attributes = [("RequestID", "e4b4"), ("ErrorCode", "200"), ("ErrorMessage", "no currency")];
        assert_eq!(facts(&message(&json!({ "order": 7 }), &attributes)), "- | - | - | no currency");
        let record = json!({
            "requestContext": {
                "functionArn": format!("arn:aws:lambda:{ACCOUNT}:function:charge:$LATEST"),
                "condition": "RetriesExhausted",
            },
            "requestPayload": { "order": 7 },
            "responsePayload": { "errorType": "KeyError", "errorMessage": "no currency" },
        });
        assert_eq!(facts(&message(&record, &[])), "- | charge | KeyError | no currency");
    }

    #[test]
    fn eventbridge_gives_the_type_of_the_event_or_the_schedule() {
        let event = json!({ "detail-type": "OrderPlaced", "source": "shop", "detail": {} });
        let rule = format!("arn:aws:events:{ACCOUNT}:rule/bus/orders");
        let mut attributes = [("RULE_ARN", &*rule), ("ERROR_CODE", "NO_PERMISSIONS"), ("ERROR_MESSAGE", "denied")];
        assert_eq!(facts(&message(&event, &attributes)), "- | OrderPlaced | NO_PERMISSIONS | denied");
        assert_eq!(facts(&redriven(message(&event, &[]), "orders")), "orders | OrderPlaced | - | -");
        let schedule = format!("arn:aws:scheduler:{ACCOUNT}:schedule/default/nightly");
        attributes[0] = ("SCHEDULE_ARN", &schedule);
        assert_eq!(facts(&message(&json!({}), &attributes)), "- | nightly | NO_PERMISSIONS | denied");
    }

    #[test]
    fn sns_gives_the_type_in_its_message_or_else_its_topic() {
        let envelope = |inner: Value| {
            let topic = format!("arn:aws:sns:{ACCOUNT}:payments");
            message(&json!({ "Type": "Notification", "TopicArn": topic, "Message": inner.to_string() }), &[])
        };
        assert_eq!(facts(&envelope(json!({ "order": 7 }))), "- | payments | - | -");
        assert_eq!(facts(&redriven(envelope(json!({ "eventType": "refund" })), "orders")), "orders | refund | - | -");
    }
}
