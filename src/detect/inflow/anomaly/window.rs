//! A window: an interval that ends with a series' latest dead letter, and is tested for being an anomaly.
//!
//! `counts.rs` defines a *clump*, and `baseline/forecast.rs` defines *surprise*.

use crate::detect::inflow::baseline::forecast::Forecast;
use crate::detect::inflow::counts::{CLUMPS, Counts, DEATHS};
use crate::model::{Span, Time};

/// The longest window. A longer one would find a slower rise, but the baseline would have to end earlier, because
/// it must not learn from time that a window still covers. The value is an estimate.
pub const LONGEST_WINDOW: Span = Span::from_mins(45);
/// The fewest clumps whose number can be surprising. Two would alert sooner, but often by chance. An estimate.
const MIN_CLUMPS: f64 = 3.0;

#[derive(Clone, Copy)]
pub struct InflowWindow {
    /// The times of its first and last dead letters.
    pub from: Time,
    pub until: Time,
    pub observed: Counts,
    /// What would be usual in this window.
    pub forecast: Forecast,
    /// The usual count per second, before the daily rhythm is applied.
    pub usual_rate: Counts,
    /// The share of that rate, from 0 to 1, that comes from real dead letters and not from the prior.
    pub evidence_share: f64,
    /// The `adjusted_surprise` of `observed`.
    pub surprise: f64,
}

impl InflowWindow {
    /// The surprise of these counts in this window, corrected for the number of such windows in a day.
    /// With a result of `s`, the usual flow gives such a window about `e^-s` times a day.
    pub fn adjusted_surprise(&self, counts: Counts) -> f64 {
        // The first dead letter only starts the window, so it is no evidence.
        let deaths = counts[DEATHS] - 1.0;
        let clumps = if counts[CLUMPS] >= MIN_CLUMPS { counts[CLUMPS] - 1.0 } else { 0.0 };
        let surprise = self.forecast.excess_surprise([deaths, clumps]);
        if surprise == 0.0 { 0.0 } else { surprise - self.log_windows_per_day() }
    }

    /// The logarithm of how many separate windows of this length the usual flow starts in a day.
    pub fn log_windows_per_day(&self) -> f64 {
        let clump_rate = self.evidence_share * self.usual_rate[CLUMPS];
        (Span::from_days(1).seconds() * clump_rate / (1.0 + clump_rate * (self.until - self.from).seconds())).ln_1p()
    }
}
