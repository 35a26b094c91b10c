//! Tests of which causes of one job type share an alert.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;
use crate::model::{Outcome, Severity};

const ONSET: f64 = 2.0 * DAY;

fn resolved_cause(cause: &str) -> Fact {
    Fact::CauseResolved { cause: cause.into(), queues: None }
}

#[test]
fn two_unrelated_causes_are_two_alerts_with_their_own_counts_and_ends() {
    for delay in [0.0, 3.0, 50.0] {
        let mut scenario = Scenario::new();
        scenario.even_deaths(ONSET..ONSET + 60.0, 1.0, &death("first"));
        let changes = scenario.even_deaths(ONSET + delay..ONSET + delay + 700.0, 0.5, &death("second")).run();
        assert_eq!((changes.firings().len(), changes.0.len()), (2, 4), "{changes}");
        for (cause, deaths, end) in [("first", 60, ONSET + 60.0), ("second", 350, ONSET + delay + 700.0)] {
            let own = changes.of_cause(cause);
            let resolved = own.assert_resolved(end..end + 120.0);
            assert!(resolved.summary.contains(&format!("after {deaths} dead letters")), "{changes}");
            assert_eq!(resolved.evidence.as_ref().unwrap().observed, f64::from(deaths), "{changes}");
            assert_eq!(resolved.causes, [cause]);
            assert_eq!(resolved.id, own.0[0].id);
        }
        assert_ne!(changes.0[0].key(), changes.0[1].key());
        assert_ne!(changes.0[0].id, changes.0[1].id);
    }
}

#[test]
fn a_later_firing_has_the_same_key_and_another_id() {
    let mut scenario = Scenario::new();
    scenario.even_deaths(ONSET..ONSET + 10.0, 9.0, &death("x"));
    let changes = scenario.even_deaths(ONSET + HOUR..ONSET + HOUR + 10.0, 9.0, &death("y")).run();
    let [first, second] = changes.firings()[..] else { panic!("{changes}") };
    assert!(first.key() == second.key() && first.id != second.id);
}

#[test]
fn the_errors_of_one_outage_are_one_alert() {
    let mut scenario = Scenario::new();
    scenario.even_deaths(ONSET..ONSET + 2.0, 1.0, &death("Connection terminated unexpectedly"));
    scenario.even_deaths(ONSET + 1.0..ONSET + 120.0, 2.0, &death("connect ECONNREFUSED 10.0.0.5:41234"));
    scenario.even_deaths(ONSET + 120.0..ONSET + 125.0, 4.0, &death("the database system is starting up"));
    let changes = scenario.run();
    changes.assert_one_fired(ONSET..ONSET + 10.0);
    let resolved = changes.assert_resolved(ONSET + 125.0..ONSET + 300.0);
    assert_eq!((resolved.root.as_ref().unwrap().as_str(), resolved.causes.len()), ("product:PostgreSQL", 3));
    assert!(resolved.summary.contains("after 260 dead letters"), "{changes}");
}

/// Adds ten minutes of failures that are spread over 30 errors, of which some are much more common than others.
fn scattered(scenario: &mut Scenario, onset: f64, rate: f64) {
    for at in scenario.random_times(onset..onset + 600.0, rate) {
        let error = 30f64.powf(scenario.random.f64()) as u32;
        scenario.died(at, &death(&format!("error {error}")));
    }
}

#[test]
fn many_errors_that_begin_together_are_one_alert() {
    for (seed, rate) in (0..).zip([0.1, 0.5, 2.0, 20.0]) {
        let mut scenario = Scenario::seeded(seed);
        scattered(&mut scenario, ONSET, rate);
        let changes = scenario.run();
        changes.assert_one_fired(ONSET..ONSET + 120.0);
        changes.assert_resolved(ONSET + 600.0..ONSET + HOUR);
    }
}

#[test]
fn a_scattered_problem_and_another_do_not_hide_each_other() {
    let mut scenario = Scenario::new();
    scattered(&mut scenario, ONSET, 2.0);
    let changes = scenario.even_deaths(ONSET + 300.0..ONSET + 400.0, 1.0, &death("new")).run();
    changes.of_cause("new").assert_one_fired(ONSET + 300.0..ONSET + 330.0);

    let mut scenario = Scenario::new();
    scenario.even_deaths(ONSET..ONSET + HOUR, 0.1, &death("leak"));
    for (index, at) in every(0.5, ONSET + 600.0..ONSET + 900.0).enumerate() {
        scenario.died(at, &death(&format!("error {index}")));
    }
    scenario.run().fired_after(ONSET + 600.0).assert_one_fired(ONSET + 600.0..ONSET + 640.0);
}

#[test]
fn usual_causes_that_rise_by_the_same_factor_are_one_alert() {
    let mut scenario = Scenario::new();
    for (cause, rate) in [("a", 0.02), ("b", 0.01), ("c", 0.005)] {
        scenario.random_deaths(0.0..ONSET, rate, &death(cause));
        scenario.random_deaths(ONSET..ONSET + 900.0, 30.0 * rate, &death(cause));
    }
    scenario.run().assert_one_fired(ONSET..ONSET + 60.0);
}

#[test]
fn a_resolved_cause_that_returns_is_reported_beside_a_larger_spike() {
    let mut scenario = Scenario::new();
    scenario.died(HOUR, &death("fixed")).at(2.0 * HOUR, resolved_cause("fixed"));
    scenario.even_deaths(ONSET..ONSET + 600.0, 5.0, &death("large")).died(ONSET + 10.0, &death("fixed"));
    let changes = scenario.run().of_cause("fixed");
    let alert = changes.assert_one_fired(ONSET + 10.0..ONSET + 10.1);
    assert_eq!((alert.severity, alert.returned_at), (Severity::Critical, Some(time(ONSET + 10.0))));
}

#[test]
fn a_resolved_cause_that_returns_to_its_own_open_alert_raises_the_severity() {
    let mut scenario = Scenario::new();
    scenario.even_deaths(ONSET..ONSET + 10.0, 5.0, &death("x")).at(ONSET + 15.0, resolved_cause("x"));
    let changes = scenario.died(ONSET + 20.0, &death("x")).run();
    let update = &changes.0[1];
    assert_eq!((update.state, update.severity), (AlertState::Updated, Severity::Critical), "{changes}");
    assert!(update.summary.contains("It is back 5s after it was marked as resolved."), "{changes}");
}

#[test]
fn each_new_cause_of_a_critical_job_type_is_an_update() {
    let mut scenario = Scenario::configured("rules.all = { critical = true, off = ['spike'] }");
    for (at, cause) in [(10.0, "x"), (20.0, "y"), (30.0, "x"), (40.0, "y")] {
        scenario.died(at, &death(cause));
    }
    let changes = scenario.play(50.0).changes;
    let causes: Vec<_> = changes.0.iter().map(|alert| alert.cause.as_deref().unwrap()).collect();
    assert_eq!(causes, ["x", "y"]);
}

#[test]
fn two_alerts_that_the_history_does_not_explain_are_adopted_and_resolve_apart() {
    let mut scenario = Scenario::new();
    scenario.even_deaths(10.0..20.0, 50.0, &death("x")).even_deaths(15.0..20.0, 50.0, &death("y"));
    let mut detector = Detector::new(&scenario.config);
    detector.adopt(&scenario.play(20.0).detector.firing());
    scenario.events.clear();
    scenario.status(20.0, SourceStatus::Starting).status(30.0, SourceStatus::Up);
    scenario.even_deaths(30.0..60.0, 5.0, &death("x")).even_deaths(30.0..600.0, 5.0, &death("y"));
    let mut changes = AlertChanges(Vec::new());
    for event in scenario.ordered() {
        detector.handle(event, &mut changes.0);
    }
    detector.advance(time(HOUR), &mut changes.0);
    assert_eq!(changes.0.len(), 2, "{changes}");
    changes.of_cause("x").assert_resolved(60.0..200.0);
    changes.of_cause("y").assert_resolved(600.0..800.0);
}

#[test]
fn dead_letters_that_are_announced_as_replayed_are_no_spike_and_hide_none() {
    let mut scenario = Scenario::new();
    for at in every(0.1, ONSET..ONSET + 5.0) {
        scenario.at(at, Fact::ReplayReturned { queue: QUEUE.into(), job_type: JOB.into() }).died(at, &death("x"));
    }
    scenario.run().assert_none();
    scenario.even_deaths(ONSET + 5.0..ONSET + 10.0, 10.0, &death("x")).run().assert_one_fired(ONSET..ONSET + 10.0);
}

#[test]
fn dead_letters_of_a_failed_replay_are_no_spike_and_hide_none() {
    let mut scenario = Scenario::new();
    for at in every(0.1, ONSET..ONSET + 5.0) {
        let (job_type, replay_id) = (Some(JOB.into()), Some("run".into()));
        let failed = Fact::Replay { queue: QUEUE.into(), job_type, id: None, outcome: Outcome::Failed, replay_id };
        scenario.died(at, &death("x")).at(at, failed);
    }
    scenario.run().assert_none();
    scenario.even_deaths(ONSET + 5.0..ONSET + 10.0, 10.0, &death("x")).run().assert_one_fired(ONSET..ONSET + 10.0);
}

#[test]
fn a_mark_on_some_queues_makes_no_regression_in_another() {
    let mut scenario = Scenario::new();
    scenario.at(ONSET - 10.0, Fact::CauseResolved { cause: "x".into(), queues: Some(vec![death("x").queue]) });
    scenario.died(ONSET, &Death { queue: "payroll".into(), ..death("x") });
    scenario.died(ONSET + HOUR, &death("x"));
    scenario.run().assert_one_fired(ONSET + HOUR..ONSET + HOUR + 1.0);
}
