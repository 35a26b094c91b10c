//! Replays on a virtual clock, with no broker.

use super::staging::StageKind;
use super::*;
use crate::letters::{Filter, LetterView, NamedRow, Selection};
use crate::model::{Outcome, QueuePatterns, Span, Time};
use crate::sources::{Delivery, Selector};

/// A run on a virtual clock.
struct VirtualRun {
    runs: Runs,
    id: String,
    now: Time,
    config: ReplayConfig,
    waiting: u64,
    sent: Vec<(u64, Time)>,
}

impl VirtualRun {
    fn planned(plan: Plan) -> Self {
        let count = plan.count;
        Self::planned_in(plan, vec![queue("jobs", count)])
    }

    fn planned_in(plan: Plan, queues: Vec<RunQueue>) -> Self {
        let mut runs = Runs::default();
        let now = Time::from_millis(1_800_000_000_000);
        let id = runs.start(order(queues.clone()), now).unwrap().id;
        runs.edit(&id).unwrap().on_planned(plan, queues, now);
        Self { runs, id, now, config: ReplayConfig::default(), waiting: 0, sent: Vec::new() }
    }

    fn approved(count: u64) -> Self {
        let mut replay = Self::planned(Plan { count, ..Plan::default() });
        replay.command(Command::Approve).unwrap();
        replay
    }

    fn command(&mut self, command: Command) -> Result<RunView, ReplayError> {
        self.runs.command(&self.id, command, "bo", &[], self.now)
    }

    fn view(&self) -> &RunView {
        &self.runs.get(&self.id).unwrap().view
    }

    fn poll(&mut self) -> Step {
        self.now += Span::from_millis(50);
        self.runs.edit(&self.id).unwrap().poll(Some(self.waiting), &self.config, self.now)
    }

    /// Polls until items are due, and returns their positions.
    fn next_send(&mut self) -> Vec<u64> {
        loop {
            if let Step::Send { positions, .. } = self.poll() {
                return positions;
            }
        }
    }

    fn edit(&mut self) -> &mut Run {
        self.runs.edit(&self.id).unwrap()
    }

    /// Outcomes come at once, or never where `outcome` gives none.
    fn run(&mut self, seconds: u32, outcome: impl Fn(u64) -> Option<Outcome>) {
        for _ in 0..seconds * 20 {
            let Step::Send { positions, .. } = self.poll() else { continue };
            for position in positions {
                self.sent.push((position, self.now));
                let receipt = String::new();
                self.runs.edit(&self.id).unwrap().on_sent(position, "job".into(), Delivery::Done { receipt }, self.now);
                if let Some(outcome) = outcome(position) {
                    self.runs.on_outcome(&Run::replay_id(&self.id, position), outcome);
                }
            }
        }
    }
}

fn queue(name: &str, count: u64) -> RunQueue {
    RunQueue { count, ..RunQueue::new("main".into(), name.into()) }
}

fn order(queues: Vec<RunQueue>) -> PlanOrder {
    PlanOrder { queues, request: Request::default(), by: "ana".into(), allowed: QueuePatterns::all(), policy: None }
}

const SUCCEED: fn(u64) -> Option<Outcome> = |_| Some(Outcome::Succeeded);
const FAIL: fn(u64) -> Option<Outcome> = |_| Some(Outcome::Failed);

#[test]
fn nothing_moves_before_approval_and_the_record_says_who() {
    let mut replay = VirtualRun::planned(Plan { count: 100, ..Plan::default() });
    replay.run(10, SUCCEED);
    assert!(replay.sent.is_empty() && replay.command(Command::Resume).is_err());
    assert_eq!(replay.command(Command::Approve).unwrap().approved_by.as_deref(), Some("bo"));
}

#[test]
fn other_consumers_must_each_be_accepted() {
    let mut replay = VirtualRun::planned(Plan {
        count: 1,
        other_consumers: vec!["audit".into(), "search".into()],
        ..Plan::default()
    });
    let mut approve = |groups: &[String]| replay.runs.command(&replay.id, Command::Approve, "bo", groups, replay.now);
    assert!(matches!(approve(&["audit".into()]), Err(ReplayError::ConsumersNotAccepted(rest)) if rest == "search"));
    assert!(approve(&["audit".into(), "search".into()]).is_ok());
}

#[test]
fn a_good_run_grows_in_stages_within_its_rate() {
    let mut replay = VirtualRun::approved(5000);
    replay.run(120, SUCCEED);
    assert_eq!(replay.view().state, RunState::Completed);
    assert_eq!(replay.view().stages.iter().map(|stage| stage.size).collect::<Vec<_>>(), [10, 50, 150, 450, 1350, 2990]);
    assert!(replay.sent.iter().map(|(position, _)| *position).eq(0..5000));
    assert!(
        replay.sent.windows(252).all(|sends| sends[251].1 - sends[0].1 >= Span::from_secs(1)),
        "200 a second, and a burst of 50"
    );
}

#[test]
fn a_failing_sample_halts_and_a_resume_samples_again() {
    let mut replay = VirtualRun::approved(5000);
    replay.run(60, FAIL);
    let tried = replay.sent.len();
    assert!(replay.view().state == RunState::Halted && tried <= 10, "{tried}");
    replay.command(Command::Resume).unwrap();
    replay.run(120, SUCCEED);
    let view = replay.view();
    assert_eq!(
        (view.state, view.stages[1].kind, view.progress.succeeded),
        (RunState::Completed, StageKind::Sample, 5000 - tried as u64)
    );
}

#[test]
fn a_few_failures_are_tolerated() {
    let mut replay = VirtualRun::approved(3000);
    replay.run(120, |position| if position % 25 == 3 { FAIL(position) } else { SUCCEED(position) });
    assert_eq!((replay.view().state, replay.view().progress.failed), (RunState::Completed, 120));
}

#[test]
fn trouble_late_in_a_large_stage_is_caught_soon() {
    let mut replay = VirtualRun::approved(20_000);
    replay.run(300, |position| if position < 5000 { SUCCEED(position) } else { FAIL(position) });
    assert!(
        replay.view().state == RunState::Halted && replay.view().progress.failed < 80,
        "{:?}",
        replay.view().progress
    );
}

#[test]
fn a_stage_waits_for_outcomes_and_halts_when_none_come() {
    let mut replay = VirtualRun::approved(500);
    replay.run(29 * 60, |_| None);
    assert_eq!((replay.view().state, replay.sent.len()), (RunState::Running, 10));
    replay.run(2 * 60, |_| None);
    assert_eq!((replay.view().state, replay.view().progress.unknown), (RunState::Halted, 10));
}

#[test]
fn a_backed_up_target_holds_the_run_and_then_halts_it() {
    let mut replay = VirtualRun::approved(500);
    replay.waiting = 1001;
    replay.run(30, SUCCEED);
    assert!(replay.sent.is_empty() && replay.view().state == RunState::Running);
    replay.run(31, SUCCEED);
    assert!(replay.view().state == RunState::Halted && replay.view().reason.as_ref().unwrap().contains("backed up"));
}

#[test]
fn a_paused_run_sends_nothing_and_earns_no_burst() {
    let mut replay = VirtualRun::approved(5000);
    replay.run(15, SUCCEED);
    let sent = replay.command(Command::Pause).unwrap().progress.sent as usize;
    replay.run(600, SUCCEED);
    assert_eq!(replay.sent.len(), sent);
    replay.command(Command::Resume).unwrap();
    assert!(matches!(replay.poll(), Step::Send { positions, .. } if positions.len() <= 50));
}

#[test]
fn what_a_crash_left_in_doubt_is_offered_again_unless_its_outcome_came() {
    let mut replay = VirtualRun::approved(100);
    replay.poll();
    let Step::Send { positions, resent: false } = replay.poll() else { panic!("the sample should start") };
    replay.runs.on_outcome(&Run::replay_id(&replay.id, 0), Outcome::Succeeded);
    let mut stored: Run =
        serde_json::from_str(&serde_json::to_string(replay.runs.get(&replay.id).unwrap()).unwrap()).unwrap();
    assert_eq!(
        stored.poll(None, &replay.config, replay.now),
        Step::Send { positions: positions[1..].into(), resent: true }
    );
    assert_eq!((stored.view.progress.sent, stored.view.progress.succeeded), (1, 1));
}

#[test]
fn a_plan_parks_what_keeps_coming_back_and_says_why_it_skips() {
    let intake = crate::intake::Intake::new(crate::causes::Classifier::new(&Default::default()).unwrap());
    let at = |seconds| Time::EPOCH + Span::from_secs(seconds);
    let selection =
        Selection { job_type: crate::model::Globs::new(["charge*"]), since: Some(at(10)), ..Selection::default() };
    let request = Request { selection, limit: Some(1), ..Request::default() };
    let mut whole = Planner::new(request, &ReplayConfig::default());
    let mut planner = whole.begin_queue(&queue("jobs", 0), intake);
    let cases = [
        ("charge", 20, 3, None),
        ("charge", 20, 0, Some("no payload")),
        ("ship", 20, 0, None),
        ("charge", 9, 0, None),
        ("charge", 10, 2, None),
        ("charge", 30, 0, None),
    ];
    let taken = cases.map(|(job_type, seconds, replays, obstacle)| {
        let letter = &crate::intake::DeadLetter { job_type: Some(job_type), at: at(seconds), ..Default::default() };
        planner.consider(&crate::sources::Candidate { letter, locator: "", target: "jobs", replays, obstacle })
    });
    assert_eq!(taken, [false, false, false, false, true, false]);
    planner.end_queue(Default::default());
    let (plan, _) = whole.finish();
    assert_eq!(
        plan.skipped.keys().collect::<Vec<_>>(),
        ["beyond the limit of 1", "no payload", "parked after 3 replays"]
    );
    assert!(plan.unselected == 2 && plan.warnings[0].contains("idempotent"));
}

#[test]
fn a_completed_run_says_how_it_ended() {
    use Outcome::{Failed, Succeeded, Unknown};
    let sent = |outcome| (Delivery::Done { receipt: String::new() }, Some(outcome));
    let gone = || (Delivery::Skipped { reason: "gone".into() }, None);
    let left = || (Delivery::Left { reason: "locked".into() }, None);
    let cases = [
        ([sent(Succeeded), sent(Succeeded)], RunResult::Succeeded, "2 dead letters ran again and succeeded"),
        ([sent(Succeeded), gone()], RunResult::Succeeded, "1 dead letter had already left the queue"),
        ([sent(Succeeded), sent(Failed)], RunResult::PartlyFailed, "1 dead letter failed again"),
        ([sent(Succeeded), left()], RunResult::PartlyFailed, "had to leave 1 dead letter in the queue"),
        ([sent(Failed), sent(Failed)], RunResult::Failed, "Fix the cause first"),
        ([left(), gone()], RunResult::Failed, "had to leave 1 dead letter in the queue"),
        ([sent(Unknown), sent(Unknown)], RunResult::Unconfirmed, "could not see the outcome"),
        ([sent(Succeeded), (Delivery::Unconfirmed, None)], RunResult::Unconfirmed, "did not confirm"),
        ([gone(), gone()], RunResult::Unconfirmed, "2 dead letters had already left"),
    ];
    for (items, result, advice) in cases {
        let mut replay = VirtualRun::approved(2);
        let now = replay.now;
        for (position, (delivery, outcome)) in replay.next_send().into_iter().zip(items) {
            replay.edit().on_sent(position, "job".into(), delivery, now);
            if let Some(outcome) = outcome {
                replay.edit().on_outcome(position, outcome);
            }
        }
        assert_eq!(replay.poll(), Step::Stop);
        let view = replay.view();
        assert_eq!((view.result, view.settled()), (Some(result), 2), "{view:?}");
        assert!(view.advice().join(" ").contains(advice), "{:?}", view.advice());
    }
}

#[test]
fn items_that_the_source_did_not_try_are_offered_again_as_new() {
    let mut replay = VirtualRun::approved(100);
    let positions = replay.next_send();
    let now = replay.now;
    replay.edit().on_not_tried(&positions[1..]);
    replay.edit().on_sent(0, "job".into(), Delivery::Done { receipt: String::new() }, now);
    assert_eq!(replay.poll(), Step::Send { positions: vec![1], resent: false });
}

#[test]
fn cancelling_while_the_broker_is_silent_leaves_the_send_unconfirmed() {
    let mut replay = VirtualRun::approved(100);
    let in_doubt = replay.next_send().len() as u64;
    replay.command(Command::Cancel).unwrap();
    assert_eq!(replay.poll(), Step::Stop);
    assert_eq!((replay.view().progress.sent, replay.view().progress.unconfirmed), (0, in_doubt));
}

#[test]
fn an_outcome_finds_the_cause_even_before_the_send_is_confirmed() {
    let mut replay = VirtualRun::approved(100);
    replay.next_send();
    replay.edit().set_cause(0, Some("3fbe8d025f9a".into()));
    assert_eq!(replay.runs.cause_of(&Run::replay_id(&replay.id, 0)), Some(&"3fbe8d025f9a".into()));
}

#[test]
fn each_queue_starts_with_a_sample_and_a_failure_keeps_the_next_from_starting() {
    let queues = vec![queue("billing", 100), queue("mail", 3), queue("search", 20)];
    let mut replay = VirtualRun::planned_in(Plan { count: 123, ..Plan::default() }, queues);
    replay.command(Command::Approve).unwrap();
    let busy = replay.runs.start(order(vec![queue("search", 0)]), replay.now);
    assert!(matches!(busy, Err(ReplayError::Busy { place, .. }) if place == "search on main"));

    replay.run(60, |position| if position == 102 { FAIL(position) } else { SUCCEED(position) });
    assert_eq!((replay.view().state, &*replay.view().queue, replay.sent.len()), (RunState::Halted, "mail", 103));
    replay.command(Command::Resume).unwrap();
    replay.run(60, SUCCEED);
    let view = replay.view();
    let stages: Vec<_> =
        view.stages.iter().map(|stage| format!("{} {}", stage.size, view.stage_title(stage))).collect();
    let expected = "10 sample of billing, 50 batch of billing, 40 ramp of billing, 3 sample of mail, \
                    10 sample of search, 10 batch of search";
    assert_eq!((stages.join(", "), view.result), (expected.into(), Some(RunResult::PartlyFailed)));
}

#[test]
fn a_request_keeps_its_released_form_and_a_misspelt_filter_is_refused() {
    let released = serde_json::json!({"source": "main", "queue": "jobs", "job_type": ["charge"], "limit": 5});
    let request: Request = serde_json::from_value(released.clone()).unwrap();
    let written = serde_json::to_value(&request).unwrap();
    assert!(released.as_object().unwrap().iter().all(|(name, value)| written[name] == *value), "{written}");
    assert!(serde_json::to_value(Request::default()).unwrap()["queue"].is_null());
    assert!(serde_json::from_str::<Request>(r#"{"queue": "jobs", "jobtype": "charge"}"#).is_err());
}

#[test]
fn a_ticked_row_takes_one_of_two_alike_messages_and_a_missing_one_is_reported() {
    let mut intake = crate::intake::Intake::new(crate::causes::Classifier::new(&Default::default()).unwrap());
    let letter = |id| crate::intake::DeadLetter { queue: "jobs", id: Some(id), ..Default::default() };
    let rows = [("dl_1", "twin"), ("dl_2", "missing")].map(|(row, id)| {
        let row = serde_json::json!({
            "id": row, "status": "dead", "source": "main", "queue": "jobs", "job_type": "", "cause": "", "cause_title": "",
            "nature": "unknown", "error": "", "died_at": Time::EPOCH, "seen_at": Time::EPOCH, "backlog": false, "fields": {},
        });
        LetterView { key: intake.death(&letter(id)).detail.key, ..serde_json::from_value(row).unwrap() }
    });
    let selection = Selection { ids: vec!["dl_1".into(), "dl_2".into()], ..Selection::default() };
    let mut filter = Filter::new(selection.clone());
    let named = |row: &LetterView| NamedRow { source: row.source.clone(), queue: row.queue.clone(), key: row.key };
    filter.named_rows = rows.iter().map(named).collect();

    let mut whole =
        Planner::new(Request { selection, ..Request::default() }, &ReplayConfig::default()).with_filter(filter);
    let mut planner = whole.begin_queue(&queue("jobs", 0), intake);
    planner.expect(&Vec::from_iter(&rows));
    let taken = ["other", "twin", "twin"].map(|id| {
        planner.consider(&crate::sources::Candidate {
            letter: &letter(id),
            locator: "",
            target: "",
            replays: 0,
            obstacle: None,
        })
    });
    planner.end_queue(Default::default());
    let (plan, _) = whole.finish();
    assert_eq!((taken, plan.unselected), ([false, true, false], 2));
    assert!(matches!(Vec::from_iter(plan.skipped)[..], [(ref reason, 1)] if reason.contains("did not find")));
}
