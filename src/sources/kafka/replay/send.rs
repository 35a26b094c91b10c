//! Publishes a batch of replays so that a crash neither loses nor doubles a record.
//!
//! The order is: save where the targets end, publish, then save the receipts and mark the records as resolved.
//! When a batch comes again, the targets are read from the saved ends. A replay id that is found there is not sent
//! twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::intents::SendIntent;
use super::locator::{CopyAudience, CopyReceipt};
use super::publisher::CopyPublisher;
use super::{TopicReplayer, left};
use crate::model::{Identity, Span, Time};
use crate::sources::kafka::connection::{ClusterListing, TopicPartition};
use crate::sources::kafka::letter::{KafkaLetter, REPLAY_ID};
use crate::sources::kafka::native::LogEnd;
use crate::sources::kafka::record::KafkaRecord;
use crate::sources::kafka::thread::BlockingThread;
use crate::sources::{Delivery, Item, SourceError};

/// What the target topics show of an earlier attempt to send a batch.
enum EarlierCopies {
    /// Where each copy is, by replay id.
    Found(HashMap<String, (TopicPartition, i64)>),
    /// The replay user may not read the targets.
    Unreadable,
}

/// A copy that is ready to be published.
struct OutgoingCopy {
    /// The position of its item in the batch.
    index: usize,
    record: KafkaRecord<'static>,
    /// The partition and offset are filled in when the broker confirms the copy.
    receipt: CopyReceipt,
    /// A keyed hash of the message, if its consumer may drop the replay id when it fails again.
    fingerprint: Option<Identity>,
}

impl TopicReplayer {
    pub(super) async fn send_batch(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let (snapshot, layout) = self.snapshot().await?;
        let listing = &snapshot.listing;
        let mut ends = self.intents.ends(items);
        let earlier = self.find_copies(items, &ends, listing).await?;
        let originals = self.fetch(items, &layout).await?;

        let mut deliveries = Vec::new();
        let mut outgoing = Vec::new();
        for (index, (item, original)) in items.iter().zip(&originals).enumerate() {
            let letter = original.as_ref().map(|record| KafkaLetter::read(record, &layout.format));
            if let Some(receipt) = self.earlier_receipt(item, letter.as_ref(), &earlier) {
                deliveries.push(Delivery::Done { receipt });
                continue;
            }
            let copy = self.require_unresolved(item, letter.as_ref(), &layout).and_then(|letter| {
                let record = self.copy(item, letter, listing).map_err(left)?;
                let keeps_headers = letter.reading.framework.is_some_and(|framework| framework.is_certain());
                let fingerprint = (!keeps_headers).then(|| self.feed.identity(letter.reading.fingerprint()));
                Ok(OutgoingCopy { index, fingerprint, receipt: self.receipt(&record.topic, Some(letter)), record })
            });
            deliveries.push(match copy {
                Ok(copy) => {
                    outgoing.push(copy);
                    // The broker's answer replaces this.
                    Delivery::Unconfirmed
                }
                Err(Delivery::Skipped { .. }) if matches!(earlier, EarlierCopies::Unreadable) => Delivery::Unconfirmed,
                Err(delivery) => delivery,
            });
        }

        if !outgoing.is_empty() {
            for (topic_partition, end) in self.target_ends(&outgoing, listing).await? {
                ends.entry(topic_partition).or_insert(end);
            }
            for copy in &outgoing {
                if let Some(message) = copy.fingerprint {
                    self.shared.lock().awaited.add(&mut self.feed, message, &items[copy.index].replay_id, Time::now());
                }
            }
            self.intents.save(&mut self.feed, intent(items, &deliveries, &ends));
            self.feed.commit_durably().await?;
            self.publish(outgoing, &mut deliveries).await?;
        }
        self.intents.save(&mut self.feed, intent(items, &deliveries, &ends));
        self.resolve(items, &deliveries, &layout).await?;
        Ok(deliveries)
    }

    /// The item's receipt, if an earlier attempt is known to have published it.
    fn earlier_receipt(
        &self,
        item: &Item,
        letter: Option<&KafkaLetter<'_>>,
        earlier: &EarlierCopies,
    ) -> Option<String> {
        if let Some(receipt) = self.intents.receipt(item) {
            return Some(receipt.clone());
        }
        let EarlierCopies::Found(copies) = earlier else { return None };
        let ((topic, partition), offset) = copies.get(&item.replay_id)?;
        Some(CopyReceipt { partition: *partition, offset: *offset, ..self.receipt(topic, letter) }.text())
    }

    /// Where each partition of the copies' topics ends now.
    async fn target_ends(
        &self,
        copies: &[OutgoingCopy],
        listing: &ClusterListing,
    ) -> Result<Vec<(TopicPartition, i64)>, SourceError> {
        let topics: BTreeSet<_> = copies.iter().map(|copy| &copy.record.topic).collect();
        let topic_partitions: Vec<_> = topics.into_iter().flat_map(|topic| listing.topic_partitions(topic)).collect();
        let bounds =
            self.client()?.call(move |connection| connection.bounds(&topic_partitions, LogEnd::Stable)).await?;
        Ok(bounds.into_iter().map(|(topic_partition, offsets)| (topic_partition, offsets.end)).collect())
    }

    /// Publishes the copies, and writes the broker's answer for each to `deliveries`.
    async fn publish(&mut self, copies: Vec<OutgoingCopy>, deliveries: &mut [Delivery]) -> Result<(), SourceError> {
        let publisher = match self.publisher.take() {
            Some(publisher) => publisher,
            None => {
                let config = self.source.kafka.producer(&self.source.replay_endpoint()?);
                BlockingThread::start(move |cancel| CopyPublisher::new(&config, cancel)).await?
            }
        };
        let published = self.publisher.insert(publisher).call(move |publisher| {
            let landings = publisher.publish(&copies.iter().map(|copy| &copy.record).collect::<Vec<_>>())?;
            Ok(copies.into_iter().zip(landings))
        });
        for (copy, landing) in published.await? {
            deliveries[copy.index] = match landing {
                Ok((partition, offset)) => {
                    Delivery::Done { receipt: CopyReceipt { partition, offset, ..copy.receipt }.text() }
                }
                Err(reason) => left(reason),
            };
        }
        Ok(())
    }

    /// Reads the targets from `ends` on, to find the copies that an earlier attempt made of the items.
    async fn find_copies(
        &self,
        items: &[Item],
        ends: &BTreeMap<TopicPartition, i64>,
        listing: &ClusterListing,
    ) -> Result<EarlierCopies, SourceError> {
        let unconfirmed = items.iter().filter(|item| self.intents.receipt(item).is_none());
        let replay_ids: BTreeSet<_> = unconfirmed.map(|item| item.replay_id.clone()).collect();
        if ends.is_empty() || replay_ids.is_empty() {
            return Ok(EarlierCopies::Found(HashMap::new()));
        }
        let ends = ends.clone();
        let topic_partitions: Vec<_> =
            ends.keys().filter(|(topic, _)| listing.topics.contains_key(topic)).cloned().collect();
        let found = self.client()?.call(move |connection| {
            let mut ranges = connection.bounds(&topic_partitions, LogEnd::Stable)?;
            for (topic_partition, range) in &mut ranges {
                range.start = range.start.max(ends[topic_partition]);
            }
            let mut found = HashMap::new();
            connection.read(ranges, |record| {
                if let Some(id) = record.header(REPLAY_ID)
                    && replay_ids.contains(&*id)
                {
                    let topic_partition = (record.topic.to_string(), record.partition);
                    found.insert(id.into_owned(), (topic_partition, record.offset));
                }
                Ok(())
            })?;
            Ok(found)
        });
        match found.await {
            Ok(found) => Ok(EarlierCopies::Found(found)),
            Err(SourceError::Denied(reason)) => {
                tracing::warn!("{} records of an interrupted replay may arrive twice: {reason}", items.len());
                Ok(EarlierCopies::Unreadable)
            }
            Err(error) => Err(error),
        }
    }

    /// The receipt for a copy in `topic`, still without its partition and offset.
    fn receipt(&self, topic: &str, letter: Option<&KafkaLetter<'_>>) -> CopyReceipt {
        let group = letter.and_then(KafkaLetter::group).map(|name| self.feed.identity(&name).0);
        let is_origin = letter.and_then(KafkaLetter::origin) == Some(topic);
        let audience = CopyAudience { topic: topic.to_owned(), group, is_origin };
        CopyReceipt { audience, partition: 0, offset: 0, chain: letter.map_or(Span::ZERO, KafkaLetter::retry_chain) }
    }
}

/// The intent for a batch, with the receipts of the items that are done so far.
fn intent(items: &[Item], deliveries: &[Delivery], ends: &BTreeMap<TopicPartition, i64>) -> SendIntent {
    let mut receipts = BTreeMap::new();
    for (item, delivery) in items.iter().zip(deliveries) {
        if let Delivery::Done { receipt } = delivery {
            receipts.insert(item.replay_id.clone(), receipt.clone());
        }
    }
    SendIntent {
        at: Time::now(),
        replay_ids: items.iter().map(|item| item.replay_id.clone()).collect(),
        ends: ends.clone().into_iter().collect(),
        receipts,
    }
}
