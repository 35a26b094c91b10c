//! The metrics on throttles: what producers are told, who listens, and which jobs were held back.

use std::collections::BTreeMap;

use super::family::Families;
use super::labelled::LabelledQueue;
use crate::engine::Engine;
use crate::throttle::{HeldJobs, ThrottleScope};

/// The `job_type` label of a throttle that covers its whole queue.
const ALL_JOB_TYPES: &str = "*";

/// The labels of a throttle's series. Throttles that differ only in their version share them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ThrottleLabels<'a> {
    source: &'a str,
    queue: &'a str,
    job_type: &'a str,
}

/// The sum of the reports on the throttles that share their labels.
#[derive(Default)]
struct ReportedSeries {
    total: HeldJobs,
    still_deferred: Option<u64>,
    producers: Option<u64>,
}

pub fn gather(out: &mut Families, engine: &Engine, queues: &[LabelledQueue]) {
    // A throttle names the queue that producers write to. The label names its dead letter queue, where that is known.
    let mut dead_letter_queues = DeadLetterQueues::new();
    for queue in engine.totals().queues(engine.now()) {
        if let Some(origin) = &queue.origin {
            dead_letter_queues.entry((&*queue.source, &**origin)).or_insert(&*queue.queue);
        }
    }
    admit_ratios(out, engine, queues, &dead_letter_queues);
    producer_reports(out, engine, &dead_letter_queues);
}

/// The dead letter queue of each source and producers' queue.
type DeadLetterQueues<'a> = BTreeMap<(&'a str, &'a str), &'a str>;

fn admit_ratios(out: &mut Families, engine: &Engine, queues: &[LabelledQueue], dead_letter_queues: &DeadLetterQueues) {
    let leases = engine.throttles().leases(engine.now());
    let scopes: Vec<ThrottleScope> = leases.iter().map(|lease| lease.scope()).collect();
    let mut admits: BTreeMap<ThrottleLabels, f64> = BTreeMap::new();
    for (scope, lease) in scopes.iter().zip(&leases) {
        let lowest = admits.entry(ThrottleLabels::of(scope, dead_letter_queues)).or_insert(1.0);
        *lowest = lowest.min(lease.admit);
    }
    // A job type that has had dead letters always has a series, so that the start of its throttle shows as a fall.
    for queue in queues {
        let whole_queue = ThrottleLabels { source: queue.source, queue: queue.queue, job_type: ALL_JOB_TYPES };
        let admit = admits.get(&whole_queue).copied().unwrap_or(1.0);
        for (job_type, _) in queue.job_types.iter().filter(|(_, job)| !job.causes.is_empty()) {
            admits.entry(ThrottleLabels { job_type, ..whole_queue }).or_insert(admit);
        }
    }
    out.start_gauge("dlqd_throttle_admit_ratio", "The share of jobs that producers are told to let through.");
    for (labels, admit) in admits {
        out.add(&labels.pairs(), &[], admit);
    }
}

fn producer_reports(out: &mut Families, engine: &Engine, dead_letter_queues: &DeadLetterQueues) {
    let effects = engine.throttles().effects();
    let mut all_series: BTreeMap<ThrottleLabels, ReportedSeries> = BTreeMap::new();
    for figures in effects.figures(engine.now()) {
        let series = all_series.entry(ThrottleLabels::of(figures.scope, dead_letter_queues)).or_default();
        series.total.add(&figures.total);
        series.producers = series.producers.max(figures.effect.producers);
        if let Some(jobs) = figures.effect.still_deferred {
            series.still_deferred = Some(series.still_deferred.unwrap_or(0).saturating_add(jobs));
        }
    }

    out.start_counter("dlqd_throttle_jobs_total", "Jobs that producers report to have held back.");
    for (labels, series) in &all_series {
        for (outcome, jobs) in series.total.by_outcome() {
            out.add(&labels.pairs(), &[("outcome", outcome)], jobs as f64);
        }
    }
    out.start_gauge("dlqd_throttle_deferred_jobs", "Jobs that are deferred in the broker now.");
    for (labels, series) in &all_series {
        if let Some(jobs) = series.still_deferred {
            out.add(&labels.pairs(), &[], jobs as f64);
        }
    }
    out.start_gauge("dlqd_throttle_producers", "Producers that listen to a throttle that is in force.");
    for (labels, series) in &all_series {
        if let Some(producers) = series.producers {
            out.add(&labels.pairs(), &[], producers as f64);
        }
    }
    out.start_gauge("dlqd_connected_producers", "Producers whose client has asked for throttles lately.");
    out.add(&[], &[], effects.connected_producers() as f64);
}

impl<'a> ThrottleLabels<'a> {
    fn of(scope: &'a ThrottleScope, dead_letter_queues: &DeadLetterQueues<'a>) -> Self {
        let source: &str = &scope.source;
        let queue = dead_letter_queues.get(&(source, &*scope.queue)).copied().unwrap_or(&scope.queue);
        Self { source, queue, job_type: scope.job_type.as_deref().unwrap_or(ALL_JOB_TYPES) }
    }

    fn pairs(&self) -> [(&'static str, &'a str); 3] {
        [("source", self.source), ("queue", self.queue), ("job_type", self.job_type)]
    }
}
