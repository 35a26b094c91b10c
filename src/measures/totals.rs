//! Counts events under a bounded number of labels.

use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::queue::{MINUTE, first_minute, other_cause};
use super::{JobTypeTotals, MetricsConfig, QueueTotals, Series};
use crate::ledger::{LedgerError, Reader, Record, STEPS, Writes};
use crate::model::{Cause, Death, Name, OTHER, Outcome, Recent, Span, Time};

/// A deleted queue's counters stay in view this long, so that its last dead letters are scraped and can be looked at.
const SHOWN_AFTER_GONE: Span = Span::from_days(1);
const SEARCH_INTERVAL: Span = Span::from_millis(100);
const REMEMBERED_CAUSES: usize = 100_000;

/// Where a death was counted.
pub struct Counted {
    pub queue: i64,
    pub series: i64,
    /// False when its cause went to `other`.
    pub has_own_series: bool,
}

pub struct Totals {
    queues: Vec<QueueTotals>,
    positions: HashMap<Name, HashMap<Name, usize>>,
    labels: Labels,
    /// Hashes of (queue, cause), which also cover causes beyond the caps.
    seen_causes: Recent<()>,
    hasher: RandomState,
}

/// Hands out labels within the caps. When one is reached, an idle label is folded into `other` to make room.
struct Labels {
    limits: MetricsConfig,
    in_use: usize,
    last_id: i64,
    folds: bool,
}

impl Totals {
    pub fn new(limits: &MetricsConfig) -> Self {
        Self {
            queues: Vec::new(),
            positions: HashMap::default(),
            labels: Labels { limits: limits.clone(), in_use: 0, last_id: 0, folds: true },
            seen_causes: Recent::new(REMEMBERED_CAUSES),
            hasher: RandomState::default(),
        }
    }

    /// For a count of old dead letters, where every label looks idle.
    pub fn without_folding(limits: &MetricsConfig) -> Self {
        let mut totals = Self::new(limits);
        totals.labels.folds = false;
        totals
    }

    pub fn load(limits: &MetricsConfig, ledger: &Reader, now: Time) -> Result<Self, LedgerError> {
        let mut totals = Self::new(limits);
        let mut series_of: HashMap<i64, Vec<Series>> = HashMap::default();
        for series in ledger.records::<Series>(Record::Series)? {
            series_of.entry(series.job_id).or_default().push(series);
        }
        let mut jobs_of: HashMap<i64, Vec<JobTypeTotals>> = HashMap::default();
        for job in ledger.records::<JobTypeTotals>(Record::JobType)? {
            jobs_of.entry(job.queue_id).or_default().push(job);
        }
        for mut queue in ledger.records::<QueueTotals>(Record::Queue)? {
            let mut recent: HashMap<i64, Vec<(Time, u64)>> = HashMap::default();
            ledger.inflow(STEPS[0].0, queue.id, first_minute(now), |bucket| {
                recent.entry(bucket.series).or_default().push((bucket.start, bucket.count));
            })?;
            for mut job in jobs_of.remove(&queue.id).unwrap_or_default() {
                for mut series in series_of.remove(&job.id).unwrap_or_default() {
                    recent
                        .get(&series.id)
                        .into_iter()
                        .flatten()
                        .for_each(|(at, count)| series.note_recent(*at, *count, now));
                    totals.seen_causes.insert(totals.hasher.hash_one((queue.id, &series.cause.id)), ());
                    totals.labels.last_id = totals.labels.last_id.max(series.id);
                    job.causes.insert(series.cause.id.clone(), series);
                }
                queue.series_count += job.causes.len();
                totals.labels.last_id = totals.labels.last_id.max(job.id);
                queue.job_types.insert(job.job_type.clone(), job);
            }
            totals.labels.in_use += queue.series_count + queue.job_types.len();
            totals.labels.last_id = totals.labels.last_id.max(queue.id);
            totals.add_queue(queue);
        }
        Ok(totals)
    }

    pub fn reconfigure(&mut self, limits: &MetricsConfig) {
        self.labels.limits = limits.clone();
    }

    /// The queues to show, in no order.
    pub fn queues(&self, now: Time) -> impl Iterator<Item = &QueueTotals> {
        self.queues.iter().filter(move |queue| queue.gone_at.is_none_or(|gone| now - gone < SHOWN_AFTER_GONE))
    }

    pub fn queue_ids(&self) -> Vec<i64> {
        self.queues.iter().map(|queue| queue.id).collect()
    }

    pub fn find(&self, source: &str, queue: &str) -> Option<&QueueTotals> {
        Some(&self.queues[*self.positions.get(source)?.get(queue)?])
    }

    /// Changes to what the ledger stores are saved at the next `save`.
    pub fn queue(&mut self, source: &Name, queue: &Name) -> &mut QueueTotals {
        let position = self.position(source, queue);
        &mut self.queues[position]
    }

    pub fn queues_of(&mut self, source: &Name) -> impl Iterator<Item = &mut QueueTotals> {
        self.queues.iter_mut().filter(move |queue| queue.source == *source).map(QueueTotals::touch)
    }

    /// `version` is only asked for when the death is the earliest of its series.
    pub fn death(
        &mut self,
        source: &Name,
        death: &Death,
        at: Time,
        now: Time,
        version: impl FnOnce() -> Option<Name>,
    ) -> Counted {
        let position = self.position(source, &death.queue);
        let queue = &mut self.queues[position];
        let count = u64::from(death.count);
        let first_sight = self.seen_causes.insert(self.hasher.hash_one((queue.id, &death.cause.id)), ());
        if !death.backlog {
            queue.repeats += count.saturating_sub(first_sight.into());
        }
        if death.origin.is_some() && queue.origin != death.origin {
            queue.origin.clone_from(&death.origin);
        }

        let queue_id = queue.id;
        let known = queue.job_types.get(&death.job_type).is_some_and(|job| job.causes.contains_key(&death.cause.id));
        let placed = (!known).then(|| self.labels.place(queue, &death.job_type, &death.cause, now));
        let (job_type, cause) = placed.as_ref().map_or((&death.job_type, &death.cause.id), |(job, cause)| (job, cause));
        let job = queue.job_types.get_mut(job_type).expect("it was known or has been placed");
        let series = job.causes.get_mut(cause).expect("it was known or has been placed");
        *(if death.backlog { &mut series.backlog } else { &mut series.dead_letters }) += count;
        if at < series.first_seen {
            series.first_seen = at;
            series.first_version = version();
        }
        if at >= series.last_seen {
            series.last_seen = at;
            // A user's rule may have changed the title or nature.
            if series.cause.id == death.cause.id && !Arc::ptr_eq(&series.cause, &death.cause) {
                series.cause = death.cause.clone();
            }
        }
        series.note_recent(at, count, now);
        series.changed = true;
        if !death.backlog {
            for (start, histogram) in
                [(death.first_failed_at, &mut job.since_first_failure), (death.enqueued_at, &mut job.since_enqueue)]
            {
                if let Some(start) = start {
                    histogram.observe(at - start);
                    job.changed = true;
                }
            }
        }
        Counted { queue: queue_id, series: series.id, has_own_series: *cause == death.cause.id }
    }

    pub fn replay(&mut self, source: &Name, queue: &Name, job_type: &Name, outcome: Outcome, now: Time) {
        let position = self.position(source, queue);
        let job = self.labels.job_type(&mut self.queues[position], job_type, now);
        job.replays[outcome as usize] += 1;
        job.changed = true;
    }

    /// Exports a healthy job type at zero, so that Prometheus sees its first dead letter as a rise.
    /// Half of the labels stay free for job types that do fail.
    pub fn expect(&mut self, source: &Name, queue: &Name, job_type: &Name) {
        let Some(&position) = self.positions.get(source).and_then(|queues| queues.get(queue)) else { return };
        let queue = &mut self.queues[position];
        let limits = &self.labels.limits;
        if queue.job_types.len() < limits.max_job_types / 2 && self.labels.in_use < limits.max_total / 2 {
            self.labels.add_job_type(queue, job_type);
        }
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for queue in self.queues.iter_mut().filter(|queue| queue.changed) {
            queue.changed = false;
            writes.put(Record::Queue, queue.id, queue);
            queue.folded.drain(..).for_each(|(kind, id)| writes.delete(kind, id));
            for job in queue.job_types.values_mut() {
                if mem::take(&mut job.changed) {
                    writes.put(Record::JobType, job.id, job);
                }
                for series in job.causes.values_mut() {
                    if mem::take(&mut series.changed) {
                        writes.put(Record::Series, series.id, series);
                    }
                }
            }
        }
    }

    /// Forgets the queues that have been gone for longer than any chart reaches back.
    pub fn forget_long_gone(&mut self, writes: &mut Writes, now: Time) {
        let kept = STEPS[STEPS.len() - 1].1;
        self.positions.clear();
        for queue in mem::take(&mut self.queues) {
            if queue.gone_at.is_none_or(|gone| now - gone < kept) {
                self.add_queue(queue);
                continue;
            }
            self.labels.in_use -= queue.series_count + queue.job_types.len();
            writes.delete(Record::Queue, queue.id);
            queue.job_types.values().for_each(|job| writes.delete(Record::JobType, job.id));
            queue.series().for_each(|(_, _, series)| writes.delete(Record::Series, series.id));
        }
    }

    fn position(&mut self, source: &Name, queue: &Name) -> usize {
        let find = |name: &str| self.positions.get(source).and_then(|queues| queues.get(name)).copied();
        let full = self.queues.len() >= self.labels.limits.max_queues;
        let position = find(queue).or_else(|| full.then(|| find(OTHER)).flatten()).unwrap_or_else(|| {
            let id = self.labels.next_id();
            let queue = if full { OTHER.into() } else { queue.clone() };
            self.add_queue(QueueTotals { id, source: source.clone(), queue, ..QueueTotals::default() })
        });
        self.queues[position].changed = true;
        position
    }

    fn add_queue(&mut self, queue: QueueTotals) -> usize {
        self.positions.entry(queue.source.clone()).or_default().insert(queue.queue.clone(), self.queues.len());
        self.queues.push(queue);
        self.queues.len() - 1
    }
}

impl Labels {
    /// Gives a death that has no series yet the labels under which it counts.
    fn place(&mut self, queue: &mut QueueTotals, job_type: &Name, cause: &Arc<Cause>, now: Time) -> (Name, Name) {
        let job = self.job_type(queue, job_type, now);
        let job_type = job.job_type.clone();
        let known = job.causes.contains_key(&cause.id);
        let full = queue.series_count >= self.limits.max_causes || self.in_use >= self.limits.max_total;
        if known || !full || self.fold_idle_series(queue, now) {
            self.add_series(queue, &job_type, &cause.id, || cause.clone());
            (job_type, cause.id.clone())
        } else {
            self.add_series(queue, &job_type, OTHER, other_cause);
            (job_type, OTHER.into())
        }
    }

    fn job_type<'a>(&mut self, queue: &'a mut QueueTotals, job_type: &Name, now: Time) -> &'a mut JobTypeTotals {
        let full = queue.job_types.len() >= self.limits.max_job_types || self.in_use >= self.limits.max_total;
        if !full || queue.job_types.contains_key(job_type) || self.fold_idle_job_type(queue, now) {
            self.add_job_type(queue, job_type)
        } else {
            self.add_job_type(queue, &OTHER.into())
        }
    }

    fn add_job_type<'a>(&mut self, queue: &'a mut QueueTotals, job_type: &Name) -> &'a mut JobTypeTotals {
        queue.job_types.entry(job_type.clone()).or_insert_with(|| {
            self.in_use += 1;
            queue.changed = true;
            JobTypeTotals {
                id: self.next_id(),
                queue_id: queue.id,
                job_type: job_type.clone(),
                changed: true,
                ..JobTypeTotals::default()
            }
        })
    }

    fn add_series<'a>(
        &mut self,
        queue: &'a mut QueueTotals,
        job_type: &Name,
        id: &str,
        cause: impl FnOnce() -> Arc<Cause>,
    ) -> &'a mut Series {
        let is_new = !self.add_job_type(queue, job_type).causes.contains_key(id);
        queue.series_count += usize::from(is_new);
        self.in_use += usize::from(is_new);
        let job = self.add_job_type(queue, job_type);
        job.causes.entry(id.into()).or_insert_with(|| Series::new(self.next_id(), job.id, cause()))
    }

    fn fold_idle_series(&mut self, queue: &mut QueueTotals, now: Time) -> bool {
        let Some((job_type, cause)) = self.search(queue, 0, now, QueueTotals::idle_series) else { return false };
        let series = queue.job_types.get_mut(&job_type).and_then(|job| job.causes.remove(&cause));
        series.inspect(|series| self.fold(queue, &job_type, series)).is_some()
    }

    fn fold_idle_job_type(&mut self, queue: &mut QueueTotals, now: Time) -> bool {
        let idle = self.search(queue, 1, now, QueueTotals::idle_job_type);
        let Some(job) = idle.and_then(|name| queue.job_types.remove(&name)) else { return false };
        self.in_use -= 1;
        queue.folded.push((Record::JobType, job.id));
        self.add_job_type(queue, &OTHER.into()).absorb_figures(&job);
        job.causes.values().for_each(|series| self.fold(queue, &OTHER.into(), series));
        true
    }

    fn fold(&mut self, queue: &mut QueueTotals, job_type: &Name, removed: &Series) {
        self.add_series(queue, job_type, OTHER, other_cause).absorb(removed);
        queue.folded.push((Record::Series, removed.id));
        queue.series_count -= 1;
        self.in_use -= 1;
    }

    fn next_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    /// Searches at most once a minute in vain, and a few times a second in all.
    fn search<T>(
        &self,
        queue: &mut QueueTotals,
        kind: usize,
        now: Time,
        find: fn(&QueueTotals, Time) -> Option<T>,
    ) -> Option<T> {
        let next = queue.next_search[kind];
        if !self.folds || (now < next && next - now <= MINUTE) {
            return None;
        }
        let found = find(queue, now);
        queue.next_search[kind] = now + if found.is_some() { SEARCH_INTERVAL } else { MINUTE };
        found
    }
}
