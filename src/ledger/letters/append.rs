//! Gives the next numbers to the deaths in new journal rows, and stores their parts and blocks.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};
use rusqlite::{Connection, params};

use super::block::{Block, BlockWriter};
use super::rows::PartEntry;
use super::{BLOCK_ROWS, Extent, Result};
use crate::ledger::LedgerError;
use crate::ledger::journal::{StoredDeath, StoredDeaths};
use crate::letters::{LetterGroup, LetterStatus};
use crate::model::{LetterKey, Name, SharedStack, Time};

/// What a new row needs beyond its death in the journal.
pub(super) struct NewRow<'a> {
    pub status: LetterStatus,
    pub key: Option<LetterKey>,
    pub stack: Option<&'a SharedStack>,
}

/// Adds the rows of one transaction. Call `finish` at the end.
pub(in crate::ledger) struct RowAppender<'a> {
    pub(super) connection: &'a Connection,
    /// The number of the first row that it adds.
    pub first_number: i64,
    next_number: i64,
    /// The newest block, once a row has been added to it.
    tail: Option<ChangedBlock>,
    blocks: BlockWriter<'a>,
}

struct ChangedBlock {
    stored: Block,
    changed: Block,
}

impl<'a> RowAppender<'a> {
    pub fn new(connection: &'a Connection) -> Result<Self> {
        let next_number = Extent::read(connection)?.next_number;
        Ok(Self {
            connection,
            first_number: next_number,
            next_number,
            tail: None,
            blocks: BlockWriter::new(connection),
        })
    }

    /// Adds the deaths in the journal row `seq`. `row_for` is given each death and its job type in turn, and returns
    /// `None` for one that gets no row.
    pub(super) fn append<'d>(
        &mut self,
        seq: i64,
        source: &str,
        seen_at: Time,
        bytes: &[u8],
        mut row_for: impl FnMut(&StoredDeath<'_>, &str) -> Option<NewRow<'d>>,
    ) -> Result<()> {
        let source = Name::from(source);
        let mut deaths = StoredDeaths::open(bytes, seen_at)?;
        // By the indexes of the queue, the job type and the cause in the journal row.
        let mut group_ids: HashMap<[u32; 3], i64> = HashMap::default();
        let mut stacks = HashSet::default();
        let mut part_start = self.next_number;
        let mut part = Vec::new();
        while let Some((offset, died_at, death)) = deaths.next_death()? {
            let job_type = deaths.name(death.job_type)?;
            let Some(row) = row_for(&death, job_type) else { continue };
            let group = match group_ids.entry([death.queue, death.job_type, death.cause]) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(self.blocks.register(LetterGroup {
                    source: source.clone(),
                    queue: deaths.name(death.queue)?.clone(),
                    job_type: job_type.clone(),
                    cause: deaths.cause(death.cause)?.clone(),
                })),
            };
            if let Some(stack) = row.stack
                && stacks.insert(stack.id)
            {
                let sql = "INSERT INTO letter_stacks VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET last_seq = ?2";
                self.connection.prepare_cached(sql)?.execute(params![stack.id, seq, stack.text])?;
            }
            PartEntry { offset, key: row.key, stack: row.stack.map(|stack| stack.id) }.encode(&mut part);
            self.push(group, row.status, died_at)?;
            // A part stays within one block.
            if self.next_number % BLOCK_ROWS == 0 {
                self.store_part(part_start, seq, seen_at, &part)?;
                part_start = self.next_number;
                part.clear();
            }
        }
        if !part.is_empty() {
            self.store_part(part_start, seq, seen_at, &part)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        if self.next_number == self.first_number {
            return Ok(());
        }
        self.store_tail()?;
        self.connection.prepare_cached("UPDATE letter_progress SET next_number = ?")?.execute([self.next_number])?;
        Ok(self.blocks.finish()?)
    }

    fn push(&mut self, group: i64, status: LetterStatus, died_at: Time) -> Result<()> {
        if self.tail.is_none() {
            let stored = Block::read(self.connection, self.next_number / BLOCK_ROWS)?;
            self.tail = Some(ChangedBlock { changed: stored.clone(), stored });
        }
        let tail = self.tail.as_mut().ok_or(LedgerError::Journal)?;
        tail.changed.push(group, status, died_at);
        self.next_number += 1;
        if tail.changed.is_full() {
            self.store_tail()?;
        }
        Ok(())
    }

    fn store_tail(&mut self) -> Result<()> {
        if let Some(ChangedBlock { stored, changed }) = self.tail.take() {
            self.blocks.replace(&stored, &changed)?;
        }
        Ok(())
    }

    fn store_part(&self, first: i64, seq: i64, seen_at: Time, entries: &[u8]) -> Result<()> {
        let mut insert = self.connection.prepare_cached("INSERT INTO letter_parts VALUES (?, ?, ?, ?)")?;
        insert.execute(params![first, seq, seen_at.millis(), entries])?;
        Ok(())
    }
}
