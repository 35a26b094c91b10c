//! Reads rows: joins a block, the parts that point into the journal, and the text in the journal.

use std::sync::Arc;

use foldhash::HashMap;
use rusqlite::Connection;

use super::block::Block;
use super::{BLOCK_ROWS, Result, groups};
use crate::ledger::LedgerError;
use crate::ledger::journal::{self, StoredDeath};
use crate::letters::{Filter, LetterGroup, LetterId, LetterStatus, LetterView};
use crate::model::{LetterKey, Name, Time};

/// The size of a stored `PartEntry`.
const ENTRY_BYTES: usize = 20;
/// The most groups that a reader remembers. More would save lookups when nearly every row has a cause of its own.
const MAX_CACHED_GROUPS: usize = 20_000;

/// What a part stores about one row.
#[derive(Clone, Copy)]
pub(super) struct PartEntry {
    /// Where the death starts in its journal row.
    pub offset: u32,
    pub key: Option<LetterKey>,
    /// The id of its stack trace.
    pub stack: Option<i64>,
}

impl PartEntry {
    /// Appends the entry to a part. Zero stands for a missing key or stack.
    pub fn encode(self, part: &mut Vec<u8>) {
        part.extend(self.offset.to_le_bytes());
        part.extend(self.key.map_or(0, |key| key.0).to_le_bytes());
        part.extend(self.stack.unwrap_or(0).to_le_bytes());
    }

    fn decode(bytes: &[u8; ENTRY_BYTES]) -> Self {
        let word = |start: usize| u64::from_le_bytes(bytes[start..start + 8].try_into().expect("it has eight bytes"));
        let key = word(4);
        let stack = word(12) as i64;
        Self { offset: word(0) as u32, key: (key != 0).then_some(LetterKey(key)), stack: (stack != 0).then_some(stack) }
    }
}

/// A row without its text.
#[derive(Clone, Copy)]
pub(super) struct RowHead {
    pub number: i64,
    pub group: i64,
    pub status: LetterStatus,
    pub seen_at: Time,
    pub entry: PartEntry,
    /// The journal row that holds its text.
    seq: i64,
}

/// Reads rows. It remembers the last journal row, which usually holds the next rows too.
pub(super) struct RowReader<'a> {
    pub connection: &'a Connection,
    journal_seq: Option<i64>,
    journal_bytes: Vec<u8>,
    groups: HashMap<i64, Arc<LetterGroup>>,
}

impl<'a> RowReader<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self { connection, journal_seq: None, journal_bytes: Vec::new(), groups: HashMap::default() }
    }

    /// The rows of a block, newest first.
    pub fn heads(&self, block: &Block) -> Result<Vec<RowHead>> {
        let sql = "SELECT first, seq, seen_at, entries FROM letter_parts WHERE first BETWEEN ? AND ? ORDER BY first";
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut parts = statement.query([block.number * BLOCK_ROWS, (block.number + 1) * BLOCK_ROWS - 1])?;
        let mut heads = Vec::with_capacity(BLOCK_ROWS as usize);
        while let Some(part) = parts.next()? {
            let first: i64 = part.get(0)?;
            let seq = part.get(1)?;
            let seen_at = Time::from_millis(part.get(2)?);
            let (entries, _) = part.get_ref(3)?.as_blob().map_err(|_| LedgerError::Journal)?.as_chunks();
            for (number, entry) in (first..).zip(entries) {
                if let Some((group, status)) = block.get(number) {
                    heads.push(RowHead { number, group, status, seen_at, entry: PartEntry::decode(entry), seq });
                }
            }
        }
        heads.reverse();
        Ok(heads)
    }

    /// The row with this number, if it exists.
    pub fn head(&self, number: i64) -> Result<Option<RowHead>> {
        let block = Block::read(self.connection, number / BLOCK_ROWS)?;
        Ok(self.heads(&block)?.into_iter().find(|head| head.number == number))
    }

    /// A group, with the name that its source has in the journal.
    pub fn group(&mut self, id: i64) -> Result<Arc<LetterGroup>> {
        if let Some(group) = self.groups.get(&id) {
            return Ok(group.clone());
        }
        if self.groups.len() >= MAX_CACHED_GROUPS {
            self.groups.clear();
        }
        groups::visit(self.connection, "id = ?", [id], |found| _ = self.groups.insert(id, Arc::new(found.group)))?;
        self.groups.get(&id).cloned().ok_or(LedgerError::Journal)
    }

    /// A row's time of death and its text.
    pub fn death(&mut self, head: &RowHead) -> Result<(Time, StoredDeath<'_>)> {
        self.load_journal_row(head.seq)?;
        journal::death_at(&self.journal_bytes, head.entry.offset, head.seen_at)
    }

    /// The whole row. `filter` knows the names and the state of the sources.
    pub fn view(&mut self, head: &RowHead, filter: &Filter) -> Result<LetterView> {
        let group = self.group(head.group)?;
        self.load_journal_row(head.seq)?;
        let (died_at, death) = journal::death_at(&self.journal_bytes, head.entry.offset, head.seen_at)?;
        let names =
            if death.origin.or(death.version).is_some() { journal::names(&self.journal_bytes)? } else { Vec::new() };
        let name = |index: u32| names.get(index as usize).map(|name| Name::from(*name));
        let source = filter.source_name(&group.source);
        Ok(LetterView {
            id: LetterId(head.number),
            status: filter.shown_status(&source, head.status),
            source,
            queue: group.queue.clone(),
            origin: death.origin.and_then(name),
            job_type: group.job_type.clone(),
            job_id: death.id.map(String::from),
            cause: group.cause.id.clone(),
            cause_title: group.cause.title.clone(),
            nature: group.cause.nature,
            error_class: group.cause.class.clone(),
            error: death.error.into(),
            attempts: death.attempts,
            enqueued_at: death.enqueued.map(|millis| journal::earlier(died_at, millis)),
            first_failed_at: death.first_failed.map(|millis| journal::earlier(died_at, millis)),
            died_at,
            seen_at: head.seen_at,
            backlog: death.backlog,
            version: death.version.and_then(name),
            fields: death.fields.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            key: head.entry.key,
        })
    }

    fn load_journal_row(&mut self, seq: i64) -> Result<()> {
        if self.journal_seq != Some(seq) {
            let mut statement = self.connection.prepare_cached("SELECT events FROM journal WHERE seq = ?")?;
            statement.query_row([seq], |row| {
                self.journal_bytes.clear();
                self.journal_bytes.extend_from_slice(row.get_ref(0)?.as_blob()?);
                Ok(())
            })?;
            self.journal_seq = Some(seq);
        }
        Ok(())
    }
}
