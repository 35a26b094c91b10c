//! The set of all recoveries. It matches incidents with policies, and saves each change to the ledger.

use std::collections::BTreeMap;

use super::healing::IncidentProgress;
use super::incident_recovery::{Recovery, covers};
use super::notices::{self, RecoveryNews, RecoveryResult};
use super::queue::{QueueRecovery, QueueRecoveryState, ReplayControl};
use crate::incidents::{Incident, IncidentPlace};
use crate::ledger::{LedgerError, Reader, Record, Writes};
use crate::model::{Event, Name, Span, Time};
use crate::replay::ReplayPolicy;

/// The most queues that policies replay at the same time. More would be faster, but press on what has just recovered.
const MAX_REPLAYING: usize = 10;
/// The most recoveries. Each event is shown to all of them, so more would slow down the engine.
const MAX_RECOVERIES: usize = 100;
/// How long a recovery that gave up waits for a person. Until then, a pager shows it as a problem.
const KEPT_AFTER_GIVING_UP: Span = Span::from_days(1);
/// How long after its replay has stopped a policy's failed samples may still be reported as dead letters.
const SAMPLE_DEATHS_WITHIN: Span = Span::from_secs(30);

/// Every recovery that is at work, or whose incident may still change.
#[derive(Default)]
pub struct Recoveries {
    /// Oldest first.
    recoveries: Vec<Recovery>,
    /// The JSON that the ledger holds for each recovery, by key.
    stored: BTreeMap<String, serde_json::Value>,
    counts: BTreeMap<Name, PolicyCounts>,
}

/// What one policy has done since dlqd started.
#[derive(Clone, Copy, Debug, Default)]
pub struct PolicyCounts {
    /// The dead letters that succeeded when the policy replayed them.
    pub succeeded: u64,
    /// The number of recoveries with each result, in the order of `RecoveryResult::ALL`.
    pub results: [u64; RecoveryResult::ALL.len()],
}

impl Recoveries {
    pub fn load(ledger: &Reader) -> Result<Self, LedgerError> {
        let mut recoveries: Vec<Recovery> = ledger.records(Record::Recovery)?;
        recoveries.sort_by_key(|recovery| recovery.created_at);
        let stored = recoveries.iter().map(|recovery| (recovery.key(), serde_json::Value::Null)).collect();
        Ok(Self { recoveries, stored, counts: BTreeMap::new() })
    }

    /// Shows an event to each recovery, which looks for signs that live jobs succeed.
    pub fn handle(&mut self, event: &Event) {
        for recovery in &mut self.recoveries {
            recovery.handle(event);
        }
    }

    /// Brings the recoveries up to date with the incidents. Call it before each `poll`.
    ///
    /// Only an open incident starts a recovery. So a policy that is added later leaves past incidents alone.
    pub fn follow_incidents<'a>(
        &mut self,
        incidents: impl Iterator<Item = &'a Incident>,
        policies: &BTreeMap<Name, ReplayPolicy>,
        now: Time,
    ) {
        for recovery in &mut self.recoveries {
            recovery.reset_incidents();
        }
        if policies.is_empty() {
            return;
        }
        for incident in incidents {
            let mut by_policy: BTreeMap<&Name, Vec<&IncidentPlace>> =
                policies.keys().map(|name| (name, Vec::new())).collect();
            for place in &incident.places {
                // Where policies overlap, the first by name has the place.
                if let Some((name, _)) = policies.iter().find(|(_, policy)| covers(policy, place)) {
                    by_policy.entry(name).or_default().push(place);
                }
            }
            for (policy, places) in by_policy {
                self.follow_incident(incident, policy, places, now);
            }
        }
    }

    /// Follows the replays, starts those that are due, and returns what there is to report.
    pub fn poll(
        &mut self,
        policies: &BTreeMap<Name, ReplayPolicy>,
        control: &mut impl ReplayControl,
        now: Time,
    ) -> Vec<RecoveryNews> {
        for recovery in &mut self.recoveries {
            if let Some(policy) = policies.get(&recovery.policy) {
                recovery.follow_runs(policy, control, now);
                continue;
            }
            // The policy has left the config, so nobody vouches for these jobs any more.
            for queue in recovery.queues.drain(..) {
                queue.cancel_run(&recovery.policy, control);
            }
        }
        let replaying = self.recoveries.iter().map(|it| it.count_queues(QueueRecoveryState::Replaying)).sum();
        let mut room = MAX_REPLAYING.saturating_sub(replaying);
        let mut news = Vec::new();
        for recovery in &mut self.recoveries {
            room -= recovery.start_attempts(room, control, now);
            let counts = self.counts.entry(recovery.policy.clone()).or_default();
            let succeeded = recovery.queues.iter().map(QueueRecovery::succeeded).sum::<u64>();
            counts.succeeded += succeeded.saturating_sub(recovery.reported.succeeded);
            recovery.reported.succeeded = succeeded;
            if let Some(report) = notices::next_report(recovery, control.runs(), now) {
                if let Some(result) = report.result {
                    counts.results[result as usize] += 1;
                }
                news.push(report);
            }
        }
        for recovery in self.recoveries.extract_if(.., |recovery| can_be_forgotten(recovery, now)) {
            news.extend(notices::on_forgotten(&recovery, now));
        }
        news
    }

    /// Adds the recoveries that have changed to the next commit.
    pub fn save(&mut self, writes: &mut Writes) {
        let mut before = std::mem::take(&mut self.stored);
        for recovery in &self.recoveries {
            let key = recovery.key();
            let json = serde_json::to_value(recovery).expect("plain data always encodes");
            if before.remove(&key).as_ref() != Some(&json) {
                writes.put(Record::Recovery, &key, &json);
            }
            self.stored.insert(key, json);
        }
        for key in before.keys() {
            writes.delete(Record::Recovery, key);
        }
    }

    /// Follows a source to its new name in the config.
    pub fn rename_source(&mut self, old: &Name, new: &Name) {
        let queues = self.recoveries.iter_mut().flat_map(|recovery| &mut recovery.queues);
        for queue in queues.filter(|queue| queue.source == *old) {
            queue.source = new.clone();
            let renamed = |place: &IncidentPlace| IncidentPlace { source: new.clone(), ..place.clone() };
            queue.places = queue.places.iter().map(renamed).collect();
        }
    }

    pub fn counts(&self, policy: &Name) -> PolicyCounts {
        self.counts.get(policy).copied().unwrap_or_default()
    }

    /// How many queues of a policy's recoveries are in a state.
    pub fn count_queues(&self, policy: &Name, state: QueueRecoveryState) -> usize {
        self.recoveries.iter().filter(|it| it.policy == *policy).map(|it| it.count_queues(state)).sum()
    }

    fn follow_incident(&mut self, incident: &Incident, policy: &Name, mut places: Vec<&IncidentPlace>, now: Time) {
        let existing = self.recoveries.iter().position(|it| it.incident == incident.id && it.policy == *policy);
        if existing.is_none() {
            if !incident.is_open() || places.is_empty() || !self.make_room(incident) {
                return;
            }
            self.recoveries.push(Recovery::new(policy.clone(), incident, now));
        }
        let index = existing.unwrap_or(self.recoveries.len() - 1);
        let (older, own) = self.recoveries.split_at_mut(index);
        let own = &mut own[0];
        places.retain(|place| own.places().any(|known| known == *place) || !leave_to_older(older, place, incident));
        own.follow_incident(incident, places, now);
    }

    /// Returns whether one more recovery fits. The oldest that has ended well gives way.
    fn make_room(&mut self, incident: &Incident) -> bool {
        if self.recoveries.len() < MAX_RECOVERIES {
            return true;
        }
        let is_spare = |it: &Recovery| it.has_ended() && !it.is_incident_open() && !it.reported.is_paging;
        let Some(index) = self.recoveries.iter().position(is_spare) else {
            tracing::debug!("no policy can follow the incident {}: {MAX_RECOVERIES} are at work", incident.id);
            return false;
        };
        self.recoveries.remove(index);
        true
    }
}

/// Whether a place of a new incident is left to the recovery of an earlier one.
///
/// A sample that fails makes new dead letters, and those can open an incident. If that incident got attempts of its
/// own, a policy would keep itself busy against a bug that nobody has fixed.
fn leave_to_older(older: &mut [Recovery], place: &IncidentPlace, incident: &Incident) -> bool {
    for recovery in older {
        let Some(queue) = recovery.queues.iter().find(|queue| queue.places.contains(place)) else { continue };
        if !queue.state.has_ended() {
            let progress = IncidentProgress::of(incident);
            recovery.later_alerts = Some(recovery.later_alerts.map_or(progress, |known| known.min(progress)));
            return true;
        }
        // Once it has ended, it keeps the place for as long as no dead letter has come after its own replays.
        let last_own_death = queue.attempt_ended_at + SAMPLE_DEATHS_WITHIN;
        if queue.state != QueueRecoveryState::Done && queue.last_death_at <= last_own_death {
            return true;
        }
    }
    false
}

/// A recovery is kept for as long as its incident is listed, because that may still open again or gain a place.
fn can_be_forgotten(recovery: &Recovery, now: Time) -> bool {
    let waits_for_person = recovery.reported.is_paging
        && !recovery.queues.is_empty()
        && recovery.reported.result_at.is_none_or(|at| now - at < KEPT_AFTER_GIVING_UP);
    recovery.has_ended() && !recovery.is_incident_listed && !waits_for_person
}
