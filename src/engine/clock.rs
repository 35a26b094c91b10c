use std::time::Instant;

use crate::model::Time;

/// A smaller difference is a correction, which time simply waits out.
const JUMP_MILLIS: i64 = 5000;

/// Tells the passing of time from the wall clock being set.
pub struct Clock {
    wall: Time,
    monotonic: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self { wall: Time::now(), monotonic: Instant::now() }
    }

    /// The time, and by how many milliseconds the clock has been set since the last reading, if it has.
    pub fn read(&mut self) -> (Time, Option<i64>) {
        let before = std::mem::replace(self, Self::start());
        let passed = (self.monotonic - before.monotonic).as_millis() as i64;
        let jump = self.wall.millis() - before.wall.millis() - passed;
        (self.wall, (jump.abs() > JUMP_MILLIS).then_some(jump))
    }
}
