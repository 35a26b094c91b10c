//! Renewal, restarts, the clock, and throttles set by hand.

use super::world::{QUEUE, Reports, SOURCE, World};
use crate::model::{SourceStatus, Span};
use crate::throttle::Transition::{Changed, Engaged, Released, Renewed};
use crate::throttle::{Manual, Scope, Selection};

fn throttled() -> World {
    let mut world = World::new("", Reports::Finished, &[("charge", 200.0), ("email", 20.0)]);
    world.streams[0].failing = 1.0;
    world.run(20.0);
    assert_eq!(world.admit(0), 0.01);
    world.changes.clear();
    world
}

fn set(world: &mut World, job_type: Option<&str>, admit: f64, seconds: i64) {
    let scope = Scope { source: SOURCE.into(), queue: QUEUE.into(), job_type: job_type.map(Into::into), version: None };
    let manual =
        Manual { scope, admit, duration: Span::from_secs(seconds), by: "ana".into(), reason: "migration".into() };
    world.controller.set(manual, world.now).unwrap();
    world.poll();
}

fn clear(world: &mut World, job_type: Option<&str>) -> usize {
    let which = Selection { source: None, queue: QUEUE.into(), job_type: job_type.map(Into::into), version: None };
    let ended = world.controller.clear(&which, Span::from_mins(1), "ben", "", world.now).len();
    world.poll();
    ended
}

fn last_reason(world: &World) -> &str {
    &world.changes.last().unwrap().lease.reason
}

#[test]
fn a_lease_is_renewed_three_times_in_its_length() {
    let mut world = throttled();
    world.run(60.0);
    assert!(world.changes.iter().all(|change| change.transition == Renewed && change.lease.ttl_seconds == 30));
    assert_eq!(world.changes.len(), 6);
}

#[test]
fn a_short_restart_keeps_the_lease_and_recovery_still_follows() {
    let mut world = throttled();
    world.restart(Span::from_secs(5));
    assert_eq!((world.count(Renewed), world.admit(0)), (1, 0.01));
    world.run(60.0);
    assert_eq!(world.steps(), [], "{}", world.story());
    world.streams[0].failing = 0.0;
    world.run_until(20.0, |world| world.admit(0) == 1.0);
}

#[test]
fn a_lease_that_lapsed_during_a_restart_is_released_and_returns_only_on_new_evidence() {
    for (failing, steps) in [(0.0, &[(Released, 1.0)][..]), (1.0, &[(Released, 1.0), (Engaged, 0.01)])] {
        let mut world = throttled();
        world.streams[0].failing = failing;
        world.restart(Span::from_secs(45));
        assert_eq!(world.steps(), [(Released, 1.0)]);
        world.run(5.0);
        assert_eq!(world.steps(), steps, "{}", world.story());
    }
}

#[test]
fn a_source_out_of_sight_holds_the_throttle_for_one_lease() {
    let mut world = throttled();
    world.see(SourceStatus::Down);
    assert_eq!(world.run_until(31.0, |world| world.admit(0) == 1.0), 30.0);
    assert!(last_reason(&world).contains("could not see"));
    world.run(60.0);
    world.see(SourceStatus::Up);
    world.run_until(2.0, |world| world.admit(0) == 0.01);
    world.see(SourceStatus::Removed);
    world.run(0.2);
    assert_eq!(world.steps(), [(Released, 1.0), (Engaged, 0.01), (Released, 1.0)]);
}

#[test]
fn a_jump_of_the_clock_neither_ends_nor_stretches_a_throttle() {
    for by_millis in [-7_200_000, 7_200_000] {
        let mut world = throttled();
        set(&mut world, Some("email"), 0.5, 100);
        world.set_clock(by_millis);
        world.run(60.0);
        assert_eq!([world.admit(0), world.admit(1)], [0.01, 0.5], "{}", world.story());
        assert!(world.count(Renewed) >= 10);
        world.streams[0].failing = 0.0;
        world.run(40.1);
        assert_eq!([world.admit(0), world.admit(1)], [1.0, 1.0], "{}", world.story());
    }
}

#[test]
fn one_set_by_hand_records_who_and_why_outlives_a_restart_and_expires() {
    let mut world = World::new("", Reports::Finished, &[("charge", 20.0), ("email", 20.0)]);
    set(&mut world, Some("email"), 0.0, 120);
    assert_eq!((world.admit(0), world.admit(1), last_reason(&world)), (1.0, 0.0, "set by ana: migration"));
    world.restart(Span::from_secs(100));
    assert_eq!(world.controller.leases(world.now)[0].ttl_seconds, 20);
    world.restart(Span::from_secs(100));
    assert_eq!(world.steps(), [(Engaged, 0.0), (Released, 1.0)]);
    assert_eq!(last_reason(&world), "expired: set by ana: migration");
}

#[test]
fn one_set_by_hand_replaces_the_automatic_one_of_its_scope_only() {
    let mut world = throttled();
    set(&mut world, None, 0.8, 600);
    assert_eq!([world.admit(0), world.admit(1)], [0.01, 0.8]);
    set(&mut world, Some("charge"), 0.5, 600);
    world.run(60.0);
    assert_eq!(world.admit(0), 0.5);
    assert_eq!(clear(&mut world, Some("charge")), 1);
    assert_eq!(world.steps(), [(Engaged, 0.8), (Changed, 0.5), (Changed, 0.01)]);
}

#[test]
fn clearing_an_automatic_throttle_keeps_it_off_for_a_time() {
    let mut world = throttled();
    assert_eq!(clear(&mut world, Some("email")), 0);
    assert_eq!(clear(&mut world, None), 1);
    assert_eq!((world.steps(), last_reason(&world)), (vec![(Released, 1.0)], "cleared by ben"));
    world.restart(Span::ZERO);
    assert_eq!(world.run_until(61.0, |world| world.admit(0) < 1.0), 60.0);
    assert_eq!(world.steps(), [(Released, 1.0), (Engaged, 0.01)]);
}

#[test]
fn an_exemption_lifts_every_automatic_throttle_within_it_until_it_is_cleared() {
    let mut world = throttled();
    set(&mut world, None, 1.0, 600);
    assert!(world.controller.leases(world.now).is_empty() && world.controller.list(world.now).len() == 1);
    assert_eq!(clear(&mut world, None), 1);
    assert_eq!(world.admit(0), 0.01);
}
