//! The changes that wait in memory for the ledger's next commit, and the SQL that applies them.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use rusqlite::{Transaction, params};
use serde::Serialize;

use super::letters::{JournalDetails, RowAppender, WaitingChanges};
use super::{LedgerError, journal};
use crate::letters::{PlacedChange, StatusChange};
use crate::model::{Event, Identity, Name, Span, Time};

/// The resolutions of the stored charts, finest first: the length of one step, and how long its counts are kept.
pub const STEPS: [(Span, Span); 3] = [
    (Span::from_secs(10), Span::from_hours(3)),
    (Span::from_mins(5), Span::from_days(8)),
    (Span::from_hours(2), Span::from_days(92)),
];

/// While commits fail, dlqd buffers this many bytes of events, and then drops the oldest. Totals and cursors are
/// always kept. A larger buffer survives a longer outage of the disk, but takes more memory.
const MAX_WAITING_BYTES: usize = 24 << 20;
/// The same limit for the number of batches, and for the number of chart counts.
const MAX_WAITING_ROWS: usize = 200_000;
/// The same limit for history rows. Past it, samples are dropped, because each one holds a stack trace.
const MAX_WAITING_HISTORY: usize = 2000;
/// The most events in one journal row. Reading one dead letter reads its whole row, so more would slow down lookups.
/// Fewer would repeat the names and causes more often.
const MAX_EVENTS_PER_ROW: usize = 2048;
/// How many samples of one cause are kept for each queue. A few are enough to show what varies between them.
const SAMPLES_PER_CAUSE: i64 = 5;

/// The kinds of record. A record is a small JSON value under a key. The names in `as_str` are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Record {
    Setting,
    Source,
    Cursor,
    Queue,
    JobType,
    Series,
    Service,
    Resolved,
    Alert,
    Notification,
    Silence,
    /// An incident that is open, or that has resolved lately.
    Incident,
    /// What one receiver has been told of an open incident.
    IncidentThread,
    Replay,
    /// A replay that has ended, while its planned items are being deleted.
    EndedReplay,
    /// The work of a replay policy for one incident.
    Recovery,
    /// A browser that is signed in to the page.
    Session,
}

impl Record {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Setting => "setting",
            Self::Source => "source",
            Self::Cursor => "cursor",
            Self::Queue => "queue",
            Self::JobType => "job_type",
            Self::Series => "series",
            Self::Service => "service",
            Self::Resolved => "resolved",
            Self::Alert => "alert",
            Self::Notification => "notice",
            Self::Silence => "silence",
            Self::Incident => "incident",
            Self::IncidentThread => "incident_thread",
            Self::Replay => "replay",
            Self::EndedReplay => "ended_replay",
            Self::Recovery => "recovery",
            Self::Session => "session",
        }
    }
}

/// The kinds of history row. A row has a time, and a subject to search by. The names in `as_str` are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    /// The subject is the queue.
    Alert,
    /// The subject is the service.
    Deploy,
    /// The subject is the producers' queue.
    Throttle,
    /// The subject is the cause, a space, the source, a space and the queue. In older rows it is the cause alone.
    Sample,
    /// Someone ended a silence early. The subject is the silence's id.
    EndedSilence,
    /// An incident that has resolved. The subject is its id.
    Incident,
    /// One entry of an incident's timeline. The subject is the incident's id.
    TimelineEntry,
    /// An entry of the audit trail. The subject is what it is about, such as a cause or a replay.
    Action,
}

impl History {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Action => "action",
            Self::Alert => "alert",
            Self::Deploy => "deploy",
            Self::Throttle => "throttle",
            Self::Sample => "sample",
            Self::EndedSilence => "ended_silence",
            Self::Incident => "incident",
            Self::TimelineEntry => "timeline_entry",
        }
    }
}

/// The changes since the last successful commit.
#[derive(Default)]
pub struct Writes {
    /// The new JSON of each changed record, or `None` to delete it.
    records: BTreeMap<(Record, String), Option<String>>,
    journal: VecDeque<JournalRow>,
    pub(super) journal_bytes: usize,
    pub(super) checkpoint: Option<WaitingCheckpoint>,
    pub(super) changes: WaitingChanges,
    /// The dead letters to add to each chart count.
    inflow: HashMap<InflowKey, i64>,
    history: VecDeque<HistoryRow>,
    /// The old and the new name of each source to rename in the history.
    renamed_sources: Vec<(Name, Name)>,
    renamed_queues: Vec<RenamedQueue>,
    replay_items: Vec<ReplayItemRow>,
    pub(super) has_ended_replay: bool,
}

pub(super) struct WaitingCheckpoint {
    /// How many of the waiting journal rows the state includes.
    rows_covered: usize,
    pub state: Vec<u8>,
}

/// The primary key of the `inflow` table.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct InflowKey {
    step: Span,
    queue: i64,
    start: Time,
    series: i64,
}

struct RenamedQueue {
    source: Name,
    old: Name,
    new: Name,
}

struct HistoryRow {
    kind: History,
    subject: String,
    at: Time,
    body: String,
}

struct ReplayItemRow {
    replay: String,
    position: i64,
    body: String,
}

struct JournalRow {
    seen_at: Time,
    source: Name,
    identities: Vec<Identity>,
    events: Vec<u8>,
    details: JournalDetails,
}

pub(super) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data always encodes")
}

impl Writes {
    /// Stores a record, in place of any record of this kind with the same key.
    pub fn put(&mut self, kind: Record, key: impl ToString, value: &impl Serialize) {
        self.records.insert((kind, key.to_string()), Some(json(value)));
    }

    pub fn delete(&mut self, kind: Record, key: impl ToString) {
        self.records.insert((kind, key.to_string()), None);
    }

    /// Adds one batch to the journal. Its events must have the same source and the same `seen_at`.
    /// The changes of status among them must be sorted by position.
    pub fn journal(&mut self, events: &[Event], identities: Vec<Identity>, changes: Vec<PlacedChange>) {
        let mut changes = changes.into_iter().peekable();
        let row_count = events.len().div_ceil(MAX_EVENTS_PER_ROW);
        let mut identities = identities.chunks(identities.len().div_ceil(row_count.max(1)).max(1));
        for (index, events) in events.chunks(MAX_EVENTS_PER_ROW).enumerate() {
            let mut details = JournalDetails::default();
            for (position, event) in (index * MAX_EVENTS_PER_ROW..).zip(events) {
                while let Some(placed) = changes.next_if(|placed| placed.position <= position) {
                    self.status_change(&placed.source, &placed.queue, placed.change);
                }
                self.changes.on_event(event, &mut details);
            }
            let row = JournalRow {
                seen_at: events[0].seen_at,
                source: events[0].source.clone(),
                identities: identities.next().unwrap_or_default().to_vec(),
                events: journal::encode(events),
                details,
            };
            self.journal_bytes += row.events.len();
            self.journal.push_back(row);
        }
        for placed in changes {
            self.status_change(&placed.source, &placed.queue, placed.change);
        }
    }

    /// Changes the status of dead letters that are in the journal so far. `source` is the name that it has there.
    pub fn status_change(&mut self, source: &Name, queue: &Name, change: StatusChange) {
        self.changes.add(source, queue, change);
    }

    /// Adds a checkpoint: the detector's state after all events that have been added to the journal so far.
    pub fn checkpoint(&mut self, state: Vec<u8>) {
        self.checkpoint = Some(WaitingCheckpoint { rows_covered: self.journal.len(), state });
    }

    /// Adds dead letters to the charts, at each resolution that still keeps the time `at`.
    pub fn inflow(&mut self, queue: i64, series: i64, at: Time, count: u32, now: Time) {
        for (step, kept) in STEPS {
            if now - at <= kept {
                let key = InflowKey { step, queue, start: at.floor(step), series };
                *self.inflow.entry(key).or_default() += i64::from(count);
            }
        }
    }

    pub fn history(&mut self, kind: History, subject: &str, at: Time, body: &impl Serialize) {
        self.history.push_back(HistoryRow { kind, subject: subject.into(), at, body: json(body) });
    }

    /// Stores a sample of a cause. Each queue keeps its own, so that a busy queue does not push out those of another.
    pub fn sample(&mut self, cause: &str, source: &str, queue: &str, at: Time, body: &impl Serialize) {
        self.history(History::Sample, &format!("{cause} {source} {queue}"), at, body);
    }

    /// Gives a source its new name in the stored alerts, throttle changes and samples.
    pub fn rename_source_in_history(&mut self, old: &Name, new: &Name) {
        self.renamed_sources.push((old.clone(), new.clone()));
    }

    /// Gives a queue its new name in the rows of its dead letters. `source` is the name that it has in the journal.
    pub fn rename_queue_in_rows(&mut self, source: Name, old: Name, new: Name) {
        self.renamed_queues.push(RenamedQueue { source, old, new });
    }

    /// Stores one of the dead letters in a replay's plan.
    pub fn replay_item(&mut self, replay: &str, position: u64, item: &impl Serialize) {
        self.replay_items.push(ReplayItemRow { replay: replay.into(), position: position as i64, body: json(item) });
    }

    /// Marks a replay's planned items for deletion. They are deleted in small steps after the commit.
    pub fn delete_replay_items(&mut self, replay: &str) {
        self.put(Record::EndedReplay, replay, &());
        self.has_ended_replay = true;
    }

    /// The identities of a source's dead letters that are not yet committed.
    pub fn identities(&self, source: &Name) -> impl Iterator<Item = Identity> {
        self.journal.iter().filter(move |row| row.source == *source).flat_map(|row| row.identities.iter().copied())
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
            && self.journal.is_empty()
            && self.changes.is_empty()
            && self.checkpoint.is_none()
            && self.history.is_empty()
            && self.replay_items.is_empty()
    }

    /// Drops the least valuable changes, to limit memory while commits fail. Returns how many batches of events
    /// were dropped.
    pub fn shed(&mut self) -> usize {
        let mut dropped = 0;
        while self.journal_bytes > MAX_WAITING_BYTES || self.journal.len() > MAX_WAITING_ROWS {
            let Some(row) = self.journal.pop_front() else { break };
            self.journal_bytes -= row.events.len();
            self.changes.on_dropped(&row.details);
            dropped += 1;
        }
        self.changes.shed();
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint.rows_covered = checkpoint.rows_covered.saturating_sub(dropped);
        }
        if self.inflow.len() > MAX_WAITING_ROWS {
            let [.., (coarsest_step, _)] = STEPS;
            self.inflow.retain(|key, _| key.step == coarsest_step);
        }
        if self.history.len() > MAX_WAITING_HISTORY {
            self.history.retain(|row| row.kind != History::Sample);
        }
        dropped
    }

    /// The last journal row that the waiting checkpoint covers, if there is a checkpoint. Call it after `apply`.
    pub(super) fn checkpoint_seq(&self, transaction: &Transaction<'_>) -> rusqlite::Result<Option<i64>> {
        let Some(checkpoint) = &self.checkpoint else { return Ok(None) };
        let sql = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence";
        let last_seq: i64 = transaction.query_row(sql, [], |row| row.get(0))?;
        Ok(Some(last_seq - (self.journal.len() - checkpoint.rows_covered) as i64))
    }

    /// Writes everything except the checkpoint.
    pub(super) fn apply(&self, transaction: &Transaction<'_>) -> Result<(), LedgerError> {
        let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| transaction.prepare_cached(sql)?.execute(values);
        for ((kind, key), body) in &self.records {
            match body {
                Some(body) => run("REPLACE INTO records VALUES (?, ?, ?)", params![kind.as_str(), key, body])?,
                None => run("DELETE FROM records WHERE kind = ? AND key = ?", params![kind.as_str(), key])?,
            };
        }
        let mut rows = RowAppender::new(transaction)?;
        self.changes.store(transaction, rows.first_number)?;
        for row in &self.journal {
            let identities: Vec<u8> = row.identities.iter().flat_map(|identity| identity.0.to_le_bytes()).collect();
            run(
                "INSERT INTO journal (seen_at, source, identities, events) VALUES (?, ?, ?, ?)",
                params![row.seen_at.millis(), &*row.source, identities, row.events],
            )?;
            row.details.store(&mut rows, transaction.last_insert_rowid(), &row.source, row.seen_at, &row.events)?;
        }
        rows.finish()?;
        let mut add = transaction.prepare_cached(
            "INSERT INTO inflow VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count",
        )?;
        // In the order of the table, so that each page is visited once.
        let mut inflow: Vec<_> = self.inflow.iter().collect();
        inflow.sort_unstable();
        for (InflowKey { step, queue, start, series }, count) in inflow {
            add.execute(params![step.millis(), queue, start.millis(), series, count])?;
        }
        for HistoryRow { kind, subject, at, body } in &self.history {
            run(
                "INSERT INTO history (kind, subject, at, body) VALUES (?, ?, ?, ?)",
                params![kind.as_str(), subject, at.millis(), body],
            )?;
            if *kind == History::Sample {
                run(
                    "DELETE FROM history WHERE seq IN
                     (SELECT seq FROM history WHERE kind = ? AND subject = ? ORDER BY at DESC LIMIT -1 OFFSET ?)",
                    params![kind.as_str(), subject, SAMPLES_PER_CAUSE],
                )?;
            }
        }
        for (old, new) in &self.renamed_sources {
            let sql = "UPDATE history SET body = json_set(body, '$.source', ?2) WHERE body ->> 'source' = ?1";
            run(sql, params![&**old, &**new])?;
        }
        for RenamedQueue { source, old, new } in &self.renamed_queues {
            run(
                "UPDATE letter_groups SET queue = ? WHERE source = ? AND queue = ?",
                params![&**new, &**source, &**old],
            )?;
        }
        for ReplayItemRow { replay, position, body } in &self.replay_items {
            run("REPLACE INTO replay_items VALUES (?, ?, ?)", params![replay, position, body])?;
        }
        Ok(())
    }
}
