//! Works out where a dead letter's copy goes, and builds the copy. A plan and its run use the same rules.

use super::TopicReplayer;
use super::locator::RecordLocator;
use crate::sources::Item;
use crate::sources::format::{FrameworkKind, Header, OriginalKey, Unwrapped};
use crate::sources::kafka::connection::ClusterListing;
use crate::sources::kafka::letter::{KafkaLetter, REPLAY_COUNT, REPLAY_ID};
use crate::sources::kafka::record::KafkaRecord;

/// The partition that tells the producer to choose one by the key.
const ANY_PARTITION: i32 = -1;

/// Where a copy goes, and what it holds.
pub struct CopyRoute<'a> {
    pub topic: &'a str,
    /// The payload from inside a wrapper. `None` when the dead letter's own value is sent.
    pub unwrapped: Option<Unwrapped<'a>>,
}

impl TopicReplayer {
    /// The route of the dead letter's copy, or why it cannot be replayed.
    pub(super) fn route<'l, 'a: 'l>(
        &'l self,
        letter: &'l KafkaLetter<'a>,
        listing: &ClusterListing,
    ) -> Result<CopyRoute<'l>, &'static str> {
        if letter.record.headers_lost {
            return Err("its headers cannot be read");
        }
        if letter.reading.framework_kind() == Some(FrameworkKind::ShareGroup) && letter.record.value.is_none() {
            return Err("the share group did not copy its payload");
        }
        let unwrapped = letter.reading.unwrapped()?;
        match self.target.as_deref().or(letter.origin()) {
            None => Err("it does not name its original topic: give a target"),
            Some(topic) if topic == self.queue => Err("it names the dead letter topic as its origin: give a target"),
            Some(topic) if topic.starts_with("__") || !listing.topics.contains_key(topic) => {
                Err("its original topic does not exist or is hidden from the replay user")
            }
            Some(topic) => Ok(CopyRoute { topic, unwrapped }),
        }
    }

    /// A short hash of a route. The plan stores it, so that a change of format cannot make a run send something else.
    pub(super) fn checksum(&self, route: &CopyRoute<'_>) -> u32 {
        self.feed.identity((route.topic, route.unwrapped.as_ref().map(|payload| &payload.bytes))).0 as u32
    }

    /// The record as it was before it failed, addressed to its target.
    pub(super) fn copy(
        &self,
        item: &Item,
        letter: &KafkaLetter<'_>,
        listing: &ClusterListing,
    ) -> Result<KafkaRecord<'static>, &'static str> {
        let route = self.route(letter, listing)?;
        let is_as_planned = match RecordLocator::checksum(&item.locator) {
            Some(planned) => planned == self.checksum(&route),
            None => route.unwrapped.is_none(),
        };
        if !is_as_planned {
            return Err("its format has changed since the plan was made: make a new plan");
        }

        let record = letter.record;
        let partitions = listing.topics.get(route.topic).map_or(0, |shape| shape.partitions);
        let partition = match letter.origin_partition() {
            Some(partition) if letter.origin() == Some(route.topic) && partition < partitions => partition,
            _ => ANY_PARTITION,
        };
        let original = letter.reading.original()?;
        let key = match original.key {
            OriginalKey::Present(key) => Some(key),
            OriginalKey::Absent => None,
            OriginalKey::NotRecorded if has_partition_as_key(letter) => None,
            OriginalKey::NotRecorded => record.key.clone(),
        };
        let value = original.unwrapped.map(|payload| payload.bytes).or_else(|| record.value.clone());
        let mut headers = original.headers;
        headers.retain(|header| ![REPLAY_ID, REPLAY_COUNT].iter().any(|own| *header.name == *own.as_bytes()));
        headers.push(Header::new(REPLAY_ID, &*item.replay_id));
        headers.push(Header::new(REPLAY_COUNT, letter.replays().saturating_add(1).to_string()));
        Ok(KafkaRecord { topic: route.topic.into(), partition, key, value, headers, ..KafkaRecord::default() }
            .into_owned())
    }
}

/// Before Karafka wrote `original_key`, it put the number of the partition in the key's place and lost the real key.
/// Karafka records no error, which tells it from an application that uses the same header names.
fn has_partition_as_key(letter: &KafkaLetter<'_>) -> bool {
    let partition = letter.origin_partition().map(|partition| partition.to_string());
    letter.reading.framework_kind() == Some(FrameworkKind::OldKarafka)
        && !letter.reading.has_error()
        && letter.record.key.as_deref() == partition.as_ref().map(String::as_bytes)
}
