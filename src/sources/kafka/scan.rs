//! `dlqd scan` on Kafka: reads what the dead letter topics hold now, and keeps no state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::connection::ClusterClient;
use super::letter::{KafkaLetter, LetterContext};
use super::native::LogEnd;
use super::record::KafkaRecord;
use super::shared::SharedState;
use super::status::UnresolvedRecords;
use crate::intake::HashKey;
use crate::model::Time;
use crate::sources::recent_format::RecentFormat;
use crate::sources::{Inventory, Reach, SourceConfig, SourceError};

/// What the scan has found in one topic so far.
#[derive(Default)]
struct ScannedTopic {
    records: UnresolvedRecords,
    format: RecentFormat,
    /// The partitions of which a record has been read.
    begun: BTreeSet<i32>,
}

pub async fn scan(
    client: &ClusterClient,
    source: &Arc<SourceConfig>,
    shared: &Arc<SharedState>,
    reach: Reach,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    let snapshot = client.snapshot(source, shared, None, LogEnd::Stable).await?;
    snapshot.require_whole()?;
    let ranges = snapshot.ranges(|_, bounds| bounds.floor()..bounds.offsets.end);
    let mut topics: BTreeMap<_, _> =
        snapshot.topics.keys().map(|name| (name.as_str(), ScannedTopic::default())).collect();
    if reach == Reach::Queues {
        for ((name, _), range) in &ranges {
            let Some(topic) = topics.get_mut(name.as_str()) else { continue };
            topic.records.depth += (range.end - range.start).max(0) as u64;
            topic.records.estimated = topic.records.depth > 0;
        }
        client.call(|connection| connection.try_reading(ranges.into_keys().collect())).await?;
    } else {
        let first_delays = snapshot.first_delays();
        let cluster = source.endpoint()?.to_string();
        let on_record = |record: &KafkaRecord<'_>| {
            let Some(topic) = topics.get_mut(&*record.topic) else { return };
            let letter = KafkaLetter::read(record, &snapshot.topics[&*record.topic].format);
            let now = Time::now();
            let died = letter.found(now);
            // Retention deletes a partition's first record first.
            let is_first = topic.begun.insert(record.partition);
            let retained_from = is_first.then(|| record.retained_from(now));
            let one = UnresolvedRecords { depth: 1, estimated: false, oldest: Some(died), retained_from };
            topic.records = topic.records.plus(one);
            topic.format.observe(&letter.reading, now);
            let identity = Some(HashKey::default().identity((&cluster, letter.coordinates())));
            let context = LetterContext { source, first_delays: &first_delays, died, identity, backlog: true };
            letter.with_dead_letter(&context, |letter| inventory.dead_letter(letter));
        };
        client.stream(ranges, on_record).await?;
    }
    for (name, topic) in topics {
        inventory.queue(topic.records.state(name, &snapshot.topics[name], &topic.format));
    }
    Ok(())
}
