//! The queries on the ledger. They see only what has been committed.

use std::ops::RangeInclusive;

use rusqlite::{Connection, Params, Row, params};
use serde::de::DeserializeOwned;

use super::{History, LedgerError, Record, journal};
use crate::model::{Event, Identity, Span, Time};

/// About how many events `Reader::events` returns at a time. More need fewer queries, but more memory.
const EVENTS_PER_READ: usize = 2000;

/// A connection to the ledger.
pub struct Reader {
    pub(super) connection: Connection,
}

/// The number of dead letters that one series had in one step of a chart.
pub struct Bucket {
    pub start: Time,
    pub series: i64,
    pub count: u64,
}

type Result<T> = std::result::Result<T, LedgerError>;

impl Reader {
    pub fn record<T: DeserializeOwned>(&self, kind: Record, key: &str) -> Result<Option<T>> {
        let sql = "SELECT body FROM records WHERE kind = ? AND key = ?";
        Ok(self.bodies(sql, params![kind.as_str(), key])?.pop())
    }

    /// All records of one kind, sorted by key.
    pub fn records<T: DeserializeOwned>(&self, kind: Record) -> Result<Vec<T>> {
        self.bodies("SELECT body FROM records WHERE kind = ? ORDER BY key", [kind.as_str()])
    }

    /// The latest complete checkpoint of the detector, and the last journal row that it covers.
    pub fn checkpoint(&self) -> Result<Option<(i64, Vec<u8>)>> {
        let sql = "SELECT seq, bytes FROM checkpoint JOIN checkpoint_parts ON id BETWEEN first_part AND last_part
                   WHERE only = 1 ORDER BY id";
        let mut seq = None;
        let mut state = Vec::new();
        self.scan(sql, [], |row| {
            seq = Some(row.get(0)?);
            state.extend_from_slice(blob(row, 1)?);
            Ok(true)
        })?;
        Ok(seq.map(|seq| (seq, state)))
    }

    /// The number of the newest journal row, or 0 if the journal is empty.
    pub fn last_seq(&self) -> Result<i64> {
        Ok(self.connection.query_row("SELECT coalesce(max(seq), 0) FROM journal", [], |row| row.get(0))?)
    }

    /// The number of the newest journal row that was seen before a time, or 0 if there is none.
    pub fn last_seq_before(&self, time: Time) -> Result<i64> {
        let sql = "SELECT coalesce((SELECT seq FROM journal WHERE seen_at < ? ORDER BY seen_at DESC LIMIT 1), 0)";
        Ok(self.connection.query_row(sql, [time.millis()], |row| row.get(0))?)
    }

    /// The next events after the journal row `after`, up to the row `last`. It moves `after` to the last row that
    /// it read. The result is empty at the end.
    pub fn events(&self, after: &mut i64, last: i64) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        self.scan(
            "SELECT seq, source, seen_at, events FROM journal WHERE seq > ? AND seq <= ? ORDER BY seq",
            [*after, last],
            |row| {
                *after = row.get(0)?;
                events.extend(decode(row)?);
                Ok(events.len() < EVENTS_PER_READ)
            },
        )?;
        Ok(events)
    }

    /// Visits a source's batches that have identities, newest first, until `visit` returns false.
    /// It looks only at the newest 200,000 rows, so that a source with few events does not slow down a start.
    pub fn latest_events(&self, source: &str, mut visit: impl FnMut(Vec<Event>) -> bool) -> Result<()> {
        let sql = "SELECT seq, source, seen_at, events FROM journal
                   WHERE source = ? AND length(identities) > 0 AND seq > (SELECT max(seq) - 200000 FROM journal) ORDER BY seq DESC";
        self.scan(sql, [source], |row| Ok(visit(decode(row)?)))
    }

    /// Visits the identities of each batch that was seen since a time, newest first, until `visit` returns false.
    pub fn identities(
        &self,
        source: Option<&str>,
        since: Time,
        mut visit: impl FnMut(Time, &mut dyn Iterator<Item = Identity>) -> bool,
    ) -> Result<()> {
        let sql = "SELECT seen_at, identities FROM journal
                   WHERE seen_at >= ?1 AND (?2 IS NULL OR source = ?2) AND length(identities) > 0 ORDER BY seen_at DESC";
        self.scan(sql, params![since.millis(), source], |row| {
            let (words, _) = blob(row, 1)?.as_chunks();
            Ok(visit(Time::from_millis(row.get(0)?), &mut words.iter().map(|word| Identity(u64::from_le_bytes(*word)))))
        })
    }

    /// The time before which retention may have deleted events.
    pub fn horizon(&self) -> Result<Time> {
        Ok(self.record(Record::Setting, super::retention::HORIZON)?.unwrap_or_default())
    }

    /// Visits a queue's chart counts at one of the stored resolutions, oldest first.
    pub fn inflow(&self, step: Span, queue: i64, from: Time, mut visit: impl FnMut(Bucket)) -> Result<()> {
        let sql = "SELECT start, series, count FROM inflow WHERE step = ? AND queue = ? AND start >= ? ORDER BY start";
        self.scan(sql, [step.millis(), queue, from.millis()], |row| {
            visit(Bucket {
                start: Time::from_millis(row.get(0)?),
                series: row.get(1)?,
                count: row.get::<_, i64>(2)? as u64,
            });
            Ok(true)
        })
    }

    /// The history rows of one kind since a time, newest first.
    pub fn history<T: DeserializeOwned>(
        &self,
        kind: History,
        subject: Option<&str>,
        since: Time,
        limit: u32,
    ) -> Result<Vec<T>> {
        self.history_where(kind, subject, since..=Time::MAX, limit, Some)
    }

    /// The history rows of one kind in a period, newest first, as far as `select` lets them through.
    pub fn history_where<T: DeserializeOwned>(
        &self,
        kind: History,
        subject: Option<&str>,
        period: RangeInclusive<Time>,
        limit: u32,
        select: impl Fn(T) -> Option<T>,
    ) -> Result<Vec<T>> {
        let filter = if subject.is_some() { "subject = ?2" } else { "?2 IS NULL" };
        let sql = format!(
            "SELECT body FROM history WHERE kind = ?1 AND {filter} AND at BETWEEN ?3 AND ?4 ORDER BY at DESC, seq DESC"
        );
        let values = params![kind.as_str(), subject, period.start().millis(), period.end().millis()];
        self.bodies_where(&sql, values, limit as usize, select)
    }

    /// The history rows of one kind up to a time, newest first.
    pub fn history_until<T: DeserializeOwned>(&self, kind: History, until: Time, limit: u32) -> Result<Vec<T>> {
        self.history_where(kind, None, Time::EPOCH..=until, limit, Some)
    }

    /// The newest samples of a cause that pass `is_wanted`, newest first.
    pub fn samples<T: DeserializeOwned>(
        &self,
        cause: &str,
        limit: u32,
        is_wanted: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>> {
        // '!' is the character after the space, so the range holds the cause alone and with any queue.
        let sql = "SELECT body FROM history INDEXED BY history_by_subject
                   WHERE kind = ?1 AND subject >= ?2 AND subject < ?2 || '!' ORDER BY at DESC, seq DESC";
        let values = params![History::Sample.as_str(), cause];
        self.bodies_where(sql, values, limit as usize, |sample| Some(sample).filter(&is_wanted))
    }

    /// The items at these positions of a replay's plan. A missing item is an error.
    pub fn replay_items<T: DeserializeOwned>(&self, replay: &str, positions: &[u64]) -> Result<Vec<T>> {
        let sql = "SELECT body FROM replay_items WHERE replay = ? AND position = ?";
        let item = |position: &u64| {
            self.bodies(sql, params![replay, *position as i64])?
                .pop()
                .ok_or(rusqlite::Error::QueryReturnedNoRows.into())
        };
        positions.iter().map(item).collect()
    }

    /// Runs a query whose first column is JSON, and parses each row.
    fn bodies<T: DeserializeOwned>(&self, sql: &str, values: impl Params) -> Result<Vec<T>> {
        self.bodies_where(sql, values, usize::MAX, Some)
    }

    /// Like `bodies`, but it keeps only what `select` lets through, and stops when it has `limit` of those.
    fn bodies_where<T: DeserializeOwned>(
        &self,
        sql: &str,
        values: impl Params,
        limit: usize,
        select: impl Fn(T) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut bodies = Vec::new();
        self.scan(sql, values, |row| {
            if bodies.len() < limit {
                bodies.extend(select(serde_json::from_slice(blob(row, 0)?)?));
            }
            Ok(bodies.len() < limit)
        })?;
        Ok(bodies)
    }

    /// Runs a query, and visits its rows until `visit` returns false.
    fn scan(&self, sql: &str, values: impl Params, mut visit: impl FnMut(&Row<'_>) -> Result<bool>) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query(values)?;
        while let Some(row) = rows.next()?
            && visit(row)?
        {}
        Ok(())
    }
}

fn blob<'a>(row: &'a Row<'_>, column: usize) -> Result<&'a [u8]> {
    row.get_ref(column)?.as_bytes().map_err(|_| LedgerError::Journal)
}

fn decode(row: &Row<'_>) -> Result<Vec<Event>> {
    journal::decode(&row.get::<_, String>(1)?.into(), Time::from_millis(row.get(2)?), blob(row, 3)?)
}
