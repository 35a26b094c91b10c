//! Decides which anomalies of a job type are one problem, and so share one alert.
//!
//! Causes with different roots are different problems, with two exceptions. A problem is *scattered* if many errors
//! begin together, as when each message quotes something else. And usual causes that all rise by the same factor at
//! the same time are one problem, such as more traffic.
//!
//! The constants here trade a second alert for one problem against a problem that hides in another's alert. They
//! are estimates, checked on simulated histories.

use std::collections::BTreeSet;

use super::explanation::AlertStart;
use super::lifecycle::{InflowAlert, PreviousAlert};
use crate::detect::inflow::anomaly::job_series::{CauseSeries, JobSeries};
use crate::detect::inflow::anomaly::ongoing::{Anomaly, CLOCK_TOLERANCE, ONSET_SETTLING_TIME};
use crate::detect::inflow::counts::{CLUMP, DEATHS};
use crate::model::{Name, Span, Time};

/// The most alerts of one job type. Further problems join the latest alert.
const MAX_ALERTS: usize = 8;
/// Errors that begin within this time of each other begin together.
const SAME_START: Span = Span::from_secs(30);
/// A rare error also began together with an alert if it would have had fewer dead letters than this in between.
const MAX_MISSED_DEATHS: f64 = 8.0;
/// An anomaly is found when a rare error happens to come quickly. So this many dead letters say nothing of its rate.
const CHANCE_DEATHS: f64 = 5.0;
/// This many roots that begin together are one scattered problem. Fewer get an alert each.
const SCATTERED_ROOTS: usize = 4;
/// A scattered problem that begins during another problem needs this many roots, because it has no anomaly of its own.
const LATER_SCATTERED_ROOTS: usize = 8;
/// Some job types always have one-off errors. Their rate is measured over this many times the compared period, and
/// a scattered problem needs `ONE_OFF_MARGIN` times as many.
const ONE_OFF_LOOK_BACK: i64 = 10;
const ONE_OFF_MARGIN: usize = 3;
/// Usual causes rise by the same factor if their factors are within this ratio of each other.
const SAME_FACTOR_RATIO: f64 = 4.0;
/// A cause is a usual one if this share of its forecast comes from real dead letters.
const USUAL_EVIDENCE_SHARE: f64 = 0.95;

/// Gives every anomaly to an alert, and opens new alerts for new problems.
pub fn assign_anomalies(
    alerts: &mut Vec<InflowAlert>,
    job: &mut JobSeries,
    previous: Option<PreviousAlert>,
    now: Time,
) {
    if let Some(total) = job.all.anomaly.as_deref()
        && !alerts.iter().any(|alert| alert.scope.has_total)
    {
        if alerts.is_empty() {
            let first = job.iter().filter_map(|series| series.anomaly.as_deref()).min_by_key(|it| it.found_at);
            alerts.push(InflowAlert::open(first.unwrap_or(total), None, previous, now));
        }
        alerts[0].scope.has_total = true;
    }
    for alert in alerts.iter_mut() {
        alert.scope.is_scattered = alert.scope.is_scattered || began_scattered(alert.start, job);
        if alert.scope.is_scattered {
            release_latecomers(alert, job);
        }
    }
    for known in &job.causes {
        let Some(anomaly) = known.series.anomaly.as_deref() else { continue };
        if alerts.iter().any(|alert| alert.scope.covers(known)) {
            continue;
        }
        let index = find_alert(alerts, known, anomaly, job).unwrap_or_else(|| {
            let problem = free_problem_name(alerts, &known.cause.id);
            alerts.push(InflowAlert::open(anomaly, problem, previous, now));
            alerts.len() - 1
        });
        let causes = &mut alerts[index].scope.causes;
        // Causes that have lost their series are dropped, so that the list stays bounded.
        causes.retain(|id| job.causes.iter().any(|known| known.cause.id == *id));
        causes.push(known.cause.id.clone());
    }
    open_later_scattered_problem(alerts, job, now);
    pass_on_total(alerts, job);
}

/// The index of the alert that a cause's anomaly belongs to. It is `None` for a new problem.
fn find_alert(alerts: &[InflowAlert], known: &CauseSeries, anomaly: &Anomaly, job: &JobSeries) -> Option<usize> {
    let has_same_root = |alert: &InflowAlert| {
        let mut covered = alert.scope.cause_series(job).peekable();
        alert.explanation.names(&known.cause.id)
            || (covered.peek().is_some() && covered.all(|other| other.has_matching_root(known.root.as_ref())))
    };
    let is_part_of = |alert: &InflowAlert| {
        if anomaly.marked_resolved_at.is_some() {
            false
        } else if alert.scope.is_scattered {
            began_with(alert.start, known, anomaly)
        } else if alert.scope.causes.is_empty() {
            // The job type's total showed the problem first, or the causes have been regrouped since.
            anomaly.onset < alert.start.opened_at + ONSET_SETTLING_TIME
                || began_with(alert.start, known, anomaly)
                || alert.explanation.has_lost_its_cause(job)
        } else {
            began_with(alert.start, known, anomaly)
                && alert.scope.cause_series(job).any(|other| rise_by_the_same_factor(known, other))
        }
    };
    let found = alerts.iter().position(has_same_root).or_else(|| alerts.iter().position(is_part_of));
    if found.is_none() && alerts.len() >= MAX_ALERTS { Some(alerts.len() - 1) } else { found }
}

/// Whether a cause may have been failing ever since an alert's onset.
fn began_with(start: AlertStart, known: &CauseSeries, anomaly: &Anomaly) -> bool {
    let is_newcomer = known.active_since >= start.onset - CLOCK_TOLERANCE;
    let began_at = if is_newcomer { known.active_since.min(anomaly.onset) } else { anomaly.onset };
    let gap = (began_at - start.onset).max(start.onset - began_at);
    let certain_share = (1.0 - CHANCE_DEATHS / anomaly.deaths).max(0.0);
    gap <= SAME_START || certain_share * death_rate(known, anomaly) * gap.seconds() < MAX_MISSED_DEATHS
}

/// Takes the causes out of a scattered alert whose dead letters have since shown that they began later.
fn release_latecomers(alert: &mut InflowAlert, job: &JobSeries) {
    for known in &job.causes {
        if let Some(anomaly) = known.series.anomaly.as_deref()
            && !alert.explanation.names(&known.cause.id)
            && !began_with(alert.start, known, anomaly)
        {
            alert.scope.causes.retain(|id| *id != known.cause.id);
        }
    }
}

fn rise_by_the_same_factor(a: &CauseSeries, b: &CauseSeries) -> bool {
    let factor = |known: &CauseSeries| {
        let anomaly = known.series.anomaly.as_deref().filter(|it| it.evidence_share >= USUAL_EVIDENCE_SHARE)?;
        Some(death_rate(known, anomaly) / known.series.baseline.as_ref()?.rate(DEATHS))
    };
    factor(a).zip(factor(b)).is_some_and(|(a, b)| a.max(b) <= SAME_FACTOR_RATIO * a.min(b))
}

/// The dead letters per second of a cause's anomaly.
fn death_rate(known: &CauseSeries, anomaly: &Anomaly) -> f64 {
    anomaly.deaths / (known.series.last_death_at - anomaly.onset).max(CLUMP).seconds()
}

/// Whether many roots began together with an alert. The slower the problem, the longer they may take to show.
fn began_scattered(start: AlertStart, job: &JobSeries) -> bool {
    let length = SAME_START.max(Span::from_millis(3 * (start.found_at - start.onset).millis()));
    job.causes.len() >= SCATTERED_ROOTS
        && unusual_newcomers(job.causes.iter(), start.onset - CLOCK_TOLERANCE, length) >= SCATTERED_ROOTS
}

/// How many more roots than usual began to fail within `length` after `from`.
fn unusual_newcomers<'a>(causes: impl Iterator<Item = &'a CauseSeries> + Clone, from: Time, length: Span) -> usize {
    let count_between = |from: Time, to: Time| {
        let began_then = |known: &&CauseSeries| {
            let onset = known.series.anomaly.as_ref().map(|anomaly| anomaly.onset);
            (from..to).contains(&known.active_since) || onset.is_some_and(|onset| (from..to).contains(&onset))
        };
        // The many errors of one failing dependency have different roots, so they count as one.
        let roots = causes.clone().filter(began_then).filter_map(|known| known.root.as_ref());
        let (dependencies, others): (BTreeSet<_>, BTreeSet<_>) = roots.partition(|root| root.is_server_fault());
        others.len() + dependencies.len().min(1)
    };
    let before = count_between(from - Span::from_millis(ONE_OFF_LOOK_BACK * length.millis()), from);
    count_between(from, from + length).saturating_sub(ONE_OFF_MARGIN * before / ONE_OFF_LOOK_BACK as usize)
}

/// Opens an alert if many errors have just begun, while the job type's total already has another problem's anomaly.
fn open_later_scattered_problem(alerts: &mut Vec<InflowAlert>, job: &mut JobSeries, now: Time) {
    let is_possible = job.causes.len() >= LATER_SCATTERED_ROOTS
        && alerts.len() < MAX_ALERTS
        && alerts.iter().all(|alert| !alert.scope.is_scattered && !alert.scope.causes.is_empty());
    let Some(total) = job.all.anomaly.as_deref_mut() else { return };
    let length = Span::from_millis(2 * SAME_START.millis());
    let from = job.all.last_death_at - length;
    let strays = job.causes.iter().filter(|known| known.series.anomaly.is_none());
    if !is_possible || unusual_newcomers(strays.clone(), from, length) < LATER_SCATTERED_ROOTS {
        return;
    }
    let Some(first) = strays.filter(|known| known.active_since >= from).min_by_key(|known| known.active_since) else {
        return;
    };
    total.onset = first.active_since;
    total.found_at = job.all.last_death_at;
    total.deaths = job.all.recent.between(total.onset, Time::MAX)[DEATHS];
    total.usual_bursts = None;
    let mut alert = InflowAlert::open(total, free_problem_name(alerts, &first.cause.id), None, now);
    alert.scope.is_scattered = true;
    alert.scope.has_total = true;
    for other in alerts.iter_mut() {
        other.scope.has_total = false;
    }
    alerts.push(alert);
}

/// Moves the job type's total from an alert whose own causes have recovered to one that explains why it is still high.
fn pass_on_total(alerts: &mut [InflowAlert], job: &JobSeries) {
    let Some(owner) = alerts.iter().position(|alert| alert.scope.has_total) else { return };
    let scope = &alerts[owner].scope;
    if scope.is_measured_by_total() || scope.has_failing_cause(job) {
        return;
    }
    if let Some(heir) = alerts.iter().position(|alert| alert.scope.has_failing_cause(job)) {
        alerts[owner].scope.has_total = false;
        alerts[heir].scope.has_total = true;
    }
}

/// The `problem` for a new alert. It is `None` whenever no open alert has that, so that a job type's only alert
/// always has the same key.
fn free_problem_name(alerts: &[InflowAlert], cause: &Name) -> Option<Name> {
    alerts.iter().any(|alert| alert.scope.problem.is_none()).then(|| cause.clone())
}
