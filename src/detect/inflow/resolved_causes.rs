//! The causes that a person has marked as resolved. If one comes back, a single dead letter is a regression.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{CauseId, Time};

/// The most marks to keep. It only limits memory. Past it, the oldest mark is dropped.
const MAX_MARKS: usize = 10_000;

/// When each cause was marked.
#[derive(Default, Serialize, Deserialize)]
pub struct ResolvedCauses(BTreeMap<CauseId, Time>);

impl ResolvedCauses {
    pub fn mark(&mut self, cause: &CauseId, at: Time) {
        self.0.insert(cause.clone(), at);
        if self.0.len() > MAX_MARKS {
            let oldest = self.0.values().min().copied();
            self.0.retain(|id, marked_at| id == cause || Some(*marked_at) != oldest);
        }
    }

    /// If the cause was marked before `died_at`, it is back. This then removes the mark and returns its time.
    pub fn take_if_back(&mut self, cause: &CauseId, died_at: Time) -> Option<Time> {
        if died_at > *self.0.get(cause)? { self.0.remove(cause) } else { None }
    }
}
