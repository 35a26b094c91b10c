//! The two texts that a replay run stores for each record: where its dead letter is, and where its copy went.
//!
//! They hold only positions, so no user's data reaches the ledger through them.

use serde::{Deserialize, Serialize};

use crate::model::Span;
use crate::sources::kafka::record::KafkaRecord;

/// The position of a record in the dead letter topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordLocator {
    pub partition: i32,
    pub offset: i64,
    /// The record's timestamp. It tells the record from a later one at the same offset, after a broker lost data.
    stamp: i64,
}

impl RecordLocator {
    pub fn of(record: &KafkaRecord<'_>) -> Self {
        Self { partition: record.partition, offset: record.offset, stamp: record.stamp }
    }

    /// The text to store. `checksum` stands for what the plan says will be sent.
    pub fn text(self, topic_id: &str, checksum: u32) -> String {
        format!("{topic_id}:{}:{}:{}:{checksum}", self.partition, self.offset, self.stamp)
    }

    /// The checksum in a stored text. A plan that has none says that the record's own value is sent.
    pub fn checksum(text: &str) -> Option<u32> {
        text.split(':').nth(4)?.parse().ok()
    }

    /// Reads a locator. Returns `None` if it is for an earlier topic that had the same name.
    pub fn parse(text: &str, topic_id: &str) -> Option<Self> {
        let mut numbers = text.strip_prefix(topic_id)?.strip_prefix(':')?.split(':').map(str::parse::<i64>);
        let mut next = || numbers.next()?.ok();
        Some(Self { partition: next()?.try_into().ok()?, offset: next()?, stamp: next()? })
    }
}

/// Where a copy was written, and who must consume it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyReceipt {
    pub audience: CopyAudience,
    pub partition: i32,
    pub offset: i64,
    /// How long the record's retry topics took last time.
    pub chain: Span,
}

/// The topic that a copy went to, and the group that should consume it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CopyAudience {
    pub topic: String,
    /// The group that failed. It is a keyed hash, because a header could hold anything.
    pub group: Option<u64>,
    /// True when the record failed on this same topic.
    pub is_origin: bool,
}

impl CopyReceipt {
    /// The receipt as JSON arrays. They are shorter than objects, and a run holds thousands of receipts.
    pub fn text(&self) -> String {
        let Self { audience: CopyAudience { topic, group, is_origin }, partition, offset, chain } = self;
        serde_json::json!([[topic, group, is_origin], partition, offset, chain]).to_string()
    }

    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }
}
