//! One dead letter in full: its stack trace, and the history of its job.
//!
//! The history joins all rows of the same job in the same queue. Usually they share the job's id. A Kafka record gets a
//! new id each time that it dies, so the outcome of a failed replay links the row that was sent to the new one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow::{Break, Continue};

use rusqlite::{Connection, OptionalExtension, params};

use super::Result;
use super::rows::RowReader;
use super::search::Search;
use crate::intake::{is_masked_value, restore_message};
use crate::ledger::Reader;
use crate::ledger::writes::json;
use crate::letters::{Filter, HistoryEntry, HistoryKind, LetterDetail, LetterId, LetterView, Selection};
use crate::model::{Outcome, Time};

/// The most deaths in one history. A job with a fixed id can die every minute.
const MAX_DEATHS: usize = 100;

/// How one of dlqd's replays ended.
pub(super) struct ReplayOutcome {
    pub replay_id: String,
    pub at: Time,
    pub outcome: Outcome,
    pub job_id: Option<String>,
}

pub(super) fn kind_of(outcome: Outcome) -> HistoryKind {
    match outcome {
        Outcome::Succeeded => HistoryKind::ReplaySucceeded,
        Outcome::Failed => HistoryKind::ReplayFailed,
        Outcome::Unknown => HistoryKind::ReplayUnknown,
    }
}

/// Stores the outcomes in the journal row `seq`. They are kept apart from the notes, because an outcome can be known
/// before the send is. A later outcome replaces an earlier one, as when a replay that seemed to succeed comes back.
pub(super) fn store_outcomes(connection: &Connection, seq: i64, outcomes: &[ReplayOutcome]) -> Result<()> {
    for ReplayOutcome { replay_id, at, outcome, job_id } in outcomes {
        let new_id = if *outcome == Outcome::Failed { job_id.as_deref() } else { None };
        let mut insert = connection.prepare_cached("REPLACE INTO letter_outcomes VALUES (?, ?, ?, ?, ?)")?;
        insert.execute(params![replay_id, seq, at.millis(), json(&kind_of(*outcome)), new_id])?;
    }
    Ok(())
}

/// Adds an entry to a row's history. dlqd's own note of a send replaces the source's, which saw the same send.
pub(super) fn note(
    connection: &Connection,
    row: i64,
    at: Time,
    what: HistoryKind,
    replay_id: Option<&str>,
) -> Result<()> {
    if matches!(what, HistoryKind::Replayed | HistoryKind::Dismissed) {
        let mut delete = connection.prepare_cached("DELETE FROM letter_notes WHERE number = ? AND what IN (?, ?)")?;
        delete.execute(params![row, json(&HistoryKind::Gone), json(&HistoryKind::Replayed)])?;
    }
    let mut insert = connection.prepare_cached("INSERT INTO letter_notes VALUES (?, ?, ?, ?)")?;
    insert.execute(params![row, at.millis(), json(&what), replay_id])?;
    Ok(())
}

impl Reader {
    /// One row with its stack trace and history. `sources` is a filter with an empty selection.
    pub fn letter(&self, id: LetterId, sources: &Filter) -> Result<Option<LetterDetail>> {
        let snapshot = self.connection.unchecked_transaction()?;
        let mut reader = RowReader::new(&snapshot);
        let Some(head) = reader.head(id.0)? else { return Ok(None) };
        let letter = reader.view(&head, sources)?;
        if !sources.admits_queue(&letter.source, &letter.queue) {
            return Ok(None);
        }
        let sql = "SELECT text FROM letter_stacks WHERE id = ?";
        let stack: Option<String> = snapshot.query_row(sql, [head.entry.stack], |row| row.get(0)).optional()?;
        let stack = stack.map(|stack| restore_message(&stack, &letter.error));
        let history = JobHistoryReader::read(reader, sources, &letter)?;
        Ok(Some(LetterDetail { letter, stack, stack_is_example: false, history }))
    }
}

/// Collects the rows of one job, and what happened to each.
struct JobHistoryReader<'a> {
    reader: RowReader<'a>,
    sources: &'a Filter,
    start: &'a LetterView,
    /// The entries of each row that has been found.
    entries: BTreeMap<LetterId, Vec<HistoryEntry>>,
    /// The ids that the job has had, and those among them whose rows have not been looked up yet.
    job_ids: BTreeSet<String>,
    unread_ids: Vec<String>,
}

impl<'a> JobHistoryReader<'a> {
    fn read(reader: RowReader<'a>, sources: &'a Filter, start: &'a LetterView) -> Result<Vec<HistoryEntry>> {
        let mut job =
            Self { reader, sources, start, entries: BTreeMap::new(), job_ids: BTreeSet::new(), unread_ids: Vec::new() };
        job.add_row(start)?;
        while job.entries.len() < MAX_DEATHS
            && let Some(job_id) = job.unread_ids.pop()
        {
            for row in job.rows_with(&job_id)? {
                job.add_row(&row)?;
            }
        }
        let mut history: Vec<_> = job.entries.into_values().flatten().collect();
        history.sort_by_key(|entry| entry.at);
        Ok(history)
    }

    /// The rows in the job's queue that have this id, or whose replay came back with it.
    fn rows_with(&mut self, job_id: &str) -> Result<Vec<LetterView>> {
        let connection = self.reader.connection;
        let mut rows = Vec::new();
        let mut add = |row: LetterView| {
            if row.source == self.start.source && row.queue == self.start.queue {
                rows.push(row);
            }
            if rows.len() < MAX_DEATHS { Continue(()) } else { Break(()) }
        };
        let sql = "SELECT number FROM letter_outcomes JOIN letter_notes USING (replay_id) WHERE job_id = ? LIMIT 1000";
        for number in connection.prepare_cached(sql)?.query_map([job_id], |row| row.get(0))? {
            if let Some(head) = self.reader.head(number?)? {
                _ = add(self.reader.view(&head, self.sources)?);
            }
        }
        let filter = Filter::new(Selection { ids: vec![job_id.into()], ..Selection::default() });
        Search::new(connection, &filter)?.run(i64::MAX, |reader, head| Ok(add(reader.view(head, self.sources)?)))?;
        Ok(rows)
    }

    fn add_row(&mut self, row: &LetterView) -> Result<()> {
        if self.entries.contains_key(&row.id) {
            return Ok(());
        }
        let entry = |at: i64, what: HistoryKind, replay: Option<&str>| HistoryEntry {
            at: Time::from_millis(at).max(row.died_at),
            what,
            letter: row.id,
            // A replay id is the id of its run, a hyphen and a position.
            replay: replay.map(|id| id.rsplit_once('-').map_or(id, |(run, _)| run).to_owned()),
            error: (what == HistoryKind::Died).then(|| row.error.clone()),
        };
        let mut entries = vec![entry(row.died_at.millis(), HistoryKind::Died, None)];
        self.add_job_id(row.job_id.clone());

        let sql = "SELECT note.at, note.what, replay_id, outcome.at, outcome.what, job_id
                   FROM letter_notes note LEFT JOIN letter_outcomes outcome USING (replay_id)
                   WHERE number = ? ORDER BY note.rowid DESC LIMIT 100";
        let mut statement = self.reader.connection.prepare_cached(sql)?;
        let mut notes = statement.query([row.id.0])?;
        while let Some(note) = notes.next()? {
            let at: i64 = note.get(0)?;
            let replay_id: Option<String> = note.get(2)?;
            let mut of_note = vec![entry(at, serde_json::from_str(&note.get::<_, String>(1)?)?, replay_id.as_deref())];
            if let Some(outcome) = note.get::<_, Option<String>>(4)? {
                of_note.push(entry(at.max(note.get(3)?), serde_json::from_str(&outcome)?, replay_id.as_deref()));
            }
            // The notes come newest first, and each goes right after the death.
            entries.splice(1..1, of_note);
            self.add_job_id(note.get(5)?);
        }
        self.entries.insert(row.id, entries);
        Ok(())
    }

    fn add_job_id(&mut self, job_id: Option<String>) {
        if let Some(job_id) = job_id
            && names_one_job(&job_id)
            && self.job_ids.insert(job_id.clone())
        {
            self.unread_ids.push(job_id);
        }
    }
}

/// False for an id that an earlier version masked without a hash, such as `<email>`. Many jobs share it.
pub(super) fn names_one_job(id: &str) -> bool {
    !id.contains('<') || is_masked_value(id)
}
