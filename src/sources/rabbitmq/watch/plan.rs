//! Decides whether a dead letter queue can be tapped without harm, and says what dlqd sees there.

use std::collections::BTreeSet;

use crate::model::Inflow;
use crate::sources::rabbitmq::settings::TapMode;
use crate::sources::rabbitmq::topology::{Binding, Kind, Queue, Vhost};

/// Any other type may share messages out among its queues, so a tap would take some away.
const COPYING: [&str; 4] = ["direct", "topic", "fanout", "headers"];

pub struct Plan<'a> {
    /// The queue's bindings that a tap may copy. With none, there is no tap.
    pub bindings: Vec<&'a Binding>,
    /// Why some or all of the inflow would pass a tap by, and what to do about it.
    pub shortfall: Option<String>,
}

/// The exchanges that at-least-once dead letters can pass. A tap that vanishes from one strands them.
pub fn at_least_once_exchanges(vhost: &Vhost) -> BTreeSet<&str> {
    let unknown = |queue: &Queue| queue.kind == Kind::Quorum && queue.effective_policy_definition.is_none();
    let by_policy = vhost.policies.iter().filter(|policy| policy.has("dead-letter-strategy"));
    if vhost.queues.values().any(unknown) && by_policy.count() > 0 {
        return vhost.exchanges.keys().map(String::as_str).collect();
    }
    let first: BTreeSet<_> = vhost
        .queues
        .values()
        .filter(|queue| queue.asks_at_least_once())
        .filter_map(Queue::dead_letter_exchange)
        .collect();
    first.into_iter().flat_map(|exchange| vhost.route(exchange, None).exchanges).collect()
}

impl<'a> Plan<'a> {
    /// `tap` is the name that the tap would have.
    pub fn new(vhost: &Vhost, queue: &'a Queue, mode: TapMode, at_least_once: &BTreeSet<&str>, tap: &str) -> Self {
        let unnamed = "dead letters come by the default exchange, which cannot be tapped: \
                       give the work queue a named dead letter exchange";
        let by_default = vhost.each(&queue.feeders).any(|feeder| feeder.dead_letter_exchange() == Some(""));
        let mut shortfall = (by_default || queue.bindings.is_empty()).then(|| unnamed.to_owned());
        let mut bindings = Vec::new();
        for binding in &queue.bindings {
            let Some(exchange) = vhost.exchanges.get(&binding.source) else { continue };
            let name = &exchange.name;
            let kind = &exchange.kind;
            shortfall = Some(if !COPYING.contains(&kind.as_str()) {
                format!("a tap on the {kind} exchange {name} could take messages away: put a fanout before the queue")
            } else if exchange.auto_delete {
                format!("a tap would keep the auto-delete exchange {name} alive: declare it without auto-delete")
            } else if mode != TapMode::Durable && at_least_once.contains(name.as_str()) {
                format!("add ?tap=durable to the URL for job types and causes: {name} has an at-least-once source")
            } else {
                bindings.push(binding);
                continue;
            });
        }
        if mode == TapMode::Off && !bindings.is_empty() {
            bindings.clear();
            shortfall = Some("add ?tap=on to the URL for job types, causes and exact inflow".into());
        }
        if let Some(policy) = vhost.expiring_policy(tap).filter(|_| mode == TapMode::Durable && !bindings.is_empty()) {
            bindings.clear();
            shortfall = Some(format!(
                r"the policy {} could expire a durable tap: start its pattern with ^(?!dlqd\.)",
                policy.name
            ));
        }
        Self { bindings, shortfall }
    }
}

/// What dlqd sees of a queue, as a phrase.
pub fn sight(tapped: bool, whole: bool) -> (&'static str, Inflow) {
    match (tapped, whole) {
        (true, true) => ("job types, causes and exact inflow, through a tap", Inflow::Exact),
        (true, false) => ("job types and causes of some dead letters, and depth", Inflow::LowerBound),
        (false, _) => ("depth only", Inflow::LowerBound),
    }
}
