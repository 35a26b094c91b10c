//! Reads the `x-death` header, which the broker adds to each message that it dead-letters.

use std::borrow::Cow;

use super::plausible_time;
use crate::model::Time;
use crate::sources::rabbitmq::amqp::{HeaderTable, TableValue};

/// The most entries that are read. A real header has only one for each queue and reason, so more is bad input.
const MAX_ENTRIES: usize = 64;

/// One entry of `x-death`: all of a message's deaths in one queue for one reason.
pub struct DeathEntry<'a> {
    pub queue: Cow<'a, str>,
    pub count: u32,
    /// The time of the first of the `count` deaths.
    pub time: Option<Time>,
    /// The key with which the message had reached the queue.
    pub routing_key: Option<&'a [u8]>,
    reason: Option<Cow<'a, str>>,
}

impl<'a> DeathEntry<'a> {
    /// Returns the entries with the newest first, and leaves out those that cannot be read.
    pub fn read_all(headers: HeaderTable<'a>) -> Vec<Self> {
        let entries = headers.get("x-death").into_iter().flat_map(TableValue::items);
        entries.take(MAX_ENTRIES).filter_map(TableValue::table).filter_map(Self::read).collect()
    }

    fn read(entry: HeaderTable<'a>) -> Option<Self> {
        Some(Self {
            queue: entry.text("queue")?,
            count: entry.number("count").unwrap_or(1),
            time: entry.number("time").and_then(plausible_time),
            routing_key: entry.get("routing-keys").and_then(|keys| keys.items().next()?.bytes()),
            reason: entry.text("reason"),
        })
    }

    pub fn has_reason(&self, reason: &str) -> bool {
        self.reason.as_deref() == Some(reason)
    }

    /// Returns the reason as an error message. The broker records nothing else about a failure.
    pub fn explanation(&self) -> Option<&'static str> {
        Some(match self.reason.as_deref()? {
            "rejected" => "Rejected by the consumer",
            "expired" => "Expired before a consumer took it",
            "maxlen" => "Pushed out of a full queue",
            "delivery_limit" => "Returned more often than the delivery limit allows",
            _ => return None,
        })
    }
}
