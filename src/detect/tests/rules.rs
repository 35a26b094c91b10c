//! Tests of the rules other than `spike` and `regression`, and of the config.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;
use crate::detect::Shares;
use crate::model::{Outcome, Severity};

/// Adds one replay outcome a second. The given `share` of them succeed, evenly spread.
fn replays(scenario: &mut Scenario, during: Range<f64>, share: f64, job_type: Option<&str>) {
    for (index, at) in every(1.0, during).enumerate() {
        let succeeded = ((index + 1) as f64 * share + 1e-9).floor() > (index as f64 * share + 1e-9).floor();
        let outcome = if succeeded { Outcome::Succeeded } else { Outcome::Failed };
        let queue = QUEUE.into();
        let job_type = job_type.map(Into::into);
        scenario.at(at, Fact::Replay { queue, job_type, id: Some("7".into()), outcome, replay_id: None });
    }
}

#[test]
fn replay_drop_is_a_test_of_proportions() {
    for job_type in [None, Some(JOB)] {
        let mut scenario = Scenario::new();
        replays(&mut scenario, 0.0..50.0, 0.9, job_type);
        replays(&mut scenario, 50.0..53.0, 0.34, job_type);
        scenario.run().assert_none();
        replays(&mut scenario, 53.0..100.0, 0.4, job_type);
        let changes = scenario.run();
        assert_eq!(changes.assert_one_fired(60.0..100.0).job_type.as_deref(), job_type);
        changes.assert_resolved(99.0 + HOUR..101.0 + HOUR);
        replays(&mut scenario, 100.0..200.0, 0.9, job_type);
        scenario.run().assert_resolved(115.0..135.0);
    }
}

#[test]
fn a_steady_replay_success_rate_is_no_drop() {
    for share in [0.1, 0.5, 0.9] {
        let mut scenario = Scenario::new();
        for at in every(1.0, 0.0..3000.0) {
            let succeeded = f64::from(scenario.random.f64() < share);
            replays(&mut scenario, at..at + 1.0, succeeded, None);
        }
        scenario.run().assert_none();
    }
}

#[test]
fn a_critical_job_type_fires_at_its_first_death_and_once() {
    let mut scenario = Scenario::configured("rules.money = { job_type = 'char*', critical = true }");
    scenario.backlog(vec![-5.0], 0.1, &death("x")).died(0.5, &death_of("mail", "x"));
    let changes = scenario.died(1.0, &death("x")).died(600.0, &death("y")).run();
    assert_eq!((changes.assert_one_fired(1.0..1.1).rule, changes.0[0].severity), (Rule::Critical, Severity::Critical));
    changes.assert_resolved(1500.0..1502.0);
    assert!(scenario.config.is_critical(QUEUE, JOB) && !scenario.config.is_critical(QUEUE, "mail"));
}

#[test]
fn a_critical_threshold_counts_within_its_window() {
    let mut scenario =
        Scenario::configured("rules.all = { critical = true, critical_threshold = 3, critical_window = '5m' }");
    scenario.even_deaths(0.0..HOUR, 1.0 / 200.0, &death("x")).run().assert_none();
    scenario.died(1010.0, &death("x")).run().assert_one_fired(1010.0..1011.0);
}

#[test]
fn depth_fires_past_its_limit_and_does_not_flap() {
    let mut scenario = Scenario::configured("rules.all.depth = 100");
    scenario.depth(1.0, 100).depth(2.0, 101).depth(3.0, 99).depth(30.0, 102).depth(40.0, 98);
    let changes = scenario.run();
    assert_eq!(changes.assert_one_fired(2.0..2.1).summary, "Holds 101 dead letters, over the limit of 100.");
    changes.assert_resolved(100.0..111.0);
    scenario.depth(50.0, 0).run().assert_resolved(50.0..50.1);
}

#[test]
fn ages_fire_on_time_without_an_event_and_not_while_unobserved() {
    let contents = |oldest_at: f64, expires_at: f64| {
        let oldest_at = Some(time(oldest_at));
        let expires_at = Some(time(expires_at));
        Fact::Depth { queue: QUEUE.into(), depth: Some(3), oldest_at, expires_at }
    };
    let mut scenario = Scenario::configured("rules.all.oldest_age = '1h'");
    let changes = scenario.at(1.0, contents(-600.0, 9.0 * DAY)).depth(2.0 * HOUR, 0).run();
    assert_eq!(changes.assert_one_fired(3000.0..3001.0).rule, Rule::OldestAge);
    changes.assert_resolved(2.0 * HOUR..2.0 * HOUR + 1.0);
    scenario.status(100.0, SourceStatus::Starting).status(2.0 * HOUR - 1.0, SourceStatus::Up).run().assert_none();

    let mut scenario = Scenario::new();
    scenario.at(1.0, contents(-600.0, 3.0 * DAY)).at(3.0 * DAY, Fact::Expired { queue: QUEUE.into(), count: 3 });
    let changes = scenario.depth(3.0 * DAY, 0).run();
    assert_eq!(changes.assert_one_fired(2.0 * DAY..2.0 * DAY + 1.0).rule, Rule::Expiring);
    assert!(
        changes.assert_resolved(3.0 * DAY..3.0 * DAY + 1.0).summary.contains("deleted 3 dead letters"),
        "{changes}"
    );
}

#[test]
fn source_down_waits_out_its_grace_and_outlasts_a_restart() {
    Scenario::new()
        .status(10.0, SourceStatus::Down)
        .status(35.0, SourceStatus::Up)
        .status(40.0, SourceStatus::Starting)
        .run()
        .assert_none();
    let mut scenario = Scenario::new();
    scenario
        .status(10.0, SourceStatus::Down)
        .status(25.0, SourceStatus::Down)
        .status(100.0, SourceStatus::Starting)
        .status(200.0, SourceStatus::Down);
    let changes = scenario.status(310.0, SourceStatus::Up).run();
    assert!(changes.assert_one_fired(40.0..40.1).summary.contains("connection refused"));
    assert_eq!(changes.assert_resolved(310.0..310.1).summary, "Back in reach after 5m.");
}

#[test]
fn the_most_specific_rule_wins_setting_by_setting() {
    let flood =
        |toml: &str| Scenario::configured(toml).deploy(9.0, "v2").even_deaths(10.0..11.0, 200.0, &death("x")).run();
    flood("rules.all.off = ['spike', 'regression']").assert_none();
    flood("rules.all.min_deaths = 500").assert_none();
    assert_eq!(flood("rules.all.off = ['regression']").assert_one_fired(10.0..11.0).rule, Rule::Spike);
    let changes = flood(
        "rules.a = { queue = 'ord*', job_type = 'charge', off = [] }
         rules.b = { queue = 'orders', off = ['spike', 'regression'], severity = 'info' }
         rules.c = { queue = 'mail', severity = 'warning' }",
    );
    assert_eq!(changes.assert_one_fired(10.0..11.0).severity, Severity::Info);
}

#[test]
fn a_rule_that_could_do_nothing_is_refused() {
    assert_eq!(config("rules.a = { queue = 'x', depth = 5 }").check(), Ok(()));
    for toml in ["rules.a = { job_type = 'x', depth = 5 }", "rules.a.critical_threshold = 3"] {
        assert!(config(toml).check().unwrap_err().starts_with("detect.rules.a: "));
    }
}

#[test]
fn a_reload_applies_new_limits_at_once() {
    let Played { mut detector, changes: AlertChanges(mut changes) } = Scenario::new().depth(1.0, 50).play(10.0);
    for (at, toml) in [(20.0, "rules.all.depth = 10"), (30.0, "")] {
        detector.reconfigure(&config(toml));
        detector.advance(time(at), &mut changes);
    }
    let changes = AlertChanges(changes);
    changes.assert_one_fired(20.0..20.1);
    changes.assert_resolved(30.0..30.1);
}

#[test]
fn a_share_pairs_deaths_with_the_reports_that_cover_them() {
    let mut scenario = Scenario::new();
    let letter = Death { queue: "orders.dlt".into(), origin: Some(QUEUE.into()), ..death("x") };
    scenario.traffic(0.0..60.0, 10.0, 5.0).even_deaths(30.05..70.0, 8.0, &letter);
    let share = |scenario: &Scenario, from: f64| {
        let mut shares = Shares::default();
        for event in scenario.ordered() {
            shares.handle(event);
        }
        shares.since(SOURCE, QUEUE, JOB, time(from))
    };
    let found = share(&scenario, 42.0).unwrap();
    assert_eq!((found.from, found.until, found.jobs), (time(40.0), time(60.0), 200.0));
    assert!((found.failing().unwrap() - 0.8).abs() < 0.02, "{found:?}");
    assert_eq!(share(&scenario, 60.0), None);
    scenario.at(47.0, Fact::Missed { queue: QUEUE.into(), count: 9 });
    assert_eq!(share(&scenario, 42.0).unwrap().from, time(50.0));
}

#[test]
fn dead_letters_without_an_error_are_not_said_to_share_one() {
    let summary = |cause: &str| {
        let mut scenario = Scenario::new();
        let changes = scenario.even_deaths(DAY..DAY + 60.0, 2.0, &death(cause)).run();
        changes.assert_one_fired(DAY..DAY + 30.0).summary.clone()
    };
    assert!(summary("boom").contains("with a new error"));
    assert!(!summary(crate::model::NO_ERROR_TITLE).contains("error"));
}
