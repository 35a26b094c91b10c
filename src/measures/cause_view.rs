//! The figures of causes, summed over the queues and job types in which each occurs.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::queue::add_outcomes;
use super::view::{Replays, ratio};
use super::{JobTypeTotals, QueueTotals, Series};
use crate::model::spelling::{count, counted};
use crate::model::{CauseId, Name, Nature, NatureBasis, Time};

/// How many replays with a known outcome outrank the nature in the advice. Fewer could be chance, or one odd job.
const MIN_REPLAYS_FOR_ADVICE: u64 = 3;
/// The share of replays that must agree for the advice to be definite. It allows for one odd job in five.
const CLEAR_MAJORITY: f64 = 0.8;

/// The figures of one cause.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CauseView {
    pub cause: CauseId,
    pub title: String,
    pub nature: Nature,
    /// What the nature is based on. It is absent when nothing speaks for a nature, or when that was not recorded.
    pub nature_basis: Option<NatureBasis>,
    /// The outcomes when dlqd replayed dead letters of this cause. Replays by other tools are not included.
    pub replays: Replays,
    /// The class of the root exception.
    pub class: Option<String>,
    /// The innermost function of the application.
    pub function: Option<String>,
    /// The number of deaths since dlqd first watched their sources.
    pub dead_letters: u64,
    /// The number of dead letters that were already there at that time.
    pub backlog: u64,
    /// How many of those deaths and that backlog are known to be in their queues now.
    #[serde(default)]
    pub still_dead: u64,
    /// How many more may be there. dlqd cannot tell their status, or has no row for them.
    #[serde(default)]
    pub status_unknown: u64,
    pub last_hour: u64,
    /// False when deaths may be missing from `last_hour` in one of its queues, so that it is a lower bound.
    pub last_hour_complete: bool,
    /// Its share of all the dead letters that the selected queues have ever had, backlog included.
    pub share: f64,
    pub first_seen: Time,
    pub last_seen: Time,
    /// The version on its first dead letter or, if that had none, the version that was deployed at the time.
    pub first_version: Option<Name>,
    /// When someone marked it as resolved. It has returned if `last_seen` is later.
    pub resolved_at: Option<Time>,
    /// Where it occurs, busiest first.
    pub places: Vec<Place>,
}

/// A job type in which a cause occurs, with the cause's counts there.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Place {
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    pub dead_letters: u64,
    pub backlog: u64,
}

/// All the series of one cause, with the sums by which causes are ranked.
#[derive(Default)]
struct CauseGroup<'a> {
    members: Vec<(&'a QueueTotals, &'a JobTypeTotals, &'a Series)>,
    last_hour: u64,
    total: u64,
}

impl CauseView {
    /// The `limit` busiest causes among the given series. With `only`, just that cause, with its share of them all.
    pub fn list<'a>(
        series: impl Iterator<Item = (&'a QueueTotals, &'a JobTypeTotals, &'a Series)>,
        only: Option<&CauseId>,
        limit: usize,
        now: Time,
    ) -> Vec<Self> {
        let mut groups: HashMap<&CauseId, CauseGroup<'a>> = HashMap::default();
        let mut grand_total = 0;
        for (queue, job, series) in series {
            grand_total += series.total();
            if only.is_none_or(|only| *only == series.cause.id) {
                let group = groups.entry(&series.cause.id).or_default();
                group.members.push((queue, job, series));
                group.last_hour += series.last_hour(now);
                group.total += series.total();
            }
        }
        let mut ranked: Vec<_> = groups.into_iter().collect();
        ranked.sort_unstable_by_key(|(id, group)| (Reverse(group.last_hour), Reverse(group.total), *id));
        ranked.iter().take(limit).filter_map(|(_, group)| Self::new(group, grand_total, now)).collect()
    }

    /// Says in whole sentences whether a retry is likely to help. Measured replays outrank the nature, which is a guess.
    pub fn retry_advice(&self) -> String {
        let is_measured = self.replays.succeeded + self.replays.failed >= MIN_REPLAYS_FOR_ADVICE;
        match (self.replays.success_rate, self.replay_summary()) {
            (Some(rate), Some(summary)) if is_measured && rate >= CLEAR_MAJORITY => {
                format!("{summary}, so a retry is likely to succeed.")
            }
            (Some(rate), Some(summary)) if is_measured && 1.0 - rate >= CLEAR_MAJORITY => {
                format!("{summary}, so a retry is likely to fail until the cause is fixed.")
            }
            (_, Some(summary)) if is_measured => format!("{summary}, so a retry may succeed or fail."),
            _ => match self.nature_basis {
                Some(basis) => format!("{} This is based on {}.", self.nature.meaning(), basis.description()),
                None => self.nature.meaning().into(),
            },
        }
    }

    /// Returns a text such as "4 of 5 replays succeeded". `None` when no replay has a known outcome.
    pub fn replay_summary(&self) -> Option<String> {
        let known = self.replays.succeeded + self.replays.failed;
        (known > 0).then(|| format!("{} of {} succeeded", count(self.replays.succeeded), counted(known, "replay")))
    }

    fn new(group: &CauseGroup<'_>, grand_total: u64, now: Time) -> Option<Self> {
        let all_series = || group.members.iter().map(|(_, _, series)| *series);
        let earliest = all_series().min_by_key(|series| series.first_seen)?;
        let latest = all_series().max_by_key(|series| series.last_seen)?;
        let mut places = Vec::new();
        let mut replays = [0; 3];
        for (queue, job, series) in &group.members {
            add_outcomes(&mut replays, series.replays);
            places.push(Place {
                source: queue.source.clone(),
                queue: queue.queue.clone(),
                job_type: job.job_type.clone(),
                dead_letters: series.dead_letters,
                backlog: series.backlog,
            });
        }
        places.sort_by_key(|it| (Reverse(it.dead_letters + it.backlog), it.queue.clone(), it.job_type.clone()));
        Some(Self {
            cause: latest.cause.id.clone(),
            title: latest.cause.title.clone(),
            nature: latest.cause.nature,
            nature_basis: latest.cause.nature_basis,
            replays: Replays::new(replays),
            class: latest.cause.class.clone(),
            function: latest.cause.function.clone(),
            dead_letters: all_series().map(|series| series.dead_letters).sum(),
            backlog: all_series().map(|series| series.backlog).sum(),
            still_dead: 0,
            status_unknown: group.total,
            last_hour: group.last_hour,
            last_hour_complete: group.members.iter().all(|(queue, _, _)| queue.is_last_hour_complete(now)),
            share: ratio(group.total, grand_total).unwrap_or_default(),
            first_seen: earliest.first_seen,
            last_seen: latest.last_seen,
            first_version: earliest.first_version.clone(),
            resolved_at: None,
            places,
        })
    }
}
