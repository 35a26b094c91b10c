//! Passes on what the detector and the throttle controller decide: to the log, the history, incidents and the outbox.

use tracing::{info, warn};

use super::{Engine, setting};
use crate::ledger::{History, Record};
use crate::model::{Alert, AlertState, spelling};
use crate::throttle::Transition;

impl Engine {
    /// Announces the alerts that the detector has fired, updated or resolved.
    pub(super) fn announce(&mut self, mut changed_alerts: Vec<Alert>) {
        if changed_alerts.is_empty() {
            return;
        }
        self.journal_names.rename_alerts(&mut changed_alerts);
        for mut alert in changed_alerts {
            let incident_key = self.group_alert(&mut alert);
            let cause = alert.cause_title.as_ref().map(|title| format!(" {title:?}")).unwrap_or_default();
            match alert.state {
                AlertState::Resolved => info!("resolved: {:?}: {:?}", alert.headline(), alert.summary),
                state => warn!("{}: {:?}{cause}: {:?}", state.as_str(), alert.headline(), alert.summary),
            }
            self.ledger.writes.history(History::Alert, alert.queue.as_deref().unwrap_or_default(), alert.at, &alert);
            self.throttles.on_alert(&alert);
            self.outbox.on_alert(alert, incident_key, self.now, &mut self.ledger.writes);
        }
        self.outbox.notify_of_incidents(self.now, &mut self.ledger.writes);
        self.totals.set_alerts(self.outbox.firing());
    }

    /// Asks the throttle controller what has changed, and announces it.
    pub(super) fn apply_throttles(&mut self) {
        let changes = self.throttles.poll(self.now);
        if changes.iter().any(|change| change.transition != Transition::Renewed) {
            self.ledger.writes.put(Record::Setting, setting::THROTTLES, &self.throttles.saved());
            self.save_throttled_names();
        }
        for change in changes {
            let lease = &change.lease;
            if change.transition != Transition::Renewed {
                let mode = if change.report_only { " (report only)" } else { "" };
                let job_type = lease.job_type.as_deref().unwrap_or("*");
                let percent = spelling::percent(lease.admit);
                info!("throttle{mode}: {job_type:?} in {:?} at {percent}: {:?}", lease.queue, lease.reason);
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
}
