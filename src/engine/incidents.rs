//! Connects incidents to the rest of the engine: their timelines, their links, and what people do with them.

use tracing::info;

use super::Engine;
use super::restore::classifier_of;
use crate::incidents::{Acknowledgement, EntryKind, Incident, Incidents, Placement, Significance, TimelineEntry};
use crate::ledger::{History, LedgerError};
use crate::model::{Alert, Name, QueuePatterns, Time, printable, printable_lines};

impl Engine {
    /// The incidents that are open, or that resolved in the last two hours.
    pub fn incidents(&self) -> &Incidents {
        &self.incidents
    }

    /// Any incident that the ledger still has.
    pub fn incident(&self, id: &str) -> Result<Option<Incident>, LedgerError> {
        if let Some(incident) = self.incidents.get(id) {
            return Ok(Some(incident.clone()));
        }
        let mut found: Option<Incident> =
            self.ledger.read().history(History::Incident, Some(id), Time::EPOCH, 1)?.pop();
        if let Some(incident) = &mut found {
            incident.rename_sources(|name| self.journal_names.in_config(name));
        }
        Ok(found)
    }

    /// The address of an incident's page.
    pub fn incident_link(&self, id: &str) -> String {
        format!("{}/incident?id={id}", self.config.http.base_url())
    }

    /// Adds an entry to an incident's timeline, at the present time.
    pub fn add_to_timeline(&mut self, incident: &str, entry: TimelineEntry) {
        self.write_timeline(incident, &entry.at(self.now));
    }

    /// Records that a person is dealing with an incident, and tells its receivers. Returns false if it is not open.
    pub fn acknowledge_incident(&mut self, id: &Name, by: &str, is_by_team: bool) -> bool {
        let by = printable(by).into_owned();
        let was_open = self.incidents.acknowledge(id, Acknowledgement { at: self.now, by: by.clone(), is_by_team });
        if was_open {
            self.outbox.on_acknowledged(id, &by, self.now, &mut self.ledger.writes);
            self.add_to_timeline(id, TimelineEntry::new(EntryKind::Incident, "Acknowledged.").by(by));
        }
        was_open
    }

    /// Adds a person's note to a timeline. Personal data in it is masked, as in everything that dlqd stores.
    pub fn add_note(&mut self, id: &str, text: &str, by: &str, queues: QueuePatterns) -> TimelineEntry {
        let classifier = classifier_of(&self.config);
        let text = printable_lines(&classifier.mask(text)).into_owned();
        let entry = TimelineEntry::new(EntryKind::Note, text).about(queues).by(printable(by)).at(self.now);
        self.write_timeline(id, &entry);
        entry
    }

    /// Puts a changed alert into its incident, and gives it the incident's id and link. Returns the incident's key.
    pub(super) fn group_alert(&mut self, alert: &mut Alert) -> String {
        let placement = self.incidents.group(alert);
        alert.link = Some(self.incident_link(&placement.incident));
        self.record_placement(alert, &placement);
        self.incidents.get(&placement.incident).map(|incident| incident.key.clone()).unwrap_or_default()
    }

    /// Makes incidents of the alerts that fired before dlqd had incidents.
    pub(super) fn adopt_alerts_without_incident(&mut self) {
        let alerts: Vec<Alert> = self.outbox.firing().filter(|alert| alert.incident.is_none()).cloned().collect();
        for mut alert in alerts {
            self.group_alert(&mut alert);
            self.outbox.on_adopted(alert, &mut self.ledger.writes);
        }
    }

    /// Stores the changed incidents under the sources' journal names, which stay the same when a source is renamed.
    pub(super) fn save_incidents(&mut self) {
        self.incidents.save(&mut self.ledger.writes, |name| self.journal_names.in_journal(name));
    }

    fn record_placement(&mut self, alert: &Alert, placement: &Placement) {
        let id = &placement.incident;
        if let Some(former) = &placement.moved_from {
            let text = format!("{} is another problem, and continues in incident {id}.", alert.headline());
            self.write_timeline(former, &TimelineEntry::new(EntryKind::Alert, text).about(alert.queues()).at(alert.at));
        }
        // The timeline of a very large incident tells only of the alerts that it lists, and of each escalation.
        let is_listed = self.incidents.get(id).is_some_and(|it| it.alerts.iter().any(|listed| listed.id == alert.id));
        if is_listed || placement.significance != Significance::Updates {
            self.write_timeline(id, &TimelineEntry::of_alert(alert));
        }
        match placement.significance {
            Significance::Opens => info!("incident {id} has opened"),
            Significance::Resolves => info!("incident {id} has resolved"),
            Significance::Escalates | Significance::Updates => {}
        }
    }

    pub(super) fn write_timeline(&mut self, incident: &str, entry: &TimelineEntry) {
        self.ledger.writes.history(History::TimelineEntry, incident, entry.at, entry);
    }
}
