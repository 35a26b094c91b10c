//! A queue of dlqd's own that gets a copy of every dead letter.

use serde_json::{Value, json};

use crate::model::{Span, Time};
use crate::sources::Feed;
use crate::sources::rabbitmq::amqp::Channel;
use crate::sources::rabbitmq::topology::{Binding, NOWHERE, Version, Vhost};

pub const DURABLE_PREFIX: &str = "dlqd.tap.";
pub const EXCLUSIVE_PREFIX: &str = "dlqd.live.";

/// What is unacknowledged escapes the length limit.
pub const PREFETCH: u16 = 1000;
pub const TTL: Span = Span::from_days(1);
const MAX_MESSAGES: u64 = 100_000;
const MAX_BYTES: u64 = 128 << 20;

pub struct Tap {
    pub name: String,
    pub durable: bool,
    pub channel: Channel,
    pub bindings: Vec<Binding>,
    /// The last delivery that awaits its commit.
    pub unacked: Option<u64>,
    /// When it last had nothing left to deliver.
    pub empty_at: Option<Time>,
    backlog: u64,
    delivered: u64,
}

impl Tap {
    pub fn new(name: String, durable: bool, channel: Channel, bindings: Vec<Binding>, backlog: u64) -> Self {
        Self { name, durable, channel, bindings, unacked: None, empty_at: None, backlog, delivered: 0 }
    }

    /// How far the next delivery is, from 0 to 1, through what waited when the tap was opened.
    pub fn next_place_in_backlog(&mut self) -> Option<f64> {
        self.delivered += 1;
        (self.delivered <= self.backlog).then(|| (self.delivered as f64 - 0.5) / self.backlog as f64)
    }
}

/// Starts the name of each durable tap of this source and data folder, and of no other.
pub fn own_prefix(feed: &Feed) -> String {
    format!("{DURABLE_PREFIX}{:012x}.", feed.identity("tap").0 >> 16)
}

/// It leaves out the queue's name, which the user's policies would match.
pub fn durable_name(feed: &Feed, label: &str) -> String {
    format!("{}{:016x}", own_prefix(feed), feed.identity(("tap", label)).0)
}

/// New each time, since the broker may not yet know that the last one's connection is dead.
pub fn exclusive_name() -> String {
    format!("{EXCLUSIVE_PREFIX}{:016x}", fastrand::u64(..))
}

/// A full tap drops its own copies, and so never holds up the real queue or returns messages to it.
pub fn arguments(vhost: &Vhost, watched: &str, durable: bool) -> Value {
    let mut arguments = json!({
        "x-queue-type": "classic",
        "x-overflow": "drop-head",
        "x-max-length": MAX_MESSAGES,
        "x-max-length-bytes": MAX_BYTES,
        "x-message-ttl": TTL.millis(),
        "x-dead-letter-exchange": NOWHERE,
        "x-dlqd-watches": watched,
    });
    // Older brokers would hold in memory all that comes while dlqd is away.
    if durable && vhost.version < Version(3, 12) {
        arguments["x-queue-mode"] = "lazy".into();
    }
    arguments
}
