//! Splits text into the words that a search finds, and hashes words and values into the terms of the ledger's index.
//!
//! The index stores the hashes, so a change here needs a migration that builds it again.

use crate::intake::comparable_value;

/// From here on come the scripts of East Asia, which put no spaces between words. Each character counts as a word.
const FIRST_UNSPACED: char = '\u{2e80}';

/// The terms of the words in `text`. A word is a run of letters and digits.
pub fn terms(text: &str) -> impl Iterator<Item = u64> {
    let is_ascii = text.is_ascii();
    let mut rest = text;
    std::iter::from_fn(move || {
        let (word, after) = if is_ascii { split_ascii_word(rest)? } else { split_word(rest)? };
        rest = after;
        Some(term(word))
    })
}

/// The first word of a text, and what follows it.
fn split_word(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start_matches(|letter: char| !letter.is_alphanumeric());
    let first = text.chars().next()?;
    let length = if first >= FIRST_UNSPACED {
        first.len_utf8()
    } else {
        text.find(|letter: char| !letter.is_alphanumeric() || letter >= FIRST_UNSPACED).unwrap_or(text.len())
    };
    Some(text.split_at(length))
}

/// The same as `split_word`, but faster. Nearly every error is ASCII, and each is split for the index.
fn split_ascii_word(text: &str) -> Option<(&str, &str)> {
    let text = &text[text.bytes().position(|byte| byte.is_ascii_alphanumeric())?..];
    Some(text.split_at(text.bytes().position(|byte| !byte.is_ascii_alphanumeric()).unwrap_or(text.len())))
}

/// The term of a word. Upper and lower case give the same one.
pub fn term(word: &str) -> u64 {
    if word.is_ascii() {
        hash(word.bytes().map(|byte| byte.to_ascii_lowercase()))
    } else {
        hash(word.to_lowercase().bytes())
    }
}

/// The term of a masked id or kept value.
pub fn value_term(value: &str) -> u64 {
    term(comparable_value(value))
}

/// The 64-bit FNV-1a hash, with a last step that spreads it over the high bits. The index needs a hash that is quick
/// for a few bytes and never changes. A collision costs only time, because every row that is found is checked.
pub fn hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let hash = bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step);
    (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
