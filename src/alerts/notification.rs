//! A notification: one message for one receiver. It is stored in the ledger until that receiver accepts it.

use serde::{Deserialize, Serialize};

use super::Notice;
use crate::incidents::{remaining_sentence, title_of};
use crate::letters::StatusCounts;
use crate::model::{Alert, AlertState, Name, Severity};
use crate::throttle::{Change, Transition};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notification {
    /// Its place in the order of all notifications.
    pub number: u64,
    /// A unique id that stays the same on each attempt, so that a receiver can drop duplicates.
    pub id: String,
    pub receiver: Name,
    /// The alert, incident or throttle that it is about. Notifications with the same subject are delivered in order.
    pub subject: String,
    pub message: Message,
}

/// What a notification says.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Alert(Box<AlertData>),
    Incident(Box<IncidentData>),
    Notice(Box<Notice>),
    Throttle(Change),
}

/// An alert, with what the config and the throttles add to it. A webhook receives this as `data`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlertData {
    #[serde(flatten)]
    pub alert: Alert,
    /// Whether it only repeats what the receiver already knows.
    pub reminder: bool,
    pub owner: Option<String>,
    pub runbook: Option<String>,
    /// The share of the job type that producers are told to let through, if it is throttled.
    pub admit: Option<f64>,
    /// The deduplication key of its incident. An alert that fired before dlqd had incidents has none.
    #[serde(default)]
    pub incident_key: Option<String>,
    /// What is left of its incident's dead letters. Only a resolution has it.
    #[serde(default)]
    pub remaining: Option<Remaining>,
}

/// An incident as one receiver sees it: with only the alerts that pass its filters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IncidentData {
    pub incident: Option<Name>,
    /// The deduplication key.
    pub key: String,
    pub change: IncidentChange,
    pub title: String,
    pub severity: Severity,
    /// Some of the alerts. Those that fire come first, and among those the most severe and then the newest.
    pub alerts: Vec<AlertData>,
    /// The number of the alerts, including those that are not listed.
    pub alert_count: usize,
    /// Who has acknowledged it, if that is the change.
    pub acknowledged_by: Option<String>,
    /// Only a resolution has it.
    pub remaining: Option<Remaining>,
}

/// What a receiver is told about an incident. The most urgent comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncidentChange {
    Opened,
    /// Its severity has risen, or a cause that was marked as resolved has returned.
    Escalated,
    Updated,
    Acknowledged,
    Reminder,
    Resolved,
}

/// What is left of an incident when a receiver is told of a resolution.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remaining {
    /// How many of the incident's dead letters have each status. It is `None` if dlqd cannot tell.
    pub dead_letters: Option<StatusCounts>,
    /// The page on which a person can plan a replay of all that are still dead.
    pub plan_link: String,
    /// Whether other alerts of the incident still fire.
    pub incident_is_open: bool,
}

impl Remaining {
    pub(super) fn sentence(&self) -> String {
        let count = remaining_sentence(self.dead_letters.unwrap_or_default());
        if self.incident_is_open { format!("The incident goes on elsewhere. {count}") } else { count }
    }

    /// The link to a plan, unless there is nothing to replay.
    pub(super) fn link(&self) -> Option<String> {
        self.dead_letters.is_none_or(|counts| counts.dead + counts.unknown > 0).then(|| self.plan_link.clone())
    }
}

impl AlertData {
    /// An alert with nothing added.
    pub fn new(alert: Alert) -> Self {
        Self { alert, reminder: false, owner: None, runbook: None, admit: None, incident_key: None, remaining: None }
    }
}

impl IncidentData {
    /// Presents a single alert as an incident. This is for a test alert, and for one that has no `incident_key`.
    pub(super) fn of_alert(data: &AlertData) -> Self {
        let change = match data.alert.state {
            AlertState::Resolved => IncidentChange::Resolved,
            _ if data.reminder => IncidentChange::Reminder,
            AlertState::Firing => IncidentChange::Opened,
            AlertState::Updated => IncidentChange::Updated,
        };
        Self {
            incident: data.alert.incident.clone(),
            key: data.incident_key.clone().unwrap_or_else(|| super::receivers::key_of_alert(&data.alert)),
            change,
            title: title_of(&[&data.alert]),
            severity: data.alert.severity,
            alerts: vec![data.clone()],
            alert_count: 1,
            acknowledged_by: None,
            remaining: data.remaining.clone(),
        }
    }
}

impl Notification {
    /// A notification with a new id. The outbox gives it its number.
    pub fn new(receiver: Name, subject: String, message: Message) -> Self {
        Self { number: 0, id: format!("msg_{:032x}", fastrand::u128(..)), receiver, subject, message }
    }
}

impl Message {
    pub(super) fn as_alert(&self) -> Option<&AlertData> {
        if let Self::Alert(data) = self { Some(data) } else { None }
    }

    /// The alerts that it tells of.
    pub fn alerts_mut(&mut self) -> &mut [AlertData] {
        match self {
            Self::Alert(data) => std::slice::from_mut(data),
            Self::Incident(data) => &mut data.alerts,
            Self::Notice(_) | Self::Throttle(_) => &mut [],
        }
    }

    /// If it is a resolution: the id of its incident, and the field for what is left of that.
    pub fn resolution_mut(&mut self) -> Option<(&Name, &mut Option<Remaining>)> {
        match self {
            Self::Alert(data) if data.alert.state == AlertState::Resolved => {
                Some((data.alert.incident.as_ref()?, &mut data.remaining))
            }
            Self::Incident(data) if data.change == IncidentChange::Resolved => {
                Some((data.incident.as_ref()?, &mut data.remaining))
            }
            _ => None,
        }
    }

    /// Whether it only repeats what the receiver already knows.
    pub(super) fn is_reminder(&self) -> bool {
        match self {
            Self::Alert(data) => data.reminder,
            Self::Incident(data) => data.change == IncidentChange::Reminder,
            Self::Notice(_) | Self::Throttle(_) => false,
        }
    }

    /// Whether a later message about the same subject makes this one unnecessary. That is true of updates and
    /// reminders. A start, an escalation of an incident and an end are always delivered.
    pub(super) fn is_replaceable(&self) -> bool {
        match self {
            Self::Alert(data) => data.reminder || data.alert.state == AlertState::Updated,
            Self::Incident(data) => matches!(data.change, IncidentChange::Updated | IncidentChange::Reminder),
            Self::Notice(_) => false,
            Self::Throttle(change) => matches!(change.transition, Transition::Changed | Transition::Renewed),
        }
    }
}
