//! Decides whether the latest dead letters of a series start an anomaly.
//!
//! A scan finds the surprising windows. A window is an anomaly unless a scheduled batch or more traffic explains
//! it, or the same flow was already running when dlqd first started. A *surprise* of `s` means that the usual flow
//! gives such a window about `e^-s` times a day.
//!
//! Unless a comment says otherwise, the constants here are estimates. None is fitted to real traffic.

use super::bursts::UsualBursts;
use super::ongoing::Anomaly;
use super::scan::{MIN_KNOWN_SECONDS, WindowScan};
use super::series::{InflowSeries, POLL_DELAY};
use super::traffic::{self, TrafficVerdict};
use super::window::{InflowWindow, LONGEST_WINDOW};
use crate::detect::inflow::baseline::batches::{batch_allowance, is_oversized_batch};
use crate::detect::inflow::baseline::history::{SLOT, slot_at};
use crate::detect::inflow::baseline::model::Baseline;
use crate::detect::inflow::baseline::recent::ClumpGroup;
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::{Counts, DEATHS, subtract};
use crate::detect::periods::{Periods, TimeRange};
use crate::model::{Span, Time};

/// The surprise that makes an anomaly at normal sensitivity. Less alerts sooner, and more often by chance.
/// It was tuned on simulated histories, and docs/detection.md has the measured delay and false alerts.
const ANOMALY_SURPRISE: f64 = 9.5;
/// How much less surprise is needed just after a deploy, when a problem is more likely. A larger discount finds
/// bad deploys sooner, but blames more good ones. It was tuned together with `ANOMALY_SURPRISE`.
const DEPLOY_DISCOUNT: f64 = 1.5;
/// How long after a deploy that discount applies, with the same trade-off.
const DEPLOY_DISCOUNT_TIME: Span = Span::from_mins(15);
/// A series with fewer recent dead letters is not scanned, which saves the work of learning its baseline.
const MIN_DEATHS_TO_SCAN: u64 = 3;
/// For this long after watching begins, an anomaly may turn out to be a flow that was already running. A longer
/// time prevents more false alerts at a first start, but can hide a slow rise.
const STARTUP_TIME: Span = Span::from_mins(15);
/// A flow that was already running has changed if one of its windows has this surprise. Less alerts more often
/// at a first start.
const CHANGED_FLOW_SURPRISE: f64 = 4.0;
/// The fewest dead letters that make a burst in the first moments of watching an anomaly. Fewer would alert on a
/// steady flow that is delivered in bursts.
const MIN_STARTUP_BURST: u32 = 100;

/// What a surprising window turns out to be.
enum WindowVerdict {
    Ordinary,
    ExpectedBatch,
    AwaitingReport,
    Anomalous { expected_batch: Option<Counts>, usual_failure_share: Option<f64> },
}

/// Looks for an anomaly that ends with the series' latest dead letter. If there is one, it stores the anomaly in
/// the series and returns true. `job_type` is the series of the whole job type, if `series` is a cause's.
pub fn find_anomaly(series: &mut InflowSeries, job_type: Option<&InflowSeries>, context: &SeriesContext<'_>) -> bool {
    let awaiting_since = series.awaiting_report_since.take();
    let groups = &series.recent.groups;
    let enough_groups = groups.len() as u64 >= MIN_DEATHS_TO_SCAN;
    if !enough_groups && groups.iter().map(|group| u64::from(group.deaths)).sum::<u64>() < MIN_DEATHS_TO_SCAN {
        return false;
    }
    series.refresh_baseline(job_type, context);
    let Some(baseline) = series.baseline.as_deref() else { return false };
    let gaps = &context.rule.observation.gaps;
    let scan = WindowScan::new(&series.recent, baseline, gaps, series.live_since(context), series.report_delay());
    let Some(scan) = scan else { return false };
    let least_needed = (ANOMALY_SURPRISE - DEPLOY_DISCOUNT) * context.settings.threshold_factor();
    if series.gate.is_expired(series.last_death_at) {
        scan.configure_gate(&mut series.gate, least_needed);
    }
    if !series.gate.is_open(series.last_death_at) && awaiting_since.is_none() {
        return false;
    }

    let mut batch_start = None;
    let mut is_awaiting_report = false;
    for mut window in scan.surprising_windows(least_needed) {
        match judge_window(series, baseline, job_type, &mut window, awaiting_since, context) {
            WindowVerdict::Ordinary => {}
            WindowVerdict::ExpectedBatch => batch_start = batch_start.max(Some(window.from)),
            WindowVerdict::AwaitingReport => is_awaiting_report = true,
            WindowVerdict::Anomalous { .. } if was_already_flowing(series, baseline, context) => {
                // The backlog says nothing about what is usual now, so the series starts again without it.
                series.known_since = context.watched_since;
                series.baseline = None;
                return false;
            }
            WindowVerdict::Anomalous { expected_batch, usual_failure_share } => {
                let mut anomaly = Anomaly::in_window(&window, &series.recent, usual_failure_share);
                anomaly.batch_deaths = expected_batch.map_or(0.0, |size| size[DEATHS]);
                anomaly.version = series.version().cloned();
                anomaly.usual_bursts = UsualBursts::before(window.from, series, job_type, context).map(Box::new);
                series.anomaly = Some(Box::new(anomaly));
                return true;
            }
        }
    }
    if is_awaiting_report {
        series.awaiting_report_since = Some(awaiting_since.unwrap_or(context.now));
    }
    if let Some(batch_start) = batch_start {
        series.gate.on_batch(series.last_death_at);
        for group in series.recent.groups.iter_mut().filter(|group| group.start >= batch_start) {
            group.in_batch = true;
        }
    }
    false
}

/// A large burst that came too soon after watching began for a scan to tell it from a steady flow.
pub fn startup_burst(series: &InflowSeries, context: &SeriesContext<'_>) -> Option<ClumpGroup> {
    let is_at_startup = series.last_death_at >= context.watched_since
        && (series.last_death_at - context.known_since).seconds() < MIN_KNOWN_SECONDS;
    if !is_at_startup || series.anomaly.is_some() || series.last_backlog_at.is_some() {
        return None;
    }
    series.recent.groups.first().copied().filter(|group| group.deaths >= MIN_STARTUP_BURST)
}

fn judge_window(
    series: &InflowSeries,
    baseline: &Baseline,
    job_type: Option<&InflowSeries>,
    window: &mut InflowWindow,
    awaiting_since: Option<Time>,
    context: &SeriesContext<'_>,
) -> WindowVerdict {
    if window.observed[DEATHS] < context.settings.min_deaths() {
        return WindowVerdict::Ordinary;
    }
    let follows_deploy = context.has_deploy(window.from - DEPLOY_DISCOUNT_TIME, window.from + POLL_DELAY);
    let threshold = if follows_deploy { ANOMALY_SURPRISE - DEPLOY_DISCOUNT } else { ANOMALY_SURPRISE };
    let needed = context.settings.threshold_factor() * threshold;
    // A catch-up out of order can fill in a burst that ended long before the window does.
    let is_catching_up = context.now - series.last_out_of_order_at < LONGEST_WINDOW;
    if window.surprise < needed || (is_catching_up && has_died_down(series, window)) {
        return WindowVerdict::Ordinary;
    }
    let expected_batch = series.batch_finder(baseline, job_type, window.from).expected_batch(
        window.from,
        window.until,
        window.usual_rate,
    );
    if let Some(size) = expected_batch
        && !is_oversized_batch(window.observed[DEATHS], size, window.forecast.mean[DEATHS])
        && window.adjusted_surprise(subtract(window.observed, batch_allowance(size))) < needed
    {
        return WindowVerdict::ExpectedBatch;
    }
    match traffic::check(series, window, needed, awaiting_since, context) {
        TrafficVerdict::Unexplained { usual_failure_share } => {
            WindowVerdict::Anomalous { expected_batch, usual_failure_share }
        }
        TrafficVerdict::Explained => WindowVerdict::Ordinary,
        TrafficVerdict::AwaitingReport => WindowVerdict::AwaitingReport,
    }
}

/// Whether the last third of a window holds less than a sixth of the window's excess dead letters.
fn has_died_down(series: &InflowSeries, window: &InflowWindow) -> bool {
    let third = Span::from_millis((window.until - window.from).millis() / 3);
    let in_last_third = series.recent.between(window.until - third, window.until)[DEATHS];
    let usual = window.forecast.mean[DEATHS];
    in_last_third - usual / 3.0 < (window.observed[DEATHS] - usual) / 6.0
}

/// Whether the backlog ends with an unusually fast flow that has simply continued since watching began.
fn was_already_flowing(series: &InflowSeries, baseline: &Baseline, context: &SeriesContext<'_>) -> bool {
    let Some(backlog_end) = series.last_backlog_at else { return false };
    let watched_since = context.watched_since;
    if watched_since - backlog_end > SLOT
        || series.last_death_at - watched_since > STARTUP_TIME
        || series.known_since >= watched_since
    {
        return false;
    }
    // The slots around the end of the backlog also hold live dead letters, which are subtracted.
    let live = series.recent.between(Time::EPOCH, backlog_end + SLOT)[DEATHS];
    let at_backlog_end =
        series.history.sum(slot_at(backlog_end - SLOT), slot_at(backlog_end + SLOT) + 1)[DEATHS] - live;
    let usual = if baseline.observed_seconds > 0.0 { baseline.rate(DEATHS) * 2.0 * SLOT.seconds() } else { 0.0 };
    // With an empty baseline, a scan compares the live flow only with itself.
    let empty = series.learn(TimeRange { start: backlog_end, end: backlog_end }, None, &Periods::default());
    let scan =
        WindowScan::new(&series.recent, &empty, &context.rule.observation.gaps, backlog_end, series.report_delay());
    at_backlog_end > 2.0 * usual && scan.is_none_or(|scan| scan.surprising_windows(CHANGED_FLOW_SURPRISE).is_empty())
}
