//! `dlqd audit`: finds the settings of a vhost that lose dead letters without any error.
//!
//! Each queue is checked according to its role. `work` and `dlq` have the checks for work queues and for dead letter
//! queues, and `routes` checks where dead letters go. This file has the checks that both share, and those for dlqd's
//! own taps. `fixes` writes the advice.

mod dlq;
mod fixes;
mod routes;
mod work;

use serde_json::json;

use super::topology::{BrokerVersion, QueueRole, QueueType, RabbitQueue, Vhost};
use super::watch::{DURABLE_PREFIX, Fit, TapPlacement, is_lasting_tap, watched_queue};
use crate::model::Finding;
use crate::sources::SourceConfig;
use crate::sources::format::queue_names::{self, NameVerdict};

/// The policy key that names a queue's dead letter exchange.
const DLX: &str = "dead-letter-exchange";

pub fn audit(vhost: &Vhost, config: &SourceConfig) -> Vec<Finding> {
    let mut findings = Vec::new();
    for queue in vhost.queues.values().filter(|queue| is_in_scope(vhost, queue, config)) {
        let mut audit = QueueAudit { vhost, queue, findings: &mut findings };
        match queue.role {
            QueueRole::Own => audit.check_tap(),
            _ if queue.effective_policy_definition.is_none() => audit.report_unknown_policy(),
            QueueRole::DeadLetters => audit.check_dead_letter_queue(),
            QueueRole::Work | QueueRole::Wait => audit.check_work_queue(),
        }
        audit.check_doubtful_name();
    }
    findings
}

/// A queue is audited when the source watches it, or watches a queue that it dead-letters into.
fn is_in_scope(vhost: &Vhost, queue: &RabbitQueue, config: &SourceConfig) -> bool {
    !config.exclude.matches(&queue.label)
        && vhost.queues_named(&queue.targets).chain([queue]).any(|queue| config.watches(&queue.label))
}

/// The audit of one queue.
struct QueueAudit<'a> {
    vhost: &'a Vhost,
    queue: &'a RabbitQueue,
    findings: &'a mut Vec<Finding>,
}

impl QueueAudit<'_> {
    /// Checks that the queue dead-letters in the way that its settings ask for.
    fn check_strategy(&mut self) {
        let queue = self.queue;
        let reject = || self.policy_command(&json!({ "overflow": "reject-publish" }));
        if queue.asks_at_least_once() && !queue.is_at_least_once() {
            let problem = "It asks for at-least-once dead-lettering without overflow reject-publish, \
                           so it runs as at-most-once and can drop dead letters.";
            self.loss("at_least_once_needs_reject_publish", problem, reject());
        } else if queue.kind == QueueType::Quorum && queue.overflow() == "reject-publish-dlx" {
            let problem = "A quorum queue treats reject-publish-dlx as drop-head: when it is full, \
                           the oldest message is dead-lettered and not the newest.";
            self.loss("reject_publish_dlx_on_quorum", problem, reject());
        }
        if queue.dead_letter_exchange().is_some() {
            self.check_ignored_strategy();
        }
    }

    /// Checks the delivery limit of a queue that has nowhere to dead-letter to.
    fn check_delivery_limit(&mut self) {
        let Some(limit) = self.queue.delivery_limit(self.vhost.version) else { return };
        let effect = format!("toward its delivery limit of {limit}, and past that the message is dropped.");
        if self.queue.role != QueueRole::DeadLetters {
            let problem = format!("Each requeue or consumer crash counts {effect}");
            self.loss("delivery_limit_without_dlx", problem, self.add_dead_letter_queue());
            return;
        }
        // From RabbitMQ 4 on, a queue has a limit unless a policy sets it to -1.
        let fix = if self.vhost.version >= BrokerVersion(4, 0) && self.queue.argument("delivery-limit").is_none() {
            self.policy_command(&json!({ "delivery-limit": -1 }))
        } else {
            self.how_to_remove(&["delivery-limit"])
        };
        let problem = format!("Each look at a dead letter, as by Get messages in the management UI, counts {effect}");
        self.loss("dlq_delivery_limit", problem, fix);
    }

    fn check_expiry(&mut self) {
        if let Some(unused) = self.queue.expires() {
            let problem = format!(
                "When it has been unused for {}, it is deleted with its messages, and none is dead-lettered.",
                unused.rounded()
            );
            self.loss("queue_expires", problem, self.how_to_remove(&["expires"]));
        }
    }

    /// Lists a queue that could be a dead letter queue, but that dlqd does not take for one.
    fn check_doubtful_name(&mut self) {
        let queue = self.queue;
        let is_doubtful = queue_names::judge(&queue.name) == NameVerdict::Doubtful;
        if is_doubtful && queue.role == QueueRole::Work && !queue.has_consumers() {
            let problem = "Its name could be that of a dead letter queue, but nothing else shows that, so dlqd does not watch it.";
            let fix = "If it holds dead letters, list it in rabbitmq.dead_letter_queues. If not, add it to exclude.";
            self.advice("not_watched", problem, fix);
        }
    }

    fn check_tap(&mut self) {
        let tap = self.queue;
        if !is_lasting_tap(tap) {
            return;
        }
        let fix = "Start the dlqd that made it, with taps on, so that it replaces or removes the tap. \
                   Or stop that dlqd and run dlqd cleanup.";
        if let Some(dlq) = self.vhost.queues.get(watched_queue(tap))
            && TapPlacement::for_dlq(self.vhost, dlq).is_ok_and(|place| place.fit(self.vhost, dlq, tap) == Fit::Unsafe)
        {
            let problem = format!(
                "This tap can be down while {} is up. Publishers and at-least-once dead letters then wait for the tap.",
                dlq.name
            );
            self.loss("unsafe_tap", problem, fix);
        } else if tap.overflow() == "reject-publish" {
            let problem = "A policy makes this tap reject messages when it is full. \
                           Publishers are then refused, and at-least-once dead letters get stuck.";
            self.loss("unsafe_tap", problem, fix);
        } else if tap.name.starts_with(DURABLE_PREFIX) && tap.depth().is_some() && tap.has_no_consumers() {
            let problem = "No dlqd is reading this durable tap. If its dead letter queue were deleted, \
                           the tap would still count as a route and hide the loss.";
            self.advice("unused_tap", problem, "Start the dlqd that made it, or run dlqd cleanup.");
        }
    }

    /// Says that the queue was not checked. A guess at its policy could give a false alarm or a false all-clear.
    fn report_unknown_policy(&mut self) {
        let problem = "It was not audited. The broker does not show its policy, \
                       and dlqd cannot evaluate the pattern of a policy that may apply to it.";
        let fix = "Audit again in a minute. If the broker's metrics collector is off, \
                   use no look-around in the patterns of policies, except a leading ^(?!...).";
        self.advice("not_audited", problem, fix);
    }

    /// Reports a setting that can lose dead letters.
    fn loss(&mut self, check: &str, problem: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(self.finding(check, problem.into(), fix.into()));
    }

    /// Reports something that does not make the audit fail.
    fn advice(&mut self, check: &str, problem: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding { advice_only: true, ..self.finding(check, problem.into(), fix.into()) });
    }

    fn finding(&self, check: &str, problem: String, fix: String) -> Finding {
        Finding { queue: self.queue.label.as_str().into(), check: check.into(), advice_only: false, problem, fix }
    }
}
