//! Replaces personal data and secrets in a text with placeholders, such as `<email>`.
//!
//! `scan` goes through the text once, word by word. At each word it asks the finders in the other files of this folder
//! whether something to mask is there. `Masker` then adds the user's own patterns, and builds the result.
//!
//! Text is masked before it is cut to length, so a limit never leaves half of a secret. A finder either looks only a
//! short way ahead or masks what it has read, so the time grows in proportion to the text.

mod addresses;
mod arguments;
mod commands;
mod echoes;
mod escapes;
mod keyed_values;
mod keys;
mod markup;
mod numbers;
mod phrases;
mod sql;
mod tokens;
mod values;

use std::borrow::Cow;
use std::ops::Range;

use regex::Regex;
use serde::Deserialize;

use self::escapes::{scan_decoded, unescape};
use self::phrases::PHRASES;
use super::chars::{self, DIGIT, LOWER, UPPER};
use crate::model::clip;

/// The furthest that a finder looks back from its word. It fits the longest email address.
const LOOK_BACK: usize = 256;
/// The length up to which a masked value is scanned again, since it may be only the start of a longer one.
const SHORT_VALUE: usize = 8;
/// How many layers of escapes are undone. A URL inside a URL has two, and each costs another pass.
const MAX_DECODINGS: u8 = 2;

/// Whether a finder may start at each byte. The scanner skips all other bytes.
static IS_TRIGGER: [bool; 256] = {
    let mut table = [true; 256];
    let mut byte = 0u8;
    while byte < 0x80 {
        table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'@' | b':' | b'=' | b'%' | b'\\' | b'&');
        byte += 1;
    }
    table
};

/// What a masked piece of text was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum MaskKind {
    Email,
    Phone,
    Card,
    Account,
    NationalId,
    Secret,
    /// A payload or a personal field, which may hold anything.
    Data,
    /// A match of one of the user's patterns.
    Custom,
}

/// The placeholder for each `MaskKind`, in the same order.
const PLACEHOLDERS: [&str; 8] =
    ["<email>", "<phone>", "<card>", "<account>", "<national-id>", "<secret>", "<data>", "<masked>"];

/// Returns the length of the placeholder that `text` starts with, if any.
pub fn placeholder_len(text: &[u8]) -> Option<usize> {
    PLACEHOLDERS.iter().find(|placeholder| text.starts_with(placeholder.as_bytes())).map(|found| found.len())
}

/// A piece of the text that must be masked.
struct MaskedSpan {
    range: Range<usize>,
    kind: MaskKind,
}

impl MaskKind {
    /// Returns a span of this kind, unless the range is empty.
    fn at(self, range: Range<usize>) -> Option<MaskedSpan> {
        (!range.is_empty()).then_some(MaskedSpan { range, kind: self })
    }
}

/// What kind of text is being masked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TextKind {
    /// An id, a name or a version, where random text is to be expected.
    Id,
    /// A message or a stack trace.
    Error,
}

/// Masks text with the built-in finders and the user's patterns.
pub struct Masker {
    /// The user's patterns. A capture group, if there is one, is the part to hide.
    pub hide: Vec<Regex>,
    /// The user's exceptions to the built-in finders.
    pub keep: Vec<Regex>,
}

impl Masker {
    /// Returns the masked text, cut to `max_bytes`.
    pub fn mask<'a>(&self, text: &'a str, text_kind: TextKind, max_bytes: usize) -> Cow<'a, str> {
        let mut found = Vec::new();
        arguments::find(text.as_bytes(), &mut found);
        // Arguments and the user's patterns change how much text stays visible, so then the scanner must read all of it.
        let can_stop_early = found.is_empty() && self.keep.is_empty() && self.hide.is_empty();
        let enough = if can_stop_early { max_bytes } else { usize::MAX };
        scan(text.as_bytes(), text_kind, enough, MAX_DECODINGS, &mut found);
        found.sort_by_key(|found| found.range.start);
        self.apply_patterns(text, &mut found);
        if found.is_empty() {
            return clip(text, max_bytes).into();
        }
        let mut masked = String::with_capacity(text.len().min(max_bytes) + 16);
        let mut copied = 0;
        for MaskedSpan { range, kind } in found {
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

    /// Removes the spans that the user wants to keep, and adds those that the user wants to hide. `found` is sorted.
    fn apply_patterns(&self, text: &str, found: &mut Vec<MaskedSpan>) {
        for pattern in &self.keep {
            let mut kept = pattern.find_iter(text).peekable();
            found.retain(|MaskedSpan { range, .. }| {
                while kept.next_if(|kept| kept.end() <= range.start).is_some() {}
                !kept.peek().is_some_and(|kept| kept.start() <= range.start && range.end <= kept.end())
            });
        }
        for pattern in &self.hide {
            let parts = pattern.captures_iter(text).filter_map(|groups| groups.get(1).or(groups.get(0)));
            found.extend(parts.filter_map(|part| MaskKind::Custom.at(part.range())));
            found.sort_by_key(|found| found.range.start);
        }
    }
}

/// Adds the spans to mask to `all`. It stops once `enough` bytes are known to stay visible.
fn scan(text: &[u8], text_kind: TextKind, enough: usize, decodings: u8, all: &mut Vec<MaskedSpan>) {
    let mut at = 0;
    let mut encoded = false;
    // Random words and SQL statements before these positions have been handled.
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
            // The "at" of `jane(at)example.com`.
            b'a' if end - start == 2 && start > 0 && matches!(unescape(&text[start - 1..]), Some((b'@', _))) => {
                encoded = true;
                None
            }
            _ if end > start => in_word(text, start..end, classes, text_kind, &mut judged),
            b'@' => addresses::around_at_sign(text, start),
            b':' if text[start..].starts_with(b"://") => addresses::in_url(text, start + 3),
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
        // What the decoded pass hides makes room for text that this pass has not reached, so read all of it.
        if at < text.len() {
            all.clear();
            return scan(text, text_kind, usize::MAX, decodings, all);
        }
        scan_decoded(text, text_kind, decodings - 1, all);
    }
}

/// Asks each finder about one word, and returns the first answer. `classes` are those of the word's bytes.
#[inline(always)]
fn in_word(
    text: &[u8],
    word: Range<usize>,
    classes: u8,
    text_kind: TextKind,
    judged: &mut usize,
) -> Option<MaskedSpan> {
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
    if tokens::may_have_known_prefix(text, &word)
        && let Some(found) = tokens::with_known_prefix(text, word.clone())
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
        && let Some(found) = tokens::random(text, word.clone(), text_kind, judged)
    {
        return Some(found);
    }
    keys::find(text, word.end)
}
