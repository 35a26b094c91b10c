//! The state that a source keeps in the ledger, such as how far it has read.
//!
//! Each kind of cursor has a version of its own, so that a release which changes one kind keeps all the others.

use std::collections::BTreeMap;

use tracing::error;

use super::SourceError;

/// A value that a source saves with `Feed::save_cursor`, and reads back with [`read_cursor`].
pub trait Cursor: Sized {
    /// The version that `encode` writes. Raise it when an older release could not read the new text.
    const VERSION: u32;

    /// The text to store. It must hold no user's id or payload.
    fn encode(&self) -> String;

    /// Reads the text of any version from 1 to `VERSION`. Returns `None` when the text is damaged.
    fn decode(version: u32, text: &str) -> Option<Self>;
}

/// Version 1 is stored as it is. A later version starts with its number, as in `@2 text`.
pub(super) fn with_version<T: Cursor>(cursor: &T) -> String {
    match T::VERSION {
        1 => cursor.encode(),
        version => format!("@{version} {}", cursor.encode()),
    }
}

/// Reads a stored cursor. `what` names it in messages, as in "the position in the queue orders".
///
/// A cursor from a newer release is an error, because writing over it would lose what that release knows.
/// A damaged cursor is logged and gives `None`, because watching from the start is better than not watching.
pub fn read_cursor<T: Cursor>(what: &str, stored: &str) -> Result<Option<T>, SourceError> {
    let (version, text) = split_version(stored).unwrap_or((1, stored));
    if version > T::VERSION {
        return Err(SourceError::Config(format!(
            "a newer release of dlqd saved {what} (version {version}, and this release reads up to {}): upgrade dlqd",
            T::VERSION
        )));
    }
    let cursor = T::decode(version, text);
    if cursor.is_none() {
        error!("the ledger's record of {what} is damaged. dlqd starts again without it, so counts may be off");
    }
    Ok(cursor)
}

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

fn split_version(stored: &str) -> Option<(u32, &str)> {
    let (version, text) = stored.strip_prefix('@')?.split_once(' ')?;
    Some((version.parse().ok()?, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Version 1 counted seconds, and version 2 counts milliseconds.
    #[derive(Debug, PartialEq)]
    struct Millis(u64);

    impl Cursor for Millis {
        const VERSION: u32 = 2;

        fn encode(&self) -> String {
            self.0.to_string()
        }

        fn decode(version: u32, text: &str) -> Option<Self> {
            let scale = if version == 1 { 1000 } else { 1 };
            Some(Self(text.parse::<u64>().ok()? * scale))
        }
    }

    #[test]
    fn a_cursor_is_read_in_the_version_that_wrote_it() {
        assert_eq!(read_cursor("the time", &with_version(&Millis(7))).unwrap(), Some(Millis(7)));
        assert_eq!(read_cursor("the time", "7").unwrap(), Some(Millis(7000)));
    }

    #[test]
    fn a_newer_cursor_is_refused_and_a_damaged_one_is_given_up() {
        let error = read_cursor::<Millis>("the time", "@3 7").unwrap_err().to_string();
        assert!(error.contains("newer release") && error.contains("the time"), "{error}");
        assert_eq!(read_cursor::<Millis>("the time", "@2 seven").unwrap(), None);
    }
}
