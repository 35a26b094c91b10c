//! What the polled driver keeps in the ledger.
//!
//! It saves no position. After a restart it lists everything, and the ledger's identities say what was counted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Name, Time};
use crate::sources::cursor::json_cursor;
use crate::sources::{SourceError, read_cursor};

/// The state of one list. It is saved with the first of the list's deaths, or earlier.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedList {
    /// The queues whose backlog has been reported. Each key is a label, and its value the library's name for the queue.
    pub queues: BTreeMap<Name, Name>,
    /// The time since which the list holds every death. It is `None` until the backlog has been read.
    pub complete_since: Option<Time>,
}
json_cursor!(SavedList);

/// How often dlqd's replays of one job have failed.
#[derive(Serialize, Deserialize)]
pub struct ReplayFailureCount {
    pub count: u32,
    /// The latest of them, so that a crash does not make it count twice.
    pub replay_id: String,
    pub at: Time,
}
json_cursor!(ReplayFailureCount);

impl SavedList {
    /// The ledger's key for a list of the library with this name.
    pub fn key(library: &str, list: &str) -> String {
        format!("polled/{library}/{list}")
    }

    /// The saved lists of one library, by their keys.
    pub fn all(saved: &BTreeMap<String, String>, library: &str) -> Result<BTreeMap<String, Self>, SourceError> {
        let prefix = Self::key(library, "");
        let mut lists = BTreeMap::new();
        for (key, stored) in saved {
            if let Some(list) = key.strip_prefix(&prefix) {
                lists
                    .insert(list.to_owned(), read_cursor(&format!("the state of {list}"), stored)?.unwrap_or_default());
            }
        }
        Ok(lists)
    }
}
