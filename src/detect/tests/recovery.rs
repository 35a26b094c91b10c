//! When a spike or regression resolves.

use super::*;

/// Thirty jobs a second, which all fail from 100 s on and are throttled to a twentieth from 103 s.
fn throttled(until: f64, version: Option<&str>) -> History {
    let mut history = History::new();
    let letter = Death { version: Some("v2".into()), ..death("broken") };
    history.flow(0.0..100.0, 0.2, &death("usual")).deploy(99.0, "v2").stream(100.0..103.0, 30.0, &letter);
    history.throttle(103.0, 0.05, version).stream(103.0..until, 1.5, &letter);
    history
}

#[test]
fn a_throttle_is_not_mistaken_for_recovery() {
    let mut history = throttled(HOUR, None);
    assert_eq!(history.play(HOUR).1.story(), [(AlertState::Firing, Rule::Regression)]);
    history.traffic(0.0..103.0, 30.0, 1.0).traffic(103.0..HOUR, 1.5, 1.0);
    let (detector, changes) = history.play(HOUR);
    assert_eq!(changes.story(), [(AlertState::Firing, Rule::Regression)]);
    assert!(detector.firing()[0].evidence.as_ref().unwrap().failure_share > Some(0.9));
}

#[test]
fn a_paused_version_is_not_recovery_though_other_versions_succeed() {
    let mut history = throttled(104.0, Some("v2"));
    history.throttle(104.0, 0.0, Some("v2")).traffic(0.0..2.0 * HOUR, 30.0, 5.0).throttle(2.0 * HOUR, 1.0, Some("v2"));
    history.run().resolved(2.0 * HOUR..2.0 * HOUR + 60.0);
}

#[test]
fn nor_is_a_probe_of_a_version_that_nobody_publishes_just_now() {
    let mut history = throttled(104.0, Some("v2"));
    history.throttle(104.0, 0.0, Some("v2")).throttle(164.0, 0.01, Some("v2")).traffic(0.0..300.0, 200.0, 1.0);
    assert_eq!(history.play(190.0).1.story(), [(AlertState::Firing, Rule::Regression)]);
}

#[test]
fn jobs_that_succeed_again_resolve_within_seconds_even_at_a_trickle() {
    for (interval, within) in [(1.0, 18.0), (5.0, 26.0)] {
        let mut history = throttled(125.0, None);
        let changes = history.traffic(0.0..103.0, 30.0, interval).traffic(103.0..300.0, 1.5, interval).run();
        assert!(changes.resolved(125.0..125.0 + within).summary.starts_with("Jobs succeed again"), "{changes}");
    }
}

#[test]
fn a_flood_that_stops_dead_after_a_rollback_resolves_within_seconds() {
    let changes = throttled(125.0, None).deploy(125.0, "v1").run();
    assert_eq!(changes.resolved(125.0..145.0).ended_by.as_deref(), Some("v1"));
    History::new().stream(10.0..20.0, 200.0, &death("x")).deploy(20.0, "v1").run().resolved(20.0..35.0);
}

#[test]
fn without_such_a_sign_a_calm_must_last() {
    History::new().stream(10.0..11.0, 200.0, &death("x")).run().resolved(70.0..80.0);
    let mut patient = History::configured("rules.all.resolve_after = '20m'");
    patient.stream(10.0..11.0, 200.0, &death("x")).run().resolved(1210.0..1300.0);
}

#[test]
fn a_flood_that_shrinks_to_a_leak_is_still_one_alert() {
    let mut history = History::new();
    let changes = history.stream(DAY..DAY + 10.0, 200.0, &death("x")).stream(DAY..DAY + HOUR, 0.05, &death("x")).run();
    changes.one(DAY..DAY + 1.0);
    changes.resolved(DAY + HOUR..DAY + HOUR + 600.0);
}

#[test]
fn trouble_in_waves_pages_at_most_twice() {
    let mut history = History::new();
    every(200.0, DAY..DAY + HOUR).for_each(|at| _ = history.stream(at..at + 20.0, 5.0, &death("x")));
    let changes = history.run();
    assert!((1..=2).contains(&changes.pages().len()), "{changes}");
}

#[test]
fn nothing_resolves_in_the_dark() {
    for sight in [SourceStatus::Down, SourceStatus::Starting] {
        let mut history = History::configured("source_grace = '9d'");
        history.stream(10.0..20.0, 50.0, &death("x")).sight(20.0, sight).sight(DAY, SourceStatus::Up);
        history.run().resolved(DAY + 55.0..DAY + HOUR);
        history.stream(DAY + 5.0..DAY + 100.0, 50.0, &death("x"));
        history.run().one(10.0..11.0);
        history.run().resolved(DAY + 159.0..DAY + 170.0);
    }
}

#[test]
fn alerts_end_with_their_queue_or_source() {
    for fact in
        [Fact::QueueGone { queue: QUEUE.into() }, Fact::SourceStatus { sight: SourceStatus::Removed, reason: None }]
    {
        let mut history = History::configured("rules.all = { depth = 5, critical = true }");
        let changes = history.stream(10.0..20.0, 50.0, &death("x")).depth(15.0, 250).at(21.0, fact).run();
        let ends: Vec<f64> = changes.0[3..].iter().map(|alert| seconds(alert.at)).collect();
        assert_eq!((changes.pages().len(), ends), (3, vec![21.0; 3]), "{changes}");
    }
}
