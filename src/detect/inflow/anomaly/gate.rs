//! A cheap test that spares most dead letters a full scan for anomalies.
//!
//! It is a leaky bucket. Dead letters fill it, and it drains a little faster than the series' usual rate. It can
//! reach its threshold only if some window holds far more than usual, and only then is a scan needed.
//!
//! The constants here are estimates. They trade the time spent on scans against the risk of a late alert.

use serde::{Deserialize, Serialize};

use super::window::InflowWindow;
use crate::detect::inflow::counts::{CLUMPS, Counts, DEATHS, per_unit};
use crate::model::{Span, Time};

/// The bucket drains at this many times the usual rate. An anomaly needs twice the usual rate, so this leaves room
/// for the usual rate to fall while the gate's settings are in use.
const DRAIN_RATIO: f64 = 1.4;
/// After a batch has explained the level, the next scan waits until the level has grown by this factor.
const GROWTH_AFTER_BATCH: f64 = 1.125;
/// After a batch has explained the level, the gate's settings expire within this time.
const VALID_AFTER_BATCH: Span = Span::from_mins(2);

#[derive(Default, Serialize, Deserialize)]
pub struct ScanGate {
    level: Counts,
    drain_per_second: Counts,
    /// No window can be an anomaly while the level is below this.
    threshold: Counts,
    /// When the drain and the threshold must be worked out again.
    expires_at: Time,
}

impl ScanGate {
    /// Adds dead letters that came `elapsed` after the previous ones.
    pub fn add(&mut self, counts: Counts, elapsed: Span) {
        let drained = |unit: usize| (self.level[unit] - self.drain_per_second[unit] * elapsed.seconds()).max(0.0);
        self.level = per_unit(|unit| drained(unit) + counts[unit]);
    }

    /// Whether a scan is needed.
    pub fn is_open(&self, at: Time) -> bool {
        self.is_expired(at)
            || self.level[DEATHS] >= self.threshold[DEATHS]
            || self.level[CLUMPS] >= self.threshold[CLUMPS]
    }

    pub fn is_expired(&self, at: Time) -> bool {
        at >= self.expires_at
    }

    /// Raises the threshold above the current level, because an expected batch explains that level.
    pub fn on_batch(&mut self, at: Time) {
        self.threshold = per_unit(|unit| self.threshold[unit].max(1.0 + self.level[unit] * GROWTH_AFTER_BATCH));
        self.expires_at = self.expires_at.min(at + VALID_AFTER_BATCH);
    }

    /// Sets the threshold to the fewest dead letters that could give the `shortest` window the `needed` surprise.
    pub fn configure(&mut self, shortest: &InflowWindow, usual_per_second: Counts, needed: f64, expires_at: Time) {
        let forecast = &shortest.forecast;
        let needed = needed + shortest.log_windows_per_day();
        // The most surprise that one more dead letter can add is the slope of the distribution's far tail.
        let max_surprise_each = |unit: usize| {
            let extra_variance = forecast.mean[unit] * forecast.uncertainty[unit] + forecast.burstiness[unit] - 1.0;
            (1.0 / extra_variance.max(1e-9)).ln_1p()
        };
        self.threshold = per_unit(|unit| 1.0 + needed / max_surprise_each(unit) - DRAIN_RATIO * forecast.mean[unit]);
        self.drain_per_second = usual_per_second.map(|rate| DRAIN_RATIO * rate);
        self.expires_at = expires_at;
    }
}
