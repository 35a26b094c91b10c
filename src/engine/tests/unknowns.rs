//! What dlqd does not know is shown as unknown, and never as zero or as an all-clear.

use super::*;
use crate::measures::{ErrorsRecorded, GapReason};
use crate::model::Inflow;

fn jobs_queue() -> QueueState {
    QueueState { queue: "jobs".into(), depth: Some(6), ..QueueState::default() }
}

#[test]
fn while_a_source_is_down_its_figures_are_unknown_or_lower_bounds() {
    let mut test = TestEngine::new(|_| {});
    let now = test.now;
    test.report(QueueState { oldest_at: Some(now), expires_at: Some(now + Span::from_days(9)), ..jobs_queue() });
    test.fail(6, "charge", "no currency");
    assert!(test.queue().last_hour_complete);

    test.set_status(SourceStatus::Down);
    let queue = test.queue();
    let totals = test.overall();
    assert!(!queue.observed && !queue.last_hour_complete && !queue.job_types[0].last_hour_complete);
    assert_eq!((queue.depth, queue.oldest_age_seconds, queue.expires_at, queue.expired), (None, None, None, None));
    assert_eq!((totals.depth, totals.last_hour_complete), (None, false));
    assert!(!test.causes(&CauseFilter::default())[0].last_hour_complete);
    for name in ["dlqd_depth", "dlqd_oldest_message_age_seconds", "dlqd_next_expiry_seconds"] {
        assert!(test.metric(name, "").is_empty(), "{name}");
    }
}

#[test]
fn after_a_gap_the_last_hour_is_complete_only_if_the_source_catches_up() {
    let mut test = TestEngine::new(|_| {});
    test.set_status(SourceStatus::Down);
    test.pass(Span::from_mins(5));
    test.set_status(SourceStatus::Up);
    test.report(jobs_queue());
    assert!(!test.queue().last_hour_complete);
    test.report(QueueState { catches_up: true, ..jobs_queue() });
    assert!(test.queue().last_hour_complete);

    test.engine().note(&"main".into(), Fact::Missed { queue: "jobs".into(), count: 1 });
    assert!(!test.queue().last_hour_complete);
    test.pass(Span::from_mins(61));
    test.report(jobs_queue());
    assert!(test.queue().last_hour_complete);
}

#[test]
fn gaps_survive_a_crash_and_say_why() {
    let mut test = TestEngine::new(|_| {});
    let start = test.now;
    test.pass(Span::from_mins(10));
    test.set_status(SourceStatus::Down);
    test.pass(Span::from_mins(5));
    test.engine = None;
    test.now += Span::from_mins(20);
    test.crash();
    test.pass(Span::from_mins(5));

    let from = start - Span::from_mins(1);
    let minute = |time: Time| (time - from).seconds() / 60.0;
    let gaps = test.engine().gaps_of(|_| true, from);
    assert_eq!(
        gaps.iter().map(|gap| (minute(gap.from), minute(gap.to), gap.reason)).collect::<Vec<_>>(),
        [
            (0.0, 1.0, GapReason::NotWatchedYet),
            (11.0, 16.0, GapReason::SourceDown),
            (16.0, 36.0, GapReason::NotRunning)
        ]
    );
}

#[test]
fn a_queue_is_audited_only_by_an_audit_that_began_after_it_was_found() {
    let mut test = TestEngine::new(|_| {});
    let source = Name::from("main");
    test.engine().start_audit(&source);
    test.report(QueueState { queue: "late".into(), ..jobs_queue() });
    assert_eq!(test.metric("dlqd_audited", ""), [0.0, 0.0]);
    test.engine().finish_audit(&source, Some(Vec::new()));
    assert_eq!(test.metric("dlqd_audited", ""), [1.0, 0.0]);
    assert!(test.engine().has_unaudited_queues(&source) && !test.queue().audited);

    test.engine().start_audit(&source);
    test.engine().finish_audit(&source, None);
    assert_eq!(test.metric("dlqd_audited", ""), [0.0, 0.0], "the findings went with the failed audit");
}

#[test]
fn causes_are_claimed_only_where_errors_are_recorded() {
    let mut test = TestEngine::new(|_| {});
    test.report(QueueState { sees: "every dead letter, with its cause".into(), ..jobs_queue() });
    assert_eq!(test.queue().errors_recorded, None);
    test.fail(1, "charge", "");
    assert_eq!(test.queue().errors_recorded, Some(ErrorsRecorded::None));
    assert_eq!(test.queue().sees.unwrap(), "every dead letter, without its cause");
    test.fail(1, "charge", "no currency");
    assert_eq!(test.queue().errors_recorded, Some(ErrorsRecorded::Some));
}

#[test]
fn totals_leave_out_copies() {
    let mut test = TestEngine::new(|_| {});
    test.report(jobs_queue());
    test.report(QueueState { queue: "envelopes".into(), inflow: Inflow::Elsewhere, copies: 6, ..jobs_queue() });
    let totals = test.overall();
    assert_eq!((totals.depth, totals.depth_complete), (Some(6), true));
}
