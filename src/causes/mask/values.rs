//! Finds where a value starts and ends: after a key, in quotes, in brackets, or with nothing around it. The other
//! files in this folder use these helpers once they know that a value must be masked.

use std::ops::Range;

use crate::causes::chars::{before, byte, class, line_end, skip, skip_back, within};

/// What stands between a key and its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeySeparator {
    /// `key=value`, `"key": value` or `<key>value`: certainly a value.
    Assignment,
    /// `key: value`, which may as well be a sentence.
    Colon,
    /// `key:value`, which may as well be a job's id.
    TightColon,
    /// `key value`, which is most often a sentence.
    Space,
}

/// Returns the separator after a key that ends at `at`, and the start of the value.
pub fn separator(text: &[u8], at: usize) -> Option<(KeySeparator, usize)> {
    let near = within(text, at, 48);
    let spaces = |at: usize| skip(near, at, |byte| byte == b' ' || byte == b'\t');
    let unquoted = skip(near, at, |byte| b"\\\"']".contains(&byte));
    let sign = spaces(unquoted);
    Some(match near[sign..] {
        [b'=', b'=', ..] | [b':', b':' | b'/', ..] => return None,
        [b'=', b'>', ..] => (KeySeparator::Assignment, spaces(sign + 2)),
        // In `password= user=x` the value is empty.
        [b'=', ..] => (KeySeparator::Assignment, if sign > unquoted { spaces(sign + 1) } else { sign + 1 }),
        [b':', ..] if unquoted > at => {
            (KeySeparator::Assignment, skip(near, sign + 1, |byte| byte.is_ascii_whitespace()))
        }
        [b':', b' ' | b'\t', ..] => (KeySeparator::Colon, spaces(sign + 1)),
        [b':', ..] => (KeySeparator::TightColon, sign + 1),
        [b'>', next, ..] if sign == at && class(next) != 0 => (KeySeparator::Assignment, sign + 1),
        // A header as a pair: `('X-Api-Key', 'value')`.
        [b',', b' ', b'\'' | b'"', ..] if unquoted > at && is_pair(text, at) => (KeySeparator::Assignment, sign + 2),
        [b'(', ..] if sign == at && before(text, at) >= 0x80 => (KeySeparator::Space, sign + 1),
        _ if sign > at && unquoted == at => (KeySeparator::Space, sign),
        _ => return None,
    })
}

/// Returns whether the key is the first item in round brackets.
fn is_pair(text: &[u8], key_end: usize) -> bool {
    let start = skip_back(text, key_end, 48, |byte| class(byte) != 0 || b"-_'\"".contains(&byte));
    before(text, start) == b'('
}

/// Returns the inside of the quoted text at `start`. If it never closes, it runs to the end of its line.
pub fn quoted(text: &[u8], start: usize) -> Option<Range<usize>> {
    let start = start + usize::from(matches!(byte(text, start), b'b' | b'u'));
    let open = skip(within(text, start, 8), start, |byte| byte == b'\\');
    let quote = byte(text, open);
    let depth = open - start;
    if !b"\"'`".contains(&quote) {
        return None;
    }
    let mut escapes = 0;
    for at in open + 1..text.len() {
        // Each level of quoting doubles the backslashes and adds one.
        let closes =
            text[at] == quote && escapes % (2 * depth + 2) == depth && !byte(text, at + 1).is_ascii_alphanumeric();
        if closes || text[at] == b'\n' {
            return Some(open + 1..if closes { at - depth } else { at });
        }
        escapes = if text[at] == b'\\' { escapes + 1 } else { 0 };
    }
    Some(open + 1..text.len())
}

/// Returns the inside of the brackets at `start`, which may span lines.
pub fn bracketed(text: &[u8], start: usize) -> Option<Range<usize>> {
    if !b"{[(".contains(&byte(text, start)) {
        return None;
    }
    let mut depth = 0;
    let mut at = start;
    while at < text.len() {
        match text[at] {
            b'{' | b'[' | b'(' => depth += 1,
            b'}' | b']' | b')' if depth == 1 => break,
            b'}' | b']' | b')' => depth -= 1,
            b'"' | b'\'' if class(text[at - 1]) == 0 && text[at - 1] != b'\\' => at = quoted(text, at)?.end,
            // The value was cut short, and the stack trace has begun.
            b'\n' if is_before_frame(text, at) => break,
            _ => {}
        }
        at += 1;
    }
    Some(start + 1..at.min(text.len()))
}

/// Returns whether the line break at `at` is followed by a stack trace.
pub fn is_before_frame(text: &[u8], at: usize) -> bool {
    let line = &text[skip(within(text, at, 12), at, |byte| byte.is_ascii_whitespace())..];
    line.starts_with(b"at ") || line.starts_with(b"Stack trace:")
}

/// Returns a value with nothing around it. Passwords hold punctuation, so only a space or the next key ends it.
pub fn bare(text: &[u8], start: usize) -> Range<usize> {
    let is_key = |at: usize| {
        let end = skip(within(text, at, 48), at, |byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        end > at && byte(text, end) == b'=' || byte(text, at) == b'"'
    };
    let ends = |&at: &usize| match text[at] {
        b'&' | b';' | b',' => is_key(at + 1),
        b'"' | b'\'' | b'`' => b"\0 \n\r,;)]}>".contains(&byte(text, at + 1)),
        b'<' => byte(text, at + 1) == b'/',
        // A Korean particle follows without a space.
        0xea..=0xed => at > start && text[at - 1] < 0x80,
        other => other.is_ascii_whitespace(),
    };
    let end = (start..text.len()).find(ends).unwrap_or(text.len()).max(start);
    start..skip_back(text, end, (end - start).min(3), |byte| b".,;:)]}\\".contains(&byte))
}

/// Returns the value at `start`, whether it is quoted, bracketed or bare.
pub fn any(text: &[u8], start: usize) -> Range<usize> {
    quoted(text, start)
        .or_else(|| bracketed(text, start).filter(|inside| class(byte(text, inside.end + 1)) == 0))
        .unwrap_or_else(|| bare(text, start))
}

/// Returns the text up to one of `stops`, or else to the end of the line.
pub fn until(text: &[u8], start: usize, stops: &[u8]) -> Range<usize> {
    start..skip(text, start, |byte| !stops.contains(&byte) && byte != b'\n' && byte != b'\r')
}

/// Returns the text up to the last `closer` on the line, or else to the end of the line.
pub fn until_last(text: &[u8], start: usize, closer: &str) -> Range<usize> {
    let end = line_end(text, start);
    start..memchr::memmem::rfind(&text[start.min(end)..end], closer.as_bytes()).map_or(end, |len| start + len)
}
