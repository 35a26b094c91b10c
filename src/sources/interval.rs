//! A stretch of time, and the rule by which a timeline of such stretches stays small.
//!
//! Sources keep timelines to know the age of the oldest dead letter, without keeping a time for each one.

use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};

/// Dead letters that arrive this close together share an entry in a timeline. It is the best precision of an age.
pub const TIMELINE_GRAIN: Span = Span::from_secs(1);

/// A stretch of time. It is stored as a pair.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(Time, Time)", into = "(Time, Time)")]
pub struct Interval {
    pub from: Time,
    pub until: Time,
}

/// Chooses the two neighbours to merge in a timeline that has grown too long, and returns the index of the later one.
///
/// It takes the pair that covers the least time for its age. So every age keeps about the same relative precision,
/// and separate incidents stay apart. The timeline must have at least two entries, with the oldest first.
pub fn cheapest_merge(timeline: impl Iterator<Item = Interval> + Clone, now: Time) -> usize {
    let relative_length = |(earlier, later): (Interval, Interval)| {
        (later.until - earlier.from).seconds() / (now - later.until).max(TIMELINE_GRAIN).seconds()
    };
    let lengths = timeline.clone().zip(timeline.skip(1)).map(relative_length);
    lengths.zip(1..).min_by(|(a, _), (b, _)| a.total_cmp(b)).map_or(1, |(_, index)| index)
}

impl From<(Time, Time)> for Interval {
    fn from((from, until): (Time, Time)) -> Self {
        Self { from, until }
    }
}

impl From<Interval> for (Time, Time) {
    fn from(period: Interval) -> Self {
        (period.from, period.until)
    }
}
