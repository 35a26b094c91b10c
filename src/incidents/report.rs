//! An incident as people read it: a line in a list, or a full report. The API, the commands and the page share these.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Acknowledgement, Incident, IncidentStatus, TimelineEntry};
use crate::letters::{Breakdown, LetterStatus, StatusCounts};
use crate::model::spelling::{count, counted};
use crate::model::{CauseId, Deploy, Name, QueuePatterns, Severity, Span, Time};

/// The most groups of dead letters in a report. They are stored with it.
const MAX_GROUPS: usize = 200;

/// An incident in a list.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct IncidentSummary {
    pub id: Name,
    pub title: String,
    pub status: IncidentStatus,
    pub severity: Severity,
    pub began_at: Time,
    pub opened_at: Time,
    pub resolved_at: Option<Time>,
    pub acknowledged: Option<Acknowledgement>,
    pub alert_count: usize,
    /// The dead letter queues that it affects.
    pub queues: BTreeSet<Name>,
}

/// Everything that dlqd knows about one incident.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct IncidentReport {
    #[serde(flatten)]
    pub incident: Incident,
    pub status: IncidentStatus,
    /// The address of its page.
    pub link: String,
    /// When the report was made.
    pub at: Time,
    /// Its dead letters now. If retention has deleted some of their rows, this is `impact_at_end`.
    pub impact: Impact,
    /// False if `impact` is `impact_at_end`, so that its statuses may be out of date.
    pub impact_is_current: bool,
    /// The deploys to its queues shortly before it and during it, and the last one before it. Newest first.
    pub deploys: Vec<IncidentDeploy>,
    /// Oldest first.
    pub timeline: Vec<TimelineEntry>,
}

/// The dead letters of an incident, counted at one time.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Impact {
    pub counted_at: Time,
    pub statuses: StatusCounts,
    /// The 200 largest groups, the largest first.
    pub groups: Vec<ImpactGroup>,
    /// Who was affected: the values of the fields that the sources keep.
    pub affected: Breakdown,
}

/// The dead letters of an incident that have one queue, job type and cause.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ImpactGroup {
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    pub cause: CauseId,
    pub cause_title: String,
    pub statuses: StatusCounts,
}

/// A deploy that came near an incident.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct IncidentDeploy {
    pub at: Time,
    #[serde(flatten)]
    pub deploy: Deploy,
    /// Whether an alert of the incident blames it.
    pub blamed: bool,
}

impl From<&Incident> for IncidentSummary {
    fn from(incident: &Incident) -> Self {
        Self {
            id: incident.id.clone(),
            title: incident.title.clone(),
            status: incident.status(),
            severity: incident.severity,
            began_at: incident.began_at,
            opened_at: incident.opened_at,
            resolved_at: incident.resolved_at,
            acknowledged: incident.acknowledged.clone(),
            alert_count: incident.alert_count,
            queues: incident.places.iter().map(|place| place.queue.clone()).collect(),
        }
    }
}

impl Impact {
    /// The counts of some groups. It keeps the largest of them.
    pub fn new(mut groups: Vec<ImpactGroup>, affected: Breakdown, counted_at: Time) -> Self {
        let mut statuses = StatusCounts::default();
        for group in &groups {
            for status in LetterStatus::ALL {
                statuses.add(status, group.statuses.of(status));
            }
        }
        groups.sort_by_key(|group| Reverse(group.statuses.total()));
        groups.truncate(MAX_GROUPS);
        Self { counted_at, statuses, groups, affected }
    }

    /// The part that is in `queues`. The values of kept fields were counted for all queues together, so it has none.
    pub(super) fn part(mut self, queues: &QueuePatterns) -> Self {
        self.groups.retain(|group| queues.has_queue(&group.source, &group.queue));
        Self::new(self.groups, Breakdown::default(), self.counted_at)
    }

    /// The largest group of each cause, the largest first.
    pub fn causes(&self) -> Vec<&ImpactGroup> {
        let mut seen = BTreeSet::new();
        self.groups.iter().filter(|group| seen.insert(&group.cause)).collect()
    }
}

impl IncidentReport {
    /// The time from its beginning until it resolved, or until now.
    pub fn duration(&self) -> Span {
        self.incident.resolved_at.unwrap_or(self.at) - self.incident.began_at
    }

    /// What is left of its dead letters, in a sentence or two.
    pub fn remaining(&self) -> String {
        let sentence = remaining_sentence(self.impact.statuses);
        if self.impact_is_current {
            return sentence;
        }
        format!("dlqd no longer has a row for each of its dead letters. When it resolved: {sentence}")
    }
}

/// Says how many dead letters are still in their queues.
pub fn remaining_sentence(counts: StatusCounts) -> String {
    let remain =
        |number: u64| format!("{} {}.", counted(number, "dead letter"), if number == 1 { "remains" } else { "remain" });
    match (counts.dead, counts.unknown) {
        // Every incident in a queue has dead letters, so dlqd has not seen them one by one.
        _ if counts.total() == 0 => "dlqd cannot tell how many dead letters remain.".into(),
        (0, 0) => "No dead letter remains.".into(),
        (dead, 0) => remain(dead),
        (0, unknown) => format!("Up to {}", remain(unknown)),
        (dead, unknown) => format!("{} The status of {} more is unknown.", remain(dead), count(unknown)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_remainder_is_never_told_as_none() {
        let sentence = |dead, unknown, replayed| {
            remaining_sentence(StatusCounts { dead, unknown, replayed, ..StatusCounts::default() })
        };
        assert_eq!(sentence(0, 0, 0), "dlqd cannot tell how many dead letters remain.");
        assert_eq!(sentence(0, 0, 5), "No dead letter remains.");
        assert_eq!(sentence(1, 0, 5), "1 dead letter remains.");
        assert_eq!(sentence(0, 7, 0), "Up to 7 dead letters remain.");
        assert_eq!(sentence(629, 2, 0), "629 dead letters remain. The status of 2 more is unknown.");
    }
}
