//! Finds passwords in the commands that an error quotes: the command line of a failed child process, or an `AUTH`
//! command that a server refused.

use std::ops::Range;

use super::keyed_values::is_password_like;
use super::{LOOK_BACK, MaskKind, MaskedSpan, PHRASES};
use crate::causes::chars::{before, byte, skip, within};

/// Returns the credentials in Redis's `AUTH user password` or SMTP's `AUTH PLAIN …`. `AUTH` ends at `end`.
pub fn after_auth(text: &[u8], end: usize) -> Option<MaskedSpan> {
    let near = within(text, end, LOOK_BACK);
    let is_gap = |byte: u8| b" '\"`,".contains(&byte);
    let argument = |from: usize| {
        let start = skip(near, from, is_gap);
        let end = skip(text, start, |byte| !is_gap(byte) && !byte.is_ascii_whitespace() && byte != b')');
        (start > from).then_some(start..end)
    };
    let is_secret = |range: &Range<usize>| {
        let value = &text[range.clone()];
        value.len() >= 6 && value[0] != b'<' && value.iter().any(u8::is_ascii_lowercase) && is_password_like(value)
    };
    let first = argument(end)?;
    match argument(first.end).filter(is_secret) {
        Some(second) => MaskKind::Secret.at(first.start..second.end),
        None => MaskKind::Secret.at(Some(first).filter(is_secret)?),
    }
}

/// Returns the password after a flag such as `-u`. `word` is the flag without its hyphen.
pub fn find(text: &[u8], word: Range<usize>) -> Option<MaskedSpan> {
    if !b" -'\"".contains(&before(text, word.start - 1)) {
        return None;
    }
    let line = &text[word.start.saturating_sub(LOOK_BACK)..word.start];
    let runs = |program: &str| memchr::memmem::find(line, program.as_bytes()).is_some();
    let is_gap = |byte: u8| byte.is_ascii_whitespace() || b"'\",".contains(&byte);
    let mut flags = PHRASES.password_flags.iter();
    let start = if flags.any(|it| text[word.clone()] == *it.flag.as_bytes() && runs(&it.program)) {
        let start = skip(text, word.end, is_gap);
        if start == word.end || byte(text, start) == b'-' {
            return None;
        }
        start
    } else if text[word.start] == b'p' && before(text, word.start - 1) != b'-' && runs("mysql") {
        // MySQL's programs take the password joined to the flag, as in `-phunter2`.
        word.start + 1
    } else {
        return None;
    };
    MaskKind::Secret.at(start..skip(text, start, |byte| !is_gap(byte) || byte == b','))
}
