//! Deletes old data from the ledger, a limited amount at a time. `maintenance.rs` decides what to delete and when.

use rusqlite::{Connection, OptionalExtension, params};

use super::writes::json;
use super::{History, Record, STEPS, letters};
use crate::model::{Span, Time};

/// The key of the setting that holds the time before which events may have been deleted.
pub(super) const HORIZON: &str = "horizon";
/// History, such as past alerts and deploys, is kept for as long as the longest chart.
const HISTORY_KEPT: Span = STEPS[STEPS.len() - 1].1;
/// The most samples to keep for all causes together. A sample with its stack trace takes a few kilobytes.
const MAX_SAMPLES: i64 = 5000;
/// The most rows that one step deletes. More rows need fewer transactions, but hold up the engine for longer.
const ROWS_PER_STEP: i64 = 4000;
/// How much of the journal one step deletes, with the same trade-off.
pub(super) const JOURNAL_BYTES_PER_STEP: i64 = 4 << 20;
/// Looking up one queue's chart counts as deleting this many rows, so that a step also ends when nothing is old.
const ROWS_PER_LOOKUP: i64 = 8;
/// The bytes that a journal row takes besides its events and identities: its other columns and its index entry.
const JOURNAL_ROW_OVERHEAD: i64 = 40;

/// Rows to delete, which may take many steps.
#[derive(Clone, Copy)]
pub(super) enum Deletion {
    /// The journal rows that were written before a time.
    Events {
        before: Time,
    },
    /// The chart counts of one resolution. The queues with ids up to `after_queue` are done.
    Chart {
        step: Span,
        before: Time,
        after_queue: i64,
    },
    History {
        kind: History,
        before: Time,
    },
    /// The oldest samples beyond `MAX_SAMPLES`.
    SurplusSamples,
    /// The planned items of the replays that have ended.
    EndedReplayItems,
}

/// Whether a deletion needs another step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StepResult {
    Finished,
    MoreLeft,
}

impl StepResult {
    fn after_deleting(rows: usize) -> Self {
        if rows as i64 == ROWS_PER_STEP { Self::MoreLeft } else { Self::Finished }
    }
}

impl Deletion {
    /// Everything that is too old at `now`, when events are kept for `event_retention`.
    pub fn expired(event_retention: Span, now: Time) -> Vec<Self> {
        let mut deletions = vec![Self::Events { before: now - event_retention }, Self::SurplusSamples];
        for (step, kept) in STEPS {
            deletions.push(Self::chart(step, (now - kept).floor(step)));
        }
        let kinds = [
            History::Alert,
            History::Deploy,
            History::Throttle,
            History::EndedSilence,
            History::Action,
            History::Incident,
            History::TimelineEntry,
        ];
        for kind in kinds {
            deletions.push(Self::History { kind, before: now - HISTORY_KEPT });
        }
        deletions
    }

    /// What to give up, in order, when the ledger is too large even without its events.
    ///
    /// The least valuable kind of data comes first. Each deletion keeps half as much time of that kind as the
    /// one before, and the last keeps nothing.
    pub fn to_save_space(now: Time) -> Vec<Self> {
        let cutoffs = |kept: Span| {
            let halves = (1..).map(move |halvings| Span::from_millis(kept.millis() >> halvings));
            halves.take_while(|kept| *kept >= Span::from_mins(1)).map(move |kept| now - kept).chain([Time::MAX])
        };
        let chart = |(step, kept): (Span, Span)| cutoffs(kept).map(move |before| Self::chart(step, before));
        let history = |kind: History| cutoffs(HISTORY_KEPT).map(move |before| Self::History { kind, before });
        let [fine, middle, coarse] = STEPS;
        let mut deletions = Vec::new();
        deletions.extend(chart(fine));
        deletions.extend(history(History::Sample));
        deletions.extend(chart(middle));
        deletions.extend(history(History::Throttle));
        deletions.extend(chart(coarse));
        deletions.extend(history(History::Alert));
        deletions.extend(history(History::TimelineEntry));
        deletions.extend(history(History::Incident));
        deletions
    }

    fn chart(step: Span, before: Time) -> Self {
        Self::Chart { step, before, after_queue: i64::MIN }
    }

    /// Deletes at most `ROWS_PER_STEP` rows, and at most about `JOURNAL_BYTES_PER_STEP` from the journal.
    pub fn step(&mut self, connection: &Connection) -> rusqlite::Result<StepResult> {
        match self {
            Self::Events { before } => {
                let sql = "SELECT seq FROM journal WHERE seen_at < ? ORDER BY seen_at DESC, seq DESC LIMIT 1";
                match connection.query_row(sql, [before.millis()], |row| row.get(0)).optional()? {
                    Some(last_seq) => delete_oldest_events(connection, last_seq, JOURNAL_BYTES_PER_STEP),
                    None => Ok(StepResult::Finished),
                }
            }
            Self::Chart { step, before, after_queue } => delete_chart_rows(connection, *step, *before, after_queue),
            Self::History { kind, before } => {
                let sql =
                    "DELETE FROM history WHERE seq IN (SELECT seq FROM history WHERE kind = ? AND at < ? LIMIT ?)";
                let rows = connection.execute(sql, params![kind.as_str(), before.millis(), ROWS_PER_STEP])?;
                Ok(StepResult::after_deleting(rows))
            }
            Self::SurplusSamples => {
                let sql = "DELETE FROM history WHERE seq IN
                           (SELECT seq FROM history WHERE kind = ? ORDER BY at DESC LIMIT ? OFFSET ?)";
                let rows = connection.execute(sql, params![History::Sample.as_str(), ROWS_PER_STEP, MAX_SAMPLES])?;
                Ok(StepResult::after_deleting(rows))
            }
            Self::EndedReplayItems => delete_ended_replay_items(connection),
        }
    }
}

/// Deletes about `bytes` of the oldest journal rows, up to the row `last_seq`.
///
/// Rows that are newer than the checkpoint stay, because the detector needs them after a restart.
/// The result is `Finished` only if no row could be deleted.
pub(super) fn delete_oldest_events(connection: &Connection, last_seq: i64, bytes: i64) -> rusqlite::Result<StepResult> {
    let sql = "SELECT seq, seen_at, length(events) + length(identities) FROM journal
               WHERE seq <= min(?, (SELECT seq FROM checkpoint)) ORDER BY seq LIMIT ?";
    let mut statement = connection.prepare_cached(sql)?;
    let mut newest_deleted = None;
    let mut freed = 0;
    for row in statement.query_map([last_seq, ROWS_PER_STEP], |row| <(i64, i64, i64)>::try_from(row))? {
        let (seq, seen_at, row_bytes) = row?;
        newest_deleted = Some((seq, seen_at));
        freed += row_bytes + JOURNAL_ROW_OVERHEAD;
        if freed >= bytes {
            break;
        }
    }
    let Some((seq, seen_at)) = newest_deleted else { return Ok(StepResult::Finished) };
    letters::delete_up_to(connection, seq)?;
    connection.execute("DELETE FROM journal WHERE seq <= ?", [seq])?;
    let horizon = json(&Time::from_millis(seen_at + 1));
    connection.execute("REPLACE INTO records VALUES (?, ?, ?)", [Record::Setting.as_str(), HORIZON, &horizon])?;
    Ok(StepResult::MoreLeft)
}

/// Goes through the queues one by one, because the table is sorted by queue first and by time second.
fn delete_chart_rows(
    connection: &Connection,
    step: Span,
    before: Time,
    after_queue: &mut i64,
) -> rusqlite::Result<StepResult> {
    let mut next_queue = connection.prepare_cached("SELECT min(queue) FROM inflow WHERE step = ? AND queue > ?")?;
    let mut delete = connection.prepare_cached(
        "DELETE FROM inflow WHERE (step, queue, start, series) IN
         (SELECT step, queue, start, series FROM inflow WHERE step = ? AND queue = ? AND start < ? LIMIT ?)",
    )?;
    let mut rows_left = ROWS_PER_STEP;
    while rows_left > 0 {
        let queue: Option<i64> = next_queue.query_row([step.millis(), *after_queue], |row| row.get(0))?;
        let Some(queue) = queue else { return Ok(StepResult::Finished) };
        let deleted = delete.execute([step.millis(), queue, before.millis(), rows_left])? as i64;
        if deleted < rows_left {
            *after_queue = queue;
        }
        rows_left -= deleted + ROWS_PER_LOOKUP;
    }
    Ok(StepResult::MoreLeft)
}

/// An `EndedReplay` record stays until its replay has no items left, so a restart continues the deletion.
fn delete_ended_replay_items(connection: &Connection) -> rusqlite::Result<StepResult> {
    let kind = Record::EndedReplay.as_str();
    let replay: Option<String> =
        connection.query_row("SELECT min(key) FROM records WHERE kind = ?", [kind], |row| row.get(0))?;
    let Some(replay) = replay else { return Ok(StepResult::Finished) };
    let sql = "DELETE FROM replay_items WHERE replay = ?1
               AND position < (SELECT min(position) FROM replay_items WHERE replay = ?1) + ?2";
    if connection.execute(sql, params![replay, ROWS_PER_STEP])? == 0 {
        connection.execute("DELETE FROM records WHERE kind = ? AND key = ?", [kind, &replay])?;
    }
    Ok(StepResult::MoreLeft)
}
