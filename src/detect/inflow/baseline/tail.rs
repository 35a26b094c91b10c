//! The tail of a series: how large and how long its largest past bursts were.
//!
//! A baseline describes ordinary times. Real series also have bursts that no such model predicts, so those are
//! measured directly. The size of a burst is measured over several window lengths, from 15 minutes to two hours.
//!
//! The constants here trade alerts on ordinary bursts against late alerts on real problems. They were chosen on real
//! count series, and docs/detection.md has the measured effect.

use super::batches::{BatchFinder, is_oversized_batch};
use super::forecast::{Forecast, MIN_RATIO};
use super::history::{HISTORY_LENGTH, SLOT, SlotHistory, first_slot_from, slot_at, slot_start};
use super::model::Baseline;
use crate::detect::inflow::counts::{CLUMP, Counts, DEATHS, add};
use crate::detect::periods::Periods;
use crate::model::{Span, Time};

/// The lengths of the windows, in slots. Short ones measure a flood, and the longest measures a lasting rise.
/// One slot would be too short: a past burst that fell across two slots would seem half as large as it was.
pub const WINDOW_SLOTS: [u32; 3] = [3, 9, LONGEST_WINDOW_SLOTS];
pub const LONGEST_WINDOW_SLOTS: u32 = 24;
/// How many of the largest bursts are averaged. More give a steadier and lower result, which alerts more often.
const LARGEST_BURSTS: usize = 5;
/// In that average, no burst counts as more than this many times the smallest of them. So a few real outages do not
/// hide the next one. A lower cap alerts more often on a series whose bursts differ widely in size.
const MAX_BURST_RATIO: f64 = 3.0;
/// The surprise, against the baseline, that makes some slots a burst. With less, a well-behaved series would seem to
/// have bursts, and its alerts would come later.
const BURST_SURPRISE: f64 = 9.0;
/// The most drift to allow for in that surprise. A series that drifts more than this owes it to its bursts.
const MAX_DRIFT: f64 = 0.2;
/// A slot with no more dead letters than this does not lengthen a burst. With fewer, everyday dead letters would.
const MAX_STRAY_DEATHS: u32 = 2;

/// The tail of one series.
pub struct Tail {
    /// The dead letters in the fullest windows, for each of `WINDOW_SLOTS`.
    pub peaks: [Peaks; WINDOW_SLOTS.len()],
    /// How many bursts there were, up to `LARGEST_BURSTS`. Bursts within the longest window of each other count once.
    pub bursts: usize,
    /// The typical length of the longest bursts.
    pub longest: Span,
}

/// The highest values of one measure, highest first.
#[derive(Clone, Copy)]
pub struct Peaks([f64; LARGEST_BURSTS]);

/// What a tail is learned from.
pub struct TailSource<'a> {
    pub history: &'a SlotHistory,
    pub baseline: &'a Baseline,
    /// Scheduled batches are left out, because they are excused only at their own time.
    pub batches: BatchFinder<'a>,
    pub past_anomalies: &'a Periods,
    /// The past anomalies that a deploy ended. They are left out, because they did not recover by themselves.
    pub fixed_anomalies: &'a Periods,
}

/// Consecutive slots that each hold far more than usual.
struct RaisedRun {
    first: u32,
    end: u32,
    counts: Counts,
}

impl TailSource<'_> {
    /// Learns from the whole slots before `until`.
    pub fn learn(&self, until: Time) -> Tail {
        let first = first_slot_from(until - HISTORY_LENGTH);
        let end = slot_at(until).max(first);
        let mut deaths = vec![0.0; (end - first) as usize];
        for slot in self.history.range(first, end) {
            deaths[(slot.index - first) as usize] = slot.counts()[DEATHS];
        }
        // The length of each burst, at the position of its first slot.
        let mut lengths = vec![0.0; deaths.len()];
        for run in self.raised_runs(first, end).iter().filter(|run| self.is_burst(run)) {
            let positions = (run.first - first) as usize..(run.end - first) as usize;
            if self.is_left_out(run) {
                deaths[positions].fill(0.0);
            } else {
                lengths[positions.start] = self.length_of(run).millis() as f64;
            }
        }
        let longest = Peaks::of(lengths);
        Tail {
            peaks: WINDOW_SLOTS.map(|length| Peaks::of(moving_sums(&deaths, length as usize))),
            bursts: longest.0.iter().filter(|length| **length > 0.0).count(),
            longest: Span::from_millis(longest.typical() as i64),
        }
    }

    fn raised_runs(&self, first: u32, end: u32) -> Vec<RaisedRun> {
        let mut runs: Vec<RaisedRun> = Vec::new();
        for slot in self.history.range(first, end) {
            if slot.counts()[DEATHS] < MIN_RATIO * self.baseline.usual_in_slots(slot.index, slot.index + 1)[DEATHS] {
                continue;
            }
            match runs.last_mut() {
                Some(run) if run.end == slot.index => {
                    run.end += 1;
                    run.counts = add(run.counts, slot.counts());
                }
                _ => runs.push(RaisedRun { first: slot.index, end: slot.index + 1, counts: slot.counts() }),
            }
        }
        runs
    }

    fn is_burst(&self, run: &RaisedRun) -> bool {
        let mut forecast = Forecast::of_slots(self.baseline, self.baseline.usual_in_slots(run.first, run.end));
        forecast.uncertainty = forecast.uncertainty.map(|uncertainty| uncertainty.min(MAX_DRIFT));
        run.touches(self.past_anomalies) || forecast.excess_surprise(run.counts) >= BURST_SURPRISE
    }

    fn is_left_out(&self, run: &RaisedRun) -> bool {
        let rate = self.baseline.observed_rate();
        let batch = self.batches.expected_batch(slot_start(run.first), slot_start(run.end), rate);
        run.touches(self.fixed_anomalies)
            || batch.is_some_and(|size| !is_oversized_batch(run.counts[DEATHS], size, 0.0))
    }

    /// For how long the run kept failing, together with any anomaly that it was part of.
    fn length_of(&self, run: &RaisedRun) -> Span {
        let mut first = run.first;
        let mut end = run.end;
        for anomaly in self.past_anomalies.touching(slot_start(run.first), slot_start(run.end)) {
            first = first.min(slot_at(anomaly.start));
            end = end.max(slot_at(anomaly.end) + 1);
        }
        let slots = self.history.range(first, end).iter().filter(|slot| slot.deaths > MAX_STRAY_DEATHS).count();
        // A burst covers only a part of its first and last slots.
        Span::from_millis(slots.saturating_sub(1) as i64 * SLOT.millis()).max(CLUMP)
    }
}

impl RaisedRun {
    fn touches(&self, periods: &Periods) -> bool {
        periods.touching(slot_start(self.first), slot_start(self.end)).next().is_some()
    }
}

/// For each position, the sum of the `length` values that end there.
fn moving_sums(values: &[f64], length: usize) -> Vec<f64> {
    let mut sums = Vec::with_capacity(values.len());
    let mut sum = 0.0;
    for (position, value) in values.iter().enumerate() {
        sum += value;
        if position >= length {
            sum -= values[position - length];
        }
        sums.push(sum);
    }
    sums
}

impl Peaks {
    /// Finds the highest values that are at least the longest window apart. There is one value for each slot.
    fn of(mut values: Vec<f64>) -> Self {
        let distance = LONGEST_WINDOW_SLOTS as usize;
        let mut peaks = [0.0; LARGEST_BURSTS];
        for peak in &mut peaks {
            let Some(position) = (0..values.len()).max_by(|a, b| values[*a].total_cmp(&values[*b])) else { break };
            *peak = values[position];
            let nearby = position.saturating_sub(distance)..values.len().min(position + distance);
            values[nearby].fill(0.0);
        }
        Self(peaks)
    }

    pub fn record(self) -> f64 {
        self.0[0]
    }

    /// The mean of the peaks, with the highest ones capped.
    pub fn typical(self) -> f64 {
        let cap = MAX_BURST_RATIO * self.0[LARGEST_BURSTS - 1];
        self.0.iter().map(|peak| peak.min(cap)).sum::<f64>() / LARGEST_BURSTS as f64
    }
}
