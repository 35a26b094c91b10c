//! Settings that lose dead letters without a word.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::quoted;
use super::topology::{Kind, Policy, Queue, Role, Version, Vhost};
use super::watch::DURABLE_PREFIX;
use crate::model::Finding;
use crate::sources::SourceConfig;

const DLX: &str = "dead-letter-exchange";
const LENGTH_LIMITS: [&str; 2] = ["max-length", "max-length-bytes"];

pub fn audit(vhost: &Vhost, config: &SourceConfig) -> Vec<Finding> {
    let mut findings = Vec::new();
    for queue in vhost.queues.values().filter(|queue| concerns(vhost, queue, config)) {
        let mut audit = Audit { vhost, queue, findings: &mut findings };
        match queue.role {
            Role::Own => audit.unused_tap(),
            // What a policy sets shows within seconds, and a guess would be a false alarm.
            _ if queue.effective_policy_definition.is_none() => {}
            Role::DeadLetters => audit.dead_letter_queue(),
            Role::Work | Role::Wait => audit.work_queue(),
        }
    }
    findings
}

/// A work queue is in scope when it, or a queue that it dead-letters into, is.
fn concerns(vhost: &Vhost, queue: &Queue, config: &SourceConfig) -> bool {
    !config.exclude.matches(&queue.label)
        && vhost.each(&queue.targets).chain([queue]).any(|queue| config.watches(&queue.label))
}

struct Audit<'a> {
    vhost: &'a Vhost,
    queue: &'a Queue,
    findings: &'a mut Vec<Finding>,
}

impl<'a> Audit<'a> {
    fn work_queue(&mut self) {
        let queue = self.queue;
        match queue.dead_letter_exchange() {
            Some(exchange) => {
                self.route(exchange);
                self.expiry();
            }
            // Replies and subscriptions are meant to be lost with their consumer.
            None if queue.exclusive || queue.auto_delete || queue.expires().is_some() => return,
            None if queue.kind == Kind::Stream => return,
            None => {
                if !self.lost_policy() && !self.framework_takes_failures() {
                    let problem = "It has no dead letter exchange, so whatever is rejected or expires is dropped.";
                    self.lose("no_dead_letter_exchange", problem, self.add_dead_letter_queue());
                }
                self.delivery_limit();
            }
        }
        self.strategy();
    }

    fn dead_letter_queue(&mut self) {
        let queue = self.queue;
        if let Some(exchange) = queue.dead_letter_exchange() {
            self.route(exchange);
            self.strategy();
        }
        if queue.kind != Kind::Stream && queue.targets.iter().all(|target| *target == queue.name) {
            self.limits();
            self.delivery_limit();
        }
        self.expiry();
        self.durability();
        let at_most_once = self.vhost.each(&queue.feeders).find(|feeder| !feeder.is_at_least_once());
        let Some(source) = at_most_once.map(|source| &source.name) else { return };
        if queue.kind == Kind::Classic && queue.is_bounded() && queue.overflow() == "reject-publish" {
            let problem = format!("When it is full it refuses new dead letters, and {source} then drops them.");
            let fix = format!("{} Or make {source} an at-least-once quorum queue.", self.remove(&LENGTH_LIMITS));
            self.lose("dlq_rejects_when_full", problem, fix);
        }
        if queue.kind == Kind::Stream && self.vhost.version < Version(3, 13) {
            let problem = format!("It is a stream, and this RabbitMQ drops what {source} dead-letters into one.");
            self.lose("stream_dlq", problem, "Use a classic or quorum queue instead, or upgrade to RabbitMQ 4.");
        }
    }

    /// Whether the queue's dead letters arrive anywhere.
    fn route(&mut self, exchange: &str) {
        let vhost = self.vhost;
        let queue = self.queue;
        let fate = if queue.is_at_least_once() { "pile up in it unseen" } else { "are dropped" };
        let unrouted = |key: &Option<&str>| vhost.route(exchange, *key).queues.is_empty();
        let unrouted = vhost.dead_letter_keys(queue).into_iter().find(unrouted);
        if !exchange.is_empty() && !vhost.exchanges.contains_key(exchange) {
            let problem = format!("Its dead letter exchange {exchange} does not exist, so its dead letters {fate}.");
            let fix = format!("Declare the durable exchange {exchange}, and bind a dead letter queue to it.");
            self.lose("dead_letter_exchange_missing", problem, fix);
        } else if queue.targets.contains(&queue.name)
            && vhost.dead_letter_keys(queue).iter().all(|key| {
                // With keys that cannot be known, only a route that leads nowhere else is surely a loop.
                key.is_some() || queue.targets.len() == 1 || queue.role == Role::DeadLetters
            })
        {
            let problem = "It dead-letters into itself, and RabbitMQ drops a message that comes round \
                           without having been rejected.";
            let fix = match queue.policy.as_str().filter(|_| queue.argument(DLX).is_none()) {
                Some(policy) if queue.role == Role::DeadLetters => {
                    format!("Narrow the pattern of the policy {policy} so that it leaves out {}.", queue.name)
                }
                _ => "Set a dead-letter-routing-key or exchange that leads to a dead letter queue.".into(),
            };
            self.lose("dead_letter_cycle", problem, fix);
        } else if let Some(key) = unrouted {
            let (problem, fix) = match (exchange, key) {
                ("", Some(key)) => (
                    format!("It dead-letters to the queue {key}, which does not exist"),
                    format!("Declare the durable queue {key}, or correct the dead-letter-routing-key."),
                ),
                ("", None) => (
                    "It dead-letters by the default exchange without a routing key".into(),
                    "Set dead-letter-routing-key to the name of a dead letter queue.".into(),
                ),
                (_, Some(key)) => (
                    format!("No queue is bound to its dead letter exchange {exchange} with the key {key}"),
                    format!("Bind a dead letter queue to {exchange} with the key {}.", quoted(key)),
                ),
                (_, None) => (
                    format!("No queue is bound to its dead letter exchange {exchange}"),
                    format!("Bind a dead letter queue to {exchange}."),
                ),
            };
            self.lose("dead_letter_unroutable", format!("{problem}, so its dead letters {fate}."), fix);
        } else if queue.on_cycle && sheds(queue) && vhost.leads_back(queue, sheds) {
            let problem = "Its dead letters can expire or overflow all the way back into it, and RabbitMQ drops \
                           a message that comes round without having been rejected.";
            let fix = "Take the TTL and length limits off the work queue, or end the chain in a dead letter queue.";
            self.lose("dead_letter_cycle", problem, fix);
        }
        if ["dead-letter-exchange", "dead-letter-routing-key"].iter().any(|key| queue.argument(key).is_some()) {
            let problem = "Its dead-lettering is fixed in x-dead-letter-* arguments, which beat any policy \
                           and cannot be changed without deleting the queue.";
            let mut keys = json!({ DLX: exchange });
            if let Some(key) = queue.dead_letter_key() {
                keys["dead-letter-routing-key"] = key.into();
            }
            let fix = format!("Declare new queues without them, and use a policy: {}", self.policy(&keys));
            self.note("hard_coded_arguments", true, problem, fix);
        }
    }

    fn strategy(&mut self) {
        let queue = self.queue;
        let reject = || self.policy(&json!({ "overflow": "reject-publish" }));
        if queue.asks_at_least_once() && !queue.is_at_least_once() {
            let problem = "It asks for at-least-once dead-lettering without overflow reject-publish, \
                           so it runs as at-most-once and can drop dead letters.";
            self.lose("at_least_once_needs_reject_publish", problem, reject());
        } else if queue.kind == Kind::Quorum && queue.overflow() == "reject-publish-dlx" {
            let problem = "A quorum queue treats reject-publish-dlx as drop-head: when it is full, \
                           the oldest message is dead-lettered and not the newest.";
            self.lose("reject_publish_dlx_on_quorum", problem, reject());
        }
        if queue.dead_letter_exchange().is_some() {
            self.ignored_policy();
        }
    }

    /// Finds a policy that was meant to give the queue a dead letter exchange, and does not.
    fn lost_policy(&mut self) -> bool {
        let Some(lost) = self.aimed_policies().find(|policy| policy.has(DLX)) else { return false };
        if self.ignored_policy() {
            return true;
        }
        let Some(winner) = self.queue.policy.as_str().filter(|winner| *winner != lost.name) else { return false };
        let problem = format!(
            "Only one policy applies to a queue. {winner} beats {} and has no dead letter exchange, \
             so whatever is rejected or expires is dropped.",
            lost.name
        );
        let keys = lost.definition.as_object().into_iter().flatten().filter(|(key, _)| key.starts_with("dead-letter-"));
        let keys: Map<_, _> = keys.map(|(key, value)| (key.clone(), value.clone())).collect();
        self.lose("policy_overridden", problem, self.policy(&keys.into()));
        true
    }

    fn ignored_policy(&mut self) -> bool {
        let first = self.aimed_policies().next().filter(|_| self.queue.kind == Kind::Classic);
        let Some((policy, key)) = first.and_then(|policy| Some((policy, policy.quorum_only_key()?))) else {
            return false;
        };
        // A policy for quorum queues above one for the rest is a sound pair.
        if self.queue.dead_letter_exchange().is_some() && self.queue.policy.as_str().is_some_and(|n| !n.is_empty()) {
            return false;
        }
        let lost = match self.queue.dead_letter_exchange() {
            Some(_) => "so it dead-letters at most once",
            None if policy.has(DLX) => "dead letter exchange included, so whatever is rejected or expires is dropped",
            None => return false,
        };
        let name = &policy.name;
        let problem = format!("A classic queue cannot have {key}, and ignores the whole policy {name}, {lost}.");
        let mut keys = policy.definition.as_object().cloned().unwrap_or_default();
        keys.retain(|key, _| key.starts_with("dead-letter-") && key != "dead-letter-strategy");
        let fix = format!("Make it a quorum queue, or give it a policy without {key}: {}", self.policy(&keys.into()));
        self.lose("policy_ignored", problem, fix);
        true
    }

    fn delivery_limit(&mut self) {
        let Some(limit) = self.queue.delivery_limit(self.vhost.version) else { return };
        let (check, cause, fix) = if self.queue.role == Role::DeadLetters {
            let by_default = self.vhost.version >= Version(4, 0) && self.queue.argument("delivery-limit").is_none();
            let fix = if by_default {
                self.policy(&json!({ "delivery-limit": -1 }))
            } else {
                self.remove(&["delivery-limit"])
            };
            ("dlq_delivery_limit", "Each look at a dead letter, as by Get messages in the management UI, counts", fix)
        } else {
            ("delivery_limit_without_dlx", "Each requeue or consumer crash counts", self.add_dead_letter_queue())
        };
        let problem = format!("{cause} toward its delivery limit of {limit}, and past that the message is dropped.");
        self.lose(check, problem, fix);
    }

    /// For a dead letter queue that passes nothing on.
    fn limits(&mut self) {
        if let Some(ttl) = self.queue.ttl() {
            let problem = format!("Its message TTL drops each dead letter after {}.", ttl.rounded());
            self.lose("dlq_ttl", problem, self.remove(&["message-ttl"]));
        }
        if self.queue.is_bounded() && self.queue.overflow() != "reject-publish" {
            let problem = "When it reaches its length limit, it drops dead letters.";
            self.lose("dlq_length_limit", problem, self.remove(&LENGTH_LIMITS));
        }
    }

    fn expiry(&mut self) {
        if let Some(unused) = self.queue.expires() {
            let problem = format!(
                "When it has been unused for {}, it is deleted with its messages, and none is dead-lettered.",
                unused.rounded()
            );
            self.lose("queue_expires", problem, self.remove(&["expires"]));
        }
    }

    fn durability(&mut self) {
        let vhost = self.vhost;
        let queue = self.queue;
        if queue.auto_delete || queue.exclusive {
            let problem = "It is deleted with its dead letters when its consumer goes.";
            self.lose("dlq_auto_delete", problem, "Declare it anew as durable, and neither auto-delete nor exclusive.");
        } else if !queue.durable {
            let problem = "It is not durable, so a restart of the broker deletes it with its dead letters.";
            self.lose("dlq_not_durable", problem, "Declare it anew as durable.");
        } else if queue.kind == Kind::Classic && queue.transient_messages() > 0 {
            let problem =
                "Some of its dead letters were published as transient, so a restart of the broker drops them.";
            self.lose("transient_dead_letters", problem, "Publish with delivery mode 2, or use a quorum queue here.");
        }
        let first_hops = vhost.each(&queue.feeders).filter_map(Queue::dead_letter_exchange);
        let hops: BTreeSet<_> =
            first_hops.chain(queue.bindings.iter().map(|binding| binding.source.as_str())).collect();
        for exchange in hops.into_iter().filter_map(|name| vhost.exchanges.get(name)).filter(|hop| !hop.durable) {
            // The metadata store that is the default from 4.2 on keeps it, but an upgraded broker may not use that.
            let may_survive = vhost.version >= Version(4, 2);
            let name = &exchange.name;
            let problem = format!(
                "The exchange {name} that feeds it is not durable. After a restart of the broker{} it is gone, \
                 and dead letters are dropped until it is declared and bound again.",
                if may_survive { ", unless that uses Khepri," } else { "" }
            );
            self.note("exchange_not_durable", may_survive, problem, format!("Declare {name} anew as durable."));
        }
    }

    fn unused_tap(&mut self) {
        if self.queue.name.starts_with(DURABLE_PREFIX) && self.queue.depth().is_some() && !self.queue.has_consumers() {
            let problem = "No dlqd is reading this durable tap. If its dead letter queue were deleted, \
                           the tap would still count as a route and hide the loss.";
            self.note("unused_tap", true, problem, "Start the dlqd that made it, or run dlqd cleanup.");
        }
    }

    /// Such a framework publishes a failed message to a queue itself, and acknowledges the original.
    fn framework_takes_failures(&self) -> bool {
        let spring_keys: Vec<_> =
            (self.vhost.dead_letter_keys(self.queue).into_iter().flatten()).map(|key| format!("error.{key}")).collect();
        let for_all = ["error", "error.#", "error.*", "EasyNetQ_Default_Error_Queue"];
        self.vhost.queues.values().filter(|dlq| dlq.role == Role::DeadLetters).any(|dlq| {
            let mut keys = dlq.bindings.iter().map(|binding| &binding.routing_key);
            let masstransit =
                dlq.name.strip_prefix(&self.queue.name).is_some_and(|end| ["_error", "_skipped"].contains(&end));
            masstransit
                || for_all.contains(&dlq.name.as_str())
                || keys.any(|key| spring_keys.contains(key) || for_all[1..].contains(&key.as_str()))
        })
    }

    fn aimed_policies(&self) -> impl Iterator<Item = &'a Policy> + use<'a> {
        let vhost = self.vhost;
        let queue = self.queue;
        vhost.policies.iter().filter(|policy| policy.aims_at(&queue.name, queue.kind) == Some(true))
    }

    fn add_dead_letter_queue(&self) -> String {
        let name = &self.queue.name;
        let policy = self.policy(&json!({ DLX: "dlx", "dead-letter-routing-key": name }));
        format!("Bind a durable queue {name}.dlq to a durable direct exchange dlx with the key {name}, then: {policy}")
    }

    /// Only one policy applies, so the new one repeats the keys of the one in force, and outranks it.
    fn policy(&self, keys: &Value) -> String {
        let vhost = self.vhost;
        let queue = self.queue;
        let in_force = vhost.policies.iter().find(|policy| queue.policy == *policy.name);
        let mut definition = in_force.and_then(|policy| policy.definition.as_object().cloned()).unwrap_or_default();
        definition.extend(keys.as_object().cloned().unwrap_or_default());
        format!(
            "rabbitmqctl set_policy -p {} --apply-to queues --priority {} {} {} {}",
            quoted(&vhost.name),
            vhost.policies.first().map_or(1, |highest| highest.priority.saturating_add(1)),
            quoted(&format!("dead-letters-{}", queue.name)),
            quoted(&format!("^{}$", regex::escape(&queue.name))),
            quoted(&Value::from(definition).to_string()),
        )
    }

    fn remove(&self, keys: &[&str]) -> String {
        let queue = self.queue;
        let steps = keys.iter().flat_map(|key| {
            let policy = self.vhost.policies.iter().find(|policy| queue.policy == *policy.name && policy.has(key));
            let policy = policy.map_or("its operator policy".into(), |policy| format!("the policy {}", policy.name));
            let in_policy = queue.effective_policy_definition.as_ref().and_then(|definition| definition.get(key));
            [
                queue.argument(key).map(|_| format!("Declare the queue anew without x-{key}.")),
                in_policy.map(|_| format!("Take {key} out of {policy}.")),
            ]
        });
        steps.flatten().collect::<Vec<_>>().join(" ")
    }

    fn lose(&mut self, check: &str, problem: impl Into<String>, fix: impl Into<String>) {
        self.note(check, false, problem, fix);
    }

    fn note(&mut self, check: &str, advice_only: bool, problem: impl Into<String>, fix: impl Into<String>) {
        let queue = self.queue.label.as_str().into();
        let check = check.into();
        self.findings.push(Finding { queue, check, advice_only, problem: problem.into(), fix: fix.into() });
    }
}

/// Whether it dead-letters messages that nobody rejected.
fn sheds(queue: &Queue) -> bool {
    queue.role == Role::Wait || queue.ttl().is_some() || (queue.is_bounded() && queue.overflow() != "reject-publish")
}
