//! What the watcher knows about one dead letter topic, and the state that it reports for the topic.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::lanes::Lane;
use super::partition::PartitionState;
use super::statuses::OffsetStatuses;
use crate::model::{Inflow, QueueState, Span, Time};
use crate::sources::kafka::shared::{ReplayFacts, partition_key, under};
use crate::sources::kafka::snapshot::TopicLayout;
use crate::sources::kafka::status::UnresolvedRecords;
use crate::sources::recent_format::RecentFormat;
use crate::sources::{Cursor, Feed, SourceError, read_cursor};

/// A transaction that is open for this long is reported. Java's producers abort theirs after a minute by default.
const LONG_TRANSACTION: Span = Span::from_secs(90);

/// What the ledger keeps about a topic, apart from its partitions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedTopic {
    pub id: String,
    pub partitions: i32,
    /// How many partitions the topic had when dlqd first looked at the cluster. What they held then is backlog.
    pub first_look: i32,
    /// True once the end of the backlog has been reported.
    pub backlog_read: bool,
    #[serde(default)]
    pub format: RecentFormat,
    /// Since when a part of the topic cannot be read.
    pub unread_since: Option<Time>,
    /// Since when the topic is missing from the listing. It may come back, so its positions are kept for a while.
    pub gone_since: Option<Time>,
}

impl Cursor for SavedTopic {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }
}

pub struct WatchedTopic {
    pub name: String,
    pub memory: SavedTopic,
    pub layout: TopicLayout,
    pub watched: BTreeMap<i32, WatchedPartition>,
    /// True when something may have changed since the last `flush`.
    pub changed: bool,
    /// What was last saved and reported, so that only changes are sent.
    saved: Option<SavedTopic>,
    reported: Option<QueueState>,
}

/// A partition, and the state of its reading.
pub struct WatchedPartition {
    pub partition: PartitionState,
    /// The lane in which it is being read.
    pub lane: Option<Lane>,
    /// When its reading last stopped. Only a later snapshot can explain why.
    pub stopped: Option<Instant>,
    /// True if it was being read until the consumers were replaced. It may then be ahead of the snapshot.
    pub reopened: bool,
    /// Why it cannot be read now.
    pub problem: Option<String>,
    /// The offset that it must reach before the tracker's horizon can move.
    pub goal: i64,
    /// The offset at which an open transaction holds it up, and since when.
    pub blocked: Option<(i64, Time)>,
    /// Its unresolved records. `None` when they must be counted again.
    pub contents: Option<UnresolvedRecords>,
    /// The offset below which its records have been reported as gone or replayed. `None` before the first report.
    pub settled_until: Option<i64>,
}

impl WatchedPartition {
    pub fn new(partition: PartitionState) -> Self {
        Self {
            partition,
            lane: None,
            stopped: None,
            reopened: false,
            problem: None,
            goal: 0,
            blocked: None,
            contents: None,
            settled_until: None,
        }
    }

    pub fn stop(&mut self) {
        self.lane = None;
        self.stopped = Some(Instant::now());
        self.contents = None;
    }
}

impl WatchedTopic {
    pub fn new(name: &str, memory: SavedTopic) -> Self {
        Self {
            name: name.to_owned(),
            memory,
            layout: TopicLayout::default(),
            watched: BTreeMap::new(),
            changed: true,
            saved: None,
            reported: None,
        }
    }

    pub fn restore_all(saved: &BTreeMap<String, String>) -> Result<Vec<Self>, SourceError> {
        let mut topics = Vec::new();
        for (name, text) in under(saved, "topic/") {
            let Some(memory) = read_cursor::<SavedTopic>(&format!("the topic {name}"), text)? else { continue };
            let mut topic = Self::new(name, memory.clone());
            for index in 0..memory.partitions {
                let key = partition_key(name, &memory.id, index);
                let was_saved = PartitionState::was_saved(&key, saved);
                match PartitionState::restore(key, saved)? {
                    Some(partition) => _ = topic.watched.insert(index, WatchedPartition::new(partition)),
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

    /// Deletes the topic from the ledger.
    pub fn erase(self, feed: &mut Feed, shared: &mut ReplayFacts) {
        feed.forget(format!("topic/{}", self.name));
        for watched_partition in self.watched.into_values() {
            shared.forget(feed, &watched_partition.partition.key, 0..i64::MAX);
            watched_partition.partition.erase(feed);
        }
    }

    /// Why a part of the topic cannot be read now.
    pub fn problem(&self) -> Option<String> {
        let leaderless = || (!self.layout.is_whole()).then(|| format!("a partition of {} has no leader", self.name));
        self.watched.values().find_map(|watched_partition| watched_partition.problem.clone()).or_else(leaderless)
    }

    /// Adds what has changed to the feed's batch.
    pub fn flush(&mut self, feed: &mut Feed, shared: &ReplayFacts, horizon: Time) {
        if !std::mem::take(&mut self.changed) {
            return;
        }
        if self.memory.gone_since.is_some() {
            self.reported = None;
            for watched_partition in self.watched.values_mut() {
                watched_partition.settled_until = None;
            }
        } else {
            self.report_statuses(feed, shared);
            self.report(feed, shared, horizon);
        }
        for watched_partition in self.watched.values_mut() {
            watched_partition.partition.save(feed);
        }
        if self.saved.as_ref() != Some(&self.memory) {
            feed.save_cursor(format!("topic/{}", self.name), &self.memory);
            self.saved = Some(self.memory.clone());
        }
    }

    fn report_statuses(&mut self, feed: &mut Feed, shared: &ReplayFacts) {
        let is_compacted = self.layout.cleanup.is_some_and(|cleanup| cleanup.compacts);
        let mut statuses = OffsetStatuses::default();
        for (index, WatchedPartition { partition, settled_until, .. }) in &mut self.watched {
            if self.layout.bounds.contains_key(index) {
                statuses.add_partition(*index, partition, shared.resolved(&partition.key), is_compacted, settled_until);
            }
        }
        statuses.report(feed, &self.name);
    }

    fn report(&mut self, feed: &mut Feed, shared: &ReplayFacts, horizon: Time) {
        let problem = self.problem();
        let partitions = || self.watched.values().map(|watched_partition| &watched_partition.partition);
        let blocked_since = self
            .watched
            .values()
            .filter_map(|watched_partition| watched_partition.blocked)
            .map(|(_, since)| since)
            .min();
        let blocked = blocked_since.is_some_and(|since| Time::now() - since > LONG_TRANSACTION);
        if problem.is_some() || blocked {
            self.memory.unread_since.get_or_insert(horizon);
        } else if !partitions().any(PartitionState::is_in_gap) {
            self.memory.unread_since = None;
        }
        if !self.memory.backlog_read && problem.is_none() && !partitions().any(PartitionState::has_backlog) {
            self.memory.backlog_read = true;
            feed.backlog_read(&self.name, self.complete_since(feed.first_watched()));
        }

        let mut contents = UnresolvedRecords { estimated: problem.is_some(), ..UnresolvedRecords::default() };
        for WatchedPartition { partition, lane, contents: known, .. } in self.watched.values_mut() {
            let count = || partition.contents(shared.resolved(&partition.key), *lane != Some(Lane::Live));
            contents = contents.plus(*known.get_or_insert_with(count));
        }
        let mut state = contents.state(&self.name, &self.layout, &self.memory.format);
        if self.watched.is_empty() || self.watched.len() < self.layout.partitions as usize {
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
            state.advice = Some("end the transaction. kafka-transactions.sh find-hanging can find it".into());
        }
        if self.reported.as_ref() != Some(&state) {
            feed.queue(state.clone());
            self.reported = Some(state);
        }
    }

    /// The time since which the topic still holds every record that it got. `None` if that cannot be known.
    fn complete_since(&self, first_watched: Time) -> Option<Time> {
        if self.memory.first_look == 0 {
            return Some(first_watched);
        }
        let partitions = || self.watched.values().map(|watched_partition| &watched_partition.partition);
        let undated = partitions().filter_map(PartitionState::earliest).any(|died| !died.exact);
        if undated || self.layout.cleanup.is_some_and(|cleanup| cleanup.compacts) {
            return None;
        }
        let trimmed = partitions().filter(|partition| partition.bounds.offsets.start > 0);
        let since = trimmed.map(|partition| partition.earliest().map_or(first_watched, |died| died.at)).max();
        since.or_else(|| partitions().filter_map(PartitionState::earliest).map(|died| died.at).min())
    }
}
