//! Recognises a batch by what came at the same time an hour, a day or a week before.

use super::super::periods::Periods;
use super::baseline::Baseline;
use super::history::{History, slot_of, start_of};
use super::scan::Forecast;
use super::{Counts, DEATHS, UNITS, less};
use crate::model::{Span, Time};

/// The surprise at which an earlier run stands out, when there are two, and when there is only one.
const STANDS_OUT: f64 = 3.0;
const STANDS_ALONE: f64 = 7.0;
/// A batch may be this many times its usual size, and this many standard deviations more.
const GROWTH: f64 = 1.7;
const DEVIATIONS: f64 = 2.0;

struct Cycle {
    period: Span,
    /// How many earlier turns to look at.
    turns: i64,
    /// How much earlier or later than last time a run may be.
    slack: Span,
}

const HOURLY: Cycle = Cycle { period: Span::from_hours(1), turns: 3, slack: Span::from_mins(5) };
const DAILY: Cycle = Cycle { period: Span::from_days(1), turns: 7, slack: Span::from_mins(12) };
const WEEKLY: Cycle = Cycle { period: Span::from_days(7), turns: 2, slack: Span::from_mins(12) };

pub struct Schedule<'a> {
    pub history: &'a History,
    pub baseline: &'a Baseline,
    /// Past trouble that was too long, or too well explained by a deploy, to have been a batch.
    pub incidents: &'a Periods,
}

impl Schedule<'_> {
    /// How much more than the usual `rate` earlier runs brought in such an interval.
    pub fn batch(&self, from: Time, to: Time, rate: Counts) -> Option<Counts> {
        let sizes = [HOURLY, DAILY, WEEKLY].into_iter().filter_map(|cycle| self.runs(&cycle, from, to, rate));
        sizes.max_by(|a, b| a[DEATHS].total_cmp(&b[DEATHS]))
    }

    /// The most that a batch of this usual size may bring.
    pub fn allowance(size: Counts) -> Counts {
        size.map(|size| GROWTH * size + DEVIATIONS * size.sqrt())
    }

    /// The second largest run, so that one swollen run does not set the standard.
    fn runs(&self, cycle: &Cycle, from: Time, to: Time, rate: Counts) -> Option<Counts> {
        let hourly = cycle.period == HOURLY.period;
        let (mut runs, mut alone) = (Vec::new(), None);
        for turn in 1..=cycle.turns {
            let ago = Span::from_millis(turn * cycle.period.millis());
            let (first, end) = (slot_of(from - ago - cycle.slack), slot_of(to - ago + cycle.slack) + 1);
            let seen = self.history.sum(first, end);
            if seen[DEATHS] < 3.0 {
                continue;
            }
            let (start, stop) = (start_of(first), start_of(end));
            let forecast = self.forecast(start, stop, rate);
            let surprise = UNITS.map(|unit| forecast.surprise(unit, seen[unit])).into_iter().fold(0.0, f64::max);
            let incident = self.incidents.touching(start, stop).next().is_some();
            // Trouble that lasts for hours is there an hour earlier too, and often comes back within one.
            if surprise >= STANDS_OUT && !(hourly && incident) {
                runs.push(less(seen, forecast.mean));
                if turn == 1 && surprise >= STANDS_ALONE && !hourly && !incident {
                    alone = runs.last().copied();
                }
            }
        }
        runs.sort_by(|a, b| b[DEATHS].total_cmp(&a[DEATHS]));
        runs.get(1).copied().or(alone)
    }

    fn forecast(&self, from: Time, to: Time, rate: Counts) -> Forecast {
        let (baseline, busy) = (self.baseline, self.baseline.busy_between(from, to));
        let usual = |unit: usize| if baseline.watched > 0.0 { baseline.rate(unit) } else { rate[unit] };
        let (mean, doubt) = (UNITS.map(|unit| usual(unit) * busy[unit]), UNITS.map(|unit| baseline.doubt(unit)));
        Forecast { mean, burstiness: baseline.burstiness, doubt }
    }
}
