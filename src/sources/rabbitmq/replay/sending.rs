//! Takes planned messages out of a dead letter queue (DLQ), once `classic` or `quorum` has found them.
//!
//! Messages are moved a *window* at a time: publish the copies, wait for the broker's confirms, acknowledge the
//! originals, and record that in the ledger.

use std::collections::BTreeMap;
use std::time::Instant;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::judge::SendReceipt;
use super::publisher::Outgoing;
use super::scope::{ReplayScope, ReplayableLetter};
use super::targets::Room;
use super::{RabbitReplayer, outgoing};
use crate::model::Time;
use crate::sources::cursor::{json_cursor, load_cursor};
use crate::sources::rabbitmq::amqp::{AmqpMessage, methods};
use crate::sources::rabbitmq::peek::READING;
use crate::sources::rabbitmq::settings::HIGHEST_PEEK;
use crate::sources::rabbitmq::topology::{QueueType, RabbitQueue};
use crate::sources::rabbitmq::watch::BODY_LIMIT;
use crate::sources::{Delivery, Item, SourceError};

/// How many messages await their confirms at once. More would be faster on a slow link, but this is also the most
/// that a crash can send twice.
pub const WINDOW: usize = 20;

/// Why a message is left when the config would now have something else sent than the plan showed.
pub const FORMAT_CHANGED: &str = "its format has changed since the plan was made: make a new plan";

/// In the log, this stands for a dismissal that was begun, and that may or may not have reached the broker.
const BEGUN: &str = "begun";

#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    Send,
    Dismiss,
}

/// The items of the present call that have left the DLQ: the receipt of each, by replay id.
///
/// It is saved, so that an item which is offered again after a crash does not take an identical message in its place.
#[derive(Default, Serialize, Deserialize)]
pub struct RemovalLog(BTreeMap<String, String>);

json_cursor!(RemovalLog);

/// One call to `send` or `dismiss`, while it runs.
pub struct RemovalCall {
    pub removal: Removal,
    /// The answers for items that were not removed, by replay id.
    pub other_answers: HashMap<String, Delivery>,
    /// True from the start of a window until it is recorded. An error then leaves its messages in doubt.
    pub is_mid_window: bool,
    /// The fingerprints of the messages that have left a classic DLQ.
    pub removed: Vec<u64>,
    /// The room that is left in each target for the present window.
    rooms: HashMap<String, Room>,
}

/// A planned item, and the message that it stands for.
pub struct FoundItem<'a> {
    pub item: &'a Item,
    pub message: &'a AmqpMessage,
}

/// Whether a message can join the window that is being filled.
pub enum Admission<'a> {
    Admitted,
    /// This target has no room for it.
    Full(&'a RabbitQueue),
    /// It can never be sent, for this reason.
    Unsendable(&'static str),
}

impl RemovalLog {
    pub fn load(saved: &BTreeMap<String, String>, label: &str) -> Result<Self, SourceError> {
        Ok(load_cursor(saved, &Self::key(label), &format!("the last replay from {label}"))?.unwrap_or_default())
    }

    fn key(label: &str) -> String {
        format!("taken/{label}")
    }

    fn answer(&self, item: &Item) -> Option<Delivery> {
        let receipt = self.0.get(&item.replay_id)?.clone();
        Some(if receipt == BEGUN { Delivery::Unconfirmed } else { Delivery::Done { receipt } })
    }
}

impl RemovalCall {
    /// Returns how many messages the window can hold, once its first message has been admitted.
    pub fn room_for_window(&self) -> usize {
        let left = self.rooms.values().map(|room| room.messages).min().unwrap_or(u64::MAX);
        usize::try_from(left).unwrap_or(usize::MAX).saturating_add(1)
    }
}

impl RabbitReplayer {
    /// Sends or dismisses the items, and answers for as many of the first ones as it has dealt with.
    pub(super) async fn take_out(&mut self, items: &[Item], removal: Removal) -> Result<Vec<Delivery>, SourceError> {
        let mut turn = self.take_turn_to_remove().await?;
        self.refresh_if_due().await?;
        self.log.0.retain(|replay_id, _| items.iter().any(|item| item.replay_id == *replay_id));
        let due: Vec<_> = items.iter().filter(|item| self.log.answer(item).is_none()).collect();
        let mut call = RemovalCall {
            removal,
            other_answers: HashMap::default(),
            is_mid_window: false,
            removed: Vec::new(),
            rooms: HashMap::default(),
        };
        let result = self.take_out_due(&due, &mut call).await;
        self.last_sent_at = Instant::now();
        if let Some(news) = &mut turn {
            news.removed.append(&mut call.removed);
            // The watcher remembers no more than this.
            news.removed.truncate(2 * HIGHEST_PEEK as usize);
            // The watcher must see a new arrival, which may be a replay that failed.
            if self.classic.holds_new_arrival {
                _ = self.classic.release(&mut self.connection).await;
            }
        }
        let answer = |item: &Item| self.log.answer(item).or_else(|| call.other_answers.remove(&item.replay_id));
        let answers: Vec<_> = items.iter().map_while(answer).collect();
        match result {
            Err(error) if answers.is_empty() || call.is_mid_window => Err(error),
            // If an error stopped this call, the next one will meet it again.
            _ => Ok(answers),
        }
    }

    async fn take_out_due(&mut self, due: &[&Item], call: &mut RemovalCall) -> Result<(), SourceError> {
        if due.is_empty() {
            return Ok(());
        }
        if call.removal == Removal::Send {
            self.targets.require_no_alarm().await?;
        }
        match self.scope.dlq().kind {
            QueueType::Quorum => self.take_from_quorum(due, call).await,
            _ => self.take_from_classic(due, call).await,
        }
    }

    /// Checks that the message has a target with room for it, and reserves that room.
    pub(super) async fn admit<'s>(
        &mut self,
        scope: &'s ReplayScope,
        message: &AmqpMessage,
        call: &mut RemovalCall,
    ) -> Result<Admission<'s>, SourceError> {
        if call.removal == Removal::Dismiss {
            return Ok(Admission::Admitted);
        }
        let route = scope.examine(message, &self.source.settings.source, self.connection.frame_limit).route;
        let (target, bytes) = match route {
            Ok(route) => (&scope.vhost.queues[&route.target.name], route.message.body.len() as u64),
            Err(obstacle) => return Ok(Admission::Unsendable(obstacle)),
        };
        if !call.rooms.contains_key(&target.name) {
            let room = self.targets.room(&mut self.connection, target, bytes).await?;
            call.rooms.insert(target.name.clone(), room);
        }
        if call.rooms.get_mut(&target.name).is_some_and(|room| room.take(bytes)) {
            return Ok(Admission::Admitted);
        }
        call.rooms.remove(&target.name);
        Ok(Admission::Full(target))
    }

    /// Records that the window is about to be dismissed. After a crash, its items then take no other message.
    pub(super) async fn begin_dismissal(&mut self, window: &[FoundItem<'_>]) -> Result<(), SourceError> {
        let mut log = RemovalLog(self.log.0.clone());
        log.0.extend(window.iter().map(|found| (found.item.replay_id.clone(), BEGUN.to_owned())));
        self.feed.save_cursor(RemovalLog::key(&self.scope.dlq().label), &log);
        self.feed.commit_durably().await
    }

    /// Sends or dismisses the window, and says for each message whether it has left the DLQ.
    /// One that has not was refused by its target. Call `record_window` next.
    pub(super) async fn move_window(
        &mut self,
        window: &[FoundItem<'_>],
        call: &mut RemovalCall,
    ) -> Result<Vec<bool>, SourceError> {
        call.is_mid_window = true;
        call.rooms.clear();
        let receipts = match call.removal {
            Removal::Send => self.publish_window(window).await?,
            Removal::Dismiss => vec![Some(String::new()); window.len()],
        };
        if !self.connection.is_open(READING) {
            let problem = format!("the broker took back the messages of {}", self.scope.dlq().label);
            return Err(SourceError::Unavailable(problem));
        }
        let mut moved = Vec::new();
        for (found, receipt) in window.iter().zip(&receipts) {
            if let Some(receipt) = receipt {
                self.connection.send(READING, &methods::ack(found.message.tag));
                moved.push((found.item.replay_id.clone(), receipt.clone()));
            }
        }
        // An ack has no reply, but the reply to any later request on its channel shows that it arrived.
        self.connection.call(READING, methods::prefetch(0)).await?;
        self.log.0.extend(moved);
        Ok(receipts.iter().map(Option::is_some).collect())
    }

    /// Commits what `move_window` did. It fails afterwards if a target refused one of the messages.
    pub(super) async fn record_window(&mut self, moved: &[bool], call: &mut RemovalCall) -> Result<(), SourceError> {
        self.feed.save_cursor(RemovalLog::key(&self.scope.dlq().label), &self.log);
        self.feed.commit_durably().await?;
        call.is_mid_window = false;
        if moved.contains(&false) {
            let problem = "a work queue did not take a message: it is full, or it was deleted";
            return Err(SourceError::Unavailable(problem.into()));
        }
        Ok(())
    }

    /// Publishes a copy of each message, and returns a receipt for each copy that its target took.
    async fn publish_window(&mut self, window: &[FoundItem<'_>]) -> Result<Vec<Option<String>>, SourceError> {
        let scope = self.scope.clone();
        let settings = self.source.settings.clone();
        let mut routes = Vec::new();
        for FoundItem { message, .. } in window {
            let ReplayableLetter { letter, route } =
                scope.examine(message, &settings.source, self.connection.frame_limit);
            routes.push((letter, route.map_err(|obstacle| SourceError::Refused(obstacle.into()))?));
        }
        let user = &settings.replayer.username;
        let mut copies = Vec::new();
        let mut receipts = Vec::new();
        for (FoundItem { item, message }, (letter, route)) in window.iter().zip(&routes) {
            let target = route.target;
            let original = &route.message;
            copies.push(Outgoing {
                replay_id: &item.replay_id,
                target: &target.name,
                routing_key: &letter.routing_key,
                properties: outgoing::properties(
                    &original.properties,
                    user,
                    &target.name,
                    &item.replay_id,
                    letter.replays,
                ),
                body: &original.body,
                // Celery sends a task's retries to the exchange that the task came by.
                needs_lasting_exchange: message.properties().headers().get("task").is_some(),
            });
            // This is read before the publish, so that nothing can fail between a confirm and its ack.
            let turn = self.targets.last_turn(&mut self.connection, &target.name).await? + 1;
            self.targets.note_sent(&target.name);
            let failure_comes_back =
                letter.origin.as_deref() == Some(&target.name) || target.targets.contains(&scope.dlq().name);
            // The watcher keeps only the start of a larger body, so it could not recognise the message by its hash.
            let is_recognisable = route.content_hash.is_none() || message.body.len() < BODY_LIMIT;
            let can_be_judged = failure_comes_back && is_recognisable;
            receipts.push(SendReceipt { target: can_be_judged.then(|| target.name.clone()), turn });
            if let Some(hash) = route.content_hash {
                let hash = self.feed.identity(hash);
                self.source.awaited().add(&mut self.feed, hash, &item.replay_id, Time::now());
            }
        }
        // The hashes are stored first, so that a message that fails at once is recognised even after a crash.
        self.feed.commit_durably().await?;
        let taken = self.publisher.publish(&copies).await?;
        Ok(receipts.iter().zip(taken).map(|(receipt, is_taken)| is_taken.then(|| json!(receipt).to_string())).collect())
    }
}
