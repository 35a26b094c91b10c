//! Finds the stretches, ending with the latest death, that hold far more than is usual.

use serde::{Deserialize, Serialize};

use super::super::periods::Periods;
use super::super::stats::surprise;
use super::baseline::{BURSTINESS_WEIGHT, Baseline, PRIOR_CLUMPS, burstiness_of};
use super::gate::Gate;
use super::recent::{HORIZON, Recent, Run};
use super::{CLUMP, CLUMPS, Counts, DEATHS, UNITS, add, each, less};
use crate::model::{Span, Time};

pub const LONGEST_WINDOW: Span = Span::from_mins(45);
const SHORTEST_WINDOW: Span = Span::from_millis(250);
/// With less to compare against, a flood cannot be told from a steady flow.
pub const LEAST_WATCHED_SECONDS: f64 = 2.0;
/// Deaths that were held back while dlqd was blind may come, stamped as new, this soon after.
const HELD_BACK: Span = Span::from_secs(15);
/// A series that is known well can only move so far from its rhythm before that is news in itself.
const LOWEST_LEVEL: f64 = 0.4;
const HIGHEST_LEVEL: f64 = 3.0;
/// The part of an hour's forecast error that the hour before does not foretell.
const FRESH_WANDER: f64 = 0.4;
const GATE_LIFE: Span = Span::from_mins(20);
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
        self.excess_in(DEATHS, seen[DEATHS]).max(self.excess_in(CLUMPS, seen[CLUMPS]))
    }

    fn excess_in(&self, unit: usize, seen: f64) -> f64 {
        if seen >= LEAST_RATIO * self.mean[unit] { self.surprise(unit, seen) } else { 0.0 }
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

impl Window {
    /// The surprise of a count in this window, less what is owed to the number of such windows in a day.
    pub fn alarm(&self, seen: Counts) -> f64 {
        // The first death only opens the window, and a clump or two say nothing by their number alone.
        let clumps = if seen[CLUMPS] >= LEAST_CLUMPS { seen[CLUMPS] - 1.0 } else { 0.0 };
        match self.forecast.excess([seen[DEATHS] - 1.0, clumps]) {
            0.0 => 0.0,
            surprise => surprise - self.chances(),
        }
    }

    /// The logarithm of how many such windows the usual flow opens in a day.
    pub fn chances(&self) -> f64 {
        let flow = self.grounded * self.rate[CLUMPS];
        (Span::from_days(1).seconds() * flow / (1.0 + flow * (self.until - self.from).seconds())).ln_1p()
    }
}

pub struct Scan<'a> {
    runs: &'a [Run],
    prior: Prior<'a>,
    blind: Option<&'a Periods>,
    since: Time,
    until: Time,
    busy_since: Counts,
    busy_until: Counts,
    delay: Span,
}

impl<'a> Scan<'a> {
    /// `recent` holds every death from `since`. `delay` is how long before its report a death may have happened.
    pub fn new(
        recent: &'a Recent,
        baseline: &'a Baseline,
        blind: &'a Periods,
        since: Time,
        delay: Span,
    ) -> Option<Self> {
        let since = since.max(recent.from);
        let runs = &recent.runs[recent.runs.partition_point(|run| run.end < since)..];
        let until = runs.last()?.end;
        let since = since.max(runs.first()?.start.min(until - HORIZON));
        let blind = Some(blind).filter(|blind| blind.touching(since, until).next().is_some());
        let busy_since = baseline.busy_time(since);
        let busy_until = baseline.busy_time(until);
        Some(Self { runs, prior: Prior::of(baseline), blind, since, until, busy_since, busy_until, delay })
    }

    /// The windows with at least the `needed` surprise, the most surprising first.
    pub fn windows(&self, needed: f64) -> Vec<Window> {
        let mut found = Vec::new();
        let mut seen = [0.0; 2];
        let mut before = self.usual_before(Time::MAX);
        for run in self.runs.iter().rev().take_while(|run| self.until - run.start <= LONGEST_WINDOW) {
            seen = add(seen, run.counts());
            before = if run.scheduled { before } else { less(before, run.counts()) };
            if let Some(window) = self.window(run.start, seen, before, needed) {
                let surprise = window.alarm(seen);
                found.extend((surprise >= needed).then_some(Window { surprise, ..window }));
            }
        }
        found.sort_by(|a, b| b.surprise.total_cmp(&a.surprise));
        found
    }

    /// Sets the gate by the rate before the longest window, which no trouble that is building up has touched.
    pub fn set_gate(&self, gate: &mut Gate, needed: f64) {
        let known = (self.until - self.since).millis();
        let split = self.until - LONGEST_WINDOW.min(Span::from_millis(known / 2));
        let Some(mut window) = self.window(split, [f64::INFINITY; 2], self.usual_before(split), needed) else { return };
        let pace = self.prior.baseline.busy_between(self.until, self.until + Span::from_secs(1));
        let per_second = each(|unit| window.grounded * window.rate[unit] * pace[unit]);
        window.from = self.until;
        window.forecast.mean = per_second.map(|rate| rate * CLUMP.seconds());
        let lasts =
            if self.prior.baseline.is_mature() { GATE_LIFE } else { GATE_LIFE.min(Span::from_millis(known / 4)) };
        gate.set(&window, per_second, needed, self.until + lasts);
    }

    fn usual_before(&self, split: Time) -> Counts {
        self.runs.iter().filter(|run| run.end < split && !run.scheduled).map(Run::counts).fold([0.0; 2], add)
    }

    /// The window from `start` to the latest death, unless it plainly lacks the `needed` surprise.
    fn window(&self, start: Time, seen: Counts, before: Counts, needed: f64) -> Option<Window> {
        let baseline = self.prior.baseline;
        let until = self.until;
        let from = (start - self.delay).min(until - SHORTEST_WINDOW);
        let (unseen, held_back) = self.blind.map_or((0.0, 0.0), |blind| self.unseen(blind, start));
        let busy_from = baseline.busy_time(from);
        let watched = less(less(busy_from, self.busy_since), [unseen; 2]);
        let length = less(self.busy_until, busy_from);
        if !self.prior.may_alarm(before, watched, seen, length, needed) {
            return None;
        }
        let (rate, mut forecast) = self.prior.update(before, watched, (from - self.since).seconds() - unseen)?;
        let known = baseline.seen[CLUMPS] + before[CLUMPS];
        let grounded = known / (known + PRIOR_CLUMPS);
        // A usual flow may be delivered in bursts, each standing for the moments before it.
        let slack = grounded * ((CLUMP.seconds() - (until - from).seconds()).max(0.0) + held_back);
        forecast.mean = each(|unit| rate[unit] * (length[unit] + slack));
        Some(Window { from: start, until, seen, forecast, rate, grounded, surprise: 0.0 })
    }

    /// Blind seconds before `to` that no late death has filled in, and those of them that end just before it.
    fn unseen(&self, blind: &Periods, to: Time) -> (f64, f64) {
        let runs = self.runs;
        let from = self.since;
        let filled = |&(start, end): &(Time, Time)| runs.iter().any(|run| run.start > start && run.start < end);
        let empty = blind.touching(from, to).filter(|period| !filled(period));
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
    /// How many seconds of watching the prior is worth.
    weight: Counts,
}

impl<'a> Prior<'a> {
    fn of(baseline: &'a Baseline) -> Self {
        let shape = each(|unit| 1.0 / baseline.doubt(unit));
        let rate = each(|unit| baseline.rate(unit));
        Self { baseline, shape, rate, weight: each(|unit| baseline.burstiness[unit] * shape[unit] / rate[unit]) }
    }

    /// A cheap test that rules out most windows: no tail here is thinner than the normal one.
    fn may_alarm(&self, before: Counts, busy: Counts, seen: Counts, window: Counts, needed: f64) -> bool {
        UNITS.into_iter().any(|unit| {
            let burstiness = self.baseline.burstiness[unit];
            let rate = (self.shape[unit] * burstiness + before[unit]) / (self.weight[unit] + busy[unit]);
            let mean = rate.min(HIGHEST_LEVEL * self.rate[unit]) * window[unit];
            let variance = mean * (burstiness + FRESH_WANDER * self.baseline.wander[unit] * mean);
            let excess = seen[unit] - 1.0 - mean;
            excess >= (LEAST_RATIO - 1.0) * mean && excess * excess >= 2.0 * needed * variance
        })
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
        let shape = each(|unit| self.shape[unit] + before[unit] / burstiness[unit]);
        let rate = each(|unit| {
            let usual = self.rate[unit];
            let seconds = busy[unit].max(0.0) / burstiness[unit];
            let rate = shape[unit] / (self.shape[unit] / usual + seconds).max(1e-3);
            if baseline.is_mature() { rate.clamp(LOWEST_LEVEL * usual, HIGHEST_LEVEL * usual) } else { rate }
        });
        let doubt = each(|unit| 1.0 / shape[unit] + FRESH_WANDER * baseline.wander[unit]);
        Some((rate, Forecast { mean: [0.0; 2], burstiness, doubt }))
    }
}
