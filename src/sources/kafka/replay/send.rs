//! Publishes a batch so that a crash neither loses nor doubles a record.
//!
//! The order is: save where the targets end, publish, save the records as resolved. When a batch
//! comes again, the targets are read from the saved ends, and a replay id that is found there is not sent twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::publisher::Publisher;
use super::tokens::{Audience, Locator, Receipt};
use super::{GONE, RESOLVED, TopicReplayer, skipped};
use crate::model::{Span, Time};
use crate::sources::kafka::connection::{Listing, Part, Ranges};
use crate::sources::kafka::dialect::{REPLAY_COUNT, REPLAY_ID};
use crate::sources::kafka::letter::Letter;
use crate::sources::kafka::native::End;
use crate::sources::kafka::record::{Header, Record};
use crate::sources::kafka::shared::under;
use crate::sources::kafka::snapshot::Layout;
use crate::sources::kafka::worker::Worker;
use crate::sources::{Delivery, Feed, Item, SourceError};

/// The last intent of a run stays behind, since only the run knows that it was the last.
const KEEP_INTENT: Span = Span::from_days(30);

#[derive(Serialize, Deserialize)]
struct Intent {
    at: Time,
    replay_ids: BTreeSet<String>,
    ends: Vec<(Part, i64)>,
}

/// The saved intents for one dead letter topic.
pub struct Intents {
    prefix: String,
    saved: BTreeMap<String, Intent>,
    /// The run has recorded this one's batch if it sends another.
    previous: Option<String>,
}

impl Intents {
    pub fn restore(queue: &str, saved: &BTreeMap<String, String>) -> Self {
        let prefix = format!("sending/{queue}/");
        let parse = |(key, intent): (&str, &str)| Some((key.to_owned(), serde_json::from_str(intent).ok()?));
        Self { saved: under(saved, &prefix).filter_map(parse).collect(), prefix, previous: None }
    }

    /// From where to look for copies of the items.
    fn ends(&self, items: &[Item]) -> BTreeMap<Part, i64> {
        let concerns = |intent: &&Intent| items.iter().any(|it| it.resent && intent.replay_ids.contains(&it.replay_id));
        let mut ends = BTreeMap::new();
        for (part, end) in self.saved.values().filter(concerns).flat_map(|intent| &intent.ends) {
            ends.entry(part.clone()).and_modify(|least| *least = *end.min(least)).or_insert(*end);
        }
        ends
    }

    fn save(&mut self, feed: &mut Feed, intent: Intent) {
        let key = intent.replay_ids.first().cloned().unwrap_or_default();
        let previous = self.previous.replace(key.clone());
        let is_over = |key: &String, old: &mut Intent| {
            Some(key) == previous.as_ref()
                || old.replay_ids.is_subset(&intent.replay_ids)
                || intent.at - old.at > KEEP_INTENT
        };
        for (over, _) in self.saved.extract_if(.., is_over).filter(|(over, _)| *over != key) {
            feed.forget(format!("{}{over}", self.prefix));
        }
        feed.save(format!("{}{key}", self.prefix), serde_json::to_string(&intent).unwrap_or_default());
        self.saved.insert(key, intent);
    }
}

impl TopicReplayer {
    pub(super) async fn send_once(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let (snapshot, layout) = self.snapshot().await?;
        let mut ends = self.intents.ends(items);
        let landed = self.find_copies(items, &ends, &snapshot.listing).await?;
        let originals = self.fetch(items, &layout).await?;

        let mut deliveries = Vec::new();
        let mut copies = Vec::new();
        let mut receipts = Vec::new();
        for item in items {
            let original = Locator::parse(&item.locator, &layout.id).and_then(|locator| originals.get(&locator));
            let letter = original.map(Letter::read);
            let copy = self
                .locate(item, &layout)
                .and_then(|_| self.copy(item, letter.as_ref().ok_or(GONE)?, &snapshot.listing));
            deliveries.push(match (landed.get(&item.replay_id), copy) {
                (Some(((topic, partition), offset)), _) => {
                    let receipt = self.receipt(topic, letter.as_ref());
                    Delivery::Done { receipt: Receipt { partition: *partition, offset: *offset, ..receipt }.text() }
                }
                // It was sent, but the copy cannot be seen. Its outcome will be unknown.
                (None, Err(RESOLVED)) if item.resent && !ends.is_empty() => Delivery::Done { receipt: String::new() },
                (None, Err(reason)) => skipped(reason),
                (None, Ok(copy)) => {
                    receipts.push((deliveries.len(), self.receipt(&copy.topic, letter.as_ref())));
                    copies.push(copy);
                    skipped(GONE)
                }
            });
        }

        if !copies.is_empty() {
            let targets: BTreeSet<_> = copies.iter().map(|copy| &copy.topic).collect();
            let parts: Vec<_> = targets.into_iter().flat_map(|topic| snapshot.listing.parts(topic)).collect();
            for (part, range) in self.client()?.call(move |connection| connection.bounds(&parts, End::Stable)).await? {
                ends.entry(part).or_insert(range.end);
            }
            let replay_ids = items.iter().map(|item| item.replay_id.clone()).collect();
            self.intents.save(&mut self.feed, Intent { at: Time::now(), replay_ids, ends: ends.into_iter().collect() });
            self.feed.commit().await?;

            let landings = self.publisher().await?.call(move |publisher| publisher.publish(&copies)).await?;
            for ((index, receipt), landing) in receipts.into_iter().zip(landings) {
                let done =
                    |(partition, offset)| Delivery::Done { receipt: Receipt { partition, offset, ..receipt }.text() };
                deliveries[index] = landing.map_or_else(skipped, done);
            }
        }
        self.resolve(items, &deliveries, &layout).await?;
        Ok(deliveries)
    }

    async fn publisher(&mut self) -> Result<&Worker<Publisher>, SourceError> {
        let publisher = match self.publisher.take() {
            Some(publisher) => publisher,
            None => {
                let config = self.source.kafka.producer(&self.source.replay_endpoint()?);
                Worker::start(move |cancel| Publisher::new(&config, cancel)).await?
            }
        };
        Ok(self.publisher.insert(publisher))
    }

    /// Where an earlier send put the items, by replay id.
    async fn find_copies(
        &self,
        items: &[Item],
        ends: &BTreeMap<Part, i64>,
        listing: &Listing,
    ) -> Result<HashMap<String, (Part, i64)>, SourceError> {
        if ends.is_empty() {
            return Ok(HashMap::new());
        }
        let (ends, ids): (_, BTreeSet<_>) = (ends.clone(), items.iter().map(|item| item.replay_id.clone()).collect());
        let parts: Vec<_> = ends.keys().filter(|(topic, _)| listing.topics.contains_key(topic)).cloned().collect();
        let found = self.client()?.call(move |connection| {
            let mut ranges = connection.bounds(&parts, End::Stable)?;
            let mut found = HashMap::new();
            ranges.iter_mut().for_each(|(part, range)| range.start = range.start.max(ends[part]));
            connection.read(ranges, |record| {
                let id = record.header(REPLAY_ID).filter(|id| ids.contains(&**id));
                found.extend(
                    id.map(|id| (id.into_owned(), ((record.topic.to_string(), record.partition), record.offset))),
                );
                Ok(())
            })?;
            Ok(found)
        });
        found.await.or_else(|error| match error {
            SourceError::Denied(reason) => {
                tracing::warn!("{} records of an interrupted replay may arrive twice: {reason}", items.len());
                Ok(HashMap::new())
            }
            other => Err(other),
        })
    }

    async fn fetch(&self, items: &[Item], layout: &Layout) -> Result<HashMap<Locator, Record<'static>>, SourceError> {
        let wanted: foldhash::HashSet<_> =
            items.iter().filter_map(|it| Locator::parse(&it.locator, &layout.id)).collect();
        let mut ranges = Ranges::new();
        let is_there =
            |it: &&Locator| layout.bounds.get(&it.partition).is_some_and(|at| at.offsets.contains(&it.offset));
        for &Locator { partition, offset, .. } in wanted.iter().filter(is_there) {
            let range = ranges.entry((self.queue.clone(), partition)).or_insert(offset..offset);
            *range = range.start.min(offset)..range.end.max(offset + 1);
        }
        let found = self.client()?.call(move |connection| {
            let mut found = HashMap::new();
            connection.read(ranges, |record| {
                found.extend(wanted.get(&Locator::of(&record)).map(|&locator| (locator, record.into_owned())));
                Ok(())
            })?;
            Ok(found)
        });
        found.await
    }

    /// The record as it was before it failed, addressed to its target.
    fn copy(&self, item: &Item, letter: &Letter<'_>, listing: &Listing) -> Result<Record<'static>, &'static str> {
        let Letter { record, story } = letter;
        let topic = self.route(letter, listing)?;
        let partitions = listing.topics.get(topic).map_or(0, |shape| shape.partitions);
        let partition = story.partition.filter(|&partition| story.topic == Some(topic) && partition < partitions);
        let mut copy = Record { topic: topic.into(), partition: partition.unwrap_or(-1), ..(*record).clone() };
        copy.headers.retain(|header| !story.owns(header));
        copy.headers.push(Header::new(REPLAY_ID, &*item.replay_id));
        copy.headers.push(Header::new(REPLAY_COUNT, letter.replays().saturating_add(1).to_string()));
        Ok(copy.into_owned())
    }

    /// Lacks the partition and the offset.
    fn receipt(&self, topic: &str, letter: Option<&Letter<'_>>) -> Receipt {
        let story = letter.map(|letter| &letter.story);
        let group = story.and_then(|story| story.group.as_deref()).map(|name| self.feed.identity(name).0);
        let audience =
            Audience { topic: topic.to_owned(), group, is_origin: story.and_then(|it| it.topic) == Some(topic) };
        Receipt { audience, partition: 0, offset: 0, chain: letter.map_or(Span::ZERO, Letter::retry_chain) }
    }
}
