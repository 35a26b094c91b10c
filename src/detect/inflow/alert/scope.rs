//! Which of a job type's series one alert covers. Each anomaly belongs to one alert, and `grouping` decides to which.

use serde::{Deserialize, Serialize};

use crate::detect::inflow::anomaly::job_series::{CauseSeries, JobSeries};
use crate::detect::inflow::anomaly::series::InflowSeries;
use crate::model::{CauseId, Name};

#[derive(Default, Serialize, Deserialize)]
pub struct AlertScope {
    /// What sets the alert's key apart from those of the job type's other alerts. See `Alert::problem`.
    pub problem: Option<Name>,
    /// The causes that have had an anomaly in this alert.
    pub causes: Vec<CauseId>,
    /// Whether it also covers the series of all the job type's dead letters. At most one alert does.
    pub has_total: bool,
    /// Whether the problem is scattered over many unrelated errors that began together.
    pub is_scattered: bool,
}

impl AlertScope {
    pub fn covers(&self, known: &CauseSeries) -> bool {
        self.causes.contains(&known.cause.id)
    }

    /// Whether only the series of the whole job type shows how large the problem is.
    pub fn is_measured_by_total(&self) -> bool {
        self.has_total && (self.is_scattered || self.causes.is_empty())
    }

    pub fn cause_series<'a>(&self, job: &'a JobSeries) -> impl Iterator<Item = &'a CauseSeries> {
        job.causes.iter().filter(|known| self.covers(known))
    }

    /// The covered series, starting with that of the whole job type.
    pub fn series<'a>(&self, job: &'a JobSeries) -> impl Iterator<Item = &'a InflowSeries> {
        let total = self.has_total.then_some(&job.all);
        total.into_iter().chain(self.cause_series(job).map(|known| &known.series))
    }

    pub fn series_mut<'a>(&self, job: &'a mut JobSeries) -> impl Iterator<Item = &'a mut InflowSeries> {
        let total = self.has_total.then_some(&mut job.all);
        let causes = job.causes.iter_mut().filter(|known| self.covers(known));
        total.into_iter().chain(causes.map(|known| &mut known.series))
    }

    pub fn has_failing_cause(&self, job: &JobSeries) -> bool {
        self.cause_series(job).any(|known| known.series.anomaly.is_some())
    }
}
