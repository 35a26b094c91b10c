//! What is saved of each queue, in the same transaction as what was read from it.

use serde::{Deserialize, Serialize};

use crate::model::{Identity, Time};
use crate::sources::bullmq::stream::{Cursor, StreamId};

const QUEUE_KEY: &str = "queue:";
const REPLAY_KEY: &str = "replay:";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Bookmark {
    pub cursor: Cursor,
    /// Until the backlog has been read: the last event that belongs to it.
    pub history_end: Option<StreamId>,
    /// Deaths since then may have had their events lost, and are yet to be looked for in the queue.
    pub blind_since: Option<Time>,
    /// The end of the last stretch whose events were not read.
    pub blind_until: Time,
    /// The first event after the last gap. The watcher reports the outcome of a replay that was sent from then on.
    pub unbroken_from: StreamId,
    /// Kept for a while after the queue is gone, so that one restored from a backup is not counted again.
    pub gone_at: Option<Time>,
}

pub enum Saved<'a> {
    Queue { base: &'a str, bookmark: Bookmark },
    Replay { base: &'a str, job: Identity, id: Option<String> },
}

impl<'a> Saved<'a> {
    pub fn parse(key: &'a str, value: &str) -> Option<Self> {
        if let Some(base) = key.strip_prefix(QUEUE_KEY) {
            return Some(Self::Queue { base, bookmark: Bookmark::decode(value)? });
        }
        let (job, base) = key.strip_prefix(REPLAY_KEY)?.split_once(':')?;
        Some(Self::Replay { base, job: Identity(job.parse().ok()?), id: (!value.is_empty()).then(|| value.into()) })
    }
}

impl Bookmark {
    pub fn key(base: &str) -> String {
        format!("{QUEUE_KEY}{base}")
    }

    pub fn decode(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Its value is the replay id, or empty for someone else's replay.
pub fn replay_key(base: &str, job: Identity) -> String {
    format!("{REPLAY_KEY}{}:{base}", job.0)
}
