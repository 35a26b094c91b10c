//! Remembers in which queues a dependency, such as a database, has been failing lately.
//!
//! Blame uses this as evidence: a deploy cannot break a queue that it does not affect. One dead letter is enough to
//! count here, if its cause is rare in its job type.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::detect::periods::TimeRange;
use crate::model::{Name, Root, Span, Time};

/// The most pairs of root and queue to remember. More cost time in each review of a regression.
const MAX_FAILURES: usize = 1000;
/// A pause this long ends a period of failures. A longer time links failures that have nothing to do with each other.
const MAX_PAUSE: Span = Span::from_mins(2);
/// Failures elsewhere that begin this long after an onset still belong to it. A longer time finds quiet queues, but
/// lets a later outage clear a guilty deploy.
const MAX_SPREAD: Span = Span::from_mins(5);

#[derive(Default, Serialize, Deserialize)]
pub struct DependencyFailures(BTreeMap<FailingQueue, FailurePeriod>);

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FailingQueue {
    pub root: Root,
    pub source: Name,
    pub queue: Name,
    /// The queue that producers write to, if that is another one.
    pub origin: Option<Name>,
}

#[derive(Serialize, Deserialize)]
pub struct FailurePeriod {
    pub period: TimeRange,
    /// Whether one of its errors said that the server itself was stopping or starting.
    pub is_server_restart: bool,
}

impl DependencyFailures {
    pub fn record(&mut self, place: FailingQueue, at: Time, is_server_restart: bool) {
        if let Some(known) = self.0.get_mut(&place)
            && at - known.period.end <= MAX_PAUSE
        {
            known.period.end = known.period.end.max(at);
            known.is_server_restart |= is_server_restart;
            return;
        }
        if self.0.len() >= MAX_FAILURES {
            self.0.retain(|_, known| at - known.period.end <= MAX_SPREAD);
        }
        if self.0.len() < MAX_FAILURES {
            self.0.insert(place, FailurePeriod { period: TimeRange { start: at, end: at }, is_server_restart });
        }
    }

    /// The failures that match a root, and that happened around an onset.
    pub fn around(&self, root: &Root, onset: Time) -> impl Iterator<Item = (&FailingQueue, &FailurePeriod)> {
        self.0.iter().filter(move |(place, FailurePeriod { period, .. })| {
            onset - period.end <= MAX_PAUSE && period.start - onset <= MAX_SPREAD && place.root.matches(root)
        })
    }
}
