//! Tests of the outbox on a virtual clock: who is notified of an alert, and when.

use super::*;
use crate::incidents::Incidents;
use crate::ledger::Writes;
use crate::model::{Alert, AlertState, Globs, Rule, Severity, Span, Time};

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
    let queues =
        [("*".into(), info("platform", Some("https://wiki"))), ("billing-*".into(), info("payments", None))].into();
    assert_eq!(
        Routing { queues, ..Routing::default() }.queue_info("billing-eu"),
        info("payments", Some("https://wiki"))
    );
}
