//! Writes the fixes that the audit suggests, often as a `rabbitmqctl` command.

use serde_json::{Value, json};

use super::{DLX, QueueAudit};
use crate::sources::rabbitmq::quoted;

impl QueueAudit<'_> {
    /// Returns the steps that give the queue a dead letter queue.
    pub(super) fn add_dead_letter_queue(&self) -> String {
        let name = &self.queue.name;
        let policy = self.policy_command(&json!({ DLX: "dlx", "dead-letter-routing-key": name }));
        format!("Bind a durable queue {name}.dlq to a durable direct exchange dlx with the key {name}, then: {policy}")
    }

    /// Returns a command that gives the queue these policy keys. Only one policy applies to a queue, so the new one
    /// repeats the keys of the one in force, and has a higher priority.
    pub(super) fn policy_command(&self, keys: &Value) -> String {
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

    /// Returns the steps that take these settings off the queue, whether an argument or a policy sets them.
    pub(super) fn how_to_remove(&self, keys: &[&str]) -> String {
        let queue = self.queue;
        let in_force = self.vhost.policies.iter().find(|policy| queue.policy == *policy.name);
        let mut steps = Vec::new();
        for key in keys {
            if queue.argument(key).is_some() {
                steps.push(format!("Declare the queue anew without x-{key}."));
            }
            if queue.effective_policy_definition.as_ref().is_some_and(|definition| definition.get(key).is_some()) {
                steps.push(match in_force {
                    Some(policy) if policy.has(key) => format!("Take {key} out of the policy {}.", policy.name),
                    _ => format!("Take {key} out of its operator policy."),
                });
            }
        }
        steps.join(" ")
    }
}
