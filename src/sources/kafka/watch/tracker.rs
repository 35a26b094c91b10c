//! Turns records and snapshots into facts, and decides which partition is read in which lane.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::lanes::{Lane, Lanes};
use super::partition::{Arrival, Partition};
use super::topic::{Memory, Slot, Topic};
use crate::model::{Outcome, Span, Time, clip};
use crate::sources::kafka::connection::{Part, unreadable};
use crate::sources::kafka::letter::{Context, Letter};
use crate::sources::kafka::native::Place;
use crate::sources::kafka::offsets::Offsets;
use crate::sources::kafka::record::Record;
use crate::sources::kafka::shared::{Shared, partition_key};
use crate::sources::kafka::snapshot::{Layout, Snapshot};
use crate::sources::{Feed, ReplayEnded, SourceConfig, SourceError};

/// A partition starts in the catch-up lane when it is this many offsets behind.
const START_LAG: i64 = 200;
/// A flood is moved out of the live lane when it is this many offsets behind.
const FLOOD_LAG: i64 = 20_000;
const KEEP_GONE: Span = Span::from_days(30);
/// A quiet source saves its horizon this seldom.
const SAVE_HORIZON: Span = Span::from_secs(30);
const MAX_REPLAY_ID_BYTES: usize = 128;

pub struct Tracker {
    source: Arc<SourceConfig>,
    shared: Arc<Shared>,
    feed: Feed,
    topics: HashMap<String, Topic>,
    first_delays: BTreeMap<String, Span>,
    /// Set until the first snapshot, if dlqd has not yet looked at this cluster with these filters.
    new_view: Option<String>,
    /// Every record that existed at this time has been read, but for topics with a problem.
    horizon: Time,
    saved_horizon: Time,
    /// What the horizon becomes when every partition reaches its goal.
    next_horizon: Option<Time>,
    failed_replays: HashSet<String>,
    revision: u64,
    news: bool,
}

impl Tracker {
    pub fn restore(
        source: Arc<SourceConfig>,
        shared: Arc<Shared>,
        feed: Feed,
        saved: &BTreeMap<String, String>,
    ) -> Result<Self, SourceError> {
        shared.lock().restore(saved)?;
        let filters = [&source.kafka.topics, &source.include, &source.exclude].map(ToString::to_string);
        let endpoint = source.endpoint()?;
        let view = feed.identity((&endpoint.hosts, &endpoint.username, filters)).0.to_string();
        let horizon = saved.get("horizon").and_then(|time| time.parse().ok()).unwrap_or_else(Time::now);
        Ok(Self {
            topics: Topic::restore_all(saved)?.into_iter().map(|topic| (topic.name.clone(), topic)).collect(),
            new_view: (saved.get("view") != Some(&view)).then_some(view),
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

    /// Whether there may be something to commit. Nothing is before the first snapshot.
    pub fn has_news(&self) -> bool {
        self.news || (self.revision != u64::MAX && self.revision != self.shared.lock().revision)
    }

    pub fn on_record(&mut self, record: &Record<'_>, now: Time) {
        let Some(topic) = self.topics.get_mut(&*record.topic) else { return };
        let Some(slot) = topic.slots.get_mut(&record.partition) else { return };
        if record.offset < slot.partition.next() {
            return;
        }
        let letter = Letter::read(record);
        let (arrival, died) =
            slot.partition.read(record.offset, letter.stamped(now), record.retained_from(now), self.horizon, now);
        slot.problem = None;
        slot.blocked = None;
        slot.contents = None;
        topic.memory.bare = letter.story.dialect.is_none();
        topic.changed = true;
        self.news = true;
        if arrival == Arrival::Counted {
            return;
        }
        if slot.partition.take_rewritten() {
            self.shared.lock().forget(&mut self.feed, &slot.partition.key, record.offset..i64::MAX);
        }
        let backlog = arrival == Arrival::Backlog;
        let identity = Some(self.feed.identity(letter.coordinates()));
        let context = Context { source: &self.source, first_delays: &self.first_delays, died, identity, backlog };
        letter.show(&context, |dead| {
            self.feed.died(dead);
            let Some(replay_id) = letter.replay_id().filter(|_| !backlog) else { return };
            let replay_id = clip(&replay_id, MAX_REPLAY_ID_BYTES);
            // A second publish of the failure is not a second outcome.
            if !self.shared.lock().has_failed(replay_id) && self.failed_replays.insert(replay_id.to_owned()) {
                let queue = dead.queue;
                let at = dead.at;
                let job_type = dead.job_type;
                let id = dead.id;
                let outcome = Outcome::Failed;
                let replay_id = Some(replay_id);
                self.feed.replay_ended(&ReplayEnded { queue, at, job_type, id, outcome, replay_id });
            }
        });
    }

    /// A partition's end, or an error in reading it.
    pub fn on_notice(&mut self, place: &Place, lanes: &mut Lanes) -> Result<(), SourceError> {
        let Some(topic) = self.topics.get_mut(&place.topic) else { return Ok(()) };
        let Some(slot) = topic.slots.get_mut(&place.partition) else { return Ok(()) };
        slot.contents = None;
        topic.changed = true;
        self.news = true;
        if place.code == Code::PartitionEOF {
            slot.problem = None;
            slot.partition.reached_end(place.offset);
            if slot.lane.replace(Lane::Live) != Some(Lane::Live) {
                lanes.start(Lane::Live, &place.topic, place.partition, slot.partition.next())?;
            }
            return Ok(());
        }
        lanes.stop(&place.topic, place.partition);
        slot.stop();
        // The next snapshot shows whether retention, deletion or a new topic is behind these.
        if !matches!(place.code, Code::AutoOffsetReset | Code::UnknownPartition | Code::UnknownTopicOrPartition) {
            let problem = unreadable(place).to_string();
            let known = topic.memory.unread_since.is_some() || topic.problem().is_some();
            if !known {
                tracing::error!("{problem}");
            }
            topic.slots.entry(place.partition).and_modify(|slot| slot.problem = Some(problem));
        }
        Ok(())
    }

    /// dlqd stood still. The next snapshot starts the lanes again, and what arrived meanwhile is then a gap.
    pub fn on_pause(&mut self, lanes: &mut Lanes) {
        lanes.clear();
        self.topics.values_mut().flat_map(|topic| topic.slots.values_mut()).for_each(Slot::stop);
    }

    pub fn on_recount(&mut self, (name, index): &Part, id: &str, range: Range<i64>, left: &Offsets) {
        let Some(topic) = self.topics.get_mut(name).filter(|topic| topic.memory.id == id) else { return };
        let Some(slot) = topic.slots.get_mut(index) else { return };
        let lost = slot.partition.drop_records(self.shared.lock().resolved(&slot.partition.key), left, range);
        if lost > 0 {
            self.feed.expired(name, lost);
        }
        slot.contents = None;
        topic.changed = true;
        self.news = true;
    }

    pub fn on_snapshot(&mut self, snapshot: &Snapshot, lanes: &mut Lanes) -> Result<(), SourceError> {
        let first_look = self.new_view.take().map(|view| self.feed.save("view", view)).is_some();
        let reshaped = |topic: &Topic| {
            let layout = snapshot.topics.get(&topic.name);
            topic.slots.values().any(|slot| slot.lane.is_some())
                && layout.is_none_or(|it| (&it.id, it.partitions) != (&topic.layout.id, topic.layout.partitions))
        };
        if self.topics.values().any(reshaped) {
            lanes.clear();
            for slot in self.topics.values_mut().flat_map(|topic| topic.slots.values_mut()) {
                slot.reopened = slot.lane.take().is_some();
            }
        }
        self.let_go(snapshot);
        for (name, layout) in &snapshot.topics {
            let mut topic = self.topics.remove(name).unwrap_or_else(|| {
                let first_look = if first_look { layout.partitions } else { 0 };
                Topic::new(name, Memory { id: layout.id.clone(), first_look, ..Memory::default() })
            });
            self.update(&mut topic, layout, snapshot, lanes)?;
            self.topics.insert(name.clone(), topic);
        }
        if self.next_horizon.is_none() {
            self.next_horizon = Some(snapshot.at);
            let slots = self.topics.values_mut().flat_map(|topic| topic.slots.values_mut());
            slots.for_each(|slot| slot.goal = slot.partition.bounds.offsets.end);
        }
        self.first_delays = snapshot.first_delays();
        self.news = true;
        Ok(())
    }

    /// Deals with the topics that were deleted or recreated.
    fn let_go(&mut self, snapshot: &Snapshot) {
        let is_over = |name: &String, topic: &mut Topic| match snapshot.topics.get(name) {
            Some(layout) => layout.id != topic.memory.id,
            None => topic.memory.gone_since.is_some_and(|since| snapshot.at - since > KEEP_GONE),
        };
        for (_, topic) in self.topics.extract_if(is_over) {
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

    fn update(
        &mut self,
        topic: &mut Topic,
        layout: &Layout,
        snapshot: &Snapshot,
        lanes: &mut Lanes,
    ) -> Result<(), SourceError> {
        let Topic { name, memory, slots, .. } = topic;
        memory.gone_since = None;
        memory.partitions = memory.partitions.max(layout.partitions);
        let since = memory.unread_since.unwrap_or(self.horizon);
        let mut expired = 0;
        let mut missed = 0;
        for (&index, bounds) in &layout.bounds {
            let slot = slots.entry(index).or_insert_with(|| {
                let backlog_until = if index < memory.first_look { Time::MAX } else { since };
                Slot::new(Partition::found(partition_key(name, &layout.id, index), bounds, backlog_until))
            });
            let partition = &mut slot.partition;
            let before = slot.lane;
            let reopened = mem::take(&mut slot.reopened);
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
            let may_start = before.is_none() && slot.stopped.is_none_or(|stopped| stopped < snapshot.began);
            if may_start && !reopened && partition.next() > bounds.offsets.end {
                expired += partition.rewind(shared.resolved(&partition.key));
                shared.forget(&mut self.feed, &partition.key, bounds.offsets.end..i64::MAX);
            }
            drop(shared);

            let stuck = partition.lag() > 0 && before == Some(Lane::Live);
            let unmoved = slot.blocked.filter(|&(offset, _)| offset == partition.next());
            slot.blocked = stuck.then(|| unmoved.unwrap_or((partition.next(), snapshot.at)));
            let flooded = stuck && unmoved.is_none() && partition.lag() > FLOOD_LAG;
            if may_start {
                partition.resume(since, snapshot.at);
            }
            if may_start || flooded || (before.is_some() && partition.next() != was_at) {
                let lane = if partition.lag() > START_LAG { Lane::CatchUp } else { Lane::Live };
                lanes.start(lane, name, index, partition.next())?;
                slot.lane = Some(lane);
            }
            if !had_bounds || slot.lane != before {
                slot.contents = None;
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

    /// Takes the batch, with the cursors and states that go with it.
    pub fn start_commit(&mut self) -> impl Future<Output = Result<(), SourceError>> + Send + use<> {
        let shared = self.shared.lock();
        let resolved_more = mem::replace(&mut self.revision, shared.revision) != shared.revision;
        let mut unread = BTreeSet::new();
        let mut reached = true;
        for topic in self.topics.values_mut() {
            if resolved_more {
                topic.changed = true;
                topic.slots.values_mut().for_each(|slot| slot.contents = None);
            }
            topic.flush(&mut self.feed, &shared, self.horizon);
            let is_short = topic.slots.values().any(|slot| slot.partition.next() < slot.goal);
            if topic.memory.unread_since.is_some() {
                unread.insert(topic.name.clone());
            } else {
                reached &= !is_short;
            }
        }
        drop(shared);
        self.horizon = self.next_horizon.take_if(|_| reached).unwrap_or(self.horizon);
        let moved = (self.horizon - self.saved_horizon).max(self.saved_horizon - self.horizon);
        if moved > Span::ZERO && (moved >= SAVE_HORIZON || self.feed.pending() > 0) {
            self.feed.save("horizon", self.horizon.to_string());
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
            failed.into_iter().for_each(|replay_id| shared.note_failed(replay_id));
            shared.horizon = horizon;
            shared.unread = unread;
            Ok(())
        }
    }
}
