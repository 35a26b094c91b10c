//! `[throttle.policies]`, critical job types and report-only.

use super::world::{Reports, World, settings};
use crate::model::{AlertState, Nature};
use crate::throttle::Transition::{Engaged, Released};

const CRITICAL: &str = "[detect.rules.pay]\njob_type = 'pay'\ncritical = true\n";

fn admits<const N: usize>(world: &World) -> [f64; N] {
    std::array::from_fn(|stream| world.admit(stream))
}

#[test]
fn a_policy_slows_a_spike_whose_share_is_small_or_unknown_until_the_alert_resolves() {
    for reports in [Reports::Never, Reports::Finished] {
        let config = "[throttle.policies.slow]\njob_type = 'send-*'\nadmit = 0.25";
        let mut world = World::new(config, reports, &[("send-mail", 100.0), ("other", 10.0)]);
        world.streams[0].failing = 0.2;
        world.run_until(5.0, |world| !world.alerts.is_empty());
        assert_eq!(admits(&world), [0.25, 1.0]);
        world.run(900.0);
        assert_eq!(world.steps(), [(Engaged, 0.25)], "{}", world.story());
        world.streams[0].failing = 0.0;
        world.run_until(90.0, |world| world.admit(0) == 1.0);
        assert_eq!(world.alert_count(AlertState::Firing), 1, "{}", world.story());
    }
}

#[test]
fn a_policy_without_admit_keeps_a_trickle_with_no_throughput_to_go_by() {
    let mut world = World::new("[throttle.policies.all]\nqueue = 'jobs'", Reports::Never, &[("charge", 200.0)]);
    world.streams[0].failing = 1.0;
    world.run(600.0);
    assert!(world.admit(0) <= 0.02 && world.alert_count(AlertState::Resolved) == 0, "{}", world.story());
    world.streams[0].failing = 0.0;
    world.run_until(90.0, |world| world.admit(0) == 1.0);
}

#[test]
fn the_most_exact_policy_wins_and_one_can_exempt() {
    let config = "[throttle.policies.wide]\nadmit = 0.5\n[throttle.policies.narrow]\njob_type = 'b*'\nadmit = 0.2
                  [throttle.policies.exempt]\njob_type = 'bc'\nadmit = 1
                  [throttle.policies.tenth]\njob_type = ['d', 'e']\nadmit = 0.1\nfailure_share = 0.25";
    let mut world = World::new(config, Reports::Finished, &["a", "b", "bc", "d", "e"].map(|name| (name, 50.0)));
    world.streams.iter_mut().zip([1.0, 1.0, 1.0, 0.4, 0.05]).for_each(|(stream, share)| stream.failing = share);
    world.run(60.0);
    assert_eq!(admits(&world), [0.5, 0.2, 1.0, 0.1, 1.0], "{}", world.story());
}

#[test]
fn a_failing_version_is_paused_and_probed_while_the_others_flow() {
    for reports in [Reports::Finished, Reports::Published, Reports::Never] {
        let config = "[throttle.policies.schema]\nversion = '*'\nadmit = 0";
        let mut world = World::new(config, reports, &[("order@1", 40.0), ("order@2", 0.0)]);
        world.streams[1].rate = 60.0;
        world.streams[1].failing = 1.0;
        world.run_until(3.0, |world| world.admit(1) == 0.0);
        world.run(600.0);
        let story = format!("{reports:?}\n{}", world.story());
        assert!(world.streams[0].refused == 0 && world.streams[1].deaths < 150, "{story}");
        assert_eq!(world.count(Released), 0, "{story}");

        // No deploy is announced, so only a probe can find out.
        world.streams[1].failing = 0.0;
        world.run_until(240.0, |world| world.admit(1) == 1.0);
    }
}

#[test]
fn a_deploy_ends_a_pause_without_waiting_for_the_next_probe() {
    let config = "[throttle.policies.schema]\nversion = '2'\nadmit = 0\nprobe_after = '1h'";
    let mut world = World::new(config, Reports::Finished, &[("order@1", 100.0), ("order@2", 50.0)]);
    world.streams[1].failing = 1.0;
    world.run(600.0);
    assert_eq!(world.steps(), [(Engaged, 0.0)], "{}", world.story());
    world.streams[1].failing = 0.0;
    world.deploy("fixed");
    world.run_until(45.0, |world| world.admit(1) == 1.0);
}

#[test]
fn a_transient_outage_sheds_low_priority_job_types_and_a_bug_does_not() {
    let config =
        format!("{CRITICAL}[throttle.policies.outage]\nnature = 'transient'\nshed = ['p*', 'digest']\nadmit = 0");
    for (nature, shed) in [(Nature::Transient, 0.0), (Nature::Persistent, 1.0)] {
        let streams = ["sync", "promo", "digest", "pay", "login"].map(|name| (name, 20.0));
        let mut world = World::new(&config, Reports::Finished, &streams);
        for stream in &mut world.streams[..2] {
            stream.failing = 0.2;
            stream.nature = nature;
        }
        world.run(120.0);
        assert_eq!(admits(&world), [1.0, shed, shed, 1.0, 1.0], "{}", world.story());
        world.streams.iter_mut().for_each(|stream| stream.failing = 0.0);
        world.run_until(90.0, |world| admits(world) == [1.0; 5]);
    }
}

#[test]
fn a_critical_job_type_is_throttled_only_by_a_policy_that_spells_it_out() {
    let policy = |job_type| format!("[throttle.policies.p]\njob_type = '{job_type}'\nadmit = 0.5");
    for (policy, admit) in [(String::new(), 1.0), (policy("*"), 1.0), (policy("pa?"), 1.0), (policy("pay"), 0.5)] {
        let mut world = World::new(&format!("{CRITICAL}{policy}"), Reports::Finished, &[("pay", 50.0)]);
        world.streams[0].failing = 1.0;
        world.run(30.0);
        assert_eq!(world.admit(0), admit, "{policy}\n{}", world.story());
    }
}

#[test]
fn report_only_shows_the_whole_course_and_tells_no_producer() {
    let mut world = World::new("throttle.report_only = true", Reports::Finished, &[("charge", 200.0)]);
    world.streams[0].failing = 1.0;
    world.run(30.0);
    assert!(matches!(&world.controller.list(world.now)[..], [it] if it.report_only && it.lease.admit == 0.01));
    world.streams[0].failing = 0.0;
    world.run(30.0);
    assert!(world.changes.iter().all(|change| change.report_only) && world.streams[0].refused == 0);
    assert_eq!([world.count(Engaged), world.count(Released)], [1, 1]);
}

#[test]
fn a_report_only_policy_leaves_the_default_in_force() {
    let config = "[throttle.policies.trial]\nadmit = 0.3\nreport_only = true";
    let mut world = World::new(config, Reports::Finished, &[("charge", 200.0)]);
    world.streams[0].failing = 1.0;
    world.run(30.0);
    let shown: Vec<_> = world.controller.list(world.now).iter().map(|it| (it.report_only, it.lease.admit)).collect();
    assert_eq!((world.admit(0), shown), (0.01, vec![(false, 0.01), (true, 0.3)]));
}

#[test]
fn a_reload_changes_and_releases_what_is_in_force() {
    let mut world = World::new("", Reports::Finished, &[("charge", 200.0)]);
    world.streams[0].failing = 1.0;
    let policy = |admit| format!("[throttle.policies.p]\nadmit = {admit}");
    let off = "throttle.automatic = false".to_owned();
    let report_only = "throttle.report_only = true".to_owned();
    for (config, admit) in
        [(policy(0.3), 0.3), (policy(0.6), 0.6), (off, 1.0), (String::new(), 0.01), (report_only, 1.0)]
    {
        world.reconfigure(&config);
        world.run(15.0);
        assert_eq!(world.admit(0), admit, "{config}\n{}", world.story());
        let last_told = world.changes.iter().rfind(|change| !change.report_only).unwrap();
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
