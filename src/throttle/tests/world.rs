//! Producers, workers, the real detector and the controller in closed loop, on a virtual clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use crate::detect::{self, Detector};
use crate::model::{
    Alert, AlertState, Cause, Death, Deploy, Event, Fact, Globs, Name, Nature, SourceStatus, Span, Time,
};
use crate::throttle::{Change, Controller, ThrottleConfig, Transition};

pub const SOURCE: &str = "main";
pub const QUEUE: &str = "jobs";
const TICK: Span = Span::from_millis(100);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub throttle: ThrottleConfig,
    pub detect: detect::DetectConfig,
}

pub fn settings(toml: &str) -> Result<Settings, String> {
    let file = ::config::File::from_str(toml, ::config::FileFormat::Toml);
    let read = ::config::Config::builder().add_source(file).build().and_then(::config::Config::try_deserialize);
    let settings: Settings = read.map_err(|error| error.to_string())?;
    settings.throttle.validate().map(|()| settings)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reports {
    /// As BullMQ's stream gives them: at once after a death, each second for a while, and otherwise every ten.
    Finished,
    /// As the Node client sends them.
    Published,
    Never,
}

#[derive(Default)]
pub struct Stream {
    pub job_type: &'static str,
    pub version: Option<&'static str>,
    pub rate: f64,
    pub failing: f64,
    /// Above this many jobs a second, all of them fail.
    pub capacity: Option<f64>,
    pub nature: Nature,
    /// How long a failing job is retried before it dies.
    pub retries: Span,
    pub ignores_throttles: bool,
    pub admitted: u64,
    pub refused: u64,
    pub deaths: u64,
    offered: f64,
    credit: f64,
    dying: Vec<Time>,
    unreported: u64,
    last_death: Time,
}

pub struct World {
    pub now: Time,
    pub controller: Controller,
    pub streams: Vec<Stream>,
    pub changes: Vec<Change>,
    pub alerts: Vec<Alert>,
    pub sighted: bool,
    settings: Settings,
    detector: Detector,
    reports: Reports,
    random: fastrand::Rng,
    ticks: u64,
}

impl World {
    /// Job types with their jobs a second, after a minute without failures.
    pub fn new(toml: &str, reports: Reports, streams: &[(&'static str, f64)]) -> Self {
        let settings = settings(toml).unwrap();
        let stream = |&(name, rate): &(&'static str, f64)| {
            let (job_type, version) =
                name.split_once('@').map_or((name, None), |(name, version)| (name, Some(version)));
            Stream { job_type, version, rate, nature: Nature::Persistent, ..Stream::default() }
        };
        let mut world = Self {
            now: Time::from_millis(1_798_869_600_000),
            controller: Controller::new(&settings.throttle, &settings.detect, Default::default(), &[]),
            streams: streams.iter().map(stream).collect(),
            changes: Vec::new(),
            alerts: Vec::new(),
            sighted: true,
            detector: Detector::new(&settings.detect),
            random: fastrand::Rng::with_seed(7),
            ticks: 0,
            settings,
            reports,
        };
        world.see(SourceStatus::Up);
        world.record(Fact::BacklogRead { queue: QUEUE.into(), complete_since: Some(world.now - Span::from_days(1)) });
        world.run(67.0);
        world
    }

    pub fn seed(&mut self, seed: u64) {
        self.random = fastrand::Rng::with_seed(seed);
    }

    pub fn run(&mut self, seconds: f64) {
        (0..(seconds / TICK.seconds()).round() as u64).for_each(|_| self.tick());
    }

    /// Returns the seconds that it took.
    #[track_caller]
    pub fn run_until(&mut self, limit: f64, done: impl Fn(&Self) -> bool) -> f64 {
        let start = self.now;
        while !done(self) {
            assert!((self.now - start).seconds() < limit, "not within {limit} s\n{}", self.story());
            self.tick();
        }
        (self.now - start).seconds()
    }

    /// What a producer of this stream is told.
    pub fn admit(&self, stream: usize) -> f64 {
        let Stream { job_type, version, .. } = self.streams[stream];
        let is = |wanted: &Option<Name>, own: Option<&str>| wanted.is_none() || wanted.as_deref() == own;
        (self.controller.leases(self.now).iter())
            .filter(|lease| lease.queue == QUEUE && is(&lease.job_type, Some(job_type)) && is(&lease.version, version))
            .fold(1.0, |admit, lease| lease.admit.min(admit))
    }

    /// Every change but renewals.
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

    pub fn story(&self) -> String {
        let changes = self.changes.iter().filter(|change| change.transition != Transition::Renewed);
        let mut lines: Vec<_> = (changes.map(|it| format!("{} {:?} {:?}\n", it.at, it.transition, it.lease)))
            .chain(self.alerts.iter().map(|it| format!("{} {:?} {}\n", it.at, it.state, it.summary)))
            .collect();
        lines.sort();
        format!("{}it is {}", lines.concat(), self.now)
    }

    pub fn deploy(&mut self, version: &str) {
        let service = "billing".into();
        let version = version.into();
        self.record(Fact::Deploy(Deploy { service, version, queues: Globs::default(), url: None }));
    }

    pub fn see(&mut self, sight: SourceStatus) {
        self.sighted = sight == SourceStatus::Up;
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

    /// As the engine does it: from the stored JSON, and blind since it was last alive.
    pub fn restart(&mut self, away: Span) {
        let saved = serde_json::from_str(&serde_json::to_string(&self.controller.saved()).unwrap()).unwrap();
        self.controller =
            Controller::new(&self.settings.throttle, &self.settings.detect, saved, &self.detector.firing());
        self.see(SourceStatus::Starting);
        self.now += away;
        self.see(SourceStatus::Up);
        self.poll();
    }

    pub fn record(&mut self, fact: Fact) {
        let event = Event { fact, at: self.now, seen_at: self.now, source: SOURCE.into() };
        let mut alerts = Vec::new();
        self.detector.handle(&event, &mut alerts);
        self.controller.handle(&event);
        self.announce(alerts);
    }

    pub fn poll(&mut self) {
        for change in self.controller.poll(self.now) {
            change.fact().into_iter().for_each(|fact| self.record(fact));
            self.changes.push(change);
        }
    }

    fn announce(&mut self, alerts: Vec<Alert>) {
        alerts.iter().for_each(|alert| self.controller.on_alert(alert));
        self.alerts.extend(alerts);
    }

    fn tick(&mut self) {
        self.now += TICK;
        self.ticks += 1;
        let mut alerts = Vec::new();
        self.detector.advance(self.now, &mut alerts);
        self.announce(alerts);
        let deaths: Vec<Fact> = (0..self.streams.len()).flat_map(|stream| self.work(stream)).collect();
        let reports = self.report();
        if self.sighted {
            deaths.into_iter().chain(reports).for_each(|fact| self.record(fact));
        }
        self.poll();
    }

    fn work(&mut self, index: usize) -> Vec<Fact> {
        let admit = if self.streams[index].ignores_throttles { 1.0 } else { self.admit(index) };
        let stream = &mut self.streams[index];
        let now = self.now;
        let overloaded = stream.capacity.is_some_and(|capacity| stream.rate * admit > capacity);
        stream.offered += stream.rate * TICK.seconds();
        while stream.offered >= 1.0 {
            stream.offered = stream.offered - 1.0;
            stream.credit += admit;
            if stream.credit < 1.0 {
                stream.refused += 1;
                continue;
            }
            stream.credit = stream.credit - 1.0;
            stream.admitted += 1;
            let fails = overloaded || self.random.f64() < stream.failing;
            stream.dying.extend(fails.then_some(now));
            stream.unreported += u64::from(!fails || self.reports == Reports::Published);
        }
        let due = stream.dying.partition_point(|published| now - *published >= stream.retries);
        let dead: Vec<Time> = stream.dying.drain(..due).collect();
        if due > 0 {
            stream.deaths += due as u64;
            stream.last_death = now;
            stream.unreported += if self.reports == Reports::Finished { due as u64 } else { 0 };
        }
        dead.into_iter().map(|published| Fact::DeadLetter(death(stream, published))).collect()
    }

    fn report(&mut self) -> Vec<Fact> {
        let mut counts: BTreeMap<&str, (u64, Time)> = BTreeMap::new();
        for stream in &self.streams {
            let (count, last_death) = counts.entry(stream.job_type).or_default();
            *count += stream.unreported;
            *last_death = stream.last_death.max(*last_death);
        }
        let every = |ticks| self.ticks.is_multiple_of(ticks);
        counts.retain(|_, &mut (count, last_death)| match self.reports {
            _ if count == 0 => false,
            Reports::Finished => {
                last_death == self.now || every(if self.now - last_death < Span::from_mins(2) { 10 } else { 100 })
            }
            Reports::Published => every(10),
            Reports::Never => false,
        });
        self.streams.iter_mut().filter(|it| counts.contains_key(it.job_type)).for_each(|it| it.unreported = 0);
        let fact = |(job_type, (count, _)): (&str, _)| {
            let job_type = (job_type != crate::model::UNKNOWN).then(|| job_type.into());
            Fact::Throughput { queue: QUEUE.into(), job_type, count }
        };
        let now = self.now;
        let facts = counts.into_iter().map(fact);
        if self.reports == Reports::Finished {
            return facts.collect();
        }
        for fact in facts {
            let event = Event { fact, at: now, seen_at: now, source: crate::model::PUSH.into() };
            let mut alerts = Vec::new();
            self.detector.handle(&event, &mut alerts);
            self.controller.handle(&event);
            self.announce(alerts);
        }
        Vec::new()
    }
}

fn death(stream: &Stream, published: Time) -> Death {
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
    }
}
