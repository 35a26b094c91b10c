//! Carries a source over to a new name, when the config gives a known broker another name.
//!
//! The totals, cursors, history, silences and replays move to the new name. The journal, the detector's state and
//! the identities of deaths cannot be rewritten, so they go on using the source's first name, its *journal name*.

use std::collections::BTreeMap;

use tracing::info;

use super::Engine;
use super::sources::SourceState;
use crate::config::BrokerAddress;
use crate::ledger::Record;
use crate::model::{Alert, AlertState, Event, Fact, Name, SourceStatus};

/// Converts between the names of sources in the config and in the journal.
#[derive(Clone, Default)]
pub struct JournalNames {
    /// The journal name of each source for which the two differ.
    by_name: BTreeMap<Name, Name>,
}

impl JournalNames {
    pub(super) fn of<'a>(sources: impl Iterator<Item = &'a SourceState>) -> Self {
        Self { by_name: sources.filter_map(|it| Some((it.name.clone(), it.journal_name.clone()?))).collect() }
    }

    pub fn in_journal(&self, name: &Name) -> Name {
        self.by_name.get(name).unwrap_or(name).clone()
    }

    pub fn in_config(&self, journal_name: &Name) -> Name {
        let renamed = self.by_name.iter().find(|(_, its_journal_name)| *its_journal_name == journal_name);
        renamed.map_or(journal_name, |(name, _)| name).clone()
    }

    /// Gives alerts from the detector the source names of the config.
    pub(super) fn rename_alerts(&self, alerts: &mut [Alert]) {
        for alert in alerts {
            alert.source = self.in_config(&alert.source);
        }
    }
}

impl Engine {
    pub fn journal_names(&self) -> &JournalNames {
        &self.journal_names
    }

    /// Renames each source that has left the config, if exactly one new source has its broker.
    pub(super) fn follow_renamed_sources(&mut self) {
        let config = self.config.clone();
        let mut new_sources = Vec::new();
        for (name, settings) in &config.sources {
            if !self.sources.contains_key(name) {
                new_sources.extend(BrokerAddress::of(settings).map(|address| (name, address)));
            }
        }
        for (new_name, address) in &new_sources {
            let is_ambiguous = new_sources.iter().any(|(name, other)| name != new_name && other == address);
            let left_config = self.sources.values().filter(|source| !config.sources.contains_key(&source.name));
            let candidates: Vec<_> = left_config.filter(|source| source.has_address(address)).collect();
            if !is_ambiguous && let [old] = candidates[..] {
                self.rename_source(&old.name.clone(), new_name);
            }
        }
    }

    /// A journal name for a new source. It is `None` unless a renamed source still has this name in the journal.
    pub(super) fn journal_name_for(&self, name: &Name) -> Option<Name> {
        let is_taken = self.journal_names.in_config(name) != *name;
        is_taken.then(|| format!("{name}#{}", self.now.millis()).into())
    }

    fn rename_source(&mut self, old: &Name, new: &Name) {
        info!("the source {old} is now named {new}, and keeps its history");
        // To the throttles, each alert resolves and then fires under the new name.
        let firing: Vec<Alert> = self.outbox.firing().filter(|alert| alert.source == *old).cloned().collect();
        let now = self.now;
        for alert in &firing {
            self.throttles.on_alert(&Alert { state: AlertState::Resolved, at: now, ..alert.clone() });
        }

        self.incidents.rename_source(old, new);
        self.outbox.rename_source(old, new, now, &mut self.ledger.writes);
        self.move_source_state(old, new);
        self.totals.rename_source(old, new);
        self.depths.forget_source(old);
        self.ledger.writes.rename_source_in_history(old, new);
        self.rename_in_silences_and_replays(old, new);
        let fact = Fact::SourceStatus { sight: SourceStatus::Removed, reason: None };
        self.throttles.handle(&Event { fact, at: now, seen_at: now, source: old.clone() });

        for alert in firing {
            self.throttles.on_alert(&Alert { state: AlertState::Firing, at: now, source: new.clone(), ..alert });
        }
        self.totals.set_alerts(self.outbox.firing());
    }

    fn move_source_state(&mut self, old: &Name, new: &Name) {
        let cursors = self.cursors_of(old);
        for key in cursors.keys() {
            self.save_cursor(old, key.clone(), None);
        }
        let Some(mut source) = self.sources.remove(old) else { return };
        self.ledger.writes.delete(Record::Source, old);
        let journal_name = self.journal_names.in_journal(old);
        source.journal_name = (journal_name != *new).then_some(journal_name);
        source.name = new.clone();
        self.sources.insert(new.clone(), source);
        self.journal_names = JournalNames::of(self.sources.values());
        for (key, value) in cursors {
            self.save_cursor(new, key, Some(value));
        }
    }

    fn rename_in_silences_and_replays(&mut self, old: &Name, new: &Name) {
        let silences: Vec<_> = self.outbox.silences().cloned().collect();
        for mut silence in silences {
            let source = silence.matcher.source.map_text(|name| if *old == name { new.clone() } else { name.into() });
            if source != silence.matcher.source {
                silence.matcher.source = source;
                self.outbox.silence(silence, &mut self.ledger.writes);
            }
        }
        self.replays.rename_source(old, new);
        self.recoveries.rename_source(old, new);
        self.recoveries.save(&mut self.ledger.writes);
    }
}
