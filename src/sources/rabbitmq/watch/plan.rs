//! Decides whether a dead letter queue (DLQ) can have a tap without harm, and explains why when it cannot.
//! A tap is a queue of dlqd's own that copies the DLQ's bindings.

use std::collections::BTreeSet;

use super::placement::TapPlacement;
use super::tap::TapLifetime;
use crate::model::Inflow;
use crate::sources::rabbitmq::settings::TapMode;
use crate::sources::rabbitmq::topology::{Binding, BrokerPolicy, QueueType, RabbitQueue, Vhost};

/// The exchange types that give each matching queue its own copy. Any other type may divide messages among its
/// queues, so that a tap would take some away from the DLQ.
const COPYING_EXCHANGES: [&str; 4] = ["direct", "topic", "fanout", "headers"];

/// Plans the taps of one vhost.
pub struct TapPlanner<'a> {
    vhost: &'a Vhost,
    mode: TapMode,
    /// The exchanges that at-least-once dead letters can pass. They get stuck if a tap vanishes from one of these.
    at_least_once_exchanges: BTreeSet<&'a str>,
}

/// The decision for one DLQ.
pub struct TapPlan<'a> {
    pub dlq: &'a RabbitQueue,
    pub tap: Option<WantedTap<'a>>,
    /// Why a tap would miss some or all of the dead letters, and what the user can do about it.
    pub advice: Option<String>,
}

pub struct WantedTap<'a> {
    /// The DLQ's bindings that the tap may copy. There is at least one.
    pub bindings: Vec<Binding>,
    pub placement: TapPlacement<'a>,
    pub lifetime: TapLifetime,
}

/// How much of a DLQ's inflow dlqd sees.
#[derive(Clone, Copy, PartialEq)]
pub enum Visibility {
    DepthOnly,
    /// A tap copies only some of the DLQ's bindings, or messages can leave the DLQ before dlqd reads them there.
    Partial,
    /// A tap copies all the bindings.
    Full,
    /// dlqd reads the DLQ itself.
    Peeked,
}

impl<'a> TapPlanner<'a> {
    pub fn new(vhost: &'a Vhost, mode: TapMode) -> Self {
        Self { vhost, mode, at_least_once_exchanges: at_least_once_exchanges(vhost) }
    }

    /// `tap_name` is the name that the tap would have. It decides which of the user's policies apply to it.
    pub fn plan(&self, dlq: &'a RabbitQueue, tap_name: &str) -> TapPlan<'a> {
        let mut feeders = self.vhost.queues_named(&dlq.feeders);
        let mut advice = None;
        if dlq.bindings.is_empty() || feeders.any(|feeder| feeder.dead_letter_exchange() == Some("")) {
            let problem = "dead letters come by the default exchange, which cannot be tapped: \
                           give the work queue a named dead letter exchange, or add ?peek=1000 to the URL";
            advice = Some(problem.to_owned());
        }
        let mut bindings = Vec::new();
        for binding in &dlq.bindings {
            match self.objection_to_exchange(&binding.source) {
                Some(objection) => advice = Some(objection),
                None => bindings.push(binding.clone()),
            }
        }
        if bindings.is_empty() {
            return TapPlan { dlq, tap: None, advice };
        }
        match self.wanted_tap(dlq, tap_name, bindings) {
            Ok(tap) => TapPlan { dlq, tap: Some(tap), advice },
            Err(objection) => TapPlan { dlq, tap: None, advice: Some(objection) },
        }
    }

    /// Returns why a tap must not be bound to the exchange, if there is a reason.
    fn objection_to_exchange(&self, name: &str) -> Option<String> {
        let Some(exchange) = self.vhost.exchanges.get(name) else {
            return Some(format!("the exchange {name} is not listed yet"));
        };
        let kind = &exchange.kind;
        if !COPYING_EXCHANGES.contains(&kind.as_str()) {
            Some(format!("a tap on the {kind} exchange {name} could take messages away: put a fanout before the queue"))
        } else if exchange.auto_delete {
            Some(format!("a tap would keep the auto-delete exchange {name} alive: declare it without auto-delete"))
        } else if self.mode != TapMode::Durable && self.at_least_once_exchanges.contains(name) {
            Some(format!("add ?tap=durable to the URL for job types and causes: {name} has an at-least-once source"))
        } else {
            None
        }
    }

    fn wanted_tap(&self, dlq: &'a RabbitQueue, name: &str, bindings: Vec<Binding>) -> Result<WantedTap<'a>, String> {
        if self.mode == TapMode::Off {
            return Err("add ?tap=on to the URL for job types, causes and exact inflow".into());
        }
        let placement = TapPlacement::for_dlq(self.vhost, dlq)?;
        let lifetime = TapLifetime::new(self.mode, self.vhost);
        let queue_type = placement.queue_type();
        let refuse = |policy: &BrokerPolicy, harm: &str| {
            Err(format!(r"the policy {} could {harm}: start its pattern with ^(?!dlqd\.)", policy.name))
        };
        if lifetime == TapLifetime::Durable
            && let Some(policy) = self.vhost.policy_for_new_queue(name, queue_type, |policy| policy.has("expires"))
        {
            return refuse(policy, "expire a durable tap");
        }
        // On a quorum queue, a policy's `overflow` wins over the tap's own argument.
        let rejects = |policy: &BrokerPolicy| policy.definition["overflow"] == "reject-publish";
        if queue_type == QueueType::Quorum
            && let Some(policy) = self.vhost.policy_for_new_queue(name, queue_type, rejects)
        {
            return refuse(policy, "make a full tap reject dead letters");
        }
        Ok(WantedTap { bindings, placement, lifetime })
    }
}

fn at_least_once_exchanges(vhost: &Vhost) -> BTreeSet<&str> {
    let has_unknown_policy =
        |queue: &RabbitQueue| queue.kind == QueueType::Quorum && queue.effective_policy_definition.is_none();
    let some_policy_asks = vhost.policies.iter().any(|policy| policy.has("dead-letter-strategy"));
    if some_policy_asks && vhost.queues.values().any(has_unknown_policy) {
        return vhost.exchanges.keys().map(String::as_str).collect();
    }
    let sources = vhost.queues.values().filter(|queue| queue.asks_at_least_once());
    let first_exchanges: BTreeSet<_> = sources.filter_map(RabbitQueue::dead_letter_exchange).collect();
    first_exchanges.into_iter().flat_map(|exchange| vhost.route(exchange, None).exchanges).collect()
}

impl TapPlan<'_> {
    /// Returns what dlqd sees while the planned tap works.
    pub fn visibility(&self) -> Visibility {
        match (&self.tap, &self.advice) {
            (None, _) => Visibility::DepthOnly,
            (Some(_), Some(_)) => Visibility::Partial,
            (Some(_), None) => Visibility::Full,
        }
    }
}

impl Visibility {
    /// Returns the phrase that `dlqd status` shows.
    pub fn describe(self) -> String {
        let phrase = match self {
            Self::DepthOnly => "depth only",
            Self::Partial => "job types and causes of some dead letters, and depth",
            Self::Full => "job types, causes and exact inflow, through a tap",
            Self::Peeked => "job types, causes and exact inflow, by reading the queue",
        };
        phrase.to_owned()
    }

    pub fn inflow(self) -> Inflow {
        match self {
            Self::DepthOnly | Self::Partial => Inflow::LowerBound,
            Self::Full | Self::Peeked => Inflow::Exact,
        }
    }
}
