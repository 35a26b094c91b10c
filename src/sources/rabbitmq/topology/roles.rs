//! Decides what each queue is for: work, waiting for a retry, or dead letters.
//!
//! RabbitMQ does not mark a queue as a dead letter queue. So this goes by where dead letters are routed, by the names
//! that frameworks use, and by whether a queue has consumers.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use regex::Regex;

use super::{OWN_PREFIX, RabbitQueue, Vhost};
use crate::model::Globs;
use crate::sources::format::queue_names::{self, NameVerdict};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueRole {
    /// Consumers take its messages and process them.
    #[default]
    Work,
    /// Messages sit here until they expire into a work queue.
    Wait,
    DeadLetters,
    /// One of dlqd's taps.
    Own,
}

/// Names that suggest a wait queue.
static WAIT_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i:(^|[^a-z])(retry|retries|delay|wait|backoff|schedul))|Retry|Delay|Wait")
        .expect("a fixed pattern compiles")
});

impl Vhost {
    pub(super) fn assign_roles(&mut self, named_dlqs: &Globs) {
        let cycles: Vec<_> = self.queues.values().map(|queue| self.leads_back(queue, |_| true)).collect();
        for (queue, on_cycle) in self.queues.values_mut().zip(cycles) {
            queue.on_cycle = on_cycle;
        }
        self.set_roles(|vhost, queue| vhost.role_by_own_traits(queue, named_dlqs));
        // A second pass, because it needs to know which queues are wait queues.
        self.set_roles(|vhost, queue| {
            let gets_dead_letters = vhost.queues_named(&queue.feeders).any(|feeder| feeder.role != QueueRole::Wait);
            if queue.role == QueueRole::Work && !queue.on_cycle && gets_dead_letters {
                QueueRole::DeadLetters
            } else {
                queue.role
            }
        });
    }

    /// Returns the queues whose consumer count is unknown, although it could change their own role or another's.
    pub fn queues_that_need_a_consumer_count(&self) -> Vec<&RabbitQueue> {
        let needs_count = |queue: &&RabbitQueue| {
            queue.consumers_are_unknown()
                && (self.may_hold_failures(queue)
                    || may_be_wait_queue(queue)
                    || self.queues_named(&queue.feeders).any(may_be_wait_queue))
        };
        self.queues.values().filter(needs_count).collect()
    }

    /// Stores consumer counts by queue name, and decides the roles again.
    pub fn set_consumer_counts(&mut self, counts: &HashMap<String, Option<u32>>, named_dlqs: &Globs) {
        for queue in self.queues.values_mut().filter(|queue| queue.consumers_are_unknown()) {
            queue.consumers = counts.get(&queue.name).copied().flatten().into();
        }
        self.assign_roles(named_dlqs);
    }

    fn role_by_own_traits(&self, queue: &RabbitQueue, named_dlqs: &Globs) -> QueueRole {
        if queue.name.starts_with(OWN_PREFIX) {
            QueueRole::Own
        } else if named_dlqs.matches(&queue.label) {
            QueueRole::DeadLetters
        } else if self.is_wait_queue(queue) {
            QueueRole::Wait
        } else if self.is_named_for_failures(queue) {
            QueueRole::DeadLetters
        } else {
            QueueRole::Work
        }
    }

    fn set_roles(&mut self, role_of: impl Fn(&Self, &RabbitQueue) -> QueueRole) {
        let roles: Vec<_> = self.queues.values().map(|queue| role_of(self, queue)).collect();
        for (queue, role) in self.queues.values_mut().zip(roles) {
            queue.role = role;
        }
    }

    /// Whether the queue's dead letters can return to it, passing only queues for which `through` is true.
    pub fn leads_back(&self, queue: &RabbitQueue, through: impl Fn(&RabbitQueue) -> bool) -> bool {
        let mut ahead = vec![queue];
        let mut seen = HashSet::default();
        while let Some(next) = ahead.pop() {
            if next.feeders.binary_search(&queue.name).is_ok() {
                return true;
            }
            for feeder in self.queues_named(&next.feeders) {
                if !feeder.feeders.is_empty() && through(feeder) && seen.insert(&feeder.name) {
                    ahead.push(feeder);
                }
            }
        }
        false
    }

    /// A publisher may set a TTL on each message, where dlqd cannot see it. So names and consumers count here too.
    fn is_wait_queue(&self, queue: &RabbitQueue) -> bool {
        if !may_be_wait_queue(queue) || queue.has_consumers() {
            return false;
        }
        if queue.on_cycle {
            return true;
        }
        let mut onward = self.queues_named(&queue.targets).filter(|target| !self.is_named_for_failures(target));
        if WAIT_NAME.is_match(&queue.name) {
            return onward.next().is_some();
        }
        // It has only a TTL, as a work queue may. It is a wait queue if its messages expire into a work queue.
        let is_work_queue =
            |target: &RabbitQueue| target.has_consumers() || target.targets.iter().any(|next| *next != target.name);
        !queue.dead_letter_exchange().is_some_and(is_dead_letter_name) && onward.any(is_work_queue)
    }

    fn is_named_for_failures(&self, queue: &RabbitQueue) -> bool {
        // MassTransit puts an exchange of the same name before each queue.
        let is_masstransit = ["_error", "_skipped"].iter().any(|ending| queue.name.ends_with(ending))
            && queue.bindings.iter().any(|bound| bound.source == queue.name);
        is_dead_letter_name(&queue.name)
            || (is_masstransit && self.base_queue(queue).is_some())
            || (queue.has_no_consumers() && self.may_hold_failures(queue))
    }

    /// Whether the queue is a dead letter queue if it has no consumer.
    ///
    /// A doubtful name is not enough for that, because `payment.failed` may hold events whose consumer is down. The
    /// queue must also be named after another queue, or after nothing at all, as `failed_jobs` is.
    pub fn may_hold_failures(&self, queue: &RabbitQueue) -> bool {
        let has_spring_key = queue.bindings.iter().any(|binding| binding.routing_key.starts_with("error."));
        let is_spring = has_spring_key && queue.name.to_lowercase().contains("error");
        let is_likely = queue_names::judge(&queue.name) == NameVerdict::Doubtful
            && queue_names::named_origin(&queue.name).is_none_or(|origin| self.queues.contains_key(origin));
        (is_spring || is_likely) && !is_dead_letter_name(&queue.name)
    }

    /// Returns the queue `orders` for a queue named `orders.dlq`, `orders_error` or the like.
    pub fn base_queue(&self, queue: &RabbitQueue) -> Option<&RabbitQueue> {
        self.queues.get(queue_names::named_origin(&queue.name)?)
    }

    /// Returns the work queue whose failures end in `queue`, if there is exactly one.
    pub fn sole_origin<'a>(&'a self, queue: &'a RabbitQueue) -> Option<&'a RabbitQueue> {
        let mut origins = self.queues_named(&queue.feeders).filter(|feeder| feeder.role == QueueRole::Work);
        match (origins.next(), origins.next()) {
            (Some(only), None) => Some(only),
            (Some(_), Some(_)) => None,
            (None, _) => self.base_queue(queue),
        }
    }
}

/// Whether the name alone shows a dead letter queue. NServiceBus and Rebus call theirs `error`.
fn is_dead_letter_name(name: &str) -> bool {
    name == "error" || queue_names::judge(name) == NameVerdict::DeadLetters
}

/// Whether the queue dead-letters into other queues, and has a TTL or the name of a wait queue.
fn may_be_wait_queue(queue: &RabbitQueue) -> bool {
    let leads_onward = !queue.targets.is_empty() && !queue.targets.contains(&queue.name);
    leads_onward && (queue.ttl().is_some() || WAIT_NAME.is_match(&queue.name))
}
