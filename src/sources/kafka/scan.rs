//! Reads what the dead letter topics hold now.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;

use super::connection::ClusterClient;
use super::letter::{Context, Letter};
use super::native::LogEnd;
use super::record::Record;
use super::status::UnresolvedRecords;
use crate::intake::HashKey;
use crate::model::Time;
use crate::sources::{Inventory, Reach, SourceConfig, SourceError};

pub async fn scan(
    client: &ClusterClient,
    source: &Arc<SourceConfig>,
    reach: Reach,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    let snapshot = client.snapshot(source, None, LogEnd::Stable).await?;
    snapshot.require_whole()?;
    let ranges = snapshot.ranges(|_, bounds| bounds.floor()..bounds.offsets.end);
    let mut found = BTreeMap::<&str, (UnresolvedRecords, bool)>::new();
    found.extend(snapshot.topics.keys().map(|topic| (topic.as_str(), Default::default())));
    let mut add = |topic: &str, more: UnresolvedRecords, bare: bool| {
        if let Some(sum) = found.get_mut(topic) {
            *sum = (sum.0.plus(more), bare);
        }
    };
    if reach == Reach::Queues {
        for ((topic, _), range) in &ranges {
            let depth = (range.end - range.start).max(0) as u64;
            add(topic, UnresolvedRecords { depth, estimated: depth > 0, ..UnresolvedRecords::default() }, false);
        }
        client.call(|connection| connection.try_reading(ranges.into_keys().collect())).await?;
    } else {
        let first_delays = snapshot.first_delays();
        let cluster = source.endpoint()?.to_string();
        let mut begun = HashSet::default();
        let each = |record: &Record<'_>| {
            let letter = Letter::read(record);
            let now = Time::now();
            let key = HashKey::default();
            let died = letter.found(now);
            let identity = Some(key.identity((&cluster, letter.coordinates())));
            let is_first = begun.insert(key.identity((&record.topic, record.partition)));
            let retained_from = is_first.then(|| record.retained_from(now));
            let one = UnresolvedRecords { depth: 1, estimated: false, oldest: Some(died), retained_from };
            add(&record.topic, one, letter.failure.dialect.is_none());
            let context = Context { source, first_delays: &first_delays, died, identity, backlog: true };
            letter.show(&context, |letter| inventory.dead_letter(letter));
        };
        client.stream(ranges, each).await?;
    }
    for (topic, (contents, bare)) in found {
        inventory.queue(contents.state(topic, &snapshot.topics[topic], bare));
    }
    Ok(())
}
