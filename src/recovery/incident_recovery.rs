//! One recovery: the work of one policy for one incident, over all the queues that both of them cover.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::healing::{Healing, IncidentProgress};
use super::queue::{QueueRecovery, QueueRecoveryState, ReplayControl};
use crate::incidents::{Incident, IncidentPlace};
use crate::model::{Death, Event, Fact, Name, PUSH, Severity, Span, Time, UNKNOWN};
use crate::replay::{PolicyOrigin, ReplayPolicy};

/// The longest time before an incident's start from which dead letters are replayed. An incident can also be about
/// all that a queue holds, and a policy must not send what has been lying there for weeks.
const LONGEST_LOOK_BACK: Span = Span::from_mins(1);

/// The ledger stores it as JSON after each change of state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Recovery {
    pub policy: Name,
    pub incident: Name,
    pub incident_title: String,
    pub incident_severity: Severity,
    /// False when the incident also has dead letters that this recovery is not for.
    pub covers_whole_incident: bool,
    pub created_at: Time,
    /// False once dlqd has dropped the incident from memory, some time after it resolved.
    #[serde(skip)]
    pub is_incident_listed: bool,
    pub queues: Vec<QueueRecovery>,
    /// The time from which dead letters belong to the incident.
    since: Time,
    alerts: IncidentProgress,
    /// The alerts of a later incident about the same dead letters. Failed replays can open one, and so can a relapse.
    #[serde(skip)]
    pub later_alerts: Option<IncidentProgress>,
    healing: Healing,
    pub reported: Reported,
}

/// What receivers and the incident's timeline have been told about a recovery.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Reported {
    pub start: bool,
    pub halt: bool,
    /// When the result was reported. It is `None` again if more work comes after that.
    pub result_at: Option<Time>,
    /// True while a pager has an alert that says that the policy gave up.
    pub is_paging: bool,
    /// The successes that the policy's counter already includes.
    pub succeeded: u64,
}

impl Recovery {
    pub fn new(policy: Name, incident: &Incident, now: Time) -> Self {
        Self {
            policy,
            incident: incident.id.clone(),
            incident_title: String::new(),
            incident_severity: incident.severity,
            covers_whole_incident: false,
            created_at: now,
            is_incident_listed: true,
            queues: Vec::new(),
            since: now,
            alerts: IncidentProgress::Firing,
            later_alerts: None,
            healing: Healing::new(now),
            reported: Reported::default(),
        }
    }

    /// The key under which it is stored. An incident's id has no space.
    pub fn key(&self) -> String {
        format!("{} {}", self.incident, self.policy)
    }

    pub fn places(&self) -> impl Iterator<Item = &IncidentPlace> {
        self.queues.iter().flat_map(|queue| &queue.places)
    }

    pub fn count_queues(&self, state: QueueRecoveryState) -> usize {
        self.queues.iter().filter(|queue| queue.state == state).count()
    }

    pub fn has_ended(&self) -> bool {
        self.queues.iter().all(|queue| queue.state.has_ended())
    }

    pub fn is_incident_open(&self) -> bool {
        self.alerts != IncidentProgress::Resolved
    }

    /// Takes in the incident's latest state. `places` are those of its places that this recovery is for.
    pub fn follow_incident(&mut self, incident: &Incident, places: Vec<&IncidentPlace>, now: Time) {
        self.is_incident_listed = true;
        self.incident_title.clone_from(&incident.title);
        self.since = incident.period().0.max(incident.began_at - LONGEST_LOOK_BACK);
        self.incident_severity = incident.severity;
        self.covers_whole_incident = incident.has_all_places && places.len() == incident.places.len();
        self.alerts = IncidentProgress::of(incident);
        let mut by_queue: BTreeMap<(Name, Name), BTreeSet<IncidentPlace>> = BTreeMap::new();
        for place in places {
            by_queue.entry((place.source.clone(), place.queue.clone())).or_default().insert(place.clone());
        }
        for queue in &mut self.queues {
            let places = by_queue.remove(&(queue.source.clone(), queue.queue.clone())).unwrap_or_default();
            queue.has_unplanned_deaths |= !places.is_subset(&queue.places);
            queue.places = places;
        }
        for ((source, queue), places) in by_queue {
            self.queues.push(QueueRecovery::new(source, queue, places, now));
        }
    }

    /// Forgets what the incidents said before. One that does not speak again has resolved some time ago.
    pub fn reset_incidents(&mut self) {
        self.is_incident_listed = false;
        self.later_alerts = None;
        self.alerts = IncidentProgress::Resolved;
    }

    pub fn handle(&mut self, event: &Event) {
        match &event.fact {
            Fact::DeadLetter(death) if !death.backlog => self.on_death(&event.source, death, event.seen_at),
            Fact::Throughput { queue, job_type, count } if !self.has_ended() => {
                let is_of_place = |place: &IncidentPlace| {
                    (place.source == event.source || event.source == PUSH)
                        && place.origin.as_ref().unwrap_or(&place.queue) == queue
                        && (job_type.is_none() || place.job_type == *job_type)
                };
                if self.places().any(is_of_place) {
                    self.healing.on_jobs(*count);
                }
            }
            // A source that comes back may first report dead letters that dlqd has not seen yet.
            Fact::SourceStatus { .. } if self.queues.iter().any(|queue| queue.source == event.source) => {
                self.healing.restart(event.seen_at);
            }
            _ => {}
        }
    }

    /// Follows each queue's replay. A queue that the incident or the policy no longer covers is dropped.
    pub fn follow_runs(&mut self, policy: &ReplayPolicy, control: &mut impl ReplayControl, now: Time) {
        for queue in &mut self.queues {
            queue.places.retain(|place| covers(policy, place));
            if queue.places.is_empty() {
                queue.cancel_run(&self.policy, control);
            } else {
                queue.follow_run(&self.policy, policy, control, now);
            }
        }
        self.queues.retain(|queue| !queue.places.is_empty());
    }

    /// Starts the attempts that are due, but no more than `room`. Returns how many it started.
    pub fn start_attempts(&mut self, room: usize, control: &mut impl ReplayControl, now: Time) -> usize {
        let alerts = self.later_alerts.map_or(self.alerts, |later| later.min(self.alerts));
        if !self.healing.is_healed(alerts, now) {
            return 0;
        }
        let mut started = 0;
        for queue in &mut self.queues {
            // An alert that still fires may be right, so it costs a queue no more than one attempt.
            let may_try = alerts == IncidentProgress::Resolved || queue.failed_attempts == 0;
            let is_due = queue.state == QueueRecoveryState::Waiting && now >= queue.not_before;
            if is_due && may_try && started < room && control.is_source_up(&queue.source) {
                let origin = PolicyOrigin { name: self.policy.clone(), incident: Some(self.incident.to_string()) };
                queue.start_attempt(origin, self.since, control, now);
                started += usize::from(queue.state == QueueRecoveryState::Replaying);
            }
        }
        started
    }

    fn on_death(&mut self, source: &Name, death: &Death, now: Time) {
        let is_incident_open = self.is_incident_open();
        let Some(queue) = self.queues.iter_mut().find(|it| it.queue == death.queue && it.source == *source) else {
            return;
        };
        let of_job_type = || queue.places.iter().filter(|place| place.job_type.as_ref() == Some(&death.job_type));
        if of_job_type().any(|place| place.cause.as_ref() == Some(&death.cause.id)) {
            queue.last_death_at = now;
            queue.has_unplanned_deaths |= is_incident_open;
            self.healing.restart(now);
        } else if of_job_type().next().is_some() {
            self.healing.on_other_deaths(death.count);
        }
    }
}

/// Whether a policy is for the dead letters of a place. It is never for a place that means "every cause".
pub(super) fn covers(policy: &ReplayPolicy, place: &IncidentPlace) -> bool {
    let Some(job_type) = &place.job_type else { return false };
    // A job type that is not known could be any, so it takes a policy for all of them.
    let is_for_job_type = policy.job_type.admits(if *job_type == UNKNOWN { "" } else { job_type });
    place.cause.is_some()
        && place.source != PUSH
        && policy.source.admits(&place.source)
        && is_for_job_type
        && std::iter::once(&place.queue).chain(&place.origin).any(|queue| policy.queue.matches(queue))
}
