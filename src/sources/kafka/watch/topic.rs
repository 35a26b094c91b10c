//! What the watcher knows of one topic.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::lanes::Lane;
use super::partition::Partition;
use crate::model::{Inflow, QueueState, Span, Time};
use crate::sources::kafka::shared::{State, partition_key, under};
use crate::sources::kafka::snapshot::Layout;
use crate::sources::kafka::status::Contents;
use crate::sources::{Cursor, Feed, SourceError, read_cursor};

/// Java's producers abort a transaction after a minute by default.
const LONG_TRANSACTION: Span = Span::from_secs(90);

/// The part of a topic that outlives a restart, beside its partitions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub id: String,
    pub partitions: i32,
    /// How many partitions it had at dlqd's first look at the cluster. What they held then is backlog.
    pub first_look: i32,
    pub backlog_read: bool,
    /// The latest record had no framework's headers.
    pub bare: bool,
    /// Since when some of it could not be read.
    pub unread_since: Option<Time>,
    /// A topic can vanish from a listing and come back, so its cursors are kept for a while.
    pub gone_since: Option<Time>,
}

impl Cursor for Memory {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }
}

pub struct Topic {
    pub name: String,
    pub memory: Memory,
    pub layout: Layout,
    pub slots: BTreeMap<i32, Slot>,
    pub changed: bool,
    saved: Option<Memory>,
    reported: Option<QueueState>,
}

/// A partition, and how its reading goes.
pub struct Slot {
    pub partition: Partition,
    pub lane: Option<Lane>,
    /// When it last left the lanes. Only a later snapshot can explain why.
    pub stopped: Option<Instant>,
    /// It was being read until the lanes were cleared, so it may be ahead of the snapshot.
    pub reopened: bool,
    /// Why it cannot be read, until it can.
    pub problem: Option<String>,
    /// The offset to reach before the horizon moves.
    pub goal: i64,
    /// Since when it has stood at the end of its committed records with more behind them.
    pub blocked: Option<(i64, Time)>,
    pub contents: Option<Contents>,
}

impl Slot {
    pub fn new(partition: Partition) -> Self {
        Self {
            partition,
            lane: None,
            stopped: None,
            reopened: false,
            problem: None,
            goal: 0,
            blocked: None,
            contents: None,
        }
    }

    pub fn stop(&mut self) {
        self.lane = None;
        self.stopped = Some(Instant::now());
        self.contents = None;
    }
}

impl Topic {
    pub fn new(name: &str, memory: Memory) -> Self {
        let (layout, slots) = Default::default();
        Self { name: name.to_owned(), memory, layout, slots, changed: true, saved: None, reported: None }
    }

    pub fn restore_all(saved: &BTreeMap<String, String>) -> Result<Vec<Self>, SourceError> {
        let mut topics = Vec::new();
        for (name, text) in under(saved, "topic/") {
            let Some(memory) = read_cursor::<Memory>(&format!("the topic {name}"), text)? else { continue };
            let mut topic = Self::new(name, memory.clone());
            for index in 0..memory.partitions {
                let key = partition_key(name, &memory.id, index);
                let was_saved = Partition::was_saved(&key, saved);
                match Partition::restore(key, saved)? {
                    Some(partition) => _ = topic.slots.insert(index, Slot::new(partition)),
                    // A damaged partition is read again as backlog, so that its deaths do not count twice.
                    None if was_saved => topic.memory.first_look = topic.memory.first_look.max(index + 1),
                    None => {}
                }
            }
            topic.saved = Some(memory);
            topics.push(topic);
        }
        Ok(topics)
    }

    pub fn erase(self, feed: &mut Feed, shared: &mut State) {
        feed.forget(format!("topic/{}", self.name));
        for slot in self.slots.into_values() {
            shared.forget(feed, &slot.partition.key, 0..i64::MAX);
            slot.partition.erase(feed);
        }
    }

    pub fn problem(&self) -> Option<String> {
        let leaderless = || (!self.layout.is_whole()).then(|| format!("a partition of {} has no leader", self.name));
        self.slots.values().find_map(|slot| slot.problem.clone()).or_else(leaderless)
    }

    /// Adds what has changed to the feed's batch.
    pub fn flush(&mut self, feed: &mut Feed, shared: &State, horizon: Time) {
        if !std::mem::take(&mut self.changed) {
            return;
        }
        if self.memory.gone_since.is_some() {
            self.reported = None;
        } else {
            self.report(feed, shared, horizon);
        }
        self.slots.values_mut().for_each(|slot| slot.partition.save(feed));
        if self.saved.as_ref() != Some(&self.memory) {
            feed.save_cursor(format!("topic/{}", self.name), &self.memory);
            self.saved = Some(self.memory.clone());
        }
    }

    fn report(&mut self, feed: &mut Feed, shared: &State, horizon: Time) {
        let problem = self.problem();
        let partitions = || self.slots.values().map(|slot| &slot.partition);
        let blocked_since = self.slots.values().filter_map(|slot| slot.blocked).map(|(_, since)| since).min();
        let blocked = blocked_since.is_some_and(|since| Time::now() - since > LONG_TRANSACTION);
        if problem.is_some() || blocked {
            self.memory.unread_since.get_or_insert(horizon);
        } else if !partitions().any(Partition::is_in_gap) {
            self.memory.unread_since = None;
        }
        if !self.memory.backlog_read && problem.is_none() && !partitions().any(Partition::has_backlog) {
            self.memory.backlog_read = true;
            feed.backlog_read(&self.name, self.complete_since(feed.first_watched()));
        }

        let mut contents = Contents { estimated: problem.is_some(), ..Contents::default() };
        for Slot { partition, lane, contents: known, .. } in self.slots.values_mut() {
            let count = || partition.contents(shared.resolved(&partition.key), *lane != Some(Lane::Live));
            contents = contents.plus(*known.get_or_insert_with(count));
        }
        let mut state = contents.state(&self.name, &self.layout, self.memory.bare);
        if self.slots.is_empty() || self.slots.len() < self.layout.partitions as usize {
            state.depth = None;
        }
        if let Some(problem) = problem {
            state.inflow = Inflow::LowerBound;
            state.sees = "offsets only".into();
            state.advice = Some(problem);
        } else if blocked {
            state.inflow = Inflow::LowerBound;
            state.depth_estimated = true;
            state.sees = "nothing after a transaction that is still open".into();
            state.advice = Some("end it, or find it with kafka-transactions.sh find-hanging".into());
        }
        if self.reported.as_ref() != Some(&state) {
            feed.queue(state.clone());
            self.reported = Some(state);
        }
    }

    /// Since when the records that are left are all that there were.
    fn complete_since(&self, first_watched: Time) -> Option<Time> {
        if self.memory.first_look == 0 {
            return Some(first_watched);
        }
        let partitions = || self.slots.values().map(|slot| &slot.partition);
        let undated = partitions().filter_map(Partition::earliest).any(|died| !died.exact);
        if undated || self.layout.cleanup.is_some_and(|cleanup| cleanup.compacts) {
            return None;
        }
        let trimmed = partitions().filter(|partition| partition.bounds.offsets.start > 0);
        let since = trimmed.map(|partition| partition.earliest().map_or(first_watched, |died| died.at)).max();
        since.or_else(|| partitions().filter_map(Partition::earliest).map(|died| died.at).min())
    }
}
