//! Decides on which nodes a tap must live, so that it is no less available than its dead letter queue (DLQ).
//!
//! The broker confirms a message only when every queue that it was routed to has it. So a tap that is unavailable
//! holds up publishers and at-least-once dead-lettering, even while the DLQ itself is well.

use std::collections::BTreeSet;

use crate::sources::rabbitmq::topology::{QueueType, RabbitQueue, Vhost};

/// A quorum queue needs this many replicas to outlive one of them.
const NODES_FOR_A_QUORUM: usize = 3;

/// Where a tap lives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TapPlacement<'a> {
    /// A classic queue on a broker that has only one node.
    SingleNode,
    /// A classic queue on the node of a classic DLQ. The two go down and come back together.
    OnNode(&'a str),
    /// A quorum queue with a replica on every node, for a replicated DLQ. It has the same leader as the DLQ, so the
    /// two hold their elections at the same time.
    Replicated { leader: &'a str },
}

/// How well an existing tap matches the placement that it should have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Good,
    /// The tap is as available as the DLQ, but has another leader. Losing that node would delay confirms.
    OtherLeader,
    /// The tap can be down while the DLQ is up.
    Unsafe,
}

impl<'a> TapPlacement<'a> {
    /// Returns the placement for a tap on `dlq`, or why there is no safe one.
    pub fn for_dlq(vhost: &Vhost, dlq: &'a RabbitQueue) -> Result<Self, String> {
        match vhost.nodes.len() {
            0 => return Err("a tap needs the list of the broker's nodes: give the user the monitoring tag".into()),
            1 => return Ok(Self::SingleNode),
            _ => {}
        }
        let node = dlq.home_node().ok_or("the broker does not say on which node the queue is")?;
        if !dlq.is_replicated() {
            Ok(Self::OnNode(node))
        } else if vhost.nodes.len() >= NODES_FOR_A_QUORUM || dlq.members() == all_nodes(vhost) {
            Ok(Self::Replicated { leader: node })
        } else {
            Err("on two nodes, a tap could be down while this queue is up: add a third node".into())
        }
    }

    pub fn queue_type(self) -> QueueType {
        match self {
            Self::SingleNode | Self::OnNode(_) => QueueType::Classic,
            Self::Replicated { .. } => QueueType::Quorum,
        }
    }

    /// Returns the node from which to declare the tap, if that matters.
    pub fn node(self) -> Option<&'a str> {
        match self {
            Self::SingleNode => None,
            Self::OnNode(node) | Self::Replicated { leader: node } => Some(node),
        }
    }

    pub fn fit(self, vhost: &Vhost, dlq: &RabbitQueue, tap: &RabbitQueue) -> Fit {
        let is_on_node = tap.home_node() == self.node();
        match self {
            Self::SingleNode => Fit::Good,
            _ if tap.kind != self.queue_type() => Fit::Unsafe,
            Self::OnNode(_) if is_on_node => Fit::Good,
            Self::OnNode(_) => Fit::Unsafe,
            Self::Replicated { .. } => {
                if !has_enough_replicas(vhost, dlq, tap) {
                    Fit::Unsafe
                } else if is_on_node {
                    Fit::Good
                } else {
                    Fit::OtherLeader
                }
            }
        }
    }
}

/// A quorum tap needs a replica on every node, or on exactly the nodes of its DLQ.
fn has_enough_replicas(vhost: &Vhost, dlq: &RabbitQueue, tap: &RabbitQueue) -> bool {
    let members = tap.members();
    if members.is_empty() {
        // Some versions list the members only once the queue has statistics.
        return tap.limit("quorum-initial-group-size") >= Some(vhost.nodes.len() as u64);
    }
    members.is_superset(&all_nodes(vhost)) || members == dlq.members()
}

fn all_nodes(vhost: &Vhost) -> BTreeSet<&str> {
    vhost.nodes.iter().map(|node| node.name.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::sources::rabbitmq::topology::ClusterNode;

    /// The nodes are named a, b, c and so on.
    fn cluster(size: usize) -> Vhost {
        let nodes = ('a'..).take(size).map(|name| ClusterNode { name: name.into(), running: true });
        Vhost { nodes: nodes.collect(), ..Vhost::default() }
    }

    fn classic(node: &str) -> Value {
        json!({ "type": "classic", "node": node })
    }

    /// Each letter is a member, and the first is the leader.
    fn quorum(members: &str) -> Value {
        json!({ "type": "quorum", "leader": &members[..1], "members": members.chars().collect::<Vec<_>>() })
    }

    #[test]
    fn a_tap_fits_only_if_it_is_up_whenever_its_dlq_is() {
        let mirrored = json!({ "type": "classic", "node": "a", "effective_policy_definition": { "ha-mode": "all" } });
        for (case, nodes, dlq, tap, expected) in [
            ("one node", 1, quorum("a"), classic("a"), Some(Fit::Good)),
            ("same node", 3, classic("b"), classic("b"), Some(Fit::Good)),
            ("other node", 3, classic("b"), classic("a"), Some(Fit::Unsafe)),
            ("classic beside quorum", 3, quorum("abc"), classic("a"), Some(Fit::Unsafe)),
            ("classic beside mirrored", 3, mirrored.clone(), classic("a"), Some(Fit::Unsafe)),
            ("same leader", 3, quorum("abc"), quorum("acb"), Some(Fit::Good)),
            ("other leader", 3, quorum("abc"), quorum("bac"), Some(Fit::OtherLeader)),
            ("every node", 5, quorum("abc"), quorum("abcde"), Some(Fit::Good)),
            ("same members", 5, quorum("abc"), quorum("abc"), Some(Fit::Good)),
            ("other members", 5, quorum("abc"), quorum("ade"), Some(Fit::Unsafe)),
            ("mirrored on two nodes", 2, mirrored, quorum("ab"), None),
            ("unknown nodes", 0, classic("a"), classic("a"), None),
        ] {
            let vhost = cluster(nodes);
            let [dlq, tap] = [dlq, tap].map(|queue| serde_json::from_value::<RabbitQueue>(queue).unwrap());
            let fit = TapPlacement::for_dlq(&vhost, &dlq).ok().map(|placement| placement.fit(&vhost, &dlq, &tap));
            assert_eq!(fit, expected, "{case}");
        }
    }
}
