//! Keeps the taps of one vhost in line with their plans: removes those that are unwanted or in the wrong place, and
//! checks which have caught up. A tap is a queue of dlqd's own beside a dead letter queue (DLQ). `opening` makes them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use tokio::time::{Instant, timeout_at};

use super::opening::Departures;
use super::placement::Fit;
use super::plan::TapPlan;
use super::tap::{self, Tap, TapLifetime};
use super::vhost::VhostWatcher;
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::rabbitmq::UNBIND_WAIT;
use crate::sources::rabbitmq::amqp::{CONTROL, QueueCounts, Requests, methods};
use crate::sources::rabbitmq::topology::{Binding, QueueType};

/// The wait between unbinding and deleting a tap when dlqd stops. It is short, because it delays the exit, and
/// because `tap=on` has no at-least-once source to wait for, unless one was added since the last poll.
const UNBIND_WAIT_AT_STOP: Duration = Duration::from_millis(300);
/// How long a poll may spend on reading what waits in the taps that it removes. The rest is counted from depth.
const LONGEST_DRAIN: Duration = Duration::from_secs(30);

/// Taps that are to be removed: the bindings of each, by the tap's name.
type Retiring = BTreeMap<String, Vec<Binding>>;

impl VhostWatcher {
    /// Creates, rebinds, replaces and removes taps until they match the plans.
    pub(super) async fn arrange_taps(&mut self, plans: &[TapPlan<'_>]) -> Result<(), SourceError> {
        let retiring = self.taps_to_retire(plans);
        let mut departures = Departures { unwanted: retiring.keys().cloned().collect(), deleted: BTreeSet::new() };
        if !retiring.is_empty() && self.connect().await.is_ok() {
            self.resume_for_draining(plans, &departures.unwanted).await;
            departures.deleted = self.retire(retiring, UNBIND_WAIT).await?;
        }
        self.open_taps(plans, &departures).await;
        self.close_idle_channels().await;
        Ok(())
    }

    /// Notes which taps have nothing left to deliver.
    pub(super) async fn note_empty_taps(&mut self) {
        let now = Time::now();
        let count = |tap: &Tap| Requests { channel: tap.channel, methods: vec![methods::count(&tap.name)] };
        let counts: Vec<_> = self.state.taps().map(count).collect();
        let mut empty = Vec::new();
        for (Requests { channel, .. }, reply) in counts.iter().zip(self.call_all(&counts).await) {
            let (Ok(reply), Some(tap)) = (reply.into_last(), self.state.tap_on(*channel)) else { continue };
            let counts = QueueCounts::from(reply);
            // A quorum queue that has no leader answers with zeros. A second consumer, such as a lost connection
            // that the broker has not noticed yet, may hold copies.
            let is_trusted = tap.queue_type != QueueType::Quorum || counts.consumers == 1;
            if counts.ready == 0 && is_trusted {
                empty.push(Requests { channel: *channel, methods: vec![methods::prefetch(tap::PREFETCH)] });
            }
        }
        // The count can overtake deliveries that are already on their way. The reply to a later request cannot.
        for (Requests { channel, .. }, reply) in empty.iter().zip(self.call_all(&empty).await) {
            if let (Ok(_), Some(tap)) = (reply.into_last(), self.state.tap_on(*channel)) {
                tap.empty_at = Some(now);
            }
        }
    }

    /// Removes the taps that must not outlive this watch. The others go on collecting until dlqd is back.
    /// `is_stopping` is false when the watch ends with an error and will start again.
    pub(super) async fn remove_temporary_taps(&mut self, is_stopping: bool) -> Result<(), SourceError> {
        let must_go = |tap: &&Tap| match tap.lifetime {
            TapLifetime::Connection => true,
            TapLifetime::Expiring => is_stopping,
            TapLifetime::Durable => false,
        };
        let taps = self.state.taps().filter(must_go);
        let retiring: Retiring = taps.map(|tap| (tap.name.clone(), tap.bindings.clone())).collect();
        self.retire(retiring, UNBIND_WAIT_AT_STOP).await?;
        Ok(())
    }

    /// Starts from all of this source's taps, in use or left by an earlier run, and takes out those that may stay.
    fn taps_to_retire(&mut self, plans: &[TapPlan<'_>]) -> Retiring {
        let vhost = self.state.vhost.clone();
        let owner_mark = tap::owner_mark(&self.state.feed);
        let listed = vhost.queues.values().filter(|queue| tap::lifetime_if_own(&queue.name, &owner_mark).is_some());
        let mut retiring: Retiring = listed.map(|tap| (tap.name.clone(), tap.bindings.clone())).collect();
        for tap in self.state.taps() {
            retiring.entry(tap.name.clone()).or_insert_with(|| tap.bindings.clone());
        }
        let all_nodes_run = vhost.nodes.iter().all(|node| node.running);
        for plan in plans {
            let Some(wanted) = &plan.tap else { continue };
            let name = self.state.tap_name(plan.dlq, wanted.lifetime);
            let fit = vhost.queues.get(&name).map_or(Fit::Good, |tap| wanted.placement.fit(&vhost, plan.dlq, tap));
            let Some(dlq) = self.state.dlqs.get_mut(&plan.dlq.name) else { continue };
            let is_moving = dlq.should_move_tap(fit == Fit::OtherLeader && all_nodes_run, Time::now());
            if fit == Fit::Unsafe || is_moving {
                tracing::info!("replacing the tap on {}, to put it on the same nodes as that queue", dlq.label);
            } else {
                retiring.remove(&name);
            }
        }
        retiring
    }

    /// Unbinds the taps, reads what is left in them, and deletes them after at least `wait`. Deleting a bound tap would
    /// leave at-least-once dead letters stuck in their work queue. Returns the names of the taps that are gone.
    async fn retire(&mut self, mut taps: Retiring, wait: Duration) -> Result<BTreeSet<String>, SourceError> {
        let unbind = |(name, bindings): (&String, &Vec<Binding>)| {
            bindings.iter().map(|binding| methods::unbind(name, binding)).collect()
        };
        let mut unbound = self.call_each(taps.iter().map(unbind).collect()).await.into_iter();
        taps.retain(|_, _| unbound.next() == Some(true));
        if taps.is_empty() {
            return Ok(BTreeSet::new());
        }
        let earliest = Instant::now() + wait;
        let latest = Instant::now() + LONGEST_DRAIN;
        // Copies may have come during the calls. The broker sends no more until those are acknowledged.
        self.commit().await?;
        loop {
            let has_backlog = |tap: &Tap| taps.contains_key(&tap.name) && tap.delivered < tap.backlog;
            // A backlog is waited for only while it flows, because the tap may have dropped part of it.
            let deadline =
                if self.state.taps().any(has_backlog) { latest.min(Instant::now() + wait) } else { earliest };
            if Instant::now() > deadline {
                break;
            }
            let Ok(event) = timeout_at(deadline, self.next_event()).await else { break };
            self.take_in_batch(event).await?;
        }
        for dlq in self.state.dlqs.values_mut() {
            if let Some(tap) = dlq.tap.take_if(|tap| taps.contains_key(&tap.name)) {
                self.state.dlq_names.remove(&tap.channel);
            }
        }
        let deleted = self.call_each(taps.keys().map(|name| vec![methods::delete_queue(name)]).collect()).await;
        Ok(taps.into_keys().zip(deleted).filter(|(_, is_deleted)| *is_deleted).map(|(name, _)| name).collect())
    }

    /// Runs several independent lists of requests, and says for each whether all of it succeeded.
    /// They are sent together. After a refusal, the lists that the broker ignored are sent again.
    pub(super) async fn call_each(&mut self, lists: Vec<Vec<AMQPClass>>) -> Vec<bool> {
        let mut succeeded = Vec::new();
        while succeeded.len() < lists.len() {
            let remaining = &lists[succeeded.len()..];
            let requests = [Requests { channel: CONTROL, methods: remaining.concat() }];
            let mut answered = self.call_all(&requests).await.pop().map_or(0, |replies| replies.received.len());
            for list in remaining {
                succeeded.push(answered >= list.len());
                let Some(left) = answered.checked_sub(list.len()) else { break };
                answered = left;
            }
        }
        succeeded
    }

    /// Closes the channels of taps that have gone or failed. With no tap left, it closes the connection.
    async fn close_idle_channels(&mut self) {
        let Some(connection) = &mut self.connection else { return };
        if self.state.dlq_names.is_empty() {
            connection.close().await;
            self.connection = None;
            return;
        }
        let mut idle = connection.open_channels();
        idle.retain(|channel| *channel > CONTROL && !self.state.dlq_names.contains_key(channel));
        let closed = connection.close_channels(&idle, &mut |channel, event| self.state.on_event(channel, event)).await;
        if let Err(error) = closed {
            self.lose_connection(&error);
        }
    }
}
