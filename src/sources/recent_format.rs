//! Keeps reports on how the dead letters of one queue were read: for `dlqd status`, the queue's page, and a plan.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::format::{FormatReport, Reading};
use crate::model::{QueueState, Span, Time};

/// How long a report is kept. In a queue with several writers, it would otherwise change with each dead letter.
const KEEP_REPORT: Span = Span::from_mins(1);
/// How many kinds of wrapper a plan describes. More would hide its other warnings.
const MAX_FORMAT_NOTES: usize = 5;

/// How a recent dead letter of a queue was read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecentFormat {
    /// `None` until a dead letter has been read.
    pub report: Option<FormatReport>,
    #[serde(skip)]
    reported_at: Time,
}

impl RecentFormat {
    /// Replaces the report if it is older than `KEEP_REPORT`, or if this dead letter carries an error text and the
    /// reported one did not.
    pub fn observe(&mut self, reading: &Reading<'_>, now: Time) {
        let is_better = self.report.as_ref().is_none_or(|report| !report.has_error && reading.has_error());
        if is_better || now - self.reported_at > KEEP_REPORT {
            self.report = Some(reading.report());
            self.reported_at = now;
        }
    }

    /// Adds to a queue's state which fields dlqd takes from its dead letters, or how to map the error if it finds none.
    pub fn describe(&self, state: &mut QueueState) {
        let Some(report) = &self.report else { return };
        if let Some(taken) = &report.taken {
            state.sees = format!("{} ({taken})", state.sees);
        }
        if !report.has_error {
            state.sees.push_str(", but it finds no error in the dead letters");
        }
        state.add_advice(report.advice(&state.queue));
    }
}

/// The sentences in which a plan says what it sends of wrapped dead letters. Each kind of wrapper has one.
#[derive(Default)]
pub struct FormatNotes(BTreeSet<String>);

impl FormatNotes {
    /// Adds the result of `Reading::replay_note` for a dead letter that the plan takes.
    pub fn add(&mut self, note: Option<String>) {
        if self.0.len() < MAX_FORMAT_NOTES {
            self.0.extend(note);
        }
    }

    pub fn into_vec(self) -> Vec<String> {
        self.0.into_iter().collect()
    }
}
