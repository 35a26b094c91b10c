//! Tests of the default throttle: when it engages, and how it recovers.
//!
//! A [`TestBed`] simulates producers and workers. Its streams are numbered in the order given, and times are in
//! seconds.

use super::test_bed::{JobStream, QUEUE, Reporting, TestBed};
use crate::model::{AlertState, Fact, Span, UNKNOWN};
use crate::throttle::Transition::{Changed, Engaged, Released};

const WITH_THROUGHPUT: [Reporting; 2] = [Reporting::Finished, Reporting::Published];

/// Stream 0 has `rate` jobs a second, of which `share` fail. Stream 1 is healthy.
fn failing(reports: Reporting, rate: f64, share: f64) -> TestBed {
    let mut bed = TestBed::new("", reports, &[("charge", rate), ("email", 50.0)]);
    bed.streams[0].failing = share;
    bed
}

#[test]
fn a_bad_deploy_is_cut_at_once_held_without_flapping_and_released_in_steps() {
    for (reports, announced) in WITH_THROUGHPUT.into_iter().flat_map(|reports| [(reports, true), (reports, false)]) {
        let mut bed = failing(reports, 200.0, 1.0);
        if announced {
            bed.deploy("v2");
        }
        bed.run_until(3.1, |bed| bed.admit(0) < 1.0);
        bed.run(117.0);
        bed.streams[0].failing = 0.0;
        bed.run_until(20.0, |bed| bed.admit(0) == 1.0);
        bed.run(300.0);

        let timeline = format!("{reports:?}\n{}", bed.timeline());
        let steps = bed.steps();
        let recovery = [(Changed, 0.1), (Changed, 0.4), (Released, 1.0)];
        assert!(steps.len() <= 5 && steps.ends_with(&recovery) && steps[steps.len() - 4].1 == 0.01, "{timeline}");
        assert!(bed.streams[0].deaths < 24_000 / 25, "{} deaths\n{timeline}", bed.streams[0].deaths);
        assert_eq!(bed.streams[1].held_back, 0);
        assert_eq!(
            [AlertState::Firing, AlertState::Resolved].map(|state| bed.alert_count(state)),
            [1, 1],
            "{timeline}"
        );
    }
}

#[test]
fn the_lease_comes_in_the_same_step_as_the_alert_when_the_share_is_known() {
    let mut bed = failing(Reporting::Finished, 0.0, 1.0);
    bed.streams[0].rate = 200.0;
    bed.run_until(5.0, |bed| !bed.alerts.is_empty());
    assert_eq!(bed.count(Engaged), 1, "{}", bed.timeline());
    assert!(bed.changes[0].lease.reason.contains("jobs failed"), "{}", bed.timeline());
}

#[test]
fn an_alert_never_dilutes_the_failure_share_with_the_jobs_before_the_trouble() {
    for reports in WITH_THROUGHPUT {
        let mut bed = failing(reports, 200.0, 1.0);
        bed.run(2.0);
        bed.deploy("v2");
        let shares: Vec<_> = bed.alerts.iter().filter_map(|alert| alert.evidence.as_ref()?.failure_share).collect();
        assert!(!shares.is_empty() && shares.iter().all(|share| *share > 0.9), "{}", bed.timeline());
    }
}

#[test]
fn a_small_or_unknown_share_throttles_nothing() {
    let cases =
        [(Reporting::Finished, 0.3), (Reporting::Published, 0.3), (Reporting::Finished, 0.02), (Reporting::Never, 1.0)];
    for ((reports, share), seed) in cases.into_iter().flat_map(|case| (0..4).map(move |seed| (case, seed))) {
        let mut bed = failing(reports, 40.0, share);
        bed.seed(seed);
        bed.run(300.0);
        assert!(bed.alert_count(AlertState::Firing) > 0 && bed.changes.is_empty(), "{}", bed.timeline());
    }
}

#[test]
fn one_customers_batch_does_not_slow_the_rest() {
    let mut bed = TestBed::new("", Reporting::Finished, &[("charge", 100.0), ("charge", 0.0)]);
    bed.streams[1].failing = 1.0;
    for _ in 0..10 {
        bed.streams[1].rate = 500.0;
        bed.run(0.3);
        bed.streams[1].rate = 0.0;
        bed.run(12.4);
    }
    assert!(bed.alert_count(AlertState::Firing) > 0 && bed.changes.is_empty(), "{}", bed.timeline());
}

#[test]
fn a_share_that_passes_one_half_long_after_the_alert_engages_it() {
    for reports in WITH_THROUGHPUT {
        let mut bed = failing(reports, 50.0, 0.2);
        bed.run(600.0);
        assert!(bed.changes.is_empty(), "{}", bed.timeline());
        bed.streams[0].failing = 0.9;
        bed.run_until(12.0, |bed| bed.admit(0) < 0.1);
    }
}

#[test]
fn a_share_that_becomes_known_after_the_alert_engages_it() {
    let mut bed = failing(Reporting::Never, 50.0, 1.0);
    bed.run(60.0);
    for _ in 0..3 {
        bed.run(1.0);
        let queue = QUEUE.into();
        let job_type = Some("charge".into());
        bed.record(Fact::Throughput { queue, job_type, count: 50 });
    }
    assert_eq!(bed.count(Engaged), 1, "{}", bed.timeline());
}

#[test]
fn it_is_released_when_only_a_minority_still_fails_though_the_alert_goes_on() {
    let mut bed = failing(Reporting::Finished, 100.0, 1.0);
    bed.run(60.0);
    bed.streams[0].failing = 0.2;
    bed.run_until(90.0, |bed| bed.admit(0) == 1.0);
    bed.run(300.0);
    assert_eq!(bed.count(Engaged), 1, "{}", bed.timeline());
}

#[test]
fn a_share_just_over_one_half_does_not_flap() {
    for (reports, seed) in WITH_THROUGHPUT.into_iter().flat_map(|reports| (0..4).map(move |seed| (reports, seed))) {
        let mut bed = failing(reports, 100.0, 0.6);
        bed.seed(seed);
        bed.run(600.0);
        assert_eq!([bed.count(Engaged), bed.count(Released)], [1, 0], "{}", bed.timeline());
        assert!(bed.steps().len() <= 4 && bed.alert_count(AlertState::Resolved) == 0, "{}", bed.timeline());
    }
}

#[test]
fn deaths_that_come_long_after_publishing_are_not_taken_for_recovery() {
    for reports in WITH_THROUGHPUT {
        let mut bed = failing(reports, 100.0, 0.8);
        bed.streams[0].retries = Span::from_secs(20);
        bed.run(600.0);
        assert_eq!([bed.count(Engaged), bed.count(Released)], [1, 0], "{reports:?}\n{}", bed.timeline());
        assert!(bed.steps().len() <= 4 && bed.admit(0) <= 0.03, "{reports:?}\n{}", bed.timeline());
        bed.streams[0].failing = 0.0;
        bed.run_until(150.0, |bed| bed.admit(0) == 1.0);
    }
}

#[test]
fn trouble_that_comes_with_the_load_is_retried_ever_less_often() {
    let mut bed = failing(Reporting::Finished, 200.0, 0.0);
    bed.streams[0].capacity = Some(100.0);
    bed.run(1800.0);
    let engaged: Vec<_> =
        bed.changes.iter().filter(|change| change.transition == Engaged).map(|change| change.at).collect();
    let gaps: Vec<_> = engaged.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps.is_sorted() && gaps.last() >= Some(&Span::from_mins(10)), "{gaps:?}");
    let JobStream { deaths, admitted, .. } = bed.streams[0];
    assert!(deaths < admitted / 20 && admitted > 1800 * 70, "{deaths} of {admitted}");
    assert_eq!(
        [AlertState::Firing, AlertState::Resolved].map(|state| bed.alert_count(state)),
        [1, 0],
        "{}",
        bed.timeline()
    );
}

#[test]
fn a_slow_job_type_is_never_starved() {
    for rate in [0.05, 0.5, 5.0] {
        let mut bed = failing(Reporting::Finished, rate, 1.0);
        bed.run_until(600.0, |bed| bed.admit(0) < 1.0);
        let before = bed.streams[0].admitted;
        bed.run(1000.0);
        let passed = (bed.streams[0].admitted - before) as f64 / 1000.0;
        assert!(passed >= (0.45 * rate).min(0.5), "{passed} of {rate} a second\n{}", bed.timeline());
        bed.streams[0].failing = 0.0;
        bed.run_until(30.0 + 60.0 / rate, |bed| bed.admit(0) == 1.0);
    }
}

#[test]
fn the_trickle_widens_when_traffic_falls_and_narrows_when_it_returns() {
    let mut bed = failing(Reporting::Finished, 200.0, 1.0);
    bed.run(30.0);
    bed.streams[0].rate = 2.0;
    bed.run_until(240.0, |bed| bed.admit(0) >= 0.125);
    bed.streams[0].rate = 200.0;
    bed.run_until(10.0, |bed| bed.admit(0) <= 0.02);
    assert_eq!(bed.count(Released), 0, "{}", bed.timeline());
}

#[test]
fn a_recovery_goes_on_when_the_traffic_stops_halfway() {
    let mut bed = failing(Reporting::Finished, 200.0, 1.0);
    bed.run(30.0);
    bed.streams[0].failing = 0.0;
    bed.run_until(15.0, |bed| bed.admit(0) == 0.1);
    bed.streams[0].rate = 0.0;
    bed.run_until(61.0, |bed| bed.admit(0) == 1.0);
}

#[test]
fn producers_that_ignore_the_lease_neither_release_it_nor_drive_it_to_nothing() {
    let mut bed = failing(Reporting::Finished, 5.0, 1.0);
    bed.streams[0].ignores_throttles = true;
    bed.run(600.0);
    assert!((0.03..0.5).contains(&bed.admit(0)) && bed.steps().len() <= 4, "{}", bed.timeline());
    bed.streams[0].failing = 0.0;
    bed.run_until(20.0, |bed| bed.admit(0) == 1.0);
}

#[test]
fn dead_letters_without_a_job_type_throttle_the_queue_unless_it_has_critical_jobs() {
    let critical = "[detect.rules.pay]\njob_type = 'pay'\ncritical = true";
    for (config, job_type) in [("", None), (critical, Some(UNKNOWN))] {
        let mut bed = TestBed::new(config, Reporting::Published, &[(UNKNOWN, 50.0)]);
        bed.streams[0].failing = 1.0;
        bed.run_until(5.0, |bed| !bed.changes.is_empty());
        assert_eq!(bed.changes[0].lease.job_type.as_deref(), job_type);
    }
}
