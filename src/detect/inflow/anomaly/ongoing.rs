//! The record of an anomaly while it lasts: when it began, how large it is, and what was usual before it.
//!
//! The constants here are estimates. They are checked on simulated histories, and not fitted to real traffic.

use serde::{Deserialize, Serialize};

use super::bursts::UsualBursts;
use super::window::InflowWindow;
use crate::detect::inflow::baseline::forecast::Forecast;
use crate::detect::inflow::baseline::model::Baseline;
use crate::detect::inflow::baseline::recent::{ClumpGroup, RecentClumps};
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::{CLUMP, DEATHS, per_unit};
use crate::model::{Name, Span, Time, layout};

/// How far the timestamps of dead letters and deploys may be off. Clocks differ a little, and some brokers give
/// whole seconds. A larger tolerance blames more deploys that came just after the onset.
pub const CLOCK_TOLERANCE: Span = Span::from_secs(2);
/// For this long after an anomaly is found, new dead letters can still move its onset. A longer time would move
/// the onset of a real slow rise to a flood that follows it.
pub const ONSET_SETTLING_TIME: Span = Span::from_mins(1);
/// The onset moves past the first dead letters if the rest are this many times as many, and come this many times
/// as fast. Lower ratios cut off the true start of a growing anomaly. Higher ones can date it before its deploy.
const FLOOD_COUNT_RATIO: f64 = 8.0;
const FLOOD_RATE_RATIO: f64 = 20.0;

/// A period in which a series is far above its usual rate.
#[derive(Serialize, Deserialize)]
pub struct Anomaly {
    /// The time of its first dead letter.
    pub onset: Time,
    /// The time of the dead letter that made it certain.
    pub found_at: Time,
    /// The number of dead letters since the onset.
    pub deaths: f64,
    /// The usual size of the batch that was expected at this time, or 0 if none was.
    pub batch_deaths: f64,
    /// When its cause was marked as resolved, if the anomaly is the return of that cause.
    pub marked_resolved_at: Option<Time>,
    /// The version on most of its first dead letters.
    pub version: Option<Name>,
    /// The forecast for one second at the onset, before the daily rhythm is applied.
    usual_per_second: Forecast,
    /// The share of that forecast, from 0 to 1, that comes from real dead letters and not from the prior.
    pub evidence_share: f64,
    /// The share of jobs that usually fail, if throughput is known.
    usual_failure_share: Option<f64>,
    /// The series' recent dead letters as of `found_at`. They are kept to judge a deploy that is announced later.
    pub first_groups: Vec<ClumpGroup>,
    /// Set if the series often bursts and recovers by itself.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub usual_bursts: Option<Box<UsualBursts>>,
    /// Set together with `marked_resolved_at`.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub comeback: Option<Comeback>,
}

/// The dead letter with which a cause came back after it was marked as resolved.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Comeback {
    /// Its wall time, which stays the same if the clock is set.
    pub wall_time: Time,
    pub after_mark: Span,
}

impl Anomaly {
    /// An anomaly that a scan found in `window`.
    pub fn in_window(window: &InflowWindow, recent: &RecentClumps, usual_failure_share: Option<f64>) -> Self {
        Self {
            onset: window.from,
            found_at: window.until,
            deaths: window.observed[DEATHS],
            batch_deaths: 0.0,
            marked_resolved_at: None,
            version: None,
            usual_per_second: Forecast { mean: window.usual_rate, ..window.forecast },
            evidence_share: window.evidence_share,
            usual_failure_share,
            first_groups: recent.groups.clone(),
            usual_bursts: None,
            comeback: None,
        }
    }

    /// An anomaly that is known without a scan, for example because a resolved cause is back.
    pub fn declared(baseline: &Baseline, onset: Time, found_at: Time, deaths: f64) -> Self {
        let usual_per_second =
            Forecast { mean: baseline.observed_rate(), burstiness: baseline.burstiness, uncertainty: baseline.drift };
        Self {
            onset,
            found_at,
            deaths,
            batch_deaths: 0.0,
            marked_resolved_at: None,
            version: None,
            usual_per_second,
            evidence_share: 1.0,
            usual_failure_share: None,
            first_groups: Vec::new(),
            usual_bursts: None,
            comeback: None,
        }
    }

    /// Moves the onset past any ordinary dead letters that happened to come just before a flood.
    pub fn refine_onset(&mut self, recent: &RecentClumps) {
        let Some(latest) = recent.last_time() else { return };
        if self.batch_deaths != 0.0 {
            return;
        }
        let until = latest.min(self.found_at + ONSET_SETTLING_TIME);
        let old_onset = self.onset;
        let old_deaths = self.deaths;
        let mut deaths_before = 0.0;
        for group in self.first_groups.iter().filter(|group| group.start >= old_onset) {
            let deaths_after = recent.between(group.start, until)[DEATHS];
            let seconds_before = (group.start - old_onset).seconds();
            let seconds_after = (until - group.start).max(CLUMP).seconds();
            let is_much_faster = deaths_after * seconds_before > FLOOD_RATE_RATIO * deaths_before * seconds_after;
            if deaths_after >= FLOOD_COUNT_RATIO * deaths_before && is_much_faster {
                self.onset = group.start;
                self.deaths = old_deaths - deaths_before;
            }
            deaths_before += group.counts()[DEATHS];
        }
    }

    /// What would have been usual between two times without the anomaly. Higher traffic raises it.
    /// `baseline` is the series' baseline, which gives the daily rhythm.
    pub fn forecast(&self, baseline: Option<&Baseline>, from: Time, to: Time, context: &SeriesContext<'_>) -> Forecast {
        let seconds = match baseline {
            Some(baseline) => baseline.weighted_seconds(from, to),
            None => [(to - from).seconds(); 2],
        };
        let mean = per_unit(|unit| self.usual_per_second.mean[unit] * seconds[unit]);
        let deaths_by_traffic = self
            .usual_failure_share
            .and_then(|share| Some(share * context.throughput()?.reports.jobs.between(from, to)));
        let traffic_factor = (deaths_by_traffic.unwrap_or_default() / mean[DEATHS].max(1e-9)).max(1.0);
        Forecast { mean: mean.map(|mean| mean * traffic_factor), ..self.usual_per_second }
    }
}
