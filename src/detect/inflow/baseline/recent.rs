//! The last 90 minutes of a series, in detail: the start, end and size of each clump of dead letters.
//!
//! When there are too many clumps, older neighbours are merged into groups.

use serde::{Deserialize, Serialize};

use crate::detect::inflow::counts::{self, CLUMP, Counts};
use crate::detect::running_total::{MergeCandidate, cheapest_merge};
use crate::model::{Span, Time};

/// How long clumps are kept. It is twice the longest window that is tested for an anomaly, so that every window
/// can be compared with as much time before it.
pub const RECENT_LENGTH: Span = Span::from_mins(90);
/// The most groups to keep. More find the start of an anomaly more exactly, but take memory in every series, and
/// each is one more window to test. The value is an estimate.
const MAX_GROUPS: usize = 28;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecentClumps {
    /// Oldest first.
    pub groups: Vec<ClumpGroup>,
    /// Dead letters before this time may be missing from `groups`.
    pub complete_since: Time,
}

/// One clump, or several neighbouring clumps that were merged.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ClumpGroup {
    /// The times of its first and last dead letters.
    pub start: Time,
    pub end: Time,
    pub deaths: u32,
    pub clumps: u16,
    /// Whether it is part of an expected batch. It then says nothing about the usual rate.
    pub in_batch: bool,
}

impl ClumpGroup {
    pub fn counts(&self) -> Counts {
        [self.deaths.into(), self.clumps.into()]
    }

    /// Whether a dead letter at this time belongs to the group.
    fn accepts(&self, at: Time) -> bool {
        (self.start..=self.end).contains(&at) || (self.clumps == 1 && self.end.max(at) - self.start.min(at) < CLUMP)
    }
}

impl RecentClumps {
    /// Adds dead letters. Returns how many their group held before, which is 0 if they start a new clump.
    pub fn add(&mut self, at: Time, deaths: u32) -> u32 {
        let position = self.groups.iter().rposition(|group| group.start <= at).map_or(0, |index| index + 1);
        let neighbours = position.saturating_sub(1)..self.groups.len().min(position + 1);
        if let Some(group) = self.groups[neighbours].iter_mut().find(|group| group.accepts(at)) {
            let before = group.deaths;
            group.start = group.start.min(at);
            group.end = group.end.max(at);
            group.deaths = before.saturating_add(deaths);
            return before;
        }
        // The list grows in small steps, because most series hold only a few groups.
        if self.groups.len() == self.groups.capacity() {
            self.groups.reserve_exact(self.groups.len().clamp(1, 8).min(MAX_GROUPS + 1 - self.groups.len()));
        }
        self.groups.insert(position, ClumpGroup { start: at, end: at, deaths, clumps: 1, in_batch: false });
        let latest = self.last_time().unwrap_or(at);
        self.expire(latest);
        if self.groups.len() > MAX_GROUPS {
            self.merge_two_groups(latest);
        }
        0
    }

    /// The time of the latest dead letter.
    pub fn last_time(&self) -> Option<Time> {
        self.groups.last().map(|group| group.end)
    }

    /// Drops the groups that are too old at `now`.
    pub fn expire(&mut self, now: Time) {
        let expired = self.groups.iter().take_while(|group| now - group.end > RECENT_LENGTH).count();
        if let Some(newest_expired) = self.groups.drain(..expired).next_back() {
            self.complete_since = self.complete_since.max(newest_expired.end);
        }
    }

    /// The counts between two times, both included. A group that is only partly inside counts in proportion.
    pub fn between(&self, from: Time, to: Time) -> Counts {
        let millis = |from: Time, to: Time| ((to - from).millis() + 1) as f64;
        let mut sum = [0.0; 2];
        for group in self.groups.iter().filter(|group| group.end >= from && group.start <= to) {
            let share = millis(group.start.max(from), group.end.min(to)) / millis(group.start, group.end);
            sum = counts::add(sum, group.counts().map(|count| count * share));
        }
        sum
    }

    /// Merges the two neighbours whose detail matters least. The newest group is never merged.
    fn merge_two_groups(&mut self, now: Time) {
        let pairs = self.groups[..MAX_GROUPS].windows(2);
        let index =
            cheapest_merge(pairs.map(|pair| MergeCandidate { from: pair[0].start, to: pair[1].end, weight: 1.0 }), now);
        let later = self.groups.remove(index + 1);
        let group = &mut self.groups[index];
        if later.deaths > group.deaths {
            group.in_batch = later.in_batch;
        }
        group.end = later.end;
        group.deaths = group.deaths.saturating_add(later.deaths);
        group.clumps = group.clumps.saturating_add(later.clumps);
    }
}
