//! Decides how far producers should slow down. It reads no clock and does no I/O.
//!
//! The engine talks only to the [`Controller`], which works in these steps:
//!
//! 1. `watched_alert`: each spike or regression alert picks the policies that apply to it.
//! 2. `health`: dead letters are set against throughput, to tell whether the job type fails or is healthy.
//! 3. `policy_state`: each policy cuts the share of jobs to let through, keeps a trickle, and recovers in steps.
//! 4. `registry`: those shares are merged with the throttles set by hand, and the changes are reported.
//!
//! Producers are told of a throttle as a [`Lease`], which runs out unless dlqd renews it. `report` and `effects` hold
//! what the producers report back.

mod config;
mod controller;
mod effects;
mod health;
mod policy_state;
mod registry;
mod report;
#[cfg(test)]
mod tests;
mod watched_alert;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use config::ThrottleConfig;
pub use controller::Controller;
pub use registry::{ManualThrottle, ThrottleSelection, TooManyThrottles};
pub use report::{DeferredJobs, Effect, EndedThrottle, HeldJobs, ProducerReport, ThrottleReport};

use crate::model::{Fact, Name, Span, Time};

/// Tells producers what share of some jobs to let through, for a limited time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub source: Name,
    /// The queue that producers write to.
    pub queue: Name,
    /// Null means all job types.
    pub job_type: Option<Name>,
    /// Null means all versions.
    pub version: Option<Name>,
    /// The share of jobs to let through, from 0 to 1.
    pub admit: f64,
    /// How long the lease lasts unless it is renewed.
    pub ttl_seconds: u32,
    pub reason: String,
}

/// The jobs that a throttle is for. A job type or version of null means all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct ThrottleScope {
    pub source: Name,
    pub queue: Name,
    pub job_type: Option<Name>,
    pub version: Option<Name>,
}

/// A throttle as operators see it. One with an `admit` of 1 is an exemption, and producers are not told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Throttle {
    #[serde(flatten)]
    pub lease: Lease,
    /// Whether it is only recorded and shown, so that no producer is told.
    pub report_only: bool,
    /// Whether it is being lifted in steps. A step can still fail.
    pub recovering: bool,
    pub since: Time,
    /// When it ends, if it was set by hand.
    pub until: Option<Time>,
    /// Who set it, if it was set by hand.
    pub by: Option<String>,
    /// The policy that asks for it. Null for the default policy, and for a throttle that was set by hand.
    pub policy: Option<Name>,
    /// What producers report on it. Null for an exemption, and for a throttle that only reports.
    #[serde(default)]
    pub effect: Option<Effect>,
}

/// One change of a throttle. The history lists these, and throttle webhooks are told of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub at: Time,
    pub transition: Transition,
    /// Whether the throttle is only recorded and shown, so that no producer is told.
    pub report_only: bool,
    /// Whether the throttle is being lifted in steps. A step can still fail.
    pub recovering: bool,
    #[serde(flatten)]
    pub lease: Lease,
}

/// The kind of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Transition {
    Engaged,
    Changed,
    /// Nothing changed, but webhooks must hear of the lease again before it runs out.
    Renewed,
    Released,
}

impl Lease {
    pub fn scope(&self) -> ThrottleScope {
        let Self { source, queue, job_type, version, .. } = self.clone();
        ThrottleScope { source, queue, job_type, version }
    }

    /// A lease that has no length yet. `Throttle::lease_at` sets that each time the lease is given out.
    fn new(scope: ThrottleScope, admit: f64, reason: String) -> Self {
        let ThrottleScope { source, queue, job_type, version } = scope;
        Self { source, queue, job_type, version, admit, ttl_seconds: 0, reason }
    }
}

impl Throttle {
    /// Whether producers are told of it. That is not so for an exemption, or for a throttle that only reports.
    pub fn is_in_force(&self) -> bool {
        !self.report_only && !self.admits_everything()
    }

    fn admits_everything(&self) -> bool {
        self.lease.admit >= 1.0
    }

    /// The lease to give out now. It is shorter than `lease_length` if the throttle ends sooner.
    fn lease_at(&self, lease_length: Span, now: Time) -> Lease {
        let length = match self.until {
            Some(until) if !self.admits_everything() => (until - now).min(lease_length),
            _ => lease_length,
        };
        Lease { ttl_seconds: length.seconds().ceil() as u32, ..self.lease.clone() }
    }
}

impl Change {
    /// The fact that tells detection of this change. `None` when producers go on as before.
    pub fn fact(&self) -> Option<Fact> {
        if self.report_only || self.transition == Transition::Renewed {
            return None;
        }
        let Lease { queue, job_type, version, admit, reason, .. } = self.lease.clone();
        Some(Fact::Throttled { queue, job_type, version, admit, recovering: self.recovering, reason })
    }
}

/// Moves a stored time along with a jump of the wall clock.
fn shift(time: &mut Time, by_millis: i64) {
    *time = Time::from_millis(time.millis().saturating_add(by_millis));
}
