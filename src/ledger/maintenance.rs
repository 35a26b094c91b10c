//! The ledger's background work: storing checkpoints, deleting old data, and keeping the file under its size limit.
//!
//! All of it runs on the engine's thread, between commits. Each call of [`Ledger::maintain`] therefore does only a
//! small, fixed amount of work, however much is waiting.

use std::collections::VecDeque;

use rusqlite::Connection;

use super::checkpoint::{UnfinishedCheckpoint, delete_unused_part};
use super::letters::RowUpkeep;
use super::retention::{Deletion, JOURNAL_BYTES_PER_STEP, StepResult, delete_oldest_events};
use super::{Ledger, LedgerConfig, LedgerError};
use crate::model::Time;

/// The part of the size limit that is kept free for the write-ahead log and for the batch that crosses the limit.
const HEADROOM_BYTES: i64 = 8 << 20;
/// A full ledger frees a tenth of its space, but no more than this. More would drop events earlier than needed,
/// and less would make it delete after nearly every commit.
const MAX_SPARE_BYTES: i64 = 16 << 20;
/// A full ledger asks for an early checkpoint only if that lets it delete this much. Without a minimum, a ledger
/// that cannot shrink would write a checkpoint after every commit.
const MIN_BYTES_FOR_EARLY_CHECKPOINT: i64 = 1 << 20;
/// The most free pages, of 4 KiB each, that one step returns to the file system.
const MAX_VACUUM_PAGES: i64 = 512;
/// SQLite searches its list of free pages for each page that it returns. This limits the list entries that one
/// step may search, so a step returns fewer pages while the list is long.
const MAX_VACUUM_SEARCH: i64 = 100_000_000;

/// The background work that is waiting.
pub(super) struct Maintenance {
    pub rows: RowUpkeep,
    checkpoint: Option<UnfinishedCheckpoint>,
    may_have_unused_parts: bool,
    deletions: VecDeque<Deletion>,
    shrinking: Shrinking,
    /// Whether the file is too large and has free pages to return.
    vacuuming: bool,
    /// The size of the events in the latest commit.
    last_commit_bytes: i64,
    bytes_since_checkpoint: i64,
}

/// How far the ledger is with making room under its size limit.
enum Shrinking {
    /// The ledger has room.
    NotNeeded,
    /// It is deleting its oldest events.
    Events,
    /// No event can be deleted, so it is working through these deletions of charts, samples and history.
    OtherData(VecDeque<Deletion>),
    /// Nothing is left to delete. New events are still deleted as soon as a checkpoint covers them.
    Exhausted,
}

impl Maintenance {
    /// The state at a start. It looks for the work that an earlier run may have left unfinished.
    pub fn new() -> Self {
        Self {
            rows: RowUpkeep::new(),
            checkpoint: None,
            may_have_unused_parts: true,
            deletions: VecDeque::from([Deletion::EndedReplayItems]),
            shrinking: Shrinking::NotNeeded,
            vacuuming: false,
            last_commit_bytes: 0,
            bytes_since_checkpoint: MIN_BYTES_FOR_EARLY_CHECKPOINT,
        }
    }

    pub fn on_events_committed(&mut self, bytes: usize) {
        self.last_commit_bytes = bytes as i64;
        self.bytes_since_checkpoint += bytes as i64;
    }

    pub fn on_replay_ended(&mut self) {
        self.deletions.push_back(Deletion::EndedReplayItems);
    }

    /// Starts to store a checkpoint. It replaces any checkpoint that is still unfinished.
    pub fn start_checkpoint(&mut self, checkpoint: UnfinishedCheckpoint) {
        self.checkpoint = Some(checkpoint);
        self.may_have_unused_parts = true;
        self.bytes_since_checkpoint = 0;
    }

    /// Writes one part of the new checkpoint, or else deletes one part of an old one.
    fn step_checkpoint(&mut self, connection: &mut Connection) -> rusqlite::Result<()> {
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint.write_next_part(connection)?;
            self.checkpoint.take_if(|checkpoint| checkpoint.is_finished());
        } else if self.may_have_unused_parts {
            self.may_have_unused_parts = delete_unused_part(connection)?;
        }
        Ok(())
    }

    /// Takes one step towards the size limit, if the ledger is over it.
    fn step_shrinking(&mut self, connection: &Connection, config: &LedgerConfig, now: Time) -> rusqlite::Result<()> {
        let used = FileSize::read(connection)?.used_bytes();
        let allowed = allowed_bytes(config);
        let target = allowed - (allowed / 10).min(MAX_SPARE_BYTES);
        let has_started = !matches!(self.shrinking, Shrinking::NotNeeded);
        if used <= target || (used <= allowed && !has_started) {
            self.shrinking = Shrinking::NotNeeded;
            return Ok(());
        }
        // A step must delete more than a commit adds, or a storm of large batches would outgrow the limit.
        let step_bytes = JOURNAL_BYTES_PER_STEP.max(2 * self.last_commit_bytes);
        if delete_oldest_events(connection, i64::MAX, step_bytes.min(used - target))? == StepResult::MoreLeft {
            self.shrinking = Shrinking::Events;
            return Ok(());
        }
        // A checkpoint that is under way or due will free space, so no other data has to go yet.
        let checkpoint_will_help =
            self.may_have_unused_parts || self.bytes_since_checkpoint >= MIN_BYTES_FOR_EARLY_CHECKPOINT;
        match &mut self.shrinking {
            _ if checkpoint_will_help => self.shrinking = Shrinking::Events,
            Shrinking::NotNeeded | Shrinking::Events => {
                self.shrinking = Shrinking::OtherData(Deletion::to_save_space(now).into());
            }
            Shrinking::OtherData(deletions) if deletions.is_empty() => self.shrinking = Shrinking::Exhausted,
            Shrinking::OtherData(deletions) => step_first(deletions, connection)?,
            Shrinking::Exhausted => {}
        }
        Ok(())
    }

    /// Returns some free pages to the file system, if the file is too large. That happens when the limit is lowered.
    fn step_vacuum(&mut self, connection: &Connection, config: &LedgerConfig) -> rusqlite::Result<()> {
        let size = FileSize::read(connection)?;
        let is_too_large = size.pages * size.page_bytes > config.max_bytes() - HEADROOM_BYTES / 2;
        // Deleting comes first, so that no page is moved only to be deleted afterwards.
        self.vacuuming = is_too_large && size.free_pages > 0 && !self.is_making_room();
        if self.vacuuming {
            let pages = (MAX_VACUUM_SEARCH / size.free_pages).clamp(1, MAX_VACUUM_PAGES);
            let mut statement = connection.prepare(&format!("PRAGMA incremental_vacuum({pages})"))?;
            // SQLite frees one page for each row that is read.
            let mut rows = statement.query([])?;
            while rows.next()?.is_some() {}
            // The file on disk shrinks only when SQLite copies the write-ahead log into it.
            connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))?;
        }
        Ok(())
    }

    fn is_making_room(&self) -> bool {
        matches!(self.shrinking, Shrinking::Events | Shrinking::OtherData(_))
    }
}

impl Ledger {
    /// Does one small step of each kind of work that is waiting. Call it after every commit, and again soon for
    /// as long as [`Self::has_maintenance_left`].
    pub fn maintain(&mut self, config: &LedgerConfig, now: Time) -> Result<(), LedgerError> {
        let connection = &mut self.reader.connection;
        let maintenance = &mut self.maintenance;
        maintenance.step_checkpoint(connection)?;
        let transaction = connection.transaction()?;
        // If this transaction fails, the work on rows starts again from what the ledger holds.
        let mut rows = std::mem::replace(&mut maintenance.rows, RowUpkeep::new());
        rows.step(&transaction)?;
        step_first(&mut maintenance.deletions, &transaction)?;
        maintenance.step_shrinking(&transaction, config, now)?;
        transaction.commit()?;
        maintenance.rows = rows;
        Ok(maintenance.step_vacuum(connection, config)?)
    }

    pub fn has_maintenance_left(&self) -> bool {
        let maintenance = &self.maintenance;
        maintenance.may_have_unused_parts
            || !maintenance.deletions.is_empty()
            || maintenance.is_making_room()
            || maintenance.vacuuming
            || maintenance.rows.has_work_left()
    }

    /// Schedules the deletion of everything that is too old at `now`.
    pub fn expire(&mut self, config: &LedgerConfig, now: Time) {
        let maintenance = &mut self.maintenance;
        maintenance.deletions = Deletion::expired(config.retention, now).into();
        maintenance.deletions.push_back(Deletion::EndedReplayItems);
        if matches!(maintenance.shrinking, Shrinking::Exhausted) {
            // Charts and samples have been added since it last tried.
            maintenance.shrinking = Shrinking::Events;
        }
    }

    /// Whether the ledger is full and needs a new checkpoint to make room. Events that are newer than the
    /// checkpoint cannot be deleted.
    pub fn needs_checkpoint(&self, config: &LedgerConfig) -> Result<bool, LedgerError> {
        let maintenance = &self.maintenance;
        if self.is_storing_checkpoint() || maintenance.bytes_since_checkpoint < MIN_BYTES_FOR_EARLY_CHECKPOINT {
            return Ok(false);
        }
        if !maintenance.is_making_room() && self.used_bytes()? <= allowed_bytes(config) {
            return Ok(false);
        }
        let most_events_are_newer = "SELECT coalesce((SELECT seq FROM checkpoint), 0) * 2
            <= coalesce((SELECT min(seq) FROM journal) + (SELECT max(seq) FROM journal), 1 << 62)";
        Ok(self.reader.connection.query_row(most_events_are_newer, [], |row| row.get(0))?)
    }

    pub fn is_storing_checkpoint(&self) -> bool {
        self.maintenance.checkpoint.is_some()
    }

    /// Writes all remaining parts of the checkpoint at once, before dlqd stops.
    pub fn finish_checkpoint(&mut self) -> Result<(), LedgerError> {
        while self.is_storing_checkpoint() {
            self.maintenance.step_checkpoint(&mut self.reader.connection)?;
        }
        Ok(())
    }

    /// The size of the file without its free pages.
    pub fn used_bytes(&self) -> Result<i64, LedgerError> {
        Ok(FileSize::read(&self.reader.connection)?.used_bytes())
    }
}

/// Takes one step of the first deletion, and removes that deletion when it is finished.
fn step_first(deletions: &mut VecDeque<Deletion>, connection: &Connection) -> rusqlite::Result<()> {
    if let Some(deletion) = deletions.front_mut()
        && deletion.step(connection)? == StepResult::Finished
    {
        deletions.pop_front();
    }
    Ok(())
}

fn allowed_bytes(config: &LedgerConfig) -> i64 {
    config.max_bytes() - HEADROOM_BYTES
}

struct FileSize {
    pages: i64,
    free_pages: i64,
    page_bytes: i64,
}

impl FileSize {
    fn read(connection: &Connection) -> rusqlite::Result<Self> {
        let pragma = |sql| connection.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0));
        Ok(Self {
            pages: pragma("PRAGMA page_count")?,
            free_pages: pragma("PRAGMA freelist_count")?,
            page_bytes: pragma("PRAGMA page_size")?,
        })
    }

    fn used_bytes(&self) -> i64 {
        (self.pages - self.free_pages) * self.page_bytes
    }
}
