//! Spares most deaths a scan. A leaky bucket fills only when some window holds well over the usual.

use serde::{Deserialize, Serialize};

use super::scan::Window;
use super::{CLUMPS, Counts, DEATHS, each};
use crate::model::{Span, Time};

/// A window must hold twice the usual to matter, which leaves room for the usual rate to fall meanwhile.
const LEAK: f64 = 1.4;

const EXPLAINED_FOR: Span = Span::from_mins(2);

#[derive(Default, Serialize, Deserialize)]
pub struct Gate {
    level: Counts,
    leak: Counts,
    /// No window can alarm while the level is below this.
    brim: Counts,
    until: Time,
}

impl Gate {
    /// Pours in the deaths that came `after` those before.
    pub fn pour(&mut self, counts: Counts, after: Span) {
        self.level = each(|unit| (self.level[unit] - self.leak[unit] * after.seconds()).max(0.0) + counts[unit]);
    }

    pub fn is_open(&self, at: Time) -> bool {
        self.is_stale(at) || self.level[DEATHS] >= self.brim[DEATHS] || self.level[CLUMPS] >= self.brim[CLUMPS]
    }

    pub fn is_stale(&self, at: Time) -> bool {
        at >= self.until
    }

    /// What is in the bucket has been explained, so it takes a good deal more to look again.
    pub fn explained(&mut self, at: Time) {
        self.brim = each(|unit| self.brim[unit].max(1.0 + self.level[unit] * 1.125));
        self.until = self.until.min(at + EXPLAINED_FOR);
    }

    /// `shortest` is the window that takes the fewest deaths to alarm, and `per_second` the usual rate now.
    pub fn set(&mut self, shortest: &Window, per_second: Counts, needed: f64, until: Time) {
        let forecast = &shortest.forecast;
        let needed = needed + shortest.chances();
        // No death adds more surprise than the slope of the far tail.
        let slope = |unit: usize| {
            (1.0 / (forecast.mean[unit] * forecast.doubt[unit] + forecast.burstiness[unit] - 1.0).max(1e-9)).ln_1p()
        };
        self.brim = each(|unit| 1.0 + needed / slope(unit) - LEAK * forecast.mean[unit]);
        self.leak = per_second.map(|rate| LEAK * rate);
        self.until = until;
    }
}
