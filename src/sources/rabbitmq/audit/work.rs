//! The audit's checks for a work queue: whether its failed messages go anywhere, and whether the policy that was meant
//! to arrange that really applies.

use serde_json::{Map, Value};

use super::{DLX, QueueAudit};
use crate::sources::rabbitmq::topology::{BrokerPolicy, PolicyMatch, QueueRole, QueueType, RabbitQueue};

const NO_DLX: &str = "It has no dead letter exchange, so whatever is rejected or expires is dropped.";
/// The exchanges to which NServiceBus binds each of its endpoints, in its two versions of delayed delivery.
const NSERVICEBUS_EXCHANGES: [&str; 2] = ["nsb.v2.delay-delivery", "nsb.delay-delivery"];

impl<'a> QueueAudit<'a> {
    pub(super) fn check_work_queue(&mut self) {
        let queue = self.queue;
        match queue.dead_letter_exchange() {
            Some(exchange) => {
                self.check_route(exchange);
                self.check_expiry();
            }
            // Queues for replies and subscriptions are meant to be lost with their consumer.
            None if queue.is_exclusive() || queue.auto_delete || queue.expires().is_some() => return,
            None if queue.kind == QueueType::Stream => return,
            None => {
                self.explain_missing_exchange();
                self.check_delivery_limit();
            }
        }
        self.check_strategy();
    }

    /// Reports a queue that has no dead letter exchange, unless its framework needs none.
    fn explain_missing_exchange(&mut self) {
        let queue = self.queue;
        let intended = self.selecting_policies().find(|policy| policy.has(DLX));
        let in_force = queue.policy.as_str().filter(|name| !name.is_empty());
        match (intended, in_force) {
            (Some(policy), _) if self.is_ignored(policy) => {
                let effect = "dead letter exchange included, so whatever is rejected or expires is dropped";
                self.report_ignored(policy, effect);
            }
            (Some(policy), Some(winner)) if winner != policy.name => self.report_overridden(policy, winner),
            _ if self.error_queues().any(|dlq| self.framework_sends_failures_to(dlq)) => {}
            _ => self.report_no_exchange(),
        }
    }

    fn report_no_exchange(&mut self) {
        let takes_all_spring_errors = |dlq: &&RabbitQueue| {
            dlq.bindings.iter().any(|binding| ["error.#", "error.*"].contains(&binding.routing_key.as_str()))
        };
        let fix = self.add_dead_letter_queue();
        // Such a binding serves every Spring consumer, but nothing shows whether this queue has one.
        match self.error_queues().find(takes_all_spring_errors) {
            Some(dlq) => {
                let problem =
                    format!("{NO_DLX} That is safe only if its consumers republish failures to {}.", dlq.name);
                self.advice("no_dead_letter_exchange", problem, fix);
            }
            None => self.loss("no_dead_letter_exchange", NO_DLX, fix),
        }
    }

    /// Reports a queue that has a dead letter exchange, but ignores the policy that asks for at-least-once.
    pub(super) fn check_ignored_strategy(&mut self) {
        let queue = self.queue;
        // A policy for quorum queues above another one for the rest is a sound pair.
        let has_other_policy = queue.policy.as_str().is_some_and(|name| !name.is_empty());
        let is_sound_pair = queue.kind == QueueType::Classic && has_other_policy;
        if let Some(policy) = self.selecting_policies().next()
            && policy.definition["dead-letter-strategy"] == "at-least-once"
            && self.is_ignored(policy)
            && !queue.is_at_least_once()
            && !is_sound_pair
        {
            self.report_ignored(policy, "so it dead-letters at most once");
        }
    }

    fn report_ignored(&mut self, policy: &BrokerPolicy, effect: &str) {
        let unsupported = policy.unsupported_keys(self.queue.kind, self.vhost.version);
        let listed = unsupported.join(" or ");
        let kind = if self.queue.kind == QueueType::Quorum { "quorum" } else { "classic" };
        let problem =
            format!("A {kind} queue cannot have {listed}, and ignores the whole policy {}, {effect}.", policy.name);
        let command = self.policy_command(&keys_of(policy, |key| !unsupported.contains(&key)));
        let suits_quorum = policy.unsupported_keys(QueueType::Quorum, self.vhost.version).is_empty();
        let start = if suits_quorum { "Make it a quorum queue, or give" } else { "Give" };
        self.loss("policy_ignored", problem, format!("{start} it a policy without {listed}: {command}"));
    }

    fn report_overridden(&mut self, policy: &BrokerPolicy, winner: &str) {
        let problem = format!(
            "Only one policy applies to a queue. {winner} beats {} and has no dead letter exchange, \
             so whatever is rejected or expires is dropped.",
            policy.name
        );
        let fix = self.policy_command(&keys_of(policy, |key| key.starts_with("dead-letter-")));
        self.loss("policy_overridden", problem, fix);
    }

    /// Whether this queue belongs to a framework that publishes its failed messages to `dlq` itself.
    /// Each test needs a trace of the framework on this queue, because a vhost may serve several applications.
    fn framework_sends_failures_to(&self, dlq: &RabbitQueue) -> bool {
        let queue = self.queue;
        let is_masstransit =
            dlq.name.strip_prefix(&queue.name).is_some_and(|end| ["_error", "_skipped"].contains(&end));
        let is_nservicebus = dlq.name == "error"
            && NSERVICEBUS_EXCHANGES.iter().any(|name| self.vhost.route(name, None).queues.contains(&*queue.name));
        // EasyNetQ names an exchange "Type, Assembly", and adds "_subscription" for the queue.
        let is_easynetq = dlq.name == "EasyNetQ_Default_Error_Queue"
            && queue.bindings.iter().any(|binding| {
                binding.source.contains([',', ':']) && queue.name.starts_with(&format!("{}_", binding.source))
            });
        // Spring AMQP republishes with "error." before the message's routing key.
        let mut spring_keys = dlq.bindings.iter().filter_map(|binding| binding.routing_key.strip_prefix("error."));
        let is_spring = spring_keys.any(|key| self.vhost.dead_letter_keys(queue).contains(&Some(key)));
        is_masstransit || is_nservicebus || is_easynetq || is_spring
    }

    fn error_queues(&self) -> impl Iterator<Item = &'a RabbitQueue> + use<'a> {
        self.vhost.queues.values().filter(|queue| queue.role == QueueRole::DeadLetters)
    }

    /// Returns the policies whose pattern selects the queue, with the highest priority first.
    fn selecting_policies(&self) -> impl Iterator<Item = &'a BrokerPolicy> + use<'a> {
        let queue = self.queue;
        self.vhost.policies.iter().filter(|policy| policy.selects(&queue.name, queue.kind) == PolicyMatch::Yes)
    }

    fn is_ignored(&self, policy: &BrokerPolicy) -> bool {
        !policy.unsupported_keys(self.queue.kind, self.vhost.version).is_empty()
    }
}

/// Returns the part of a policy's definition whose keys pass `keep`.
fn keys_of(policy: &BrokerPolicy, keep: impl Fn(&str) -> bool) -> Value {
    let mut keys: Map<_, _> = policy.definition.as_object().cloned().unwrap_or_default();
    keys.retain(|key, _| keep(key));
    keys.into()
}
