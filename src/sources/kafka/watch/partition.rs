//! What the watcher knows about one partition: how far it has read, which records are there, and when each died.
//!
//! It also decides whether a record is backlog, which was there before dlqd looked, or inflow, which can raise an
//! alert.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};
use crate::sources::kafka::letter::DeathTime;
use crate::sources::kafka::offsets::OffsetSet;
use crate::sources::kafka::shared::{save_all, under};
use crate::sources::kafka::snapshot::PartitionBounds;
use crate::sources::kafka::status::UnresolvedRecords;
use crate::sources::kafka::timeline::DeathTimeline;
use crate::sources::{Cursor, Feed, SourceError, read_cursor};

/// How much older than its arrival a record's timestamp may be. Beyond that, the writer's clock is doubted.
/// It allows for a producer's batching and retries. A longer time would let a slow clock hide a burst.
const SLACK: Span = Span::from_secs(5);

/// How far a partition has been read. It is committed with the deaths before it, so a crash neither loses nor repeats
/// one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct ReadPosition {
    /// The offset to read next.
    next: i64,
    /// The records below this offset were there when dlqd found the partition.
    found_end: i64,
    /// Those of them that died before this time are backlog.
    backlog_until: Time,
    /// Set after the broker lost the end of the log. Below this offset, a record no newer than this time was already
    /// counted.
    counted: Option<(i64, Time)>,
    timeline: DeathTimeline,
}

/// The version also covers the blocks of `PartitionState::held`, which are saved beside the position.
impl Cursor for ReadPosition {
    const VERSION: u32 = 1;

    fn encode(&self) -> String {
        BASE64.encode(postcard::to_stdvec(self).unwrap_or_default())
    }

    fn decode(_version: u32, text: &str) -> Option<Self> {
        postcard::from_bytes(&BASE64.decode(text).ok()?).ok()
    }
}

/// The records that arrived while dlqd was not reading, and the times between which they arrived.
#[derive(Clone, Debug, Default)]
struct UnwatchedRange {
    offsets: Range<i64>,
    from: Time,
    to: Time,
}

#[derive(Debug, Default)]
pub struct PartitionState {
    /// The partition's name in the ledger.
    pub key: String,
    pub bounds: PartitionBounds,
    cursor: ReadPosition,
    /// The committed records that have been read and are still there.
    held: OffsetSet,
    gap: UnwatchedRange,
    /// True when it has changed since it was last saved.
    unsaved: bool,
}

/// How a record that was just read counts.
#[derive(Debug, PartialEq)]
pub enum RecordArrival {
    Backlog,
    Inflow,
    /// It was counted before the broker lost the end of the log.
    Counted,
}

impl PartitionState {
    /// A partition that dlqd sees for the first time.
    pub fn found(key: String, bounds: &PartitionBounds, backlog_until: Time) -> Self {
        let Range { start, end } = bounds.offsets;
        let cursor = ReadPosition { next: start, found_end: end, backlog_until, ..ReadPosition::default() };
        Self { key, bounds: bounds.clone(), cursor, unsaved: true, ..Self::default() }
    }

    /// Reads the partition from the ledger. `None` if it was never saved, or is damaged.
    pub fn restore(key: String, saved: &BTreeMap<String, String>) -> Result<Option<Self>, SourceError> {
        let Some(text) = saved.get(&format!("cursor/{key}")) else { return Ok(None) };
        let Some(cursor) = read_cursor(&format!("the position in the partition {key}"), text)? else { return Ok(None) };
        let mut held = OffsetSet::default();
        for (index, block) in under(saved, &format!("held/{key}")) {
            if held.restore(index, block).is_none() {
                tracing::error!("the ledger's list of the records in the partition {key} is damaged: reading it again");
                return Ok(None);
            }
        }
        Ok(Some(Self { key, cursor, held, ..Self::default() }))
    }

    /// Whether the ledger has a position for the partition, readable or not.
    pub fn was_saved(key: &str, saved: &BTreeMap<String, String>) -> bool {
        saved.contains_key(&format!("cursor/{key}"))
    }

    pub fn save(&mut self, feed: &mut Feed) {
        if std::mem::take(&mut self.unsaved) {
            feed.save_cursor(format!("cursor/{}", self.key), &self.cursor);
            save_all(feed, self.held.take_changes(&format!("held/{}", self.key)));
        }
    }

    pub fn erase(mut self, feed: &mut Feed) {
        self.held.remove(OffsetSet::NONE, 0..i64::MAX);
        feed.forget(format!("cursor/{}", self.key));
        save_all(feed, self.held.take_changes(&format!("held/{}", self.key)));
    }

    pub fn next(&self) -> i64 {
        self.cursor.next
    }

    /// The committed records that have been read and are still there.
    pub fn held(&self) -> &OffsetSet {
        &self.held
    }

    pub fn lag(&self) -> i64 {
        (self.bounds.offsets.end - self.cursor.next).max(0)
    }

    pub fn has_backlog(&self) -> bool {
        self.cursor.next < self.cursor.found_end
    }

    pub fn is_in_gap(&self) -> bool {
        self.cursor.next < self.gap.offsets.end
    }

    /// Notes that reading starts again. The unread records arrived between the two times.
    pub fn resume(&mut self, from: Time, to: Time) {
        self.gap = UnwatchedRange { offsets: self.cursor.next..self.bounds.offsets.end, from: from.min(to), to };
    }

    /// Takes in the next record, and says how it counts and when it died.
    ///
    /// `stamped` is the time of death that the record gives, and `stamp` the time from which its retention counts.
    /// `horizon` is a time at which no record beyond the gap existed yet.
    pub fn read(
        &mut self,
        offset: i64,
        stamped: Option<DeathTime>,
        stamp: Time,
        horizon: Time,
        now: Time,
    ) -> (RecordArrival, DeathTime) {
        let ReadPosition { found_end, backlog_until, counted, .. } = self.cursor;
        let is_old = backlog_until == Time::MAX || stamped.is_some_and(|it| it.exact && it.at + SLACK < backlog_until);
        let as_stamped = stamped.unwrap_or(DeathTime { at: now, exact: false });
        let (arrival, died) = if counted.is_some_and(|(end, newest)| offset < end && stamp <= newest) {
            (RecordArrival::Counted, as_stamped)
        } else if offset < found_end && is_old {
            (RecordArrival::Backlog, as_stamped)
        } else if offset < self.gap.offsets.end {
            (RecordArrival::Inflow, self.gap.place(offset, stamped))
        } else {
            let believed = stamped.filter(|it| it.exact && it.at + SLACK >= horizon.max(self.gap.to).min(now));
            (RecordArrival::Inflow, believed.unwrap_or(DeathTime { at: now, exact: true }))
        };
        self.held.insert(offset);
        self.cursor.timeline.add(offset, died, stamp, now);
        self.cursor.next = offset + 1;
        self.unsaved = true;
        (arrival, died)
    }

    /// Returns true once, for the first new record after the broker lost the end of the log. Call it for each record
    /// that counts.
    pub fn take_rewritten(&mut self) -> bool {
        self.cursor.counted.take().is_some()
    }

    /// Notes that every committed record before `offset` has been read. What an open transaction still hides will be
    /// inflow.
    pub fn reached_end(&mut self, offset: i64) {
        self.unsaved |= offset > self.cursor.next || self.has_backlog();
        self.cursor.next = self.cursor.next.max(offset);
        self.cursor.found_end = self.cursor.found_end.min(self.cursor.next);
        self.gap.offsets.end = self.gap.offsets.end.min(self.cursor.next);
    }

    /// Takes the bounds of a new snapshot.
    /// Returns how many unresolved records retention has deleted, and how many offsets it deleted before they were
    /// read.
    pub fn trim(&mut self, bounds: &PartitionBounds, resolved: &OffsetSet) -> (u64, u64) {
        let start = bounds.offsets.start;
        let moved = start != std::mem::replace(&mut self.bounds, bounds.clone()).offsets.start;
        if !moved && start <= self.cursor.next {
            return (0, 0);
        }
        let expired = self.drop_records(resolved, OffsetSet::NONE, 0..start);
        self.cursor.timeline.forget_before(start);
        let backlog_end = if self.cursor.backlog_until == Time::MAX { self.cursor.found_end } else { 0 };
        let missed = (start - self.cursor.next.max(backlog_end)).max(0);
        self.cursor.next = self.cursor.next.max(start);
        (expired, missed as u64)
    }

    /// Drops the records in `range` that are not in `except`, and returns how many of them were unresolved.
    pub fn drop_records(&mut self, resolved: &OffsetSet, except: &OffsetSet, range: Range<i64>) -> u64 {
        let unresolved = |held: &OffsetSet| held.count_except(resolved, self.bounds.passed..range.end).0;
        let before = unresolved(&self.held);
        self.held.remove(except, range.clone());
        self.unsaved = true;
        before - unresolved(&self.held)
    }

    /// Starts again, because the broker has lost the end of the log and gives its offsets to new records.
    /// Returns how many unresolved records are known to be lost.
    pub fn rewind(&mut self, resolved: &OffsetSet) -> u64 {
        let Range { start, end } = self.bounds.offsets;
        let lost = self.drop_records(resolved, OffsetSet::NONE, end..i64::MAX);
        self.held.remove(OffsetSet::NONE, 0..end);
        let counted = Some((end, self.cursor.timeline.newest_stamp));
        self.cursor = ReadPosition { next: start, counted, ..ReadPosition::default() };
        lost
    }

    /// The unresolved records. `behind` says that the partition is not read live, so its unread offsets count as
    /// records.
    pub fn contents(&self, resolved: &OffsetSet, behind: bool) -> UnresolvedRecords {
        let (read, first) = self.held.count_except(resolved, self.bounds.floor()..i64::MAX);
        let unread =
            if behind || self.is_in_gap() { self.bounds.offsets.end - self.next().max(self.bounds.floor()) } else { 0 };
        let (oldest, retained_from) = first.and_then(|offset| self.cursor.timeline.at(offset)).unzip();
        UnresolvedRecords { depth: read + unread.max(0) as u64, estimated: unread > 0, oldest, retained_from }
    }

    /// When the first retained record died.
    pub fn earliest(&self) -> Option<DeathTime> {
        let first = self.held.count_except(OffsetSet::NONE, 0..i64::MAX).1?;
        self.cursor.timeline.at(first).map(|(died, _)| died)
    }
}

/// The times at which the watcher saw a partition's records die. It is empty if the partition has not been read.
pub fn saved_timeline(key: String, saved: &BTreeMap<String, String>) -> Result<DeathTimeline, SourceError> {
    Ok(PartitionState::restore(key, saved)?.unwrap_or_default().cursor.timeline)
}

impl UnwatchedRange {
    /// Dates a record in the gap. Records without a usable time are spread over it, so that catching up does not look
    /// like a burst.
    fn place(&self, offset: i64, stamped: Option<DeathTime>) -> DeathTime {
        stamped.filter(|it| it.exact || it.at >= self.from).unwrap_or_else(|| {
            let share = (offset + 1 - self.offsets.start) as f64 / (self.offsets.end - self.offsets.start) as f64;
            let into = Span::from_millis(((self.to - self.from).millis() as f64 * share) as i64);
            DeathTime { at: self.from + into, exact: self.to - self.from <= SLACK }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minute(minute: i64) -> Time {
        Time::from_millis(1_800_000_000_000) + Span::from_mins(minute)
    }

    fn bounds(offsets: Range<i64>) -> PartitionBounds {
        PartitionBounds { offsets, passed: 0 }
    }

    fn stamp(at: i64, exact: bool) -> Option<DeathTime> {
        Some(DeathTime { at: minute(at), exact })
    }

    /// Reads a record at minute 100, with everything known up to minute 99.
    fn read(partition: &mut PartitionState, offset: i64, stamped: Option<DeathTime>) -> (RecordArrival, Time) {
        let stamp = stamped.map_or(minute(100), |it| it.at);
        let (arrival, died) = partition.read(offset, stamped, stamp, minute(99), minute(100));
        (arrival, died.at)
    }

    #[test]
    fn a_live_death_is_dated_by_arrival_unless_its_timestamp_fits() {
        let mut partition = PartitionState::found(String::new(), &bounds(0..1), Time::MAX);
        assert_eq!(read(&mut partition, 0, stamp(5, true)), (RecordArrival::Backlog, minute(5)));
        for (offset, (stamped, died)) in
            (1..).zip([(stamp(99, true), 99), (stamp(50, true), 100), (stamp(99, false), 100), (None, 100)])
        {
            assert_eq!(read(&mut partition, offset, stamped), (RecordArrival::Inflow, minute(died)));
        }
    }

    #[test]
    fn deaths_without_a_time_are_spread_over_a_pause() {
        let mut partition = PartitionState::found(String::new(), &bounds(0..0), Time::MAX);
        partition.trim(&bounds(0..4), OffsetSet::NONE);
        partition.resume(minute(60), minute(100));
        let stamps = [stamp(1, false), None, stamp(61, false), stamp(62, true)];
        let times: Vec<_> = (0..).zip(stamps).map(|(offset, it)| read(&mut partition, offset, it).1).collect();
        assert_eq!(times, [70, 80, 61, 62].map(minute));
    }

    #[test]
    fn a_topic_that_only_became_visible_brings_its_past_as_backlog() {
        let mut partition = PartitionState::found(String::new(), &bounds(0..3), minute(99));
        let stamps = [stamp(5, true), stamp(5, false), stamp(99, true)];
        let arrivals: Vec<_> = (0..).zip(stamps).map(|(offset, it)| read(&mut partition, offset, it).0).collect();
        assert_eq!(arrivals, [RecordArrival::Backlog, RecordArrival::Inflow, RecordArrival::Inflow]);
    }

    #[test]
    fn retention_loses_only_what_was_unresolved_or_unread() {
        let mut partition = PartitionState::found(String::new(), &bounds(0..0), Time::MAX);
        for offset in [0, 2, 4, 6] {
            read(&mut partition, offset, None);
        }
        let mut resolved = OffsetSet::default();
        resolved.insert(4);
        assert_eq!(partition.trim(&PartitionBounds { offsets: 10..12, passed: 1 }, &resolved), (2, 3));
        assert_eq!((partition.next(), partition.contents(&resolved, false).depth), (10, 0));
    }

    #[test]
    fn a_log_that_was_cut_back_is_read_again_and_only_new_records_count() {
        let mut partition = PartitionState::found(String::new(), &bounds(0..5), Time::MAX);
        for offset in 0..5 {
            read(&mut partition, offset, stamp(offset, true));
        }
        partition.trim(&bounds(0..2), OffsetSet::NONE);
        assert_eq!(partition.rewind(OffsetSet::NONE), 3);
        assert_eq!(read(&mut partition, 0, stamp(0, true)).0, RecordArrival::Counted);
        assert_eq!(read(&mut partition, 1, stamp(99, true)).0, RecordArrival::Inflow);
        assert_eq!(partition.contents(OffsetSet::NONE, false).depth, 2);
    }
}
