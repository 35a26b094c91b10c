//! Helpers for the detector's tests, which play scenarios on a virtual clock.
//!
//! Times are seconds from midnight on a Monday, and rates are per second.

mod blame;
mod bounds;
mod bursts;
mod checkpoints;
mod first_start;
mod layout;
mod learning;
mod onset;
mod outages;
mod problems;
mod purity;
mod recovery;
mod roots;
mod rules;

use std::ops::Range;
use std::sync::Arc;

use super::{DetectConfig, Detector};
use crate::model::{Alert, AlertState, Cause, Death, Deploy, Event, Fact, Globs, Nature, Rule, SourceStatus, Time};

const MINUTE: f64 = 60.0;
const HOUR: f64 = 3600.0;
const DAY: f64 = 86_400.0;
const START_MILLIS: i64 = 1_799_020_800_000;
const SOURCE: &str = "main";
const QUEUE: &str = "orders";
const JOB: &str = "charge";

fn time(seconds: f64) -> Time {
    Time::from_millis(START_MILLIS + (seconds * 1000.0).round() as i64)
}

fn seconds(at: Time) -> f64 {
    (at.millis() - START_MILLIS) as f64 / 1000.0
}

fn config(toml: &str) -> DetectConfig {
    let file = ::config::File::from_str(toml, ::config::FileFormat::Toml);
    ::config::Config::builder().add_source(file).build().unwrap().try_deserialize().unwrap()
}

fn death(cause: &str) -> Death {
    let error = cause.into();
    let cause = Cause {
        id: cause.into(),
        title: cause.into(),
        nature: Nature::Unknown,
        nature_basis: None,
        class: None,
        function: None,
    };
    Death {
        queue: QUEUE.into(),
        origin: None,
        job_type: JOB.into(),
        cause: Arc::new(cause),
        id: None,
        error,
        count: 1,
        backlog: false,
        attempts: None,
        enqueued_at: None,
        first_failed_at: None,
        version: None,
        fields: Default::default(),
        identity: None,
        sample: None,
        detail: Default::default(),
    }
}

fn death_of(job_type: &str, cause: &str) -> Death {
    Death { job_type: job_type.into(), ..death(cause) }
}

/// The events of one source, and the config to play them with. Events may be added in any order.
#[derive(Clone)]
struct Scenario {
    events: Vec<Event>,
    config: DetectConfig,
    random: fastrand::Rng,
}

impl Scenario {
    /// A source that comes up at 0.
    fn new() -> Self {
        Self::seeded(1)
    }

    fn seeded(seed: u64) -> Self {
        let mut scenario =
            Self { events: Vec::new(), config: DetectConfig::default(), random: fastrand::Rng::with_seed(seed) };
        scenario.status(-0.1, SourceStatus::Starting).status(0.0, SourceStatus::Up);
        scenario
    }

    fn configured(toml: &str) -> Self {
        Self { config: config(toml), ..Self::new() }
    }

    /// Adds a fact that happens at `at` and reaches dlqd at `seen_at`.
    fn late(&mut self, at: f64, seen_at: f64, fact: Fact) -> &mut Self {
        self.events.push(Event { fact, at: time(at), seen_at: time(seen_at), source: SOURCE.into() });
        self
    }

    fn at(&mut self, at: f64, fact: Fact) -> &mut Self {
        self.late(at, at, fact)
    }

    fn status(&mut self, at: f64, status: SourceStatus) -> &mut Self {
        let reason = (status == SourceStatus::Down).then(|| "connection refused".into());
        self.at(at, Fact::SourceStatus { sight: status, reason })
    }

    fn died(&mut self, at: f64, death: &Death) -> &mut Self {
        self.at(at, Fact::DeadLetter(death.clone()))
    }

    /// Random times at this average rate.
    fn random_times(&mut self, during: Range<f64>, rate: f64) -> Vec<f64> {
        let next = |at: &f64| Some(at - (1.0 - self.random.f64()).ln() / rate);
        std::iter::successors(Some(during.start), next).skip(1).take_while(|at| *at < during.end).collect()
    }

    /// Adds dead letters at random times, at this average rate.
    fn random_deaths(&mut self, during: Range<f64>, rate: f64, death: &Death) -> &mut Self {
        for at in self.random_times(during, rate) {
            self.died(at, death);
        }
        self
    }

    /// Adds evenly spaced dead letters. The first is at the start of the range.
    fn even_deaths(&mut self, during: Range<f64>, rate: f64, death: &Death) -> &mut Self {
        for at in every(1.0 / rate, during) {
            self.died(at, death);
        }
        self
    }

    /// Adds dead letters that dlqd finds in the backlog at `seen_at`, in random order.
    fn backlog(&mut self, mut times: Vec<f64>, seen_at: f64, death: &Death) -> &mut Self {
        self.random.shuffle(&mut times);
        let fact = Fact::DeadLetter(Death { backlog: true, ..death.clone() });
        for at in times {
            self.late(at, seen_at, fact.clone());
        }
        self
    }

    fn backlog_read(&mut self, at: f64, complete_since: Option<f64>) -> &mut Self {
        self.at(at, Fact::BacklogRead { queue: QUEUE.into(), complete_since: complete_since.map(time) })
    }

    fn depth(&mut self, at: f64, depth: u64) -> &mut Self {
        self.at(at, Fact::Depth { queue: QUEUE.into(), depth: Some(depth), oldest_at: None, expires_at: None })
    }

    fn deploy(&mut self, at: f64, version: &str) -> &mut Self {
        self.at(at, deploy("shop", version, QUEUE))
    }

    /// Adds throughput of `rate` jobs a second, reported at the end of each `interval`.
    fn traffic(&mut self, during: Range<f64>, rate: f64, interval: f64) -> &mut Self {
        for (index, at) in every(interval, during).enumerate() {
            let total = |index: usize| (index as f64 * rate * interval) as u64;
            let count = total(index + 1) - total(index);
            self.at(at + interval, Fact::Throughput { queue: QUEUE.into(), job_type: Some(JOB.into()), count });
        }
        self
    }

    fn throttle(&mut self, at: f64, admit: f64, version: Option<&str>) -> &mut Self {
        let queue = QUEUE.into();
        let job_type = Some(JOB.into());
        let version = version.map(Into::into);
        self.at(at, Fact::Throttled { queue, job_type, version, admit, recovering: false, reason: String::new() })
    }

    fn ordered(&self) -> Vec<&Event> {
        let mut events: Vec<&Event> = self.events.iter().collect();
        events.sort_by_key(|event| event.seen_at);
        events
    }

    /// Gives a new detector the events up to `until`.
    fn play(&self, until: f64) -> Played {
        let mut detector = Detector::new(&self.config);
        let mut changes = Vec::new();
        let events = self.ordered().into_iter().take_while(|event| event.seen_at <= time(until));
        for event in events {
            detector.handle(event, &mut changes);
        }
        detector.advance(time(until), &mut changes);
        Played { detector, changes: AlertChanges(changes) }
    }

    /// Plays all events, and then one day without any.
    fn run(&self) -> AlertChanges {
        self.play(self.events.iter().map(|event| seconds(event.seen_at)).fold(0.0, f64::max) + DAY).changes
    }
}

/// Evenly spaced times.
fn every(step: f64, during: Range<f64>) -> impl Iterator<Item = f64> {
    (0..).map(move |index| during.start + f64::from(index) * step).take_while(move |at| *at < during.end - 1e-6)
}

fn deploy(service: &str, version: &str, queue: &str) -> Fact {
    Fact::Deploy(Deploy { service: service.into(), version: version.into(), queues: Globs::new([queue]), url: None })
}

struct Played {
    detector: Detector,
    changes: AlertChanges,
}

/// Every firing, update and resolution, in order.
struct AlertChanges(Vec<Alert>);

impl AlertChanges {
    fn firings(&self) -> Vec<&Alert> {
        self.0.iter().filter(|alert| alert.state == AlertState::Firing).collect()
    }

    /// Keeps only the alerts that fired from this time on.
    fn fired_after(mut self, from: f64) -> Self {
        self.0.retain(|alert| alert.fired_at >= time(from));
        self
    }

    /// The changes that name this cause.
    fn of_cause(&self, cause: &str) -> Self {
        Self(self.0.iter().filter(|alert| alert.cause.as_deref() == Some(cause)).cloned().collect())
    }

    #[track_caller]
    fn assert_none(&self) {
        assert!(self.0.is_empty(), "{self}");
    }

    /// Checks that exactly one alert fired, and when. Returns what it last said while firing.
    #[track_caller]
    fn assert_one_fired(&self, fired: Range<f64>) -> &Alert {
        assert!(self.firings().len() == 1 && fired.contains(&seconds(self.0[0].at)), "not one in {fired:?}:\n{self}");
        self.0.iter().rfind(|alert| alert.state != AlertState::Resolved).unwrap()
    }

    /// Checks that the last change is a resolution within this time, and returns it.
    #[track_caller]
    fn assert_resolved(&self, within: Range<f64>) -> &Alert {
        let last =
            self.0.last().filter(|last| last.state == AlertState::Resolved && within.contains(&seconds(last.at)));
        last.unwrap_or_else(|| panic!("not resolved in {within:?}:\n{self}"))
    }

    fn states_and_rules(&self) -> Vec<(AlertState, Rule)> {
        self.0.iter().map(|alert| (alert.state, alert.rule)).collect()
    }
}

impl std::fmt::Display for AlertChanges {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().take(12).try_for_each(|alert| {
            writeln!(
                out,
                "{} {:?} {:?} {:?}: {}",
                seconds(alert.at),
                alert.state,
                alert.rule,
                alert.job_type,
                alert.summary
            )
        })
    }
}
