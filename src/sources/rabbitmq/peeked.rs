//! What the watcher and the replayers share about a dead letter queue (DLQ) that the `peek` setting lets dlqd read.
//!
//! A message that one of them holds is hidden from the other, so they take turns. The watcher also remembers the
//! messages that it has read, so that it counts each only once. `watch::peeking` does the reading.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::cursor::{json_cursor, load_cursor};

/// One lock for each DLQ, by label. Whoever holds it may read that DLQ.
#[derive(Default)]
pub struct ReadingTurns(Mutex<HashMap<String, Arc<tokio::sync::Mutex<ReplayNews>>>>);

/// What replayers have done to a DLQ since the watcher's last turn.
#[derive(Default)]
pub struct ReplayNews {
    /// Whether a replay is under way. An unchanged depth then does not show that nothing has arrived.
    pub is_active: bool,
    /// Whether a plan was made. It may cover messages that the watcher has not counted yet.
    pub has_new_plan: bool,
    /// The fingerprints of the messages that were taken out.
    pub removed: Vec<u64>,
}

impl ReadingTurns {
    /// Waits until nobody else in this process is reading the DLQ.
    pub async fn take(&self, label: &str) -> OwnedMutexGuard<ReplayNews> {
        let lock = self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(label.to_owned()).or_default().clone();
        lock.lock_owned().await
    }

    /// Drops the locks that nobody is using, unless `is_watched` is true for their label.
    pub fn drop_unused(&self, is_watched: impl Fn(&str) -> bool) {
        let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        locks.retain(|label, lock| Arc::strong_count(lock) > 1 || is_watched(label));
    }
}

/// The messages that the watcher has read in a DLQ: those of its last read, and then some that were missing from it.
/// The missing ones are kept because another client may only have been holding them.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PeekedMessages(Vec<PeekedMessage>);

json_cursor!(PeekedMessages);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct PeekedMessage {
    #[serde(rename = "hash")]
    fingerprint: u64,
    /// When the watcher read it, if nobody had read it before.
    #[serde(rename = "at")]
    first_read_at: Option<Time>,
}

/// One read of a DLQ, which is compared with the earlier ones message by message.
pub struct PeekComparison {
    earlier: Vec<PeekedMessage>,
    /// For each fingerprint, the positions in `earlier` that no message of this read has matched yet.
    unmatched: HashMap<u64, Vec<usize>>,
    seen: Vec<PeekedMessage>,
}

impl PeekedMessages {
    pub fn load(saved: &BTreeMap<String, String>, label: &str) -> Result<Self, SourceError> {
        let what = format!("the messages that were read in {label}");
        Ok(load_cursor(saved, &Self::key(label), &what)?.unwrap_or_default())
    }

    pub fn key(label: &str) -> String {
        format!("peeked/{label}")
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the fingerprints of the messages that nobody had read by this time, so that no plan then covered them.
    pub fn unread_at(&self, time: Time) -> impl Iterator<Item = u64> {
        self.0.iter().filter(move |message| message.first_read_at >= Some(time)).map(|message| message.fingerprint)
    }

    /// Starts a new read. `removed` has the fingerprints of messages that are known to have left the queue.
    pub fn compare(&self, removed: &[u64]) -> PeekComparison {
        let mut unmatched = HashMap::<u64, Vec<usize>>::default();
        for (position, message) in self.0.iter().enumerate().rev() {
            unmatched.entry(message.fingerprint).or_default().push(position);
        }
        for fingerprint in removed {
            if let Some(positions) = unmatched.get_mut(fingerprint) {
                positions.pop();
            }
        }
        PeekComparison { earlier: self.0.clone(), unmatched, seen: Vec::new() }
    }
}

impl PeekComparison {
    /// Takes the next message of the read, and returns whether it is new.
    ///
    /// A message that was never delivered is new, even if an identical one is known. The broker's flag alone is not
    /// enough, because other clients set it too, and so does a read that a crash kept from being committed.
    pub fn is_new(&mut self, fingerprint: u64, redelivered: bool, now: Time) -> bool {
        if redelivered && let Some(position) = self.unmatched.get_mut(&fingerprint).and_then(Vec::pop) {
            self.seen.push(self.earlier[position]);
            return false;
        }
        let first_read_at = if redelivered { None } else { Some(now) };
        self.seen.push(PeekedMessage { fingerprint, first_read_at });
        true
    }

    /// Returns what to remember: the messages of this read, and at most `most_missing` of the others.
    pub fn finish(mut self, most_missing: usize) -> PeekedMessages {
        let mut missing: Vec<_> = self.unmatched.into_values().flatten().collect();
        missing.sort_unstable();
        self.seen.extend(missing.into_iter().take(most_missing).map(|position| self.earlier[position]));
        PeekedMessages(self.seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads messages, each given by its fingerprint and its `redelivered` flag. Returns how many were new.
    fn read(known: &mut PeekedMessages, removed: &[u64], messages: &[(u64, bool)]) -> usize {
        let mut comparison = known.compare(removed);
        let mut new = 0;
        for &(fingerprint, redelivered) in messages {
            new += usize::from(comparison.is_new(fingerprint, redelivered, Time::EPOCH));
        }
        *known = comparison.finish(3);
        new
    }

    #[test]
    fn identical_messages_count_once_each_whoever_read_them_first() {
        let known = &mut PeekedMessages::default();
        assert_eq!(read(known, &[], &[(1, false), (1, false)]), 2);
        assert_eq!(read(known, &[], &[(1, true), (1, true), (1, true), (1, false)]), 2);
        assert_eq!(read(known, &[], &[(1, true); 4]), 0);
    }

    #[test]
    fn a_message_that_was_only_hidden_is_not_new_but_the_twin_of_a_removed_one_is() {
        let known = &mut PeekedMessages::default();
        assert_eq!(read(known, &[], &[(1, false), (2, false)]), 2);
        assert_eq!(read(known, &[], &[]), 0);
        assert_eq!(read(known, &[2], &[(1, true), (2, true)]), 1);
    }

    #[test]
    fn the_memory_of_missing_messages_is_bounded() {
        let known = &mut PeekedMessages::default();
        for fingerprint in 0..100 {
            read(known, &[], &[(fingerprint, false)]);
        }
        assert_eq!(known.unread_at(Time::EPOCH).collect::<Vec<_>>(), [99, 98, 97, 96]);
    }
}
