//! What share of a job type's jobs die: dead letters set against reported throughput.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::curve::Curve;
use crate::model::{Death, Event, Fact, Name, PUSH, SourceStatus, Span, Time, UNKNOWN};

const MAX_ENTRIES: usize = 16_000;
/// What a first report is taken to cover, since it has no earlier one to start from.
const FIRST_INTERVAL: Span = Span::from_secs(10);
const SWEEP_INTERVAL: Span = Span::from_mins(1);
const KEEP_DEATHS: Span = Span::from_mins(10);
const KEEP_REPORTS: Span = Span::from_days(8);

/// Give `handle` every event, then ask `since`. Memory is bounded; a job type past the bound has no share.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shares {
    /// By source, then by the queue that producers write to.
    queues: BTreeMap<Name, BTreeMap<Name, Queue>>,
    entries: usize,
    swept: Time,
    /// Until the first report, deaths are only kept for as long as that one could cover.
    reported: bool,
}

/// Jobs and deaths over one interval, which begins and ends with a throughput report.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub jobs: f64,
    pub deaths: f64,
    pub from: Time,
    /// The latest report. Deaths after it are not counted yet.
    pub until: Time,
    /// How far apart reports usually are.
    pub interval: Span,
    /// `jobs` includes the queue's other job types, so the true share may be higher.
    pub whole_queue: bool,
    /// Producers counted the jobs on publishing, so some may have yet to die.
    pub published: bool,
}

impl Share {
    /// From 0 to 1. `None` when there were no jobs.
    pub fn failing(&self) -> Option<f64> {
        (self.jobs > 0.0).then(|| (self.deaths / self.jobs).min(1.0))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Queue {
    all: Reports,
    /// When the source last missed events, which leaves its reports up to then short.
    missed: Time,
    job_types: BTreeMap<Name, Box<JobType>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct JobType {
    reports: Reports,
    deaths: Curve,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Reports {
    pub jobs: Curve,
    interval: Option<Span>,
}

impl Shares {
    pub fn handle(&mut self, event: &Event) {
        match &event.fact {
            Fact::ClockJumped { .. } => *self = Self::default(),
            _ => self.handle_at(event, event.at, event.seen_at),
        }
    }

    /// From the last report at or before `from` to the latest. `queue` is [`Death::producer_queue`].
    /// `None` when no throughput has been reported after `from`.
    pub fn since(&self, source: &str, queue: &str, job_type: &str, from: Time) -> Option<Share> {
        let (reports, whole_queue, published) = self.reports(source, queue, job_type)?;
        let own = self.queues.get(source).and_then(|queues| queues.get(queue));
        let missed = own.filter(|_| !published).map_or(Time::EPOCH, |own| own.missed);
        let start = reports.jobs.exact_before(from).max(reports.jobs.exact_after(missed)?);
        let (from, until) = (start, reports.last().filter(|until| *until > from.max(start))?);
        let own = own.and_then(|own| own.job_types.get(job_type));
        let deaths = own.map_or(0.0, |own| own.deaths.between(from, until));
        let jobs = reports.jobs.between(from, until);
        let interval = reports.interval();
        Some(Share { jobs, deaths, from, until, interval, whole_queue, published })
    }

    /// For a caller that keeps a timeline of its own across jumps of the clock.
    pub(super) fn handle_at(&mut self, event: &Event, at: Time, now: Time) {
        if now - self.swept >= SWEEP_INTERVAL {
            self.sweep(now);
        }
        match &event.fact {
            Fact::DeadLetter(death) if !death.backlog => self.died(&event.source, death, at),
            Fact::Throughput { queue, job_type, count } => {
                self.reported = true;
                self.with_queue(&event.source, queue, |queue, _| queue.all.add(at, *count));
                if let Some(job_type) = job_type {
                    self.with_job_type(&event.source, queue, job_type, |own| own.reports.add(at, *count));
                }
            }
            Fact::Missed { queue, .. } => self.with_queue(&event.source, queue, |queue, _| queue.missed = now),
            Fact::SourceStatus { sight: SourceStatus::Removed, .. } => _ = self.queues.remove(&event.source),
            _ => {}
        }
    }

    /// The best reports for a job type, whether they are the whole queue's, and whether they were pushed.
    pub(super) fn reports(&self, source: &str, queue: &str, job_type: &str) -> Option<(&Reports, bool, bool)> {
        [source, PUSH].into_iter().find_map(|source| {
            let queue = self.queues.get(source)?.get(queue).filter(|queue| queue.all.last().is_some())?;
            let own = queue.job_types.get(job_type).map(|own| &own.reports).filter(|own| own.last().is_some());
            Some((own.unwrap_or(&queue.all), own.is_none() && job_type != UNKNOWN, source == PUSH))
        })
    }

    fn died(&mut self, source: &Name, death: &Death, at: Time) {
        let reported = self.reported;
        self.with_job_type(source, death.producer_queue(), &death.job_type, |own| {
            if !reported {
                own.deaths.forget_before(at - FIRST_INTERVAL - FIRST_INTERVAL);
            }
            own.deaths.add(at - Span::from_millis(1), at, death.count.into());
        });
    }

    fn with_queue(&mut self, source: &Name, queue: &Name, change: impl FnOnce(&mut Queue, &mut usize)) {
        if let Some(known) = self.queues.get_mut(source).and_then(|queues| queues.get_mut(queue)) {
            change(known, &mut self.entries);
        } else if self.entries < MAX_ENTRIES {
            self.entries += 1;
            change(self.queues.entry(source.clone()).or_default().entry(queue.clone()).or_default(), &mut self.entries);
        }
    }

    fn with_job_type(&mut self, source: &Name, queue: &Name, job_type: &Name, change: impl FnOnce(&mut JobType)) {
        self.with_queue(source, queue, |queue, entries| {
            if let Some(known) = queue.job_types.get_mut(job_type) {
                change(known);
            } else if *entries < MAX_ENTRIES && queue.job_types.len() < MAX_ENTRIES / 16 {
                *entries += 1;
                change(queue.job_types.entry(job_type.clone()).or_default());
            }
        });
    }

    fn sweep(&mut self, now: Time) {
        let crowded = self.entries >= MAX_ENTRIES;
        if !crowded && now - self.swept < KEEP_DEATHS {
            return;
        }
        let fresh = |curve: &Curve, keep| curve.extent().is_some_and(|(_, last)| now - last < keep);
        self.entries = 0;
        self.swept = now;
        for queues in self.queues.values_mut() {
            queues.retain(|_, queue| {
                let keep =
                    if crowded || queue.job_types.len() >= MAX_ENTRIES / 16 { KEEP_DEATHS } else { KEEP_REPORTS };
                queue.job_types.retain(|_, own| fresh(&own.deaths, KEEP_DEATHS) || fresh(&own.reports.jobs, keep));
                let kept = !queue.job_types.is_empty() || fresh(&queue.all.jobs, keep);
                self.entries += queue.job_types.len() + usize::from(kept);
                kept
            });
        }
        self.queues.retain(|_, queues| !queues.is_empty());
    }
}

impl Reports {
    pub fn last(&self) -> Option<Time> {
        self.jobs.extent().map(|(_, last)| last)
    }

    pub fn interval(&self) -> Span {
        self.interval.unwrap_or(FIRST_INTERVAL)
    }

    fn add(&mut self, at: Time, count: u64) {
        let gap = self.last().map(|last| at - last);
        // Reporters skip intervals without jobs, so a long silence is no part of what this report covers.
        let covered = match (gap, self.interval) {
            (Some(gap), Some(usual)) if gap.millis() > 4 * usual.millis() => usual,
            (Some(gap), _) => gap,
            (None, _) => FIRST_INTERVAL,
        };
        if let Some(gap) = gap.filter(|gap| *gap > Span::ZERO) {
            let usual = self.interval.unwrap_or(gap).millis().max(250);
            self.interval = Some(Span::from_millis((3 * usual + gap.millis().min(8 * usual)) / 4));
        }
        self.jobs.add(at - covered, at, count as f64);
    }
}
