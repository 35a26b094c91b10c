//! What is usual for a series, learned from its history without the trouble and the batches.

use serde::{Deserialize, Serialize};

use super::history::{History, SLOT, Slot, slot_from, slot_of};
use super::{CLUMPS, Counts, DEATHS, UNITS, add, each};
use crate::model::Time;

const HOUR_SLOTS: u32 = 12;
const HOUR_SECONDS: f64 = 3600.0;
const DAY_SECONDS: f64 = 86_400.0;
/// Clumps credited to a series before any is seen: Jeffreys' prior for a rate.
pub const PRIOR_CLUMPS: f64 = 0.5;
/// The burstiness of deaths until more is known: mostly single, sometimes two or three.
pub const PRIOR_BURSTINESS: f64 = 2.2;
/// How many clumps of evidence a prior burstiness is worth.
pub const BURSTINESS_WEIGHT: f64 = 3.0;
/// The squared relative error of an hour's forecast, until more is known, and how many busy hours that is worth.
const PRIOR_WANDER: f64 = 0.15;
const WANDER_WEIGHT: f64 = 6.0;
const LEAST_WANDER: f64 = 0.03;
/// Clumps that an hour of the day needs before its own rate outweighs its neighbours', and theirs the day's.
const HOUR_WEIGHT: f64 = 12.0;
const NEIGHBOURS_WEIGHT: f64 = 5.0;
/// So many huge bursts may be accidents. Any more are how the series behaves.
const ACCIDENTS: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Baseline {
    /// The stretch of history that it was learned from.
    pub from: Time,
    pub until: Time,
    /// Seconds of that stretch that counted, and what they held.
    pub watched: f64,
    pub seen: Counts,
    /// The variance of a short interval's count over its mean.
    pub burstiness: Counts,
    /// The part of the burstiness of deaths that comes from the size of clumps.
    pub clumping: f64,
    /// The squared relative error of an hour's forecast, beyond chance.
    pub wander: Counts,
    /// A running total over the hours of the day, in hours at the mean rate. Empty when flat.
    rhythm: Vec<[f32; 2]>,
}

#[derive(Clone, Copy, Default)]
struct Hour {
    /// A bit for each slot that counts.
    slots: u16,
    sum: Counts,
    squares: Counts,
}

impl Hour {
    fn length(&self) -> f64 {
        f64::from(self.slots.count_ones()) / f64::from(HOUR_SLOTS)
    }
}

/// The burstiness of clumps of a mean size, if their sizes are geometric.
pub fn burstiness_of(clump_size: f64) -> f64 {
    (2.0 * clump_size - 1.0).max(1.0)
}

impl Baseline {
    pub fn learn(
        history: &History,
        (from, until): (Time, Time),
        left_out: impl Iterator<Item = (Time, Time)>,
        prior_burstiness: f64,
    ) -> Self {
        let first = slot_from(from);
        let end = slot_of(until).max(slot_from(from));
        let mut grid = Grid::new(first, end);
        left_out.for_each(|(start, stop)| {
            (slot_of(start).max(first)..end.min(slot_of(stop) + 1)).for_each(|s| grid.drop(s))
        });
        let mut slots: Vec<Slot> =
            history.range(first, end).iter().filter(|slot| grid.counts(slot.index)).copied().collect();
        outliers(&slots, history, grid.slots()).into_iter().for_each(|index| grid.drop(index));
        slots.retain(|slot| grid.counts(slot.index));

        let mut seen = [0.0; 2];
        let mut apart = 0.0;
        for slot in &slots {
            let counts = slot.counts();
            let hour = grid.hour(slot.index);
            hour.sum = add(hour.sum, counts);
            hour.squares = add(hour.squares, counts.map(|count| count * count));
            seen = add(seen, counts);
            // In a busy slot, many deaths share a clump by chance alone.
            apart += counts[DEATHS] * (1.0 - counts[CLUMPS] / f64::from(Slot::MAX_CLUMPS));
        }
        let trust = seen[CLUMPS] / (seen[CLUMPS] + BURSTINESS_WEIGHT);
        let blend = |learned: f64, prior: f64| trust * learned + (1.0 - trust) * prior;
        let clumping = blend(burstiness_of(apart / seen[CLUMPS].max(1.0)), prior_burstiness);
        let scatter = grid.scatter();
        let mut baseline = Self {
            from,
            until,
            watched: grid.slots() as f64 * SLOT.seconds(),
            seen,
            burstiness: [blend(scatter[DEATHS], prior_burstiness).max(clumping), blend(scatter[CLUMPS], 1.0).max(1.0)],
            clumping,
            wander: [PRIOR_WANDER; 2],
            rhythm: Vec::new(),
        };
        // Part of a day would give a rhythm that falls to the mean just where the next deaths come.
        if seen[CLUMPS] >= NEIGHBOURS_WEIGHT && (until - from).seconds() >= DAY_SECONDS {
            baseline.learn_rhythm(&grid);
        }
        baseline
    }

    /// Whether it has seen every hour of the day.
    pub fn is_mature(&self) -> bool {
        self.watched >= DAY_SECONDS
    }

    /// Per second, over the whole day. Infinite when nothing was watched.
    pub fn rate(&self, unit: usize) -> f64 {
        (self.seen[unit] + PRIOR_CLUMPS * self.burstiness[unit]) / self.watched
    }

    /// The squared relative error of a forecast from `rate` and the rhythm alone.
    pub fn doubt(&self, unit: usize) -> f64 {
        self.wander[unit] + 1.0 / (self.seen[unit] / self.burstiness[unit] + PRIOR_CLUMPS)
    }

    /// A clock in seconds that runs faster in the busy hours of the day.
    pub fn busy_time(&self, at: Time) -> Counts {
        let hours = at.millis() / 3_600_000;
        let hour = (hours % 24) as usize;
        let into = (at.millis() % 3_600_000) as f64 / 1000.0;
        let Some([low, high]) = self.rhythm.get(hour..hour + 2) else { return [at.millis() as f64 / 1000.0; 2] };
        let midnight = (hours / 24) as f64 * DAY_SECONDS;
        each(|unit| midnight + f64::from(low[unit]) * HOUR_SECONDS + f64::from(high[unit] - low[unit]) * into)
    }

    pub fn busy_between(&self, from: Time, to: Time) -> Counts {
        super::less(self.busy_time(to), self.busy_time(from))
    }

    fn learn_rhythm(&mut self, grid: &Grid) {
        let mut counts = [[0.0; 2]; 24];
        let mut lengths = [0.0; 24];
        for (of_day, hour) in grid.hours() {
            counts[of_day] = add(counts[of_day], hour.sum);
            lengths[of_day] = lengths[of_day] + hour.length();
        }
        self.rhythm = vec![[0.0; 2]; 25];
        for unit in UNITS {
            let burstiness = self.burstiness[unit];
            let mean = self.rate(unit) * HOUR_SECONDS;
            let shrink = |count: f64, length: f64, weight: f64, towards: f64| {
                (count + weight * burstiness) / (length + weight * burstiness / towards)
            };
            let around: [f64; 24] = std::array::from_fn(|hour| {
                let near = |reach: usize| (hour + 24 - reach..=hour + 24 + reach).map(|at| at % 24);
                let length = |reach| near(reach).map(|at| lengths[at]).sum::<f64>();
                // Hours that were lost to trouble or blindness take after the nearest that were not.
                let reach = (1..11).find(|&reach| length(reach) >= 1.0).unwrap_or(11);
                shrink(near(reach).map(|at| counts[at][unit]).sum(), length(reach), NEIGHBOURS_WEIGHT, mean)
            });
            let rates: [f64; 24] =
                std::array::from_fn(|hour| shrink(counts[hour][unit], lengths[hour], HOUR_WEIGHT, around[hour]));
            let day = rates.iter().sum::<f64>();
            let mut total = 0.0;
            for (hour, rate) in rates.iter().enumerate() {
                total += 24.0 * rate / day;
                self.rhythm[hour + 1][unit] = total as f32;
            }
            // Each hour is judged by a forecast that did not see it, and weighs as much as it can tell.
            let mut error = PRIOR_WANDER * WANDER_WEIGHT;
            let mut weights = WANDER_WEIGHT;
            for (of_day, hour) in grid.hours().filter(|(_, hour)| hour.slots != 0) {
                let count = hour.sum[unit];
                let length = hour.length();
                let others =
                    shrink(counts[of_day][unit] - count, lengths[of_day] - length, HOUR_WEIGHT, around[of_day]);
                let chance = burstiness / (others * length);
                let weight = (PRIOR_WANDER / (PRIOR_WANDER + chance)).powi(2);
                error += weight * ((count / (others * length) - 1.0).powi(2) - chance);
                weights += weight;
            }
            self.wander[unit] = (error / weights).clamp(LEAST_WANDER, 1.0);
        }
    }
}

/// The hours that a baseline is learned from.
struct Grid {
    first_hour: u32,
    hours: Vec<Hour>,
}

impl Grid {
    fn new(first: u32, end: u32) -> Self {
        let first_hour = first / HOUR_SLOTS;
        let last_hour = end / HOUR_SLOTS;
        let whole = Hour { slots: (1 << HOUR_SLOTS) - 1, ..Hour::default() };
        let mut grid = Self { first_hour, hours: vec![whole; (last_hour - first_hour + 1) as usize] };
        (first_hour * HOUR_SLOTS..first).chain(end..(last_hour + 1) * HOUR_SLOTS).for_each(|slot| grid.drop(slot));
        grid
    }

    fn hour(&mut self, slot: u32) -> &mut Hour {
        &mut self.hours[(slot / HOUR_SLOTS - self.first_hour) as usize]
    }

    fn counts(&self, slot: u32) -> bool {
        self.hours[(slot / HOUR_SLOTS - self.first_hour) as usize].slots & 1 << (slot % HOUR_SLOTS) != 0
    }

    fn drop(&mut self, slot: u32) {
        self.hour(slot).slots &= !(1 << (slot % HOUR_SLOTS));
    }

    fn slots(&self) -> usize {
        self.hours.iter().map(|hour| hour.slots.count_ones() as usize).sum()
    }

    /// Each with its hour of the day.
    fn hours(&self) -> impl Iterator<Item = (usize, &Hour)> {
        self.hours.iter().enumerate().map(|(index, hour)| ((self.first_hour as usize + index) % 24, hour))
    }

    /// The variance among the slots of an hour over their mean, pooled over all hours.
    fn scatter(&self) -> Counts {
        each(|unit| {
            let mut variance = 0.0;
            let mut mean = 0.0;
            for hour in self.hours.iter().filter(|hour| hour.sum[unit] > 0.0) {
                let slots = f64::from(hour.slots.count_ones());
                variance += hour.squares[unit] - hour.sum[unit].powi(2) / slots;
                mean += hour.sum[unit] * (slots - 1.0) / slots;
            }
            if mean > 0.0 { variance / mean } else { 1.0 }
        })
    }
}

/// Slots that hold a batch or past trouble. `watched` also counts the empty slots.
fn outliers(slots: &[Slot], history: &History, watched: usize) -> Vec<u32> {
    let upper_quartile = |count: fn(&Slot) -> u32| {
        let Some(rank) = slots.len().checked_sub(watched / 4 + 1) else { return 0.0 };
        f64::from(*slots.iter().map(count).collect::<Vec<_>>().select_nth_unstable(rank).1)
    };
    let crowded = 3.0 + 3.0 * upper_quartile(|slot| slot.clumps.into());
    let huge = 30.0 + 4.0 * upper_quartile(|slot| slot.deaths);
    let is_huge = |slot: &Slot| f64::from(slot.deaths) > huge;
    let recurs = |slot: &Slot| {
        let lags = [0, HOUR_SLOTS, 24 * HOUR_SLOTS, 7 * 24 * HOUR_SLOTS];
        let mut places = lags.into_iter().flat_map(|lag| [slot.index.saturating_sub(lag), slot.index + lag]);
        places.any(|place| {
            let near = history.range(place.saturating_sub(1), place + 2);
            near.iter().any(|other| other.index != slot.index && is_huge(other))
        })
    };
    let mut found = Vec::new();
    let mut lone = Vec::new();
    for slot in slots {
        if f64::from(slot.clumps) > crowded || (is_huge(slot) && recurs(slot)) {
            found.push(slot.index);
        } else if is_huge(slot) {
            lone.push((slot.deaths, slot.index));
        }
    }
    lone.sort_unstable();
    found.extend(lone.iter().rev().take(ACCIDENTS).map(|&(_, index)| index));
    found
}
