//! The `spike` and `regression` rules.
//!
//! Every job type, and every cause within it, is a [`series`]. A death makes it [`scan`] the windows that end
//! there against its [`baseline`]. A surprising window that neither a [`schedule`] nor [`traffic`] explains is
//! [`trouble`], and a job type's troubles make one [`incident`], which looks for a deploy to [`blame`].

mod baseline;
mod blame;
mod gate;
mod history;
mod incident;
mod job;
mod queue;
mod recent;
mod scan;
mod schedule;
mod series;
mod summary;
mod traffic;
mod trouble;
mod usual;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::blame::Versions;
use self::incident::Incident;
use self::job::Job;
use self::queue::Queue;
use super::World;
use super::board::{Board, Key};
use super::config::Settings;
use super::context::{Admitted, Fixed};
use super::shares::Reports;
use super::sight::Watch;
use crate::model::{Alert, Death, Deploy, Name, OTHER, Rule, Span, Time};

/// Deaths within this time of a first one are one clump: one bad batch or one hiccup, not many accidents.
const CLUMP: Span = Span::from_secs(10);
/// A share of fewer jobs would mislead.
const FEWEST_JOBS: f64 = 10.0;
const MAX_QUEUES: usize = 5000;
const MAX_SERIES: usize = 30_000;
/// At 12 bytes each. Past it, the busiest series lose their oldest days.
const MAX_SLOTS: usize = 1_200_000;
const SWEEP_INTERVAL: Span = Span::from_hours(6);
const CROWDED_SWEEP_INTERVAL: Span = Span::from_mins(2);

/// Everything is counted in two units. Clumps show a slow, steady leak, and deaths show a flood.
type Counts = [f64; 2];
const DEATHS: usize = 0;
const CLUMPS: usize = 1;
const UNITS: [usize; 2] = [DEATHS, CLUMPS];

#[inline(always)]
fn each(count: impl Fn(usize) -> f64) -> Counts {
    [count(DEATHS), count(CLUMPS)]
}

fn add(a: Counts, b: Counts) -> Counts {
    [a[0] + b[0], a[1] + b[1]]
}

/// Never below zero.
fn less(a: Counts, b: Counts) -> Counts {
    [(a[0] - b[0]).max(0.0), (a[1] - b[1]).max(0.0)]
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Inflow {
    /// By source, then by name.
    queues: BTreeMap<Name, BTreeMap<Name, Box<Queue>>>,
    /// The job types with an incident, told of or not.
    open: BTreeSet<Key>,
    pub fixed: Fixed,
    usage: Usage,
}

#[derive(Default, Serialize, Deserialize)]
struct Usage {
    queues: usize,
    series: usize,
    slots: usize,
    crowded: bool,
    swept: Time,
    deaths_since_sweep: usize,
}

impl Usage {
    fn is_full(&self) -> bool {
        self.series >= MAX_SERIES
    }
}

/// What a job type's series need to know of their surroundings.
struct Scene<'a> {
    world: World<'a>,
    settings: Settings<'a>,
    now: Time,
    source: &'a Name,
    queue: &'a Name,
    origin: Option<&'a Name>,
    job_type: &'a Name,
    /// The queue's versions, [`Queue::since`] and [`Queue::watched`].
    versions: &'a Versions,
    since: Time,
    watched: Time,
    time_to_die: Span,
}

impl Scene<'_> {
    /// Newest first.
    fn deploys(&self, from: Time, to: Time) -> impl Iterator<Item = (Time, &Deploy)> {
        self.world.deploys.between(self.queue, self.origin.map(|name| &**name), from, to)
    }

    fn reports(&self) -> Option<(&Reports, bool, bool)> {
        self.world.shares.reports(self.source, self.origin.unwrap_or(self.queue), self.job_type)
    }

    /// Over the last minute of the trouble, where the job type's own throughput is known.
    fn failure_share(&self, onset: Time) -> Option<f64> {
        let from = onset.max(self.now - Span::from_mins(1));
        let share = self.world.shares.since(self.source, self.origin.unwrap_or(self.queue), self.job_type, from)?;
        // The first report may reach back to before the trouble.
        let jobs = self.reports()?.0.jobs.between(from.max(share.from), share.until);
        let deaths = share.deaths * if from > onset { jobs / share.jobs } else { 1.0 };
        (!share.whole_queue && jobs >= FEWEST_JOBS).then(|| (deaths / jobs).min(1.0))
    }

    fn admitted(&self, version: Option<&Name>) -> Admitted {
        self.world.throttles.admitted(self.source, self.origin.unwrap_or(self.queue), self.job_type, version)
    }
}

impl Queue {
    /// Calls `visit` with a job type and its scene.
    fn visit<T>(
        &mut self,
        [source, queue, job_type]: [&Name; 3],
        world: World<'_>,
        now: Time,
        visit: impl FnOnce(&mut Job, &Scene<'_>) -> T,
    ) -> Option<T> {
        let since = self.since();
        let watched = self.watched;
        let versions = &self.versions;
        let job = self.jobs.get_mut(job_type)?;
        let origin = job.origin.clone();
        let time_to_die = job.time_to_die;
        let settings = world.config.settings(Some(queue), origin.as_deref(), Some(job_type));
        let origin = origin.as_ref();
        let scene =
            Scene { world, settings, now, source, queue, origin, job_type, versions, since, watched, time_to_die };
        Some(visit(job, &scene))
    }
}

impl Inflow {
    pub fn died(&mut self, source: &Name, death: &Death, at: Time, world: World<'_>, board: &mut Board) {
        let now = board.now;
        self.sweep_if_due(now);
        let fixed_at = if death.backlog { None } else { self.fixed.returned(&death.cause.id, at) };
        let (other, admitted);
        let mut name = &death.queue;
        let queue = match self.queues.get_mut(source).and_then(|queues| queues.get_mut(name)) {
            Some(known) => known,
            None => {
                if self.usage.queues >= MAX_QUEUES {
                    other = Name::from(OTHER);
                    name = &other;
                    self.usage.crowded = true;
                }
                queue_in(&mut self.queues, &mut self.usage, source, name, || {
                    let queue = Queue::new(world.watch, !death.backlog, now);
                    let deployed =
                        world.deploys.between(name, death.origin.as_deref(), queue.watched, at).next().is_some();
                    if deployed && !death.backlog { queue.after_deploy() } else { queue }
                })
            }
        };
        queue.saw(death, at, world.watch, now);
        let mut job_type = &death.job_type;
        let touched = match queue.jobs.get_mut(job_type) {
            Some(job) => job.add(death, at, fixed_at, now, &mut self.usage),
            None => {
                admitted = queue.admit(job_type, &mut self.usage);
                job_type = &admitted;
                self.usage.crowded = self.usage.crowded || queue.is_crowded();
                let Some(job) = queue.jobs.get_mut(job_type) else { return };
                job.add(death, at, fixed_at, now, &mut self.usage)
            }
        };
        if !death.backlog
            && queue.visit([source, name, job_type], world, now, |job, scene| job.examine(touched, scene)) == Some(true)
        {
            self.review(&Key::new(Rule::Spike, source, Some(name), Some(job_type)), world, board);
        }
    }

    pub fn backlog_read(
        &mut self,
        source: &Name,
        queue: &Name,
        complete_since: Option<Time>,
        watch: &Watch,
        now: Time,
    ) {
        if let Some(queue) = self.reported_queue(source, queue, watch, now) {
            queue.backlog_read(complete_since);
        }
    }

    pub fn depth(&mut self, source: &Name, queue: &Name, depth: Option<u64>, watch: &Watch, now: Time) {
        if let Some(queue) = self.reported_queue(source, queue, watch, now) {
            queue.depth(depth);
        }
    }

    pub fn review(&mut self, key: &Key, world: World<'_>, board: &mut Board) {
        let (Some(name), Some(job_type)) = (&key.queue, &key.job_type) else { return };
        let Some(queue) = self.queues.get_mut(&key.source).and_then(|queues| queues.get_mut(name)) else { return };
        let open =
            queue.visit([&key.source, name, job_type], world, board.now, |job, scene| job.review(key, scene, board));
        if open != Some(true) {
            self.open.remove(key);
        } else if !self.open.contains(key) {
            self.open.insert(key.clone());
        }
    }

    pub fn open(&self) -> impl Iterator<Item = &Key> {
        self.open.iter()
    }

    pub fn regrouped(&mut self, now: Time) {
        self.all_queues().flat_map(|queue| queue.jobs.values_mut()).for_each(|job| job.regrouped(now));
    }

    /// Takes on an alert that receivers know of and the history did not raise, so that it can resolve.
    pub fn adopt(&mut self, key: &Key, alert: &Alert, world: World<'_>, board: &Board) {
        let (Some(name), Some(job_type), now) = (&key.queue, &key.job_type, board.now) else { return };
        let queue =
            queue_in(&mut self.queues, &mut self.usage, &key.source, name, || Queue::new(world.watch, true, now));
        queue.jobs.entry(job_type.clone()).or_default().origin = alert.origin.clone();
        let told = alert.evidence.as_ref().map(|told| (board.clock.steady(told.since).min(now), told.observed));
        let (onset, deaths) = told.unwrap_or((now, 0.0));
        queue.visit([&key.source, name, job_type], world, now, |job, scene| {
            if job.incident.is_none() {
                let whole = &mut job.whole;
                if whole.last < onset {
                    whole.last = now;
                    whole.last_heard = now;
                }
                let times = (onset, whole.last);
                job::declare(whole, None, times, deaths, scene);
                job.incident = Incident::open(job, scene).map(Box::new);
            }
            job.incident.iter_mut().for_each(|incident| incident.inherit());
        });
        self.open.insert(key.clone());
    }

    pub fn end(&mut self, ended: impl Fn(&Key) -> bool, now: Time) {
        for key in self.open.extract_if(.., |key| ended(key)) {
            let queue = self.queues.get_mut(&key.source).and_then(|queues| queues.get_mut(key.queue.as_ref()?));
            if let Some(job) = queue.and_then(|queue| queue.jobs.get_mut(key.job_type.as_ref()?)) {
                job.incident = None;
                job.series_mut().for_each(|series| series.end_trouble(now, true));
            }
        }
    }

    pub fn forget(&mut self, source: &Name) {
        self.queues.remove(source);
    }

    fn reported_queue(&mut self, source: &Name, name: &Name, watch: &Watch, now: Time) -> Option<&mut Queue> {
        let known = self.queues.get(source).is_some_and(|queues| queues.contains_key(name));
        (known || self.usage.queues < MAX_QUEUES)
            .then(|| queue_in(&mut self.queues, &mut self.usage, source, name, || Queue::new(watch, false, now)))
    }

    fn all_queues(&mut self) -> impl Iterator<Item = &mut Box<Queue>> {
        self.queues.values_mut().flat_map(BTreeMap::values_mut)
    }

    /// Deaths pay for sweeps, so that idle time costs nothing.
    fn sweep_if_due(&mut self, now: Time) {
        let usage = &mut self.usage;
        usage.deaths_since_sweep += 1;
        let short_of_space = usage.is_full() || usage.queues >= MAX_QUEUES;
        let interval = if usage.crowded || short_of_space { CROWDED_SWEEP_INTERVAL } else { SWEEP_INTERVAL };
        let paid = usage.deaths_since_sweep >= usage.series / 16;
        if !(paid && now - usage.swept >= interval) && usage.slots < MAX_SLOTS {
            return;
        }
        let jobs = self.all_queues().flat_map(|queue| queue.jobs.values());
        let lengths: Vec<usize> = jobs.flat_map(|job| job.series()).map(|series| series.history.len()).collect();
        let mut max_slots = lengths.iter().copied().max().unwrap_or_default();
        while lengths.iter().map(|&length| length.min(max_slots)).sum::<usize>() > MAX_SLOTS * 9 / 10 {
            max_slots = max_slots * 9 / 10;
        }
        let mut usage = Usage { swept: now, ..Usage::default() };
        for queues in self.queues.values_mut() {
            queues.retain(|_, queue| {
                queue.sweep(now, short_of_space, max_slots);
                for series in queue.jobs.values().flat_map(|job| job.series()) {
                    usage.series += 1;
                    usage.slots += series.history.len();
                }
                let kept = !(short_of_space && queue.jobs.is_empty());
                usage.queues += usize::from(kept);
                kept
            });
        }
        self.usage = usage;
    }
}

fn queue_in<'a>(
    queues: &'a mut BTreeMap<Name, BTreeMap<Name, Box<Queue>>>,
    usage: &mut Usage,
    source: &Name,
    name: &Name,
    new: impl FnOnce() -> Queue,
) -> &'a mut Queue {
    queues.entry(source.clone()).or_default().entry(name.clone()).or_insert_with(|| {
        usage.queues += 1;
        Box::new(new())
    })
}
