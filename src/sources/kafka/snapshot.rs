//! The dead letter topics of a cluster at one moment: their partitions, offsets and retention, but not their records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::connection::{
    ClusterClient, ClusterConnection, ClusterListing, MissingSettings, OffsetRanges, TopicPartition,
};
use super::discovery::Confirmed;
use super::names;
use super::native::{ConfigEntries, LogEnd};
use super::shared::SharedState;
use crate::model::{Span, Time};
use crate::sources::format::Format;
use crate::sources::format::queue_names::NameVerdict;
use crate::sources::{SourceConfig, SourceError};

pub struct ClusterSnapshot {
    /// The time just before the first request. Every record that existed then is within the bounds.
    pub at: Time,
    /// The same moment on the monotonic clock.
    pub began: Instant,
    /// Every topic of the cluster.
    pub listing: ClusterListing,
    /// The dead letter topics.
    pub topics: BTreeMap<String, TopicLayout>,
    /// The topics whose names could be those of dead letter topics, but whose records do not show it.
    pub candidates: BTreeSet<String>,
}

/// One dead letter topic.
#[derive(Clone, Default)]
pub struct TopicLayout {
    /// The topic's id, which changes when the topic is recreated.
    pub id: String,
    pub partitions: i32,
    /// The offsets of each partition. A partition that has no leader is left out.
    pub bounds: BTreeMap<i32, PartitionBounds>,
    /// `None` when the topic's settings are not known.
    pub cleanup: Option<CleanupPolicy>,
    /// Why `cleanup` is `None`, if it is.
    pub missing_settings: MissingSettings,
    /// How its records are read.
    pub format: Format,
    /// True when dlqd saw records in it earlier, but did not yet take it for a dead letter topic.
    pub was_passed_over: bool,
}

/// The offsets of one partition.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartitionBounds {
    /// From the first record that is retained to the end.
    pub offsets: Range<i64>,
    /// The highest offset that one of the user's replay groups has committed.
    pub passed: i64,
}

impl PartitionBounds {
    /// The last `count` offsets, or all if there are fewer.
    pub fn latest(&self, count: i64) -> Range<i64> {
        self.offsets.start.max(self.offsets.end - count)..self.offsets.end
    }

    /// The first offset that is retained and that no replay group has passed.
    pub fn floor(&self) -> i64 {
        self.offsets.start.max(self.passed)
    }
}

/// How the broker deletes the records of a topic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CleanupPolicy {
    pub compacts: bool,
    /// How long a record is kept. `None` when age deletes nothing.
    pub retention: Option<Span>,
}

impl CleanupPolicy {
    pub const KEYS: [&str; 2] = ["cleanup.policy", "retention.ms"];

    /// Whether the settings say enough. A missing one must not be taken to mean that nothing is deleted.
    pub fn is_known(settings: &ConfigEntries) -> bool {
        Self::KEYS.iter().all(|&key| settings.contains_key(key))
    }

    pub fn of(settings: &ConfigEntries) -> Self {
        let does = |action| settings.get("cleanup.policy").is_some_and(|policy| policy.contains(action));
        let millis = settings.get("retention.ms").and_then(|millis| millis.parse().ok());
        let retention = millis.filter(|millis| (0..i64::MAX).contains(millis) && does("delete"));
        Self { compacts: does("compact"), retention: retention.map(Span::from_millis) }
    }
}

impl ClusterClient {
    /// Takes a snapshot of every watched topic, or only of the topic `only`.
    pub async fn snapshot(
        &self,
        source: &Arc<SourceConfig>,
        shared: &Arc<SharedState>,
        only: Option<&str>,
        end: LogEnd,
    ) -> Result<ClusterSnapshot, SourceError> {
        let source = source.clone();
        let shared = shared.clone();
        let only = only.map(str::to_owned);
        self.call(move |connection| ClusterSnapshot::take(connection, &source, &shared, only.as_deref(), end)).await
    }
}

impl ClusterSnapshot {
    fn take(
        connection: &mut ClusterConnection,
        source: &SourceConfig,
        shared: &SharedState,
        only: Option<&str>,
        end: LogEnd,
    ) -> Result<Self, SourceError> {
        let at = Time::now();
        let began = Instant::now();
        let listing = connection.listing()?;
        let wanted =
            |name: &&str| only.is_none_or(|only| only == *name) && names::judge(source, name) != NameVerdict::Ordinary;
        let names: Vec<_> = listing.topics.keys().map(String::as_str).filter(wanted).collect();
        let topic_partitions: Vec<TopicPartition> =
            names.iter().flat_map(|name| listing.topic_partitions(name)).collect();
        let details = connection.describe(&listing, &names, end, &CleanupPolicy::KEYS)?;
        let replay_groups = connection.committed(&source.kafka.replay_groups, &topic_partitions)?;

        let mut topics = BTreeMap::new();
        for (name, id) in details.ids {
            let Some(shape) = listing.topics.get(&name) else { continue };
            let format = Format::of_queue(source, &name);
            let mut layout = TopicLayout { id, partitions: shape.partitions, format, ..TopicLayout::default() };
            for topic_partition in listing.topic_partitions(&name) {
                let Some(offsets) = details.offsets.get(&topic_partition).cloned() else { continue };
                let passed =
                    replay_groups.iter().filter_map(|group| group.get(&topic_partition).copied()).max().unwrap_or(0);
                layout.bounds.insert(topic_partition.1, PartitionBounds { offsets, passed });
            }
            match details.settings.get(&name) {
                Some(Ok(settings)) if CleanupPolicy::is_known(settings) => {
                    layout.cleanup = Some(CleanupPolicy::of(settings))
                }
                Some(Err(reason)) => layout.missing_settings = *reason,
                _ => {}
            }
            topics.insert(name, layout);
        }
        let mut doubtful: BTreeMap<_, _> = topics.extract_if(.., |name, _| !names::is_watched(source, name)).collect();
        for (name, when) in shared.doubtful.confirm(connection, &doubtful) {
            if let Some(layout) = doubtful.remove(&name) {
                topics.insert(name, TopicLayout { was_passed_over: when == Confirmed::Later, ..layout });
            }
        }
        Ok(Self { at, began, listing, topics, candidates: doubtful.into_keys().collect() })
    }

    /// The offsets that `pick` chooses in each partition.
    pub fn ranges(&self, pick: impl Fn(&TopicLayout, &PartitionBounds) -> Range<i64>) -> OffsetRanges {
        let mut ranges = OffsetRanges::new();
        for (name, layout) in &self.topics {
            ranges.extend(layout.bounds.iter().map(|(&index, bounds)| ((name.clone(), index), pick(layout, bounds))));
        }
        ranges
    }

    /// Fails if a partition cannot be read now, since a count without it would be wrong.
    pub fn require_whole(&self) -> Result<(), SourceError> {
        match self.topics.iter().find(|(_, layout)| !layout.is_whole()) {
            Some((name, _)) => Err(SourceError::Unavailable(format!("a partition of {name} has no leader"))),
            None => Ok(()),
        }
    }

    /// The delay before the first retry, for each topic that has Spring's retry topics.
    ///
    /// Spring names a retry topic after its delay, unless it numbers the retry topics from 0.
    pub fn first_delays(&self) -> BTreeMap<String, Span> {
        let mut delays = BTreeMap::<String, Span>::new();
        for (origin, number) in self.listing.topics.keys().filter_map(|name| names::retry(name)) {
            let delay = Span::from_millis(number.unwrap_or(0));
            delays.entry(origin.to_owned()).and_modify(|least| *least = delay.min(*least)).or_insert(delay);
        }
        delays.retain(|_, delay| *delay > Span::ZERO);
        delays
    }
}

impl TopicLayout {
    /// Whether the offsets of every partition are known.
    pub fn is_whole(&self) -> bool {
        self.partitions > 0 && self.bounds.len() >= self.partitions as usize
    }
}
