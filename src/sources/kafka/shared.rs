//! What a source's watcher and its replayers tell each other.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::offsets::Offsets;
use crate::model::Time;
use crate::sources::{Feed, SourceError};

const RESOLVED: &str = "resolved/";
const MAX_FAILED_REPLAYS: usize = 20_000;

/// Names a partition of one incarnation of a topic, in saved keys.
pub fn partition_key(topic: &str, id: &str, partition: i32) -> String {
    format!("{topic}/{id}/{partition}/")
}

/// The saved entries whose keys start with `prefix`, without it.
pub fn under<'a>(saved: &'a BTreeMap<String, String>, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    saved.range(prefix.to_owned()..).map_while(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
}

pub fn save_all(feed: &mut Feed, changes: impl IntoIterator<Item = (String, Option<String>)>) {
    for (key, value) in changes {
        match value {
            Some(value) => feed.save(key, value),
            None => feed.forget(key),
        }
    }
}

pub fn damaged(key: &str) -> SourceError {
    SourceError::Config(format!("the ledger's Kafka state {key} cannot be read: start from a new data folder"))
}

#[derive(Default)]
pub struct Shared {
    state: Mutex<State>,
    /// Two replayers must not save the same block from different copies.
    resolving: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub struct State {
    /// The records that were replayed or dismissed, by `partition_key`.
    resolved: HashMap<String, Offsets>,
    /// Rises when a replayer resolves records.
    pub revision: u64,
    /// Every dead letter from before this is in the ledger, but for those in `unread` topics.
    pub horizon: Time,
    pub unread: BTreeSet<String>,
    /// The latest replay ids that came back, and those before them.
    failed: [HashSet<String>; 2],
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records, by `partition_key` and offset, leave the depth once that is durable.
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
        feed.commit().await?;
        self.lock().restore(&saved)
    }
}

impl State {
    pub fn restore(&mut self, saved: &BTreeMap<String, String>) -> Result<(), SourceError> {
        for (key, block) in under(saved, RESOLVED) {
            let (partition, index) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
            self.resolved.entry(partition.to_owned()).or_default().restore(index, block).ok_or_else(|| damaged(key))?;
        }
        self.revision += 1;
        Ok(())
    }

    pub fn resolved(&self, key: &str) -> &Offsets {
        self.resolved.get(key).unwrap_or(Offsets::NONE)
    }

    /// The offsets are gone from the broker, or will be used again.
    pub fn forget(&mut self, feed: &mut Feed, key: &str, range: Range<i64>) {
        if let Some(resolved) = self.resolved.get_mut(key) {
            resolved.remove(Offsets::NONE, range);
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
