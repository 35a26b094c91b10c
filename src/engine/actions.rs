//! What people and the daemon's tasks ask of the engine, other than to take in events.
//!
//! A person or a producer may name a queue by its real name. It is masked here, before it is compared or stored.

use serde::{Deserialize, Serialize};
use tracing::info;

use super::Engine;
use crate::ledger::{History, LedgerError, Record};
use crate::letters::LetterId;
use crate::measures::QueueTotals;
use crate::model::{CauseId, Fact, Name, PUSH, Span, Time, printable};
use crate::throttle::{Lease, ManualThrottle, ProducerReport, Throttle, ThrottleSelection, TooManyThrottles};

/// The record of who marked a cause as resolved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResolvedMark {
    pub at: Time,
    pub by: String,
}

/// The record of who viewed a dead letter's payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PayloadView {
    pub at: Time,
    pub by: String,
}

impl Engine {
    /// Stores a sign-in to the page, so that it outlasts a restart.
    pub fn store_session(&mut self, id: &str, session: &impl Serialize) {
        self.ledger.writes.put(Record::Session, id, session);
    }

    pub fn delete_session(&mut self, id: &str) {
        self.ledger.writes.delete(Record::Session, id);
    }

    /// Marks a cause as fixed, so that its return is a regression. Returns false when no such cause is known.
    pub fn resolve_cause(&mut self, cause: CauseId, by: &str) -> bool {
        let all_series = self.totals.queues(self.now).flat_map(QueueTotals::series);
        let known: foldhash::HashSet<&CauseId> = all_series.map(|(_, _, series)| &series.cause.id).collect();
        // Dropping the marks of causes that no longer exist keeps their number bounded.
        for (forgotten, _) in self.resolved.extract_if(.., |id, _| !known.contains(id)) {
            self.ledger.writes.delete(Record::Resolved, forgotten);
        }
        let is_known = known.contains(&cause);
        if is_known {
            info!("cause {cause} marked as resolved by {by:?}");
            let mark = ResolvedMark { at: self.now, by: printable(by).into() };
            self.ledger.writes.history(History::ResolvedMark, &cause, self.now, &mark);
            self.note(&PUSH.into(), Fact::CauseResolved { cause });
        }
        is_known
    }

    pub fn record_payload_view(&mut self, letter: LetterId, by: &str) {
        info!("the payload of {letter} was viewed by {by:?}");
        let view = PayloadView { at: self.now, by: printable(by).into() };
        self.ledger.writes.history(History::PayloadView, &letter.to_string(), self.now, &view);
    }

    /// Sets a throttle by hand. Its queue must already be masked.
    pub fn set_throttle(&mut self, mut manual: ManualThrottle) -> Result<Throttle, TooManyThrottles> {
        manual.reason = printable(&manual.reason).into();
        for name in manual.scope.job_type.iter_mut().chain(&mut manual.scope.version) {
            *name = printable(name).as_ref().into();
        }
        self.throttles.set(manual, self.now)
    }

    /// Lifts the selected throttles. No automatic throttle takes their place during `hold_off`.
    pub fn clear_throttles(
        &mut self,
        which: &ThrottleSelection,
        hold_off: Span,
        by: &str,
        reason: &str,
    ) -> Vec<Throttle> {
        let which = ThrottleSelection { queue: self.queue_mask.name(&which.queue), ..which.clone() };
        self.throttles.clear(&which, hold_off, by, &printable(reason), self.now)
    }

    /// Returns `leases_for_producers`, and notes that a producer asked for them.
    pub fn poll_leases(&mut self, producer: Option<Name>) -> Vec<Lease> {
        self.throttles.effects_mut().on_poll(producer, self.now);
        self.leases_for_producers()
    }

    /// The leases in force, with the real names of their queues, by which producers recognise them.
    pub fn leases_for_producers(&self) -> Vec<Lease> {
        let mut leases = self.throttles.leases(self.now);
        for lease in &mut leases {
            self.unmask_lease(lease);
        }
        leases
    }

    /// Records which jobs a producer has held back.
    pub fn record_producer_report(&mut self, report: &ProducerReport) {
        let mut report = report.clone();
        for throttle in &mut report.throttles {
            throttle.scope.queue = self.queue_mask.name(&throttle.scope.queue);
        }
        for deferred in &mut report.deferred {
            deferred.queue = self.queue_mask.name(&deferred.queue);
        }
        self.throttles.effects_mut().on_report(&report, self.now);
    }

    /// Records why the latest reload was refused, or `None` if it was accepted.
    pub fn set_config_error(&mut self, error: Option<String>) {
        self.config_error = error;
    }

    /// The sequence number of the newest entry in the journal.
    pub fn last_event_number(&self) -> Result<i64, LedgerError> {
        self.ledger.read().last_seq()
    }
}
