//! Finds personal data and secrets in text that is encoded, such as `jane%40example.com`. The scanner in `mod.rs`
//! calls this file after its own pass, if it saw an escape.

use super::{MaskedSpan, TextKind, scan};

/// Where one escape ends, in the decoded text and in the original.
struct EscapeEnd {
    decoded: usize,
    original: usize,
}

/// Scans the text with its escapes undone, and adds what it finds to `all`, at its place in the original.
pub fn scan_decoded(text: &[u8], text_kind: TextKind, decodings: u8, all: &mut Vec<MaskedSpan>) {
    let mut decoded = Vec::with_capacity(text.len());
    let mut at = 0;
    let mut ends = vec![EscapeEnd { decoded: 0, original: 0 }];
    while at < text.len() {
        let escape = unescape(&text[at..]);
        let (byte, len) = escape.unwrap_or((text[at], 1));
        // A form writes a space as a plus. That matters inside a phone number, and after "Bearer".
        let is_form_space = text[at] == b'+' && decoded.last().is_some_and(|&last| b"0123456789)r".contains(&last));
        decoded.push(if is_form_space { b' ' } else { byte });
        at += len;
        if escape.is_some() {
            ends.push(EscapeEnd { decoded: decoded.len(), original: at });
        }
    }
    let original = |at: usize| {
        let last = &ends[ends.partition_point(|end| end.decoded <= at) - 1];
        last.original + at - last.decoded
    };
    let mut found = Vec::new();
    scan(&decoded, text_kind, usize::MAX, decodings, &mut found);
    all.extend(
        found.into_iter().filter_map(|MaskedSpan { range, kind }| kind.at(original(range.start)..original(range.end))),
    );
}

/// Returns the character and the length of the escape that starts `text`: one of a URL, JSON or HTML, or `(at)`.
pub fn unescape(text: &[u8]) -> Option<(u8, usize)> {
    let hex = |high: u8, low: u8| Some((char::from(high).to_digit(8)? * 16 + char::from(low).to_digit(16)?) as u8);
    match *text {
        [b'%', high, low, ..] => Some((hex(high, low)?, 3)),
        [b'\\', b'u', b'0', b'0', high, low, ..] => Some((hex(high, low)?, 6)),
        [b'\\', b'x', high, low, ..] => Some((hex(high, low)?, 4)),
        [b'\\', b'n' | b'r' | b't', ..] => Some((b' ', 2)),
        [b'\\', b'/', ..] => Some((b'/', 2)),
        [b'&', b'#', b'6', b'4', b';', ..] => Some((b'@', 5)),
        [b'&', b'q', b'u', b'o', b't', b';', ..] => Some((b'"', 6)),
        [b' ', b'(' | b'[', b'a', b't', b')' | b']', b' ', ..] => Some((b'@', 6)),
        [b'(' | b'[', b'a', b't', b')' | b']', next, ..] if next != b'.' => Some((b'@', 4)),
        [b' ', b'(' | b'[', b'd', b'o', b't', b')' | b']', b' ', ..] => Some((b'.', 7)),
        [b'(' | b'[', b'd', b'o', b't', b')' | b']', ..] => Some((b'.', 5)),
        _ => None,
    }
}
