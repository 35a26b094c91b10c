//! Adds partitions up to what dlqd reports of a topic.

use super::letter::DeathTime;
use super::snapshot::TopicLayout;
use crate::model::{QueueState, Time};

/// The unresolved records of a partition or a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UnresolvedRecords {
    pub depth: u64,
    /// Some offsets are unread, and are taken for a record each.
    pub estimated: bool,
    pub oldest: Option<DeathTime>,
    pub retained_from: Option<Time>,
}

impl UnresolvedRecords {
    pub fn plus(self, other: Self) -> Self {
        Self {
            depth: self.depth + other.depth,
            estimated: self.estimated || other.estimated,
            oldest: self.oldest.into_iter().chain(other.oldest).min_by_key(|moment| moment.at),
            retained_from: self.retained_from.into_iter().chain(other.retained_from).min(),
        }
    }

    /// `bare` says that the latest record had no framework's headers.
    pub fn state(self, topic: &str, layout: &TopicLayout, bare: bool) -> QueueState {
        let retention = layout.cleanup.and_then(|cleanup| cleanup.retention);
        let advice = [
            bare.then(|| {
                "have the writer add error headers (in Connect, errors.deadletterqueue.context.headers.enable=true)"
                    .into()
            }),
            layout.cleanup.is_none().then(|| format!("expiry is unknown: {}", layout.missing_settings.error(topic))),
        ];
        QueueState {
            queue: topic.into(),
            depth: Some(self.depth),
            depth_estimated: self.estimated,
            oldest_at: self.oldest.map(|moment| moment.at),
            oldest_estimated: self.oldest.is_some_and(|moment| !moment.exact || self.estimated),
            expires_at: self.retained_from.zip(retention).map(|(from, retention)| from + retention),
            cover_seconds: retention.map(|retention| retention.seconds()),
            sees: if bare { "every dead letter, without its cause" } else { "every dead letter, with its cause" }
                .into(),
            advice: advice.into_iter().flatten().reduce(|first: String, second| format!("{first}; {second}")),
            catches_up: true,
            ..QueueState::default()
        }
    }
}
