//! What a broker must do for a replay. Selection, staging and the record are not its concern.

use async_trait::async_trait;

use super::SourceError;
use crate::intake::DeadLetter;
use crate::model::{Outcome, Time};

/// One dead letter queue, opened for replay. A plan calls only `survey`. A run opens a new
/// replayer, also after an error, a pause or a restart, so it can rely on nothing but locators and receipts.
#[async_trait]
pub trait Replayer: Send {
    /// Shows every unresolved dead letter in the queue, in the order in which to replay them, and
    /// moves none. `wanted` answers whether the plan takes it, so that the survey can describe just those.
    async fn survey(
        &mut self,
        wanted: &mut (dyn for<'a> FnMut(&Candidate<'a>) -> bool + Send),
    ) -> Result<Survey, SourceError>;

    /// Sends the items, in the survey's order, and answers for each. After a crash or an error the
    /// same items come again, marked `resent`: none may be lost, and none doubled where the broker can prevent it.
    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError>;

    /// Judges sent items whose outcome the watcher has not reported through `Feed::replay_ended`.
    /// `None` means that it is too early to say. Answer for an item only if the watcher will not.
    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError>;

    /// How many messages wait for a worker in `target`, where that can be known.
    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError>;

    /// Takes the items out of the queue's depth for good, without running them.
    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError>;

    /// Releases whatever the replayer holds on the broker.
    async fn close(&mut self) {}
}

pub struct Candidate<'a> {
    pub letter: &'a DeadLetter<'a>,
    /// Finds this very death again. It is stored, so it must not hold a user's id or payload.
    pub locator: &'a str,
    /// The queue or topic that it would go to.
    pub target: &'a str,
    /// How often dlqd has replayed this message before.
    pub replays: u32,
    /// Why it cannot be replayed, as a phrase that is the same for all that share the reason.
    pub obstacle: Option<&'a str>,
}

/// What the person who approves the plan must know.
#[derive(Debug, Default)]
pub struct Survey {
    /// Success is not observed, only inferred from a message not coming back.
    pub inferred: bool,
    /// Set when the candidates stand for messages that could not be read, so that only the first so many can be
    /// taken. A plan that selects in any other way is refused with this reason and alternative.
    pub head_only: Option<String>,
    /// Consumer groups, other than the one that failed, that would get the messages again.
    pub other_groups: Vec<String>,
    /// Sentences on this broker's guarantees, such as when a duplicate is possible.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Item {
    /// Unique, of letters, digits and hyphens. The replayed message carries it.
    pub replay_id: String,
    pub locator: String,
    /// An earlier `send` may already have dealt with it.
    pub resent: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Delivery {
    /// `receipt` comes back in `Pending`. It is stored, like a locator.
    Done { receipt: String },
    /// Nothing moved, for instance because someone else removed the message. A phrase, as for an obstacle.
    Skipped { reason: String },
}

#[derive(Clone, Debug)]
pub struct Pending {
    pub replay_id: String,
    pub receipt: String,
    pub sent_at: Time,
}
