//! Decides how often a watcher repeats a request, so that it takes only a small share of the server's time.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// A request's cost is the lowest of this many measurements. More ignore longer stalls, and follow growth later.
const COSTS_KEPT: usize = 8;
/// With fewer measurements, one stall could pass for the cost.
const COSTS_NEEDED: usize = 3;
/// No cost makes a pause longer than this, so a death is always noticed in the end.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The timer of one kind of request.
pub struct RequestPace {
    due: Instant,
    pause: Duration,
    costs: VecDeque<Duration>,
}

impl RequestPace {
    /// A timer that is due at once.
    pub fn new() -> Self {
        Self { due: Instant::now(), pause: Duration::ZERO, costs: VecDeque::new() }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    /// The length of the latest pause.
    pub fn pause(&self) -> Duration {
        self.pause
    }

    pub fn rest(&mut self, pause: Duration) {
        self.pause = pause;
        self.due = Instant::now() + pause;
    }

    /// Rests for `factor` times the usual cost of the request, and at least for `shortest`.
    pub fn rest_after(&mut self, cost: Duration, factor: u32, shortest: Duration) {
        if self.costs.len() == COSTS_KEPT {
            self.costs.pop_front();
        }
        self.costs.push_back(cost);
        let usual_cost = match self.costs.iter().min() {
            Some(lowest) if self.costs.len() >= COSTS_NEEDED => *lowest,
            _ => Duration::ZERO,
        };
        self.rest((usual_cost * factor).min(LONGEST_PAUSE).max(shortest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_request_is_spaced_out_and_a_stall_is_ignored() {
        let pause_after = |costs: &[u64]| {
            let mut pace = RequestPace::new();
            for &cost in costs {
                pace.rest_after(Duration::from_millis(cost), 200, Duration::from_millis(250));
            }
            pace.pause().as_millis()
        };
        assert_eq!(pause_after(&[70, 80, 75]), 14_000);
        assert_eq!(pause_after(&[900]), 250);
        assert_eq!(pause_after(&[1, 900, 900]), 250);
        assert_eq!(pause_after(&[9000; 3]), 300_000);
    }
}
