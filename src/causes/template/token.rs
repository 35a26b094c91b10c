//! Cuts a masked message into words, quotations and punctuation.

use crate::causes::chars::{self, ALNUM, DIGIT, LOWER, UPPER, WIDE, before, byte, class, skip};
use crate::causes::lexicon::{self, Roles};
use crate::causes::mask::placeholder_len;

/// Long enough for any real message's telling part.
const MAX_TOKENS: usize = 600;
const MAX_QUOTE_DEPTH: usize = 4;
const QUOTES: [(&str, &str); 8] =
    [("“", "”"), ("‘", "’"), ("„", "“"), ("«", "»"), ("»", "«"), ("「", "」"), ("『", "』"), ("《", "》")];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// `order`, and any word of a script without capitals but with spaces.
    Lower,
    /// `Order`
    Capital,
    /// `ECONNRESET`
    Upper,
    /// `orderId`
    Camel,
    Number,
    /// Letters with digits, or parts joined by punctuation: `utf8`, `order_id`, `10.0.0.1:80`, `/tmp/x`.
    Compound,
    /// Korean, Chinese or Japanese.
    Cjk,
    Url,
    /// What masking left, a currency sign or an emoji.
    Value,
    /// The quoted text ends at this offset, where a `Close` stands.
    Open(usize),
    Close,
    Mark(u8),
}

#[derive(Clone, Copy)]
pub struct Token {
    pub shape: Shape,
    pub roles: Roles,
    pub start: usize,
    pub end: usize,
    /// White space comes before it.
    pub is_spaced: bool,
}

pub fn tokenize(text: &str, tokens: &mut Vec<Token>) {
    tokens.clear();
    let bytes = text.as_bytes();
    // The place and length of each open quotation's closing mark.
    let mut closers = [(0, 0); MAX_QUOTE_DEPTH];
    let mut depth = 0usize;
    let mut at = 0;
    let mut is_spaced = false;
    let mut unclosed = 0;
    while at < bytes.len() && tokens.len() < MAX_TOKENS {
        if let [b' ' | b'\t' | b'\r', ..] | [0xc2, 0xa0, ..] = bytes[at..] {
            at = text.ceil_char_boundary(at + 1);
            is_spaced = true;
            continue;
        }
        let (limit, closer_len) = depth.checked_sub(1).map_or((bytes.len(), 0), |top| closers[top]);
        let (shape, end) = if at >= limit {
            depth -= 1;
            (Shape::Close, limit + closer_len)
        } else if class(bytes[at]) & ALNUM != 0 {
            word(&text[..limit], at)
        } else if depth < MAX_QUOTE_DEPTH
            && unclosed < 8
            && let Some((inside, closer)) = quotation(&text[..limit], at, &mut unclosed)
        {
            closers[depth] = closer;
            depth += 1;
            (Shape::Open(closer.0), inside)
        } else {
            other(&text[..limit], at)
        };
        let roles = match shape {
            Shape::Lower | Shape::Capital | Shape::Upper => lexicon::roles(&bytes[at..end]),
            Shape::Camel | Shape::Compound | Shape::Cjk => lexicon::listed(&bytes[at..end]),
            _ => Roles::default(),
        };
        tokens.push(Token { shape, roles, start: at, end, is_spaced });
        at = end;
        is_spaced = false;
    }
}

/// The start of the quoted text, and the place and length of the closing mark.
fn quotation(text: &str, at: usize, unclosed: &mut u8) -> Option<(usize, (usize, usize))> {
    let bytes = text.as_bytes();
    let (open, close) = match bytes[at..] {
        [b'\\', b'"', ..] => ("\\\"", "\\\""),
        [b'\\', b'\'', ..] => ("\\'", "\\'"),
        [b'"', ..] => ("\"", "\""),
        [b'\'', ..] => ("'", "'"),
        [b'`', ..] => ("`", "`"),
        [0x80..=0xff, ..] => *QUOTES.iter().find(|(open, _)| text[at..].starts_with(open))?,
        _ => return None,
    };
    let inside = at + open.len();
    if before(bytes, at).is_ascii_alphanumeric() && open.len() == 1 && !is_string_prefix(bytes, at) {
        return None;
    }
    // A lone quotation mark in quotes is a character, as in `Unexpected token '''`.
    let is_lone = open.len() == 1 && bytes[inside..].starts_with(&[bytes[at], bytes[at]]);
    let closes = |&end: &usize| {
        let is_mark = bytes[end..].starts_with(close.as_bytes())
            || open == "`" && bytes[end] == b'\'' && !bytes[end..].contains(&b'`');
        is_mark
            && (before(bytes, end) != b'\\' || before(bytes, end - 1) == b'\\')
            && !byte(bytes, end + close.len()).is_ascii_alphanumeric()
    };
    let end = (inside + usize::from(is_lone)..bytes.len()).find(closes);
    *unclosed += u8::from(end.is_none());
    Some((inside, (end?, close.len())))
}

/// Python's `b'…'`.
fn is_string_prefix(bytes: &[u8], quote: usize) -> bool {
    matches!(before(bytes, quote), b'b' | b'u') && class(before(bytes, quote - 1)) == 0
}

fn is_cjk(letter: char) -> bool {
    letter >= '\u{2e80}' || ('\u{1100}'..='\u{11ff}').contains(&letter)
}

fn other(text: &str, at: usize) -> (Shape, usize) {
    let bytes = text.as_bytes();
    let first = text[at..].chars().next().unwrap_or(' ');
    let starts_word = |skipped: usize| class(byte(bytes, at + skipped)) & ALNUM != 0;
    let is_free = class(before(bytes, at)) == 0;
    match first {
        '<' if let Some(len) = placeholder_len(&bytes[at..]) => (Shape::Value, at + len),
        '_' | '/' | '@' if is_free && (starts_word(1) || matches!(byte(bytes, at + 1), b'_' | b'.')) => word(text, at),
        '.' | '~' if is_free && (byte(bytes, at + 1) == b'/' || bytes[at..].starts_with(b"../")) => word(text, at),
        ':' if is_free && byte(bytes, at + 1) == b':' && starts_word(2) => word(text, at),
        '$' if byte(bytes, at + 1).is_ascii_digit() => (Shape::Value, at + 1),
        _ if first.is_ascii() => (Shape::Mark(first as u8), at + 1),
        '：' => (Shape::Mark(b':'), at + first.len_utf8()),
        '，' | '、' | '。' => (Shape::Mark(b','), at + first.len_utf8()),
        '（' | '）' | '—' | '–' | '→' | '！' | '？' | '·' | '【' | '】' | '✖' => {
            (Shape::Mark(b'|'), at + first.len_utf8())
        }
        _ if !first.is_alphanumeric() => (Shape::Value, at + first.len_utf8()),
        _ if is_cjk(first) => {
            let len = text[at..]
                .find(|letter: char| !(is_cjk(letter) && letter.is_alphanumeric()))
                .unwrap_or(text.len() - at);
            (Shape::Cjk, at + len)
        }
        _ => word(text, at),
    }
}

/// Takes at least one character.
fn word(text: &str, start: usize) -> (Shape, usize) {
    let bytes = text.as_bytes();
    let mut at = start;
    let mut classes = 0;
    let mut capitals = 0;
    let mut is_joined = false;
    let mut has_dot = false;
    loop {
        while let found @ (LOWER | UPPER | DIGIT) = class(byte(bytes, at)) {
            classes = classes | found;
            capitals += usize::from(found == UPPER);
            at += 1;
        }
        let joiner = byte(bytes, at);
        if joiner == b' ' {
            break;
        }
        if joiner >= 0x80 {
            let Some(letter) = text[at..].chars().next().filter(|&letter| is_letter(letter)) else { break };
            classes |= if letter.is_uppercase() { UPPER } else { LOWER };
            capitals += usize::from(letter.is_uppercase());
            at += letter.len_utf8();
            continue;
        }
        if bytes[at..].starts_with(b"://") {
            return (Shape::Url, url_end(bytes, at));
        }
        let is_path = || bytes[start..at].contains(&b'/') || at == start;
        let next = match joiner {
            // The apostrophe of "can't" and "O'Brien".
            b'\'' if byte(bytes, at + 1).is_ascii_alphabetic() && at > start && !is_string_prefix(bytes, at) => {
                at += 1;
                continue;
            }
            b'?' if is_path() && byte(bytes, at + 1).is_ascii_alphabetic() => {
                return (Shape::Compound, url_end(bytes, at));
            }
            b':' if byte(bytes, at + 1) == b'\\' && at == start + 1 => at + 2,
            b':' if byte(bytes, at + 1) == b':' => at + 2,
            b':' if classes & DIGIT != 0 || has_dot || is_joined => at + 1,
            b',' if classes == DIGIT && byte(bytes, at + 1).is_ascii_digit() => at + 1,
            b'\\' if matches!(byte(bytes, at + 1), b'n' | b'r' | b't') && !is_joined => break,
            b'_' | b'-' | b'.' | b'/' | b'\\' | b'@' | b'+' | b'$' | b'#' | b'%' | b'~' => {
                skip(chars::within(bytes, at, 4), at + 1, |byte| b"_-./$".contains(&byte))
            }
            _ => break,
        };
        let goes_on = match class(byte(bytes, next)) {
            WIDE => text[next..]
                .chars()
                .next()
                .is_some_and(|letter| is_letter(letter) || joiner == b'/' && letter.is_alphabetic()),
            found => found != 0 && !bytes[at..next].starts_with(b"..."),
        };
        if !goes_on && joiner != b'_' && at > start {
            break;
        }
        at = next;
        is_joined = true;
        has_dot = has_dot || joiner == b'.';
        if !goes_on {
            break;
        }
    }
    // A path goes on through letters of any script.
    if is_joined && before(bytes, at) == b'/' && byte(bytes, at) >= 0x80 {
        at = url_end(bytes, at);
    }
    let starts_upper = || text[start..].starts_with(char::is_uppercase);
    let shape = match classes {
        _ if is_joined => Shape::Compound,
        LOWER => Shape::Lower,
        DIGIT => Shape::Number,
        UPPER => Shape::Upper,
        _ if classes & DIGIT != 0 => Shape::Compound,
        _ if starts_upper() && (capitals == 1 || is_surname(&bytes[start..at])) => Shape::Capital,
        _ => Shape::Camel,
    };
    (shape, if at > start { at } else { text.ceil_char_boundary(start + 1) })
}

/// Thai and Indic words hold marks that are not alphabetic.
fn is_letter(letter: char) -> bool {
    !is_cjk(letter) && (letter.is_alphabetic() || matches!(letter, '\u{300}'..='\u{36f}' | '\u{900}'..='\u{eff}'))
}

fn is_surname(word: &[u8]) -> bool {
    word.starts_with(b"Mc") || byte(word, 1) == b'\''
}

fn url_end(bytes: &[u8], mut at: usize) -> usize {
    loop {
        at = skip(bytes, at, |byte| !byte.is_ascii_whitespace() && !b"\"'`<>".contains(&byte));
        match placeholder_len(&bytes[at..]) {
            Some(len) => at += len,
            None => return chars::skip_back(bytes, at, 2, |byte| b".,;:)]".contains(&byte)),
        }
    }
}
