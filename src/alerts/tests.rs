use super::*;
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

struct Bench(Outbox, Writes);

impl Bench {
    fn new(receiver: ReceiverConfig) -> Self {
        let mut outbox = Outbox::default();
        outbox.reconfigure(Routing { receivers: [("r".into(), receiver)].into(), ..Routing::default() });
        Self(outbox, Writes::default())
    }

    fn of(kind: ReceiverKind) -> Self {
        Self::new(ReceiverConfig::new(kind, "http://127.0.0.1"))
    }

    fn change(&mut self, job_type: &str, state: AlertState, at: i64) {
        self.0.on_alert(Alert { at: minute(at), ..alert(job_type, state) }, minute(at), &mut self.1);
    }

    /// What is delivered at each minute of a span.
    fn deliver(&mut self, minutes: std::ops::Range<i64>) -> Vec<(i64, &'static str)> {
        let mut delivered = Vec::new();
        for at in minutes {
            self.0.poll(Vec::new(), minute(at), &mut self.1);
            let notifications = self.0.waiting("r", 100);
            self.0.settle(&"r".into(), &notifications, None, &mut self.1);
            delivered.extend(notifications.iter().map(|notification| match &notification.message {
                Message::Alert(data) => (at, if data.reminder { "again" } else { data.alert.state.as_str() }),
                Message::Throttle(_) => (at, "throttle"),
            }));
        }
        delivered
    }

    fn silence(&mut self, until: i64) {
        let matcher = Matcher { job_type: Globs::new(["char*"]), ..Matcher::default() };
        self.0.silence(
            Silence { id: "s".into(), matcher, until: minute(until), by: String::new(), reason: String::new() },
            &mut self.1,
        );
    }
}

#[test]
fn an_alert_fires_once_reminds_at_an_interval_and_resolves_once() {
    let mut bench = Bench::of(ReceiverKind::Slack);
    bench.change("charge", AlertState::Firing, 0);
    assert_eq!(bench.deliver(0..500), [(0, "firing"), (240, "again"), (480, "again")]);
    bench.change("charge", AlertState::Resolved, 500);
    assert_eq!(bench.deliver(500..1500), [(500, "resolved")]);
}

#[test]
fn alertmanager_hears_every_minute_until_five_after_the_end() {
    let mut bench = Bench::of(ReceiverKind::Alertmanager);
    bench.change("charge", AlertState::Firing, 0);
    assert_eq!(bench.deliver(0..3).len(), 3);
    bench.change("charge", AlertState::Resolved, 3);
    assert_eq!(bench.deliver(3..60).iter().map(|(at, _)| *at).collect::<Vec<_>>(), [3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_silence_holds_an_alert_back_until_it_expires() {
    let mut bench = Bench::of(ReceiverKind::Slack);
    bench.silence(30);
    bench.change("charge", AlertState::Firing, 0);
    bench.change("ship", AlertState::Firing, 0);
    assert_eq!(bench.deliver(0..60), [(0, "firing"), (30, "firing")]);
    assert_eq!(bench.0.silences().count(), 0);
}

#[test]
fn only_those_who_heard_of_an_alert_hear_of_its_end() {
    let mut bench = Bench::of(ReceiverKind::Pagerduty);
    bench.change("charge", AlertState::Firing, 0);
    bench.silence(999);
    bench.change("charity", AlertState::Firing, 0);
    for job_type in ["charge", "charity"] {
        bench.change(job_type, AlertState::Updated, 0);
        bench.change(job_type, AlertState::Resolved, 0);
    }
    assert_eq!(bench.deliver(0..1200), [(0, "firing"), (0, "resolved")]);
}

#[test]
fn an_outage_of_the_receiver_keeps_the_beginning_and_the_end() {
    let mut bench = Bench::of(ReceiverKind::Webhook);
    bench.change("charge", AlertState::Firing, 0);
    for at in 1..1000 {
        bench.0.poll(Vec::new(), minute(at), &mut bench.1);
        if at < 10 {
            bench.change("charge", AlertState::Updated, at);
        }
    }
    bench.change("charge", AlertState::Resolved, 1000);
    assert_eq!(bench.deliver(1000..1010), [(1000, "firing"), (1000, "resolved")]);
}

#[test]
fn a_notice_that_keeps_failing_holds_up_only_its_own_alert() {
    let mut bench = Bench::of(ReceiverKind::Webhook);
    bench.change("charge", AlertState::Firing, 0);
    bench.change("charge", AlertState::Resolved, 0);
    bench.change("ship", AlertState::Firing, 0);
    let first = bench.0.waiting("r", 1);
    bench.0.settle(&"r".into(), &first, Some(&Failure::Retry { reason: String::new(), after: None }), &mut bench.1);
    assert_eq!(bench.0.waiting("r", 9).iter().map(|notification| notification.number).collect::<Vec<_>>(), [3, 1, 2]);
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
    cases.iter().for_each(|(alert, wanted)| assert_eq!(receiver.wants(alert), *wanted, "{alert:?}"));
}

#[test]
fn the_most_exact_pattern_names_the_owner() {
    let info =
        |owner: &str, runbook: Option<&str>| QueueInfo { owner: Some(owner.into()), runbook: runbook.map(Into::into) };
    let queues =
        [("*".into(), info("platform", Some("https://wiki"))), ("billing-*".into(), info("payments", None))].into();
    assert_eq!(
        Routing { queues, ..Routing::default() }.queue_info("billing-eu"),
        info("payments", Some("https://wiki"))
    );
}
