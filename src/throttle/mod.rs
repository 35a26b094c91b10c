//! Decides how far producers should slow down. It reads no clock and does no I/O.
//!
//! Each inflow alert has a `Watch`, with a `Hold` for every policy that applies to it. A hold cuts, probes and
//! recovers on what its `Gauge` reads. The `Book` merges holds with throttles set by hand, and reports what changed.

mod book;
mod config;
mod controller;
mod effects;
mod gauge;
mod hold;
mod report;
#[cfg(test)]
mod tests;
mod watch;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use book::{Manual, Selection, TooMany};
pub use config::{Policy, ThrottleConfig};
pub use controller::{Controller, Saved};
pub use report::{DeferredJobs, Effect, EndedThrottle, HeldJobs, ProducerReport, ThrottleReport};

use crate::model::{Fact, Name, Time};

/// Tells producers what share of some jobs to let through, for a limited time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub source: Name,
    /// The queue that producers write to.
    pub queue: Name,
    /// Null means all.
    pub job_type: Option<Name>,
    /// Null means all.
    pub version: Option<Name>,
    pub admit: f64,
    pub ttl_seconds: u32,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Transition {
    Engaged,
    Changed,
    /// Nothing changed, but webhooks must hear of the lease again before it runs out.
    Renewed,
    Released,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub at: Time,
    pub transition: Transition,
    /// It is recorded and shown, but no producer is told.
    pub report_only: bool,
    /// It is being lifted in steps, which may yet fail.
    pub recovering: bool,
    #[serde(flatten)]
    pub lease: Lease,
}

/// A throttle as operators see it. One with an `admit` of 1 is an exemption, of which producers are not told.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Throttle {
    #[serde(flatten)]
    pub lease: Lease,
    /// It is recorded and shown, but no producer is told.
    pub report_only: bool,
    /// It is being lifted in steps, which may yet fail.
    pub recovering: bool,
    pub since: Time,
    /// When one that was set by hand ends.
    pub until: Option<Time>,
    /// Who set it by hand.
    pub by: Option<String>,
    /// Null for the default, and for one that was set by hand.
    pub policy: Option<Name>,
    /// What producers report on it. Null for an exemption, and for a throttle that only reports.
    #[serde(default)]
    pub effect: Option<Effect>,
}

/// The jobs that a lease is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[schema(as = ThrottleScope)]
pub struct Scope {
    pub source: Name,
    pub queue: Name,
    pub job_type: Option<Name>,
    pub version: Option<Name>,
}

impl Lease {
    pub fn scope(&self) -> Scope {
        let Self { source, queue, job_type, version, .. } = self.clone();
        Scope { source, queue, job_type, version }
    }
}

impl Throttle {
    /// Whether producers are told of it. That is not so for an exemption, or for a throttle that only reports.
    pub fn is_in_force(&self) -> bool {
        !self.report_only && self.lease.admit < 1.0
    }
}

impl Change {
    /// What detection must know of it. `None` when producers go on as before.
    pub fn fact(&self) -> Option<Fact> {
        let Lease { queue, job_type, version, admit, reason, .. } = self.lease.clone();
        let fact = Fact::Throttled { queue, job_type, version, admit, recovering: self.recovering, reason };
        (!self.report_only && self.transition != Transition::Renewed).then_some(fact)
    }
}

impl Scope {
    fn lease(self, admit: f64, reason: String) -> Lease {
        let Self { source, queue, job_type, version } = self;
        Lease { source, queue, job_type, version, admit, ttl_seconds: 0, reason }
    }
}

/// Follows a jump of the wall clock.
fn shift(time: &mut Time, by_millis: i64) {
    *time = Time::from_millis(time.millis().saturating_add(by_millis));
}
