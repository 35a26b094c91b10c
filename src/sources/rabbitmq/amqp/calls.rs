//! Sends requests on an AMQP connection and waits for their replies.
//!
//! The broker answers the requests of one channel in order. So many requests can be sent at once, and together they
//! cost a single round trip.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel, connection, queue};
use foldhash::HashMap;
use tokio::time::timeout;

use super::{AmqpConnection, CONTROL, Channel, ChannelEvent, methods};
use crate::sources::SourceError;

/// How long to wait for the broker to confirm a close. After that the socket is simply dropped.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A function that is shown what the broker sends while a call waits, such as the deliveries of a tap.
type Observer<'a> = &'a mut (dyn FnMut(Channel, &ChannelEvent) + Send);

/// Requests for one channel. When the broker refuses one, it closes the channel and ignores the rest.
pub struct Requests {
    pub channel: Channel,
    pub methods: Vec<AMQPClass>,
}

/// The answers to one channel's `Requests`.
#[derive(Default)]
pub struct Replies {
    /// The replies in the order of the requests, up to the first refusal.
    pub received: Vec<AMQPClass>,
    pub refusal: Option<SourceError>,
}

/// A queue's counts at this moment, from the reply to a declare.
#[derive(Clone, Copy, Default)]
pub struct QueueCounts {
    /// The messages that wait for a consumer.
    pub ready: u64,
    pub consumers: u32,
}

impl AmqpConnection {
    /// Sends one request and returns its reply. Anything else that arrives meanwhile is dropped.
    pub async fn call(&mut self, channel: Channel, method: AMQPClass) -> Result<AMQPClass, SourceError> {
        self.call_in_order(channel, vec![method]).await?.into_last()
    }

    /// Sends several requests on one channel. Anything else that arrives meanwhile is dropped.
    pub async fn call_in_order(&mut self, channel: Channel, methods: Vec<AMQPClass>) -> Result<Replies, SourceError> {
        let mut replies = self.call_all(&[Requests { channel, methods }], &mut |_, _| {}).await?;
        Ok(replies.pop().unwrap_or_default())
    }

    /// Sends the requests of several different channels at once, and opens the channels that are closed.
    ///
    /// `observe` is shown every event, replies included. An error means that the connection is broken.
    pub async fn call_all(&mut self, all: &[Requests], observe: Observer<'_>) -> Result<Vec<Replies>, SourceError> {
        // For each channel that still owes replies, its index in `all`.
        let mut awaited = HashMap::default();
        for (index, Requests { channel, methods }) in all.iter().enumerate() {
            for method in methods {
                self.open_channel(*channel);
                self.send(*channel, method);
                awaited.insert(*channel, index);
            }
        }
        let mut replies: Vec<_> = all.iter().map(|_| Replies::default()).collect();
        while !awaited.is_empty() {
            let (channel, event) = self.expect().await?;
            observe(channel, &event);
            let Some(&index) = awaited.get(&channel) else { continue };
            let replies = &mut replies[index];
            match event {
                ChannelEvent::Reply(AMQPClass::Channel(channel::AMQPMethod::OpenOk(_))) => {}
                ChannelEvent::Reply(reply) => replies.received.push(reply),
                ChannelEvent::Ended(error) if !self.is_open(channel) => replies.refusal = Some(error),
                _ => {}
            }
            if replies.refusal.is_some() || replies.received.len() == all[index].methods.len() {
                awaited.remove(&channel);
            }
        }
        Ok(replies)
    }

    pub async fn counts(&mut self, queue: &str) -> Result<QueueCounts, SourceError> {
        self.call(CONTROL, methods::count(queue)).await.map(QueueCounts::from)
    }

    /// Returns the counts of the queues in order, with `None` for a queue that is gone.
    ///
    /// The list ends early at the first missing permission, because the broker logs each refusal as an error.
    pub async fn counts_of_all(&mut self, queues: &[&str]) -> Vec<Option<QueueCounts>> {
        let mut counts = Vec::new();
        while counts.len() < queues.len() {
            let requests = queues[counts.len()..].iter().map(|queue| methods::count(queue)).collect();
            let Ok(replies) = self.call_in_order(CONTROL, requests).await else { break };
            counts.extend(replies.received.into_iter().map(|reply| Some(QueueCounts::from(reply))));
            match replies.refusal {
                Some(SourceError::Denied(_)) | None => break,
                Some(_) => counts.push(None),
            }
        }
        counts
    }

    /// Opens a channel if it is closed. Requests may follow at once.
    pub fn open_channel(&mut self, channel: Channel) {
        if self.open_channels.insert(channel) {
            self.send(channel, &AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})));
        }
    }

    /// Closes the channels. The messages that they hold unacknowledged go back to their queues.
    pub async fn close_channels(&mut self, channels: &[Channel], observe: Observer<'_>) -> Result<(), SourceError> {
        let close = channel::Close { reply_code: 200, ..Default::default() };
        let close = AMQPClass::Channel(channel::AMQPMethod::Close(close));
        let mut closing = Vec::new();
        for &channel in channels {
            self.send(channel, &close);
            if self.open_channels.remove(&channel) {
                closing.push(channel);
            }
        }
        while !closing.is_empty() {
            match self.expect().await? {
                (closed, ChannelEvent::Reply(AMQPClass::Channel(channel::AMQPMethod::CloseOk(_)))) => {
                    closing.retain(|&channel| channel != closed);
                }
                (channel, event) => observe(channel, &event),
            }
        }
        Ok(())
    }

    pub async fn close(&mut self) {
        let close = connection::Close { reply_code: 200, ..Default::default() };
        _ = timeout(CLOSE_TIMEOUT, self.call(0, AMQPClass::Connection(connection::AMQPMethod::Close(close)))).await;
    }
}

impl Replies {
    /// Returns the reply to the last request, or the refusal that came before it.
    pub fn into_last(mut self) -> Result<AMQPClass, SourceError> {
        match self.refusal {
            Some(refusal) => Err(refusal),
            None => self.received.pop().ok_or_else(|| SourceError::Unavailable("the broker sent no reply".into())),
        }
    }
}

impl From<AMQPClass> for QueueCounts {
    fn from(reply: AMQPClass) -> Self {
        let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(declared)) = reply else { return Self::default() };
        Self { ready: declared.message_count.into(), consumers: declared.consumer_count }
    }
}
