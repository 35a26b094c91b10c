//! Cuts a masked message into tokens: words, quotations and punctuation marks.
//!
//! This is the first step of templating. Each token gets a shape, such as a number or a word with a capital, and the
//! roles that the lexicon gives its word. Ids, paths and URLs stay whole, so that each can become one gap.

use crate::causes::chars::{self, ALNUM, DIGIT, LOWER, UPPER, WIDE, before, byte, class, skip};
use crate::causes::lexicon::{self, Roles};
use crate::causes::mask::placeholder_len;

/// How many tokens are read. This bounds the time for one message, and fills a template of the greatest length.
const MAX_TOKENS: usize = 600;
/// How deep quotations may nest. A deeper quotation mark is plain punctuation.
const MAX_QUOTE_DEPTH: usize = 4;
/// Each quotation mark that never closes costs a search to the end, so after this many no more are tried.
const MAX_UNCLOSED_QUOTES: u8 = 8;
/// The opening and closing quotation marks outside ASCII.
const QUOTES: [(&str, &str); 8] =
    [("“", "”"), ("‘", "’"), ("„", "“"), ("«", "»"), ("»", "«"), ("「", "」"), ("『", "』"), ("《", "》")];

/// What a token looks like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenShape {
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
    /// A placeholder of masking, a currency sign or an emoji.
    Value,
    /// An opening quotation mark. The number is the offset of its `Close`.
    Open(usize),
    Close,
    /// Punctuation.
    Mark(u8),
}

/// One token. `start` and `end` are offsets in the message.
#[derive(Clone, Copy)]
pub struct MessageToken {
    pub shape: TokenShape,
    pub roles: Roles,
    pub start: usize,
    pub end: usize,
    /// Whether white space comes before it.
    pub is_spaced: bool,
}

/// The offsets of a closing quotation mark.
#[derive(Clone, Copy, Default)]
struct Closer {
    start: usize,
    end: usize,
}

/// Replaces the contents of `tokens` with the tokens of `text`.
pub fn tokenize(text: &str, tokens: &mut Vec<MessageToken>) {
    tokens.clear();
    let bytes = text.as_bytes();
    // The closing mark of each open quotation.
    let mut closers = [Closer::default(); MAX_QUOTE_DEPTH];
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
        let closer = if depth > 0 { closers[depth - 1] } else { Closer { start: bytes.len(), end: bytes.len() } };
        let limit = closer.start;
        let (shape, end) = if at >= limit {
            depth -= 1;
            (TokenShape::Close, closer.end)
        } else if class(bytes[at]) & ALNUM != 0 {
            word(&text[..limit], at)
        } else if depth < MAX_QUOTE_DEPTH
            && unclosed < MAX_UNCLOSED_QUOTES
            && let Some((inside, closer)) = quotation(&text[..limit], at, &mut unclosed)
        {
            closers[depth] = closer;
            depth += 1;
            (TokenShape::Open(closer.start), inside)
        } else {
            non_word_token(&text[..limit], at)
        };
        let roles = match shape {
            TokenShape::Lower | TokenShape::Capital | TokenShape::Upper => lexicon::roles(&bytes[at..end]),
            TokenShape::Camel | TokenShape::Compound | TokenShape::Cjk => lexicon::listed(&bytes[at..end]),
            _ => Roles::default(),
        };
        tokens.push(MessageToken { shape, roles, start: at, end, is_spaced });
        at = end;
        is_spaced = false;
    }
}

/// Returns the start of the quoted text and its closing mark, if a quotation opens at `at`.
fn quotation(text: &str, at: usize, unclosed: &mut u8) -> Option<(usize, Closer)> {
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
    let Some(start) = (inside + usize::from(is_lone)..bytes.len()).find(closes) else {
        *unclosed += 1;
        return None;
    };
    Some((inside, Closer { start, end: start + close.len() }))
}

/// Returns whether the quotation mark follows a prefix of Python's, as in `b'…'`.
fn is_string_prefix(bytes: &[u8], quote: usize) -> bool {
    matches!(before(bytes, quote), b'b' | b'u') && class(before(bytes, quote - 1)) == 0
}

fn is_cjk(letter: char) -> bool {
    letter >= '\u{2e80}' || ('\u{1100}'..='\u{11ff}').contains(&letter)
}

/// Returns the shape and the end of a token that does not start with an ASCII letter or digit.
fn non_word_token(text: &str, at: usize) -> (TokenShape, usize) {
    let bytes = text.as_bytes();
    let first = text[at..].chars().next().unwrap_or(' ');
    let starts_word = |skipped: usize| class(byte(bytes, at + skipped)) & ALNUM != 0;
    let is_free = class(before(bytes, at)) == 0;
    match first {
        '<' if let Some(len) = placeholder_len(&bytes[at..]) => (TokenShape::Value, at + len),
        '_' | '/' | '@' if is_free && (starts_word(1) || matches!(byte(bytes, at + 1), b'_' | b'.')) => word(text, at),
        '.' | '~' if is_free && (byte(bytes, at + 1) == b'/' || bytes[at..].starts_with(b"../")) => word(text, at),
        ':' if is_free && byte(bytes, at + 1) == b':' && starts_word(2) => word(text, at),
        '$' if byte(bytes, at + 1).is_ascii_digit() => (TokenShape::Value, at + 1),
        _ if first.is_ascii() => (TokenShape::Mark(first as u8), at + 1),
        '：' => (TokenShape::Mark(b':'), at + first.len_utf8()),
        '，' | '、' | '。' => (TokenShape::Mark(b','), at + first.len_utf8()),
        '（' | '）' | '—' | '–' | '→' | '！' | '？' | '·' | '【' | '】' | '✖' => {
            (TokenShape::Mark(b'|'), at + first.len_utf8())
        }
        _ if !first.is_alphanumeric() => (TokenShape::Value, at + first.len_utf8()),
        _ if is_cjk(first) => {
            let len = text[at..]
                .find(|letter: char| !(is_cjk(letter) && letter.is_alphanumeric()))
                .unwrap_or(text.len() - at);
            (TokenShape::Cjk, at + len)
        }
        _ => word(text, at),
    }
}

/// Returns the shape and the end of the word at `start`. The word has at least one character.
fn word(text: &str, start: usize) -> (TokenShape, usize) {
    let bytes = text.as_bytes();
    let mut at = start;
    let mut classes = 0;
    let mut capitals = 0;
    let mut is_joined = false;
    let mut has_dot = false;
    loop {
        while let found @ (LOWER | UPPER | DIGIT) = class(byte(bytes, at)) {
            classes |= found;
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
            return (TokenShape::Url, url_end(bytes, at));
        }
        let is_path = || bytes[start..at].contains(&b'/') || at == start;
        // Where the word would go on after this punctuation.
        let next = match joiner {
            // The apostrophe of "can't" and "O'Brien".
            b'\'' if byte(bytes, at + 1).is_ascii_alphabetic() && at > start && !is_string_prefix(bytes, at) => {
                at += 1;
                continue;
            }
            b'?' if is_path() && byte(bytes, at + 1).is_ascii_alphabetic() => {
                return (TokenShape::Compound, url_end(bytes, at));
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
        has_dot |= joiner == b'.';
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
        _ if is_joined => TokenShape::Compound,
        LOWER => TokenShape::Lower,
        DIGIT => TokenShape::Number,
        UPPER => TokenShape::Upper,
        _ if classes & DIGIT != 0 => TokenShape::Compound,
        _ if starts_upper() && (capitals == 1 || is_surname(&bytes[start..at])) => TokenShape::Capital,
        _ => TokenShape::Camel,
    };
    (shape, if at > start { at } else { text.ceil_char_boundary(start + 1) })
}

/// Returns whether this can be part of a word outside CJK. Thai and Indic words hold marks that are not alphabetic.
fn is_letter(letter: char) -> bool {
    !is_cjk(letter) && (letter.is_alphabetic() || matches!(letter, '\u{300}'..='\u{36f}' | '\u{900}'..='\u{eff}'))
}

/// Returns whether a second capital is that of a name such as "McLean" or "O'Brien".
fn is_surname(word: &[u8]) -> bool {
    word.starts_with(b"Mc") || byte(word, 1) == b'\''
}

/// Returns the end of a URL, without the punctuation of the sentence around it.
fn url_end(bytes: &[u8], mut at: usize) -> usize {
    loop {
        at = skip(bytes, at, |byte| !byte.is_ascii_whitespace() && !b"\"'`<>".contains(&byte));
        match placeholder_len(&bytes[at..]) {
            Some(len) => at += len,
            None => return chars::skip_back(bytes, at, 2, |byte| b".,;:)]".contains(&byte)),
        }
    }
}
