//! Works out which policy applies to a queue, in the way that the broker does.
//!
//! Only one policy applies to a queue: the one with the highest priority among those whose pattern matches, and whose
//! keys the queue's type all supports. Operator policies are chosen in the same way, and their keys are added on top.

use std::sync::OnceLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{BrokerVersion, QueueType, RabbitQueue, Vhost};

// A queue ignores the whole of a policy that has a key which its type does not support. These lists follow the
// `capabilities` function of each queue type in RabbitMQ's source, from 3.10 to 4.3.
const STREAM_KEYS: &[&str] = &["max-age", "stream-max-segment-size-bytes", "initial-cluster-size"];
const SELECTOR_KEYS: &[&str] = &["selector-fields", "selector-field-max-bytes"];
const QUORUM_KEYS: &[&str] = &["dead-letter-strategy", "delivery-limit"];
const QUORUM_KEYS_SINCE_3_12: &[&str] = &["max-in-memory-length", "max-in-memory-bytes", "target-group-size"];
const CLASSIC_KEYS: &[&str] = &[
    "max-priority",
    "queue-mode",
    "queue-master-locator",
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
];
const KEYS_THAT_STREAMS_LACK: &[&str] =
    &["expires", "message-ttl", "dead-letter-exchange", "dead-letter-routing-key", "max-length", "overflow"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BrokerPolicy {
    pub name: String,
    pub priority: i64,
    /// The keys that the policy sets, as a JSON object.
    pub definition: Value,
    pattern: String,
    #[serde(rename = "apply-to")]
    apply_to: String,
    /// The compiled `pattern`, or `None` if it uses syntax that the `regex` crate lacks.
    #[serde(skip)]
    compiled: OnceLock<Option<PolicyPattern>>,
}

/// Whether a policy's pattern and `apply-to` select a queue.
#[derive(Clone, Copy, PartialEq)]
pub enum PolicyMatch {
    Yes,
    No,
    /// dlqd cannot evaluate the pattern.
    Unknown,
}

/// A policy's regular expression. The `regex` crate has no look-ahead, so the one form of it that is common in
/// policies, a leading `^(?!…)`, is split off into an expression of its own.
struct PolicyPattern {
    excluded: Option<Regex>,
    included: Regex,
}

impl PolicyPattern {
    fn new(text: &str) -> Option<Self> {
        let Some(rest) = text.strip_prefix("^(?!") else {
            return Some(Self { excluded: None, included: Regex::new(text).ok()? });
        };
        // The look-ahead ends at the first closing bracket that leaves a valid expression on both sides.
        let anchored = |part: &str| Regex::new(&format!("^(?:{part})")).ok();
        rest.match_indices(')').find_map(|(end, _)| {
            Some(Self { excluded: Some(anchored(&rest[..end])?), included: anchored(&rest[end + 1..])? })
        })
    }

    fn matches(&self, name: &str) -> bool {
        self.included.is_match(name) && !self.excluded.as_ref().is_some_and(|excluded| excluded.is_match(name))
    }
}

impl BrokerPolicy {
    pub fn selects(&self, name: &str, queue_type: QueueType) -> PolicyMatch {
        let is_for_type = match self.apply_to.as_str() {
            "all" | "queues" => true,
            "classic_queues" => queue_type == QueueType::Classic,
            "quorum_queues" => queue_type == QueueType::Quorum,
            "streams" => queue_type == QueueType::Stream,
            _ => false,
        };
        if !is_for_type {
            return PolicyMatch::No;
        }
        match self.compiled.get_or_init(|| PolicyPattern::new(&self.pattern)) {
            None => PolicyMatch::Unknown,
            Some(pattern) if pattern.matches(name) => PolicyMatch::Yes,
            Some(_) => PolicyMatch::No,
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.definition.get(key).is_some()
    }

    /// Returns the keys that make a queue of this type ignore the whole policy.
    pub fn unsupported_keys(&self, queue_type: QueueType, version: BrokerVersion) -> Vec<&str> {
        let keys = self.definition.as_object().into_iter().flat_map(Map::keys);
        keys.map(String::as_str).filter(|key| !supports(queue_type, version, key)).collect()
    }
}

fn supports(queue_type: QueueType, version: BrokerVersion, key: &str) -> bool {
    let is_in = |lists: &[&[&str]]| lists.iter().any(|list| list.contains(&key));
    let is_unsupported = match queue_type {
        QueueType::Classic => {
            is_in(&[QUORUM_KEYS, STREAM_KEYS, SELECTOR_KEYS])
                || (version >= BrokerVersion(3, 12) && is_in(&[QUORUM_KEYS_SINCE_3_12]))
                || (version < BrokerVersion(4, 0) && key == "queue-leader-locator")
        }
        QueueType::Quorum => {
            is_in(&[CLASSIC_KEYS, STREAM_KEYS, SELECTOR_KEYS])
                || (version < BrokerVersion(4, 2) && key == "single-active-consumer")
        }
        QueueType::Stream => is_in(&[CLASSIC_KEYS, QUORUM_KEYS, QUORUM_KEYS_SINCE_3_12, KEYS_THAT_STREAMS_LACK]),
        QueueType::Other => false,
    };
    !is_unsupported
}

impl Vhost {
    /// Fills in the policy of a queue for which the API does not show it. That is so until a queue's first
    /// statistics, and always on a broker whose metrics collector is off. An unknown pattern leaves it unknown.
    pub(super) fn predict_policy(&self, queue: &mut RabbitQueue) {
        // Some versions show the keys of a quorum queue's policy without its name.
        let lacks_name = |keys: &Value| queue.policy.is_null() && keys.as_object().is_some_and(|keys| !keys.is_empty());
        if !queue.effective_policy_definition.as_ref().is_none_or(lacks_name) {
            return;
        }
        let [policy, operator_policy] = [&self.policies, &self.operator_policies]
            .map(|policies| self.applicable(policies, &queue.name, queue.kind).next());
        let mut definition = Map::new();
        for (policy, matched) in [policy, operator_policy].into_iter().flatten() {
            if matched == PolicyMatch::Unknown {
                return;
            }
            definition.extend(policy.definition.as_object().cloned().unwrap_or_default());
        }
        if let Some((policy, _)) = policy {
            queue.policy = policy.name.as_str().into();
        }
        queue.effective_policy_definition.get_or_insert(definition.into());
    }

    /// Finds a policy that passes `test` and that would apply, or might apply, to a new queue of this name and type.
    pub fn policy_for_new_queue(
        &self,
        name: &str,
        queue_type: QueueType,
        test: impl Fn(&BrokerPolicy) -> bool,
    ) -> Option<&BrokerPolicy> {
        for policies in [&self.policies, &self.operator_policies] {
            for (policy, matched) in self.applicable(policies, name, queue_type) {
                if test(policy) {
                    return Some(policy);
                }
                if matched == PolicyMatch::Yes {
                    break;
                }
            }
        }
        None
    }

    /// Returns the policies that such a queue supports and that may select it, with the highest priority first.
    fn applicable<'a>(
        &self,
        policies: &'a [BrokerPolicy],
        name: &str,
        queue_type: QueueType,
    ) -> impl Iterator<Item = (&'a BrokerPolicy, PolicyMatch)> {
        let version = self.version;
        policies
            .iter()
            .map(move |policy| (policy, policy.selects(name, queue_type)))
            .filter(|(_, matched)| *matched != PolicyMatch::No)
            .filter(move |(policy, _)| policy.unsupported_keys(queue_type, version).is_empty())
    }
}
