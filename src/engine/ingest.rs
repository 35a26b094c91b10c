//! Takes in facts: drops duplicates, counts, journals, and acts on what follows.

use std::hash::BuildHasher;
use std::mem;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use tracing::{info, warn};

use super::status::{DeployView, SampleView, Service};
use super::{Engine, setting};
use crate::ledger::{History, LedgerError, Reader, Record};
use crate::model::{
    Alert, AlertState, Deploy, Event, Fact, Identity, Name, PUSH, QueueState, Recent, SourceStatus, Span, Time,
    UNKNOWN, spelling,
};
use crate::sources::Batch;
use crate::throttle::Transition;

/// A repeat is recognised among at least this many of the latest deaths.
pub const REMEMBERED_DEATHS: usize = 200_000;
/// Without a time of its own, a job that dies again looks like a repeat, so that memory is short.
const UNTIMED_REPEAT: Span = Span::from_mins(10);
const REMEMBERED_JOB_TYPES: usize = 50_000;
const REPEATED_DEPLOY: Span = Span::from_hours(1);
const MAX_SERVICES: usize = 1000;
/// Between these, a change of depth is shown but not journalled.
const DEPTH_INTERVAL: Span = Span::from_secs(5);

pub struct Pushed {
    /// `None` when the sender gave no time.
    pub at: Option<Time>,
    pub fact: Fact,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Receipt {
    pub accepted: usize,
    pub duplicates: usize,
}

type Contents = (Option<u64>, Option<Time>, Option<Time>);

/// What the engine remembers of recent events. All of it can be rebuilt from the journal.
pub(super) struct Memory {
    identities: Recent<()>,
    untimed: Recent<Time>,
    /// By queue and id, for pushed replay outcomes that name nothing else.
    job_types: Recent<Name>,
    /// When each queue's contents were last journalled and as what, and any later state.
    depths: HashMap<(Name, Name), (Time, Contents, Option<Contents>)>,
}

impl Memory {
    pub fn load(ledger: &Reader, now: Time) -> Result<Self, LedgerError> {
        let mut memory = Self {
            identities: Recent::new(REMEMBERED_DEATHS),
            untimed: Recent::new(REMEMBERED_DEATHS / 2),
            job_types: Recent::new(REMEMBERED_JOB_TYPES),
            depths: HashMap::default(),
        };
        let mut room = REMEMBERED_DEATHS;
        ledger.identities(None, Time::EPOCH, |_, identities| {
            identities.for_each(|identity| room = room.saturating_sub(memory.identities.insert(identity.0, ()).into()));
            room > 0
        })?;
        room = REMEMBERED_DEATHS / 2;
        ledger.identities(Some(PUSH), now - UNTIMED_REPEAT, |seen_at, identities| {
            identities
                .for_each(|identity| room = room.saturating_sub(memory.untimed.insert(identity.0, seen_at).into()));
            room > 0
        })?;
        room = REMEMBERED_JOB_TYPES;
        ledger.latest_events(PUSH, |events| {
            events.iter().for_each(|event| memory.note_job_type(&event.fact));
            room = room.saturating_sub(events.len());
            room > 0
        })?;
        Ok(memory)
    }

    fn note_job_type(&mut self, fact: &Fact) {
        if let Fact::DeadLetter(death) = fact
            && let Some(id) = &death.id
        {
            self.job_types.insert(job_key(&death.queue, id), death.job_type.clone());
        }
    }

    fn is_new(&mut self, identity: Identity, timed: bool, now: Time) -> bool {
        if timed {
            return self.identities.insert(identity.0, ());
        }
        let is_new = self.untimed.get(identity.0).is_none_or(|seen| now - *seen > UNTIMED_REPEAT);
        if is_new {
            self.untimed.insert(identity.0, now);
        }
        is_new
    }
}

fn job_key(queue: &str, id: &str) -> u64 {
    FixedState::default().hash_one((queue, id))
}

impl Engine {
    pub fn ingest(&mut self, source: &Name, batch: Batch) -> Receipt {
        let receipt =
            self.record(source, batch.facts.into_iter().map(|(at, fact)| Pushed { at: Some(at), fact }), None);
        batch.queues.into_iter().for_each(|state| self.set_queue_state(source, state));
        self.journal_depths();
        let Some(state) = self.sources.get_mut(source) else { return receipt };
        for (key, value) in batch.saves {
            let stored_key = format!("{source}\n{key}");
            match value {
                Some(value) => {
                    self.ledger.writes.put(Record::Cursor, stored_key, &(source, &key, &value));
                    state.cursors.insert(key, value);
                }
                None => {
                    self.ledger.writes.delete(Record::Cursor, stored_key);
                    state.cursors.remove(&key);
                }
            }
        }
        receipt
    }

    /// A batch that repeats an `idempotency_key` is dropped whole.
    pub fn push(&mut self, mut events: Vec<Pushed>, idempotency_key: Option<Identity>) -> Receipt {
        if events.is_empty() || idempotency_key.is_some_and(|key| !self.memory.is_new(key, true, self.now)) {
            return Receipt { accepted: 0, duplicates: events.len() };
        }
        for Pushed { fact, .. } in &mut events {
            self.memory.note_job_type(fact);
            match fact {
                Fact::Deploy(deploy) => self.config.deploy_queues(deploy),
                Fact::Replay { queue, job_type: job_type @ None, id: Some(id), .. } => {
                    *job_type = self.memory.job_types.get(job_key(queue, id)).cloned();
                }
                _ => {}
            }
        }
        self.record(&PUSH.into(), events.into_iter(), idempotency_key)
    }

    /// Records one fact as of now.
    pub fn note(&mut self, source: &Name, fact: Fact) {
        self.record(source, std::iter::once(Pushed { at: None, fact }), None);
    }

    pub fn set_source_status(&mut self, source: &Name, sight: SourceStatus, reason: Option<String>) {
        self.note(source, Fact::SourceStatus { sight, reason });
    }

    fn record(
        &mut self,
        source: &Name,
        facts: impl ExactSizeIterator<Item = Pushed>,
        key: Option<Identity>,
    ) -> Receipt {
        let now = self.now;
        let offered = facts.len();
        let mut events = Vec::with_capacity(offered);
        let mut identities = Vec::from_iter(key);
        let mut changes = Vec::new();
        for Pushed { at, fact } in facts {
            if let Fact::DeadLetter(death) = &fact
                && let Some(identity) = death.identity
            {
                if !self.memory.is_new(identity, at.is_some(), now) {
                    self.totals.queue(source, &death.queue).duplicates += 1;
                    continue;
                }
                identities.push(identity);
            }
            let event = Event { fact, at: at.unwrap_or(now).min(now), seen_at: now, source: source.clone() };
            if self.count(&event) {
                self.detector.handle(&event, &mut changes);
                self.throttles.handle(&event);
                events.push(event);
            }
        }
        self.ledger.writes.journal(&events, identities);
        self.upkeep.events_since_checkpoint += events.len();
        self.announce(changes);
        Receipt { accepted: events.len(), duplicates: offered - events.len() }
    }

    /// Brings the totals up to date. False when the event tells nothing new.
    fn count(&mut self, event: &Event) -> bool {
        let Event { source, at, seen_at: now, .. } = event;
        match &event.fact {
            Fact::DeadLetter(death) => {
                let deployed = || Service::deployed_at(self.services.values(), death, *at);
                let counted = self.totals.death(source, death, *at, *now, || death.version.clone().or_else(deployed));
                self.ledger.writes.inflow(counted.queue, counted.series, *at, death.count, *now);
                if counted.has_own_series && death.sample.is_some() {
                    let sample = SampleView::new(source, death, *at);
                    self.ledger.writes.sample(&death.cause.id, source, &death.queue, *at, &sample);
                }
            }
            Fact::Deploy(deploy) => return self.count_deploy(deploy, *at),
            Fact::Replay { queue, job_type, outcome, replay_id, .. } => {
                replay_id.iter().for_each(|replay_id| self.replays.on_outcome(replay_id, *outcome));
                self.totals.replay(source, queue, &job_type.clone().unwrap_or_else(|| UNKNOWN.into()), *outcome, *now);
            }
            Fact::Throughput { queue, job_type: Some(job_type), .. } => self.totals.expect(source, queue, job_type),
            Fact::Missed { queue, count } => {
                warn!("missed {count} events of {queue:?} on {source}");
                self.totals.queue(source, queue).missed += count;
            }
            Fact::Expired { queue, count } => self.totals.queue(source, queue).expired += count,
            Fact::QueueGone { queue } => {
                self.memory.depths.remove(&(source.clone(), queue.clone()));
                let queue = self.totals.queue(source, queue);
                queue.state = None;
                queue.gone_at = queue.gone_at.or(Some(*now));
            }
            Fact::SourceStatus { sight, reason } => return self.count_source_status(source, *sight, reason),
            Fact::CauseResolved { cause } => {
                self.ledger.writes.put(Record::Resolved, cause, &(cause, at));
                self.resolved.insert(cause.clone(), *at);
            }
            _ => {}
        }
        true
    }

    fn count_deploy(&mut self, deploy: &Deploy, at: Time) -> bool {
        let view = DeployView { at, deploy: deploy.clone() };
        if self.services.len() < MAX_SERVICES || self.services.contains_key(&deploy.service) {
            let service =
                self.services.entry(deploy.service.clone()).or_insert_with(|| Service::new(deploy.service.clone()));
            if let Some(last) = service.latest.as_ref().filter(|last| last.deploy.version == deploy.version) {
                // A second notice may give an earlier start or other queues, which detection should know of.
                if at.max(last.at) - at.min(last.at) < REPEATED_DEPLOY {
                    return at < last.at || last.deploy.queues != deploy.queues;
                }
            }
            service.deploys += 1;
            if service.latest.as_ref().is_none_or(|last| at >= last.at) {
                service.latest = Some(view.clone());
            }
            self.ledger.writes.put(Record::Service, &deploy.service, service);
        }
        info!("deploy of {:?} {:?}", deploy.service, deploy.version);
        self.ledger.writes.history(History::Deploy, &deploy.service, at, &view);
        true
    }

    fn count_source_status(&mut self, name: &Name, sight: SourceStatus, reason: &Option<String>) -> bool {
        let Some(source) = self.sources.get_mut(name) else { return false };
        source.error.clone_from(reason);
        let before = mem::replace(&mut source.sight, sight);
        if before == sight {
            return false;
        }
        if sight == SourceStatus::Up && *name != PUSH {
            info!("watching {} on {name}", source.broker);
        } else if sight != SourceStatus::Up {
            self.memory.depths.retain(|(source, _), _| source != name);
            for queue in self.totals.queues_of(name) {
                queue
                    .state
                    .iter_mut()
                    .for_each(|state| (state.depth, state.oldest_at, state.cover_seconds) = (None, None, None));
                queue.gone_at = queue.gone_at.or((sight == SourceStatus::Removed).then_some(self.now));
            }
        }
        true
    }

    fn set_queue_state(&mut self, source: &Name, state: QueueState) {
        let contents = (state.depth, state.oldest_at, state.expires_at);
        let (_, journalled, later) = self.memory.depths.entry((source.clone(), state.queue.clone())).or_insert((
            Time::EPOCH,
            (None, None, None),
            None,
        ));
        *later = (contents != *journalled).then_some(contents);

        let queue = self.totals.queue(source, &state.queue);
        if queue.state.as_ref().is_none_or(|before| (&before.sees, &before.advice) != (&state.sees, &state.advice)) {
            let advice = state.advice.iter().map(|advice| format!("; {advice}")).collect::<String>();
            info!("{:?} on {source}: sees {}{advice}", state.queue, state.sees);
        }
        queue.state = Some(state);
        queue.gone_at = None;
    }

    pub(super) fn journal_depths(&mut self) {
        let mut due: std::collections::BTreeMap<Name, Vec<Pushed>> = std::collections::BTreeMap::new();
        for ((source, queue), (last, journalled, later)) in &mut self.memory.depths {
            if let Some(contents) = later.take_if(|_| self.now - *last >= DEPTH_INTERVAL || *last > self.now) {
                *last = self.now;
                *journalled = contents;
                let (depth, oldest_at, expires_at) = contents;
                let fact = Fact::Depth { queue: queue.clone(), depth, oldest_at, expires_at };
                due.entry(source.clone()).or_default().push(Pushed { at: None, fact });
            }
        }
        due.into_iter().for_each(|(source, facts)| _ = self.record(&source, facts.into_iter(), None));
    }

    pub(super) fn announce(&mut self, changes: Vec<Alert>) {
        for mut alert in changes {
            alert.link = Some(self.link(&alert));
            let cause = alert.cause_title.iter().map(|title| format!(" {title:?}")).collect::<String>();
            match alert.state {
                AlertState::Resolved => info!("resolved: {:?}: {:?}", alert.headline(), alert.summary),
                state => warn!("{}: {:?}{cause}: {:?}", state.as_str(), alert.headline(), alert.summary),
            }
            self.ledger.writes.history(History::Alert, alert.queue.as_deref().unwrap_or_default(), alert.at, &alert);
            self.throttles.on_alert(&alert);
            self.outbox.on_alert(alert, self.now, &mut self.ledger.writes);
        }
    }

    pub(super) fn apply_throttles(&mut self) {
        let changes = self.throttles.poll(self.now);
        if changes.iter().any(|change| change.transition != Transition::Renewed) {
            self.ledger.writes.put(Record::Setting, setting::THROTTLES, &self.throttles.saved());
        }
        for change in changes {
            let lease = &change.lease;
            if change.transition != Transition::Renewed {
                let would = if change.report_only { " (report only)" } else { "" };
                let job_type = lease.job_type.as_deref();
                let percent = spelling::percent(lease.admit);
                info!(
                    "throttle{would}: {:?} in {:?} at {percent}: {:?}",
                    job_type.unwrap_or("*"),
                    lease.queue,
                    lease.reason
                );
                self.ledger.writes.history(History::Throttle, &lease.queue, change.at, &change);
            }
            if change.report_only {
                continue;
            }
            self.outbox.on_throttle(&change, &mut self.ledger.writes);
            if let Some(fact) = change.fact() {
                self.throttle_revision += 1;
                self.note(&lease.source, fact);
            }
        }
    }

    fn link(&self, alert: &Alert) -> String {
        let base = self.config.http.base_url();
        let Some(queue) = &alert.queue else { return format!("{base}/") };
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        query.append_pair("source", &alert.source).append_pair("queue", queue);
        query.extend_pairs(alert.job_type.iter().map(|job_type| ("job_type", &**job_type)));
        format!("{base}/queue?{}", query.finish())
    }
}
