//! What waits in memory for the rows of the next commit: the details of new deaths, and changes of status.

use std::collections::VecDeque;

use rusqlite::{Connection, params};

use super::Result;
use super::append::{NewRow, RowAppender};
use super::history::{self, ReplayOutcome};
use crate::letters::{LetterStatus, LetterTarget, RowUpdate, StatusChange};
use crate::model::{Event, Fact, Name, PUSH, RowDetail, Time};

/// While commits fail, this many changes wait, and then the oldest are dropped. Each takes about 100 bytes.
const MAX_WAITING_CHANGES: usize = 200_000;
/// The most keys in one stored value. SQLite makes several copies of a value, so a larger one would take more memory.
pub(super) const KEYS_PER_PART: usize = 20_000;

/// What the rows need from one batch of events, beyond what its journal row holds.
#[derive(Default)]
pub(in crate::ledger) struct JournalDetails {
    /// One for each death, in order.
    deaths: Vec<RowDetail>,
    outcomes: Vec<ReplayOutcome>,
}

impl JournalDetails {
    pub fn row_count(&self) -> i64 {
        self.deaths.iter().filter(|detail| !detail.is_count_only).count() as i64
    }

    /// Gives rows to the deaths in the journal row `seq`, whose encoded events are `bytes`.
    pub fn store(&self, rows: &mut RowAppender<'_>, seq: i64, source: &str, seen_at: Time, bytes: &[u8]) -> Result<()> {
        history::store_outcomes(rows.connection, seq, &self.outcomes)?;
        if self.deaths.is_empty() {
            return Ok(());
        }
        // dlqd cannot look into a queue whose events are pushed.
        let status = if source == PUSH { LetterStatus::Unknown } else { LetterStatus::Dead };
        let mut details = self.deaths.iter();
        rows.append(seq, source, seen_at, bytes, |_, _| {
            let detail = details.next().filter(|detail| !detail.is_count_only)?;
            Some(NewRow { status, key: detail.key, stack: detail.stack.as_deref() })
        })
    }
}

/// The changes of status since the last commit. A change concerns only the rows that came before it, and rows get
/// their numbers in the commit. So each change notes how many rows were waiting then.
#[derive(Default)]
pub(in crate::ledger) struct WaitingChanges {
    changes: VecDeque<WaitingChange>,
    rows_added: i64,
    /// How many of the first of those rows were dropped to save memory.
    rows_dropped: i64,
}

struct WaitingChange {
    source: Name,
    queue: Name,
    rows_before: i64,
    change: StatusChange,
}

impl WaitingChanges {
    /// Takes the next event of the journal, and notes in `details` what its row needs.
    pub fn on_event(&mut self, event: &Event, details: &mut JournalDetails) {
        match &event.fact {
            Fact::DeadLetter(death) => {
                self.rows_added += i64::from(!death.detail.is_count_only);
                details.deaths.push(death.detail.clone());
            }
            Fact::Replay { id, outcome, replay_id: Some(replay_id), .. } => details.outcomes.push(ReplayOutcome {
                replay_id: replay_id.clone(),
                at: event.at,
                outcome: *outcome,
                job_id: id.clone(),
            }),
            Fact::Replay { queue, id: Some(id), outcome, .. } => {
                let update = RowUpdate::ReplayEnded(*outcome);
                self.add(
                    &event.source,
                    queue,
                    StatusChange::One { target: LetterTarget::Id(id.clone()), update, at: event.at },
                );
            }
            // The queue may only have stopped being watched.
            Fact::QueueGone { queue } => self.add(&event.source, queue, StatusChange::All(LetterStatus::Unknown)),
            _ => {}
        }
    }

    pub fn add(&mut self, source: &Name, queue: &Name, change: StatusChange) {
        self.changes.push_back(WaitingChange {
            source: source.clone(),
            queue: queue.clone(),
            rows_before: self.rows_added,
            change,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn row_count(&self) -> i64 {
        self.rows_added - self.rows_dropped
    }

    /// Notes that the oldest waiting journal row was dropped to save memory.
    pub fn on_dropped(&mut self, details: &JournalDetails) {
        self.rows_dropped += details.row_count();
    }

    pub fn shed(&mut self) {
        self.changes.drain(..self.changes.len().saturating_sub(MAX_WAITING_CHANGES));
    }

    /// Stores the changes, to be applied after the commit. `first_number` is the number of the first waiting row.
    pub fn store(&self, connection: &Connection, first_number: i64) -> Result<()> {
        let sql = "INSERT INTO letter_changes (source, queue, below, body) VALUES (?, ?, ?, ?)";
        for WaitingChange { source, queue, rows_before, change } in &self.changes {
            let below = first_number + (rows_before - self.rows_dropped).max(0);
            for part in in_parts(change) {
                let body = postcard::to_stdvec(&part).expect("plain data always encodes");
                connection.prepare_cached(sql)?.execute(params![&**source, &**queue, below, body])?;
            }
        }
        Ok(())
    }
}

/// Splits a list of keys into the parts that are stored. Any other change is one part.
fn in_parts(change: &StatusChange) -> impl Iterator<Item = StatusChange> {
    let (keys, last_part) = match change {
        StatusChange::Listed(keys) => (&keys[..], StatusChange::Listed(Vec::new())),
        StatusChange::Relisted(keys) => (&keys[..], StatusChange::Relisted(Vec::new())),
        _ => (&[][..], change.clone()),
    };
    keys.chunks(KEYS_PER_PART).map(|keys| StatusChange::FirstKeys(keys.to_vec())).chain([last_part])
}
