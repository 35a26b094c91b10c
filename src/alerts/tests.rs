//! Tests of the outbox on a virtual clock: who is notified of an alert, and when.

use super::*;
use crate::incidents::{Acknowledgement, IncidentPlace, Incidents};
use crate::ledger::Writes;
use crate::model::{Alert, AlertState, Globs, Root, RootKind, Rule, Severity, Span, Time};

fn minute(minute: i64) -> Time {
    Time::EPOCH + Span::from_days(20_000) + Span::from_mins(minute)
}

pub(super) fn alert(job_type: &str, state: AlertState) -> Alert {
    let queue = Some("billing".into());
    let job_type = Some(job_type.into());
    Alert { state, queue, job_type, ..Alert::bare(Rule::Spike, Severity::Warning, "main".into(), minute(0)) }
}

fn word_for(change: IncidentChange) -> &'static str {
    match change {
        IncidentChange::Opened => "firing",
        IncidentChange::Escalated => "escalated",
        IncidentChange::Updated => "updated",
        IncidentChange::Acknowledged => "acknowledged",
        IncidentChange::Reminder => "again",
        IncidentChange::Resolved => "resolved",
    }
}

/// An outbox with one receiver, named "r".
struct OutboxFixture {
    incidents: Incidents,
    outbox: Outbox,
    writes: Writes,
}

impl OutboxFixture {
    fn new(receiver: ReceiverConfig) -> Self {
        let mut outbox = Outbox::default();
        outbox.reconfigure(Routing { receivers: [("r".into(), receiver)].into(), ..Routing::default() });
        Self { incidents: Incidents::default(), outbox, writes: Writes::default() }
    }

    fn of(kind: ReceiverKind) -> Self {
        Self::new(ReceiverConfig::new(kind, "http://127.0.0.1"))
    }

    fn change(&mut self, job_type: &str, state: AlertState, at: i64) {
        self.announce(alert(job_type, state), at);
    }

    fn announce(&mut self, mut alert: Alert, at: i64) {
        alert.at = minute(at);
        alert.assign_id();
        let id = self.incidents.group(&mut alert).incident;
        let key = self.incidents.get(&id).unwrap().key.clone();
        self.outbox.on_alert(alert, key, minute(at), &mut self.writes);
        self.outbox.notify_of_incidents(minute(at), &mut self.writes);
    }

    /// Lets these minutes pass, and returns each delivery with its minute. A reminder is shown as "again".
    fn deliver(&mut self, minutes: std::ops::Range<i64>) -> Vec<(i64, &'static str)> {
        let mut delivered = Vec::new();
        for at in minutes {
            self.outbox.poll(&[], &self.incidents, minute(at), &mut self.writes);
            let notifications = self.outbox.waiting("r", 100);
            self.outbox.settle(&"r".into(), &notifications, None, &mut self.writes);
            delivered.extend(notifications.iter().map(|notification| match &notification.message {
                Message::Alert(data) => (at, if data.reminder { "again" } else { data.alert.state.as_str() }),
                Message::Incident(data) => (at, word_for(data.change)),
                Message::Notice(_) => (at, "notice"),
                Message::Throttle(_) => (at, "throttle"),
            }));
        }
        delivered
    }

    /// Silences the job types that start with "char".
    fn silence(&mut self, until: i64) {
        let matcher = Matcher { job_type: Globs::new(["char*"]), ..Matcher::default() };
        self.outbox.silence(
            Silence {
                limited_to: Default::default(),
                id: "s".into(),
                matcher,
                since: Some(minute(0)),
                until: minute(until),
                by: String::new(),
                reason: String::new(),
            },
            &mut self.writes,
        );
    }
}

#[test]
fn an_alert_fires_once_reminds_at_an_interval_and_resolves_once() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Slack);
    fixture.change("charge", AlertState::Firing, 0);
    assert_eq!(fixture.deliver(0..500), [(0, "firing"), (240, "again"), (480, "again")]);
    fixture.change("charge", AlertState::Resolved, 500);
    assert_eq!(fixture.deliver(500..1500), [(500, "resolved")]);
}

#[test]
fn alertmanager_is_notified_every_minute_until_five_minutes_after_the_end() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Alertmanager);
    fixture.change("charge", AlertState::Firing, 0);
    assert_eq!(fixture.deliver(0..3).len(), 3);
    fixture.change("charge", AlertState::Resolved, 3);
    assert_eq!(fixture.deliver(3..60).iter().map(|(at, _)| *at).collect::<Vec<_>>(), [3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_silence_holds_an_alert_back_until_it_expires() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Slack);
    fixture.silence(30);
    fixture.change("charge", AlertState::Firing, 0);
    fixture.change("ship", AlertState::Firing, 0);
    assert_eq!(fixture.deliver(0..60), [(0, "firing"), (30, "firing")]);
    assert_eq!(fixture.outbox.silences().count(), 0);
}

#[test]
fn only_receivers_that_know_of_an_alert_are_notified_of_its_end() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Pagerduty);
    fixture.change("charge", AlertState::Firing, 0);
    fixture.silence(999);
    fixture.change("charity", AlertState::Firing, 0);
    for job_type in ["charge", "charity"] {
        fixture.change(job_type, AlertState::Updated, 0);
        fixture.change(job_type, AlertState::Resolved, 0);
    }
    assert_eq!(fixture.deliver(0..1200), [(0, "firing"), (0, "resolved")]);
}

#[test]
fn an_outage_of_the_receiver_keeps_the_beginning_and_the_end() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Webhook);
    fixture.change("charge", AlertState::Firing, 0);
    for at in 1..1000 {
        fixture.outbox.poll(&[], &fixture.incidents, minute(at), &mut fixture.writes);
        if at < 10 {
            fixture.change("charge", AlertState::Updated, at);
        }
    }
    fixture.change("charge", AlertState::Resolved, 1000);
    assert_eq!(fixture.deliver(1000..1010), [(1000, "firing"), (1000, "resolved")]);
}

#[test]
fn a_notification_that_keeps_failing_holds_up_only_its_own_alert() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Webhook);
    fixture.change("charge", AlertState::Firing, 0);
    fixture.change("charge", AlertState::Resolved, 0);
    fixture.change("ship", AlertState::Firing, 0);
    let first = fixture.outbox.waiting("r", 1);
    fixture.outbox.settle(
        &"r".into(),
        &first,
        Some(&DeliveryFailure::Retry { reason: String::new(), after: None }),
        &mut fixture.writes,
    );
    assert_eq!(
        fixture.outbox.waiting("r", 9).iter().map(|notification| notification.number).collect::<Vec<_>>(),
        [3, 1, 2]
    );
}

#[test]
fn routing_goes_by_queue_job_type_and_severity() {
    let base = ReceiverConfig::new(ReceiverKind::Slack, "http://127.0.0.1");
    let queue = Globs::new(["bill*"]);
    let job_type = Globs::new(["charge"]);
    let receiver = ReceiverConfig { queue, job_type, min_severity: Some(Severity::Warning), ..base };
    let charge = alert("charge", AlertState::Firing);
    let cases = [
        (charge.clone(), true),
        (alert("ship", AlertState::Firing), false),
        (Alert { queue: Some("mail".into()), ..charge.clone() }, false),
        (Alert { queue: Some("dlq".into()), origin: Some("billing".into()), ..charge.clone() }, true),
        (Alert { severity: Severity::Info, ..charge }, false),
        (Alert::bare(Rule::SourceDown, Severity::Critical, "main".into(), minute(0)), true),
    ];
    for (alert, wanted) in cases {
        assert_eq!(receiver.wants(&alert), wanted, "{alert:?}");
    }
}

#[test]
fn the_most_specific_pattern_names_the_owner() {
    let info =
        |owner: &str, runbook: Option<&str>| QueueInfo { owner: Some(owner.into()), runbook: runbook.map(Into::into) };
    let queues = [
        ("*".into(), info("platform", Some("https://wiki"))),
        ("billing-*".into(), info("payments", None)),
        ("mail".into(), info("mailers", None)),
    ]
    .into();
    let routing = Routing { queues, ..Routing::default() };
    assert_eq!(routing.queue_info("billing-eu"), info("payments", Some("https://wiki")));
    assert_eq!(routing.queue_info("mail (retrying)"), info("mailers", Some("https://wiki")));
}

/// An alert whose error is that PostgreSQL is down.
fn outage(job_type: &str, state: AlertState) -> Alert {
    let root = Some(Root::new(RootKind::Product, "PostgreSQL"));
    Alert { root, cause: Some(job_type.into()), ..alert(job_type, state) }
}

fn regression(job_type: &str) -> Alert {
    Alert { rule: Rule::Regression, severity: Severity::Critical, ..outage(job_type, AlertState::Updated) }
}

#[test]
fn an_incident_is_one_thread_that_escalates_and_ends_with_its_last_alert() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Pagerduty);
    for job_type in ["a", "b", "c"] {
        fixture.announce(outage(job_type, AlertState::Firing), 0);
    }
    assert_eq!(fixture.deliver(0..1), [(0, "firing")]);
    fixture.announce(regression("b"), 1);
    for job_type in ["a", "b"] {
        fixture.announce(outage(job_type, AlertState::Resolved), 1);
    }
    assert_eq!(fixture.deliver(1..30), [(1, "escalated")]);
    fixture.announce(outage("c", AlertState::Resolved), 30);
    let [Notification { message: Message::Incident(end), .. }] = &fixture.outbox.waiting("r", 9)[..] else { panic!() };
    assert_eq!((end.change, end.alert_count), (IncidentChange::Resolved, 3));
}

#[test]
fn slack_hears_of_each_further_alert_and_pagerduty_of_each_further_error() {
    for (kind, updates) in [(ReceiverKind::Slack, 2), (ReceiverKind::Pagerduty, 1)] {
        let mut fixture = OutboxFixture::of(kind);
        let mut delivered = Vec::new();
        for (job_type, error) in [("a", "x"), ("b", "x"), ("c", "y")] {
            let root = Some(Root::new(RootKind::Error, error));
            let alert = alert(job_type, AlertState::Firing);
            fixture.announce(Alert { root, service: Some("api".into()), version: Some("2".into()), ..alert }, 0);
            delivered.extend(fixture.deliver(0..1));
        }
        assert_eq!(delivered, [vec![(0, "firing")], vec![(0, "updated"); updates]].concat());
    }
}

#[test]
fn a_team_hears_of_its_own_part_of_an_incident() {
    let slack = ReceiverConfig::new(ReceiverKind::Slack, "http://127.0.0.1");
    let mut fixture = OutboxFixture::new(ReceiverConfig { job_type: Globs::new(["mail"]), ..slack });
    fixture.announce(outage("charge", AlertState::Firing), 0);
    fixture.announce(outage("mail", AlertState::Firing), 0);
    let waiting = serde_json::to_string(&fixture.outbox.waiting("r", 9)).unwrap();
    assert!(waiting.contains("mail") && !waiting.contains("charge"), "{waiting}");
    fixture.announce(outage("mail", AlertState::Resolved), 0);
    assert_eq!(fixture.deliver(0..600), [(0, "firing"), (0, "resolved")]);
}

#[test]
fn a_receiver_of_critical_alerts_hears_of_an_escalation() {
    let pager = ReceiverConfig::new(ReceiverKind::Pagerduty, "http://127.0.0.1");
    let mut fixture = OutboxFixture::new(ReceiverConfig { min_severity: Some(Severity::Critical), ..pager });
    fixture.announce(outage("charge", AlertState::Firing), 0);
    assert_eq!(fixture.deliver(0..5), []);
    fixture.announce(regression("charge"), 5);
    assert_eq!(fixture.deliver(5..9), [(5, "firing")]);
}

#[test]
fn what_changed_during_a_silence_is_sent_at_its_end() {
    for (kind, change) in [(ReceiverKind::Webhook, "updated"), (ReceiverKind::Slack, "escalated")] {
        let mut fixture = OutboxFixture::of(kind);
        fixture.announce(outage("charge", AlertState::Firing), 0);
        fixture.silence(30);
        fixture.announce(regression("charge"), 0);
        assert_eq!(fixture.deliver(0..60), [(0, "firing"), (30, change)]);
    }
}

#[test]
fn a_silence_of_one_problem_lets_any_other_through() {
    let silenced = outage("charge", AlertState::Firing);
    let matcher =
        Matcher { cause: silenced.cause.clone(), max_severity: Some(Severity::Warning), ..Matcher::default() };
    let silence = |matcher| Silence {
        limited_to: Default::default(),
        id: "s".into(),
        matcher,
        since: Some(minute(5)),
        until: minute(60),
        by: String::new(),
        reason: String::new(),
    };
    let cases = [
        (silenced.clone(), true),
        (Alert { returned_at: Some(minute(4)), ..silenced.clone() }, true),
        (Alert { returned_at: Some(minute(6)), ..silenced.clone() }, false),
        (Alert { cause: Some("another".into()), ..silenced.clone() }, false),
        (regression("charge"), false),
    ];
    for (alert, is_covered) in cases {
        assert_eq!(silence(matcher.clone()).covers(&alert, minute(10)), is_covered, "{alert:?}");
    }
    assert!(!silence(Matcher { rule: Some(Rule::Spike), ..Matcher::default() }).covers(&regression("a"), minute(10)));
    let no_cause = silence(Matcher { cause: Some(NO_CAUSE.into()), ..Matcher::default() });
    assert!(no_cause.covers(&alert("a", AlertState::Firing), minute(10)) && !no_cause.covers(&silenced, minute(10)));
}

#[test]
fn an_acknowledgement_is_sent_and_stops_the_reminders() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Slack);
    fixture.change("charge", AlertState::Firing, 0);
    let id = fixture.incidents.iter().next().unwrap().id.clone();
    fixture.incidents.acknowledge(&id, Acknowledgement { at: minute(0), by: "kim".into(), is_by_team: false });
    fixture.outbox.on_acknowledged(&id, "kim", minute(0), &mut fixture.writes);
    assert_eq!(fixture.deliver(0..600), [(0, "firing"), (0, "acknowledged")]);
}

#[test]
fn alertmanager_ends_old_labels_but_not_those_that_another_alert_still_has() {
    let mut fixture = OutboxFixture::of(ReceiverKind::Alertmanager);
    let sent = |fixture: &OutboxFixture| -> Vec<_> {
        let waiting = fixture.outbox.waiting("r", 9);
        waiting.iter().filter_map(|it| it.message.as_alert()).map(|it| (it.alert.severity, it.alert.state)).collect()
    };
    let second_cause = |state| Alert { problem: Some("second".into()), ..outage("charge", state) };
    fixture.announce(outage("charge", AlertState::Firing), 0);
    fixture.announce(second_cause(AlertState::Firing), 0);
    fixture.deliver(0..1);
    fixture.announce(second_cause(AlertState::Resolved), 0);
    assert_eq!(sent(&fixture), [(Severity::Warning, AlertState::Firing)]);
    fixture.deliver(0..1);
    fixture.announce(regression("charge"), 0);
    assert_eq!(sent(&fixture), [(Severity::Warning, AlertState::Resolved), (Severity::Critical, AlertState::Updated)]);
}

#[test]
fn a_renamed_source_pages_nobody_again() {
    for (kind, expected) in
        [(ReceiverKind::Pagerduty, &[][..]), (ReceiverKind::Webhook, &[(1, "resolved"), (1, "firing")])]
    {
        let mut fixture = OutboxFixture::of(kind);
        fixture.change("charge", AlertState::Firing, 0);
        fixture.deliver(0..1);
        fixture.incidents.rename_source(&"main".into(), &"new".into());
        fixture.outbox.rename_source(&"main".into(), &"new".into(), minute(1), &mut fixture.writes);
        assert_eq!(fixture.deliver(1..2), expected);
        fixture.announce(Alert { source: "new".into(), ..alert("charge", AlertState::Resolved) }, 2);
        assert_eq!(fixture.deliver(2..3), [(2, "resolved")]);
        assert_eq!(fixture.incidents.opened_total(), 1);
    }
}

#[test]
fn only_a_notice_that_needs_a_person_goes_to_a_pager() {
    let place =
        IncidentPlace { source: "main".into(), queue: "billing".into(), origin: None, job_type: None, cause: None };
    let cases = [
        (ReceiverKind::Slack, "billing", NoticePaging::None, 1),
        (ReceiverKind::Slack, "mail", NoticePaging::Opens, 0),
        (ReceiverKind::Pagerduty, "billing", NoticePaging::None, 0),
        (ReceiverKind::Pagerduty, "billing", NoticePaging::Opens, 1),
    ];
    for (kind, queue, paging, expected) in cases {
        let receiver = ReceiverConfig { queue: Globs::new([queue]), ..ReceiverConfig::new(kind, "http://127.0.0.1") };
        let mut fixture = OutboxFixture::new(receiver);
        let notice = Notice {
            kind: "replay.halted".into(),
            subject: "replay 1".into(),
            at: minute(0),
            severity: Severity::Warning,
            title: "A replay has halted".into(),
            sections: Vec::new(),
            link: None,
            incident: None,
            data: serde_json::Value::Null,
            paging,
        };
        fixture.outbox.on_notice(&notice, &Audience::Places(vec![place.clone()]), &mut fixture.writes);
        assert_eq!(fixture.deliver(0..9).len(), expected, "{kind:?} of {queue}, {paging:?}");
    }
}
