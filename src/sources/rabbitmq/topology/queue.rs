use serde::Deserialize;
use serde_json::Value;

use super::{Binding, Role, Version};
use crate::model::{Span, Time};

/// RabbitMQ 4 gives every quorum queue this limit unless it has another.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Classic,
    Quorum,
    Stream,
    #[default]
    #[serde(other)]
    Other,
}

/// Statistics are kept as `Value`s, since an unknown one may be missing, null or an empty string.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Kind,
    pub durable: bool,
    pub auto_delete: bool,
    pub exclusive: bool,
    pub arguments: Value,
    /// The name of the policy in force.
    pub policy: Value,
    /// `None` while it is unknown.
    pub effective_policy_definition: Option<Value>,
    state: Value,
    consumers: Value,
    messages: Value,
    messages_unacknowledged: Value,
    messages_persistent: Value,
    head_message_timestamp: Value,
    #[serde(skip)]
    pub label: String,
    /// All but the one from the default exchange.
    #[serde(skip)]
    pub bindings: Vec<Binding>,
    /// The queues that its dead letters can reach, in order of name.
    #[serde(skip)]
    pub targets: Vec<String>,
    /// The other queues whose dead letters can reach it, in order of name.
    #[serde(skip)]
    pub feeders: Vec<String>,
    /// Its dead letters can come back to it by way of another queue.
    #[serde(skip)]
    pub on_cycle: bool,
    #[serde(skip)]
    pub role: Role,
}

impl Queue {
    /// A queue that is down or electing a leader shows a zero that means nothing.
    pub fn depth(&self) -> Option<u64> {
        let running = self.state.as_str().is_none_or(|state| ["running", "idle", "flow", "live"].contains(&state));
        self.messages.as_u64().filter(|_| running)
    }

    pub fn unacknowledged(&self) -> u64 {
        self.messages_unacknowledged.as_u64().unwrap_or(0)
    }

    pub fn transient_messages(&self) -> u64 {
        self.depth().zip(self.messages_persistent.as_u64()).map_or(0, |(all, kept)| all.saturating_sub(kept))
    }

    pub fn has_consumers(&self) -> bool {
        self.consumers.as_u64().is_some_and(|consumers| consumers > 0)
    }

    /// When the publisher says that it sent the first message.
    pub fn head_published_at(&self) -> Option<Time> {
        super::super::letter::plausible_time(self.head_message_timestamp.as_u64()?)
    }

    pub fn argument(&self, key: &str) -> Option<&Value> {
        self.arguments.get(format!("x-{key}"))
    }

    fn policy_key(&self, key: &str) -> Option<&Value> {
        self.effective_policy_definition.as_ref()?.get(key)
    }

    /// For text, an argument beats the policy.
    fn text(&self, key: &str) -> Option<&str> {
        self.argument(key).or_else(|| self.policy_key(key))?.as_str()
    }

    fn numbers(&self, key: &str) -> impl Iterator<Item = i64> {
        [self.argument(key), self.policy_key(key)].into_iter().flatten().filter_map(Value::as_i64)
    }

    /// Of two limits, the lower holds.
    pub fn limit(&self, key: &str) -> Option<u64> {
        self.numbers(key).filter_map(|limit| limit.try_into().ok()).min()
    }

    pub fn dead_letter_exchange(&self) -> Option<&str> {
        self.text("dead-letter-exchange").filter(|_| self.kind != Kind::Stream)
    }

    pub fn dead_letter_key(&self) -> Option<&str> {
        self.text("dead-letter-routing-key")
    }

    pub fn ttl(&self) -> Option<Span> {
        self.numbers("message-ttl").min().map(Span::from_millis)
    }

    pub fn expires(&self) -> Option<Span> {
        self.numbers("expires").min().map(Span::from_millis)
    }

    pub fn is_bounded(&self) -> bool {
        self.kind != Kind::Stream && self.limit("max-length").or(self.limit("max-length-bytes")).is_some()
    }

    /// On a quorum queue the policy beats the argument.
    pub fn overflow(&self) -> &str {
        let by_policy = self.policy_key("overflow").and_then(Value::as_str).filter(|_| self.kind == Kind::Quorum);
        by_policy.or_else(|| self.text("overflow")).unwrap_or("drop-head")
    }

    pub fn asks_at_least_once(&self) -> bool {
        self.kind == Kind::Quorum && self.text("dead-letter-strategy") == Some("at-least-once")
    }

    pub fn is_at_least_once(&self) -> bool {
        self.asks_at_least_once() && self.overflow() == "reject-publish"
    }

    /// How often a message may be returned before it is dropped. A negative limit is none from
    /// RabbitMQ 4 on, and before that drops at the first return.
    pub fn delivery_limit(&self, version: Version) -> Option<u64> {
        let set = self.numbers("delivery-limit").min();
        let limit = match set {
            _ if self.kind != Kind::Quorum => return None,
            _ if version < Version(4, 0) => set?.max(0),
            Some(_) => return self.limit("delivery-limit"),
            None => DEFAULT_DELIVERY_LIMIT,
        };
        limit.try_into().ok()
    }
}
