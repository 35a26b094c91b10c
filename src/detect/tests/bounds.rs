//! Tests that memory and the number of alerts stay bounded: under floods of distinct names, in a shared outage,
//! over long idle times and with extreme values.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;

const DISTINCT: usize = 100_000;

/// Plays distinct deaths at 200 a second from 10 s on. Returns the changes and the size of the state.
fn storm(letter: impl Fn(String) -> Death) -> (AlertChanges, usize) {
    let Played { mut detector, changes: AlertChanges(mut changes) } = Scenario::new().play(10.0);
    for index in 0..DISTINCT {
        let fact = Fact::DeadLetter(letter(format!("name {index}")));
        let at = time(10.0 + index as f64 / 200.0);
        detector.handle(&Event { fact, at, seen_at: at, source: SOURCE.into() }, &mut changes);
    }
    let size = detector.checkpoint().len();
    detector.advance(time(DAY), &mut changes);
    (AlertChanges(changes), size)
}

#[test]
fn a_flood_of_all_different_errors_alerts_once() {
    let (changes, size) = storm(|name| death(&name));
    assert_eq!(changes.assert_one_fired(10.0..10.3).cause, None);
    assert!(changes.0.len() == 2 && size < 20_000, "{size} {changes}");
}

#[test]
fn a_flood_of_all_different_job_types_alerts_once() {
    let (changes, size) = storm(|name| death_of(&name, "x"));
    assert_eq!(changes.assert_one_fired(10.0..11.0).job_type.as_deref(), Some("other"));
    assert!(changes.0.len() == 2 && size < 500_000, "{size} {changes}");
}

#[test]
fn a_flood_over_all_different_queues_alerts_once() {
    let (changes, size) = storm(|name| Death { queue: name.into(), ..death("x") });
    assert_eq!(changes.assert_one_fired(10.0..60.0).queue.as_deref(), Some("other"));
    assert!(size < 5_000_000, "{size}");
}

#[test]
fn a_shared_outage_alerts_each_job_type_once_and_blames_nobody() {
    let mut scenario = Scenario::new();
    for index in 0..50 {
        let job_type = format!("job {index}");
        scenario.random_deaths(0.0..3.0 * HOUR, 0.002, &death_of(&job_type, "usual"));
        scenario.random_deaths(2.0 * HOUR..2.1 * HOUR, 0.3, &death_of(&job_type, "database down"));
    }
    let changes = scenario.at(2.0 * HOUR - 60.0, deploy("mail", "v2", "mail")).run();
    let firings = changes.firings();
    assert_eq!((firings.len(), changes.0.len()), (50, 100), "{changes}");
    assert!(
        firings.iter().all(|alert| alert.rule == Rule::Spike && alert.cause_title.as_deref() == Some("database down"))
    );
}

#[test]
fn years_pass_at_once_whatever_is_firing() {
    let mut scenario = Scenario::configured("rules.all = { oldest_age = '1s', critical = true }");
    let contents = Fact::Depth { queue: QUEUE.into(), depth: Some(1), oldest_at: Some(time(0.0)), expires_at: None };
    scenario.at(1.0, contents).even_deaths(10.0..11.0, 200.0, &death("x")).throttle(11.0, 0.0, None);
    let rules: Vec<Rule> =
        scenario.play(5000.0 * 365.0 * DAY).detector.firing().iter().map(|alert| alert.rule).collect();
    assert_eq!(rules, [Rule::Spike, Rule::OldestAge]);
}

#[test]
fn extreme_counts_and_times_do_not_panic() {
    let mut scenario = Scenario::configured("rules.all = { critical = true, depth = 0, oldest_age = '0s' }");
    for at in [-2e9, 1.0, 20.0, 2.5e11, 3e11] {
        scenario.died(at, &Death { count: u32::MAX, ..death("x") }).died(at, &Death { count: 0, ..death("y") });
        scenario.died(at, &Death { count: u32::MAX, ..death("x") }).deploy(at, "v").depth(at, u64::MAX);
        scenario.at(at, Fact::Throughput { queue: QUEUE.into(), job_type: None, count: u64::MAX });
        scenario.throttle(at, f64::NAN, None).backlog_read(at, Some(3e11));
    }
    scenario.at(30.0, Fact::ClockJumped { by_millis: i64::MIN }).at(31.0, Fact::ClockJumped { by_millis: i64::MAX });
    let changes = scenario.run();
    assert!(changes.firings().iter().any(|alert| alert.rule == Rule::Depth), "{changes}");
    assert!(
        changes.0.iter().all(|alert| !alert.summary.contains("NaN") && !alert.summary.contains("inf")),
        "{changes}"
    );
}
