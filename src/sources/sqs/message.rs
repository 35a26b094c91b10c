//! One SQS message as it is received and sent. It is not masked, so never store it or log it.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

use super::queue::last_part;
use crate::model::Time;
use crate::sources::format::Header;

/// The most attributes that SQS allows on a message.
pub const MAX_ATTRIBUTES: usize = 10;
/// The attribute that dlqd adds to a replayed message, as `REPLAY_ID/COUNT`. Room is scarce, so one holds both.
pub const REPLAY_MARK: &str = "x-dlqd-replay";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct SqsMessage {
    pub message_id: String,
    pub receipt_handle: String,
    pub body: String,
    /// What SQS itself records about the message.
    #[serde(rename = "Attributes")]
    pub system: BTreeMap<String, String>,
    /// What the sender attached to it.
    #[serde(rename = "MessageAttributes")]
    pub attributes: BTreeMap<String, SqsAttribute>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct SqsAttribute {
    /// `String`, `Number` or `Binary`, perhaps followed by a label of the sender's.
    data_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    string_value: Option<String>,
    /// In Base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    binary_value: Option<String>,
}

/// What the attribute `REPLAY_MARK` says.
pub struct ReplayMark {
    /// The id of the message's latest replay.
    pub replay_id: String,
    /// How often dlqd has replayed it.
    pub replays: u32,
}

impl SqsMessage {
    /// The work queue from which SQS itself moved it, by a redrive policy.
    pub fn redriven_from(&self) -> Option<&str> {
        self.system.get("DeadLetterQueueSourceArn").map(|arn| last_part(arn))
    }

    /// When it was first sent. On a FIFO queue, a move by a redrive policy counts as a send.
    pub fn sent_at(&self) -> Option<Time> {
        self.time("SentTimestamp")
    }

    /// When it was first received. For a message that SQS moved, that was in its work queue.
    pub fn first_received_at(&self) -> Option<Time> {
        self.time("ApproximateFirstReceiveTimestamp")
    }

    /// Its attributes, as the format layer takes them.
    pub fn headers(&self) -> Vec<Header<'static>> {
        self.attributes.iter().map(|(name, attribute)| Header::new(name, attribute.bytes())).collect()
    }

    fn time(&self, name: &str) -> Option<Time> {
        Time::from_epoch(self.system.get(name)?.parse().ok()?).ok()
    }
}

impl SqsAttribute {
    /// An attribute that holds text if the bytes are text.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self { data_type: "String".into(), string_value: Some(text.into()), binary_value: None },
            Err(_) => Self { data_type: "Binary".into(), string_value: None, binary_value: Some(BASE64.encode(bytes)) },
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        match (&self.string_value, &self.binary_value) {
            (Some(text), _) => text.clone().into_bytes(),
            (None, Some(encoded)) => BASE64.decode(encoded).unwrap_or_default(),
            (None, None) => Vec::new(),
        }
    }
}

impl ReplayMark {
    pub fn parse(text: &str) -> Option<Self> {
        let (replay_id, replays) = text.split_once('/')?;
        Some(Self { replay_id: replay_id.to_owned(), replays: replays.parse().ok()? })
    }

    pub fn attribute(&self) -> SqsAttribute {
        SqsAttribute::from_bytes(format!("{}/{}", self.replay_id, self.replays).as_bytes())
    }
}
