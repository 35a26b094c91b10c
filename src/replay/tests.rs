use super::*;
use crate::model::{Outcome, Time};
use crate::sources::{Delivery, Selector};

/// A run on a virtual clock.
struct Bench {
    runs: Runs,
    id: String,
    now: Time,
    config: ReplayConfig,
    waiting: u64,
    sent: Vec<(u64, Time)>,
}

impl Bench {
    fn planned(plan: Plan) -> Self {
        let mut runs = Runs::default();
        let now = Time::from_millis(1_800_000_000_000);
        let id = runs.start("main".into(), "jobs".into(), Request::default(), "ana", now).unwrap().id;
        runs.edit(&id).unwrap().on_planned(plan, now);
        Self { runs, id, now, config: ReplayConfig::default(), waiting: 0, sent: Vec::new() }
    }

    fn approved(count: u64) -> Self {
        let mut bench = Self::planned(Plan { count, ..Plan::default() });
        bench.command(Command::Approve).unwrap();
        bench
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

    /// Outcomes come at once, or never where `outcome` gives none.
    fn run(&mut self, seconds: u32, outcome: impl Fn(u64) -> Option<Outcome>) {
        for _ in 0..seconds * 20 {
            let Step::Send { positions, .. } = self.poll() else { continue };
            for position in positions {
                self.sent.push((position, self.now));
                let receipt = String::new();
                self.runs.edit(&self.id).unwrap().on_sent(position, "job".into(), Delivery::Done { receipt }, self.now);
                outcome(position)
                    .inspect(|outcome| self.runs.on_outcome(&Run::replay_id(&self.id, position), *outcome));
            }
        }
    }
}

const SUCCEED: fn(u64) -> Option<Outcome> = |_| Some(Outcome::Succeeded);
const FAIL: fn(u64) -> Option<Outcome> = |_| Some(Outcome::Failed);

#[test]
fn nothing_moves_before_approval_and_the_record_says_who() {
    let mut bench = Bench::planned(Plan { count: 100, ..Plan::default() });
    bench.run(10, SUCCEED);
    assert!(bench.sent.is_empty() && bench.command(Command::Resume).is_err());
    assert_eq!(bench.command(Command::Approve).unwrap().approved_by.as_deref(), Some("bo"));
}

#[test]
fn other_groups_must_each_be_accepted() {
    let mut bench =
        Bench::planned(Plan { count: 1, other_groups: vec!["audit".into(), "search".into()], ..Plan::default() });
    let mut approve = |groups: &[String]| bench.runs.command(&bench.id, Command::Approve, "bo", groups, bench.now);
    assert!(matches!(approve(&["audit".into()]), Err(ReplayError::GroupsNotAccepted(rest)) if rest == "search"));
    assert!(approve(&["audit".into(), "search".into()]).is_ok());
}

#[test]
fn a_good_run_grows_in_stages_within_its_rate() {
    let mut bench = Bench::approved(5000);
    bench.run(120, SUCCEED);
    assert_eq!(bench.view().state, RunState::Completed);
    assert_eq!(bench.view().stages.iter().map(|stage| stage.size).collect::<Vec<_>>(), [10, 50, 150, 450, 1350, 2990]);
    assert!(bench.sent.iter().map(|(position, _)| *position).eq(0..5000));
    assert!(
        bench.sent.windows(252).all(|sends| sends[251].1 - sends[0].1 >= Span::from_secs(1)),
        "200 a second, and a burst of 50"
    );
}

#[test]
fn a_failing_sample_halts_and_a_resume_samples_again() {
    let mut bench = Bench::approved(5000);
    bench.run(60, FAIL);
    let tried = bench.sent.len();
    assert!(bench.view().state == RunState::Halted && tried <= 10, "{tried}");
    bench.command(Command::Resume).unwrap();
    bench.run(120, SUCCEED);
    let view = bench.view();
    assert_eq!(
        (view.state, view.stages[1].kind, view.progress.succeeded),
        (RunState::Completed, StageKind::Sample, 5000 - tried as u64)
    );
}

#[test]
fn a_few_failures_are_tolerated() {
    let mut bench = Bench::approved(3000);
    bench.run(120, |position| if position % 25 == 3 { FAIL(position) } else { SUCCEED(position) });
    assert_eq!((bench.view().state, bench.view().progress.failed), (RunState::Completed, 120));
}

#[test]
fn trouble_late_in_a_large_stage_is_caught_soon() {
    let mut bench = Bench::approved(20_000);
    bench.run(300, |position| if position < 5000 { SUCCEED(position) } else { FAIL(position) });
    assert!(bench.view().state == RunState::Halted && bench.view().progress.failed < 80, "{:?}", bench.view().progress);
}

#[test]
fn a_stage_waits_for_outcomes_and_halts_when_none_come() {
    let mut bench = Bench::approved(500);
    bench.run(29 * 60, |_| None);
    assert_eq!((bench.view().state, bench.sent.len()), (RunState::Running, 10));
    bench.run(2 * 60, |_| None);
    assert_eq!((bench.view().state, bench.view().progress.unknown), (RunState::Halted, 10));
}

#[test]
fn a_backed_up_target_holds_the_run_and_then_halts_it() {
    let mut bench = Bench::approved(500);
    bench.waiting = 1001;
    bench.run(30, SUCCEED);
    assert!(bench.sent.is_empty() && bench.view().state == RunState::Running);
    bench.run(31, SUCCEED);
    assert!(bench.view().state == RunState::Halted && bench.view().reason.as_ref().unwrap().contains("backed up"));
}

#[test]
fn a_paused_run_sends_nothing_and_earns_no_burst() {
    let mut bench = Bench::approved(5000);
    bench.run(15, SUCCEED);
    let sent = bench.command(Command::Pause).unwrap().progress.sent as usize;
    bench.run(600, SUCCEED);
    assert_eq!(bench.sent.len(), sent);
    bench.command(Command::Resume).unwrap();
    assert!(matches!(bench.poll(), Step::Send { positions, .. } if positions.len() <= 50));
}

#[test]
fn what_a_crash_left_in_doubt_is_offered_again_unless_its_outcome_came() {
    let mut bench = Bench::approved(100);
    bench.poll();
    let Step::Send { positions, resent: false } = bench.poll() else { panic!("the sample should start") };
    bench.runs.on_outcome(&Run::replay_id(&bench.id, 0), Outcome::Succeeded);
    let mut stored: Run =
        serde_json::from_str(&serde_json::to_string(bench.runs.get(&bench.id).unwrap()).unwrap()).unwrap();
    assert_eq!(
        stored.poll(None, &bench.config, bench.now),
        Step::Send { positions: positions[1..].into(), resent: true }
    );
    assert_eq!((stored.view.progress.sent, stored.view.progress.succeeded), (1, 1));
}

#[test]
fn a_plan_parks_what_keeps_coming_back_and_says_why_it_skips() {
    let intake = crate::intake::Intake::new(crate::causes::Classifier::new(&Default::default()).unwrap());
    let at = |seconds| Time::EPOCH + Span::from_secs(seconds);
    let request = Request {
        job_type: crate::model::Globs::new(["charge*"]),
        since: Some(at(10)),
        limit: Some(1),
        ..Request::default()
    };
    let mut planner = Planner::new(request, &ReplayConfig::default(), intake);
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
    let (plan, _) = planner.finish(Default::default());
    assert_eq!(
        plan.skipped.keys().collect::<Vec<_>>(),
        ["beyond the limit of 1", "no payload", "parked after 3 replays"]
    );
    assert!(plan.unselected == 2 && plan.warnings[0].contains("idempotent"));
}
