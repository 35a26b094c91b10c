//! Passwords in the command lines that a failed child process or a server quotes.

use std::ops::Range;

use super::cues::is_password_like;
use super::{Found, Kind, LOOK_BACK};
use crate::causes::chars::{before, byte, skip, within};

/// Each program with the flag that takes its password.
const FLAGS: [(&str, &str); 6] =
    [("curl", "u"), ("curl", "user"), ("redis-cli", "a"), ("sshpass", "p"), ("mongo", "p"), ("sqlcmd", "P")];

/// The arguments of Redis's `AUTH user password` or SMTP's `AUTH PLAIN …`, up to the last that is no plain word.
pub fn after_auth(text: &[u8], end: usize) -> Option<Found> {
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
        Some(second) => Kind::Secret.at(first.start..second.end),
        None => Kind::Secret.at(Some(first).filter(is_secret)?),
    }
}

/// `word` follows a hyphen.
pub fn find(text: &[u8], word: Range<usize>) -> Option<Found> {
    if !b" -'\"".contains(&before(text, word.start - 1)) {
        return None;
    }
    let line = &text[word.start.saturating_sub(LOOK_BACK)..word.start];
    let runs = |program: &str| memchr::memmem::find(line, program.as_bytes()).is_some();
    let is_gap = |byte: u8| byte.is_ascii_whitespace() || b"'\",".contains(&byte);
    let start = if FLAGS.iter().any(|(program, flag)| text[word.clone()] == *flag.as_bytes() && runs(program)) {
        Some(skip(text, word.end, is_gap)).filter(|start| *start > word.end && byte(text, *start) != b'-')?
    } else if text[word.start] == b'p' && before(text, word.start - 1) != b'-' && runs("mysql") {
        word.start + 1
    } else {
        return None;
    };
    Kind::Secret.at(start..skip(text, start, |byte| !is_gap(byte) || byte == b','))
}
