//! Gathers what the checks need: settings, and the headers of each topic's latest records.

mod checks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::checks::{Cluster, Sample, TOPIC_KEYS};
use super::connection::{Client, Connection, denied};
use super::dialect::Story;
use super::names;
use super::native::End;
use super::snapshot::Snapshot;
use crate::model::{Finding, Span};
use crate::sources::{SourceConfig, SourceError};

/// How many offsets are read from the end of each partition.
const SAMPLE: i64 = 20;
const OFFSETS_RETENTION: &str = "offsets.retention.minutes";
/// Kafka's default, for a user who may not see the broker's settings.
const USUAL_OFFSETS_RETENTION: Span = Span::from_days(7);

pub async fn audit(client: &Client, source: &Arc<SourceConfig>) -> Result<Vec<Finding>, SourceError> {
    let snapshot = client.snapshot(source, None, End::Stable).await?;
    let source = source.clone();
    client.call(move |connection| Ok(gather(connection, &source, snapshot)?.findings(&source))).await
}

fn gather(connection: &mut Connection, source: &SourceConfig, snapshot: Snapshot) -> Result<Cluster, SourceError> {
    if let Some((topic, _)) = snapshot.topics.iter().find(|(_, layout)| layout.cleanup.is_none()) {
        return Err(denied("DescribeConfigs", "topic", topic));
    }
    let mut dead: BTreeMap<_, _> = snapshot.topics.keys().map(|topic| (topic.clone(), Sample::default())).collect();
    let latest = snapshot.ranges(|_, bounds| bounds.offsets.start.max(bounds.offsets.end - SAMPLE)..bounds.offsets.end);
    connection.read(latest, |record| {
        let story = Story::of(&record);
        let sample = dead.entry(record.topic.to_string()).or_default();
        sample.records += 1;
        sample.dialects.extend(story.dialect);
        sample.origins.extend(story.topic.map(str::to_owned));
        Ok(())
    })?;
    for (topic, sample) in &mut dead {
        sample.origins.extend(names::named_origin(topic).map(str::to_owned));
        sample.origins.retain(|origin| origin != topic && snapshot.listing.topics.contains_key(origin));
    }
    let topics: BTreeSet<_> = dead.iter().flat_map(|(topic, it)| it.origins.iter().chain([topic])).collect();
    let settings =
        connection.configs(false, &topics.into_iter().map(String::as_str).collect::<Vec<_>>(), TOPIC_KEYS)?;

    let mut offsets_retention = USUAL_OFFSETS_RETENTION;
    if !source.kafka.replay_groups.is_empty() {
        let parts: Vec<_> = dead.keys().flat_map(|topic| snapshot.listing.parts(topic)).collect();
        for group in connection.groups()?.iter().filter(|it| it.idle && source.kafka.replay_groups.contains(&it.name)) {
            for (topic, _) in connection.committed(&group.name, &parts)?.into_keys() {
                dead.entry(topic).or_default().idle_groups.insert(group.name.clone());
            }
        }
        let broker = snapshot.listing.brokers.first().map(i32::to_string);
        let of_broker = connection.configs(true, broker.as_deref().as_slice(), &[OFFSETS_RETENTION])?;
        let minutes = of_broker.values().find_map(|settings| settings.get(OFFSETS_RETENTION)?.parse::<i32>().ok());
        offsets_retention = minutes.map_or(offsets_retention, |minutes| Span::from_mins(minutes.into()));
    }
    Ok(Cluster { listing: snapshot.listing, settings, dead, offsets_retention })
}
