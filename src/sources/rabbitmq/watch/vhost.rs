//! Watches the dead letter queues of one vhost.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};

use super::dlq::{Dlq, Saved};
use super::plan::{Plan, at_least_once_exchanges};
use super::tap;
use crate::model::Time;
use crate::sources::rabbitmq::amqp::{Channel, Connection, Event, methods};
use crate::sources::rabbitmq::inspect::exact_depths;
use crate::sources::rabbitmq::settings::{Settings, TapMode};
use crate::sources::rabbitmq::topology::{Queue, Role, Vhost};
use crate::sources::{Feed, SourceError};

/// Half a tap's prefetch, so that the broker sends on while a batch is committed.
const BATCH: usize = tap::PREFETCH as usize / 2;

pub struct Round {
    pub vhost: Vhost,
    pub done: oneshot::Sender<()>,
}

pub struct VhostWatcher {
    /// Whether taps are delivering.
    pub tapping: Arc<AtomicBool>,
    pub(super) connection: Option<Connection>,
    pub(super) books: Books,
    /// Every queue in the last round, if there was one.
    listed: Option<BTreeSet<String>>,
    polled_at: Time,
}

/// All but the connection, so that deliveries can be taken in during a call on it.
pub(super) struct Books {
    pub settings: Arc<Settings>,
    pub vhost: Arc<Vhost>,
    pub feed: Feed,
    /// By name.
    pub queues: BTreeMap<String, Dlq>,
    /// The queue that each channel taps.
    pub channels: BTreeMap<Channel, String>,
    fingerprint_key: u64,
}

fn polled_key(vhost: &str) -> String {
    format!("polled/{vhost}")
}

impl VhostWatcher {
    pub fn new(settings: Arc<Settings>, vhost: &str, feed: Feed, saved: &BTreeMap<String, String>) -> Self {
        let polled_at = saved.get(&polled_key(vhost)).and_then(|time| time.parse().ok()).unwrap_or_else(Time::now);
        let queues = Saved::all(saved)
            .filter(|(_, queue)| queue.vhost == vhost)
            .map(|(label, queue)| (queue.name.clone(), Dlq::resume(label, queue, saved, polled_at)))
            .collect();
        let vhost = Arc::default();
        let channels = BTreeMap::new();
        let fingerprint_key = feed.identity("fingerprint").0;
        let books = Books { settings, vhost, feed, queues, channels, fingerprint_key };
        Self { tapping: Arc::default(), connection: None, books, listed: None, polled_at }
    }

    pub async fn run(mut self, mut rounds: mpsc::Receiver<Round>) -> Result<(), SourceError> {
        let ended = self.serve(&mut rounds).await;
        self.leave(ended.is_ok()).await;
        ended
    }

    async fn serve(&mut self, rounds: &mut mpsc::Receiver<Round>) -> Result<(), SourceError> {
        loop {
            self.tapping.store(!self.books.channels.is_empty(), Ordering::Relaxed);
            tokio::select! {
                biased;
                round = rounds.recv() => {
                    let Some(Round { vhost, done }) = round else { return Ok(()) };
                    self.on_round(vhost).await?;
                    _ = done.send(());
                }
                event = next(&mut self.connection) => {
                    self.on_event(event);
                    for _ in 1..BATCH {
                        let Some(event) = next(&mut self.connection).now_or_never() else { break };
                        self.on_event(event);
                    }
                    self.commit().await?;
                }
            }
        }
    }

    pub(super) fn on_event(&mut self, event: Result<(Channel, Event), SourceError>) {
        match event {
            Ok((channel, event)) => self.books.on_event(channel, event),
            Err(error) => self.lose_connection(&error),
        }
    }

    pub(super) fn lose_connection(&mut self, error: &SourceError) {
        self.connection = None;
        for name in mem::take(&mut self.books.channels).into_values() {
            self.books.queues.entry(name).and_modify(|dlq| dlq.tap_failed(error.to_string(), Time::now()));
        }
    }

    /// A crash between the commit and the ack leaves counted copies in a durable tap, which `Recent` knows again.
    pub(super) async fn commit(&mut self) -> Result<(), SourceError> {
        let Books { feed, queues, .. } = &mut self.books;
        queues.values_mut().for_each(|dlq| dlq.save(feed));
        feed.commit().await?;
        for tap in queues.values_mut().filter_map(|dlq| dlq.tap.as_mut()) {
            if let (Some(tag), Some(connection)) = (tap.unacked.take(), &mut self.connection) {
                connection.send(tap.channel, &methods::ack_up_to(tag));
            }
        }
        Ok(())
    }

    async fn on_round(&mut self, vhost: Vhost) -> Result<(), SourceError> {
        let vhost = Arc::new(vhost);
        let settings = self.books.settings.clone();
        self.books.vhost = vhost.clone();
        let known = &self.books.queues;
        let watched: Vec<_> = (vhost.queues.values())
            .filter(|queue| is_watched(&settings, queue, known.get(&queue.name).is_some_and(|dlq| dlq.saved.fed)))
            .collect();
        self.meet(&vhost, &watched).await;

        let mode = settings.config().tap;
        let at_least_once = at_least_once_exchanges(&vhost);
        let plan = |queue| Plan::new(&vhost, queue, mode, &at_least_once, &self.books.durable_name(queue));
        let plans: BTreeMap<_, _> = watched.iter().map(|&queue| (queue.name.as_str(), plan(queue))).collect();
        if mode != TapMode::Off {
            self.arrange_taps(&plans).await;
        }
        let now = Time::now();
        self.sound_taps().await;

        let Books { feed, queues, .. } = &mut self.books;
        for (_, dlq) in queues.extract_if(.., |name, _| !plans.contains_key(name.as_str())) {
            dlq.forget(feed);
        }
        for (queue, plan) in watched.into_iter().zip(plans.into_values()) {
            let Some(dlq) = queues.get_mut(&queue.name) else { continue };
            dlq.saved.fed |= !queue.feeders.is_empty();
            dlq.on_poll(&vhost, queue, plan.shortfall.is_none(), feed, now);
            dlq.report(queue, plan.shortfall, feed, now);
        }
        if queues.is_empty() {
            feed.forget(polled_key(&vhost.name));
        } else {
            feed.save(polled_key(&vhost.name), now.millis().to_string());
        }
        self.listed = Some(vhost.queues.keys().cloned().collect());
        self.polled_at = now;
        self.commit().await
    }

    /// Takes in the backlog of each queue that is new to dlqd, before any tap is bound.
    async fn meet(&mut self, vhost: &Vhost, watched: &[&Queue]) {
        let Books { feed, queues, settings, .. } = &mut self.books;
        let new: Vec<_> = watched.iter().copied().filter(|queue| !queues.contains_key(&queue.name)).collect();
        let depths = exact_depths(&settings.watcher, vhost, &new).await;
        for (queue, exact) in new.into_iter().zip(depths) {
            let mut dlq = Dlq::new(vhost, queue, self.polled_at);
            let now = Time::now();
            dlq.first_depth = exact;
            // All that is in a queue made since the last round died while dlqd watched.
            let just_made = self.listed.as_ref().is_some_and(|listed| !listed.contains(&queue.name));
            if let Some(backlog) = if just_made { Some(0) } else { exact.max(queue.depth()) } {
                dlq.take_backlog(backlog, feed, now);
            }
            queues.insert(queue.name.clone(), dlq);
        }
    }
}

impl Books {
    pub fn on_event(&mut self, channel: Channel, event: Event) {
        let Some(dlq) = self.channels.get(&channel).and_then(|name| self.queues.get_mut(name)) else { return };
        match event {
            Event::Message(message) => {
                dlq.on_delivery(&message, &self.vhost, &self.settings.source, &mut self.feed, self.fingerprint_key);
            }
            Event::Ended(error) => {
                dlq.tap_failed(error.to_string(), Time::now());
                self.channels.remove(&channel);
            }
            Event::Reply(_) | Event::Returned(_) => {}
        }
    }

    pub fn durable_name(&self, queue: &Queue) -> String {
        tap::durable_name(&self.feed, &queue.label)
    }
}

fn is_watched(settings: &Settings, queue: &Queue, was_fed: bool) -> bool {
    let still = was_fed && queue.role == Role::Work && !queue.on_cycle;
    (queue.role == Role::DeadLetters || still) && settings.source.watches(&queue.label)
}

pub(super) async fn next(connection: &mut Option<Connection>) -> Result<(Channel, Event), SourceError> {
    match connection {
        Some(connection) => connection.next().await,
        None => pending().await,
    }
}
