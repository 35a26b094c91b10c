//! Finds keys, such as `password` or `first_name`, that mark the value after them as secret or personal.
//!
//! The scanner in `mod.rs` asks about every word, so this file's job is to answer fast. `phrases.toml` lists the keys.
//! When a word is a key, `keyed_values.rs` or `echoes.rs` finds its value.

use std::sync::LazyLock;

use serde::Deserialize;

use super::echoes::{self, Echo};
use super::{MaskKind, MaskedSpan, PHRASES, keyed_values, placeholder_len};
use crate::causes::chars::{before, byte};

/// What a key says about the value after it.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyKind {
    /// The value is secret, even if it is a plain word.
    Password,
    /// The value is secret. In a sentence, it must also look like a token.
    Token,
    /// The value is secret only when it is plainly assigned, as in `session=x`.
    Setting,
    /// The value is secret only in a URL's query, or when it is long and random.
    Parameter,
    /// The HTTP header. Its scheme stays readable.
    Authorization,
    /// The HTTP header, or a cookie's value.
    Cookie,
    /// The value is personal, also after a colon in a sentence.
    Personal(MaskKind),
    /// The value is personal only when it is plainly assigned.
    Assigned(MaskKind),
    /// The value is personal when it is quoted and reads like a person's name or a street.
    Name,
    /// A payload follows, which a database or a framework repeats.
    Echo(Echo),
}

/// The size of the index. With about 130 keys, few other words share a slot with one.
const SLOTS: usize = 4096;

static INDEX: LazyLock<KeyIndex> = LazyLock::new(KeyIndex::new);

/// Finds the keys that a word may be, by a hash of its last three bytes. It rejects most words with one lookup.
struct KeyIndex {
    /// For each hash, a position in `lists`. The first list is empty.
    list_by_ending: [u16; SLOTS],
    /// The keys that share a hash, in the order of `PHRASES.keys`.
    lists: Vec<Vec<IndexedKey>>,
}

struct IndexedKey {
    name: &'static str,
    kind: KeyKind,
}

impl KeyIndex {
    fn new() -> Self {
        let mut index = Self { list_by_ending: [0; SLOTS], lists: vec![Vec::new()] };
        for group in &PHRASES.keys {
            for name in group.names.iter() {
                let slots = match *name.as_bytes() {
                    // A last word of two letters may follow a separator, or be joined to the word before.
                    [.., joined, b' ', b, c] => vec![slot(joined, b, c), slot(b' ', b, c)],
                    [.., a, b, c] => vec![slot(a, b, c)],
                    [b, c] => vec![slot(b' ', b, c)],
                    _ => Vec::new(),
                };
                for slot in slots {
                    index.add(slot, IndexedKey { name, kind: group.kind });
                }
            }
        }
        index
    }

    fn add(&mut self, slot: usize, key: IndexedKey) {
        if self.list_by_ending[slot] == 0 {
            self.list_by_ending[slot] = self.lists.len() as u16;
            self.lists.push(Vec::new());
        }
        self.lists[usize::from(self.list_by_ending[slot])].push(key);
    }
}

impl KeyKind {
    /// Returns whether the key can apply when only a space and another word follow it.
    fn applies_in_sentences(self) -> bool {
        matches!(self, Self::Password | Self::Token | Self::Parameter | Self::Echo(Echo::JsonSnippet))
    }
}

/// Hashes the last three bytes of a word to 12 bits, ignoring case. All separators count as a space.
fn slot(a: u8, b: u8, c: u8) -> usize {
    let a = if a < b'A' || a == b'_' { b' ' } else { a };
    ((u32::from_le_bytes([a, b, c, 0]) | 0x20_2020).wrapping_mul(0x9e37_79b1) >> 20) as usize
}

/// Returns the value to mask, if the word that ends at `end` is the end of a key.
#[inline(always)]
pub fn find(text: &[u8], end: usize) -> Option<MaskedSpan> {
    let &[.., b, c] = &text[..end] else { return None };
    let list = INDEX.list_by_ending[slot(byte(text, end.wrapping_sub(3)), b, c)];
    let name_goes_on = matches!(byte(text, end), b'.' | b'/' | b'_' | b'-') && c != b'N';
    if list == 0 || name_goes_on { None } else { find_among(text, end, &INDEX.lists[usize::from(list)]) }
}

fn find_among(text: &[u8], end: usize, keys: &[IndexedKey]) -> Option<MaskedSpan> {
    let is_in_sentence = byte(text, end) == b' ' && byte(text, end + 1).is_ascii_alphanumeric();
    let mut possible = keys.iter().filter(|key| !is_in_sentence || key.kind.applies_in_sentences());
    let (start, kind) = possible.find_map(|key| Some((key_start(text, end, key.name)?, key.kind)))?;
    let found = match kind {
        KeyKind::Echo(echo) => echoes::find(text, start..end, echo)?,
        kind => keyed_values::find(text, start..end, kind)?,
    };
    let is_already_masked = placeholder_len(&text[found.range.start..]) == Some(found.range.len());
    if is_already_masked { None } else { Some(found) }
}

/// Returns where `key` starts, if the text before `end` spells it.
fn key_start(text: &[u8], end: usize, key: &str) -> Option<usize> {
    let mut at = end;
    for wanted in key.bytes().rev() {
        match before(text, at) {
            b' ' | b'_' | b'-' | b'.' if wanted == b' ' => at -= 1,
            _ if wanted == b' ' => {}
            found if found.to_ascii_lowercase() == wanted => at -= 1,
            _ => return None,
        }
    }
    let previous = before(text, at);
    let starts_word = !previous.is_ascii_alphabetic() || previous.is_ascii_lowercase() && text[at].is_ascii_uppercase();
    (starts_word || PHRASES.joined_keys.has(key)).then_some(at)
}
