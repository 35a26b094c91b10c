//! Tests of which deploy or version an alert blames, if any.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;
use crate::model::Severity;
use AlertState::{Firing, Resolved, Updated};
use Rule::{Regression, Spike};

const ONSET: f64 = 6.0 * HOUR;

fn versioned(cause: &str, version: Option<&str>) -> Death {
    Death { version: version.map(Into::into), ..death(cause) }
}

/// A low usual rate with the version `before`, and then ten minutes of failures with the version `during`.
fn outage(before: Option<&str>, during: Option<&str>) -> Scenario {
    let mut scenario = Scenario::new();
    scenario.random_deaths(0.0..ONSET, 0.002, &versioned("usual", before));
    scenario.even_deaths(ONSET..ONSET + 600.0, 0.5, &versioned("broken", during));
    scenario
}

/// The version that the scenario's one alert blames.
#[track_caller]
fn blamed(scenario: &Scenario) -> Option<String> {
    scenario.run().assert_one_fired(ONSET..ONSET + 30.0).version.as_deref().map(String::from)
}

#[test]
fn the_last_deploy_before_the_onset_is_blamed() {
    let mut scenario = outage(None, None);
    scenario.deploy(ONSET - 900.0, "v1").deploy(ONSET - 120.0, "v2").deploy(ONSET + 15.0, "v3");
    assert_eq!(blamed(&scenario).as_deref(), Some("v2"));
    assert_eq!(
        scenario.run().0[0].summary,
        "7 dead letters in the last 12s, where less than 1 is usual. It began 2m after shop v2 was deployed."
    );
}

#[test]
fn a_later_older_or_foreign_deploy_is_not_blamed() {
    assert_eq!(blamed(outage(None, None).deploy(ONSET + 10.0, "v2")), None);
    assert_eq!(blamed(outage(None, None).deploy(ONSET + 90.0, "v2")), None);
    assert_eq!(blamed(outage(None, None).deploy(ONSET - HOUR, "v2")), None);
    assert_eq!(blamed(outage(None, None).at(ONSET - 60.0, deploy("mail", "v2", "mail-*"))), None);
    assert_eq!(blamed(outage(Some("v1"), Some("v1")).deploy(ONSET + 90.0, "v2")), None);
}

#[test]
fn a_deploy_is_matched_on_the_queue_that_producers_write_to() {
    let mut scenario = Scenario::new();
    let letter = Death { queue: "orders.dlt".into(), origin: Some(QUEUE.into()), ..death("x") };
    scenario.deploy(ONSET - 60.0, "v2").even_deaths(ONSET..ONSET + 60.0, 5.0, &letter);
    assert_eq!(scenario.run().assert_one_fired(ONSET..ONSET + 30.0).origin.as_deref(), Some(QUEUE));
    assert_eq!(blamed(&scenario).as_deref(), Some("v2"));
}

#[test]
fn a_late_announcement_updates_the_alert_and_does_not_alert_again() {
    let mut scenario = outage(None, None);
    let changes = scenario.late(ONSET - 30.0, ONSET + 300.0, deploy("shop", "v2", QUEUE)).run();
    assert_eq!(changes.states_and_rules(), [(Firing, Spike), (Updated, Regression), (Resolved, Regression)]);
    assert_eq!((changes.0[1].at, changes.0[1].severity), (time(ONSET + 300.0), Severity::Critical));
    assert_eq!(changes.0[1].key(), changes.0[0].key());
}

#[test]
fn an_announcement_stamped_after_the_rollout_is_blamed_when_the_dead_letters_carry_its_version() {
    let changes = outage(Some("v1"), Some("v2")).deploy(ONSET + 200.0, "v2").run();
    assert_eq!(changes.states_and_rules(), [(Firing, Regression), (Updated, Regression), (Resolved, Regression)]);
    assert_eq!((changes.0[0].service.as_deref(), changes.0[1].service.as_deref()), (None, Some("shop")));
    let mut scenario = outage(Some("v1"), Some("v2"));
    assert_eq!(blamed(scenario.deploy(ONSET - 300.0, "v1.1").deploy(ONSET + 200.0, "v2")).as_deref(), Some("v2"));
}

#[test]
fn a_new_version_serves_without_an_announcement_and_an_old_one_does_not() {
    assert_eq!(blamed(&outage(Some("v1"), Some("v2"))).as_deref(), Some("v2"));
    assert_eq!(blamed(&outage(Some("v2"), Some("v2"))), None);
    assert_eq!(blamed(outage(Some("v1"), Some("v2")).deploy(HOUR, "v2")), None);
    assert_eq!(blamed(Scenario::new().even_deaths(ONSET..ONSET + 60.0, 1.0, &versioned("x", Some("v2")))), None);
}

#[test]
fn a_repeated_announcement_is_the_same_deploy() {
    assert_eq!(blamed(outage(None, None).deploy(ONSET - HOUR, "v2").deploy(ONSET - 60.0, "v2")), None);
    let changes = outage(None, None).deploy(ONSET - 60.0, "v2").deploy(ONSET + 590.0, "v2").run();
    assert_eq!(changes.states_and_rules(), [(Firing, Regression), (Resolved, Regression)]);
    assert_eq!(changes.0[1].ended_by, None);
}

#[test]
fn a_rollback_that_ends_the_anomaly_is_reported() {
    let mut scenario = outage(Some("v1"), Some("v1"));
    let changes = scenario.deploy(HOUR, "v1").deploy(ONSET - 60.0, "v2").deploy(ONSET + 595.0, "v1").run();
    assert_eq!(changes.states_and_rules(), [(Firing, Regression), (Resolved, Regression)]);
    assert_eq!((changes.0[1].version.as_deref(), changes.0[1].ended_by.as_deref()), (Some("v2"), Some("v1")));
    assert_eq!(changes.0[1].summary, "Ended with the rollback of shop to v1, after 300 dead letters in 9m 58s.");
}

#[test]
fn a_cause_that_was_marked_as_resolved_returns_as_a_regression() {
    let mut scenario = Scenario::new();
    scenario
        .even_deaths(0.0..HOUR, 0.01, &death("x"))
        .at(HOUR + 10.0, Fact::CauseResolved { cause: "x".into(), queues: None });
    scenario.late(HOUR, HOUR + 20.0, Fact::DeadLetter(death("x"))).died(2.0 * HOUR, &death("x"));
    let changes = scenario.run();
    let alert = changes.assert_one_fired(2.0 * HOUR..2.0 * HOUR + 1.0);
    assert!(alert.rule == Regression && alert.summary.contains("after it was marked as resolved"), "{changes}");
    changes.assert_resolved(2.0 * HOUR..3.0 * HOUR);
}

#[test]
fn regrouping_neither_alerts_known_causes_nor_disturbs_an_alert() {
    let mut scenario = Scenario::new();
    scenario.random_deaths(0.0..DAY, 0.05, &death("old id")).at(DAY, Fact::Regrouped).random_deaths(
        DAY..2.0 * DAY,
        0.05,
        &death("new id"),
    );
    scenario.run().assert_none();
    let mut scenario = outage(None, None);
    scenario.at(ONSET + 600.0, Fact::Regrouped).even_deaths(ONSET + 600.0..ONSET + 1200.0, 0.5, &death("new id"));
    let changes = scenario.run();
    changes.assert_one_fired(ONSET..ONSET + 30.0);
    changes.assert_resolved(ONSET + 1200.0..ONSET + 1400.0);
}
