use std::collections::BTreeMap;
use std::sync::Arc;

use tempfile::TempDir;

use super::*;
use crate::alerts::{ReceiverConfig, ReceiverKind};
use crate::causes::Classifier;
use crate::intake::{DeadLetter, Intake, Line};
use crate::ledger::{History, OpenError};
use crate::measures::QueueView;
use crate::model::{Alert, AlertState, Event, Fact, Failure, Identity, OTHER, QueueState, Span};
use crate::sources::Batch;

/// An engine on a virtual clock.
struct Bench {
    engine: Option<Engine>,
    config: Arc<Config>,
    intake: Intake,
    now: Time,
    deaths: u64,
    folder: TempDir,
}

impl Bench {
    fn new(adjust: impl FnOnce(&mut Config)) -> Self {
        let folder = TempDir::new().unwrap();
        let mut config = Config::default();
        config.ledger.data_dir = folder.path().into();
        config.receivers.insert("hook".into(), ReceiverConfig::new(ReceiverKind::Webhook, "http://127.0.0.1"));
        adjust(&mut config);
        let intake = Intake::new(Classifier::new(&config.causes).unwrap());
        let mut bench = Self {
            engine: None,
            config: Arc::new(config),
            intake,
            now: Time::from_millis(1_800_000_000_000),
            deaths: 0,
            folder,
        };
        bench.crash();
        bench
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

    fn pass(&mut self, span: Span) {
        self.now += span;
        let now = self.now;
        self.engine().advance(now, None);
        self.engine().commit();
        while self.engine().has_maintenance_left() {
            self.engine().commit();
        }
    }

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

    /// Does not commit.
    fn fail(&mut self, count: usize, job_type: &str, error: &str) {
        let facts = (0..count).map(|_| (self.now, self.fact(job_type, error))).collect();
        let saves = vec![("cursor".into(), Some(self.deaths.to_string()))];
        self.engine().ingest(&"main".into(), Batch { facts, saves, ..Batch::default() });
    }

    fn flood(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.fail(30, "charge", "no currency");
            self.pass(Span::from_secs(1));
        }
    }

    fn queue(&mut self) -> QueueView {
        self.engine().status().queues.remove(0)
    }

    fn alert_states(&mut self) -> Vec<AlertState> {
        let alerts: Vec<Alert> = self.engine().ledger.read().history(History::Alert, None, Time::EPOCH, 100).unwrap();
        alerts.iter().rev().map(|alert| alert.state).filter(|state| *state != AlertState::Updated).collect()
    }

    fn journal(&mut self) -> Vec<Event> {
        let mut seq = 0;
        let ledger = self.engine().ledger.read();
        std::iter::from_fn(|| Some(ledger.events(&mut seq, i64::MAX).unwrap()).filter(|events| !events.is_empty()))
            .flatten()
            .collect()
    }
}

fn word(number: usize) -> String {
    number.to_string().bytes().map(|digit| char::from(digit + 49)).collect()
}

#[test]
fn counts_and_their_cursor_survive_a_crash_together() {
    let mut bench = Bench::new(|_| {});
    bench.fail(5, "charge", "no currency");
    bench.pass(Span::from_secs(1));
    bench.fail(3, "charge", "no currency");
    bench.crash();
    let queue = bench.queue();
    assert_eq!((queue.dead_letters, queue.last_hour, queue.repeat_cause_ratio), (5, 5, Some(0.8)));
    assert_eq!(bench.engine().sources["main"].cursors["cursor"], "5");
    bench.deaths = 3;
    bench.fail(4, "charge", "no currency");
    assert_eq!(bench.queue().dead_letters, 7, "the fourth and fifth were counted before the crash");
}

#[test]
fn an_alert_outlives_crashes_and_a_dark_source_and_resolves_once() {
    let mut bench = Bench::new(|_| {});
    bench.pass(Span::from_mins(30));
    bench.flood(20);
    bench.crash();
    bench.flood(20);
    assert_eq!(
        (bench.alert_states(), bench.engine().outbox.waiting("hook", 9).is_empty()),
        (vec![AlertState::Firing], false)
    );

    bench.engine = None;
    bench.now += Span::from_hours(3);
    bench.crash();
    assert_eq!(bench.alert_states(), [AlertState::Firing], "blind time is not quiet time");
    (0..60).for_each(|_| bench.pass(Span::from_mins(1)));
    bench.crash();
    assert_eq!(bench.alert_states(), [AlertState::Firing, AlertState::Resolved]);
}

#[test]
fn a_clock_set_either_way_neither_pages_nor_blinds_nor_purges() {
    for by_millis in [Span::from_days(365).millis(), -Span::from_hours(5).millis(), -Span::from_days(365).millis()] {
        let mut bench = Bench::new(|_| {});
        bench.fail(1, "ship", "no address");
        bench.pass(Span::from_mins(30));
        bench.now = Time::from_millis(bench.now.millis() + by_millis);
        let now = bench.now;
        bench.engine().advance(now, Some(by_millis));
        (0..10).for_each(|_| bench.pass(Span::from_mins(1)));
        assert_eq!(bench.alert_states(), [], "{by_millis}");
        bench.flood(10);
        assert_eq!(bench.alert_states(), [AlertState::Firing], "{by_millis}");
        bench.crash();
        assert_eq!(bench.journal().iter().filter(|event| matches!(event.fact, Fact::DeadLetter(_))).count(), 301);
    }
}

#[test]
fn labels_are_capped_and_totals_stay_exact() {
    let mut bench = Bench::new(|config| (config.metrics.max_job_types, config.metrics.max_causes) = (10, 20));
    for number in 0..3000 {
        bench.fail(1, &word(number), &format!("{} is broken", word(number)));
    }
    let series = |bench: &mut Bench| bench.engine().totals.find("main", "jobs").unwrap().series().count();
    assert_eq!((bench.queue().dead_letters, bench.queue().job_types.len(), series(&mut bench)), (3000, 11, 21));

    bench.pass(Span::from_hours(2));
    bench.fail(2, "charge", "no currency");
    bench.pass(Span::from_secs(1));
    bench.crash();
    let counts: BTreeMap<_, _> =
        bench.queue().job_types.into_iter().map(|job| (job.job_type, job.dead_letters)).collect();
    assert_eq!((counts["charge"], counts[OTHER], counts.values().sum()), (2, 2991, 3002), "an idle label makes room");
    assert_eq!(bench.engine().causes(&CauseFilter::default())[0].title, "no currency");
}

#[test]
fn retention_keeps_the_ledger_under_its_limit_and_the_totals_whole() {
    let mut bench = Bench::new(|config| config.ledger.max_size_mib = 16);
    let fact = bench.fact("charge", &"the gateway is broken ".repeat(20));
    for round in 0..100 {
        let death = |number| {
            let Fact::DeadLetter(death) = fact.clone() else { unreachable!() };
            (
                bench.now,
                Fact::DeadLetter(crate::model::Death { identity: Some(Identity(number)), sample: None, ..death }),
            )
        };
        let facts = (round * 1000..(round + 1) * 1000).map(death).collect();
        bench.engine().ingest(&"main".into(), Batch { facts, ..Batch::default() });
        bench.pass(Span::from_secs(1));
        let size: u64 =
            std::fs::read_dir(&bench.folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(size < 16 << 20, "{size}");
    }
    bench.crash();
    assert_eq!(bench.queue().dead_letters, 100_000);
    assert!(
        (1000..50_000).contains(&bench.journal().len())
            && bench.engine().ledger.read().horizon().unwrap() > Time::EPOCH
    );

    bench.pass(Span::from_days(31));
    bench.pass(Span::from_hours(1));
    assert!(bench.journal().len() < 10 && bench.queue().dead_letters == 100_000);
}

#[test]
fn a_pushed_job_without_a_time_counts_again_after_ten_minutes() {
    let mut bench = Bench::new(|_| {});
    let fact = bench.fact("charge", "no currency");
    let accepted = [0, 9, 2].map(|minutes| {
        bench.pass(Span::from_mins(minutes));
        bench.crash();
        let receipt = bench.engine().push(vec![Pushed { at: None, fact: fact.clone() }], None);
        bench.engine().commit();
        receipt.accepted
    });
    assert_eq!(accepted, [1, 0, 1]);
}

#[test]
fn a_newer_damaged_or_foreign_ledger_is_refused_and_left_as_it_is() {
    let sql = |statement| {
        move |path: &std::path::Path| rusqlite::Connection::open(path).unwrap().execute_batch(statement).unwrap()
    };
    let garble = |path: &std::path::Path| {
        let mut bytes = std::fs::read(path).unwrap();
        bytes[4096..].fill(0x55);
        std::fs::write(path, bytes).unwrap();
    };
    type Spoil<'a> = &'a dyn Fn(&std::path::Path);
    let spoilers: [(Spoil<'_>, &str); 5] = [
        (&sql("PRAGMA user_version = 99"), "newer dlqd"),
        (&sql("PRAGMA application_id = 1"), "another program"),
        (&sql("UPDATE records SET body = '{'"), "restore a backup"),
        (&garble, "restore a backup"),
        (&|path| std::fs::write(path, "not a database, though long enough").unwrap(), "restore a backup"),
    ];
    for (spoil, advice) in spoilers {
        let mut bench = Bench::new(|_| {});
        assert!(matches!(Engine::open(bench.config.clone(), bench.now), Err(OpenError::InUse(_))));
        bench.engine = None;
        let path = bench.folder.path().join("ledger.sqlite");
        spoil(&path);
        let before = std::fs::read(&path).unwrap();
        let error = Engine::open(bench.config.clone(), bench.now).err().unwrap().to_string();
        assert!(error.contains(advice) && std::fs::read(&path).unwrap() == before, "{error}");
    }
}

/// A valid event with some fields swapped for extreme values, and now and then a byte.
fn mutated_line(random: &mut fastrand::Rng) -> Vec<u8> {
    let numbers = ["0", "1", "4294967295", "18446744073709551615", "1799999990", "1800000100000", "253402300799999"];
    let texts =
        [r#""""#, r#""other""#, r#""*""#, r#""\u0000\n\"\\""#, r#""\udc00결제""#, r#""a""#, "-1e999", "null", "[{}]"];
    let kind = random.choice(["dead_letter", "dead_letter", "dead_letter", "deploy", "replay", "throughput"]).unwrap();
    let mut line = format!(r#"{{"type":"{kind}","outcome":"{}""#, random.choice(["failed", "succeeded"]).unwrap());
    for name in ["queue", "job_type", "id", "error", "error_class", "stack", "service", "version"] {
        line += &format!(r#","{name}":{}"#, if random.u8(..8) == 0 { random.choice(texts).unwrap() } else { r#""q""# });
    }
    for name in ["at", "count", "attempts", "enqueued_at", "first_failed_at"] {
        line += &format!(r#","{name}":{}"#, if random.u8(..3) == 0 { random.choice(numbers).unwrap() } else { "null" });
    }
    let mut bytes = (line + "}").into_bytes();
    if random.u8(..10) == 0 {
        let index = random.usize(..bytes.len());
        bytes[index] = random.u8(..);
    }
    bytes
}

#[test]
fn extreme_events_are_refused_or_counted_and_always_load_again() {
    for seed in 0..4 {
        let mut bench = Bench::new(|_| {});
        let mut random = fastrand::Rng::with_seed(seed);
        let mut deaths = 0;
        for _ in 0..60 {
            let mut events = Vec::new();
            for bytes in std::iter::repeat_with(|| mutated_line(&mut random)).take(100) {
                let Ok(Some(line)) = Line::parse(&bytes) else { continue };
                let fact = line.fact(&mut bench.intake, line.at.unwrap_or(bench.now).min(bench.now));
                deaths += u64::from(matches!(fact, Ok(Fact::DeadLetter(_))));
                events.extend(fact.map(|fact| Pushed { at: line.at, fact }));
            }
            bench.engine().push(events, None);
            bench.pass(Span::from_millis(1 << random.u32(..24)));
        }
        bench.crash();
        assert_eq!(bench.engine().status().queues.iter().map(|queue| queue.dead_letters).sum::<u64>(), deaths);
        assert!(deaths > 1000);
        for event in bench.journal() {
            let json = serde_json::to_vec(&event).unwrap();
            let again = Line::parse(&json).and_then(|line| line.unwrap().event(&mut bench.intake));
            assert_eq!(again.map(|again| (again.at, again.seen_at)).ok(), Some((event.at, event.seen_at)), "{event:?}");
        }
    }
}
