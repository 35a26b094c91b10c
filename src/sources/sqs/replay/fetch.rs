//! Receives the messages that the items of a plan stand for.
//!
//! In a standard queue, an item names one message. dlqd keeps every message hidden that it has passed, and uncovers
//! those that are due, so the next receive gets just them. In a FIFO queue, an item is whichever message is next.

use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet};

use super::{DlqReader, SqsReplayer};
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::sqs::hold::Received;
use crate::sources::sqs::letter::LetterReader;

/// How a plan names a message of a standard queue.
pub struct StandardLocator {
    /// See `Received::key`.
    pub key: u64,
    /// A keyed hash of the target and the body that the plan showed.
    pub checksum: u64,
}

/// How a plan names a place in a FIFO queue.
pub struct FifoLocator {
    /// By the server's clock. A message that came later is not part of the plan.
    pub arrived_before: Time,
}

impl StandardLocator {
    pub fn text(&self) -> String {
        format!("{:x}.{:x}", self.key, self.checksum)
    }

    pub fn parse(text: &str) -> Result<Self, SourceError> {
        let (key, checksum) = text.split_once('.').ok_or_else(damaged_plan)?;
        let hex = |digits| u64::from_str_radix(digits, 16).map_err(|_| damaged_plan());
        Ok(Self { key: hex(key)?, checksum: hex(checksum)? })
    }
}

impl FifoLocator {
    pub fn text(&self) -> String {
        self.arrived_before.millis().to_string()
    }

    pub fn parse(text: &str) -> Result<Self, SourceError> {
        Ok(Self { arrived_before: Time::from_millis(text.parse().map_err(|_| damaged_plan())?) })
    }
}

fn damaged_plan() -> SourceError {
    SourceError::Refused("the plan is damaged: make a new one".into())
}

impl SqsReplayer {
    /// Receives the messages with these keys. One that is not found has left the queue, or someone else holds it.
    /// With no key, it reads all that has arrived since the last time.
    pub(super) async fn fetch_by_key(
        &mut self,
        reader: &mut DlqReader,
        keys: &[u64],
    ) -> Result<HashMap<u64, Received>, SourceError> {
        let hold = self.hold(&mut reader.hold).await?;
        hold.uncover(&self.client, keys).await?;
        let wanted: HashSet<_> = keys.iter().collect();
        let letters = LetterReader::new(&self.dlq, &self.source.settings.source);
        let mut found = HashMap::default();
        let collect = |received: Received| {
            // A message in the log has been sent but not deleted. It must not pass for its own copy.
            if received.is_new && !self.log.has_message(received.key) {
                letters.read(&received.message, |letter| reader.returns.examine(letter, &mut self.feed));
            }
            if !wanted.contains(&received.key) {
                return ControlFlow::Continue(());
            }
            found.insert(received.key, received);
            if found.len() < wanted.len() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        hold.sweep(&self.client, collect).await?;
        Ok(found)
    }

    /// Receives up to `most` of the next messages of a FIFO queue, in order. It finds none if the plan has none left.
    pub(super) async fn fetch_next(
        &self,
        reader: &mut DlqReader,
        locator: &FifoLocator,
        most: usize,
    ) -> Result<Vec<Received>, SourceError> {
        let hold = self.hold(&mut reader.hold).await?;
        let mut taken = Vec::new();
        let mut surplus = Vec::new();
        let collect = |received: Received| {
            let is_planned = received.message.sent_at().is_some_and(|at| at < locator.arrived_before);
            if is_planned && taken.len() < most {
                taken.push(received);
            } else if taken.is_empty() {
                // It stays hidden, and so does the rest of its group, which is newer still.
                return ControlFlow::Continue(());
            } else {
                surplus.push(received.key);
            }
            ControlFlow::Break(())
        };
        hold.sweep(&self.client, collect).await?;
        // A hidden message would block the planned ones in its group.
        hold.uncover(&self.client, &surplus).await?;
        Ok(taken)
    }
}
