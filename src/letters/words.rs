//! Splits text into the words that a search finds, and hashes words and values into the terms of the ledger's index.
//!
//! The index stores the hashes, so a change here needs a migration that builds it again.

use crate::intake::comparable_value;

/// From here on come the scripts of East Asia, which put no spaces between words. Each character counts as a word.
const FIRST_UNSPACED: char = '\u{2e80}';

/// The runs of letters and digits in `text`.
pub fn split(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(|letter: char| !letter.is_alphanumeric());
        let first = rest.chars().next()?;
        let length = if first >= FIRST_UNSPACED {
            first.len_utf8()
        } else {
            rest.find(|letter: char| !letter.is_alphanumeric() || letter >= FIRST_UNSPACED).unwrap_or(rest.len())
        };
        let (word, after) = rest.split_at(length);
        rest = after;
        Some(word)
    })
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
