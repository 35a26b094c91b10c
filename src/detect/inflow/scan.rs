//! Finds the stretches, ending with the latest death, that hold far more than is usual.

use serde::{Deserialize, Serialize};

use super::super::periods::Periods;
use super::super::stats::surprise;
use super::baseline::{BURSTINESS_WEIGHT, Baseline, PRIOR_CLUMPS, burstiness_of};
use super::recent::{HORIZON, Recent, Run};
use super::{CLUMP, CLUMPS, Counts, DEATHS, UNITS, add, less};
use crate::model::{Span, Time};

pub const LONGEST_WINDOW: Span = Span::from_mins(45);
const SHORTEST_WINDOW: Span = Span::from_millis(250);
/// With less to compare against, a flood cannot be told from a steady flow.
const LEAST_WATCHED_SECONDS: f64 = 2.0;
/// Deaths that were held back while dlqd was blind may come, stamped as new, this soon after.
const HELD_BACK: Span = Span::from_secs(15);
/// A series that is known well can only move so far from its rhythm before that is news in itself.
const LOWEST_LEVEL: f64 = 0.4;
const HIGHEST_LEVEL: f64 = 3.0;
/// The part of an hour's forecast error that the hour before does not foretell.
const FRESH_WANDER: f64 = 0.4;
const LEAST_RATIO: f64 = 2.0;
const LEAST_CLUMPS: f64 = 3.0;

/// The count to expect in some interval, and how far it may stray.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Forecast {
    pub mean: Counts,
    pub burstiness: Counts,
    /// The squared relative error of `mean`.
    pub doubt: Counts,
}

impl Forecast {
    /// Zero unless `seen` is above the mean.
    pub fn surprise(&self, unit: usize, seen: f64) -> f64 {
        let mean = self.mean[unit].max(1e-9);
        if seen > mean { surprise(seen, mean, self.doubt[unit] + (self.burstiness[unit] - 1.0) / mean) } else { 0.0 }
    }

    /// The greater surprise of the two units, where the count is far enough above the mean to matter.
    pub fn excess(&self, seen: Counts) -> f64 {
        let matters = |unit: usize| seen[unit] >= LEAST_RATIO * self.mean[unit];
        let of = |unit: usize| if matters(unit) { self.surprise(unit, seen[unit]) } else { 0.0 };
        of(DEATHS).max(of(CLUMPS))
    }

    /// As `excess`, but a clump or two say nothing by their number alone.
    pub fn alarm(&self, seen: Counts) -> f64 {
        self.excess([seen[DEATHS], if seen[CLUMPS] >= LEAST_CLUMPS { seen[CLUMPS] } else { 0.0 }])
    }

    /// A cheap upper bound: no tail here is thinner than the normal one.
    fn may_reach(&self, seen: Counts, needed: f64) -> bool {
        UNITS.into_iter().any(|unit| {
            let mean = self.mean[unit];
            let variance = mean * (self.burstiness[unit] + self.doubt[unit] * mean);
            seen[unit] >= LEAST_RATIO * mean && (seen[unit] - mean).powi(2) >= 2.0 * needed * variance
        })
    }
}

#[derive(Clone, Copy)]
pub struct Window {
    pub from: Time,
    pub until: Time,
    pub seen: Counts,
    pub forecast: Forecast,
    /// The usual rate, for each second of the baseline's busy time.
    pub rate: Counts,
    /// The part of that rate that rests on real deaths and not on the prior.
    pub grounded: f64,
    pub surprise: f64,
}

pub struct Scan<'a> {
    pub recent: &'a Recent,
    pub baseline: &'a Baseline,
    pub blind: &'a Periods,
    /// Since when `recent` holds every death.
    pub since: Time,
    /// How long before it was reported a death may have happened.
    pub delay: Span,
}

impl Scan<'_> {
    /// The windows with at least the `needed` surprise, the most surprising first.
    pub fn run(&self, needed: f64) -> Vec<Window> {
        let mut found = Vec::new();
        let since = self.since.max(self.recent.from);
        let runs = &self.recent.runs[self.recent.runs.partition_point(|run| run.end < since)..];
        let (Some(first), Some(last)) = (runs.first(), runs.last()) else { return found };
        let (since, until) = (since.max(first.start.min(last.end - HORIZON)), last.end);
        let (busy_since, busy_until) = (self.baseline.busy_time(since), self.baseline.busy_time(until));
        let was_blind = self.blind.touching(since, until).next().is_some();
        let usual = |run: &Run| if run.scheduled { [0.0; 2] } else { run.counts() };
        let (mut seen, mut before) = ([0.0; 2], runs.iter().map(usual).fold([0.0; 2], add));
        let prior = Prior::of(self.baseline);
        for run in runs.iter().rev().take_while(|run| until - run.start <= LONGEST_WINDOW) {
            (seen, before) = (add(seen, run.counts()), less(before, usual(run)));
            if seen[DEATHS] < LEAST_CLUMPS {
                continue;
            }
            let from = (run.start - self.delay).min(until - SHORTEST_WINDOW);
            let (unseen, held_back) = if was_blind { self.unseen(runs, since, run.start) } else { (0.0, 0.0) };
            let busy_from = self.baseline.busy_time(from);
            let watched = less(less(busy_from, busy_since), [unseen; 2]);
            let Some((rate, mut forecast)) = prior.update(before, watched, (from - since).seconds() - unseen) else {
                continue;
            };
            let known = self.baseline.seen[CLUMPS] + before[CLUMPS];
            let grounded = known / (known + PRIOR_CLUMPS);
            // A usual flow may be delivered in bursts, each standing for the moments before it.
            let slack = grounded * ((CLUMP.seconds() - (until - from).seconds()).max(0.0) + held_back);
            forecast.mean = UNITS.map(|unit| rate[unit] * (busy_until[unit] - busy_from[unit] + slack));
            if forecast.may_reach(seen, needed) {
                let surprise = forecast.alarm(seen);
                if surprise >= needed {
                    found.push(Window { from: run.start, until, seen, forecast, rate, grounded, surprise });
                }
            }
        }
        found.sort_by(|a, b| b.surprise.total_cmp(&a.surprise));
        found
    }

    /// Blind seconds in an interval that no late death has filled in, and those of them that end just before `to`.
    fn unseen(&self, runs: &[Run], from: Time, to: Time) -> (f64, f64) {
        let filled = |&(start, end): &(Time, Time)| runs.iter().any(|run| run.start > start && run.start < end);
        let empty = self.blind.touching(from, to).filter(|period| !filled(period));
        empty.fold((0.0, 0.0), |(all, last), (start, end)| {
            let just_before = if to - self.delay - end <= HELD_BACK { (end - start).seconds() } else { 0.0 };
            (all + (end.min(to) - start.max(from)).seconds(), last + just_before)
        })
    }
}

/// The baseline as a gamma prior on the present rate, which the deaths before a window then correct.
struct Prior<'a> {
    baseline: &'a Baseline,
    shape: Counts,
    rate: Counts,
}

impl<'a> Prior<'a> {
    fn of(baseline: &'a Baseline) -> Self {
        Self { baseline, shape: UNITS.map(|unit| 1.0 / baseline.doubt(unit)), rate: UNITS.map(|u| baseline.rate(u)) }
    }

    /// The rate, and a forecast that lacks only its mean.
    fn update(&self, before: Counts, busy: Counts, seconds: f64) -> Option<(Counts, Forecast)> {
        let baseline = self.baseline;
        if baseline.watched + seconds < LEAST_WATCHED_SECONDS {
            return None;
        }
        let mut burstiness = baseline.burstiness;
        if !baseline.is_mature() && before[CLUMPS] > 0.0 {
            let apart = 1.0 - before[CLUMPS] * CLUMP.seconds() / seconds.max(1.0);
            let trust = before[CLUMPS] / (before[CLUMPS] + baseline.seen[CLUMPS] + BURSTINESS_WEIGHT);
            let lately = burstiness_of(apart * before[DEATHS] / before[CLUMPS]);
            burstiness[DEATHS] += trust * (lately - burstiness[DEATHS]).max(0.0);
        }
        let shape = UNITS.map(|unit| self.shape[unit] + before[unit] / burstiness[unit]);
        let rate = UNITS.map(|unit| {
            let (usual, seconds) = (self.rate[unit], busy[unit].max(0.0) / burstiness[unit]);
            let rate = shape[unit] / (self.shape[unit] / usual + seconds).max(1e-3);
            if baseline.is_mature() { rate.clamp(LOWEST_LEVEL * usual, HIGHEST_LEVEL * usual) } else { rate }
        });
        let doubt = UNITS.map(|unit| 1.0 / shape[unit] + FRESH_WANDER * baseline.wander[unit]);
        Some((rate, Forecast { mean: [0.0; 2], burstiness, doubt }))
    }
}
