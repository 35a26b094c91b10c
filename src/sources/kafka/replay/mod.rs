//! Replays the records of a dead letter topic by publishing copies of them.
//!
//! Kafka cannot delete single records. So the originals stay in their topic, and the ledger marks them as resolved.
//! `survey` reads the topic for a plan, `route` builds each copy, and `send` publishes a batch.
//! `groups` and `outcome` judge what became of it.

mod groups;
mod intents;
mod locator;
mod outcome;
mod publisher;
mod route;
mod send;
mod survey;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;

use self::groups::FollowedGroups;
use self::intents::SendIntents;
use self::locator::{CopyReceipt, RecordLocator};
use self::outcome::OutcomeJudge;
use self::publisher::CopyPublisher;
use super::connection::{ClusterClient, OffsetRanges};
use super::names;
use super::native::LogEnd;
use super::record::KafkaRecord;
use super::shared::{SharedState, partition_key};
use super::snapshot::{ClusterSnapshot, TopicLayout};
use super::thread::BlockingThread;
use crate::model::{Outcome, Time};
use crate::sources::{Delivery, Feed, Item, Pending, Replayer, Selector, SourceConfig, SourceError, Survey};

const GONE: &str = "it is no longer in the topic";
const RESOLVED: &str = "it was already replayed or dismissed";

/// The replayer of one dead letter topic.
pub struct TopicReplayer {
    source: Arc<SourceConfig>,
    shared: Arc<SharedState>,
    feed: Feed,
    queue: String,
    /// The topic that the user chose. Without one, each record goes to its origin.
    target: Option<String>,
    /// The connection. It is `None` after `close`.
    client: Option<ClusterClient>,
    /// The producer. The first send starts it, so that a plan needs none.
    publisher: Option<BlockingThread<CopyPublisher>>,
    intents: SendIntents,
    groups: FollowedGroups,
    judge: OutcomeJudge,
}

impl TopicReplayer {
    pub async fn open(
        source: &Arc<SourceConfig>,
        shared: &Arc<SharedState>,
        queue: &str,
        target: Option<&str>,
        feed: Feed,
    ) -> Result<Self, SourceError> {
        if target.is_some_and(|target| !names::is_legal(target) || target.starts_with("__")) {
            return Err(SourceError::Refused("the target is not a name that a user's topic can have".into()));
        }
        if target == Some(queue) {
            return Err(SourceError::Refused(format!("{queue} cannot be its own target: name the topic to replay to")));
        }
        let saved = feed.saved().await?;
        shared.lock().restore(&saved)?;
        Ok(Self {
            client: Some(ClusterClient::connect(source.kafka.consumer(&source.replay_endpoint()?)).await?),
            intents: SendIntents::restore(queue, &saved)?,
            judge: OutcomeJudge::new(source.kafka.settle),
            source: source.clone(),
            shared: shared.clone(),
            feed,
            queue: queue.to_owned(),
            target: target.map(str::to_owned),
            publisher: None,
            groups: FollowedGroups::default(),
        })
    }

    fn client(&self) -> Result<&ClusterClient, SourceError> {
        self.client.as_ref().ok_or(SourceError::Stopping)
    }

    async fn snapshot(&self) -> Result<(ClusterSnapshot, TopicLayout), SourceError> {
        let snapshot = self.client()?.snapshot(&self.source, &self.shared, Some(&self.queue), LogEnd::Stable).await?;
        snapshot.require_whole()?;
        let unknown =
            || SourceError::Refused(format!("{} is not a dead letter topic that this user can see", self.queue));
        let layout = snapshot.topics.get(&self.queue).cloned().ok_or_else(unknown)?;
        Ok((snapshot, layout))
    }

    /// Reads the record of each item. It is `None` where the topic no longer holds the very record that was planned.
    async fn fetch(
        &self,
        items: &[Item],
        layout: &TopicLayout,
    ) -> Result<Vec<Option<KafkaRecord<'static>>>, SourceError> {
        let locators: Vec<_> = items.iter().map(|item| RecordLocator::parse(&item.locator, &layout.id)).collect();
        let mut ranges = OffsetRanges::new();
        for &RecordLocator { partition, offset, .. } in locators.iter().flatten() {
            layout.cover(&mut ranges, &self.queue, partition, offset);
        }
        let reading = self.client()?.call(move |connection| {
            let positions: HashMap<_, _> = locators.into_iter().zip(0..).collect();
            let mut records = HashMap::new();
            connection.read(ranges, |record| {
                if let Some(&position) = positions.get(&Some(RecordLocator::of(&record))) {
                    records.insert(position, record.into_owned());
                }
                Ok(())
            })?;
            Ok(records)
        });
        let mut records = reading.await?;
        Ok((0..items.len()).map(|position| records.remove(&position)).collect())
    }

    /// Returns what `fetch` found for the item, if that dead letter is still to be dealt with.
    fn require_unresolved<T>(&self, item: &Item, fetched: Option<T>, layout: &TopicLayout) -> Result<T, Delivery> {
        let locator = RecordLocator::parse(&item.locator, &layout.id).ok_or_else(|| skipped(GONE))?;
        if self.shared.lock().resolved(&self.key(layout, locator.partition)).contains(locator.offset) {
            return Err(skipped(RESOLVED));
        }
        let fetched = fetched.ok_or_else(|| skipped(GONE))?;
        if layout.bounds.get(&locator.partition).is_some_and(|bounds| locator.offset < bounds.passed) {
            return Err(skipped("a replay group has taken it"));
        }
        Ok(fetched)
    }

    fn key(&self, layout: &TopicLayout, partition: i32) -> String {
        partition_key(&self.queue, &layout.id, partition)
    }

    /// Marks the items that are done as resolved, and commits that.
    async fn resolve(
        &mut self,
        items: &[Item],
        deliveries: &[Delivery],
        layout: &TopicLayout,
    ) -> Result<(), SourceError> {
        let done = items.iter().zip(deliveries).filter(|(_, delivery)| matches!(delivery, Delivery::Done { .. }));
        let locators = done.filter_map(|(item, _)| RecordLocator::parse(&item.locator, &layout.id));
        let records: Vec<_> = locators.map(|it| (self.key(layout, it.partition), it.offset)).collect();
        self.shared.resolve(&mut self.feed, &records).await
    }
}

fn skipped(reason: &str) -> Delivery {
    Delivery::Skipped { reason: reason.into() }
}

fn left(reason: &str) -> Delivery {
    Delivery::Left { reason: reason.into() }
}

#[async_trait]
impl Replayer for TopicReplayer {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        self.offer_candidates(selector).await
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        self.send_batch(items).await
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        let client = self.client.as_ref().ok_or(SourceError::Stopping)?;
        let receipts: Vec<_> = pending.iter().map(|it| CopyReceipt::parse(&it.receipt)).collect();
        let mut offsets = BTreeMap::new();
        for audience in receipts.iter().flatten().map(|receipt| &receipt.audience).collect::<BTreeSet<_>>() {
            offsets.insert(audience, self.groups.progress(client, &self.feed, audience).await?);
        }
        let now = Time::now();
        let mut outcomes = Vec::new();
        let mut ended = HashSet::new();
        for (pending, receipt) in pending.iter().zip(&receipts) {
            let shared = self.shared.lock();
            let seen_until = if shared.unread.contains(&self.queue) { Time::EPOCH } else { shared.horizon };
            let outcome = match receipt {
                // The watcher reports a failure itself.
                _ if shared.has_failed(&pending.replay_id) => None,
                None => Some(Outcome::Unknown),
                Some(receipt) => {
                    let consumed = offsets[&receipt.audience].consumed(receipt);
                    self.judge.judge(pending, receipt.chain, consumed, seen_until, now)
                }
            };
            if outcome.is_some() {
                ended.insert(pending.replay_id.as_str());
            }
            outcomes.push(outcome);
        }
        self.shared.lock().awaited.remove(&mut self.feed, &ended, now);
        self.feed.commit().await?;
        Ok(outcomes)
    }

    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError> {
        let client = self.client.as_ref().ok_or(SourceError::Stopping)?;
        self.groups.lag(client, target).await
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let (_, layout) = self.snapshot().await?;
        // An offset alone does not prove that it is the planned record: a broker that lost data gives offsets out
        // again.
        let records = self.fetch(items, &layout).await?;
        let dismiss = |(item, record): (&Item, _)| match self.require_unresolved(item, record, &layout) {
            Err(delivery) if !(item.resent && delivery == skipped(RESOLVED)) => delivery,
            _ => Delivery::Done { receipt: String::new() },
        };
        let deliveries: Vec<_> = items.iter().zip(records).map(dismiss).collect();
        self.resolve(items, &deliveries, &layout).await?;
        Ok(deliveries)
    }

    async fn close(&mut self) {
        if let Some(publisher) = self.publisher.take() {
            publisher.close().await;
        }
        if let Some(client) = self.client.take() {
            client.close().await;
        }
    }
}
