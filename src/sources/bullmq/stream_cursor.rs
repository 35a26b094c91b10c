//! A position in a queue's event stream that also counts the events that dlqd missed.
//!
//! BullMQ trims the stream, so events can be gone before they are read. Redis 7 says how many entries were trimmed
//! in all. Whatever was trimmed beyond the entries that the cursor has consumed was missed.

use serde::{Deserialize, Serialize};

use super::stream::{StreamId, StreamInfo};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamCursor {
    /// Every entry up to this id has been read, or counted as missed.
    pub id: StreamId,
    /// How many entries that is since the stream was created. `None` while it is not known.
    consumed: Option<u64>,
    /// True when `id` was seen in the stream. At first it is only a time to start from.
    #[serde(rename = "anchored")]
    has_seen_stream: bool,
}

/// A break in the events that were read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamGap {
    /// How many events were missed. It is exact from Redis 7 on, and a lower bound before.
    pub missed: u64,
    /// True when the stream was deleted or rolled back, so that job ids may now mean other jobs.
    pub was_reset: bool,
}

impl StreamCursor {
    /// Starts after `id`, in a stream that may be older than that.
    pub fn after(id: StreamId) -> Self {
        Self { id, consumed: None, has_seen_stream: false }
    }

    /// Starts in a stream that was created after `id`. Whatever it has trimmed counts as missed.
    pub fn before_creation(id: StreamId) -> Self {
        Self { consumed: Some(0), ..Self::after(id) }
    }

    /// Moves past a page of `read` entries, and returns the gap before them, if there is one.
    ///
    /// `info` must describe the same instant as the page, and is `None` when the stream does not exist.
    /// `cut_off_at` is the page's last id if the page was full, and `None` if it reached the end of the stream.
    pub fn advance(
        &mut self,
        info: Option<StreamInfo>,
        read: usize,
        cut_off_at: Option<StreamId>,
    ) -> Option<StreamGap> {
        let Some(info) = info else {
            let was_deleted = self.has_seen_stream;
            *self = Self::before_creation(self.id);
            return was_deleted.then_some(StreamGap::reset(0));
        };
        let mut gap = None;
        let starts_after_cursor = info.last > self.id && info.first.is_none_or(|first| first > self.id);
        if starts_after_cursor {
            gap = match (info.trimmed(), self.consumed) {
                (Some(trimmed), Some(consumed)) if trimmed < consumed => Some(StreamGap::reset(trimmed)),
                (Some(trimmed), Some(consumed)) if trimmed > consumed => Some(StreamGap::trimmed(trimmed - consumed)),
                (Some(_), Some(_)) => None,
                _ => self.has_seen_stream.then_some(StreamGap::trimmed(1)),
            };
            self.consumed = info.trimmed();
        } else if !self.has_seen_stream {
            self.consumed = None;
        } else if info.last < self.id {
            gap = Some(StreamGap::reset(0));
        }
        self.consumed = self.consumed.map(|consumed| consumed + read as u64);
        self.has_seen_stream = true;

        if let Some(id) = cut_off_at {
            self.id = id;
            return gap;
        }
        // A rollback that newer events have already covered shows only in the count.
        if gap.is_none() && self.consumed.is_some() && self.consumed != info.entries_added {
            gap = Some(StreamGap::trimmed(0));
        }
        self.id = info.last;
        self.consumed = info.entries_added;
        gap
    }
}

impl StreamGap {
    fn trimmed(missed: u64) -> Self {
        Self { missed, was_reset: false }
    }

    fn reset(missed: u64) -> Self {
        Self { missed, was_reset: true }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 1000;

    fn id(millis: u64) -> StreamId {
        StreamId { millis, sequence: 0 }
    }

    /// Reads one page of a stream that holds an entry for each millisecond in `first..=last`.
    fn read(cursor: &mut StreamCursor, first: u64, last: u64, entries_added: Option<u64>) -> (u64, Option<StreamGap>) {
        let info = StreamInfo { length: last + 1 - first, entries_added, first: Some(id(first)), last: id(last) };
        let page: Vec<_> = (first..=last).map(id).filter(|&id| id > cursor.id).take(PAGE).collect();
        (page.len() as u64, cursor.advance(Some(info), page.len(), page.get(PAGE - 1).copied()))
    }

    #[test]
    fn read_and_missed_add_up_to_written() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut cursor = StreamCursor::before_creation(id(0));
        let mut written = 0;
        let mut accounted = 0;
        for round in 0..500 {
            written += if round < 490 { random.u64(1..1900) } else { 0 };
            let (read, gap) = read(&mut cursor, written.saturating_sub(2500) + 1, written, Some(written));
            assert!(gap.is_none_or(|gap| gap.missed > 0 && !gap.was_reset));
            accounted += read + gap.map_or(0, |gap| gap.missed);
        }
        assert_eq!(accounted, written);
    }

    #[test]
    fn a_stream_that_was_replaced_or_rolled_back_is_noticed() {
        let mut settled = StreamCursor::after(id(50));
        assert_eq!(read(&mut settled, 41, 100, Some(100)), (50, None));
        let reset = |missed| Some(StreamGap::reset(missed));
        assert_eq!(read(&mut { settled }, 201, 210, Some(13)), (10, reset(3)));
        assert_eq!(read(&mut { settled }, 41, 90, Some(90)), (0, reset(0)));
        assert_eq!(settled.advance(None, 0, None), reset(0));
        assert_eq!(settled.advance(None, 0, None), None);
        assert_eq!(read(&mut settled, 201, 210, Some(10)), (10, None));
    }

    #[test]
    fn before_redis_7_a_gap_counts_as_one() {
        let mut cursor = StreamCursor::after(id(0));
        assert_eq!(read(&mut cursor, 1, 10, None), (10, None));
        assert_eq!(read(&mut cursor, 10, 20, None), (10, None));
        assert_eq!(read(&mut cursor, 50, 59, None), (10, Some(StreamGap::trimmed(1))));
    }
}
