//! Checks whether a surprising number of dead letters is only due to more jobs, with the usual share failing.
//!
//! The constants here are estimates. They are not fitted to real traffic.

use super::series::InflowSeries;
use super::window::InflowWindow;
use crate::detect::inflow::baseline::history::{first_slot_from, slot_at, slot_start};
use crate::detect::inflow::baseline::recent::RECENT_LENGTH;
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::DEATHS;
use crate::detect::running_total::RunningTotal;
use crate::detect::shares::BestReports;
use crate::model::{Span, Time};

/// The time over which the usual failure share is measured. A longer time is steadier, but slower to follow a change.
const LOOK_BACK: Span = Span::from_days(2);
/// A flood of this many dead letters a second, and this many times the usual rate, does not wait for the next
/// throughput report. Lower values alert sooner, but also on a sudden rise in traffic.
const FLOOD_PER_SECOND: f64 = 20.0;
const FLOOD_RATIO: f64 = 100.0;

pub enum TrafficVerdict {
    /// Traffic does not explain the window, or nothing is known about traffic.
    Unexplained {
        usual_failure_share: Option<f64>,
    },
    Explained,
    /// The throughput report that would decide has not arrived yet.
    AwaitingReport,
}

/// Raises the window's forecast to what its traffic would give at the usual failure share, and then checks whether
/// it still has the `needed` surprise. `awaiting_since` is when an earlier check began to wait for a report.
pub fn check(
    series: &InflowSeries,
    window: &mut InflowWindow,
    needed: f64,
    awaiting_since: Option<Time>,
    context: &SeriesContext<'_>,
) -> TrafficVerdict {
    let unknown = TrafficVerdict::Unexplained { usual_failure_share: None };
    let Some(BestReports { reports, published, .. }) = context.throughput() else { return unknown };
    let Some(last_report) = reports.last_time() else { return unknown };
    let Some(share) = usual_failure_share(series, &reports.jobs, window.from, context) else { return unknown };

    // Reports do not line up with the window, so one more interval is counted on each side. Jobs that are counted
    // when they are published fail some time later.
    let interval = reports.interval();
    let time_to_die = if published { context.time_to_die } else { Span::ZERO };
    let jobs = reports.jobs.between(window.from - interval - time_to_die, last_report.min(window.until + interval));
    let traffic_factor = (share * jobs / window.forecast.mean[DEATHS]).max(1.0);
    window.forecast.mean = window.forecast.mean.map(|mean| mean * traffic_factor);
    if window.adjusted_surprise(window.observed) < needed {
        return TrafficVerdict::Explained;
    }

    let seconds = (window.until - window.from).max(series.report_delay()).seconds().max(0.25);
    let is_flood = window.observed[DEATHS] / seconds >= FLOOD_PER_SECOND.max(FLOOD_RATIO * window.usual_rate[DEATHS]);
    let is_report_overdue = awaiting_since
        .is_some_and(|since| (context.now - since.max(last_report)).seconds() > 2.0 * interval.seconds() + 2.0);
    let reported_part_is_surprising =
        || window.adjusted_surprise(series.recent.between(window.from, last_report)) >= needed / 2.0;
    if is_flood || is_report_overdue || reported_part_is_surprising() {
        TrafficVerdict::Unexplained { usual_failure_share: Some(share) }
    } else {
        TrafficVerdict::AwaitingReport
    }
}

/// The dead letters that the traffic between two times would give at the usual failure share, if that is known.
pub fn usual_deaths(series: &InflowSeries, from: Time, to: Time, context: &SeriesContext<'_>) -> Option<f64> {
    let jobs = &context.throughput()?.reports.jobs;
    Some(usual_failure_share(series, jobs, from, context)? * jobs.between(from, to))
}

/// The series' dead letters per job before `until`, without past anomalies. It is `None` if it had none.
fn usual_failure_share(
    series: &InflowSeries,
    jobs: &RunningTotal,
    until: Time,
    context: &SeriesContext<'_>,
) -> Option<f64> {
    let from = jobs.first_time()?.max(context.known_since).max(series.known_since).max(until - LOOK_BACK);
    let until = until.min(jobs.last_time()?);
    let mut death_count;
    let mut job_count;
    if until - from < RECENT_LENGTH {
        let from = from.max(series.recent.complete_since).max(series.live_since(context));
        death_count = series.recent.between(from, until - Span::from_millis(1))[DEATHS];
        job_count = jobs.between(from, until);
    } else {
        let deaths_in = |from: u32, to: u32| series.history.sum(from, to)[DEATHS];
        let jobs_in = |from: u32, to: u32| jobs.between(slot_start(from), slot_start(to));
        let first = first_slot_from(from.max(series.history.trimmed_until));
        let mut end = slot_at(until);
        death_count = deaths_in(first, end);
        job_count = jobs_in(first, end);
        // The anomalies come newest first. Moving `end` back keeps a slot from being subtracted twice.
        for anomaly in series.past_anomalies.touching(from, until) {
            let anomaly_first = slot_at(anomaly.start).max(first);
            let anomaly_end = (slot_at(anomaly.end) + 1).min(end);
            death_count -= deaths_in(anomaly_first, anomaly_end);
            job_count -= jobs_in(anomaly_first, anomaly_end);
            end = end.min(slot_at(anomaly.start));
        }
    }
    (death_count >= 1.0 && job_count >= 1.0).then(|| death_count / job_count)
}
