//! The watcher's logic. It turns records and snapshots into facts for the ledger, and chooses which of the two
//! consumers (the lanes) reads each partition.
//!
//! It also keeps the horizon: the time up to which every dead letter has been read. A replay needs it to infer success.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::lanes::{Lane, Lanes};
use super::partition::{PartitionState, RecordArrival};
use super::statuses::OffsetStatuses;
use super::topic::{SavedTopic, WatchedPartition, WatchedTopic};
use crate::letters::LetterStatus;
use crate::model::{Outcome, Span, Time, clip};
use crate::sources::kafka::connection::{TopicPartition, unreadable};
use crate::sources::kafka::letter::{KafkaLetter, LetterContext};
use crate::sources::kafka::native::PartitionReport;
use crate::sources::kafka::offsets::OffsetSet;
use crate::sources::kafka::record::KafkaRecord;
use crate::sources::kafka::shared::{PlainText, SharedState, partition_key};
use crate::sources::kafka::snapshot::{ClusterSnapshot, TopicLayout};
use crate::sources::{Feed, ReplayEnded, SourceConfig, SourceError};

/// A partition starts in the catch-up lane when it is more offsets behind than this. Fewer are read in a moment.
const START_LAG: i64 = 200;
/// A live partition moves to the catch-up lane when it is more offsets behind than this, so that it does not delay the
/// others.
const FLOOD_LAG: i64 = 20_000;
/// How long the positions in a missing topic are kept. A lost permission looks like a deleted topic, and may be given
/// back.
const KEEP_GONE: Span = Span::from_days(30);
/// How often a quiet source saves its horizon. Saving more often would date records after a crash more closely.
const SAVE_HORIZON: Span = Span::from_secs(30);
/// The version of the rule that recognises dead letter topics by name. Raise it when the rule finds more topics, so
/// that what they hold is backlog and not a flood.
const NAME_RULE_VERSION: u32 = 2;
/// A replay id comes from a header, so its length must be limited. dlqd's own ids are far shorter.
const MAX_REPLAY_ID_BYTES: usize = 128;

pub struct TopicTracker {
    source: Arc<SourceConfig>,
    shared: Arc<SharedState>,
    feed: Feed,
    topics: HashMap<String, WatchedTopic>,
    /// The delay before the first retry, by the name of the original topic.
    first_delays: BTreeMap<String, Span>,
    /// A hash of the address and the filters, if dlqd has not used them before. What the first snapshot finds is then
    /// backlog.
    new_view: Option<String>,
    /// Every record that existed at this time has been read, except in topics that cannot be read.
    horizon: Time,
    saved_horizon: Time,
    /// The time of a snapshot. It becomes the horizon once every partition is read to the end that it had then.
    next_horizon: Option<Time>,
    /// The ids of the replays that became dead letters again since the last commit.
    failed_replays: HashSet<String>,
    /// The revision of the resolved offsets that the depths were counted with. It is `u64::MAX` until the first commit.
    revision: u64,
    /// True when something has happened since the last commit.
    news: bool,
}

impl TopicTracker {
    pub fn restore(
        source: Arc<SourceConfig>,
        shared: Arc<SharedState>,
        feed: Feed,
        saved: &BTreeMap<String, String>,
    ) -> Result<Self, SourceError> {
        shared.lock().restore(saved)?;
        let filters = [&source.kafka.topics, &source.include, &source.exclude].map(ToString::to_string);
        let endpoint = source.endpoint()?;
        let view = feed.identity((&endpoint.hosts, &endpoint.username, filters, NAME_RULE_VERSION)).0.to_string();
        let horizon = PlainText::read(saved, "horizon")?.and_then(|time| time.parse().ok()).unwrap_or_else(Time::now);
        Ok(Self {
            topics: WatchedTopic::restore_all(saved)?.into_iter().map(|topic| (topic.name.clone(), topic)).collect(),
            new_view: (PlainText::read(saved, "view")?.as_ref() != Some(&view)).then_some(view),
            first_delays: BTreeMap::new(),
            horizon,
            saved_horizon: Time::EPOCH,
            next_horizon: None,
            failed_replays: HashSet::default(),
            revision: u64::MAX,
            news: false,
            source,
            shared,
            feed,
        })
    }

    pub fn pending(&self) -> usize {
        self.feed.pending()
    }

    /// Whether there may be something to commit. There is nothing before the first snapshot.
    pub fn has_news(&self) -> bool {
        self.news || (self.revision != u64::MAX && self.revision != self.shared.lock().revision)
    }

    pub fn on_record(&mut self, record: &KafkaRecord<'_>, now: Time) {
        let Some(topic) = self.topics.get_mut(&*record.topic) else { return };
        let Some(watched_partition) = topic.watched.get_mut(&record.partition) else { return };
        if record.offset < watched_partition.partition.next() {
            return;
        }
        let letter = KafkaLetter::read(record, &topic.layout.format);
        let (arrival, died) = watched_partition.partition.read(
            record.offset,
            letter.stamped(now),
            record.retained_from(now),
            self.horizon,
            now,
        );
        watched_partition.problem = None;
        watched_partition.blocked = None;
        watched_partition.contents = None;
        topic.memory.format.observe(&letter.reading, now);
        topic.changed = true;
        self.news = true;
        if arrival == RecordArrival::Counted {
            return;
        }
        if watched_partition.partition.take_rewritten() {
            self.shared.lock().forget(&mut self.feed, &watched_partition.partition.key, record.offset..i64::MAX);
            OffsetStatuses::report_gone(&mut self.feed, &record.topic, record.partition, Some(record.offset..i64::MAX));
        }
        let backlog = arrival == RecordArrival::Backlog;
        let identity = Some(self.feed.identity(letter.coordinates()));
        let replay_id = if backlog { None } else { replay_of(&letter, died.at, &self.shared, &mut self.feed) };
        let context = LetterContext { source: &self.source, first_delays: &self.first_delays, died, identity, backlog };
        letter.with_dead_letter(&context, |dead| {
            self.feed.died(dead);
            if self.source.keep.is_empty() && self.feed.wants_field_names(dead.queue, dead.job_type) {
                self.feed.field_names(dead.queue, dead.job_type, letter.reading.payload_or_body());
            }
            // A second publish of the failure is not a second outcome.
            if let Some(replay_id) = &replay_id
                && !self.shared.lock().has_failed(replay_id)
                && self.failed_replays.insert(replay_id.clone())
            {
                self.feed.replay_ended(&ReplayEnded {
                    queue: dead.queue,
                    at: dead.at,
                    job_type: dead.job_type,
                    id: dead.id,
                    outcome: Outcome::Failed,
                    replay_id: Some(replay_id),
                });
            }
        });
    }

    /// Handles the end of a partition, or an error in reading it.
    pub fn on_notice(&mut self, place: &PartitionReport, lanes: &mut Lanes) -> Result<(), SourceError> {
        let Some(topic) = self.topics.get_mut(&place.topic) else { return Ok(()) };
        let Some(watched_partition) = topic.watched.get_mut(&place.partition) else { return Ok(()) };
        watched_partition.contents = None;
        topic.changed = true;
        self.news = true;
        if place.code == Code::PartitionEOF {
            watched_partition.problem = None;
            watched_partition.partition.reached_end(place.offset);
            if watched_partition.lane != Some(Lane::Live) {
                watched_partition.lane = Some(Lane::Live);
                lanes.start(Lane::Live, &place.topic, place.partition, watched_partition.partition.next())?;
            }
            return Ok(());
        }
        lanes.stop(&place.topic, place.partition);
        watched_partition.stop();
        // These three errors come from retention, or from a deleted or recreated topic. The next snapshot shows which.
        if !matches!(place.code, Code::AutoOffsetReset | Code::UnknownPartition | Code::UnknownTopicOrPartition) {
            let problem = unreadable(place).to_string();
            let known = topic.memory.unread_since.is_some() || topic.problem().is_some();
            if !known {
                tracing::error!("{problem}");
            }
            topic
                .watched
                .entry(place.partition)
                .and_modify(|watched_partition| watched_partition.problem = Some(problem));
        }
        Ok(())
    }

    /// Stops all reading after dlqd itself stood still. The next snapshot starts it again, and dates the waiting
    /// records.
    pub fn on_pause(&mut self, lanes: &mut Lanes) {
        lanes.clear();
        for watched_partition in self.topics.values_mut().flat_map(|topic| topic.watched.values_mut()) {
            watched_partition.stop();
        }
    }

    /// Drops the records in `range` that compaction has removed. `left` holds the others.
    pub fn on_recount(&mut self, (name, index): &TopicPartition, id: &str, range: Range<i64>, left: &OffsetSet) {
        let Some(topic) = self.topics.get_mut(name).filter(|topic| topic.memory.id == id) else { return };
        let Some(watched_partition) = topic.watched.get_mut(index) else { return };
        let compacted = watched_partition.partition.held().runs_except(left, range.clone());
        OffsetStatuses::report_gone(&mut self.feed, name, *index, compacted);
        let lost = watched_partition.partition.drop_records(
            self.shared.lock().resolved(&watched_partition.partition.key),
            left,
            range,
        );
        if lost > 0 {
            self.feed.expired(name, lost);
        }
        watched_partition.contents = None;
        topic.changed = true;
        self.news = true;
    }

    pub fn on_snapshot(&mut self, snapshot: &ClusterSnapshot, lanes: &mut Lanes) -> Result<(), SourceError> {
        let first_look = self.new_view.is_some();
        if let Some(view) = self.new_view.take() {
            self.feed.save_cursor("view", &PlainText(view));
        }
        // A topic that is being read has gone, or has a new id or number of partitions. Both consumers are replaced.
        let reshaped = |topic: &WatchedTopic| {
            let layout = snapshot.topics.get(&topic.name);
            topic.watched.values().any(|watched_partition| watched_partition.lane.is_some())
                && layout.is_none_or(|it| (&it.id, it.partitions) != (&topic.layout.id, topic.layout.partitions))
        };
        if self.topics.values().any(reshaped) {
            lanes.clear();
            for watched_partition in self.topics.values_mut().flat_map(|topic| topic.watched.values_mut()) {
                watched_partition.reopened = watched_partition.lane.is_some();
                watched_partition.lane = None;
            }
        }
        self.drop_missing_topics(snapshot);
        for (name, layout) in &snapshot.topics {
            let mut topic = self.topics.remove(name).unwrap_or_else(|| {
                let first_look = if first_look || layout.was_passed_over { layout.partitions } else { 0 };
                WatchedTopic::new(name, SavedTopic { id: layout.id.clone(), first_look, ..SavedTopic::default() })
            });
            self.update(&mut topic, layout, snapshot, lanes)?;
            self.topics.insert(name.clone(), topic);
        }
        if self.next_horizon.is_none() {
            self.next_horizon = Some(snapshot.at);
            for watched_partition in self.topics.values_mut().flat_map(|topic| topic.watched.values_mut()) {
                watched_partition.goal = watched_partition.partition.bounds.offsets.end;
            }
        }
        self.first_delays = snapshot.first_delays();
        self.news = true;
        Ok(())
    }

    /// Forgets the topics that were recreated, and reports those that were deleted.
    fn drop_missing_topics(&mut self, snapshot: &ClusterSnapshot) {
        let is_over = |name: &String, topic: &mut WatchedTopic| match snapshot.topics.get(name) {
            Some(layout) => layout.id != topic.memory.id,
            None => topic.memory.gone_since.is_some_and(|since| snapshot.at - since > KEEP_GONE),
        };
        for (_, topic) in self.topics.extract_if(is_over) {
            if snapshot.topics.contains_key(&topic.name) {
                self.feed.set_status_of_all(&topic.name, LetterStatus::Gone);
            }
            topic.erase(&mut self.feed, &mut self.shared.lock());
        }
        for topic in self.topics.values_mut().filter(|topic| !snapshot.topics.contains_key(&topic.name)) {
            if topic.memory.gone_since.is_none() {
                self.feed.queue_gone(&topic.name);
                topic.memory.unread_since.get_or_insert(self.horizon);
                topic.memory.gone_since = Some(snapshot.at);
                topic.changed = true;
            }
        }
    }

    /// Brings one topic up to date with a snapshot, and starts or moves the reading of its partitions.
    fn update(
        &mut self,
        topic: &mut WatchedTopic,
        layout: &TopicLayout,
        snapshot: &ClusterSnapshot,
        lanes: &mut Lanes,
    ) -> Result<(), SourceError> {
        let WatchedTopic { name, memory, watched, .. } = topic;
        memory.gone_since = None;
        memory.partitions = memory.partitions.max(layout.partitions);
        let since = memory.unread_since.unwrap_or(self.horizon);
        let mut expired = 0;
        let mut missed = 0;
        for (&index, bounds) in &layout.bounds {
            let watched_partition = watched.entry(index).or_insert_with(|| {
                let backlog_until = if index < memory.first_look { Time::MAX } else { since };
                WatchedPartition::new(PartitionState::found(
                    partition_key(name, &layout.id, index),
                    bounds,
                    backlog_until,
                ))
            });
            let partition = &mut watched_partition.partition;
            let before = watched_partition.lane;
            let reopened = mem::take(&mut watched_partition.reopened);
            let was_at = partition.next();
            let had_bounds = partition.bounds == *bounds;
            let mut shared = self.shared.lock();
            let (lost, skipped) = partition.trim(bounds, shared.resolved(&partition.key));
            expired += lost;
            missed += skipped;
            if !had_bounds {
                shared.forget(&mut self.feed, &partition.key, 0..bounds.offsets.start);
            }
            // Only a snapshot from after the last read can show that the log is shorter than it was.
            let may_start =
                before.is_none() && watched_partition.stopped.is_none_or(|stopped| stopped < snapshot.began);
            if may_start && !reopened && partition.next() > bounds.offsets.end {
                expired += partition.rewind(shared.resolved(&partition.key));
                shared.forget(&mut self.feed, &partition.key, bounds.offsets.end..i64::MAX);
                OffsetStatuses::report_gone(&mut self.feed, name, index, Some(bounds.offsets.end..i64::MAX));
                watched_partition.settled_until = None;
            }
            drop(shared);

            // If a live partition is behind and has not moved since the last snapshot, an open
            // transaction may be holding it up. Otherwise a large lag is a flood.
            let is_behind = partition.lag() > 0 && before == Some(Lane::Live);
            let unmoved = watched_partition.blocked.filter(|&(offset, _)| offset == partition.next());
            watched_partition.blocked = is_behind.then(|| unmoved.unwrap_or((partition.next(), snapshot.at)));
            let flooded = is_behind && unmoved.is_none() && partition.lag() > FLOOD_LAG;
            if may_start {
                partition.resume(since, snapshot.at);
            }
            if may_start || flooded || (before.is_some() && partition.next() != was_at) {
                let lane = if partition.lag() > START_LAG { Lane::CatchUp } else { Lane::Live };
                lanes.start(lane, name, index, partition.next())?;
                watched_partition.lane = Some(lane);
            }
            if !had_bounds || watched_partition.lane != before {
                watched_partition.contents = None;
            }
        }
        if expired > 0 {
            self.feed.expired(name, expired);
        }
        if missed > 0 {
            self.feed.missed(name, missed);
        }
        topic.layout = layout.clone();
        topic.changed = true;
        Ok(())
    }

    /// Adds the positions and the topics' states to the batch, and starts to commit it.
    pub fn start_commit(&mut self) -> impl Future<Output = Result<(), SourceError>> + Send + use<> {
        let shared = self.shared.lock();
        let resolved_more = self.revision != shared.revision;
        self.revision = shared.revision;
        let mut unread = BTreeSet::new();
        let mut reached = true;
        for topic in self.topics.values_mut() {
            if resolved_more {
                topic.changed = true;
                for watched_partition in topic.watched.values_mut() {
                    watched_partition.contents = None;
                }
            }
            topic.flush(&mut self.feed, &shared, self.horizon);
            let is_short = topic
                .watched
                .values()
                .any(|watched_partition| watched_partition.partition.next() < watched_partition.goal);
            if topic.memory.unread_since.is_some() {
                unread.insert(topic.name.clone());
            } else {
                reached &= !is_short;
            }
        }
        drop(shared);
        if reached && let Some(next) = self.next_horizon.take() {
            self.horizon = next;
        }
        let moved = (self.horizon - self.saved_horizon).max(self.saved_horizon - self.horizon);
        if moved > Span::ZERO && (moved >= SAVE_HORIZON || self.feed.pending() > 0) {
            self.feed.save_cursor("horizon", &PlainText(self.horizon.to_string()));
            self.saved_horizon = self.horizon;
        }
        self.news = false;
        let commit = self.feed.start_commit();
        let failed = mem::take(&mut self.failed_replays);
        let shared = self.shared.clone();
        let horizon = self.horizon;
        async move {
            commit.await?;
            let mut shared = shared.lock();
            for replay_id in failed {
                shared.note_failed(replay_id);
            }
            shared.horizon = horizon;
            shared.unread = unread;
            Ok(())
        }
    }
}

/// The id of the replay that a new dead letter came back from: the one in its header, or one that sent the same
/// message.
fn replay_of(letter: &KafkaLetter<'_>, died: Time, shared: &SharedState, feed: &mut Feed) -> Option<String> {
    let carried = letter.replay_id().map(|id| clip(&id, MAX_REPLAY_ID_BYTES).to_owned());
    let mut shared = shared.lock();
    if shared.awaited.is_empty() {
        return carried;
    }
    let message = feed.identity(letter.reading.fingerprint());
    shared.awaited.take(feed, message, carried.as_deref(), died).or(carried)
}
