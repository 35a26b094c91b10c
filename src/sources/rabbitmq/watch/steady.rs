//! Filters false changes out of the depth of a replicated queue.
//!
//! When a node comes back, the management API uses its stale statistics for some seconds. It may show them alone, or
//! add them to the new leader's, so that a queue of 110 messages shows 210. Either would be counted as new deaths.
//! So while a replica is away, and for a time after the replicas have changed, a change is believed only if it lasts.

use crate::model::{Span, Time};
use crate::sources::rabbitmq::topology::RabbitQueue;

/// How long a doubtful change must last. False ones lasted 5 seconds on RabbitMQ 4.2, which is one interval of its
/// statistics. A longer time would delay the alerts of a queue that has no tap.
const CONFIRMATION: Span = Span::from_secs(15);

#[derive(Default)]
pub struct SteadyDepth {
    /// The leader and the running replicas at the previous reading, or `None` before the first.
    replicas: Option<Replicas>,
    /// The last time at which the replicas changed or one of them was away.
    disturbed_at: Option<Time>,
    doubtful: Option<DoubtfulReadings>,
}

#[derive(PartialEq)]
struct Replicas {
    leader: Option<String>,
    online: usize,
}

/// The range of the depths that were read since the first one that differed from the believed depth.
struct DoubtfulReadings {
    since: Time,
    lowest: u64,
    highest: u64,
}

impl SteadyDepth {
    /// Returns the depth to believe. `believed` is what it returned last, also before a restart.
    pub fn read(&mut self, queue: &RabbitQueue, believed: Option<u64>, now: Time) -> Option<u64> {
        let members = queue.members().len();
        if members > 1 {
            let replicas =
                Replicas { leader: queue.home_node().map(str::to_owned), online: queue.online_members().len() };
            if replicas.online < members || self.replicas.as_ref() != Some(&replicas) {
                self.disturbed_at = Some(now);
            }
            self.replicas = Some(replicas);
        }
        let depth = queue.depth()?;
        let is_disturbed = self.disturbed_at.is_some_and(|at| now - at < CONFIRMATION);
        let believed = believed.unwrap_or(depth);
        if !is_disturbed || depth == believed {
            self.doubtful = None;
            return Some(depth);
        }
        let from_now = DoubtfulReadings { since: now, lowest: depth, highest: depth };
        let Some(readings) = &mut self.doubtful else {
            self.doubtful = Some(from_now);
            return Some(believed);
        };
        readings.lowest = readings.lowest.min(depth);
        readings.highest = readings.highest.max(depth);
        if now - readings.since < CONFIRMATION {
            return Some(believed);
        }
        // It moves only as far as all the readings agree.
        let confirmed = believed.clamp(readings.lowest, readings.highest);
        self.doubtful = Some(from_now);
        Some(confirmed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each reading is five seconds after the last, and has the leader, the running replicas and the depth shown.
    fn believed(readings: &[(&str, usize, u64)]) -> Vec<u64> {
        let members = ["a", "b", "c"];
        let mut steady = SteadyDepth::default();
        let mut depths = Vec::new();
        for (step, (leader, online, depth)) in (0..).zip(readings) {
            let queue =
                json!({ "leader": leader, "members": members, "online": &members[..*online], "messages": depth });
            let now = Time::from_millis(step * 5000);
            depths.push(steady.read(&serde_json::from_value(queue).unwrap(), depths.last().copied(), now).unwrap());
        }
        depths
    }

    #[test]
    fn the_sum_of_two_leaders_is_never_believed() {
        let calm = [("b", 3, 100); 4];
        let failover = [("a", 3, 210), ("a", 3, 110), ("a", 3, 110), ("a", 3, 110), ("a", 3, 150)];
        assert_eq!(believed(&[&calm[..], &failover].concat())[4..], [100, 100, 100, 110, 150]);
    }

    #[test]
    fn a_stale_depth_is_not_a_fall_and_a_rise() {
        let readings = [("a", 2, 50), ("a", 2, 50), ("b", 3, 0), ("a", 3, 50), ("a", 3, 50)];
        assert_eq!(believed(&readings), [50; 5]);
    }

    #[test]
    fn a_lasting_change_is_believed_while_a_replica_is_away() {
        let readings = [0, 10, 20, 30, 40, 50, 60, 70, 5, 5, 5, 5, 5, 5].map(|depth| ("a", 2, depth));
        assert_eq!(believed(&readings), [0, 0, 0, 0, 10, 10, 10, 40, 40, 40, 40, 40, 40, 5]);
    }
}
