//! Decides which incident an alert belongs to, and keeps the incidents that are open or have resolved lately.
//!
//! An alert joins an open incident that has the same root error, or that blames the same deploy. Otherwise it opens
//! one. Two incidents are never merged: each has paged under its own key, and a pair might merge them in opposite ways.

use std::collections::{BTreeMap, BTreeSet};

use super::identity::{self, ID_PERIOD};
use super::incident::onset;
use super::recent_places::RecentPlaces;
use super::{Acknowledgement, Impact, Incident};
use crate::ledger::{History, LedgerError, Reader, Record, Writes};
use crate::model::{Alert, AlertState, Death, Name, Root, Span, Time};

/// An alert joins an incident only if its failures began within this time after the incident's latest alert fired. A
/// longer time pages less in a long outage. A shorter one keeps an old incident from hiding a new problem.
const JOIN_WINDOW: Span = Span::from_hours(1);
/// How long a resolved incident stays in memory, so that its id is not used again and a policy can still replay it.
const RESOLVED_KEPT: Span = Span::from_millis(2 * ID_PERIOD.millis());
/// How many open incidents look for further places in one `poll`. More find them sooner, but hold up the engine.
const SEARCHES_PER_POLL: usize = 20;
/// The key of the setting that counts the incidents.
const OPENED_TOTAL: &str = "incidents_opened";

/// The incidents that are open, or that resolved in the last two hours.
#[derive(Default)]
pub struct Incidents {
    /// The config's `alerts.scope`, which is a part of every key.
    scope: String,
    by_id: BTreeMap<Name, Incident>,
    /// The number of firing alerts of each open incident, by its id.
    firing_counts: BTreeMap<Name, usize>,
    /// The deduplication keys of the open incidents.
    open_keys: BTreeSet<String>,
    /// The latest state of each firing alert, by the alert's key.
    firing: BTreeMap<String, Alert>,
    recent_places: RecentPlaces,
    /// How many searches for further places were made. It tells whose turn is next.
    searches: usize,
    opened_total: u64,
    /// The ids of the incidents that have changed since the last `save`.
    changed: BTreeSet<Name>,
    /// The incidents that the next `save` moves to the ledger's history.
    retired: Vec<Incident>,
}

/// Where a change of an alert was put, and what it means there.
pub struct Placement {
    pub incident: Name,
    pub significance: Significance,
    /// The incident that the alert belonged to before, if it has turned out to be another problem.
    pub moved_from: Option<Name>,
}

/// What a change of an alert means for its incident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Significance {
    Opens,
    /// It raises the incident's severity, or a cause that was marked as resolved has returned.
    Escalates,
    Updates,
    /// It was the incident's last firing alert.
    Resolves,
}

impl Placement {
    /// Whether a receiver that gets every alert is paged for it.
    pub fn is_page(&self) -> bool {
        matches!(self.significance, Significance::Opens | Significance::Escalates)
    }
}

impl Incidents {
    /// Loads what `save` stored. `firing` are the alerts that fire, and `rename` reverses the one given to `save`.
    pub fn load(ledger: &Reader, firing: &[Alert], rename: impl Fn(&Name) -> Name) -> Result<Self, LedgerError> {
        let opened_total = ledger.record(Record::Setting, OPENED_TOTAL)?.unwrap_or_default();
        let mut incidents = Self { opened_total, ..Self::default() };
        for mut incident in ledger.records::<Incident>(Record::Incident)? {
            incident.rename_sources(&rename);
            if incident.is_open() {
                incidents.open_keys.insert(incident.key.clone());
            }
            incidents.by_id.insert(incident.id.clone(), incident);
        }
        for alert in firing {
            if let Some(id) = alert.incident.as_ref().filter(|id| incidents.by_id.contains_key(*id)) {
                *incidents.firing_counts.entry(id.clone()).or_default() += 1;
                incidents.firing.insert(alert.key(), alert.clone());
            }
        }
        Ok(incidents)
    }

    /// Stores the incidents that have changed. `rename` gives the name under which to store a source.
    pub fn save(&mut self, writes: &mut Writes, rename: impl Fn(&Name) -> Name) {
        for id in std::mem::take(&mut self.changed) {
            if let Some(mut incident) = self.by_id.get(&id).cloned() {
                incident.rename_sources(&rename);
                writes.put(Record::Incident, &id, &incident);
                writes.put(Record::Setting, OPENED_TOTAL, &self.opened_total);
            }
        }
        for mut incident in self.retired.drain(..) {
            incident.rename_sources(&rename);
            writes.delete(Record::Incident, &incident.id);
            writes.history(History::Incident, &incident.id, incident.resolved_at.unwrap_or_default(), &incident);
        }
    }

    /// Sets the scope for the keys of later incidents. Open ones keep their keys.
    pub fn set_scope(&mut self, scope: &str) {
        self.scope = scope.into();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Incident> {
        self.by_id.values()
    }

    pub fn get(&self, id: &str) -> Option<&Incident> {
        self.by_id.get(id)
    }

    /// The number of incidents that have ever opened.
    pub fn opened_total(&self) -> u64 {
        self.opened_total
    }

    /// Puts an alert that has fired, been updated or resolved into its incident, and sets `alert.incident`.
    pub fn group(&mut self, alert: &mut Alert) -> Placement {
        let previous = self.firing.remove(&alert.key());
        let former = previous.as_ref().and_then(|previous| previous.incident.clone());
        let stays = previous.as_ref().is_some_and(|previous| self.stays(previous, alert));
        let existing = if stays { former.clone() } else { self.find_related(alert) };
        let is_new = existing.is_none();
        let id = existing.unwrap_or_else(|| self.open(alert));
        alert.incident = Some(id.clone());
        let has_moved = former.as_ref().is_some_and(|former| *former != id);
        if has_moved && let Some(previous) = &previous {
            self.leave(previous, alert);
        }

        let incident = self.by_id.get_mut(&id).expect("it was found or opened above");
        let returned_before = previous.as_ref().and_then(|previous| previous.returned_at);
        let escalates = alert.severity > incident.severity || alert.returned_at > returned_before;
        if has_moved || previous.is_none() {
            incident.end_team_acknowledgement(alert);
            incident.add_alert(alert);
            *self.firing_counts.entry(id.clone()).or_default() += 1;
        }
        incident.update_alert(alert);
        self.changed.insert(id.clone());
        let significance = if alert.state == AlertState::Resolved {
            self.stop_firing(&id, alert.at)
        } else if is_new {
            Significance::Opens
        } else if escalates {
            // Whoever acknowledged it did not know of this.
            incident.acknowledged = None;
            Significance::Escalates
        } else {
            Significance::Updates
        };
        if alert.state != AlertState::Resolved {
            self.firing.insert(alert.key(), alert.clone());
        }
        Placement { incident: id, significance, moved_from: if has_moved { former } else { None } }
    }

    /// Notes a death, so that an incident with its root error can include it.
    pub fn on_death(&mut self, source: &Name, death: &Death, at: Time) {
        self.recent_places.on_death(source, death, at);
    }

    /// Brings the open incidents up to date, and forgets old ones. Call it regularly. `current` holds the firing alerts
    /// with their latest evidence.
    pub fn poll(&mut self, current: &[Alert], now: Time) {
        for latest in current {
            self.refresh(latest);
        }
        let open_ids: Vec<&Name> = self.firing_counts.keys().collect();
        for _ in 0..SEARCHES_PER_POLL.min(open_ids.len()) {
            self.searches += 1;
            let id = open_ids[self.searches % open_ids.len()];
            if self.by_id.get_mut(id).is_some_and(|incident| self.recent_places.add_to(incident)) {
                self.changed.insert(id.clone());
            }
        }
        self.recent_places.forget_old(now);
        self.retire_old(now);
    }

    /// Forgets the incidents that resolved long ago. Use it in place of `poll` and `save` where nothing is stored.
    pub fn discard_old(&mut self, now: Time) {
        self.retire_old(now);
        self.retired.clear();
        self.changed.clear();
    }

    /// Records who is dealing with an open incident. Returns false if it is not open.
    pub fn acknowledge(&mut self, id: &str, acknowledgement: Acknowledgement) -> bool {
        let Some(incident) = self.by_id.get_mut(id).filter(|incident| incident.is_open()) else { return false };
        incident.acknowledged = Some(acknowledgement);
        self.changed.insert(incident.id.clone());
        true
    }

    /// Keeps the counts of a resolved incident, so that they outlast the rows of its dead letters.
    pub fn keep_impact(&mut self, id: &str, impact: Impact) {
        if let Some(incident) = self.by_id.get_mut(id) {
            incident.impact_at_end = Some(impact);
            self.changed.insert(incident.id.clone());
        }
    }

    /// Follows a source to its new name. Its incidents keep their ids and keys.
    pub fn rename_source(&mut self, old: &Name, new: &Name) {
        let rename = |name: &Name| if name == old { new.clone() } else { name.clone() };
        for incident in self.by_id.values_mut() {
            incident.rename_sources(rename);
        }
        for mut alert in std::mem::take(&mut self.firing).into_values() {
            alert.source = rename(&alert.source);
            self.firing.insert(alert.key(), alert);
        }
        self.recent_places.forget_source(old);
    }

    /// Whether an alert that has changed from `previous` to `alert` still belongs to its incident.
    fn stays(&self, previous: &Alert, alert: &Alert) -> bool {
        let Some(incident) = previous.incident.as_ref().and_then(|id| self.by_id.get(id)) else { return false };
        if alert.state == AlertState::Resolved || is_related(incident, alert) {
            return true;
        }
        if has_other_root(previous, alert) {
            return alert.version.is_some() && alert.blamed() == previous.blamed();
        }
        // If it joined only because of a deploy that is no longer blamed, it is a problem of its own.
        let opened_it = incident.alerts.first().is_some_and(|first| first.id == alert.id);
        opened_it || previous.version.is_none() || alert.blamed() == previous.blamed()
    }

    /// The id of the oldest open incident that an alert can join.
    fn find_related(&self, alert: &Alert) -> Option<Name> {
        if alert.root.is_none() && alert.version.is_none() {
            return None;
        }
        let can_join = |incident: &&Incident| {
            incident.is_open() && onset(alert) - incident.last_fired_at <= JOIN_WINDOW && is_related(incident, alert)
        };
        self.iter().filter(can_join).min_by_key(|incident| incident.opened_at).map(|incident| incident.id.clone())
    }

    fn open(&mut self, first: &Alert) -> Name {
        let key = identity::new_key(&self.scope, first, |key| self.open_keys.contains(key));
        let id = identity::new_id(&key, first, |id| self.by_id.contains_key(id));
        self.open_keys.insert(key.clone());
        self.by_id.insert(id.clone(), Incident::new(id.clone(), key, first));
        self.opened_total += 1;
        id
    }

    /// Takes an alert out of the incident that it had as `previous`.
    fn leave(&mut self, previous: &Alert, alert: &Alert) {
        let Some(incident) = previous.incident.as_ref().and_then(|id| self.by_id.get_mut(id)) else { return };
        if has_other_root(previous, alert) {
            incident.end_alert(alert);
        } else {
            incident.remove_alert(previous);
        }
        let id = incident.id.clone();
        self.stop_firing(&id, alert.at);
        self.changed.insert(id);
    }

    /// Counts one firing alert less, and resolves the incident if that was its last.
    fn stop_firing(&mut self, id: &Name, at: Time) -> Significance {
        if let Some(count) = self.firing_counts.get_mut(id).filter(|count| **count > 1) {
            *count -= 1;
            return Significance::Updates;
        }
        self.firing_counts.remove(id);
        if let Some(incident) = self.by_id.get_mut(id) {
            self.recent_places.add_to(incident);
            incident.resolved_at = Some(at);
            self.open_keys.remove(&incident.key);
        }
        Significance::Resolves
    }

    /// Takes in what changes about a firing alert without an update: its figures, and the causes that it covers.
    fn refresh(&mut self, latest: &Alert) {
        let Some(alert) = self.firing.get_mut(&latest.key()) else { return };
        let has_new_causes = alert.causes != latest.causes;
        if !has_new_causes && alert.evidence == latest.evidence {
            return;
        }
        alert.take_figures_of(latest);
        if let Some(incident) = alert.incident.as_ref().and_then(|id| self.by_id.get_mut(id)) {
            incident.update_alert(alert);
            // New figures alone are not worth a write, because the detector has them again after a restart.
            if has_new_causes {
                self.changed.insert(incident.id.clone());
            }
        }
    }

    /// Takes the incidents that resolved long ago out of memory.
    fn retire_old(&mut self, now: Time) {
        let is_old = |incident: &Incident| incident.resolved_at.is_some_and(|at| now - at > RESOLVED_KEPT);
        self.retired.extend(self.by_id.extract_if(.., |_, incident| is_old(incident)).map(|(_, incident)| incident));
    }
}

/// Whether an alert shares its root error or its deploy with another alert of the incident.
fn is_related(incident: &Incident, alert: &Alert) -> bool {
    alert.root.as_ref().is_some_and(|root| incident.has_root(root, Some(&alert.id))) || incident.blames_deploy_of(alert)
}

/// Whether an alert is now about a different error.
fn has_other_root(previous: &Alert, alert: &Alert) -> bool {
    let roots: Option<(&Root, &Root)> = previous.root.as_ref().zip(alert.root.as_ref());
    roots.is_some_and(|(before, now)| !before.matches(now))
}

impl Alert {
    /// Copies what the detector changes about a firing alert without sending an update.
    pub fn take_figures_of(&mut self, latest: &Alert) {
        self.summary = latest.summary.clone();
        self.evidence = latest.evidence.clone();
        self.causes = latest.causes.clone();
    }
}
