//! Recognises a batch by what came at the same time an hour, a day or a week before.

use super::super::periods::Periods;
use super::baseline::Baseline;
use super::history::{History, SLOT, slot_of};
use super::scan::{Forecast, Window};
use super::{Counts, DEATHS, add, each, less};
use crate::model::{Span, Time};

/// The surprise at which an earlier run stands out, when there are two, and when there is only one.
const STANDS_OUT: f64 = 4.0;
const STANDS_ALONE: f64 = 7.0;
/// On a busy series a batch barely shows, but it does so on most turns.
const SHOWS: f64 = 1.2;
const MOSTLY: f64 = 0.55;
/// A slot is part of a run when it holds this many times the usual.
const RAISED: f64 = 1.3;
/// A batch may be this many times its usual size, and this many standard deviations more.
const GROWTH: f64 = 1.7;
const DEVIATIONS: f64 = 2.0;
/// Past this many times its usual size, it pages however bursty the series is otherwise.
const SWOLLEN: f64 = 2.5;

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

    /// Whether a batch of this usual size leaves less than the `needed` surprise in a window, and is not swollen.
    pub fn explains(size: Counts, window: &Window, needed: f64) -> bool {
        let swollen = SWOLLEN * (size[DEATHS] + window.forecast.mean[DEATHS]) + 2.0 * DEVIATIONS * size[DEATHS].sqrt();
        window.seen[DEATHS] < swollen && window.alarm(less(window.seen, Self::allowance(size))) < needed
    }

    /// The second largest run, so that one swollen run does not set the standard.
    fn runs(&self, cycle: &Cycle, from: Time, to: Time, rate: Counts) -> Option<Counts> {
        let hourly = cycle.period == HOURLY.period;
        let mut runs = Vec::new();
        let mut clear = 0;
        let mut known = 0;
        let mut alone = None;
        for turn in 1..=cycle.turns {
            let ago = Span::from_millis(turn * cycle.period.millis());
            let start = from - ago - cycle.slack;
            let stop = to - ago + cycle.slack;
            known += usize::from(stop >= self.baseline.from);
            let Some((size, surprise)) = self.heaviest(start, stop, rate) else { continue };
            let incident = self.incidents.touching(start, stop).next().is_some();
            // Trouble that lasts for hours is there an hour earlier too, and often comes back within one.
            if surprise >= SHOWS && !(hourly && incident) {
                runs.push(size);
                clear += usize::from(surprise >= STANDS_OUT);
                alone = alone.or((turn == 1 && surprise >= STANDS_ALONE && !hourly && !incident).then_some(size));
            }
        }
        runs.sort_by(|a, b| b[DEATHS].total_cmp(&a[DEATHS]));
        let regular = clear >= 2 || (runs.len() >= 3 && runs.len() as f64 >= MOSTLY * known as f64);
        if regular { runs.get(1).copied() } else { alone }
    }

    /// The stretch within an interval that most exceeds the usual: by how much, and how surprisingly.
    fn heaviest(&self, from: Time, to: Time, rate: Counts) -> Option<(Counts, f64)> {
        let slots = self.history.range(slot_of(from), slot_of(to) + 1);
        if slots.iter().map(|slot| u64::from(slot.deaths)).sum::<u64>() < 3 {
            return None;
        }
        let baseline = self.baseline;
        let busy = self.baseline.busy_between(from, to);
        let usual = |unit: usize| if baseline.watched > 0.0 { baseline.rate(unit) } else { rate[unit] };
        let per_slot = each(|unit| usual(unit) * busy[unit] * SLOT.seconds() / (to - from).seconds());
        let gain = |seen: Counts, length: u32| seen[DEATHS] - RAISED * per_slot[DEATHS] * f64::from(length);
        let mut best = None::<(Counts, u32)>;
        let mut first = slots[0].index;
        let mut seen = [0.0; 2];
        for slot in slots {
            if gain(seen, slot.index - first) <= 0.0 {
                first = slot.index;
                seen = [0.0; 2];
            }
            seen = add(seen, slot.counts());
            let length = slot.index + 1 - first;
            if best.is_none_or(|(most, its_length)| gain(seen, length) > gain(most, its_length)) {
                best = Some((seen, length));
            }
        }
        let (seen, length) = best?;
        let mean = per_slot.map(|mean| mean * f64::from(length));
        let doubt = each(|unit| baseline.doubt(unit));
        let forecast = Forecast { mean, burstiness: [baseline.clumping, 1.0], doubt };
        Some((less(seen, mean), each(|unit| forecast.surprise(unit, seen[unit])).into_iter().fold(0.0, f64::max)))
    }
}
