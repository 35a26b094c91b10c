//! Finds the groups that read a replay's target, and follows how far they have come.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::locator::{CopyAudience, CopyReceipt};
use crate::sources::kafka::connection::{
    ClusterClient, ClusterConnection, GroupActivity, GroupOffsets, TopicPartition,
};
use crate::sources::kafka::native::LogEnd;
use crate::sources::{Feed, SourceError};

/// How long a topic's list of groups is reused. Making it asks every group of the cluster, but a new group is not
/// followed until it is made again.
const REUSE_GROUPS: Duration = Duration::from_secs(5);

/// Every group that would get a record that is published to some topics. A plan shows them.
#[derive(Default)]
pub struct Recipients {
    /// By topic, the consumer groups that have offsets on it, or a member that is assigned to it.
    pub readers: BTreeMap<String, BTreeSet<String>>,
    /// The cluster's share groups. librdkafka cannot ask which topics they read, so any of them may get the record.
    pub share_groups: BTreeSet<String>,
}

/// The groups that a running replay follows.
#[derive(Default)]
pub struct FollowedGroups {
    topics: BTreeMap<String, TopicGroups>,
    /// By topic, the groups in which the replayed records failed. Their lag is the one that matters.
    followed: BTreeMap<String, BTreeSet<String>>,
}

/// The groups that have committed offsets on one topic.
#[derive(Clone)]
struct TopicGroups {
    names: Vec<String>,
    topic_partitions: Vec<TopicPartition>,
    found_at: Instant,
}

/// The offsets of each group that may be the one to run a replayed record.
pub struct GroupProgress(Vec<GroupOffsets>);

/// Whether a replayed record has been consumed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Consumed {
    Yes,
    NotYet,
    /// No group reads the topic, or several do and only some have passed the record.
    CannotTell,
}

impl Recipients {
    pub fn find(connection: &ClusterConnection, topic_partitions: &[TopicPartition]) -> Result<Self, SourceError> {
        let mut recipients = Self::default();
        let groups = connection.groups()?;
        // A group that cannot be asked fails the plan. It may be a reader, and passing over it would hide it.
        for (group, offsets) in groups.iter().zip(connection.committed(&groups, topic_partitions)?) {
            for (topic, _) in offsets.into_keys() {
                recipients.readers.entry(topic).or_default().insert(group.clone());
            }
        }
        let mut hidden = Vec::new();
        for (group, activity) in connection.activity(&groups)? {
            match activity {
                GroupActivity::NoMembers => {}
                GroupActivity::Reading(topics) => {
                    for topic in topics {
                        recipients.readers.entry(topic).or_default().insert(group.clone());
                    }
                }
                GroupActivity::Hidden => hidden.push(group),
            }
        }
        // A group of Kafka Streams commits offsets, so it was dealt with above. A share group commits none.
        for (group, offsets) in hidden.iter().zip(connection.committed_anywhere(&hidden)?) {
            if offsets.is_empty() {
                recipients.share_groups.insert(group.clone());
            }
        }
        Ok(recipients)
    }
}

impl FollowedGroups {
    /// The offsets of the group that failed. Where that is not the group to follow, the offsets of every reader.
    pub async fn progress(
        &mut self,
        client: &ClusterClient,
        feed: &Feed,
        audience: &CopyAudience,
    ) -> Result<GroupProgress, SourceError> {
        let TopicGroups { mut names, topic_partitions, .. } = self.of_topic(client, &audience.topic).await?;
        let is_failed_group = |name: &String| audience.group == Some(feed.identity(name).0);
        // When the group that failed cannot be seen, the progress of another group must not count as success.
        if names.iter().any(is_failed_group) || (audience.is_origin && audience.group.is_some()) {
            names.retain(is_failed_group);
            self.followed.entry(audience.topic.clone()).or_default().extend(names.clone());
        }
        client.call(move |connection| connection.committed(&names, &topic_partitions).map(GroupProgress)).await
    }

    /// How many records wait in the topic. `None` when it is not known whose lag counts, or where a partition ends.
    pub async fn lag(&mut self, client: &ClusterClient, topic: &str) -> Result<Option<u64>, SourceError> {
        let TopicGroups { mut names, topic_partitions, .. } = self.of_topic(client, topic).await?;
        if names.len() > 1 {
            names.retain(|name| self.followed.get(topic).is_some_and(|followed| followed.contains(name)));
        }
        if names.is_empty() {
            return Ok(None);
        }
        let largest_lag = move |connection: &mut ClusterConnection| {
            let groups = connection.committed(&names, &topic_partitions)?;
            let bounds = connection.bounds(&topic_partitions, LogEnd::Stable)?;
            let in_partition = |(topic_partition, &committed): (&TopicPartition, &i64)| {
                let offsets = bounds.get(topic_partition)?;
                Some((offsets.end - committed.max(offsets.start)).max(0) as u64)
            };
            let lags: Option<Vec<u64>> = groups.iter().map(|group| group.iter().map(in_partition).sum()).collect();
            Ok(lags.and_then(|lags| lags.into_iter().max()))
        };
        client.call(largest_lag).await
    }

    async fn of_topic(&mut self, client: &ClusterClient, topic: &str) -> Result<TopicGroups, SourceError> {
        if let Some(groups) = self.topics.get(topic)
            && groups.found_at.elapsed() < REUSE_GROUPS
        {
            return Ok(groups.clone());
        }
        let name = topic.to_owned();
        let groups = client.call(move |connection| TopicGroups::find(connection, &name)).await?;
        self.topics.insert(topic.to_owned(), groups.clone());
        Ok(groups)
    }
}

impl TopicGroups {
    fn find(connection: &ClusterConnection, topic: &str) -> Result<Self, SourceError> {
        let topic_partitions = connection.listing()?.topic_partitions(topic);
        let groups = connection.groups()?;
        let offsets = connection.committed(&groups, &topic_partitions)?;
        let readers = groups.into_iter().zip(offsets).filter(|(_, offsets)| !offsets.is_empty());
        Ok(Self { names: readers.map(|(name, _)| name).collect(), topic_partitions, found_at: Instant::now() })
    }
}

impl GroupProgress {
    pub fn consumed(&self, receipt: &CopyReceipt) -> Consumed {
        // A broker that recognises a repeated send may confirm it without giving the offset.
        if receipt.offset < 0 {
            return Consumed::CannotTell;
        }
        let Self(groups) = self;
        let topic_partition = (receipt.audience.topic.clone(), receipt.partition);
        let has_passed = |group: &GroupOffsets| group.get(&topic_partition).is_some_and(|&next| next > receipt.offset);
        match (groups.len(), groups.iter().all(has_passed)) {
            (1.., true) => Consumed::Yes,
            (1, false) => Consumed::NotYet,
            _ => Consumed::CannotTell,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Span;

    #[test]
    fn a_copy_whose_offset_is_unknown_is_not_taken_as_consumed() {
        let progress = GroupProgress(vec![[(("orders".to_owned(), 0), 5)].into()]);
        let audience = CopyAudience { topic: "orders".into(), group: None, is_origin: true };
        let consumed = |offset| {
            progress.consumed(&CopyReceipt { audience: audience.clone(), partition: 0, offset, chain: Span::ZERO })
        };
        assert_eq!([4, 5, -1001].map(consumed), [Consumed::Yes, Consumed::NotYet, Consumed::CannotTell]);
    }
}
