//! The rules other than spike and regression, and the config.

use super::*;
use crate::detect::Shares;
use crate::model::{Outcome, Severity};

/// One replay a second, of which an evenly spread `share` succeed.
fn replays(history: &mut History, during: Range<f64>, share: f64, job_type: Option<&str>) {
    for (index, at) in every(1.0, during).enumerate() {
        let succeeded = ((index + 1) as f64 * share + 1e-9).floor() > (index as f64 * share + 1e-9).floor();
        let outcome = if succeeded { Outcome::Succeeded } else { Outcome::Failed };
        let queue = QUEUE.into();
        let job_type = job_type.map(Into::into);
        history.at(at, Fact::Replay { queue, job_type, id: Some("7".into()), outcome, replay_id: None });
    }
}

#[test]
fn replay_drop_is_a_test_of_proportions() {
    for job_type in [None, Some(JOB)] {
        let mut history = History::new();
        replays(&mut history, 0.0..50.0, 0.9, job_type);
        replays(&mut history, 50.0..53.0, 0.34, job_type);
        history.run().none();
        replays(&mut history, 53.0..100.0, 0.4, job_type);
        let changes = history.run();
        assert_eq!(changes.one(60.0..100.0).job_type.as_deref(), job_type);
        changes.resolved(99.0 + HOUR..101.0 + HOUR);
        replays(&mut history, 100.0..200.0, 0.9, job_type);
        history.run().resolved(115.0..135.0);
    }
}

#[test]
fn a_steady_replay_success_rate_is_no_drop() {
    for share in [0.1, 0.5, 0.9] {
        let mut history = History::new();
        for at in every(1.0, 0.0..3000.0) {
            let succeeded = f64::from(history.random.f64() < share);
            replays(&mut history, at..at + 1.0, succeeded, None);
        }
        history.run().none();
    }
}

#[test]
fn a_critical_job_type_fires_at_its_first_death_and_once() {
    let mut history = History::configured("rules.money = { job_type = 'char*', critical = true }");
    history.backlog(vec![-5.0], 0.1, &death("x")).died(0.5, &death_of("mail", "x"));
    let changes = history.died(1.0, &death("x")).died(600.0, &death("y")).run();
    assert_eq!((changes.one(1.0..1.1).rule, changes.0[0].severity), (Rule::Critical, Severity::Critical));
    changes.resolved(1500.0..1502.0);
    assert!(history.config.is_critical(QUEUE, JOB) && !history.config.is_critical(QUEUE, "mail"));
}

#[test]
fn a_critical_threshold_counts_within_its_window() {
    let mut history =
        History::configured("rules.all = { critical = true, critical_threshold = 3, critical_window = '5m' }");
    history.stream(0.0..HOUR, 1.0 / 200.0, &death("x")).run().none();
    history.died(1010.0, &death("x")).run().one(1010.0..1011.0);
}

#[test]
fn depth_fires_past_its_limit_and_does_not_flap() {
    let mut history = History::configured("rules.all.depth = 100");
    history.depth(1.0, 100).depth(2.0, 101).depth(3.0, 99).depth(30.0, 102).depth(40.0, 98);
    let changes = history.run();
    assert_eq!(changes.one(2.0..2.1).summary, "Holds 101 dead letters, over the limit of 100.");
    changes.resolved(100.0..111.0);
    history.depth(50.0, 0).run().resolved(50.0..50.1);
}

#[test]
fn ages_fire_on_time_without_an_event_and_not_in_the_dark() {
    let contents = |oldest_at: f64, expires_at: f64| {
        let oldest_at = Some(time(oldest_at));
        let expires_at = Some(time(expires_at));
        Fact::Depth { queue: QUEUE.into(), depth: Some(3), oldest_at, expires_at }
    };
    let mut history = History::configured("rules.all.oldest_age = '1h'");
    let changes = history.at(1.0, contents(-600.0, 9.0 * DAY)).depth(2.0 * HOUR, 0).run();
    assert_eq!(changes.one(3000.0..3001.0).rule, Rule::OldestAge);
    changes.resolved(2.0 * HOUR..2.0 * HOUR + 1.0);
    history.sight(100.0, SourceStatus::Starting).sight(2.0 * HOUR - 1.0, SourceStatus::Up).run().none();

    let mut history = History::new();
    history.at(1.0, contents(-600.0, 3.0 * DAY)).at(3.0 * DAY, Fact::Expired { queue: QUEUE.into(), count: 3 });
    let changes = history.depth(3.0 * DAY, 0).run();
    assert_eq!(changes.one(2.0 * DAY..2.0 * DAY + 1.0).rule, Rule::Expiring);
    assert!(changes.resolved(3.0 * DAY..3.0 * DAY + 1.0).summary.contains("deleted 3 dead letters"), "{changes}");
}

#[test]
fn source_down_waits_out_its_grace_and_outlasts_a_restart() {
    History::new()
        .sight(10.0, SourceStatus::Down)
        .sight(35.0, SourceStatus::Up)
        .sight(40.0, SourceStatus::Starting)
        .run()
        .none();
    let mut history = History::new();
    history
        .sight(10.0, SourceStatus::Down)
        .sight(25.0, SourceStatus::Down)
        .sight(100.0, SourceStatus::Starting)
        .sight(200.0, SourceStatus::Down);
    let changes = history.sight(310.0, SourceStatus::Up).run();
    assert!(changes.one(40.0..40.1).summary.contains("connection refused"));
    assert_eq!(changes.resolved(310.0..310.1).summary, "Back in reach after 5m.");
}

#[test]
fn the_most_exact_rule_wins_setting_by_setting() {
    let flood = |toml: &str| History::configured(toml).deploy(9.0, "v2").stream(10.0..11.0, 200.0, &death("x")).run();
    flood("rules.all.off = ['spike', 'regression']").none();
    flood("rules.all.min_deaths = 500").none();
    assert_eq!(flood("rules.all.off = ['regression']").one(10.0..11.0).rule, Rule::Spike);
    let changes = flood(
        "rules.a = { queue = 'ord*', job_type = 'charge', off = [] }
         rules.b = { queue = 'orders', off = ['spike', 'regression'], severity = 'info' }
         rules.c = { queue = 'mail', severity = 'warning' }",
    );
    assert_eq!(changes.one(10.0..11.0).severity, Severity::Info);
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
    let (mut detector, Changes(mut changes)) = History::new().depth(1.0, 50).play(10.0);
    for (at, toml) in [(20.0, "rules.all.depth = 10"), (30.0, "")] {
        detector.reconfigure(&config(toml));
        detector.advance(time(at), &mut changes);
    }
    let changes = Changes(changes);
    changes.one(20.0..20.1);
    changes.resolved(30.0..30.1);
}

#[test]
fn a_share_pairs_deaths_with_the_reports_that_cover_them() {
    let mut history = History::new();
    let letter = Death { queue: "orders.dlt".into(), origin: Some(QUEUE.into()), ..death("x") };
    history.traffic(0.0..60.0, 10.0, 5.0).stream(30.05..70.0, 8.0, &letter);
    let share = |history: &History, from: f64| {
        let mut shares = Shares::default();
        history.ordered().into_iter().for_each(|event| shares.handle(event));
        shares.since(SOURCE, QUEUE, JOB, time(from))
    };
    let found = share(&history, 42.0).unwrap();
    assert_eq!((found.from, found.until, found.jobs), (time(40.0), time(60.0), 200.0));
    assert!((found.failing().unwrap() - 0.8).abs() < 0.02, "{found:?}");
    assert_eq!(share(&history, 60.0), None);
    history.at(47.0, Fact::Missed { queue: QUEUE.into(), count: 9 });
    assert_eq!(share(&history, 42.0).unwrap().from, time(50.0));
}
