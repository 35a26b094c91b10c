//! Storms of distinct names, shared outages and long idle times.

use super::*;

const DISTINCT: usize = 100_000;

/// Plays distinct deaths at 200 a second from 10 s on. Returns the changes and the size of the state.
fn storm(letter: impl Fn(String) -> Death) -> (Changes, usize) {
    let (mut detector, Changes(mut changes)) = History::new().play(10.0);
    for index in 0..DISTINCT {
        let fact = Fact::DeadLetter(letter(format!("name {index}")));
        let at = time(10.0 + index as f64 / 200.0);
        detector.handle(&Event { fact, at, seen_at: at, source: SOURCE.into() }, &mut changes);
    }
    let size = detector.checkpoint().len();
    detector.advance(time(DAY), &mut changes);
    (Changes(changes), size)
}

#[test]
fn a_flood_of_all_different_errors_pages_once() {
    let (changes, size) = storm(|name| death(&name));
    assert_eq!(changes.one(10.0..10.3).cause, None);
    assert!(changes.0.len() == 2 && size < 20_000, "{size} {changes}");
}

#[test]
fn a_flood_of_all_different_job_types_pages_once() {
    let (changes, size) = storm(|name| death_of(&name, "x"));
    assert_eq!(changes.one(10.0..11.0).job_type.as_deref(), Some("other"));
    assert!(changes.0.len() == 2 && size < 500_000, "{size} {changes}");
}

#[test]
fn a_flood_over_all_different_queues_pages_once() {
    let (changes, size) = storm(|name| Death { queue: name.into(), ..death("x") });
    assert_eq!(changes.one(10.0..60.0).queue.as_deref(), Some("other"));
    assert!(size < 5_000_000, "{size}");
}

#[test]
fn a_shared_outage_pages_each_job_type_once_and_blames_nobody() {
    let mut history = History::new();
    for index in 0..50 {
        let job_type = format!("job {index}");
        history.flow(0.0..3.0 * HOUR, 0.002, &death_of(&job_type, "usual"));
        history.flow(2.0 * HOUR..2.1 * HOUR, 0.3, &death_of(&job_type, "database down"));
    }
    let changes = history.at(2.0 * HOUR - 60.0, deploy("mail", "v2", "mail")).run();
    let pages = changes.pages();
    assert_eq!((pages.len(), changes.0.len()), (50, 100), "{changes}");
    assert!(pages.iter().all(|page| page.rule == Rule::Spike && page.cause_title.as_deref() == Some("database down")));
}

#[test]
fn years_pass_at_once_whatever_is_firing() {
    let mut history = History::configured("rules.all = { oldest_age = '1s', critical = true }");
    let contents = Fact::Depth { queue: QUEUE.into(), depth: Some(1), oldest_at: Some(time(0.0)), expires_at: None };
    history.at(1.0, contents).stream(10.0..11.0, 200.0, &death("x")).throttle(11.0, 0.0, None);
    let rules: Vec<Rule> = history.play(5000.0 * 365.0 * DAY).0.firing().iter().map(|alert| alert.rule).collect();
    assert_eq!(rules, [Rule::Spike, Rule::OldestAge]);
}

#[test]
fn extreme_counts_and_times_do_not_panic() {
    let mut history = History::configured("rules.all = { critical = true, depth = 0, oldest_age = '0s' }");
    for at in [-2e9, 1.0, 20.0, 2.5e11, 3e11] {
        history.died(at, &Death { count: u32::MAX, ..death("x") }).died(at, &Death { count: 0, ..death("y") });
        history.died(at, &Death { count: u32::MAX, ..death("x") }).deploy(at, "v").depth(at, u64::MAX);
        history.at(at, Fact::Throughput { queue: QUEUE.into(), job_type: None, count: u64::MAX });
        history.throttle(at, f64::NAN, None).backlog_read(at, Some(3e11));
    }
    history.at(30.0, Fact::ClockJumped { by_millis: i64::MIN }).at(31.0, Fact::ClockJumped { by_millis: i64::MAX });
    let changes = history.run();
    assert!(changes.pages().iter().any(|page| page.rule == Rule::Depth), "{changes}");
    assert!(
        changes.0.iter().all(|alert| !alert.summary.contains("NaN") && !alert.summary.contains("inf")),
        "{changes}"
    );
}
