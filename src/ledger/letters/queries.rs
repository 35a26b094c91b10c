//! The queries on rows: pages, counts and breakdowns. Each sees the ledger as it was at one moment.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow::{Break, Continue};

use super::rows::RowReader;
use super::search::{Search, admitted_groups};
use super::{GroupCounts, Result, groups};
use crate::ledger::Reader;
use crate::letters::{
    Breakdown, BreakdownCounter, BreakdownRequest, Filter, LetterGroup, LetterId, LetterPage, LetterStatus, MAX_FIELDS,
    NamedRow, StatusCounts,
};

impl Reader {
    /// Up to `limit` matching rows that are older than `before`, newest first.
    pub fn letters(&self, filter: &Filter, before: Option<LetterId>, limit: usize) -> Result<LetterPage> {
        let snapshot = self.connection.unchecked_transaction()?;
        let mut search = Search::new(&snapshot, filter)?;
        let mut page = LetterPage::default();
        search.run(before.map_or(i64::MAX, |id| id.0), |reader, head| {
            if page.letters.len() == limit {
                page.next = Some(page.letters.last().map_or(LetterId(head.number + 1), |last| last.id));
                return Ok(Break(()));
            }
            page.letters.push(reader.view(head, filter)?);
            Ok(Continue(()))
        })?;
        if !filter.narrows_rows() {
            let all_rows = (search.extent.next_number - search.extent.first_number) as u64;
            page.total = Some(search.group_counts.map_or(all_rows, |counts| counts.total()));
        } else if before.is_none() && page.next.is_none() {
            page.total = Some(page.letters.len() as u64);
        }
        Ok(page)
    }

    /// How many matching rows have each status. With a period, ids, values or a search, it reads the rows.
    pub fn count_letters(&self, filter: &Filter) -> Result<StatusCounts> {
        if !filter.narrows_rows() {
            return Ok(admitted_groups(&*self.connection.unchecked_transaction()?, filter)?.1);
        }
        let mut total = StatusCounts::default();
        for (_, counts) in self.count_letters_by_group(filter)? {
            for status in LetterStatus::ALL {
                total.add(status, counts.of(status));
            }
        }
        Ok(total)
    }

    /// Like `count_letters`, for each combination of source, queue, job type and cause that has matching rows.
    pub fn count_letters_by_group(&self, filter: &Filter) -> Result<Vec<(LetterGroup, StatusCounts)>> {
        let snapshot = self.connection.unchecked_transaction()?;
        let mut by_group: BTreeMap<i64, (LetterGroup, StatusCounts)> = BTreeMap::new();
        Search::new(&snapshot, filter)?.run(i64::MAX, |reader, head| {
            let (group, counts) = match by_group.entry(head.group) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let group = reader.group(head.group)?;
                    let source = filter.source_name(&group.source);
                    new.insert((LetterGroup { source, ..LetterGroup::clone(&group) }, StatusCounts::default()))
                }
            };
            counts.add(filter.shown_status(&group.source, head.status), 1);
            Ok(Continue(()))
        })?;
        Ok(by_group.into_values().collect())
    }

    /// Counts the kept values of the matching rows.
    pub fn breakdown(&self, filter: &Filter, request: BreakdownRequest) -> Result<Breakdown> {
        let snapshot = self.connection.unchecked_transaction()?;
        let mut counter = BreakdownCounter::new(request);
        let mut is_complete = true;
        Search::new(&snapshot, filter)?.run(i64::MAX, |reader, head| {
            if counter.is_full() {
                is_complete = false;
                return Ok(Break(()));
            }
            let source = filter.source_name(&reader.group(head.group)?.source);
            let (_, death) = reader.death(head)?;
            counter.add(filter.shown_status(&source, head.status), &death.fields);
            Ok(Continue(()))
        })?;
        Ok(counter.finish(is_complete))
    }

    /// The names of the kept fields in the rows that `letters` would list.
    pub fn kept_fields(&self, filter: &Filter, before: Option<LetterId>, limit: usize) -> Result<BTreeSet<String>> {
        let snapshot = self.connection.unchecked_transaction()?;
        let mut names = BTreeSet::new();
        let mut rows_left = limit;
        Search::new(&snapshot, filter)?.run(before.map_or(i64::MAX, |id| id.0), |reader, head| {
            for (name, _) in reader.death(head)?.1.fields {
                if names.len() < MAX_FIELDS && !names.contains(name) {
                    names.insert(name.to_owned());
                }
            }
            rows_left = rows_left.saturating_sub(1);
            Ok(if rows_left == 0 { Break(()) } else { Continue(()) })
        })?;
        Ok(names)
    }

    /// Where the brokers have the rows that the filter names by their ids. Rows that have left their queues are left
    /// out, because their keys may now belong to later deaths.
    pub fn named_rows(&self, filter: &Filter) -> Result<Vec<NamedRow>> {
        let snapshot = self.connection.unchecked_transaction()?;
        let mut reader = RowReader::new(&snapshot);
        let mut named = Vec::new();
        for id in filter.row_ids().iter().copied().chain(filter.searched_row()) {
            if let Some(head) = reader.head(id.0)?
                && head.status.is_open()
            {
                let group = reader.group(head.group)?;
                named.push(NamedRow {
                    source: filter.source_name(&group.source),
                    queue: group.queue.clone(),
                    key: head.entry.key,
                });
            }
        }
        Ok(named)
    }

    /// Visits the groups of one cause, with the number of their rows in each status.
    pub fn groups_of_cause(&self, cause: &str, visit: impl FnMut(GroupCounts)) -> Result<()> {
        groups::visit(&self.connection, "cause = ?", [cause], visit)
    }
}
