//! Loads the tables of phrases that masking, grouping and nature use.
//!
//! Each table is a TOML file beside the code that reads it, and is compiled into the program. The comments in the
//! file say what each list means.

use std::ops::Deref;

use config::{Config, File, FileFormat};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Parses a built-in table. The unit tests load every table, so a mistake in one cannot reach a release.
pub fn load<T: DeserializeOwned>(toml: &str) -> T {
    let table = Config::builder().add_source(File::from_str(toml, FileFormat::Toml)).build();
    table.and_then(Config::try_deserialize).expect("a built-in table of phrases is valid")
}

/// One list of a table. Every comparison is exact, so case and spaces count.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Phrases(Vec<String>);

impl Phrases {
    /// Returns whether `text` is one of the phrases.
    pub fn has(&self, text: impl AsRef<[u8]>) -> bool {
        self.iter().any(|phrase| phrase.as_bytes() == text.as_ref())
    }

    /// Returns whether `text` starts with one of the phrases.
    pub fn any_starts(&self, text: impl AsRef<[u8]>) -> bool {
        let text = text.as_ref();
        // Comparing the first byte alone is much faster, and rejects most phrases.
        self.iter().map(String::as_bytes).any(|phrase| phrase.first() == text.first() && text.starts_with(phrase))
    }

    /// Returns the rest of `text`, if it starts with one of the phrases.
    pub fn strip_from<'a>(&self, text: &'a str) -> Option<&'a str> {
        let mut candidates = self.iter().filter(|phrase| phrase.as_bytes().first() == text.as_bytes().first());
        candidates.find_map(|phrase| text.strip_prefix(phrase.as_str()))
    }

    /// Returns whether `text` ends with one of the phrases.
    pub fn any_ends(&self, text: impl AsRef<[u8]>) -> bool {
        self.iter().any(|phrase| text.as_ref().ends_with(phrase.as_bytes()))
    }

    /// Returns whether one of the phrases occurs anywhere in `text`.
    pub fn any_in(&self, text: &str) -> bool {
        self.iter().any(|phrase| text.contains(phrase.as_str()))
    }
}

impl Deref for Phrases {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}
