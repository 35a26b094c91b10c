//! Finds secret tokens that no key marks. They are found by their issuer's prefix, such as `sk_`, or by being long and
//! random.

use std::ops::Range;
use std::sync::LazyLock;

use foldhash::HashMap;

use super::{MaskKind, MaskedSpan, PHRASES, TextKind};
use crate::causes::chars::{self, before, byte, looks_random, skip, skip_back, within};
use crate::causes::lexicon::is_random;

/// The length from which random text in an id is a secret. Common ids are shorter: Stripe's have 24 characters, a
/// KSUID 27, Firebase's 28.
const MIN_RANDOM_IN_IDS: usize = 32;
/// The length from which random text in an error is a secret. There, a lost id costs less than a leaked token.
const MIN_RANDOM_IN_ERRORS: usize = 20;

static MIN_LENGTH_BY_PREFIX: LazyLock<HashMap<&[u8], usize>> = LazyLock::new(|| {
    let groups = PHRASES.issued_tokens.iter();
    groups.flat_map(|group| group.prefixes.iter().map(|prefix| (prefix.as_bytes(), group.min_length))).collect()
});

/// Returns whether the word could start a token with a prefix. It rejects nearly every word, and has no branches, for
/// speed.
#[inline(always)]
pub fn may_have_known_prefix(text: &[u8], word: &Range<usize>) -> bool {
    let next = byte(text, word.end);
    let is_prefix =
        (word.len() <= 8) & ((next == b'_') | (next == b'-') | (next == b'$') | (next == b'.') & (word.len() <= 4));
    is_prefix
        | matches!(
            [byte(text, word.start + 1), byte(text, word.start + 2)],
            [b'y', b'J'] | [b'K' | b'S' | b'R', b'I'] | [b'I', b'z']
        )
}

/// Returns the token, private key or password hash that `word` is the prefix of.
pub fn with_known_prefix(text: &[u8], word: Range<usize>) -> Option<MaskedSpan> {
    let min_len = match (&text[word.clone()], byte(text, word.end)) {
        // A JSON Web Token, an access key of AWS, and an API key of Google. These have no separator after the prefix.
        ([b'e', b'y', b'J', ..], _) => 12,
        ([b'A', b'K' | b'S', b'I', b'A', rest @ ..], _) if rest.len() == 16 => 20,
        ([b'A', b'I', b'z', b'a', ..], _) => 30,
        (b"PRIVATE", b' ') => return private_key(text, word.end),
        (name, b'$') if before(text, word.start) == b'$' && PHRASES.password_hashes.has(name) => {
            return MaskKind::Secret
                .at(word.start - 1..skip(text, word.end, |byte| is_token(byte) || b"$/,".contains(&byte)));
        }
        _ => *MIN_LENGTH_BY_PREFIX.get(text.get(word.start..=word.end)?)?,
    };
    let head = &text[word.start..skip(within(text, word.start, 64), word.start, is_token)];
    let is_name =
        head.split(|byte| b"_-.".contains(byte)).all(|part| part.len() < 14 && part.iter().all(u8::is_ascii_lowercase));
    if head.len() < min_len || is_name {
        return None;
    }
    let end = skip(text, word.start, |byte| is_token(byte) || byte == b'/' && text[word.start] == b'e');
    MaskKind::Secret.at(word.start..skip_back(text, end, 3, |byte| byte == b'.'))
}

/// Returns whether this byte can be a part of a token.
fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.+=*".contains(&byte)
}

/// Returns the body of a PEM block. `at` is just after the word `PRIVATE` in its first line.
fn private_key(text: &[u8], at: usize) -> Option<MaskedSpan> {
    let start = at + [&b" KEY-----"[..], b" KEY BLOCK-----"].iter().find(|end| text[at..].starts_with(end))?.len();
    if text[at.saturating_sub(32)..at].windows(4).any(|word| word == b"-END") {
        return None;
    }
    MaskKind::Secret.at(start..memchr::memmem::find(&text[start..], b"-----END").map_or(text.len(), |len| start + len))
}

/// Returns the random token that `word` is a part of. A token goes on through the punctuation of base64. If it is too
/// short, `judged` is set to its end, so that its later parts are not looked at again.
#[inline]
pub fn random(text: &[u8], word: Range<usize>, text_kind: TextKind, judged: &mut usize) -> Option<MaskedSpan> {
    let joins = |byte: u8| matches!(byte, b'+' | b'/' | b'_' | b'-');
    let is_alone = !joins(byte(text, word.end)) && !joins(before(text, word.start));
    if word.len() < if is_alone { MIN_RANDOM_IN_ERRORS } else { 8 } || !is_random(&text[word.clone()]) {
        return None;
    }
    let min_len = if text_kind == TextKind::Id || has_id_prefix(text, word.start) {
        MIN_RANDOM_IN_IDS
    } else {
        MIN_RANDOM_IN_ERRORS
    };
    // A plain word, as in a URL's path, ends it.
    let is_part = |part: &[u8]| !part.is_empty() && (part.len() < 5 || !part.iter().all(u8::is_ascii_lowercase));
    let Range { mut start, mut end } = word;
    loop {
        let next = skip(within(text, end, 3), end, joins);
        let next_end = skip(text, next, |byte| byte.is_ascii_alphanumeric());
        if !is_part(&text[next..next_end]) || chars::is_uuid(&text[next..]) {
            break;
        }
        end = next_end;
    }
    let floor = start.saturating_sub(64).max(*judged);
    while start > floor {
        let previous_end = skip_back(text, start, 3, joins);
        let previous = skip_back(text, previous_end, 64, |byte| byte.is_ascii_alphanumeric());
        if !is_part(&text[previous..previous_end]) {
            break;
        }
        start = previous;
    }
    let parts = text[start..end].split(|&byte| joins(byte));
    let mixed = |part: &&[u8]| part.iter().any(u8::is_ascii_uppercase) && (part.len() < 8 || looks_random(part));
    if parts.filter(mixed).map(|part| part.len() + 1).sum::<usize>() <= min_len {
        *judged = end;
        return None;
    }
    MaskKind::Secret.at(start..skip(text, end, |byte| byte == b'='))
}

/// Returns whether the word follows the prefix of a harmless id, such as the `pi_` of a payment.
fn has_id_prefix(text: &[u8], word: usize) -> bool {
    let Some(end) = word.checked_sub(1).filter(|&end| text[end] == b'_') else { return false };
    let prefix = &text[skip_back(text, end, 8, |byte| byte.is_ascii_alphanumeric())..end];
    (2..=5).contains(&prefix.len()) && prefix.iter().all(u8::is_ascii_lowercase) && !PHRASES.secret_prefixes.has(prefix)
}
