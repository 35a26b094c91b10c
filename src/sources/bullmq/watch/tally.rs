//! Counts finished jobs by type, and reports them as seldom as detection can bear.

use foldhash::HashMap;

use crate::model::{Name, Span, Time};

/// Every job type is reported this often.
pub const CALM_INTERVAL: Span = Span::from_secs(10);
const LONGEST_REPORT: Span = Span::from_secs(12);
/// For this long after a death, its job type is reported every second, so that recovery shows quickly.
const ALERT_TIME: Span = Span::from_mins(2);
/// Job types beyond this are counted without a name.
const MAX_JOB_TYPES: usize = 1000;

#[derive(Default)]
pub struct Tally {
    types: HashMap<Option<Name>, Count>,
    ready: Vec<Report>,
}

#[derive(Debug, PartialEq)]
pub struct Report {
    pub job_type: Option<Name>,
    pub at: Time,
    pub count: u64,
}

#[derive(Default)]
struct Count {
    jobs: u64,
    first: Time,
    last: Time,
    last_death: Time,
    unreported_death: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flush {
    /// The job types with a death since their last report.
    Dying,
    /// Also those that had a death lately.
    Alert,
    All,
}

impl Tally {
    pub fn add(&mut self, job_type: Option<Name>, at: Time, died: bool) {
        let job_type =
            job_type.filter(|name| self.types.len() < MAX_JOB_TYPES || self.types.contains_key(&Some(name.clone())));
        let count = self.types.entry(job_type.clone()).or_default();
        // While catching up, hours of jobs must not be reported as one moment's.
        if at - count.first > LONGEST_REPORT {
            self.ready.extend(count.report(&job_type));
        }
        if count.jobs == 0 {
            count.first = at;
        }
        count.jobs += 1;
        count.last = at;
        if died {
            count.last_death = at;
            count.unreported_death = true;
        }
    }

    pub fn take(&mut self, flush: Flush, now: Time) -> Vec<Report> {
        self.types.retain(|job_type, count| {
            let alert = now - count.last_death < ALERT_TIME;
            if count.unreported_death || (alert && flush == Flush::Alert) || flush == Flush::All {
                self.ready.extend(count.report(job_type));
            }
            alert || count.jobs > 0
        });
        std::mem::take(&mut self.ready)
    }
}

impl Count {
    fn report(&mut self, job_type: &Option<Name>) -> Option<Report> {
        self.unreported_death = false;
        let count = std::mem::take(&mut self.jobs);
        (count > 0).then(|| Report { job_type: job_type.clone(), at: self.last, count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dying_job_type_is_reported_at_once_and_then_often_for_a_while() {
        let at = |second: i64| Time::from_millis(1_000_000 + second * 1000);
        let counts = |reports: Vec<Report>| reports.iter().map(|report| report.count).collect::<Vec<_>>();
        let mut tally = Tally::default();
        for (name, died) in [("calm", false), ("sick", false), ("sick", true)] {
            tally.add(Some(name.into()), at(0), died);
        }
        assert_eq!(counts(tally.take(Flush::Dying, at(0))), [2]);
        tally.add(Some("sick".into()), at(1), false);
        assert!(tally.take(Flush::Dying, at(1)).is_empty());
        assert_eq!(counts(tally.take(Flush::Alert, at(1))), [1]);
        tally.add(Some("sick".into()), at(130), false);
        assert!(tally.take(Flush::Alert, at(130)).is_empty());
        assert_eq!(counts(tally.take(Flush::All, at(130))), [1, 1]);
    }
}
