//! Decides whether a message at the head of a quorum queue belongs to a plan. This file does no I/O.
//!
//! Each read of a quorum queue's message counts toward its delivery limit, so a plan cannot read the queue. It reads
//! only the first message, and stands for that one and a number of those behind it. A queue delivers in order, and
//! loses messages from its head. So while the first message is still there, those behind it are the planned ones.
//!
//! A message that dlqd has read and given back is called a *landmark*. Whenever a run lets go of the queue, it saves
//! the next planned message as a landmark. When it comes back, that message must still be first.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::model::Time;
use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::{Feed, SourceError};

/// How many plans are kept for one queue. An older one can no longer run. All are written at each commit.
const MAX_PLANS: usize = 16;

/// What dlqd has saved about the plans for one quorum queue.
#[derive(Default, Serialize, Deserialize)]
pub struct QuorumPlans {
    /// The oldest is first.
    plans: VecDeque<QuorumPlan>,
    /// The fingerprint of a message that dlqd gave back with no delivery to spare. One more read would drop it.
    pub worn_out: Option<u64>,
}

json_cursor!(QuorumPlans);

#[derive(Clone, Serialize, Deserialize)]
pub struct QuorumPlan {
    pub id: u64,
    /// How many messages the plan takes. Their places in the queue are numbered from 1.
    pub size: u64,
    /// The messages that must come next, in the plan's order. With none, the plan is finished or cannot go on.
    pub landmarks: Vec<Landmark>,
    /// True while a window is being moved. After a crash, the first landmarks may then be gone already.
    pub is_mid_window: bool,
    /// A hash of the config by which the messages were to be read. A replay does not run with another.
    #[serde(default)]
    pub format_checksum: u64,
    /// How many messages were in the queue when the plan was made.
    depth: u64,
    made_at: Time,
    /// Whether a message with a high priority was seen. Such messages overtake others.
    has_priorities: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Landmark {
    pub place: u64,
    pub fingerprint: u64,
}

/// What a run sees of a message that it has just read.
#[derive(Clone, Copy, Default)]
pub struct MessageTraits {
    pub fingerprint: u64,
    pub redelivered: bool,
    /// How many messages are behind it in the queue.
    pub behind: u64,
    /// When it died, if it says.
    pub died_at: Option<Time>,
    pub has_high_priority: bool,
}

impl QuorumPlans {
    pub fn load(saved: &BTreeMap<String, String>, label: &str) -> Result<Self, SourceError> {
        Ok(load_cursor(saved, &Self::key(label), &format!("the plans for {label}"))?.unwrap_or_default())
    }

    pub fn save(&self, feed: &mut Feed, label: &str) {
        feed.save_cursor(Self::key(label), self);
    }

    fn key(label: &str) -> String {
        format!("quorum-plans/{label}")
    }

    pub fn get(&self, id: u64) -> Option<&QuorumPlan> {
        self.plans.iter().find(|plan| plan.id == id)
    }

    /// Adds a plan, or replaces the one with the same id.
    pub fn put(&mut self, plan: &QuorumPlan) {
        self.plans.retain(|other| other.id != plan.id);
        self.plans.push_back(plan.clone());
        if self.plans.len() > MAX_PLANS {
            self.plans.pop_front();
        }
    }
}

impl QuorumPlan {
    /// Starts a plan from the queue's first message. It takes nothing until `size` is set.
    pub fn new(id: u64, head: MessageTraits, now: Time) -> Self {
        Self {
            id,
            size: 0,
            landmarks: vec![Landmark { place: 1, fingerprint: head.fingerprint }],
            is_mid_window: false,
            format_checksum: 0,
            depth: head.behind + 1,
            made_at: now,
            has_priorities: head.has_high_priority,
        }
    }

    pub fn depth(&self) -> u64 {
        self.depth
    }

    /// Returns the text by which a plan stores the message at this place.
    pub fn locator(&self, place: u64) -> String {
        format!("{:x}-{place}", self.id)
    }

    /// Returns the plan's id and the place from a locator. Those of the first release, `head-N`, have no id.
    pub fn parse_locator(locator: &str) -> Option<(u64, u64)> {
        let (id, place) = locator.split_once('-')?;
        Some((u64::from_str_radix(id, 16).ok()?, place.parse().ok()?))
    }

    /// Returns the place of a message at the head of the queue, or `None` if it is not a landmark.
    /// `found` has the places of the landmarks that were read just before it.
    ///
    /// The landmarks may come in any order, because RabbitMQ 4 does not keep the order of messages that it takes back.
    pub fn place_of_landmark(&self, message: MessageTraits, found: &[u64]) -> Option<u64> {
        let mut not_found = self.landmarks.iter().filter(|landmark| !found.contains(&landmark.place));
        // Of identical landmarks it takes the last, because a run removes the first ones first.
        not_found.rfind(|landmark| landmark.matches(message)).map(|landmark| landmark.place)
    }

    /// Returns the place of a message that came right after the one at `previous`, or `None` if it may not be planned.
    pub fn place_after(&mut self, previous: u64, next: MessageTraits) -> Option<u64> {
        if let Some(landmark) = self.landmarks.iter().find(|landmark| landmark.place > previous) {
            return landmark.matches(next).then_some(landmark.place);
        }
        let place = previous + 1;
        self.has_priorities |= next.has_high_priority;
        // The depth that the queue would have if the run had taken nothing from it.
        let whole_depth = place + next.behind;
        let has_lost_messages = whole_depth < self.depth;
        let is_newer = match next.died_at {
            Some(died_at) => died_at > self.made_at,
            // A newer message may have overtaken the planned ones.
            None => self.has_priorities && whole_depth > self.depth,
        };
        if place > self.size || has_lost_messages || is_newer { None } else { Some(place) }
    }
}

impl Landmark {
    /// An identical message that arrived later has never been delivered, so it does not match.
    fn matches(self, message: MessageTraits) -> bool {
        message.fingerprint == self.fingerprint && message.redelivered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unread(behind: u64) -> MessageTraits {
        MessageTraits { fingerprint: 99, behind, ..MessageTraits::default() }
    }

    fn read_before(fingerprint: u64) -> MessageTraits {
        MessageTraits { fingerprint, redelivered: true, ..MessageTraits::default() }
    }

    /// A plan made at 100 s, which takes the first 5 of 10 messages. The first has the fingerprint 7.
    fn plan() -> QuorumPlan {
        QuorumPlan {
            size: 5,
            ..QuorumPlan::new(1, MessageTraits { fingerprint: 7, ..unread(9) }, Time::from_millis(100_000))
        }
    }

    #[test]
    fn the_head_must_be_the_message_that_the_plan_read() {
        assert_eq!(plan().place_of_landmark(read_before(7), &[]), Some(1));
        assert_eq!(plan().place_of_landmark(read_before(8), &[]), None);
        assert_eq!(plan().place_of_landmark(MessageTraits { fingerprint: 7, ..unread(9) }, &[]), None);
    }

    #[test]
    fn a_message_behind_the_head_is_planned_only_if_nothing_says_otherwise() {
        let died = |millis| Some(Time::from_millis(millis));
        for (case, previous, next, expected) in [
            ("unchanged", 1, unread(8), Some(2)),
            ("more have arrived", 1, unread(50), Some(2)),
            ("some were removed", 1, unread(7), None),
            ("past the limit", 5, unread(4), None),
            ("died after the plan", 1, MessageTraits { died_at: died(101_000), ..unread(8) }, None),
            ("may have overtaken", 1, MessageTraits { has_high_priority: true, ..unread(9) }, None),
            ("nothing could overtake", 1, MessageTraits { has_high_priority: true, ..unread(8) }, Some(2)),
            (
                "urgent but old",
                1,
                MessageTraits { has_high_priority: true, died_at: died(99_000), ..unread(9) },
                Some(2),
            ),
        ] {
            assert_eq!(plan().place_after(previous, next), expected, "{case}");
        }
    }

    #[test]
    fn after_a_crash_any_landmark_of_the_window_may_be_first() {
        let landmarks = [(1, 7), (2, 8), (3, 8), (4, 9)].map(|(place, fingerprint)| Landmark { place, fingerprint });
        let mut plan = QuorumPlan { landmarks: landmarks.to_vec(), ..plan() };
        assert_eq!(plan.place_of_landmark(read_before(8), &[4, 3]), Some(2));
        assert_eq!(plan.place_of_landmark(read_before(8), &[2, 3]), None);
        assert_eq!(plan.place_of_landmark(read_before(9), &[]), Some(4));
        assert_eq!(plan.place_of_landmark(read_before(8), &[]), Some(3));
        assert_eq!(plan.place_after(3, read_before(9)), Some(4));
        assert_eq!(plan.place_after(3, read_before(8)), None);
    }

    #[test]
    fn a_locator_of_the_first_release_names_no_plan() {
        assert_eq!(QuorumPlan::parse_locator(&plan().locator(3)), Some((1, 3)));
        assert_eq!(QuorumPlan::parse_locator("head-3"), None);
    }
}
