//! Compares a series with its own past bursts, which `baseline/tail.rs` measures.
//!
//! This works in both directions. If a series often bursts and recovers by itself, an anomaly alerts only once it is
//! larger or longer than those bursts. And a rise that is too gradual for a scan is an anomaly once it has brought
//! more dead letters than they did.
//!
//! The constants here trade alerts on ordinary bursts against late alerts on real problems. Those for sizes were
//! chosen on real count series, and the others are estimates.

use serde::{Deserialize, Serialize};

use super::ongoing::Anomaly;
use super::series::InflowSeries;
use super::traffic;
use crate::detect::inflow::baseline::forecast::MIN_RATIO;
use crate::detect::inflow::baseline::history::{HISTORY_LENGTH, SLOT, slot_at, slot_start};
use crate::detect::inflow::baseline::tail::{LONGEST_WINDOW_SLOTS, Peaks, WINDOW_SLOTS};
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::{CLUMPS, DEATHS};
use crate::model::{Span, Time};

/// The fewest past bursts that make bursts usual. It can be low, because a few large ones barely raise the limits.
const MIN_BURSTS: usize = 2;
/// A window may hold this many times the typical peak, but never clearly more than the record.
const SIZE_MARGIN: f64 = 2.0;
/// An anomaly may last this many times as long as the longest bursts, within these bounds.
const LENGTH_MARGIN: f64 = 4.0;
const MIN_LENGTH: Span = Span::from_mins(20);
const MAX_LENGTH: Span = Span::from_hours(6);
/// An anomaly has lasted if each of its last two thirds has this surprise. Otherwise it has paused or ended.
const STILL_FAILING_SURPRISE: f64 = 4.0;
/// A gradual rise must hold this many times the typical peak, plus this many standard deviations of a Poisson count.
const RISE_MARGIN: f64 = 1.1;
const RISE_DEVIATIONS: f64 = 3.0;
/// A short history has lower peaks. They are taken to grow with this power of the history's length.
const PEAK_GROWTH: f64 = 0.15;
/// If this share of jobs still fails after this long, the anomaly alerts whatever its size.
const HIGH_FAILURE_SHARE: f64 = 0.25;
const HIGH_FAILURE_TIME: Span = Span::from_mins(5);
/// The ordinary time that a baseline needs before it can tell what a burst is.
const MIN_HISTORY_FOR_BURSTS: Span = Span::from_hours(4);
/// The history that is needed to find a gradual rise. With less, the largest windows are too easily exceeded.
const MIN_HISTORY_FOR_RISE: Span = Span::from_days(3);
/// The fewest clumps in a gradual rise. A scan judges fewer much better.
const MIN_RISE_CLUMPS: f64 = 20.0;

/// The limits within which an anomaly is one of the series' usual bursts.
#[derive(Clone, Serialize, Deserialize)]
pub struct UsualBursts {
    /// The most dead letters in each of `WINDOW_SLOTS`.
    max_deaths: [f64; WINDOW_SLOTS.len()],
    max_length: Span,
}

/// How an anomaly compares with the usual bursts of its series.
#[derive(Clone, Copy, PartialEq)]
pub enum BurstVerdict {
    Usual,
    /// The series has no usual bursts, or they do not excuse this anomaly.
    NotComparable,
    Larger,
    Longer,
    HighFailureShare,
}

impl UsualBursts {
    /// The usual bursts before an onset. It is `None` unless the series has had several.
    pub fn before(
        onset: Time,
        series: &InflowSeries,
        job_type: Option<&InflowSeries>,
        context: &SeriesContext<'_>,
    ) -> Option<Self> {
        if series.history.len() <= MIN_BURSTS {
            return None;
        }
        let tail = series.tail(job_type, onset - SLOT, MIN_HISTORY_FOR_BURSTS)?;
        if tail.bursts < MIN_BURSTS {
            return None;
        }
        let factor = context.settings.threshold_factor();
        let max_deaths = |peaks: Peaks| (SIZE_MARGIN * peaks.typical()).min(peaks.record() + peaks.record().sqrt());
        let max_length = Span::from_millis((factor * LENGTH_MARGIN * tail.longest.millis() as f64) as i64);
        Some(Self {
            max_deaths: tail.peaks.map(|peaks| factor * max_deaths(peaks)),
            max_length: max_length.clamp(MIN_LENGTH, MAX_LENGTH),
        })
    }
}

pub fn judge(series: &InflowSeries, anomaly: &Anomaly, context: &SeriesContext<'_>) -> BurstVerdict {
    let Some(usual) = anomaly.usual_bursts.as_deref() else { return BurstVerdict::NotComparable };
    let settings = context.settings;
    if anomaly.marked_resolved_at.is_some() || settings.critical() || !settings.ignore_usual_bursts() {
        return BurstVerdict::NotComparable;
    }
    let end = slot_at(series.last_death_at) + 1;
    let deaths_in = |slots: u32| series.history.sum(window_start(series, slots), end)[DEATHS];
    if WINDOW_SLOTS.into_iter().zip(usual.max_deaths).any(|(slots, limit)| deaths_in(slots) > limit) {
        return BurstVerdict::Larger;
    }
    let length = series.last_death_at - anomaly.onset;
    let is_failing_in = |thirds_ago: i64| {
        let third = length.millis() / 3;
        let until = series.last_death_at - Span::from_millis(thirds_ago * third);
        let from = until - Span::from_millis(third);
        let forecast = anomaly.forecast(series.baseline.as_deref(), from, until, context);
        forecast.excess_surprise(series.recent.between(from, until)) >= STILL_FAILING_SURPRISE
    };
    let has_high_share = || context.failure_share(anomaly.onset).is_some_and(|share| share >= HIGH_FAILURE_SHARE);
    if length >= HIGH_FAILURE_TIME && has_high_share() {
        BurstVerdict::HighFailureShare
    } else if length > usual.max_length && is_failing_in(0) && is_failing_in(1) {
        BurstVerdict::Longer
    } else {
        BurstVerdict::Usual
    }
}

/// Looks for a gradual rise that has brought more dead letters than the series' largest bursts. If there is one, it
/// stores it in the series as an anomaly and returns true.
pub fn find_gradual_rise(
    series: &mut InflowSeries,
    job_type: Option<&InflowSeries>,
    context: &SeriesContext<'_>,
) -> bool {
    let Some(baseline) = series.baseline.as_deref() else { return false };
    let first = window_start(series, LONGEST_WINDOW_SLOTS);
    let end = slot_at(series.last_death_at) + 1;
    let counts = series.history.sum(first, end);
    if series.anomaly.is_some() || counts[CLUMPS] < MIN_RISE_CLUMPS.max(context.settings.min_deaths()) {
        return false;
    }
    let from = slot_start(first);
    let until = series.last_death_at;
    if counts[DEATHS] < MIN_RATIO * baseline.usual_in_slots(first, end)[DEATHS] {
        return false;
    }
    let Some(tail) = series.tail(job_type, from, MIN_HISTORY_FOR_RISE) else { return false };
    let [.., peaks] = tail.peaks;
    let growth = (HISTORY_LENGTH.seconds() / baseline.period.length().seconds()).powf(PEAK_GROWTH);
    let margin = context.settings.threshold_factor() * RISE_MARGIN * growth;
    let batches = series.batch_finder(baseline, job_type, from);
    if counts[DEATHS] <= margin * peaks.typical() + RISE_DEVIATIONS * peaks.typical().sqrt()
        || counts[DEATHS] < MIN_RATIO * traffic::usual_deaths(series, from, until, context).unwrap_or_default()
        || series.recent.groups.iter().any(|group| group.in_batch)
        || batches.expected_batch(from, until, baseline.observed_rate()).is_some()
    {
        return false;
    }

    // The rise began at the slot from which the excess is greatest.
    let deaths_from = |slot: u32| series.history.sum(slot, end)[DEATHS];
    let excess_from = |slot: u32| deaths_from(slot) - MIN_RATIO * baseline.usual_in_slots(slot, end)[DEATHS];
    let onset = (first..end).max_by(|a, b| excess_from(*a).total_cmp(&excess_from(*b))).unwrap_or(first);
    let mut anomaly = Anomaly::declared(baseline, slot_start(onset), until, deaths_from(onset));
    anomaly.version = series.version().cloned();
    anomaly.first_groups = series.recent.groups.clone();
    series.anomaly = Some(Box::new(anomaly));
    true
}

/// The first slot of a window that ends with the latest dead letter. A window never reaches into an earlier anomaly.
fn window_start(series: &InflowSeries, slots: u32) -> u32 {
    let latest = slot_at(series.last_death_at);
    let after_previous = series.past_anomalies.last().map_or(0, |previous| slot_at(previous.end) + 1);
    (latest + 1).saturating_sub(slots).max(after_previous).min(latest)
}
