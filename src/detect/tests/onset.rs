//! When trouble is said to have begun.

use super::*;

const ONSET: f64 = 2.0 * DAY;

/// Everyday deaths in clumps, then a bad deploy that fails all of thirty jobs a second until its rollback.
fn flood_after_strays(seed: u64, cause: &str) -> History {
    let mut history = History::seeded(seed);
    history.deploy(HOUR, "v1");
    for at in history.moments(0.0..ONSET - HOUR, 0.003) {
        let size = history.random.u32(1..=3);
        history.stream(at..at + f64::from(size), 1.0, &death("usual"));
    }
    for at in history.moments(ONSET - 180.0..ONSET - 15.0, 0.02).into_iter().take(3) {
        history.stream(at..at + 3.0, 1.0, &death("usual"));
    }
    history.traffic(0.0..ONSET - 900.0, 30.0, 900.0).traffic(ONSET - 900.0..ONSET + 900.0, 30.0, 1.0);
    history.deploy(ONSET - 1.0, "v2").stream(ONSET..ONSET + 30.0, 30.0, &death(cause)).deploy(ONSET + 30.0, "v1");
    history
}

#[test]
fn everyday_deaths_just_before_a_flood_are_no_part_of_it() {
    for (seed, cause) in (0..10).flat_map(|seed| [(seed, "usual"), (seed, "broken")]) {
        let changes = flood_after_strays(seed, cause).run().after(ONSET - HOUR);
        changes.one(ONSET..ONSET + 2.0);
        let end = changes.resolved(ONSET + 30.0..ONSET + 45.0);
        assert_eq!(seconds(end.evidence.as_ref().unwrap().since), ONSET, "{changes}");
        assert_eq!(end.version.as_deref(), Some("v2"), "{changes}");
        assert_eq!(end.summary, "Ended with the rollback of shop to v1, after 900 dead letters in 29s.");
    }
}

#[test]
fn a_leak_that_was_found_before_it_became_a_flood_keeps_its_onset() {
    let mut history = History::new();
    history.stream(ONSET..ONSET + 600.0, 0.05, &death("x")).deploy(ONSET + 599.0, "v2");
    let changes = history.stream(ONSET + 600.0..ONSET + 660.0, 30.0, &death("x")).run();
    changes.one(ONSET..ONSET + 120.0);
    let end = changes.resolved(ONSET + 660.0..ONSET + HOUR);
    assert_eq!((seconds(end.evidence.as_ref().unwrap().since), &end.version), (ONSET, &None));
}
