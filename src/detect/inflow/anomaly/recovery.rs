//! Decides whether an anomaly has ended.
//!
//! It looks for a *quiet period*: the time from some dead letter until now, in which the count has been usual.
//! That ends the anomaly if jobs are seen to succeed, if failures have dropped by more than chance would explain,
//! or if it has lasted very long. Unobserved time and traffic that a throttle held back are no evidence.
//! A *surprise* of `s` is a probability of about `e^-s`.
//!
//! The constants here trade a prompt resolution against an alert that resolves and then fires again. They are
//! estimates. They are checked on simulated histories, and not fitted to real traffic.

use super::ongoing::{Anomaly, CLOCK_TOLERANCE};
use super::series::InflowSeries;
use crate::detect::inflow::baseline::model::burstiness_of;
use crate::detect::inflow::baseline::recent::ClumpGroup;
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::{CLUMP, CLUMPS, Counts, DEATHS, add};
use crate::detect::running_total::RunningTotal;
use crate::detect::shares::BestReports;
use crate::detect::stats::{Proportion, count_surprise, proportions_differ};
use crate::model::{Span, Time};

/// How surprising a quiet period must be if the anomaly were still going on. Less resolves sooner, and more often
/// in a mere pause.
const RECOVERY_SURPRISE: f64 = 10.0;
/// A period is quiet if its count has less surprise than this against the usual rate. More would resolve while a
/// small rise remains. Less would let ordinary dead letters keep the alert open.
const QUIET_SURPRISE: f64 = 2.0;
/// A count with more surprise than this is part of the anomaly, so no earlier start of a quiet period is tried.
const CLEARLY_ANOMALOUS_SURPRISE: f64 = 3.0 * QUIET_SURPRISE;
/// How many of the anomaly's last clumps a quiet period is compared with. More are steadier, but a flood that has
/// shrunk to a slow failure rate would then seem to have ended.
const COMPARED_CLUMPS: f64 = 24.0;
/// A quiet period this long ends any anomaly. A shorter time would end a slow anomaly between two of its failures.
pub const LONGEST_QUIET_PERIOD: Span = Span::from_mins(30);
/// The shortest quiet period, which is enough if jobs succeed again or a deploy stops a flood. It is one clump.
const SHORTEST_QUIET_PERIOD: Span = Span::from_secs(10);
/// How long the full rate must have lasted after a throttle was lifted in steps. Failures that depend on load come
/// back only then. A longer time delays every such resolution.
const TIME_AT_FULL_RATE: Span = Span::from_secs(5);
/// The jobs that must get through a throttle before their success counts. It is more than a throttle needs to begin
/// its recovery, so that the alert waits to see how that recovery goes.
const MIN_THROTTLED_JOBS: f64 = 20.0;
/// If a smaller share of jobs was failing, successful jobs prove nothing, because most succeeded all along.
const MIN_FAILURE_SHARE: f64 = 0.2;
/// The highest failure share to assume. Jobs and dead letters are counted in different places and never line up
/// exactly, and with a share of 1 a single success would be proof.
const MAX_FAILURE_SHARE: f64 = 0.9;

/// What the alert knows that bears on the end of an anomaly, besides its dead letters.
pub struct RecoveryConditions<'a> {
    /// The seconds' worth of traffic that throttles have held back.
    pub withheld_seconds: &'a RunningTotal,
    pub is_throttled: bool,
    /// Whether a throttle holds back only the failing version. Throughput has no version, so the jobs that succeed
    /// may then all be of other versions.
    pub only_failing_version_throttled: bool,
    /// When a throttle that was lifted in steps reached the full rate. It is `Time::MAX` until it has.
    pub full_rate_since: Time,
    /// The shortest quiet period that ends the anomaly without successful jobs or a deploy.
    pub min_quiet_period: Span,
    /// Whether the anomaly is known only from late dead letters. The source has then also delivered those of its
    /// unobserved time.
    pub is_historical: bool,
}

pub struct AnomalyEnd {
    /// The time of the anomaly's last dead letter.
    pub at: Time,
    pub evidence: RecoveryEvidence,
}

/// Why a quiet period ends an anomaly.
#[derive(Clone, Copy, PartialEq)]
pub enum RecoveryEvidence {
    JobsSucceed,
    FailuresDropped,
}

/// Finds the shortest quiet period that ends the series' anomaly.
pub fn find_end(
    series: &InflowSeries,
    anomaly: &Anomaly,
    conditions: &RecoveryConditions<'_>,
    context: &SeriesContext<'_>,
) -> Option<AnomalyEnd> {
    let groups = &series.recent.groups[series.recent.groups.partition_point(|group| group.end < anomaly.onset)..];
    // The present in the timeline of the dead letters, which may arrive with a delay.
    let until = series.last_death_at + (context.now - series.last_received_at);
    let mut quiet_counts = [0.0; 2];
    // Each turn moves one more group from the anomaly into the quiet period.
    for split in (0..=groups.len()).rev() {
        let before = &groups[..split];
        let from = before.last().map_or(anomaly.found_at.max(series.recent.complete_since), |group| group.end);
        if from < anomaly.found_at {
            break;
        }
        let forecast = anomaly.forecast(series.baseline.as_deref(), from, until, context);
        let surprise = if quiet_counts[DEATHS] > 0.0 { forecast.excess_surprise(quiet_counts) } else { 0.0 };
        if surprise > CLEARLY_ANOMALOUS_SURPRISE {
            break;
        }
        let period = QuietPeriod { from, deaths: quiet_counts[DEATHS], before, series, conditions, context };
        if surprise < QUIET_SURPRISE
            && let Some(evidence) = period.recovery_evidence(anomaly.onset)
        {
            return Some(AnomalyEnd { at: from, evidence });
        }
        if let Some(group) = before.last() {
            quiet_counts = add(quiet_counts, group.counts());
        }
    }
    None
}

/// Whether the dead letters after a time are few enough not to be part of the anomaly.
pub fn is_usual_since(from: Time, series: &InflowSeries, anomaly: &Anomaly, context: &SeriesContext<'_>) -> bool {
    let forecast = anomaly.forecast(series.baseline.as_deref(), from, context.now, context);
    let counts = series.recent.between(from + Span::from_millis(1), Time::MAX);
    let is_too_few = counts[DEATHS] < context.settings.min_deaths();
    is_too_few || forecast.excess_surprise(counts) <= CLEARLY_ANOMALOUS_SURPRISE
}

/// The time from some dead letter until now, in which the count has been usual.
struct QuietPeriod<'a> {
    from: Time,
    deaths: f64,
    /// The anomaly's dead letters before the period.
    before: &'a [ClumpGroup],
    series: &'a InflowSeries,
    conditions: &'a RecoveryConditions<'a>,
    context: &'a SeriesContext<'a>,
}

impl QuietPeriod<'_> {
    /// Why this period ends an anomaly that began at `onset`, or `None` if it does not.
    fn recovery_evidence(&self, onset: Time) -> Option<RecoveryEvidence> {
        let Self { from, series, conditions, context, .. } = *self;
        // After the last dead letter, time counts from when dlqd received it. More may be on their way, just as late.
        let parts = [(from, series.last_death_at.max(from)), (series.last_received_at, context.now)];
        let observed: f64 = parts.iter().map(|&(from, to)| self.observed_seconds(from, to)).sum();
        if observed < SHORTEST_QUIET_PERIOD.seconds() + series.report_delay().seconds() {
            return None;
        }
        let unthrottled: f64 = parts.iter().map(|&(from, to)| self.unthrottled_seconds(from, to)).sum();
        let is_long_enough = observed >= conditions.min_quiet_period.seconds();
        if is_long_enough && unthrottled >= LONGEST_QUIET_PERIOD.seconds() {
            return Some(RecoveryEvidence::FailuresDropped);
        }
        if context.now - conditions.full_rate_since < TIME_AT_FULL_RATE {
            return None;
        }

        // The period is compared with the last part of the anomaly.
        let mut compared_from = from;
        let mut compared = [0.0; 2];
        for group in self.before.iter().rev() {
            if compared[CLUMPS] >= COMPARED_CLUMPS {
                break;
            }
            compared_from = group.start;
            compared = add(compared, group.counts());
        }
        if compared[DEATHS] == 0.0 {
            return None;
        }
        let compared_from = compared_from - series.report_delay();
        if self.jobs_succeed(compared_from, compared[DEATHS]) {
            return Some(RecoveryEvidence::JobsSucceed);
        }
        let follows_deploy = || {
            context.deploys(onset + CLOCK_TOLERANCE, context.now).any(|deploy| from - deploy.at < LONGEST_QUIET_PERIOD)
        };
        let has_ended =
            self.failures_dropped(compared_from, compared, unthrottled) && (is_long_enough || follows_deploy());
        has_ended.then_some(RecoveryEvidence::FailuresDropped)
    }

    /// Whether the period has far fewer dead letters than the anomaly would have brought in `quiet_seconds`.
    fn failures_dropped(&self, compared_from: Time, compared: Counts, quiet_seconds: f64) -> bool {
        let seconds = (self.from - compared_from).seconds();
        let unthrottled = (seconds - self.conditions.withheld_seconds.between(compared_from, self.from)).max(0.25);
        // Dividing by the burstiness turns dead letters into independent events.
        let share_between_clumps = 1.0 - compared[CLUMPS] * CLUMP.seconds() / seconds.max(1.0);
        let burstiness = burstiness_of(share_between_clumps * compared[DEATHS] / compared[CLUMPS]);
        // The first dead letter only marks where the count begins.
        let compared_events = (compared[DEATHS] - 1.0).max(0.5) / burstiness;
        let quiet_events = self.deaths / burstiness;
        let expected = compared_events * quiet_seconds / unthrottled;
        quiet_events < expected / 2.0
            && count_surprise(quiet_events, expected, 1.0 / compared_events) >= RECOVERY_SURPRISE
    }

    /// Whether the job type's own throughput shows that a far smaller share of its jobs fails now.
    fn jobs_succeed(&self, compared_from: Time, compared_deaths: f64) -> bool {
        let Self { series, conditions, context, .. } = *self;
        let Some(BestReports { reports, whole_queue: false, published }) = context.throughput() else { return false };
        // A job that was only just published may still fail, and its dead letter may arrive late.
        let time_to_die = if published { context.time_to_die } else { Span::ZERO };
        let until =
            reports.last_time().unwrap_or_default() - time_to_die - (series.last_received_at - series.last_death_at);
        let from = (self.from + reports.interval()).max(context.rule.observation.last_gap_end());
        let jobs = reports.jobs.between(from, until);
        if conditions.only_failing_version_throttled || (conditions.is_throttled && jobs < MIN_THROTTLED_JOBS) {
            return false;
        }
        let compared_jobs =
            reports.jobs.between(compared_from - time_to_die, self.from - time_to_die).max(compared_deaths);
        let failure_share = (compared_deaths / compared_jobs).min(MAX_FAILURE_SHARE);
        let before = Proportion { hits: failure_share * compared_jobs, trials: compared_jobs };
        failure_share >= MIN_FAILURE_SHARE
            && self.deaths < jobs * failure_share / 2.0
            && proportions_differ(before, Proportion { hits: self.deaths, trials: jobs }) >= RECOVERY_SURPRISE
    }

    fn observed_seconds(&self, from: Time, to: Time) -> f64 {
        if self.conditions.is_historical {
            (to - from).seconds()
        } else {
            self.context.rule.observation.observed_between(from, to).seconds()
        }
    }

    /// The observed seconds, scaled by the share of traffic that throttles let through.
    fn unthrottled_seconds(&self, from: Time, to: Time) -> f64 {
        let admitted = 1.0 - self.conditions.withheld_seconds.between(from, to) / (to - from).seconds().max(1e-3);
        self.observed_seconds(from, to) * admitted.max(0.0)
    }
}
