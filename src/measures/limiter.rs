//! Bounds the number of job types and series, however many names the users' dead letters carry.
//!
//! A new job type or cause gets the first of these that has room:
//!
//! 1. A label of its own in `/metrics`, within the caps of the `[metrics]` table. At a cap, it may take the label of
//!    an idle one, whose counts are then merged into `other`.
//! 2. A place in the reserve. It has its own totals, chart and samples, but `/metrics` counts it under `other`.
//! 3. No place of its own. It is counted under `other` everywhere.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use foldhash::quality::FixedState;

use super::{JobTypeTotals, MetricsConfig, QueueTotals, Series};
use crate::ledger::Record;
use crate::model::{Alert, Cause, CauseId, Name, Nature, OTHER, Recent, Span, Time};

/// How long a label must go without a death before another name may take it.
/// A shorter time frees labels sooner, but makes Prometheus store more series.
const IDLE_AFTER: Span = Span::from_hours(1);
/// The pauses after a search for an idle label. Without them, a flood of new names would search at each death.
const PAUSE_AFTER_FINDING: Span = Span::from_millis(100);
const PAUSE_AFTER_NOT_FINDING: Span = Span::from_mins(1);

/// How full the reserve may be for a name to still get a place. The later places are kept for the names that matter
/// most, so that a flood of one-off names cannot take them. Each place costs memory, and rows in the ledger.
const RESERVE_FOR_ANY: usize = 2000;
const RESERVE_FOR_REPEATED: usize = 4000;
const RESERVE_FOR_ALERTING: usize = 6000;
/// The death at which a name counts as repeated. It still carries a stack trace, as the first three of a cause do.
const REPEATED_AT: u8 = 3;
/// How many names without a place are remembered, in order to notice that one repeats.
const REMEMBERED_REFUSALS: usize = 10_000;

/// The title of the cause `other`.
pub const OTHER_CAUSES_TITLE: &str = "Other causes, beyond the cap on labels";

static OTHER_CAUSE: LazyLock<Arc<Cause>> = LazyLock::new(|| {
    let title = OTHER_CAUSES_TITLE.into();
    Arc::new(Cause {
        id: OTHER.into(),
        title,
        nature: Nature::Unknown,
        nature_basis: None,
        class: None,
        function: None,
    })
});

/// Decides under which job type and cause each death is counted, and creates their totals.
pub(super) struct Limiter {
    pub caps: MetricsConfig,
    /// False when idle labels are never given to other names.
    pub reuses_labels: bool,
    /// The highest id of any queue, job type or series.
    pub last_id: i64,
    labels_in_use: usize,
    reserve_in_use: usize,
    /// The `key` of each queue, job type and series that has a firing alert.
    alerting: HashSet<u64>,
    /// By `key`, how often a series found the open part of the reserve full.
    refusals: Recent<u8>,
}

/// The limiter's state for one queue.
#[derive(Default)]
pub(super) struct QueueLabels {
    job_types: usize,
    series: usize,
    next_job_type_search: Time,
    next_series_search: Time,
}

impl Limiter {
    pub fn new(caps: &MetricsConfig) -> Self {
        Self {
            caps: caps.clone(),
            reuses_labels: true,
            last_id: 0,
            labels_in_use: 0,
            reserve_in_use: 0,
            alerting: HashSet::default(),
            refusals: Recent::new(REMEMBERED_REFUSALS),
        }
    }

    pub fn next_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn clear_alerts(&mut self) {
        self.alerting.clear();
    }

    /// Gives the subject of an alert first claim on the reserve, and protects it from being merged into `other`.
    pub fn add_alert(&mut self, source: &str, alert: &Alert) {
        let Some(queue) = &alert.queue else { return };
        let job_type = alert.job_type.as_deref();
        self.alerting.insert(key(source, queue, None, None));
        self.alerting.insert(key(source, queue, job_type, None));
        self.alerting.insert(key(source, queue, job_type, alert.cause.as_deref()));
    }

    pub fn is_queue_alerting(&self, source: &str, queue: &str) -> bool {
        self.alerting.contains(&key(source, queue, None, None))
    }

    pub fn is_alerting(&self, queue: &QueueTotals, job_type: &str, cause: Option<&str>) -> bool {
        self.alerting.contains(&key(&queue.source, &queue.queue, Some(job_type), cause))
    }

    /// Returns the job type and the cause under which to count a death. Their totals then exist in `queue`.
    pub fn place(&mut self, queue: &mut QueueTotals, job_type: &Name, cause: &Arc<Cause>, now: Time) -> (Name, Name) {
        let reserve_size = self.reserve_size_for(queue, job_type, &cause.id);
        let job_type = self.place_job_type_within(reserve_size, queue, job_type, now);
        let has_label = if queue.job_types[&job_type].unlabelled {
            // The cause can still have a label, beside the job type `other`. A series there holds that label.
            let other = self.add_job_type(queue, &OTHER.into(), false);
            let has_label = self.label_series(queue, &other, cause, now);
            if has_label && let Some(holder) = series_mut(queue, OTHER, &cause.id) {
                holder.last_seen = now;
                holder.changed = true;
            }
            has_label
        } else if self.label_series(queue, &job_type, cause, now) {
            return (job_type, cause.id.clone());
        } else {
            false
        };
        if series_mut(queue, &job_type, &cause.id).is_some() || self.reserve_in_use < reserve_size {
            self.add_series(queue, &job_type, cause, !has_label);
            (job_type, cause.id.clone())
        } else {
            self.add_series(queue, &job_type, &OTHER_CAUSE, false);
            (job_type, OTHER.into())
        }
    }

    /// Returns the job type under which to count a replay. Its totals then exist in `queue`.
    pub fn place_job_type(&mut self, queue: &mut QueueTotals, job_type: &Name, now: Time) -> Name {
        self.place_job_type_within(RESERVE_FOR_ANY, queue, job_type, now)
    }

    /// Gives a label to a job type that has not failed. Half of the labels stay free for job types that do fail.
    pub fn label_healthy_job_type(&mut self, queue: &mut QueueTotals, job_type: &Name) {
        if queue.labels.job_types < self.caps.max_job_types / 2 && self.labels_in_use < self.caps.max_total / 2 {
            self.add_job_type(queue, job_type, false);
        }
    }

    /// Puts a job type and its series into a queue, and counts the places that they take.
    pub fn insert_job_type(&mut self, queue: &mut QueueTotals, job: JobTypeTotals) {
        self.count_job_type(&mut queue.labels, &job, 1);
        queue.job_types.insert(job.job_type.clone(), job);
    }

    /// Frees every place that a queue takes.
    pub fn release_queue(&mut self, queue: &mut QueueTotals) {
        for job in queue.job_types.values() {
            self.count_job_type(&mut queue.labels, job, -1);
        }
    }

    /// While the reserve is short of room, merges the queue's idle entries in it into `other`.
    pub fn release_idle_reserve(&mut self, queue: &mut QueueTotals, now: Time) {
        if self.reserve_in_use < RESERVE_FOR_ANY {
            return;
        }
        let idle_jobs = self.idle_job_types(queue, now).filter(|job| job.unlabelled);
        for job_type in idle_jobs.map(|job| job.job_type.clone()).collect::<Vec<_>>() {
            self.merge_job_type(queue, &job_type, now);
        }
        let idle_series = self.idle_series(queue, now).filter(|(_, series)| series.unlabelled);
        for (job_type, cause) in idle_series.map(names_of).collect::<Vec<_>>() {
            self.merge_series(queue, &job_type, &cause, now);
        }
    }

    /// How much of the reserve is open to a series.
    fn reserve_size_for(&mut self, queue: &QueueTotals, job_type: &str, cause: &str) -> usize {
        let key = key(&queue.source, &queue.queue, Some(job_type), Some(cause));
        if self.alerting.contains(&key) {
            return RESERVE_FOR_ALERTING;
        }
        // A death may need two places: one for its job type, and one for its series.
        if self.reserve_in_use + 2 <= RESERVE_FOR_ANY {
            return RESERVE_FOR_ANY;
        }
        let refusals = self.refusals.get(key).map_or(1, |count| count.saturating_add(1));
        self.refusals.insert(key, refusals);
        if refusals >= REPEATED_AT { RESERVE_FOR_REPEATED } else { 0 }
    }

    fn place_job_type_within(&mut self, reserve_size: usize, queue: &mut QueueTotals, name: &Name, now: Time) -> Name {
        let is_alerting = self.is_alerting(queue, name, None);
        let in_reserve = match queue.job_types.get(name) {
            Some(job) if !job.unlabelled || is_alerting => return name.clone(),
            found => found.is_some(),
        };
        let has_room = queue.labels.job_types < self.caps.max_job_types && self.labels_in_use < self.caps.max_total;
        if has_room || *name == OTHER || self.free_idle_job_type(queue, now) {
            // What it counted in the reserve stays under `other`, because a Prometheus counter must not fall.
            self.merge_job_type(queue, name, now);
            return self.add_job_type(queue, name, false);
        }
        let reserve_size = if is_alerting { RESERVE_FOR_ALERTING } else { reserve_size };
        if in_reserve || self.reserve_in_use < reserve_size {
            self.add_job_type(queue, name, true)
        } else {
            self.add_job_type(queue, &OTHER.into(), false)
        }
    }

    /// Makes sure that a labelled job type has a labelled series for `cause`. Returns false if the caps forbid it.
    fn label_series(&mut self, queue: &mut QueueTotals, job_type: &Name, cause: &Arc<Cause>, now: Time) -> bool {
        match queue.job_types[job_type].causes.get(&cause.id) {
            Some(series) if !series.unlabelled => return true,
            Some(_) if self.is_alerting(queue, job_type, Some(&cause.id)) => return false,
            _ => {}
        }
        let has_room = queue.labels.series < self.caps.max_causes && self.labels_in_use < self.caps.max_total;
        if !has_room && !self.free_idle_series(queue, now) {
            return false;
        }
        // As for a job type, what it counted in the reserve stays under `other`.
        self.merge_series(queue, job_type, &cause.id, now);
        self.add_series(queue, job_type, cause, false);
        true
    }

    /// Creates the job type unless it exists, and returns its name.
    fn add_job_type(&mut self, queue: &mut QueueTotals, name: &Name, unlabelled: bool) -> Name {
        if !queue.job_types.contains_key(name) {
            let job = JobTypeTotals {
                id: self.next_id(),
                queue_id: queue.id,
                job_type: name.clone(),
                unlabelled,
                changed: true,
                ..JobTypeTotals::default()
            };
            self.insert_job_type(queue, job);
            queue.changed = true;
        }
        name.clone()
    }

    /// Returns the series of an existing job type, after creating it if need be.
    fn add_series<'a>(
        &mut self,
        queue: &'a mut QueueTotals,
        job_type: &str,
        cause: &Arc<Cause>,
        unlabelled: bool,
    ) -> &'a mut Series {
        let job = queue.job_types.get_mut(job_type).expect("the job type was placed first");
        job.causes.entry(cause.id.clone()).or_insert_with(|| {
            self.count_place(&mut queue.labels.series, job.unlabelled || unlabelled, 1);
            let mut series = Series::new(self.next_id(), job.id, cause.clone());
            series.unlabelled = unlabelled;
            series
        })
    }

    /// Merges the idle labelled job type with the fewest dead letters into `other`. Returns false if there is none.
    fn free_idle_job_type(&mut self, queue: &mut QueueTotals, now: Time) -> bool {
        if !self.may_search(queue.labels.next_job_type_search, now) {
            return false;
        }
        let labelled = self.idle_job_types(queue, now).filter(|job| !job.unlabelled);
        let found = labelled.min_by_key(|job| (job.dead_letters(), job.id)).map(|job| job.job_type.clone());
        queue.labels.next_job_type_search = next_search(found.is_some(), now);
        let Some(job_type) = found else { return false };
        self.merge_job_type(queue, &job_type, now);
        true
    }

    /// Merges the idle labelled series with the fewest dead letters into `other`. Returns false if there is none.
    fn free_idle_series(&mut self, queue: &mut QueueTotals, now: Time) -> bool {
        if !self.may_search(queue.labels.next_series_search, now) {
            return false;
        }
        let labelled = self.idle_series(queue, now).filter(|(job, series)| !job.unlabelled && !series.unlabelled);
        let found = labelled.min_by_key(|(_, series)| (series.dead_letters, series.last_seen)).map(names_of);
        queue.labels.next_series_search = next_search(found.is_some(), now);
        let Some((job_type, cause)) = found else { return false };
        self.merge_series(queue, &job_type, &cause, now);
        if job_type == OTHER {
            // The job types in the reserve shared this label.
            let reserved_jobs = queue.job_types.values_mut().filter(|job| job.unlabelled);
            for series in reserved_jobs.filter_map(|job| job.causes.get_mut(&cause)) {
                series.unlabelled = true;
                series.changed = true;
            }
        }
        true
    }

    fn may_search(&self, next_search: Time, now: Time) -> bool {
        let clock_was_set_back = next_search - now > PAUSE_AFTER_NOT_FINDING;
        self.reuses_labels && (now >= next_search || clock_was_set_back)
    }

    fn idle_job_types<'a>(&self, queue: &'a QueueTotals, now: Time) -> impl Iterator<Item = &'a JobTypeTotals> {
        queue.job_types.values().filter(move |job| {
            let is_idle = job.causes.values().all(|series| now - series.last_seen > IDLE_AFTER);
            is_idle && job.job_type != OTHER && !self.is_alerting(queue, &job.job_type, None)
        })
    }

    fn idle_series<'a>(
        &self,
        queue: &'a QueueTotals,
        now: Time,
    ) -> impl Iterator<Item = (&'a JobTypeTotals, &'a Series)> {
        let all = queue.job_types.values().flat_map(|job| job.causes.values().map(move |series| (job, series)));
        all.filter(move |(job, series)| {
            let is_idle = now - series.last_seen > IDLE_AFTER;
            is_idle && series.cause.id != OTHER && !self.is_alerting(queue, &job.job_type, Some(&series.cause.id))
        })
    }

    /// Moves the counts of a job type, if it exists, to the job type `other`.
    fn merge_job_type(&mut self, queue: &mut QueueTotals, name: &str, now: Time) {
        let Some(job) = queue.job_types.remove(name) else { return };
        self.count_job_type(&mut queue.labels, &job, -1);
        queue.merged_records.push((Record::JobType, job.id));
        self.add_job_type(queue, &OTHER.into(), false);
        for series in job.causes.values() {
            // A series that `/metrics` already shows beside the job type `other` keeps its label.
            let keeps_label = job.unlabelled && !series.unlabelled;
            let cause = if keeps_label { &series.cause } else { &*OTHER_CAUSE };
            self.add_series(queue, OTHER, cause, false).merge(series, now);
            queue.merged_records.push((Record::Series, series.id));
        }
        if let Some(other) = queue.job_types.get_mut(OTHER) {
            other.add_replays_and_times(&job);
        }
        queue.changed = true;
    }

    /// Moves the counts of a series, if it exists, to the cause `other` of its job type.
    fn merge_series(&mut self, queue: &mut QueueTotals, job_type: &str, cause: &str, now: Time) {
        let Some(job) = queue.job_types.get_mut(job_type) else { return };
        let Some(series) = job.causes.remove(cause) else { return };
        self.count_place(&mut queue.labels.series, job.unlabelled || series.unlabelled, -1);
        self.add_series(queue, job_type, &OTHER_CAUSE, false).merge(&series, now);
        queue.merged_records.push((Record::Series, series.id));
        queue.changed = true;
    }

    /// Counts the places of a job type and its series as taken (`change` is 1) or as freed (`change` is -1).
    fn count_job_type(&mut self, labels: &mut QueueLabels, job: &JobTypeTotals, change: isize) {
        self.count_place(&mut labels.job_types, job.unlabelled, change);
        for series in job.causes.values() {
            self.count_place(&mut labels.series, job.unlabelled || series.unlabelled, change);
        }
    }

    fn count_place(&mut self, labels_in_queue: &mut usize, in_reserve: bool, change: isize) {
        if in_reserve {
            self.reserve_in_use = self.reserve_in_use.saturating_add_signed(change);
        } else {
            self.labels_in_use = self.labels_in_use.saturating_add_signed(change);
            *labels_in_queue = labels_in_queue.saturating_add_signed(change);
        }
    }
}

/// A hash that names a queue, a job type in it, or a series in that.
fn key(source: &str, queue: &str, job_type: Option<&str>, cause: Option<&str>) -> u64 {
    FixedState::default().hash_one((source, queue, job_type, cause))
}

fn names_of((job, series): (&JobTypeTotals, &Series)) -> (Name, CauseId) {
    (job.job_type.clone(), series.cause.id.clone())
}

fn series_mut<'a>(queue: &'a mut QueueTotals, job_type: &str, cause: &str) -> Option<&'a mut Series> {
    queue.job_types.get_mut(job_type)?.causes.get_mut(cause)
}

fn next_search(found: bool, now: Time) -> Time {
    now + if found { PAUSE_AFTER_FINDING } else { PAUSE_AFTER_NOT_FINDING }
}
