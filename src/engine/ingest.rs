//! The path that every fact takes through the engine.
//!
//! `Engine::record` drops a duplicate. It gives any other fact to the detector, the totals and the throttle
//! controller, and adds it to the journal. Then it announces the alerts that have changed.

use std::mem;

use tracing::warn;

use super::status::SampleView;
use super::{Engine, deploys};
use crate::ledger::Record;
use crate::letters::PlacedChange;
use crate::model::{Alert, Death, Event, Fact, Identity, Name, Time, UNKNOWN};
use crate::sources::Batch;

/// A fact that has not been recorded yet.
pub struct Pushed {
    /// When it happened. `None` when the sender gave no time, and then it is taken to have happened now.
    pub at: Option<Time>,
    pub fact: Fact,
}

/// How many facts of a batch were recorded, and how many were dropped because they were already known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Receipt {
    pub accepted: usize,
    pub duplicates: usize,
}

impl Engine {
    /// Takes in a batch from a source. The next commit stores its facts and its cursors together.
    pub fn ingest(&mut self, source: &Name, batch: Batch) -> Receipt {
        let facts = batch.facts.into_iter().map(|(at, fact)| Pushed { at: Some(at), fact });
        let receipt = self.record_with_changes(source, facts, None, batch.changes);
        for payload in batch.field_names {
            self.totals.set_payload_fields(source, &payload.queue, &payload.job_type, payload.names);
        }
        if let Some((state, broker)) = self.sources.get_mut(source).zip(batch.broker) {
            state.broker = broker;
        }
        for state in batch.queues {
            self.set_queue_state(source, state);
        }
        self.journal_depths();
        for (key, value) in batch.saves {
            self.save_cursor(source, key, value);
        }
        receipt
    }

    /// Records one fact that happens now.
    pub fn note(&mut self, source: &Name, fact: Fact) {
        self.record(source, [Pushed { at: None, fact }], None);
    }

    /// Records facts of one source. `batch_key` is stored with their identities, so that a restart remembers it.
    pub(super) fn record(
        &mut self,
        source: &Name,
        facts: impl IntoIterator<Item = Pushed>,
        batch_key: Option<Identity>,
    ) -> Receipt {
        self.record_with_changes(source, facts, batch_key, Vec::new())
    }

    /// Like `record`, for facts that have changes of status among them.
    fn record_with_changes(
        &mut self,
        source: &Name,
        facts: impl IntoIterator<Item = Pushed>,
        batch_key: Option<Identity>,
        mut changes: Vec<PlacedChange>,
    ) -> Receipt {
        let now = self.now;
        let journal_name = self.journal_names.in_journal(source);
        let facts = facts.into_iter();
        let mut events = Vec::with_capacity(facts.size_hint().0);
        let mut identities = Vec::from_iter(batch_key);
        let mut changed_alerts = Vec::new();
        let mut dropped_positions = Vec::new();
        for (position, Pushed { at, fact }) in facts.enumerate() {
            if let Fact::DeadLetter(death) = &fact
                && let Some(identity) = death.identity
            {
                let is_new = match at {
                    Some(_) => self.recent_deaths.insert_timed(identity),
                    None => self.recent_deaths.insert_untimed(identity, now),
                };
                if !is_new {
                    self.totals.queue(source, &death.queue).duplicates += 1;
                    dropped_positions.push(position);
                    continue;
                }
                identities.push(identity);
            }
            let mut event = Event { fact, at: at.unwrap_or(now).min(now), seen_at: now, source: journal_name.clone() };
            let is_news = match &event.fact {
                Fact::Deploy(deploy) => self.count_deploy(deploy, event.at),
                Fact::SourceStatus { sight, reason } => self.apply_source_status(source, *sight, reason.clone()),
                _ => true,
            };
            if !is_news {
                dropped_positions.push(position);
                continue;
            }
            // A renamed source keeps its first name in the journal and in the detector.
            self.detect(source, &event, &mut changed_alerts);
            let name_in_journal = mem::replace(&mut event.source, source.clone());
            self.credit_failed_replay(&event, &events);
            self.count(&event);
            self.throttles.handle(&event);
            self.recoveries.handle(&event);
            event.source = name_in_journal;
            events.push(event);
        }
        for change in &mut changes {
            change.position -= dropped_positions.partition_point(|dropped| *dropped < change.position);
        }
        self.ledger.writes.journal(&events, identities, changes);
        self.upkeep.events_since_checkpoint += events.len();
        self.announce(changed_alerts);
        Receipt { accepted: events.len(), duplicates: dropped_positions.len() }
    }

    /// Shows an event to the detector. This comes before counting it, so that a death which raises an alert gets
    /// totals of its own even past the caps on labels.
    fn detect(&mut self, source: &Name, event: &Event, changed_alerts: &mut Vec<Alert>) {
        let known = changed_alerts.len();
        self.detector.handle(event, changed_alerts);
        for alert in &changed_alerts[known..] {
            self.totals.add_alert(source, alert);
        }
    }

    /// Brings the totals up to date with an event.
    fn count(&mut self, event: &Event) {
        let source = &event.source;
        let now = event.seen_at;
        match &event.fact {
            Fact::DeadLetter(death) => self.count_death(source, death, event.at),
            Fact::Replay { queue, job_type, outcome, replay_id, .. } => {
                let job_type = job_type.clone().unwrap_or_else(|| UNKNOWN.into());
                if let Some(replay_id) = replay_id {
                    // A run forgets the cause of a dead letter once it has the outcome.
                    if let Some(cause) = self.replays.cause_of(replay_id) {
                        self.totals.replay_of_cause(source, queue, &job_type, cause, *outcome);
                    }
                    self.replays.on_outcome(replay_id, *outcome);
                }
                self.totals.replay(source, queue, &job_type, *outcome, now);
            }
            Fact::Throughput { queue, job_type: Some(job_type), .. } => {
                self.totals.add_healthy_job_type(source, queue, job_type);
            }
            Fact::Missed { queue, count } => {
                warn!("missed {count} events of {queue:?} on {source}");
                let queue = self.totals.queue(source, queue);
                queue.missed += count;
                queue.last_missed_at = Some(now);
            }
            Fact::Expired { queue, count } => self.totals.queue(source, queue).expired += count,
            Fact::QueueGone { queue } => {
                self.depths.forget_queue(source, queue);
                if let Some(queue) = self.totals.find_mut(source, queue) {
                    queue.set_gone(now);
                }
            }
            Fact::CauseResolved { cause, .. } => {
                self.ledger.writes.put(Record::Resolved, cause, &(cause, event.at));
                self.resolved.insert(cause.clone(), event.at);
            }
            _ => {}
        }
    }

    fn count_death(&mut self, source: &Name, death: &Death, at: Time) {
        self.incidents.on_death(source, death, at);
        let version = || death.version.clone().or_else(|| deploys::version_at(self.services.values(), death, at));
        let counted = self.totals.death(source, death, at, self.now, version);
        self.ledger.writes.inflow(counted.queue_id, counted.series_id, at, death.count, self.now);
        if counted.has_own_series && (death.sample.is_some() || counted.is_first_of_alert) {
            let sample = SampleView::new(source, death, at);
            self.ledger.writes.sample(&death.cause.id, source, &death.queue, at, &sample);
        }
    }
}
