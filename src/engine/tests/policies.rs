//! Replay policies and halted replays, from the first dead letter to the last notice.
//!
//! `Shop` stands in for the workers, the broker and the replay driver. All that decides anything is real.

use super::*;
use crate::alerts::{Notice, NoticePaging};
use crate::model::{Globs, Inflow, Outcome, QueuePatterns, Severity};
use crate::recovery::QueueRecoveryState;
use crate::replay::{Command, Planner, ReplayPolicy, Request, Run, RunState, RunView, Step};
use crate::sources::{Candidate, Delivery, Selector, SourceConfig, Survey};

const OUTAGE: &str = "connect ECONNREFUSED 10.0.0.5:5432";
const POLICY: &str = "after-outage";

/// The queue `jobs` with its workers. Each second they run five jobs of the type `charge` and five of `refund`.
struct Shop {
    test: TestEngine,
    /// The dead letters, by the number of their job.
    dead: BTreeMap<u64, ShopLetter>,
    last_job: u64,
    /// The jobs that each plan holds, in its order.
    plans: BTreeMap<String, Vec<u64>>,
    live_jobs: LiveJobs,
    /// The error that replays die of. With `None` they succeed.
    replay_error: Option<&'static str>,
    /// A job whose replay dies of an everyday error.
    declined_job: Option<u64>,
    other_consumers: Vec<String>,
    /// How many replays were sent.
    sent: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum LiveJobs {
    Succeed,
    Fail,
    /// The producers have stopped.
    Absent,
}

#[derive(Clone, Copy)]
struct ShopLetter {
    job_type: &'static str,
    error: &'static str,
    at: Time,
    replays: u32,
}

impl ShopLetter {
    fn as_dead_letter(&self) -> DeadLetter<'static> {
        let failure = Failure { message: Some(self.error), ..Failure::default() };
        DeadLetter { queue: "jobs", at: self.at, job_type: Some(self.job_type), failure, ..DeadLetter::default() }
    }
}

impl Shop {
    /// A shop that has been healthy for a minute, with a policy for the job type `charge`.
    fn new(adjust: impl FnOnce(&mut Config)) -> Self {
        let test = TestEngine::new(|config| {
            config.sources.insert("main".into(), SourceConfig::from_url("redis://127.0.0.1?replay=on"));
            config.replay.policies.insert(POLICY.into(), ReplayPolicy::new(Globs::new(["j*"]), Globs::new(["charge"])));
            adjust(config);
        });
        let mut shop = Self {
            test,
            dead: BTreeMap::new(),
            last_job: 0,
            plans: BTreeMap::new(),
            live_jobs: LiveJobs::Succeed,
            replay_error: None,
            declined_job: None,
            other_consumers: Vec::new(),
            sent: 0,
        };
        shop.run(60);
        shop
    }

    /// Fails every job for 20 seconds, which leaves 100 dead letters of each job type.
    fn outage(&mut self) {
        self.live_jobs = LiveJobs::Fail;
        self.run(20);
        self.live_jobs = LiveJobs::Succeed;
    }

    fn run(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.run_live_jobs();
            for id in self.test.engine().replays().active() {
                self.drive(&id);
            }
            // A commit each second would only make the test slow.
            self.test.now += Span::from_secs(1);
            let now = self.test.now;
            self.test.engine().advance(now, None);
            self.test.engine().apply_throttles();
        }
        self.test.engine().commit();
    }

    fn run_live_jobs(&mut self) {
        if self.live_jobs == LiveJobs::Absent {
            return;
        }
        for job_type in ["charge", "refund"] {
            self.report([Fact::Throughput { queue: "jobs".into(), job_type: Some(job_type.into()), count: 5 }]);
            for _ in 0..if self.live_jobs == LiveJobs::Fail { 5 } else { 0 } {
                self.last_job += 1;
                let death =
                    self.die(self.last_job, ShopLetter { job_type, error: OUTAGE, at: self.test.now, replays: 0 });
                self.report([death]);
            }
        }
    }

    fn die(&mut self, job: u64, letter: ShopLetter) -> Fact {
        self.dead.insert(job, letter);
        Fact::DeadLetter(self.test.intake.death(&letter.as_dead_letter()))
    }

    fn report(&mut self, facts: impl IntoIterator<Item = Fact>) {
        let facts = facts.into_iter().map(|fact| (self.test.now, fact)).collect();
        self.test.engine().ingest(&"main".into(), Batch { facts, ..Batch::default() });
    }

    fn drive(&mut self, id: &str) {
        let config = self.test.config.clone();
        let now = self.test.now;
        match self.replay(id).poll(None, &config.replay, now) {
            Step::Plan => self.plan(id),
            Step::Send { positions, .. } => {
                for position in positions {
                    self.send(id, position);
                }
            }
            Step::Wait | Step::Stop => {}
        }
    }

    fn replay(&mut self, id: &str) -> &mut Run {
        self.test.engine().edit_replay(id).unwrap()
    }

    fn plan(&mut self, id: &str) {
        let view = self.replay(id).view.clone();
        let mut planner = Planner::new(view.request, &self.test.config.replay);
        let mut selector = planner.begin_queue(&view.queues[0], self.test.intake.clone());
        let mut jobs = Vec::new();
        let mut oldest_first: Vec<_> = self.dead.iter().collect();
        oldest_first.sort_by_key(|(_, dead)| dead.at);
        for (job, dead) in oldest_first {
            let letter = &dead.as_dead_letter();
            if selector.consider(&Candidate {
                letter,
                locator: "",
                target: "jobs",
                replays: dead.replays,
                obstacle: None,
            }) {
                jobs.push(*job);
            }
        }
        selector.end_queue(Survey { other_consumers: self.other_consumers.clone(), ..Survey::default() });
        self.plans.insert(id.into(), jobs);
        let (plan, queues) = planner.finish();
        let now = self.test.now;
        self.replay(id).on_planned(plan, queues, now);
    }

    fn send(&mut self, id: &str, position: u64) {
        let job = self.plans[id][position as usize];
        let dead = self.dead.remove(&job).unwrap();
        let now = self.test.now;
        self.sent += 1;
        let error = if self.declined_job == Some(job) { Some("the card was declined") } else { self.replay_error };
        self.replay(id).on_sent(position, dead.job_type.into(), Delivery::Done { receipt: String::new() }, now);
        let death = error.map(|error| self.die(job, ShopLetter { error, at: now, replays: dead.replays + 1, ..dead }));
        let outcome = if death.is_some() { Outcome::Failed } else { Outcome::Succeeded };
        let replay_id = Some(Run::replay_id(id, position));
        let ended =
            Fact::Replay { queue: "jobs".into(), job_type: Some(dead.job_type.into()), id: None, outcome, replay_id };
        self.report(death.into_iter().chain([ended]));
    }

    fn left(&self, job_type: &str) -> usize {
        self.dead.values().filter(|dead| dead.job_type == job_type).count()
    }

    fn notices(&mut self) -> Vec<Notice> {
        self.test.notices("hook")
    }

    fn notice_kinds(&mut self) -> Vec<String> {
        self.notices().into_iter().map(|notice| notice.kind).collect()
    }

    fn latest_replay(&mut self) -> RunView {
        self.test.engine().replays().views().remove(0)
    }

    fn steer(&mut self, command: Command, groups: &[String]) {
        let id = self.latest_replay().id;
        self.test.engine().steer_replay(&id, command, "ada", groups).unwrap();
    }
}

#[test]
fn an_outage_heals_itself_for_the_job_types_of_the_policy_and_through_restarts() {
    let mut shop = Shop::new(|_| {});
    // The same error from before the incident is not the policy's business.
    shop.die(0, ShopLetter { job_type: "charge", error: OUTAGE, at: shop.test.now - Span::from_hours(1), replays: 0 });
    shop.outage();
    assert_eq!(shop.sent, 0);
    shop.test.crash();
    while shop.sent < 20 {
        assert!(shop.last_job == 200 && shop.test.now < Time::from_millis(1_800_000_200_000));
        shop.run(1);
    }
    shop.test.crash();
    shop.run(300);

    assert_eq!((shop.sent, shop.left("charge"), shop.left("refund")), (100, 1, 100));
    assert_eq!(shop.test.engine().replays().views().len(), 1);
    let [result] = &shop.notices()[..] else { panic!("{:?}", shop.notice_kinds()) };
    assert_eq!(result.title, "Recovered: the policy after-outage replayed 100 dead letters with success");
    assert!(result.sections[0].lines[1].contains("that this policy does not cover"), "{result:?}");
    assert_eq!(shop.test.metric("dlqd_recovered_dead_letters_total", POLICY), [100.0]);
}

#[test]
fn nothing_is_sent_while_no_live_job_has_succeeded() {
    let mut shop = Shop::new(|_| {});
    shop.live_jobs = LiveJobs::Fail;
    shop.run(120);
    shop.live_jobs = LiveJobs::Absent;
    shop.run(600);
    assert_eq!((shop.sent, shop.test.engine().outbox().firing().count()), (0, 0));
    shop.live_jobs = LiveJobs::Succeed;
    shop.run(120);
    assert_eq!(shop.left("charge"), 0);
}

#[test]
fn a_job_type_that_stays_idle_is_tried_in_the_end() {
    let mut shop = Shop::new(|_| {});
    shop.outage();
    shop.live_jobs = LiveJobs::Absent;
    shop.run(1000);
    assert_eq!(shop.left("charge"), 0);
}

#[test]
fn against_a_bug_that_is_not_fixed_only_samples_are_sent_and_a_person_is_told() {
    let mut shop = Shop::new(|_| {});
    shop.replay_error = Some(OUTAGE);
    shop.outage();
    shop.run(900);

    let runs = shop.test.engine().replays().views();
    assert!(runs.len() == 3 && runs.iter().all(|run| run.stages.len() == 1), "{runs:#?}");
    let starts: Vec<_> = runs.iter().rev().map(|run| run.log[0].at).collect();
    assert!(starts[1] - starts[0] >= Span::from_mins(1) && starts[2] - starts[1] >= Span::from_mins(4));
    assert!(shop.sent <= 30 && shop.left("charge") == 100);
    let [halted, gave_up] = &shop.notices()[..] else { panic!("{:?}", shop.notice_kinds()) };
    assert_eq!((&*halted.kind, gave_up.paging), ("recovery.halted", NoticePaging::Opens));
    assert!(gave_up.title.ends_with("needs a person: 100 dead letters left in 1 queue"), "{}", gave_up.title);
    assert!(gave_up.sections[2].lines[0].contains("ECONNREFUSED"), "{gave_up:?}");

    shop.replay_error = None;
    shop.steer(Command::Resume, &[]);
    shop.run(120);
    assert_eq!(shop.left("charge"), 0);
    assert_eq!(shop.notices()[2].paging, NoticePaging::Closes);
}

#[test]
fn a_later_attempt_also_replays_the_sample_that_failed() {
    let mut shop = Shop::new(|_| {});
    shop.replay_error = Some(OUTAGE);
    shop.outage();
    shop.run(40);
    assert_eq!(shop.notice_kinds(), ["recovery.halted"]);
    shop.replay_error = None;
    shop.run(300);
    assert_eq!(shop.left("charge"), 0);
    assert_eq!(shop.notice_kinds(), ["recovery.halted", "recovery.finished"]);
}

#[test]
fn a_few_replays_that_die_of_an_everyday_error_are_reported_and_page_nobody() {
    let mut shop = Shop::new(|config| config.receivers.get_mut("hook").unwrap().min_severity = Some(Severity::Warning));
    shop.outage();
    shop.declined_job = shop.dead.iter().rfind(|(_, dead)| dead.job_type == "charge").map(|(job, _)| *job);
    shop.run(200);
    let [result] = &shop.notices()[..] else { panic!("{:?}", shop.notice_kinds()) };
    assert_eq!(result.title, "The policy after-outage replayed 100 dead letters, and 1 died of other causes");
    assert_eq!((result.paging, &result.data["left"]), (NoticePaging::None, &1.into()));
}

#[test]
fn a_queue_that_is_seen_only_by_its_depth_is_replayed_by_time() {
    let mut shop = Shop::new(|config| config.replay.policies.get_mut(POLICY).unwrap().job_type = Globs::default());
    shop.live_jobs = LiveJobs::Absent;
    shop.test.report(QueueState { queue: "jobs".into(), inflow: Inflow::LowerBound, ..QueueState::default() });
    for job in 0..200 {
        let at = shop.test.now;
        shop.die(job, ShopLetter { job_type: "charge", error: OUTAGE, at, replays: 0 });
        let counted = shop.test.intake.death(&DeadLetter { queue: "jobs", at, ..DeadLetter::default() });
        shop.report([Fact::DeadLetter(counted)]);
        shop.run(u32::from(job % 10 == 0));
    }
    shop.run(400);
    assert_eq!(shop.left("charge"), 0);
}

#[test]
fn parked_dead_letters_stay_and_are_reported() {
    let mut shop = Shop::new(|_| {});
    shop.outage();
    shop.dead.first_entry().unwrap().get_mut().replays = 3;
    shop.run(300);
    assert_eq!((shop.sent, shop.left("charge")), (99, 1));
    let [result] = &shop.notices()[..] else { panic!("{:?}", shop.notice_kinds()) };
    assert!(result.sections[1].lines[0].contains("1 skipped: parked after 3 replays"), "{result:?}");
}

#[test]
fn only_a_person_can_accept_another_consumer_group() {
    let mut shop = Shop::new(|_| {});
    shop.other_consumers = vec!["analytics".into()];
    shop.outage();
    shop.run(120);
    assert_eq!((shop.sent, shop.latest_replay().state), (0, RunState::Planned));
    assert!(shop.notices()[0].sections[1].lines[0].contains("analytics"));

    shop.steer(Command::Approve, &["analytics".into()]);
    shop.run(60);
    assert_eq!(shop.notices()[1].data["result"], "succeeded");
}

#[test]
fn a_policy_stops_when_a_person_cancels_its_replay_or_it_leaves_the_config() {
    for is_cancelled in [true, false] {
        let mut shop = Shop::new(|_| {});
        shop.outage();
        for _ in 0..60 {
            shop.run(u32::from(shop.sent == 0));
        }
        if is_cancelled {
            shop.steer(Command::Cancel, &[]);
        } else {
            Arc::make_mut(&mut shop.test.config).replay.policies.clear();
            shop.test.crash();
        }
        shop.run(120);
        assert!((1..=10).contains(&shop.sent) && shop.latest_replay().state == RunState::Cancelled);
        assert_eq!(shop.test.engine().recoveries().count_queues(&POLICY.into(), QueueRecoveryState::Waiting), 0);
    }
}

#[test]
fn the_halt_of_a_replay_that_a_person_started_is_reported_once_with_its_error() {
    let mut shop = Shop::new(|config| config.replay.policies.clear());
    shop.replay_error = Some("the invoice has no currency");
    shop.outage();
    shop.run(60);
    assert_eq!(shop.sent, 0);
    let request: Request = serde_json::from_value(serde_json::json!({"queue": "jobs"})).unwrap();
    shop.test.engine().plan_replay(request, QueuePatterns::all(), None, "ada".into()).unwrap();
    shop.run(1);
    shop.steer(Command::Approve, &[]);
    shop.run(10);
    shop.test.crash();
    shop.run(10);
    let [halted] = &shop.notices()[..] else { panic!("{:?}", shop.notice_kinds()) };
    assert_eq!((&*halted.kind, halted.paging), ("replay.halted", NoticePaging::Opens));
    assert!(halted.sections[0].lines[0].ends_with("the invoice has no currency"), "{halted:?}");
    assert_eq!(shop.test.metric("dlqd_replays_halted", "main"), [1.0]);

    shop.steer(Command::Cancel, &[]);
    shop.run(2);
    assert_eq!(shop.notice_kinds(), ["replay.halted", "replay.cancelled"]);
}
