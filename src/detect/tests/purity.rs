//! Tests that the alerts depend only on the events, and not on ticks, restarts or jumps of the clock.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use std::collections::BTreeMap;

use super::*;
use crate::model::{Outcome, Span};

const LENGTH: f64 = 4.0 * HOUR;

/// A random scenario with every kind of event.
fn eventful(seed: u64) -> Scenario {
    let mut scenario = Scenario::seeded(seed);
    scenario.config =
        config("rules = { all = { depth = 50, oldest_age = '10m' }, b = { job_type = 'b', critical = true } }");
    scenario.random_deaths(0.0..LENGTH, 0.02, &death("usual")).traffic(0.0..LENGTH, 2.0, 30.0);
    for (index, at) in scenario.random_times(0.0..LENGTH, 1.0 / 200.0).into_iter().enumerate() {
        let pick = scenario.random.u8(..8);
        let part = scenario.random.f64();
        let queue = QUEUE.into();
        let oldest_at = Some(time(at - 700.0 * part));
        match pick {
            0 => scenario.deploy(at, &format!("v{index}")),
            1 => scenario.random_deaths(at..at + 200.0 * part, 1.0, &death(["usual", "other"][index % 2])),
            2 => scenario.random_deaths(at..at + 20.0, 3.0 * part, &death_of("b", "x")),
            3 => {
                scenario.at(at, Fact::Depth { queue, depth: Some((100.0 * part) as u64), oldest_at, expires_at: None })
            }
            4 => scenario.status(at, SourceStatus::Down).status(at + 90.0 * part, SourceStatus::Up),
            5 => scenario.throttle(at, 0.1, None).throttle(at + 100.0 * part, 1.0, None),
            6 => scenario.at(at, Fact::CauseResolved { cause: "other".into(), queues: None }),
            _ => {
                let outcome = if part < 0.6 { Outcome::Succeeded } else { Outcome::Failed };
                let replay = Fact::Replay { queue, job_type: None, id: None, outcome, replay_id: None };
                for _ in 0..20 {
                    scenario.at(at, replay.clone());
                }
                &mut scenario
            }
        };
    }
    scenario
}

/// The alerts that receivers know as firing after these changes.
/// Checks that each alert fires, is updated and resolves in that order.
fn notified(changes: &[Alert]) -> Vec<Alert> {
    let mut firing = BTreeMap::new();
    for alert in changes {
        assert_eq!(firing.remove(&alert.key()).is_none(), alert.state == AlertState::Firing, "{alert:?}");
        if alert.state != AlertState::Resolved {
            firing.insert(alert.key(), alert.clone());
        }
    }
    assert!(changes.is_sorted_by_key(|alert| alert.at));
    firing.into_values().collect()
}

#[test]
fn ticks_and_checkpoints_change_nothing() {
    for seed in 0..12 {
        let mut scenario = eventful(seed);
        let expected = scenario.play(2.0 * LENGTH).changes.0;
        assert!(expected.len() > 10 && notified(&expected).len() < 4);
        let mut random = scenario.random.fork();
        let mut now = time(-1.0);
        let mut detector = Detector::new(&scenario.config);
        let mut changes = Vec::new();
        for event in scenario.ordered() {
            while now < event.seen_at {
                now = event.seen_at.min(now + Span::from_millis(random.i64(1..9000)));
                detector.advance(now, &mut changes);
            }
            detector.handle(event, &mut changes);
            if random.u8(..50) == 0 {
                detector = Detector::from_checkpoint(&scenario.config, &detector.checkpoint()).unwrap();
            }
        }
        detector.advance(time(2.0 * LENGTH), &mut changes);
        assert_eq!(changes, expected, "seed {seed}");
    }
}

#[test]
fn a_daemon_that_restarts_gives_what_its_history_gives() {
    for seed in 0..40 {
        let mut scenario = eventful(seed);
        let stopped_at = LENGTH * (0.2 + 0.7 * scenario.random.f64());
        scenario.events.retain(|event| !(stopped_at..stopped_at + 40.0).contains(&seconds(event.seen_at)));
        let checkpoint = scenario.play(stopped_at - 300.0).detector.checkpoint();
        let mut changes = scenario.play(stopped_at).changes.0;
        scenario
            .late(stopped_at, stopped_at + 39.0, Fact::SourceStatus { sight: SourceStatus::Starting, reason: None })
            .status(stopped_at + 39.5, SourceStatus::Up);

        // When the checkpoint cannot be read, the whole history is fed instead.
        let restored =
            Detector::from_checkpoint(&scenario.config, &checkpoint[..checkpoint.len() - usize::from(seed % 4 == 0)])
                .ok();
        let fed_from = if restored.is_some() { time(stopped_at - 300.0) } else { Time::EPOCH };
        let mut detector = restored.unwrap_or_else(|| Detector::new(&scenario.config));
        let events = scenario.ordered().into_iter().filter(|event| event.seen_at > fed_from);
        let (before, after): (Vec<_>, Vec<_>) = events.partition(|event| event.seen_at <= time(stopped_at));
        for event in before {
            detector.handle(event, &mut Vec::new());
        }
        detector.adopt(&notified(&changes));
        for event in after {
            detector.handle(event, &mut changes);
        }
        detector.advance(time(2.0 * LENGTH), &mut changes);
        assert_eq!(changes, scenario.play(2.0 * LENGTH).changes.0, "seed {seed}");
    }
}

#[test]
fn alerts_that_the_history_does_not_explain_are_adopted_and_resolve_once() {
    let mut scenario = Scenario::configured("rules.all = { depth = 5, critical = true }");
    let mut changes = scenario.even_deaths(10.0..20.0, 50.0, &death("x")).depth(15.0, 250).play(20.0).changes.0;
    let mut detector = Detector::new(&scenario.config);
    detector.adopt(&notified(&changes));
    assert_eq!(detector.firing().len(), 3);
    scenario.events.clear();
    scenario
        .status(20.0, SourceStatus::Starting)
        .status(30.0, SourceStatus::Up)
        .even_deaths(30.0..90.0, 50.0, &death("x"))
        .depth(95.0, 0);
    for event in scenario.ordered() {
        detector.handle(event, &mut changes);
    }
    assert_eq!(notified(&changes).len(), 2);
    detector.advance(time(HOUR), &mut changes);
    assert!(changes.len() == 6 && notified(&changes).is_empty(), "{}", AlertChanges(changes));
}

#[test]
fn an_alert_that_fired_too_late_to_be_sent_fires_after_the_restart() {
    let mut scenario = Scenario::new();
    let mut detector = scenario.even_deaths(10.0..11.0, 200.0, &death("x")).play(11.0).detector;
    detector.adopt(&[]);
    let mut changes = Vec::new();
    detector.handle(scenario.status(11.0, SourceStatus::Starting).events.last().unwrap(), &mut changes);
    AlertChanges(changes).assert_one_fired(11.0..11.1);
}

#[test]
fn a_jump_of_the_clock_only_moves_the_stamps() {
    for by in [-3.0 * HOUR, 400.0 * DAY] {
        let mut scenario = eventful(3);
        let jump = LENGTH / 2.0 + 0.001;
        let outline = |alert: &Alert, shift: f64| (time(seconds(alert.at) + shift), alert.state, alert.summary.clone());
        let shift = |at: Time| if at >= time(jump) { by } else { 0.0 };
        let expected: Vec<_> = scenario.run().0.iter().map(|alert| outline(alert, shift(alert.at))).collect();
        scenario.at(jump, Fact::ClockJumped { by_millis: 1000 * by as i64 });
        let mut detector = Detector::new(&scenario.config);
        let mut changes = Vec::new();
        for mut event in scenario.ordered().into_iter().cloned() {
            let shift = shift(event.at);
            let was = event.at;
            let moved = |at: Time| time(seconds(at) + shift);
            if let Fact::Depth { oldest_at, .. } = &mut event.fact {
                *oldest_at = oldest_at.map(moved);
            }
            event.at = moved(was);
            event.seen_at = moved(was);
            detector.handle(&event, &mut changes);
        }
        detector.advance(time(LENGTH + DAY + by), &mut changes);
        assert_eq!(changes.iter().map(|alert| outline(alert, 0.0)).collect::<Vec<_>>(), expected);
    }
}
