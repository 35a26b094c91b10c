//! One queue's totals. The serialized fields are what the ledger stores.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Histogram;
use crate::model::{Cause, CauseId, Name, Nature, OTHER, QueueState, Span, Time};

/// A label is given up to a newcomer only after this long without a dead letter.
const IDLE: Span = Span::from_hours(1);
pub(super) const MINUTE: Span = Span::from_mins(1);

#[derive(Default, Serialize, Deserialize)]
pub struct QueueTotals {
    pub id: i64,
    pub source: Name,
    pub queue: Name,
    pub origin: Option<Name>,
    pub repeats: u64,
    pub duplicates: u64,
    pub missed: u64,
    pub expired: u64,
    pub gone_at: Option<Time>,
    /// Only while the source can be seen.
    #[serde(skip)]
    pub state: Option<QueueState>,
    #[serde(skip)]
    pub job_types: HashMap<Name, JobTypeTotals>,
    #[serde(skip)]
    pub(super) series_count: usize,
    /// Spares a flood of new labels a search for an idle one each time.
    #[serde(skip)]
    pub(super) next_search: [Time; 2],
    #[serde(skip)]
    pub(super) changed: bool,
    /// Job types and series that were folded into `other` and are still in the ledger.
    #[serde(skip)]
    pub(super) folded: Vec<(crate::ledger::Record, i64)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct JobTypeTotals {
    pub id: i64,
    pub queue_id: i64,
    pub job_type: Name,
    /// In the order of `Outcome::ALL`.
    pub replays: [u64; 3],
    pub since_first_failure: Histogram,
    pub since_enqueue: Histogram,
    #[serde(skip)]
    pub causes: HashMap<CauseId, Series>,
    #[serde(skip)]
    pub(super) changed: bool,
}

/// One cause in one job type.
#[derive(Serialize, Deserialize)]
pub struct Series {
    pub id: i64,
    pub job_id: i64,
    pub cause: Arc<Cause>,
    pub dead_letters: u64,
    pub backlog: u64,
    pub first_seen: Time,
    pub last_seen: Time,
    pub first_version: Option<Name>,
    /// The last hour's dead letters by the start of each minute that had any, oldest first.
    #[serde(skip)]
    pub(super) minutes: VecDeque<(Time, u64)>,
    #[serde(skip)]
    pub(super) changed: bool,
}

pub(super) fn other_cause() -> Arc<Cause> {
    let title = "Other causes, beyond the cap on labels".into();
    Arc::new(Cause { id: OTHER.into(), title, nature: Nature::Unknown, class: None, function: None })
}

impl QueueTotals {
    /// Has it saved with the next commit.
    pub(super) fn touch(&mut self) -> &mut Self {
        self.changed = true;
        self
    }

    pub fn series(&self) -> impl Iterator<Item = (&Self, &JobTypeTotals, &Series)> {
        self.job_types.values().flat_map(move |job| job.causes.values().map(move |series| (self, job, series)))
    }

    /// The idle job type with the fewest dead letters.
    pub(super) fn idle_job_type(&self, now: Time) -> Option<Name> {
        let idle =
            |job: &&JobTypeTotals| job.job_type != OTHER && job.causes.values().all(|series| series.is_idle(now));
        self.job_types
            .values()
            .filter(idle)
            .min_by_key(|job| (job.dead_letters(), job.id))
            .map(|job| job.job_type.clone())
    }

    /// The idle series with the fewest dead letters.
    pub(super) fn idle_series(&self, now: Time) -> Option<(Name, CauseId)> {
        (self.series().filter(|(_, _, series)| series.cause.id != OTHER && series.is_idle(now)))
            .min_by_key(|(_, _, series)| (series.dead_letters, series.last_seen))
            .map(|(_, job, series)| (job.job_type.clone(), series.cause.id.clone()))
    }
}

impl JobTypeTotals {
    pub fn dead_letters(&self) -> u64 {
        self.causes.values().map(|series| series.dead_letters).sum()
    }

    /// Adds another's replays and times to these.
    pub(super) fn absorb_figures(&mut self, other: &Self) {
        self.replays.iter_mut().zip(other.replays).for_each(|(sum, count)| *sum += count);
        self.since_first_failure.merge(&other.since_first_failure);
        self.since_enqueue.merge(&other.since_enqueue);
        self.changed = true;
    }
}

impl Series {
    pub(super) fn new(id: i64, job_id: i64, cause: Arc<Cause>) -> Self {
        Self {
            id,
            job_id,
            cause,
            dead_letters: 0,
            backlog: 0,
            first_seen: Time::MAX,
            last_seen: Time::EPOCH,
            first_version: None,
            minutes: VecDeque::new(),
            changed: true,
        }
    }

    pub(super) fn note_recent(&mut self, at: Time, count: u64, now: Time) {
        let minute = at.floor(MINUTE);
        let oldest = first_minute(now);
        while self.minutes.pop_front_if(|(start, _)| *start < oldest).is_some() {}
        if minute >= oldest {
            match self.minutes.binary_search_by_key(&minute, |(start, _)| *start) {
                Ok(index) => self.minutes[index].1 += count,
                Err(index) => self.minutes.insert(index, (minute, count)),
            }
        }
    }

    /// Each with its place among the last sixty minutes.
    pub(super) fn last_hour(&self, now: Time) -> impl Iterator<Item = (usize, u64)> {
        let oldest = first_minute(now);
        (self.minutes.iter().filter(move |(start, _)| (oldest..=now).contains(start)))
            .map(move |(start, count)| (((*start - oldest).millis() / MINUTE.millis()) as usize, *count))
    }

    pub(super) fn absorb(&mut self, other: &Self) {
        self.dead_letters += other.dead_letters;
        self.backlog += other.backlog;
        self.first_seen = self.first_seen.min(other.first_seen);
        self.last_seen = self.last_seen.max(other.last_seen);
        self.changed = true;
    }

    fn is_idle(&self, now: Time) -> bool {
        now - self.last_seen > IDLE
    }
}

pub(super) fn first_minute(now: Time) -> Time {
    now.floor(MINUTE) - Span::from_mins(59)
}
