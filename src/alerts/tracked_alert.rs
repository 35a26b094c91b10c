//! What the outbox remembers about one alert: its latest state, the state that receivers know, and who was told when.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::receivers::{AlertmanagerLabels, alertmanager_labels};
use super::{AlertData, Routing};
use crate::model::{Alert, AlertState, Name, Time};

/// A firing alert, or a resolved one that is still needed for some receiver.
#[derive(Serialize, Deserialize)]
pub(super) struct TrackedAlert {
    #[serde(flatten)]
    pub latest: KeyedAlert,
    /// The state that receivers know, if they have not been told of the latest. A silence holds a change back like this.
    #[serde(default)]
    pub before_change: Option<KeyedAlert>,
    /// When each receiver was last notified of it.
    #[serde(rename = "told")]
    pub last_notified: BTreeMap<Name, Time>,
}

/// An alert with the deduplication key of its incident.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KeyedAlert {
    pub alert: Alert,
    /// `None` for an alert that fired before dlqd had incidents. Each receiver knows such an alert by itself.
    #[serde(default)]
    pub incident_key: Option<String>,
}

impl TrackedAlert {
    pub fn new(latest: KeyedAlert) -> Self {
        Self { latest, before_change: None, last_notified: BTreeMap::new() }
    }

    /// The same alert after a change that receivers have yet to hear of.
    pub fn changed_to(self, mut latest: KeyedAlert) -> Self {
        if self.latest.incident_key.is_none() {
            latest.incident_key = None;
        }
        Self { latest, before_change: self.before_change.or(Some(self.latest)), last_notified: self.last_notified }
    }

    /// The alert as receivers know it.
    pub fn known(&self) -> &KeyedAlert {
        self.before_change.as_ref().unwrap_or(&self.latest)
    }

    pub fn rename_source(&mut self, name: &Name) {
        self.latest.alert.source = name.clone();
        if let Some(before) = &mut self.before_change {
            before.alert.source = name.clone();
        }
    }
}

impl KeyedAlert {
    pub fn resolve(&mut self, summary: String, at: Time) {
        self.alert.state = AlertState::Resolved;
        self.alert.summary = summary;
        self.alert.at = at;
    }

    pub fn labels(&self) -> AlertmanagerLabels {
        alertmanager_labels(&self.alert, self.incident_key.as_deref())
    }

    /// The alert with the owner and the runbook of its queue.
    pub fn to_data(&self, routing: &Routing) -> AlertData {
        let info = self.alert.queue.as_ref().map(|queue| routing.queue_info(queue)).unwrap_or_default();
        AlertData {
            owner: info.owner,
            runbook: info.runbook,
            incident_key: self.incident_key.clone(),
            ..AlertData::new(self.alert.clone())
        }
    }
}
