//! Counts a queue's finished jobs by job type, so that detection can tell what share of them died.
//!
//! Each report is a write to the ledger. So healthy job types are reported seldom, and failing ones often.

use foldhash::HashMap;

use crate::model::{Name, Span, Time};

/// Every job type is reported this often. More often would make the ledger grow faster.
pub const ROUTINE_REPORT_SECONDS: u64 = 10;
/// The longest time that one report covers. It leaves a little room for a late routine report.
const LONGEST_REPORT: Span = Span::from_secs(12);
/// For this long after a death, its job type is reported every second. Longer would show a late recovery sooner.
const RECENT_DEATH: Span = Span::from_mins(2);
/// Bounds the memory. Jobs of any further types are counted without a name.
const MAX_JOB_TYPES: usize = 1000;

#[derive(Default)]
pub struct ThroughputCounter {
    job_types: HashMap<Option<Name>, UnreportedThroughput>,
    /// Reports that are complete, and wait to be taken.
    ready: Vec<ThroughputReport>,
}

#[derive(Debug, PartialEq)]
pub struct ThroughputReport {
    pub job_type: Option<Name>,
    /// When the last of the jobs finished.
    pub at: Time,
    pub count: u64,
}

/// The jobs of one type that have finished since its last report.
#[derive(Default)]
struct UnreportedThroughput {
    count: u64,
    first_at: Time,
    last_at: Time,
    last_death_at: Time,
    has_unreported_death: bool,
}

/// Which job types to report.
#[derive(Clone, Copy, PartialEq)]
pub enum ReportScope {
    /// Those with a death since their last report.
    NewDeaths,
    /// Also those that had a death lately.
    RecentDeaths,
    All,
}

impl ThroughputCounter {
    pub fn add_success(&mut self, job_type: Option<Name>, at: Time) {
        self.add(job_type, at);
    }

    pub fn add_death(&mut self, job_type: Option<Name>, at: Time) {
        let jobs = self.add(job_type, at);
        jobs.last_death_at = at;
        jobs.has_unreported_death = true;
    }

    pub fn take_reports(&mut self, scope: ReportScope, now: Time) -> Vec<ThroughputReport> {
        let has_recent_death = |jobs: &UnreportedThroughput| now - jobs.last_death_at < RECENT_DEATH;
        for (job_type, jobs) in &mut self.job_types {
            let is_due = match scope {
                ReportScope::NewDeaths => jobs.has_unreported_death,
                ReportScope::RecentDeaths => jobs.has_unreported_death || has_recent_death(jobs),
                ReportScope::All => true,
            };
            if is_due {
                self.ready.extend(jobs.take_report(job_type));
            }
        }
        self.job_types.retain(|_, jobs| jobs.count > 0 || has_recent_death(jobs));
        std::mem::take(&mut self.ready)
    }

    fn add(&mut self, job_type: Option<Name>, at: Time) -> &mut UnreportedThroughput {
        let has_room = self.job_types.len() < MAX_JOB_TYPES || self.job_types.contains_key(&job_type);
        let job_type = if has_room { job_type } else { None };
        let jobs = self.job_types.entry(job_type.clone()).or_default();
        // While dlqd catches up, hours of jobs must not be reported as if they had finished in one moment.
        if at - jobs.first_at > LONGEST_REPORT {
            self.ready.extend(jobs.take_report(&job_type));
        }
        if jobs.count == 0 {
            jobs.first_at = at;
        }
        jobs.count += 1;
        jobs.last_at = at;
        jobs
    }
}

impl UnreportedThroughput {
    fn take_report(&mut self, job_type: &Option<Name>) -> Option<ThroughputReport> {
        self.has_unreported_death = false;
        let count = std::mem::take(&mut self.count);
        (count > 0).then(|| ThroughputReport { job_type: job_type.clone(), at: self.last_at, count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failing_job_type_is_reported_at_once_and_then_often_for_a_while() {
        let at = |second: i64| Time::from_millis(1_000_000 + second * 1000);
        let counts = |reports: Vec<ThroughputReport>| reports.iter().map(|report| report.count).collect::<Vec<_>>();
        let mut counter = ThroughputCounter::default();
        counter.add_success(Some("healthy".into()), at(0));
        counter.add_success(Some("failing".into()), at(0));
        counter.add_death(Some("failing".into()), at(0));
        assert_eq!(counts(counter.take_reports(ReportScope::NewDeaths, at(0))), [2]);

        counter.add_success(Some("failing".into()), at(1));
        assert!(counter.take_reports(ReportScope::NewDeaths, at(1)).is_empty());
        assert_eq!(counts(counter.take_reports(ReportScope::RecentDeaths, at(1))), [1]);

        counter.add_success(Some("failing".into()), at(130));
        assert!(counter.take_reports(ReportScope::RecentDeaths, at(130)).is_empty());
        assert_eq!(counts(counter.take_reports(ReportScope::All, at(130))), [1, 1]);
    }
}
