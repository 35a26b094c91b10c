//! Runs the inflow pipeline for one job type: it joins the job type's series to its alerts, one for each problem.

use serde::{Deserialize, Serialize};

use super::alert::grouping;
use super::alert::lifecycle::{AlertProgress, InflowAlert, PreviousAlert};
use super::anomaly::job_series::JobSeries;
use super::anomaly::series::PastAnomalyKind;
use super::context::SeriesContext;
use super::quiet_bursts::QuietBurstLog;
use crate::detect::alert_key::AlertKey;
use crate::detect::context::RuleOutput;
use crate::model::{Name, Time};

#[derive(Default, Serialize, Deserialize)]
pub struct JobTypeInflow {
    pub series: JobSeries,
    /// The open alerts, oldest first. Together they cover every anomaly.
    alerts: Vec<InflowAlert>,
    previous_alert: Option<PreviousAlert>,
}

/// An alert that fired before a restart and is missing from the restored state.
pub struct AdoptedAlert {
    pub problem: Option<Name>,
    /// The index of its cause in the job type's causes.
    pub cause_index: Option<usize>,
    pub onset: Time,
    pub deaths: f64,
}

impl JobTypeInflow {
    /// A job type of which nothing is known before `known_since`.
    pub fn new(known_since: Time) -> Self {
        Self { series: JobSeries::new(known_since), alerts: Vec::new(), previous_alert: None }
    }

    pub fn has_open_alert(&self) -> bool {
        !self.alerts.is_empty()
    }

    /// Whether a new dead letter calls for a review before the next scheduled one.
    pub fn needs_early_review(&self, now: Time) -> bool {
        self.alerts.iter().any(|alert| alert.needs_early_review(&self.series, now))
    }

    /// Opens, updates or closes the alerts. `key` is that of the whole job type.
    pub fn review(
        &mut self,
        key: &AlertKey,
        context: &SeriesContext<'_>,
        output: &mut RuleOutput,
        quiet_bursts: &mut QuietBurstLog,
    ) {
        if let Some(resume_at) = self.series.resume_searches(context) {
            output.scheduler.schedule(key, resume_at, context.now);
        }
        grouping::assign_anomalies(&mut self.alerts, &mut self.series, self.previous_alert, context.now);
        self.alerts.retain_mut(|alert| {
            match alert.review(&mut self.series, &mut self.previous_alert, key, context, output) {
                AlertProgress::StillOpen => return true,
                AlertProgress::Closed => {}
                AlertProgress::ClosedQuietly(burst) => quiet_bursts.add(burst),
            }
            false
        });
        // Most job types have at most one alert, and most of the time none.
        self.alerts.shrink_to_fit();
    }

    /// Takes over an alert, so that it can resolve.
    pub fn adopt(&mut self, adopted: AdoptedAlert, context: &SeriesContext<'_>) {
        let AdoptedAlert { problem, cause_index, onset, deaths } = adopted;
        if let Some(alert) = self.alerts.iter_mut().find(|alert| alert.scope.problem == problem) {
            alert.mark_adopted();
            return;
        }
        let JobSeries { all, causes, .. } = &mut self.series;
        let is_free = |index: &usize| !self.alerts.iter().any(|alert| alert.scope.covers(&causes[*index]));
        let cause_index = cause_index.filter(is_free);
        let mut alert = InflowAlert::open(all.assume_anomaly(onset, deaths, context), problem, None, context.now);
        alert.scope.has_total = !self.alerts.iter().any(|other| other.scope.has_total);
        if let Some(known) = cause_index.map(|index| &mut causes[index]) {
            known.series.assume_anomaly(onset, deaths, context);
            alert.scope.causes.push(known.cause.id.clone());
            alert.explanation.name(&known.cause);
        }
        alert.mark_adopted();
        self.alerts.push(alert);
    }

    /// Drops some alerts and ends their anomalies, without reporting anything. `key` is that of the whole job type.
    pub fn discard_alerts(&mut self, key: &AlertKey, should_discard: impl Fn(&AlertKey) -> bool, now: Time) {
        for alert in self.alerts.extract_if(.., |alert| should_discard(&key.for_problem(&alert.scope.problem))) {
            for series in alert.scope.series_mut(&mut self.series) {
                series.end_anomaly(now, PastAnomalyKind::NotBatch);
            }
        }
    }

    /// Forgets the causes, because errors are grouped differently from now on.
    pub fn on_regrouped(&mut self, now: Time) {
        self.series.on_regrouped(now);
        for alert in &mut self.alerts {
            alert.scope.causes.clear();
        }
    }
}
