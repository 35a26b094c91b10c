//! A series' last hour and a half, clump by clump. Older clumps are merged to bound the space.

use serde::{Deserialize, Serialize};

use super::super::curve::least_missed;
use super::{CLUMP, Counts};
use crate::model::{Span, Time};

pub const HORIZON: Span = Span::from_mins(90);
const MAX_RUNS: usize = 28;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recent {
    pub runs: Vec<Run>,
    /// Deaths before this may be missing.
    pub from: Time,
}

/// One clump, or several that were merged.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    pub start: Time,
    pub end: Time,
    pub deaths: u32,
    pub clumps: u16,
    /// Part of a batch that was expected, so it says nothing of the usual rate.
    pub scheduled: bool,
}

impl Run {
    pub fn counts(&self) -> Counts {
        [self.deaths.into(), self.clumps.into()]
    }

    fn takes(&self, at: Time) -> bool {
        (self.start..=self.end).contains(&at) || (self.clumps == 1 && self.end.max(at) - self.start.min(at) < CLUMP)
    }
}

impl Recent {
    /// Returns how many deaths the run held before.
    pub fn add(&mut self, at: Time, deaths: u32) -> u32 {
        let next = self.runs.iter().rposition(|run| run.start <= at).map_or(0, |index| index + 1);
        let neighbours = next.saturating_sub(1)..self.runs.len().min(next + 1);
        if let Some(run) = self.runs[neighbours].iter_mut().find(|run| run.takes(at)) {
            let before = run.deaths;
            run.start = run.start.min(at);
            run.end = run.end.max(at);
            run.deaths = before.saturating_add(deaths);
            return before;
        }
        if self.runs.len() == self.runs.capacity() {
            self.runs.reserve_exact(self.runs.len().clamp(1, 8).min(MAX_RUNS + 1 - self.runs.len()));
        }
        self.runs.insert(next, Run { start: at, end: at, deaths, clumps: 1, scheduled: false });
        let last = self.last().unwrap_or(at);
        self.expire(last);
        if self.runs.len() > MAX_RUNS {
            let pairs = self.runs[..MAX_RUNS].windows(2).map(|pair| (pair[0].start, pair[1].end, 1.0));
            let index = least_missed(pairs, last);
            let later = self.runs.remove(index + 1);
            let run = &mut self.runs[index];
            run.scheduled = if later.deaths > run.deaths { later.scheduled } else { run.scheduled };
            run.end = later.end;
            run.deaths = run.deaths.saturating_add(later.deaths);
            run.clumps = run.clumps.saturating_add(later.clumps);
        }
        0
    }

    pub fn last(&self) -> Option<Time> {
        self.runs.last().map(|run| run.end)
    }

    pub fn expire(&mut self, now: Time) {
        let old = self.runs.iter().take_while(|run| now - run.end > HORIZON).count();
        if let Some(dropped) = self.runs.drain(..old).next_back() {
            self.from = self.from.max(dropped.end);
        }
    }

    /// A run that straddles an end counts in proportion.
    pub fn between(&self, from: Time, to: Time) -> Counts {
        let inside = self.runs.iter().filter(|run| run.end >= from && run.start <= to);
        inside.fold([0.0; 2], |sum, run| {
            let length = |from: Time, to: Time| ((to - from).millis() + 1) as f64;
            let part = length(run.start.max(from), run.end.min(to)) / length(run.start, run.end);
            super::add(sum, run.counts().map(|count| count * part))
        })
    }
}
