//! The registry of queues. It counts each death and replay in its queue, and loads and saves the totals.
//!
//! A queue past the cap on labels is registered like any other. Only `/metrics` treats it differently.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::limiter::Limiter;
use super::queue::start_of_last_hour;
use super::{JobTypeTotals, MetricsConfig, QueueTotals, Series};
use crate::ledger::{LedgerError, Reader, Record, STEPS, Writes};
use crate::model::{Alert, Death, Name, OTHER, Outcome, Recent, Span, Time, printable};

/// How long a deleted queue is still shown, so that its last dead letters are scraped and people can look at them.
const SHOWN_AFTER_GONE: Span = Span::from_days(1);
/// How many queues are registered on top of `max_queues`. Each takes about 2 KiB.
/// Any further queue is counted in its source's queue `other`, unless it has an alert.
const MAX_UNLABELLED_QUEUES: usize = 15_000;
/// How many pairs of queue and cause are remembered, to tell a repeated cause from a new one. Each takes 9 to 36 bytes.
const REMEMBERED_CAUSES: usize = 100_000;

/// Where a death was counted.
pub struct Counted {
    pub queue_id: i64,
    pub series_id: i64,
    /// False when it was counted under the cause `other`.
    pub has_own_series: bool,
    /// True when it is the first death of a series that already has an alert.
    pub is_first_of_alert: bool,
}

/// The totals of every queue.
pub struct Totals {
    queues: Vec<QueueTotals>,
    /// The index in `queues`, by source and queue name.
    indexes: HashMap<Name, HashMap<Name, usize>>,
    labelled_queues: usize,
    limiter: Limiter,
    /// Hashes of the queue id and cause of recent deaths, including those that have no series of their own.
    seen_causes: Recent<()>,
    hasher: RandomState,
}

impl Totals {
    pub fn new(caps: &MetricsConfig) -> Self {
        Self {
            queues: Vec::new(),
            indexes: HashMap::default(),
            labelled_queues: 0,
            limiter: Limiter::new(caps),
            seen_causes: Recent::new(REMEMBERED_CAUSES),
            hasher: RandomState::default(),
        }
    }

    /// Totals that never merge an idle name into `other`. A scan needs these, because all its dead letters are old.
    pub fn without_folding(caps: &MetricsConfig) -> Self {
        let mut totals = Self::new(caps);
        totals.limiter.reuses_labels = false;
        totals
    }

    pub fn load(caps: &MetricsConfig, ledger: &Reader, now: Time) -> Result<Self, LedgerError> {
        let mut series_by_job: HashMap<i64, Vec<Series>> = HashMap::default();
        for series in ledger.records::<Series>(Record::Series)? {
            series_by_job.entry(series.job_id).or_default().push(series);
        }
        let mut jobs_by_queue: HashMap<i64, Vec<JobTypeTotals>> = HashMap::default();
        for mut job in ledger.records::<JobTypeTotals>(Record::JobType)? {
            if let Cow::Owned(name) = printable(&job.job_type) {
                // Release 0.1.0 stored control characters. The id keeps two such names apart.
                job.job_type = format!("{name}#{}", job.id).into();
            }
            for series in series_by_job.remove(&job.id).unwrap_or_default() {
                job.causes.insert(series.cause.id.clone(), series);
            }
            jobs_by_queue.entry(job.queue_id).or_default().push(job);
        }
        let mut totals = Self::new(caps);
        for mut queue in ledger.records::<QueueTotals>(Record::Queue)? {
            let mut last_id = queue.id;
            for job in jobs_by_queue.remove(&queue.id).unwrap_or_default() {
                last_id = last_id.max(job.id);
                for series in job.causes.values() {
                    last_id = last_id.max(series.id);
                    totals.seen_causes.insert(totals.hasher.hash_one((queue.id, &series.cause.id)), ());
                }
                totals.limiter.insert_job_type(&mut queue, job);
            }
            totals.limiter.last_id = totals.limiter.last_id.max(last_id);
            load_last_hour(&mut queue, ledger, now)?;
            totals.register(queue);
        }
        Ok(totals)
    }

    /// Applies new caps. Queues that were past the old cap get labels if there is now room.
    pub fn reconfigure(&mut self, caps: &MetricsConfig) {
        self.limiter.caps = caps.clone();
        let room = caps.max_queues.saturating_sub(self.labelled_queues);
        for queue in self.queues.iter_mut().filter(|queue| queue.unlabelled).take(room) {
            queue.unlabelled = false;
            queue.changed = true;
            self.labelled_queues += 1;
        }
    }

    /// Replaces the list of firing alerts. Whatever has an alert keeps totals of its own, even past the caps.
    pub fn set_alerts<'a>(&mut self, firing: impl Iterator<Item = &'a Alert>) {
        self.limiter.clear_alerts();
        for alert in firing {
            self.add_alert(&alert.source, alert);
        }
    }

    /// Adds one alert to the list that `set_alerts` gave. `source` is the name that its source has here.
    pub fn add_alert(&mut self, source: &str, alert: &Alert) {
        self.limiter.add_alert(source, alert);
    }

    /// The queues to show, in no order.
    pub fn queues(&self, now: Time) -> impl Iterator<Item = &QueueTotals> {
        self.queues.iter().filter(move |queue| queue.gone_at.is_none_or(|gone| now - gone < SHOWN_AFTER_GONE))
    }

    /// The queues that are past the cap on labels, including those that are no longer shown.
    pub fn unlabelled_queues(&self) -> impl Iterator<Item = &QueueTotals> {
        self.queues.iter().filter(|queue| queue.unlabelled)
    }

    pub fn find(&self, source: &str, queue: &str) -> Option<&QueueTotals> {
        Some(&self.queues[self.index_of(source, queue)?])
    }

    /// Gives access to a registered queue in order to change it. The next `save` stores the change.
    pub fn find_mut(&mut self, source: &str, queue: &str) -> Option<&mut QueueTotals> {
        let index = self.index_of(source, queue)?;
        self.queues[index].changed = true;
        Some(&mut self.queues[index])
    }

    /// Like `find_mut`, but registers a new queue. When the registry is full, it returns the source's queue `other`.
    pub fn queue(&mut self, source: &Name, queue: &Name) -> &mut QueueTotals {
        let index = self.index_for_change(source, queue);
        &mut self.queues[index]
    }

    /// Gives access to all queues of a source in order to change them. The next `save` stores the changes.
    pub fn queues_of(&mut self, source: &Name) -> impl Iterator<Item = &mut QueueTotals> {
        self.queues.iter_mut().filter(move |queue| queue.source == *source).map(QueueTotals::mark_changed)
    }

    /// Moves the queues of a source to its new name.
    pub fn rename_source(&mut self, old: &Name, new: &Name) {
        for queue in self.queues_of(old) {
            queue.source = new.clone();
        }
        if let Some(indexes) = self.indexes.remove(old) {
            self.indexes.insert(new.clone(), indexes);
        }
    }

    /// Passes the name and the origin of each queue through `rename`.
    /// Returns the source and the old name of each queue whose name has changed.
    pub fn rename_queues(&mut self, rename: impl Fn(&str) -> Name) -> Vec<(Name, Name)> {
        let mut renamed = Vec::new();
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let origin = queue.origin.as_deref().map(&rename);
            queue.changed |= queue.origin != origin;
            queue.origin = origin;
            let indexes = self.indexes.entry(queue.source.clone()).or_default();
            let name = rename(&queue.queue);
            if !indexes.contains_key(&name) {
                indexes.remove(&queue.queue);
                indexes.insert(name.clone(), index);
                renamed.push((queue.source.clone(), mem::replace(&mut queue.queue, name)));
                queue.changed = true;
            }
        }
        renamed
    }

    /// Counts a death that happened at `at`. `version` is called only if the death is the earliest of its series.
    pub fn death(
        &mut self,
        source: &Name,
        death: &Death,
        at: Time,
        now: Time,
        version: impl FnOnce() -> Option<Name>,
    ) -> Counted {
        let index = self.index_for_change(source, &death.queue);
        let queue = &mut self.queues[index];
        let is_new_cause = self.seen_causes.insert(self.hasher.hash_one((queue.id, &death.cause.id)), ());
        if !death.backlog {
            queue.repeats += u64::from(death.count).saturating_sub(is_new_cause.into());
        }
        if death.origin.is_some() && queue.origin != death.origin {
            queue.origin.clone_from(&death.origin);
        }

        // Nearly every death belongs to a labelled series that exists, and so does not need the limiter.
        let job = queue.job_types.get(&death.job_type);
        let series = job.and_then(|job| job.causes.get(&death.cause.id));
        let is_labelled = job.zip(series).is_some_and(|(job, series)| !job.unlabelled && !series.unlabelled);
        let is_first_of_alert =
            series.is_none() && self.limiter.is_alerting(queue, &death.job_type, Some(&death.cause.id));
        let placed;
        let (job_type, cause) = if is_labelled {
            (&death.job_type, &death.cause.id)
        } else {
            placed = self.limiter.place(queue, &death.job_type, &death.cause, now);
            (&placed.0, &placed.1)
        };

        let job = queue.job_types.get_mut(job_type).expect("the job type existed or was placed");
        observe_times(job, death, at);
        let series = job.causes.get_mut(cause).expect("the series existed or was placed");
        if at < series.first_seen {
            series.first_seen = at;
            series.first_version = version();
        }
        count_in_series(series, death, at, now);
        Counted {
            queue_id: queue.id,
            series_id: series.id,
            has_own_series: *cause == death.cause.id,
            is_first_of_alert,
        }
    }

    /// Counts a replay that has ended.
    pub fn replay(&mut self, source: &Name, queue: &Name, job_type: &Name, outcome: Outcome, now: Time) {
        let index = self.index_for_change(source, queue);
        let queue = &mut self.queues[index];
        let job_type = self.limiter.place_job_type(queue, job_type, now);
        let job = queue.job_types.get_mut(&job_type).expect("the job type was placed");
        job.replays[outcome as usize] += 1;
        job.changed = true;
    }

    /// Counts the outcome of a replay for the cause that its dead letter had, if that cause has a series here.
    pub fn replay_of_cause(&mut self, source: &Name, queue: &Name, job_type: &Name, cause: &str, outcome: Outcome) {
        let index = self.index_for_change(source, queue);
        if let Some(series) = self.queues[index].job_types.get_mut(job_type).and_then(|job| job.causes.get_mut(cause)) {
            series.replays[outcome as usize] += 1;
            series.changed = true;
        }
    }

    /// Adds a job type that has not failed, at zero. Prometheus then sees its first dead letter as a rise.
    pub fn add_healthy_job_type(&mut self, source: &Name, queue: &Name, job_type: &Name) {
        if let Some(index) = self.index_of(source, queue) {
            self.limiter.label_healthy_job_type(&mut self.queues[index], job_type);
        }
    }

    /// Notes the names of the fields in a payload of a job type that has had a dead letter.
    pub fn set_payload_fields(&mut self, source: &str, queue: &str, job_type: &str, names: Vec<String>) {
        if let Some(job) = self.find_mut(source, queue).and_then(|queue| queue.job_types.get_mut(job_type)) {
            job.payload_fields = names;
            job.changed = true;
        }
    }

    /// Adds everything that has changed to the next commit.
    pub fn save(&mut self, writes: &mut Writes) {
        for queue in self.queues.iter_mut().filter(|queue| queue.changed) {
            queue.changed = false;
            writes.put(Record::Queue, queue.id, queue);
            for (kind, id) in queue.merged_records.drain(..) {
                writes.delete(kind, id);
            }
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

    /// Forgets the queues that have been gone for longer than any chart reaches back, and tidies the others.
    pub fn forget_long_gone(&mut self, writes: &mut Writes, now: Time) {
        let (_, longest_chart) = STEPS[STEPS.len() - 1];
        for mut queue in self.unregister_all() {
            if queue.gone_at.is_none_or(|gone| now - gone < longest_chart) {
                self.limiter.release_idle_reserve(&mut queue, now);
                self.register(queue);
                continue;
            }
            self.limiter.release_queue(&mut queue);
            writes.delete(Record::Queue, queue.id);
            for job in queue.job_types.values() {
                writes.delete(Record::JobType, job.id);
                for series in job.causes.values() {
                    writes.delete(Record::Series, series.id);
                }
            }
        }
    }

    fn index_of(&self, source: &str, queue: &str) -> Option<usize> {
        self.indexes.get(source)?.get(queue).copied()
    }

    /// The index of the queue in which to count something. The queue is registered if need be, and marked as changed.
    fn index_for_change(&mut self, source: &Name, queue: &Name) -> usize {
        let index = self.index_of(source, queue).unwrap_or_else(|| self.register_new(source, queue));
        self.queues[index].changed = true;
        index
    }

    fn register_new(&mut self, source: &Name, queue: &Name) -> usize {
        let max_labelled = self.limiter.caps.max_queues;
        let is_full = self.queues.len() >= max_labelled.saturating_add(MAX_UNLABELLED_QUEUES);
        if is_full && *queue != OTHER && !self.limiter.is_queue_alerting(source, queue) {
            return self.index_for_change(source, &OTHER.into());
        }
        let totals = QueueTotals {
            id: self.limiter.next_id(),
            source: source.clone(),
            queue: queue.clone(),
            unlabelled: self.labelled_queues >= max_labelled,
            ..QueueTotals::default()
        };
        self.register(totals)
    }

    fn register(&mut self, queue: QueueTotals) -> usize {
        let index = self.queues.len();
        self.indexes.entry(queue.source.clone()).or_default().insert(queue.queue.clone(), index);
        self.labelled_queues += usize::from(!queue.unlabelled);
        self.queues.push(queue);
        index
    }

    fn unregister_all(&mut self) -> Vec<QueueTotals> {
        self.indexes.clear();
        self.labelled_queues = 0;
        mem::take(&mut self.queues)
    }
}

/// Fills in each series' counts by minute from the finest chart in the ledger.
fn load_last_hour(queue: &mut QueueTotals, ledger: &Reader, now: Time) -> Result<(), LedgerError> {
    let all_series = queue.job_types.values_mut().flat_map(|job| job.causes.values_mut());
    let mut series_by_id: HashMap<i64, &mut Series> = all_series.map(|series| (series.id, series)).collect();
    // The rows of a series that no longer exists belong to the series `other` into which it was merged.
    let other_id = series_by_id.values().find(|series| series.cause.id == OTHER).map(|series| series.id);
    let (finest_step, _) = STEPS[0];
    ledger.inflow(finest_step, queue.id, start_of_last_hour(now), |bucket| {
        let id = if series_by_id.contains_key(&bucket.series) { Some(bucket.series) } else { other_id };
        if let Some(series) = id.and_then(|id| series_by_id.get_mut(&id)) {
            series.add_to_last_hour(bucket.start, bucket.count, now);
        }
    })
}

fn observe_times(job: &mut JobTypeTotals, death: &Death, at: Time) {
    if death.backlog {
        return;
    }
    if let Some(first_failed_at) = death.first_failed_at {
        job.since_first_failure.observe(at - first_failed_at);
        job.changed = true;
    }
    if let Some(enqueued_at) = death.enqueued_at {
        job.since_enqueue.observe(at - enqueued_at);
        job.changed = true;
    }
}

fn count_in_series(series: &mut Series, death: &Death, at: Time, now: Time) {
    let count = u64::from(death.count);
    if death.backlog {
        series.backlog += count;
    } else {
        series.dead_letters += count;
    }
    if at >= series.last_seen {
        series.last_seen = at;
        // A user's rule may have changed the cause's title or nature.
        if series.cause.id == death.cause.id && !Arc::ptr_eq(&series.cause, &death.cause) {
            series.cause = death.cause.clone();
        }
    }
    series.add_to_last_hour(at, count, now);
    series.changed = true;
}
