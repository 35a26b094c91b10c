//! Questions about a cluster's topics: which exist, their ids, their offsets and their settings.

use std::collections::BTreeMap;
use std::time::Instant;

use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::metadata::Metadata;

use super::{
    CONNECT_GRACE, ClusterConnection, OffsetRanges, TIMEOUT, TopicPartition, denied, known_offsets, partition_list,
};
use crate::sources::SourceError;
use crate::sources::kafka::native::{AdminRequest, ConfigEntries, ConfigOwner, LogEnd, NativeEvent};

/// The brokers of a cluster, and the topics that the user may see.
pub struct ClusterListing {
    pub brokers: Vec<i32>,
    pub topics: BTreeMap<String, TopicShape>,
}

/// The partitions and replicas of one topic.
#[derive(Clone, Debug, Default)]
pub struct TopicShape {
    pub partitions: i32,
    /// The partitions that have a leader now.
    pub led: Vec<i32>,
    /// The fewest replicas that any partition has.
    pub replicas: usize,
}

/// The answers of `ClusterConnection::describe`.
pub struct TopicDetails {
    /// Each topic's id. A topic that has just been deleted is left out.
    pub ids: BTreeMap<String, String>,
    pub offsets: OffsetRanges,
    pub settings: SettingsByName,
}

/// For each topic or broker that was asked about, its settings or why they are missing.
pub type SettingsByName = BTreeMap<String, Result<ConfigEntries, MissingSettings>>;

/// Why a topic's settings are not known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MissingSettings {
    Denied,
    /// Some services that speak Kafka's protocol do not answer DescribeConfigs, or leave settings out.
    #[default]
    NotReported,
}

impl MissingSettings {
    pub fn error(self, topic: &str) -> SourceError {
        match self {
            Self::Denied => denied("DescribeConfigs", "topic", topic),
            Self::NotReported => SourceError::Unavailable(format!(
                "the broker does not report the settings of the topic {topic} (DescribeConfigs)"
            )),
        }
    }
}

impl ClusterListing {
    /// The broker to ask when any of them can answer.
    pub fn any_broker(&self) -> i32 {
        self.brokers.first().copied().unwrap_or_default()
    }

    /// The topic's partitions that have a leader.
    pub fn topic_partitions(&self, topic: &str) -> Vec<TopicPartition> {
        let Some(shape) = self.topics.get(topic) else { return Vec::new() };
        shape.led.iter().map(|&partition| (topic.to_owned(), partition)).collect()
    }
}

impl ClusterConnection {
    /// Lists every topic. The request names no topic, so it cannot create one.
    pub fn listing(&self) -> Result<ClusterListing, SourceError> {
        let metadata = self.metadata()?;
        let mut topics = BTreeMap::new();
        for topic in metadata.topics() {
            let partitions = topic.partitions();
            let shape = TopicShape {
                partitions: partitions.len() as i32,
                led: partitions.iter().filter(|it| it.leader() >= 0).map(|it| it.id()).collect(),
                replicas: partitions.iter().map(|it| it.replicas().len()).min().unwrap_or(0),
            };
            topics.insert(topic.name().to_owned(), shape);
        }
        Ok(ClusterListing { brokers: metadata.brokers().iter().map(|broker| broker.id()).collect(), topics })
    }

    /// librdkafka's call says only that it timed out. So the wait is split, with a look for the reason after each part.
    fn metadata(&self) -> Result<Metadata, SourceError> {
        let began = Instant::now();
        let mut last_error = None;
        let mut timeout = String::new();
        for wait in [CONNECT_GRACE / 2, CONNECT_GRACE / 2, TIMEOUT - CONNECT_GRACE] {
            self.check_cancelled()?;
            if self.drain_events(&mut last_error)? && began.elapsed() >= CONNECT_GRACE {
                break;
            }
            match self.handle.consumer.fetch_metadata(None, wait) {
                Ok(metadata) => return Ok(metadata),
                Err(error) => timeout = error.to_string(),
            }
        }
        self.drain_events(&mut last_error)?;
        self.cancel.cancel();
        Err(self.failed("connecting", last_error.unwrap_or(timeout)))
    }

    /// Asks at once for the ids of `topics`, their settings named in `keys`, and their offsets.
    pub fn describe(
        &self,
        listing: &ClusterListing,
        topics: &[&str],
        end: LogEnd,
        keys: &[&str],
    ) -> Result<TopicDetails, SourceError> {
        let mut ids = BTreeMap::new();
        if topics.is_empty() {
            return Ok(TopicDetails { ids, offsets: OffsetRanges::new(), settings: SettingsByName::new() });
        }
        let doing = "describing topics";
        let broker = listing.any_broker();
        let topic_partitions: &Vec<TopicPartition> =
            &topics.iter().flat_map(|topic| listing.topic_partitions(topic)).collect();
        let requests = [
            AdminRequest::TopicIds { names: topics, broker },
            AdminRequest::Offsets(&partition_list(topic_partitions, Offset::Beginning), end),
            AdminRequest::Offsets(&partition_list(topic_partitions, Offset::End), end),
            AdminRequest::Configs { owner: ConfigOwner::Topic, names: topics, keys, broker },
        ];
        let answers = self.ask_all(doing, &requests)?;
        self.require_success(doing, &answers[0])?;
        for (topic, id) in answers[0].topic_ids() {
            match id {
                Ok(id) => _ = ids.insert(topic, id),
                Err(Code::UnknownTopicOrPartition | Code::TopicAuthorizationFailed) => {}
                Err(code) => return Err(self.failed(&format!("describing {topic}"), code)),
            }
        }
        let offsets = self.ranges_between(&answers[1], &answers[2])?;
        Ok(TopicDetails { ids, offsets, settings: settings_in(&answers[3], topics) })
    }

    /// Each partition's offsets, from the first to the end. A partition that does not answer is left out.
    pub fn bounds(&self, topic_partitions: &[TopicPartition], end: LogEnd) -> Result<OffsetRanges, SourceError> {
        let requests = [
            AdminRequest::Offsets(&partition_list(topic_partitions, Offset::Beginning), end),
            AdminRequest::Offsets(&partition_list(topic_partitions, Offset::End), end),
        ];
        let answers = self.ask_all("listing offsets", &requests)?;
        self.ranges_between(&answers[0], &answers[1])
    }

    /// The settings named in `keys`, of some topics or brokers.
    pub fn configs(
        &self,
        listing: &ClusterListing,
        owner: ConfigOwner,
        names: &[&str],
        keys: &[&str],
    ) -> Result<SettingsByName, SourceError> {
        if names.is_empty() {
            return Ok(SettingsByName::new());
        }
        let request = AdminRequest::Configs { owner, names, keys, broker: listing.any_broker() };
        let answers = self.ask_all("reading settings", &[request])?;
        Ok(settings_in(&answers[0], names))
    }

    fn ranges_between(&self, starts: &NativeEvent<'_>, ends: &NativeEvent<'_>) -> Result<OffsetRanges, SourceError> {
        self.require_success("listing offsets", starts)?;
        self.require_success("listing offsets", ends)?;
        let ends = known_offsets(ends.offsets());
        let mut ranges = OffsetRanges::new();
        for (topic_partition, start) in known_offsets(starts.offsets()) {
            if let Some(&end) = ends.get(&topic_partition) {
                // The two requests run side by side, so the start can be the newer answer.
                ranges.insert(topic_partition, start..end.max(start));
            }
        }
        Ok(ranges)
    }
}

fn settings_in(answer: &NativeEvent<'_>, names: &[&str]) -> SettingsByName {
    let missing = |code| match code {
        Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => MissingSettings::Denied,
        _ => MissingSettings::NotReported,
    };
    let mut all: SettingsByName = names.iter().map(|&name| (name.to_owned(), Err(missing(answer.code())))).collect();
    for (name, settings) in answer.configs() {
        all.insert(name, settings.map_err(missing));
    }
    all
}
