//! Applies changes of status to the rows, a little at a time.
//!
//! A commit only stores a change, together with the cursor of its source. The changes of each queue are then applied in
//! order, as jobs that go through the segments from the newest to the oldest. A change is deleted when its job has
//! ended, so after a crash the job runs again.

use std::mem::take;
use std::ops::Range;

use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension, params};

use super::block::{Block, BlockWriter};
use super::groups::{self, GroupSet};
use super::index::{BUCKETS, Hits, key_term};
use super::rows::{RowHead, RowReader};
use super::{BLOCK_ROWS, Extent, Result, SEGMENT_ROWS, blocks_in, history};
use crate::ledger::LedgerError;
use crate::letters::{HistoryKind, LetterStatus, LetterTarget, RowUpdate, StatusChange, words};
use crate::model::{LetterKey, Outcome, PUSH, Time};

/// About how many blocks one step reads. More would finish a large change sooner, and hold up the engine for longer.
const BLOCKS_PER_STEP: usize = 48;
/// Reading this many buckets of the index takes about as long as reading one block.
const BUCKETS_PER_BLOCK: usize = 8;
/// The most changes of single rows in one job. More would share each reading of the index, and take more memory.
const MAX_SINGLE_CHANGES: i64 = 10_000;

/// One or more changes of one queue, and how far they have been applied.
pub(super) struct ChangeJob {
    source: String,
    queue: String,
    /// The id of the job's last change.
    last_id: i64,
    /// The job concerns no row from this number on.
    below: i64,
    /// The segment to visit next.
    segment: i64,
    /// The queue's rows that the job may change.
    groups: GroupSet,
    rule: ChangeRule,
}

/// How a job decides what becomes of a row.
enum ChangeRule {
    Singles(SingleChanges),
    All(LetterStatus),
    /// The listed keys, sorted, and for each whether a newer row has already matched it.
    Listed {
        keys: Vec<LetterKey>,
        matched: Vec<bool>,
        /// Whether rows that are gone can be dead again.
        reopens: bool,
    },
    Ranges(Vec<Range<LetterKey>>, LetterStatus),
    Returned(Vec<Range<LetterKey>>),
}

/// The changes of single rows that have not found their rows yet.
#[derive(Default)]
struct SingleChanges {
    waiting: HashMap<LetterTarget, Vec<SingleChange>>,
    /// The terms of all the targets, sorted.
    terms: Vec<u64>,
    /// Whether some target is an id, so that the text of the rows is needed.
    has_ids: bool,
    is_pushed: bool,
}

struct SingleChange {
    below: i64,
    update: RowUpdate,
    at: Time,
}

/// Works on the waiting changes for one step. Returns true if more may be left.
pub(super) fn step(connection: &Connection, unfinished: &mut Option<ChangeJob>) -> Result<bool> {
    let mut work = 0;
    while work < BLOCKS_PER_STEP {
        if unfinished.is_none() {
            *unfinished = ChangeJob::next(connection)?;
        }
        let Some(job) = unfinished else { return Ok(false) };
        let extent = Extent::read(connection)?;
        if job.is_finished(extent) {
            let sql = "DELETE FROM letter_changes WHERE source = ? AND queue = ? AND id <= ?";
            connection.prepare_cached(sql)?.execute(params![job.source, job.queue, job.last_id])?;
            *unfinished = None;
        } else {
            work += job.visit_next_segment(connection, extent)?;
        }
        work += 1;
    }
    Ok(true)
}

impl ChangeJob {
    /// Makes a job of the oldest change. Changes of single rows of the same queue that follow each other share a job.
    fn next(connection: &Connection) -> Result<Option<Self>> {
        let mut oldest = connection.prepare_cached("SELECT source, queue FROM letter_changes ORDER BY id LIMIT 1")?;
        let oldest: Option<(String, String)> = oldest.query_row([], |row| row.try_into()).optional()?;
        let Some((source, queue)) = oldest else { return Ok(None) };

        let sql = "SELECT id, below, body FROM letter_changes WHERE source = ? AND queue = ? ORDER BY id LIMIT ?";
        let mut statement = connection.prepare_cached(sql)?;
        let mut changes = statement.query(params![source, queue, MAX_SINGLE_CHANGES])?;
        let mut singles = SingleChanges { is_pushed: source == PUSH, ..SingleChanges::default() };
        let mut of_many = None;
        let mut first_keys = Vec::new();
        let mut last_id = 0;
        let mut below = 0;
        while of_many.is_none()
            && let Some(row) = changes.next()?
        {
            let body = row.get_ref(2)?.as_blob().map_err(|_| LedgerError::Journal)?;
            match postcard::from_bytes(body).map_err(|_| LedgerError::Journal)? {
                StatusChange::One { target, update, at } => {
                    singles.add(target, SingleChange { below: row.get(1)?, update, at })
                }
                _ if !singles.waiting.is_empty() => break,
                StatusChange::All(status) => of_many = Some(ChangeRule::All(status)),
                StatusChange::Ranges(ranges, status) => of_many = Some(ChangeRule::Ranges(ranges, status)),
                StatusChange::Returned(ranges) => of_many = Some(ChangeRule::Returned(ranges)),
                StatusChange::FirstKeys(keys) => first_keys.extend(keys),
                StatusChange::Listed(keys) => of_many = Some(ChangeRule::listed(take(&mut first_keys), keys, false)),
                StatusChange::Relisted(keys) => of_many = Some(ChangeRule::listed(take(&mut first_keys), keys, true)),
            }
            last_id = row.get(0)?;
            below = row.get(1)?;
        }
        singles.terms.sort_unstable();
        let rule = of_many.unwrap_or(ChangeRule::Singles(singles));

        let mut groups = GroupSet::default();
        groups::visit(connection, "source = ? AND queue = ?", [&source, &queue], |group| {
            for (status, count) in group.counts().filter(|(status, _)| rule.may_change(*status)) {
                groups.add(group.id, status, count);
            }
        })?;
        // It starts at the newest segment even if `below` is older, because the groups' counts include those rows.
        let segment = Extent::read(connection)?.next_number / SEGMENT_ROWS;
        Ok(Some(Self { source, queue, last_id, below, segment, groups, rule }))
    }

    fn is_finished(&self, extent: Extent) -> bool {
        let has_found_all = matches!(&self.rule, ChangeRule::Singles(singles) if singles.waiting.is_empty());
        has_found_all || self.groups.is_exhausted() || self.segment < extent.first_number / SEGMENT_ROWS
    }

    /// Applies the job to its next segment. Returns how much work that was, in blocks.
    fn visit_next_segment(&mut self, connection: &Connection, extent: Extent) -> Result<usize> {
        let segment = self.segment;
        self.segment -= 1;
        let mut work = 0;
        let mut blocks = 0;
        self.groups.visit_blocks(connection, segment, |_, of_group| blocks |= of_group)?;
        if let ChangeRule::Singles(singles) = &self.rule
            && blocks != 0
            && segment < extent.indexed_until
        {
            blocks &= Hits::find(connection, segment, &singles.terms)?.blocks();
            work += singles.terms.len().min(BUCKETS as usize) / BUCKETS_PER_BLOCK;
        }
        let mut reader = RowReader::new(connection);
        let mut writer = BlockWriter::new(connection);
        for number in blocks_in(segment, blocks).filter(|block| block * BLOCK_ROWS < self.below) {
            if matches!(&self.rule, ChangeRule::Singles(singles) if singles.waiting.is_empty()) {
                break;
            }
            let stored = Block::read(connection, number)?;
            let mut block = stored.clone();
            for head in reader.heads(&stored)? {
                if head.number < self.below && self.groups.contains(head.group, head.status) {
                    self.rule.apply(&mut reader, &head, &mut block)?;
                }
            }
            writer.replace(&stored, &block)?;
            work += 1;
        }
        writer.finish()?;
        Ok(work)
    }
}

impl ChangeRule {
    fn listed(mut keys: Vec<LetterKey>, last_keys: Vec<LetterKey>, reopens: bool) -> Self {
        keys.extend(last_keys);
        Self::Listed { matched: vec![false; keys.len()], keys, reopens }
    }

    fn may_change(&self, status: LetterStatus) -> bool {
        match self {
            Self::Singles(_) => true,
            Self::Returned(_) => status == LetterStatus::Replayed,
            Self::Listed { reopens, .. } => status.is_open() || (*reopens && status == LetterStatus::Gone),
            Self::All(new) | Self::Ranges(_, new) => status.is_open() && status != *new,
        }
    }

    fn apply(&mut self, reader: &mut RowReader<'_>, head: &RowHead, block: &mut Block) -> Result<()> {
        match (self, head.entry.key) {
            (Self::Singles(singles), _) => singles.apply(reader, head, block)?,
            (Self::All(status), _) => block.set_status(head.number, *status),
            (Self::Ranges(ranges, status), Some(key)) => {
                if is_within(ranges, key) {
                    block.set_status(head.number, *status);
                }
            }
            (Self::Returned(ranges), Some(key)) => {
                if is_within(ranges, key) && !block.was_sent(head.number) {
                    block.set_status(head.number, LetterStatus::Dead);
                }
            }
            (Self::Listed { keys, matched, .. }, Some(key)) => {
                // Each listed key stands for one row, the newest. An older row with that key is an earlier death.
                let same_keys = keys.partition_point(|it| *it < key)..keys.partition_point(|it| *it <= key);
                let matched = &mut matched[same_keys];
                let first_free = matched.partition_point(|is_matched| *is_matched);
                if let Some(is_matched) = matched.get_mut(first_free) {
                    *is_matched = true;
                    block.set_status(head.number, LetterStatus::Dead);
                } else {
                    block.set_status(head.number, LetterStatus::Gone);
                }
            }
            // A row without a key cannot be looked for in a list.
            (Self::Listed { keys, .. }, None) if head.status.is_open() => {
                block.set_status(head.number, if keys.is_empty() { LetterStatus::Gone } else { LetterStatus::Unknown });
            }
            (Self::Listed { .. } | Self::Ranges(..) | Self::Returned(_), None) => {}
        }
        Ok(())
    }
}

impl SingleChanges {
    fn add(&mut self, target: LetterTarget, change: SingleChange) {
        self.has_ids |= matches!(target, LetterTarget::Id(_));
        self.terms.push(match &target {
            LetterTarget::Key(key) => key_term(*key),
            LetterTarget::Id(id) => words::value_term(id),
        });
        self.waiting.entry(target).or_default().push(change);
    }

    /// Applies the waiting changes that are about this row. Rows come newest first, so each finds the latest death.
    fn apply(&mut self, reader: &mut RowReader<'_>, head: &RowHead, block: &mut Block) -> Result<()> {
        let job_id = if self.has_ids { reader.death(head)?.1.id.map(String::from) } else { None };
        for target in head.entry.key.map(LetterTarget::Key).into_iter().chain(job_id.map(LetterTarget::Id)) {
            let Some(changes) = self.waiting.remove(&target) else { continue };
            let mut for_older_rows = Vec::new();
            for change in changes {
                if change.is_about(head, block) {
                    change.apply(reader.connection, head.number, block, self.is_pushed)?;
                } else {
                    for_older_rows.push(change);
                }
            }
            if !for_older_rows.is_empty() {
                self.waiting.insert(target, for_older_rows);
            }
        }
        Ok(())
    }
}

impl SingleChange {
    fn is_about(&self, head: &RowHead, block: &Block) -> bool {
        let is_another_message = match &self.update {
            // Identical messages share a key, and each send is for one of them.
            RowUpdate::Sent { sent_after, .. } => head.seen_at >= *sent_after || block.was_sent(head.number),
            RowUpdate::Left(_) | RowUpdate::ReplayEnded(_) => false,
        };
        head.number < self.below && !is_another_message
    }

    fn apply(&self, connection: &Connection, row: i64, block: &mut Block, is_pushed: bool) -> Result<()> {
        let Some((_, status)) = block.get(row) else { return Ok(()) };
        let note = |what, replay_id| history::note(connection, row, self.at, what, replay_id);
        match &self.update {
            RowUpdate::Sent { status: new, replay_id, .. } => {
                block.set_status(row, *new);
                block.mark_sent(row);
                note(kind_of_departure(*new), Some(replay_id.as_str()))?;
            }
            RowUpdate::Left(new) => {
                // A source may find that a dead letter is missing before it reads why.
                let says_more = status == LetterStatus::Gone && *new == LetterStatus::Replayed;
                if status.is_open() || says_more {
                    block.set_status(row, *new);
                    note(kind_of_departure(*new), None)?;
                }
            }
            RowUpdate::ReplayEnded(outcome) => {
                // A success is the only news that dlqd gets of a pushed dead letter. A source reports its departure.
                if is_pushed && *outcome == Outcome::Succeeded {
                    block.set_status(row, LetterStatus::Replayed);
                }
                note(history::kind_of(*outcome), None)?;
            }
        }
        Ok(())
    }
}

fn is_within(sorted_ranges: &[Range<LetterKey>], key: LetterKey) -> bool {
    sorted_ranges.get(sorted_ranges.partition_point(|range| range.end <= key)).is_some_and(|range| range.start <= key)
}

fn kind_of_departure(status: LetterStatus) -> HistoryKind {
    match status {
        LetterStatus::Replayed => HistoryKind::Replayed,
        LetterStatus::Dismissed => HistoryKind::Dismissed,
        LetterStatus::Dead | LetterStatus::Gone | LetterStatus::Unknown => HistoryKind::Gone,
    }
}
