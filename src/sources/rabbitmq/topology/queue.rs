//! One queue as the management API lists it, and the settings that follow from its arguments and its policy.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use super::{Binding, BrokerVersion, QueueRole};
use crate::model::{Span, Time};
use crate::sources::format::Format;

/// RabbitMQ 4 gives every quorum queue this limit unless it has another.
const DEFAULT_DELIVERY_LIMIT: u64 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueType {
    Classic,
    Quorum,
    Stream,
    #[default]
    #[serde(other)]
    Other,
}

/// A queue. Most fields are kept as JSON values, because the API writes an unknown one as missing, null or empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RabbitQueue {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: QueueType,
    pub durable: bool,
    pub auto_delete: bool,
    exclusive: Value,
    pub arguments: Value,
    /// The name of the policy in force.
    pub policy: Value,
    /// The keys of the policy and the operator policy in force. `None` means that they are unknown.
    pub effective_policy_definition: Option<Value>,
    node: Value,
    leader: Value,
    members: Value,
    online: Value,
    state: Value,
    pub(super) consumers: Value,
    messages: Value,
    messages_unacknowledged: Value,
    messages_persistent: Value,
    head_message_timestamp: Value,
    /// The name under which dlqd shows the queue.
    #[serde(skip)]
    pub label: String,
    /// The bindings that lead to this queue, except the implicit one from the default exchange.
    #[serde(skip)]
    pub bindings: Vec<Binding>,
    /// The names of the queues that this queue's dead letters can reach, sorted.
    #[serde(skip)]
    pub targets: Vec<String>,
    /// The names of the other queues whose dead letters can reach this queue, sorted.
    #[serde(skip)]
    pub feeders: Vec<String>,
    /// Whether its dead letters can come back to it through other queues, as in a retry loop.
    #[serde(skip)]
    pub on_cycle: bool,
    #[serde(skip)]
    pub role: QueueRole,
    /// How its messages are read, if they are dead letters.
    #[serde(skip)]
    pub format: Format,
}

impl RabbitQueue {
    pub fn is_running(&self) -> bool {
        self.state.as_str().is_none_or(|state| ["running", "idle", "flow", "live"].contains(&state))
    }

    pub fn is_exclusive(&self) -> bool {
        self.exclusive == true
    }

    /// Returns the node that serves the queue: the only node of a classic queue, or the leader of a replicated one.
    pub fn home_node(&self) -> Option<&str> {
        [&self.leader, &self.node].into_iter().filter_map(Value::as_str).find(|name| !name.is_empty())
    }

    /// Returns the nodes that hold a replica of a quorum queue or a stream.
    pub fn members(&self) -> BTreeSet<&str> {
        node_names(&self.members)
    }

    /// Returns the members that are running.
    pub fn online_members(&self) -> BTreeSet<&str> {
        node_names(&self.online)
    }

    /// Whether the queue can outlive a node. Before RabbitMQ 4, the policy key `ha-mode` mirrored a classic queue.
    pub fn is_replicated(&self) -> bool {
        self.kind != QueueType::Classic || self.policy_key("ha-mode").is_some()
    }

    /// Returns the number of messages. It is unknown for a queue that is down or is electing a leader, although the
    /// API then shows zero.
    pub fn depth(&self) -> Option<u64> {
        if self.is_running() { self.messages.as_u64() } else { None }
    }

    pub fn unacknowledged(&self) -> u64 {
        self.messages_unacknowledged.as_u64().unwrap_or(0)
    }

    /// Returns how many of its messages a restart of the broker would drop.
    pub fn transient_messages(&self) -> u64 {
        self.depth().zip(self.messages_persistent.as_u64()).map_or(0, |(all, kept)| all.saturating_sub(kept))
    }

    /// Whether the queue is known to have a consumer.
    pub fn has_consumers(&self) -> bool {
        self.consumers.as_u64().is_some_and(|consumers| consumers > 0)
    }

    /// Whether the queue is known to have no consumer.
    pub fn has_no_consumers(&self) -> bool {
        self.consumers == 0
    }

    pub fn consumers_are_unknown(&self) -> bool {
        !self.consumers.is_u64()
    }

    /// Returns the `timestamp` that the publisher put on the queue's first message.
    pub fn head_published_at(&self) -> Option<Time> {
        super::super::letter::plausible_time(self.head_message_timestamp.as_u64()?)
    }

    /// Returns an argument by the name that it has in a policy, without `x-`.
    pub fn argument(&self, key: &str) -> Option<&Value> {
        self.arguments.get(format!("x-{key}"))
    }

    fn policy_key(&self, key: &str) -> Option<&Value> {
        self.effective_policy_definition.as_ref()?.get(key)
    }

    /// Returns a setting that is text. An argument wins over the policy.
    fn text(&self, key: &str) -> Option<&str> {
        self.argument(key).or_else(|| self.policy_key(key))?.as_str()
    }

    /// Returns the values that the argument and the policy give to a setting that is a number.
    fn numbers(&self, key: &str) -> impl Iterator<Item = i64> {
        [self.argument(key), self.policy_key(key)].into_iter().flatten().filter_map(Value::as_i64)
    }

    /// Returns a limit such as `max-length`. When an argument and the policy both set it, the lower one holds.
    pub fn limit(&self, key: &str) -> Option<u64> {
        self.numbers(key).filter_map(|limit| limit.try_into().ok()).min()
    }

    pub fn dead_letter_exchange(&self) -> Option<&str> {
        if self.kind == QueueType::Stream { None } else { self.text("dead-letter-exchange") }
    }

    pub fn dead_letter_key(&self) -> Option<&str> {
        self.text("dead-letter-routing-key")
    }

    pub fn ttl(&self) -> Option<Span> {
        self.numbers("message-ttl").min().map(Span::from_millis)
    }

    /// Returns how long the queue may be unused before the broker deletes it.
    pub fn expires(&self) -> Option<Span> {
        self.numbers("expires").min().map(Span::from_millis)
    }

    /// Whether the queue has a limit on its length or its size.
    pub fn is_bounded(&self) -> bool {
        self.kind != QueueType::Stream && self.limit("max-length").or(self.limit("max-length-bytes")).is_some()
    }

    /// Returns what the queue does when it is full. Only on a quorum queue does the policy win over the argument.
    pub fn overflow(&self) -> &str {
        let by_policy = self.policy_key("overflow").and_then(Value::as_str);
        match by_policy {
            Some(overflow) if self.kind == QueueType::Quorum => overflow,
            _ => self.text("overflow").unwrap_or("drop-head"),
        }
    }

    pub fn asks_at_least_once(&self) -> bool {
        self.kind == QueueType::Quorum && self.text("dead-letter-strategy") == Some("at-least-once")
    }

    /// Whether the queue keeps each dead letter until every queue that it is routed to has confirmed it.
    pub fn is_at_least_once(&self) -> bool {
        self.asks_at_least_once() && self.overflow() == "reject-publish"
    }

    /// Returns how often a message may come back to the queue before it is dropped.
    pub fn delivery_limit(&self, version: BrokerVersion) -> Option<u64> {
        if self.kind != QueueType::Quorum {
            return None;
        }
        match self.numbers("delivery-limit").min() {
            // A negative limit acts as zero before RabbitMQ 4, and as no limit from then on.
            set if version < BrokerVersion(4, 0) => Some(set?.try_into().unwrap_or(0)),
            Some(_) => self.limit("delivery-limit"),
            None => Some(DEFAULT_DELIVERY_LIMIT),
        }
    }
}

fn node_names(list: &Value) -> BTreeSet<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}
