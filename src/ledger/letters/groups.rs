//! Groups: the combinations of source, queue, job type and cause that rows have, and where their rows are.

use std::hash::Hasher;
use std::sync::Arc;

use foldhash::HashMap;
use rusqlite::{Connection, Params, Row, ToSql, params};
use siphasher::sip::SipHasher13;

use super::Result;
use crate::letters::{LetterGroup, LetterStatus, words};
use crate::model::{Cause, Nature};

/// The low bits of a group's id are a hash of its cause, called its tag. The index notes the tag beside each word.
pub(super) const TAG_BITS: u32 = 10;
/// Up to this many groups are looked up one by one in a segment's counts. For more, reading all counts is faster.
const MAX_LOOKUPS: usize = 24;

/// A group with the number of its rows in each status. Its source has the name that it has in the journal.
pub struct GroupCounts {
    pub(super) id: i64,
    pub group: LetterGroup,
    /// In the order of `LetterStatus::ALL`.
    counts: [u64; LetterStatus::ALL.len()],
}

impl GroupCounts {
    /// Each status that some rows have, with their number.
    pub fn counts(&self) -> impl Iterator<Item = (LetterStatus, u64)> {
        LetterStatus::ALL.into_iter().zip(self.counts).filter(|(_, count)| *count > 0)
    }
}

pub(super) fn tag_of(group: i64) -> u16 {
    (group & ((1 << TAG_BITS) - 1)) as u16
}

/// The id of a group: a hash of its names, and then its tag.
pub(super) fn id_of(group: &LetterGroup) -> i64 {
    let mut hasher = SipHasher13::new();
    for name in [&group.source, &group.queue, &group.job_type, &group.cause.id] {
        hasher.write(name.as_bytes());
        hasher.write(b"\n");
    }
    let tag = words::hash(group.cause.id.bytes()) >> (u64::BITS - TAG_BITS);
    (hasher.finish() << TAG_BITS | tag) as i64
}

/// Adds to a group's counts, which are in the order of `LetterStatus::ALL`. It deletes a group that has no rows left.
///
/// `described` is given when the group got new rows. It may be new, or a rule may have changed its title or nature.
pub(super) fn add_counts(
    connection: &Connection,
    id: i64,
    added: [i64; LetterStatus::ALL.len()],
    described: Option<&LetterGroup>,
) -> rusqlite::Result<()> {
    let run = |sql: &str, values: &[&dyn ToSql]| connection.prepare_cached(sql)?.execute(values);
    let [dead, replayed, dismissed, gone, unknown] = added;
    let title = described.map(|group| &group.cause.title);
    let nature = described.map(|group| group.cause.nature.as_str());
    let updated = run(
        "UPDATE letter_groups SET title = coalesce(?, title), nature = coalesce(?, nature), dead = dead + ?,
         replayed = replayed + ?, dismissed = dismissed + ?, gone = gone + ?, unknown = unknown + ? WHERE id = ?",
        params![title, nature, dead, replayed, dismissed, gone, unknown, id],
    )?;
    if updated == 0
        && let Some(LetterGroup { source, queue, job_type, cause }) = described
    {
        run(
            "INSERT INTO letter_groups VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                id,
                &**source,
                &**queue,
                &**job_type,
                &*cause.id,
                title,
                nature,
                cause.class,
                dead,
                replayed,
                dismissed,
                gone,
                unknown
            ],
        )?;
    }
    if added.iter().sum::<i64>() < 0 {
        run(
            "DELETE FROM letter_groups WHERE id = ? AND dead + replayed + dismissed + gone + unknown = 0",
            params![id],
        )?;
    }
    Ok(())
}

/// Visits the groups that meet an SQL condition.
pub(super) fn visit(
    connection: &Connection,
    condition: &str,
    values: impl Params,
    mut visit: impl FnMut(GroupCounts),
) -> Result<()> {
    let mut statement = connection.prepare_cached(&format!("SELECT * FROM letter_groups WHERE {condition}"))?;
    for group in statement.query_map(values, parse)? {
        visit(group?);
    }
    Ok(())
}

fn parse(row: &Row<'_>) -> rusqlite::Result<GroupCounts> {
    let text = |column: usize| Ok::<_, rusqlite::Error>(row.get_ref(column)?.as_str()?);
    let nature_name = text(6)?;
    let nature = [Nature::Transient, Nature::Persistent].into_iter().find(|nature| nature.as_str() == nature_name);
    let cause = Cause {
        id: text(4)?.into(),
        title: row.get(5)?,
        nature: nature.unwrap_or_default(),
        nature_basis: None,
        class: row.get(7)?,
        function: None,
    };
    let group = LetterGroup {
        source: text(1)?.into(),
        queue: text(2)?.into(),
        job_type: text(3)?.into(),
        cause: Arc::new(cause),
    };
    let mut counts = [0; LetterStatus::ALL.len()];
    for (count, column) in counts.iter_mut().zip(8usize..) {
        *count = row.get::<_, i64>(column)? as u64;
    }
    Ok(GroupCounts { id: row.get(0)?, group, counts })
}

/// Some groups, each with the statuses that are wanted of it.
#[derive(Default)]
pub(super) struct GroupSet {
    /// For each group, one bit for each wanted status.
    wanted: HashMap<i64, u8>,
    /// How many of the wanted rows are in the segments that `visit_blocks` has not been asked about.
    rows_left: i64,
}

impl GroupSet {
    pub fn add(&mut self, group: i64, status: LetterStatus, count: u64) {
        *self.wanted.entry(group).or_default() |= 1 << status as u8;
        self.rows_left += count as i64;
    }

    pub fn contains(&self, group: i64, status: LetterStatus) -> bool {
        self.wanted.get(&group).is_some_and(|statuses| statuses >> status as u8 & 1 == 1)
    }

    /// Whether the segments so far held all the wanted rows.
    pub fn is_exhausted(&self) -> bool {
        self.rows_left <= 0
    }

    /// Visits each wanted group that has rows in the segment, with the blocks that hold them.
    pub fn visit_blocks(
        &mut self,
        connection: &Connection,
        segment: i64,
        mut visit: impl FnMut(i64, u64),
    ) -> Result<()> {
        let ranges: Vec<_> = if self.wanted.len() <= MAX_LOOKUPS {
            self.wanted.keys().map(|&group| (group, group)).collect()
        } else {
            vec![(i64::MIN, i64::MAX)]
        };
        let sql =
            "SELECT group_id, status, count, blocks FROM letter_counts WHERE segment = ? AND group_id BETWEEN ? AND ?";
        let mut statement = connection.prepare_cached(sql)?;
        for (first, last) in ranges {
            let mut rows = statement.query([segment, first, last])?;
            while let Some(row) = rows.next()? {
                let group = row.get(0)?;
                if let Some(statuses) = self.wanted.get(&group)
                    && statuses >> row.get::<_, u8>(1)? & 1 == 1
                {
                    self.rows_left -= row.get::<_, i64>(2)?;
                    visit(group, row.get::<_, i64>(3)? as u64);
                }
            }
        }
        Ok(())
    }
}
