//! Remembers when the records of a partition died, so that the age of the oldest unresolved one is known.
//!
//! A time for each record would take too much memory. So neighbouring records share a mark, and old marks are merged.

use serde::{Deserialize, Serialize};

use super::letter::DeathTime;
use crate::model::Time;
use crate::sources::interval::{Interval, TIMELINE_GRAIN, cheapest_merge};

/// How many marks a partition keeps. More give closer ages, but all of them are written with each commit.
const MAX_MARKS: usize = 96;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeathTimeline {
    marks: Vec<TimeMark>,
    /// The latest timestamp on any record so far.
    pub newest_stamp: Time,
}

/// The times of the records from `offset` up to the next mark.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct TimeMark {
    offset: i64,
    /// The earliest and the latest death among them.
    first: Time,
    last: Time,
    exact: bool,
    /// The earliest time from which their retention can count. The broker deletes segments in order, by their newest
    /// timestamp.
    retained_from: Time,
}

impl DeathTimeline {
    /// Adds the next record. `stamp` is the time from which its retention counts.
    pub fn add(&mut self, offset: i64, died: DeathTime, stamp: Time, now: Time) {
        self.newest_stamp = self.newest_stamp.max(stamp);
        let first = died.at;
        let last = died.at;
        let mark = TimeMark { offset, first, last, exact: died.exact, retained_from: self.newest_stamp };
        match self.marks.last_mut() {
            Some(latest) if died.at - latest.first <= TIMELINE_GRAIN => latest.absorb(&mark),
            _ => self.marks.push(mark),
        }
        if self.marks.len() > MAX_MARKS {
            // The newest mark is left alone, because later records may still join it.
            let older = self.marks[..MAX_MARKS].iter().map(|mark| Interval { from: mark.first, until: mark.last });
            let index = cheapest_merge(older, now);
            let later = self.marks.remove(index);
            self.marks[index - 1].absorb(&later);
        }
    }

    /// When the record at `offset` died, and when its retention began. Both times may be a little early.
    pub fn at(&self, offset: i64) -> Option<(DeathTime, Time)> {
        let mark = self.marks.get(self.index(offset))?;
        let exact = mark.exact && (mark.offset >= offset || mark.last - mark.first <= TIMELINE_GRAIN);
        Some((DeathTime { at: mark.first, exact }, mark.retained_from))
    }

    pub fn forget_before(&mut self, offset: i64) {
        self.marks.drain(..self.index(offset));
    }

    fn index(&self, offset: i64) -> usize {
        self.marks.partition_point(|mark| mark.offset <= offset).saturating_sub(1)
    }
}

impl TimeMark {
    fn absorb(&mut self, later: &Self) {
        self.first = self.first.min(later.first);
        self.last = self.last.max(later.last);
        self.exact &= later.exact;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_of_deaths_fits_and_every_age_is_close() {
        let died = |offset: i64| Time::from_millis(1_800_000_000_000 + offset * 60_000);
        let mut timeline = DeathTimeline::default();
        let count = 7 * 24 * 60;
        for offset in 0..count {
            timeline.add(offset, DeathTime { at: died(offset), exact: true }, died(offset), died(offset));
        }
        assert_eq!(timeline.marks.len(), MAX_MARKS);
        assert_eq!(timeline.at(0).unwrap().0, DeathTime { at: died(0), exact: true });
        for offset in 0..count {
            let (DeathTime { at, exact }, _) = timeline.at(offset).unwrap();
            assert!(at <= died(offset) && exact == (at == died(offset)));
            assert!((died(offset) - at).seconds() <= 0.2 * (died(count) - died(offset)).seconds(), "{offset}");
        }
    }
}
