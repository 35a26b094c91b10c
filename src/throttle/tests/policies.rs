//! Tests of `[throttle.policies]`, of critical job types, and of throttles that only report.
//!
//! A [`TestBed`] simulates producers and workers. Its streams are numbered in the order given, and times are in
//! seconds.

use super::test_bed::{Reporting, TestBed, settings};
use crate::model::{AlertState, Nature};
use crate::throttle::Transition::{Engaged, Released};

const CRITICAL: &str = "[detect.rules.pay]\njob_type = 'pay'\ncritical = true\n";

/// The share that each stream is told to let through.
fn admits<const N: usize>(bed: &TestBed) -> [f64; N] {
    std::array::from_fn(|stream| bed.admit(stream))
}

#[test]
fn a_policy_slows_a_spike_whose_share_is_small_or_unknown_until_the_alert_resolves() {
    for reports in [Reporting::Never, Reporting::Finished] {
        let config = "[throttle.policies.slow]\njob_type = 'send-*'\nadmit = 0.25";
        let mut bed = TestBed::new(config, reports, &[("send-mail", 100.0), ("other", 10.0)]);
        bed.streams[0].failing = 0.2;
        bed.run_until(5.0, |bed| !bed.alerts.is_empty());
        assert_eq!(admits(&bed), [0.25, 1.0]);
        bed.run(900.0);
        assert_eq!(bed.steps(), [(Engaged, 0.25)], "{}", bed.timeline());
        bed.streams[0].failing = 0.0;
        bed.run_until(90.0, |bed| bed.admit(0) == 1.0);
        assert_eq!(bed.alert_count(AlertState::Firing), 1, "{}", bed.timeline());
    }
}

#[test]
fn a_policy_without_admit_keeps_a_trickle_with_no_throughput_to_go_by() {
    let mut bed = TestBed::new("[throttle.policies.all]\nqueue = 'jobs'", Reporting::Never, &[("charge", 200.0)]);
    bed.streams[0].failing = 1.0;
    bed.run(600.0);
    assert!(bed.admit(0) <= 0.02 && bed.alert_count(AlertState::Resolved) == 0, "{}", bed.timeline());
    bed.streams[0].failing = 0.0;
    bed.run_until(90.0, |bed| bed.admit(0) == 1.0);
}

#[test]
fn the_most_exact_policy_wins_and_one_can_exempt() {
    let config = "[throttle.policies.wide]\nadmit = 0.5\n[throttle.policies.narrow]\njob_type = 'b*'\nadmit = 0.2
                  [throttle.policies.exempt]\njob_type = 'bc'\nadmit = 1
                  [throttle.policies.tenth]\njob_type = ['d', 'e']\nadmit = 0.1\nfailure_share = 0.25";
    let mut bed = TestBed::new(config, Reporting::Finished, &["a", "b", "bc", "d", "e"].map(|name| (name, 50.0)));
    for (stream, share) in bed.streams.iter_mut().zip([1.0, 1.0, 1.0, 0.4, 0.05]) {
        stream.failing = share;
    }
    bed.run(60.0);
    assert_eq!(admits(&bed), [0.5, 0.2, 1.0, 0.1, 1.0], "{}", bed.timeline());
}

#[test]
fn a_failing_version_is_paused_and_probed_while_the_others_flow() {
    for reports in [Reporting::Finished, Reporting::Published, Reporting::Never] {
        let config = "[throttle.policies.schema]\nversion = '*'\nadmit = 0";
        let mut bed = TestBed::new(config, reports, &[("order@1", 40.0), ("order@2", 0.0)]);
        bed.streams[1].rate = 60.0;
        bed.streams[1].failing = 1.0;
        bed.run_until(3.0, |bed| bed.admit(1) == 0.0);
        bed.run(600.0);
        let timeline = format!("{reports:?}\n{}", bed.timeline());
        assert!(bed.streams[0].held_back == 0 && bed.streams[1].deaths < 150, "{timeline}");
        assert_eq!(bed.count(Released), 0, "{timeline}");

        // No deploy is announced, so only a probe can find out.
        bed.streams[1].failing = 0.0;
        bed.run_until(240.0, |bed| bed.admit(1) == 1.0);
    }
}

#[test]
fn a_deploy_ends_a_pause_without_waiting_for_the_next_probe() {
    let config = "[throttle.policies.schema]\nversion = '2'\nadmit = 0\nprobe_after = '1h'";
    let mut bed = TestBed::new(config, Reporting::Finished, &[("order@1", 100.0), ("order@2", 50.0)]);
    bed.streams[1].failing = 1.0;
    bed.run(600.0);
    assert_eq!(bed.steps(), [(Engaged, 0.0)], "{}", bed.timeline());
    bed.streams[1].failing = 0.0;
    bed.deploy("fixed");
    bed.run_until(45.0, |bed| bed.admit(1) == 1.0);
}

#[test]
fn a_transient_outage_sheds_low_priority_job_types_and_a_bug_does_not() {
    let config =
        format!("{CRITICAL}[throttle.policies.outage]\nnature = 'transient'\nshed = ['p*', 'digest']\nadmit = 0");
    for (nature, shed) in [(Nature::Transient, 0.0), (Nature::Persistent, 1.0)] {
        let streams = ["sync", "promo", "digest", "pay", "login"].map(|name| (name, 20.0));
        let mut bed = TestBed::new(&config, Reporting::Finished, &streams);
        for stream in &mut bed.streams[..2] {
            stream.failing = 0.2;
            stream.nature = nature;
        }
        bed.run(120.0);
        assert_eq!(admits(&bed), [1.0, shed, shed, 1.0, 1.0], "{}", bed.timeline());
        for stream in &mut bed.streams {
            stream.failing = 0.0;
        }
        bed.run_until(90.0, |bed| admits(bed) == [1.0; 5]);
    }
}

#[test]
fn a_critical_job_type_is_throttled_only_by_a_policy_that_names_it_exactly() {
    let policy = |job_type| format!("[throttle.policies.p]\njob_type = '{job_type}'\nadmit = 0.5");
    for (policy, admit) in [(String::new(), 1.0), (policy("*"), 1.0), (policy("pa?"), 1.0), (policy("pay"), 0.5)] {
        let mut bed = TestBed::new(&format!("{CRITICAL}{policy}"), Reporting::Finished, &[("pay", 50.0)]);
        bed.streams[0].failing = 1.0;
        bed.run(30.0);
        assert_eq!(bed.admit(0), admit, "{policy}\n{}", bed.timeline());
    }
}

#[test]
fn report_only_shows_the_whole_course_and_tells_no_producer() {
    let mut bed = TestBed::new("throttle.report_only = true", Reporting::Finished, &[("charge", 200.0)]);
    bed.streams[0].failing = 1.0;
    bed.run(30.0);
    assert!(matches!(&bed.controller.list(bed.now)[..], [only] if only.report_only && only.lease.admit == 0.01));
    bed.streams[0].failing = 0.0;
    bed.run(30.0);
    assert!(bed.changes.iter().all(|change| change.report_only) && bed.streams[0].held_back == 0);
    assert_eq!([bed.count(Engaged), bed.count(Released)], [1, 1]);
}

#[test]
fn a_report_only_policy_leaves_the_default_in_force() {
    let config = "[throttle.policies.trial]\nadmit = 0.3\nreport_only = true";
    let mut bed = TestBed::new(config, Reporting::Finished, &[("charge", 200.0)]);
    bed.streams[0].failing = 1.0;
    bed.run(30.0);
    let shown: Vec<_> =
        bed.controller.list(bed.now).iter().map(|throttle| (throttle.report_only, throttle.lease.admit)).collect();
    assert_eq!((bed.admit(0), shown), (0.01, vec![(false, 0.01), (true, 0.3)]));
}

#[test]
fn a_reload_changes_and_releases_what_is_in_force() {
    let mut bed = TestBed::new("", Reporting::Finished, &[("charge", 200.0)]);
    bed.streams[0].failing = 1.0;
    let policy = |admit| format!("[throttle.policies.p]\nadmit = {admit}");
    let off = "throttle.automatic = false".to_owned();
    let report_only = "throttle.report_only = true".to_owned();
    for (config, admit) in
        [(policy(0.3), 0.3), (policy(0.6), 0.6), (off, 1.0), (String::new(), 0.01), (report_only, 1.0)]
    {
        bed.reconfigure(&config);
        bed.run(15.0);
        assert_eq!(bed.admit(0), admit, "{config}\n{}", bed.timeline());
        let last_told = bed.changes.iter().rfind(|change| !change.report_only).unwrap();
        assert_eq!(last_told.lease.admit, admit);
    }
}

#[test]
fn a_setting_that_cannot_work_is_refused_by_name() {
    for (keys, named) in [
        ("admit = 25", "p.admit"),
        ("admit = nan", "p.admit"),
        ("failure_share = 1", "p.failure_share"),
        ("shed = 'a'", "p.admit"),
        ("shed = 'a'\nadmit = 0\nversion = '2'", "p.version"),
        ("shed_queue = 'a'", "p.shed_queue"),
        ("shed = 'a'\nadmit = 0\nshed_queue = 'a*'", "p.shed_queue"),
        ("admit = 0.5\nprobe_after = '1m'", "p.probe_after"),
        ("admitt = 0.5", "admitt"),
        ("[throttle]\nlease = '1s'", "throttle.lease"),
    ] {
        let problem = settings(&format!("[throttle.policies.p]\n{keys}")).err().unwrap();
        assert!(problem.contains(named), "{problem}");
    }
}
