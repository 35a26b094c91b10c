//! What producers tell dlqd about throttles, and what operators are shown as a result.
//!
//! A client sends a [`ProducerReport`] while a throttle is in force on one of its queues. `effects.rs` adds the
//! reports up into one [`Effect`] for each throttle.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ThrottleScope;
use crate::model::spelling::{count, counted};
use crate::model::{Name, Time};

/// One producer's account of what it did since its last report.
#[derive(Clone, Debug, Deserialize, ToSchema)]
pub struct ProducerReport {
    /// A random id of the producer's process.
    pub producer: Name,
    /// One entry for each throttle on a queue that the producer uses. An entry without counts says that it listens.
    #[serde(default)]
    pub throttles: Vec<ThrottleReport>,
    /// The jobs that are deferred in the broker now, whichever producer deferred them.
    #[serde(default)]
    pub deferred: Vec<DeferredJobs>,
}

/// The jobs that one throttle held back in one producer.
#[derive(Clone, Debug, Deserialize, ToSchema)]
pub struct ThrottleReport {
    #[serde(flatten)]
    pub scope: ThrottleScope,
    #[serde(flatten)]
    pub jobs: HeldJobs,
}

/// The number of jobs of one type and version that are deferred in the broker.
#[derive(Clone, Debug, Deserialize, ToSchema)]
pub struct DeferredJobs {
    pub queue: Name,
    pub job_type: Option<Name>,
    pub version: Option<Name>,
    pub jobs: u64,
}

/// Jobs that a throttle held back, by what happened to them. Each job is counted once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct HeldJobs {
    /// Stored in the broker, to run when the throttle lifts.
    pub deferred: u64,
    /// Published after a wait.
    pub delayed: u64,
    /// Handed to the application's own parking function.
    pub parked: u64,
    /// Not published: the caller got an error.
    pub refused: u64,
}

/// What a throttle has done, as far as producers have reported it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Effect {
    /// The producers that listen to the throttle. Null when that is unknown, or when the throttle has ended.
    pub producers: Option<u64>,
    /// The jobs held back since the throttle began, or since dlqd started. Null until a producer has reported.
    pub held: Option<HeldJobs>,
    /// The jobs that are still deferred in the broker. Null when no producer reports that.
    pub still_deferred: Option<u64>,
}

/// A throttle that is no longer in force, with what it did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EndedThrottle {
    #[serde(flatten)]
    pub scope: ThrottleScope,
    pub ended_at: Time,
    pub effect: Effect,
}

impl HeldJobs {
    /// Each count with its name, which is also the value of the metric's `outcome` label.
    pub fn by_outcome(&self) -> [(&'static str, u64); 4] {
        [("deferred", self.deferred), ("delayed", self.delayed), ("parked", self.parked), ("refused", self.refused)]
    }

    pub fn add(&mut self, more: &Self) {
        self.deferred = self.deferred.saturating_add(more.deferred);
        self.delayed = self.delayed.saturating_add(more.delayed);
        self.parked = self.parked.saturating_add(more.parked);
        self.refused = self.refused.saturating_add(more.refused);
    }
}

impl Effect {
    /// Whether it is certain that no producer listens to the throttle.
    pub fn is_ignored(&self) -> bool {
        self.producers == Some(0)
    }

    /// A sentence on who listens to a throttle that is in force.
    pub fn describe_producers(&self) -> String {
        match self.producers {
            None => "It is unknown whether any producer obeys it.".into(),
            Some(0) => "No producer is listening, so it slows nothing.".into(),
            Some(1) => "1 producer is listening.".into(),
            Some(producers) => format!("{} are listening.", counted(producers, "producer")),
        }
    }

    /// Sentences on the jobs that were held back. `None` until a producer has reported.
    pub fn describe_jobs(&self) -> Option<String> {
        let held = self.held?;
        let mut counts = Vec::new();
        for (outcome, jobs) in held.by_outcome() {
            if jobs > 0 || outcome == "refused" {
                counts.push(format!("{} {outcome}", count(jobs)));
            }
        }
        let jobs = if held == HeldJobs::default() {
            "No job was reported as held back.".to_owned()
        } else {
            format!("Jobs held back: {}.", counts.join(", "))
        };
        Some(match self.still_deferred {
            Some(0) if held.deferred > 0 => format!("{jobs} None is still deferred."),
            Some(waiting @ 1..) => format!("{jobs} Still deferred: {}.", count(waiting)),
            None if held.deferred > 0 => format!("{jobs} It is unknown how many are still deferred."),
            _ => jobs,
        })
    }
}
