//! The task that watches the dead letter queues (DLQs) of one vhost.
//!
//! It handles two kinds of input, one at a time: a snapshot of the vhost at each poll, and the deliveries of the
//! vhost's taps, which are queues of dlqd's own that get a copy of each dead letter. All taps share one connection.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::cursor::{DlqCursor, PolledAt};
use super::dlq::{DeliveryContext, Dlq};
use super::plan::TapPlanner;
use super::tap::{self, Tap, TapLifetime};
use crate::model::Time;
use crate::sources::rabbitmq::RabbitMq;
use crate::sources::rabbitmq::amqp::{AmqpConnection, Channel, ChannelEvent, Replies, Requests, methods};
use crate::sources::rabbitmq::counts::exact_depths;
use crate::sources::rabbitmq::settings::TapMode;
use crate::sources::rabbitmq::topology::{QueueRole, RabbitQueue, Vhost};
use crate::sources::{Feed, SourceError};

/// The most deliveries in one commit. It is half of a tap's prefetch, so the broker keeps sending during the commit.
const BATCH: usize = tap::PREFETCH as usize / 2;
/// How much of a body is kept. A body over 4 MiB is not searched for fields, and one more byte shows that it is over.
pub const BODY_LIMIT: usize = (4 << 20) + 1;

/// What reading from the connection gives.
pub(super) type EventResult = Result<(Channel, ChannelEvent), SourceError>;

/// A new snapshot of the vhost.
pub struct VhostPoll {
    pub vhost: Vhost,
    /// Signalled when the snapshot has been handled and committed.
    pub done: oneshot::Sender<()>,
}

pub struct VhostWatcher {
    /// Whether any tap is being read. The poller reads this.
    pub has_taps: Arc<AtomicBool>,
    pub(super) source: RabbitMq,
    pub(super) connection: Option<AmqpConnection>,
    /// The connection that reads the DLQs themselves. Unlike the other, it keeps whole bodies.
    pub(super) peek_connection: Option<AmqpConnection>,
    pub(super) state: VhostState,
    /// The names of all queues at the previous poll. It is `None` before the first poll.
    previous_queues: Option<BTreeSet<String>>,
    polled_at: Time,
}

/// What is known of the vhost. It is apart from the connection, so that it can take deliveries during a call.
pub(super) struct VhostState {
    pub vhost: Arc<Vhost>,
    pub feed: Feed,
    /// The watched DLQs, by name.
    pub dlqs: BTreeMap<String, Dlq>,
    /// For each channel that reads a tap, the name of the tap's DLQ.
    pub dlq_names: BTreeMap<Channel, String>,
    pub source: RabbitMq,
    pub fingerprint_key: u64,
}

impl VhostWatcher {
    pub fn new(source: RabbitMq, feed: Feed) -> Self {
        let state = VhostState {
            vhost: Arc::default(),
            dlqs: BTreeMap::new(),
            dlq_names: BTreeMap::new(),
            source: source.clone(),
            fingerprint_key: feed.identity("fingerprint").0,
            feed,
        };
        Self {
            has_taps: Arc::default(),
            source,
            connection: None,
            peek_connection: None,
            state,
            previous_queues: None,
            polled_at: Time::now(),
        }
    }

    /// Continues from what an earlier watch saved. `cursors` has the label and the cursor of each DLQ of this vhost.
    pub fn resume(
        &mut self,
        vhost: &str,
        cursors: Vec<(&str, DlqCursor)>,
        saved: &BTreeMap<String, String>,
    ) -> Result<(), SourceError> {
        if let Some(PolledAt(time)) = PolledAt::load(saved, vhost)? {
            self.polled_at = time;
        }
        for (label, cursor) in cursors {
            self.state.dlqs.insert(cursor.name.clone(), Dlq::resume(label, cursor, saved, self.polled_at)?);
        }
        Ok(())
    }

    /// Runs until `polls` is closed. `stop` tells whether that is because dlqd is stopping.
    pub async fn run(
        mut self,
        mut polls: mpsc::Receiver<VhostPoll>,
        stop: CancellationToken,
    ) -> Result<(), SourceError> {
        let result = self.serve(&mut polls).await;
        // After a failed commit, the state in memory is ahead of the ledger, and must not be committed.
        if result.is_ok() && self.remove_temporary_taps(stop.is_cancelled()).await.is_ok() {
            _ = self.commit().await;
        }
        for connection in [&mut self.connection, &mut self.peek_connection].into_iter().flatten() {
            connection.close().await;
        }
        result
    }

    async fn serve(&mut self, polls: &mut mpsc::Receiver<VhostPoll>) -> Result<(), SourceError> {
        loop {
            self.has_taps.store(!self.state.dlq_names.is_empty(), Ordering::Relaxed);
            tokio::select! {
                biased;
                poll = polls.recv() => {
                    let Some(VhostPoll { vhost, done }) = poll else { return Ok(()) };
                    self.on_poll(Arc::new(vhost)).await?;
                    _ = done.send(());
                }
                event = self.next_event() => self.take_in_batch(event).await?,
            }
        }
    }

    /// Waits for the next event on the connection. Without a connection, it waits forever.
    pub(super) async fn next_event(&mut self) -> EventResult {
        match &mut self.connection {
            Some(connection) => connection.next().await,
            None => pending().await,
        }
    }

    /// Handles `first` and the events that have already arrived behind it, and commits them.
    pub(super) async fn take_in_batch(&mut self, first: EventResult) -> Result<(), SourceError> {
        self.on_event(first);
        for _ in 1..BATCH {
            let Some(event) = self.next_event().now_or_never() else { break };
            self.on_event(event);
        }
        self.commit().await
    }

    fn on_event(&mut self, event: EventResult) {
        match event {
            Ok((channel, event)) => self.state.on_event(channel, &event),
            Err(error) => self.lose_connection(&error),
        }
    }

    /// Commits what was counted, and then acknowledges it. A crash in between leaves counted copies in the tap, and
    /// `CountedCopies` recognises them when they come again.
    pub(super) async fn commit(&mut self) -> Result<(), SourceError> {
        let VhostState { feed, dlqs, .. } = &mut self.state;
        for dlq in dlqs.values_mut() {
            dlq.save(feed);
        }
        feed.commit().await?;
        let Some(connection) = &mut self.connection else { return Ok(()) };
        for tap in dlqs.values_mut().filter_map(|dlq| dlq.tap.as_mut()) {
            // While the ledger cannot be written, a tap that would survive a crash keeps its copies.
            let may_forget = feed.is_durable() || !tap.lifetime.outlives_connection();
            if may_forget && let Some(tag) = tap.unacked.take() {
                connection.send(tap.channel, &methods::ack_up_to(tag));
            }
        }
        Ok(())
    }

    async fn on_poll(&mut self, vhost: Arc<Vhost>) -> Result<(), SourceError> {
        self.state.vhost = vhost.clone();
        let watched: Vec<_> = vhost.queues.values().filter(|queue| self.state.should_watch(queue)).collect();
        self.add_new_dlqs(&vhost, &watched).await;

        let mode = self.source.settings.config().tap;
        let lifetime = TapLifetime::new(mode, &vhost);
        let planner = TapPlanner::new(&vhost, mode);
        let plans: Vec<_> = watched.iter().map(|dlq| planner.plan(dlq, &self.state.tap_name(dlq, lifetime))).collect();
        if mode != TapMode::Off {
            self.arrange_taps(&plans).await?;
        }
        self.peek_all(&plans).await?;
        let now = Time::now();
        self.note_empty_taps().await;

        let VhostState { feed, dlqs, source, .. } = &mut self.state;
        let watched_names: BTreeSet<_> = watched.iter().map(|queue| &queue.name).collect();
        for (_, dlq) in dlqs.extract_if(.., |name, _| !watched_names.contains(name)) {
            dlq.forget(feed);
        }
        for plan in &plans {
            if let Some(dlq) = dlqs.get_mut(&plan.dlq.name) {
                dlq.on_poll(&vhost, plan, source, feed, now);
            }
        }
        if dlqs.is_empty() {
            feed.forget(PolledAt::key(&vhost.name));
        } else {
            feed.save_cursor(PolledAt::key(&vhost.name), &PolledAt(now));
        }
        self.previous_queues = Some(vhost.queues.keys().cloned().collect());
        self.polled_at = now;
        self.commit().await
    }

    /// Starts to watch the DLQs that are new to dlqd. Their backlog is measured now, before any tap is bound.
    async fn add_new_dlqs(&mut self, vhost: &Vhost, watched: &[&RabbitQueue]) {
        let VhostState { feed, dlqs, source, .. } = &mut self.state;
        let new: Vec<_> = watched.iter().copied().filter(|queue| !dlqs.contains_key(&queue.name)).collect();
        let depths = exact_depths(&source.settings.watcher, vhost, &new).await;
        for (queue, exact_depth) in new.into_iter().zip(depths) {
            let mut dlq = Dlq::new(vhost, queue, exact_depth, self.polled_at);
            // Everything in a queue that was made since the last poll died while dlqd was watching.
            let was_just_made = self.previous_queues.as_ref().is_some_and(|names| !names.contains(&queue.name));
            let backlog = if was_just_made { Some(0) } else { exact_depth.max(queue.depth()) };
            if let Some(backlog) = backlog {
                dlq.take_backlog(backlog, feed, Time::now());
            }
            dlqs.insert(queue.name.clone(), dlq);
        }
    }

    pub(super) async fn connect(&mut self) -> Result<(), SourceError> {
        if self.connection.is_none() {
            let mut connection = AmqpConnection::open(&self.source.settings.watcher, &self.state.vhost.name).await?;
            connection.body_limit = BODY_LIMIT;
            self.connection = Some(connection);
        }
        Ok(())
    }

    pub(super) fn lose_connection(&mut self, error: &SourceError) {
        self.connection = None;
        for name in mem::take(&mut self.state.dlq_names).into_values() {
            if let Some(dlq) = self.state.dlqs.get_mut(&name) {
                dlq.on_tap_failed(error.to_string(), Time::now());
            }
        }
    }

    /// Sends the requests, and handles deliveries while it waits. A lost connection shows as a refusal of each.
    pub(super) async fn call_all(&mut self, requests: &[Requests]) -> Vec<Replies> {
        self.call_all_observed(requests, &mut |_, _, _| {}).await
    }

    /// Like `call_all`, but `observe` sees each event before the state does.
    pub(super) async fn call_all_observed(
        &mut self,
        requests: &[Requests],
        observe: &mut (dyn FnMut(&mut VhostState, Channel, &ChannelEvent) + Send),
    ) -> Vec<Replies> {
        let mut problem = "the AMQP connection was lost".to_owned();
        if let Some(connection) = &mut self.connection {
            let mut handle = |channel, event: &ChannelEvent| {
                observe(&mut self.state, channel, event);
                self.state.on_event(channel, event);
            };
            match connection.call_all(requests, &mut handle).await {
                Ok(replies) => return replies,
                Err(error) => {
                    self.lose_connection(&error);
                    problem = error.to_string();
                }
            }
        }
        let refused = |_| Replies { received: Vec::new(), refusal: Some(SourceError::Unavailable(problem.clone())) };
        requests.iter().map(refused).collect()
    }
}

impl VhostState {
    pub fn on_event(&mut self, channel: Channel, event: &ChannelEvent) {
        let Some(dlq) = self.dlq_names.get(&channel).and_then(|name| self.dlqs.get_mut(name)) else { return };
        match event {
            ChannelEvent::Message(message) => {
                let context =
                    DeliveryContext { vhost: &self.vhost, source: &self.source, fingerprint_key: self.fingerprint_key };
                dlq.on_delivery(message, &context, &mut self.feed);
            }
            ChannelEvent::Ended(error) => {
                dlq.on_tap_failed(error.to_string(), Time::now());
                self.dlq_names.remove(&channel);
            }
            ChannelEvent::Reply(_) | ChannelEvent::Returned(_) => {}
        }
    }

    /// Returns the taps that are being read.
    pub fn taps(&self) -> impl Iterator<Item = &Tap> {
        self.dlqs.values().filter_map(|dlq| dlq.tap.as_ref())
    }

    pub fn tap_on(&mut self, channel: Channel) -> Option<&mut Tap> {
        self.dlqs.get_mut(self.dlq_names.get(&channel)?)?.tap.as_mut()
    }

    pub fn add_tap(&mut self, dlq_name: &str, tap: Tap) {
        if let Some(dlq) = self.dlqs.get_mut(dlq_name) {
            self.dlq_names.insert(tap.channel, dlq_name.to_owned());
            dlq.on_tap_opened(tap, &mut self.feed, Time::now());
        }
    }

    /// Returns the name of the DLQ's tap with this lifetime: the one in use, or else the name for a new one.
    pub fn tap_name(&self, dlq: &RabbitQueue, lifetime: TapLifetime) -> String {
        match self.dlqs.get(&dlq.name).and_then(|dlq| dlq.tap.as_ref()) {
            Some(tap) if tap.lifetime == lifetime => tap.name.clone(),
            _ => tap::name(&self.feed, &dlq.label, lifetime),
        }
    }

    fn should_watch(&self, queue: &RabbitQueue) -> bool {
        // A known DLQ stays watched when its work queue is deleted, and while its consumers cannot be counted.
        let is_still_dlq = self.dlqs.get(&queue.name).is_some_and(|known| {
            let is_undecided = queue.consumers_are_unknown() && self.vhost.may_hold_failures(queue);
            queue.role == QueueRole::Work && !queue.on_cycle && (known.cursor.had_feeder || is_undecided)
        });
        (queue.role == QueueRole::DeadLetters || is_still_dlq) && self.source.settings.source.watches(&queue.label)
    }
}
