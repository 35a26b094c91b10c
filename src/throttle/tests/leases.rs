//! Tests of leases through renewals, restarts and jumps of the clock, and of throttles set by hand.
//!
//! A [`TestBed`] simulates producers and workers. Its streams are numbered in the order given, and times are in
//! seconds.

use super::test_bed::{QUEUE, Reporting, SOURCE, TestBed};
use crate::model::{SourceStatus, Span};
use crate::throttle::Transition::{Changed, Engaged, Released, Renewed};
use crate::throttle::{ManualThrottle, ThrottleScope, ThrottleSelection};

/// Stream 0 fails and is throttled to 1%. Stream 1 is healthy.
fn throttled() -> TestBed {
    let mut bed = TestBed::new("", Reporting::Finished, &[("charge", 200.0), ("email", 20.0)]);
    bed.streams[0].failing = 1.0;
    bed.run(20.0);
    assert_eq!(bed.admit(0), 0.01);
    bed.changes.clear();
    bed
}

fn set(bed: &mut TestBed, job_type: Option<&str>, admit: f64, seconds: i64) {
    let scope =
        ThrottleScope { source: SOURCE.into(), queue: QUEUE.into(), job_type: job_type.map(Into::into), version: None };
    let manual = ManualThrottle {
        scope,
        admit,
        duration: Span::from_secs(seconds),
        by: "ana".into(),
        reason: "migration".into(),
    };
    bed.controller.set(manual, bed.now).unwrap();
    bed.poll();
}

/// Clears throttles with a hold-off of one minute, and returns how many it ended.
fn clear(bed: &mut TestBed, job_type: Option<&str>) -> usize {
    let which =
        ThrottleSelection { source: None, queue: QUEUE.into(), job_type: job_type.map(Into::into), version: None };
    let ended = bed.controller.clear(&which, Span::from_mins(1), "ben", "", bed.now).len();
    bed.poll();
    ended
}

fn last_reason(bed: &TestBed) -> &str {
    &bed.changes.last().unwrap().lease.reason
}

#[test]
fn a_lease_is_renewed_three_times_in_its_length() {
    let mut bed = throttled();
    bed.run(60.0);
    assert!(bed.changes.iter().all(|change| change.transition == Renewed && change.lease.ttl_seconds == 30));
    assert_eq!(bed.changes.len(), 6);
}

#[test]
fn a_short_restart_keeps_the_lease_and_recovery_still_follows() {
    let mut bed = throttled();
    bed.restart(Span::from_secs(5));
    assert_eq!((bed.count(Renewed), bed.admit(0)), (1, 0.01));
    bed.run(60.0);
    assert_eq!(bed.steps(), [], "{}", bed.timeline());
    bed.streams[0].failing = 0.0;
    bed.run_until(20.0, |bed| bed.admit(0) == 1.0);
}

#[test]
fn a_lease_that_lapsed_during_a_restart_is_released_and_returns_only_on_new_evidence() {
    for (failing, steps) in [(0.0, &[(Released, 1.0)][..]), (1.0, &[(Released, 1.0), (Engaged, 0.01)])] {
        let mut bed = throttled();
        bed.streams[0].failing = failing;
        bed.restart(Span::from_secs(45));
        assert_eq!(bed.steps(), [(Released, 1.0)]);
        bed.run(5.0);
        assert_eq!(bed.steps(), steps, "{}", bed.timeline());
    }
}

#[test]
fn a_source_that_is_down_keeps_the_throttle_for_one_lease() {
    let mut bed = throttled();
    bed.set_source_status(SourceStatus::Down);
    assert_eq!(bed.run_until(31.0, |bed| bed.admit(0) == 1.0), 30.0);
    assert!(last_reason(&bed).contains("could not see"));
    bed.run(60.0);
    bed.set_source_status(SourceStatus::Up);
    bed.run_until(2.0, |bed| bed.admit(0) == 0.01);
    bed.set_source_status(SourceStatus::Removed);
    bed.run(0.2);
    assert_eq!(bed.steps(), [(Released, 1.0), (Engaged, 0.01), (Released, 1.0)]);
}

#[test]
fn a_jump_of_the_clock_neither_ends_nor_stretches_a_throttle() {
    for by_millis in [-7_200_000, 7_200_000] {
        let mut bed = throttled();
        set(&mut bed, Some("email"), 0.5, 100);
        bed.set_clock(by_millis);
        bed.run(60.0);
        assert_eq!([bed.admit(0), bed.admit(1)], [0.01, 0.5], "{}", bed.timeline());
        assert!(bed.count(Renewed) >= 10);
        bed.streams[0].failing = 0.0;
        bed.run(40.1);
        assert_eq!([bed.admit(0), bed.admit(1)], [1.0, 1.0], "{}", bed.timeline());
    }
}

#[test]
fn one_set_by_hand_records_who_and_why_outlives_a_restart_and_expires() {
    let mut bed = TestBed::new("", Reporting::Finished, &[("charge", 20.0), ("email", 20.0)]);
    set(&mut bed, Some("email"), 0.0, 120);
    assert_eq!((bed.admit(0), bed.admit(1), last_reason(&bed)), (1.0, 0.0, "set by ana: migration"));
    bed.restart(Span::from_secs(100));
    assert_eq!(bed.controller.leases(bed.now)[0].ttl_seconds, 20);
    bed.restart(Span::from_secs(100));
    assert_eq!(bed.steps(), [(Engaged, 0.0), (Released, 1.0)]);
    assert_eq!(last_reason(&bed), "expired: set by ana: migration");
}

#[test]
fn one_set_by_hand_replaces_the_automatic_one_of_its_scope_only() {
    let mut bed = throttled();
    set(&mut bed, None, 0.8, 600);
    assert_eq!([bed.admit(0), bed.admit(1)], [0.01, 0.8]);
    set(&mut bed, Some("charge"), 0.5, 600);
    bed.run(60.0);
    assert_eq!(bed.admit(0), 0.5);
    assert_eq!(clear(&mut bed, Some("charge")), 1);
    assert_eq!(bed.steps(), [(Engaged, 0.8), (Changed, 0.5), (Changed, 0.01)]);
}

#[test]
fn clearing_an_automatic_throttle_keeps_it_off_for_a_time() {
    let mut bed = throttled();
    assert_eq!(clear(&mut bed, Some("email")), 0);
    assert_eq!(clear(&mut bed, None), 1);
    assert_eq!((bed.steps(), last_reason(&bed)), (vec![(Released, 1.0)], "cleared by ben"));
    bed.restart(Span::ZERO);
    assert_eq!(bed.run_until(61.0, |bed| bed.admit(0) < 1.0), 60.0);
    assert_eq!(bed.steps(), [(Released, 1.0), (Engaged, 0.01)]);
}

#[test]
fn an_exemption_lifts_every_automatic_throttle_within_it_until_it_is_cleared() {
    let mut bed = throttled();
    set(&mut bed, None, 1.0, 600);
    assert!(bed.controller.leases(bed.now).is_empty() && bed.controller.list(bed.now).len() == 1);
    assert_eq!(clear(&mut bed, None), 1);
    assert_eq!(bed.admit(0), 0.01);
}
