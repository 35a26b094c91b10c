//! A simulation for the throttle's tests. Simulated producers obey the real controller, simulated workers fail some of
//! their jobs, and the real detector raises the alerts. The clock is virtual.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use crate::detect::{self, Detector};
use crate::model::{
    Alert, AlertState, Cause, Death, Deploy, Event, Fact, Globs, Name, Nature, PUSH, SourceStatus, Span, Time, UNKNOWN,
};
use crate::throttle::{Change, Controller, ThrottleConfig, Transition};

pub const SOURCE: &str = "main";
pub const QUEUE: &str = "jobs";
const TICK: Span = Span::from_millis(100);

/// The two tables of the config file that matter here.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TestConfig {
    pub throttle: ThrottleConfig,
    pub detect: detect::DetectConfig,
}

/// Reads and validates a config.
pub fn settings(toml: &str) -> Result<TestConfig, String> {
    let file = ::config::File::from_str(toml, ::config::FileFormat::Toml);
    let read = ::config::Config::builder().add_source(file).build().and_then(::config::Config::try_deserialize);
    let settings: TestConfig = read.map_err(|error| error.to_string())?;
    settings.throttle.validate().map(|()| settings)
}

/// How throughput reaches dlqd.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reporting {
    /// Jobs are counted when they finish, as on BullMQ. A report comes at once after a death, then every second for two
    /// minutes, and otherwise every ten seconds.
    Finished,
    /// Jobs are counted when they are published, and reported every second, as the clients do.
    Published,
    Never,
}

/// The jobs of one type and version. A test changes the settings, and reads the three totals.
#[derive(Default)]
pub struct JobStream {
    pub job_type: &'static str,
    pub version: Option<&'static str>,
    /// The jobs a second that the producer offers.
    pub rate: f64,
    /// The share of jobs that fail.
    pub failing: f64,
    /// Above this many jobs a second, all of them fail.
    pub capacity: Option<f64>,
    pub nature: Nature,
    /// How long a failing job is retried before it dies.
    pub retries: Span,
    pub ignores_throttles: bool,
    pub admitted: u64,
    pub held_back: u64,
    pub deaths: u64,
    /// The fraction of a job that is left over for the next tick.
    offered: f64,
    /// The fraction of a turn that the producer has earned under the throttle.
    credit: f64,
    /// When each failing job that is still being retried was published.
    dying: Vec<Time>,
    unreported: u64,
    last_death: Time,
}

pub struct TestBed {
    pub now: Time,
    pub controller: Controller,
    pub streams: Vec<JobStream>,
    pub changes: Vec<Change>,
    pub alerts: Vec<Alert>,
    pub is_observed: bool,
    settings: TestConfig,
    detector: Detector,
    reports: Reporting,
    random: fastrand::Rng,
    ticks: u64,
}

impl TestBed {
    /// Starts the streams, and runs for a minute without failures. Each stream is given as "type" or "type@version",
    /// with its jobs a second.
    pub fn new(toml: &str, reports: Reporting, streams: &[(&'static str, f64)]) -> Self {
        let settings = settings(toml).unwrap();
        let stream = |&(name, rate): &(&'static str, f64)| {
            let (job_type, version) =
                name.split_once('@').map_or((name, None), |(name, version)| (name, Some(version)));
            JobStream { job_type, version, rate, nature: Nature::Persistent, ..JobStream::default() }
        };
        let mut bed = Self {
            now: Time::from_millis(1_798_869_600_000),
            controller: Controller::new(&settings.throttle, &settings.detect, Default::default(), &[]),
            streams: streams.iter().map(stream).collect(),
            changes: Vec::new(),
            alerts: Vec::new(),
            is_observed: true,
            detector: Detector::new(&settings.detect),
            random: fastrand::Rng::with_seed(7),
            ticks: 0,
            settings,
            reports,
        };
        bed.set_source_status(SourceStatus::Up);
        bed.record(Fact::BacklogRead { queue: QUEUE.into(), complete_since: Some(bed.now - Span::from_days(1)) });
        bed.run(67.0);
        bed
    }

    pub fn seed(&mut self, seed: u64) {
        self.random = fastrand::Rng::with_seed(seed);
    }

    pub fn run(&mut self, seconds: f64) {
        for _ in 0..(seconds / TICK.seconds()).round() as u64 {
            self.tick();
        }
    }

    /// Runs until `done`, and returns the seconds that it took. It panics after `limit` seconds.
    #[track_caller]
    pub fn run_until(&mut self, limit: f64, done: impl Fn(&Self) -> bool) -> f64 {
        let start = self.now;
        while !done(self) {
            assert!((self.now - start).seconds() < limit, "not within {limit} s\n{}", self.timeline());
            self.tick();
        }
        (self.now - start).seconds()
    }

    /// The share that a producer of this stream is told to let through.
    pub fn admit(&self, stream: usize) -> f64 {
        let JobStream { job_type, version, .. } = self.streams[stream];
        let is = |wanted: &Option<Name>, own: Option<&str>| wanted.is_none() || wanted.as_deref() == own;
        (self.controller.leases(self.now).iter())
            .filter(|lease| lease.queue == QUEUE && is(&lease.job_type, Some(job_type)) && is(&lease.version, version))
            .fold(1.0, |admit, lease| lease.admit.min(admit))
    }

    /// The kind and the new share of every change that is not a renewal.
    pub fn steps(&self) -> Vec<(Transition, f64)> {
        let steps = self.changes.iter().filter(|change| change.transition != Transition::Renewed);
        steps.map(|change| (change.transition, change.lease.admit)).collect()
    }

    pub fn count(&self, transition: Transition) -> usize {
        self.changes.iter().filter(|change| change.transition == transition).count()
    }

    pub fn alert_count(&self, state: AlertState) -> usize {
        self.alerts.iter().filter(|alert| alert.state == state).count()
    }

    /// The changes and alerts in the order of time, for the message of a failed assertion.
    pub fn timeline(&self) -> String {
        let changes = self.changes.iter().filter(|change| change.transition != Transition::Renewed);
        let mut lines: Vec<_> = (changes
            .map(|change| format!("{} {:?} {:?}\n", change.at, change.transition, change.lease)))
        .chain(self.alerts.iter().map(|alert| format!("{} {:?} {}\n", alert.at, alert.state, alert.summary)))
        .collect();
        lines.sort();
        format!("{}it is {}", lines.concat(), self.now)
    }

    pub fn deploy(&mut self, version: &str) {
        let service = "billing".into();
        let version = version.into();
        self.record(Fact::Deploy(Deploy { service, version, queues: Globs::default(), url: None }));
    }

    pub fn set_source_status(&mut self, sight: SourceStatus) {
        self.is_observed = sight == SourceStatus::Up;
        self.record(Fact::SourceStatus { sight, reason: None });
    }

    pub fn set_clock(&mut self, by_millis: i64) {
        self.now = Time::from_millis(self.now.millis() + by_millis);
        self.record(Fact::ClockJumped { by_millis });
    }

    pub fn reconfigure(&mut self, toml: &str) {
        self.settings = settings(toml).unwrap();
        self.controller.reconfigure(&self.settings.throttle, &self.settings.detect);
    }

    /// Restarts as the engine does: from the stored JSON, with the source unobserved for the time that dlqd was away.
    pub fn restart(&mut self, away: Span) {
        let saved = serde_json::from_str(&serde_json::to_string(&self.controller.saved()).unwrap()).unwrap();
        self.controller =
            Controller::new(&self.settings.throttle, &self.settings.detect, saved, &self.detector.firing());
        self.set_source_status(SourceStatus::Starting);
        self.now += away;
        self.set_source_status(SourceStatus::Up);
        self.poll();
    }

    pub fn record(&mut self, fact: Fact) {
        self.record_from(SOURCE, fact);
    }

    fn record_from(&mut self, source: &str, fact: Fact) {
        let event = Event { fact, at: self.now, seen_at: self.now, source: source.into() };
        let mut alerts = Vec::new();
        self.detector.handle(&event, &mut alerts);
        self.controller.handle(&event);
        self.announce(alerts);
    }

    pub fn poll(&mut self) {
        for change in self.controller.poll(self.now) {
            if let Some(fact) = change.fact() {
                self.record(fact);
            }
            self.changes.push(change);
        }
    }

    fn announce(&mut self, alerts: Vec<Alert>) {
        for alert in &alerts {
            self.controller.on_alert(alert);
        }
        self.alerts.extend(alerts);
    }

    fn tick(&mut self) {
        self.now += TICK;
        self.ticks += 1;
        let mut alerts = Vec::new();
        self.detector.advance(self.now, &mut alerts);
        self.announce(alerts);
        let deaths: Vec<Fact> = (0..self.streams.len()).flat_map(|stream| self.work(stream)).collect();
        let mut reports = self.take_due_reports();
        if self.reports == Reporting::Published {
            for report in reports.drain(..) {
                self.record_from(PUSH, report);
            }
        }
        if self.is_observed {
            for fact in deaths.into_iter().chain(reports) {
                self.record(fact);
            }
        }
        self.poll();
    }

    /// Runs one stream's producer and workers for a tick, and returns the deaths.
    fn work(&mut self, index: usize) -> Vec<Fact> {
        let admit = if self.streams[index].ignores_throttles { 1.0 } else { self.admit(index) };
        let stream = &mut self.streams[index];
        let now = self.now;
        let overloaded = stream.capacity.is_some_and(|capacity| stream.rate * admit > capacity);
        stream.offered += stream.rate * TICK.seconds();
        while stream.offered >= 1.0 {
            stream.offered -= 1.0;
            stream.credit += admit;
            if stream.credit < 1.0 {
                stream.held_back += 1;
                continue;
            }
            stream.credit -= 1.0;
            stream.admitted += 1;
            let fails = overloaded || self.random.f64() < stream.failing;
            if fails {
                stream.dying.push(now);
            }
            stream.unreported += u64::from(!fails || self.reports == Reporting::Published);
        }
        let due = stream.dying.partition_point(|published| now - *published >= stream.retries);
        let dead: Vec<Time> = stream.dying.drain(..due).collect();
        if due > 0 {
            stream.deaths += due as u64;
            stream.last_death = now;
            if self.reports == Reporting::Finished {
                stream.unreported += due as u64;
            }
        }
        dead.into_iter().map(|published| Fact::DeadLetter(death(stream, published))).collect()
    }

    /// The throughput of each job type whose report is due in this tick.
    fn take_due_reports(&mut self) -> Vec<Fact> {
        let job_types: BTreeSet<&str> = self.streams.iter().map(|stream| stream.job_type).collect();
        let mut reports = Vec::new();
        for job_type in job_types {
            if !self.is_report_due(job_type) {
                continue;
            }
            let streams = self.streams.iter_mut().filter(|stream| stream.job_type == job_type);
            let count = streams.map(|stream| std::mem::take(&mut stream.unreported)).sum();
            if count > 0 {
                let job_type = (job_type != UNKNOWN).then(|| job_type.into());
                reports.push(Fact::Throughput { queue: QUEUE.into(), job_type, count });
            }
        }
        reports
    }

    fn is_report_due(&self, job_type: &str) -> bool {
        let streams = self.streams.iter().filter(|stream| stream.job_type == job_type);
        let last_death = streams.map(|stream| stream.last_death).max().unwrap_or_default();
        let ticks_between_reports = match self.reports {
            Reporting::Finished if last_death == self.now => 1,
            Reporting::Finished if self.now - last_death < Span::from_mins(2) => 10,
            Reporting::Finished => 100,
            Reporting::Published => 10,
            Reporting::Never => return false,
        };
        self.ticks.is_multiple_of(ticks_between_reports)
    }
}

fn death(stream: &JobStream, published: Time) -> Death {
    let id = stream.nature.as_str();
    let nature = stream.nature;
    Death {
        queue: QUEUE.into(),
        origin: None,
        job_type: stream.job_type.into(),
        cause: Arc::new(Cause {
            id: id.into(),
            title: id.into(),
            nature,
            nature_basis: None,
            class: None,
            function: None,
        }),
        id: None,
        error: id.into(),
        count: 1,
        backlog: false,
        attempts: None,
        enqueued_at: Some(published),
        first_failed_at: Some(published),
        version: stream.version.map(Name::from),
        fields: BTreeMap::new(),
        identity: None,
        sample: None,
        detail: Default::default(),
    }
}
