//! Recognises a replay that fails again, when its consumer writes dead letters without dlqd's replay id.
//!
//! Hand-written consumers often drop the headers. Such a replay would never be seen to come back, and would pass for a
//! success. So the replayer notes a keyed hash of each message that it sends, and the watcher looks new dead letters
//! up.

use std::collections::{BTreeMap, HashSet};

use super::{Cursor, Feed, SourceError, read_cursor};
use crate::model::{Identity, Span, Time};

/// What the ledger's keys for awaited replays start with.
const PREFIX: &str = "awaited/";
/// How long a replay is awaited if its run never learns the outcome. Longer would blame old replays for new failures.
const KEEP: Span = Span::from_days(1);
/// How far a writer's clock may be behind dlqd's. A death from before a replay was sent cannot be its failure.
const CLOCK_SLACK: Span = Span::from_secs(5);

/// The replays whose outcome is still open. Each key is a message's hash and the replay's id, and each value the time
/// at which it was sent.
#[derive(Default)]
pub struct AwaitedReplays(BTreeMap<(u64, String), Time>);

/// When a replay was sent, as the ledger stores it.
struct SentAt(Time);

impl Cursor for SentAt {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        self.0.to_string()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        text.parse().ok().map(Self)
    }
}

fn ledger_key((hash, replay_id): &(u64, String)) -> String {
    format!("{PREFIX}{hash}/{replay_id}")
}

impl AwaitedReplays {
    /// Adds the saved replays to those in memory.
    pub fn restore(&mut self, saved: &BTreeMap<String, String>) -> Result<(), SourceError> {
        for (key, stored) in saved {
            if let Some((hash, replay_id)) = key.strip_prefix(PREFIX).and_then(|rest| rest.split_once('/'))
                && let Ok(hash) = hash.parse()
                && let Some(SentAt(sent_at)) = read_cursor(&format!("the replay {replay_id}"), stored)?
            {
                self.0.insert((hash, replay_id.to_owned()), sent_at);
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes a replay that is about to be sent, also in the feed's next commit.
    pub fn add(&mut self, feed: &mut Feed, message: Identity, replay_id: &str, now: Time) {
        let key = (message.0, replay_id.to_owned());
        feed.save_cursor(ledger_key(&key), &SentAt(now));
        self.0.insert(key, now);
    }

    /// Takes the replay that a new dead letter with this message came back from, and returns its id.
    /// `replay_id` is the id that the dead letter carries, if it has one.
    pub fn take(&mut self, feed: &mut Feed, message: Identity, replay_id: Option<&str>, died: Time) -> Option<String> {
        let mut same_message =
            self.0.range((message.0, String::new())..).take_while(|((hash, _), _)| *hash == message.0);
        let (key, _) = same_message.find(|((_, id), sent_at)| match replay_id {
            Some(replay_id) => id == replay_id,
            None => (**sent_at - CLOCK_SLACK..**sent_at + KEEP).contains(&died),
        })?;
        let key = key.clone();
        feed.forget(ledger_key(&key));
        self.0.remove(&key);
        Some(key.1)
    }

    /// Stops waiting for the replays in `ended`, and for those that are too old.
    pub fn remove(&mut self, feed: &mut Feed, ended: &HashSet<&str>, now: Time) {
        for (key, _) in self.0.extract_if(.., |(_, id), sent_at| ended.contains(id.as_str()) || now - *sent_at > KEEP) {
            feed.forget(ledger_key(&key));
        }
    }
}
