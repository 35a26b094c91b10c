use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Cause, CauseId, Globs, Name, Time};

/// One masked entry of the history. The ledger stores these, `export` prints them, and every
/// decision is a function of their sequence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    #[serde(flatten)]
    pub fact: Fact,
    /// When it happened; never later than `seen_at`.
    pub at: Time,
    /// When dlqd learned of it. It falls only at a `ClockJumped`.
    pub seen_at: Time,
    pub source: Name,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Fact {
    DeadLetter(Death),
    /// Concerns every source, whichever carried it.
    Deploy(Deploy),
    /// A replay, by anyone, has ended.
    Replay {
        queue: Name,
        /// `None` when only the id is known, as for a pushed outcome.
        job_type: Option<Name>,
        id: Option<String>,
        outcome: Outcome,
        /// Set when dlqd itself sent the replay.
        replay_id: Option<String>,
    },
    /// Jobs since the last such event, failed ones included. `queue` is the one that producers
    /// write to. Pushed throughput serves any source that reports none of its own for the queue.
    Throughput {
        queue: Name,
        job_type: Option<Name>,
        count: u64,
    },
    /// The backlog found at first sight of a queue has been reported in full.
    BacklogRead {
        queue: Name,
        /// No death since then is missing from that backlog. `None` when the past cannot be known.
        complete_since: Option<Time>,
    },
    /// A queue's contents changed. The last one stands until the next.
    Depth {
        queue: Name,
        depth: Option<u64>,
        oldest_at: Option<Time>,
        expires_at: Option<Time>,
    },
    /// The queue no longer exists, or is no longer watched.
    QueueGone {
        queue: Name,
    },
    /// Broker events that dlqd could not read. Some may have been deaths.
    Missed {
        queue: Name,
        count: u64,
    },
    /// Unresolved dead letters that retention or a TTL deleted.
    Expired {
        queue: Name,
        count: u64,
    },
    /// Whether dlqd can see the source.
    #[serde(rename = "sight")]
    SourceStatus {
        sight: SourceStatus,
        reason: Option<String>,
    },
    /// The share of a job type that producers are told to let through. `queue` is as in `Throughput`.
    Throttled {
        queue: Name,
        job_type: Option<Name>,
        version: Option<Name>,
        admit: f64,
        /// It is being lifted in steps, which may yet fail.
        recovering: bool,
        reason: String,
    },
    /// A person marked the cause as fixed, so its return is a regression.
    CauseResolved {
        cause: CauseId,
    },
    /// The grouping method or the user's rules changed, so known trouble may come under new cause ids.
    Regrouped,
    /// The wall clock was set. This event and later ones carry the new time.
    ClockJumped {
        by_millis: i64,
    },
}

/// A keyed hash of a death's coordinates in its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    /// The dead letter queue.
    pub queue: Name,
    /// The queue or topic that producers write to, where that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Name>,
    pub job_type: Name,
    #[serde(flatten)]
    pub cause: Arc<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub error: String,
    /// Above 1 when a rise in depth stands for several deaths.
    pub count: u32,
    /// It was already there when dlqd first watched: history, not inflow.
    pub backlog: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enqueued_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_failed_at: Option<Time>,
    /// Of the producer or the event schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Name>,
    /// Payload fields that the user named.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
    #[serde(skip)]
    pub identity: Option<Identity>,
    /// Set on the few deaths of each cause that are kept as examples.
    #[serde(skip)]
    pub sample: Option<Sample>,
}

impl Death {
    /// The queue that producers write to.
    pub fn producer_queue(&self) -> &Name {
        self.origin.as_ref().unwrap_or(&self.queue)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub stack: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Deploy {
    pub service: Name,
    pub version: Name,
    /// Matched against both a dead letter queue and its origin. Empty means all.
    pub queues: Globs,
    pub url: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed,
    Unknown,
}

impl Outcome {
    pub const ALL: [Self; 3] = [Self::Succeeded, Self::Failed, Self::Unknown];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
        }
    }
}

/// A source that never reports its sight, as in a plain file of events, is always `Up`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Sight)]
pub enum SourceStatus {
    /// dlqd itself was not running from this moment, or has yet to connect. Blind, but no fault of the source.
    Starting,
    Up,
    Down,
    /// The source left the config.
    Removed,
}
