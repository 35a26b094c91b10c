//! One vhost as the management API shows it, and what follows from that.

mod policy;
mod queue;
mod roles;
mod routing;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

pub use policy::Policy;
pub use queue::{Kind, Queue};
pub use roles::Role;

use crate::model::Globs;

/// Everything that dlqd creates on a broker is named so.
pub const OWN_PREFIX: &str = "dlqd.";
/// Never declared. Naming it switches off a dead letter or alternate exchange that a policy would add.
pub const NOWHERE: &str = "dlqd.none";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Listing {
    pub queues: Vec<Queue>,
    pub exchanges: Vec<Exchange>,
    pub bindings: Vec<Binding>,
    pub policies: Vec<Policy>,
    pub operator_policies: Vec<Policy>,
}

#[derive(Default)]
pub struct Vhost {
    pub name: String,
    pub version: Version,
    pub queues: BTreeMap<String, Queue>,
    pub exchanges: BTreeMap<String, Exchange>,
    /// Highest priority first.
    pub policies: Vec<Policy>,
    pub operator_policies: Vec<Policy>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Exchange {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub durable: bool,
    pub auto_delete: bool,
    arguments: Value,
    policy: Value,
    #[serde(skip)]
    alternate: Option<String>,
    /// In the order of their keys.
    #[serde(skip)]
    bindings: Vec<Binding>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Binding {
    pub source: String,
    pub routing_key: String,
    pub arguments: Value,
    destination: String,
    destination_type: String,
}

impl Binding {
    /// Whether it takes the same messages, wherever it sends them.
    pub fn same_as(&self, other: &Self) -> bool {
        (&self.source, &self.routing_key, &self.arguments) == (&other.source, &other.routing_key, &other.arguments)
    }
}

impl Version {
    pub fn parse(text: &str) -> Self {
        let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
        Self(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

impl Vhost {
    /// `named` are dead letter queues whatever they look like.
    pub fn new(name: String, version: Version, listing: Listing, named: &Globs) -> Self {
        let Listing { queues, exchanges, mut bindings, mut policies, mut operator_policies } = listing;
        for policies in [&mut policies, &mut operator_policies] {
            policies.sort_by_key(|policy| std::cmp::Reverse(policy.priority));
        }
        let mut vhost = Self { name, version, policies, operator_policies, ..Self::default() };
        for mut exchange in exchanges {
            let by_policy = vhost.policies.iter().find(|policy| exchange.policy == *policy.name);
            let definitions = [Some(&exchange.arguments), by_policy.map(|policy| &policy.definition)];
            let alternate = definitions.iter().flatten().find_map(|keys| keys["alternate-exchange"].as_str());
            exchange.alternate = alternate.map(str::to_owned);
            vhost.exchanges.insert(exchange.name.clone(), exchange);
        }
        for mut queue in queues {
            queue.label = vhost.label(&queue.name);
            if queue.effective_policy_definition.is_none() {
                vhost.predict_policy(&mut queue);
            }
            vhost.queues.insert(queue.name.clone(), queue);
        }
        bindings.sort_by(|a, b| a.routing_key.cmp(&b.routing_key));
        for binding in bindings.into_iter().filter(|binding| !binding.source.is_empty()) {
            let queue = vhost.queues.get_mut(&binding.destination).filter(|_| binding.destination_type == "queue");
            if let Some(queue) = queue {
                queue.bindings.push(binding.clone());
            }
            if let Some(exchange) = vhost.exchanges.get_mut(&binding.source) {
                exchange.bindings.push(binding);
            }
        }
        vhost.follow_dead_letters();
        vhost.assign_roles(named);
        vhost
    }

    /// What dlqd calls a queue of this vhost.
    pub fn label(&self, queue: &str) -> String {
        if self.name == "/" { queue.to_owned() } else { format!("{}/{queue}", self.name) }
    }

    pub fn labelled(&self, label: &str) -> Option<&Queue> {
        self.queues.get(label.strip_prefix(&self.label(""))?)
    }

    /// Those of the named queues that exist.
    pub fn each<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = &'a Queue> {
        names.iter().filter_map(|name| self.queues.get(name))
    }
}

#[cfg(test)]
pub mod tests;
