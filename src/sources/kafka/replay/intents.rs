//! What a replayer writes to the ledger before it publishes a batch, so that it can recover from a crash.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};
use crate::sources::kafka::connection::TopicPartition;
use crate::sources::kafka::shared::under;
use crate::sources::{Cursor, Feed, Item, SourceError, read_cursor};

/// How long the last intent of a run is kept. The replayer cannot know that a batch is the last, so age removes it.
const KEEP_INTENT: Span = Span::from_days(30);

/// The record of one batch that is about to be published, or just was.
#[derive(Serialize, Deserialize)]
pub struct SendIntent {
    pub at: Time,
    pub replay_ids: BTreeSet<String>,
    /// Where each partition of the targets ended before the batch. Any copy lies after that.
    pub ends: Vec<(TopicPartition, i64)>,
    /// The receipt of each copy that the broker has confirmed, by replay id.
    #[serde(default)]
    pub receipts: BTreeMap<String, String>,
}

impl Cursor for SendIntent {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }
}

/// The saved intents for one dead letter topic.
pub struct SendIntents {
    /// What their keys in the ledger start with.
    prefix: String,
    /// Each is filed under the first of its replay ids.
    saved: BTreeMap<String, SendIntent>,
    /// The key of the intent that was saved last. A run sends a new batch only after it has recorded that one.
    previous: Option<String>,
}

impl SendIntents {
    pub fn restore(queue: &str, ledger: &BTreeMap<String, String>) -> Result<Self, SourceError> {
        let prefix = format!("sending/{queue}/");
        let mut saved = BTreeMap::new();
        for (key, text) in under(ledger, &prefix) {
            if let Some(intent) = read_cursor(&format!("a replayed batch of {queue}"), text)? {
                saved.insert(key.to_owned(), intent);
            }
        }
        Ok(Self { prefix, saved, previous: None })
    }

    /// The offsets from which to look for copies that an earlier attempt made of the items.
    pub fn ends(&self, items: &[Item]) -> BTreeMap<TopicPartition, i64> {
        let mut ends = BTreeMap::new();
        for intent in self.saved.values() {
            if !items.iter().any(|item| item.resent && intent.replay_ids.contains(&item.replay_id)) {
                continue;
            }
            for (topic_partition, end) in &intent.ends {
                let earliest = ends.entry(topic_partition.clone()).or_insert(*end);
                *earliest = *end.min(earliest);
            }
        }
        ends
    }

    /// The item's receipt, if the broker confirmed it to an earlier attempt.
    pub fn receipt(&self, item: &Item) -> Option<&String> {
        self.saved.values().find_map(|intent| intent.receipts.get(&item.replay_id))
    }

    /// Adds the intent to the feed's next commit, and drops those that are no longer needed.
    pub fn save(&mut self, feed: &mut Feed, intent: SendIntent) {
        let key = intent.replay_ids.first().cloned().unwrap_or_default();
        let previous = self.previous.replace(key.clone());
        let is_obsolete = |old_key: &String, old: &mut SendIntent| {
            Some(old_key) == previous.as_ref()
                || old.replay_ids.is_subset(&intent.replay_ids)
                || intent.at - old.at > KEEP_INTENT
        };
        for (old_key, _) in self.saved.extract_if(.., is_obsolete) {
            if old_key != key {
                feed.forget(format!("{}{old_key}", self.prefix));
            }
        }
        feed.save_cursor(format!("{}{key}", self.prefix), &intent);
        self.saved.insert(key, intent);
    }
}
