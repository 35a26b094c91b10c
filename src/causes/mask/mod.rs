//! Finds personal data and secrets in one pass, and replaces each with the name of its kind.
//!
//! The scanner always sees the whole text and only its output is cut, so a secret that straddles
//! a length limit is still recognised. A look ahead is either short or consumed, so time is linear.

mod addresses;
mod commands;
mod cues;
mod echoes;
mod markup;
mod numbers;
mod sql;
mod tokens;
mod values;

use std::borrow::Cow;
use std::ops::Range;

use regex::Regex;

use super::chars::{self, DIGIT, LOWER, UPPER};
use crate::model::clip;

/// The furthest that a finder reaches back from where it was triggered.
const LOOK_BACK: usize = 256;
const SHORT_VALUE: usize = 8;
/// A URL inside a URL is encoded twice.
const MAX_DECODINGS: u8 = 2;

/// The bytes at which something may be found.
static IS_TRIGGER: [bool; 256] = {
    let mut table = [true; 256];
    let mut byte = 0u8;
    while byte < 0x80 {
        table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'@' | b':' | b'=' | b'%' | b'\\' | b'&');
        byte += 1;
    }
    table
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Email,
    Phone,
    Card,
    Account,
    NationalId,
    Secret,
    Data,
    Custom,
}

/// In the order of `Kind`.
const PLACEHOLDERS: [&str; 8] =
    ["<email>", "<phone>", "<card>", "<account>", "<national-id>", "<secret>", "<data>", "<masked>"];

/// The length of the placeholder that `text` starts with.
pub fn placeholder_len(text: &[u8]) -> Option<usize> {
    PLACEHOLDERS.iter().find(|placeholder| text.starts_with(placeholder.as_bytes())).map(|found| found.len())
}

struct Found {
    range: Range<usize>,
    kind: Kind,
}

impl Kind {
    fn at(self, range: Range<usize>) -> Option<Found> {
        (!range.is_empty()).then_some(Found { range, kind: self })
    }
}

/// What kind of text is being masked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    /// An id, a name or a version, where random text is to be expected.
    Id,
    /// A message or a stack trace.
    Error,
}

pub struct Masker {
    /// The user's patterns. A capture group, if there is one, is the part to hide.
    pub hide: Vec<Regex>,
    /// The user's exceptions to the built-in finders.
    pub keep: Vec<Regex>,
}

impl Masker {
    /// The result has at most `max_bytes`.
    pub fn mask<'a>(&self, text: &'a str, field: Field, max_bytes: usize) -> Cow<'a, str> {
        let mut found = Vec::new();
        // An exception can bring hidden text back, and so the scanner could not tell when it has seen enough.
        let enough = if self.keep.is_empty() && self.hide.is_empty() { max_bytes } else { usize::MAX };
        scan(text.as_bytes(), field, enough, MAX_DECODINGS, &mut found);
        found.sort_by_key(|found| found.range.start);
        self.apply_patterns(text, &mut found);
        if found.is_empty() {
            return clip(text, max_bytes).into();
        }
        let mut masked = String::with_capacity(text.len().min(max_bytes) + 16);
        let mut copied = 0;
        for Found { range, kind } in found {
            let start = text.floor_char_boundary(range.start);
            if start >= copied {
                masked.push_str(clip(&text[copied..start], max_bytes));
                masked.push_str(PLACEHOLDERS[kind as usize]);
            }
            copied = copied.max(text.ceil_char_boundary(range.end));
        }
        masked.push_str(clip(&text[copied..], max_bytes));
        masked.truncate(masked.floor_char_boundary(max_bytes));
        masked.into()
    }

    fn apply_patterns(&self, text: &str, found: &mut Vec<Found>) {
        for pattern in &self.keep {
            let mut kept = pattern.find_iter(text).peekable();
            found.retain(|Found { range, .. }| {
                while kept.next_if(|kept| kept.end() <= range.start).is_some() {}
                !kept.peek().is_some_and(|kept| kept.start() <= range.start && range.end <= kept.end())
            });
        }
        for pattern in &self.hide {
            let parts = pattern.captures_iter(text).filter_map(|groups| groups.get(1).or(groups.get(0)));
            found.extend(parts.filter_map(|part| Kind::Custom.at(part.range())));
            found.sort_by_key(|found| found.range.start);
        }
    }
}

/// Stops once `enough` bytes are known to stay visible.
fn scan(text: &[u8], field: Field, enough: usize, decodings: u8, all: &mut Vec<Found>) {
    let mut at = 0;
    let mut encoded = false;
    let mut judged = 0;
    let mut statement_end = 0;
    let mut stop = enough.saturating_add(2 * LOOK_BACK);
    loop {
        at = chars::skip(text, at, |byte| !IS_TRIGGER[usize::from(byte)]);
        if at >= text.len().min(stop) {
            break;
        }
        let start = at;
        let (end, classes) = chars::run(text, start);
        at = end.max(start + 1);
        if sql::starts_statement(text, &(start..end)) && start >= statement_end {
            let known = all.len();
            statement_end = sql::find_values(text, start, all);
            stop = stop.saturating_add(all[known..].iter().map(|found| found.range.len()).sum());
        }
        let found = match text[start] {
            _ if classes & DIGIT != 0
                && chars::before(text, start) == b'/'
                && let Some(found) = addresses::link_token(text, start) =>
            {
                Some(found)
            }
            _ if classes & DIGIT != 0 && chars::is_uuid(&text[start..]) => {
                at = start + chars::UUID_LEN;
                None
            }
            b'a' if end - start == 2 && start > 0 && matches!(unescape(&text[start - 1..]), Some((b'@', _))) => {
                encoded = true;
                None
            }
            _ if end > start => in_word(text, start..end, classes, field, &mut judged),
            b'@' => addresses::around_at_sign(text, start),
            b':' => text[start..].starts_with(b"://").then(|| addresses::in_url(text, start + 3)).flatten(),
            b'=' => echoes::key_values(text, start),
            _ => {
                encoded |= unescape(&text[start..]).is_some();
                None
            }
        };
        if let Some(found) = found {
            stop = stop.saturating_add(found.range.end.saturating_sub(start) + LOOK_BACK);
            // The host after a URL's credentials is no email address.
            let is_userinfo = text[start] == b':' && chars::byte(text, found.range.end) == b'@';
            // A key's value may be only the first word of something longer, such as a phone number.
            if end == start || found.range.start < end || found.range.len() > SHORT_VALUE {
                at = at.max(found.range.end + usize::from(is_userinfo));
            }
            all.push(found);
        }
    }
    if encoded && decodings > 0 {
        // What the second reading hides makes room for text that this one has not reached.
        if at < text.len() {
            all.clear();
            return scan(text, field, usize::MAX, decodings, all);
        }
        scan_decoded(text, field, decodings - 1, all);
    }
}

#[inline(always)]
fn in_word(text: &[u8], word: Range<usize>, classes: u8, field: Field, judged: &mut usize) -> Option<Found> {
    if chars::before(text, word.start) == b'-'
        && let Some(found) = commands::find(text, word.clone())
    {
        return Some(found);
    }
    if classes == UPPER
        && text[word.clone()] == *b"AUTH"
        && let Some(found) = commands::after_auth(text, word.end)
    {
        return Some(found);
    }
    if tokens::may_be_branded(text, &word)
        && let Some(found) = tokens::branded(text, word.clone())
    {
        return Some(found);
    }
    if classes & DIGIT != 0
        && let Some(found) = numbers::find(text, word.clone())
    {
        return Some(found);
    }
    if classes & UPPER != 0
        && classes & LOWER != 0
        && word.start >= *judged
        && let Some(found) = tokens::random(text, word.clone(), field, judged)
    {
        return Some(found);
    }
    cues::find(text, word.end)
}

/// Reads the text again with its escapes undone, and reports what is found at its place in the original.
fn scan_decoded(text: &[u8], field: Field, decodings: u8, all: &mut Vec<Found>) {
    let mut decoded = Vec::with_capacity(text.len());
    let mut at = 0;
    // After each escape: its end in the decoded text, and in the original.
    let mut ends = vec![(0, 0)];
    while at < text.len() {
        let escape = unescape(&text[at..]);
        let (byte, len) = escape.unwrap_or((text[at], 1));
        let is_form_space = text[at] == b'+' && decoded.last().is_some_and(|&last| b"0123456789)r".contains(&last));
        decoded.push(if is_form_space { b' ' } else { byte });
        at += len;
        if escape.is_some() {
            ends.push((decoded.len(), at));
        }
    }
    let original = |at: usize| {
        let (decoded_end, original_end) = ends[ends.partition_point(|&(end, _)| end <= at) - 1];
        original_end + at - decoded_end
    };
    let mut found = Vec::new();
    scan(&decoded, field, usize::MAX, decodings, &mut found);
    all.extend(
        found.into_iter().filter_map(|Found { range, kind }| kind.at(original(range.start)..original(range.end))),
    );
}

/// The ASCII character that a URL, JSON or HTML escape, or a spelt-out `(at)`, stands for, and the escape's length.
fn unescape(text: &[u8]) -> Option<(u8, usize)> {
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
