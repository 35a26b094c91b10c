//! The state that a source's watcher and its replayers share.
//!
//! A replayer marks records as resolved, which means replayed or dismissed, and the watcher takes them out of the
//! depth. The watcher says how far it has read and which replays came back, and a replayer judges outcomes from that.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::discovery::DoubtfulTopics;
use super::offsets::OffsetSet;
use crate::model::Time;
use crate::sources::awaited::AwaitedReplays;
use crate::sources::{Cursor, Feed, SourceError, read_cursor};

/// What the ledger's keys for resolved offsets start with.
const RESOLVED: &str = "resolved/";
/// The size of each of the two sets of failed replay ids. A larger one remembers a failure for longer, but takes more
/// memory.
const MAX_FAILED_REPLAYS: usize = 20_000;

/// A saved value that is text already: a time, a hash, or a block of offsets.
pub struct PlainText(pub String);

impl Cursor for PlainText {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        self.0.clone()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        Some(Self(text.to_owned()))
    }
}

impl PlainText {
    pub fn read(saved: &BTreeMap<String, String>, key: &str) -> Result<Option<String>, SourceError> {
        let Some(stored) = saved.get(key) else { return Ok(None) };
        Ok(read_cursor::<Self>(&format!("Kafka's {key}"), stored)?.map(|text| text.0))
    }
}

/// A partition's name in the ledger's keys. It includes the topic's id, which changes when the topic is recreated.
pub fn partition_key(topic: &str, id: &str, partition: i32) -> String {
    format!("{topic}/{id}/{partition}/")
}

/// The saved entries whose keys start with `prefix`, with the prefix removed.
pub fn under<'a>(saved: &'a BTreeMap<String, String>, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    saved.range(prefix.to_owned()..).map_while(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
}

/// Adds the changes to the feed's next commit. `None` deletes a key.
pub fn save_all(feed: &mut Feed, changes: impl IntoIterator<Item = (String, Option<String>)>) {
    for (key, value) in changes {
        match value {
            Some(value) => feed.save_cursor(key, &PlainText(value)),
            None => feed.forget(key),
        }
    }
}

/// The error for resolved offsets that cannot be read. Going on without them would replay records twice.
pub fn damaged(key: &str) -> SourceError {
    SourceError::Config(format!("the ledger's Kafka state {key} cannot be read: start from a new data folder"))
}

#[derive(Default)]
pub struct SharedState {
    /// What has been found out about the topics that may or may not hold dead letters.
    pub doubtful: DoubtfulTopics,
    state: Mutex<ReplayFacts>,
    /// It is held while records are resolved, so that two replayers do not save different copies of one block.
    resolving: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub struct ReplayFacts {
    /// The records that were replayed or dismissed, by `partition_key`.
    resolved: HashMap<String, OffsetSet>,
    /// A number that rises each time a replayer resolves records.
    pub revision: u64,
    /// The watcher has committed every dead letter from before this time, except those in `unread` topics.
    pub horizon: Time,
    /// The topics that the watcher cannot read now.
    pub unread: BTreeSet<String>,
    pub awaited: AwaitedReplays,
    /// The ids of the replays that became dead letters again. New ids go into the first set. When that is full, it
    /// replaces the second.
    failed: [HashSet<String>; 2],
}

impl SharedState {
    pub fn lock(&self) -> MutexGuard<'_, ReplayFacts> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Marks records as resolved, each given by its `partition_key` and offset. They leave the depth after the commit.
    pub async fn resolve(&self, feed: &mut Feed, records: &[(String, i64)]) -> Result<(), SourceError> {
        let _turn = self.resolving.lock().await;
        let mut copies = HashMap::new();
        for (key, offset) in records {
            copies.entry(key).or_insert_with(|| self.lock().resolved(key).clone()).insert(*offset);
        }
        let changes: Vec<_> =
            copies.iter_mut().flat_map(|(key, copy)| copy.take_changes(&format!("{RESOLVED}{key}"))).collect();
        let saved = changes.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))).collect();
        save_all(feed, changes);
        feed.commit_durably().await?;
        self.lock().restore(&saved)
    }
}

impl ReplayFacts {
    /// Adds the saved resolved offsets and awaited replays to those in memory.
    pub fn restore(&mut self, saved: &BTreeMap<String, String>) -> Result<(), SourceError> {
        for (key, block) in under(saved, RESOLVED) {
            let (partition, index) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
            let block: PlainText = read_cursor("the replayed records", block)?.ok_or_else(|| damaged(key))?;
            self.resolved
                .entry(partition.to_owned())
                .or_default()
                .restore(index, &block.0)
                .ok_or_else(|| damaged(key))?;
        }
        self.revision += 1;
        self.awaited.restore(saved)
    }

    pub fn resolved(&self, key: &str) -> &OffsetSet {
        self.resolved.get(key).unwrap_or(OffsetSet::NONE)
    }

    /// Forgets which offsets in `range` were resolved, because the broker has deleted them or will use them again.
    pub fn forget(&mut self, feed: &mut Feed, key: &str, range: Range<i64>) {
        if let Some(resolved) = self.resolved.get_mut(key) {
            resolved.remove(OffsetSet::NONE, range);
            save_all(feed, resolved.take_changes(&format!("{RESOLVED}{key}")));
        }
    }

    pub fn has_failed(&self, replay_id: &str) -> bool {
        self.failed.iter().any(|ids| ids.contains(replay_id))
    }

    pub fn note_failed(&mut self, replay_id: String) {
        if self.failed[0].len() >= MAX_FAILED_REPLAYS {
            self.failed[1] = std::mem::take(&mut self.failed[0]);
        }
        self.failed[0].insert(replay_id);
    }
}
