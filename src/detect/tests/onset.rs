//! Tests of when an anomaly is said to have begun.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;

const ONSET: f64 = 2.0 * DAY;

/// Everyday deaths in clumps, then a bad deploy that fails all of thirty jobs a second until its rollback.
fn flood_after_ordinary_deaths(seed: u64, cause: &str) -> Scenario {
    let mut scenario = Scenario::seeded(seed);
    scenario.deploy(HOUR, "v1");
    for at in scenario.random_times(0.0..ONSET - HOUR, 0.003) {
        let size = scenario.random.u32(1..=3);
        scenario.even_deaths(at..at + f64::from(size), 1.0, &death("usual"));
    }
    for at in scenario.random_times(ONSET - 180.0..ONSET - 15.0, 0.02).into_iter().take(3) {
        scenario.even_deaths(at..at + 3.0, 1.0, &death("usual"));
    }
    scenario.traffic(0.0..ONSET - 900.0, 30.0, 900.0).traffic(ONSET - 900.0..ONSET + 900.0, 30.0, 1.0);
    scenario.deploy(ONSET - 1.0, "v2").even_deaths(ONSET..ONSET + 30.0, 30.0, &death(cause)).deploy(ONSET + 30.0, "v1");
    scenario
}

#[test]
fn everyday_deaths_just_before_a_flood_are_no_part_of_it() {
    for (seed, cause) in (0..10).flat_map(|seed| [(seed, "usual"), (seed, "broken")]) {
        let changes = flood_after_ordinary_deaths(seed, cause).run().fired_after(ONSET - HOUR);
        changes.assert_one_fired(ONSET..ONSET + 2.0);
        let end = changes.assert_resolved(ONSET + 30.0..ONSET + 45.0);
        assert_eq!(seconds(end.evidence.as_ref().unwrap().since), ONSET, "{changes}");
        assert_eq!(end.version.as_deref(), Some("v2"), "{changes}");
        assert_eq!(end.summary, "Ended with the rollback of shop to v1, after 900 dead letters in 29s.");
    }
}

#[test]
fn a_leak_that_was_found_before_it_became_a_flood_keeps_its_onset() {
    let mut scenario = Scenario::new();
    scenario.even_deaths(ONSET..ONSET + 600.0, 0.05, &death("x")).deploy(ONSET + 599.0, "v2");
    let changes = scenario.even_deaths(ONSET + 600.0..ONSET + 660.0, 30.0, &death("x")).run();
    changes.assert_one_fired(ONSET..ONSET + 120.0);
    let end = changes.assert_resolved(ONSET + 660.0..ONSET + HOUR);
    assert_eq!((seconds(end.evidence.as_ref().unwrap().since), &end.version), (ONSET, &None));
}

#[test]
fn everyday_deaths_around_a_small_throttled_flood_do_not_keep_its_alert_open() {
    for seed in 0..60 {
        let mut scenario = Scenario::seeded(seed);
        scenario.deploy(HOUR, "v1").random_deaths(0.0..ONSET - HOUR, 0.002, &death("usual"));
        for _ in 0..seed % 6 {
            let at = ONSET - 300.0 + 360.0 * scenario.random.f64();
            scenario.died(at, &death("usual"));
        }
        scenario.deploy(ONSET - 1.0, "v2").even_deaths(ONSET..ONSET + 0.5, 30.0, &death("broken"));
        scenario.throttle(ONSET + 0.5, 0.03, None).even_deaths(ONSET + 0.5..ONSET + 6.0, 0.9, &death("broken"));
        scenario.deploy(ONSET + 6.0, "v1").throttle(ONSET + 40.0, 1.0, None);
        scenario.traffic(ONSET - 900.0..ONSET, 30.0, 1.0).traffic(ONSET..ONSET + 1.0, 15.0, 1.0);
        scenario.traffic(ONSET + 1.0..ONSET + 40.0, 0.9, 1.0).traffic(ONSET + 40.0..ONSET + 900.0, 30.0, 1.0);
        let changes = scenario.run().fired_after(ONSET).of_cause("broken");
        let end = changes.assert_resolved(ONSET + 6.0..ONSET + 66.0);
        assert_eq!((end.rule, end.version.as_deref()), (Rule::Regression, Some("v2")), "seed {seed}: {changes}");
    }
}
