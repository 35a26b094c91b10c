//! A bounded list of past intervals, such as those in which a source could not be seen.

use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};

const MAX_PERIODS: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Periods(Vec<(Time, Time)>);

impl Periods {
    /// When full, it forgets the shortest of the older half.
    pub fn push(&mut self, from: Time, to: Time) {
        match self.0.last_mut() {
            Some(last) if from <= last.1 => last.1 = last.1.max(to),
            _ => self.0.push((from, to)),
        }
        if self.0.len() > MAX_PERIODS {
            let shortest = (0..MAX_PERIODS / 2).min_by_key(|&index| self.0[index].1 - self.0[index].0);
            self.0.remove(shortest.unwrap_or_default());
        }
    }

    pub fn last(&self) -> Option<(Time, Time)> {
        self.0.last().copied()
    }

    /// Those that touch an interval, newest first.
    pub fn touching(&self, from: Time, to: Time) -> impl Iterator<Item = (Time, Time)> {
        self.0.iter().rev().take_while(move |period| period.1 >= from).filter(move |period| period.0 <= to).copied()
    }

    pub fn overlap(&self, from: Time, to: Time) -> Span {
        Span::from_millis(self.touching(from, to).map(|(start, end)| (end.min(to) - start.max(from)).millis()).sum())
    }
}
