//! Tests of the engine on a virtual clock, with a real ledger. This file has their fixture.

mod caps;
mod causes;
mod digest;
mod extreme_events;
mod names;
mod policies;
mod restarts;
mod unknowns;

use std::collections::BTreeMap;
use std::sync::Arc;

use tempfile::TempDir;

use super::*;
use crate::alerts::{ReceiverConfig, ReceiverKind};
use crate::causes::Classifier;
use crate::intake::{DeadLetter, Intake};
use crate::ledger::History;
use crate::measures::{CauseView, Overall, QueueView};
use crate::model::{Alert, AlertState, Event, Fact, Failure, Identity, QueueState, SourceStatus, Span};
use crate::sources::Batch;

/// An engine with one source, `main`, which has one queue, `jobs`.
struct TestEngine {
    /// `None` while dlqd is not running.
    engine: Option<Engine>,
    config: Arc<Config>,
    intake: Intake,
    now: Time,
    /// The number of deaths so far. It is also the id of the latest one.
    deaths: u64,
    folder: TempDir,
}

impl TestEngine {
    /// Starts an engine on an empty ledger. `adjust` changes the default config.
    fn new(adjust: impl FnOnce(&mut Config)) -> Self {
        let folder = TempDir::new().unwrap();
        let mut config = Config::default();
        config.ledger.data_dir = folder.path().into();
        config.receivers.insert("hook".into(), ReceiverConfig::new(ReceiverKind::Webhook, "http://127.0.0.1"));
        adjust(&mut config);
        let intake = Intake::new(Classifier::new(&config.causes).unwrap());
        let mut test = Self {
            engine: None,
            config: Arc::new(config),
            intake,
            now: Time::from_millis(1_800_000_000_000),
            deaths: 0,
            folder,
        };
        test.crash();
        test
    }

    fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().unwrap()
    }

    /// Loses whatever was not committed, and starts again.
    fn crash(&mut self) {
        self.engine = None;
        let mut engine = Engine::open(self.config.clone(), self.now).unwrap();
        engine.configure(self.config.clone(), &BTreeMap::from([("main".into(), "test")]), "1").unwrap();
        engine.set_source_status(&"main".into(), SourceStatus::Up, None);
        let queues = vec![QueueState { queue: "jobs".into(), depth: Some(0), ..QueueState::default() }];
        engine.ingest(&"main".into(), Batch { queues, ..Batch::default() });
        engine.commit();
        self.engine = Some(engine);
    }

    /// Lets time pass, and commits.
    fn pass(&mut self, span: Span) {
        self.now += span;
        let now = self.now;
        self.engine().advance(now, None);
        self.engine().commit();
        while self.engine().has_maintenance_left() {
            self.engine().commit();
        }
    }

    /// A new death, which the engine has not seen yet.
    fn fact(&mut self, job_type: &str, error: &str) -> Fact {
        self.deaths += 1;
        let id = self.deaths.to_string();
        let failure = Failure { message: Some(error), ..Failure::default() };
        let identity = Some(Identity(self.deaths));
        let job_type = Some(job_type);
        let letter = DeadLetter {
            queue: "jobs",
            at: self.now,
            id: Some(&id),
            identity,
            job_type,
            failure,
            ..DeadLetter::default()
        };
        Fact::DeadLetter(self.intake.death(&letter))
    }

    /// Reports deaths and a cursor, without committing.
    fn fail(&mut self, count: usize, job_type: &str, error: &str) {
        let facts = (0..count).map(|_| (self.now, self.fact(job_type, error))).collect();
        let saves = vec![("cursor".into(), Some(self.deaths.to_string()))];
        self.engine().ingest(&"main".into(), Batch { facts, saves, ..Batch::default() });
    }

    /// Reports 30 deaths a second.
    fn flood(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.fail(30, "charge", "no currency");
            self.pass(Span::from_secs(1));
        }
    }

    fn report(&mut self, state: QueueState) {
        self.engine().ingest(&"main".into(), Batch { queues: vec![state], ..Batch::default() });
    }

    fn set_status(&mut self, status: SourceStatus) {
        self.engine().set_source_status(&"main".into(), status, None);
    }

    /// The value of each series of a metric whose line in `/metrics` contains `labels`.
    fn metric(&mut self, name: &str, labels: &str) -> Vec<f64> {
        let text = crate::metrics::encode(&crate::metrics::gather(self.engine())).unwrap();
        let lines = text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(labels));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
    }

    fn queues(&mut self) -> Vec<QueueView> {
        let engine = self.engine();
        QueueView::list(engine.totals.queues(engine.now), engine.now)
    }

    fn overall(&mut self) -> Overall {
        Status::totals_of(&self.queues(), &self.engine().sources())
    }

    fn causes(&mut self, filter: &CauseFilter) -> Vec<CauseView> {
        let engine = self.engine();
        engine.causes(engine.totals.queues(engine.now), filter)
    }

    /// The busiest queue.
    fn queue(&mut self) -> QueueView {
        self.queues().remove(0)
    }

    /// Each firing and resolution in the history, oldest first.
    fn alert_states(&mut self) -> Vec<AlertState> {
        let alerts: Vec<Alert> = self.engine().ledger.read().history(History::Alert, None, Time::EPOCH, 100).unwrap();
        alerts.iter().rev().map(|alert| alert.state).filter(|state| *state != AlertState::Updated).collect()
    }

    /// Every event that the ledger still holds.
    fn journal(&mut self) -> Vec<Event> {
        let mut position = 0;
        let mut events = Vec::new();
        loop {
            let page = self.engine().ledger.read().events(&mut position, i64::MAX).unwrap();
            if page.is_empty() {
                return events;
            }
            events.extend(page);
        }
    }
}

/// A different word for each number. It has no digits, which grouping would drop.
fn word(number: usize) -> String {
    number.to_string().bytes().map(|digit| char::from(digit + 49)).collect()
}
