//! The daily digest, over days on a virtual clock.

use super::*;
use crate::alerts::{Message, Notice, Notification, QueueInfo};
use crate::digest::Digest;
use crate::ledger::Record;
use crate::model::Globs;

const TEN_MINUTES: Span = Span::from_mins(10);

fn with_digest(config: &mut Config) {
    config.digest.receivers = vec!["hook".into(), "other-team".into()];
    let mut other_team = ReceiverConfig::new(ReceiverKind::Webhook, "http://127.0.0.1");
    other_team.queue = Globs::new(["mail"]);
    config.receivers.insert("other-team".into(), other_team);
    config.queues.insert("jobs".into(), QueueInfo { owner: Some("payments".into()), runbook: None });
}

impl TestEngine {
    /// Runs 100 jobs of the type `charge` every ten minutes. One of them dies of each of `errors`.
    fn charge(&mut self, hours: u32, errors: &[&str]) {
        for _ in 0..hours * 6 {
            for error in errors {
                self.fail(1, "charge", error);
            }
            let jobs = Fact::Throughput { queue: "jobs".into(), job_type: Some("charge".into()), count: 100 };
            self.engine().note(&"main".into(), jobs);
            self.pass(TEN_MINUTES);
            self.send_digest_if_due();
        }
    }

    fn send_digest_if_due(&mut self) {
        let engine = self.engine();
        let Some(mut draft) = engine.due_digest() else { return };
        while !draft.read_some(engine.ledger.read()).unwrap() {}
        engine.send_due_digest(&draft);
        engine.commit();
    }

    fn digests(&mut self, receiver: &str) -> Vec<Digest> {
        self.notices(receiver).into_iter().map(|notice| serde_json::from_value(notice.data).unwrap()).collect()
    }

    /// Every notice that was queued for a receiver, oldest first.
    pub(super) fn notices(&mut self, receiver: &str) -> Vec<Notice> {
        self.engine().commit();
        let mut queued: Vec<Notification> = self.engine().ledger.read().records(Record::Notification).unwrap();
        queued.sort_by_key(|notification| notification.number);
        let notice = |notification: Notification| match notification.message {
            Message::Notice(notice) if notification.receiver == receiver => Some(*notice),
            _ => None,
        };
        queued.into_iter().filter_map(notice).collect()
    }
}

#[test]
fn a_new_error_that_kills_one_job_in_a_hundred_is_listed_for_its_owner_until_it_stops() {
    // The test starts at 08:00 in UTC, so the digests come after 1, 25, 49 hours and so on.
    let mut test = TestEngine::new(with_digest);
    test.charge(37, &[]);
    test.charge(36, &["no tax code for region"]);
    test.charge(24, &[]);

    let digests = test.digests("hook");
    let [_, before, first, second, after] = &digests[..] else { panic!("{digests:?}") };
    for quiet in [before, after] {
        assert!(quiet.owners.is_empty() && quiet.title().ends_with("nothing to report"), "{quiet:?}");
    }
    assert_eq!(first.title(), "Dead letter digest: 1 new cause, 1 slow leak");
    assert_eq!(second.title(), "Dead letter digest: 1 slow leak");
    let leak = &first.owners[0].slow_leaks.entries[0];
    assert_eq!((leak.dead_letters, leak.failure_share, leak.complete), (72, Some(0.01), true));
    let section = &first.sections()[0];
    assert_eq!(section.heading, "payments · Slow leaks");
    assert!(section.lines[0].starts_with("charge in jobs: 72 dead letters, 1.0% of its jobs, first seen 12h ago"));
    assert!(test.digests("other-team").iter().all(|digest| digest.owners.is_empty()));
}

#[test]
fn an_old_cause_is_a_leak_only_when_it_has_grown() {
    let mut test = TestEngine::new(with_digest);
    let run_hours = |test: &mut TestEngine, hours: u32, deaths_an_hour: usize| {
        for _ in 0..hours {
            test.fail(deaths_an_hour, "mail", "mailbox is full");
            test.pass(Span::from_hours(1));
            test.send_digest_if_due();
        }
        test.digests("hook").pop().unwrap()
    };
    assert!(run_hours(&mut test, 8 * 24 + 1, 1).owners.is_empty());
    let grown = run_hours(&mut test, 24, 4);
    let leak = &grown.owners[0].slow_leaks.entries[0];
    assert_eq!((leak.dead_letters, leak.usual.map(f64::round), leak.failure_share), (96, Some(24.0), None));
}

#[test]
fn bursts_that_no_longer_alert_are_listed() {
    let mut test = TestEngine::new(with_digest);
    // The pauses differ, so that the bursts are not taken for a scheduled batch.
    for pause_minutes in [410, 530, 290, 610, 470, 350, 570, 440, 320, 500, 380, 590, 460, 300, 550, 420, 480] {
        for _ in 0..8 {
            test.fail(10, "charge", "the gateway answered 503");
            test.pass(Span::from_secs(15));
        }
        for _ in 0..pause_minutes / 10 {
            test.pass(TEN_MINUTES);
            test.send_digest_if_due();
        }
    }
    let digest = test.digests("hook").pop().unwrap();
    let section = digest.sections().remove(0);
    assert_eq!(section.heading, "payments · Recurring bursts", "{digest:?}");
    assert!(section.lines[0].starts_with("charge in jobs: ") && section.lines[0].contains("503"), "{section:?}");
}

#[test]
fn waiting_expiring_and_unknown_queues_are_listed_and_a_restart_neither_repeats_nor_skips_a_digest() {
    let mut test = TestEngine::new(with_digest);
    let now = test.now;
    let queue = |name: &str, days_left| QueueState {
        queue: name.into(),
        depth: Some(7),
        oldest_at: Some(now - Span::from_hours(5)),
        expires_at: Some(now + Span::from_days(days_left)),
        ..QueueState::default()
    };
    test.report(queue("jobs", 2));
    test.report(queue("mail", 30));
    test.charge(2, &[]);
    let digest = test.digests("hook").remove(0);
    let headings: Vec<_> = digest.sections().into_iter().map(|section| section.heading).collect();
    assert_eq!(headings, ["payments · About to expire", "payments · Waiting", "No owner · Waiting"]);
    assert_eq!(test.digests("other-team")[0].sections()[0].lines, ["mail on main: 7 dead letters, the oldest for 6h."]);

    test.crash();
    test.charge(1, &[]);
    assert_eq!(test.digests("hook").len(), 1);

    test.now += Span::from_days(3);
    test.crash();
    test.set_status(SourceStatus::Down);
    test.charge(1, &[]);
    let [first, late] = &test.digests("hook")[..] else { panic!("the missed days give one digest") };
    assert_eq!((late.from, &late.unobserved_sources[..]), (first.until, &["main".into()][..]));
    assert_eq!(late.owners[0].waiting.entries[0].depth, None);
}
