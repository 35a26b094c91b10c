//! Runs the inflow pipeline for one job type: it joins the job type's series to its one alert.

use serde::{Deserialize, Serialize};

use super::alert::lifecycle::{AlertProgress, InflowAlert, PreviousAlert};
use super::anomaly::job_series::{JobSeries, PendingSearch};
use super::anomaly::series::PastAnomalyKind;
use super::context::SeriesContext;
use crate::detect::active_alerts::ActiveAlerts;
use crate::detect::alert_key::AlertKey;
use crate::detect::scheduler::Scheduler;
use crate::model::Time;

#[derive(Default, Serialize, Deserialize)]
pub struct JobTypeInflow {
    pub series: JobSeries,
    /// Set while any of the series has an anomaly.
    alert: Option<Box<InflowAlert>>,
    previous_alert: Option<PreviousAlert>,
}

impl JobTypeInflow {
    /// A job type of which nothing is known before `known_since`.
    pub fn new(known_since: Time) -> Self {
        Self { series: JobSeries::new(known_since), alert: None, previous_alert: None }
    }

    pub fn has_open_alert(&self) -> bool {
        self.alert.is_some()
    }

    /// Searches for anomalies after a dead letter was added. `marked_resolved_at` is set if its cause is back after
    /// being marked as resolved. Returns whether the job type needs a review now.
    pub fn search(
        &mut self,
        pending: PendingSearch,
        marked_resolved_at: Option<Time>,
        context: &SeriesContext<'_>,
    ) -> bool {
        self.series.search(pending, marked_resolved_at, context)
            || self.alert.as_ref().is_some_and(|alert| alert.needs_early_review(&self.series, context.now))
    }

    /// Opens, updates or closes the alert.
    pub fn review(
        &mut self,
        key: &AlertKey,
        context: &SeriesContext<'_>,
        alerts: &mut ActiveAlerts,
        scheduler: &mut Scheduler,
    ) -> AlertProgress {
        if let Some(resume_at) = self.series.resume_searches(context) {
            scheduler.schedule(key, resume_at, context.now);
        }
        self.open_alert_if_needed(context.now);
        let Some(alert) = &mut self.alert else { return AlertProgress::Closed };
        let progress = alert.review(&mut self.series, &mut self.previous_alert, key, context, alerts, scheduler);
        if progress == AlertProgress::Closed {
            self.alert = None;
        }
        progress
    }

    /// Takes over an alert that fired before a restart and is missing from the restored state, so that it can resolve.
    pub fn adopt(&mut self, onset: Time, deaths: f64, context: &SeriesContext<'_>) {
        if self.alert.is_none() {
            let all = &mut self.series.all;
            // If its dead letters are not known, it is assumed to have gone on until now.
            if all.last_death_at < onset {
                all.last_death_at = context.now;
                all.last_received_at = context.now;
            }
            all.declare_anomaly(None, onset, deaths, context);
            self.open_alert_if_needed(context.now);
        }
        if let Some(alert) = &mut self.alert {
            alert.mark_adopted();
        }
    }

    /// Drops the alert and ends its anomalies, without reporting anything.
    pub fn discard_alert(&mut self, now: Time) {
        self.alert = None;
        for series in self.series.iter_mut() {
            series.end_anomaly(now, PastAnomalyKind::NotBatch);
        }
    }

    fn open_alert_if_needed(&mut self, now: Time) {
        if self.alert.is_none() {
            self.alert = InflowAlert::open(&self.series, self.previous_alert, now).map(Box::new);
        }
    }
}
