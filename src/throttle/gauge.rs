//! Whether a job type's jobs fail or succeed. It judges deaths per job, since a throttle lowers inflow by itself.

use crate::detect::{Share, Shares};
use crate::model::{Death, Name, Span, Time};

/// In shorter windows, one customer's burst would pass for the whole job type, and a lull for its recovery.
const FAILING_WINDOW: Span = Span::from_secs(10);
const HEALTHY_WINDOW: Span = Span::from_secs(5);
/// Each producer reports once a second, so a shorter window may miss some of them.
const SHORTEST_WINDOW: Span = Span::from_secs(1);
const LONGEST_WINDOW: Span = Span::from_mins(10);
/// Standard errors. Windows are tried again and again, so chance gets many attempts. At 3, it takes 12 successes
/// in a row to recover; at 2.5, it takes 7 deaths in a row to engage.
const SURE: f64 = 3.0;
const FAIRLY_SURE: f64 = 2.5;
/// From this many jobs, the share over a whole incident is taken as it is.
const ENOUGH_JOBS: f64 = 50.0;
/// Recovery needs a share this far below the threshold, so that one which hovers there does not flap.
const HYSTERESIS: f64 = 0.9;
const LONGEST_LAG: Span = Span::from_mins(5);
const VERSION_LEAD: std::ops::RangeInclusive<u8> = 3..=20;

#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Failing(Share),
    Healthy(Share),
}

/// What a job type's latest dead letters have in common.
#[derive(Clone, Default)]
pub struct Traits {
    /// How long before its death each was published, and first failed.
    lags: [(Span, Span); 5],
    /// A running majority vote.
    version: Option<Name>,
    lead: u8,
}

impl Traits {
    pub fn add(&mut self, death: &Death, at: Time) {
        let since = |time: Option<Time>| time.map_or(Span::ZERO, |time| (at - time).min(LONGEST_LAG));
        self.lags.rotate_left(1);
        self.lags[4] = (since(death.enqueued_at.or(death.first_failed_at)), since(death.first_failed_at));
        if self.version == death.version {
            self.lead = (self.lead + 1).min(*VERSION_LEAD.end());
        } else if self.lead > 0 {
            self.lead -= 1;
        } else {
            self.version = death.version.clone();
            self.lead = 1;
        }
    }

    /// The version that most of them carry.
    pub fn version(&self) -> Option<&Name> {
        self.version.as_ref().filter(|_| VERSION_LEAD.contains(&self.lead))
    }

    /// How long after a job is counted its death may come. The median, since one replayed job can be days old.
    fn lag(&self, published: bool) -> Span {
        let mut lags = self.lags.map(|(since_published, retried)| if published { since_published } else { retried });
        lags.sort_unstable();
        lags[2]
    }
}

pub struct Gauge<'a> {
    pub shares: &'a Shares,
    pub source: &'a str,
    pub queue: &'a str,
    pub job_type: &'a str,
    pub traits: &'a Traits,
    /// Producers are releasing deferred jobs as fast as the workers take them, so a relapse must be found sooner.
    pub releasing: bool,
}

impl Gauge<'_> {
    /// The end of what has been reported, by the source's clock.
    pub fn latest(&self) -> Option<Time> {
        self.since(Time::EPOCH).map(|share| share.until)
    }

    /// The share over everything since `from`, which takes in the whole of the report that holds it, if it is too high.
    pub fn overall(&self, from: Time, threshold: f64) -> Option<Share> {
        let published = self.since(from)?.published;
        let share = self.since(if published { from - self.traits.lag(true) } else { from })?;
        let needed = if share.jobs >= ENOUGH_JOBS { 0.0 } else { FAIRLY_SURE };
        (excess(share.deaths, share.jobs, threshold) > needed).then_some(share)
    }

    /// What the jobs after `from` show. The shortest window that is conclusive decides.
    /// `all_failed` says that no job used to succeed, so that a success counts without waiting for the deaths beside it.
    pub fn verdict(&self, from: Time, threshold: f64, all_failed: bool) -> Option<Verdict> {
        let windows = self.windows(from);
        let longest = windows.last()?.from;
        let failing_window = if self.releasing { SHORTEST_WINDOW } else { FAILING_WINDOW };
        windows.into_iter().find_map(|share| {
            let length = share.until - share.from;
            let is_longest = share.from == longest;
            let lag = self.traits.lag(share.published);
            let lines_up = !share.published || length >= SHORTEST_WINDOW.max(Span::from_millis(2 * lag.millis()));
            if lines_up
                && (is_longest || length >= failing_window)
                && excess(share.deaths, share.jobs, threshold) > SURE
            {
                return Some(Verdict::Failing(share));
            }
            // The latest jobs have not had the time to die.
            let lag = if all_failed && !share.published { 0.0 } else { 1.5 * lag.seconds() };
            let settled = share.jobs * (1.0 - lag / length.seconds());
            // Against a whole queue's jobs, the throttle itself makes the share small.
            let counts = !share.whole_queue && length >= if is_longest { SHORTEST_WINDOW } else { HEALTHY_WINDOW };
            (counts && excess(share.deaths, settled, HYSTERESIS * threshold) < -SURE).then_some(Verdict::Healthy(share))
        })
    }

    /// Ever longer windows that end at the latest report and begin no earlier than `from`.
    fn windows(&self, from: Time) -> Vec<Share> {
        let Some(until) = self.latest() else { return Vec::new() };
        let longest = (until - from).min(LONGEST_WINDOW).millis();
        let lengths = std::iter::successors(Some(1), |length| Some(length + 100.max(length / 3)));
        let mut windows: Vec<Share> = (lengths.take_while(|length| *length < longest).chain([longest]))
            .filter_map(|length| self.since(until - Span::from_millis(length)))
            .filter(|share| share.from >= from && share.from < share.until)
            .collect();
        windows.dedup_by_key(|share| share.from);
        windows
    }

    fn since(&self, from: Time) -> Option<Share> {
        self.shares.since(self.source, self.queue, self.job_type, from)
    }
}

/// By how many standard errors the share of deaths lies above `threshold`.
fn excess(deaths: f64, jobs: f64, threshold: f64) -> f64 {
    if jobs < 1.0 {
        return 0.0;
    }
    (deaths.min(jobs) - threshold * jobs) / (jobs * threshold * (1.0 - threshold)).sqrt()
}
