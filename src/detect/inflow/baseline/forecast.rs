//! The number of dead letters to expect in some interval, and how surprising a higher number is.
//!
//! A *surprise* of `s` means that chance alone gives such a count with a probability of at most `e^-s`.

use serde::{Deserialize, Serialize};

use super::model::Baseline;
use crate::detect::inflow::counts::{CLUMPS, Counts, DEATHS, per_unit};
use crate::detect::stats::count_surprise;

/// A count must be at least this many times the mean to matter. A lower ratio would find milder anomalies, but
/// on a busy series it would also alert on small changes that are merely certain. The value is an estimate.
pub const MIN_RATIO: f64 = 2.0;

/// A negative binomial distribution for each unit.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Forecast {
    pub mean: Counts,
    /// The variance divided by the mean, if the mean were known exactly. It is 1 for independent events.
    pub burstiness: Counts,
    /// The squared relative error of `mean`.
    pub uncertainty: Counts,
}

impl Forecast {
    /// The forecast for past slots with this usual count. It allows only for the burstiness that comes from clumps,
    /// because the bursts that are looked for may have raised the rest.
    pub fn of_slots(baseline: &Baseline, mean: Counts) -> Self {
        let uncertainty = per_unit(|unit| baseline.uncertainty(unit));
        Self { mean, burstiness: [baseline.clump_burstiness, 1.0], uncertainty }
    }

    /// The surprise of a count in one unit. It is zero unless the count is above the mean.
    pub fn surprise(&self, unit: usize, count: f64) -> f64 {
        let mean = self.mean[unit].max(1e-9);
        let dispersion = self.uncertainty[unit] + (self.burstiness[unit] - 1.0) / mean;
        if count > mean { count_surprise(count, mean, dispersion) } else { 0.0 }
    }

    /// The greater surprise of the two units. A unit counts only if it is at least `MIN_RATIO` times its mean.
    pub fn excess_surprise(&self, counts: Counts) -> f64 {
        let in_unit = |unit: usize| {
            if counts[unit] >= MIN_RATIO * self.mean[unit] { self.surprise(unit, counts[unit]) } else { 0.0 }
        };
        in_unit(DEATHS).max(in_unit(CLUMPS))
    }
}
