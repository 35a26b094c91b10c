//! Helpers for the cursors that the watcher and the replayer keep in the ledger.

use std::collections::BTreeMap;

use crate::sources::{Cursor, SourceError, read_cursor};

/// Makes a serializable type a cursor of version 1, which is stored as JSON.
macro_rules! json_cursor {
    ($type:ty) => {
        impl $crate::sources::Cursor for $type {
            const VERSION: u32 = 1;

            fn encode(&self) -> String {
                serde_json::json!(self).to_string()
            }

            fn decode(_version: u32, text: &str) -> Option<Self> {
                serde_json::from_str(text).ok()
            }
        }
    };
}
pub(super) use json_cursor;

/// Reads the cursor under `key` from all that the source has saved. `what` names it in an error message.
pub fn load_cursor<T: Cursor>(
    saved: &BTreeMap<String, String>,
    key: &str,
    what: &str,
) -> Result<Option<T>, SourceError> {
    match saved.get(key) {
        Some(stored) => read_cursor(what, stored),
        None => Ok(None),
    }
}
