//! A snapshot of one vhost: its queues, exchanges, bindings and policies, as the management API lists them.
//!
//! `Vhost::new` links the lists together. `routing` then follows each queue's dead letters to where they end, and
//! `roles` decides from that which queues are dead letter queues.

mod policy;
mod queue;
mod roles;
mod routing;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

pub use policy::{BrokerPolicy, PolicyMatch};
pub use queue::{QueueType, RabbitQueue};
pub use roles::QueueRole;

use crate::model::Globs;

/// The start of the name of everything that dlqd creates on a broker.
pub const OWN_PREFIX: &str = "dlqd.";
/// An exchange that is never declared. dlqd names it in its own queues and exchanges, to switch off a dead letter
/// exchange or an alternate exchange that a user's policy would add.
pub const NOWHERE: &str = "dlqd.none";
/// The start of the name of an exchange through which dlqd publishes during a replay.
pub const REPLAY_EXCHANGE_PREFIX: &str = "dlqd.replay.";

/// The lists of one vhost, before they are linked together.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct VhostListing {
    pub nodes: Vec<ClusterNode>,
    pub queues: Vec<RabbitQueue>,
    pub exchanges: Vec<Exchange>,
    pub bindings: Vec<Binding>,
    pub policies: Vec<BrokerPolicy>,
    pub operator_policies: Vec<BrokerPolicy>,
}

#[derive(Default)]
pub struct Vhost {
    pub name: String,
    pub version: BrokerVersion,
    /// Every node of the broker, stopped ones included. It is empty when the user may not list them.
    pub nodes: Vec<ClusterNode>,
    pub queues: BTreeMap<String, RabbitQueue>,
    pub exchanges: BTreeMap<String, Exchange>,
    /// The policies, with the highest priority first. The same holds for `operator_policies`.
    pub policies: Vec<BrokerPolicy>,
    pub operator_policies: Vec<BrokerPolicy>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ClusterNode {
    pub name: String,
    pub running: bool,
}

/// RabbitMQ's major and minor version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BrokerVersion(pub u32, pub u32);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Exchange {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub durable: bool,
    pub auto_delete: bool,
    arguments: Value,
    /// The name of the policy in force.
    policy: Value,
    /// The exchange that gets the messages which no binding takes.
    #[serde(skip)]
    alternate: Option<String>,
    /// The bindings that lead out of this exchange, sorted by routing key.
    #[serde(skip)]
    bindings: Vec<Binding>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Binding {
    /// The name of the exchange that the binding takes messages from.
    pub source: String,
    pub routing_key: String,
    pub arguments: Value,
    destination: String,
    destination_type: String,
}

impl VhostListing {
    pub fn on_nodes(nodes: &[ClusterNode]) -> Self {
        Self { nodes: nodes.to_vec(), ..Self::default() }
    }
}

impl Binding {
    /// A binding to a fanout exchange, which needs no key.
    pub fn to_fanout(exchange: &str) -> Self {
        Self { source: exchange.to_owned(), ..Self::default() }
    }

    /// Whether both bindings take the same messages. Their destinations may differ.
    pub fn same_as(&self, other: &Self) -> bool {
        self.source == other.source && self.routing_key == other.routing_key && self.arguments == other.arguments
    }
}

impl BrokerVersion {
    pub fn parse(text: &str) -> Self {
        let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
        Self(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

impl Vhost {
    /// `named_dlqs` matches the queues that the user has declared to be dead letter queues.
    pub fn new(name: String, version: BrokerVersion, listing: VhostListing, named_dlqs: &Globs) -> Self {
        let VhostListing { nodes, queues, exchanges, mut bindings, mut policies, mut operator_policies } = listing;
        for policies in [&mut policies, &mut operator_policies] {
            policies.sort_by_key(|policy| std::cmp::Reverse(policy.priority));
        }
        let mut vhost = Self { name, version, nodes, policies, operator_policies, ..Self::default() };
        for mut exchange in exchanges {
            let by_policy = vhost.policies.iter().find(|policy| exchange.policy == *policy.name);
            let definitions = [Some(&exchange.arguments), by_policy.map(|policy| &policy.definition)];
            let alternate = definitions.iter().flatten().find_map(|keys| keys["alternate-exchange"].as_str());
            exchange.alternate = alternate.map(str::to_owned);
            vhost.exchanges.insert(exchange.name.clone(), exchange);
        }
        for mut queue in queues {
            queue.label = vhost.label(&queue.name);
            vhost.predict_policy(&mut queue);
            vhost.queues.insert(queue.name.clone(), queue);
        }
        bindings.sort_by(|a, b| a.routing_key.cmp(&b.routing_key));
        // The default exchange has an empty name, and an implicit binding to every queue.
        // No dead letter comes through a replay's exchange, so a tap that lacks its binding misses nothing.
        bindings.retain(|binding| !binding.source.is_empty() && !binding.source.starts_with(REPLAY_EXCHANGE_PREFIX));
        for binding in bindings {
            if binding.destination_type == "queue"
                && let Some(queue) = vhost.queues.get_mut(&binding.destination)
            {
                queue.bindings.push(binding.clone());
            }
            if let Some(exchange) = vhost.exchanges.get_mut(&binding.source) {
                exchange.bindings.push(binding);
            }
        }
        vhost.follow_dead_letters();
        vhost.assign_roles(named_dlqs);
        vhost
    }

    /// Returns a queue's label, the name under which dlqd shows it. Outside the vhost `/`, that is `vhost/name`.
    pub fn label(&self, queue: &str) -> String {
        if self.name == "/" { queue.to_owned() } else { format!("{}/{queue}", self.name) }
    }

    /// Finds a queue by its label.
    pub fn labelled(&self, label: &str) -> Option<&RabbitQueue> {
        self.queues.get(label.strip_prefix(&self.label(""))?)
    }

    /// Returns the queues with these names, and leaves out any that do not exist.
    pub fn queues_named<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = &'a RabbitQueue> {
        names.iter().filter_map(|name| self.queues.get(name))
    }
}

#[cfg(test)]
pub mod tests;
