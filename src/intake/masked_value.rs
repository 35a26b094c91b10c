//! The form of a masked id or kept value, such as `<email>~kqzvxmfaeobwd`.
//!
//! Masking alone would make all addresses look the same. So a value that masking has changed ends in a keyed hash of
//! the real one. Two customers then stay apart, and a search for a real address finds its rows by masking it in the
//! same way. The hash has no digits, so that no rule for numbers masks it a second time.

use super::{HashKey, MAX_NAME_BYTES};
use crate::causes::Classifier;
use crate::model::{clip, printable};

const HASH_SEPARATOR: char = '~';
/// Among a million masked values, two have the same 13 letters in one ledger out of five million.
const HASH_LETTERS: usize = 13;
/// A value that was cut has at least this length, because a cut does not split a character.
pub const SHORTEST_CUT_VALUE: usize = MAX_NAME_BYTES - 3;

/// Masks a value and cuts it to length. A value that is already masked keeps its hash.
pub(super) fn mask_value(classifier: &Classifier, key: HashKey, value: &str) -> String {
    // Masking comes first, because a secret that is cut short no longer looks like one.
    let mask = |text: &str| clip(&printable(&classifier.mask(text)), MAX_NAME_BYTES).to_owned();
    if is_traceparent(value) {
        return value.into();
    }
    if let Some((text, hash)) = split_hash(value) {
        return format!("{}{hash}", mask(text));
    }
    let masked = mask(value);
    if masked == value {
        return masked;
    }
    format!("{masked}{HASH_SEPARATOR}{}", letters(key.hash_bytes(value.as_bytes()).0, HASH_LETTERS))
}

/// Whether an id or a kept value has been masked or cut, so that it is not the real one.
pub fn is_masked_value(value: &str) -> bool {
    split_hash(value).is_some()
}

/// What two values are compared by: the hash of a masked one, and otherwise the whole text.
pub fn comparable_value(value: &str) -> &str {
    split_hash(value).map_or(value, |(_, hash)| hash)
}

/// Spells a hash with `count` lower-case letters.
pub(super) fn letters(mut hash: u64, count: usize) -> String {
    let mut letters = String::new();
    for _ in 0..count {
        letters.push(char::from(b'a' + (hash % 26) as u8));
        hash /= 26;
    }
    letters
}

/// Whether a value is a W3C `traceparent`. Its random digits can look like a token or a card, but it names only a trace.
fn is_traceparent(value: &str) -> bool {
    let is_hex = |part: &str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    value.len() == 55 && value.split('-').map(str::len).eq([2, 32, 16, 2]) && value.split('-').all(is_hex)
}

/// Splits a masked value into its text and its hash, which starts with the separator.
fn split_hash(value: &str) -> Option<(&str, &str)> {
    let (text, hash) = value.split_at_checked(value.len().checked_sub(HASH_LETTERS + 1)?)?;
    let is_hash = hash.strip_prefix(HASH_SEPARATOR)?.bytes().all(|byte| byte.is_ascii_lowercase());
    let is_changed = text.contains(['<', char::REPLACEMENT_CHARACTER]) || text.len() >= SHORTEST_CUT_VALUE;
    (is_hash && is_changed).then_some((text, hash))
}
