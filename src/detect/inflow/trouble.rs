//! A series that is far above its usual rate, from its onset until it is seen to have ended.

use serde::{Deserialize, Serialize};

use super::super::curve::Curve;
use super::super::stats::{proportions_differ, surprise};
use super::baseline::{Baseline, burstiness_of};
use super::recent::{Recent, Run};
use super::scan::{Forecast, Window};
use super::series::Series;
use super::{CLUMP, CLUMPS, Counts, DEATHS, Scene, add, each};
use crate::model::{Name, Span, Time};

/// How surprising a calm must be, were the trouble still going on, to end it.
const ENDED: f64 = 10.0;
/// A count with less surprise than this is usual.
const USUAL: f64 = 2.0;
/// The calm is compared with up to this many clumps before it.
const COMPARED_CLUMPS: f64 = 24.0;
/// A calm this long ends any trouble.
pub const LONGEST_CALM: Span = Span::from_mins(30);
/// The calm that is enough when jobs succeed again, or a deploy stops a flood dead.
const SHORTEST_CALM: Span = Span::from_secs(10);
/// How long the full rate must have lasted after a throttle's recovery.
const AT_FULL_RATE: Span = Span::from_secs(5);
/// More successes than it takes a throttle to begin its recovery, so that the alert waits for how that goes.
const THROTTLED_JOBS: f64 = 20.0;
/// Below this failure share, a run of successes is no news.
const MOSTLY_FAILING: f64 = 0.2;
/// Workers' and CI's clocks differ a little, and some brokers give whole seconds.
pub const CLOCK_SLACK: Span = Span::from_secs(2);
/// Deaths before a deploy with this much surprise show that the trouble was already there.
const ALREADY_THERE: f64 = 2.5;
/// The onset is judged by the deaths up to this long after the trouble was found.
pub const ONSET_SETTLES: Span = Span::from_mins(1);
/// Deaths are strays when the flood after them has this many times their number, and their rate.
const OUTNUMBERED: f64 = 8.0;
const OUTPACED: f64 = 20.0;

#[derive(Serialize, Deserialize)]
pub struct Trouble {
    pub onset: Time,
    /// The time of the death that settled it.
    pub found: Time,
    pub deaths: f64,
    /// What a batch that was due accounts for.
    pub batch: f64,
    /// When the cause had been marked as fixed, if this is its return.
    pub fixed_at: Option<Time>,
    /// The version on most of its first dead letters.
    pub version: Option<Name>,
    /// The usual, frozen at the onset, with a mean for each second of busy time.
    usual: Forecast,
    grounded: f64,
    usual_share: Option<f64>,
    /// The deaths up to `found`, kept for a deploy that is announced later.
    lead_in: Vec<Run>,
}

/// What holds an incident open besides its deaths.
pub struct Restraint<'a> {
    /// Seconds' worth of traffic that throttles held back.
    pub withheld: &'a Curve,
    pub throttled: bool,
    /// The failing version is held back, and throughput has no version, so the jobs that succeed may all be others.
    pub other_versions: bool,
    /// When a throttle's recovery reached the full rate. Trouble that comes with the load shows only after that.
    pub freed: Time,
    pub least_calm: Span,
    /// The trouble is only known from late deaths, so those of blind time are known too.
    pub in_hindsight: bool,
}

pub struct Ending {
    pub at: Time,
    pub jobs_succeed: bool,
}

impl Trouble {
    pub fn new(series: &Series, window: &Window, batch: f64, usual_share: Option<f64>) -> Self {
        Self {
            onset: window.from,
            found: window.until,
            deaths: window.seen[DEATHS],
            batch,
            fixed_at: None,
            version: series.version().cloned(),
            usual: Forecast { mean: window.rate, ..window.forecast },
            grounded: window.grounded,
            usual_share,
            lead_in: series.recent.runs.clone(),
        }
    }

    /// Trouble that is known by other means than its count.
    pub fn declared(baseline: &Baseline, (onset, found): (Time, Time), deaths: f64) -> Self {
        let mean = each(|unit| baseline.seen[unit] / baseline.watched.max(1.0));
        let usual = Forecast { mean, burstiness: baseline.burstiness, doubt: baseline.wander };
        Self {
            onset,
            found,
            deaths,
            batch: 0.0,
            fixed_at: None,
            version: None,
            usual,
            grounded: 1.0,
            usual_share: None,
            lead_in: vec![],
        }
    }

    /// Everyday deaths just before a flood help to find it sooner, but it did not begin with them.
    pub fn drop_strays(&mut self, recent: &Recent) {
        let Some(last) = recent.last().filter(|_| self.batch == 0.0) else { return };
        let until = last.min(self.found + ONSET_SETTLES);
        let began = self.onset;
        let deaths = self.deaths;
        let mut strays = 0.0;
        for run in self.lead_in.iter().filter(|run| run.start >= began) {
            let flood = recent.between(run.start, until)[DEATHS];
            let before = (run.start - began).seconds();
            let after = (until - run.start).max(CLUMP).seconds();
            if flood >= OUTNUMBERED * strays && flood * before > OUTPACED * strays * after {
                self.onset = run.start;
                self.deaths = deaths - strays;
            }
            strays += run.counts()[DEATHS];
        }
    }

    /// The deaths that would have been usual from the onset until `until`.
    pub fn expected(&self, series: &Series, until: Time, scene: &Scene<'_>) -> f64 {
        self.grounded * self.forecast(series, self.onset - series.delay(), until, scene).mean[DEATHS] + self.batch
    }

    pub fn began_before(&self, series: &Series, deploy: Time, scene: &Scene<'_>) -> bool {
        let deploy = deploy - CLOCK_SLACK;
        let earlier = self.lead_in.iter().rev().skip_while(|run| run.start >= deploy);
        let mut seen = [0.0; 2];
        self.found < deploy
            || earlier.take_while(|run| run.start >= self.onset).any(|run| {
                seen = add(seen, if run.end < deploy { run.counts() } else { [1.0; 2] });
                self.forecast(series, run.start - CLUMP, deploy, scene).excess(seen) >= ALREADY_THERE
            })
    }

    /// Looks for a last stretch that is usual, and much too calm for the trouble that came before it.
    pub fn ending(&self, series: &Series, restraint: &Restraint<'_>, scene: &Scene<'_>) -> Option<Ending> {
        let runs = &series.recent.runs[series.recent.runs.partition_point(|run| run.end < self.onset)..];
        let mut calm = [0.0; 2];
        let mut ending = None;
        // Each turn tries the calm that follows `runs[..split]`. The earliest that holds is where it ended.
        for split in (0..=runs.len()).rev() {
            let from = if split == 0 { self.found.max(series.recent.from) } else { runs[split - 1].end };
            if from < self.found {
                break;
            }
            let forecast = self.forecast(series, from, series.last + (scene.now - series.last_heard), scene);
            let excess = if calm[DEATHS] > 0.0 { forecast.excess(calm) } else { 0.0 };
            if excess > 3.0 * USUAL {
                break;
            }
            if excess < USUAL && ending.is_none() {
                let stretch = Calm { from, deaths: calm[DEATHS], before: &runs[..split], series, restraint, scene };
                ending = stretch.ends_trouble(self.onset).map(|jobs_succeed| Ending { at: from, jobs_succeed });
            }
            calm = add(calm, split.checked_sub(1).map_or([0.0; 2], |last| runs[last].counts()));
        }
        ending
    }

    fn forecast(&self, series: &Series, from: Time, to: Time, scene: &Scene<'_>) -> Forecast {
        let busy: Counts = match &series.baseline {
            Some(baseline) => baseline.busy_between(from, to),
            None => [(to - from).seconds(); 2],
        };
        let mean = each(|unit| self.usual.mean[unit] * busy[unit]);
        let by_traffic = self.usual_share.and_then(|share| Some(share * scene.reports()?.0.jobs.between(from, to)));
        let surge = (by_traffic.unwrap_or_default() / mean[DEATHS].max(1e-9)).max(1.0);
        Forecast { mean: mean.map(|mean| mean * surge), ..self.usual }
    }
}

/// The time from some death until now, in which the count has been usual.
struct Calm<'a> {
    from: Time,
    deaths: f64,
    before: &'a [Run],
    series: &'a Series,
    restraint: &'a Restraint<'a>,
    scene: &'a Scene<'a>,
}

impl Calm<'_> {
    /// If it does, whether that is because jobs are seen to succeed.
    fn ends_trouble(&self, onset: Time) -> Option<bool> {
        let Self { from, series, restraint, scene, .. } = *self;
        // Since the last death, count by when dlqd heard of it: more may be on their way, as late as it was.
        let parts = [(from, series.last.max(from)), (series.last_heard, scene.now)];
        let sighted: f64 = parts.iter().map(|&(from, to)| self.sighted(from, to)).sum();
        if sighted < SHORTEST_CALM.seconds() + series.delay().seconds() {
            return None;
        }
        let exposed: f64 = parts.iter().map(|&(from, to)| self.exposed(from, to)).sum();
        let long_enough = sighted >= restraint.least_calm.seconds();
        if long_enough && exposed >= LONGEST_CALM.seconds() {
            return Some(false);
        }
        if scene.now - restraint.freed < AT_FULL_RATE {
            return None;
        }
        let mut start = from;
        let mut trouble = [0.0; 2];
        for run in self.before.iter().rev() {
            if trouble[CLUMPS] < COMPARED_CLUMPS {
                start = run.start;
                trouble = add(trouble, run.counts());
            }
        }
        if trouble[DEATHS] == 0.0 {
            return None;
        }
        let start = start - series.delay();
        if self.jobs_succeed(start, trouble[DEATHS]) {
            return Some(true);
        }
        let lasted = ((from - start).seconds() - restraint.withheld.between(start, from)).max(0.25);
        let apart = 1.0 - trouble[CLUMPS] * CLUMP.seconds() / (from - start).seconds().max(1.0);
        let burstiness = burstiness_of(apart * trouble[DEATHS] / trouble[CLUMPS]);
        // The first death only marks where the count begins.
        let events = (trouble[DEATHS] - 1.0).max(0.5) / burstiness;
        let seen = self.deaths / burstiness;
        let unabated = events * exposed / lasted;
        let fell = seen < unabated / 2.0 && surprise(seen, unabated, 1.0 / events) >= ENDED;
        let deployed = || scene.deploys(onset + CLOCK_SLACK, scene.now).any(|(at, _)| from - at < LONGEST_CALM);
        (fell && (long_enough || deployed())).then_some(false)
    }

    fn jobs_succeed(&self, trouble_from: Time, trouble_deaths: f64) -> bool {
        let Some((reports, false, published)) = self.scene.reports() else { return false };
        // A job that was only just published may yet die.
        let lag = if published { self.scene.time_to_die } else { Span::ZERO };
        let until = reports.last().unwrap_or_default() - lag - (self.series.last_heard - self.series.last);
        let from = (self.from + reports.interval()).max(self.scene.world.watch.regained());
        let jobs = reports.jobs.between(from, until);
        if self.restraint.other_versions || (self.restraint.throttled && jobs < THROTTLED_JOBS) {
            return false;
        }
        let tried = reports.jobs.between(trouble_from - lag, self.from - lag).max(trouble_deaths);
        // Counts from two sides never line up exactly, so no share is taken as certain.
        let failing = (trouble_deaths / tried).min(0.9);
        failing >= MOSTLY_FAILING
            && self.deaths < jobs * failing / 2.0
            && proportions_differ((failing * tried, tried), (self.deaths, jobs)) >= ENDED
    }

    fn sighted(&self, from: Time, to: Time) -> f64 {
        if self.restraint.in_hindsight { to - from } else { self.scene.world.watch.sighted(from, to) }.seconds()
    }

    /// Seconds' worth of full traffic that was seen.
    fn exposed(&self, from: Time, to: Time) -> f64 {
        let admitted = 1.0 - self.restraint.withheld.between(from, to) / (to - from).seconds().max(1e-3);
        self.sighted(from, to) * admitted.max(0.0)
    }
}
