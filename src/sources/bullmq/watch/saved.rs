//! What the watcher keeps in the ledger, so that it can go on after a restart.
//!
//! Each record is committed together with the facts that were read up to it. None holds a job's id or payload.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::depth::DepthBalance;
use crate::model::{Identity, Name, Time};
use crate::sources::bullmq::stream::StreamId;
use crate::sources::bullmq::stream_cursor::StreamCursor;
use crate::sources::{Cursor, SourceError, read_cursor};

const QUEUE_KEY_PREFIX: &str = "queue:";
const REPLAY_KEY_PREFIX: &str = "replay:";

/// How far one queue has been read, and what is left to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueCursor {
    #[serde(rename = "cursor")]
    pub stream: StreamCursor,
    /// The last event from before dlqd first watched. It is set until that backlog has been read.
    #[serde(rename = "history_end")]
    pub backlog_end: Option<StreamId>,
    /// The start of a time whose events were missed. It is set until a backfill has looked for that time's deaths.
    #[serde(rename = "blind_since")]
    pub unobserved_since: Option<Time>,
    /// The end of the latest time whose events were not read.
    #[serde(rename = "blind_until")]
    pub unobserved_until: Time,
    /// The first event after the latest gap. The watcher reports the outcome of every replay that was sent since.
    #[serde(rename = "unbroken_from")]
    pub no_gap_since: StreamId,
    /// When the queue disappeared. The cursor is kept for a while, in case the queue is restored from a backup.
    pub gone_at: Option<Time>,
    pub balance: DepthBalance,
    /// For an envelope queue, hashes of the watched queues that its envelopes are known to come from.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub origins: BTreeSet<u64>,
    /// True for a queue with a doubtful name that has turned out to hold envelopes.
    pub has_shown_envelopes: bool,
    pub statuses: StatusProgress,
}

/// Whether the statuses in the ledger are those of the jobs in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StatusProgress {
    /// Jobs may have left without an event, so the queue must be listed.
    #[default]
    MayHaveLeft,
    /// Jobs that were gone may also be back, as after a restore from a backup.
    MayHaveReturned,
    UpToDate,
}

/// A replayed job that has not ended yet.
pub struct OpenReplay {
    /// `None` when someone other than dlqd replayed the job.
    pub replay_id: Option<String>,
}

/// Says that every queue has been looked for once. A queue that is found later is therefore new.
#[derive(PartialEq)]
pub struct FirstWalkDone {
    /// A hash of the settings that chose the queues. With other settings, old queues can be found too.
    pub selection_hash: u64,
}

/// Everything that the watcher has saved for one source.
#[derive(Default)]
pub struct SavedWatch {
    /// By the queue's base.
    pub queues: BTreeMap<Name, QueueCursor>,
    /// By the queue's base, and then by the hash of the job.
    pub replays: BTreeMap<Name, BTreeMap<Identity, OpenReplay>>,
    pub first_walk: Option<FirstWalkDone>,
}

impl SavedWatch {
    pub fn parse(records: &BTreeMap<String, String>) -> Result<Self, SourceError> {
        let mut saved = Self::default();
        for (key, text) in records {
            if let Some(base) = key.strip_prefix(QUEUE_KEY_PREFIX) {
                saved.queues.extend(QueueCursor::read(text)?.map(|cursor| (base.into(), cursor)));
            } else if let Some((base, job)) = OpenReplay::parse_key(key) {
                let replay = read_cursor("a BullMQ replay in progress", text)?;
                saved.replays.entry(base.into()).or_default().extend(replay.map(|replay| (job, replay)));
            } else if key == FirstWalkDone::KEY {
                saved.first_walk = read_cursor("the search for BullMQ queues", text)?;
            }
        }
        Ok(saved)
    }
}

impl QueueCursor {
    pub fn key(base: &str) -> String {
        format!("{QUEUE_KEY_PREFIX}{base}")
    }

    /// Reads a stored cursor. A damaged one is logged, and gives `None`.
    pub fn read(text: &str) -> Result<Option<Self>, SourceError> {
        read_cursor("the position in a BullMQ queue", text)
    }
}

impl Cursor for QueueCursor {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }
}

impl OpenReplay {
    pub fn key(base: &str, job: Identity) -> String {
        format!("{REPLAY_KEY_PREFIX}{}:{base}", job.0)
    }

    fn parse_key(key: &str) -> Option<(&str, Identity)> {
        let (job, base) = key.strip_prefix(REPLAY_KEY_PREFIX)?.split_once(':')?;
        Some((base, Identity(job.parse().ok()?)))
    }
}

impl Cursor for OpenReplay {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        self.replay_id.clone().unwrap_or_default()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        Some(Self { replay_id: (!text.is_empty()).then(|| text.into()) })
    }
}

impl FirstWalkDone {
    pub const KEY: &str = "surveyed";
}

impl Cursor for FirstWalkDone {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        self.selection_hash.to_string()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        Some(Self { selection_hash: text.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(records: &[(&str, &str)]) -> Result<SavedWatch, SourceError> {
        SavedWatch::parse(&records.iter().map(|(key, text)| (key.to_string(), text.to_string())).collect())
    }

    #[test]
    fn what_the_first_release_saved_is_read_whole() {
        let cursor = r#"{"cursor":{"id":{"millis":9,"sequence":1},"consumed":40,"anchored":true},
            "history_end":{"millis":2,"sequence":0},"blind_since":"2026-01-01T00:00:00Z",
            "blind_until":"2026-01-02T00:00:00Z","unbroken_from":{"millis":5,"sequence":0},"gone_at":null}"#;
        let saved = parse(&[("queue:bull:a", cursor), ("replay:7:bull:a", "r-1"), ("surveyed", "12")]).unwrap();

        let cursor = &saved.queues["bull:a"];
        let stream = r#"{"id":{"millis":9,"sequence":1},"consumed":40,"anchored":true}"#;
        assert_eq!(serde_json::to_string(&cursor.stream).unwrap(), stream);
        assert_eq!(cursor.backlog_end, Some(StreamId { millis: 2, sequence: 0 }));
        assert_eq!(cursor.unobserved_since, "2026-01-01T00:00:00Z".parse().ok());
        assert_eq!(Some(cursor.unobserved_until), "2026-01-02T00:00:00Z".parse().ok());
        assert_eq!(cursor.no_gap_since.millis, 5);
        assert_eq!(saved.replays["bull:a"][&Identity(7)].replay_id.as_deref(), Some("r-1"));
        assert_eq!(saved.first_walk.unwrap().selection_hash, 12);
    }

    #[test]
    fn a_cursor_from_a_newer_release_is_an_error() {
        let error = parse(&[("queue:bull:a", "@2 {}")]).err().unwrap();
        assert!(error.to_string().contains("newer release"), "{error}");
    }
}
