//! What survives a crash, a jump of the clock, retention and a damaged ledger.

use super::*;
use crate::ledger::OpenError;

#[test]
fn counts_and_their_cursor_survive_a_crash_together() {
    let mut test = TestEngine::new(|_| {});
    test.fail(5, "charge", "no currency");
    test.pass(Span::from_secs(1));
    test.fail(3, "charge", "no currency");
    test.crash();
    let queue = test.queue();
    assert_eq!((queue.dead_letters, queue.last_hour, queue.repeat_cause_ratio), (5, 5, Some(0.8)));
    assert_eq!(test.engine().cursors_of(&"main".into())["cursor"], "5");
    test.deaths = 3;
    test.fail(4, "charge", "no currency");
    assert_eq!(test.queue().dead_letters, 7, "the fourth and fifth were counted before the crash");
}

#[test]
fn an_alert_outlives_crashes_and_an_unobserved_source_and_resolves_once() {
    let mut test = TestEngine::new(|_| {});
    test.pass(Span::from_mins(30));
    test.flood(20);
    test.crash();
    test.flood(20);
    assert_eq!(test.alert_states(), [AlertState::Firing]);
    assert!(!test.engine().outbox.waiting("hook", 9).is_empty());

    test.engine = None;
    test.now += Span::from_hours(3);
    test.crash();
    assert_eq!(test.alert_states(), [AlertState::Firing], "unobserved time is not quiet time");
    for _ in 0..60 {
        test.pass(Span::from_mins(1));
    }
    test.crash();
    assert_eq!(test.alert_states(), [AlertState::Firing, AlertState::Resolved]);
}

#[test]
fn a_clock_set_either_way_neither_pages_nor_stops_detection_nor_purges() {
    for by_millis in [Span::from_days(365).millis(), -Span::from_hours(5).millis(), -Span::from_days(365).millis()] {
        let mut test = TestEngine::new(|_| {});
        test.fail(1, "ship", "no address");
        test.pass(Span::from_mins(30));
        test.now = Time::from_millis(test.now.millis() + by_millis);
        let now = test.now;
        test.engine().advance(now, Some(by_millis));
        for _ in 0..10 {
            test.pass(Span::from_mins(1));
        }
        assert_eq!(test.alert_states(), [], "{by_millis}");
        test.flood(10);
        assert_eq!(test.alert_states(), [AlertState::Firing], "{by_millis}");
        test.crash();
        assert_eq!(test.journal().iter().filter(|event| matches!(event.fact, Fact::DeadLetter(_))).count(), 301);
    }
}

#[test]
fn retention_keeps_the_ledger_under_its_limit_and_the_totals_whole() {
    let mut test = TestEngine::new(|config| config.ledger.max_size_mib = 16);
    let fact = test.fact("charge", &"the gateway is broken ".repeat(20));
    for round in 0..100 {
        let death = |number| {
            let Fact::DeadLetter(death) = fact.clone() else { unreachable!() };
            (
                test.now,
                Fact::DeadLetter(crate::model::Death { identity: Some(Identity(number)), sample: None, ..death }),
            )
        };
        let facts = (round * 1000..(round + 1) * 1000).map(death).collect();
        test.engine().ingest(&"main".into(), Batch { facts, ..Batch::default() });
        test.pass(Span::from_secs(1));
        let size: u64 =
            std::fs::read_dir(&test.folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(size < 16 << 20, "{size}");
    }
    test.crash();
    assert_eq!(test.queue().dead_letters, 100_000);
    assert!(
        (1000..50_000).contains(&test.journal().len()) && test.engine().ledger.read().horizon().unwrap() > Time::EPOCH
    );

    test.pass(Span::from_days(31));
    test.pass(Span::from_hours(1));
    assert!(test.journal().len() < 10 && test.queue().dead_letters == 100_000);
}

#[test]
fn a_pushed_job_without_a_time_counts_again_after_ten_minutes() {
    let mut test = TestEngine::new(|_| {});
    let fact = test.fact("charge", "no currency");
    let accepted = [0, 9, 2].map(|minutes| {
        test.pass(Span::from_mins(minutes));
        test.crash();
        let receipt = test.engine().push(vec![Pushed { at: None, fact: fact.clone() }], None);
        test.engine().commit();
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
    type Damage<'a> = &'a dyn Fn(&std::path::Path);
    let cases: [(Damage<'_>, &str); 5] = [
        (&sql("PRAGMA user_version = 99"), "newer dlqd"),
        (&sql("PRAGMA application_id = 1"), "another program"),
        (&sql("UPDATE records SET body = '{'"), "restore a backup"),
        (&garble, "restore a backup"),
        (&|path| std::fs::write(path, "not a database, though long enough").unwrap(), "restore a backup"),
    ];
    for (damage, advice) in cases {
        let mut test = TestEngine::new(|_| {});
        assert!(matches!(Engine::open(test.config.clone(), test.now), Err(OpenError::InUse(_))));
        test.engine = None;
        let path = test.folder.path().join("ledger.sqlite");
        damage(&path);
        let before = std::fs::read(&path).unwrap();
        let error = Engine::open(test.config.clone(), test.now).err().unwrap().to_string();
        assert!(error.contains(advice) && std::fs::read(&path).unwrap() == before, "{error}");
    }
}
