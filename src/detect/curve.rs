//! A running total over time in bounded space: exact for the last moments, coarser with age.

use serde::{Deserialize, Serialize};

use crate::model::Time;

const MAX_POINTS: usize = 32;
const BEND_WEIGHT: f32 = 8.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Curve(Vec<(Time, f64)>);

impl Curve {
    /// Spreads `amount` over an interval, or over the part of it that is later than all before.
    pub fn add(&mut self, from: Time, to: Time, amount: f64) {
        let (end, total) = self.0.last().copied().unwrap_or_default();
        if to <= end {
            self.0.iter_mut().rev().take_while(|(at, _)| *at >= to).for_each(|(_, total)| *total += amount);
            return;
        }
        if from > end || self.0.is_empty() {
            self.push(from, total);
        }
        self.push(to, total + amount);
    }

    pub fn forget_before(&mut self, at: Time) {
        self.0.drain(..self.0.partition_point(|point| point.0 <= at).saturating_sub(1));
    }

    pub fn between(&self, from: Time, to: Time) -> f64 {
        (self.total_at(to) - self.total_at(from)).max(0.0)
    }

    /// The first and last moments that it covers.
    pub fn extent(&self) -> Option<(Time, Time)> {
        Some((self.0.first()?.0, self.0.last()?.0))
    }

    /// The latest moment up to `at` whose total is exact, or else the first.
    pub fn exact_before(&self, at: Time) -> Time {
        let index = self.0.partition_point(|point| point.0 <= at).saturating_sub(1);
        self.0.get(index).map_or(at, |point| point.0)
    }

    /// The earliest moment from `at` whose total is exact.
    pub fn exact_after(&self, at: Time) -> Option<Time> {
        self.0.get(self.0.partition_point(|point| point.0 < at)).map(|point| point.0)
    }

    fn total_at(&self, at: Time) -> f64 {
        let next = self.0.partition_point(|point| point.0 <= at);
        match (self.0.get(next.wrapping_sub(1)), self.0.get(next)) {
            (Some(&(start, low)), Some(&(end, high))) => {
                low + (high - low) * (at - start).seconds() / (end - start).seconds()
            }
            (Some(&(_, total)), None) | (None, Some(&(_, total))) => total,
            (None, None) => 0.0,
        }
    }

    fn push(&mut self, at: Time, total: f64) {
        if self.0.len() == MAX_POINTS {
            // A point where the rate changed is kept longer, or a surge would spread over the time before it.
            let slope = |a: (Time, f64), b: (Time, f64)| (b.1 - a.1) / (b.0 - a.0).millis().max(1) as f64;
            let spans = self.0.windows(3).map(|three| {
                let before = slope(three[0], three[1]);
                let after = slope(three[1], three[2]);
                let change = (before - after).abs() / (before + after).max(f64::MIN_POSITIVE);
                (three[0].0, three[2].0, 1.0 + BEND_WEIGHT * (change * change) as f32)
            });
            self.0.remove(1 + least_missed(spans, at));
        }
        self.0.push((at, total));
    }
}

/// Which of the weighted intervals is shortest for its age, so that blurring it loses least.
pub fn least_missed(intervals: impl Iterator<Item = (Time, Time, f32)>, now: Time) -> usize {
    let blur = |(from, to, weight): (Time, Time, f32)| {
        weight * (to - from).millis() as f32 / ((now - to).millis() + 1000) as f32
    };
    // The bits of floats that are not negative sort as the floats do.
    intervals.enumerate().min_by_key(|&(_, interval)| blur(interval).to_bits()).map_or(0, |(index, _)| index)
}
