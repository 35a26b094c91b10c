//! The life of one spike or regression alert.
//!
//! It opens with the first anomaly of a problem. It fires once that anomaly is known to be going on now, unless it is
//! one of the series' usual bursts. It resolves when the last of its anomalies has ended.
//!
//! The constants here are estimates. They are checked on simulated histories, and not fitted to real traffic.

use serde::{Deserialize, Serialize};

use super::explanation::{AlertStart, InflowExplanation};
use super::scope::AlertScope;
use super::summary;
use crate::detect::alert_key::AlertKey;
use crate::detect::context::RuleOutput;
use crate::detect::inflow::anomaly::bursts::{self, BurstVerdict};
use crate::detect::inflow::anomaly::job_series::JobSeries;
use crate::detect::inflow::anomaly::ongoing::{Anomaly, CLOCK_TOLERANCE, ONSET_SETTLING_TIME};
use crate::detect::inflow::anomaly::recovery::{self, LONGEST_QUIET_PERIOD, RecoveryConditions, RecoveryEvidence};
use crate::detect::inflow::anomaly::series::{InflowSeries, PastAnomalyKind, STALE_AFTER};
use crate::detect::inflow::blame;
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::DEATHS;
use crate::detect::inflow::quiet_bursts::EndedBurst;
use crate::detect::periods::TimeRange;
use crate::detect::running_total::RunningTotal;
use crate::detect::throttles::AdmittedShares;
use crate::model::{Name, Rule, Span, Time, layout};

/// Late dead letters count as current if they keep arriving at their own pace for this long, as they do from a
/// worker with a slow clock. A longer time delays those alerts. A shorter time may alert on a catch-up.
const STEADY_DELAY_TIME: Span = Span::from_secs(30);
/// A longer anomaly is not taken for the first run of a batch. A higher limit learns long batches a run sooner,
/// but excuses a real problem that returns at the same time the next day.
const LONGEST_BATCH: Span = Span::from_mins(25);
/// The usual range of the time between reviews. Shorter times resolve an alert sooner, but cost more work.
const MIN_REVIEW_INTERVAL: Span = Span::from_secs(2);
const MAX_REVIEW_INTERVAL: Span = Span::from_secs(30);
/// Under a throttle, dead letters are assumed to be this many times further apart at the end than on average.
/// A higher factor credits later deploys with the recovery.
const THROTTLED_INTERVAL_FACTOR: f64 = 10.0;

/// The alert of a problem that has at least one anomaly. It may not have fired yet.
#[derive(Serialize, Deserialize)]
pub struct InflowAlert {
    pub(super) start: AlertStart,
    /// Whether an anomaly is known to be going on now. Only then does the alert fire.
    is_current: bool,
    /// Whether it was taken over after a restart that lost its details. It then keeps the explanation that
    /// receivers already have.
    is_adopted: bool,
    pub explanation: InflowExplanation,
    /// The shortest quiet period that resolves it, if the job type fails in waves.
    min_quiet_period: Span,
    throttling: ThrottleEffect,
    ended: EndedAnomalies,
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub scope: AlertScope,
}

/// How throttles have limited the job type's traffic while the alert was open.
#[derive(Serialize, Deserialize)]
struct ThrottleEffect {
    /// The seconds' worth of traffic that was held back.
    withheld_seconds: RunningTotal,
    /// The share of traffic that is let through now.
    admitted: f64,
    /// When a throttle that was lifted in steps reached the full rate. It is `Time::MAX` while one is being lifted.
    full_rate_since: Time,
    /// The time of the alert's latest review.
    updated_at: Time,
}

/// A summary of the alert's anomalies that have ended.
#[derive(Serialize, Deserialize)]
struct EndedAnomalies {
    last_end: Time,
    /// The dead letters of the anomalies of the whole job type.
    deaths: f64,
    /// Whether one of them ended because jobs were seen to succeed.
    jobs_succeed: bool,
    /// The dead letters of the anomalies of single causes.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    cause_deaths: f64,
}

/// How the job type's previous alert resolved, if no deploy ended it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PreviousAlert {
    last_death_at: Time,
    /// The time from then until it resolved.
    quiet_period: Span,
}

/// Whether a series holds all dead letters of the job type, or those of one cause.
#[derive(Clone, Copy, PartialEq)]
enum SeriesKind {
    Total,
    Cause,
}

/// The result of a review.
pub enum AlertProgress {
    StillOpen,
    Closed,
    /// It was a usual burst from start to end, so it never fired.
    ClosedQuietly(EndedBurst),
}

impl InflowAlert {
    /// Opens an alert with its `first` anomaly. The caller adds that anomaly's series to the scope.
    pub fn open(first: &Anomaly, problem: Option<Name>, previous: Option<PreviousAlert>, now: Time) -> Self {
        // Failures that return soon after an alert resolved come in waves. This alert waits out a longer pause.
        let pause = previous.map(|previous| (first.onset - previous.last_death_at).max(previous.quiet_period));
        let min_quiet_period = match pause {
            Some(pause) if pause < LONGEST_QUIET_PERIOD => Span::from_millis(pause.millis() * 3 / 2),
            _ => Span::ZERO,
        };
        Self {
            start: AlertStart { onset: first.onset, found_at: first.found_at, opened_at: now },
            is_current: false,
            is_adopted: false,
            explanation: InflowExplanation::default(),
            min_quiet_period,
            throttling: ThrottleEffect {
                withheld_seconds: RunningTotal::default(),
                admitted: 1.0,
                full_rate_since: Time::EPOCH,
                updated_at: now,
            },
            ended: EndedAnomalies { last_end: first.found_at, deaths: 0.0, jobs_succeed: false, cause_deaths: 0.0 },
            scope: AlertScope { problem, ..AlertScope::default() },
        }
    }

    /// Marks it as an alert that receivers were notified of before a restart.
    pub fn mark_adopted(&mut self) {
        self.is_adopted = true;
        self.is_current = true;
    }

    /// Whether a new dead letter calls for a review before the next scheduled one.
    pub fn needs_early_review(&self, job: &JobSeries, now: Time) -> bool {
        if self.is_current {
            now - self.throttling.updated_at > MAX_REVIEW_INTERVAL
        } else {
            self.has_current_anomaly(job, now)
        }
    }

    /// Ends the anomalies that are over, and then fires, updates or resolves the alert. When it resolves, it
    /// updates `previous`. `job_key` is the key of the whole job type.
    pub fn review(
        &mut self,
        job: &mut JobSeries,
        previous: &mut Option<PreviousAlert>,
        job_key: &AlertKey,
        context: &SeriesContext<'_>,
        output: &mut RuleOutput,
    ) -> AlertProgress {
        let now = context.now;
        let key = &job_key.for_problem(&self.scope.problem);
        self.refine_onset(job);
        let described = self.explanation.described_series(&self.scope, job);
        let admitted = context.admitted(described.and_then(|it| it.anomaly.version.as_ref()));
        self.throttling.update(admitted, now);

        let is_observed = context.rule.observation.is_observed();
        if is_observed {
            self.end_recovered_anomalies(job, admitted, context);
            self.end_explained_total(job, context);
        }
        let is_firing = output.alerts.is_firing(key);
        if self.scope.series(job).all(|series| series.anomaly.is_none()) {
            if is_firing {
                self.resolve(job, previous, key, context, output);
            } else if self.is_current && context.settings.is_on(Rule::Spike) {
                return AlertProgress::ClosedQuietly(EndedBurst {
                    key: job_key.clone(),
                    cause: self.explanation.cause.clone(),
                    dead_letters: self.dead_letters(job).round() as u64,
                    ended_at: self.ended.last_end,
                });
            }
            return AlertProgress::Closed;
        }
        self.is_current = self.is_current || is_firing || self.has_current_anomaly(job, now);
        if self.is_current && !self.is_adopted {
            self.explanation.update(&self.scope, job, self.start, context);
            if is_firing || !self.is_usual_burst(job, context) {
                self.explanation.raise(&self.scope, job, key, context, &mut output.alerts);
            }
        }
        // The alerts of an unobserved source are reviewed when the source is back.
        if is_observed {
            output.scheduler.schedule(job_key, now + self.review_interval(job, context), now);
        }
        AlertProgress::StillOpen
    }

    /// Whether every anomaly that measures the problem is one of its series' usual bursts.
    fn is_usual_burst(&self, job: &JobSeries, context: &SeriesContext<'_>) -> bool {
        let total = self.scope.is_measured_by_total().then_some(&job.all);
        let mut series = total.into_iter().chain(self.scope.cause_series(job).map(|known| &known.series));
        series.all(|series| {
            series.anomaly.as_deref().is_none_or(|it| bursts::judge(series, it, context) == BurstVerdict::Usual)
        })
    }

    fn refine_onset(&mut self, job: &mut JobSeries) {
        for series in self.scope.series_mut(job) {
            if let Some(anomaly) = &mut series.anomaly {
                anomaly.refine_onset(&series.recent);
            }
        }
        // Once an anomaly has ended, the remaining ones may have begun later than the alert.
        let onsets = self.scope.series(job).filter_map(|series| Some(series.anomaly.as_ref()?.onset));
        if self.ended.deaths + self.ended.cause_deaths == 0.0
            && let Some(earliest) = onsets.min()
        {
            self.start.onset = self.start.onset.max(earliest);
        }
    }

    fn has_current_anomaly(&self, job: &JobSeries, now: Time) -> bool {
        self.scope.series(job).any(|series| series.anomaly.is_some() && self.is_failing_now(series, now))
    }

    /// Whether a series' dead letters are recent, or arrive late but steadily.
    fn is_failing_now(&self, series: &InflowSeries, now: Time) -> bool {
        let receiving_for = series.last_received_at - self.start.opened_at;
        let covered = series.last_death_at - self.start.found_at;
        // In a catch-up, the timestamps advance much faster than the clock.
        let keeps_pace =
            covered.seconds() <= 2.0 * receiving_for.seconds() && 2.0 * covered.seconds() >= receiving_for.seconds();
        now - series.last_death_at <= STALE_AFTER || (receiving_for >= STEADY_DELAY_TIME && keeps_pace)
    }

    /// The time until the next review. It is short in a flood, whose end can be seen within seconds.
    fn review_interval(&self, job: &JobSeries, context: &SeriesContext<'_>) -> Span {
        let now = context.now;
        if now - self.start.opened_at < ONSET_SETTLING_TIME {
            return MIN_REVIEW_INTERVAL;
        }
        let observation = context.rule.observation;
        let failing_seconds = observation.observed_between(self.start.onset, job.all.last_death_at).seconds()
            - self.throttling.withheld_seconds.between(self.start.onset, job.all.last_death_at);
        let seconds_per_death =
            self.explanation.described_series(&self.scope, job).map_or(0.0, |it| failing_seconds / it.anomaly.deaths);
        let four_deaths = Span::from_millis((4000.0 * seconds_per_death) as i64);
        // While nothing happens, reviews become rarer, so that an alert that stays open costs little.
        let last_change = (job.all.last_received_at.max(self.start.opened_at))
            .max(observation.last_gap_end())
            .max(self.throttling.full_rate_since.min(now));
        let backoff = Span::from_millis((now - last_change).millis() / 16);
        four_deaths.clamp(MIN_REVIEW_INTERVAL, MAX_REVIEW_INTERVAL).max(backoff)
    }

    fn end_recovered_anomalies(&mut self, job: &mut JobSeries, admitted: AdmittedShares, context: &SeriesContext<'_>) {
        // Once another version is deployed, the jobs that get through are evidence again.
        let is_version_replaced = || context.has_deploy(self.start.found_at + CLOCK_TOLERANCE, context.now);
        let conditions = RecoveryConditions {
            withheld_seconds: &self.throttling.withheld_seconds,
            is_throttled: self.throttling.admitted < 1.0,
            only_failing_version_throttled: admitted.failing_version < 1.0 && !is_version_replaced(),
            full_rate_since: self.throttling.full_rate_since,
            min_quiet_period: self.min_quiet_period.max(context.settings.resolve_after()),
            is_historical: !self.is_current,
        };
        let total = self.scope.has_total.then_some((&mut job.all, SeriesKind::Total));
        let causes = job.causes.iter_mut().filter(|known| self.scope.covers(known));
        for (series, series_kind) in total.into_iter().chain(causes.map(|it| (&mut it.series, SeriesKind::Cause))) {
            let Some(anomaly) = series.anomaly.as_deref() else { continue };
            let Some(end) = recovery::find_end(series, anomaly, &conditions, context) else { continue };
            let deaths = anomaly.deaths - series.recent.between(end.at + Span::from_millis(1), Time::MAX)[DEATHS];
            match series_kind {
                SeriesKind::Total => self.ended.deaths += deaths,
                SeriesKind::Cause => self.ended.cause_deaths += deaths,
            }
            if series_kind == SeriesKind::Cause || self.scope.is_measured_by_total() {
                self.ended.last_end = self.ended.last_end.max(end.at);
            }
            self.ended.jobs_succeed |= end.evidence == RecoveryEvidence::JobsSucceed;
            series.end_anomaly(end.at, self.kind_of_anomaly(end.at - anomaly.onset, context));
        }
    }

    /// Ends the anomaly of the whole job type once the causes that explain it have recovered, unless other dead letters
    /// still keep it high. By itself it may end much later, because the everyday dead letters in it blur its start.
    fn end_explained_total(&self, job: &mut JobSeries, context: &SeriesContext<'_>) {
        if !self.scope.has_total || self.scope.is_measured_by_total() || self.scope.has_failing_cause(job) {
            return;
        }
        let total = &mut job.all;
        let Some(anomaly) = total.anomaly.as_deref() else { return };
        if recovery::is_usual_since(self.ended.last_end, total, anomaly, context) {
            total.end_anomaly(self.ended.last_end, self.kind_of_anomaly(self.ended.last_end - anomaly.onset, context));
        }
    }

    /// What the baseline may later take one of this alert's anomalies for.
    fn kind_of_anomaly(&self, length: Span, context: &SeriesContext<'_>) -> PastAnomalyKind {
        if self.explanation.blame.is_some() && context.has_deploy(self.start.found_at, context.now) {
            PastAnomalyKind::FixedByDeploy
        } else if length > LONGEST_BATCH {
            PastAnomalyKind::NotBatch
        } else {
            PastAnomalyKind::PossibleBatch
        }
    }

    /// How many dead letters the problem has brought, once all its anomalies have ended.
    fn dead_letters(&self, job: &JobSeries) -> f64 {
        if self.scope.is_measured_by_total() {
            return self.ended.deaths.max(self.ended.cause_deaths);
        }
        let related = self.explanation.related_causes(&self.scope, job, self.start.onset);
        let without_anomaly = related.filter(|known| !self.scope.covers(known));
        let counts = without_anomaly.map(|known| known.series.recent.between(self.start.onset, self.ended.last_end));
        self.ended.cause_deaths + counts.map(|counts| counts[DEATHS]).sum::<f64>()
    }

    fn resolve(
        &self,
        job: &JobSeries,
        previous: &mut Option<PreviousAlert>,
        key: &AlertKey,
        context: &SeriesContext<'_>,
        output: &mut RuleOutput,
    ) {
        if !self.scope.has_total && self.scope.causes.is_empty() {
            let summary = "Errors are grouped differently now. If this problem goes on, another alert reports it.";
            output.alerts.resolve(key, summary, context.rule.clock);
            return;
        }
        let deaths = self.dead_letters(job);
        let period = TimeRange { start: self.start.onset, end: self.ended.last_end };
        let was_throttled = self.throttling.withheld_seconds.last_time().is_some();
        let factor = if was_throttled { THROTTLED_INTERVAL_FACTOR } else { 1.0 };
        let death_interval = Span::from_millis((factor * period.length().millis() as f64 / deaths.max(1.0)) as i64);
        let remedy = blame::find_remedy(self.explanation.blame.as_ref(), period, death_interval, context);
        let summary = summary::resolved(remedy.as_ref(), self.ended.jobs_succeed, deaths, period.length());
        let Some(alert) = output.alerts.resolve(key, summary, context.rule.clock) else { return };
        if let Some(remedy) = remedy {
            alert.ended_by = Some(remedy.deploy.version.clone());
            *previous = None;
        } else {
            *previous = Some(PreviousAlert { last_death_at: period.end, quiet_period: context.now - period.end });
        }
    }
}

impl ThrottleEffect {
    /// Adds up the traffic that was held back since the last update, and records the throttles that apply now.
    fn update(&mut self, admitted: AdmittedShares, now: Time) {
        if self.admitted < 1.0 {
            self.withheld_seconds.add(self.updated_at, now, (1.0 - self.admitted) * (now - self.updated_at).seconds());
        }
        self.admitted = admitted.all_versions.min(admitted.failing_version);
        self.full_rate_since = if admitted.recovering { Time::MAX } else { self.full_rate_since.min(now) };
        self.updated_at = now;
    }
}
