//! Finds the rows of a selection, newest first.
//!
//! In each segment it narrows down the blocks: by their times, by the index, and by the counts of groups and statuses.
//! Those only say where to look. Every row of a chosen block is then checked against the `Filter`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use rusqlite::Connection;

use super::block::Block;
use super::groups::{self, GroupCounts, GroupSet};
use super::index::Hits;
use super::rows::{RowHead, RowReader};
use super::{BLOCK_ROWS, Extent, Result, SEGMENT_BLOCKS, SEGMENT_ROWS, bit_of, blocks_in};
use crate::letters::{Filter, LetterId, RowText, StatusCounts, words};
use crate::model::Time;

const ALL_BLOCKS: u64 = u64::MAX;

/// One search. It must run within one transaction.
pub(super) struct Search<'a> {
    connection: &'a Connection,
    filter: &'a Filter,
    pub extent: Extent,
    /// The groups and statuses that the filter admits. `None` when it admits all.
    groups: Option<GroupSet>,
    /// How many rows those groups have in those statuses. `None` when the filter admits all.
    pub group_counts: Option<StatusCounts>,
    /// By segment, the blocks whose times overlap the filter's period. `None` when it has no period.
    blocks_in_period: Option<BTreeMap<i64, u64>>,
    /// The terms of the filter's job ids, sorted.
    id_terms: Vec<u64>,
    /// For each field that the filter names, the terms of its values, sorted.
    field_terms: Vec<Vec<u64>>,
}

impl<'a> Search<'a> {
    pub fn new(connection: &'a Connection, filter: &'a Filter) -> Result<Self> {
        let mut terms_by_field: BTreeMap<&str, BTreeSet<u64>> = BTreeMap::new();
        for wanted in &filter.selection.fields {
            terms_by_field.entry(&wanted.field).or_default().insert(words::value_term(&wanted.value));
        }
        let id_terms: BTreeSet<u64> = filter.job_ids().iter().map(|id| words::term(id)).collect();
        let mut search = Self {
            connection,
            filter,
            extent: Extent::read(connection)?,
            groups: None,
            group_counts: None,
            blocks_in_period: None,
            id_terms: id_terms.into_iter().collect(),
            field_terms: terms_by_field.into_values().map(Vec::from_iter).collect(),
        };
        if filter.narrows_groups() {
            let (groups, counts) = admitted_groups(connection, filter)?;
            search.groups = Some(groups);
            search.group_counts = Some(counts);
        }
        if filter.since().is_some() || filter.until().is_some() {
            search.blocks_in_period = Some(blocks_in_period(connection, filter)?);
        }
        Ok(search)
    }

    /// Visits the matching rows with numbers below `below`, newest first, until `visit` breaks.
    pub fn run(
        &mut self,
        below: i64,
        mut visit: impl FnMut(&mut RowReader<'a>, &RowHead) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut reader = RowReader::new(self.connection);
        for segment in self.extent.segments_below(below) {
            if self.groups.as_ref().is_some_and(GroupSet::is_exhausted) {
                break;
            }
            let end = below.min(self.extent.next_number);
            for number in blocks_in(segment, self.choose_blocks(segment)?).filter(|block| block * BLOCK_ROWS < end) {
                for head in reader.heads(&Block::read(self.connection, number)?)? {
                    if head.number < below && self.admits(&mut reader, &head)? && visit(&mut reader, &head)?.is_break()
                    {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn admits(&self, reader: &mut RowReader<'_>, head: &RowHead) -> Result<bool> {
        if self.groups.as_ref().is_some_and(|groups| !groups.contains(head.group, head.status)) {
            return Ok(false);
        }
        if !self.filter.narrows_rows() {
            return Ok(true);
        }
        let group = reader.group(head.group)?;
        let (died_at, death) = reader.death(head)?;
        let text = RowText {
            job_id: death.id,
            error_class: group.cause.class.as_deref(),
            error: death.error,
            fields: &death.fields,
        };
        Ok(self.filter.admits_time(died_at) && self.filter.admits_row(LetterId(head.number), &text))
    }

    /// The blocks of a segment that may hold matching rows.
    fn choose_blocks(&mut self, segment: i64) -> Result<u64> {
        let in_period = self.blocks_in_period.as_ref().map(|blocks| blocks.get(&segment).copied().unwrap_or(0));
        let mut blocks = in_period.unwrap_or(ALL_BLOCKS);
        if blocks != 0 && !self.filter.selection.ids.is_empty() {
            blocks &= self.blocks_with_ids(segment)?;
        }
        let has_index = segment < self.extent.indexed_until;
        let hits = if blocks != 0 && has_index { self.find_values_and_words(segment)? } else { None };
        blocks &= hits.as_ref().map_or(ALL_BLOCKS, Hits::blocks);
        if blocks != 0
            && let Some(groups) = &mut self.groups
        {
            let mut with_groups = 0;
            groups.visit_blocks(self.connection, segment, |group, of_group| {
                with_groups |= of_group & hits.as_ref().map_or(ALL_BLOCKS, |hits| hits.blocks_of_group(group));
            })?;
            blocks &= with_groups;
        }
        Ok(blocks)
    }

    fn blocks_with_ids(&self, segment: i64) -> Result<u64> {
        let in_segment = LetterId(segment * SEGMENT_ROWS)..LetterId((segment + 1) * SEGMENT_ROWS);
        let of_rows = self.filter.row_ids().range(in_segment).fold(0, |blocks, id| blocks | bit_of(id.0 / BLOCK_ROWS));
        if self.id_terms.is_empty() {
            Ok(of_rows)
        } else if segment < self.extent.indexed_until {
            Ok(of_rows | Hits::find(self.connection, segment, &self.id_terms)?.blocks())
        } else {
            Ok(ALL_BLOCKS)
        }
    }

    /// Where the index has all the filter's kept values and its search. `None` when the filter has neither.
    fn find_values_and_words(&self, segment: i64) -> Result<Option<Hits>> {
        let mut hits = self.find_all(segment, self.field_terms.iter().map(Vec::as_slice))?;
        let has_searched_row = self.filter.searched_row().is_some_and(|id| id.0 / SEGMENT_ROWS == segment);
        if let Some(search) = &self.filter.selection.search
            && !has_searched_row
        {
            let words = self.filter.search_terms();
            let mut found = self.find_all(segment, words.chunks(1))?.unwrap_or_default();
            let as_value = [words::value_term(search)];
            if words != as_value {
                found.unite(Hits::find(self.connection, segment, &as_value)?);
            }
            if let Some(of_fields) = &hits {
                found.intersect(of_fields);
            }
            hits = Some(found);
        }
        Ok(hits)
    }

    /// Where the index has some term of each list. `None` when there are no lists.
    fn find_all<'t>(&self, segment: i64, lists: impl Iterator<Item = &'t [u64]>) -> Result<Option<Hits>> {
        let mut common: Option<Hits> = None;
        for terms in lists {
            let mut hits = Hits::find(self.connection, segment, terms)?;
            if let Some(earlier) = &common {
                hits.intersect(earlier);
            }
            if common.insert(hits).blocks() == 0 {
                break;
            }
        }
        Ok(common)
    }
}

/// The groups and statuses that a filter admits, and how many rows they have in each status that is shown.
pub(super) fn admitted_groups(connection: &Connection, filter: &Filter) -> Result<(GroupSet, StatusCounts)> {
    let mut admitted = GroupSet::default();
    let mut counts = StatusCounts::default();
    let mut consider = |mut found: GroupCounts| {
        found.group.source = filter.source_name(&found.group.source);
        if !filter.admits_group(&found.group) {
            return;
        }
        for (stored, count) in found.counts() {
            let shown = filter.shown_status(&found.group.source, stored);
            if filter.admits_status(shown) {
                admitted.add(found.id, stored, count);
                counts.add(shown, count);
            }
        }
    };
    if filter.selection.causes.is_empty() {
        groups::visit(connection, "true", [], &mut consider)?;
    }
    for cause in BTreeSet::from_iter(&filter.selection.causes) {
        groups::visit(connection, "cause = ?", [&**cause], &mut consider)?;
    }
    Ok((admitted, counts))
}

fn blocks_in_period(connection: &Connection, filter: &Filter) -> Result<BTreeMap<i64, u64>> {
    let sql = "SELECT block FROM letter_blocks INDEXED BY letter_blocks_by_time WHERE last_at >= ? AND first_at < ?";
    let period = [filter.since().unwrap_or(Time::EPOCH).millis(), filter.until().unwrap_or(Time::MAX).millis()];
    let mut by_segment: BTreeMap<i64, u64> = BTreeMap::new();
    for block in connection.prepare_cached(sql)?.query_map(period, |row| row.get::<_, i64>(0))? {
        let block = block?;
        *by_segment.entry(block / SEGMENT_BLOCKS).or_default() |= bit_of(block);
    }
    Ok(by_segment)
}
