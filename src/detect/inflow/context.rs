//! What every stage of the inflow pipeline may read about the job type that it is working on.

use super::dependencies::DependencyFailures;
use super::versions::SeenVersions;
use crate::detect::config::RuleSettings;
use crate::detect::context::RuleContext;
use crate::detect::deploys::TimedDeploy;
use crate::detect::shares::BestReports;
use crate::detect::throttles::AdmittedShares;
use crate::model::{Name, Span, Time};

/// The fewest jobs for which an alert states a failure share. A share of fewer would mislead. An estimate.
const MIN_JOBS_FOR_SHARE: f64 = 10.0;
/// The time that an alert's failure share covers. A longer time is steadier, but less current. An estimate.
const SHARE_WINDOW: Span = Span::from_mins(1);

/// The surroundings of one job type's series.
pub struct SeriesContext<'a> {
    pub rule: RuleContext<'a>,
    pub settings: RuleSettings<'a>,
    pub now: Time,
    pub source: &'a Name,
    /// The dead letter queue.
    pub queue: &'a Name,
    /// The queue that producers write to, if that is another one.
    pub origin: Option<&'a Name>,
    pub job_type: &'a Name,
    /// The versions on the dead letters of the whole queue.
    pub queue_versions: &'a SeenVersions,
    pub dependency_failures: &'a DependencyFailures,
    /// Since when dlqd knows all of the queue's dead letters, including those from its backlog.
    pub known_since: Time,
    /// Since when dlqd has seen the queue's dead letters as they happened.
    pub watched_since: Time,
    /// About how long a job takes from being published to being dead-lettered.
    pub time_to_die: Span,
}

impl SeriesContext<'_> {
    /// The deploys between two times that affect this queue, newest first.
    pub fn deploys(&self, from: Time, to: Time) -> impl Iterator<Item = &TimedDeploy> {
        self.rule.deploys.between(self.queue, self.origin.map(|name| &**name), from, to)
    }

    pub fn has_deploy(&self, from: Time, to: Time) -> bool {
        self.deploys(from, to).next().is_some()
    }

    /// The job type's throughput, if anything reports it.
    pub fn throughput(&self) -> Option<BestReports<'_>> {
        self.rule.shares.best_reports(self.source, self.producer_queue(), self.job_type)
    }

    /// The share of jobs that failed lately, in an anomaly that began at `onset`. It is `None` unless the job
    /// type's own throughput is known.
    pub fn failure_share(&self, onset: Time) -> Option<f64> {
        let from = onset.max(self.now - SHARE_WINDOW);
        let share = self.rule.shares.since(self.source, self.producer_queue(), self.job_type, from)?;
        // The first report may begin before `from`, so its jobs are counted only in part. If the anomaly was
        // already going on then, the same applies to its dead letters.
        let jobs = self.throughput()?.reports.jobs.between(from.max(share.from), share.until);
        let deaths = share.deaths * if from > onset { jobs / share.jobs } else { 1.0 };
        (!share.whole_queue && jobs >= MIN_JOBS_FOR_SHARE).then(|| (deaths / jobs).min(1.0))
    }

    /// What the throttles let through of this job type.
    pub fn admitted(&self, failing_version: Option<&Name>) -> AdmittedShares {
        self.rule.throttles.admitted(self.source, self.producer_queue(), self.job_type, failing_version)
    }

    fn producer_queue(&self) -> &Name {
        self.origin.unwrap_or(self.queue)
    }
}
