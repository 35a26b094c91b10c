//! The figures as the API, the command line and the page show them. `None` is unknown.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Histogram, JobTypeTotals, QueueTotals, Series};
use crate::model::{CauseId, Inflow, Name, Nature, Time};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueueView {
    pub source: Name,
    pub queue: Name,
    /// The queue or topic that producers write to, where that is another.
    pub origin: Option<Name>,
    pub depth: Option<u64>,
    pub depth_estimated: bool,
    pub oldest_age_seconds: Option<f64>,
    pub oldest_estimated: bool,
    pub expires_at: Option<Time>,
    pub inflow: Inflow,
    /// Inflow since dlqd first watched the source.
    pub dead_letters: u64,
    /// Found at first start, and no part of inflow.
    pub backlog: u64,
    pub last_hour: u64,
    /// The last hour in sixty steps, oldest first. Empty when all are zero.
    pub per_minute: Vec<u64>,
    /// The share of inflow whose cause had been seen before in this queue.
    pub repeat_cause_ratio: Option<f64>,
    pub replays: Replays,
    pub time_to_dlq: TimeToDlq,
    /// Broker events that dlqd could not read.
    pub missed_events: u64,
    /// Unresolved dead letters that retention deleted.
    pub expired: u64,
    pub sees: Option<String>,
    pub advice: Option<String>,
    /// Those with a dead letter or a replay, busiest first.
    pub job_types: Vec<JobTypeView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobTypeView {
    pub job_type: Name,
    pub dead_letters: u64,
    pub backlog: u64,
    pub last_hour: u64,
    pub replays: Replays,
    pub time_to_dlq: TimeToDlq,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Replays {
    pub succeeded: u64,
    pub failed: u64,
    pub unknown: u64,
    /// Among those with a known outcome.
    pub success_rate: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TimeToDlq {
    pub since_first_failure: Option<Quantiles>,
    /// Includes time spent waiting in the queue.
    pub since_enqueue: Option<Quantiles>,
}

/// Estimated from the histogram's buckets.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Quantiles {
    pub count: u64,
    pub p50_seconds: f64,
    pub p95_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CauseView {
    pub cause: CauseId,
    pub title: String,
    pub nature: Nature,
    pub class: Option<String>,
    pub function: Option<String>,
    pub dead_letters: u64,
    pub backlog: u64,
    pub last_hour: u64,
    /// Of all the dead letters in the queues asked for, backlog included.
    pub share: f64,
    pub first_seen: Time,
    pub last_seen: Time,
    /// The version on its first dead letter or, failing that, the one deployed at the time.
    pub first_version: Option<Name>,
    /// When someone marked it as fixed. It has returned if `last_seen` is later.
    pub resolved_at: Option<Time>,
    /// Where it occurs, busiest first.
    pub places: Vec<Place>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Place {
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    pub dead_letters: u64,
    pub backlog: u64,
}

impl QueueView {
    pub fn new(queue: &QueueTotals, now: Time) -> Self {
        let mut per_minute = vec![0; 60];
        queue
            .series()
            .flat_map(|(_, _, series)| series.last_hour(now))
            .for_each(|(index, count)| per_minute[index] += count);
        let last_hour = per_minute.iter().sum();

        let mut whole = JobTypeTotals::default();
        let mut job_types = Vec::new();
        for job in queue.job_types.values().filter(|job| !job.causes.is_empty() || job.replays != [0; 3]) {
            whole.absorb_figures(job);
            job_types.push(JobTypeView {
                job_type: job.job_type.clone(),
                dead_letters: job.dead_letters(),
                backlog: job.causes.values().map(|series| series.backlog).sum(),
                last_hour: job.causes.values().map(|series| last_hour_of(series, now)).sum(),
                replays: Replays::new(job),
                time_to_dlq: TimeToDlq::new(job),
            });
        }
        job_types.sort_by_key(|job| (Reverse((job.last_hour, job.dead_letters + job.backlog)), job.job_type.clone()));

        let dead_letters = job_types.iter().map(|job| job.dead_letters).sum();
        let state = queue.state.clone().unwrap_or_default();
        Self {
            source: queue.source.clone(),
            queue: queue.queue.clone(),
            origin: queue.origin.clone(),
            depth: state.depth,
            depth_estimated: state.depth_estimated,
            oldest_age_seconds: state.oldest_at.map(|oldest| (now - oldest).seconds()),
            oldest_estimated: state.oldest_estimated,
            expires_at: state.expires_at,
            inflow: state.inflow,
            dead_letters,
            backlog: job_types.iter().map(|job| job.backlog).sum(),
            last_hour,
            per_minute: if last_hour > 0 { per_minute } else { Vec::new() },
            repeat_cause_ratio: ratio(queue.repeats, dead_letters).filter(|_| state.inflow == Inflow::Exact),
            replays: Replays::new(&whole),
            time_to_dlq: TimeToDlq::new(&whole),
            missed_events: queue.missed,
            expired: queue.expired,
            sees: Some(state.sees).filter(|sees| !sees.is_empty()),
            advice: state.advice,
            job_types,
        }
    }

    /// The busiest first, then the deepest.
    pub fn list<'a>(queues: impl Iterator<Item = &'a QueueTotals>, now: Time) -> Vec<Self> {
        let mut views: Vec<_> = queues.map(|queue| Self::new(queue, now)).collect();
        views.sort_by_key(|view| (Reverse((view.last_hour, view.depth)), view.queue.clone(), view.source.clone()));
        views
    }
}

impl Replays {
    fn new(job: &JobTypeTotals) -> Self {
        let [succeeded, failed, unknown] = job.replays;
        Self { succeeded, failed, unknown, success_rate: ratio(succeeded, succeeded + failed) }
    }
}

impl TimeToDlq {
    fn new(job: &JobTypeTotals) -> Self {
        let quantiles = |histogram: &Histogram| {
            let (p50_seconds, p95_seconds) = histogram.quantile(0.5).zip(histogram.quantile(0.95))?;
            Some(Quantiles { count: histogram.count(), p50_seconds, p95_seconds })
        };
        Self { since_first_failure: quantiles(&job.since_first_failure), since_enqueue: quantiles(&job.since_enqueue) }
    }
}

impl CauseView {
    /// The `limit` busiest causes among the series given, or `only` one of them.
    pub fn list<'a>(
        series: impl Iterator<Item = (&'a QueueTotals, &'a JobTypeTotals, &'a Series)>,
        only: Option<&CauseId>,
        limit: usize,
        now: Time,
    ) -> Vec<Self> {
        let mut by_cause: HashMap<&CauseId, Vec<_>> = HashMap::default();
        series.for_each(|found @ (_, _, series)| by_cause.entry(&series.cause.id).or_default().push(found));
        let mut ranked: Vec<_> = (by_cause.into_iter())
            .map(|(id, found)| {
                let sum =
                    |figure: &dyn Fn(&Series) -> u64| found.iter().map(|(_, _, series)| figure(series)).sum::<u64>();
                (
                    Reverse((
                        sum(&|series| last_hour_of(series, now)),
                        sum(&|series| series.dead_letters + series.backlog),
                    )),
                    id,
                    found,
                )
            })
            .collect();
        ranked.sort_unstable_by_key(|(rank, id, _)| (*rank, *id));
        let all = ranked.iter().map(|(Reverse((_, count)), ..)| count).sum();

        let view = |(Reverse((last_hour, count)), _, found): (_, _, Vec<(&QueueTotals, &JobTypeTotals, &Series)>)| {
            let each = || found.iter().map(|(_, _, series)| *series);
            let first = each().min_by_key(|series| series.first_seen)?;
            let last = each().max_by_key(|series| series.last_seen)?;
            let mut places: Vec<_> = (found.iter())
                .map(|(queue, job, series)| Place {
                    source: queue.source.clone(),
                    queue: queue.queue.clone(),
                    job_type: job.job_type.clone(),
                    dead_letters: series.dead_letters,
                    backlog: series.backlog,
                })
                .collect();
            places.sort_by_key(|place| {
                (Reverse(place.dead_letters + place.backlog), place.queue.clone(), place.job_type.clone())
            });
            Some(Self {
                cause: last.cause.id.clone(),
                title: last.cause.title.clone(),
                nature: last.cause.nature,
                class: last.cause.class.clone(),
                function: last.cause.function.clone(),
                dead_letters: each().map(|series| series.dead_letters).sum(),
                backlog: each().map(|series| series.backlog).sum(),
                last_hour,
                share: ratio(count, all).unwrap_or_default(),
                first_seen: first.first_seen,
                last_seen: last.last_seen,
                first_version: first.first_version.clone(),
                resolved_at: None,
                places,
            })
        };
        ranked
            .into_iter()
            .filter(|(_, id, _)| only.is_none_or(|only| only == *id))
            .take(limit)
            .filter_map(view)
            .collect()
    }
}

fn last_hour_of(series: &Series, now: Time) -> u64 {
    series.last_hour(now).map(|(_, count)| count).sum()
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
