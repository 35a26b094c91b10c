//! More traffic at the same failure share is no spike.

use super::super::curve::Curve;
use super::history::{slot_from, slot_of, start_of};
use super::recent::HORIZON;
use super::scan::Window;
use super::series::Series;
use super::{DEATHS, Scene};
use crate::model::{Span, Time};

const LOOK_BACK: Span = Span::from_days(2);
/// A flood this fast, and this many times the usual rate, does not wait for the next throughput report.
const FLOOD_PER_SECOND: f64 = 20.0;
const FLOOD_RATIO: f64 = 100.0;

pub enum Traffic {
    Unexplained {
        usual_share: Option<f64>,
    },
    Explained,
    /// The throughput report that would decide is still to come.
    Unreported,
}

/// Raises the window's forecast to what its traffic would bring at the usual failure share.
pub fn judge(series: &Series, window: &mut Window, needed: f64, waiting: Option<Time>, scene: &Scene<'_>) -> Traffic {
    let unexplained = |usual_share| Traffic::Unexplained { usual_share };
    let Some((reports, _, published)) = scene.reports() else { return unexplained(None) };
    let (Some(reported), interval) = (reports.last(), reports.interval()) else { return unexplained(None) };
    let Some(share) = usual_share(series, &reports.jobs, window.from, scene) else { return unexplained(None) };

    let lead = if published { scene.time_to_die } else { Span::ZERO };
    let jobs = reports.jobs.between(window.from - interval - lead, reported.min(window.until + interval));
    let surge = (share * jobs / window.forecast.mean[DEATHS]).max(1.0);
    window.forecast.mean = window.forecast.mean.map(|mean| mean * surge);
    let per_second = window.seen[DEATHS] / (window.until - window.from).max(series.delay()).seconds().max(0.25);
    let flood = per_second >= FLOOD_PER_SECOND.max(FLOOD_RATIO * window.rate[DEATHS]);
    let overdue =
        waiting.is_some_and(|since| (scene.now - since.max(reported)).seconds() > 2.0 * interval.seconds() + 2.0);
    if window.alarm(window.seen) < needed {
        Traffic::Explained
    } else if flood || overdue || window.alarm(series.recent.between(window.from, reported)) >= needed / 2.0 {
        unexplained(Some(share))
    } else {
        Traffic::Unreported
    }
}

/// The series' deaths for each job before `until`, without past trouble. `None` when it has had none.
fn usual_share(series: &Series, jobs: &Curve, until: Time, scene: &Scene<'_>) -> Option<f64> {
    let (first, last) = jobs.extent()?;
    let from = first.max(scene.since).max(series.since).max(until - LOOK_BACK);
    let until = until.min(last);
    let (deaths, jobs) = if until - from < HORIZON {
        let from = from.max(series.recent.from).max(series.known_since(scene));
        (series.recent.between(from, until - Span::from_millis(1))[DEATHS], jobs.between(from, until))
    } else {
        let tally =
            |from: u32, to: u32| (series.history.sum(from, to)[DEATHS], jobs.between(start_of(from), start_of(to)));
        let first = slot_from(from.max(series.history.trimmed));
        let mut end = slot_of(until);
        let mut total = tally(first, end);
        for (start, stop) in series.troubles.touching(from, until) {
            let trouble = tally(slot_of(start).max(first), (slot_of(stop) + 1).min(end));
            total = (total.0 - trouble.0, total.1 - trouble.1);
            end = end.min(slot_of(start));
        }
        total
    };
    (deaths >= 1.0 && jobs >= 1.0).then(|| deaths / jobs)
}
