//! Shows a plan what is in a dead letter queue (DLQ), and writes the notes that the person who approves it must read.

use std::collections::BTreeSet;

use super::scope::{ReplayRoute, ReplayableLetter};
use super::sending::WINDOW;
use super::{RabbitReplayer, classic};
use crate::intake::DeadLetter;
use crate::model::Time;
use crate::sources::rabbitmq::amqp::AmqpMessage;
use crate::sources::rabbitmq::peek;
use crate::sources::rabbitmq::topology::QueueType;
use crate::sources::recent_format::FormatNotes;
use crate::sources::{Candidate, Selector, SourceError, Survey};

/// What a survey has found out about the messages that the plan takes.
#[derive(Default)]
pub struct SurveyFindings {
    /// The names of the queues that they go to.
    targets: BTreeSet<String>,
    /// Sentences on what is sent for them.
    notes: FormatNotes,
}

impl SurveyFindings {
    fn add(&mut self, route: &ReplayRoute<'_>) {
        self.targets.insert(route.target.name.clone());
        self.notes.add(route.message.note.clone());
    }
}

impl RabbitReplayer {
    pub(super) async fn show_candidates(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let findings = match self.scope.dlq().kind {
            QueueType::Quorum => self.show_places(selector).await?,
            _ => self.show_messages(selector).await?,
        };
        let mut notes = findings.notes.into_vec();
        notes.extend(self.notes(&findings.targets).await?);
        Ok(Survey { inferred: true, notes, ..Survey::default() })
    }

    /// Reads every message of a classic DLQ.
    async fn show_messages(&mut self, selector: &mut dyn Selector) -> Result<SurveyFindings, SourceError> {
        let mut turn = self.take_turn().await;
        let scope = &self.scope;
        let dlq = scope.dlq();
        let frame_limit = self.connection.frame_limit;
        let key = self.fingerprint_key;
        let now = Time::now();
        let mut findings = SurveyFindings::default();
        let mut place = 0;
        let mut show = |message: AmqpMessage| {
            let ReplayableLetter { letter, route } = scope.examine(&message, &self.source.settings.source, frame_limit);
            let checksum = route.as_ref().ok().and_then(|route| route.checksum(key));
            place += 1;
            let is_taken = selector.consider(&Candidate {
                letter: &letter.dead_letter(letter.best_time(now)),
                locator: &classic::locator(message.fingerprint(key, dlq.kind), place, checksum),
                target: route.as_ref().map_or("", |route| route.target.label.as_str()),
                replays: letter.replays,
                obstacle: route.as_ref().err().copied(),
            });
            if is_taken && let Ok(route) = &route {
                findings.add(route);
            }
        };
        peek::read_all(&mut self.connection, &dlq.name, &mut show).await?;
        peek::release(&mut self.connection).await?;
        if let Some(news) = &mut turn {
            self.note_plan(news);
        }
        self.forget_newer_messages().await?;
        Ok(findings)
    }

    /// Says what the first message of a quorum DLQ shows about the plan. It is the only one that a plan reads.
    pub(super) fn examine_head(&self, head: &AmqpMessage) -> SurveyFindings {
        let mut findings = SurveyFindings::default();
        match self.scope.examine(head, &self.source.settings.source, self.connection.frame_limit).route {
            Ok(route) => findings.add(&route),
            Err(obstacle) => {
                findings.notes.add(Some(format!("A replay would stop at the first message, because {obstacle}.")));
            }
        }
        findings
    }

    /// Returns a hash of the config that says how the DLQ's messages are read.
    pub(super) fn format_checksum(&self) -> u64 {
        self.feed.identity(format!("{:?}", self.scope.dlq().format)).0
    }

    /// Shows one candidate for each place in a quorum DLQ, whose messages cannot all be read without harm.
    async fn show_places(&mut self, selector: &mut dyn Selector) -> Result<SurveyFindings, SourceError> {
        let scope = self.scope.clone();
        let label = &scope.dlq().label;
        if selector.needs_contents() {
            return Err(SourceError::Refused(format!(
                "{label} is a quorum queue, where each look at a message counts toward its delivery limit, so nothing \
                 can be selected from it: replay all of it, or its first messages with --limit"
            )));
        }
        let Some((mut plan, mut findings)) = self.start_quorum_plan().await? else {
            return Ok(SurveyFindings::default());
        };
        plan.format_checksum = self.format_checksum();
        let likely = scope.likely_targets();
        findings.targets.extend(likely.iter().map(|target| target.name.clone()));
        let target = match &likely[..] {
            [only] if findings.targets.len() == 1 => only.label.as_str(),
            _ => "the queue that each came from",
        };
        let obstacle = findings.targets.is_empty().then_some("nothing shows which queue it came from: name a target");
        let letter = &DeadLetter { queue: label, at: Time::now(), ..DeadLetter::default() };
        for place in 1..=plan.depth() {
            if selector.consider(&Candidate { letter, locator: &plan.locator(place), target, replays: 0, obstacle }) {
                plan.size = place;
            }
        }
        self.save_quorum_plan(&plan).await?;
        Ok(findings)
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
            notes.push(format!("dlqd does not see all that comes back to {label}, so every outcome will be unknown."));
        }
        let window = if is_quorum { scope.quorum_window() } else { WINDOW };
        notes.push(format!("If dlqd or the broker crashes, none is lost and up to {window} may be sent twice."));
        if is_quorum {
            let note = "A quorum queue cannot be searched without harm, so its messages go in order. \
                        The run stops if anyone else removes messages from the queue.";
            notes.push(note.into());
            let note = "The plan has read only the first message. Each wrapper is unwrapped when it is sent, \
                        and the run stops at one that cannot be.";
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
