//! A notification: one message for one receiver. It is stored in the ledger until that receiver accepts it.

use serde::{Deserialize, Serialize};

use crate::model::{Alert, AlertState, Name};
use crate::throttle::{Change, Transition};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notification {
    /// Its place in the order of all notifications.
    pub number: u64,
    /// A unique id that stays the same on each attempt, so that a receiver can drop duplicates.
    pub id: String,
    pub receiver: Name,
    /// The alert or throttle that it is about. Notifications with the same subject are delivered in order.
    pub subject: String,
    pub message: Message,
}

/// What a notification says.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Alert(Box<AlertData>),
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
}

impl Notification {
    /// A notification with a new id. The outbox gives it its number.
    pub fn new(receiver: Name, subject: String, message: Message) -> Self {
        Self { number: 0, id: format!("msg_{:032x}", fastrand::u128(..)), receiver, subject, message }
    }
}

impl Message {
    pub(super) fn as_alert(&self) -> Option<&AlertData> {
        match self {
            Self::Alert(data) => Some(data),
            Self::Throttle(_) => None,
        }
    }

    /// Whether a later message about the same subject makes this one unnecessary. That is true of updates and
    /// reminders. The start and the end of an alert or a throttle are always delivered.
    pub(super) fn is_replaceable(&self) -> bool {
        match self {
            Self::Alert(data) => data.reminder || data.alert.state == AlertState::Updated,
            Self::Throttle(change) => matches!(change.transition, Transition::Changed | Transition::Renewed),
        }
    }
}
