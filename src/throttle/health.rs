//! Tells whether the jobs of one type are failing or healthy, for the policies that throttle them.
//!
//! A throttle lowers the number of dead letters by itself. So this file judges the share of jobs that die, and never
//! the number. Each judgement is a test of that share against a threshold, measured in standard errors.

use crate::detect::{Share, Shares};
use crate::model::{Death, Name, Span, Time};

/// The shortest window that can show failure. In a shorter one, one customer's burst would pass for the whole job type.
const FAILING_WINDOW: Span = Span::from_secs(10);
/// The shortest window that can show health. In a shorter one, a gap between bursts would pass for a recovery.
const HEALTHY_WINDOW: Span = Span::from_secs(5);
/// Each producer reports once a second, so a shorter window may miss some producers.
const SHORTEST_WINDOW: Span = Span::from_secs(1);
/// A longer window would gather more jobs of a rare type, but older jobs say little about the present.
const LONGEST_WINDOW: Span = Span::from_mins(10);
/// The standard errors that decide a recent window. It is high because windows are tested many times a second.
/// At 3, recovery takes 12 successes in a row.
const WINDOW_CONFIDENCE: f64 = 3.0;
/// The standard errors that decide the share since an alert began. At 2.5, a throttle takes 7 deaths in a row.
const INCIDENT_CONFIDENCE: f64 = 2.5;
/// From this many jobs, the share since an alert began is taken as it is, without a margin.
const ENOUGH_JOBS: f64 = 50.0;
/// Recovery needs a share below this part of the threshold, so that a share near the threshold does not flap.
const RECOVERY_MARGIN: f64 = 0.9;
/// The time to die is multiplied by this when recent jobs are left out, because half of the jobs take longer.
const TIME_TO_DIE_MARGIN: f64 = 1.5;
/// The limit on the time that a job is taken to need to die. A longer one would hold up recovery for too long.
const LONGEST_TIME_TO_DIE: Span = Span::from_mins(5);
/// The number of deaths whose median time to die is used. One replayed job can be days old, so one is too few.
const DEATHS_KEPT: usize = 5;
/// The lead in the vote that makes a version the failing one.
const WINNING_LEAD: u8 = 3;
/// The limit on that lead, so that another version can take over after a few deaths.
const MAX_LEAD: u8 = 20;

/// A clear result, with the jobs and deaths that it rests on.
#[derive(Clone, Copy, Debug)]
pub enum JobHealth {
    Failing(Share),
    Healthy(Share),
}

/// What the latest dead letters of a job type have in common: how long they took to die, and their version.
#[derive(Clone, Default)]
pub struct DeathProfile {
    times_to_die: [TimeToDie; DEATHS_KEPT],
    /// The leader of a running majority vote on the version, and its lead.
    leading_version: Option<Name>,
    lead: u8,
}

#[derive(Clone, Copy, Default)]
struct TimeToDie {
    since_published: Span,
    since_first_failure: Span,
}

impl DeathProfile {
    pub fn add(&mut self, death: &Death, at: Time) {
        let since = |time: Option<Time>| time.map_or(Span::ZERO, |time| (at - time).min(LONGEST_TIME_TO_DIE));
        self.times_to_die.rotate_right(1);
        self.times_to_die[0] = TimeToDie {
            since_published: since(death.enqueued_at.or(death.first_failed_at)),
            since_first_failure: since(death.first_failed_at),
        };
        if self.leading_version == death.version {
            self.lead = (self.lead + 1).min(MAX_LEAD);
        } else if self.lead > 0 {
            self.lead -= 1;
        } else {
            self.leading_version = death.version.clone();
            self.lead = 1;
        }
    }

    /// The version that most of the dead letters carry, if one does.
    pub fn version(&self) -> Option<&Name> {
        if self.lead >= WINNING_LEAD { self.leading_version.as_ref() } else { None }
    }

    /// How much later than the other jobs in `share` a failing job is counted as dead.
    fn median_time_to_die(&self, share: &Share) -> Span {
        let mut times =
            self.times_to_die.map(|time| if share.published { time.since_published } else { time.since_first_failure });
        times.sort_unstable();
        times[DEATHS_KEPT / 2]
    }
}

/// Reads the jobs and deaths of one job type.
pub struct HealthCheck<'a> {
    pub shares: &'a Shares,
    pub source: &'a str,
    /// The queue that producers write to.
    pub queue: &'a str,
    pub job_type: &'a str,
    pub recent_deaths: &'a DeathProfile,
    /// Whether deferred jobs are being released. They run at the workers' full speed, so a relapse must be found
    /// sooner.
    pub is_releasing: bool,
}

impl HealthCheck<'_> {
    /// The time of the latest throughput report, by the source's clock.
    pub fn latest_report(&self) -> Option<Time> {
        self.share_since(Time::EPOCH).map(|share| share.until)
    }

    /// The share of deaths among all the jobs since `from`, if it is above the threshold.
    pub fn failing_since(&self, from: Time, threshold: f64) -> Option<Share> {
        let mut share = self.share_since(from)?;
        if share.published {
            // The jobs that died after `from` were published, and counted, before it.
            share = self.share_since(from - self.recent_deaths.median_time_to_die(&share))?;
        }
        let confidence = if share.jobs >= ENOUGH_JOBS { 0.0 } else { INCIDENT_CONFIDENCE };
        (standard_errors_above(share.deaths, share.jobs, threshold) > confidence).then_some(share)
    }

    /// Judges the latest jobs after `from`. The shortest window that gives a clear result decides.
    ///
    /// `all_failed` says that no job used to succeed. A success then counts at once, because it is news in itself.
    pub fn judge(&self, from: Time, threshold: f64, all_failed: bool) -> Option<JobHealth> {
        let windows = self.windows(from);
        let earliest_start = windows.last()?.from;
        for share in windows {
            let is_longest = share.from == earliest_start;
            if self.is_failing(&share, is_longest, threshold) {
                return Some(JobHealth::Failing(share));
            }
            if self.is_healthy(&share, is_longest, threshold, all_failed) {
                return Some(JobHealth::Healthy(share));
            }
        }
        None
    }

    fn is_failing(&self, share: &Share, is_longest: bool, threshold: f64) -> bool {
        let length = share.until - share.from;
        // In a short window, the deaths belong to jobs that producers counted before the window began.
        let twice_time_to_die = Span::from_millis(2 * self.recent_deaths.median_time_to_die(share).millis());
        if share.published && length < SHORTEST_WINDOW.max(twice_time_to_die) {
            return false;
        }
        let shortest = if self.is_releasing { SHORTEST_WINDOW } else { FAILING_WINDOW };
        (is_longest || length >= shortest)
            && standard_errors_above(share.deaths, share.jobs, threshold) > WINDOW_CONFIDENCE
    }

    fn is_healthy(&self, share: &Share, is_longest: bool, threshold: f64, all_failed: bool) -> bool {
        let length = share.until - share.from;
        let shortest = if is_longest { SHORTEST_WINDOW } else { HEALTHY_WINDOW };
        // Among all the jobs of a queue, the throttle itself makes this job type's deaths a small share.
        if share.whole_queue || length < shortest {
            return false;
        }
        // The latest jobs have not had the time to die, so they are left out.
        let undecided_seconds = if all_failed && !share.published {
            0.0
        } else {
            TIME_TO_DIE_MARGIN * self.recent_deaths.median_time_to_die(share).seconds()
        };
        let decided_jobs = share.jobs * (1.0 - undecided_seconds / length.seconds());
        standard_errors_above(share.deaths, decided_jobs, RECOVERY_MARGIN * threshold) < -WINDOW_CONFIDENCE
    }

    /// Windows that end at the latest report and begin no earlier than `from`. Each is a third longer than the last.
    fn windows(&self, from: Time) -> Vec<Share> {
        let Some(until) = self.latest_report() else { return Vec::new() };
        let longest = (until - from).min(LONGEST_WINDOW).millis();
        let lengths = std::iter::successors(Some(1), |length| Some(length + 100.max(length / 3)));
        let mut windows: Vec<Share> = (lengths.take_while(|length| *length < longest).chain([longest]))
            .filter_map(|length| self.share_since(until - Span::from_millis(length)))
            .filter(|share| share.from >= from && share.from < share.until)
            .collect();
        windows.dedup_by_key(|share| share.from);
        windows
    }

    fn share_since(&self, from: Time) -> Option<Share> {
        self.shares.since(self.source, self.queue, self.job_type, from)
    }
}

/// By how many standard errors the share of deaths lies above `threshold`. It is negative below the threshold.
fn standard_errors_above(deaths: f64, jobs: f64, threshold: f64) -> f64 {
    if jobs < 1.0 {
        return 0.0;
    }
    (deaths.min(jobs) - threshold * jobs) / (jobs * threshold * (1.0 - threshold)).sqrt()
}
