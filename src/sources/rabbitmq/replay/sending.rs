//! Finds the planned messages again, and takes them out of the queue.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use serde_json::json;

use super::judge::Receipt;
use super::publisher::Outgoing;
use super::{Replay, Scope, outgoing};
use crate::sources::rabbitmq::amqp::{Message, methods};
use crate::sources::rabbitmq::inspect::READING;
use crate::sources::rabbitmq::letter::Letter;
use crate::sources::rabbitmq::topology::{Kind, Queue, Role};
use crate::sources::{Delivery, Item, SourceError};

/// How many await their confirms at once, and so how many a crash can double.
pub const WINDOW: usize = 20;
const WINDOW_BYTES: usize = 8 << 20;
const ROOM_WAIT: Duration = Duration::from_secs(20);
const ROOM_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Send,
    Dismiss,
}

/// The receipts of this call's items that have left the queue, by replay id. It is committed, so
/// that an item that comes again does not take a twin that is outside the plan.
type Journal = BTreeMap<String, String>;

struct Found<'a> {
    item: &'a Item,
    message: Message,
}

impl Scope {
    /// Where the queue's messages will go, as far as that can be told without reading them.
    pub fn likely_targets(&self) -> Vec<&Queue> {
        let vhost = &self.vhost;
        let queue = self.queue();
        match self.target.as_ref().and_then(|name| vhost.queues.get(name)).or_else(|| vhost.sole_origin(queue)) {
            Some(only) => vec![only],
            None => vhost.each(&queue.feeders).filter(|feeder| feeder.role == Role::Work).collect(),
        }
    }
}

impl Replay {
    pub(super) async fn take_out(&mut self, items: &[Item], action: Action) -> Result<Vec<Delivery>, SourceError> {
        self.refresh().await?;
        let mut journal = Journal::new();
        if items.iter().any(|item| item.resent) {
            let saved = self.feed.saved().await?.remove(&self.journal_key());
            journal = saved.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        }
        let mut wanted = HashMap::<&str, VecDeque<&Item>>::default();
        for item in items.iter().filter(|item| !journal.contains_key(&item.replay_id)) {
            wanted.entry(item.locator.split('-').next().unwrap_or_default()).or_default().push_back(item);
        }
        let mut from_head = !self.walk.has_begun();
        let mut skipped = HashMap::default();
        while !wanted.is_empty() {
            let window = self.find(&mut wanted, action, &mut skipped).await?;
            match action {
                _ if window.is_empty() && (from_head || wanted.is_empty()) => break,
                // What is missing may be among those that an earlier call passed over.
                _ if window.is_empty() => {
                    self.walk.release(&mut self.connection).await?;
                    from_head = true;
                }
                Action::Send => self.send_window(&window, &mut journal).await?,
                Action::Dismiss => {
                    // Recorded first: after a crash, a message had better stay than take another with it.
                    journal.extend(window.iter().map(|found| (found.item.replay_id.clone(), String::new())));
                    self.record(&journal).await?;
                    self.remove(window.iter().map(|found| found.message.tag).collect()).await?;
                }
            }
        }
        self.last_sent = Instant::now();
        let answer = |item: &Item| match (journal.remove(&item.replay_id), skipped.remove(&item.replay_id)) {
            (Some(receipt), _) => Delivery::Done { receipt },
            // It most likely went just before the crash. Without a receipt, its success is never claimed.
            (None, None) if item.resent => Delivery::Done { receipt: String::new() },
            (None, reason) => Delivery::Skipped { reason: reason.unwrap_or("it is no longer in the queue").into() },
        };
        Ok(items.iter().map(answer).collect())
    }

    /// The next wanted messages, once their targets have room. Empty at the end of the queue.
    async fn find<'i>(
        &mut self,
        wanted: &mut HashMap<&str, VecDeque<&'i Item>>,
        action: Action,
        skipped: &mut HashMap<String, &'static str>,
    ) -> Result<Vec<Found<'i>>, SourceError> {
        let scope = self.scope.clone();
        let settings = self.source.settings.clone();
        let head_only = scope.queue().kind == Kind::Quorum;
        if head_only && action == Action::Send {
            // A message that must be put back has used up a delivery, so all that can fail is tried first.
            for target in scope.likely_targets() {
                self.publisher.prepare(&mut self.connection, &target.name, false).await?;
                self.wait_for_room(target, 1).await?;
            }
        }
        let mut window = Vec::new();
        let mut bytes = 0;
        while !wanted.is_empty() && window.len() < if head_only { 1 } else { WINDOW } && bytes < WINDOW_BYTES {
            let Some(message) = self.walk.next(&mut self.connection).await? else { break };
            let mark = self.mark(Some(&message));
            let Some(item) = wanted.get_mut(mark.as_str()).and_then(VecDeque::pop_front) else { continue };
            if wanted.get(mark.as_str()).is_some_and(VecDeque::is_empty) {
                wanted.remove(mark.as_str());
            }
            bytes += message.body.len();
            if action == Action::Send {
                let letter = Letter::read(&message, &scope.vhost, scope.queue(), &settings.source);
                match scope.target_of(&message, &letter, self.connection.frame_limit) {
                    Ok(target) if target.is_bounded() => {
                        if let Err(error) = self.wait_for_room(target, message.body.len() as u64).await {
                            return Err(self.give_up(&message, error).await);
                        }
                        // Room was found for this one alone.
                        bytes = WINDOW_BYTES;
                    }
                    Ok(_) => {}
                    Err(obstacle) if head_only => {
                        let error = SourceError::Refused(format!("the next message cannot be replayed: {obstacle}"));
                        return Err(self.give_up(&message, error).await);
                    }
                    Err(obstacle) => {
                        skipped.insert(item.replay_id.clone(), obstacle);
                        continue;
                    }
                }
            }
            window.push(Found { item, message });
        }
        Ok(window)
    }

    async fn send_window(&mut self, window: &[Found<'_>], journal: &mut Journal) -> Result<(), SourceError> {
        let scope = self.scope.clone();
        let settings = self.source.settings.clone();
        let mut outgoing = Vec::new();
        let mut comes_back = Vec::new();
        for Found { item, message } in window {
            let letter = Letter::read(message, &scope.vhost, scope.queue(), &settings.source);
            let target = scope.target_of(message, &letter, self.connection.frame_limit);
            let target = target.map_err(|obstacle| SourceError::Refused(obstacle.into()))?;
            let user = &settings.replayer.username;
            let replay_id = &item.replay_id;
            let properties = outgoing::properties(message, user, &target.name, replay_id, letter.replays);
            let routing_key = letter.routing_key;
            let body = &message.body;
            // Celery sends a task's retries to the exchange that the task came by.
            let lasting = message.properties().headers().get("task").is_some();
            outgoing.push(Outgoing { replay_id, target: &target.name, routing_key, properties, body, lasting });
            comes_back.push(letter.origin.as_deref() == Some(&target.name) || target.targets.contains(&scope.queue));
        }
        // Read before the publish, so that no failure comes between a confirm and its ack.
        let mut turns = HashMap::default();
        let published = async {
            for Outgoing { target, .. } in &outgoing {
                if !turns.contains_key(target) {
                    turns.insert(*target, self.next_turn(target).await?);
                }
            }
            self.publisher.publish(&mut self.connection, &outgoing).await
        };
        let taken = match published.await {
            Ok(taken) => taken,
            Err(error) => return Err(self.give_up(&window[0].message, error).await),
        };
        self.remove(
            window.iter().zip(&taken).filter(|(_, taken)| **taken).map(|(found, _)| found.message.tag).collect(),
        )
        .await?;
        for ((sent, comes_back), _) in outgoing.iter().zip(comes_back).zip(&taken).filter(|(_, taken)| **taken) {
            let turn = turns.entry(sent.target).and_modify(|turn| *turn += 1).or_default();
            let receipt = Receipt { target: comes_back.then(|| sent.target.to_owned()), turn: *turn };
            journal.insert(sent.replay_id.to_owned(), json!(receipt).to_string());
        }
        self.record(journal).await?;
        let Some(refused) = taken.iter().position(|taken| !taken) else { return Ok(()) };
        let target = scope.vhost.label(outgoing[refused].target);
        let error = SourceError::Unavailable(format!("{target} did not take a message: it is full, or was deleted"));
        Err(self.give_up(&window[refused].message, error).await)
    }

    /// The target's total of finished messages once all that it holds now are done.
    async fn next_turn(&mut self, target: &str) -> Result<u64, SourceError> {
        let traffic = self.traffic(target).await?;
        Ok(traffic.finished.saturating_add(traffic.in_progress) + self.connection.usage(target).await?.ready)
    }

    /// A full queue would refuse the message, or drop another to take it.
    async fn wait_for_room(&mut self, target: &Queue, bytes: u64) -> Result<(), SourceError> {
        let started = Instant::now();
        loop {
            let mut room = true;
            if let Some(limit) = target.limit("max-length") {
                room &= self.connection.usage(&target.name).await?.ready < limit;
            }
            if let Some(limit) = target.limit("max-length-bytes") {
                // The statistics lag, so the queue is taken to hold at least as many messages of this size as are ready.
                let estimate = self.connection.usage(&target.name).await?.ready.saturating_mul(bytes);
                room &= self.traffic(&target.name).await?.ready_bytes.max(estimate).saturating_add(bytes) <= limit;
            }
            if room {
                return Ok(());
            } else if started.elapsed() > ROOM_WAIT {
                return Err(SourceError::Unavailable(format!("{} is at its length limit", target.label)));
            }
            tokio::time::sleep(ROOM_POLL).await;
        }
    }

    async fn remove(&mut self, tags: Vec<u64>) -> Result<(), SourceError> {
        tags.into_iter().for_each(|tag| self.connection.send(READING, &methods::ack(tag)));
        if !self.connection.is_open(READING) {
            return Err(SourceError::Unavailable(format!("the broker took back the messages of {}", self.scope.queue)));
        }
        // An ack has no answer, but any later answer on its channel shows that it arrived.
        self.connection.call(READING, methods::prefetch(0)).await.map(drop)
    }

    /// Lets go of a message that could not be sent. A quorum queue counts that as a delivery, so the run
    /// must not try again by itself, and a message near the limit is moved to the tail with a fresh count.
    async fn give_up(&mut self, message: &Message, error: SourceError) -> SourceError {
        let scope = self.scope.clone();
        let queue = scope.queue();
        let deliveries = message.properties().headers().number::<u64>("x-delivery-count");
        if queue.delivery_limit(scope.vhost.version).is_some_and(|limit| deliveries.unwrap_or(0) + 1 >= limit) {
            let routing_key = &message.routing_key;
            let body = &message.body;
            let properties = outgoing::recounted(message);
            let copy = Outgoing { replay_id: "", target: &queue.name, routing_key, properties, body, lasting: false };
            if self.publisher.publish(&mut self.connection, &[copy]).await.is_ok_and(|taken| taken == [true]) {
                self.connection.send(READING, &methods::ack(message.tag));
            }
        }
        _ = self.walk.release(&mut self.connection).await;
        match error {
            SourceError::Unavailable(why) if queue.kind == Kind::Quorum => SourceError::Refused(why),
            error => error,
        }
    }

    fn journal_key(&self) -> String {
        format!("taken/{}", self.scope.queue().label)
    }

    async fn record(&mut self, journal: &Journal) -> Result<(), SourceError> {
        self.feed.save(self.journal_key(), json!(journal).to_string());
        self.feed.commit().await
    }
}
