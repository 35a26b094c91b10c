//! The default throttle: when it engages, and how it recovers.

use super::world::{QUEUE, Reports, Stream, World};
use crate::model::{AlertState, Fact, Span, UNKNOWN};
use crate::throttle::Transition::{Changed, Engaged, Released};

const MEASURED: [Reports; 2] = [Reports::Finished, Reports::Published];

fn failing(reports: Reports, rate: f64, share: f64) -> World {
    let mut world = World::new("", reports, &[("charge", rate), ("email", 50.0)]);
    world.streams[0].failing = share;
    world
}

#[test]
fn a_bad_deploy_is_cut_at_once_held_without_flapping_and_released_in_steps() {
    for (reports, announced) in MEASURED.into_iter().flat_map(|reports| [(reports, true), (reports, false)]) {
        let mut world = failing(reports, 200.0, 1.0);
        if announced {
            world.deploy("v2");
        }
        world.run_until(3.1, |world| world.admit(0) < 1.0);
        world.run(117.0);
        world.streams[0].failing = 0.0;
        world.run_until(20.0, |world| world.admit(0) == 1.0);
        world.run(300.0);

        let story = format!("{reports:?}\n{}", world.story());
        let steps = world.steps();
        let recovery = [(Changed, 0.1), (Changed, 0.4), (Released, 1.0)];
        assert!(steps.len() <= 5 && steps.ends_with(&recovery) && steps[steps.len() - 4].1 == 0.01, "{story}");
        assert!(world.streams[0].deaths < 24_000 / 25, "{} deaths\n{story}", world.streams[0].deaths);
        assert_eq!(world.streams[1].refused, 0);
        assert_eq!([AlertState::Firing, AlertState::Resolved].map(|state| world.alert_count(state)), [1, 1], "{story}");
    }
}

#[test]
fn the_lease_comes_in_the_same_step_as_the_alert_when_the_share_is_known() {
    let mut world = failing(Reports::Finished, 0.0, 1.0);
    world.streams[0].rate = 200.0;
    world.run_until(5.0, |world| !world.alerts.is_empty());
    assert_eq!(world.count(Engaged), 1, "{}", world.story());
    assert!(world.changes[0].lease.reason.contains("jobs failed"), "{}", world.story());
}

#[test]
fn an_alert_never_dilutes_the_failure_share_with_the_jobs_before_the_trouble() {
    for reports in MEASURED {
        let mut world = failing(reports, 200.0, 1.0);
        world.run(2.0);
        world.deploy("v2");
        let shares: Vec<_> = world.alerts.iter().filter_map(|it| it.evidence.as_ref()?.failure_share).collect();
        assert!(!shares.is_empty() && shares.iter().all(|share| *share > 0.9), "{}", world.story());
    }
}

#[test]
fn a_small_or_unknown_share_throttles_nothing() {
    let cases = [(Reports::Finished, 0.3), (Reports::Published, 0.3), (Reports::Finished, 0.02), (Reports::Never, 1.0)];
    for ((reports, share), seed) in cases.into_iter().flat_map(|case| (0..4).map(move |seed| (case, seed))) {
        let mut world = failing(reports, 40.0, share);
        world.seed(seed);
        world.run(300.0);
        assert!(world.alert_count(AlertState::Firing) > 0 && world.changes.is_empty(), "{}", world.story());
    }
}

#[test]
fn one_customers_batch_does_not_slow_the_rest() {
    let mut world = World::new("", Reports::Finished, &[("charge", 100.0), ("charge", 0.0)]);
    world.streams[1].failing = 1.0;
    for _ in 0..10 {
        world.streams[1].rate = 500.0;
        world.run(0.3);
        world.streams[1].rate = 0.0;
        world.run(12.4);
    }
    assert!(world.alert_count(AlertState::Firing) > 0 && world.changes.is_empty(), "{}", world.story());
}

#[test]
fn a_share_that_passes_one_half_long_after_the_alert_engages_it() {
    for reports in MEASURED {
        let mut world = failing(reports, 50.0, 0.2);
        world.run(600.0);
        assert!(world.changes.is_empty(), "{}", world.story());
        world.streams[0].failing = 0.9;
        world.run_until(12.0, |world| world.admit(0) < 0.1);
    }
}

#[test]
fn a_share_that_becomes_known_after_the_alert_engages_it() {
    let mut world = failing(Reports::Never, 50.0, 1.0);
    world.run(60.0);
    for _ in 0..3 {
        world.run(1.0);
        let queue = QUEUE.into();
        let job_type = Some("charge".into());
        world.record(Fact::Throughput { queue, job_type, count: 50 });
    }
    assert_eq!(world.count(Engaged), 1, "{}", world.story());
}

#[test]
fn it_is_released_when_only_a_minority_still_fails_though_the_alert_goes_on() {
    let mut world = failing(Reports::Finished, 100.0, 1.0);
    world.run(60.0);
    world.streams[0].failing = 0.2;
    world.run_until(90.0, |world| world.admit(0) == 1.0);
    world.run(300.0);
    assert_eq!(world.count(Engaged), 1, "{}", world.story());
}

#[test]
fn a_share_just_over_one_half_does_not_flap() {
    for (reports, seed) in MEASURED.into_iter().flat_map(|reports| (0..4).map(move |seed| (reports, seed))) {
        let mut world = failing(reports, 100.0, 0.6);
        world.seed(seed);
        world.run(600.0);
        assert_eq!([world.count(Engaged), world.count(Released)], [1, 0], "{}", world.story());
        assert!(world.steps().len() <= 4 && world.alert_count(AlertState::Resolved) == 0, "{}", world.story());
    }
}

#[test]
fn deaths_that_come_long_after_publishing_are_not_taken_for_recovery() {
    for reports in MEASURED {
        let mut world = failing(reports, 100.0, 0.8);
        world.streams[0].retries = Span::from_secs(20);
        world.run(600.0);
        assert_eq!([world.count(Engaged), world.count(Released)], [1, 0], "{reports:?}\n{}", world.story());
        assert!(world.steps().len() <= 4 && world.admit(0) <= 0.03, "{reports:?}\n{}", world.story());
        world.streams[0].failing = 0.0;
        world.run_until(150.0, |world| world.admit(0) == 1.0);
    }
}

#[test]
fn trouble_that_comes_with_the_load_is_retried_ever_less_often() {
    let mut world = failing(Reports::Finished, 200.0, 0.0);
    world.streams[0].capacity = Some(100.0);
    world.run(1800.0);
    let engaged: Vec<_> = world.changes.iter().filter(|it| it.transition == Engaged).map(|it| it.at).collect();
    let gaps: Vec<_> = engaged.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps.is_sorted() && gaps.last() >= Some(&Span::from_mins(10)), "{gaps:?}");
    let Stream { deaths, admitted, .. } = world.streams[0];
    assert!(deaths < admitted / 20 && admitted > 1800 * 70, "{deaths} of {admitted}");
    assert_eq!(
        [AlertState::Firing, AlertState::Resolved].map(|state| world.alert_count(state)),
        [1, 0],
        "{}",
        world.story()
    );
}

#[test]
fn a_slow_job_type_is_never_starved() {
    for rate in [0.05, 0.5, 5.0] {
        let mut world = failing(Reports::Finished, rate, 1.0);
        world.run_until(600.0, |world| world.admit(0) < 1.0);
        let before = world.streams[0].admitted;
        world.run(1000.0);
        let passed = (world.streams[0].admitted - before) as f64 / 1000.0;
        assert!(passed >= (0.45 * rate).min(0.5), "{passed} of {rate} a second\n{}", world.story());
        world.streams[0].failing = 0.0;
        world.run_until(30.0 + 60.0 / rate, |world| world.admit(0) == 1.0);
    }
}

#[test]
fn the_trickle_widens_when_traffic_falls_and_narrows_when_it_returns() {
    let mut world = failing(Reports::Finished, 200.0, 1.0);
    world.run(30.0);
    world.streams[0].rate = 2.0;
    world.run_until(240.0, |world| world.admit(0) >= 0.125);
    world.streams[0].rate = 200.0;
    world.run_until(10.0, |world| world.admit(0) <= 0.02);
    assert_eq!(world.count(Released), 0, "{}", world.story());
}

#[test]
fn a_recovery_goes_on_when_the_traffic_stops_halfway() {
    let mut world = failing(Reports::Finished, 200.0, 1.0);
    world.run(30.0);
    world.streams[0].failing = 0.0;
    world.run_until(15.0, |world| world.admit(0) == 0.1);
    world.streams[0].rate = 0.0;
    world.run_until(61.0, |world| world.admit(0) == 1.0);
}

#[test]
fn producers_that_ignore_the_lease_neither_release_it_nor_drive_it_to_nothing() {
    let mut world = failing(Reports::Finished, 5.0, 1.0);
    world.streams[0].ignores_throttles = true;
    world.run(600.0);
    assert!((0.03..0.5).contains(&world.admit(0)) && world.steps().len() <= 4, "{}", world.story());
    world.streams[0].failing = 0.0;
    world.run_until(20.0, |world| world.admit(0) == 1.0);
}

#[test]
fn dead_letters_without_a_job_type_throttle_the_queue_unless_it_has_critical_jobs() {
    let critical = "[detect.rules.pay]\njob_type = 'pay'\ncritical = true";
    for (config, job_type) in [("", None), (critical, Some(UNKNOWN))] {
        let mut world = World::new(config, Reports::Published, &[(UNKNOWN, 50.0)]);
        world.streams[0].failing = 1.0;
        world.run_until(5.0, |world| !world.changes.is_empty());
        assert_eq!(world.changes[0].lease.job_type.as_deref(), job_type);
    }
}
