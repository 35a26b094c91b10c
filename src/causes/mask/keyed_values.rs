//! Decides whether the text after a sensitive key is a value to mask, and where that value ends.
//!
//! `keys.rs` has found a key such as `password`. What follows may be the secret (`password=abc`), or only the rest of
//! a sentence (`password is required`). The punctuation between the two, the kind of key and the look of the value
//! decide.

use std::ops::Range;

use super::keys::KeyKind;
use super::values::{self, KeySeparator};
use super::{MaskKind, MaskedSpan, PHRASES, markup};
use crate::causes::chars::{before, byte, looks_random, skip, skip_back, within};
use crate::causes::lexicon::{self, Roles};

/// How much of a value is read to judge it. A value that is not masked then costs little, however long it is.
const JUDGED_BYTES: usize = 96;

/// Returns the value to mask after `key`, if there is one.
pub fn find(text: &[u8], key: Range<usize>, key_kind: KeyKind) -> Option<MaskedSpan> {
    let kind_in_markup = match key_kind {
        KeyKind::Password | KeyKind::Token | KeyKind::Setting | KeyKind::Authorization | KeyKind::Cookie => {
            Some(MaskKind::Secret)
        }
        KeyKind::Personal(kind) | KeyKind::Assigned(kind) => Some(kind),
        KeyKind::Parameter | KeyKind::Name | KeyKind::Echo(_) => None,
    };
    if let Some(kind) = kind_in_markup
        && let Some(value) = markup::value(text, &key)
        && !PHRASES.absent_values.has(&text[value.clone()])
    {
        return kind.at(value);
    }
    let (mut separator, mut start) = values::separator(text, key.end)?;
    if separator == KeySeparator::Space && matches!(key_kind, KeyKind::Password | KeyKind::Token) {
        (separator, start) = past_fillers(text, start);
    }
    let is_short = || skip(within(text, start, 20), start, |byte| byte != b' ') < start + 20;
    if separator == KeySeparator::Space
        && !matches!(key_kind, KeyKind::Password | KeyKind::Token)
        && (!matches!(key_kind, KeyKind::Parameter) || is_short())
    {
        return None;
    }
    let near = within(text, start, JUDGED_BYTES);
    let is_quoted = values::quoted(near, start).is_some();
    let head = &text[values::any(near, start)];
    let is_assigned = separator == KeySeparator::Assignment || is_quoted && separator != KeySeparator::Space;
    if head.is_empty()
        || PHRASES.absent_values.has(head)
        || (separator != KeySeparator::Assignment || head.contains(&b' ')) && is_complaint(head)
    {
        return None;
    }
    let before_key = &text[..key.start];
    let kind = match key_kind {
        KeyKind::Password if is_assigned || is_quoted || separator == KeySeparator::Colon => MaskKind::Secret,
        // A job's id, such as `reset-password:17`.
        KeyKind::Password | KeyKind::Token if separator == KeySeparator::TightColon && is_job_id(before_key, head) => {
            return None;
        }
        KeyKind::Password if separator == KeySeparator::TightColon && !is_words(head) => MaskKind::Secret,
        KeyKind::Password if is_password_like(head) || before_key.ends_with(b"with ") && !is_words(head) => {
            MaskKind::Secret
        }
        // In "unexpected token" and "unrecognized token", it is a piece of syntax.
        KeyKind::Token
            if head.len() < 16 && (before_key.ends_with(b"nexpected ") || before_key.ends_with(b"nrecognized ")) =>
        {
            return None;
        }
        KeyKind::Token if is_assigned || is_token_like(head) => MaskKind::Secret,
        KeyKind::Token if text[key.clone()] == *b"Bearer" && head.len() >= 4 && !is_words(head) => MaskKind::Secret,
        KeyKind::Parameter
            if separator == KeySeparator::Assignment && matches!(before_key, [.., b'?' | b'&']) && head.len() >= 8 =>
        {
            MaskKind::Secret
        }
        KeyKind::Parameter if text[key.clone()].eq_ignore_ascii_case(b"key") && is_random_key(head) => MaskKind::Secret,
        KeyKind::Authorization => return credentials(text, start, is_assigned),
        KeyKind::Cookie if !is_quoted && head.contains(&b'=') => {
            return MaskKind::Secret.at(values::until(text, start, b""));
        }
        KeyKind::Setting | KeyKind::Cookie if is_assigned => MaskKind::Secret,
        KeyKind::Personal(kind) if is_assigned || separator == KeySeparator::Colon && !is_words(head) => kind,
        KeyKind::Assigned(kind) if is_assigned => kind,
        KeyKind::Name
            if is_quoted && is_whole_key(before_key) && head.iter().any(|&byte| byte == b' ' || byte >= 0x80) =>
        {
            MaskKind::Data
        }
        _ => return None,
    };
    let is_bare = !is_quoted && !b"{[(".contains(&byte(text, start));
    kind.at(match kind {
        // A connection string's values may hold spaces.
        MaskKind::Secret if is_bare && before(text, key.start) == b';' && separator == KeySeparator::Assignment => {
            values::until(text, start, b";")
        }
        MaskKind::Secret if is_bare && separator == KeySeparator::Colon && matches!(key_kind, KeyKind::Password) => {
            start..phrase_end(text, start)
        }
        MaskKind::Secret
            if is_bare
                && separator == KeySeparator::Assignment
                && matches!(key_kind, KeyKind::Password)
                && allows_spaces(text, &key) =>
        {
            start..phrase_end(text, start)
        }
        MaskKind::Secret | MaskKind::Email => values::any(text, start),
        _ if is_bare => start..words_end(text, start),
        _ => values::any(text, start),
    })
}

/// A space ends the value of a URL's parameter, a shell's variable and a command's option.
fn allows_spaces(text: &[u8], key: &Range<usize>) -> bool {
    let name_start = skip_back(text, key.start, 48, |byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte));
    !b"?&-".contains(&before(text, name_start)) && text[key.clone()].iter().any(|byte| !byte.is_ascii_uppercase())
}

/// Returns the end of a passphrase: the next key, punctuation, or the place where the error's own sentence goes on.
fn phrase_end(text: &[u8], start: usize) -> usize {
    let mut end = values::bare(text, start).end;
    let mut at = end;
    while byte(text, at) == b' ' && byte(text, at + 1).is_ascii_alphanumeric() {
        let next = values::bare(text, at + 1);
        let word = &text[next.clone()];
        let is_fault = lexicon::listed(word).has(Roles::FAULT);
        let is_key = byte(text, next.end) == b':' || word.contains(&b'=');
        // After a word such as "and" or "for", only an unusual word shows that the passphrase goes on.
        if is_fault || is_key || at > end && is_words(word) && !is_complaint(word) {
            break;
        }
        at = next.end;
        if !is_complaint(word) {
            end = at;
        }
    }
    end
}

/// Returns the end of a name or a number, which goes on while its words start with a capital or a digit.
fn words_end(text: &[u8], start: usize) -> usize {
    let mut end = values::bare(text, start).end;
    while matches!(text[end..], [b' ' | b'-', b'A'..=b'Z' | b'0'..=b'9', ..] | [b')', b' ', b'0'..=b'9', ..]) {
        end = values::bare(text, end + 1 + usize::from(text[end] == b')')).end;
    }
    end
}

/// Returns the separator and the start of the value in "password is x" or "API key provided: x".
fn past_fillers(text: &[u8], mut start: usize) -> (KeySeparator, usize) {
    let mut separator = KeySeparator::Space;
    for _ in 0..2 {
        let end = skip(within(text, start, 12), start, |byte| byte.is_ascii_lowercase());
        if !PHRASES.fillers.has(&text[start..end]) {
            break;
        }
        let Some((next_separator, next_start)) = values::separator(text, end) else { break };
        separator = if next_separator == KeySeparator::Assignment { next_separator } else { KeySeparator::Space };
        start = next_start;
    }
    (separator, start)
}

/// Returns the secret part of an `Authorization` header.
fn credentials(text: &[u8], start: usize, is_assigned: bool) -> Option<MaskedSpan> {
    let near = within(text, start, JUDGED_BYTES);
    let start = start + usize::from(byte(text, start) == b'[');
    let inside = values::quoted(near, start).map_or(start, |inside| inside.start);
    let scheme_end = skip(near, inside, |byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if byte(text, scheme_end) == b' ' {
        let scheme = text[inside..scheme_end].to_ascii_lowercase();
        if PHRASES.parameter_schemes.has(&scheme) {
            return MaskKind::Secret.at(values::until(text, scheme_end + 1, b""));
        }
        if PHRASES.token_schemes.has(&scheme) {
            return MaskKind::Secret.at(values::any(text, scheme_end + 1));
        }
        // An unknown scheme may itself be a part of the secret.
        if inside == start && is_token_like(&text[values::bare(near, scheme_end + 1)]) {
            return MaskKind::Secret.at(start..values::bare(text, scheme_end + 1).end);
        }
    }
    if is_assigned || is_token_like(&text[values::any(near, start)]) {
        MaskKind::Secret.at(values::any(text, start))
    } else {
        None
    }
}

/// Returns whether this is a job's id, such as `reset-password:17`. `before_key` is the text before the key.
fn is_job_id(before_key: &[u8], value: &[u8]) -> bool {
    let before_key = before_key.strip_suffix(b"-").or(before_key.strip_suffix(b"_")).unwrap_or(before_key);
    value.iter().all(u8::is_ascii_digit) && PHRASES.job_verbs.any_ends(before_key)
}

/// Returns whether the key stands alone, as `name` does, and is not the end of "bean name" or `file_name`.
fn is_whole_key(before_key: &[u8]) -> bool {
    matches!(before_key.trim_ascii_end(), [] | [.., b'"' | b'\'' | b'{' | b'(' | b',' | b'&' | b'?'])
}

/// Returns whether a word in a sentence could be a password. After "password", a word such as "reset" is more common.
pub fn is_password_like(value: &[u8]) -> bool {
    let is_word = |rest: &[u8]| rest.iter().all(|&byte| byte.is_ascii_lowercase() || byte >= 0x80);
    value.len() >= 3
        && !is_words(value)
        && (!is_word(&value[1..]) || !value[0].is_ascii_alphabetic() && value[0] < 0x80)
}

/// Returns the roles of each word in the value.
fn words(value: &[u8]) -> impl Iterator<Item = Roles> {
    value.split(|byte| b" _-.:,'\"".contains(byte)).filter(|word| !word.is_empty()).map(lexicon::roles)
}

/// Returns whether the value is made only of ordinary words.
fn is_words(value: &[u8]) -> bool {
    words(value).all(|roles| roles.has(Roles::KNOWN))
}

/// Returns whether the value is a part of the error's sentence, such as "is required".
fn is_complaint(value: &[u8]) -> bool {
    is_words(value) && words(value).any(|roles| roles.has(Roles::GRAMMAR | Roles::FAULT))
}

/// Returns whether the value looks like a token, and not like words, a path or a short number.
fn is_token_like(value: &[u8]) -> bool {
    let has = |wanted: fn(&u8) -> bool| value.iter().any(wanted);
    let is_place = value.starts_with(b"/") || value.windows(3).any(|three| three == b"://") || value.contains(&b'(');
    let is_unpronounceable = || {
        value
            .split(|byte| b"_-.".contains(byte))
            .any(|part| looks_random(part) || part.len() >= 16 && !part.iter().any(u8::is_ascii_uppercase))
    };
    let min_len = if has(u8::is_ascii_alphabetic) { 6 } else { 12 };
    value.len() >= min_len
        && value.is_ascii()
        && !value.contains(&b' ')
        && !is_place
        && !is_words(value)
        && (has(u8::is_ascii_digit) || value.ends_with(b"=") || is_unpronounceable())
}

/// Returns whether the value after the bare word "key" is a secret. Far more often it names a row or a file.
fn is_random_key(value: &[u8]) -> bool {
    let last = &value[skip_back(value, value.len(), JUDGED_BYTES, |byte| byte.is_ascii_alphanumeric())..];
    value.len() >= 20
        && last.len() >= 16
        && last.iter().any(u8::is_ascii_lowercase)
        && last.iter().any(u8::is_ascii_uppercase)
        && looks_random(last)
}
