//! The index of a full segment: for each id, key, kept value and word, the blocks that hold it.
//!
//! A term is the hash of one of those. Adding random terms to one large tree would rewrite a page for each dead letter.
//! So each segment gets a sorted list of its own, written once, and a lookup asks every segment.
//!
//! The list is stored in 256 buckets, by the first byte of the term. An entry has six bytes: the next four of the term,
//! the block, and the tag of the row's cause. With the tag, a search for two words skips the blocks in which they occur
//! only in errors of different causes.

use std::collections::BTreeMap;

use foldhash::HashSet;
use rusqlite::{Connection, params};

use super::block::Block;
use super::groups::{TAG_BITS, tag_of};
use super::rows::RowReader;
use super::{Extent, Result, SEGMENT_BLOCKS, SEGMENT_ROWS};
use crate::ledger::LedgerError;
use crate::letters::words;
use crate::model::LetterKey;

pub(super) const BUCKETS: i64 = 256;
const ENTRY_BYTES: usize = 6;

/// The blocks of one segment that may hold some terms, for each tag.
#[derive(Default)]
pub(super) struct Hits(BTreeMap<u16, u64>);

impl Hits {
    /// Looks up terms in a segment that has an index, and finds the blocks with any of them. `terms` must be sorted.
    pub fn find(connection: &Connection, segment: i64, terms: &[u64]) -> Result<Self> {
        let mut hits = Self::default();
        let mut statement = connection.prepare_cached("SELECT entries FROM letter_index WHERE bucket = ?")?;
        for terms in terms.chunk_by(|left, right| bucket_of(*left) == bucket_of(*right)) {
            let mut buckets = statement.query([segment * BUCKETS + bucket_of(terms[0])])?;
            let Some(bucket) = buckets.next()? else { continue };
            let bytes = bucket.get_ref(0)?.as_blob().map_err(|_| LedgerError::Journal)?;
            let (entries, _) = bytes.as_chunks::<ENTRY_BYTES>();
            for term in terms {
                let wanted = &term.to_be_bytes()[1..5];
                let first = entries.partition_point(|entry| entry[..4] < *wanted);
                for entry in entries[first..].iter().take_while(|entry| entry[..4] == *wanted) {
                    let place = u16::from_be_bytes([entry[4], entry[5]]);
                    *hits.0.entry(tag_of(place.into())).or_default() |= 1 << (place >> TAG_BITS);
                }
            }
        }
        Ok(hits)
    }

    pub fn blocks(&self) -> u64 {
        self.0.values().fold(0, |all, blocks| all | blocks)
    }

    pub fn blocks_of_group(&self, group: i64) -> u64 {
        self.0.get(&tag_of(group)).copied().unwrap_or(0)
    }

    pub fn unite(&mut self, other: Self) {
        for (tag, blocks) in other.0 {
            *self.0.entry(tag).or_default() |= blocks;
        }
    }

    pub fn intersect(&mut self, other: &Self) {
        for (tag, blocks) in &mut self.0 {
            *blocks &= other.0.get(tag).copied().unwrap_or(0);
        }
    }
}

pub(super) fn key_term(key: LetterKey) -> u64 {
    words::hash(key.0.to_le_bytes())
}

fn bucket_of(term: u64) -> i64 {
    (term >> 56) as i64
}

/// The index of one segment, while it is being built.
pub(super) struct IndexBuilder {
    segment: i64,
    blocks_done: i64,
    /// The first five bytes of a term, two for the block and the tag, and one that is zero.
    entries: Vec<u64>,
}

/// Adds up to `blocks` blocks of full segments to the index. Returns true if more are left.
pub(super) fn step(connection: &Connection, unfinished: &mut Option<IndexBuilder>, blocks: i64) -> Result<bool> {
    let extent = Extent::read(connection)?;
    let mut segment = extent.indexed_until.max(extent.first_number / SEGMENT_ROWS);
    let mut reader = RowReader::new(connection);
    for _ in 0..blocks {
        if segment >= extent.next_number / SEGMENT_ROWS {
            return Ok(false);
        }
        // Retention may have deleted the segment that was begun.
        unfinished.take_if(|builder| builder.segment != segment);
        let builder = unfinished.get_or_insert_with(|| IndexBuilder { segment, blocks_done: 0, entries: Vec::new() });
        builder.add_next_block(&mut reader)?;
        if let Some(finished) = unfinished.take_if(|builder| builder.blocks_done == SEGMENT_BLOCKS) {
            finished.store(connection)?;
            segment += 1;
        }
    }
    Ok(true)
}

impl IndexBuilder {
    fn add_next_block(&mut self, reader: &mut RowReader<'_>) -> Result<()> {
        let block = Block::read(reader.connection, self.segment * SEGMENT_BLOCKS + self.blocks_done)?;
        let mut entries = HashSet::with_capacity_and_hasher(4096, Default::default());
        let mut groups = HashSet::default();
        for head in reader.heads(&block)? {
            let place = (self.blocks_done as u64) << TAG_BITS | u64::from(tag_of(head.group));
            let mut add = |term: u64| _ = entries.insert(term >> 24 << 24 | place << 8);
            if groups.insert(head.group) {
                let group = reader.group(head.group)?;
                words::terms(group.cause.class.as_deref().unwrap_or_default()).for_each(&mut add);
            }
            if let Some(key) = head.entry.key {
                add(key_term(key));
            }
            let (_, death) = reader.death(&head)?;
            if let Some(id) = death.id {
                add(words::value_term(id));
            }
            for (_, value) in &death.fields {
                add(words::value_term(value));
                words::terms(value).for_each(&mut add);
            }
            words::terms(death.error).for_each(&mut add);
        }
        self.entries.extend(entries);
        self.blocks_done += 1;
        Ok(())
    }

    fn store(mut self, connection: &Connection) -> Result<()> {
        self.entries.sort_unstable();
        let mut insert = connection.prepare_cached("INSERT INTO letter_index VALUES (?, ?)")?;
        let mut bytes = Vec::new();
        for bucket in self.entries.chunk_by(|left, right| bucket_of(*left) == bucket_of(*right)) {
            bytes.clear();
            for entry in bucket {
                bytes.extend_from_slice(&entry.to_be_bytes()[1..=ENTRY_BYTES]);
            }
            insert.execute(params![self.segment * BUCKETS + bucket_of(bucket[0]), bytes])?;
        }
        connection.prepare_cached("UPDATE letter_progress SET indexed_until = ?")?.execute([self.segment + 1])?;
        Ok(())
    }
}
