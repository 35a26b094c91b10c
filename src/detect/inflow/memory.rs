//! Counts what the inflow rules hold in memory, and says when old data must be removed. That removal is a *sweep*.
//!
//! Higher limits track more job types and causes on their own, but take more memory and make checkpoints larger.
//! The values are estimates.

use serde::{Deserialize, Serialize};

use crate::model::{Span, Time};

/// The most queues. Further queues are counted together as `other`.
const MAX_QUEUES: usize = 5000;
/// The most series. Each job type has one, and so does each cause within a job type.
const MAX_SERIES: usize = 30_000;
/// The most five-minute slots of history, at 12 bytes each. Past it, the busiest series lose their oldest days.
pub const MAX_SLOTS: usize = 1_200_000;
/// The time between sweeps. A shorter time frees memory sooner, but each sweep visits every series.
const SWEEP_INTERVAL: Span = Span::from_hours(6);
/// The time between sweeps while a limit is reached.
const CROWDED_SWEEP_INTERVAL: Span = Span::from_mins(2);
/// A sweep waits for one dead letter per this many series, so that its cost for each dead letter stays small.
const SERIES_SWEPT_PER_DEATH: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub struct InflowMemory {
    pub queues: usize,
    pub series: usize,
    pub slots: usize,
    /// Whether a queue or job type has found no room since the last sweep.
    pub crowded: bool,
    pub last_sweep: Time,
    pub deaths_since_sweep: usize,
}

impl InflowMemory {
    pub fn has_room_for_queue(&self) -> bool {
        self.queues < MAX_QUEUES
    }

    pub fn has_room_for_series(&self) -> bool {
        self.series < MAX_SERIES
    }

    pub fn is_full(&self) -> bool {
        !self.has_room_for_queue() || !self.has_room_for_series()
    }

    pub fn is_sweep_due(&self, now: Time) -> bool {
        let interval = if self.crowded || self.is_full() { CROWDED_SWEEP_INTERVAL } else { SWEEP_INTERVAL };
        let has_enough_deaths = self.deaths_since_sweep >= self.series / SERIES_SWEPT_PER_DEATH;
        (has_enough_deaths && now - self.last_sweep >= interval) || self.slots >= MAX_SLOTS
    }
}
