//! Queries on what has been committed.

use rusqlite::{Connection, OptionalExtension, Params, Row, params};
use serde::de::DeserializeOwned;

use super::{History, LedgerError, Record, journal};
use crate::model::{Event, Identity, Span, Time};

pub struct Reader {
    pub(super) connection: Connection,
}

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

    /// In order of key.
    pub fn records<T: DeserializeOwned>(&self, kind: Record) -> Result<Vec<T>> {
        self.bodies("SELECT body FROM records WHERE kind = ? ORDER BY key", [kind.as_str()])
    }

    pub fn checkpoint(&self) -> Result<Option<(i64, Vec<u8>)>> {
        Ok(self.connection.query_row("SELECT seq, state FROM checkpoint", [], |row| row.try_into()).optional()?)
    }

    pub fn last_seq(&self) -> Result<i64> {
        Ok(self.connection.query_row("SELECT coalesce(max(seq), 0) FROM journal", [], |row| row.get(0))?)
    }

    /// The next few thousand events after the journal row `after`, which moves on, up to the row `last`. Empty at the end.
    pub fn events(&self, after: &mut i64, last: i64) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        self.scan(
            "SELECT seq, source, seen_at, events FROM journal WHERE seq > ? AND seq <= ? ORDER BY seq",
            [*after, last],
            |row| {
                *after = row.get(0)?;
                events.extend(decode(row)?);
                Ok(events.len() < 2000)
            },
        )?;
        Ok(events)
    }

    /// One source's batches, newest first, for as long as `visit` says so.
    pub fn latest_events(&self, source: &str, mut visit: impl FnMut(Vec<Event>) -> bool) -> Result<()> {
        let sql = "SELECT seq, source, seen_at, events FROM journal
                   WHERE source = ? AND length(identities) > 0 AND seq > (SELECT max(seq) - 200000 FROM journal) ORDER BY seq DESC";
        self.scan(sql, [source], |row| Ok(visit(decode(row)?)))
    }

    /// The identities in each batch seen since a time, newest first, for as long as `visit` says so.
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

    /// Events seen before this may have been deleted.
    pub fn horizon(&self) -> Result<Time> {
        Ok(self.record(Record::Setting, super::retention::HORIZON)?.unwrap_or_default())
    }

    /// A queue's inflow at one of the stored steps, in order of time.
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

    /// Newest first.
    pub fn history<T: DeserializeOwned>(
        &self,
        kind: History,
        subject: Option<&str>,
        since: Time,
        limit: u32,
    ) -> Result<Vec<T>> {
        let filter = if subject.is_some() { "subject = ?2" } else { "?2 IS NULL" };
        let sql = format!(
            "SELECT body FROM history WHERE kind = ?1 AND {filter} AND at >= ?3 ORDER BY at DESC, seq DESC LIMIT ?4"
        );
        self.bodies(&sql, params![kind.as_str(), subject, since.millis(), limit])
    }

    /// The newest samples of a cause, newest first. Each of `source` and `queue` that is given must match.
    pub fn samples<T: DeserializeOwned>(
        &self,
        cause: &str,
        source: Option<&str>,
        queue: Option<&str>,
        limit: u32,
    ) -> Result<Vec<T>> {
        // '!' is the character after the space, so the range holds the cause alone and with any queue.
        let sql = "SELECT body FROM history INDEXED BY history_by_subject
                   WHERE kind = ?1 AND subject >= ?2 AND subject < ?2 || '!'
                     AND (?3 IS NULL OR body ->> 'source' = ?3) AND (?4 IS NULL OR body ->> 'queue' = ?4)
                   ORDER BY at DESC, seq DESC LIMIT ?5";
        self.bodies(sql, params![History::Sample.as_str(), cause, source, queue, limit])
    }

    pub fn replay_items<T: DeserializeOwned>(&self, replay: &str, positions: &[u64]) -> Result<Vec<T>> {
        let sql = "SELECT body FROM replay_items WHERE replay = ? AND position = ?";
        let item = |position: &u64| {
            self.bodies(sql, params![replay, *position as i64])?
                .pop()
                .ok_or(rusqlite::Error::QueryReturnedNoRows.into())
        };
        positions.iter().map(item).collect()
    }

    fn bodies<T: DeserializeOwned>(&self, sql: &str, values: impl Params) -> Result<Vec<T>> {
        let mut bodies = Vec::new();
        self.scan(sql, values, |row| {
            bodies.push(serde_json::from_slice(blob(row, 0)?)?);
            Ok(true)
        })?;
        Ok(bodies)
    }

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
