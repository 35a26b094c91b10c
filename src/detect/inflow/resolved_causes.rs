//! The causes that a person has marked as resolved. If one comes back, a single dead letter is a regression.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{CauseId, Death, Name, Time, layout, without_retrying};

/// The most marks to keep. It only limits memory. Past it, the oldest mark is dropped.
const MAX_MARKS: usize = 10_000;

/// The mark of each resolved cause.
#[derive(Default, Serialize, Deserialize)]
pub struct ResolvedCauses(BTreeMap<CauseId, ResolvedMark>);

#[derive(Serialize, Deserialize)]
struct ResolvedMark {
    at: Time,
    /// The only queues in which a return counts. `None` means every queue.
    #[serde(deserialize_with = "layout::since::<2, _, _>")]
    queues: Option<Vec<Name>>,
}

impl ResolvedCauses {
    pub fn mark(&mut self, cause: &CauseId, queues: Option<Vec<Name>>, at: Time) {
        self.0.insert(cause.clone(), ResolvedMark { at, queues });
        if self.0.len() > MAX_MARKS {
            let oldest = self.0.values().map(|mark| mark.at).min();
            self.0.retain(|id, mark| id == cause || Some(mark.at) != oldest);
        }
    }

    /// If the death's cause was marked before `died_at`, it is back. This then removes the mark and returns its time.
    pub fn take_if_back(&mut self, death: &Death, died_at: Time) -> Option<Time> {
        let mark = self.0.get(&death.cause.id)?;
        let has_queue = |queues: &Vec<Name>| queues.iter().any(|queue| *queue == without_retrying(&death.queue));
        if died_at <= mark.at || !mark.queues.as_ref().is_none_or(has_queue) {
            return None;
        }
        self.0.remove(&death.cause.id).map(|mark| mark.at)
    }
}
