//! Tests of what the baseline learns as usual, and what it does not.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;
use crate::detect::Band;

/// Adds one run of a batch: about `size` dead letters over six minutes, up to two minutes after `at`.
fn batch(scenario: &mut Scenario, at: f64, size: f64) {
    let start = at + 120.0 * scenario.random.f64();
    let size = size * (0.8 + 0.4 * scenario.random.f64());
    scenario.random_deaths(start..start + 360.0, size / 360.0, &death("stale row"));
}

#[test]
fn hourly_nightly_and_weekly_batches_are_learned_and_five_times_their_size_alerts() {
    for (period, runs) in [(HOUR, 40), (DAY, 10), (7.0 * DAY, 4)] {
        for (seed, (size, background)) in (1..).zip([(25.0, 1e-9), (60.0, 0.002), (600.0, 0.002)]) {
            let mut scenario = Scenario::seeded(seed);
            let start = |run: i32| 0.6 * HOUR + f64::from(run) * period;
            scenario.random_deaths(0.0..start(runs + 1), background, &death("stale row"));
            for run in 0..runs {
                batch(&mut scenario, start(run), size);
            }
            scenario.run().fired_after(start(2)).assert_none();
            batch(&mut scenario, start(runs), 5.0 * size);
            scenario.run().fired_after(start(2)).assert_one_fired(start(runs)..start(runs) + 480.0);
        }
    }
}

#[test]
fn a_batch_that_dies_all_at_once_is_learned() {
    let mut scenario = Scenario::new();
    for (night, size) in (0..).zip([400.0, 450.0, 380.0, 420.0, 400.0, 430.0, 2000.0]) {
        let at = f64::from(night) * DAY + 2.0 * HOUR;
        scenario.even_deaths(at..at + 2.0, size / 2.0, &death("x"));
    }
    let changes = scenario.run().fired_after(DAY);
    assert!(
        changes.assert_one_fired(6.0 * DAY..7.0 * DAY).summary.contains("the batch at this time usually brings 4"),
        "{changes}"
    );
}

#[test]
fn a_long_batch_on_weekdays_is_learned() {
    let mut scenario = Scenario::new();
    for day in (0..16).filter(|day| day % 7 < 5).map(f64::from) {
        scenario.random_deaths(day * DAY + 9.0 * HOUR..day * DAY + 12.0 * HOUR, 0.05, &death("x"));
    }
    scenario.run().fired_after(2.0 * DAY).assert_none();
}

#[test]
fn a_batch_is_known_from_the_backlog_and_after_a_regrouping() {
    let mut scenario = Scenario::new();
    let nights = (1..4).map(|night| 2.0 * HOUR - f64::from(night) * DAY);
    let times = nights.flat_map(|at| every(4.0, at..at + 360.0)).collect();
    scenario.backlog(times, 1.0, &death("stale row")).backlog_read(1.0, Some(-4.0 * DAY));
    batch(&mut scenario, 2.0 * HOUR, 90.0);
    scenario.at(0.5 * DAY, Fact::Regrouped).even_deaths(DAY + 2.0 * HOUR..DAY + 2.1 * HOUR, 0.25, &death("new id"));
    scenario.run().assert_none();
}

#[test]
fn a_batch_does_not_hide_another_cause_or_a_later_anomaly() {
    let mut scenario = Scenario::new();
    for run in 0..30 {
        batch(&mut scenario, (0.5 + f64::from(run)) * HOUR, 200.0);
    }
    let at = 28.5 * HOUR + 150.0;
    scenario
        .clone()
        .even_deaths(at..at + 600.0, 0.05, &death("new"))
        .run()
        .fired_after(3.0 * HOUR)
        .assert_one_fired(at..at + 120.0);
    let at = 28.9 * HOUR;
    scenario
        .even_deaths(at..at + 900.0, 0.1, &death("stale row"))
        .run()
        .fired_after(3.0 * HOUR)
        .assert_one_fired(at..at + 600.0);
}

#[test]
fn an_incident_does_not_become_the_baseline() {
    let mut scenario = Scenario::new();
    scenario.random_deaths(0.0..7.0 * DAY, 0.004, &death("x")).random_deaths(2.0 * DAY..5.0 * DAY, 0.06, &death("x"));
    let changes = scenario.run();
    changes.assert_one_fired(2.0 * DAY..2.0 * DAY + 600.0);
    changes.assert_resolved(5.0 * DAY..5.0 * DAY + 1200.0);
    let again = 5.0 * DAY + 1.5 * HOUR;
    scenario
        .random_deaths(again..again + HOUR, 0.06, &death("y"))
        .run()
        .fired_after(5.0 * DAY)
        .assert_one_fired(again..again + 600.0);
}

#[test]
fn a_daily_rhythm_never_alerts_but_the_peak_rate_at_night_does() {
    for peak in [0.05, 0.5] {
        let mut scenario = Scenario::new();
        for at in every(600.0, 0.0..3.5 * DAY) {
            let rate = peak * (0.55 - 0.45 * (at / DAY * std::f64::consts::TAU).cos());
            scenario.random_deaths(at..at + 600.0, rate, &death("x"));
        }
        scenario.run().assert_none();
        scenario
            .random_deaths(3.0 * DAY..3.0 * DAY + HOUR, peak, &death("x"))
            .run()
            .assert_one_fired(3.0 * DAY..3.0 * DAY + 900.0);
    }
}

#[test]
fn one_off_errors_and_usual_clumps_do_not_alert() {
    let mut scenario = Scenario::new();
    for (index, at) in scenario.random_times(0.0..5.0 * DAY, 1.0 / HOUR).into_iter().enumerate() {
        scenario.died(at, &death(&format!("one-off {index}")));
    }
    for at in scenario.random_times(0.0..5.0 * DAY, 1.0 / HOUR) {
        let size = 1.0 - 4.0 * scenario.random.f64().ln();
        scenario.even_deaths(at..at + 3.0, size / 3.0, &death("clumped"));
    }
    scenario.run().fired_after(DAY).assert_none();
}

#[test]
fn a_small_new_cause_shows_among_many_usual_deaths() {
    let mut scenario = Scenario::new();
    scenario.random_deaths(0.0..DAY, 0.3, &death("usual")).even_deaths(0.9 * DAY..DAY, 1.0 / MINUTE, &death("new"));
    let changes = scenario.run();
    let alert = changes.assert_one_fired(0.9 * DAY..0.9 * DAY + 200.0);
    assert_eq!(alert.cause_title.as_deref(), Some("new"));
    assert!(alert.summary.contains("dead letters with a new error in the last"), "{changes}");
}

#[test]
fn sensitivity_orders_the_delay() {
    let delays = ["high", "normal", "low"].map(|level| {
        let mut scenario = Scenario::configured(&format!("sensitivity = '{level}'"));
        scenario.random_deaths(0.0..2.0 * DAY, 0.01, &death("x")).even_deaths(1.5 * DAY..1.6 * DAY, 0.06, &death("x"));
        seconds(scenario.run().fired_after(1.5 * DAY).firings()[0].at)
    });
    assert!(delays[0] < delays[1] && delays[1] < delays[2], "{delays:?}");
}

#[test]
fn more_traffic_at_the_same_failure_share_is_no_spike() {
    for (warm, interval, pushed) in [(10.0 * MINUTE, 1.0, false), (3.0 * HOUR, 10.0, true), (1.2 * DAY, 60.0, false)] {
        let surge = |deaths: f64, jobs: f64| {
            let mut scenario = Scenario::new();
            let end = warm + HOUR;
            scenario.traffic(0.0..warm, 5.0, interval).random_deaths(0.0..warm + 20.0, 0.1, &death("x"));
            scenario.traffic(warm..end, 5.0 * jobs, interval).random_deaths(warm..end, 0.1 * deaths, &death("x"));
            let reports = scenario.events.iter_mut().filter(|event| matches!(event.fact, Fact::Throughput { .. }));
            for event in reports.filter(|_| pushed) {
                event.source = "push".into();
            }
            scenario.run()
        };
        surge(15.0, 15.0).assert_none();
        surge(15.0, 1.0).assert_one_fired(warm..warm + interval + 30.0);
        surge(50.0, 5.0).assert_one_fired(warm..warm + 2.0 * interval + 30.0);
        surge(2000.0 / 60.0, 1.0).assert_one_fired(warm..warm + interval + 15.0);
    }
}

#[test]
fn a_flood_does_not_wait_for_a_throughput_report() {
    let mut scenario = Scenario::new();
    scenario.traffic(0.0..2.0 * HOUR, 5.0, 60.0).random_deaths(0.0..2.0 * HOUR, 0.05, &death("x"));
    scenario.even_deaths(HOUR + 1.0..HOUR + 5.0, 200.0, &death("x")).run().assert_one_fired(HOUR + 1.0..HOUR + 1.5);
}

#[test]
fn the_usual_band_holds_the_usual_and_a_batch() {
    let mut scenario = Scenario::new();
    scenario.random_deaths(0.0..3.0 * DAY, 0.02, &death("x")).random_deaths(
        0.0..3.0 * DAY,
        0.01,
        &death_of("refund", "x"),
    );
    for night in 0..3 {
        batch(&mut scenario, f64::from(night) * DAY + 2.0 * HOUR, 300.0);
    }
    let usual = |now: f64, job_type, from: f64| {
        scenario.play(now).detector.usual(SOURCE, QUEUE, job_type, time(from), time(from + 15.0 * MINUTE))
    };
    assert_eq!(usual(MINUTE, None, 0.0), None);
    let Band { expected, upper } = usual(3.0 * DAY, Some(JOB), 2.5 * DAY).unwrap();
    assert!((15.0..21.0).contains(&expected) && (28.0..45.0).contains(&upper), "{expected} {upper}");
    assert!((23.0..31.0).contains(&usual(3.0 * DAY, None, 2.5 * DAY).unwrap().expected));
    assert!(usual(3.0 * DAY, None, 2.0 * DAY + 2.0 * HOUR).unwrap().upper > 400.0);
}
