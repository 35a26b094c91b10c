//! The figures of queues and job types, as the API, the commands and the page show them. `None` means unknown.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AuditProgress, Histogram, JobTypeTotals, QueueTotals};
use crate::model::{Inflow, Name, OTHER, Time};

/// The figures of one dead letter queue.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueueView {
    pub source: Name,
    pub queue: Name,
    /// The queue or topic that producers write to, where that is another.
    pub origin: Option<Name>,
    /// False while dlqd cannot observe the source. The counts are then those from before it lost contact.
    pub observed: bool,
    /// True when the queue was deleted, or is no longer watched. It is listed for one more day.
    pub gone: bool,
    /// Whether the source's latest audit covered this queue. If not, having no findings means nothing.
    pub audited: bool,
    /// False when the queue is past `metrics.max_queues`, so that /metrics counts it under `other`.
    pub has_label: bool,
    /// The number of dead letters in the queue now.
    pub depth: Option<u64>,
    pub depth_estimated: bool,
    /// How many of `depth` are copies of dead letters that another queue also holds.
    pub copies: u64,
    pub oldest_age_seconds: Option<f64>,
    pub oldest_estimated: bool,
    /// When retention or a TTL will next delete a dead letter.
    pub expires_at: Option<Time>,
    pub inflow: Inflow,
    /// The number of deaths since dlqd first watched the source.
    pub dead_letters: u64,
    /// The number of dead letters that were already there at that time.
    pub backlog: u64,
    pub last_hour: u64,
    /// False when deaths may be missing from `last_hour` and `per_minute`, which are then lower bounds.
    pub last_hour_complete: bool,
    /// The count in each minute of the last hour, oldest first. It is empty when all are zero.
    pub per_minute: Vec<u64>,
    /// The share of `dead_letters` whose cause this queue had seen before.
    pub repeat_cause_ratio: Option<f64>,
    pub replays: Replays,
    pub time_to_dlq: TimeToDlq,
    /// The number of broker events that dlqd could not read.
    pub missed_events: u64,
    /// The number of dead letters that retention deleted. Null when dlqd cannot know.
    pub expired: Option<u64>,
    /// Null until the queue has had a dead letter.
    pub errors_recorded: Option<ErrorsRecorded>,
    /// What dlqd can see in this queue, as a phrase such as "depth only".
    pub sees: Option<String>,
    /// What would let dlqd see more.
    pub advice: Option<String>,
    /// The job types that have had a dead letter or a replay, busiest first.
    /// If one is named `other`, a job type that is not listed may be counted there.
    pub job_types: Vec<JobTypeView>,
}

/// How many of a queue's dead letters came with an error from which to tell their cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorsRecorded {
    All,
    Some,
    None,
}

/// The figures of one job type in one queue. They have the same meaning as the queue's.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobTypeView {
    pub job_type: Name,
    pub dead_letters: u64,
    pub backlog: u64,
    pub last_hour: u64,
    pub last_hour_complete: bool,
    pub replays: Replays,
    pub time_to_dlq: TimeToDlq,
}

/// The number of replays that ended with each outcome.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Replays {
    pub succeeded: u64,
    pub failed: u64,
    pub unknown: u64,
    /// The share that succeeded, of those with a known outcome.
    pub success_rate: Option<f64>,
}

/// How long jobs took to reach the dead letter queue.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TimeToDlq {
    pub since_first_failure: Option<Quantiles>,
    /// This includes the time that a job waited for a worker.
    pub since_enqueue: Option<Quantiles>,
}

/// The median and the 95th percentile. Each is within 2.5% of the exact value, unless `estimated` is true.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Quantiles {
    pub count: u64,
    pub p50_seconds: f64,
    pub p95_seconds: f64,
    /// True when most of the times were recorded by a release that kept only wide buckets.
    pub estimated: bool,
}

/// Sums over several queues. A dead letter that is in two queues counts once.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Overall {
    /// The sum of the depths that are known. Null when none is.
    pub depth: Option<u64>,
    /// False when the depth of some queue is unknown.
    pub depth_complete: bool,
    pub last_hour: u64,
    /// False when deaths may be missing from `last_hour`.
    pub last_hour_complete: bool,
}

/// Pairs each queue with the name to show for it. If several sources have a queue of that name, the source is added.
pub fn with_distinct_names(queues: &[QueueView]) -> impl Iterator<Item = (String, &QueueView)> {
    let mut uses: HashMap<&str, usize> = HashMap::default();
    for queue in queues {
        *uses.entry(&queue.queue).or_default() += 1;
    }
    queues.iter().map(move |queue| match uses[&*queue.queue] {
        1 => (queue.queue.to_string(), queue),
        _ => (format!("{} on {}", queue.queue, queue.source), queue),
    })
}

impl QueueView {
    pub fn new(queue: &QueueTotals, now: Time) -> Self {
        let mut per_minute = vec![0; 60];
        for (minute, count) in queue.series().flat_map(|(_, _, series)| series.last_hour_by_minute(now)) {
            per_minute[minute] += count;
        }
        let last_hour = per_minute.iter().sum();
        let last_hour_complete = queue.is_last_hour_complete(now);

        let mut all_jobs = JobTypeTotals::default();
        let mut job_types = Vec::new();
        for job in queue.job_types.values().filter(|job| job.has_failed()) {
            all_jobs.add_replays_and_times(job);
            job_types.push(JobTypeView::new(job, last_hour_complete, now));
        }
        job_types.sort_by_key(|job| (Reverse((job.last_hour, job.dead_letters + job.backlog)), job.job_type.clone()));

        let dead_letters = job_types.iter().map(|job| job.dead_letters).sum();
        let errors_recorded = errors_recorded(queue);
        let state = queue.state.clone().unwrap_or_default();
        Self {
            source: queue.source.clone(),
            queue: queue.queue.clone(),
            origin: queue.origin.clone(),
            observed: !queue.unobserved,
            gone: queue.gone_at.is_some(),
            audited: queue.audit == AuditProgress::Audited,
            has_label: !queue.unlabelled,
            depth: state.depth,
            copies: state.copies,
            depth_estimated: state.depth_estimated,
            oldest_age_seconds: state.oldest_at.map(|oldest| (now - oldest).seconds()),
            oldest_estimated: state.oldest_estimated,
            expires_at: state.expires_at,
            inflow: queue.inflow,
            dead_letters,
            backlog: job_types.iter().map(|job| job.backlog).sum(),
            last_hour,
            last_hour_complete,
            per_minute: if last_hour > 0 { per_minute } else { Vec::new() },
            repeat_cause_ratio: if queue.inflow == Inflow::Exact { ratio(queue.repeats, dead_letters) } else { None },
            replays: Replays::new(all_jobs.replays),
            time_to_dlq: TimeToDlq::new(&all_jobs),
            missed_events: queue.missed,
            expired: queue.known_expired(),
            errors_recorded,
            sees: what_is_seen(queue, errors_recorded),
            advice: state.advice,
            job_types,
        }
    }

    /// The views of several queues, the busiest first and then the deepest.
    pub fn list<'a>(queues: impl Iterator<Item = &'a QueueTotals>, now: Time) -> Vec<Self> {
        let mut views: Vec<_> = queues.map(|queue| Self::new(queue, now)).collect();
        views.sort_by_key(|view| (Reverse((view.last_hour, view.depth)), view.queue.clone(), view.source.clone()));
        views
    }
}

impl JobTypeView {
    fn new(job: &JobTypeTotals, last_hour_complete: bool, now: Time) -> Self {
        Self {
            job_type: job.job_type.clone(),
            dead_letters: job.dead_letters(),
            backlog: job.causes.values().map(|series| series.backlog).sum(),
            last_hour: job.causes.values().map(|series| series.last_hour(now)).sum(),
            last_hour_complete,
            replays: Replays::new(job.replays),
            time_to_dlq: TimeToDlq::new(job),
        }
    }
}

impl Replays {
    pub(super) fn new([succeeded, failed, unknown]: [u64; 3]) -> Self {
        Self { succeeded, failed, unknown, success_rate: ratio(succeeded, succeeded + failed) }
    }
}

impl TimeToDlq {
    fn new(job: &JobTypeTotals) -> Self {
        Self {
            since_first_failure: Quantiles::new(&job.since_first_failure),
            since_enqueue: Quantiles::new(&job.since_enqueue),
        }
    }
}

impl Quantiles {
    fn new(histogram: &Histogram) -> Option<Self> {
        Some(Self {
            count: histogram.count(),
            p50_seconds: histogram.quantile(0.5)?,
            p95_seconds: histogram.quantile(0.95)?,
            estimated: histogram.is_coarse(),
        })
    }
}

impl Overall {
    pub fn new(queues: &[QueueView]) -> Self {
        // Another source may have taken over the queues of one that left the config.
        let is_unwatched = |queue: &QueueView| queue.gone && !queue.observed;
        let counted = || queues.iter().filter(|queue| !is_unwatched(queue));
        let depths = counted().filter_map(|queue| Some(queue.depth?.saturating_sub(queue.copies)));
        let with_inflow = || counted().filter(|queue| queue.inflow != Inflow::Elsewhere);
        Self {
            depth: depths.reduce(|sum, depth| sum + depth),
            depth_complete: counted().all(|queue| queue.gone || queue.depth.is_some()),
            last_hour: with_inflow().map(|queue| queue.last_hour).sum(),
            last_hour_complete: with_inflow().all(|queue| queue.last_hour_complete),
        }
    }
}

fn errors_recorded(queue: &QueueTotals) -> Option<ErrorsRecorded> {
    let causes = || queue.series().map(|(_, _, series)| &series.cause).filter(|cause| cause.id != OTHER);
    let some_have_errors = causes().any(|cause| cause.has_error());
    let some_lack_errors = causes().any(|cause| !cause.has_error());
    match (some_have_errors, some_lack_errors) {
        (true, false) => Some(ErrorsRecorded::All),
        (true, true) => Some(ErrorsRecorded::Some),
        (false, true) => Some(ErrorsRecorded::None),
        (false, false) => None,
    }
}

/// A source says what it is able to read. Only the dead letters show whether the application records any errors.
fn what_is_seen(queue: &QueueTotals, errors: Option<ErrorsRecorded>) -> Option<String> {
    let claim = &queue.state.as_ref()?.sees;
    let promises_causes = queue.inflow == Inflow::Exact && (claim.contains("cause") || claim.contains("error"));
    if promises_causes && errors == Some(ErrorsRecorded::None) {
        Some("every dead letter, without its cause".into())
    } else if claim.is_empty() {
        None
    } else {
        Some(claim.clone())
    }
}

pub(super) fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
