//! A list of past periods with a limited length, such as the periods in which a source was unobserved.

use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};

/// The most periods in one list. More take memory in every series. With fewer, short periods are forgotten sooner.
const MAX_PERIODS: usize = 64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TimeRange {
    pub start: Time,
    pub end: Time,
}

impl TimeRange {
    pub fn length(self) -> Span {
        self.end - self.start
    }
}

/// Periods that do not overlap, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Periods(Vec<TimeRange>);

impl Periods {
    /// Adds a period, or extends the latest one if they overlap. A full list forgets the shortest period of its
    /// older half.
    pub fn push(&mut self, start: Time, end: Time) {
        match self.0.last_mut() {
            Some(last) if start <= last.end => last.end = last.end.max(end),
            _ => self.0.push(TimeRange { start, end }),
        }
        if self.0.len() > MAX_PERIODS {
            let shortest = (0..MAX_PERIODS / 2).min_by_key(|&index| self.0[index].length());
            self.0.remove(shortest.unwrap_or_default());
        }
    }

    pub fn last(&self) -> Option<TimeRange> {
        self.0.last().copied()
    }

    /// The periods that have at least one moment between `from` and `to`, newest first.
    pub fn touching(&self, from: Time, to: Time) -> impl Iterator<Item = TimeRange> {
        let newest_first = self.0.iter().rev().copied();
        newest_first.take_while(move |period| period.end >= from).filter(move |period| period.start <= to)
    }

    /// How much of the time between `from` and `to` lies within the periods.
    pub fn overlap(&self, from: Time, to: Time) -> Span {
        let overlaps = self.touching(from, to).map(|period| period.end.min(to) - period.start.max(from));
        Span::from_millis(overlaps.map(Span::millis).sum())
    }
}
