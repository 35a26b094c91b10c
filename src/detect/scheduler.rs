//! The times at which rules want to look at an alert again without a new event, for example to resolve it.
//!
//! Such a look is called a *review*. Nothing runs between reviews, so idle time costs nothing.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::alert_key::AlertKey;
use crate::model::{Span, Time};

/// Reviews run at whole multiples of this. A finer resolution would resolve alerts sooner, but run more reviews.
const RESOLUTION: Span = Span::from_secs(1);

/// The next review of each key. Both fields hold the same reviews.
#[derive(Default, Serialize, Deserialize)]
pub struct Scheduler {
    by_key: BTreeMap<AlertKey, Time>,
    by_time: BTreeSet<(Time, AlertKey)>,
}

impl Scheduler {
    /// Schedules a review for the first whole second at or after `at`, unless the key has an earlier review.
    pub fn schedule(&mut self, key: &AlertKey, at: Time, now: Time) {
        let at = (at.max(now) - Span::from_millis(1)).floor(RESOLUTION) + RESOLUTION;
        if self.by_key.get(key).is_some_and(|scheduled| *scheduled <= at) {
            return;
        }
        if let Some(later) = self.by_key.insert(key.clone(), at) {
            self.by_time.remove(&(later, key.clone()));
        }
        self.by_time.insert((at, key.clone()));
    }

    /// Removes and returns the earliest review, if it is due before `limit`.
    pub fn pop_due(&mut self, limit: Time) -> Option<(Time, AlertKey)> {
        let (earliest, _) = self.by_time.first()?;
        if *earliest >= limit {
            return None;
        }
        let (at, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some((at, key))
    }
}
