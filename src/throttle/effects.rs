//! Adds up producers' reports: who listens to each throttle, and which jobs it held back.
//!
//! A report counts only for a throttle that dlqd itself published. Producers' own text is therefore never stored in
//! the ledger, and never becomes a metric label.

use std::collections::BTreeMap;

use super::report::{DeferredJobs, Effect, EndedThrottle, HeldJobs, ProducerReport};
use super::{Change, ThrottleScope, Transition, shift};
use crate::model::{Globs, Name, Span, Time, UNKNOWN};

/// A client reports every 5 s while it listens. This allows for two lost reports.
const REPORT_VALIDITY: Span = Span::from_secs(15);
/// A long poll lasts up to 55 s, so a producer that is silent for longer has gone.
const POLL_VALIDITY: Span = Span::from_secs(60);
/// The time that producers get to answer a new throttle, or to reconnect after dlqd starts.
const FIRST_REPORT_TIME: Span = Span::from_secs(5);
/// An ended throttle stays listed for this long, so that the next shift can see what it did.
const KEEP_ENDED: Span = Span::from_days(1);
/// This is more than the throttles that can be in force. Beyond it, the oldest ended throttle is forgotten.
const MAX_THROTTLES: usize = 5000;
/// The limit on producers, and on pairs of producer and throttle. It holds their memory to a few megabytes.
const MAX_LISTENERS: usize = 20_000;

/// The reports on every throttle that is in force or has ended lately.
pub struct Effects {
    records: BTreeMap<ThrottleScope, ThrottleRecord>,
    /// The number of entries in all the records' `listeners`.
    listener_count: usize,
    /// When each producer with an id last asked for the leases.
    polls: BTreeMap<Name, Time>,
    /// When a program without an id last asked for the leases. It may obey them without reporting.
    anonymous_poll: Option<Time>,
    /// The queues whose throttles go to a webhook, which may also obey them without reporting.
    webhook_queues: Vec<Globs>,
}

/// The reports on one throttle.
#[derive(Default)]
struct ThrottleRecord {
    /// When it began, or when dlqd started. `None` until the first step after a start.
    began_at: Option<Time>,
    ended_at: Option<Time>,
    /// When each producer last reported on it.
    listeners: BTreeMap<Name, Time>,
    /// The jobs held back since `began_at`.
    held: Option<HeldJobs>,
    /// The jobs held back by every throttle of this scope so far. Prometheus needs counts that never fall.
    total: HeldJobs,
    backlog: Option<DeferredCount>,
}

/// The latest report of how many jobs are deferred in the broker.
#[derive(Clone, Copy)]
struct DeferredCount {
    jobs: u64,
    at: Time,
}

/// One throttle's figures for the metrics.
pub struct ThrottleFigures<'a> {
    pub scope: &'a ThrottleScope,
    pub total: HeldJobs,
    pub effect: Effect,
}

impl Effects {
    /// Starts without reports. `ended` lets producers go on reporting the jobs that they release after a restart.
    pub fn restore(in_force: impl Iterator<Item = ThrottleScope>, ended: Vec<(ThrottleScope, Time)>) -> Self {
        let mut records = BTreeMap::new();
        for (scope, ended_at) in ended {
            records.insert(scope, ThrottleRecord { ended_at: Some(ended_at), ..ThrottleRecord::default() });
        }
        records.extend(in_force.map(|scope| (scope, ThrottleRecord::default())));
        Self { records, listener_count: 0, polls: BTreeMap::new(), anonymous_poll: None, webhook_queues: Vec::new() }
    }

    /// The scopes of the ended throttles, each with the time of its end, for `restore`.
    pub fn saved(&self) -> Vec<(ThrottleScope, Time)> {
        self.records.iter().filter_map(|(scope, record)| Some((scope.clone(), record.ended_at?))).collect()
    }

    pub fn set_webhook_queues(&mut self, queues: Vec<Globs>) {
        self.webhook_queues = queues;
    }

    /// Follows a throttle as it begins and ends.
    pub fn on_change(&mut self, change: &Change) {
        if change.report_only {
            return;
        }
        let scope = change.lease.scope();
        match change.transition {
            Transition::Engaged => self.begin(scope, change.at),
            Transition::Released => {
                if let Some(record) = self.records.get_mut(&scope) {
                    record.ended_at.get_or_insert(change.at);
                }
            }
            Transition::Changed | Transition::Renewed => {}
        }
    }

    /// Notes that a producer asked for the leases.
    pub fn on_poll(&mut self, producer: Option<Name>, now: Time) {
        match producer {
            Some(id) if self.polls.len() < MAX_LISTENERS || self.polls.contains_key(&id) => {
                self.polls.insert(id, now);
            }
            _ => self.anonymous_poll = Some(now),
        }
    }

    pub fn on_report(&mut self, report: &ProducerReport, is_allowed: impl Fn(&ThrottleScope) -> bool, now: Time) {
        for entry in report.throttles.iter().filter(|entry| is_allowed(&entry.scope)) {
            let Some(record) = self.records.get_mut(&entry.scope) else { continue };
            record.held.get_or_insert_default().add(&entry.jobs);
            record.total.add(&entry.jobs);
            if let Some(last_report) = record.listeners.get_mut(&report.producer) {
                *last_report = now;
            } else if self.listener_count < MAX_LISTENERS || record.listeners.is_empty() {
                record.listeners.insert(report.producer.clone(), now);
                self.listener_count += 1;
            }
        }

        let mut backlogs: BTreeMap<ThrottleScope, u64> = BTreeMap::new();
        for deferred in &report.deferred {
            if let Some(scope) = self.scope_that_holds(deferred).filter(|scope| is_allowed(scope)) {
                let jobs = backlogs.entry(scope.clone()).or_default();
                *jobs = jobs.saturating_add(deferred.jobs);
            }
        }
        for (scope, jobs) in backlogs {
            // Every producer sees the same broker, so the latest count replaces the others.
            if let Some(record) = self.records.get_mut(&scope) {
                record.backlog = Some(DeferredCount { jobs, at: now });
                record.held.get_or_insert_default();
            }
        }
    }

    /// Forgets producers that have gone, and throttles that ended long ago.
    pub fn expire(&mut self, now: Time) {
        self.polls.retain(|_, at| now - *at < POLL_VALIDITY);
        self.records.retain(|_, record| {
            let is_old = record.ended_at.is_some_and(|ended_at| now - ended_at >= KEEP_ENDED);
            !is_old || record.still_deferred(now) > Some(0)
        });
        self.listener_count = 0;
        for record in self.records.values_mut() {
            record.began_at.get_or_insert(now);
            record.listeners.retain(|_, at| now - *at < REPORT_VALIDITY);
            self.listener_count += record.listeners.len();
        }
    }

    pub fn on_clock_jump(&mut self, by_millis: i64) {
        let mut times: Vec<&mut Time> = self.polls.values_mut().chain(&mut self.anonymous_poll).collect();
        for record in self.records.values_mut() {
            times.extend(&mut record.began_at);
            times.extend(&mut record.ended_at);
            times.extend(record.listeners.values_mut());
            times.extend(record.backlog.as_mut().map(|backlog| &mut backlog.at));
        }
        for time in times {
            shift(time, by_millis);
        }
    }

    /// The number of producers that have asked for the leases in the last minute, and gave an id.
    pub fn connected_producers(&self) -> u64 {
        self.polls.len() as u64
    }

    pub fn effect(&self, scope: &ThrottleScope, now: Time) -> Effect {
        let Some(record) = self.records.get(scope) else { return Effect::default() };
        let producers = self.listening(scope, record, now);
        Effect { producers, held: record.held, still_deferred: record.still_deferred(now) }
    }

    /// The ended throttles that a producer reported on, the latest first.
    pub fn ended(&self, now: Time) -> Vec<EndedThrottle> {
        let mut ended = Vec::new();
        for (scope, record) in &self.records {
            if let Some(ended_at) = record.ended_at
                && record.held.is_some()
            {
                ended.push(EndedThrottle { scope: scope.clone(), ended_at, effect: self.effect(scope, now) });
            }
        }
        ended.sort_by_key(|throttle| std::cmp::Reverse(throttle.ended_at));
        ended
    }

    pub fn figures(&self, now: Time) -> impl Iterator<Item = ThrottleFigures<'_>> {
        (self.records.iter()).map(move |(scope, record)| ThrottleFigures {
            scope,
            total: record.total,
            effect: self.effect(scope, now),
        })
    }

    /// Whether producers report that jobs of this type are deferred in the broker.
    pub fn has_deferred_jobs(&self, source: &Name, queue: &Name, job_type: &Name, now: Time) -> bool {
        let first = ThrottleScope { source: source.clone(), queue: queue.clone(), job_type: None, version: None };
        (self.records.range(first..))
            .take_while(|(scope, _)| scope.source == *source && scope.queue == *queue)
            .filter(|(scope, _)| scope.job_type.as_ref().is_none_or(|name| name == job_type))
            .any(|(_, record)| record.still_deferred(now) > Some(0))
    }

    fn begin(&mut self, scope: ThrottleScope, now: Time) {
        if self.records.len() >= MAX_THROTTLES && !self.records.contains_key(&scope) {
            let ended = self.records.iter().filter_map(|(scope, record)| Some((record.ended_at?, scope)));
            let Some(oldest) = ended.min().map(|(_, scope)| scope.clone()) else { return };
            self.records.remove(&oldest);
        }
        let record = self.records.entry(scope).or_default();
        // A relapse while jobs are still deferred continues the same count.
        if record.still_deferred(now).unwrap_or(0) == 0 {
            record.held = None;
            record.backlog = None;
        }
        record.began_at = Some(now);
        record.ended_at = None;
    }

    /// The number of producers that listen to a throttle. It is zero only when nothing else could obey it.
    fn listening(&self, scope: &ThrottleScope, record: &ThrottleRecord, now: Time) -> Option<u64> {
        if record.ended_at.is_some() {
            return None;
        }
        if !record.listeners.is_empty() {
            return Some(record.listeners.len() as u64);
        }
        let is_new = record.began_at.is_none_or(|began_at| now - began_at < FIRST_REPORT_TIME);
        let has_anonymous_poller = self.anonymous_poll.is_some_and(|at| now - at < POLL_VALIDITY);
        let has_webhook = self.webhook_queues.iter().any(|queues| queues.admits(&scope.queue));
        if is_new || has_anonymous_poller || has_webhook { None } else { Some(0) }
    }

    /// The throttle that deferred jobs are counted for: one in force if possible, and then the most exact one.
    fn scope_that_holds(&self, deferred: &DeferredJobs) -> Option<&ThrottleScope> {
        let job_type = deferred.job_type.as_deref().unwrap_or(UNKNOWN);
        let covers = |scope: &ThrottleScope| {
            scope.queue == deferred.queue
                && scope.job_type.as_deref().is_none_or(|name| name == job_type)
                && (scope.version.is_none() || scope.version == deferred.version)
        };
        let candidates = self.records.iter().filter(|(scope, _)| covers(scope));
        let best = candidates.max_by_key(|(scope, record)| {
            (record.ended_at.unwrap_or(Time::MAX), scope.job_type.is_some(), scope.version.is_some())
        });
        best.map(|(scope, _)| scope)
    }
}

impl ThrottleRecord {
    /// A count above zero goes out of date, because deferred jobs also run when every producer has gone.
    fn still_deferred(&self, now: Time) -> Option<u64> {
        let DeferredCount { jobs, at } = self.backlog?;
        (jobs == 0 || now - at < REPORT_VALIDITY).then_some(jobs)
    }
}
