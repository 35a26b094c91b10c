use std::collections::BTreeSet;

use super::Replay;
use super::sending::WINDOW;
use crate::intake::DeadLetter;
use crate::model::Time;
use crate::sources::rabbitmq::amqp::Message;
use crate::sources::rabbitmq::letter::Letter;
use crate::sources::rabbitmq::topology::Kind;
use crate::sources::rabbitmq::watch::Saved;
use crate::sources::{Candidate, Selector, SourceError, Survey};

impl Replay {
    /// What a locator starts with. Messages with the same bytes share it, and any of them will do for another.
    pub(super) fn mark(&self, message: Option<&Message>) -> String {
        match message.filter(|_| self.scope.queue().kind == Kind::Classic) {
            Some(message) => format!("{:016x}", message.fingerprint(self.feed.identity("fingerprint").0)),
            None => "head".into(),
        }
    }

    pub(super) async fn show_candidates(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let scope = self.scope.clone();
        let queue = scope.queue();
        let settle = self.source.settings.config().settle.rounded();
        let head_only = queue.kind == Kind::Quorum;
        if head_only && selector.needs_contents() {
            return Err(SourceError::Refused(format!(
                "{} is a quorum queue, where each look at a message counts toward its delivery limit, so nothing \
                 can be selected from it: replay all of it, or its first messages with --limit",
                queue.label
            )));
        }
        let targets = if head_only { self.show_places(selector).await? } else { self.show_messages(selector).await? };

        let tapped = Saved::of(&self.feed.saved().await?, &queue.label).is_some_and(|saved| saved.cover.is_some());
        let mut notes = vec![if tapped {
            format!("A message counts as a success when it has not come back {settle} after a worker took it.")
        } else {
            format!("No tap sees all that comes back to {}, so every outcome will be unknown.", queue.label)
        }];
        let doubled = if head_only { 1 } else { WINDOW };
        notes.push(format!("If dlqd or the broker crashes, none is lost and up to {doubled} may be sent twice."));
        if head_only {
            notes.push("A quorum queue cannot be searched without harm, so its messages go in order, unread.".into());
        }
        if queue.has_consumers() {
            notes.push(format!("{} has a consumer of its own, which may take messages first.", queue.label));
        }
        for target in targets.iter().filter_map(|name| scope.vhost.queues.get(name)) {
            let label = &target.label;
            if target.on_cycle {
                notes
                    .push(format!("{label} retries through a wait queue: rabbitmq.settle must outlast all its tries."));
            } else if scope.target.is_some() && !target.targets.contains(&queue.name) {
                notes.push(format!("What {label} rejects does not come back to {}.", queue.label));
            }
        }
        Ok(Survey { inferred: true, notes, ..Survey::default() })
    }

    /// Returns the names of the targets of those that were wanted.
    async fn show_messages(&mut self, selector: &mut dyn Selector) -> Result<BTreeSet<String>, SourceError> {
        let scope = self.scope.clone();
        let now = Time::now();
        let mut targets = BTreeSet::new();
        self.walk.release(&mut self.connection).await?;
        let mut place = 0_u64;
        while let Some(message) = self.walk.next(&mut self.connection).await? {
            let letter = Letter::read(&message, &scope.vhost, scope.queue(), &self.source.settings.source);
            let target = scope.target_of(&message, &letter, self.connection.frame_limit);
            place += 1;
            let candidate = Candidate {
                letter: &letter.dead_letter(letter.best_time(now)),
                locator: &format!("{}-{place}", self.mark(Some(&message))),
                target: target.map_or("", |target| &target.label),
                replays: letter.replays,
                obstacle: target.err(),
            };
            if let (true, Ok(target)) = (selector.consider(&candidate), target) {
                targets.insert(target.name.clone());
            }
        }
        self.walk.release(&mut self.connection).await?;
        Ok(targets)
    }

    /// One candidate for each place in the queue, without reading any message.
    async fn show_places(&mut self, selector: &mut dyn Selector) -> Result<BTreeSet<String>, SourceError> {
        let scope = self.scope.clone();
        let queue = scope.queue();
        let targets = scope.likely_targets();
        let target = if let [only] = &targets[..] { &only.label } else { "the queue that each came from" };
        let obstacle = targets.is_empty().then_some("nothing shows which queue it came from: name a target");
        let letter = &DeadLetter { queue: &queue.label, at: Time::now(), ..DeadLetter::default() };
        for place in 1..=self.connection.usage(&queue.name).await?.ready {
            let locator = &format!("{}-{place}", self.mark(None));
            selector.consider(&Candidate { letter, locator, target, replays: 0, obstacle });
        }
        Ok(targets.iter().map(|target| target.name.clone()).collect())
    }
}
