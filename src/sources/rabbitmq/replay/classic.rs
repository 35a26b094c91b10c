//! Finds the planned messages in a classic dead letter queue (DLQ), and takes them out.
//!
//! A classic queue can be read without harm, so a plan reads every message and stores a fingerprint, a hash of the
//! content, of each one that it selects. A run reads the queue again from its head. It holds the messages that it
//! passes over, and they keep their order when it gives them back.
//!
//! A message that arrived after the plan can be identical to a planned one. The broker's `redelivered` flag tells
//! them apart, because the plan has read only the old one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::RabbitReplayer;
use super::sending::{Admission, FORMAT_CHANGED, FoundItem, Removal, RemovalCall, WINDOW};
use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::rabbitmq::amqp::{AmqpConnection, AmqpMessage};
use crate::sources::rabbitmq::peek;
use crate::sources::{Delivery, Item, SourceError};

/// The most messages that are read in one round trip. They are in memory together.
const MAX_READ: usize = 2000;
/// A dismissal publishes nothing, so a crash doubles nothing, and its window can be larger than a replay's.
const DISMISSAL_WINDOW: usize = 100;
/// The most newer messages that a run remembers. Past that it stops, because the plan is clearly out of date.
const MAX_NEWER: usize = 10_000;

/// A run's position in the DLQ.
#[derive(Default)]
pub struct ClassicReader {
    /// The messages that were read from the broker, and that the run has not looked at yet.
    ahead: VecDeque<ReadMessage>,
    /// How many more messages could be in the plan. It is `None` while the next read starts from the head.
    unread: Option<usize>,
    /// How many messages the run has passed over since the head.
    passed: usize,
    largest_bytes: usize,
    newer: NewerMessages,
    /// Whether the run holds a message that nobody had read before.
    pub holds_new_arrival: bool,
}

struct ReadMessage {
    message: AmqpMessage,
    fingerprint: u64,
    /// Whether it arrived, or may have arrived, after the plan was made.
    is_newer: bool,
}

/// The fingerprints of messages that arrived after the last plan and that a run has read since.
/// Reading sets their `redelivered` flag, so from then on only this record shows that they are not in the plan.
#[derive(Default, Serialize, Deserialize)]
struct NewerMessages(BTreeSet<u64>);

json_cursor!(NewerMessages);

/// The items that are still to be found, by fingerprint. Identical messages share one.
type Wanted<'a> = HashMap<u64, VecDeque<&'a Item>>;

/// Returns the text by which a plan stores a message. `place` only makes it unique.
/// `checksum` stands for what is taken out of a wrapper.
pub fn locator(fingerprint: u64, place: u64, checksum: Option<u32>) -> String {
    match checksum {
        Some(checksum) => format!("{fingerprint:016x}-{place}-{checksum:x}"),
        None => format!("{fingerprint:016x}-{place}"),
    }
}

fn planned_checksum(item: &Item) -> Option<u32> {
    u32::from_str_radix(item.locator.split('-').nth(2)?, 16).ok()
}

fn planned_fingerprint(item: &Item) -> Option<u64> {
    u64::from_str_radix(item.locator.split('-').next()?, 16).ok()
}

fn newer_key(label: &str) -> String {
    format!("newer/{label}")
}

impl ClassicReader {
    pub fn load(saved: &BTreeMap<String, String>, label: &str) -> Result<Self, SourceError> {
        let newer =
            load_cursor(saved, &newer_key(label), &format!("the messages that came to {label} after its plan"))?;
        Ok(Self { newer: newer.unwrap_or_default(), ..Self::default() })
    }

    /// Adds the fingerprints of messages that arrived after the plan, and that the watcher has read.
    pub fn add_newer(&mut self, fingerprints: impl Iterator<Item = u64>) {
        self.newer.0.extend(fingerprints);
    }

    /// Gives back all that the run holds. The next read starts from the head again.
    pub async fn release(&mut self, connection: &mut AmqpConnection) -> Result<(), SourceError> {
        self.ahead.clear();
        self.unread = None;
        self.passed = 0;
        self.holds_new_arrival = false;
        peek::release(connection).await
    }
}

impl RabbitReplayer {
    /// Call this when a new plan has read the whole queue, so that none of its messages is newer than the plan.
    pub(super) async fn forget_newer_messages(&mut self) -> Result<(), SourceError> {
        if !self.classic.newer.0.is_empty() {
            self.classic.newer = NewerMessages::default();
            self.feed.forget(newer_key(&self.scope.dlq().label));
        }
        self.feed.commit().await
    }

    pub(super) async fn take_from_classic(&mut self, due: &[&Item], call: &mut RemovalCall) -> Result<(), SourceError> {
        let result = self.find_and_move(due, call).await;
        if result.is_err() {
            _ = self.classic.release(&mut self.connection).await;
        }
        result?;
        for item in due {
            let missing = || self.answer_for_missing(item);
            call.other_answers.entry(item.replay_id.clone()).or_insert_with(missing);
        }
        Ok(())
    }

    async fn find_and_move(&mut self, due: &[&Item], call: &mut RemovalCall) -> Result<(), SourceError> {
        let mut wanted = Wanted::default();
        for &item in due {
            if let Some(fingerprint) = planned_fingerprint(item) {
                wanted.entry(fingerprint).or_default().push_back(item);
            }
        }
        let mut began_at_head = self.classic.unread.is_none();
        while !wanted.is_empty() {
            let found = self.fill_window(&mut wanted, call).await?;
            if found.is_empty() {
                if began_at_head || wanted.is_empty() {
                    break;
                }
                // What is missing may be among the messages that an earlier call passed over.
                self.classic.release(&mut self.connection).await?;
                began_at_head = true;
                continue;
            }
            let window: Vec<_> = found.iter().map(|(item, message)| FoundItem { item, message }).collect();
            if call.removal == Removal::Dismiss {
                self.begin_dismissal(&window).await?;
            }
            let moved = self.move_window(&window, call).await?;
            for ((_, message), _) in found.iter().zip(&moved).filter(|(_, is_moved)| **is_moved) {
                call.removed.push(self.fingerprint(message));
            }
            self.record_window(&moved, call).await?;
        }
        Ok(())
    }

    /// Reads on until it has a window of wanted messages. An empty window means that the queue holds no more of them.
    async fn fill_window<'i>(
        &mut self,
        wanted: &mut Wanted<'i>,
        call: &mut RemovalCall,
    ) -> Result<Vec<(&'i Item, AmqpMessage)>, SourceError> {
        let scope = self.scope.clone();
        let size = if call.removal == Removal::Send { WINDOW } else { DISMISSAL_WINDOW };
        let mut window = Vec::new();
        while !wanted.is_empty() && window.len() < peek::fitting_count(size, self.classic.largest_bytes) {
            let Some(read) = self.next_message(wanted).await? else { break };
            let (Some(items), false) = (wanted.get_mut(&read.fingerprint), read.is_newer) else {
                self.classic.passed += 1;
                continue;
            };
            let item = items[0];
            let admission = if call.removal == Removal::Send && self.differs_from_plan(item, &read.message) {
                Admission::Unsendable(FORMAT_CHANGED)
            } else {
                self.admit(&scope, &read.message, call).await?
            };
            match admission {
                Admission::Admitted => window.push((item, read.message)),
                Admission::Unsendable(reason) => {
                    call.other_answers.insert(item.replay_id.clone(), Delivery::Left { reason: reason.into() });
                }
                Admission::Full(target) => {
                    let bytes = read.message.body.len() as u64;
                    self.classic.ahead.push_front(read);
                    if !window.is_empty() {
                        break;
                    }
                    self.targets.wait_for_room(&mut self.connection, target, bytes).await?;
                    continue;
                }
            }
            items.pop_front();
            wanted.retain(|_, items| !items.is_empty());
        }
        Ok(window)
    }

    /// Whether the message would now be unwrapped in another way than its plan showed.
    fn differs_from_plan(&self, item: &Item, message: &AmqpMessage) -> bool {
        let examined = self.scope.examine(message, &self.source.settings.source, self.connection.frame_limit);
        examined.route.is_ok_and(|route| route.checksum(self.fingerprint_key) != planned_checksum(item))
    }

    /// Returns the next message of the queue, or `None` when no later one can be in the plan.
    async fn next_message(&mut self, wanted: &Wanted<'_>) -> Result<Option<ReadMessage>, SourceError> {
        if self.classic.ahead.is_empty() && self.classic.unread != Some(0) {
            // It reads only as many as it needs, plus as many as it has passed over. So a sparse selection takes
            // few round trips, and a plan for the first messages of the queue touches no other.
            let needed: usize = wanted.values().map(VecDeque::len).sum();
            let count = peek::fitting_count((needed + self.classic.passed).min(MAX_READ), self.classic.largest_bytes);
            self.read_ahead(self.classic.unread.map_or(1, |unread| unread.min(count))).await?;
        }
        Ok(self.classic.ahead.pop_front())
    }

    async fn read_ahead(&mut self, count: usize) -> Result<(), SourceError> {
        let scope = self.scope.clone();
        let dlq = scope.dlq();
        let messages = peek::read_some(&mut self.connection, &dlq.name, count).await?;
        let mut unread = match (self.classic.unread, messages.first()) {
            (None, Some(head)) => head.behind as usize,
            (Some(unread), _) if messages.len() == count => unread - count,
            _ => 0,
        };
        let known_newer = self.classic.newer.0.len();
        for message in messages {
            let fingerprint = self.fingerprint(&message);
            if !message.redelivered {
                self.classic.newer.0.insert(fingerprint);
                self.classic.holds_new_arrival = true;
                // Without priorities, everything behind a newer message is newer too.
                if dlq.argument("max-priority").is_none() {
                    unread = 0;
                }
            }
            let is_newer = self.classic.newer.0.contains(&fingerprint);
            self.classic.largest_bytes = self.classic.largest_bytes.max(message.size());
            self.classic.ahead.push_back(ReadMessage { message, fingerprint, is_newer });
        }
        self.classic.unread = Some(unread);
        if self.classic.newer.0.len() > known_newer {
            self.feed.save_cursor(newer_key(&dlq.label), &self.classic.newer);
            self.feed.commit_durably().await?;
        }
        if self.classic.newer.0.len() > MAX_NEWER {
            let problem = format!("{} has changed too much since the plan was made: make a new plan", dlq.label);
            return Err(SourceError::Refused(problem));
        }
        Ok(())
    }

    fn answer_for_missing(&self, item: &Item) -> Delivery {
        if item.resent {
            Delivery::Unconfirmed
        } else if planned_fingerprint(item).is_some_and(|fingerprint| self.classic.newer.0.contains(&fingerprint)) {
            Delivery::Left { reason: "it cannot be told from an identical message that came after the plan".into() }
        } else {
            Delivery::Skipped { reason: "it is no longer in the queue, or another client holds it".into() }
        }
    }
}
