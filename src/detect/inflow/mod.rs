//! The `spike` and `regression` rules, which watch *inflow*: the rate at which dead letters arrive.
//!
//! Each job type, and each cause within it, is a *series*. Every dead letter goes through a pipeline of four
//! stages. A stage imports only from the stages before it.
//!
//! 1. `baseline` learns what is usual for a series.
//! 2. `anomaly` finds that a series is far above that, and later that it is back to normal.
//! 3. `blame` finds the deploy or version that started the anomaly.
//! 4. `alert` turns all anomalies of a job type into one alert. With a blame it is a regression, otherwise a spike.
//!
//! `job_type`, `queue` and this file hold the state and drive the stages. `counts`, `context`, `memory` and
//! `versions` are shared by all stages.

mod alert;
mod anomaly;
mod baseline;
mod blame;
mod context;
mod counts;
mod job_type;
mod memory;
mod queue;
mod resolved_causes;
mod usual;
mod versions;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::alert::lifecycle::AlertProgress;
use self::memory::{InflowMemory, MAX_SLOTS};
use self::queue::QueueInflow;
use self::resolved_causes::ResolvedCauses;
pub use self::usual::Band;
use super::active_alerts::ActiveAlerts;
use super::alert_key::AlertKey;
use super::context::RuleContext;
use super::periods::TimeRange;
use super::scheduler::Scheduler;
use crate::model::{Alert, CauseId, Death, Name, OTHER, Rule, Time};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct InflowRules {
    queues: InflowQueues,
    /// The job types that have an anomaly, whether or not their alert has fired.
    open: BTreeSet<AlertKey>,
    resolved_causes: ResolvedCauses,
    memory: InflowMemory,
}

impl InflowRules {
    pub fn on_death(
        &mut self,
        source: &Name,
        death: &Death,
        at: Time,
        context: RuleContext<'_>,
        alerts: &mut ActiveAlerts,
        scheduler: &mut Scheduler,
    ) {
        let now = context.now();
        // Only dead letters start a sweep, so that idle time costs nothing.
        self.memory.deaths_since_sweep += 1;
        if self.memory.is_sweep_due(now) {
            self.sweep(now);
        }
        let marked_resolved_at =
            if death.backlog { None } else { self.resolved_causes.take_if_back(&death.cause.id, at) };

        // A queue or job type for which there is no room counts as `other`.
        let mut queue_name = death.queue.clone();
        let queue = match self.queues.get_mut(source, &queue_name) {
            Some(known) => known,
            None => {
                if !self.memory.has_room_for_queue() {
                    queue_name = OTHER.into();
                    self.memory.crowded = true;
                }
                let new = || QueueInflow::with_first_death(&queue_name, death, at, context);
                self.queues.get_or_add(source, &queue_name, &mut self.memory, new)
            }
        };
        queue.on_death(death, at, context);
        let mut job_type = death.job_type.clone();
        let job = match queue.job_types.get_mut(&job_type) {
            Some(known) => known,
            None => {
                job_type = queue.add_job_type(&job_type, &mut self.memory);
                self.memory.crowded |= queue.is_full();
                let Some(added) = queue.job_types.get_mut(&job_type) else { return };
                added
            }
        };
        let pending = job.series.add(death, at, now, &mut self.memory);
        if death.backlog {
            return;
        }
        let needs_review = queue.with_job_type(source, &queue_name, &job_type, context, |job, context| {
            job.search(pending, marked_resolved_at, context)
        });
        if needs_review.unwrap_or(false) {
            let key = AlertKey::new(Rule::Spike, source, Some(&queue_name), Some(&job_type));
            self.review(&key, context, alerts, scheduler);
        }
    }

    /// Records that a queue's backlog has been read, and since when it holds every dead letter.
    pub fn on_backlog_read(
        &mut self,
        source: &Name,
        queue: &Name,
        complete_since: Option<Time>,
        context: RuleContext<'_>,
    ) {
        if let Some(queue) = self.discovered_queue(source, queue, context) {
            queue.on_backlog_read(complete_since);
        }
    }

    pub fn on_depth(&mut self, source: &Name, queue: &Name, depth: Option<u64>, context: RuleContext<'_>) {
        if let Some(queue) = self.discovered_queue(source, queue, context) {
            queue.on_depth(depth);
        }
    }

    pub fn on_cause_resolved(&mut self, cause: &CauseId, at: Time) {
        self.resolved_causes.mark(cause, at);
    }

    /// Records that errors are grouped into causes differently from now on.
    pub fn on_regrouped(&mut self, now: Time) {
        for job in self.queues.iter_mut().flat_map(|queue| queue.job_types.values_mut()) {
            job.series.on_regrouped(now);
        }
    }

    pub fn review(
        &mut self,
        key: &AlertKey,
        context: RuleContext<'_>,
        alerts: &mut ActiveAlerts,
        scheduler: &mut Scheduler,
    ) {
        let (Some(queue_name), Some(job_type)) = (&key.queue, &key.job_type) else { return };
        let Some(queue) = self.queues.get_mut(&key.source, queue_name) else { return };
        let progress = queue.with_job_type(&key.source, queue_name, job_type, context, |job, context| {
            job.review(key, context, alerts, scheduler)
        });
        if progress != Some(AlertProgress::StillOpen) {
            self.open.remove(key);
        } else if !self.open.contains(key) {
            self.open.insert(key.clone());
        }
    }

    /// The keys of the job types that have an anomaly.
    pub fn open_keys(&self) -> impl Iterator<Item = &AlertKey> {
        self.open.iter()
    }

    /// The band of usual counts in a period, for a queue or for one job type in it.
    pub fn usual(
        &self,
        source: &str,
        queue: &str,
        job_type: Option<&str>,
        period: TimeRange,
        context: RuleContext<'_>,
    ) -> Option<Band> {
        usual::band(self.queues.get(source, queue)?, job_type, period, context)
    }

    /// Takes over an alert that fired before a restart and is missing from the restored state, so that it can resolve.
    pub fn adopt(&mut self, key: &AlertKey, alert: &Alert, context: RuleContext<'_>) {
        let (Some(queue_name), Some(job_type)) = (&key.queue, &key.job_type) else { return };
        let new = || QueueInflow::watched_with_source(context);
        let queue = self.queues.get_or_add(&key.source, queue_name, &mut self.memory, new);
        queue.job_types.entry(job_type.clone()).or_default().series.origin = alert.origin.clone();
        let now = context.now();
        let onset = alert.evidence.as_ref().map_or(now, |evidence| context.clock.to_steady(evidence.since).min(now));
        let deaths = alert.evidence.as_ref().map_or(0.0, |evidence| evidence.observed);
        queue.with_job_type(&key.source, queue_name, job_type, context, |job, context| {
            job.adopt(onset, deaths, context)
        });
        self.open.insert(key.clone());
    }

    /// Drops some alerts and ends their anomalies, without reporting anything.
    pub fn discard_alerts(&mut self, should_discard: impl Fn(&AlertKey) -> bool, now: Time) {
        for key in self.open.extract_if(.., |key| should_discard(key)) {
            if let (Some(queue), Some(job_type)) = (&key.queue, &key.job_type)
                && let Some(queue) = self.queues.get_mut(&key.source, queue)
                && let Some(job) = queue.job_types.get_mut(job_type)
            {
                job.discard_alert(now);
            }
        }
    }

    pub fn forget_source(&mut self, source: &Name) {
        self.queues.0.remove(source);
    }

    /// A queue that its source has reported on. A new one is added if there is room.
    fn discovered_queue(&mut self, source: &Name, name: &Name, context: RuleContext<'_>) -> Option<&mut QueueInflow> {
        if self.memory.has_room_for_queue() {
            Some(self.queues.get_or_add(source, name, &mut self.memory, || QueueInflow::discovered(context)))
        } else {
            self.queues.get_mut(source, name)
        }
    }

    /// Drops old history and idle series, and counts the memory that remains in use.
    fn sweep(&mut self, now: Time) {
        let is_memory_full = self.memory.is_full();
        let max_slots = self.max_slots_per_series();
        let mut memory = InflowMemory { last_sweep: now, ..InflowMemory::default() };
        for queues in self.queues.0.values_mut() {
            queues.retain(|_, queue| {
                queue.sweep(now, is_memory_full, max_slots);
                for series in queue.job_types.values().flat_map(|job| job.series.iter()) {
                    memory.series += 1;
                    memory.slots += series.history.len();
                }
                let is_kept = !is_memory_full || !queue.job_types.is_empty();
                memory.queues += usize::from(is_kept);
                is_kept
            });
        }
        self.memory = memory;
    }

    /// The most history that one series may keep, so that all series together use at most 90% of `MAX_SLOTS`.
    fn max_slots_per_series(&mut self) -> usize {
        let jobs = self.queues.iter_mut().flat_map(|queue| queue.job_types.values());
        let lengths: Vec<usize> = jobs.flat_map(|job| job.series.iter()).map(|series| series.history.len()).collect();
        let mut max_slots = lengths.iter().copied().max().unwrap_or_default();
        while lengths.iter().map(|&length| length.min(max_slots)).sum::<usize>() > MAX_SLOTS * 9 / 10 {
            max_slots = max_slots * 9 / 10;
        }
        max_slots
    }
}

/// The queues by source, and then by name.
#[derive(Default, Serialize, Deserialize)]
struct InflowQueues(BTreeMap<Name, BTreeMap<Name, Box<QueueInflow>>>);

impl InflowQueues {
    fn get(&self, source: &str, name: &str) -> Option<&QueueInflow> {
        self.0.get(source)?.get(name).map(Box::as_ref)
    }

    fn get_mut(&mut self, source: &Name, name: &Name) -> Option<&mut QueueInflow> {
        self.0.get_mut(source)?.get_mut(name).map(Box::as_mut)
    }

    fn get_or_add(
        &mut self,
        source: &Name,
        name: &Name,
        memory: &mut InflowMemory,
        new: impl FnOnce() -> QueueInflow,
    ) -> &mut QueueInflow {
        self.0.entry(source.clone()).or_default().entry(name.clone()).or_insert_with(|| {
            memory.queues += 1;
            Box::new(new())
        })
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut Box<QueueInflow>> {
        self.0.values_mut().flat_map(BTreeMap::values_mut)
    }
}
