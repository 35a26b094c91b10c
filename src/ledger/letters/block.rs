//! A block: the group and the status of 512 rows in a row. It is the only part of a row that ever changes.
//!
//! Every change goes through `BlockWriter`, which keeps the counts of groups and segments in step with the blocks.

use std::collections::BTreeMap;

use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension, params};

use super::{BLOCK_ROWS, SEGMENT_BLOCKS, bit_of, groups};
use crate::letters::{LetterGroup, LetterStatus};
use crate::model::Time;

/// A row's state is one byte. These bits hold the position of its status in `LetterStatus::ALL`, or `DELETED`.
const STATUS_BITS: u8 = 0x0f;
const DELETED: u8 = 0x0f;
/// This bit is set once a run of dlqd has replayed or dismissed the row.
const SENT: u8 = 0x10;

/// One block. The newest block is shorter than the others.
#[derive(Clone, PartialEq)]
pub(super) struct Block {
    pub number: i64,
    /// The earliest and the latest time of death.
    first_at: Time,
    last_at: Time,
    states: Vec<u8>,
    groups: Vec<i64>,
}

impl Block {
    /// Reads a block. One that does not exist is empty.
    pub fn read(connection: &Connection, number: i64) -> rusqlite::Result<Self> {
        let sql = "SELECT first_at, last_at, states, members FROM letter_blocks WHERE block = ?";
        let stored = connection.prepare_cached(sql)?.query_row([number], |row| {
            let (groups, _) = row.get_ref(3)?.as_blob()?.as_chunks();
            Ok(Self {
                number,
                first_at: Time::from_millis(row.get(0)?),
                last_at: Time::from_millis(row.get(1)?),
                states: row.get(2)?,
                groups: groups.iter().map(|bytes| i64::from_le_bytes(*bytes)).collect(),
            })
        });
        let empty = Self { number, first_at: Time::MAX, last_at: Time::EPOCH, states: Vec::new(), groups: Vec::new() };
        Ok(stored.optional()?.unwrap_or(empty))
    }

    pub fn is_full(&self) -> bool {
        self.states.len() as i64 == BLOCK_ROWS
    }

    pub fn push(&mut self, group: i64, status: LetterStatus, died_at: Time) {
        self.groups.push(group);
        self.states.push(status as u8);
        self.first_at = self.first_at.min(died_at);
        self.last_at = self.last_at.max(died_at);
    }

    /// The group and the status of the row with this number. `None` if it has been deleted.
    pub fn get(&self, row: i64) -> Option<(i64, LetterStatus)> {
        let status = LetterStatus::ALL.get(usize::from(self.states.get(position(row))? & STATUS_BITS))?;
        Some((*self.groups.get(position(row))?, *status))
    }

    pub fn set_status(&mut self, row: i64, status: LetterStatus) {
        let state = &mut self.states[position(row)];
        *state = *state & SENT | status as u8;
    }

    pub fn was_sent(&self, row: i64) -> bool {
        self.states[position(row)] & SENT != 0
    }

    pub fn mark_sent(&mut self, row: i64) {
        self.states[position(row)] |= SENT;
    }

    pub fn delete_rows_below(&mut self, row: i64) {
        let count = (row - self.number * BLOCK_ROWS).clamp(0, self.states.len() as i64);
        self.states[..count as usize].fill(DELETED);
    }

    /// The group and the status of each row that has not been deleted.
    fn members(&self) -> impl Iterator<Item = (i64, LetterStatus)> {
        (0..self.states.len() as i64).filter_map(|row| self.get(row))
    }
}

fn position(row: i64) -> usize {
    (row % BLOCK_ROWS) as usize
}

/// Writes changed blocks. It collects the changes to the counts, and `finish` writes each count once.
pub(super) struct BlockWriter<'a> {
    connection: &'a Connection,
    counts: HashMap<CountKey, CountChange>,
    groups_with_new_rows: HashMap<i64, LetterGroup>,
}

/// The primary key of the `letter_counts` table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct CountKey {
    segment: i64,
    group: i64,
    status: u8,
}

#[derive(Default)]
struct CountChange {
    added: i64,
    /// The blocks that have changed, and those among them that now hold such rows.
    changed_blocks: u64,
    holding_blocks: u64,
}

/// How many rows of one group and status a block had, and has now.
#[derive(Default)]
struct BeforeAndAfter {
    before: i64,
    after: i64,
}

impl<'a> BlockWriter<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self { connection, counts: HashMap::default(), groups_with_new_rows: HashMap::default() }
    }

    /// Returns the id of a group that is getting new rows. `finish` stores the group if it is new.
    pub fn register(&mut self, group: LetterGroup) -> i64 {
        let id = groups::id_of(&group);
        self.groups_with_new_rows.insert(id, group);
        id
    }

    /// Stores `new` in place of `old`, which is the same block as the ledger has it.
    pub fn replace(&mut self, old: &Block, new: &Block) -> rusqlite::Result<()> {
        if old == new {
            return Ok(());
        }
        let mut members: HashMap<(i64, LetterStatus), BeforeAndAfter> =
            HashMap::with_capacity_and_hasher(new.states.len(), Default::default());
        for member in old.members() {
            members.entry(member).or_default().before += 1;
        }
        for member in new.members() {
            members.entry(member).or_default().after += 1;
        }
        let bit = bit_of(new.number);
        for ((group, status), BeforeAndAfter { before, after }) in members {
            if before != after {
                let key = CountKey { segment: new.number / SEGMENT_BLOCKS, group, status: status as u8 };
                let change = self.counts.entry(key).or_default();
                change.added += after - before;
                change.changed_blocks |= bit;
                change.holding_blocks =
                    if after > 0 { change.holding_blocks | bit } else { change.holding_blocks & !bit };
            }
        }
        let groups: Vec<u8> = new.groups.iter().flat_map(|group| group.to_le_bytes()).collect();
        let sql = "INSERT INTO letter_blocks VALUES (?1, ?2, ?3, ?4, ?5)
                   ON CONFLICT DO UPDATE SET first_at = ?2, last_at = ?3, states = ?4, members = ?5";
        let values = params![new.number, new.first_at.millis(), new.last_at.millis(), new.states, groups];
        self.connection.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }

    /// Writes the counts and the groups.
    pub fn finish(self) -> rusqlite::Result<()> {
        let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| self.connection.prepare_cached(sql)?.execute(values);
        let mut by_group: BTreeMap<i64, [i64; LetterStatus::ALL.len()]> = BTreeMap::new();
        for (CountKey { segment, group, status }, change) in self.counts.iter().collect::<BTreeMap<_, _>>() {
            run(
                "INSERT INTO letter_counts VALUES (?1, ?2, ?3, ?4, ?5)
                 ON CONFLICT DO UPDATE SET count = count + ?4, blocks = (blocks & ~?6) | ?5",
                params![
                    segment,
                    group,
                    status,
                    change.added,
                    change.holding_blocks as i64,
                    change.changed_blocks as i64
                ],
            )?;
            if change.holding_blocks == 0 {
                let sql = "DELETE FROM letter_counts WHERE segment = ? AND group_id = ? AND status = ? AND count = 0";
                run(sql, params![segment, group, status])?;
            }
            by_group.entry(*group).or_default()[usize::from(*status)] += change.added;
        }
        for (group, added) in by_group {
            groups::add_counts(self.connection, group, added, self.groups_with_new_rows.get(&group))?;
        }
        Ok(())
    }
}
