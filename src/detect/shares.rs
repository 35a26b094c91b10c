//! Works out what share of a job type's jobs fail, by comparing its dead letters with its reported throughput.
//!
//! The detector and the throttles each keep their own [`Shares`]. The constants here are estimates.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::running_total::RunningTotal;
use crate::model::{Death, Event, Fact, Name, PUSH, SourceStatus, Span, Time, UNKNOWN};

/// The most queues and job types together. It limits memory, at up to about 1 KiB for each.
const MAX_ENTRIES: usize = 16_000;
/// The most job types in one queue, so that one queue cannot use up all entries.
const MAX_JOB_TYPES: usize = MAX_ENTRIES / 16;
/// The time that a first report is assumed to cover, because no earlier report marks its start.
const FIRST_INTERVAL: Span = Span::from_secs(10);
/// How often unused entries are removed when there is no room. More often frees room sooner, but costs more time.
const CROWDED_SWEEP_INTERVAL: Span = Span::from_mins(1);
/// How long an entry without reports is kept after its last dead letter. Longer keeps more entries in memory.
const KEEP_DEATHS: Span = Span::from_mins(10);
/// How long an entry is kept after its last report, if there is room. It covers a job that runs once a week.
const KEEP_REPORTS: Span = Span::from_days(8);

/// Dead letters and throughput over time. Give every event to `handle`, and then ask `since`.
/// A job type that does not fit under the memory limit has no share.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shares {
    /// By source, and then by the queue that producers write to.
    queues: BTreeMap<Name, BTreeMap<Name, QueueThroughput>>,
    entries: usize,
    last_sweep: Time,
    /// Until the first report of any queue, dead letters are kept only for as long as such a report could cover.
    has_any_report: bool,
}

/// The jobs and dead letters of one job type between two throughput reports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub jobs: f64,
    pub deaths: f64,
    pub from: Time,
    /// The time of the latest report. Later dead letters are not counted yet.
    pub until: Time,
    /// The usual time between reports.
    pub interval: Span,
    /// Whether `jobs` includes the queue's other job types. The true share may then be higher.
    pub whole_queue: bool,
    /// Whether producers counted the jobs when they published them. Some of those jobs may still fail.
    pub published: bool,
}

impl Share {
    /// The share of jobs that failed, from 0 to 1. It is `None` if there were no jobs.
    pub fn failing(&self) -> Option<f64> {
        (self.jobs > 0.0).then(|| (self.deaths / self.jobs).min(1.0))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct QueueThroughput {
    /// The reports of all job types together.
    reports: ThroughputReports,
    /// When the source last missed events. Its reports up to then are too low.
    missed_at: Time,
    job_types: BTreeMap<Name, Box<JobTypeThroughput>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct JobTypeThroughput {
    reports: ThroughputReports,
    deaths: RunningTotal,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ThroughputReports {
    pub jobs: RunningTotal,
    /// A moving average of the time between reports.
    interval: Option<Span>,
}

/// The reports that say most about one job type. The two flags mean the same as in [`Share`].
#[derive(Clone, Copy)]
pub(super) struct BestReports<'a> {
    pub reports: &'a ThroughputReports,
    pub whole_queue: bool,
    pub published: bool,
}

impl Shares {
    pub fn handle(&mut self, event: &Event) {
        match &event.fact {
            Fact::ClockJumped { .. } => *self = Self::default(),
            _ => self.handle_at(event, event.at, event.seen_at),
        }
    }

    /// The share from the last report at or before `from` until the latest report. `queue` is the queue that
    /// producers write to. It is `None` if no throughput has been reported after `from`.
    pub fn since(&self, source: &str, queue: &str, job_type: &str, from: Time) -> Option<Share> {
        let BestReports { reports, whole_queue, published } = self.best_reports(source, queue, job_type)?;
        let own_queue = self.queues.get(source).and_then(|queues| queues.get(queue));
        // Events that the source missed do not affect what producers report.
        let missed_at = match own_queue {
            Some(own_queue) if !published => own_queue.missed_at,
            _ => Time::EPOCH,
        };
        let start = reports.jobs.point_before(from).max(reports.jobs.point_after(missed_at)?);
        let until = reports.last_time()?;
        if until <= from.max(start) {
            return None;
        }
        let own_job_type = own_queue.and_then(|own_queue| own_queue.job_types.get(job_type));
        let deaths = own_job_type.map_or(0.0, |job_type| job_type.deaths.between(start, until));
        let jobs = reports.jobs.between(start, until);
        Some(Share { jobs, deaths, from: start, until, interval: reports.interval(), whole_queue, published })
    }

    /// Like `handle`, for a caller that converts the event's times to a timeline without jumps.
    pub(super) fn handle_at(&mut self, event: &Event, at: Time, now: Time) {
        self.sweep_if_due(now);
        match &event.fact {
            Fact::DeadLetter(death) if !death.backlog => self.on_death(&event.source, death, at),
            Fact::Throughput { queue, job_type, count } => {
                self.has_any_report = true;
                self.edit_queue(&event.source, queue, |queue, _| queue.reports.add(at, *count));
                if let Some(job_type) = job_type {
                    self.edit_job_type(&event.source, queue, job_type, |job_type| job_type.reports.add(at, *count));
                }
            }
            Fact::Missed { queue, .. } => self.edit_queue(&event.source, queue, |queue, _| queue.missed_at = now),
            Fact::SourceStatus { sight: SourceStatus::Removed, .. } => {
                self.queues.remove(&event.source);
            }
            _ => {}
        }
    }

    /// Prefers the source's own reports to pushed ones, and a job type's reports to those of its whole queue.
    pub(super) fn best_reports(&self, source: &str, queue: &str, job_type: &str) -> Option<BestReports<'_>> {
        [source, PUSH].into_iter().find_map(|source| {
            let queue = self.queues.get(source)?.get(queue).filter(|queue| queue.reports.last_time().is_some())?;
            let own = queue.job_types.get(job_type).map(|own| &own.reports).filter(|own| own.last_time().is_some());
            Some(BestReports {
                reports: own.unwrap_or(&queue.reports),
                whole_queue: own.is_none() && job_type != UNKNOWN,
                published: source == PUSH,
            })
        })
    }

    fn on_death(&mut self, source: &Name, death: &Death, at: Time) {
        let has_any_report = self.has_any_report;
        self.edit_job_type(source, death.producer_queue(), &death.job_type, |job_type| {
            if !has_any_report {
                job_type.deaths.forget_before(at - FIRST_INTERVAL - FIRST_INTERVAL);
            }
            job_type.deaths.add(at - Span::from_millis(1), at, death.count.into());
        });
    }

    /// Calls `edit` with a queue and the count of entries. A new queue is added if there is room.
    fn edit_queue(&mut self, source: &Name, queue: &Name, edit: impl FnOnce(&mut QueueThroughput, &mut usize)) {
        if let Some(known) = self.queues.get_mut(source).and_then(|queues| queues.get_mut(queue)) {
            edit(known, &mut self.entries);
        } else if self.entries < MAX_ENTRIES {
            self.entries += 1;
            edit(self.queues.entry(source.clone()).or_default().entry(queue.clone()).or_default(), &mut self.entries);
        }
    }

    /// Calls `edit` with a job type. A new job type is added if there is room.
    fn edit_job_type(
        &mut self,
        source: &Name,
        queue: &Name,
        job_type: &Name,
        edit: impl FnOnce(&mut JobTypeThroughput),
    ) {
        self.edit_queue(source, queue, |queue, entries| {
            if let Some(known) = queue.job_types.get_mut(job_type) {
                edit(known);
            } else if *entries < MAX_ENTRIES && queue.job_types.len() < MAX_JOB_TYPES {
                *entries += 1;
                edit(queue.job_types.entry(job_type.clone()).or_default());
            }
        });
    }

    /// Removes the entries that have not been used lately, and counts the rest.
    fn sweep_if_due(&mut self, now: Time) {
        let is_crowded = self.entries >= MAX_ENTRIES;
        let interval = if is_crowded { CROWDED_SWEEP_INTERVAL } else { KEEP_DEATHS };
        if now - self.last_sweep < interval {
            return;
        }
        let is_fresh = |total: &RunningTotal, keep| total.last_time().is_some_and(|last| now - last < keep);
        self.entries = 0;
        self.last_sweep = now;
        for queues in self.queues.values_mut() {
            queues.retain(|_, queue| {
                let keep =
                    if is_crowded || queue.job_types.len() >= MAX_JOB_TYPES { KEEP_DEATHS } else { KEEP_REPORTS };
                queue
                    .job_types
                    .retain(|_, own| is_fresh(&own.deaths, KEEP_DEATHS) || is_fresh(&own.reports.jobs, keep));
                let is_kept = !queue.job_types.is_empty() || is_fresh(&queue.reports.jobs, keep);
                self.entries += queue.job_types.len() + usize::from(is_kept);
                is_kept
            });
        }
        self.queues.retain(|_, queues| !queues.is_empty());
    }
}

impl ThroughputReports {
    pub fn last_time(&self) -> Option<Time> {
        self.jobs.last_time()
    }

    /// The usual time between reports.
    pub fn interval(&self) -> Span {
        self.interval.unwrap_or(FIRST_INTERVAL)
    }

    /// Adds a report of `count` jobs since the previous report.
    fn add(&mut self, at: Time, count: u64) {
        let gap = self.last_time().map(|last| at - last);
        // Reporters skip intervals without jobs. So after a long silence, a report covers only the usual interval.
        let covered = match (gap, self.interval) {
            (Some(gap), Some(usual)) if gap.millis() > 4 * usual.millis() => usual,
            (Some(gap), _) => gap,
            (None, _) => FIRST_INTERVAL,
        };
        if let Some(gap) = gap.filter(|gap| *gap > Span::ZERO) {
            // The gap counts for a quarter of the average. It is capped, so that one silence changes little.
            let usual = self.interval.unwrap_or(gap).millis().max(250);
            self.interval = Some(Span::from_millis((3 * usual + gap.millis().min(8 * usual)) / 4));
        }
        self.jobs.add(at - covered, at, count as f64);
    }
}
