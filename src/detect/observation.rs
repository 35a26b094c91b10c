//! When dlqd could observe a source.
//!
//! A source is *unobserved* while it is unreachable or dlqd is not running. The rules never count such time as
//! time without dead letters.

use serde::{Deserialize, Serialize};

use super::periods::Periods;
use crate::model::{SourceStatus, Span, Time};

#[derive(Default, Serialize, Deserialize)]
pub struct SourceObservation {
    /// When the source was first observed.
    pub first_observed: Option<Time>,
    /// The unobserved periods that have ended.
    pub gaps: Periods,
    /// The start of the current unobserved period, if there is one.
    unobserved_since: Option<Time>,
    /// Set while dlqd is running and cannot reach the source.
    pub outage: Option<SourceOutage>,
}

#[derive(Serialize, Deserialize)]
pub struct SourceOutage {
    pub since: Time,
    /// The latest error.
    pub reason: Option<String>,
}

impl SourceObservation {
    pub fn is_observed(&self) -> bool {
        self.unobserved_since.is_none()
    }

    /// How much of the time between two past moments was observed.
    pub fn observed_between(&self, from: Time, to: Time) -> Span {
        let to = self.unobserved_since.map_or(to, |since| to.min(since));
        Span::from_millis((to - from).millis() - self.gaps.overlap(from, to).millis())
    }

    /// When the latest unobserved period ended, or `Time::EPOCH` if none has.
    pub fn last_gap_end(&self) -> Time {
        self.gaps.last().map_or(Time::EPOCH, |gap| gap.end)
    }

    pub fn on_status(&mut self, status: SourceStatus, reason: &Option<String>, at: Time) {
        if status == SourceStatus::Up {
            // The time before the first connection is not a gap.
            if let Some(start) = self.unobserved_since.take()
                && self.first_observed.is_some()
            {
                self.gaps.push(start, at.max(start));
            }
            self.first_observed.get_or_insert(at);
        } else {
            self.unobserved_since.get_or_insert(at);
        }
        let down_since = self.outage.take().map_or(at, |outage| outage.since);
        if status == SourceStatus::Down {
            self.outage = Some(SourceOutage { since: down_since, reason: reason.clone() });
        }
    }
}
