//! The part of a feed that serves the rows of single dead letters: changes of status, and the names of payload fields.

use std::ops::Range;

use super::{Feed, PayloadNames};
use crate::letters::{LetterStatus, LetterTarget, PlacedChange, RowUpdate, StatusChange};
use crate::model::{LetterKey, Span, Time};

/// How often the names of a job type's payload fields are read again. More often would notice a new field sooner.
const FIELD_NAMES_INTERVAL: Span = Span::from_mins(10);

impl Feed {
    /// The key of the dead letter that was reported with this `address`, or with this id and no address.
    pub fn key_of(&self, address: &str) -> LetterKey {
        self.key.letter_key(address)
    }

    /// Reports that a dead letter has left its queue, as `Replayed` or as `Gone`. Like every change of status, it
    /// concerns only deaths that were reported before. The engine itself notes what dlqd replays or dismisses.
    pub fn left(&mut self, queue: &str, address: &str, status: LetterStatus, at: Time) {
        let target = LetterTarget::Key(self.key_of(address));
        self.change_status(queue, StatusChange::One { target, update: RowUpdate::Left(status), at });
    }

    /// Reports that a queue holds exactly these dead letters. Every other one that may still have been there is gone.
    pub fn listed(&mut self, queue: &str, mut keys: Vec<LetterKey>) {
        keys.sort_unstable();
        self.change_status(queue, StatusChange::Listed(keys));
    }

    /// Like `listed`, when dead letters that were gone may be back. It costs more, since it looks at those rows too.
    pub fn relisted(&mut self, queue: &str, mut keys: Vec<LetterKey>) {
        keys.sort_unstable();
        self.change_status(queue, StatusChange::Relisted(keys));
    }

    /// Gives a status to every dead letter that may still be in the queue: `Gone` when the queue is empty, or `Unknown`
    /// when some have left and the source cannot tell which.
    pub fn set_status_of_all(&mut self, queue: &str, status: LetterStatus) {
        self.change_status(queue, StatusChange::All(status));
    }

    /// Like `set_status_of_all`, for the dead letters at some positions of a log. The ranges must not overlap.
    pub fn set_status_of_ranges(&mut self, queue: &str, ranges: Vec<Range<LetterKey>>, status: LetterStatus) {
        if let Some(ranges) = sorted_ranges(ranges) {
            self.change_status(queue, StatusChange::Ranges(ranges, status));
        }
    }

    /// Reports that the dead letters at some positions, which were reported as `Replayed`, are in the queue again.
    pub fn returned(&mut self, queue: &str, ranges: Vec<Range<LetterKey>>) {
        if let Some(ranges) = sorted_ranges(ranges) {
            self.change_status(queue, StatusChange::Returned(ranges));
        }
    }

    /// Whether to call `field_names` with a payload of this job type. It says yes once in a while for each.
    pub fn wants_field_names(&mut self, queue: &str, job_type: Option<&str>) -> bool {
        let now = Time::now();
        let key = self.key.identity((queue, job_type)).0;
        let is_due = self.field_names_read.get(key).is_none_or(|read_at| now - *read_at >= FIELD_NAMES_INTERVAL);
        if is_due {
            self.field_names_read.insert(key, now);
        }
        is_due
    }

    /// Reports the names of the fields in a dead letter's JSON payload, for a source whose `keep` setting is empty.
    /// No value is stored.
    pub fn field_names(&mut self, queue: &str, job_type: Option<&str>, payload: &[u8]) {
        let names = self.intake.field_names(payload);
        if !names.is_empty() {
            let queue = self.intake.queue_name(queue);
            let job_type = self.intake.job_type(job_type);
            self.batch.field_names.push(PayloadNames { queue, job_type, names });
        }
    }

    fn change_status(&mut self, queue: &str, change: StatusChange) {
        let queue = self.intake.queue_name(queue);
        self.batch.changes.push(PlacedChange {
            position: self.batch.facts.len(),
            source: self.source.clone(),
            queue,
            change,
        });
    }
}

/// Sorts the ranges that are not empty. `None` if there are none.
fn sorted_ranges(mut ranges: Vec<Range<LetterKey>>) -> Option<Vec<Range<LetterKey>>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    (!ranges.is_empty()).then_some(ranges)
}
