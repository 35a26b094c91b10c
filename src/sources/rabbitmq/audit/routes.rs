//! The audit's checks of where a queue's dead letters go: to a missing exchange, to no queue, or round in a cycle.

use serde_json::json;

use super::{DLX, QueueAudit};
use crate::sources::rabbitmq::quoted;
use crate::sources::rabbitmq::topology::{QueueRole, RabbitQueue};

impl QueueAudit<'_> {
    /// `exchange` is the queue's dead letter exchange. The default exchange has an empty name.
    pub(super) fn check_route(&mut self, exchange: &str) {
        let vhost = self.vhost;
        let queue = self.queue;
        let fate = if queue.is_at_least_once() { "pile up in it unseen" } else { "are dropped" };
        let reaches_no_queue = |key: &Option<&str>| vhost.route(exchange, *key).queues.is_empty();
        if !exchange.is_empty() && !vhost.exchanges.contains_key(exchange) {
            let problem = format!("Its dead letter exchange {exchange} does not exist, so its dead letters {fate}.");
            let fix = format!("Declare the durable exchange {exchange}, and bind a dead letter queue to it.");
            self.loss("dead_letter_exchange_missing", problem, fix);
        } else if self.dead_letters_into_itself() {
            self.report_loop();
        } else if let Some(key) = vhost.dead_letter_keys(queue).into_iter().find(reaches_no_queue) {
            self.report_unroutable(exchange, key, fate);
        } else if queue.on_cycle && dead_letters_by_itself(queue) && vhost.leads_back(queue, dead_letters_by_itself) {
            let problem = "Its dead letters can expire or overflow all the way back into it, and RabbitMQ drops \
                           a message that comes round without having been rejected.";
            let fix = "Take the TTL and length limits off the work queue, or end the chain in a dead letter queue.";
            self.loss("dead_letter_cycle", problem, fix);
        }
        self.check_hard_coded_arguments(exchange);
    }

    fn dead_letters_into_itself(&self) -> bool {
        let queue = self.queue;
        // When some keys cannot be known, a work queue is surely a loop only if its route leads nowhere else.
        let is_sure = queue.targets.len() == 1
            || queue.role == QueueRole::DeadLetters
            || self.vhost.dead_letter_keys(queue).iter().all(Option::is_some);
        queue.targets.contains(&queue.name) && is_sure
    }

    fn report_loop(&mut self) {
        let queue = self.queue;
        let problem = "It dead-letters into itself, and RabbitMQ drops a message that comes round \
                       without having been rejected.";
        let fix = match queue.policy.as_str() {
            Some(policy) if queue.role == QueueRole::DeadLetters && queue.argument(DLX).is_none() => {
                format!("Narrow the pattern of the policy {policy} so that it leaves out {}.", queue.name)
            }
            _ => "Set a dead-letter-routing-key or exchange that leads to a dead letter queue.".into(),
        };
        self.loss("dead_letter_cycle", problem, fix);
    }

    /// `key` is the routing key that reaches no queue. `fate` says what happens to such dead letters.
    fn report_unroutable(&mut self, exchange: &str, key: Option<&str>, fate: &str) {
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
        self.loss("dead_letter_unroutable", format!("{problem}, so its dead letters {fate}."), fix);
    }

    fn check_hard_coded_arguments(&mut self, exchange: &str) {
        let queue = self.queue;
        if ["dead-letter-exchange", "dead-letter-routing-key"].iter().any(|key| queue.argument(key).is_some()) {
            let problem = "Its dead-lettering is fixed in x-dead-letter-* arguments, which beat any policy \
                           and cannot be changed without deleting the queue.";
            let mut keys = json!({ DLX: exchange });
            if let Some(key) = queue.dead_letter_key() {
                keys["dead-letter-routing-key"] = key.into();
            }
            let fix = format!("Declare new queues without them, and use a policy: {}", self.policy_command(&keys));
            self.advice("hard_coded_arguments", problem, fix);
        }
    }
}

/// Whether the queue dead-letters messages that nobody rejected, because they expire or overflow.
fn dead_letters_by_itself(queue: &RabbitQueue) -> bool {
    let overflows = queue.is_bounded() && queue.overflow() != "reject-publish";
    queue.role == QueueRole::Wait || queue.ttl().is_some() || overflows
}
