//! A dead letter's row as the API, the commands and the page show it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{LetterStatus, SelectionError};
use crate::model::{CauseId, LetterKey, Name, Nature, Time};

const ID_PREFIX: &str = "dl_";

/// The id of a row, such as `dl_42`. Rows are numbered in the order in which dlqd saw them, and no number is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String", into = "String")]
#[schema(value_type = String, example = "dl_42")]
pub struct LetterId(pub i64);

/// One death of a job or message. All its text is masked.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LetterView {
    pub id: LetterId,
    pub status: LetterStatus,
    pub source: Name,
    /// The dead letter queue.
    pub queue: Name,
    /// The queue or topic that producers write to, where that is another.
    pub origin: Option<Name>,
    pub job_type: Name,
    /// The id of the job or message. If it is masked, it ends in `~` and a keyed hash, as a masked field does.
    pub job_id: Option<String>,
    pub cause: CauseId,
    pub cause_title: String,
    pub nature: Nature,
    /// The class of the root exception.
    pub error_class: Option<String>,
    /// The error message. It is empty when none was recorded.
    pub error: String,
    pub attempts: Option<u32>,
    pub enqueued_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    pub died_at: Time,
    /// When dlqd learned of it.
    pub seen_at: Time,
    /// True when it was already in the queue when dlqd first watched it.
    pub backlog: bool,
    /// The version of its producer or its schema.
    pub version: Option<Name>,
    /// The payload fields that the source's `keep` setting names.
    pub fields: BTreeMap<String, String>,
    /// How its broker finds it. `Death::detail` has the same key when the message is read again.
    #[serde(skip)]
    pub key: Option<LetterKey>,
}

/// A part of a list of dead letters, newest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct LetterPage {
    pub letters: Vec<LetterView>,
    /// The value of `before` that gives the next page. Null on the last page.
    pub next: Option<LetterId>,
    /// How many rows the whole list has. Null when counting them would mean reading them all.
    pub total: Option<u64>,
}

/// Everything that dlqd knows about one dead letter.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LetterDetail {
    #[serde(flatten)]
    pub letter: LetterView,
    pub stack: Option<String>,
    /// True when its own stack trace was not kept, and `stack` is that of another dead letter with the same cause.
    pub stack_is_example: bool,
    /// The deaths and replays of the same job in the same queue, oldest first.
    pub history: Vec<HistoryEntry>,
}

/// One thing that happened to a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HistoryEntry {
    pub at: Time,
    pub what: HistoryKind,
    /// The row of the death that it belongs to.
    pub letter: LetterId,
    /// The id of dlqd's replay or dismissal, if it was dlqd's.
    pub replay: Option<String>,
    /// The error, for a death.
    pub error: Option<String>,
}

/// The kinds of entry in a job's history. The ledger stores their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HistoryKind {
    Died,
    Replayed,
    Dismissed,
    Gone,
    ReplaySucceeded,
    ReplayFailed,
    /// The replay was sent, but dlqd could not see how it ended.
    ReplayUnknown,
}

impl HistoryEntry {
    /// What happened, as a phrase such as "replayed by dlqd".
    pub fn describe(&self) -> &'static str {
        match self.what {
            HistoryKind::Died => "died",
            HistoryKind::Replayed if self.replay.is_some() => "replayed by dlqd",
            HistoryKind::Replayed => "replayed by another tool",
            HistoryKind::Dismissed => "dismissed",
            HistoryKind::Gone => "left the queue",
            HistoryKind::ReplaySucceeded => "the replay succeeded",
            HistoryKind::ReplayFailed => "the replay failed",
            HistoryKind::ReplayUnknown => "the outcome of the replay is unknown",
        }
    }
}

/// The names of the fields in recent payloads of one source, which keeps none of them yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PayloadFields {
    pub source: Name,
    /// Each name as the lookup that finds it, such as `customer.id`.
    pub names: Vec<String>,
    /// The line for the source's table in the config that keeps one of them.
    pub config_line: String,
}

impl PayloadFields {
    /// Returns `None` if there are no names.
    pub fn new(source: Name, names: Vec<String>) -> Option<Self> {
        let looks_like_id = |name: &&String| name.to_lowercase().ends_with("id");
        // Where the payload is a whole job, as in Sidekiq, only its arguments are the application's own.
        let arguments: Vec<&String> = names.iter().filter(|name| name.starts_with("args.")).collect();
        let candidates = if arguments.is_empty() { names.iter().collect() } else { arguments };
        let lookup = candidates.iter().copied().find(looks_like_id).or(candidates.first().copied())?;
        let label = lookup.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let config_line = format!("keep = {{ {label} = {} }}", serde_json::Value::from(lookup.as_str()));
        Some(Self { source, names, config_line })
    }
}

impl FromStr for LetterId {
    type Err = SelectionError;

    fn from_str(text: &str) -> Result<Self, SelectionError> {
        let number = text.strip_prefix(ID_PREFIX).and_then(|digits| digits.parse().ok()).filter(|number| *number >= 0);
        number.map(Self).ok_or_else(|| SelectionError(format!("the id of a row looks like {ID_PREFIX}42")))
    }
}

impl TryFrom<String> for LetterId {
    type Error = SelectionError;

    fn try_from(text: String) -> Result<Self, SelectionError> {
        text.parse()
    }
}

impl From<LetterId> for String {
    fn from(id: LetterId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for LetterId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{ID_PREFIX}{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_suggested_field_is_an_id_of_the_application() {
        let line = |names: &[&str]| {
            PayloadFields::new("main".into(), names.iter().map(ToString::to_string).collect()).unwrap().config_line
        };
        assert_eq!(line(&["total", "order.id"]), r#"keep = { order_id = "order.id" }"#);
        assert_eq!(line(&["class", "jid", "args.0"]), r#"keep = { args_0 = "args.0" }"#);
    }
}
