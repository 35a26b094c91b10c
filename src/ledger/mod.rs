//! The embedded SQLite file. Changes gather in [`Writes`] and become durable together.

mod config;
mod journal;
mod reader;
mod retention;
mod writes;

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OpenFlags};

pub use config::LedgerConfig;
pub use reader::{Bucket, Reader};
pub use writes::{History, Record, STEPS, Writes};

const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];
/// "dlqd" in ASCII.
const APPLICATION_ID: i32 = 0x646c_7164;
const FILE_NAME: &str = "ledger.sqlite";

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
        match &self {
            Self::Sqlite(error)
                if !matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) =>
            {
                OpenError::Other(path, self)
            }
            _ => OpenError::Damaged(path, self.to_string()),
        }
    }
}

pub struct Ledger {
    /// Kept through a failed commit, so that nothing is lost while the disk is full.
    pub writes: Writes,
    reader: Reader,
    path: PathBuf,
    _lock: File,
}

impl Ledger {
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
        migrate(&mut connection, version).map_err(sqlite_error)?;
        Ok(Self { writes: Writes::default(), reader: Reader { connection }, path, _lock: lock })
    }

    /// Reads what has been committed, on the writer's connection.
    pub fn read(&self) -> &Reader {
        &self.reader
    }

    /// A connection of its own, so that long reads never hold up the writer.
    pub fn open_reader(&self) -> Result<Reader, LedgerError> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        Ok(Reader { connection: Connection::open_with_flags(&self.path, flags)? })
    }

    pub fn commit(&mut self) -> Result<(), LedgerError> {
        if !self.writes.is_empty() {
            let transaction = self.reader.connection.transaction()?;
            self.writes.apply(&transaction)?;
            transaction.commit()?;
            self.writes = Writes::default();
        }
        Ok(())
    }
}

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
