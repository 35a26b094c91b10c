//! A simulated broker, with producers and workers.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use super::shop::{BUG, Fault, JOB_TYPES, JobType, SERVICES};
use crate::intake::DeadLetter;
use crate::model::{Failure, Outcome, QueueState, Span, Time};
use crate::sources::{Feed, ReplayEnded};

/// How long the shop's staff leave a dead letter before they retry it, or give up and delete it.
const RETRIED_AFTER: Span = Span::from_mins(20);
const DELETED_AFTER: Span = Span::from_days(2);
/// How many jobs' events the broker remembers.
const STREAM_JOBS: f64 = 25_000.0;
const RETRY_SUCCESS: f64 = 0.92;

#[derive(Clone)]
pub struct Dead {
    pub job: &'static JobType,
    fault: &'static Fault,
    at: Time,
    pub replays: u32,
}

pub struct World {
    /// By job id.
    pub dead: BTreeMap<u64, Dead>,
    /// A job type, by index, of which this share fails with this fault.
    pub trouble: Option<(usize, &'static Fault, f64)>,
    /// What each job type's producers let through.
    pub admit: [f64; JOB_TYPES.len()],
    /// What each job type's producers have deferred.
    pub deferrals: [Deferrals; JOB_TYPES.len()],
    /// Jobs that were sent again, each with its replay id if dlqd sent it.
    pub replayed: Vec<(u64, Dead, Option<String>)>,
    now: Time,
    last_id: u64,
    /// For each job type, the jobs run since they were last reported, and when that was.
    unreported: [(u64, Time); JOB_TYPES.len()],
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

impl Dead {
    pub fn show<T>(&self, id: u64, visit: impl FnOnce(&DeadLetter<'_>) -> T) -> T {
        let (message, stack) = self.fault.thrown(id);
        let attempts = if self.fault.class == "UnrecoverableError" { 1 } else { 3 };
        let retried_for = if attempts == 1 { 0 } else { self.job.retries_last.millis() * (70 + id as i64 % 60) / 100 };
        let first_failed_at = self.at - Span::from_millis(retried_for);
        visit(&DeadLetter {
            queue: self.job.queue,
            at: self.at,
            id: Some(&id.to_string()),
            job_type: Some(self.job.name),
            failure: Failure { class: None, message: Some(&message), stack: Some(&stack) },
            attempts: Some(attempts),
            first_failed_at: Some(first_failed_at),
            enqueued_at: Some(first_failed_at - Span::from_millis(id as i64 % 900)),
            ..DeadLetter::default()
        })
    }
}

impl World {
    pub fn new(now: Time) -> Self {
        Self {
            dead: BTreeMap::new(),
            trouble: None,
            admit: [1.0; _],
            deferrals: [Deferrals::default(); _],
            replayed: Vec::new(),
            now,
            last_id: 10_000,
            unreported: [(0, now); _],
            random: fastrand::Rng::with_seed(7857),
        }
    }

    /// Runs the shop up to `now`. Throughput is reported with each death, and otherwise every `report_every`.
    pub fn run(&mut self, now: Time, report_every: Span, feed: &mut Feed) {
        let elapsed = now - std::mem::replace(&mut self.now, now);
        let rhythm = 1.0 + 0.4 * (TAU * now.millis() as f64 / Span::from_days(1).millis() as f64).sin();
        for (index, job) in JOB_TYPES.iter().enumerate() {
            let seconds = elapsed.seconds() * self.admit[index];
            let released = self.defer_or_release(index, job.per_second * elapsed.seconds());
            let jobs = self.round(job.per_second * seconds) + released;
            let mut faults = Vec::new();
            if let Some((_, fault, share)) = self.trouble.filter(|(troubled, ..)| *troubled == index) {
                faults.extend((0..self.round(jobs as f64 * share)).map(|_| fault));
            }
            for (fault, per_hour) in job.faults {
                faults.extend((0..self.poisson(per_hour / 3600.0 * seconds * rhythm)).map(|_| fault));
            }
            for &fault in &faults {
                self.last_id += 1;
                let at = now - Span::from_millis(self.random.i64(0..=elapsed.millis()));
                self.bury(self.last_id, Dead { job, fault, at, replays: 0 }, feed);
            }
            let (count, reported_at) = &mut self.unreported[index];
            *count += jobs.max(faults.len() as u64);
            if !faults.is_empty() || now - *reported_at >= report_every {
                feed.throughput(job.queue, Some(job.name), now, std::mem::take(count));
                *reported_at = now;
            }
        }
        for (id, dead, replay_id) in std::mem::take(&mut self.replayed) {
            let succeeds = dead.fault.heals && self.trouble.is_none_or(|(_, fault, _)| fault != dead.fault);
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
    pub fn tidy(&mut self, feed: &mut Feed) {
        let now = self.now;
        self.dead.retain(|_, dead| now - dead.at < DELETED_AFTER || *dead.fault == BUG);
        let is_due =
            |_: &u64, dead: &mut Dead| dead.fault.heals && *dead.fault != BUG && now - dead.at >= RETRIED_AFTER;
        for (id, dead) in self.dead.extract_if(.., is_due).collect::<Vec<_>>() {
            let succeeds =
                self.random.f64() < RETRY_SUCCESS || dead.job.faults.iter().all(|(everyday, _)| everyday != dead.fault);
            self.end_replay(id, dead, succeeds, None, feed);
        }
    }

    /// Retries one everyday dead letter now. `tidy` can go minutes without one, which leaves replay charts empty.
    pub fn retry_one(&mut self) {
        let everyday = self.dead.iter().filter(|(_, dead)| *dead.fault != BUG);
        let likeliest = everyday.max_by_key(|(_, dead)| dead.fault.heals).map(|(id, _)| *id);
        self.replayed.extend(likeliest.and_then(|id| self.dead.remove_entry(&id)).map(|(id, dead)| (id, dead, None)));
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
                expires_at: times()
                    .min()
                    .filter(|_| queue == "notifications")
                    .map(|oldest| oldest + Span::from_days(7)),
                cover_seconds: Some(STREAM_JOBS / per_second),
                sees: "job types, causes, exact inflow and replays".into(),
                ..QueueState::default()
            }
        })
    }

    fn end_replay(&mut self, id: u64, dead: Dead, succeeds: bool, replay_id: Option<&str>, feed: &mut Feed) {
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
            self.bury(id, Dead { at: self.now, ..dead }, feed);
        }
    }

    fn bury(&mut self, id: u64, dead: Dead, feed: &mut Feed) {
        dead.show(id, |letter| feed.died(letter));
        self.dead.insert(id, dead);
    }

    /// Rounds up or down by chance, so that the mean is kept.
    fn round(&mut self, mean: f64) -> u64 {
        (mean + self.random.f64()) as u64
    }

    fn poisson(&mut self, mean: f64) -> usize {
        let arrivals = std::iter::successors(Some(0.0), |time| Some(time - (1.0 - self.random.f64()).ln()));
        arrivals.skip(1).take_while(|time| *time < mean).count()
    }
}
