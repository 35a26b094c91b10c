//! Notices when the system clock is set, by comparing it with the monotonic clock.

use std::time::Instant;

use crate::model::Time;

/// The least change that counts as a jump. A smaller one is a routine correction: if it sets the clock back, the
/// engine's time stands still until the clock has caught up. Each jump costs a checkpoint and pauses retention.
const MIN_JUMP_MILLIS: i64 = 5000;

/// The two clocks, as of the last reading.
pub(super) struct JumpDetector {
    wall: Time,
    monotonic: Instant,
}

pub(super) struct ClockReading {
    pub now: Time,
    /// By how much the clock has been set since the last reading, if it has. It is negative for a jump back.
    pub jump_millis: Option<i64>,
}

impl JumpDetector {
    pub fn start() -> Self {
        Self { wall: Time::now(), monotonic: Instant::now() }
    }

    pub fn read(&mut self) -> ClockReading {
        let before = std::mem::replace(self, Self::start());
        let passed = (self.monotonic - before.monotonic).as_millis() as i64;
        let jump = self.wall.millis() - before.wall.millis() - passed;
        ClockReading { now: self.wall, jump_millis: (jump.abs() > MIN_JUMP_MILLIS).then_some(jump) }
    }
}
