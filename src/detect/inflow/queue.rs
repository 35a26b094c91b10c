//! One queue's job types, and how far back dlqd knows that queue's dead letters.
//!
//! How far back it knows matters most at a first start. The longer a queue is known to have been quiet, the sooner a
//! rise is an anomaly. But if dlqd assumes quiet that it did not see, it alerts on a flow that was always there.
//! The time constants here make that trade-off. They are estimates, checked by the tests of a first start.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::anomaly::series::InflowSeries;
use super::baseline::history::HISTORY_LENGTH;
use super::context::SeriesContext;
use super::dependencies::DependencyFailures;
use super::job_type::JobTypeInflow;
use super::memory::InflowMemory;
use super::versions::SeenVersions;
use crate::detect::context::RuleContext;
use crate::model::{Death, Name, OTHER, Span, Time};

/// The most job types in one queue, so that one queue cannot use up all series.
const MAX_JOB_TYPES: usize = 1000;
/// Past this many job types, the first dead letter of each new one counts as `other`. A flood in which every job
/// type is different then shows there.
const MANY_JOB_TYPES: usize = 64;
/// The idle time after which a series with dead letters in only one five-minute slot is dropped. It applies only when
/// memory is full, or the queue has at least half of `MAX_JOB_TYPES`.
const ONE_OFF_LIFETIME: Span = Span::from_mins(10);
/// How long a source may take to find all of its queues. A queue that appears later is new, so it was quiet before.
const DISCOVERY_TIME: Span = Span::from_secs(30);
/// The quiet that is assumed before a queue was found empty. It is short, because the broker may delete dead
/// letters as they come.
const QUIET_IF_EMPTY: Span = Span::from_secs(5);
/// The quiet that is assumed for such a queue once its depth shows that dead letters stay in it.
const QUIET_IF_EMPTY_AND_KEEPING: Span = Span::from_mins(10);
/// The depth that shows that dead letters stay in a queue.
const KEEPING_DEPTH: u64 = 10;
/// The quiet that is assumed if a queue's first dead letter follows a deploy. It is just enough to find a flood.
const QUIET_BEFORE_DEPLOY: Span = Span::from_millis(2500);
/// Late dead letters from before watching began are the queue's complete past, if they reach this close to that time.
const MAX_GAP_AFTER_HISTORY: Span = Span::from_mins(10);
/// Older ones are its complete past too, if the queue stays quiet for this long after they arrive. A flow that
/// follows them sooner was probably running all along, and is only missing from them.
const PAUSE_AFTER_HISTORY: Span = Span::from_secs(3);

#[derive(Default, Serialize, Deserialize)]
pub struct QueueInflow {
    pub job_types: BTreeMap<Name, Box<JobTypeInflow>>,
    versions: SeenVersions,
    /// Since when dlqd has seen the queue's dead letters as they happened.
    pub watched_since: Time,
    /// Since when the backlog, or a pushed history, holds every dead letter.
    complete_since: Option<Time>,
    late_history: Option<LateHistory>,
    /// How long the queue is assumed to have been quiet before `watched_since`. It is `None` until there is evidence.
    assumed_quiet: Option<Span>,
    /// A job type that is not in `job_types` may have had dead letters up to this time.
    forgotten_until: Time,
}

/// The times of the first and last dead letters that were reported as new, but happened before watching began.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct LateHistory {
    first: Time,
    last: Time,
}

/// The names that identify a job type.
#[derive(Clone, Copy)]
pub struct JobTypeNames<'a> {
    pub source: &'a Name,
    pub queue: &'a Name,
    pub job_type: &'a Name,
}

impl QueueInflow {
    /// A queue that counts as watched for as long as its source has been.
    pub fn watched_with_source(context: RuleContext<'_>) -> Self {
        Self { watched_since: context.observation.first_observed.unwrap_or(context.now()), ..Self::default() }
    }

    /// A queue that its source has just found.
    pub fn discovered(context: RuleContext<'_>) -> Self {
        let mut queue = Self::watched_with_source(context);
        if context.now() - queue.watched_since <= DISCOVERY_TIME {
            queue.watched_since = context.now();
        }
        queue
    }

    /// A queue that dlqd first hears of through this dead letter.
    pub fn with_first_death(name: &Name, death: &Death, at: Time, context: RuleContext<'_>) -> Self {
        if death.backlog {
            return Self::discovered(context);
        }
        let mut queue = Self::watched_with_source(context);
        // Failures that begin only after a deploy were probably not flowing before it.
        if context.deploys.between(name, death.origin.as_deref(), queue.watched_since, at).next().is_some() {
            queue.assumed_quiet = Some(QUIET_BEFORE_DEPLOY);
        }
        queue
    }

    /// Since when dlqd knows, or assumes that it knows, all of the queue's dead letters.
    pub fn known_since(&self) -> Time {
        let adjoining_history =
            self.late_history.filter(|history| self.watched_since - history.last <= MAX_GAP_AFTER_HISTORY);
        let complete_since = self.complete_since.or(adjoining_history.map(|history| history.first));
        let quiet_since = self.watched_since - self.assumed_quiet.unwrap_or_default();
        complete_since.map_or(quiet_since, |complete_since| complete_since.min(quiet_since))
    }

    /// Calls `visit` with one of the job types and its context. Returns `None` if there is no such job type.
    pub fn with_job_type<T>(
        &mut self,
        names: JobTypeNames<'_>,
        rule: RuleContext<'_>,
        dependency_failures: &DependencyFailures,
        visit: impl FnOnce(&mut JobTypeInflow, &SeriesContext<'_>) -> T,
    ) -> Option<T> {
        let JobTypeNames { source, queue, job_type } = names;
        let known_since = self.known_since();
        let job = self.job_types.get_mut(job_type)?;
        let origin = job.series.origin.clone();
        let context = SeriesContext {
            rule,
            settings: rule.config.settings(Some(queue), origin.as_deref(), Some(job_type)),
            now: rule.now(),
            source,
            queue,
            origin: origin.as_ref(),
            job_type,
            queue_versions: &self.versions,
            dependency_failures,
            known_since,
            watched_since: self.watched_since,
            time_to_die: job.series.time_to_die,
        };
        Some(visit(job, &context))
    }

    pub fn on_backlog_read(&mut self, complete_since: Option<Time>) {
        self.complete_since = complete_since;
        // The baselines are learned again, now with the backlog.
        for series in self.job_types.values_mut().flat_map(|job| job.series.iter_mut()) {
            if series.anomaly.is_none() {
                series.baseline = None;
            }
        }
    }

    /// Decides from the queue's depth how much quiet to assume before `watched_since`.
    pub fn on_depth(&mut self, depth: Option<u64>) {
        self.assumed_quiet = match (self.assumed_quiet, depth) {
            (None, Some(0)) if self.job_types.is_empty() => Some(QUIET_IF_EMPTY),
            (None, Some(_)) => Some(Span::ZERO),
            (Some(QUIET_IF_EMPTY), Some(KEEPING_DEPTH..)) => Some(QUIET_IF_EMPTY_AND_KEEPING),
            (unchanged, _) => unchanged,
        };
    }

    /// Learns what a dead letter says about the queue's past. Call it before the dead letter is added to a job type.
    pub fn on_death(&mut self, death: &Death, at: Time, context: RuleContext<'_>) {
        self.versions.add(&death.version, at);
        // A count above 1 is a rise in depth, so these dead letters stay in the queue.
        if u64::from(death.count) >= KEEPING_DEPTH && self.assumed_quiet == Some(QUIET_IF_EMPTY) {
            self.assumed_quiet = Some(QUIET_IF_EMPTY_AND_KEEPING);
        }
        if death.backlog {
            self.assumed_quiet = Some(Span::ZERO);
        } else if at < self.watched_since {
            self.on_late_death(at, context);
        } else if self.complete_since.is_none()
            && let Some(history) = self.late_history
            && self.has_paused_after_history(context.now())
        {
            self.complete_since = Some(history.first);
        }
    }

    /// Adds a job type if there is room. Returns the name under which its first dead letter counts.
    pub fn add_job_type(&mut self, job_type: &Name, memory: &mut InflowMemory) -> Name {
        let count = self.job_types.len();
        if count < MAX_JOB_TYPES && memory.has_room_for_series() {
            self.job_types.insert(job_type.clone(), Box::new(JobTypeInflow::new(self.forgotten_until)));
            memory.series += 1;
            if count < MANY_JOB_TYPES {
                return job_type.clone();
            }
        }
        let other = Name::from(OTHER);
        if !self.job_types.contains_key(&other) {
            let known_since = if *job_type == other { self.forgotten_until } else { Time::EPOCH };
            self.job_types.insert(other.clone(), Box::new(JobTypeInflow::new(known_since)));
            memory.series += 1;
        }
        other
    }

    pub fn is_full(&self) -> bool {
        self.job_types.len() >= MAX_JOB_TYPES
    }

    /// Drops old history, and the series that have long been idle. No series keeps more than `max_slots` slots.
    pub fn sweep(&mut self, now: Time, is_memory_full: bool, max_slots: usize) {
        let is_crowded = is_memory_full || self.job_types.len() >= MAX_JOB_TYPES / 2;
        let is_unused = |series: &InflowSeries| {
            let idle = now - series.last_death_at;
            let is_one_off = series.history.len() <= 1 && idle > ONE_OFF_LIFETIME;
            series.anomaly.is_none() && ((is_crowded && is_one_off) || idle > HISTORY_LENGTH)
        };
        self.job_types.retain(|_, job| {
            for series in job.series.iter_mut() {
                if series.anomaly.is_none() {
                    series.recent.expire(now);
                    series.recent.groups.shrink_to_fit();
                }
                series.history.trim(now, max_slots);
            }
            for dropped in job.series.causes.extract_if(.., |cause| is_unused(&cause.series)) {
                job.series.forgotten_until = job.series.forgotten_until.max(dropped.series.last_death_at);
            }
            let is_dropped = !job.has_open_alert() && job.series.causes.is_empty() && is_unused(&job.series.all);
            if is_dropped {
                self.forgotten_until = self.forgotten_until.max(job.series.all.last_death_at);
            }
            !is_dropped
        });
    }

    /// Handles a dead letter that is reported as new, but happened before watching began.
    fn on_late_death(&mut self, at: Time, context: RuleContext<'_>) {
        // The source can see further back than when it found the queue. A difference of up to a second does not
        // show that, because some brokers give whole seconds.
        if self.watched_since - at > Span::from_secs(1) {
            self.watched_since = self.watched_since.min(context.observation.first_observed.unwrap_or(at));
        }
        if at < self.watched_since {
            let history = self.late_history.get_or_insert(LateHistory { first: at, last: at });
            history.first = history.first.min(at);
            history.last = history.last.max(at);
        }
    }

    /// Whether all dead letters so far are from before watching began, and none has arrived in the last moments.
    fn has_paused_after_history(&self, now: Time) -> bool {
        let mut series = self.job_types.values().map(|job| &job.series.all);
        series.all(|series| {
            series.last_death_at < self.watched_since && now - series.last_received_at >= PAUSE_AFTER_HISTORY
        })
    }
}
