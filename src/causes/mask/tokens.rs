//! Tokens that give themselves away, by an issuer's prefix or by being long and random.

use std::ops::Range;

use super::{Field, Found, Kind};
use crate::causes::chars::{self, before, byte, looks_random, skip, skip_back, within};
use crate::causes::lexicon::is_random;

/// Longer than the mixed-case ids in common use: Stripe's have 24 characters, a KSUID 27, Firebase's 28.
const MIN_RANDOM_IN_IDS: usize = 32;
/// In an error, a lost id costs less than a leaked token.
const MIN_RANDOM_IN_ERRORS: usize = 20;

/// Rules out nearly every word at a glance.
#[inline(always)]
pub fn may_be_branded(text: &[u8], word: &Range<usize>) -> bool {
    let next = byte(text, word.end);
    let is_prefix =
        (word.len() <= 8) & ((next == b'_') | (next == b'-') | (next == b'$') | (next == b'.') & (word.len() <= 4));
    is_prefix
        | matches!(
            [byte(text, word.start + 1), byte(text, word.start + 2)],
            [b'y', b'J'] | [b'K' | b'S' | b'R', b'I'] | [b'I', b'z']
        )
}

pub fn branded(text: &[u8], word: Range<usize>) -> Option<Found> {
    let min_len = match (&text[word.clone()], byte(text, word.end)) {
        ([b'e', b'y', b'J', ..], _) => 12,
        ([b'A', b'K' | b'S', b'I', b'A', rest @ ..], _) if rest.len() == 16 => 20,
        ([b'A', b'I', b'z', b'a', ..], _) => 30,
        (b"sk" | b"rk" | b"whsec" | b"ghp" | b"gho" | b"ghu" | b"ghs" | b"ghr" | b"shpat" | b"shpss", b'_') => 14,
        (b"npm" | b"hf" | b"pat" | b"dop" | b"gsk" | b"sbp", b'_') => 30,
        (b"xoxb" | b"xoxp" | b"xoxa" | b"xoxs" | b"xoxr" | b"xapp" | b"glpat" | b"GOCSPX", b'-') => 14,
        (b"sk" | b"pypi" | b"xkeysib", b'-') => 22,
        (b"SG" | b"ya29" | b"hvs", b'.') => 24,
        (b"PRIVATE", b' ') => return private_key(text, word.end),
        (b"2a" | b"2b" | b"2y" | b"argon2id" | b"argon2i", b'$') if before(text, word.start) == b'$' => {
            return Kind::Secret
                .at(word.start - 1..skip(text, word.end, |byte| is_token(byte) || b"$/,".contains(&byte)));
        }
        _ => return None,
    };
    let head = &text[word.start..skip(within(text, word.start, 64), word.start, is_token)];
    let is_name =
        head.split(|byte| b"_-.".contains(byte)).all(|part| part.len() < 14 && part.iter().all(u8::is_ascii_lowercase));
    if head.len() < min_len || is_name {
        return None;
    }
    let end = skip(text, word.start, |byte| is_token(byte) || byte == b'/' && text[word.start] == b'e');
    Kind::Secret.at(word.start..skip_back(text, end, 3, |byte| byte == b'.'))
}

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.+=*".contains(&byte)
}

fn private_key(text: &[u8], at: usize) -> Option<Found> {
    let start = at + [&b" KEY-----"[..], b" KEY BLOCK-----"].iter().find(|end| text[at..].starts_with(end))?.len();
    if text[at.saturating_sub(32)..at].windows(4).any(|word| word == b"-END") {
        return None;
    }
    Kind::Secret.at(start..memchr::memmem::find(&text[start..], b"-----END").map_or(text.len(), |len| start + len))
}

/// Follows a random word through the punctuation of base64. `judged` saves looking at its later parts again.
#[inline]
pub fn random(text: &[u8], word: Range<usize>, field: Field, judged: &mut usize) -> Option<Found> {
    let joins = |byte: u8| matches!(byte, b'+' | b'/' | b'_' | b'-');
    let is_alone = !joins(byte(text, word.end)) && !joins(before(text, word.start));
    if word.len() < if is_alone { MIN_RANDOM_IN_ERRORS } else { 8 } || !is_random(&text[word.clone()]) {
        return None;
    }
    let min_len =
        if field == Field::Id || has_id_prefix(text, word.start) { MIN_RANDOM_IN_IDS } else { MIN_RANDOM_IN_ERRORS };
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
    Kind::Secret.at(start..skip(text, end, |byte| byte == b'='))
}

/// Such as the `pi_` of a payment.
fn has_id_prefix(text: &[u8], word: usize) -> bool {
    let Some(end) = word.checked_sub(1).filter(|&end| text[end] == b'_') else { return false };
    let prefix = &text[skip_back(text, end, 8, |byte| byte.is_ascii_alphanumeric())..end];
    (2..=5).contains(&prefix.len())
        && prefix.iter().all(u8::is_ascii_lowercase)
        && !matches!(prefix, b"tok" | b"token" | b"key" | b"api" | b"sec" | b"sess" | b"auth" | b"live" | b"test")
}
