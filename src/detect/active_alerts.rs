//! The alerts that are firing. Rules raise and resolve alerts here, and this decides which calls are news.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alert_key::AlertKey;
use super::clock::SteadyClock;
use super::words;
use crate::model::{Alert, AlertState, Cause, Evidence, Time};

#[derive(Default, Serialize, Deserialize)]
pub struct ActiveAlerts {
    /// Each firing alert with its latest evidence. Its times are wall times.
    pub firing: BTreeMap<AlertKey, Alert>,
    /// The alerts that have fired, been updated or resolved since the detector last handed them out.
    #[serde(skip)]
    pub changes: Vec<Alert>,
}

impl ActiveAlerts {
    pub fn is_firing(&self, key: &AlertKey) -> bool {
        self.firing.contains_key(key)
    }

    pub fn get(&self, key: &AlertKey) -> Option<&Alert> {
        self.firing.get(key)
    }

    /// When the problem behind a firing alert began, in steady time.
    pub fn problem_start(&self, key: &AlertKey, clock: SteadyClock) -> Option<Time> {
        let evidence = self.firing.get(key)?.evidence.as_ref()?;
        Some(clock.to_steady(evidence.since))
    }

    /// Fires an alert whose evidence is in steady time.
    ///
    /// If it is already firing, the new summary and evidence replace the old ones. That counts as a change only
    /// if the alert has a new explanation or a higher severity.
    pub fn raise(&mut self, key: &AlertKey, mut alert: Alert, clock: SteadyClock) {
        alert.at = clock.to_wall(clock.now);
        alert.fired_at = alert.at;
        alert.summary = words::for_queue(alert.summary, alert.queue.as_deref());
        if let Some(evidence) = &mut alert.evidence {
            evidence.since = clock.to_wall(evidence.since);
        }
        let Some(previous) = self.firing.get_mut(key) else {
            alert.assign_id();
            self.changes.push(alert.clone());
            self.firing.insert(key.clone(), alert);
            return;
        };
        alert.severity = alert.severity.max(previous.severity);
        alert.fired_at = previous.fired_at;
        alert.id = previous.id.clone();
        if alert.severity > previous.severity || !has_same_explanation(previous, &alert) {
            alert.state = AlertState::Updated;
            self.changes.push(alert.clone());
        } else {
            alert.at = previous.at;
            alert.state = previous.state;
        }
        *previous = alert;
    }

    /// Resolves the alert if it is firing, and returns it so that the caller can add details.
    pub fn resolve(&mut self, key: &AlertKey, summary: impl Into<String>, clock: SteadyClock) -> Option<&mut Alert> {
        let alert = self.firing.remove(key)?;
        let at = clock.to_wall(clock.now);
        let summary = words::for_queue(summary.into(), alert.queue.as_deref());
        self.changes.push(Alert { at, state: AlertState::Resolved, summary, ..alert });
        self.changes.last_mut()
    }

    /// Resolves the alert, if it is firing, because the config has turned its rule off.
    pub fn resolve_as_disabled(&mut self, key: &AlertKey, clock: SteadyClock) {
        self.resolve(key, "The rule no longer applies here.", clock);
    }
}

/// Compares an earlier alert `a` with a later one `b`. An alert from an old checkpoint has no root to compare.
fn has_same_explanation(a: &Alert, b: &Alert) -> bool {
    let is_same_error = a.cause == b.cause && a.returned_at == b.returned_at && (a.root.is_none() || a.root == b.root);
    a.rule == b.rule && is_same_error && a.service == b.service && a.version == b.version
}

impl Alert {
    pub(super) fn set_cause(&mut self, cause: &Cause) {
        self.cause = Some(cause.id.clone());
        self.cause_title = Some(cause.title.clone());
        self.nature = Some(cause.nature);
    }
}

impl Evidence {
    /// The evidence of a rule that compares a value with a limit.
    pub(super) fn of_limit(observed: f64, limit: f64, since: Time) -> Self {
        Self { observed, expected: limit, window_seconds: None, since, failure_share: None }
    }
}
