//! Builds the state that dlqd reports for a dead letter topic: its depth, age and expiry, and how its records are read.

use super::letter::DeathTime;
use super::snapshot::TopicLayout;
use crate::model::{QueueState, Time};
use crate::sources::format::FormatReport;
use crate::sources::recent_format::RecentFormat;

/// The unresolved records of a partition or a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UnresolvedRecords {
    pub depth: u64,
    /// True when some offsets have not been read, and each is counted as one record.
    pub estimated: bool,
    pub oldest: Option<DeathTime>,
    /// The earliest time from which the retention of one of them counts.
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

    /// The state of the topic that holds these records.
    pub fn state(self, topic: &str, layout: &TopicLayout, format: &RecentFormat) -> QueueState {
        let retention = layout.cleanup.and_then(|cleanup| cleanup.retention);
        let mut advice = Vec::new();
        if let Some(report) = &format.report
            && !report.has_error
        {
            advice.push(
                "have the writer record the error (in Connect, errors.deadletterqueue.context.headers.enable=true)"
                    .into(),
            );
            advice.extend(report.advice(topic));
        }
        if layout.cleanup.is_none() {
            advice.push(format!("expiry is unknown: {}", layout.missing_settings.error(topic)));
        }
        QueueState {
            queue: topic.into(),
            depth: Some(self.depth),
            depth_estimated: self.estimated,
            oldest_at: self.oldest.map(|moment| moment.at),
            oldest_estimated: self.oldest.is_some_and(|moment| !moment.exact || self.estimated),
            expires_at: self.retained_from.zip(retention).map(|(from, retention)| from + retention),
            cover_seconds: retention.map(|retention| retention.seconds()),
            sees: format.report.as_ref().map_or("every dead letter, with its cause".into(), FormatReport::sees),
            advice: (!advice.is_empty()).then(|| advice.join("; ")),
            catches_up: true,
            ..QueueState::default()
        }
    }
}
