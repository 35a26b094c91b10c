//! Events: everything that dlqd learns, in the order in which it learned it.
//!
//! The ledger stores events in its journal, and `dlqd export` prints them. Every alert follows from their sequence, so
//! a backtest of an export gives the same alerts. The serialized names are public, and must not change.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Cause, CauseId, Globs, Name, Time};

/// A fact, with its source and its times. Any personal data in it has been masked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    #[serde(flatten)]
    pub fact: Fact,
    /// When it happened. This is never later than `seen_at`.
    pub at: Time,
    /// When dlqd learned of it. From one event to the next, this goes back only at a `Fact::ClockJumped`.
    pub seen_at: Time,
    pub source: Name,
}

/// What an event says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Fact {
    /// A job or message has failed for good.
    DeadLetter(Death),
    /// A service was deployed. This concerns the queues of every source, not only those of the event's own.
    Deploy(Deploy),
    /// A dead letter was run again, by dlqd or by anyone else, and that run has ended.
    Replay {
        queue: Name,
        /// `None` when only the id is known, which can happen with a pushed outcome.
        job_type: Option<Name>,
        id: Option<String>,
        outcome: Outcome,
        /// The id that dlqd gave to the replay, if dlqd sent it.
        replay_id: Option<String>,
    },
    /// The number of jobs since the last such event, including those that failed.
    /// Pushed throughput is used for any source that reports none of its own for the queue.
    Throughput {
        /// The queue that producers write to.
        queue: Name,
        job_type: Option<Name>,
        count: u64,
    },
    /// The source has finished reporting the dead letters that were in a queue when dlqd first watched it.
    BacklogRead {
        queue: Name,
        /// The time since which those dead letters include every death. `None` when that cannot be known.
        complete_since: Option<Time>,
    },
    /// The contents of a queue have changed. The figures hold until the next such event. See `QueueState`.
    Depth { queue: Name, depth: Option<u64>, oldest_at: Option<Time>, expires_at: Option<Time> },
    /// The queue no longer exists, or is no longer watched.
    QueueGone { queue: Name },
    /// The broker dropped events before dlqd could read them. Some may have been deaths.
    Missed { queue: Name, count: u64 },
    /// Retention or a TTL deleted dead letters that nobody had dealt with.
    Expired { queue: Name, count: u64 },
    /// dlqd has started or stopped being able to observe the source.
    #[serde(rename = "sight")]
    SourceStatus {
        /// The new status. The field has this name in exports and in the API.
        sight: SourceStatus,
        /// Why the source is down, if it is.
        reason: Option<String>,
    },
    /// Producers were told to slow down, or to speed up again.
    Throttled {
        /// The queue that producers write to.
        queue: Name,
        /// `None` means every job type.
        job_type: Option<Name>,
        /// `None` means every version.
        version: Option<Name>,
        /// The share of jobs to let through, from 0 to 1.
        admit: f64,
        /// True while the throttle is being lifted in steps. It tightens again if the failures return.
        recovering: bool,
        reason: String,
    },
    /// A person marked the cause as fixed. If it returns, that is a regression.
    CauseResolved {
        cause: CauseId,
        /// The only queues in which a return counts. `None` means every queue.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        queues: Option<Vec<Name>>,
    },
    /// The way of grouping errors has changed, so a known error may now have a new cause id.
    Regrouped,
    /// The system clock was set forwards or back. This event and later ones carry the new time.
    ClockJumped { by_millis: i64 },
    /// A job has failed for the first time, and will be tried again. It is no dead letter, and only the detector
    /// uses it. Its queue is the name of its own with `RETRYING` at the end.
    FirstFailure(Death),
    /// The next dead letter is a job that dlqd has just replayed. Only the detector uses it, to see no spike in it.
    ReplayReturned { queue: Name, job_type: Name },
}

/// A keyed hash of what makes a death unique, such as its queue, job id and time.
/// Two reports with the same identity are one death. Unlike the id itself, the hash is safe to store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity(pub u64);

/// One dead letter, after masking. It never holds the payload.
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
    /// The id of the job or message. If it is masked, it ends in `~` and a keyed hash, as a masked field does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The error message. It is empty when none was recorded.
    pub error: String,
    /// How many deaths this stands for. It is above 1 when dlqd saw only that the queue grew by so many.
    pub count: u32,
    /// True when it was already in the queue when dlqd first watched it. It then does not count as inflow.
    pub backlog: bool,
    /// How often the job was tried.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enqueued_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_failed_at: Option<Time>,
    /// The version of its producer or its schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Name>,
    /// The payload fields that the source's `keep` setting names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
    /// `None` when a second report of this death could not be recognised.
    #[serde(skip)]
    pub identity: Option<Identity>,
    /// More detail. Only the few deaths of each cause that are kept as examples have it.
    #[serde(skip)]
    pub sample: Option<Sample>,
    #[serde(skip)]
    pub detail: RowDetail,
}

impl Death {
    /// The queue that producers write to.
    pub fn producer_queue(&self) -> &Name {
        self.origin.as_ref().unwrap_or(&self.queue)
    }
}

/// What a dead letter's row holds beyond the journal.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowDetail {
    /// `None` when the broker has no name for it.
    pub key: Option<LetterKey>,
    pub stack: Option<Arc<SharedStack>>,
    /// True when dlqd saw only that the queue grew. Such deaths get no row.
    pub is_count_only: bool,
}

/// The name of a dead letter within its queue, in a form that is safe to store.
///
/// It is a keyed hash of the job's id, or else a position in a log. A job that dies again may have the same key again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LetterKey(pub u64);

impl LetterKey {
    /// A position has this bit, then 16 bits of partition, and then the offset. A hash never has this bit.
    const POSITION_BIT: u64 = 1 << 63;
    const OFFSET_BITS: u32 = 47;

    pub fn from_hash(hash: Identity) -> Self {
        Self(hash.0 >> 1)
    }

    /// The key of a position in a log. Keys sort as their offsets do. Offsets beyond 140 trillion share the last key.
    pub fn from_position(partition: u16, offset: u64) -> Self {
        let last_offset = (1 << Self::OFFSET_BITS) - 1;
        Self(Self::POSITION_BIT | u64::from(partition) << Self::OFFSET_BITS | offset.min(last_offset))
    }

    /// The partition and the offset, if this is the key of a position.
    pub fn position(self) -> Option<(u16, u64)> {
        let offset = self.0 & ((1 << Self::OFFSET_BITS) - 1);
        (self.0 & Self::POSITION_BIT != 0).then_some(((self.0 >> Self::OFFSET_BITS) as u16, offset))
    }
}

/// A masked stack trace without its error message, so that many dead letters can share it.
#[derive(Debug, PartialEq)]
pub struct SharedStack {
    /// A hash of the text.
    pub id: i64,
    pub text: String,
}

/// The detail that is kept for an example of a cause.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// The masked stack trace.
    pub stack: Option<String>,
}

/// A notice that a version of a service was deployed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Deploy {
    pub service: Name,
    pub version: Name,
    /// The queues that it can affect. A pattern may match a dead letter queue, or the queue that feeds it.
    /// With no pattern, it can affect every queue.
    pub queues: Globs,
    /// A link to the commit or the pipeline run.
    pub url: Option<String>,
}

/// How the replay of one dead letter ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed,
    /// It was sent, but dlqd could not see what happened to it.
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

/// Whether dlqd can observe a source. One that never reports a status, such as a file of events, is always up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Sight)]
pub enum SourceStatus {
    /// dlqd was not running, or has not connected yet. The source is unobserved, but nothing is known to be wrong.
    Starting,
    Up,
    /// dlqd cannot reach or read the broker.
    Down,
    /// The source is no longer in the config.
    Removed,
}
