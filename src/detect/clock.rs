//! The detector's notion of time.
//!
//! The rules work in *steady time*, which does not jump when someone sets the system clock. Events and alerts
//! carry *wall time*. The two are equal until the first jump.

use serde::{Deserialize, Serialize};

use crate::model::Time;

/// The current steady time, and how to convert it to and from wall time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SteadyClock {
    pub now: Time,
    /// The sum of all jumps of the system clock.
    wall_ahead_millis: i64,
}

impl SteadyClock {
    /// Moves the time forward to `steady`. It never moves back.
    pub fn advance_to(&mut self, steady: Time) {
        self.now = self.now.max(steady);
    }

    /// Records that the system clock was set.
    pub fn on_jump(&mut self, by_millis: i64) {
        let limit = Time::MAX.millis();
        self.wall_ahead_millis = self.wall_ahead_millis.saturating_add(by_millis).clamp(-limit, limit);
    }

    pub fn to_steady(self, wall: Time) -> Time {
        Time::from_millis(wall.millis() - self.wall_ahead_millis)
    }

    pub fn to_wall(self, steady: Time) -> Time {
        Time::from_millis(steady.millis() + self.wall_ahead_millis)
    }
}
