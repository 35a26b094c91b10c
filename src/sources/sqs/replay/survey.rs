//! Shows a plan what is in a dead letter queue, and writes the notes that the person who approves it must read.
//!
//! A standard queue is read whole. A FIFO queue cannot be, so its plan is a number of places and a time. The run then
//! takes the first messages that came before that time.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use tokio::time::sleep;

use super::SqsReplayer;
use super::fetch::{FifoLocator, StandardLocator};
use super::send::MOST_IN_DOUBT;
use crate::intake::DeadLetter;
use crate::model::{Span, Time};
use crate::sources::recent_format::FormatNotes;
use crate::sources::sqs::hold::{MAX_HELD, Received, too_deep};
use crate::sources::sqs::letter::LetterReader;
use crate::sources::{Candidate, Selector, SourceError, Survey};

/// How far the time in a server's answer may be behind. It is rounded down to a second, and may be cached for another.
const SERVER_TIME_LAG: Span = Span::from_secs(2);

impl SqsReplayer {
    pub(super) async fn offer_candidates(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        let notes = if self.dlq.queue.is_fifo() {
            self.offer_places(selector).await?
        } else {
            self.offer_messages(selector).await?
        };
        Ok(Survey { inferred: true, notes, ..Survey::default() })
    }

    async fn offer_messages(&self, selector: &mut dyn Selector) -> Result<Vec<String>, SourceError> {
        let name = &self.dlq.queue.name;
        if self.dlq.queue.counts.total() > MAX_HELD as u64 {
            return Err(too_deep(name));
        }
        let mut reader = self.reader.lock().await;
        let hold = self.hold(&mut reader.hold).await?;
        // A run that waits for its last outcomes may be holding the messages.
        hold.release_all(&self.client).await?;

        let letters = LetterReader::new(&self.dlq, &self.source.settings.source);
        let router = self.router();
        let mut format_notes = FormatNotes::default();
        let mut unobserved_targets = BTreeSet::new();
        let offer = |received: Received| {
            if !received.is_new {
                return ControlFlow::Continue(());
            }
            letters.read(&received.message, |letter| {
                let copy = router.copy_of(letter);
                let checksum = copy.as_ref().map_or(0, |copy| self.feed.identity(copy.approved_parts()).0);
                let is_taken = letter.with_dead_letter(|dead| {
                    selector.consider(&Candidate {
                        letter: dead,
                        locator: &StandardLocator { key: received.key, checksum }.text(),
                        target: copy.as_ref().map_or("", |copy| &copy.target),
                        replays: copy.as_ref().map_or(0, |copy| copy.replays),
                        obstacle: copy.as_ref().err().copied(),
                    })
                });
                if is_taken && let Ok(copy) = copy {
                    format_notes.add(copy.note);
                    if !copy.can_return {
                        unobserved_targets.insert(copy.target);
                    }
                }
            });
            ControlFlow::Continue(())
        };
        let swept = hold.sweep(&self.client, offer).await;
        swept.and(reader.release(&self.client).await)?;

        let settle = self.source.settings.source.sqs.settle.rounded();
        let mut notes = format_notes.into_vec();
        notes.extend(unobserved_targets.iter().map(|target| self.unobserved_note(target)));
        notes.extend([
            format!("A message counts as a success when it has not come back {settle} after its last possible try."),
            format!(
                "During the run, dlqd hides all messages of {name}. An alarm on its visible messages may clear, \
                 and CloudWatch may leave the remaining ones out of its age."
            ),
            format!("If dlqd crashes, none is lost and up to {MOST_IN_DOUBT} may be sent twice."),
        ]);
        Ok(notes)
    }

    /// Shows one candidate for each place in a FIFO queue. It receives nothing.
    async fn offer_places(&self, selector: &mut dyn Selector) -> Result<Vec<String>, SourceError> {
        let name = &self.dlq.queue.name;
        if selector.needs_contents() {
            return Err(SourceError::Refused(format!(
                "{name} is a FIFO queue, which shows only the first messages of each group, so nothing can be selected \
                 from it: replay all of it, or its first messages with --limit"
            )));
        }
        // The refusals of a run should already stop its plan.
        self.hold(&mut self.reader.lock().await.hold).await?;
        // Every message that is in the queue now arrived before this time. After the wait, the depth counts all that did.
        let arrived_before = self.client.server_time() + SERVER_TIME_LAG;
        sleep(SERVER_TIME_LAG.duration()).await;
        let depth = self.describe_dlq().await?.counts.total();

        let origin = self.dlq.sole_origin();
        let target = self.target.as_deref().or(origin).unwrap_or("the queue that each came from");
        let letter = &DeadLetter { queue: name, origin, job_type: origin, at: Time::now(), ..DeadLetter::default() };
        let locator = &FifoLocator { arrived_before }.text();
        for _ in 0..depth {
            selector.consider(&Candidate { letter, locator, target, replays: 0, obstacle: None });
        }

        let settle = self.source.settings.source.sqs.settle.rounded();
        let mut notes = vec![
            "The plan has read no message. Each keeps its group and its order, and each wrapper is unwrapped when it \
             is sent. The run stops at a message that cannot be sent."
                .to_owned(),
            format!(
                "dlqd cannot see which messages come back to a FIFO queue. If {name} has grown {settle} after a stage, \
                 that many outcomes are unknown, and they may be failures."
            ),
            "If dlqd crashes, none is lost. SQS drops a second copy if dlqd is back within five minutes.".to_owned(),
        ];
        if let Some(target) = self.target.as_ref().filter(|target| !self.dlq.origins.contains(target)) {
            notes.push(self.unobserved_note(target));
        }
        Ok(notes)
    }

    fn unobserved_note(&self, target: &str) -> String {
        format!("What fails in {target} does not come back to {}, so its outcome will be unknown.", self.dlq.queue.name)
    }
}
