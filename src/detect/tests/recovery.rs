//! Tests of when a spike or regression resolves.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;

/// Thirty jobs a second, which all fail from 100 s on and are throttled to a twentieth from 103 s.
fn throttled(until: f64, version: Option<&str>) -> Scenario {
    let mut scenario = Scenario::new();
    let letter = Death { version: Some("v2".into()), ..death("broken") };
    scenario.random_deaths(0.0..100.0, 0.2, &death("usual")).deploy(99.0, "v2").even_deaths(
        100.0..103.0,
        30.0,
        &letter,
    );
    scenario.throttle(103.0, 0.05, version).even_deaths(103.0..until, 1.5, &letter);
    scenario
}

#[test]
fn a_throttle_is_not_mistaken_for_recovery() {
    let mut scenario = throttled(HOUR, None);
    assert_eq!(scenario.play(HOUR).changes.states_and_rules(), [(AlertState::Firing, Rule::Regression)]);
    scenario.traffic(0.0..103.0, 30.0, 1.0).traffic(103.0..HOUR, 1.5, 1.0);
    let Played { detector, changes } = scenario.play(HOUR);
    assert_eq!(changes.states_and_rules(), [(AlertState::Firing, Rule::Regression)]);
    assert!(detector.firing()[0].evidence.as_ref().unwrap().failure_share > Some(0.9));
}

#[test]
fn a_paused_version_is_not_recovery_though_other_versions_succeed() {
    let mut scenario = throttled(104.0, Some("v2"));
    scenario.throttle(104.0, 0.0, Some("v2")).traffic(0.0..2.0 * HOUR, 30.0, 5.0).throttle(2.0 * HOUR, 1.0, Some("v2"));
    scenario.run().assert_resolved(2.0 * HOUR..2.0 * HOUR + 60.0);
}

#[test]
fn a_probe_of_a_version_that_nobody_publishes_is_not_recovery() {
    let mut scenario = throttled(104.0, Some("v2"));
    scenario.throttle(104.0, 0.0, Some("v2")).throttle(164.0, 0.01, Some("v2")).traffic(0.0..300.0, 200.0, 1.0);
    assert_eq!(scenario.play(190.0).changes.states_and_rules(), [(AlertState::Firing, Rule::Regression)]);
}

#[test]
fn jobs_that_succeed_again_resolve_within_seconds_even_at_a_trickle() {
    for (interval, within) in [(1.0, 18.0), (5.0, 26.0)] {
        let mut scenario = throttled(125.0, None);
        let changes = scenario.traffic(0.0..103.0, 30.0, interval).traffic(103.0..300.0, 1.5, interval).run();
        assert!(changes.assert_resolved(125.0..125.0 + within).summary.starts_with("Jobs succeed again"), "{changes}");
    }
}

#[test]
fn a_flood_that_stops_at_once_after_a_rollback_resolves_within_seconds() {
    let changes = throttled(125.0, None).deploy(125.0, "v1").run();
    assert_eq!(changes.assert_resolved(125.0..145.0).ended_by.as_deref(), Some("v1"));
    Scenario::new().even_deaths(10.0..20.0, 200.0, &death("x")).deploy(20.0, "v1").run().assert_resolved(20.0..35.0);
}

#[test]
fn without_a_deploy_or_successful_jobs_the_quiet_period_must_last() {
    Scenario::new().even_deaths(10.0..11.0, 200.0, &death("x")).run().assert_resolved(70.0..80.0);
    let mut patient = Scenario::configured("rules.all.resolve_after = '20m'");
    patient.even_deaths(10.0..11.0, 200.0, &death("x")).run().assert_resolved(1210.0..1300.0);
}

#[test]
fn a_flood_that_shrinks_to_a_leak_is_still_one_alert() {
    let mut scenario = Scenario::new();
    let changes =
        scenario.even_deaths(DAY..DAY + 10.0, 200.0, &death("x")).even_deaths(DAY..DAY + HOUR, 0.05, &death("x")).run();
    changes.assert_one_fired(DAY..DAY + 1.0);
    changes.assert_resolved(DAY + HOUR..DAY + HOUR + 600.0);
}

#[test]
fn failures_in_waves_alerts_at_most_twice() {
    let mut scenario = Scenario::new();
    for at in every(200.0, DAY..DAY + HOUR) {
        scenario.even_deaths(at..at + 20.0, 5.0, &death("x"));
    }
    let changes = scenario.run();
    assert!((1..=2).contains(&changes.firings().len()), "{changes}");
}

#[test]
fn nothing_resolves_while_the_source_is_unobserved() {
    for sight in [SourceStatus::Down, SourceStatus::Starting] {
        let mut scenario = Scenario::configured("source_grace = '9d'");
        scenario.even_deaths(10.0..20.0, 50.0, &death("x")).status(20.0, sight).status(DAY, SourceStatus::Up);
        scenario.run().assert_resolved(DAY + 55.0..DAY + HOUR);
        scenario.even_deaths(DAY + 5.0..DAY + 100.0, 50.0, &death("x"));
        scenario.run().assert_one_fired(10.0..11.0);
        scenario.run().assert_resolved(DAY + 159.0..DAY + 170.0);
    }
}

#[test]
fn alerts_end_with_their_queue_or_source() {
    for fact in
        [Fact::QueueGone { queue: QUEUE.into() }, Fact::SourceStatus { sight: SourceStatus::Removed, reason: None }]
    {
        let mut scenario = Scenario::configured("rules.all = { depth = 5, critical = true }");
        let changes = scenario.even_deaths(10.0..20.0, 50.0, &death("x")).depth(15.0, 250).at(21.0, fact).run();
        let ends: Vec<f64> = changes.0[3..].iter().map(|alert| seconds(alert.at)).collect();
        assert_eq!((changes.firings().len(), ends), (3, vec![21.0; 3]), "{changes}");
    }
}
