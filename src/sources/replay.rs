//! What a broker must do for a replay. The `replay` module decides which dead letters go, and how fast.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::{Feed, SourceError};
use crate::intake::DeadLetter;
use crate::model::{LetterKey, Outcome, Time};

/// One dead letter queue, opened for replay.
///
/// A plan calls only `survey`. A run opens a new replayer, and opens another after each error, pause or restart.
/// So a replayer can rely on nothing from before, except locators, receipts and what it saved in its feed.
#[async_trait]
pub trait Replayer: Send {
    /// Shows every unresolved dead letter to `selector`, in the order in which to replay them. It moves none.
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError>;

    /// Sends the items in order, and returns a delivery for each.
    ///
    /// It may stop early and answer for only the first ones, at least one. The others must be untouched, and are
    /// offered again. After a crash or an error the same items come again, marked `resent`. Then none may be lost,
    /// and none may be sent twice where the broker can prevent it.
    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError>;

    /// Works out the outcomes that the watcher does not report through `Feed::replay_ended`.
    /// `None` means that it is too early to say, or that the watcher will report this one.
    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError>;

    /// How many messages wait for a worker in `target`, where that can be known.
    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError>;

    /// Takes the items out of the queue for good, without running them. It answers as `send` does.
    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError>;

    /// Releases whatever the replayer holds on the broker.
    async fn close(&mut self) {}
}

/// The part of a plan that chooses among the dead letters of a survey.
pub trait Selector: Send {
    /// Returns true when the plan takes the candidate.
    fn consider(&mut self, candidate: &Candidate<'_>) -> bool;

    /// Whether the choice depends on a dead letter's job type, cause or time.
    /// A replayer that cannot read its queue without harm must refuse such a plan.
    fn needs_contents(&self) -> bool;

    /// The only dead letters that the plan can take, if the ledger knows which they are.
    /// A replayer that can find those directly need not show any other.
    fn sought(&self) -> Option<&SoughtLetters> {
        None
    }
}

/// Some dead letters of one queue that dlqd has seen before, and now looks for on the broker.
#[derive(Clone, Debug, Default)]
pub struct SoughtLetters {
    pub keys: BTreeSet<LetterKey>,
    /// The ids that their rows show. An id may be masked, or may not be the broker's.
    pub shown_ids: Vec<String>,
}

impl SoughtLetters {
    /// Whether the dead letter with this address is one of them.
    pub fn contains(&self, address: &str, feed: &Feed) -> bool {
        self.keys.contains(&feed.key_of(address))
    }

    /// The broker's own addresses of all of them. Returns `None` unless each row shows that address as its id.
    pub fn addresses(&self, feed: &Feed) -> Option<BTreeSet<&str>> {
        let ids = self.shown_ids.iter().map(String::as_str);
        let addresses: BTreeSet<_> = ids.filter(|id| self.contains(id, feed)).collect();
        (addresses.len() == self.keys.len()).then_some(addresses)
    }
}

/// A dead letter that a plan could take.
pub struct Candidate<'a> {
    pub letter: &'a DeadLetter<'a>,
    /// The text by which the replayer finds this same death again. It is stored, so it holds no user's id or payload.
    pub locator: &'a str,
    /// The queue or topic that it would go to.
    pub target: &'a str,
    /// How often dlqd has replayed this message before.
    pub replays: u32,
    /// Why it cannot be replayed. The phrase is the same for all that share the reason, because plans count by it.
    pub obstacle: Option<&'a str>,
}

/// What the person who approves a plan must know about the broker.
#[derive(Debug, Default)]
pub struct Survey {
    /// True when success cannot be observed, and is inferred from a message not coming back.
    pub inferred: bool,
    /// Consumers that did not fail on these messages, but would get them again. Approval must name each.
    pub other_consumers: Vec<String>,
    /// Sentences on this broker's guarantees, such as when a duplicate is possible.
    pub notes: Vec<String>,
}

/// A planned dead letter that is due to be sent or dismissed.
#[derive(Clone, Debug)]
pub struct Item {
    /// A unique id of letters, digits and hyphens. The replayed message carries it.
    pub replay_id: String,
    pub locator: String,
    /// True when an earlier call may already have dealt with it.
    pub resent: bool,
}

/// What became of an item. Each `reason` is a phrase that is the same for all that share it.
#[derive(Clone, Debug, PartialEq)]
pub enum Delivery {
    /// The broker confirmed the send or the dismissal. `receipt` is stored, and comes back in `Pending`.
    Done { receipt: String },
    /// It was no longer in the queue, for instance because someone else removed it.
    Skipped { reason: String },
    /// It is still in the queue, and dlqd left it there.
    Left { reason: String },
    /// It is no longer in the queue, and dlqd cannot tell whether an earlier call dealt with it.
    Unconfirmed,
}

/// A sent item that has no outcome yet.
#[derive(Clone, Debug)]
pub struct Pending {
    pub replay_id: String,
    pub receipt: String,
    pub sent_at: Time,
}
