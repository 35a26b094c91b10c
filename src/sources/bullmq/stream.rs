//! A queue's event stream, and a cursor that knows exactly how much of it was lost.

use std::fmt;

use redis::{Cmd, Value, cmd};
use serde::{Deserialize, Serialize};

use super::link::{Link, on};
use super::queue::Queue;
use super::reply::Reply;
use crate::sources::SourceError;

/// Costs Redis under a millisecond.
pub const PAGE: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId {
    /// By Redis's clock.
    pub millis: u64,
    pub sequence: u64,
}

pub struct Entry {
    pub id: StreamId,
    /// Empty for an event of the whole queue.
    pub job: Vec<u8>,
    pub event: Event,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    Added {
        name: Option<String>,
        replay_id: Option<String>,
    },
    Active,
    /// Delayed or put back. For a job that was running, that is a retry.
    Deferred,
    AwaitsChildren,
    Stalled,
    /// `waiting` after `failed`: a replay, but in BullMQ 4 and early 5 also a retry without backoff.
    /// dlqd's own also names the job, which may be done and removed before its hash can be read.
    Revived {
        name: Option<String>,
        replay_id: Option<String>,
    },
    /// Only versions that keep retries and replays apart say what the state was before.
    Completed {
        names_prev: bool,
    },
    Failed {
        reason: Option<String>,
    },
    Removed,
    /// Some jobs were removed; it does not say which.
    Cleaned,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Info {
    pub length: u64,
    /// Entries ever written. Absent before Redis 7.
    pub added: Option<u64>,
    pub first: Option<StreamId>,
    pub last: StreamId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// Everything up to here has been read or written off.
    pub id: StreamId,
    /// How many entries that is, counted from the stream's creation.
    consumed: Option<u64>,
    /// `id` was seen in the stream, and is not just a time to start from.
    anchored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gap {
    /// Exact from Redis 7 on, and otherwise a lower bound.
    pub missed: u64,
    /// The stream was deleted or rolled back, so job ids may now mean other jobs.
    pub reset: bool,
}

impl Cursor {
    pub fn after(id: StreamId) -> Self {
        Self { id, consumed: None, anchored: false }
    }

    /// For a stream that was created after `id`, so that whatever it has trimmed was missed.
    pub fn before_creation(id: StreamId) -> Self {
        Self { consumed: Some(0), ..Self::after(id) }
    }

    /// Moves past a page of `read` entries that ends at `last_read`, taken in one transaction with `info`.
    pub fn advance(&mut self, info: Option<Info>, read: usize, last_read: Option<StreamId>) -> Option<Gap> {
        let lost = |missed| Some(Gap { missed, reset: false });
        let reset = |missed| Some(Gap { missed, reset: true });
        let Some(info) = info else {
            let existed = std::mem::replace(self, Self::before_creation(self.id)).anchored;
            return reset(0).filter(|_| existed);
        };
        let mut gap = None;
        if info.last > self.id && info.first.is_none_or(|first| first > self.id) {
            gap = match (info.trimmed(), self.consumed) {
                (Some(trimmed), Some(consumed)) if trimmed < consumed => reset(trimmed),
                (Some(trimmed), Some(consumed)) => lost(trimmed - consumed).filter(|_| trimmed > consumed),
                _ => lost(1).filter(|_| self.anchored),
            };
            self.consumed = info.trimmed();
        } else if !self.anchored {
            self.consumed = None;
        } else if info.last < self.id {
            gap = reset(0);
        }
        self.consumed = self.consumed.map(|consumed| consumed + read as u64);
        self.anchored = true;
        match last_read {
            Some(id) if read >= PAGE => self.id = id,
            _ => {
                // A rollback that new events have already covered shows only in the count.
                let miscounted = self.consumed.is_some() && self.consumed != info.added;
                gap = gap.or(lost(0).filter(|_| miscounted));
                self.id = info.last;
                self.consumed = info.added;
            }
        }
        gap
    }
}

impl Info {
    pub fn command(queue: &Queue) -> Cmd {
        let mut command = cmd("XINFO");
        command.arg("STREAM").arg(queue.key("events"));
        command
    }

    pub async fn read(link: &Link, queue: &Queue) -> Result<Option<Self>, SourceError> {
        Ok(Self::parse(&link.call(queue, Self::command(queue)).await?))
    }

    pub fn parse(reply: &Value) -> Option<Self> {
        Some(Self {
            length: reply.field("length").count()?,
            added: reply.field("entries-added").count(),
            first: StreamId::parse(reply.field("first-entry").item(0)),
            last: StreamId::parse(reply.field("last-generated-id"))?,
        })
    }

    pub fn trimmed(&self) -> Option<u64> {
        self.added.map(|added| added.saturating_sub(self.length))
    }

    /// It still holds every event since the queue was created.
    pub fn is_whole(&self) -> bool {
        self.trimmed() == Some(0)
    }

    /// The time that the stream spans once it is full.
    pub fn cover_seconds(&self) -> Option<f64> {
        let span = self.last.millis.saturating_sub(self.first.unwrap_or(self.last).millis);
        self.trimmed().filter(|&trimmed| trimmed > 0).map(|_| span as f64 / 1000.0)
    }

    /// An id that about `count` entries follow, if they came evenly.
    pub fn id_before_last(&self, count: u64) -> StreamId {
        let span = self.last.millis.saturating_sub(self.first.unwrap_or(self.last).millis);
        match self.length > count {
            true => StreamId { millis: self.last.millis - span.saturating_mul(count) / self.length, sequence: 0 },
            false => StreamId::default(),
        }
    }
}

impl Entry {
    pub fn command(queue: &Queue, after: StreamId, until: StreamId) -> Cmd {
        on(queue.key("events"), "XRANGE", (after.next().to_string(), until.to_string(), "COUNT", PAGE))
    }

    /// Reads the next page, and moves `after` to its end. An empty page is the last.
    pub async fn page(
        link: &Link,
        queue: &Queue,
        after: &mut StreamId,
        until: StreamId,
    ) -> Result<Vec<Self>, SourceError> {
        if *after >= until {
            return Ok(Vec::new());
        }
        let entries = Self::parse_all(&link.call(queue, Self::command(queue, *after, until)).await?);
        *after = entries.get(PAGE - 1).map_or(until, |last| last.id);
        Ok(entries)
    }

    pub fn parse_all(reply: &Value) -> Vec<Self> {
        reply.items().iter().filter_map(Self::parse).collect()
    }

    fn parse(entry: &Value) -> Option<Self> {
        let fields = entry.item(1);
        let text = |name| fields.field(name).clone().into_text();
        let prev = || fields.field("prev").text();
        let event = match fields.field("event").text().unwrap_or_default() {
            "added" => Event::Added { name: text("name"), replay_id: text("replayId") },
            "active" => Event::Active,
            "delayed" => Event::Deferred,
            "waiting" if prev() == Some("active") => Event::Deferred,
            "waiting" if prev() == Some("failed") => Event::Revived { name: text("name"), replay_id: text("replayId") },
            "waiting-children" => Event::AwaitsChildren,
            "stalled" => Event::Stalled,
            "completed" => Event::Completed { names_prev: prev().is_some() },
            "failed" => Event::Failed { reason: text("failedReason") },
            "removed" => Event::Removed,
            "cleaned" => Event::Cleaned,
            _ => Event::Other,
        };
        let job = if event == Event::Other { &[] } else { fields.field("jobId").bytes().unwrap_or_default() };
        Some(Self { id: StreamId::parse(entry.item(0))?, job: job.to_vec(), event })
    }
}

impl StreamId {
    pub const MAX: Self = Self { millis: u64::MAX, sequence: u64::MAX };

    pub fn parse(reply: &Value) -> Option<Self> {
        let (millis, sequence) = reply.text()?.split_once('-')?;
        Some(Self { millis: millis.parse().ok()?, sequence: sequence.parse().ok()? })
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    fn id(millis: u64) -> StreamId {
        StreamId { millis, sequence: 0 }
    }

    /// Reads one page of a stream that holds an entry for each millisecond in `first..=last`.
    fn read(cursor: &mut Cursor, first: u64, last: u64, added: Option<u64>) -> (u64, Option<Gap>) {
        let info = Info { length: last + 1 - first, added, first: Some(id(first)), last: id(last) };
        let page: Vec<_> = (first..=last).map(id).filter(|&id| id > cursor.id).take(PAGE).collect();
        (page.len() as u64, cursor.advance(Some(info), page.len(), page.last().copied()))
    }

    #[test]
    fn read_and_missed_add_up_to_written() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut cursor = Cursor::before_creation(id(0));
        let mut written = 0;
        let mut accounted = 0;
        for round in 0..500 {
            written += if round < 490 { random.u64(1..1900) } else { 0 };
            let (read, gap) = read(&mut cursor, written.saturating_sub(2500) + 1, written, Some(written));
            assert!(gap.is_none_or(|gap| gap.missed > 0 && !gap.reset));
            accounted += read + gap.map_or(0, |gap| gap.missed);
        }
        assert_eq!(accounted, written);
    }

    #[test]
    fn a_stream_that_was_replaced_or_rolled_back_is_noticed() {
        let mut settled = Cursor::after(id(50));
        assert_eq!(read(&mut settled, 41, 100, Some(100)), (50, None));
        let reset = |missed| Some(Gap { missed, reset: true });
        assert_eq!(read(&mut { settled }, 201, 210, Some(13)), (10, reset(3)));
        assert_eq!(read(&mut { settled }, 41, 90, Some(90)), (0, reset(0)));
        assert_eq!(settled.advance(None, 0, None), reset(0));
        assert_eq!(settled.advance(None, 0, None), None);
        assert_eq!(read(&mut settled, 201, 210, Some(10)), (10, None));
    }

    #[test]
    fn before_redis_7_a_gap_counts_as_one() {
        let mut cursor = Cursor::after(id(0));
        assert_eq!(read(&mut cursor, 1, 10, None), (10, None));
        assert_eq!(read(&mut cursor, 10, 20, None), (10, None));
        assert_eq!(read(&mut cursor, 50, 59, None), (10, Some(Gap { missed: 1, reset: false })));
    }
}
