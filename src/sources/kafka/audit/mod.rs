//! The audit of a Kafka cluster. This file gathers the topics' settings and latest records, and `checks` judges them.

mod checks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::checks::{ClusterFacts, TOPIC_KEYS, TopicSample};
use super::connection::{ClusterClient, ClusterConnection, GroupActivity, MissingSettings};
use super::letter::KafkaLetter;
use super::native::{ConfigOwner, LogEnd};
use super::shared::SharedState;
use super::snapshot::{CleanupPolicy, ClusterSnapshot};
use crate::model::{Finding, Span};
use crate::sources::format::queue_names::named_origin;
use crate::sources::{SourceConfig, SourceError};

/// How many offsets are read from the end of each partition. More would find rarer writers, and take longer.
const SAMPLE: i64 = 20;
const OFFSETS_RETENTION: &str = "offsets.retention.minutes";
/// Kafka's default, for a user who may not see the broker's settings.
const USUAL_OFFSETS_RETENTION: Span = Span::from_days(7);

pub async fn audit(
    client: &ClusterClient,
    source: &Arc<SourceConfig>,
    shared: &Arc<SharedState>,
) -> Result<Vec<Finding>, SourceError> {
    let snapshot = client.snapshot(source, shared, None, LogEnd::Stable).await?;
    let source = source.clone();
    client.call(move |connection| Ok(gather(connection, &source, snapshot)?.findings(&source))).await
}

fn gather(
    connection: &mut ClusterConnection,
    source: &SourceConfig,
    snapshot: ClusterSnapshot,
) -> Result<ClusterFacts, SourceError> {
    if let Some((topic, layout)) = snapshot.topics.iter().find(|(_, layout)| layout.cleanup.is_none()) {
        return Err(layout.missing_settings.error(topic));
    }
    let mut dead: BTreeMap<_, _> =
        snapshot.topics.keys().map(|topic| (topic.clone(), TopicSample::default())).collect();
    let latest = snapshot.ranges(|_, bounds| bounds.latest(SAMPLE));
    connection.read(latest, |record| {
        let Some(layout) = snapshot.topics.get(&*record.topic) else { return Ok(()) };
        let letter = KafkaLetter::read(&record, &layout.format);
        let sample = dead.entry(record.topic.to_string()).or_default();
        sample.records += 1;
        sample.describes_failure |= letter.reading.has_error() || letter.origin().is_some();
        sample.origins.extend(letter.origin().map(str::to_owned));
        if let Some(framework) = letter.reading.framework {
            sample.frameworks.insert(framework.kind);
            if framework.keeps_timestamp {
                sample.keeper_of_timestamps = Some(&framework.name);
            }
        }
        Ok(())
    })?;
    for (topic, sample) in &mut dead {
        // An origin that a record names stays even if it cannot be seen, so that the audit says it was not checked.
        let by_name = named_origin(topic).filter(|origin| snapshot.listing.topics.contains_key(*origin));
        sample.origins.extend(by_name.map(str::to_owned));
        sample.origins.remove(topic);
    }

    let mut topics: BTreeSet<&str> = dead.keys().map(String::as_str).collect();
    topics.extend(dead.values().flat_map(|sample| &sample.origins).map(String::as_str));
    let visible: Vec<_> = topics.into_iter().filter(|topic| snapshot.listing.topics.contains_key(*topic)).collect();
    let mut settings = BTreeMap::new();
    for (topic, answer) in connection.configs(&snapshot.listing, ConfigOwner::Topic, &visible, TOPIC_KEYS)? {
        let known =
            answer.and_then(|it| if CleanupPolicy::is_known(&it) { Ok(it) } else { Err(MissingSettings::NotReported) });
        match known {
            Ok(known) => _ = settings.insert(topic, known),
            Err(reason) if dead.contains_key(&topic) => return Err(reason.error(&topic)),
            Err(_) => {}
        }
    }

    let mut cluster = ClusterFacts {
        listing: snapshot.listing,
        candidates: snapshot.candidates,
        settings,
        dead,
        offsets_retention: USUAL_OFFSETS_RETENTION,
    };
    if !source.kafka.replay_groups.is_empty() {
        add_replay_groups(connection, source, &mut cluster)?;
    }
    Ok(cluster)
}

/// Finds the replay groups that have no member, and how long the brokers keep the offsets of such a group.
fn add_replay_groups(
    connection: &ClusterConnection,
    source: &SourceConfig,
    cluster: &mut ClusterFacts,
) -> Result<(), SourceError> {
    let mut groups = connection.groups()?;
    groups.retain(|group| source.kafka.replay_groups.contains(group));
    let activity = connection.activity(&groups)?;
    groups.retain(|group| activity.get(group) == Some(&GroupActivity::NoMembers));
    let topic_partitions: Vec<_> =
        cluster.dead.keys().flat_map(|topic| cluster.listing.topic_partitions(topic)).collect();
    for (group, offsets) in groups.iter().zip(connection.committed(&groups, &topic_partitions)?) {
        for (topic, _) in offsets.into_keys() {
            cluster.dead.entry(topic).or_default().idle_groups.insert(group.clone());
        }
    }

    let broker = cluster.listing.any_broker().to_string();
    let of_broker = connection.configs(&cluster.listing, ConfigOwner::Broker, &[&broker], &[OFFSETS_RETENTION])?;
    let minutes =
        of_broker.values().flatten().find_map(|settings| settings.get(OFFSETS_RETENTION)?.parse::<i32>().ok());
    if let Some(minutes) = minutes {
        cluster.offsets_retention = Span::from_mins(minutes.into());
    }
    Ok(())
}
