//! A tap is a queue of dlqd's own that has the same bindings as a dead letter queue (DLQ), and so gets a copy of
//! each dead letter. This file has a tap's name and arguments, and the state of a tap that dlqd is reading.

use serde_json::{Value, json};

use super::placement::TapPlacement;
use crate::model::{Span, Time};
use crate::sources::Feed;
use crate::sources::rabbitmq::amqp::Channel;
use crate::sources::rabbitmq::settings::TapMode;
use crate::sources::rabbitmq::topology::{Binding, BrokerVersion, NOWHERE, QueueType, RabbitQueue, Vhost};

/// The start of a tap's name under `tap=durable`.
pub const DURABLE_PREFIX: &str = "dlqd.tap.";
/// The start of a tap's name under `tap=on`.
const TEMPORARY_PREFIX: &str = "dlqd.live.";

/// How many copies dlqd may hold unacknowledged. More would read faster, but they escape the tap's length limit.
pub const PREFETCH: u16 = 1000;
// The limits of a tap. They trade the broker's disk space against how long dlqd can be away without missing causes.
pub const TTL: Span = Span::from_days(1);
const MAX_MESSAGES: u64 = 100_000;
const MAX_BYTES: u64 = 128 << 20;
/// How long an expiring tap outlives a crashed dlqd. It is longer than a cluster takes to give up a frozen node.
const EXPIRY: Span = Span::from_mins(5);

/// When the broker deletes a tap.
#[derive(Clone, Copy, PartialEq)]
pub enum TapLifetime {
    /// When dlqd's connection ends. This is `tap=on` on a single node.
    Connection,
    /// When it has had no reader for `EXPIRY`. This is `tap=on` on a cluster, where an exclusive queue will not do:
    /// it cannot be replicated, and it lives on whichever node dlqd is connected to.
    Expiring,
    /// Never. `dlqd cleanup` removes it.
    Durable,
}

/// A tap that dlqd is reading.
pub struct Tap {
    pub name: String,
    pub lifetime: TapLifetime,
    pub queue_type: QueueType,
    pub channel: Channel,
    pub bindings: Vec<Binding>,
    pub start: TapStart,
    /// How many copies waited in it when dlqd began to read.
    pub backlog: u64,
    pub delivered: u64,
    pub last_delivery_at: Option<Time>,
    /// The tag of the last delivery that is not acknowledged yet.
    pub unacked: Option<u64>,
    /// When it last had nothing left to deliver.
    pub empty_at: Option<Time>,
}

/// What had happened to a tap before dlqd began to read it.
#[derive(Clone, Copy, PartialEq)]
pub enum TapStart {
    /// It was just made.
    New,
    /// It was emptied, because its copies had been counted from the DLQ's depth.
    Purged,
    /// It holds uncounted copies, but it lacked some bindings and may have missed others.
    ResumedWithGap,
    /// It has collected every dead letter since dlqd last read it.
    Resumed,
}

impl TapLifetime {
    pub fn new(mode: TapMode, vhost: &Vhost) -> Self {
        match mode {
            TapMode::Durable => Self::Durable,
            _ if vhost.nodes.len() > 1 => Self::Expiring,
            _ => Self::Connection,
        }
    }

    pub fn outlives_connection(self) -> bool {
        self != Self::Connection
    }
}

impl Tap {
    /// Returns how far the last delivery was through the backlog, from 0 to 1, or `None` if it came after the backlog.
    pub fn share_of_backlog(&self) -> Option<f64> {
        (self.delivered <= self.backlog).then(|| (self.delivered as f64 - 0.5) / self.backlog as f64)
    }
}

/// Returns the name for a tap on the DLQ with this label.
///
/// The DLQ's name is hashed, because the user's policies for the DLQ would otherwise match the tap too.
pub fn name(feed: &Feed, label: &str, lifetime: TapLifetime) -> String {
    let prefix = match lifetime {
        // It is new each time, because the broker may not know yet that the last connection is dead.
        TapLifetime::Connection => return format!("{TEMPORARY_PREFIX}{:016x}", fastrand::u64(..)),
        TapLifetime::Expiring => TEMPORARY_PREFIX,
        TapLifetime::Durable => DURABLE_PREFIX,
    };
    format!("{prefix}{}{:016x}", owner_mark(feed), feed.identity(("tap", label)).0)
}

/// Returns the part of a tap's name that is the same for one source and data folder, and differs for any other.
pub fn owner_mark(feed: &Feed) -> String {
    format!("{:012x}.", feed.identity("tap").0 >> 16)
}

/// Returns how long a tap lives if its name has this `owner_mark`, or `None` for any other queue.
pub fn lifetime_if_own(name: &str, owner_mark: &str) -> Option<TapLifetime> {
    let has_prefix = |prefix| name.strip_prefix(prefix).is_some_and(|rest: &str| rest.starts_with(owner_mark));
    if has_prefix(DURABLE_PREFIX) {
        Some(TapLifetime::Durable)
    } else if has_prefix(TEMPORARY_PREFIX) {
        Some(TapLifetime::Expiring)
    } else {
        None
    }
}

/// Whether the queue is a tap, of any dlqd, that outlives its connection.
pub fn is_lasting_tap(queue: &RabbitQueue) -> bool {
    queue.durable && [DURABLE_PREFIX, TEMPORARY_PREFIX].iter().any(|prefix| queue.name.starts_with(prefix))
}

/// Returns the name of the DLQ that a tap copies.
pub fn watched_queue(tap: &RabbitQueue) -> &str {
    tap.argument("dlqd-watches").and_then(Value::as_str).unwrap_or_default()
}

/// Returns the arguments for a tap on the DLQ named `watched`.
///
/// A full tap drops its own oldest copies, and dead-letters them nowhere. So it never holds up the DLQ, and never
/// sends a copy back to it.
pub fn arguments(vhost: &Vhost, watched: &str, placement: TapPlacement<'_>, lifetime: TapLifetime) -> Value {
    let mut arguments = json!({
        "x-queue-type": "classic",
        "x-overflow": "drop-head",
        "x-max-length": MAX_MESSAGES,
        "x-max-length-bytes": MAX_BYTES,
        "x-message-ttl": TTL.millis(),
        "x-dead-letter-exchange": NOWHERE,
        "x-dlqd-watches": watched,
    });
    // `client-local` means the node from which the queue is declared.
    match placement {
        TapPlacement::SingleNode => {}
        TapPlacement::OnNode(_) if vhost.version < BrokerVersion(4, 0) => {
            arguments["x-queue-master-locator"] = "client-local".into();
        }
        TapPlacement::OnNode(_) => arguments["x-queue-leader-locator"] = "client-local".into(),
        TapPlacement::Replicated { .. } => {
            arguments["x-queue-type"] = "quorum".into();
            arguments["x-queue-leader-locator"] = "client-local".into();
            arguments["x-quorum-initial-group-size"] = vhost.nodes.len().into();
            arguments["x-dead-letter-strategy"] = "at-most-once".into();
        }
    }
    if lifetime == TapLifetime::Expiring {
        arguments["x-expires"] = EXPIRY.millis().into();
    }
    // Without this, older brokers would keep in memory all that arrives while dlqd is away.
    let is_old_classic = placement.queue_type() == QueueType::Classic && vhost.version < BrokerVersion(3, 12);
    if lifetime.outlives_connection() && is_old_classic {
        arguments["x-queue-mode"] = "lazy".into();
    }
    arguments
}
