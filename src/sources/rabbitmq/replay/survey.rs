//! Shows a plan what is in a dead letter queue (DLQ), and writes the notes that the person who approves it must read.

use std::collections::BTreeSet;

use super::sending::WINDOW;
use super::{RabbitReplayer, classic};
use crate::intake::DeadLetter;
use crate::model::Time;
use crate::sources::rabbitmq::amqp::AmqpMessage;
use crate::sources::rabbitmq::letter::ParsedLetter;
use crate::sources::rabbitmq::peek;
use crate::sources::rabbitmq::topology::QueueType;
use crate::sources::{Candidate, Selector, SourceError, Survey};

impl RabbitReplayer {
    pub(super) async fn show_candidates(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let targets = match self.scope.dlq().kind {
            QueueType::Quorum => self.show_places(selector).await?,
            _ => self.show_messages(selector).await?,
        };
        Ok(Survey { inferred: true, notes: self.notes(&targets).await?, ..Survey::default() })
    }

    /// Reads every message of a classic DLQ. Returns the names of the targets of those that the plan takes.
    async fn show_messages(&mut self, selector: &mut dyn Selector) -> Result<BTreeSet<String>, SourceError> {
        let scope = &self.scope;
        let dlq = scope.dlq();
        let frame_limit = self.connection.frame_limit;
        let now = Time::now();
        let mut targets = BTreeSet::new();
        let mut place = 0;
        let mut show = |message: AmqpMessage| {
            let letter = ParsedLetter::read(&message, &scope.vhost, dlq, &self.source.settings.source);
            let target = scope.target_of(&message, &letter, frame_limit);
            place += 1;
            let is_taken = selector.consider(&Candidate {
                letter: &letter.dead_letter(letter.best_time(now)),
                locator: &classic::locator(message.fingerprint(self.fingerprint_key, dlq.kind), place),
                target: target.map_or("", |target| &target.label),
                replays: letter.replays,
                obstacle: target.err(),
            });
            if is_taken && let Ok(target) = target {
                targets.insert(target.name.clone());
            }
        };
        peek::read_all(&mut self.connection, &dlq.name, &mut show).await?;
        peek::release(&mut self.connection).await?;
        self.forget_newer_messages().await?;
        Ok(targets)
    }

    /// Shows one candidate for each place in a quorum DLQ, whose messages cannot all be read without harm.
    /// Returns the names of the likely targets.
    async fn show_places(&mut self, selector: &mut dyn Selector) -> Result<BTreeSet<String>, SourceError> {
        let scope = self.scope.clone();
        let label = &scope.dlq().label;
        if selector.needs_contents() {
            return Err(SourceError::Refused(format!(
                "{label} is a quorum queue, where each look at a message counts toward its delivery limit, so nothing \
                 can be selected from it: replay all of it, or its first messages with --limit"
            )));
        }
        let targets = scope.likely_targets();
        let target = if let [only] = &targets[..] { &only.label } else { "the queue that each came from" };
        let obstacle = targets.is_empty().then_some("nothing shows which queue it came from: name a target");
        let letter = &DeadLetter { queue: label, at: Time::now(), ..DeadLetter::default() };
        if let Some(mut plan) = self.start_quorum_plan().await? {
            for place in 1..=plan.depth() {
                if selector.consider(&Candidate { letter, locator: &plan.locator(place), target, replays: 0, obstacle })
                {
                    plan.size = place;
                }
            }
            self.save_quorum_plan(&plan).await?;
        }
        Ok(targets.iter().map(|target| target.name.clone()).collect())
    }

    async fn notes(&self, targets: &BTreeSet<String>) -> Result<Vec<String>, SourceError> {
        let scope = &self.scope;
        let dlq = scope.dlq();
        let label = &dlq.label;
        let is_quorum = dlq.kind == QueueType::Quorum;
        let mut notes = Vec::new();
        if self.fully_seen().await?.is_some() {
            let settle = self.source.settings.config().settle.rounded();
            notes.push(format!(
                "A message counts as a success when it has not come back {settle} after a worker took it."
            ));
        } else {
            notes.push(format!("No tap sees all that comes back to {label}, so every outcome will be unknown."));
        }
        let window = if is_quorum { scope.quorum_window() } else { WINDOW };
        notes.push(format!("If dlqd or the broker crashes, none is lost and up to {window} may be sent twice."));
        if is_quorum {
            let note = "A quorum queue cannot be searched without harm, so its messages go in order. \
                        The run stops if anyone else removes messages from the queue.";
            notes.push(note.into());
        }
        if dlq.has_consumers() {
            notes.push(format!("{label} has a consumer of its own, which may take messages first."));
        }
        for target in targets.iter().filter_map(|name| scope.vhost.queues.get(name)) {
            let target_label = &target.label;
            if target.on_cycle {
                notes.push(format!(
                    "{target_label} retries through a wait queue: rabbitmq.settle must outlast all its tries."
                ));
            } else if scope.target.is_some() && !target.targets.contains(&dlq.name) {
                notes.push(format!("What {target_label} rejects does not come back to {label}."));
            }
        }
        Ok(notes)
    }
}
