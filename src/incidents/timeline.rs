//! The entries of an incident's timeline. Each is written once and never changed, so it is a record for a post-mortem.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::{Alert, AlertState, QueuePatterns, Time};

/// One thing that happened during an incident.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TimelineEntry {
    pub at: Time,
    pub kind: EntryKind,
    pub text: String,
    /// The person who did it, if a person did.
    pub by: Option<String>,
    /// The id of the replay that it is about.
    pub replay: Option<String>,
    /// The queues that it tells of. The entry is shown to those who may read all of them.
    pub queues: QueuePatterns,
}

/// What an entry of a timeline is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    /// The incident began, was acknowledged or resolved.
    Incident,
    Alert,
    Deploy,
    Throttle,
    Replay,
    Note,
}

impl EntryKind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Incident => "Incident",
            Self::Alert => "Alert",
            Self::Deploy => "Deploy",
            Self::Throttle => "Throttle",
            Self::Replay => "Replay",
            Self::Note => "Note",
        }
    }
}

impl TimelineEntry {
    /// An entry that tells of no queue, and has no time yet. `Engine::add_to_timeline` gives it the present time.
    pub fn new(kind: EntryKind, text: impl Into<String>) -> Self {
        Self { at: Time::EPOCH, kind, text: text.into(), by: None, replay: None, queues: QueuePatterns::from_iter([]) }
    }

    pub fn about(self, queues: impl Into<QueuePatterns>) -> Self {
        Self { queues: queues.into(), ..self }
    }

    pub fn with_replay(self, id: impl Into<String>) -> Self {
        Self { replay: Some(id.into()), ..self }
    }

    pub fn by(self, person: impl Into<String>) -> Self {
        Self { by: Some(person.into()), ..self }
    }

    pub fn at(self, at: Time) -> Self {
        Self { at, ..self }
    }

    /// The entry for an alert that has fired, been updated or resolved.
    pub fn of_alert(alert: &Alert) -> Self {
        let change = match alert.state {
            AlertState::Firing => format!("Fired as {}", alert.severity.as_str()),
            AlertState::Updated => format!("Updated, {}", alert.severity.as_str()),
            AlertState::Resolved => "Resolved".into(),
        };
        Self::new(EntryKind::Alert, format!("{change}. {}. {}", alert.headline(), alert.summary))
            .about(alert.queues())
            .at(alert.at)
    }
}
