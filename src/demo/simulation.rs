//! The state of the simulated shop: its producers, its workers, its dead letters, and the staff who clear them up.
//!
//! It reads no clock, so the same code simulates the shop's history and its present.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use super::shop::{BUG, JOB_TYPES, SERVICES, ShopError, ShopJobType};
use crate::intake::DeadLetter;
use crate::letters::LetterStatus;
use crate::model::{Failure, Outcome, QueueState, Span, Time};
use crate::sources::{Feed, ReplayEnded};

/// How long the shop's staff leave a dead letter before they retry it, or give up and delete it.
const RETRIED_AFTER: Span = Span::from_mins(20);
const DELETED_AFTER: Span = Span::from_days(2);
/// How many jobs' events the broker remembers.
const STREAM_JOBS: f64 = 25_000.0;
/// How many customers the shop has. They are few, so that some have several dead letters in one incident.
const CUSTOMERS: u64 = 83;
/// The share of the staff's retries that succeed.
const RETRY_SUCCESS: f64 = 0.92;

/// A job in a dead letter queue.
#[derive(Clone)]
pub struct DeadJob {
    pub job: &'static ShopJobType,
    error: &'static ShopError,
    at: Time,
    pub replays: u32,
}

/// Something that is broken now, and makes a share of one job type fail.
#[derive(Clone, Copy)]
pub struct Breakage {
    /// An index into `JOB_TYPES`.
    pub job_type: usize,
    pub error: &'static ShopError,
    pub share: f64,
}

/// A dead letter that was sent back to the workers, and runs at the next step.
pub struct ReplayedJob {
    pub id: u64,
    pub dead: DeadJob,
    /// Set if dlqd sent it, and not the staff.
    pub replay_id: Option<String>,
}

/// The jobs of one type that have run since its throughput was last reported.
#[derive(Clone, Copy)]
struct UnreportedJobs {
    count: u64,
    reported_at: Time,
}

pub struct Simulation {
    /// The dead letters of all queues, by job id.
    pub dead: BTreeMap<u64, DeadJob>,
    pub breakage: Option<Breakage>,
    pub is_database_down: bool,
    /// While this is true, there are no everyday failures and the staff rest. Chance then cannot change the story.
    pub is_story_running: bool,
    /// The share of each job type that its producers let through.
    pub admit: [f64; JOB_TYPES.len()],
    /// What each job type's producers have deferred.
    pub deferrals: [Deferrals; JOB_TYPES.len()],
    pub replayed: Vec<ReplayedJob>,
    now: Time,
    last_id: u64,
    unreported: [UnreportedJobs; JOB_TYPES.len()],
    random: fastrand::Rng,
}

/// The jobs of one type that a throttle held back.
#[derive(Clone, Copy, Default)]
pub struct Deferrals {
    /// The jobs that have yet to run.
    pub waiting: u64,
    /// The jobs that were deferred since the producers last reported to dlqd.
    pub unreported: u64,
}

/// The name and the value of each field in a job's payload. The demo's config keeps them all.
pub fn payload_fields(job_id: u64) -> [(String, String); 2] {
    // Squaring gives some customers more orders than others.
    let customer = 100 + job_id * job_id % CUSTOMERS;
    [("order".into(), format!("ORD-{job_id}")), ("customer".into(), format!("cus-{customer}"))]
}

impl DeadJob {
    /// Calls `visit` with this job as a broker would show it.
    pub fn with_letter<T>(&self, id: u64, visit: impl FnOnce(&DeadLetter<'_>) -> T) -> T {
        let (message, stack) = self.error.thrown(id);
        let attempts = if self.error.class == "UnrecoverableError" { 1 } else { 3 };
        let retried_for = if attempts == 1 { 0 } else { self.job.retries_last.millis() * (70 + id as i64 % 60) / 100 };
        let first_failed_at = self.at - Span::from_millis(retried_for);
        let fields = payload_fields(id);
        visit(&DeadLetter {
            queue: self.job.queue,
            at: self.at,
            id: Some(&id.to_string()),
            job_type: Some(self.job.name),
            failure: Failure { class: None, message: Some(&message), stack: Some(&stack) },
            fields: &fields,
            attempts: Some(attempts),
            first_failed_at: Some(first_failed_at),
            enqueued_at: Some(first_failed_at - Span::from_millis(id as i64 % 900)),
            ..DeadLetter::default()
        })
    }
}

impl Simulation {
    pub fn new(now: Time) -> Self {
        Self {
            dead: BTreeMap::new(),
            breakage: None,
            is_database_down: false,
            is_story_running: false,
            admit: [1.0; _],
            deferrals: [Deferrals::default(); _],
            replayed: Vec::new(),
            now,
            last_id: 10_000,
            unreported: [UnreportedJobs { count: 0, reported_at: now }; _],
            random: fastrand::Rng::with_seed(7857),
        }
    }

    /// Runs the shop up to `now`. Throughput is reported with each death, and otherwise every `report_every`.
    pub fn run(&mut self, now: Time, report_every: Span, feed: &mut Feed) {
        let elapsed = now - std::mem::replace(&mut self.now, now);
        // Everyday failures rise and fall with the time of day.
        let rhythm = 1.0 + 0.4 * (TAU * now.millis() as f64 / Span::from_days(1).millis() as f64).sin();
        for (index, job) in JOB_TYPES.iter().enumerate() {
            let seconds = elapsed.seconds() * self.admit[index];
            let released = self.defer_or_release(index, job.per_second * elapsed.seconds());
            let jobs = self.round(job.per_second * seconds) + released;
            let mut errors = Vec::new();
            if let Some(Breakage { job_type, error, share }) = self.breakage
                && job_type == index
            {
                errors.extend((0..self.round(jobs as f64 * share)).map(|_| error));
            }
            if let Some(error) = job.database_error
                && self.is_database_down
            {
                errors.extend((0..jobs).map(|_| error));
            }
            let everyday_errors = if self.is_story_running { &[] } else { job.errors };
            for (error, per_hour) in everyday_errors {
                errors.extend((0..self.poisson(per_hour / 3600.0 * seconds * rhythm)).map(|_| error));
            }
            for &error in &errors {
                self.last_id += 1;
                let at = now - Span::from_millis(self.random.i64(0..=elapsed.millis()));
                self.dead_letter(self.last_id, DeadJob { job, error, at, replays: 0 }, feed);
            }
            let UnreportedJobs { count, reported_at } = &mut self.unreported[index];
            *count += jobs.max(errors.len() as u64);
            if !errors.is_empty() || now - *reported_at >= report_every {
                feed.throughput(job.queue, Some(job.name), now, std::mem::take(count));
                *reported_at = now;
            }
        }
        for ReplayedJob { id, dead, replay_id } in std::mem::take(&mut self.replayed) {
            let is_still_broken = self.breakage.is_some_and(|breakage| breakage.error == dead.error)
                || (self.is_database_down && dead.job.database_error.is_some());
            let succeeds = dead.error.can_succeed_later && !is_still_broken;
            self.end_replay(id, dead, succeeds, replay_id.as_deref(), feed);
        }
    }

    /// Defers the offered jobs that a throttle holds back. With no throttle, it returns how many deferred jobs run now.
    fn defer_or_release(&mut self, index: usize, offered: f64) -> u64 {
        /// The workers can take this many times the usual traffic on top of it.
        const SPARE_CAPACITY: f64 = 3.0;
        if self.admit[index] < 1.0 {
            let held = self.round(offered * (1.0 - self.admit[index]));
            self.deferrals[index].waiting += held;
            self.deferrals[index].unreported += held;
            return 0;
        }
        let released = self.deferrals[index].waiting.min((offered * SPARE_CAPACITY).ceil() as u64);
        self.deferrals[index].waiting -= released;
        released
    }

    /// The staff retry what may have healed and delete what is old. They leave the bad deploy's dead letters to the visitor.
    pub fn staff_round(&mut self, feed: &mut Feed) {
        if self.is_story_running {
            return;
        }
        let now = self.now;
        for (id, dead) in self.dead.extract_if(.., |_, dead| now - dead.at >= DELETED_AFTER && *dead.error != BUG) {
            feed.left(dead.job.queue, &id.to_string(), LetterStatus::Gone, now);
        }
        let is_due = |_: &u64, dead: &mut DeadJob| {
            dead.error.can_succeed_later && *dead.error != BUG && now - dead.at >= RETRIED_AFTER
        };
        for (id, dead) in self.dead.extract_if(.., is_due).collect::<Vec<_>>() {
            let succeeds =
                self.random.f64() < RETRY_SUCCESS || dead.job.errors.iter().all(|(everyday, _)| everyday != dead.error);
            self.end_replay(id, dead, succeeds, None, feed);
        }
    }

    /// Retries one everyday dead letter now. `staff_round` can go minutes without one, which leaves replay charts empty.
    pub fn retry_one(&mut self) {
        let everyday = self.dead.iter().filter(|(_, dead)| *dead.error != BUG);
        let likeliest = everyday.max_by_key(|(_, dead)| dead.error.can_succeed_later).map(|(id, _)| *id);
        if let Some((id, dead)) = likeliest.and_then(|id| self.dead.remove_entry(&id)) {
            self.replayed.push(ReplayedJob { id, dead, replay_id: None });
        }
    }

    pub fn queues(&self) -> impl Iterator<Item = QueueState> {
        SERVICES.into_iter().map(|queue| {
            let times = || self.dead.values().filter(|dead| dead.job.queue == queue).map(|dead| dead.at);
            let per_second: f64 = JOB_TYPES.iter().filter(|job| job.queue == queue).map(|job| job.per_second).sum();
            QueueState {
                queue: queue.into(),
                depth: Some(times().count() as u64),
                oldest_at: times().min(),
                oldest_estimated: queue == "orders",
                expires_at: if queue == "notifications" {
                    times().min().map(|oldest| oldest + Span::from_days(7))
                } else {
                    None
                },
                cover_seconds: Some(STREAM_JOBS / per_second),
                sees: "job types, causes, exact inflow and replays".into(),
                ..QueueState::default()
            }
        })
    }

    fn end_replay(&mut self, id: u64, dead: DeadJob, succeeds: bool, replay_id: Option<&str>, feed: &mut Feed) {
        let outcome = if succeeds { Outcome::Succeeded } else { Outcome::Failed };
        let queue = dead.job.queue;
        let job_type = Some(dead.job.name);
        feed.replay_ended(&ReplayEnded {
            queue,
            at: self.now,
            job_type,
            id: Some(&id.to_string()),
            outcome,
            replay_id,
        });
        if !succeeds {
            self.dead_letter(id, DeadJob { at: self.now, ..dead }, feed);
        }
    }

    fn dead_letter(&mut self, id: u64, dead: DeadJob, feed: &mut Feed) {
        dead.with_letter(id, |letter| feed.died(letter));
        self.dead.insert(id, dead);
    }

    /// Rounds up or down by chance, so that the mean is kept.
    fn round(&mut self, mean: f64) -> u64 {
        (mean + self.random.f64()) as u64
    }

    /// Draws a count from a Poisson distribution, by adding up exponential waits.
    fn poisson(&mut self, mean: f64) -> usize {
        let arrivals = std::iter::successors(Some(0.0), |time| Some(time - (1.0 - self.random.f64()).ln()));
        arrivals.skip(1).take_while(|time| *time < mean).count()
    }
}
