//! Recognises a scheduled batch job by the dead letters at the same time an hour, a day or a week before.
//!
//! A *surprise* of `s` is a probability of about `e^-s`. Every threshold here trades false alerts on batches
//! against missed anomalies that look like a batch. The values are estimates. They are checked on simulated
//! histories, and not fitted to real traffic.

use super::forecast::Forecast;
use super::history::{SLOT, SlotHistory, slot_at};
use super::model::Baseline;
use crate::detect::inflow::counts::{Counts, DEATHS, add, per_unit, subtract};
use crate::detect::periods::Periods;
use crate::model::{Span, Time};

/// Two earlier runs with this surprise make a batch.
const CLEAR_RUN_SURPRISE: f64 = 4.0;
/// One run with this surprise, exactly a day or a week before, makes a batch.
const SINGLE_RUN_SURPRISE: f64 = 7.0;
/// On a busy series a batch barely shows. Three runs with this surprise make a batch, if they were found in at
/// least `MIN_SHARE_OF_CYCLES` of the earlier cycles.
const FAINT_RUN_SURPRISE: f64 = 1.2;
const MIN_SHARE_OF_CYCLES: f64 = 0.55;
/// A run has at least this many dead letters.
const MIN_RUN_DEATHS: u64 = 3;
/// A slot extends a run if it holds this many times the usual count. A lower ratio adds ordinary slots to the run.
const RUN_SLOT_RATIO: f64 = 1.3;
/// A batch is allowed this many times its usual size, plus this many standard deviations.
const ALLOWED_GROWTH: f64 = 1.7;
const ALLOWED_DEVIATIONS: f64 = 2.0;
/// A batch of this many times its usual size alerts, even if the series is so bursty that it is no surprise.
const MAX_GROWTH: f64 = 2.5;

/// A schedule on which batches commonly run.
struct BatchCycle {
    length: Span,
    /// How many earlier cycles to look at.
    look_back: i64,
    /// How much earlier or later than before a run may be.
    tolerance: Span,
}

const HOURLY: BatchCycle = BatchCycle { length: Span::from_hours(1), look_back: 3, tolerance: Span::from_mins(5) };
const DAILY: BatchCycle = BatchCycle { length: Span::from_days(1), look_back: 7, tolerance: Span::from_mins(12) };
const WEEKLY: BatchCycle = BatchCycle { length: Span::from_days(7), look_back: 2, tolerance: Span::from_mins(12) };

/// Looks for batches in the history of one series.
pub struct BatchFinder<'a> {
    pub history: &'a SlotHistory,
    pub baseline: &'a Baseline,
    /// Past anomalies that cannot have been a batch, because they lasted too long or a deploy explained them.
    pub non_batch_anomalies: &'a Periods,
}

/// Consecutive slots that may have been a run of a batch.
struct PossibleRun {
    /// How much more than usual they held.
    size: Counts,
    surprise: f64,
}

/// The most that a batch of this usual size is allowed to add.
pub fn batch_allowance(usual_size: Counts) -> Counts {
    usual_size.map(|size| ALLOWED_GROWTH * size + ALLOWED_DEVIATIONS * size.sqrt())
}

/// Whether `deaths` are too many for a batch of this usual size on top of `usual_deaths`, whatever their surprise.
pub fn is_oversized_batch(deaths: f64, usual_size: Counts, usual_deaths: f64) -> bool {
    deaths >= MAX_GROWTH * (usual_size[DEATHS] + usual_deaths) + 2.0 * ALLOWED_DEVIATIONS * usual_size[DEATHS].sqrt()
}

impl BatchFinder<'_> {
    /// The usual size of the batch that is expected between two times, if there is one. `rate` is the usual rate
    /// to assume if the baseline has observed nothing.
    pub fn expected_batch(&self, from: Time, to: Time, rate: Counts) -> Option<Counts> {
        let sizes = [HOURLY, DAILY, WEEKLY].into_iter().filter_map(|cycle| self.batch_on(&cycle, from, to, rate));
        sizes.max_by(|a, b| a[DEATHS].total_cmp(&b[DEATHS]))
    }

    /// The usual size of a batch on one cycle. Of several earlier runs it takes the second largest, so that one
    /// oversized run does not set the standard.
    fn batch_on(&self, cycle: &BatchCycle, from: Time, to: Time, rate: Counts) -> Option<Counts> {
        let is_hourly = cycle.length == HOURLY.length;
        let mut sizes = Vec::new();
        let mut clear_runs = 0;
        let mut known_cycles = 0;
        let mut single_run = None;
        for cycles_ago in 1..=cycle.look_back {
            let ago = Span::from_millis(cycles_ago * cycle.length.millis());
            let start = from - ago - cycle.tolerance;
            let end = to - ago + cycle.tolerance;
            known_cycles += usize::from(end >= self.baseline.period.start);
            let Some(run) = self.largest_run(start, end, rate) else { continue };
            let was_anomaly = self.non_batch_anomalies.touching(start, end).next().is_some();
            // A long anomaly was also there an hour earlier, and anomalies often come back within an hour.
            if run.surprise >= FAINT_RUN_SURPRISE && !(is_hourly && was_anomaly) {
                sizes.push(run.size);
                clear_runs += usize::from(run.surprise >= CLEAR_RUN_SURPRISE);
                if cycles_ago == 1 && run.surprise >= SINGLE_RUN_SURPRISE && !is_hourly && !was_anomaly {
                    single_run = Some(run.size);
                }
            }
        }
        sizes.sort_by(|a, b| b[DEATHS].total_cmp(&a[DEATHS]));
        let in_most_cycles = sizes.len() >= 3 && sizes.len() as f64 >= MIN_SHARE_OF_CYCLES * known_cycles as f64;
        if clear_runs >= 2 || in_most_cycles { sizes.get(1).copied() } else { single_run }
    }

    /// The consecutive slots between two times that exceed the usual count by the most. This is Kadane's algorithm
    /// for the maximum subarray.
    fn largest_run(&self, from: Time, to: Time, rate: Counts) -> Option<PossibleRun> {
        let slots = self.history.range(slot_at(from), slot_at(to) + 1);
        if slots.iter().map(|slot| u64::from(slot.deaths)).sum::<u64>() < MIN_RUN_DEATHS {
            return None;
        }
        let baseline = self.baseline;
        let weighted_seconds = baseline.weighted_seconds(from, to);
        let usual_rate = |unit: usize| if baseline.observed_seconds > 0.0 { baseline.rate(unit) } else { rate[unit] };
        let usual_per_slot =
            per_unit(|unit| usual_rate(unit) * weighted_seconds[unit] * SLOT.seconds() / (to - from).seconds());
        let excess =
            |counts: Counts, length: u32| counts[DEATHS] - RUN_SLOT_RATIO * usual_per_slot[DEATHS] * f64::from(length);

        let mut best = None::<(Counts, u32)>;
        let mut first = slots[0].index;
        let mut counts = [0.0; 2];
        for slot in slots {
            if excess(counts, slot.index - first) <= 0.0 {
                first = slot.index;
                counts = [0.0; 2];
            }
            counts = add(counts, slot.counts());
            let length = slot.index + 1 - first;
            if best.is_none_or(|(best_counts, best_length)| excess(counts, length) > excess(best_counts, best_length)) {
                best = Some((counts, length));
            }
        }

        let (counts, length) = best?;
        let mean = usual_per_slot.map(|mean| mean * f64::from(length));
        let forecast = Forecast::of_slots(baseline, mean);
        let surprise = per_unit(|unit| forecast.surprise(unit, counts[unit])).into_iter().fold(0.0, f64::max);
        Some(PossibleRun { size: subtract(counts, mean), surprise })
    }
}
