//! An incident: the alerts that share a root error or a deploy, and the dead letters that belong to them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Impact;
use crate::letters::Selection;
use crate::model::spelling::counted;
use crate::model::{
    Alert, AlertState, CauseId, Name, QueuePattern, QueuePatterns, Root, Rule, Severity, Span, Time, without_retrying,
};
use crate::throttle::Lease;

/// The most alerts that an incident lists. Further ones still belong to it. More make each stored change larger.
const MAX_LISTED_ALERTS: usize = 200;
/// The most places of an incident. Each is a condition in the query for its dead letters.
const MAX_PLACES: usize = 1000;
/// How long before an incident's estimated start its dead letters may have died. A longer time finds more of a slow
/// start, but also takes in more of the usual failures.
const START_TOLERANCE: Span = Span::from_secs(10);

/// One problem, from its first alert until its last alert has resolved.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Incident {
    /// The id that each of its alerts carries as `incident`.
    pub id: Name,
    /// PagerDuty's `dedup_key`, and Alertmanager's label `incident_key`. A later incident with the same root reuses it.
    pub key: String,
    pub title: String,
    /// The highest severity that any of its alerts has had.
    pub severity: Severity,
    /// When the problem began.
    pub began_at: Time,
    /// When its first alert fired.
    pub opened_at: Time,
    /// When its latest alert fired.
    pub last_fired_at: Time,
    /// Null while it is open.
    pub resolved_at: Option<Time>,
    pub acknowledged: Option<Acknowledgement>,
    /// The latest state of its first 200 alerts, in the order in which they fired.
    pub alerts: Vec<Alert>,
    /// The number of its alerts, including those that are not listed.
    pub alert_count: usize,
    /// Where its dead letters are. This includes job types that had the same root error too rarely to alert.
    pub places: BTreeSet<IncidentPlace>,
    /// False if it has more than 1,000 places, so that some of its dead letters are left out.
    pub has_all_places: bool,
    /// Its dead letters, as they were counted shortly after it resolved.
    #[serde(default)]
    pub impact_at_end: Option<Impact>,
}

/// Where an incident is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum IncidentStatus {
    Open,
    /// It is still open, and someone is dealing with it.
    Acknowledged,
    Resolved,
}

impl IncidentStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Acknowledged => "acknowledged",
            Self::Resolved => "resolved",
        }
    }
}

/// The record of who is dealing with an incident.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Acknowledgement {
    pub at: Time,
    pub by: String,
    /// Whether their grant covers only some queues. The acknowledgement then ends when another queue alerts.
    pub is_by_team: bool,
}

/// A set of dead letters in one queue.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
pub struct IncidentPlace {
    pub source: Name,
    pub queue: Name,
    /// The queue that producers write to, where that is another.
    pub origin: Option<Name>,
    /// Null means every job type.
    pub job_type: Option<Name>,
    /// Null means every cause.
    pub cause: Option<CauseId>,
}

impl Incident {
    /// An incident that `first` opens. The alert still has to be added.
    pub(super) fn new(id: Name, key: String, first: &Alert) -> Self {
        Self {
            id,
            key,
            title: String::new(),
            severity: first.severity,
            began_at: onset(first),
            opened_at: first.at,
            last_fired_at: first.at,
            resolved_at: None,
            acknowledged: None,
            alerts: Vec::new(),
            alert_count: 0,
            places: BTreeSet::new(),
            has_all_places: true,
            impact_at_end: None,
        }
    }

    pub fn is_open(&self) -> bool {
        self.resolved_at.is_none()
    }

    /// The first and the last time at which its dead letters died. There is no last time while it is open.
    pub fn period(&self) -> (Time, Option<Time>) {
        // An alert on a queue's contents is about all of them, however old they are.
        let is_about_contents = |alert: &Alert| matches!(alert.rule, Rule::Depth | Rule::OldestAge | Rule::Expiring);
        let since =
            if self.alerts.iter().any(is_about_contents) { Time::EPOCH } else { self.began_at - START_TOLERANCE };
        (since, self.resolved_at)
    }

    pub fn status(&self) -> IncidentStatus {
        match (&self.resolved_at, &self.acknowledged) {
            (Some(_), _) => IncidentStatus::Resolved,
            (None, Some(_)) => IncidentStatus::Acknowledged,
            (None, None) => IncidentStatus::Open,
        }
    }

    /// The first part of its title, which says where its alerts fire.
    pub fn headline(&self) -> String {
        if self.alerts.is_empty() {
            return self.title.clone();
        }
        headline_of(&self.alerts.iter().collect::<Vec<_>>())
    }

    /// The selection of its dead letters.
    pub fn selection(&self) -> Selection {
        Selection { incident: Some(self.id.to_string()), ..Selection::default() }
    }

    /// Its places, without their causes.
    pub fn jobs(&self) -> Vec<IncidentPlace> {
        let mut jobs: Vec<_> = self.places.iter().map(|place| IncidentPlace { cause: None, ..place.clone() }).collect();
        jobs.dedup();
        jobs
    }

    /// Whether a throttle applies to any of its jobs.
    pub fn is_slowed_by(&self, lease: &Lease) -> bool {
        self.places.iter().any(|place| {
            place.source == lease.source
                && *place.origin.as_ref().unwrap_or(&place.queue) == lease.queue
                && (place.job_type.is_none() || lease.job_type.is_none() || place.job_type == lease.job_type)
        })
    }

    /// Every queue that it concerns.
    pub fn queues(&self) -> QueuePatterns {
        if !self.has_all_places {
            return QueuePatterns::all();
        }
        let of_places = self.places.iter().map(|place| QueuePattern::exactly(&place.source, &place.queue));
        of_places.chain(self.alerts.iter().map(Alert::queues)).collect()
    }

    /// Ends a team's acknowledgement if `joining` is the first alert of its queue. That may be another team's queue,
    /// whose reminders must not stop.
    pub(super) fn end_team_acknowledgement(&mut self, joining: &Alert) {
        let is_new_queue =
            !self.alerts.iter().any(|alert| alert.source == joining.source && alert.queue == joining.queue);
        self.acknowledged.take_if(|acknowledgement| acknowledgement.is_by_team && is_new_queue);
    }

    /// The part of it that is in `queues` and in the alerts that `select` lets through. `None` if there is no such part.
    pub fn part(mut self, queues: &QueuePatterns, select: impl Fn(Alert) -> Option<Alert>) -> Option<Self> {
        if queues.contains(&self.queues()) {
            return Some(self);
        }
        self.alerts = self.alerts.into_iter().filter_map(select).collect();
        self.places.retain(|place| queues.has_queue(&place.source, &place.queue));
        self.alert_count = self.alerts.len();
        self.severity = self.alerts.iter().map(|alert| alert.severity).max().unwrap_or(self.severity);
        self.impact_at_end = self.impact_at_end.map(|impact| impact.part(queues));
        if self.alerts.is_empty() {
            self.title = format!("Failures in {}, as part of a wider incident", self.places.first()?.queue);
        } else {
            self.update_title();
        }
        Some(self)
    }

    /// Changes the name of every source that it mentions.
    pub fn rename_sources(&mut self, rename: impl Fn(&Name) -> Name) {
        for alert in &mut self.alerts {
            alert.source = rename(&alert.source);
        }
        for group in self.impact_at_end.iter_mut().flat_map(|impact| &mut impact.groups) {
            group.source = rename(&group.source);
        }
        let places = std::mem::take(&mut self.places).into_iter();
        self.places = places.map(|place| IncidentPlace { source: rename(&place.source), ..place }).collect();
    }

    /// Whether an error has the root of one of its alerts, not counting the alert `except`.
    pub(super) fn has_root(&self, root: &Root, except: Option<&Name>) -> bool {
        let others = self.alerts.iter().filter(|alert| Some(&alert.id) != except);
        let mut roots = others.filter_map(|alert| alert.root.as_ref());
        // A lost connection that names no service matches every service. It must not tie two of them together.
        let mut dependencies = roots.clone().filter(|known| known.is_dependency()).peekable();
        let matches_dependencies = dependencies.peek().is_some() && dependencies.all(|known| known.matches(root));
        matches_dependencies || roots.any(|known| known == root)
    }

    /// Whether another of its alerts blames the same deploy as `alert`.
    pub(super) fn blames_deploy_of(&self, alert: &Alert) -> bool {
        // A version that was only seen on dead letters, such as "2", means something else in another queue.
        let is_same_deploy = |other: &Alert| {
            other.version == alert.version
                && other.service == alert.service
                && (alert.service.is_some() || other.queue == alert.queue)
        };
        alert.version.is_some() && self.alerts.iter().any(|other| other.id != alert.id && is_same_deploy(other))
    }

    pub(super) fn add_alert(&mut self, alert: &Alert) {
        self.alert_count += 1;
        self.last_fired_at = self.last_fired_at.max(alert.at);
        if self.alerts.len() < MAX_LISTED_ALERTS {
            self.alerts.push(alert.clone());
        }
    }

    /// Takes in the latest state of an alert that was added before.
    pub(super) fn update_alert(&mut self, alert: &Alert) {
        self.severity = self.severity.max(alert.severity);
        self.began_at = self.began_at.min(onset(alert));
        if let Some(listed) = self.alerts.iter_mut().find(|listed| listed.id == alert.id) {
            // Once the cause is known, the other dead letters of the job type no longer count.
            for place in places_of(listed).iter().filter(|place| place.cause.is_none()) {
                self.places.remove(place);
            }
            *listed = alert.clone();
            self.update_title();
        }
        for place in places_of(alert) {
            self.add_place(place);
        }
    }

    /// Removes an alert that has turned out to be another problem.
    pub(super) fn remove_alert(&mut self, alert: &Alert) {
        self.alert_count -= 1;
        self.alerts.retain(|listed| listed.id != alert.id);
        for place in places_of(alert) {
            self.places.remove(&place);
        }
        self.update_title();
    }

    /// Lists an alert as resolved, because it has a new root error and goes on in another incident.
    pub(super) fn end_alert(&mut self, alert: &Alert) {
        if let Some(listed) = self.alerts.iter_mut().find(|listed| listed.id == alert.id) {
            listed.state = AlertState::Resolved;
            listed.at = alert.at;
        }
    }

    /// Returns whether the place is new.
    pub(super) fn add_place(&mut self, place: IncidentPlace) -> bool {
        if self.places.len() >= MAX_PLACES && !self.places.contains(&place) {
            self.has_all_places = false;
            return false;
        }
        self.places.insert(place)
    }

    fn update_title(&mut self) {
        self.title = title_of(&self.alerts.iter().collect::<Vec<_>>());
    }
}

/// A line that says where some alerts of one incident fire, with which error, and after which deploy.
pub fn title_of(alerts: &[&Alert]) -> String {
    let blamed = alerts.iter().find_map(|alert| alert.blamed()).map(|deploy| format!("after {deploy}"));
    [Some(headline_of(alerts)), error_of(alerts), blamed].into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

fn headline_of(alerts: &[&Alert]) -> String {
    // The most severe alert may be a regression where the first is a spike.
    let Some(worst) = alerts.iter().rev().max_by_key(|alert| alert.severity) else { return String::new() };
    let queues: BTreeSet<_> = alerts.iter().map(|alert| (&alert.source, &alert.queue)).collect();
    let job_types: BTreeSet<_> = alerts.iter().map(|alert| (&alert.source, &alert.queue, &alert.job_type)).collect();
    match (job_types.len(), queues.len(), &worst.queue) {
        (1, ..) => worst.headline(),
        (job_types, 1, Some(queue)) => format!("Failures of {job_types} job types in {queue}"),
        (job_types, queues, _) => format!("Failures of {job_types} job types in {}", counted(queues as u64, "queue")),
    }
}

/// The error that the alerts share, or else the number of their errors.
fn error_of(alerts: &[&Alert]) -> Option<String> {
    let titles: BTreeSet<&String> = alerts.iter().filter_map(|alert| alert.cause_title.as_ref()).collect();
    let first_title = alerts.iter().find_map(|alert| alert.cause_title.clone())?;
    let roots: Vec<&Root> = alerts.iter().filter_map(|alert| alert.root.as_ref()).collect();
    if titles.len() == 1 {
        Some(first_title)
    } else if roots.iter().all(|root| root.matches(roots[0])) {
        let dependency = roots.iter().find_map(|root| root.title());
        Some(dependency.map_or(first_title, |name| format!("errors from {name}")))
    } else {
        Some(counted(titles.len() as u64, "cause"))
    }
}

/// When the problem behind an alert began.
pub(super) fn onset(alert: &Alert) -> Time {
    // An alert on a critical job type is updated for each new cause, and its evidence includes the earlier ones.
    if alert.rule == Rule::Critical && alert.state != AlertState::Firing {
        return alert.at;
    }
    alert.evidence.as_ref().map_or(alert.fired_at, |evidence| evidence.since.min(alert.fired_at))
}

fn places_of(alert: &Alert) -> Vec<IncidentPlace> {
    let Some(queue) = &alert.queue else { return Vec::new() };
    // Jobs that are being retried are not dead yet. Those that die do so in their own queue.
    let queue = Name::from(without_retrying(queue));
    let place = |cause: Option<&CauseId>| IncidentPlace {
        source: alert.source.clone(),
        queue: queue.clone(),
        origin: alert.origin.clone(),
        job_type: alert.job_type.clone(),
        cause: cause.cloned(),
    };
    // An alert on a critical job type covers each cause in turn, and those belong to different incidents.
    let causes =
        if alert.rule.is_inflow() && !alert.causes.is_empty() { &alert.causes } else { alert.cause.as_slice() };
    if causes.is_empty() { vec![place(None)] } else { causes.iter().map(|cause| place(Some(cause))).collect() }
}
