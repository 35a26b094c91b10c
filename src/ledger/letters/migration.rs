//! Gives rows to the dead letters that an earlier version of dlqd stored in the journal.
//!
//! It runs at the start, before any new row. Each transaction stores some rows together with how far it has come, so
//! after a crash it goes on from there. The old rows have the status `unknown` until their source has looked.

use std::time::{Duration, Instant};

use rusqlite::Connection;
use tracing::info;

use super::append::{NewRow, RowAppender};
use super::history::names_one_job;
use super::{Result, index};
use crate::intake::HashKey;
use crate::ledger::journal::StoredDeath;
use crate::ledger::{Ledger, LedgerError};
use crate::letters::LetterStatus;
use crate::model::{PUSH, Time, UNKNOWN};

/// How much of the journal one transaction reads. More would be a little faster, and a crash would lose more work.
const BYTES_PER_TRANSACTION: usize = 2 << 20;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

impl Ledger {
    /// Gives rows to the old dead letters that have none yet, and logs its progress.
    pub fn migrate_letters(&mut self, key: HashKey) -> Result<()> {
        let connection = &mut self.reader.connection;
        let sql =
            "SELECT migrated_seq, last_old_seq, coalesce((SELECT min(seq) - 1 FROM journal), 0) FROM letter_progress";
        let (mut done, last, start): (i64, i64, i64) = connection.query_row(sql, [], |row| row.try_into())?;
        if done >= last {
            return Ok(());
        }
        let mut reported_at = None::<Instant>;
        while done < last {
            if reported_at.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
                let percent = (done - start) * 100 / (last - start).max(1);
                info!("upgrading the ledger, so that old dead letters can be listed: {percent}% done");
                reported_at = Some(Instant::now());
            }
            let transaction = connection.transaction()?;
            done = add_rows_after(&transaction, done, last, key)?;
            index::step(&transaction, &mut None, i64::MAX)?;
            transaction.execute("UPDATE letter_progress SET migrated_seq = ?", [done])?;
            transaction.commit()?;
        }
        info!("the ledger is upgraded");
        Ok(())
    }
}

/// Gives rows to the deaths in some journal rows after `done`. Returns the last journal row that it has dealt with.
fn add_rows_after(connection: &Connection, done: i64, last: i64, key: HashKey) -> Result<i64> {
    let mut rows = RowAppender::new(connection)?;
    let sql = "SELECT seq, source, seen_at, events, length(identities) > 0 FROM journal WHERE seq > ? AND seq <= ? ORDER BY seq";
    let mut statement = connection.prepare_cached(sql)?;
    let mut journal = statement.query([done, last])?;
    let mut bytes_read = 0;
    let mut reached = last;
    while let Some(row) = journal.next()? {
        let seq = row.get(0)?;
        let source: String = row.get(1)?;
        // Deaths without identities are RabbitMQ's. Their ids may be shared, so a key would need the content too.
        let has_keys: bool = row.get(4)?;
        let bytes = row.get_ref(3)?.as_blob().map_err(|_| LedgerError::Journal)?;
        rows.append(seq, &source, Time::from_millis(row.get(2)?), bytes, |death, job_type| {
            if is_count_only(&source, death, job_type) {
                return None;
            }
            let key = death.id.filter(|id| has_keys && names_one_job(id)).map(|id| key.letter_key(id));
            Some(NewRow { status: LetterStatus::Unknown, key, stack: None })
        })?;
        bytes_read += bytes.len();
        if bytes_read >= BYTES_PER_TRANSACTION {
            reached = seq;
            break;
        }
    }
    rows.finish()?;
    Ok(reached)
}

/// Whether a source saw only that its queue grew, and no dead letter.
fn is_count_only(source: &str, death: &StoredDeath<'_>, job_type: &str) -> bool {
    death.count != 1 || (source != PUSH && death.id.is_none() && death.error.is_empty() && job_type == UNKNOWN)
}
