//! The throttles that are in force, as the detector learns of them from events.
//!
//! A throttle lowers the number of dead letters without fixing anything, so the inflow rules must not take that
//! for a recovery.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Name, PUSH};

/// The most queues with a throttle, and the most throttles on one queue. It only limits memory.
const MAX_THROTTLES: usize = 10_000;

#[derive(Default, Serialize, Deserialize)]
pub struct AppliedThrottles(BTreeMap<ThrottledQueue, BTreeMap<ThrottledJobs, AppliedThrottle>>);

/// A queue that producers write to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ThrottledQueue {
    source: Name,
    queue: Name,
}

/// Which of a queue's jobs a throttle applies to. `None` means all.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ThrottledJobs {
    pub job_type: Option<Name>,
    pub version: Option<Name>,
}

#[derive(Serialize, Deserialize)]
struct AppliedThrottle {
    /// The share of jobs that it lets through, from 0 to 1.
    admit: f64,
    recovering: bool,
}

/// The shares of one job type's jobs that all throttles together let through, from 0 to 1.
#[derive(Clone, Copy)]
pub struct AdmittedShares {
    /// Under the throttles that apply to every version.
    pub all_versions: f64,
    /// Under the throttles that apply only to the version that fails.
    pub failing_version: f64,
    /// Whether one of the throttles is being lifted in steps.
    pub recovering: bool,
}

impl AppliedThrottles {
    /// Sets a throttle, or removes it if `admit` is 1.
    pub fn set(&mut self, source: &Name, queue: &Name, jobs: ThrottledJobs, admit: f64, recovering: bool) {
        let queue = ThrottledQueue { source: source.clone(), queue: queue.clone() };
        let has_room = self.0.len() < MAX_THROTTLES;
        let throttles = self.0.entry(queue.clone()).or_default();
        throttles.remove(&jobs);
        if admit < 1.0 && has_room && throttles.len() < MAX_THROTTLES {
            throttles.insert(jobs, AppliedThrottle { admit: admit.max(0.0), recovering });
        } else if throttles.is_empty() {
            self.0.remove(&queue);
        }
    }

    /// What is let through of a job type. If `failing_version` is `None`, it could be any version.
    pub fn admitted(
        &self,
        source: &Name,
        queue: &Name,
        job_type: &Name,
        failing_version: Option<&Name>,
    ) -> AdmittedShares {
        let mut admitted = AdmittedShares { all_versions: 1.0, failing_version: 1.0, recovering: false };
        if self.0.is_empty() {
            return admitted;
        }
        // A throttle that was recorded for pushed events applies to a queue of that name on any source.
        let of_sources =
            [source.clone(), PUSH.into()].map(|source| self.0.get(&ThrottledQueue { source, queue: queue.clone() }));
        for (jobs, throttle) in of_sources.into_iter().flatten().flatten() {
            if jobs.job_type.as_ref().is_some_and(|throttled| throttled != job_type) {
                continue;
            }
            let share = match &jobs.version {
                None => &mut admitted.all_versions,
                Some(version) if failing_version.is_none_or(|failing| failing == version) => {
                    &mut admitted.failing_version
                }
                Some(_) => continue,
            };
            *share = share.min(throttle.admit);
            admitted.recovering |= throttle.recovering;
        }
        admitted
    }
}
