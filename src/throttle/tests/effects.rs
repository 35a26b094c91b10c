//! Tests of what dlqd makes of producers' reports: who listens, what was held back, and relapses during a release.

use serde_json::{Value, json};

use super::world::{QUEUE, Reports, SOURCE, World};
use crate::model::{Globs, Span};
use crate::throttle::{Effect, HeldJobs};

/// A world in which every `charge` job has failed for a moment, so that its throttle has just begun.
fn newly_throttled() -> World {
    let mut world = World::new("", Reports::Finished, &[("charge", 200.0)]);
    world.streams[0].failing = 1.0;
    world.run_until(5.0, |world| world.admit(0) < 1.0);
    world
}

fn effect(world: &World) -> Effect {
    world.controller.list(world.now).remove(0).effect.unwrap()
}

fn send(world: &mut World, report: Value) {
    world.controller.effects_mut().on_report(&serde_json::from_value(report).unwrap(), world.now);
}

fn report_deferred(world: &mut World, producer: &str, jobs: u64) {
    let entry = json!({"source": SOURCE, "queue": QUEUE, "job_type": "charge", "deferred": jobs});
    send(world, json!({"producer": producer, "throttles": [entry]}));
}

fn report_backlog(world: &mut World, jobs: u64) {
    send(world, json!({"producer": "a", "deferred": [{"queue": QUEUE, "job_type": "charge", "jobs": jobs}]}));
}

#[test]
fn a_throttle_is_called_ignored_once_producers_have_had_time_to_answer_and_again_when_they_leave() {
    let mut world = newly_throttled();
    assert_eq!(effect(&world), Effect::default());
    world.run(5.0);
    assert!(effect(&world).is_ignored());

    for producer in ["a", "b", "a"] {
        report_deferred(&mut world, producer, 10);
    }
    assert_eq!(effect(&world).producers, Some(2));
    world.run(15.0);
    assert!(effect(&world).is_ignored());
    assert_eq!(effect(&world).held, Some(HeldJobs { deferred: 30, ..HeldJobs::default() }));
}

#[test]
fn a_poller_without_an_id_or_a_webhook_may_obey_so_the_listeners_are_unknown() {
    let mut world = newly_throttled();
    world.controller.effects_mut().on_poll(None, world.now);
    world.run(59.0);
    assert_eq!(effect(&world).producers, None);
    world.run(1.0);
    assert_eq!(effect(&world).producers, Some(0));
    for (queue, producers) in [("other", Some(0)), (QUEUE, None)] {
        world.controller.effects_mut().set_webhook_queues(vec![Globs::new([queue])]);
        assert_eq!(effect(&world).producers, producers);
    }
}

#[test]
fn a_report_on_a_throttle_that_dlqd_never_published_is_dropped() {
    let mut world = newly_throttled();
    let entry = json!({"source": SOURCE, "queue": "ann@example.com", "refused": 5});
    send(&mut world, json!({"producer": "a", "throttles": [entry], "deferred": [{"queue": "other", "jobs": 5}]}));
    let totals: Vec<_> = world.controller.effects().figures(world.now).map(|figures| figures.total).collect();
    assert_eq!(totals, [HeldJobs::default()]);
}

#[test]
fn an_ended_throttle_shows_its_backlog_through_a_restart_and_a_stale_count_becomes_unknown() {
    let mut world = newly_throttled();
    world.streams[0].failing = 0.0;
    world.run_until(60.0, |world| world.admit(0) == 1.0);
    world.restart(Span::from_secs(5));
    let still_deferred = |world: &World| world.controller.effects().ended(world.now)[0].effect.still_deferred;

    report_backlog(&mut world, 700);
    assert_eq!(still_deferred(&world), Some(700));
    world.run(15.0);
    assert_eq!(still_deferred(&world), None);
    report_backlog(&mut world, 0);
    world.run(60.0);
    assert_eq!(still_deferred(&world), Some(0));
}

#[test]
fn a_relapse_is_cut_within_a_second_while_deferred_jobs_are_released() {
    // The alert is still firing after the short release, and has resolved after the long one.
    for release_seconds in [12, 120] {
        let mut world = newly_throttled();
        world.run(60.0);
        world.streams[0].failing = 0.0;
        world.run_until(20.0, |world| world.admit(0) == 1.0);
        world.streams[0].rate = 2000.0;
        for _ in 0..release_seconds {
            report_backlog(&mut world, 100_000);
            world.run(1.0);
        }
        world.streams[0].failing = 1.0;
        world.run_until(1.0, |world| world.admit(0) < 0.1);
    }
}
