//! Remembers the bursts that did not alert because they were usual ones, so that the digest can list them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::detect::alert_key::AlertKey;
use crate::detect::clock::SteadyClock;
use crate::model::{Cause, Name, Time};

/// The most bursts to remember. It only limits memory. Past it, the oldest is dropped.
const MAX_BURSTS: usize = 2000;

/// The bursts of one cause in one job type that did not alert.
#[derive(Clone, Debug, PartialEq)]
pub struct QuietBursts {
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    /// `None` if no single cause stood out.
    pub cause: Option<Arc<Cause>>,
    pub bursts: u32,
    /// The dead letters of all bursts, and of the largest one.
    pub dead_letters: u64,
    pub largest: u64,
    /// When the latest one ended.
    pub last_at: Time,
}

/// One burst that has ended without an alert.
#[derive(Serialize, Deserialize)]
pub struct EndedBurst {
    pub key: AlertKey,
    pub cause: Option<Arc<Cause>>,
    pub dead_letters: u64,
    pub ended_at: Time,
}

/// The latest such bursts, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct QuietBurstLog(VecDeque<EndedBurst>);

impl QuietBurstLog {
    pub fn add(&mut self, burst: EndedBurst) {
        if self.0.len() >= MAX_BURSTS {
            self.0.pop_front();
        }
        self.0.push_back(burst);
    }

    /// Sums the bursts that ended from a wall time on, by job type and cause. The most dead letters come first.
    pub fn since(&self, since: Time, clock: SteadyClock) -> Vec<QuietBursts> {
        let mut sums = BTreeMap::new();
        for EndedBurst { key, cause, dead_letters, ended_at } in &self.0 {
            let ended_at = clock.to_wall(*ended_at);
            if ended_at < since {
                continue;
            }
            let sum = sums.entry((key, cause.as_ref().map(|cause| &cause.id))).or_insert_with(|| QuietBursts {
                source: key.source.clone(),
                queue: key.queue.clone().unwrap_or_default(),
                job_type: key.job_type.clone().unwrap_or_default(),
                cause: cause.clone(),
                bursts: 0,
                dead_letters: 0,
                largest: 0,
                last_at: ended_at,
            });
            sum.bursts += 1;
            sum.dead_letters = sum.dead_letters.saturating_add(*dead_letters);
            sum.largest = sum.largest.max(*dead_letters);
            sum.last_at = sum.last_at.max(ended_at);
        }
        let mut sums: Vec<QuietBursts> = sums.into_values().collect();
        sums.sort_by_key(|sum| std::cmp::Reverse(sum.dead_letters));
        sums
    }
}
