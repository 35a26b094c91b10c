//! Tests of what dlqd makes of producers' reports: who listens, what was held back, and relapses during a release.

use serde_json::{Value, json};

use super::test_bed::{QUEUE, Reporting, SOURCE, TestBed};
use crate::model::{Globs, Span};
use crate::throttle::{Effect, HeldJobs};

/// A test bed in which every `charge` job has failed for a moment, so that its throttle has just begun.
fn newly_throttled() -> TestBed {
    let mut bed = TestBed::new("", Reporting::Finished, &[("charge", 200.0)]);
    bed.streams[0].failing = 1.0;
    bed.run_until(5.0, |bed| bed.admit(0) < 1.0);
    bed
}

fn effect(bed: &TestBed) -> Effect {
    bed.controller.list(bed.now).remove(0).effect.unwrap()
}

fn send(bed: &mut TestBed, report: Value) {
    bed.controller.effects_mut().on_report(&serde_json::from_value(report).unwrap(), |_| true, bed.now);
}

fn report_deferred(bed: &mut TestBed, producer: &str, jobs: u64) {
    let entry = json!({"source": SOURCE, "queue": QUEUE, "job_type": "charge", "deferred": jobs});
    send(bed, json!({"producer": producer, "throttles": [entry]}));
}

fn report_backlog(bed: &mut TestBed, jobs: u64) {
    send(bed, json!({"producer": "a", "deferred": [{"queue": QUEUE, "job_type": "charge", "jobs": jobs}]}));
}

#[test]
fn a_throttle_is_called_ignored_once_producers_have_had_time_to_answer_and_again_when_they_leave() {
    let mut bed = newly_throttled();
    assert_eq!(effect(&bed), Effect::default());
    bed.run(5.0);
    assert!(effect(&bed).is_ignored());

    for producer in ["a", "b", "a"] {
        report_deferred(&mut bed, producer, 10);
    }
    assert_eq!(effect(&bed).producers, Some(2));
    bed.run(15.0);
    assert!(effect(&bed).is_ignored());
    assert_eq!(effect(&bed).held, Some(HeldJobs { deferred: 30, ..HeldJobs::default() }));
}

#[test]
fn a_poller_without_an_id_or_a_webhook_may_obey_so_the_listeners_are_unknown() {
    let mut bed = newly_throttled();
    bed.controller.effects_mut().on_poll(None, bed.now);
    bed.run(59.0);
    assert_eq!(effect(&bed).producers, None);
    bed.run(1.0);
    assert_eq!(effect(&bed).producers, Some(0));
    for (queue, producers) in [("other", Some(0)), (QUEUE, None)] {
        bed.controller.effects_mut().set_webhook_queues(vec![Globs::new([queue])]);
        assert_eq!(effect(&bed).producers, producers);
    }
}

#[test]
fn a_report_on_a_throttle_that_dlqd_never_published_is_dropped() {
    let mut bed = newly_throttled();
    let entry = json!({"source": SOURCE, "queue": "ann@example.com", "refused": 5});
    send(&mut bed, json!({"producer": "a", "throttles": [entry], "deferred": [{"queue": "other", "jobs": 5}]}));
    let totals: Vec<_> = bed.controller.effects().figures(bed.now).map(|figures| figures.total).collect();
    assert_eq!(totals, [HeldJobs::default()]);
}

#[test]
fn an_ended_throttle_shows_its_backlog_through_a_restart_and_a_stale_count_becomes_unknown() {
    let mut bed = newly_throttled();
    bed.streams[0].failing = 0.0;
    bed.run_until(60.0, |bed| bed.admit(0) == 1.0);
    bed.restart(Span::from_secs(5));
    let still_deferred = |bed: &TestBed| bed.controller.effects().ended(bed.now)[0].effect.still_deferred;

    report_backlog(&mut bed, 700);
    assert_eq!(still_deferred(&bed), Some(700));
    bed.run(15.0);
    assert_eq!(still_deferred(&bed), None);
    report_backlog(&mut bed, 0);
    bed.run(60.0);
    assert_eq!(still_deferred(&bed), Some(0));
}

#[test]
fn a_relapse_is_cut_within_a_second_while_deferred_jobs_are_released() {
    // The alert is still firing after the short release, and has resolved after the long one.
    for release_seconds in [12, 120] {
        let mut bed = newly_throttled();
        bed.run(60.0);
        bed.streams[0].failing = 0.0;
        bed.run_until(20.0, |bed| bed.admit(0) == 1.0);
        bed.streams[0].rate = 2000.0;
        for _ in 0..release_seconds {
            report_backlog(&mut bed, 100_000);
            bed.run(1.0);
        }
        bed.streams[0].failing = 1.0;
        bed.run_until(1.0, |bed| bed.admit(0) < 0.1);
    }
}
