//! Tests of what alerts when little is known: at the first start, and after a source was unobserved.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;

#[test]
fn a_steady_flow_never_alerts_without_history() {
    for (seed, rate) in (1..).zip([0.02, 0.2, 1.0, 5.0, 50.0, 500.0].repeat(4)) {
        let mut scenario = Scenario::seeded(seed);
        scenario.random_deaths(0.0..(5000.0_f64 / rate).min(3.0 * HOUR), rate, &death("timeout")).run().assert_none();
        // A backtest's file may have no status events.
        scenario.events.drain(..2);
        scenario.run().assert_none();
    }
}

#[test]
fn a_steady_flow_in_bursts_never_alerts() {
    for (period, size) in [(1.0, 100), (5.0, 200), (30.0, 40), (120.0, 50)] {
        let mut scenario = Scenario::new();
        for at in every(period, 0.5..40.0 * period) {
            for _ in 0..size {
                scenario.died(at, &death("x"));
            }
        }
        scenario.run().assert_none();
    }
}

#[test]
fn a_flow_that_was_running_at_first_start_never_alerts_whatever_the_backlog_says() {
    for (seed, rate) in (1..).zip([0.2, 2.0, 50.0].repeat(3)) {
        for (running_for, complete_since, read_at) in
            [(20.0, Some(-9.0 * DAY), 0.2), (20.0, Some(-20.0), 3.0), (20.0, None, 0.2), (400.0, Some(-DAY), 5.0)]
        {
            let mut scenario = Scenario::seeded(seed);
            let times = scenario.random_times(-running_for..0.0, rate);
            scenario.backlog(times, read_at, &death("x")).backlog_read(read_at, complete_since);
            scenario.random_deaths(0.0..(3000.0 / rate).min(2.0 * HOUR), rate, &death("x")).run().assert_none();
        }
    }
}

#[test]
fn an_old_backlog_never_alerts_and_does_not_hide_a_flood() {
    for ended in [-1.0, -HOUR, -40.0 * DAY] {
        let mut scenario = Scenario::new();
        let times = scenario.random_times(ended - 2.0..ended, 500.0);
        scenario.backlog(times, 0.1, &death("x")).backlog_read(0.1, Some(ended - 2.0)).depth(0.1, 1000);
        scenario.run().assert_none();
        scenario.even_deaths(4.0..6.0, 200.0, &death("x")).run().assert_one_fired(4.0..4.3);
    }
}

#[test]
fn a_pushed_old_backlog_never_alerts() {
    let mut scenario = Scenario::new();
    for at in every(0.01, -DAY..-DAY + 10.0).chain(every(0.01, -HOUR..-HOUR + 10.0)) {
        scenario.late(at, 1.0, Fact::DeadLetter(death("x")));
    }
    scenario.random_deaths(1.0..600.0, 1.0, &death("x")).run().assert_none();
}

#[test]
fn an_outage_soon_after_a_pushed_history_alerts_for_every_job_type() {
    for (pause, deaths_per_push) in [(4.0, 1), (4.0, 3), (20.0, 3), (65.0, 1)] {
        let mut scenario = Scenario::new();
        for job_type in 0..9 {
            let death = death_of(&format!("job{job_type}"), "x");
            scenario.late(-2.0 * HOUR, 0.1, Fact::DeadLetter(death.clone()));
            for _ in 0..deaths_per_push {
                scenario.even_deaths(0.1 + pause..20.0 + pause, 3.0 / f64::from(deaths_per_push), &death);
            }
        }
        let changes = scenario.play(20.0 + pause).changes;
        assert_eq!(changes.firings().len(), 9, "after {pause} s:\n{changes}");
    }
}

#[test]
fn with_no_history_an_outage_alerts_if_the_quiet_before_it_would_have_held_forty_dead_letters() {
    for (quiet, rate) in [(4.0, 10.0), (14.0, 3.0), (40.0, 1.0), (200.0, 0.2)] {
        Scenario::new()
            .even_deaths(quiet..quiet + 600.0, rate, &death("x"))
            .run()
            .assert_one_fired(quiet..quiet + 300.0);
    }
}

#[test]
fn a_queue_that_appears_after_a_fast_clock_was_corrected_alerts() {
    let mut detector = Detector::new(&DetectConfig::default());
    let mut changes = Vec::new();
    let mut scenario = Scenario::new();
    let corrected = 5.0 - 2.0 * HOUR;
    scenario.at(corrected, Fact::ClockJumped { by_millis: -7_200_000 });
    scenario.depth(corrected + 60.0, 0).even_deaths(corrected + 61.0..corrected + 81.0, 3.0, &death("x"));
    for event in &scenario.events {
        detector.handle(event, &mut changes);
    }
    AlertChanges(changes).assert_one_fired(corrected + 61.0..corrected + 81.0);
}

#[test]
fn a_flood_on_a_quiet_queue_alerts_within_a_third_of_a_second() {
    let flood = |scenario: &mut Scenario, at: f64| {
        scenario.even_deaths(at..at + 2.0, 200.0, &death("x")).run().assert_one_fired(at..at + 0.3);
    };
    flood(&mut Scenario::new(), 3.0);
    flood(Scenario::new().depth(0.05, 0), 0.1);
    flood(Scenario::new().depth(0.05, 700), 3.0);
    flood(Scenario::new().backlog_read(0.05, Some(-HOUR)), 0.1);
    flood(Scenario::new().random_deaths(0.0..2.0 * DAY, 1.0 / HOUR, &death("x")), 2.0 * DAY);
}

#[test]
fn a_flood_in_the_first_moments_alerts_after_a_deploy_or_once_it_stops() {
    Scenario::new().deploy(0.05, "v2").even_deaths(0.1..9.0, 200.0, &death("x")).run().assert_one_fired(0.1..0.5);
    Scenario::new().deploy(0.05, "v2").even_deaths(0.1..HOUR, 2.0, &death("x")).run().assert_none();
    let changes = Scenario::new().even_deaths(0.1..0.2, 3000.0, &death("x")).run();
    assert_eq!(changes.assert_one_fired(6.0..8.0).cause_title.as_deref(), Some("x"));
    changes.assert_resolved(60.0..80.0);
}

#[test]
fn a_queue_that_is_found_in_mid_flood_alerts() {
    for found in [8.0, HOUR] {
        let mut scenario = Scenario::new();
        scenario.depth(found, 600).backlog_read(found, Some(found - 3.0));
        for at in every(0.005, found - 3.0..found) {
            scenario.late(at, found, Fact::DeadLetter(death("x")));
        }
        scenario.run().assert_one_fired(found..found + 0.1);
    }
}

#[test]
fn a_tap_that_attaches_late_to_a_steady_flow_does_not_alert() {
    Scenario::new()
        .depth(6.0, 900)
        .backlog_read(6.0, None)
        .random_deaths(6.0..100.0, 50.0, &death("x"))
        .run()
        .assert_none();
}

#[test]
fn five_a_second_after_a_deploy_alert_within_seconds() {
    for (at, within) in [(5.0, 20.0), (60.0, 5.0), (DAY, 5.0)] {
        let changes = Scenario::new().deploy(at, "v2").even_deaths(at + 0.5..at + 30.0, 5.0, &death("x")).run();
        assert_eq!(changes.assert_one_fired(at..at + within).version.as_deref(), Some("v2"));
    }
}

#[test]
fn a_flood_on_top_of_a_young_flow_alerts() {
    let mut scenario = Scenario::new();
    scenario
        .random_deaths(0.0..100.0, 1.0, &death("x"))
        .even_deaths(20.0..25.0, 200.0, &death("x"))
        .run()
        .assert_one_fired(20.0..21.0);
}

#[test]
fn the_backlog_warms_the_baseline_as_far_as_it_is_complete() {
    let start = |complete_since: f64, rate: f64| {
        let mut scenario = Scenario::new();
        let times = scenario.random_times(complete_since..0.0, rate);
        scenario.backlog(times, 1.0, &death("x")).backlog_read(1.0, Some(complete_since));
        scenario.random_deaths(0.0..HOUR, 0.05, &death("x")).run()
    };
    start(-5.0 * DAY, 1.0 / HOUR).assert_one_fired(0.0..5.0 * MINUTE);
    // removeOnFail has left only the last hundred.
    start(-2000.0, 0.05).assert_none();
}

#[test]
fn rises_in_depth_are_judged_as_the_flow_that_they_stand_for() {
    let rises = |scenario: &mut Scenario, during: Range<f64>, rate: f64| {
        for at in every(10.0, during) {
            let count = scenario.random_times(0.0..10.0, rate).len() as u32;
            if count > 0 {
                scenario.died(at, &Death { count, ..death_of("unknown", "none") });
            }
        }
    };
    for rate in [0.1, 2.0, 50.0] {
        let mut scenario = Scenario::new();
        rises(scenario.depth(0.1, 5000), 10.0..HOUR, rate);
        scenario.run().assert_none();
        rises(&mut scenario, HOUR..HOUR + 300.0, 20.0 * rate);
        rises(&mut scenario, HOUR + 300.0..2.0 * HOUR, rate);
        let changes = scenario.run();
        changes.assert_one_fired(HOUR..HOUR + 31.0);
        changes.assert_resolved(HOUR + 300.0..HOUR + 600.0);
    }
    let mut scenario = Scenario::new();
    rises(scenario.depth(0.1, 0), 10.0..60.0, 200.0);
    scenario.run().assert_one_fired(10.0..10.1);
}

/// Plays a scenario with the source unobserved in the second hour. The dead letters of that hour arrive at its end.
fn caught_up(mut scenario: Scenario, stamped_on_arrival: bool) -> AlertChanges {
    scenario.status(HOUR, SourceStatus::Starting).status(2.0 * HOUR, SourceStatus::Up);
    for event in scenario.events.iter_mut().filter(|event| matches!(event.fact, Fact::DeadLetter(_))) {
        if (HOUR..2.0 * HOUR + 1.0).contains(&seconds(event.at)) {
            event.seen_at = time(2.0 * HOUR + 1.0);
            event.at = if stamped_on_arrival { event.seen_at } else { event.at };
        }
    }
    scenario.run()
}

#[test]
fn catching_up_is_no_burst_but_an_anomaly_that_goes_on_alerts() {
    let mut scenario = Scenario::new();
    scenario.random_deaths(0.0..3.0 * HOUR, 0.1, &death("x"));
    caught_up(scenario.clone(), false).assert_none();
    caught_up(scenario.clone(), true).assert_none();
    caught_up(scenario.clone().random_deaths(1.2 * HOUR..1.4 * HOUR, 3.0, &death("y")).clone(), false).assert_none();
    let changes = caught_up(scenario.random_deaths(1.5 * HOUR..2.1 * HOUR, 3.0, &death("y")).clone(), false);
    let since = changes.assert_one_fired(2.0 * HOUR..2.0 * HOUR + 2.0).evidence.as_ref().unwrap().since;
    assert!((seconds(since) - 1.5 * HOUR).abs() < 15.0, "{changes}");
}

#[test]
fn unobserved_time_is_not_quiet_time() {
    let mut scenario = Scenario::new();
    scenario
        .random_deaths(0.0..20.0, 2.0, &death("x"))
        .status(20.0, SourceStatus::Starting)
        .status(DAY, SourceStatus::Up);
    scenario.random_deaths(DAY..DAY + HOUR, 2.0, &death("x")).run().assert_none();
}

#[test]
fn workers_with_a_slow_clock_or_none_still_alert() {
    for stamp in [|at: f64| at - 20.0 * MINUTE, |_| -1.8e9] {
        let mut scenario = Scenario::new();
        for at in every(0.2, HOUR..HOUR + 300.0) {
            scenario.late(stamp(at), at, Fact::DeadLetter(death("x")));
        }
        let changes = scenario.run();
        changes.assert_one_fired(HOUR..HOUR + 40.0);
        changes.assert_resolved(HOUR + 300.0..HOUR + 400.0);
    }
}
