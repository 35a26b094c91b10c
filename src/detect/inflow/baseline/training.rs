//! Selects the history that a baseline is learned from, and sums it by the hour.
//!
//! A slot is five minutes of history, and `counts.rs` defines a *clump*. A batch is a burst that recurs.
//!
//! The caller names the periods to leave out, such as past anomalies. Slots that look like a batch or like an
//! anomaly that was never detected are left out too.
//!
//! The constants here are estimates. They are checked on simulated histories, and not fitted to real traffic.

use super::history::{HistorySlot, SlotHistory, first_slot_from, slot_at};
use crate::detect::inflow::counts::{CLUMPS, Counts, DEATHS, add, per_unit};
use crate::detect::periods::TimeRange;

const SLOTS_PER_HOUR: u32 = 12;
/// A slot is an outlier if it has more clumps than this, plus this many times the upper quartile. Lower values
/// drop ordinary busy slots from the baseline, and higher ones let batches raise it.
const OUTLIER_CLUMPS: f64 = 3.0;
const OUTLIER_CLUMPS_FACTOR: f64 = 3.0;
/// A slot is huge if it has more dead letters than this, plus this many times the upper quartile. The trade-off
/// is the same.
const HUGE_DEATHS: f64 = 30.0;
const HUGE_DEATHS_FACTOR: f64 = 4.0;
/// This many huge slots that do not repeat are left out as accidents. Any more are how the series behaves.
/// A higher number keeps alerting on a series that often has bursts.
const MAX_ACCIDENTS: usize = 3;

/// The usable history of a series.
pub struct TrainingData {
    /// The number of hours between 1970 and the first of `hours`.
    first_hour: u32,
    hours: Vec<TrainingHour>,
    /// The totals of all usable slots.
    pub totals: Counts,
    /// The dead letters, with each slot weighted by the share of its time that no clump covers. In a busy slot, dead
    /// letters share a clump by chance, so they say little about how bursty the series is.
    pub clumped_deaths: f64,
}

#[derive(Clone, Copy, Default)]
pub struct TrainingHour {
    /// One bit for each of its slots that is usable.
    usable_slots: u16,
    /// The sum of the counts in those slots, and the sum of their squares.
    pub sum: Counts,
    squares: Counts,
}

impl TrainingHour {
    /// The share of the hour that is usable, from 0 to 1.
    pub fn length(&self) -> f64 {
        f64::from(self.usable_slots.count_ones()) / f64::from(SLOTS_PER_HOUR)
    }
}

impl TrainingData {
    /// Collects the whole slots within `period` that touch none of the periods in `left_out`.
    pub fn collect(history: &SlotHistory, period: TimeRange, left_out: impl Iterator<Item = TimeRange>) -> Self {
        let first = first_slot_from(period.start);
        let end = slot_at(period.end).max(first);
        let mut data = Self::empty(first, end);
        for period in left_out {
            for index in slot_at(period.start).max(first)..end.min(slot_at(period.end) + 1) {
                data.leave_out(index);
            }
        }
        let mut slots: Vec<HistorySlot> =
            history.range(first, end).iter().filter(|slot| data.is_usable(slot.index)).copied().collect();
        for index in outliers(&slots, history, data.slot_count()) {
            data.leave_out(index);
        }
        slots.retain(|slot| data.is_usable(slot.index));

        for slot in &slots {
            let counts = slot.counts();
            let hour = data.hour_of(slot.index);
            hour.sum = add(hour.sum, counts);
            hour.squares = add(hour.squares, counts.map(|count| count * count));
            data.totals = add(data.totals, counts);
            data.clumped_deaths += counts[DEATHS] * (1.0 - counts[CLUMPS] / f64::from(HistorySlot::MAX_CLUMPS));
        }
        data
    }

    /// The number of usable slots, including those without dead letters.
    pub fn slot_count(&self) -> usize {
        self.hours.iter().map(|hour| hour.usable_slots.count_ones() as usize).sum()
    }

    /// Each hour, with its hour of the day in UTC.
    pub fn hours(&self) -> impl Iterator<Item = (usize, &TrainingHour)> {
        self.hours.iter().enumerate().map(|(index, hour)| ((self.first_hour as usize + index) % 24, hour))
    }

    /// The variance among the slots of an hour divided by their mean, pooled over all hours.
    pub fn variance_to_mean(&self) -> Counts {
        per_unit(|unit| {
            let mut variance = 0.0;
            let mut mean = 0.0;
            for hour in self.hours.iter().filter(|hour| hour.sum[unit] > 0.0) {
                let slots = f64::from(hour.usable_slots.count_ones());
                variance += hour.squares[unit] - hour.sum[unit].powi(2) / slots;
                mean += hour.sum[unit] * (slots - 1.0) / slots;
            }
            if mean > 0.0 { variance / mean } else { 1.0 }
        })
    }

    /// Data without dead letters, in which the slots from `first` up to `end` are usable.
    fn empty(first: u32, end: u32) -> Self {
        let first_hour = first / SLOTS_PER_HOUR;
        let last_hour = end / SLOTS_PER_HOUR;
        let whole_hour = TrainingHour { usable_slots: (1 << SLOTS_PER_HOUR) - 1, ..TrainingHour::default() };
        let hours = vec![whole_hour; (last_hour - first_hour + 1) as usize];
        let mut data = Self { first_hour, hours, totals: [0.0; 2], clumped_deaths: 0.0 };
        for index in (first_hour * SLOTS_PER_HOUR..first).chain(end..(last_hour + 1) * SLOTS_PER_HOUR) {
            data.leave_out(index);
        }
        data
    }

    fn hour_of(&mut self, slot: u32) -> &mut TrainingHour {
        &mut self.hours[(slot / SLOTS_PER_HOUR - self.first_hour) as usize]
    }

    fn is_usable(&self, slot: u32) -> bool {
        let hour = &self.hours[(slot / SLOTS_PER_HOUR - self.first_hour) as usize];
        hour.usable_slots & (1 << (slot % SLOTS_PER_HOUR)) != 0
    }

    fn leave_out(&mut self, slot: u32) {
        self.hour_of(slot).usable_slots &= !(1 << (slot % SLOTS_PER_HOUR));
    }
}

/// The indexes of the slots that hold a batch or an anomaly. `slot_count` also counts the empty slots.
fn outliers(slots: &[HistorySlot], history: &SlotHistory, slot_count: usize) -> Vec<u32> {
    let upper_quartile = |count: fn(&HistorySlot) -> u32| {
        // If three quarters of the slots are empty, the quartile is zero.
        let Some(rank) = slots.len().checked_sub(slot_count / 4 + 1) else { return 0.0 };
        let mut counts: Vec<u32> = slots.iter().map(count).collect();
        let (_, quartile, _) = counts.select_nth_unstable(rank);
        f64::from(*quartile)
    };
    let max_clumps = OUTLIER_CLUMPS + OUTLIER_CLUMPS_FACTOR * upper_quartile(|slot| slot.clumps.into());
    let max_deaths = HUGE_DEATHS + HUGE_DEATHS_FACTOR * upper_quartile(|slot| slot.deaths);
    let is_huge = |slot: &HistorySlot| f64::from(slot.deaths) > max_deaths;
    // Whether another huge slot is next to this one, or about an hour, a day or a week away.
    let repeats = |slot: &HistorySlot| {
        let distances = [0, SLOTS_PER_HOUR, 24 * SLOTS_PER_HOUR, 7 * 24 * SLOTS_PER_HOUR];
        let mut indexes =
            distances.into_iter().flat_map(|distance| [slot.index.saturating_sub(distance), slot.index + distance]);
        indexes.any(|index| {
            let nearby = history.range(index.saturating_sub(1), index + 2);
            nearby.iter().any(|other| other.index != slot.index && is_huge(other))
        })
    };
    let mut found = Vec::new();
    let mut isolated = Vec::new();
    for slot in slots {
        if f64::from(slot.clumps) > max_clumps || (is_huge(slot) && repeats(slot)) {
            found.push(slot.index);
        } else if is_huge(slot) {
            isolated.push(slot);
        }
    }
    isolated.sort_unstable_by_key(|slot| (slot.deaths, slot.index));
    found.extend(isolated.iter().rev().take(MAX_ACCIDENTS).map(|slot| slot.index));
    found
}
