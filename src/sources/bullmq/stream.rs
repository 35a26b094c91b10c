//! Reads a queue's event stream: the Redis stream to which BullMQ adds an entry whenever a job changes state.
//!
//! BullMQ trims the stream, by default to its last 10,000 entries.

use std::fmt;

use redis::{Cmd, Value, cmd};
use serde::{Deserialize, Serialize};

use super::queue::BullQueue;
use crate::sources::SourceError;
use crate::sources::redis::{Connections, ReplyExt, command};

/// Larger pages need fewer round trips. This many events hold Redis for under a millisecond.
pub const EVENTS_PER_PAGE: usize = 1000;

/// The id of a stream entry. Ids rise with time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId {
    /// The time by Redis's clock.
    pub millis: u64,
    pub sequence: u64,
}

pub struct StreamEntry {
    pub id: StreamId,
    /// It is empty for an event of the whole queue, and for events that dlqd ignores.
    pub job_id: Vec<u8>,
    pub event: JobEvent,
}

#[derive(Debug, PartialEq)]
pub enum JobEvent {
    /// A job was created. `replay_id` is set when dlqd made it from an envelope.
    Added {
        name: Option<String>,
        replay_id: Option<String>,
    },
    /// A worker started the job.
    Active,
    /// The job was delayed or put back in line. For a job that was running, this is an automatic retry.
    Deferred,
    /// A flow's parent began to wait for its children.
    AwaitsChildren,
    /// The job's worker stopped answering.
    Stalled,
    /// The job went from `failed` to `waiting`. This is a replay, but BullMQ 4 and early 5 also announce an automatic
    /// retry in this way. dlqd's own replays add both fields, since the job may be gone before its hash can be read.
    Requeued {
        name: Option<String>,
        replay_id: Option<String>,
    },
    /// The job succeeded. Only the versions that keep retries and replays apart name the job's previous state here.
    Completed {
        names_previous_state: bool,
    },
    /// The job failed for the last time.
    Failed {
        reason: Option<String>,
    },
    /// Someone removed the job.
    Removed {
        from_failed_set: bool,
    },
    /// `Queue.clean` removed this many jobs. The event does not say which.
    Cleaned {
        count: u64,
    },
    Other,
}

/// The size and the two ends of a stream, from `XINFO STREAM`.
#[derive(Clone, Copy, Debug)]
pub struct StreamInfo {
    pub length: u64,
    /// How many entries were ever written. Redis before 7 does not say.
    pub entries_added: Option<u64>,
    /// `None` when the stream is empty.
    pub first: Option<StreamId>,
    pub last: StreamId,
}

impl StreamInfo {
    pub fn command(queue: &BullQueue) -> Cmd {
        let mut command = cmd("XINFO");
        command.arg("STREAM").arg(queue.key("events"));
        command
    }

    /// Returns `None` when the queue has no stream.
    pub async fn read(redis: &Connections, queue: &BullQueue) -> Result<Option<Self>, SourceError> {
        Ok(Self::parse(&redis.call(queue, Self::command(queue)).await?))
    }

    pub fn parse(reply: &Value) -> Option<Self> {
        Some(Self {
            length: reply.field("length").count()?,
            entries_added: reply.field("entries-added").count(),
            first: StreamId::parse(reply.field("first-entry").item(0)),
            last: StreamId::parse(reply.field("last-generated-id"))?,
        })
    }

    /// How many entries were trimmed away. Returns `None` before Redis 7.
    pub fn trimmed(&self) -> Option<u64> {
        self.entries_added.map(|added| added.saturating_sub(self.length))
    }

    /// Whether the stream is known to hold every event since the queue was created.
    pub fn is_untrimmed(&self) -> bool {
        self.trimmed() == Some(0)
    }

    /// The time that the stream spans. Returns `None` until the stream is known to be full.
    pub fn cover_seconds(&self) -> Option<f64> {
        (self.trimmed()? > 0).then(|| self.span_millis() as f64 / 1000.0)
    }

    /// An id that about `count` entries come after, assuming that they were written at an even rate.
    pub fn id_before_last(&self, count: u64) -> StreamId {
        if self.length <= count {
            return StreamId::default();
        }
        StreamId { millis: self.last.millis - self.span_millis().saturating_mul(count) / self.length, sequence: 0 }
    }

    fn span_millis(&self) -> u64 {
        self.last.millis.saturating_sub(self.first.unwrap_or(self.last).millis)
    }
}

impl StreamEntry {
    /// The command that reads up to `limit` entries after `after`, up to and including `until`.
    pub fn command(queue: &BullQueue, after: StreamId, until: StreamId, limit: usize) -> Cmd {
        command("XRANGE", queue.key("events"), (after.next().to_string(), until.to_string(), "COUNT", limit))
    }

    /// Reads the next page, and moves `after` to its end. After the last page, `after` equals `until`.
    pub async fn read_page(
        redis: &Connections,
        queue: &BullQueue,
        after: &mut StreamId,
        until: StreamId,
    ) -> Result<Vec<Self>, SourceError> {
        if *after >= until {
            return Ok(Vec::new());
        }
        let limit = EVENTS_PER_PAGE * redis.master(queue).batch_scale();
        let entries = Self::parse_all(&redis.call(queue, Self::command(queue, *after, until, limit)).await?);
        *after = entries.get(limit - 1).map_or(until, |last| last.id);
        Ok(entries)
    }

    pub fn parse_all(reply: &Value) -> Vec<Self> {
        reply.items().iter().filter_map(Self::parse).collect()
    }

    fn parse(entry: &Value) -> Option<Self> {
        let fields = entry.item(1);
        let text = |name| fields.field(name).clone().into_text();
        let previous_state = || fields.field("prev").text();
        let event = match fields.field("event").text().unwrap_or_default() {
            "added" => JobEvent::Added { name: text("name"), replay_id: text("replayId") },
            "active" => JobEvent::Active,
            "delayed" => JobEvent::Deferred,
            "waiting" if previous_state() == Some("active") => JobEvent::Deferred,
            "waiting" if previous_state() == Some("failed") => {
                JobEvent::Requeued { name: text("name"), replay_id: text("replayId") }
            }
            "waiting-children" => JobEvent::AwaitsChildren,
            "stalled" => JobEvent::Stalled,
            "completed" => JobEvent::Completed { names_previous_state: previous_state().is_some() },
            "failed" => JobEvent::Failed { reason: text("failedReason") },
            "removed" => JobEvent::Removed { from_failed_set: previous_state() == Some("failed") },
            "cleaned" => JobEvent::Cleaned { count: fields.field("count").count().unwrap_or_default() },
            _ => JobEvent::Other,
        };
        let job_id = if event == JobEvent::Other { &[] } else { fields.field("jobId").bytes().unwrap_or_default() };
        Some(Self { id: StreamId::parse(entry.item(0))?, job_id: job_id.to_vec(), event })
    }
}

impl StreamId {
    pub const MAX: Self = Self { millis: u64::MAX, sequence: u64::MAX };

    pub fn parse(reply: &Value) -> Option<Self> {
        let (millis, sequence) = reply.text()?.split_once('-')?;
        Some(Self { millis: millis.parse().ok()?, sequence: sequence.parse().ok()? })
    }

    /// The lowest id that is higher than this one.
    pub fn next(self) -> Self {
        match self.sequence.checked_add(1) {
            Some(sequence) => Self { sequence, ..self },
            None => Self { millis: self.millis.saturating_add(1), sequence: 0 },
        }
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.millis, self.sequence)
    }
}
