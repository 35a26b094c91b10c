//! The baseline of a series: its usual rate, its daily rhythm, and how much it varies.
//!
//! Values are kept in two units: single dead letters, and clumps, which are dead letters within ten seconds of each
//! other. Each learned value starts from a prior, which matters less as more clumps are seen.
//!
//! Unless a comment says otherwise, the constants here are estimates. They are checked on simulated histories, and
//! not fitted to real traffic.

use serde::{Deserialize, Serialize};

use super::history::{SLOT, SlotHistory, slot_start};
use super::training::TrainingData;
use crate::detect::inflow::counts::{CLUMPS, Counts, DEATHS, UNITS, add, per_unit, subtract};
use crate::detect::periods::TimeRange;
use crate::model::Time;

const HOUR_SECONDS: f64 = 3600.0;
const DAY_SECONDS: f64 = 86_400.0;
/// The clumps that a series is credited with before any is seen, so that its rate is never zero. More would
/// delay the first alert of a quiet series. The value is Jeffreys' prior for a Poisson rate.
pub const PRIOR_CLUMPS: f64 = 0.5;
/// The burstiness of dead letters until more is known. It stands for clumps of 1.6 dead letters on average.
/// A higher value alerts later on a new series. A lower value alerts on its first small burst.
pub const PRIOR_BURSTINESS: f64 = 2.2;
/// How many clumps of evidence the prior burstiness is worth. More make learning steadier, but slower.
pub const BURSTINESS_WEIGHT: f64 = 3.0;
/// The drift until more is known. It stands for an hourly rate that is off by about 40%. A higher value alerts
/// later on a busy series, and a lower value alerts on its ordinary ups and downs.
const PRIOR_DRIFT: f64 = 0.15;
/// How many busy hours of evidence the prior drift is worth. More make learning steadier, but slower.
const DRIFT_WEIGHT: f64 = 6.0;
/// The least drift to assume, about 17%, however steady the series has been. The trade-off is that of `PRIOR_DRIFT`.
const MIN_DRIFT: f64 = 0.03;
/// The clumps that an hour of the day needs before its own rate outweighs that of the hours around it.
/// More give a smoother rhythm. Fewer follow sharp peaks, but also follow noise.
const HOUR_WEIGHT: f64 = 12.0;
/// The clumps that the hours around it need before their rate outweighs that of the whole day, with the same trade-off.
const NEIGHBOURS_WEIGHT: f64 = 5.0;

#[derive(Clone, Serialize, Deserialize)]
pub struct Baseline {
    /// The period of history that it was learned from.
    pub period: TimeRange,
    /// How much of that period was usable, and the counts in that time.
    pub observed_seconds: f64,
    pub observed: Counts,
    /// The variance of the count in a short interval, divided by its mean. It is 1 for independent events.
    pub burstiness: Counts,
    /// The part of the burstiness of dead letters that comes from the size of their clumps.
    pub clump_burstiness: f64,
    /// How far the true rate of an hour strays from the rhythm, as a squared relative error.
    pub drift: Counts,
    /// The weighted hours from midnight to each hour of the day, from 0 to 24. An hour at twice the mean rate
    /// weighs 2. It is empty if no rhythm is known.
    rhythm: Vec<[f32; 2]>,
}

/// The burstiness of dead letters whose clumps have this mean size, if the sizes have a geometric distribution.
pub fn burstiness_of(clump_size: f64) -> f64 {
    (2.0 * clump_size - 1.0).max(1.0)
}

impl Baseline {
    /// Learns from a period of the history, without the periods in `left_out`.
    pub fn learn(
        history: &SlotHistory,
        period: TimeRange,
        left_out: impl Iterator<Item = TimeRange>,
        prior_burstiness: f64,
    ) -> Self {
        let data = TrainingData::collect(history, period, left_out);
        let observed = data.totals;
        let trust = observed[CLUMPS] / (observed[CLUMPS] + BURSTINESS_WEIGHT);
        let blend = |learned: f64, prior: f64| trust * learned + (1.0 - trust) * prior;
        let clump_burstiness = blend(burstiness_of(data.clumped_deaths / observed[CLUMPS].max(1.0)), prior_burstiness);
        let measured = data.variance_to_mean();
        let mut baseline = Self {
            period,
            observed_seconds: data.slot_count() as f64 * SLOT.seconds(),
            observed,
            burstiness: [
                blend(measured[DEATHS], prior_burstiness).max(clump_burstiness),
                blend(measured[CLUMPS], 1.0).max(1.0),
            ],
            clump_burstiness,
            drift: [PRIOR_DRIFT; 2],
            rhythm: Vec::new(),
        };
        // With less than a day, the rhythm would fall back to the mean just where the next dead letters come.
        if observed[CLUMPS] >= NEIGHBOURS_WEIGHT && period.length().seconds() >= DAY_SECONDS {
            baseline.learn_rhythm_and_drift(&data);
        }
        baseline
    }

    /// Whether it was learned from at least a full day.
    pub fn is_mature(&self) -> bool {
        self.observed_seconds >= DAY_SECONDS
    }

    /// The mean count per second, including the prior. It is infinite if no time was observed.
    pub fn rate(&self, unit: usize) -> f64 {
        (self.observed[unit] + PRIOR_CLUMPS * self.burstiness[unit]) / self.observed_seconds
    }

    /// The mean count per second without the prior. It is zero if nothing was observed.
    pub fn observed_rate(&self) -> Counts {
        per_unit(|unit| self.observed[unit] / self.observed_seconds.max(1.0))
    }

    /// The squared relative error of a forecast that uses only `rate` and the rhythm.
    pub fn uncertainty(&self, unit: usize) -> f64 {
        self.drift[unit] + 1.0 / (self.observed[unit] / self.burstiness[unit] + PRIOR_CLUMPS)
    }

    /// The *weighted seconds* since 1970. They pass faster in the busy hours of the day, so the usual count of any
    /// interval is the mean rate times its weighted seconds.
    pub fn weighted_time(&self, at: Time) -> Counts {
        let hours = at.millis() / 3_600_000;
        let hour = (hours % 24) as usize;
        let Some([start, end]) = self.rhythm.get(hour..hour + 2) else { return [at.millis() as f64 / 1000.0; 2] };
        let midnight = (hours / 24) as f64 * DAY_SECONDS;
        let seconds_into_hour = (at.millis() % 3_600_000) as f64 / 1000.0;
        per_unit(|unit| {
            midnight + f64::from(start[unit]) * HOUR_SECONDS + f64::from(end[unit] - start[unit]) * seconds_into_hour
        })
    }

    /// The weighted seconds between two times.
    pub fn weighted_seconds(&self, from: Time, to: Time) -> Counts {
        subtract(self.weighted_time(to), self.weighted_time(from))
    }

    /// The usual counts in the slots from the index `first` up to the index `end`.
    pub fn usual_in_slots(&self, first: u32, end: u32) -> Counts {
        let seconds = self.weighted_seconds(slot_start(first), slot_start(end));
        per_unit(|unit| self.rate(unit) * seconds[unit])
    }

    fn learn_rhythm_and_drift(&mut self, data: &TrainingData) {
        // For each hour of the day: its counts on all days, and how many hours of data those come from.
        let mut counts = [[0.0; 2]; 24];
        let mut lengths = [0.0; 24];
        for (hour_of_day, hour) in data.hours() {
            counts[hour_of_day] = add(counts[hour_of_day], hour.sum);
            lengths[hour_of_day] += hour.length();
        }
        self.rhythm = vec![[0.0; 2]; 25];
        for unit in UNITS {
            let burstiness = self.burstiness[unit];
            let daily_mean = self.rate(unit) * HOUR_SECONDS;
            // The hourly rate of `count` in `length` hours, pulled towards a prior rate that is worth `weight` clumps.
            let smoothed = |count: f64, length: f64, weight: f64, prior_rate: f64| {
                (count + weight * burstiness) / (length + weight * burstiness / prior_rate)
            };
            let neighbours_rates: [f64; 24] = std::array::from_fn(|hour| {
                let nearby = |radius: usize| (hour + 24 - radius..=hour + 24 + radius).map(|hour| hour % 24);
                let length = |radius| nearby(radius).map(|hour| lengths[hour]).sum::<f64>();
                // If the nearest hours were left out, the radius grows until it has an hour of data.
                let radius = (1..11).find(|&radius| length(radius) >= 1.0).unwrap_or(11);
                let count = nearby(radius).map(|hour| counts[hour][unit]).sum();
                smoothed(count, length(radius), NEIGHBOURS_WEIGHT, daily_mean)
            });
            let rates: [f64; 24] = std::array::from_fn(|hour| {
                smoothed(counts[hour][unit], lengths[hour], HOUR_WEIGHT, neighbours_rates[hour])
            });
            let daily_total = rates.iter().sum::<f64>();
            let mut weighted_hours = 0.0;
            for (hour, rate) in rates.iter().enumerate() {
                weighted_hours += 24.0 * rate / daily_total;
                self.rhythm[hour + 1][unit] = weighted_hours as f32;
            }

            // The drift compares each hour with a forecast from the other days. The error that chance explains is
            // subtracted, and hours with few dead letters weigh less, because their error is mostly chance.
            let mut errors = PRIOR_DRIFT * DRIFT_WEIGHT;
            let mut weights = DRIFT_WEIGHT;
            for (hour_of_day, hour) in data.hours().filter(|(_, hour)| hour.length() > 0.0) {
                let count = hour.sum[unit];
                let other_count = counts[hour_of_day][unit] - count;
                let other_length = lengths[hour_of_day] - hour.length();
                let expected =
                    smoothed(other_count, other_length, HOUR_WEIGHT, neighbours_rates[hour_of_day]) * hour.length();
                let chance_error = burstiness / expected;
                let weight = (PRIOR_DRIFT / (PRIOR_DRIFT + chance_error)).powi(2);
                errors += weight * ((count / expected - 1.0).powi(2) - chance_error);
                weights += weight;
            }
            self.drift[unit] = (errors / weights).clamp(MIN_DRIFT, 1.0);
        }
    }
}
