//! The ledger: the SQLite file that holds everything that dlqd must remember across restarts.
//!
//! The engine collects changes in [`Writes`], and [`Ledger::commit`] makes them durable in one transaction.
//! [`Reader`] has the queries. [`Ledger::maintain`] stores checkpoints and deletes old data in small steps.
//! `letters` has the rows of single dead letters.

mod checkpoint;
mod config;
mod journal;
mod letters;
mod maintenance;
mod reader;
mod retention;
#[cfg(test)]
mod tests;
mod writes;

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OpenFlags};

use checkpoint::UnfinishedCheckpoint;
pub use config::LedgerConfig;
use maintenance::Maintenance;
pub use reader::Reader;
pub use writes::{History, Record, STEPS, Writes};

/// The scripts that build the schema. The format of a ledger is the number of scripts that have run on it.
const MIGRATIONS: [&str; 3] =
    [include_str!("migrations/1.sql"), include_str!("migrations/2.sql"), include_str!("migrations/3.sql")];
/// Marks a SQLite file as a ledger. It is "dlqd" in ASCII.
const APPLICATION_ID: i32 = 0x646c_7164;
/// It is more than the number of different statements, so that none is compiled twice.
const CACHED_STATEMENTS: usize = 100;
const FILE_NAME: &str = "ledger.sqlite";

/// Why dlqd cannot start with a data folder. Each message tells the operator what to do.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another dlqd is using the data folder {0}: stop it, or give this one its own --data-dir")]
    InUse(PathBuf),
    #[error("cannot use the data folder {0}: {1}")]
    Folder(PathBuf, io::Error),
    #[error(
        "{0} was written by a newer dlqd (format {1}) and was left untouched: upgrade dlqd, or use another --data-dir"
    )]
    Newer(PathBuf, i64),
    #[error(
        "{0} is damaged or is not a ledger ({1}) and was left untouched: restore a backup, or move the folder aside to start afresh"
    )]
    Damaged(PathBuf, String),
    #[error("cannot open {0}: {1}")]
    Other(PathBuf, LedgerError),
}

/// Why a read or a write failed.
#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error("a record does not parse: {0}")]
    Record(#[from] serde_json::Error),
    #[error("a journal row does not parse")]
    Journal,
}

impl LedgerError {
    /// Explains an error that was met while opening or loading the ledger in `folder`.
    pub fn on_opening(self, folder: &Path) -> OpenError {
        let path = folder.join(FILE_NAME);
        let is_damage = match &self {
            Self::Sqlite(error) => {
                matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
            }
            Self::Record(_) | Self::Journal => true,
        };
        if is_damage { OpenError::Damaged(path, self.to_string()) } else { OpenError::Other(path, self) }
    }
}

/// An open ledger. Only one process at a time can open a data folder.
pub struct Ledger {
    /// The changes that wait for the next commit. They stay here if a commit fails, as when the disk is full.
    pub writes: Writes,
    reader: Reader,
    maintenance: Maintenance,
    path: PathBuf,
    _lock: File,
}

impl Ledger {
    /// Opens or creates the ledger in `folder`, and migrates it to the current format.
    pub fn open(folder: &Path) -> Result<Self, OpenError> {
        let folder_error = |error| OpenError::Folder(folder.to_owned(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(folder_error)?;
        let lock = File::create(folder.join("lock")).map_err(folder_error)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError::InUse(folder.to_owned()),
            TryLockError::Error(error) => folder_error(error),
        })?;

        let path = folder.join(FILE_NAME);
        let sqlite_error = |error| LedgerError::Sqlite(error).on_opening(folder);
        let mut connection = Connection::open(&path).map_err(sqlite_error)?;
        let identify = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version";
        let (application, version, tables): (i32, i64, i64) =
            connection.query_row(identify, [], |row| row.try_into()).map_err(sqlite_error)?;
        if application != APPLICATION_ID && tables > 0 {
            return Err(OpenError::Damaged(path, "it belongs to another program".into()));
        }
        if version > MIGRATIONS.len() as i64 {
            return Err(OpenError::Newer(path, version));
        }
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        migrate(&mut connection, version).map_err(sqlite_error)?;
        let reader = Reader { connection };
        Ok(Self { writes: Writes::default(), reader, maintenance: Maintenance::new(), path, _lock: lock })
    }

    /// Reads what has been committed, on the writer's connection.
    pub fn read(&self) -> &Reader {
        &self.reader
    }

    /// Opens a separate read-only connection, so that long reads do not hold up the writer.
    pub fn open_reader(&self) -> Result<Reader, LedgerError> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&self.path, flags)?;
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        Ok(Reader { connection })
    }

    /// Makes all waiting changes durable in one transaction. A checkpoint is only started here, and
    /// [`Self::maintain`] stores it.
    pub fn commit(&mut self) -> Result<(), LedgerError> {
        if self.writes.is_empty() {
            return Ok(());
        }
        let transaction = self.reader.connection.transaction()?;
        self.writes.apply(&transaction)?;
        let checkpoint_seq = self.writes.checkpoint_seq(&transaction)?;
        transaction.commit()?;

        let committed = std::mem::take(&mut self.writes);
        self.maintenance.on_events_committed(committed.journal_bytes);
        self.maintenance.rows.on_commit(committed.changes.row_count());
        if committed.has_ended_replay {
            self.maintenance.on_replay_ended();
        }
        if let Some((seq, checkpoint)) = checkpoint_seq.zip(committed.checkpoint) {
            self.maintenance.start_checkpoint(UnfinishedCheckpoint::new(seq, checkpoint.state));
        }
        Ok(())
    }
}

/// Sets up the connection, and brings a ledger of the format `from` to the current format.
fn migrate(connection: &mut Connection, from: i64) -> rusqlite::Result<()> {
    if from == 0 {
        connection.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    }
    // FULL, because an acknowledged event must survive a power cut as well as a crash.
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
         PRAGMA journal_size_limit = 4194304;",
    )?;
    for (version, script) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > from) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(script)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}
