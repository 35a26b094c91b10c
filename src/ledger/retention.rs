//! Deletes old detail, by age and by size.

use rusqlite::{Connection, OptionalExtension, params};

use super::{History, Ledger, LedgerConfig, LedgerError, Record, STEPS};
use crate::model::{Span, Time};

pub(super) const HORIZON: &str = "horizon";
const HISTORY_KEPT: Span = STEPS[STEPS.len() - 1].1;
const MAX_SAMPLES: i64 = 5000;
/// The write-ahead log and the batch that crosses the line come on top of the pages in use.
const HEADROOM: i64 = 8 << 20;

impl Ledger {
    /// Cheap enough to ask after every commit.
    pub fn is_full(&self, config: &LedgerConfig) -> Result<bool, LedgerError> {
        Ok(used_bytes(&self.reader.connection)? > allowance(config))
    }

    /// Whether most of the journal is newer than the checkpoint, and so cannot be deleted.
    pub fn needs_checkpoint(&self) -> Result<bool, LedgerError> {
        let sql = "SELECT coalesce((SELECT seq FROM checkpoint), 0) * 2
                   <= coalesce((SELECT min(seq) FROM journal) + (SELECT max(seq) FROM journal), -1)";
        Ok(self.reader.connection.query_row(sql, [], |row| row.get(0))?)
    }

    pub fn used_bytes(&self) -> Result<i64, LedgerError> {
        Ok(used_bytes(&self.reader.connection)?)
    }

    /// Deletes what has outlived its time. `queues` are the ids under which inflow is stored.
    pub fn expire(&mut self, config: &LedgerConfig, queues: &[i64], now: Time) -> Result<(), LedgerError> {
        let transaction = self.reader.connection.transaction()?;
        let expired = "SELECT max(seq) FROM journal INDEXED BY journal_by_time WHERE seen_at < ?";
        if let Some(seq) = transaction.query_row(expired, [(now - config.retention).millis()], |row| row.get(0))? {
            cut_journal(&transaction, seq)?;
        }
        for (step, kept) in STEPS {
            let mut delete =
                transaction.prepare_cached("DELETE FROM inflow WHERE step = ? AND queue = ? AND start < ?")?;
            for queue in queues {
                delete.execute([step.millis(), *queue, (now - kept).floor(step).millis()])?;
            }
        }
        for kind in [History::Alert, History::Deploy, History::Throttle, History::ResolvedMark, History::EndedSilence] {
            let values = params![kind.as_str(), (now - HISTORY_KEPT).millis()];
            transaction.execute("DELETE FROM history WHERE kind = ? AND at < ?", values)?;
        }
        transaction.execute(
            "DELETE FROM history WHERE seq IN (SELECT seq FROM history WHERE kind = ? ORDER BY at DESC LIMIT -1 OFFSET ?)",
            params![History::Sample.as_str(), MAX_SAMPLES],
        )?;
        Ok(transaction.commit()?)
    }

    /// Deletes the oldest events, and after them the oldest samples and finest charts, until there is room again.
    pub fn make_room(&mut self, config: &LedgerConfig) -> Result<(), LedgerError> {
        let transaction = self.reader.connection.transaction()?;
        // Small bites keep each pause short.
        let target = allowance(config) - (allowance(config) / 10).min(16 << 20);
        while let excess @ 1.. = used_bytes(&transaction)? - target {
            let enough = "SELECT seq, length(events) + length(identities) + 40 FROM journal
                          WHERE seq <= (SELECT seq FROM checkpoint) ORDER BY seq";
            let mut last = None;
            let mut freed = 0;
            for row in transaction.prepare_cached(enough)?.query_map([], |row| <(i64, i64)>::try_from(row))? {
                let (seq, bytes) = row?;
                last = Some(seq);
                freed += bytes;
                if freed >= excess {
                    break;
                }
            }
            match last {
                Some(seq) => cut_journal(&transaction, seq)?,
                None if thin_out(&transaction)? => {}
                None => break,
            }
        }
        transaction.commit()?;
        // The file is larger than its limit only after the limit was lowered.
        let connection = &self.reader.connection;
        let file_bytes: i64 = connection.query_row(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
            [],
            |row| row.get(0),
        )?;
        if file_bytes > config.max_bytes() {
            connection.prepare("PRAGMA incremental_vacuum")?.query_map([], |_| Ok(()))?.try_for_each(|step| step)?;
        }
        Ok(())
    }
}

fn allowance(config: &LedgerConfig) -> i64 {
    config.max_bytes() - HEADROOM
}

fn used_bytes(connection: &Connection) -> rusqlite::Result<i64> {
    let pragma = |sql| connection.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0));
    Ok((pragma("PRAGMA page_count")? - pragma("PRAGMA freelist_count")?) * pragma("PRAGMA page_size")?)
}

/// Deletes rows up to `seq`, but none that the checkpoint has yet to cover.
fn cut_journal(connection: &Connection, seq: i64) -> rusqlite::Result<()> {
    let last =
        "SELECT seq, seen_at FROM journal WHERE seq <= min(?, (SELECT seq FROM checkpoint)) ORDER BY seq DESC LIMIT 1";
    if let Some((seq, seen_at)) = connection.query_row(last, [seq], |row| <(i64, i64)>::try_from(row)).optional()? {
        connection.execute("DELETE FROM journal WHERE seq <= ?", [seq])?;
        let horizon = super::writes::json(&Time::from_millis(seen_at + 1));
        connection.execute("REPLACE INTO records VALUES (?, ?, ?)", [Record::Setting.as_str(), HORIZON, &horizon])?;
    }
    Ok(())
}

/// Deletes the older half of the first kind of detail that has any left. False when none has.
fn thin_out(connection: &Connection) -> rusqlite::Result<bool> {
    let history =
        "DELETE FROM history WHERE kind = ?1 AND at <= (SELECT (min(at) + max(at)) / 2 FROM history WHERE kind = ?1)";
    let inflow = "DELETE FROM inflow WHERE step = ?1 AND start <= (SELECT (min(start) + max(start)) / 2 FROM inflow WHERE step = ?1)";
    let [fine, middle, coarse] = STEPS.map(|(step, _)| [step.millis()]);
    Ok(connection.execute(inflow, fine)? > 0
        || connection.execute(history, [History::Sample.as_str()])? > 0
        || connection.execute(inflow, middle)? > 0
        || connection.execute(history, [History::Throttle.as_str()])? > 0
        || connection.execute(inflow, coarse)? > 0
        || connection.execute(history, [History::Alert.as_str()])? > 0)
}
