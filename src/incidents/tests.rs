//! Tests of grouping: which alerts are one incident, and which ids and keys it gets.

use super::*;
use crate::model::{Alert, AlertState, Name, Root, RootKind, Rule, Severity, Span, Time};

fn minute(minute: i64) -> Time {
    Time::EPOCH + Span::from_days(20_000) + Span::from_mins(minute)
}

fn bug(name: &str) -> Root {
    Root::new(RootKind::Error, name)
}

fn product(name: &str) -> Root {
    Root::new(RootKind::Product, name)
}

/// A spike that fires in a queue at minute 0.
fn spike(queue: &str, root: Root) -> Alert {
    let bare = Alert::bare(Rule::Spike, Severity::Warning, "main".into(), minute(0));
    Alert { queue: Some(queue.into()), job_type: Some("job".into()), root: Some(root), ..bare }
}

fn blaming(service: &str, alert: Alert) -> Alert {
    let service = Some(service.into());
    Alert { rule: Rule::Regression, severity: Severity::Critical, service, version: Some("2.0".into()), ..alert }
}

fn fired_at(at: i64, alert: Alert) -> Alert {
    Alert { at: minute(at), fired_at: minute(at), ..alert }
}

fn updated(alert: Alert) -> Alert {
    Alert { state: AlertState::Updated, ..alert }
}

fn resolved(alert: Alert) -> Alert {
    Alert { state: AlertState::Resolved, ..alert }
}

/// Groups the changes. Each result is a letter for the incident, in order of appearance, and a `!` if it pages.
fn story(incidents: &mut Incidents, changes: impl IntoIterator<Item = Alert>) -> String {
    let mut ids: Vec<Name> = Vec::new();
    let mut words = Vec::new();
    for mut alert in changes {
        alert.assign_id();
        let placement = incidents.group(&mut alert);
        assert_eq!(alert.incident.as_ref(), Some(&placement.incident));
        if !ids.contains(&placement.incident) {
            ids.push(placement.incident.clone());
        }
        let position = ids.iter().position(|id| *id == placement.incident).unwrap();
        words.push(format!("{}{}", char::from(b'A' + position as u8), if placement.is_page() { "!" } else { "" }));
    }
    words.join(" ")
}

#[track_caller]
fn check(changes: impl IntoIterator<Item = Alert>, expected: &str) {
    assert_eq!(story(&mut Incidents::default(), changes), expected);
}

/// The id and the key of the incident that the changes open.
fn identity_of(changes: impl IntoIterator<Item = Alert>) -> (Name, String) {
    let mut incidents = Incidents::default();
    story(&mut incidents, changes);
    let [incident] = incidents.iter().collect::<Vec<_>>()[..] else { panic!("there is not exactly one incident") };
    (incident.id.clone(), incident.key.clone())
}

#[test]
fn one_root_in_many_queues_is_one_page_and_ends_with_its_last_alert() {
    let alerts = ["a", "b", "c"].map(|queue| spike(queue, product("PostgreSQL")));
    let mut incidents = Incidents::default();
    let [last, others @ ..] = alerts.clone().map(resolved);
    assert_eq!(story(&mut incidents, alerts.into_iter().chain(others)), "A! A A A A");
    assert!(incidents.iter().all(Incident::is_open));
    story(&mut incidents, [last]);
    let incident = incidents.iter().next().unwrap();
    assert!(!incident.is_open());
    assert_eq!((incident.alert_count, incident.title.as_str()), (3, "Failures of 3 job types in 3 queues"));
}

#[test]
fn unrelated_problems_stay_apart_even_in_one_job_type() {
    let second = Alert { problem: Some("other".into()), ..spike("a", bug("y")) };
    check([spike("a", bug("x")), second, spike("b", bug("y"))], "A! B! B");
    let depth = Alert { rule: Rule::Depth, job_type: None, root: None, ..spike("a", bug("x")) };
    check([spike("a", bug("x")), depth], "A! B!");
}

#[test]
fn a_lost_connection_does_not_tie_two_services_together() {
    let vague = spike("a", Root::new(RootKind::Connection, ""));
    check([vague, spike("b", product("PostgreSQL")), spike("c", product("Redis"))], "A! A B!");
}

#[test]
fn the_errors_of_one_deploy_are_one_incident() {
    let alerts = [("api", "a", "x"), ("api", "b", "y"), ("mailer", "c", "z")];
    check(alerts.map(|(service, queue, error)| blaming(service, spike(queue, bug(error)))), "A! A B!");
}

#[test]
fn a_higher_severity_and_a_returned_cause_page_again() {
    let first = spike("a", bug("x"));
    let regression = updated(blaming("api", first.clone()));
    let returned = Alert { returned_at: Some(minute(1)), ..regression.clone() };
    let joins = blaming("api", spike("b", bug("x")));
    check([first, regression, joins, returned.clone(), returned], "A! A! A A! A");
}

#[test]
fn an_alert_that_turns_out_to_be_another_problem_gets_its_own_incident() {
    let outage = spike("b", product("Redis"));
    let mut incidents = Incidents::default();
    let changes = [blaming("api", spike("a", bug("x"))), blaming("api", outage.clone()), updated(outage)];
    assert_eq!(story(&mut incidents, changes), "A! A B!");
    assert!(incidents.iter().all(|incident| incident.is_open() && incident.places.len() == 1));

    let critical = |error| Alert { rule: Rule::Critical, ..spike("a", bug(error)) };
    let mut incidents = Incidents::default();
    assert_eq!(story(&mut incidents, [critical("x"), updated(critical("y"))]), "A! B!");
    assert_eq!(incidents.iter().filter(|incident| incident.is_open()).count(), 1);
}

#[test]
fn an_old_incident_does_not_hide_a_later_problem_with_the_same_root() {
    let at = |queue, minute| fired_at(minute, spike(queue, bug("x")));
    let mut incidents = Incidents::default();
    assert_eq!(story(&mut incidents, [at("a", 0), at("b", 50), at("c", 500)]), "A! A B!");
    let keys: std::collections::BTreeSet<_> = incidents.iter().map(|incident| &incident.key).collect();
    assert_eq!(keys.len(), 2);
}

#[test]
fn a_problem_that_returns_gets_a_new_id_and_the_same_key() {
    let alert = spike("a", bug("x"));
    let mut incidents = Incidents::default();
    assert_eq!(story(&mut incidents, [alert.clone(), resolved(alert.clone()), fired_at(5, alert)]), "A! A B!");
    let [first, second] = incidents.iter().collect::<Vec<_>>()[..] else { panic!("there are not two incidents") };
    assert_eq!(first.key, second.key);
}

#[test]
fn a_pair_agrees_whichever_alert_fires_first_and_whatever_the_source_is_named() {
    let outage = ["a", "b"].map(|queue| spike(queue, product("PostgreSQL")));
    let bad_deploy = [("a", "x"), ("b", "y")].map(|(queue, error)| blaming("api", spike(queue, bug(error))));
    for alerts in [outage, bad_deploy] {
        let on_the_other =
            alerts.iter().rev().map(|alert| Alert { source: "renamed".into(), ..fired_at(1, alert.clone()) });
        assert_eq!(identity_of(on_the_other), identity_of(alerts.clone()));
    }
}

#[test]
fn instances_with_different_scopes_have_different_keys() {
    let mut scoped = Incidents::default();
    scoped.set_scope("eu");
    story(&mut scoped, [spike("a", bug("x"))]);
    assert_ne!(scoped.iter().next().unwrap().key, identity_of([spike("a", bug("x"))]).1);
}

#[test]
fn a_pair_agrees_on_a_masked_queue() {
    let [ours, theirs] = ["mail-<email>~kqzvxmfa", "mail-<email>~abcdefgh"]
        .map(|queue| identity_of([Alert { rule: Rule::Depth, root: None, ..spike(queue, bug("x")) }]));
    assert_eq!(ours, theirs);
}
