//! Decides where a dead letter goes, and builds the copy that a replay sends. This file does no I/O.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::sources::format::queue_names;
use crate::sources::sqs::discovery::SqsDlq;
use crate::sources::sqs::letter::SqsLetter;
use crate::sources::sqs::message::{MAX_ATTRIBUTES, REPLAY_MARK, ReplayMark, SqsAttribute};
use crate::sources::sqs::queue::is_fifo;

/// The one system attribute that a sender may set.
const TRACE_HEADER: &str = "AWSTraceHeader";

pub struct CopyRouter<'a> {
    pub dlq: &'a SqsDlq,
    /// The URL of every queue in the region, by name.
    pub urls: &'a BTreeMap<String, String>,
    /// The queue that the user chose.
    pub target: Option<&'a str>,
}

/// The copy of a dead letter, in the form of a `SendMessage` request. It is not masked, so never store it or log it.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct SqsCopy {
    queue_url: String,
    message_body: String,
    message_attributes: BTreeMap<String, SqsAttribute>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    message_system_attributes: BTreeMap<&'static str, SqsAttribute>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_group_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_deduplication_id: Option<String>,
    /// The name of the queue that it goes to.
    #[serde(skip)]
    pub target: String,
    /// Whether a second failure would bring it back to the same dead letter queue.
    #[serde(skip)]
    pub can_return: bool,
    /// How often dlqd has replayed it before.
    #[serde(skip)]
    pub replays: u32,
    /// A sentence on what is sent, if that is not the dead letter's own body.
    #[serde(skip)]
    pub note: Option<String>,
}

impl CopyRouter<'_> {
    /// Builds the copy, or says why there can be none. The phrase is the same for all that share the reason.
    pub fn copy_of(&self, letter: &SqsLetter<'_>) -> Result<SqsCopy, &'static str> {
        let message = letter.message;
        let origin = self.origin(letter);
        let target = match self.target.or(origin.as_deref()) {
            Some(target) if target != self.dlq.queue.name => target,
            None if letter.is_from_aws_service() => {
                return Err("an AWS service wrote it, so it has no work queue: name a target");
            }
            _ => return Err("nothing shows which queue it came from: name a target"),
        };
        let queue_url = self.urls.get(target).ok_or("its work queue no longer exists: name a target")?.clone();
        // A standard queue may have groups too, but a group from a FIFO queue means something else there.
        let keeps_group = is_fifo(target) || !self.dlq.queue.is_fifo();
        let group = if keeps_group { message.system.get("MessageGroupId").cloned() } else { None };
        if is_fifo(target) && group.is_none() {
            return Err("it has no message group, which a FIFO queue needs");
        }
        let is_back_to_writer = origin.as_deref() == Some(target) && message.redriven_from().is_none();
        let trace =
            message.system.get(TRACE_HEADER).map(|trace| (TRACE_HEADER, SqsAttribute::from_bytes(trace.as_bytes())));
        let mut copy = SqsCopy {
            queue_url,
            message_body: message.body.clone(),
            message_attributes: message.attributes.clone(),
            message_system_attributes: trace.into_iter().collect(),
            message_group_id: group,
            // SQS would silently drop a copy with the old id. This one is new, and is the same after a crash.
            message_deduplication_id: is_fifo(target).then(|| format!("dlqd-{}", message.message_id)),
            target: target.to_owned(),
            can_return: is_back_to_writer || self.dlq.origins.iter().any(|origin| origin == target),
            replays: letter.replay_mark().map_or(0, |mark| mark.replays),
            note: None,
        };
        // A message that SQS moved is exactly what its consumer got.
        if message.redriven_from().is_none() {
            copy.restore_original(letter)?;
        }
        copy.message_attributes.remove(REPLAY_MARK);
        Ok(copy)
    }

    /// The work queue that the message names, or else the one after which the dead letter queue is named.
    fn origin(&self, letter: &SqsLetter<'_>) -> Option<String> {
        if let Some(origin) = letter.origin() {
            return Some(origin);
        }
        if letter.is_from_aws_service() || !self.dlq.origins.is_empty() {
            return None;
        }
        let name = &self.dlq.queue.name;
        let ending = if is_fifo(name) { ".fifo" } else { "" };
        let guess = format!("{}{ending}", queue_names::named_origin(name.trim_end_matches(".fifo"))?);
        self.urls.contains_key(&guess).then_some(guess)
    }
}

impl SqsCopy {
    /// Adds the mark by which dlqd knows the message if it comes back, unless there is no room for it.
    pub fn mark(&mut self, replay_id: &str) {
        if self.message_attributes.len() < MAX_ATTRIBUTES {
            let mark = ReplayMark { replay_id: replay_id.to_owned(), replays: self.replays.saturating_add(1) };
            self.message_attributes.insert(REPLAY_MARK.into(), mark.attribute());
        }
    }

    /// What a plan approves of the copy. If a change of the config alters it, the copy is not sent.
    pub fn approved_parts(&self) -> (&str, &str) {
        (&self.target, &self.message_body)
    }

    /// Takes the message out of its wrapper, and leaves out the attributes that describe its failure.
    fn restore_original(&mut self, letter: &SqsLetter<'_>) -> Result<(), &'static str> {
        let original = letter.reading.original()?;
        self.note = letter.reading.replay_note(original.unwrapped.as_ref());
        if let Some(payload) = original.unwrapped {
            self.message_body = String::from_utf8(payload.bytes.into_owned())
                .map_err(|_| "its payload is not text, which SQS needs")?;
        }
        let mut own = std::mem::take(&mut self.message_attributes);
        for header in original.headers {
            // SQS refuses an attribute without a value.
            let Some(value) = header.value.filter(|value| !value.is_empty()) else { continue };
            let name = String::from_utf8_lossy(&header.name).into_owned();
            // The dead letter's own attribute also has the type that its sender gave it.
            let unchanged = own.remove(&name).filter(|attribute| attribute.bytes() == *value);
            self.message_attributes.insert(name, unchanged.unwrap_or_else(|| SqsAttribute::from_bytes(&value)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::sources::SourceConfig;
    use crate::sources::sqs::letter::LetterReader;
    use crate::sources::sqs::letter::tests::{message, redriven};
    use crate::sources::sqs::message::SqsMessage;
    use crate::sources::sqs::queue::SqsQueue;

    /// The request that replays a message of `orders-dlq`.
    fn request(message: &SqsMessage, target: Option<&str>) -> Result<Value, &'static str> {
        let dlq = SqsDlq { queue: SqsQueue { name: "orders-dlq".into(), ..SqsQueue::default() }, ..SqsDlq::default() };
        let urls = ["orders", "other", "other.fifo"].map(|name| (name.to_owned(), format!("url/{name}"))).into();
        let router = CopyRouter { dlq: &dlq, urls: &urls, target };
        let mut copy = LetterReader::new(&dlq, &SourceConfig::default()).read(message, |it| router.copy_of(it))?;
        copy.mark("run-1");
        Ok(json!(copy))
    }

    fn attribute_names(request: &Value) -> Vec<&str> {
        request["MessageAttributes"].as_object().unwrap().keys().map(String::as_str).collect()
    }

    #[test]
    fn a_wrapper_is_unwrapped_unless_sqs_moved_it() {
        let wrapper = json!({ "error": "no currency", "failedAt": 1_800_000_000, "payload": { "order": 7 } });
        let written = request(&message(&wrapper, &[("tenant", "a")]), None).unwrap();
        assert_eq!([&written["QueueUrl"], &written["MessageBody"]], ["url/orders", r#"{"order":7}"#]);
        assert_eq!(attribute_names(&written), ["tenant", REPLAY_MARK]);
        let moved = request(&redriven(message(&wrapper, &[]), "other"), None).unwrap();
        assert_eq!([&moved["QueueUrl"], &moved["MessageBody"]], ["url/other", &wrapper.to_string()]);
    }

    #[test]
    fn the_mark_counts_replays_and_never_takes_the_place_of_an_attribute() {
        let again = request(&redriven(message(&json!(1), &[(REPLAY_MARK, "old-3/2")]), "orders"), None).unwrap();
        assert_eq!(again["MessageAttributes"][REPLAY_MARK]["StringValue"], "run-1/3");
        let ten = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];
        let full = request(&redriven(message(&json!(1), &ten.map(|name| (name, "1"))), "orders"), None).unwrap();
        assert_eq!(attribute_names(&full), ten);
    }

    #[test]
    fn what_lambda_wrote_needs_a_target_and_loses_its_error() {
        let lambda =
            message(&json!({ "order": 7 }), &[("RequestID", "e4"), ("ErrorCode", "200"), ("ErrorMessage", "x")]);
        assert!(request(&lambda, None).unwrap_err().starts_with("an AWS service wrote it"));
        assert_eq!(attribute_names(&request(&lambda, Some("other")).unwrap()), [REPLAY_MARK]);
        assert!(request(&lambda, Some("other.fifo")).unwrap_err().contains("no message group"));
    }
}
