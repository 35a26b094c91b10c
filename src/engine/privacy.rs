//! Keeps the real names of masked queues out of the ledger.
//!
//! Two things must survive a restart and cannot do without a real name: a source's cursor, and a throttle, which
//! producers match by the name that they know. The ledger holds those only in encrypted ("sealed") form.

use std::collections::BTreeMap;

use tracing::error;

use super::{Engine, setting};
use crate::intake::{QueueMask, SealKey};
use crate::ledger::{LedgerError, Record};
use crate::model::{Fact, Name};
use crate::throttle::Lease;

/// A source's cursor, in the clear.
pub(super) struct CursorValue {
    text: String,
    /// True when the ledger holds it sealed.
    is_sealed: bool,
}

impl Engine {
    pub fn queue_mask(&self) -> &QueueMask {
        &self.queue_mask
    }

    pub fn seal_key(&self) -> SealKey {
        self.seal_key
    }

    /// Gives a lease the real name of its queue. Do this only for a lease that goes to producers.
    pub(super) fn unmask_lease(&self, lease: &mut Lease) {
        if let Some(real_name) = self.queue_mask.real_name(&lease.queue) {
            lease.queue = real_name.into();
        }
    }

    /// Every cursor of a source, by key.
    pub(super) fn cursors_of(&self, source: &Name) -> BTreeMap<String, String> {
        let cursors = self.sources.get(source).into_iter().flat_map(|source| &source.cursors);
        cursors.map(|(key, value)| (key.clone(), value.text.clone())).collect()
    }

    /// Stores a cursor with the next commit, or deletes it if `text` is `None`.
    pub(super) fn save_cursor(&mut self, name: &Name, key: String, text: Option<String>) {
        let Some(source) = self.sources.get_mut(name) else { return };
        let stored_form = |text: &str, is_sealed| if is_sealed { self.seal_key.seal(text) } else { text.to_owned() };
        let previous = source.cursors.remove(&key);
        if let Some(previous) = &previous {
            self.ledger.writes.delete(Record::Cursor, format!("{name}\n{}", stored_form(&key, previous.is_sealed)));
        }
        let Some(text) = text else { return };
        let mask = &self.queue_mask;
        let is_sealed = previous.is_some_and(|previous| previous.is_sealed)
            || mask.finds_personal_data(&key)
            || mask.is_revealed_by(&key)
            || mask.is_revealed_by(&text);
        let stored_key = stored_form(&key, is_sealed);
        let record = (name, &stored_key, stored_form(&text, is_sealed));
        self.ledger.writes.put(Record::Cursor, format!("{name}\n{stored_key}"), &record);
        source.cursors.insert(key, CursorValue { text, is_sealed });
    }

    /// Stores the real names of the masked queues that are throttled.
    pub(super) fn save_throttled_names(&mut self) {
        let mut sealed_names = Vec::new();
        for throttle in self.throttles.list(self.now) {
            if let Some(real_name) = self.queue_mask.real_name(&throttle.lease.queue)
                && throttle.lease.queue != real_name.as_str()
            {
                sealed_names.push(self.seal_key.seal(&real_name));
            }
        }
        self.ledger.writes.put(Record::Setting, setting::THROTTLED_NAMES, &sealed_names);
    }

    /// Reads back what `save_cursor` and `save_throttled_names` stored.
    pub(super) fn load_cursors_and_names(&mut self) -> Result<(), LedgerError> {
        let ledger = self.ledger.read();
        let sealed_names: Option<Vec<String>> = ledger.record(Record::Setting, setting::THROTTLED_NAMES)?;
        for real_name in sealed_names.iter().flatten().filter_map(|sealed| self.seal_key.unseal(sealed)) {
            // Masking a name makes the mask remember it.
            self.queue_mask.name(&real_name);
        }
        let mut unreadable = 0;
        for (name, stored_key, stored_text) in ledger.records::<(Name, String, String)>(Record::Cursor)? {
            let Some(source) = self.sources.get_mut(&name) else { continue };
            match (self.seal_key.unseal(&stored_key), self.seal_key.unseal(&stored_text)) {
                (Some(key), Some(text)) => {
                    let is_sealed = key != stored_key;
                    source.cursors.insert(key, CursorValue { text, is_sealed });
                }
                _ => unreadable += 1,
            }
        }
        if unreadable > 0 {
            error!(
                "{unreadable} cursors of queues with masked names cannot be read, so their counts may be off: \
                 restore names.key together with the ledger"
            );
        }
        Ok(())
    }

    /// Masks the names of known queues that today's rules mask and earlier ones did not. The queues keep their totals.
    pub(super) fn mask_known_queues(&mut self) {
        for (source, old_name) in self.totals.rename_queues(|name| self.queue_mask.name(name)) {
            let new_name = self.queue_mask.name(&old_name);
            self.ledger.writes.rename_queue_in_rows(self.journal_names.in_journal(&source), old_name.clone(), new_name);
            // This ends the alerts under the old name. The source reports the queue again under the masked one.
            self.note(&source, Fact::QueueGone { queue: old_name });
        }
    }
}
