//! The `spike` and `regression` rules, which watch *inflow*: the rate at which dead letters arrive.
//!
//! Each job type, and each cause within it, is a *series*. Every dead letter goes through a pipeline of four
//! stages. A stage imports only from the stages before it.
//!
//! 1. `baseline` learns what is usual for a series.
//! 2. `anomaly` finds that a series is far above that, and later that it is back to normal.
//! 3. `blame` finds the deploy or version that started the anomaly, and `evidence` checks that it can be guilty.
//! 4. `alert` turns the anomalies of each problem into one alert. With a blame it is a regression, otherwise a spike.
//!
//! `job_type`, `queue` and this file hold the state and drive the stages. `counts`, `context`, `dependencies`,
//! `memory` and `versions` are shared by all stages. `quiet_bursts` keeps what did not alert.

mod alert;
mod anomaly;
mod baseline;
mod blame;
mod context;
mod counts;
mod dependencies;
mod evidence;
mod failed_replays;
mod job_type;
mod memory;
mod queue;
mod quiet_bursts;
mod resolved_causes;
mod usual;
mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::dependencies::{DependencyFailures, FailingQueue};
use self::failed_replays::FailedReplays;
use self::job_type::AdoptedAlert;
use self::memory::{InflowMemory, MAX_SLOTS};
use self::queue::{JobTypeNames, QueueInflow};
use self::quiet_bursts::QuietBurstLog;
pub use self::quiet_bursts::QuietBursts;
use self::resolved_causes::ResolvedCauses;
pub use self::usual::Band;
use super::alert_key::AlertKey;
use super::context::{RuleContext, RuleOutput};
use super::periods::TimeRange;
use super::roots::is_server_restart;
use crate::model::{Alert, Cause, CauseId, Death, Name, OTHER, Rule, Time, layout};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct InflowRules {
    queues: InflowQueues,
    /// The job types that have an anomaly, whether or not their alert has fired.
    open: BTreeSet<AlertKey>,
    resolved_causes: ResolvedCauses,
    memory: InflowMemory,
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    dependency_failures: DependencyFailures,
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub quiet_bursts: QuietBurstLog,
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    pub failed_replays: FailedReplays,
}

impl InflowRules {
    pub fn on_death(
        &mut self,
        source: &Name,
        death: &Death,
        at: Time,
        context: RuleContext<'_>,
        output: &mut RuleOutput,
    ) {
        let now = context.now();
        if self.failed_replays.cancel(source, death, now) {
            return;
        }
        // Only dead letters start a sweep, so that idle time costs nothing.
        self.memory.deaths_since_sweep += 1;
        if self.memory.is_sweep_due(now) {
            self.sweep(now);
        }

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
        // A mark is kept if its cause has no series, so that a later dead letter can report the return.
        let marked_resolved_at = pending.cause_index.and_then(|_| self.resolved_causes.take_if_back(death, at));
        let names = JobTypeNames { source, queue: &queue_name, job_type: &job_type };
        let mut failing_dependency = None;
        let needs_review = queue.with_job_type(names, context, &self.dependency_failures, |job, context| {
            let has_found = job.series.search(pending, marked_resolved_at, context);
            if let Some(index) = pending.cause_index
                && (has_found || pending.cause.is_new_clump)
            {
                failing_dependency = job.series.causes[index].unusually_failing_dependency().cloned();
            }
            has_found || job.needs_early_review(now)
        });
        if let Some(root) = failing_dependency {
            let place =
                FailingQueue { root, source: source.clone(), queue: queue_name.clone(), origin: death.origin.clone() };
            self.dependency_failures.record(place, at, is_server_restart(&death.cause));
        }
        if needs_review.unwrap_or(false) {
            let key = AlertKey::new(Rule::Spike, source, Some(&queue_name), Some(&job_type));
            self.review(&key, context, output);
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

    pub fn on_cause_resolved(&mut self, cause: &CauseId, queues: Option<Vec<Name>>, at: Time) {
        self.resolved_causes.mark(cause, queues, at);
    }

    /// Records that errors are grouped into causes differently from now on.
    pub fn on_regrouped(&mut self, now: Time) {
        for job in self.queues.iter_mut().flat_map(|queue| queue.job_types.values_mut()) {
            job.on_regrouped(now);
        }
    }

    pub fn review(&mut self, key: &AlertKey, context: RuleContext<'_>, output: &mut RuleOutput) {
        let (Some(queue_name), Some(job_type)) = (&key.queue, &key.job_type) else { return };
        let Some(queue) = self.queues.get_mut(&key.source, queue_name) else { return };
        let key = key.for_problem(&None);
        let names = JobTypeNames { source: &key.source, queue: queue_name, job_type };
        let is_open = queue.with_job_type(names, context, &self.dependency_failures, |job, context| {
            job.review(&key, context, output, &mut self.quiet_bursts);
            job.has_open_alert()
        });
        if is_open.unwrap_or(false) {
            self.open.insert(key);
        } else {
            self.open.remove(&key);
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
        let series = &mut queue.job_types.entry(job_type.clone()).or_default().series;
        series.origin = alert.origin.clone();
        let now = context.now();
        let onset = alert.evidence.as_ref().map_or(now, |evidence| context.clock.to_steady(evidence.since).min(now));
        let deaths = alert.evidence.as_ref().map_or(0.0, |evidence| evidence.observed);
        let cause_index =
            named_cause(alert).and_then(|cause| series.find_or_add_cause(&cause, onset, &mut self.memory));
        let adopted = AdoptedAlert { problem: key.problem.clone(), cause_index, onset, deaths };
        let names = JobTypeNames { source: &key.source, queue: queue_name, job_type };
        queue.with_job_type(names, context, &self.dependency_failures, |job, context| job.adopt(adopted, context));
        self.open.insert(key.for_problem(&None));
    }

    /// Drops some alerts and ends their anomalies, without reporting anything.
    pub fn discard_alerts(&mut self, should_discard: impl Fn(&AlertKey) -> bool, now: Time) {
        self.open.retain(|key| {
            let (Some(queue), Some(job_type)) = (&key.queue, &key.job_type) else { return false };
            let Some(queue) = self.queues.get_mut(&key.source, queue) else { return false };
            let Some(job) = queue.job_types.get_mut(job_type) else { return false };
            job.discard_alerts(key, &should_discard, now);
            job.has_open_alert()
        });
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

/// The cause that an alert names, as far as the alert describes it.
fn named_cause(alert: &Alert) -> Option<Arc<Cause>> {
    Some(Arc::new(Cause {
        id: alert.cause.clone()?,
        title: alert.cause_title.clone()?,
        nature: alert.nature?,
        nature_basis: None,
        class: None,
        function: None,
    }))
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
