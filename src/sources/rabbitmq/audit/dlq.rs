//! The audit's checks for a dead letter queue: settings that make it drop or refuse what it is meant to keep.

use std::collections::BTreeSet;

use super::QueueAudit;
use crate::sources::rabbitmq::topology::{BrokerVersion, QueueType, RabbitQueue};

const LENGTH_LIMITS: [&str; 2] = ["max-length", "max-length-bytes"];

impl QueueAudit<'_> {
    pub(super) fn check_dead_letter_queue(&mut self) {
        let queue = self.queue;
        if let Some(exchange) = queue.dead_letter_exchange() {
            self.check_route(exchange);
            self.check_strategy();
        }
        if queue.kind != QueueType::Stream && queue.targets.iter().all(|target| *target == queue.name) {
            self.check_limits();
            self.check_delivery_limit();
        }
        self.check_expiry();
        self.check_durability();
        self.check_durability_of_exchanges();
        self.check_refusals();
    }

    /// Checks whether the queue refuses dead letters from a source that does not keep them and try again.
    fn check_refusals(&mut self) {
        let queue = self.queue;
        let at_most_once = self.vhost.queues_named(&queue.feeders).find(|feeder| !feeder.is_at_least_once());
        let Some(source) = at_most_once.map(|source| &source.name) else { return };
        if queue.kind == QueueType::Classic && queue.is_bounded() && queue.overflow() == "reject-publish" {
            let problem = format!("When it is full it refuses new dead letters, and {source} then drops them.");
            let fix = format!("{} Or make {source} an at-least-once quorum queue.", self.how_to_remove(&LENGTH_LIMITS));
            self.loss("dlq_rejects_when_full", problem, fix);
        }
        if queue.kind == QueueType::Stream && self.vhost.version < BrokerVersion(3, 13) {
            let problem = format!("It is a stream, and this RabbitMQ drops what {source} dead-letters into one.");
            self.loss("stream_dlq", problem, "Use a classic or quorum queue instead, or upgrade to RabbitMQ 4.");
        }
    }

    /// Checks the TTL and the length limits of a queue that has nowhere to pass its messages on to.
    fn check_limits(&mut self) {
        if let Some(ttl) = self.queue.ttl() {
            let problem = format!("Its message TTL drops each dead letter after {}.", ttl.rounded());
            self.loss("dlq_ttl", problem, self.how_to_remove(&["message-ttl"]));
        }
        if self.queue.is_bounded() && self.queue.overflow() != "reject-publish" {
            let problem = "When it reaches its length limit, it drops dead letters.";
            self.loss("dlq_length_limit", problem, self.how_to_remove(&LENGTH_LIMITS));
        }
    }

    fn check_durability(&mut self) {
        let queue = self.queue;
        if queue.auto_delete || queue.is_exclusive() {
            let problem = "It is deleted with its dead letters when its consumer goes.";
            self.loss("dlq_auto_delete", problem, "Declare it anew as durable, and neither auto-delete nor exclusive.");
        } else if !queue.durable {
            let problem = "It is not durable, so a restart of the broker deletes it with its dead letters.";
            self.loss("dlq_not_durable", problem, "Declare it anew as durable.");
        } else if queue.kind == QueueType::Classic && queue.transient_messages() > 0 {
            let problem =
                "Some of its dead letters were published as transient, so a restart of the broker drops them.";
            self.loss("transient_dead_letters", problem, "Publish with delivery mode 2, or use a quorum queue here.");
        }
    }

    fn check_durability_of_exchanges(&mut self) {
        let vhost = self.vhost;
        let queue = self.queue;
        let first_hops = vhost.queues_named(&queue.feeders).filter_map(RabbitQueue::dead_letter_exchange);
        let hops: BTreeSet<_> =
            first_hops.chain(queue.bindings.iter().map(|binding| binding.source.as_str())).collect();
        for exchange in hops.into_iter().filter_map(|name| vhost.exchanges.get(name)).filter(|hop| !hop.durable) {
            // Khepri, the default metadata store from 4.2 on, keeps it. But an upgraded broker may not use Khepri.
            let may_survive = vhost.version >= BrokerVersion(4, 2);
            let name = &exchange.name;
            let problem = format!(
                "The exchange {name} that feeds it is not durable. After a restart of the broker{} it is gone, \
                 and dead letters are dropped until it is declared and bound again.",
                if may_survive { ", unless that uses Khepri," } else { "" }
            );
            let fix = format!("Declare {name} anew as durable.");
            if may_survive {
                self.advice("exchange_not_durable", problem, fix);
            } else {
                self.loss("exchange_not_durable", problem, fix);
            }
        }
    }
}
