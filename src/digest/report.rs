//! The contents of a digest. A webhook and the API get these types as JSON, and `text` puts them into words.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{CauseId, Name, Time};

/// What happened to dead letters in one period, by owner.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Digest {
    pub from: Time,
    pub until: Time,
    /// The sources that dlqd cannot see now. Their part of the digest may be incomplete.
    pub unobserved_sources: Vec<Name>,
    /// The owners with something to report, by name. The queues with no owner come last.
    pub owners: Vec<OwnerDigest>,
}

/// The part of a digest about the queues of one owner. Each list starts with what matters most.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct OwnerDigest {
    /// Null for the queues that have no owner in the config.
    pub owner: Option<String>,
    /// The causes that a job type had for the first time in this period.
    pub new_causes: DigestList<DigestCause>,
    /// The causes that kill jobs steadily, and are recent, growing, or take a notable share of their job type.
    pub slow_leaks: DigestList<DigestCause>,
    /// The bursts of known causes that raised no alert, because they were no worse than usual.
    pub recurring_bursts: DigestList<DigestBursts>,
    /// The queues in which the broker will soon delete dead letters.
    pub expiring: DigestList<DigestQueue>,
    /// The queues that hold dead letters, or whose depth is unknown.
    pub waiting: DigestList<DigestQueue>,
}

/// The first entries of a list that may be long.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DigestList<T> {
    pub entries: Vec<T>,
    /// How many there are in all, including those that are not listed.
    pub total: usize,
}

/// One cause in one job type.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DigestCause {
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    pub cause: CauseId,
    pub title: String,
    pub first_seen: Time,
    /// The number of its dead letters in the period.
    pub dead_letters: u64,
    /// False when dlqd may have missed some, so that `dead_letters` is a lower bound.
    pub complete: bool,
    /// How many it would have had at the rate of the week before. Null when that is not known, as for a new cause.
    pub usual: Option<f64>,
    /// The share of the job type's jobs that died of it. Null when the job type's throughput is unknown.
    pub failure_share: Option<f64>,
    /// Whether an alert named it in the period.
    pub alerted: bool,
}

/// The usual bursts of one cause in one job type.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DigestBursts {
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    /// Null when the bursts are those of the job type as a whole.
    pub cause: Option<CauseId>,
    pub title: Option<String>,
    pub bursts: u32,
    pub dead_letters: u64,
    /// The number of dead letters in the largest burst.
    pub largest: u64,
}

/// The dead letters that wait in one queue.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DigestQueue {
    pub source: Name,
    pub queue: Name,
    /// Null when it is unknown.
    pub depth: Option<u64>,
    pub depth_estimated: bool,
    pub oldest_at: Option<Time>,
    /// When retention or a TTL will next delete one.
    pub expires_at: Option<Time>,
}

impl<T> DigestList<T> {
    /// The most entries in a list. More would make a webhook's call large, and the digest too long to read.
    const MAX_ENTRIES: usize = 20;

    pub(super) fn push(&mut self, entry: T) {
        self.total += 1;
        if self.entries.len() < Self::MAX_ENTRIES {
            self.entries.push(entry);
        }
    }
}

impl<T> Default for DigestList<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), total: 0 }
    }
}
