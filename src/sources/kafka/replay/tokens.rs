//! The texts that a run stores for the replayer. They hold coordinates only.

use serde::{Deserialize, Serialize};

use crate::model::Span;
use crate::sources::kafka::record::Record;

/// A record of the dead letter topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Locator {
    pub partition: i32,
    pub offset: i64,
    /// Tells it from a later record at the same offset, after the broker lost data.
    stamp: i64,
}

impl Locator {
    pub fn of(record: &Record<'_>) -> Self {
        Self { partition: record.partition, offset: record.offset, stamp: record.stamp }
    }

    pub fn text(self, topic_id: &str) -> String {
        format!("{topic_id}:{}:{}:{}", self.partition, self.offset, self.stamp)
    }

    /// `None` when it is of an earlier topic of the same name.
    pub fn parse(text: &str, topic_id: &str) -> Option<Self> {
        let mut numbers = text.strip_prefix(topic_id)?.strip_prefix(':')?.split(':').map(str::parse::<i64>);
        let mut next = || numbers.next()?.ok();
        Some(Self { partition: next()?.try_into().ok()?, offset: next()?, stamp: next()? })
    }
}

/// Where a copy landed, and who must consume it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub audience: Audience,
    pub partition: i32,
    pub offset: i64,
    /// How long the record's retry topics took last time.
    pub chain: Span,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Audience {
    pub topic: String,
    /// The group that failed, as a keyed hash, since a header could hold anything.
    pub group: Option<u64>,
    /// The record failed on this very topic.
    pub is_origin: bool,
}

impl Receipt {
    /// As arrays, since a run holds thousands.
    pub fn text(&self) -> String {
        let Self { audience: Audience { topic, group, is_origin }, partition, offset, chain } = self;
        serde_json::json!([[topic, group, is_origin], partition, offset, chain]).to_string()
    }

    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }
}
