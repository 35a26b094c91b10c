//! Chooses the cause and the deploy that a job type's alert names, and builds the alert from them.
//!
//! Each change of the explanation sends an update to receivers. So the constants here trade naming the right cause
//! early against sending many updates. They are estimates, checked on simulated histories.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::summary::{self, DescribedSeries};
use crate::detect::alert_key::AlertKey;
use crate::detect::inflow::anomaly::job_series::{CauseSeries, JobSeries};
use crate::detect::inflow::anomaly::series::{InflowSeries, STALE_AFTER};
use crate::detect::inflow::blame::{self, Blame};
use crate::detect::inflow::context::SeriesContext;
use crate::detect::inflow::counts::DEATHS;
use crate::model::{Alert, Cause, Evidence, Rule, Span, Time};

/// After an alert has been open for this long, a newly announced deploy no longer replaces the blamed one.
const BLAME_SETTLING_TIME: Span = Span::from_hours(1);
/// A cause without an anomaly of its own is named if it brings this share of the job type's excess dead letters.
const MIN_CAUSE_SHARE: f64 = 0.3;
/// A cause replaces the named one if it has this many times as many excess dead letters.
const TAKEOVER_RATIO: f64 = 2.0;
/// After the named cause's anomaly has ended, another cause needs this many dead letters to replace it.
const MIN_SUCCESSOR_DEATHS: f64 = 20.0;

/// The times that describe how an alert began.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AlertStart {
    /// The time of the first anomaly's first dead letter.
    pub onset: Time,
    /// The time of the dead letter that made that anomaly certain.
    pub found_at: Time,
    /// When dlqd received that dead letter.
    pub opened_at: Time,
}

#[derive(Default, Serialize, Deserialize)]
pub struct InflowExplanation {
    /// The cause that the alert names.
    cause: Option<Arc<Cause>>,
    /// The time of the last dead letter that a named cause had during an anomaly of its own. It is `None` if only
    /// the whole job type has had an anomaly.
    last_anomalous_death_at: Option<Time>,
    pub blame: Option<Blame>,
}

impl InflowExplanation {
    /// The series that the alert describes: that of the named cause while it has an anomaly, or else any that has one.
    pub fn described_series<'a>(&self, job: &'a JobSeries) -> Option<DescribedSeries<'a>> {
        let describe = |series: &'a InflowSeries, is_named_cause| {
            Some(DescribedSeries { series, anomaly: series.anomaly.as_deref()?, is_named_cause })
        };
        let named = self.named_cause(job).and_then(|named| describe(&named.series, true));
        named.or_else(|| job.iter().find_map(|series| describe(series, false)))
    }

    /// Brings the named cause and the blame up to date.
    pub fn update(&mut self, job: &JobSeries, start: AlertStart, context: &SeriesContext<'_>) {
        let cause_changed = self.choose_cause(job, start.onset);
        let Some(DescribedSeries { series, anomaly, is_named_cause }) = self.described_series(job) else { return };
        // The anomaly that was explained has ended. What remains of the others does not change the blame.
        if self.last_anomalous_death_at.is_some() && !is_named_cause {
            return;
        }
        if cause_changed || self.blame.is_none() || context.now - start.opened_at < BLAME_SETTLING_TIME {
            // An anomaly that began after the alert's first one was found is a new problem, with a time of its own.
            let known_at = if anomaly.onset <= start.found_at { start.found_at } else { anomaly.found_at };
            let culprit = blame::find_culprit(series, anomaly, known_at, &job.versions, context);
            if cause_changed || culprit.is_some() {
                self.blame = culprit;
            }
        }
    }

    /// The alert as it stands now. It is `None` if the config has turned off the rule that would fire.
    pub fn to_alert(&self, job: &JobSeries, key: &AlertKey, context: &SeriesContext<'_>) -> Option<Alert> {
        let described = self.described_series(job)?;
        let DescribedSeries { series, anomaly, .. } = described;
        let is_explained = self.blame.is_some() || anomaly.marked_resolved_at.is_some();
        let rule =
            if is_explained && context.settings.is_on(Rule::Regression) { Rule::Regression } else { Rule::Spike };
        if !context.settings.is_on(rule) {
            return None;
        }
        let usual =
            anomaly.forecast(series.baseline.as_deref(), anomaly.onset - series.report_delay(), context.now, context);
        let evidence = Evidence {
            observed: anomaly.deaths,
            expected: anomaly.evidence_share * usual.mean[DEATHS] + anomaly.batch_deaths,
            window_seconds: Some((context.now - anomaly.onset).max(series.report_delay()).seconds()),
            since: anomaly.onset,
            failure_share: context.failure_share(anomaly.onset),
        };
        let blame = if rule == Rule::Regression { self.blame.as_ref() } else { None };
        let mut alert = key.new_alert(rule, context.settings, summary::firing(described, &evidence, blame, context));
        alert.origin = job.origin.clone();
        alert.evidence = Some(evidence);
        if let Some(cause) = &self.cause {
            alert.set_cause(cause);
        }
        if let Some(blame) = blame {
            alert.service = blame.service.clone();
            alert.version = Some(blame.version.clone());
            alert.deploy_url = blame.url.clone();
        }
        Some(alert)
    }

    fn named_cause<'a>(&self, job: &'a JobSeries) -> Option<&'a CauseSeries> {
        let cause = self.cause.as_ref()?;
        job.causes.iter().find(|known| known.cause.id == cause.id)
    }

    /// Names the cause with the most excess dead letters, if it is clearly ahead of the one that is named now.
    /// Returns whether another cause is named, or the named cause has its first anomaly of its own.
    fn choose_cause(&mut self, job: &JobSeries, onset: Time) -> bool {
        // The dead letters beyond the usual number since the onset.
        let excess = |series: &InflowSeries| match &series.anomaly {
            Some(anomaly) => anomaly.deaths,
            None => {
                let usual_rate = series.baseline.as_ref().map_or(0.0, |baseline| baseline.observed_rate()[DEATHS]);
                series.recent.between(onset, Time::MAX)[DEATHS] - usual_rate * (job.all.last_death_at - onset).seconds()
            }
        };
        let rank = |known: &CauseSeries| (known.series.anomaly.is_some(), excess(&known.series));
        let Some(best) = job.causes.iter().max_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal))
        else {
            return false;
        };
        let best_excess = excess(&best.series);
        let best_has_anomaly = best.series.anomaly.is_some();
        let named = self.named_cause(job);
        let had_anomaly = self.last_anomalous_death_at.is_some();
        let replaces = match named {
            Some(named) if named.cause.id == best.cause.id => false,
            Some(named) if named.series.anomaly.is_some() => best_excess > TAKEOVER_RATIO * excess(&named.series),
            // The named cause's anomaly has ended. A successor must have gone on well after that.
            _ if had_anomaly => {
                let outlasts = self.last_anomalous_death_at < Some(best.series.last_death_at - STALE_AFTER);
                best_has_anomaly && outlasts && best_excess >= MIN_SUCCESSOR_DEATHS
            }
            Some(named) => best_has_anomaly || best_excess > TAKEOVER_RATIO * excess(&named.series).max(1.0),
            None => {
                let is_main_cause = || best_excess >= (MIN_CAUSE_SHARE * excess(&job.all)).max(2.0);
                best_has_anomaly || (self.cause.is_none() && is_main_cause())
            }
        };
        let chosen = if replaces { Some(best) } else { named };
        if let Some(CauseSeries { cause, series }) = chosen {
            self.cause = Some(cause.clone());
            if series.anomaly.is_some() {
                self.last_anomalous_death_at = Some(series.last_death_at);
            }
        }
        replaces || had_anomaly != self.last_anomalous_death_at.is_some()
    }
}
