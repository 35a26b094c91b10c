//! Decides when a follower next reads its queue, and how many events it asks for.
//!
//! A busy queue is read often and in large pages, so that its stream does not overflow. A quiet one is read seldom,
//! because the poller wakes its follower as soon as there is an event.

use std::time::Duration;

use tokio::time::Instant;

/// How many poll intervals pass between reads of a silent queue. `drain` and `obliterate` write no event, so fewer
/// would show them sooner, at the cost of more commands.
pub const IDLE_READ_INTERVAL: f64 = 40.0;
/// The shortest pause between reads that have caught up. Less would cost Redis more, and more risks missing events.
const SHORTEST_PAUSE: Duration = Duration::from_millis(40);
/// A busy queue is read again when about this many events should be waiting. Fewer would take more reads.
const EVENTS_PER_READ: f64 = 200.0;
/// The page size for a quiet queue. Smaller pages let more queues be read at once, and split a burst over more reads.
const SMALLEST_PAGE: usize = 100;

pub struct ReadSchedule {
    /// How many events the next read asks for.
    pub page_size: usize,
    pub next_read: Instant,
    /// True when the last read reached the end of the stream.
    pub has_caught_up: bool,
    last_read: Instant,
    idle_pause: Duration,
}

impl ReadSchedule {
    /// A schedule whose first read is due now.
    pub fn new(poll_interval: Duration) -> Self {
        let now = Instant::now();
        let idle_pause = poll_interval.mul_f64(IDLE_READ_INTERVAL);
        Self { page_size: SMALLEST_PAGE, next_read: now, has_caught_up: false, last_read: now, idle_pause }
    }

    /// Plans the next read from the `event_count` of the one that began at `read_at`.
    pub fn on_read(&mut self, read_at: Instant, event_count: usize, largest_page: usize) {
        self.has_caught_up = event_count < self.page_size;
        // The random part spreads the reads of many idle queues over time.
        let idle_pause = self.idle_pause.mul_f64(0.75 + fastrand::f64() / 2.0);
        let pause = if !self.has_caught_up {
            Duration::ZERO
        } else if event_count > SMALLEST_PAGE / 2 {
            let time_per_event = (read_at - self.last_read).div_f64(event_count as f64);
            time_per_event.mul_f64(EVENTS_PER_READ).clamp(SHORTEST_PAUSE, idle_pause)
        } else {
            idle_pause
        };
        self.last_read = read_at;
        self.next_read = read_at + pause;
        self.page_size = (event_count * 4).clamp(SMALLEST_PAGE, largest_page);
    }
}
