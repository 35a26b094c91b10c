//! Tests that a failing dependency is blamed on a deploy only if the evidence points to it.
//!
//! Times are in seconds, and rates are dead letters per second. `Scenario` builds a list of events and plays it.

use super::*;
use crate::model::Severity;
use AlertState::{Firing, Resolved, Updated};
use Rule::{Regression, Spike};

const ONSET: f64 = DAY;
const REFUSED: &str = "connect ECONNREFUSED 10.0.0.5:5432";

fn death_in(queue: &str, error: &str) -> Death {
    Death { queue: queue.into(), ..death(error) }
}

/// A deploy that names these queues, and then a minute of one error in the `failing` queues.
fn after_deploy(named: &[&str], failing: &[&str], error: &str) -> Scenario {
    let mut scenario = Scenario::new();
    let deploy = Deploy { service: "shop".into(), version: "v2".into(), queues: Globs::new(named), url: None };
    scenario.at(ONSET - 20.0, Fact::Deploy(deploy));
    for queue in failing {
        scenario.random_deaths(ONSET..ONSET + 60.0, 2.0, &death_in(queue, error));
    }
    scenario
}

#[test]
fn a_shared_outage_mentions_the_deploy_and_never_blames_it() {
    for (named, reason) in [(&[][..], "several queues fail"), (&["a"], "queues that it does not affect")] {
        let changes = after_deploy(named, &["a", "b", "c", "d"], REFUSED).run();
        assert_eq!((changes.firings().len(), changes.0.len()), (4, 8), "{changes}");
        assert!(changes.0.iter().all(|alert| alert.severity == Severity::Warning && alert.version.is_none()));
        let summary = &changes.0.iter().find(|alert| alert.queue.as_deref() == Some("a")).unwrap().summary;
        assert!(summary.contains("after shop v2 was deployed") && summary.contains(reason), "{summary}");
    }
}

#[test]
fn a_server_that_says_it_is_restarting_clears_the_deploy_in_one_queue_alone() {
    let mut scenario = after_deploy(&["a"], &["a"], REFUSED);
    let changes = scenario.died(ONSET, &death_in("a", "terminating connection due to administrator command")).run();
    assert_eq!(changes.states_and_rules(), [(Firing, Spike), (Resolved, Spike)]);
}

#[test]
fn a_deploy_that_breaks_a_connection_string_in_its_own_queues_is_blamed_at_once() {
    let mut scenario = after_deploy(&["a", "b"], &["a", "b"], REFUSED);
    // Neither an everyday error elsewhere, nor the outage of something else, speaks for the deploy.
    scenario.even_deaths(0.0..2.0 * DAY, 0.02, &death_in("c", "read ECONNRESET"));
    scenario.died(ONSET, &death_in("d", "connect ECONNREFUSED 10.0.0.6:6379"));
    let changes = scenario.run();
    assert!(changes.0.len() == 4 && changes.0.iter().all(|alert| alert.rule == Regression), "{changes}");
}

#[test]
fn a_deploy_that_names_no_queues_is_blamed_once_no_other_queue_has_failed() {
    let changes = after_deploy(&[], &["a"], REFUSED).run();
    assert_eq!(changes.states_and_rules(), [(Firing, Spike), (Updated, Regression), (Resolved, Regression)]);
    assert!(changes.0[1].severity == Severity::Critical && seconds(changes.0[1].at) < ONSET + 25.0, "{changes}");
}

#[test]
fn a_bug_in_several_queues_is_blamed_at_once() {
    let changes = after_deploy(&[], &["a", "b"], "column vat does not exist").run();
    assert!(changes.0.len() == 4 && changes.0.iter().all(|alert| alert.rule == Regression), "{changes}");
}

#[test]
fn blame_is_taken_back_when_a_quiet_queue_shows_the_outage_but_not_for_a_later_outage() {
    let mut scenario = after_deploy(&["a"], &["a"], REFUSED);
    let changes = scenario.clone().died(ONSET + 30.0, &death_in("b", REFUSED)).run();
    assert_eq!(changes.states_and_rules(), [(Firing, Regression), (Updated, Spike), (Resolved, Spike)]);
    scenario.even_deaths(ONSET + 60.0..ONSET + 1200.0, 2.0, &death_in("a", REFUSED));
    let changes = scenario.died(ONSET + 900.0, &death_in("b", REFUSED)).run();
    assert_eq!(changes.states_and_rules(), [(Firing, Regression), (Resolved, Regression)]);
}
