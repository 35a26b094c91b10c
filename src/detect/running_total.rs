//! A running total over time, such as the number of jobs so far, in a fixed amount of memory.
//!
//! It keeps the total at a few points in time, and interpolates between them. Recent points are close together,
//! and older ones are further apart.

use serde::{Deserialize, Serialize};

use crate::model::Time;

/// The most points to keep. More make old totals more exact, but take memory for every job type. An estimate.
const MAX_POINTS: usize = 32;
/// How strongly a point is protected from removal if the rate changes there. Without it, a surge would be spread
/// over the time before it. Too much would use up the points on old surges. An estimate.
const RATE_CHANGE_WEIGHT: f32 = 8.0;

/// The points, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunningTotal(Vec<TotalPoint>);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct TotalPoint {
    at: Time,
    total: f64,
}

impl RunningTotal {
    /// Spreads `amount` evenly from `from` to `to`. If that begins before the latest point, only the time after
    /// that point is used. If it also ends before it, the whole amount is added at `to`.
    pub fn add(&mut self, from: Time, to: Time, amount: f64) {
        let last = self.0.last().copied().unwrap_or_default();
        if to <= last.at {
            for point in self.0.iter_mut().rev().take_while(|point| point.at >= to) {
                point.total += amount;
            }
            return;
        }
        if from > last.at || self.0.is_empty() {
            self.push(from, last.total);
        }
        self.push(to, last.total + amount);
    }

    /// Drops the points that are not needed for totals from `at` on.
    pub fn forget_before(&mut self, at: Time) {
        self.0.drain(..self.count_until(at).saturating_sub(1));
    }

    /// The amount that was added between two times.
    pub fn between(&self, from: Time, to: Time) -> f64 {
        (self.total_at(to) - self.total_at(from)).max(0.0)
    }

    pub fn first_time(&self) -> Option<Time> {
        self.0.first().map(|point| point.at)
    }

    pub fn last_time(&self) -> Option<Time> {
        self.0.last().map(|point| point.at)
    }

    /// The time of the latest point at or before `at`, or else of the first point. The total is exact there.
    pub fn point_before(&self, at: Time) -> Time {
        self.0.get(self.count_until(at).saturating_sub(1)).map_or(at, |point| point.at)
    }

    /// The time of the earliest point at or after `at`. The total is exact there.
    pub fn point_after(&self, at: Time) -> Option<Time> {
        self.0.get(self.0.partition_point(|point| point.at < at)).map(|point| point.at)
    }

    fn count_until(&self, at: Time) -> usize {
        self.0.partition_point(|point| point.at <= at)
    }

    fn total_at(&self, at: Time) -> f64 {
        let (earlier, later) = self.0.split_at(self.count_until(at));
        match (earlier.last(), later.first()) {
            (Some(low), Some(high)) => {
                low.total + (high.total - low.total) * (at - low.at).seconds() / (high.at - low.at).seconds()
            }
            (Some(point), None) | (None, Some(point)) => point.total,
            (None, None) => 0.0,
        }
    }

    /// Adds a point. If there is no room, it first removes the point that matters least.
    fn push(&mut self, at: Time, total: f64) {
        if self.0.len() == MAX_POINTS {
            let slope = |a: TotalPoint, b: TotalPoint| (b.total - a.total) / (b.at - a.at).millis().max(1) as f64;
            // Removing a point merges the two intervals on either side of it.
            let candidates = self.0.windows(3).map(|three| {
                let before = slope(three[0], three[1]);
                let after = slope(three[1], three[2]);
                let change = (before - after).abs() / (before + after).max(f64::MIN_POSITIVE);
                let weight = 1.0 + RATE_CHANGE_WEIGHT * (change * change) as f32;
                MergeCandidate { from: three[0].at, to: three[2].at, weight }
            });
            self.0.remove(1 + cheapest_merge(candidates, at));
        }
        self.0.push(TotalPoint { at, total });
    }
}

/// An interval whose detail could be given up to save memory.
pub struct MergeCandidate {
    pub from: Time,
    pub to: Time,
    /// How much its detail is worth, where 1 is normal.
    pub weight: f32,
}

/// The index of the candidate that loses the least detail: the one that is shortest for its age and weight.
pub fn cheapest_merge(candidates: impl Iterator<Item = MergeCandidate>, now: Time) -> usize {
    let cost = |MergeCandidate { from, to, weight }| {
        weight * (to - from).millis() as f32 / ((now - to).millis() + 1000) as f32
    };
    // Floats that are not negative sort in the same order as their bits.
    candidates.map(cost).enumerate().min_by_key(|(_, cost)| cost.to_bits()).map_or(0, |(index, _)| index)
}
