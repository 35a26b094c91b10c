//! Changes that await the next commit.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use rusqlite::{Transaction, params};
use serde::Serialize;

use super::journal;
use crate::model::{Event, Identity, Name, Span, Time};

/// The steps at which inflow is kept, each with how long.
pub const STEPS: [(Span, Span); 3] = [
    (Span::from_secs(10), Span::from_hours(3)),
    (Span::from_mins(5), Span::from_days(8)),
    (Span::from_hours(2), Span::from_days(92)),
];

/// While commits fail, the oldest events beyond this give way. Totals and cursors never do.
const MAX_WAITING_BYTES: usize = 24 << 20;
const MAX_WAITING_ROWS: usize = 200_000;
/// How many samples of one cause are kept for each queue.
const SAMPLES_PER_CAUSE: i64 = 5;

/// The kinds of record. Their names are stored.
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
    Replay,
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
            Self::Replay => "replay",
            Self::Session => "session",
        }
    }
}

/// The kinds of history. Their names are stored.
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
    /// Someone marked a cause as resolved. The subject is the cause.
    ResolvedMark,
    /// Someone ended a silence early. The subject is the silence's id.
    EndedSilence,
}

impl History {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Alert => "alert",
            Self::Deploy => "deploy",
            Self::Throttle => "throttle",
            Self::Sample => "sample",
            Self::ResolvedMark => "resolved_mark",
            Self::EndedSilence => "ended_silence",
        }
    }
}

#[derive(Default)]
pub struct Writes {
    records: BTreeMap<(Record, String), Option<String>>,
    journal: VecDeque<JournalRow>,
    journal_bytes: usize,
    /// With how many of the waiting journal rows it covers.
    checkpoint: Option<(usize, Vec<u8>)>,
    inflow: HashMap<(Span, i64, Time, i64), i64>,
    history: VecDeque<(History, String, Time, String)>,
    replay_items: Vec<(String, i64, String)>,
    ended_replays: Vec<String>,
}

struct JournalRow {
    seen_at: Time,
    source: Name,
    identities: Vec<Identity>,
    events: Vec<u8>,
}

pub(super) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data always encodes")
}

impl Writes {
    pub fn put(&mut self, kind: Record, key: impl ToString, value: &impl Serialize) {
        self.records.insert((kind, key.to_string()), Some(json(value)));
    }

    pub fn delete(&mut self, kind: Record, key: impl ToString) {
        self.records.insert((kind, key.to_string()), None);
    }

    /// The events share a source and a `seen_at`.
    pub fn journal(&mut self, events: &[Event], identities: Vec<Identity>) {
        let Some(Event { seen_at, source, .. }) = events.first() else { return };
        let row = JournalRow { seen_at: *seen_at, source: source.clone(), identities, events: journal::encode(events) };
        self.journal_bytes += row.events.len();
        self.journal.push_back(row);
    }

    /// The detector's state after every event journalled so far.
    pub fn checkpoint(&mut self, state: Vec<u8>) {
        self.checkpoint = Some((self.journal.len(), state));
    }

    pub fn inflow(&mut self, queue: i64, series: i64, at: Time, count: u32, now: Time) {
        for (step, _) in STEPS.into_iter().filter(|(_, kept)| now - at <= *kept) {
            *self.inflow.entry((step, queue, at.floor(step), series)).or_default() += i64::from(count);
        }
    }

    pub fn history(&mut self, kind: History, subject: &str, at: Time, body: &impl Serialize) {
        self.history.push_back((kind, subject.into(), at, json(body)));
    }

    /// Stores a sample of a cause. Each queue keeps its own, so that a busy queue does not push out those of another.
    pub fn sample(&mut self, cause: &str, source: &str, queue: &str, at: Time, body: &impl Serialize) {
        self.history(History::Sample, &format!("{cause} {source} {queue}"), at, body);
    }

    pub fn replay_item(&mut self, replay: &str, position: u64, item: &impl Serialize) {
        self.replay_items.push((replay.into(), position as i64, json(item)));
    }

    pub fn delete_replay_items(&mut self, replay: &str) {
        self.ended_replays.push(replay.into());
    }

    /// The identities of a source's deaths that are not yet committed.
    pub fn identities(&self, source: &Name) -> impl Iterator<Item = Identity> {
        self.journal.iter().filter(move |row| row.source == *source).flat_map(|row| row.identities.iter().copied())
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
            && self.journal.is_empty()
            && self.checkpoint.is_none()
            && self.history.is_empty()
            && self.replay_items.is_empty()
    }

    /// Bounds the memory that detail takes while commits fail. Returns how many batches of events were dropped.
    pub fn shed(&mut self) -> usize {
        let mut dropped = 0;
        while self.journal_bytes > MAX_WAITING_BYTES || self.journal.len() > MAX_WAITING_ROWS {
            self.journal_bytes -= self.journal.pop_front().map_or(0, |row| row.events.len());
            dropped += 1;
        }
        if let Some((covered, _)) = &mut self.checkpoint {
            *covered = covered.saturating_sub(dropped);
        }
        if self.inflow.len() > MAX_WAITING_ROWS {
            self.inflow.retain(|(step, ..), _| *step == STEPS[STEPS.len() - 1].0);
        }
        if self.history.len() > MAX_WAITING_ROWS / 100 {
            self.history.retain(|(kind, ..)| *kind != History::Sample);
        }
        dropped
    }

    pub(super) fn apply(&self, transaction: &Transaction<'_>) -> rusqlite::Result<()> {
        let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| transaction.prepare_cached(sql)?.execute(values);
        for ((kind, key), body) in &self.records {
            match body {
                Some(body) => run("REPLACE INTO records VALUES (?, ?, ?)", params![kind.as_str(), key, body])?,
                None => run("DELETE FROM records WHERE kind = ? AND key = ?", params![kind.as_str(), key])?,
            };
        }
        for row in &self.journal {
            let identities: Vec<u8> = row.identities.iter().flat_map(|identity| identity.0.to_le_bytes()).collect();
            run(
                "INSERT INTO journal (seen_at, source, identities, events) VALUES (?, ?, ?, ?)",
                params![row.seen_at.millis(), &*row.source, identities, row.events],
            )?;
        }
        if let Some((covered, state)) = &self.checkpoint {
            run(
                "REPLACE INTO checkpoint SELECT 1, coalesce(max(seq), 0) - ?, ? FROM sqlite_sequence",
                params![(self.journal.len() - covered) as i64, state],
            )?;
        }
        let mut add = transaction.prepare_cached(
            "INSERT INTO inflow VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count",
        )?;
        let mut inflow: Vec<_> = self.inflow.iter().collect();
        inflow.sort_unstable();
        for ((step, queue, start, series), count) in inflow {
            add.execute(params![step.millis(), queue, start.millis(), series, count])?;
        }
        for (kind, subject, at, body) in &self.history {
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
        for (replay, position, body) in &self.replay_items {
            run("REPLACE INTO replay_items VALUES (?, ?, ?)", params![replay, position, body])?;
        }
        for replay in &self.ended_replays {
            run("DELETE FROM replay_items WHERE replay = ?", params![replay])?;
        }
        Ok(())
    }
}
