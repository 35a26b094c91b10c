//! Passwords in the command lines that a failed child process quotes.

use std::ops::Range;

use super::{Found, Kind, LOOK_BACK};
use crate::causes::chars::{before, byte, skip};

/// Each program with the flag that takes its password.
const FLAGS: [(&str, &str); 6] =
    [("curl", "u"), ("curl", "user"), ("redis-cli", "a"), ("sshpass", "p"), ("mongo", "p"), ("sqlcmd", "P")];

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
