//! Keeps the status of a topic's dead letters in line with the log.
//!
//! A record leaves the depth when retention or compaction deletes it, or when one of the user's replay groups passes
//! it. Each of those is a range of offsets. The engine itself notes the records that dlqd replays or dismisses.

use std::ops::Range;

use super::partition::PartitionState;
use crate::letters::LetterStatus;
use crate::model::LetterKey;
use crate::sources::Feed;
use crate::sources::kafka::offsets::OffsetSet;

/// The changes of status in one topic. They are reported together, because each report makes the ledger go through
/// the topic's rows.
#[derive(Default)]
pub struct OffsetStatuses {
    gone: Vec<Range<LetterKey>>,
    replayed: Vec<Range<LetterKey>>,
    dead: Vec<Range<LetterKey>>,
    /// The offsets that a replay group had passed before it was moved back.
    returned: Vec<Range<LetterKey>>,
}

impl OffsetStatuses {
    /// Adds what has changed in a partition. `settled_until` is the offset below which all records are already reported
    /// as gone or replayed. It is `None` at the first look, and then the status of every record is stated.
    pub fn add_partition(
        &mut self,
        index: i32,
        partition: &PartitionState,
        resolved: &OffsetSet,
        is_compacted: bool,
        settled_until: &mut Option<i64>,
    ) {
        let floor = partition.bounds.floor().min(partition.next());
        let start = partition.bounds.offsets.start.min(floor);
        let from = settled_until.unwrap_or(0);
        self.gone.push(keys(index, from..start));
        self.replayed.push(keys(index, from.max(start)..floor));
        self.returned.push(keys(index, floor..settled_until.unwrap_or(partition.next())));
        if settled_until.replace(floor).is_some() {
            return;
        }
        let retained = floor..partition.next();
        self.dead.push(keys(index, retained.clone()));
        // Only a row from before the ledger had statuses can still be open among these.
        let missing = if is_compacted {
            gaps_between(partition.held().runs_except(resolved, retained.clone()), retained)
        } else {
            resolved.runs_except(OffsetSet::NONE, retained)
        };
        self.add_gone(index, missing);
    }

    /// Reports that the broker has deleted the records at some offsets of a partition.
    pub fn report_gone(feed: &mut Feed, topic: &str, index: i32, offsets: impl IntoIterator<Item = Range<i64>>) {
        let mut statuses = Self::default();
        statuses.add_gone(index, offsets);
        statuses.report(feed, topic);
    }

    /// `dead` comes last, because its ranges include offsets that are gone.
    pub fn report(self, feed: &mut Feed, topic: &str) {
        feed.returned(topic, self.returned);
        feed.set_status_of_ranges(topic, self.gone, LetterStatus::Gone);
        feed.set_status_of_ranges(topic, self.replayed, LetterStatus::Replayed);
        feed.set_status_of_ranges(topic, self.dead, LetterStatus::Dead);
    }

    fn add_gone(&mut self, index: i32, offsets: impl IntoIterator<Item = Range<i64>>) {
        self.gone.extend(offsets.into_iter().map(|offsets| keys(index, offsets)));
    }
}

/// The keys of some offsets. They are empty for a partition with too high a number to have such keys.
fn keys(partition: i32, offsets: Range<i64>) -> Range<LetterKey> {
    let Ok(partition) = u16::try_from(partition) else { return LetterKey(0)..LetterKey(0) };
    let key = |offset: i64| LetterKey::from_position(partition, offset.max(0) as u64);
    key(offsets.start)..key(offsets.end)
}

/// The parts of `whole` that the sorted `runs` leave out.
fn gaps_between(runs: Vec<Range<i64>>, whole: Range<i64>) -> Vec<Range<i64>> {
    let starts = std::iter::once(whole.start).chain(runs.iter().map(|run| run.end));
    let ends = runs.iter().map(|run| run.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).collect()
}
