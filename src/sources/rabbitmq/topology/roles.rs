//! Tells dead letter queues from work queues and from the queues in which retries wait.

use std::sync::LazyLock;

use foldhash::HashSet;
use regex::Regex;

use super::{OWN_PREFIX, Queue, Vhost};
use crate::model::Globs;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Work,
    /// Messages sit here until they expire into a work queue.
    Wait,
    DeadLetters,
    /// One of dlqd's taps.
    Own,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a fixed pattern compiles")
}

static DEAD: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?i:(^|[^a-z])(dlq|dlx|dead[-_. ]?letter[a-z]*|parking[-_. ]?lot)([^a-z]|$)|[-_.](dead|poison)$)",
        r"|[a-z](DLQ|Dlq|DeadLetter|ParkingLot)|^error$|^EasyNetQ_Default_Error_Queue$",
    ))
});
/// These endings also name events, as in `payment.failed`, so they count only beside the queue that they extend.
static BESIDE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?i)[-_.](dlq|dlx|dead|errors?|skipped|failed|parking[-_.]?lot)$"));
static WAITING: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?i:(^|[^a-z])(retry|retries|delay|wait|backoff|schedul))|Retry|Delay|Wait"));

impl Vhost {
    pub(super) fn assign_roles(&mut self, named: &Globs) {
        let cycles: Vec<_> = self.queues.values().map(|queue| self.leads_back(queue, |_| true)).collect();
        self.queues.values_mut().zip(cycles).for_each(|(queue, on_cycle)| queue.on_cycle = on_cycle);
        self.set_roles(|vhost, queue| match () {
            () if queue.name.starts_with(OWN_PREFIX) => Role::Own,
            () if named.matches(&queue.label) => Role::DeadLetters,
            () if vhost.is_wait_queue(queue) => Role::Wait,
            () if vhost.is_named_for_failures(queue) => Role::DeadLetters,
            () => Role::Work,
        });
        self.set_roles(|vhost, queue| {
            let fed = || vhost.each(&queue.feeders).any(|feeder| feeder.role != Role::Wait);
            if queue.role == Role::Work && !queue.on_cycle && fed() { Role::DeadLetters } else { queue.role }
        });
    }

    fn set_roles(&mut self, role: impl Fn(&Self, &Queue) -> Role) {
        let roles: Vec<_> = self.queues.values().map(|queue| role(self, queue)).collect();
        self.queues.values_mut().zip(roles).for_each(|(queue, role)| queue.role = role);
    }

    /// Whether its dead letters can return to it through other queues, all of which pass `through`.
    pub fn leads_back(&self, queue: &Queue, through: impl Fn(&Queue) -> bool) -> bool {
        let mut ahead = vec![queue];
        let mut seen = HashSet::default();
        while let Some(next) = ahead.pop() {
            if next.feeders.binary_search(&queue.name).is_ok() {
                return true;
            }
            for feeder in self.each(&next.feeders) {
                if !feeder.feeders.is_empty() && through(feeder) && seen.insert(&feeder.name) {
                    ahead.push(feeder);
                }
            }
        }
        false
    }

    /// A TTL may be set on each message, where it cannot be seen, so names and consumers count too.
    fn is_wait_queue(&self, queue: &Queue) -> bool {
        if queue.has_consumers() || queue.targets.is_empty() || queue.targets.contains(&queue.name) {
            return false;
        }
        let onward = || self.each(&queue.targets).filter(|target| !self.is_named_for_failures(target));
        let into_dead_letter_exchange = || queue.dead_letter_exchange().is_some_and(|name| DEAD.is_match(name));
        if queue.on_cycle {
            queue.ttl().is_some() || WAITING.is_match(&queue.name)
        } else if WAITING.is_match(&queue.name) {
            onward().next().is_some()
        } else {
            let works = |target: &Queue| target.has_consumers() || !target.targets.iter().all(|t| *t == target.name);
            queue.ttl().is_some() && !into_dead_letter_exchange() && onward().any(works)
        }
    }

    fn is_named_for_failures(&self, queue: &Queue) -> bool {
        let from_spring = || queue.bindings.iter().any(|binding| binding.routing_key.starts_with("error."));
        let unread = !queue.has_consumers();
        // MassTransit puts an exchange of the same name before each queue.
        let from_masstransit = || queue.name.contains('_') && queue.bindings.iter().any(|b| b.source == queue.name);
        DEAD.is_match(&queue.name)
            || (self.namesake(queue).is_some() && (unread || from_masstransit()))
            || (unread && from_spring() && queue.name.to_lowercase().contains("error"))
    }

    /// `orders`, for `orders.dlq` or `orders_error`.
    pub fn namesake(&self, queue: &Queue) -> Option<&Queue> {
        self.queues.get(&queue.name[..BESIDE.find(&queue.name)?.start()])
    }

    /// The one work queue whose failures end in `queue`, if there is just one.
    pub fn sole_origin<'a>(&'a self, queue: &'a Queue) -> Option<&'a Queue> {
        let mut origins = self.each(&queue.feeders).filter(|feeder| feeder.role == Role::Work);
        match (origins.next(), origins.next()) {
            (Some(only), None) => Some(only),
            (Some(_), Some(_)) => None,
            (None, _) => self.namesake(queue),
        }
    }
}
