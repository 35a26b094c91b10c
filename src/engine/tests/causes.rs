//! What the engine knows of a cause: its marks after a regrouping, and its replays.

use super::*;
use crate::alerts::Matcher;
use crate::measures::CauseView;
use crate::model::{Cause, CauseId, Outcome, QueuePatterns};

/// Reports a death with the id that an earlier release gave its cause. Returns the id that it gets now.
fn fail_under_old_id(test: &mut TestEngine, old_id: &str, error: &str) -> CauseId {
    let Fact::DeadLetter(mut death) = test.fact("charge", error) else { unreachable!() };
    let new_id = death.cause.id.clone();
    death.cause = Arc::new(Cause { id: old_id.into(), ..Cause::clone(&death.cause) });
    let facts = vec![(test.now, Fact::DeadLetter(death))];
    test.engine().ingest(&"main".into(), Batch { facts, ..Batch::default() });
    test.pass(Span::from_secs(1));
    new_id
}

fn regroup(test: &mut TestEngine, method: &str) {
    let config = test.config.clone();
    test.engine().configure(config, &BTreeMap::from([("main".into(), "test")]), method).unwrap();
    test.pass(Span::from_secs(1));
}

fn view(test: &mut TestEngine, id: &CauseId) -> CauseView {
    test.causes(&CauseFilter { cause: Some(id.clone()), ..CauseFilter::default() }).remove(0)
}

#[test]
fn a_silence_follows_its_cause_to_each_new_id_once() {
    let mut test = TestEngine::new(|_| {});
    let mut expected = vec![CauseId::from("old")];
    expected.push(fail_under_old_id(&mut test, "old", "no currency for jane@example.com"));
    expected.push(fail_under_old_id(&mut test, "old", "no address"));
    fail_under_old_id(&mut test, "unsilenced", "no stock");
    let matcher = Matcher { cause: Some("old".into()), ..Matcher::default() };
    let until =
        test.engine().silence(matcher, QueuePatterns::all(), Span::from_hours(1), "ann".into(), "known".into()).until;
    regroup(&mut test, "2");
    regroup(&mut test, "3");
    test.crash();

    let silences: Vec<_> = test.engine().outbox.silences().cloned().collect();
    assert!(silences.iter().all(|silence| silence.until == until && silence.by == "ann"));
    let mut silenced: Vec<_> = silences.into_iter().filter_map(|silence| silence.matcher.cause).collect();
    silenced.sort();
    expected.sort();
    assert_eq!(silenced, expected);
}

#[test]
fn a_resolved_mark_follows_its_cause_unless_the_error_still_occurs() {
    let mut test = TestEngine::new(|_| {});
    let fixed = fail_under_old_id(&mut test, "fixed", "no currency");
    let returned = fail_under_old_id(&mut test, "returned", "no address");
    let merged = fail_under_old_id(&mut test, "merged", "no stock");
    for old_id in ["fixed", "returned", "merged"] {
        assert!(test.engine().resolve_cause(old_id.into(), None));
    }
    test.pass(Span::from_mins(1));
    fail_under_old_id(&mut test, "returned", "no address");
    fail_under_old_id(&mut test, "never resolved", "no stock");
    regroup(&mut test, "2");
    for error in ["no currency", "no address", "no stock"] {
        test.fail(1, "charge", error);
    }
    assert_eq!([fixed, returned, merged].map(|id| view(&mut test, &id).resolved_at.is_some()), [true, false, false]);
}

#[test]
fn measured_replays_outrank_the_nature_in_the_advice() {
    let mut test = TestEngine::new(|_| {});
    test.fail(1, "charge", "no currency");
    let id = test.causes(&CauseFilter::default()).remove(0).cause;
    let mut advice_after = |outcome: Outcome, count: usize| {
        for _ in 0..count {
            test.engine().totals.replay_of_cause(&"main".into(), &"jobs".into(), &"charge".into(), &id, outcome);
        }
        test.pass(Span::from_mins(1));
        test.crash();
        view(&mut test, &id).retry_advice()
    };
    let guess = "A retry will fail until the code or the data is fixed. This is based on the wording alone.";
    assert_eq!(advice_after(Outcome::Unknown, 9), guess);
    assert_eq!(advice_after(Outcome::Failed, 2), guess);
    assert_eq!(
        advice_after(Outcome::Failed, 1),
        "0 of 3 replays succeeded, so a retry is likely to fail until the cause is fixed."
    );
    assert_eq!(advice_after(Outcome::Succeeded, 3), "3 of 6 replays succeeded, so a retry may succeed or fail.");
    assert_eq!(advice_after(Outcome::Succeeded, 9), "12 of 15 replays succeeded, so a retry is likely to succeed.");
}
