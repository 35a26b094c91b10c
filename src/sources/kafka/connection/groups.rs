//! Questions about a cluster's consumer groups: which exist, what they read, and what they have committed.

use std::collections::{BTreeMap, BTreeSet};

use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::{ClusterConnection, TIMEOUT, TopicPartition, denied, known_offsets, partition_list};
use crate::sources::SourceError;
use crate::sources::kafka::native::{AdminRequest, NativeEvent};

/// How many groups are asked about together. More save round trips, but all must answer within one timeout.
const GROUPS_AT_ONCE: usize = 500;

/// The offsets that one group has committed.
pub type GroupOffsets = BTreeMap<TopicPartition, i64>;

/// What the members of a group are reading now.
#[derive(Debug, PartialEq)]
pub enum GroupActivity {
    NoMembers,
    /// The topics that are assigned to its members.
    Reading(BTreeSet<String>),
    /// librdkafka cannot describe this kind of group: a share group, or a group of Kafka Streams' own protocol.
    Hidden,
}

impl ClusterConnection {
    /// The names of the groups that may read topics, and that the user may describe.
    pub fn groups(&self) -> Result<Vec<String>, SourceError> {
        let list = self.handle.consumer.fetch_group_list(None, TIMEOUT);
        let list = list.map_err(|error| self.failed("listing groups", error))?;
        // Connect's workers and Schema Registry use groups only to share out work. The newer kinds report no type.
        let readers = list.groups().iter().filter(|group| matches!(group.protocol_type(), "" | "consumer"));
        let names: BTreeSet<_> = readers.map(|group| group.name().to_owned()).collect();
        Ok(names.into_iter().collect())
    }

    /// What each of the groups is reading. No name may be repeated.
    pub fn activity(&self, groups: &[String]) -> Result<BTreeMap<String, GroupActivity>, SourceError> {
        let doing = "describing groups";
        let mut activity = BTreeMap::new();
        for groups in groups.chunks(GROUPS_AT_ONCE) {
            let answers = self.ask_all(doing, &[AdminRequest::Members(groups)])?;
            self.require_success(doing, &answers[0])?;
            activity.extend(answers[0].group_activity());
        }
        Ok(activity)
    }

    /// What each group has committed in `topic_partitions`, in the order of `groups`.
    pub fn committed(
        &self,
        groups: &[String],
        topic_partitions: &[TopicPartition],
    ) -> Result<Vec<GroupOffsets>, SourceError> {
        if topic_partitions.is_empty() {
            return Ok(vec![GroupOffsets::new(); groups.len()]);
        }
        self.committed_in(groups, Some(topic_partitions))
    }

    /// What each group has committed in any topic, in the order of `groups`.
    pub fn committed_anywhere(&self, groups: &[String]) -> Result<Vec<GroupOffsets>, SourceError> {
        self.committed_in(groups, None)
    }

    fn committed_in(
        &self,
        groups: &[String],
        topic_partitions: Option<&[TopicPartition]>,
    ) -> Result<Vec<GroupOffsets>, SourceError> {
        let partitions = topic_partitions.map(|topic_partitions| partition_list(topic_partitions, Offset::Invalid));
        let mut offsets = Vec::new();
        for groups in groups.chunks(GROUPS_AT_ONCE) {
            let requests: Vec<_> =
                groups.iter().map(|group| AdminRequest::Committed { group, partitions: partitions.as_ref() }).collect();
            for (group, answer) in groups.iter().zip(self.ask_all("reading the offsets of groups", &requests)?) {
                offsets.push(self.offsets_in(group, &answer)?);
            }
        }
        Ok(offsets)
    }

    fn offsets_in(&self, group: &str, answer: &NativeEvent<'_>) -> Result<GroupOffsets, SourceError> {
        let committed = if answer.code() == Code::NoError { answer.committed() } else { Err(answer.code()) };
        match committed {
            Ok(places) => Ok(known_offsets(places)),
            Err(Code::GroupIdNotFound) => Ok(GroupOffsets::new()),
            Err(Code::GroupAuthorizationFailed) => Err(denied("Describe", "group", group)),
            Err(code) => Err(self.failed(&format!("reading the offsets of the group {group}"), code)),
        }
    }
}
