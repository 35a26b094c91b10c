//! Stores the detector's checkpoint in parts, so that a large checkpoint does not stall the engine.
//!
//! The previous checkpoint stays valid until the last part of the new one is committed. A crash before that
//! leaves unused parts behind, which are deleted later.

use rusqlite::{Connection, params};

/// The size of one part. Larger parts need fewer transactions, but each one holds up the engine for longer.
const PART_BYTES: usize = 2 << 20;

/// A checkpoint that is being written.
pub(super) struct UnfinishedCheckpoint {
    /// The last journal row whose events the state includes.
    seq: i64,
    state: Vec<u8>,
    parts_written: usize,
}

impl UnfinishedCheckpoint {
    pub fn new(seq: i64, state: Vec<u8>) -> Self {
        Self { seq, state, parts_written: 0 }
    }

    pub fn is_finished(&self) -> bool {
        self.parts_written == self.part_count()
    }

    /// Commits the next part. The last part also makes this the checkpoint that a restart reads.
    pub fn write_next_part(&mut self, connection: &mut Connection) -> rusqlite::Result<()> {
        let part = self.state.chunks(PART_BYTES).nth(self.parts_written).unwrap_or_default();
        let transaction = connection.transaction()?;
        transaction.execute("INSERT INTO checkpoint_parts (bytes) VALUES (?)", [part])?;
        if self.parts_written + 1 == self.part_count() {
            // No part is deleted while a checkpoint is being written, so its parts have consecutive ids.
            let last_part = transaction.last_insert_rowid();
            let first_part = last_part - self.parts_written as i64;
            transaction.execute(
                "REPLACE INTO checkpoint (only, seq, first_part, last_part) VALUES (1, ?, ?, ?)",
                params![self.seq, first_part, last_part],
            )?;
        }
        transaction.commit()?;
        self.parts_written += 1;
        Ok(())
    }

    fn part_count(&self) -> usize {
        self.state.len().div_ceil(PART_BYTES).max(1)
    }
}

/// Deletes one part that does not belong to the valid checkpoint. Returns whether there was one.
pub(super) fn delete_unused_part(connection: &Connection) -> rusqlite::Result<bool> {
    let sql = "DELETE FROM checkpoint_parts WHERE id = (
                   SELECT id FROM checkpoint_parts
                   WHERE NOT EXISTS (SELECT * FROM checkpoint WHERE id BETWEEN first_part AND last_part) LIMIT 1)";
    Ok(connection.execute(sql, [])? > 0)
}
