//! Tests of a cause that often bursts and recovers by itself: what stays quiet, and what still alerts.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;

const NOW: f64 = 6.0 * DAY;

/// Five days in which a cause has about three bursts a day, of 60 to 120 dead letters in two minutes.
fn bursty(config_text: &str) -> Scenario {
    let mut scenario = Scenario::configured(config_text);
    scenario.random_deaths(0.0..NOW + DAY, 0.001, &death("flaky"));
    for period in every(8.0 * HOUR, 0.0..5.0 * DAY) {
        let at = period + 5.0 * HOUR * scenario.random.f64();
        let rate = 0.5 + 0.5 * scenario.random.f64();
        scenario.even_deaths(at..at + 120.0, rate, &death("flaky"));
    }
    scenario
}

/// The alerts after `NOW`, if a cause then fails at a rate for some seconds.
fn then_fails(scenario: &mut Scenario, cause: &str, rate: f64, length: f64) -> AlertChanges {
    scenario.even_deaths(NOW..NOW + length, rate, &death(cause)).run().fired_after(NOW)
}

#[test]
fn usual_bursts_stop_alerting_and_are_kept_for_the_digest() {
    let mut scenario = bursty("");
    scenario.deploy(NOW - 60.0, "v2").even_deaths(NOW..NOW + 100.0, 0.9, &death("flaky"));
    let Played { detector, changes } = scenario.play(NOW + HOUR);
    assert!(!changes.0.is_empty());
    changes.fired_after(3.0 * DAY).assert_none();
    let [quiet] = &detector.quiet_bursts(time(NOW))[..] else { panic!("not one cause") };
    assert_eq!((quiet.bursts, quiet.dead_letters, quiet.cause.as_ref().unwrap().title.as_str()), (1, 90, "flaky"));
    assert!(detector.quiet_bursts(time(3.0 * DAY))[0].bursts >= 5);
}

#[test]
fn a_larger_or_longer_burst_alerts() {
    let larger = then_fails(&mut bursty(""), "flaky", 10.0, 60.0);
    assert!(larger.assert_one_fired(NOW..NOW + 30.0).summary.contains("larger than those"), "{larger}");
    let longer = then_fails(&mut bursty(""), "flaky", 0.05, HOUR);
    assert!(longer.assert_one_fired(NOW..NOW + 25.0 * MINUTE).summary.contains("longer than those"), "{longer}");
}

#[test]
fn bursts_that_fell_across_two_slots_are_learned_at_their_whole_size() {
    let mut scenario = Scenario::new();
    for period in every(8.0 * HOUR, HOUR..5.0 * DAY) {
        let boundary = period + 5.0 * MINUTE * f64::from(scenario.random.u32(..60));
        scenario.even_deaths(boundary - 30.0..boundary + 30.0, 2.0, &death("flaky"));
    }
    then_fails(&mut scenario, "flaky", 2.0, 55.0).assert_none();
}

#[test]
fn an_outage_alerts_although_earlier_ones_were_larger() {
    let mut scenario = bursty("");
    for at in [2.3 * DAY, 4.6 * DAY] {
        scenario.even_deaths(at..at + 600.0, 8.0, &death("flaky"));
    }
    then_fails(&mut scenario, "flaky", 2.0, 300.0).assert_one_fired(NOW..NOW + 210.0);

    let mut scenario = Scenario::new();
    for at in [1.1 * DAY, 2.3 * DAY, 4.6 * DAY] {
        scenario.even_deaths(at..at + 600.0, 2.0, &death("x"));
    }
    then_fails(&mut scenario, "x", 1.0, 60.0).assert_one_fired(NOW..NOW + 20.0);
}

#[test]
fn a_new_cause_a_returned_cause_and_a_critical_job_type_alert_at_a_usual_size() {
    then_fails(&mut bursty(""), "new", 0.5, 120.0).assert_one_fired(NOW..NOW + 30.0);
    let mut during_burst = bursty("");
    during_burst.even_deaths(NOW - 30.0..NOW + 90.0, 0.5, &death("flaky"));
    let changes = then_fails(&mut during_burst, "new", 0.2, 60.0);
    assert_eq!(changes.assert_one_fired(NOW..NOW + 30.0).cause.as_deref(), Some("new"));

    let mut marked = bursty("");
    marked.at(NOW - 1.0, Fact::CauseResolved { cause: "flaky".into(), queues: None });
    then_fails(&mut marked, "flaky", 0.5, 120.0).assert_one_fired(NOW..NOW + 1.0);
    for settings in ["critical = true, off = ['critical']", "ignore_usual_bursts = false"] {
        let mut scenario = bursty(&format!("rules.all = {{ {settings} }}"));
        then_fails(&mut scenario, "flaky", 0.5, 120.0).assert_one_fired(NOW..NOW + 30.0);
    }
}

#[test]
fn a_failure_share_that_stays_high_alerts_at_a_usual_size() {
    let with_traffic = |jobs_per_second: f64| {
        let mut scenario = bursty("");
        scenario.traffic(NOW - HOUR..NOW + HOUR, jobs_per_second, 10.0);
        then_fails(&mut scenario, "flaky", 0.2, 420.0)
    };
    with_traffic(0.25).assert_one_fired(NOW + 300.0..NOW + 360.0);
    with_traffic(20.0).assert_none();
}

#[test]
fn bursts_that_deploys_ended_never_become_usual() {
    let mut scenario = Scenario::new();
    for (index, at) in every(0.7 * DAY, HOUR..NOW).enumerate() {
        scenario.deploy(at - 10.0, &format!("bad {index}")).deploy(at + 120.0, &format!("good {index}"));
        scenario.even_deaths(at..at + 120.0, 1.0, &death("x"));
    }
    then_fails(&mut scenario, "x", 0.5, 60.0).assert_one_fired(NOW..NOW + 30.0);
}
