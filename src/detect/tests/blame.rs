//! Which deploy, if any, is named.

use super::*;
use AlertState::{Firing, Resolved, Updated};
use Rule::{Regression, Spike};

const ONSET: f64 = 6.0 * HOUR;

fn versioned(cause: &str, version: Option<&str>) -> Death {
    Death { version: version.map(Into::into), ..death(cause) }
}

/// A usual trickle with one version, then ten minutes of trouble with another.
fn trouble(before: Option<&str>, during: Option<&str>) -> History {
    let mut history = History::new();
    history.flow(0.0..ONSET, 0.002, &versioned("usual", before));
    history.stream(ONSET..ONSET + 600.0, 0.5, &versioned("broken", during));
    history
}

#[track_caller]
fn blamed(history: &History) -> Option<String> {
    history.run().one(ONSET..ONSET + 30.0).version.as_deref().map(String::from)
}

#[test]
fn the_last_deploy_before_the_onset_is_blamed() {
    let mut history = trouble(None, None);
    history.deploy(ONSET - 900.0, "v1").deploy(ONSET - 120.0, "v2").deploy(ONSET + 15.0, "v3");
    assert_eq!(blamed(&history).as_deref(), Some("v2"));
    assert_eq!(
        history.run().0[0].summary,
        "7 dead letters in the last 12s, where less than 1 is usual. It began 2m after shop v2 was deployed."
    );
}

#[test]
fn a_later_older_or_foreign_deploy_is_not_blamed() {
    assert_eq!(blamed(trouble(None, None).deploy(ONSET + 10.0, "v2")), None);
    assert_eq!(blamed(trouble(None, None).deploy(ONSET + 90.0, "v2")), None);
    assert_eq!(blamed(trouble(None, None).deploy(ONSET - HOUR, "v2")), None);
    assert_eq!(blamed(trouble(None, None).at(ONSET - 60.0, deploy("mail", "v2", "mail-*"))), None);
    assert_eq!(blamed(trouble(Some("v1"), Some("v1")).deploy(ONSET + 90.0, "v2")), None);
}

#[test]
fn a_deploy_is_matched_on_the_queue_that_producers_write_to() {
    let mut history = History::new();
    let letter = Death { queue: "orders.dlt".into(), origin: Some(QUEUE.into()), ..death("x") };
    history.deploy(ONSET - 60.0, "v2").stream(ONSET..ONSET + 60.0, 5.0, &letter);
    assert_eq!(history.run().one(ONSET..ONSET + 30.0).origin.as_deref(), Some(QUEUE));
    assert_eq!(blamed(&history).as_deref(), Some("v2"));
}

#[test]
fn a_late_notice_updates_the_alert_and_does_not_page_again() {
    let mut history = trouble(None, None);
    let changes = history.late(ONSET - 30.0, ONSET + 300.0, deploy("shop", "v2", QUEUE)).run();
    assert_eq!(changes.story(), [(Firing, Spike), (Updated, Regression), (Resolved, Regression)]);
    assert_eq!((changes.0[1].at, changes.0[1].severity), (time(ONSET + 300.0), changes.0[0].severity));
    assert_eq!(changes.0[1].key(), changes.0[0].key());
}

#[test]
fn a_notice_stamped_after_the_rollout_is_blamed_when_the_dead_letters_carry_its_version() {
    let changes = trouble(Some("v1"), Some("v2")).deploy(ONSET + 200.0, "v2").run();
    assert_eq!(changes.story(), [(Firing, Regression), (Updated, Regression), (Resolved, Regression)]);
    assert_eq!((changes.0[0].service.as_deref(), changes.0[1].service.as_deref()), (None, Some("shop")));
    let mut history = trouble(Some("v1"), Some("v2"));
    assert_eq!(blamed(history.deploy(ONSET - 300.0, "v1.1").deploy(ONSET + 200.0, "v2")).as_deref(), Some("v2"));
}

#[test]
fn a_new_version_serves_without_a_notice_and_an_old_one_does_not() {
    assert_eq!(blamed(&trouble(Some("v1"), Some("v2"))).as_deref(), Some("v2"));
    assert_eq!(blamed(&trouble(Some("v2"), Some("v2"))), None);
    assert_eq!(blamed(trouble(Some("v1"), Some("v2")).deploy(HOUR, "v2")), None);
    assert_eq!(blamed(History::new().stream(ONSET..ONSET + 60.0, 1.0, &versioned("x", Some("v2")))), None);
}

#[test]
fn a_repeated_notice_is_the_same_deploy() {
    assert_eq!(blamed(trouble(None, None).deploy(ONSET - HOUR, "v2").deploy(ONSET - 60.0, "v2")), None);
    let changes = trouble(None, None).deploy(ONSET - 60.0, "v2").deploy(ONSET + 590.0, "v2").run();
    assert_eq!(changes.story(), [(Firing, Regression), (Resolved, Regression)]);
    assert_eq!(changes.0[1].ended_by, None);
}

#[test]
fn a_rollback_that_ends_the_trouble_is_reported() {
    let mut history = trouble(Some("v1"), Some("v1"));
    let changes = history.deploy(HOUR, "v1").deploy(ONSET - 60.0, "v2").deploy(ONSET + 595.0, "v1").run();
    assert_eq!(changes.story(), [(Firing, Regression), (Resolved, Regression)]);
    assert_eq!((changes.0[1].version.as_deref(), changes.0[1].ended_by.as_deref()), (Some("v2"), Some("v1")));
    assert_eq!(changes.0[1].summary, "Ended with the rollback of shop to v1, after 300 dead letters in 9m 58s.");
}

#[test]
fn a_cause_that_was_marked_as_resolved_returns_as_a_regression() {
    let mut history = History::new();
    history.stream(0.0..HOUR, 0.01, &death("x")).at(HOUR + 10.0, Fact::CauseResolved { cause: "x".into() });
    history.late(HOUR, HOUR + 20.0, Fact::DeadLetter(death("x"))).died(2.0 * HOUR, &death("x"));
    let changes = history.run();
    let alert = changes.one(2.0 * HOUR..2.0 * HOUR + 1.0);
    assert!(alert.rule == Regression && alert.summary.contains("after it was marked as resolved"), "{changes}");
    changes.resolved(2.0 * HOUR..3.0 * HOUR);
}

#[test]
fn regrouping_neither_pages_known_causes_nor_disturbs_an_alert() {
    let mut history = History::new();
    history.flow(0.0..DAY, 0.05, &death("old id")).at(DAY, Fact::Regrouped).flow(
        DAY..2.0 * DAY,
        0.05,
        &death("new id"),
    );
    history.run().none();
    let mut history = trouble(None, None);
    history.at(ONSET + 600.0, Fact::Regrouped).stream(ONSET + 600.0..ONSET + 1200.0, 0.5, &death("new id"));
    let changes = history.run();
    changes.one(ONSET..ONSET + 30.0);
    changes.resolved(ONSET + 1200.0..ONSET + 1400.0);
}

#[test]
fn a_second_cause_that_outgrows_the_first_takes_over_the_alert() {
    let changes = trouble(None, None).stream(ONSET + 300.0..ONSET + 600.0, 10.0, &death("worse")).run();
    assert_eq!(changes.story(), [(Firing, Spike), (Updated, Spike), (Resolved, Spike)]);
    assert_eq!(changes.0[1].cause_title.as_deref(), Some("worse"));
}
