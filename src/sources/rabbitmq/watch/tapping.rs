//! Creates, binds and removes a vhost's taps.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::plan::Plan;
use super::tap::{self, Tap};
use super::vhost::{VhostWatcher, next};
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::rabbitmq::amqp::{CONTROL, Channel, Connection, Event, Usage, methods};
use crate::sources::rabbitmq::settings::TapMode;
use crate::sources::rabbitmq::topology::{Binding, Queue};
use crate::sources::rabbitmq::{UNBIND_WAIT, quoted};

/// An exclusive tap has no at-least-once source to wait for, unless one came since the last poll.
const UNBIND_WAIT_AT_STOP: Duration = Duration::from_millis(300);
/// Each refusal is an error in the broker's log, so a refused tap is asked for only once in this many polls.
const REFUSED_POLLS: u8 = 6;
/// A longer body is not searched for fields, so the rest of it is not kept.
const BODY_LIMIT: usize = (4 << 20) + 1;

/// A tap on its way out.
struct Retiring {
    name: String,
    bindings: Vec<Binding>,
    channel: Option<Channel>,
}

impl VhostWatcher {
    /// Makes the taps match the plans, which are by the name of the watched queue.
    pub(super) async fn arrange_taps(&mut self, plans: &BTreeMap<&str, Plan<'_>>) {
        let vhost = self.books.vhost.clone();
        let mut wanted: Vec<_> = (plans.iter().filter(|(_, plan)| !plan.bindings.is_empty()))
            .filter_map(|(name, plan)| Some((vhost.queues.get(*name)?, plan)))
            .collect();
        let retiring = self.unwanted_taps(&wanted);
        wanted.retain(|(queue, _)| {
            let Some(dlq) = self.books.queues.get_mut(&queue.name) else { return false };
            dlq.refused_for = dlq.refused_for.saturating_sub(1);
            dlq.refused_for == 0
        });
        let connected = if wanted.is_empty() && retiring.is_empty() { Ok(()) } else { self.connect().await };
        if connected.is_ok() && !retiring.is_empty() {
            self.retire(retiring, UNBIND_WAIT).await;
        }
        for (name, dlq) in &mut self.books.queues {
            dlq.trouble.take_if(|_| plans.get(name.as_str()).is_none_or(|plan| plan.bindings.is_empty()));
        }
        for (queue, plan) in wanted {
            let reason = match &connected {
                Err(error) => error.to_string(),
                Ok(()) => match self.tap(queue, &plan.bindings).await {
                    Ok(()) => continue,
                    Err(SourceError::Denied(refusal)) => {
                        self.books.queues.entry(queue.name.clone()).and_modify(|dlq| dlq.refused_for = REFUSED_POLLS);
                        self.name_permission(&refusal, &plan.bindings)
                    }
                    Err(error) => error.to_string(),
                },
            };
            self.books.channels.retain(|_, tapped| *tapped != queue.name);
            self.books.queues.entry(queue.name.clone()).and_modify(|dlq| dlq.tap_failed(reason, Time::now()));
        }
        self.close_idle_channels().await;
    }

    /// Notes which taps have nothing left to deliver.
    pub(super) async fn sound_taps(&mut self) {
        let tapped = self.books.queues.iter().filter_map(|(name, dlq)| Some((name, dlq.tap.as_ref()?)));
        let taps: Vec<_> = tapped.map(|(name, tap)| (name.clone(), tap.name.clone(), tap.channel)).collect();
        for (queue, tap, channel) in taps {
            let now = Time::now();
            // The count can overtake deliveries that are already on their way. A second answer cannot.
            let empty = self.call(CONTROL, methods::count(&tap)).await.is_ok_and(|reply| Usage::from(reply).ready == 0)
                && self.call(channel, methods::prefetch(tap::PREFETCH)).await.is_ok();
            if let Some(tap) = self.books.queues.get_mut(&queue).and_then(|dlq| dlq.tap.as_mut()).filter(|_| empty) {
                tap.empty_at = Some(now);
            }
        }
    }

    /// Durable taps stay, and collect until dlqd is back.
    pub(super) async fn leave(&mut self, may_commit: bool) {
        let taps = self.books.queues.values().filter_map(|dlq| dlq.tap.as_ref());
        let exclusive: Vec<_> = taps.filter(|tap| !tap.durable).map(Retiring::from).collect();
        if !exclusive.is_empty() {
            self.retire(exclusive, UNBIND_WAIT_AT_STOP).await;
        }
        if may_commit {
            _ = self.commit().await;
        }
        if let Some(mut connection) = self.connection.take() {
            connection.close().await;
        }
    }

    /// Those in use, and the durable ones that an earlier run left.
    fn unwanted_taps(&self, wanted: &[(&Queue, &Plan<'_>)]) -> Vec<Retiring> {
        let books = &self.books;
        let durable = books.settings.config().tap == TapMode::Durable;
        let mut unwanted = BTreeMap::new();
        let prefix = tap::own_prefix(&books.feed);
        for left in books.vhost.queues.values().filter(|queue| queue.name.starts_with(&prefix)) {
            let name = left.name.clone();
            let bindings = left.bindings.clone();
            unwanted.insert(name.clone(), Retiring { name, bindings, channel: None });
        }
        for tap in books.queues.values().filter_map(|dlq| dlq.tap.as_ref()) {
            unwanted.insert(tap.name.clone(), tap.into());
        }
        for (queue, _) in wanted {
            let in_use = books.queues.get(&queue.name).and_then(|dlq| dlq.tap.as_ref()).map(|tap| tap.name.clone());
            in_use.or_else(|| durable.then(|| books.durable_name(queue))).and_then(|name| unwanted.remove(&name));
        }
        unwanted.into_values().collect()
    }

    /// Deleting a tap while at-least-once dead letters are on their way to it would strand them in their source.
    async fn retire(&mut self, taps: Vec<Retiring>, wait: Duration) {
        let mut unbound = Vec::new();
        for tap in taps {
            if self.rebind(&tap.name, &tap.bindings, &[]).await.is_ok() {
                unbound.push(tap);
            }
        }
        let deadline = Instant::now() + wait;
        while let Ok(event) = timeout_at(deadline, next(&mut self.connection)).await {
            self.on_event(event);
        }
        for Retiring { name, channel, .. } in unbound {
            if let Some(queue) = channel.and_then(|channel| self.books.channels.remove(&channel)) {
                self.books.queues.entry(queue).and_modify(|dlq| dlq.tap = None);
            }
            _ = self.call(CONTROL, methods::delete_queue(&name)).await;
        }
    }

    async fn connect(&mut self) -> Result<(), SourceError> {
        if self.connection.is_none() {
            let connection = Connection::open(&self.books.settings.watcher, &self.books.vhost.name).await?;
            self.connection.insert(connection).body_limit = BODY_LIMIT;
        }
        Ok(())
    }

    async fn tap(&mut self, queue: &Queue, wanted: &[&Binding]) -> Result<(), SourceError> {
        let vhost = self.books.vhost.clone();
        let Some(tap) = self.books.queues.get_mut(&queue.name).and_then(|dlq| dlq.tap.as_mut()) else {
            return self.open_tap(queue, wanted).await;
        };
        // The broker's list is the truth: deleting an exchange takes its bindings along.
        let name = tap.name.clone();
        let bound = vhost.queues.get(&tap.name).map_or(&tap.bindings, |tap| &tap.bindings);
        let bound = bound.clone();
        tap.bindings = wanted.iter().copied().cloned().collect();
        let rebound = self.rebind(&name, &bound, wanted).await;
        if rebound.is_err() && name.starts_with(tap::EXCLUSIVE_PREFIX) {
            _ = self.call(CONTROL, methods::delete_queue(&name)).await;
        }
        rebound
    }

    async fn open_tap(&mut self, queue: &Queue, wanted: &[&Binding]) -> Result<(), SourceError> {
        let vhost = self.books.vhost.clone();
        let durable = self.books.settings.config().tap == TapMode::Durable;
        let name = if durable { self.books.durable_name(queue) } else { tap::exclusive_name() };
        let channel = self.free_channel()?;
        let existing = vhost.queues.get(&name);
        let owed = self.books.queues.get(&queue.name).is_some_and(|dlq| dlq.saved.tap_is_owed);
        let mut backlog = 0;
        match existing {
            None => {
                let arguments = tap::arguments(&vhost, &queue.name, durable);
                self.call(CONTROL, methods::declare_queue(&name, durable, &arguments)).await?;
            }
            Some(_) if owed => backlog = Usage::from(self.call(CONTROL, methods::count(&name)).await?).ready,
            Some(_) => _ = self.call(CONTROL, methods::purge(&name)).await?,
        }
        let bound = existing.map_or(&[][..], |tap| &tap.bindings);
        if let Err(error) = self.rebind(&name, bound, wanted).await {
            if !durable {
                _ = self.call(CONTROL, methods::delete_queue(&name)).await;
            }
            return Err(error);
        }
        self.call(channel, methods::prefetch(tap::PREFETCH)).await?;
        // Exclusive, so that a copy of the data folder cannot take half of the deliveries.
        self.call(channel, methods::consume(&name, true, &Value::Null)).await?;
        let unbroken =
            existing.is_some() && owed && wanted.iter().all(|want| bound.iter().any(|has| has.same_as(want)));
        let tap = Tap::new(name, durable, channel, wanted.iter().copied().cloned().collect(), backlog);
        self.books.queues.entry(queue.name.clone()).and_modify(|dlq| dlq.tap_opened(tap, unbroken, Time::now()));
        self.books.channels.insert(channel, queue.name.clone());
        Ok(())
    }

    async fn rebind(&mut self, tap: &str, bound: &[Binding], wanted: &[&Binding]) -> Result<(), SourceError> {
        for extra in bound.iter().filter(|has| !wanted.iter().any(|want| want.same_as(has))) {
            self.call(CONTROL, methods::unbind(tap, &extra.source, &extra.routing_key, &extra.arguments)).await?;
        }
        for missing in wanted.iter().filter(|want| !bound.iter().any(|has| has.same_as(want))) {
            self.call(CONTROL, methods::bind(tap, &missing.source, &missing.routing_key, &missing.arguments)).await?;
        }
        Ok(())
    }

    fn free_channel(&self) -> Result<Channel, SourceError> {
        let connection = self.connection.as_ref().ok_or_else(disconnected)?;
        (CONTROL + 1..=connection.last_channel).find(|&channel| !connection.is_open(channel)).ok_or_else(|| {
            SourceError::Refused("each tap needs a channel, and the broker's channel_max allows no more".into())
        })
    }

    /// Those of taps that have gone or failed. With no tap left, the connection goes too.
    async fn close_idle_channels(&mut self) {
        if let Some(mut connection) = self.connection.take_if(|_| self.books.channels.is_empty()) {
            return connection.close().await;
        }
        let Some(connection) = &mut self.connection else { return };
        for channel in connection.open_channels() {
            if channel > CONTROL && !self.books.channels.contains_key(&channel) {
                _ = connection.close_channel(channel, &mut |channel, event| self.books.on_event(channel, event)).await;
            }
        }
    }

    async fn call(&mut self, channel: Channel, method: AMQPClass) -> Result<AMQPClass, SourceError> {
        let connection = self.connection.as_mut().ok_or_else(disconnected)?;
        let reply =
            connection.call_amid(channel, method, &mut |channel, event| self.books.on_event(channel, event)).await;
        match &reply {
            Err(error) if connection.is_broken() => self.lose_connection(error),
            Err(error) if channel != CONTROL => {
                self.books.on_event(channel, Event::Ended(SourceError::Unavailable(error.to_string())));
            }
            _ => {}
        }
        reply
    }

    /// The broker's own words hold the tap's name, which changes at each try.
    fn name_permission(&self, refusal: &str, bindings: &[&Binding]) -> String {
        let user = &self.books.settings.watcher.username;
        let exchanges: BTreeSet<_> = bindings.iter().map(|binding| binding.source.as_str()).collect();
        let exchanges = Vec::from_iter(exchanges).join(", ");
        let lacking = if refusal.contains("'dlqd.") { "the tap itself" } else { "the exchange" };
        format!(
            r"the user {} is refused access to {lacking}: a tap needs configure, write and read on ^dlqd\. and read on {exchanges}",
            quoted(user)
        )
    }
}

impl From<&Tap> for Retiring {
    fn from(tap: &Tap) -> Self {
        Self { name: tap.name.clone(), bindings: tap.bindings.clone(), channel: Some(tap.channel) }
    }
}

fn disconnected() -> SourceError {
    SourceError::Unavailable("the AMQP connection was lost".into())
}
