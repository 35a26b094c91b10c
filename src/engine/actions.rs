//! What people and the daemon's tasks ask of the engine, other than to take in events.

use serde::{Deserialize, Serialize};
use tracing::info;
use utoipa::ToSchema;

use super::Engine;
use crate::alerts::{Failure, Matcher, Message, Notification, Silence};
use crate::ledger::{History, LedgerError, Record};
use crate::measures::QueueTotals;
use crate::model::{AlertState, CauseId, Fact, Name, PUSH, Span, Time};
use crate::replay::{Command, PlannedItem, ReplayError, Request, Run, RunState, RunView};
use crate::throttle::{Lease, Manual, ProducerReport, Selection, Throttle, TooMany};

/// The record of who marked a cause as resolved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResolvedMark {
    pub at: Time,
    pub by: String,
}

/// The record of a silence that someone ended before its time.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EndedSilence {
    #[serde(flatten)]
    pub silence: Silence,
    pub ended_at: Time,
    pub ended_by: String,
}

impl Engine {
    pub fn silence(&mut self, matcher: Matcher, duration: Span, by: String, reason: String) -> Silence {
        let silence =
            Silence { id: format!("{:08x}", fastrand::u32(..)), matcher, until: self.now + duration, by, reason };
        info!("silence {} by {:?} until {}: {:?}", silence.id, silence.by, silence.until, silence.reason);
        self.outbox.silence(silence.clone(), &mut self.ledger.writes);
        silence
    }

    /// Ends a silence early, and records who did so. Returns `None` if there is no such silence.
    pub fn unsilence(&mut self, id: &str, by: &str) -> Option<Silence> {
        let silence = self.outbox.unsilence(id, &mut self.ledger.writes)?;
        info!("silence {id} ended by {by:?}");
        let ended = EndedSilence { silence: silence.clone(), ended_at: self.now, ended_by: by.into() };
        self.ledger.writes.history(History::EndedSilence, id, self.now, &ended);
        Some(silence)
    }

    /// Stores a sign-in to the page, so that it outlasts a restart.
    pub fn store_session(&mut self, id: &str, session: &impl Serialize) {
        self.ledger.writes.put(Record::Session, id, session);
    }

    pub fn delete_session(&mut self, id: &str) {
        self.ledger.writes.delete(Record::Session, id);
    }

    /// False when no such cause is known.
    pub fn resolve_cause(&mut self, cause: CauseId, by: &str) -> bool {
        let known: foldhash::HashSet<&Name> = self
            .totals
            .queues(self.now)
            .flat_map(|queue| queue.series())
            .map(|(_, _, series)| &series.cause.id)
            .collect();
        for (forgotten, _) in self.resolved.extract_if(.., |id, _| !known.contains(id)) {
            self.ledger.writes.delete(Record::Resolved, forgotten);
        }
        let is_known = known.contains(&cause);
        if is_known {
            info!("cause {cause} marked as resolved by {by:?}");
            let mark = ResolvedMark { at: self.now, by: by.into() };
            self.ledger.writes.history(History::ResolvedMark, &cause, self.now, &mark);
            self.note(&PUSH.into(), Fact::CauseResolved { cause });
        }
        is_known
    }

    pub fn plan_replay(&mut self, request: Request, by: &str) -> Result<RunView, ReplayError> {
        let is = |wanted: &Option<Name>, name: &Name| wanted.as_ref().is_none_or(|wanted| wanted == name);
        let has_cause =
            |queue: &QueueTotals| queue.series().any(|(_, _, series)| request.causes.contains(&series.cause.id));
        let queues: Vec<_> = (self.totals.queues(self.now))
            .filter(|queue| is(&request.source, &queue.source) && is(&request.queue, &queue.queue))
            .filter(|queue| request.queue.is_some() || has_cause(queue))
            .collect();
        let problem = match (&queues[..], &request.queue) {
            ([queue], _) if queue.source == PUSH => {
                "dlqd has no way to reach a queue whose events are pushed to it".into()
            }
            ([queue], _) if !self.config.sources.get(&queue.source).is_some_and(|source| source.allows_replay()) => {
                return Err(ReplayError::NotAllowed(queue.source.clone()));
            }
            ([queue], _) => {
                return self.replays.start(queue.source.clone(), queue.queue.clone(), request, by, self.now);
            }
            ([], Some(queue)) => format!("dlqd watches no queue named {queue:?}; dlqd status lists them"),
            ([], None) => "name a queue, or a cause that dlqd causes lists".into(),
            (several, _) => {
                let places: Vec<_> =
                    several.iter().map(|queue| format!("{} on {}", queue.queue, queue.source)).collect();
                format!("name the queue and the source: it could be {}", places.join(" or "))
            }
        };
        Err(ReplayError::Selection(problem))
    }

    pub fn steer_replay(
        &mut self,
        id: &str,
        command: Command,
        by: &str,
        groups: &[String],
    ) -> Result<RunView, ReplayError> {
        self.replays.command(id, command, by, groups, self.now)
    }

    /// Gives access to a replay in order to change it. The change is stored with the next commit.
    pub fn edit_replay(&mut self, id: &str) -> Result<&mut Run, ReplayError> {
        self.replays.edit(id)
    }

    /// Stores part of a plan's dead letters, from position `first` on, unless the plan was cancelled meanwhile.
    pub fn store_replay_items(&mut self, id: &str, first: u64, items: &[PlannedItem]) {
        if !self.replays.get(id).is_ok_and(|run| run.view.state == RunState::Planning) {
            return;
        }
        for (position, item) in (first..).zip(items) {
            self.ledger.writes.replay_item(id, position, item);
        }
    }

    pub fn set_throttle(&mut self, manual: Manual) -> Result<Throttle, TooMany> {
        self.throttles.set(manual, self.now)
    }

    /// Lifts the selected throttles. No automatic throttle takes their place during `hold_off`.
    pub fn clear_throttles(&mut self, which: &Selection, hold_off: Span, by: &str, reason: &str) -> Vec<Throttle> {
        self.throttles.clear(which, hold_off, by, reason, self.now)
    }

    /// Returns the leases in force, and notes that a producer asked for them.
    pub fn poll_leases(&mut self, producer: Option<Name>) -> Vec<Lease> {
        self.throttles.effects_mut().on_poll(producer, self.now);
        self.throttles.leases(self.now)
    }

    /// Records which jobs a producer has held back.
    pub fn record_producer_report(&mut self, report: &ProducerReport) {
        self.throttles.effects_mut().on_report(report, self.now);
    }

    /// Records why the latest reload was refused, or `None` if it was accepted.
    pub fn set_config_error(&mut self, error: Option<String>) {
        self.config_error = error;
    }

    /// Records the result of an attempt to deliver notifications to a receiver.
    pub fn record_delivery(&mut self, receiver: &Name, sent: &[Notification], failure: Option<&Failure>) {
        self.outbox.settle(receiver, sent, failure, &mut self.ledger.writes);
    }

    /// The sequence number of the newest entry in the journal.
    pub fn last_event_number(&self) -> Result<i64, LedgerError> {
        self.ledger.read().last_seq()
    }

    /// The next notifications for a receiver, with the throttle that is in force by now.
    pub fn waiting_notifications(&self, receiver: &str, limit: usize) -> Vec<Notification> {
        let mut notifications = self.outbox.waiting(receiver, limit);
        let leases = if notifications.is_empty() { Vec::new() } else { self.throttles.leases(self.now) };
        for notification in &mut notifications {
            if let Message::Alert(data) = &mut notification.message
                && data.alert.state != AlertState::Resolved
            {
                let alert = &data.alert;
                let queue = alert.origin.as_ref().or(alert.queue.as_ref());
                let lease = leases.iter().find(|lease| Some(&lease.queue) == queue && lease.job_type == alert.job_type);
                data.admit = lease.map(|lease| lease.admit);
            }
        }
        notifications
    }
}
