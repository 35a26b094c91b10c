//! The status of a dead letter, and the changes to it that sources and replays report.

use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::SelectionError;
use crate::model::{LetterKey, Name, Outcome, Time};

/// Where a dead letter is now. The ledger stores the position of each variant, so add new ones at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LetterStatus {
    /// It is in the dead letter queue.
    Dead,
    /// It was sent to be run again, by dlqd or by anyone else. If it fails again, that death has a row of its own.
    Replayed,
    /// dlqd took it out of the queue without running it.
    Dismissed,
    /// It left the queue in some other way, such as by a purge or by the broker's retention.
    Gone,
    /// dlqd cannot tell whether it is still in the queue.
    Unknown,
}

impl LetterStatus {
    pub const ALL: [Self; 5] = [Self::Dead, Self::Replayed, Self::Dismissed, Self::Gone, Self::Unknown];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Dead => "dead",
            Self::Replayed => "replayed",
            Self::Dismissed => "dismissed",
            Self::Gone => "gone",
            Self::Unknown => "unknown",
        }
    }

    /// Whether the dead letter may still be in its queue.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Dead | Self::Unknown)
    }
}

impl FromStr for LetterStatus {
    type Err = SelectionError;

    fn from_str(name: &str) -> Result<Self, SelectionError> {
        let problem = || SelectionError("the status must be dead, replayed, dismissed, gone or unknown".into());
        super::selection::choice(name).ok_or_else(problem)
    }
}

/// How many dead letters have each status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StatusCounts {
    pub dead: u64,
    pub replayed: u64,
    pub dismissed: u64,
    pub gone: u64,
    pub unknown: u64,
}

impl StatusCounts {
    pub fn add(&mut self, status: LetterStatus, count: u64) {
        match status {
            LetterStatus::Dead => self.dead += count,
            LetterStatus::Replayed => self.replayed += count,
            LetterStatus::Dismissed => self.dismissed += count,
            LetterStatus::Gone => self.gone += count,
            LetterStatus::Unknown => self.unknown += count,
        }
    }

    pub fn of(&self, status: LetterStatus) -> u64 {
        [self.dead, self.replayed, self.dismissed, self.gone, self.unknown][status as usize]
    }

    pub fn total(&self) -> u64 {
        self.dead + self.replayed + self.dismissed + self.gone + self.unknown
    }
}

/// News about the dead letters of one queue. It concerns only the deaths that were reported before it.
///
/// The ledger stores it in a binary form until it is applied, so add new variants at the end, here and below.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StatusChange {
    /// Something happened to one dead letter. If the job has died several times, this is about its latest death.
    One { target: LetterTarget, update: RowUpdate, at: Time },
    /// Every open dead letter now has this status.
    All(LetterStatus),
    /// The queue holds exactly these, sorted. So they are dead, and every other open dead letter is gone.
    Listed(Vec<LetterKey>),
    /// The open dead letters with keys in these ranges now have this status. The ranges are sorted and do not overlap.
    Ranges(Vec<Range<LetterKey>>, LetterStatus),
    /// Like `Listed`, but a listed dead letter that was gone is dead again.
    Relisted(Vec<LetterKey>),
    /// The dead letters in these ranges that others had replayed are dead again, because a replay group has moved back.
    Returned(Vec<Range<LetterKey>>),
    /// Only in the ledger, which stores the keys of a list in parts like this. An empty `Listed` or `Relisted` ends them.
    FirstKeys(Vec<LetterKey>),
}

/// A change, and its place among the facts of a batch.
#[derive(Debug)]
pub struct PlacedChange {
    /// How many facts come before it.
    pub position: usize,
    /// The name that the source has in the journal.
    pub source: Name,
    pub queue: Name,
    pub change: StatusChange,
}

/// How a change names its dead letter.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LetterTarget {
    Key(LetterKey),
    /// The masked id of the job or message.
    Id(String),
}

/// What happened to one dead letter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RowUpdate {
    /// The source saw it leave the queue.
    Left(LetterStatus),
    /// A run of dlqd replayed or dismissed it. A death that dlqd first saw at `sent_after` or later is another death.
    Sent { status: LetterStatus, replay_id: String, sent_after: Time },
    /// A replay by someone else has ended.
    ReplayEnded(Outcome),
}
