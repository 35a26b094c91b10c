//! What people and the daemon's tasks ask of the engine, other than to take in events.
//!
//! A person or a producer may name a queue by its real name. It is masked here, before it is compared or stored.

use serde::Serialize;

use super::Engine;
use crate::ledger::{LedgerError, Record};
use crate::measures::QueueTotals;
use crate::model::{CauseId, Fact, Name, PUSH, Span, printable};
use crate::throttle::{
    Lease, ManualThrottle, ProducerReport, Throttle, ThrottleScope, ThrottleSelection, TooManyThrottles,
};

impl Engine {
    /// Stores a sign-in to the page, so that it outlasts a restart.
    pub fn store_session(&mut self, id: &str, session: &impl Serialize) {
        self.ledger.writes.put(Record::Session, id, session);
    }

    pub fn delete_session(&mut self, id: &str) {
        self.ledger.writes.delete(Record::Session, id);
    }

    /// Marks a cause as fixed, so that its return is a regression. Returns false when no such cause is known.
    /// With `queues`, only a return in one of those counts.
    pub fn resolve_cause(&mut self, cause: CauseId, queues: Option<Vec<Name>>) -> bool {
        let all_series = self.totals.queues(self.now).flat_map(QueueTotals::series);
        let known: foldhash::HashSet<&CauseId> = all_series.map(|(_, _, series)| &series.cause.id).collect();
        // Dropping the marks of causes that no longer exist keeps their number bounded.
        for (forgotten, _) in self.resolved.extract_if(.., |id, _| !known.contains(id)) {
            self.ledger.writes.delete(Record::Resolved, forgotten);
        }
        let is_known = known.contains(&cause);
        if is_known {
            self.note(&PUSH.into(), Fact::CauseResolved { cause, queues });
        }
        is_known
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
    /// Their queue must already be masked.
    pub fn clear_throttles(
        &mut self,
        which: &ThrottleSelection,
        hold_off: Span,
        by: &str,
        reason: &str,
    ) -> Vec<Throttle> {
        self.throttles.clear(which, hold_off, by, &printable(reason), self.now)
    }

    /// Notes that a producer has asked for the leases.
    pub fn on_lease_poll(&mut self, producer: Option<Name>) {
        self.throttles.effects_mut().on_poll(producer, self.now);
    }

    /// The wanted leases, with the real names of their queues, by which producers recognise them.
    pub fn leases_for_producers(&self, is_wanted: impl Fn(&Lease) -> bool) -> Vec<Lease> {
        let mut leases = self.throttles.leases(self.now);
        leases.retain(is_wanted);
        for lease in &mut leases {
            self.unmask_lease(lease);
        }
        leases
    }

    /// Records which jobs a producer has held back under the throttles that pass `is_allowed`.
    pub fn record_producer_report(&mut self, mut report: ProducerReport, is_allowed: impl Fn(&ThrottleScope) -> bool) {
        for throttle in &mut report.throttles {
            throttle.scope.queue = self.queue_mask.name(&throttle.scope.queue);
        }
        for deferred in &mut report.deferred {
            deferred.queue = self.queue_mask.name(&deferred.queue);
        }
        self.throttles.effects_mut().on_report(&report, is_allowed, self.now);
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
