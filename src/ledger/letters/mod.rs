//! Stores a row for each dead letter, and finds rows quickly among many millions.
//!
//! A row's text is not stored twice: it stays in the journal, and goes when retention deletes it there. Rows are
//! numbered in the order of arrival. 512 rows make a *block*, and 64 blocks make a *segment*, so a set of the blocks of
//! a segment is one `u64`. A *group* is a combination of source, queue, job type and cause.
//!
//! - `append` numbers the deaths of each new journal row. It writes only at the end of each table, so it is fast.
//! - `block` keeps the status of each row, and counts which blocks hold each group and status.
//! - `index` lists which blocks hold each id, kept value and word. It is built when a segment is full.
//! - `search` uses both to choose blocks, newest first, and checks their rows. `queries` and `history` build on it.
//! - `changes` applies what sources report about statuses, in small steps between commits.
//! - `migration` gives rows to the dead letters in a ledger of an earlier format.

mod append;
mod block;
mod changes;
mod groups;
mod history;
mod index;
mod migration;
mod queries;
mod rows;
mod search;
#[cfg(test)]
mod tests;
mod waiting;

use rusqlite::Connection;

pub(super) use append::RowAppender;
use groups::GroupCounts;
pub(super) use waiting::{JournalDetails, WaitingChanges};

use super::LedgerError;
use block::BlockWriter;
use changes::ChangeJob;
use index::IndexBuilder;

/// Larger blocks make the tables smaller, and make a lookup check more rows that it does not want.
const BLOCK_ROWS: i64 = 512;
const SEGMENT_BLOCKS: i64 = u64::BITS as i64;
const SEGMENT_ROWS: i64 = BLOCK_ROWS * SEGMENT_BLOCKS;
/// How many blocks one step adds to the index, at least. More would hold up the engine for longer.
const INDEXED_BLOCKS_PER_STEP: i64 = 8;

type Result<T> = std::result::Result<T, LedgerError>;

/// Which rows exist, and which have an index.
#[derive(Clone, Copy)]
struct Extent {
    first_number: i64,
    next_number: i64,
    /// The segments before this one have an index.
    indexed_until: i64,
}

impl Extent {
    fn read(connection: &Connection) -> rusqlite::Result<Self> {
        let sql = "SELECT coalesce((SELECT min(first) FROM letter_parts), next_number), next_number, indexed_until
                   FROM letter_progress";
        connection.prepare_cached(sql)?.query_row([], |row| {
            Ok(Self { first_number: row.get(0)?, next_number: row.get(1)?, indexed_until: row.get(2)? })
        })
    }

    /// The segments that hold the rows below `below`, newest first.
    fn segments_below(self, below: i64) -> impl Iterator<Item = i64> {
        let last_number = below.min(self.next_number) - 1;
        (self.first_number / SEGMENT_ROWS..=last_number.div_euclid(SEGMENT_ROWS)).rev()
    }
}

/// The numbers of the blocks that `mask` chooses in a segment, newest first.
fn blocks_in(segment: i64, mask: u64) -> impl Iterator<Item = i64> {
    (0..SEGMENT_BLOCKS).rev().filter(move |bit| mask >> bit & 1 == 1).map(move |bit| segment * SEGMENT_BLOCKS + bit)
}

/// The bit of a block in its segment's mask.
fn bit_of(block: i64) -> u64 {
    1 << (block % SEGMENT_BLOCKS)
}

/// The work on rows that is done between commits. All of it can start again after a crash.
pub(super) struct RowUpkeep {
    change: Option<ChangeJob>,
    index: Option<IndexBuilder>,
    /// How many rows the latest commit added.
    rows_added: i64,
    has_work_left: bool,
}

impl RowUpkeep {
    pub fn new() -> Self {
        Self { change: None, index: None, rows_added: 0, has_work_left: true }
    }

    pub fn on_commit(&mut self, rows_added: i64) {
        self.rows_added = rows_added;
    }

    pub fn has_work_left(&self) -> bool {
        self.has_work_left
    }

    /// Does a limited amount of the waiting work. If the transaction then fails, replace `self` with a new one.
    pub fn step(&mut self, connection: &Connection) -> Result<()> {
        // The index must grow faster than the rows, or searches would have ever more rows to read without it.
        let blocks = INDEXED_BLOCKS_PER_STEP + 2 * std::mem::take(&mut self.rows_added) / BLOCK_ROWS;
        let has_more_to_index = index::step(connection, &mut self.index, blocks)?;
        let has_more_changes = changes::step(connection, &mut self.change)?;
        self.has_work_left = has_more_to_index || has_more_changes;
        Ok(())
    }
}

/// Deletes the rows whose text is in the journal rows up to `seq`, and all that belongs to them.
pub(super) fn delete_up_to(connection: &Connection, seq: i64) -> rusqlite::Result<()> {
    let run = |sql: &str, value: i64| connection.prepare_cached(sql)?.execute([value]);
    let extent = Extent::read(connection)?;
    let sql = "SELECT coalesce((SELECT first FROM letter_parts WHERE seq > ? ORDER BY first LIMIT 1), ?)";
    let first_kept: i64 = connection.prepare_cached(sql)?.query_row([seq, extent.next_number], |row| row.get(0))?;
    run("DELETE FROM letter_outcomes WHERE seq <= ?", seq)?;
    if first_kept == extent.first_number {
        return Ok(());
    }
    let mut writer = BlockWriter::new(connection);
    for number in extent.first_number / BLOCK_ROWS..=(first_kept - 1) / BLOCK_ROWS {
        let old = block::Block::read(connection, number)?;
        let mut new = old.clone();
        new.delete_rows_below(first_kept);
        writer.replace(&old, &new)?;
    }
    writer.finish()?;
    run("DELETE FROM letter_parts WHERE first < ?", first_kept)?;
    run("DELETE FROM letter_blocks WHERE block < ?", first_kept / BLOCK_ROWS)?;
    run("DELETE FROM letter_index WHERE bucket < ?", first_kept / SEGMENT_ROWS * index::BUCKETS)?;
    run("DELETE FROM letter_notes WHERE number < ?", first_kept)?;
    run("DELETE FROM letter_stacks WHERE last_seq <= ?", seq)?;
    Ok(())
}
