//! The dead letter topics of a cluster at one moment, without their records.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::connection::{Client, Connection, Listing, MissingSettings, Part, Ranges};
use super::names;
use super::native::{End, Settings};
use crate::model::{Span, Time};
use crate::sources::{SourceConfig, SourceError};

pub struct Snapshot {
    /// From before the first question, so every record that existed then is within the bounds.
    pub at: Time,
    pub began: Instant,
    pub listing: Listing,
    pub topics: BTreeMap<String, Layout>,
}

#[derive(Clone, Default)]
pub struct Layout {
    /// Changes when the topic is recreated.
    pub id: String,
    pub partitions: i32,
    /// Lacks a partition that has no leader.
    pub bounds: BTreeMap<i32, Bounds>,
    /// `None` when the topic's settings are not known.
    pub cleanup: Option<Cleanup>,
    /// Why `cleanup` is `None`, if it is.
    pub missing_settings: MissingSettings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bounds {
    pub offsets: Range<i64>,
    /// The furthest that a replay group has committed.
    pub passed: i64,
}

impl Bounds {
    /// The first offset that is retained and that no replay group has passed.
    pub fn floor(&self) -> i64 {
        self.offsets.start.max(self.passed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cleanup {
    pub compacts: bool,
    /// `None` when age deletes nothing.
    pub retention: Option<Span>,
}

impl Cleanup {
    pub const KEYS: [&str; 2] = ["cleanup.policy", "retention.ms"];

    /// Whether the settings say enough. A missing one must not be taken to mean that nothing is deleted.
    pub fn is_known(settings: &Settings) -> bool {
        Self::KEYS.iter().all(|&key| settings.contains_key(key))
    }

    pub fn of(settings: &Settings) -> Self {
        let does = |action| settings.get("cleanup.policy").is_some_and(|policy| policy.contains(action));
        let millis = settings.get("retention.ms").and_then(|millis| millis.parse().ok());
        let retention = millis.filter(|millis| (0..i64::MAX).contains(millis) && does("delete"));
        Self { compacts: does("compact"), retention: retention.map(Span::from_millis) }
    }
}

impl Client {
    /// Of every watched topic, or of `only` that one.
    pub async fn snapshot(
        &self,
        source: &Arc<SourceConfig>,
        only: Option<&str>,
        end: End,
    ) -> Result<Snapshot, SourceError> {
        let source = source.clone();
        let only = only.map(str::to_owned);
        self.call(move |connection| Snapshot::take(connection, &source, only.as_deref(), end)).await
    }
}

impl Snapshot {
    fn take(connection: &Connection, source: &SourceConfig, only: Option<&str>, end: End) -> Result<Self, SourceError> {
        let at = Time::now();
        let began = Instant::now();
        let listing = connection.listing()?;
        let wanted = |name: &&str| only.is_none_or(|only| only == *name) && names::is_watched(source, name);
        let names: Vec<_> = listing.topics.keys().map(String::as_str).filter(wanted).collect();
        let parts: Vec<Part> = names.iter().flat_map(|name| listing.parts(name)).collect();
        let details = connection.describe(&listing, &names, end, &Cleanup::KEYS)?;
        let replay_groups = connection.committed(&source.kafka.replay_groups, &parts)?;

        let mut topics = BTreeMap::new();
        for (name, id) in details.ids {
            let Some(shape) = listing.topics.get(&name) else { continue };
            let mut layout = Layout { id, partitions: shape.partitions, ..Layout::default() };
            for part in listing.parts(&name) {
                let Some(offsets) = details.offsets.get(&part).cloned() else { continue };
                let passed = replay_groups.iter().filter_map(|group| group.get(&part).copied()).max().unwrap_or(0);
                layout.bounds.insert(part.1, Bounds { offsets, passed });
            }
            match details.settings.get(&name) {
                Some(Ok(settings)) if Cleanup::is_known(settings) => layout.cleanup = Some(Cleanup::of(settings)),
                Some(Err(reason)) => layout.missing_settings = *reason,
                _ => {}
            }
            topics.insert(name, layout);
        }
        Ok(Self { at, began, listing, topics })
    }

    /// The offsets that `pick` chooses in each partition.
    pub fn ranges(&self, pick: impl Fn(&Layout, &Bounds) -> Range<i64>) -> Ranges {
        let mut ranges = Ranges::new();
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

    /// Spring names a retry topic after its delay, unless it numbers them from 0. By original topic.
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

impl Layout {
    pub fn is_whole(&self) -> bool {
        self.partitions > 0 && self.bounds.len() >= self.partitions as usize
    }
}
