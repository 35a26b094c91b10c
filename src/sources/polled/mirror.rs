//! The watcher's picture of what a list holds: the position, identity, queue and time of each entry.
//!
//! Comparing a listing with it shows which entries are new and which have left. It also gives each queue's depth and
//! oldest age. In a very long list, the entries below the `floor` are only counted, so that memory stays bounded.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::model::{Identity, Name, OTHER, Time};

/// The entries of further queues are counted as the queue `other`.
const MAX_QUEUES: usize = 5000;

/// Orders the entries, and tells them apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryKey {
    pub position: i64,
    pub identity: Identity,
}

pub struct MirroredEntry {
    /// The queue, as the library names it.
    pub queue: Name,
    pub died_at: Time,
}

/// The depth and the oldest death of some entries.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EntryTally {
    pub depth: u64,
    pub oldest_at: Option<Time>,
}

#[derive(Default)]
struct MirroredQueue {
    /// The entries that are kept one by one. Its `oldest_at` is `None` while that must be looked up again.
    tracked: EntryTally,
    below_floor: EntryTally,
    /// What the running pass over the whole list has found below the floor so far.
    recounted: EntryTally,
}

pub struct Mirror {
    entries: BTreeMap<EntryKey, MirroredEntry>,
    queues: BTreeMap<Name, MirroredQueue>,
    /// The lowest position whose entries are kept one by one.
    floor: i64,
}

impl EntryTally {
    pub fn add(&mut self, died_at: Time) {
        self.depth += 1;
        self.oldest_at = Some(self.oldest_at.map_or(died_at, |oldest| oldest.min(died_at)));
    }
}

impl Mirror {
    pub fn new() -> Self {
        Self { entries: BTreeMap::new(), queues: BTreeMap::new(), floor: i64::MIN }
    }

    pub fn floor(&self) -> i64 {
        self.floor
    }

    pub fn contains(&self, key: &EntryKey) -> bool {
        self.entries.contains_key(key)
    }

    pub fn lowest(&self) -> Option<i64> {
        self.entries.keys().next().map(|key| key.position)
    }

    /// The highest position of an entry that died by `time`. Without one, it is the position just below the floor.
    pub fn highest_by(&self, time: Time) -> i64 {
        let newest = self.entries.iter().rfind(|(_, entry)| entry.died_at <= time);
        newest.map_or(self.floor.saturating_sub(1), |(key, _)| key.position)
    }

    /// How many entries have this position or a lower one.
    pub fn count_up_to(&self, position: i64) -> u64 {
        let above = self.entries.keys().rev().take_while(|key| key.position > position).count();
        let below_floor: u64 = self.queues.values().map(|queue| queue.below_floor.depth).sum();
        (self.entries.len() - above) as u64 + below_floor
    }

    pub fn iter(&self) -> impl Iterator<Item = (&EntryKey, &MirroredEntry)> {
        self.entries.iter()
    }

    /// Makes a queue known, and returns the name under which its entries are counted.
    pub fn add_queue(&mut self, queue: &str) -> Name {
        if let Some((name, _)) = self.queues.get_key_value(queue) {
            return name.clone();
        }
        let name = Name::from(if self.queues.len() < MAX_QUEUES { queue } else { OTHER });
        self.queues.entry(name.clone()).or_default();
        name
    }

    /// Adds an entry that the mirror does not have yet.
    pub fn insert(&mut self, key: EntryKey, queue: &str, died_at: Time) {
        let queue = self.add_queue(queue);
        let tracked = &mut self.queues.entry(queue.clone()).or_default().tracked;
        let is_oldest_unknown = tracked.depth > 0 && tracked.oldest_at.is_none();
        tracked.add(died_at);
        if is_oldest_unknown {
            tracked.oldest_at = None;
        }
        self.entries.insert(key, MirroredEntry { queue, died_at });
    }

    /// Removes and returns the entries in this range of positions for which `has_left` is true.
    pub fn remove(
        &mut self,
        positions: RangeInclusive<i64>,
        has_left: impl Fn(&EntryKey) -> bool,
    ) -> Vec<(EntryKey, MirroredEntry)> {
        let first = EntryKey { position: *positions.start(), identity: Identity(0) };
        let last = EntryKey { position: *positions.end(), identity: Identity(u64::MAX) };
        let removed: Vec<_> = self.entries.extract_if(first..=last, |key, _| has_left(key)).collect();
        for (_, entry) in &removed {
            let tracked = &mut self.queues.entry(entry.queue.clone()).or_default().tracked;
            tracked.depth -= 1;
            tracked.oldest_at.take_if(|oldest| *oldest == entry.died_at);
        }
        removed
    }

    /// Raises the floor until at most `limit` entries are kept one by one.
    pub fn shrink_to(&mut self, limit: usize) {
        let Some(excess) = self.entries.len().checked_sub(limit + 1) else { return };
        let Some(last) = self.entries.keys().nth(excess).map(|key| key.position) else { return };
        self.floor = last.saturating_add(1);
        for (_, entry) in self.remove(i64::MIN..=last, |_| true) {
            self.queues.entry(entry.queue).or_default().below_floor.add(entry.died_at);
        }
    }

    /// Counts an entry below the floor, during a pass over the whole list.
    pub fn recount(&mut self, queue: &str, died_at: Time) {
        let queue = self.add_queue(queue);
        self.queues.entry(queue).or_default().recounted.add(died_at);
    }

    /// Replaces the counts below the floor with what `recount` has been told since the previous call.
    pub fn finish_recount(&mut self) {
        for queue in self.queues.values_mut() {
            queue.below_floor = std::mem::take(&mut queue.recounted);
        }
    }

    /// The depth and the oldest death of each known queue.
    pub fn contents(&mut self) -> Vec<(Name, EntryTally)> {
        let lacks_oldest = |tally: &EntryTally| tally.depth > 0 && tally.oldest_at.is_none();
        let mut lacking = self.queues.values().filter(|queue| lacks_oldest(&queue.tracked)).count();
        for entry in self.entries.values() {
            if lacking == 0 {
                break;
            }
            if let Some(queue) = self.queues.get_mut(&entry.queue)
                && lacks_oldest(&queue.tracked)
            {
                queue.tracked.oldest_at = Some(entry.died_at);
                lacking -= 1;
            }
        }
        let total = |queue: &MirroredQueue| EntryTally {
            depth: queue.tracked.depth + queue.below_floor.depth,
            oldest_at: queue.below_floor.oldest_at.or(queue.tracked.oldest_at),
        };
        self.queues.iter().map(|(name, queue)| (name.clone(), total(queue))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Entries at the positions 1 to `count`, which died at that many milliseconds. The even ones are in queue `b`.
    fn mirror_of(count: i64) -> Mirror {
        let mut mirror = Mirror::new();
        for position in 1..=count {
            let queue = if position % 2 == 0 { "b" } else { "a" };
            mirror.insert(EntryKey { position, identity: Identity(7) }, queue, Time::from_millis(position));
        }
        mirror
    }

    fn depths_and_ages(mirror: &mut Mirror) -> Vec<(u64, Option<i64>)> {
        mirror.contents().iter().map(|(_, tally)| (tally.depth, tally.oldest_at.map(Time::millis))).collect()
    }

    #[test]
    fn the_oldest_age_follows_departures() {
        let mut mirror = mirror_of(6);
        mirror.remove(1..=6, |key| key.position != 5);
        mirror.insert(EntryKey { position: 9, identity: Identity(7) }, "a", Time::from_millis(9));
        assert_eq!(depths_and_ages(&mut mirror), [(2, Some(5)), (0, None)]);
        assert_eq!([mirror.highest_by(Time::from_millis(8)), mirror.highest_by(Time::MAX)], [5, 9]);
    }

    #[test]
    fn entries_below_the_floor_are_still_counted() {
        let mut mirror = mirror_of(10);
        mirror.shrink_to(4);
        assert_eq!((mirror.floor(), mirror.iter().count(), mirror.count_up_to(9)), (7, 4, 9));
        assert_eq!(depths_and_ages(&mut mirror), [(5, Some(1)), (5, Some(2))]);

        mirror.recount("a", Time::from_millis(3));
        mirror.finish_recount();
        assert_eq!(depths_and_ages(&mut mirror), [(3, Some(3)), (2, Some(8))]);
    }
}
