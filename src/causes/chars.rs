//! Small helpers that masking and grouping use to scan text as bytes.
//!
//! A byte's class is one bit, so the classes of a whole word fit in one `u8`. Positions are offsets in the text.

pub const LOWER: u8 = 1;
pub const UPPER: u8 = 2;
pub const DIGIT: u8 = 4;
/// The class of any byte of a character outside ASCII.
pub const WIDE: u8 = 8;
pub const ALNUM: u8 = LOWER | UPPER | DIGIT;
pub const UUID_LEN: usize = 36;

/// The class of each byte. Punctuation and white space have none, which is 0.
static CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        classes[byte] = match byte as u8 {
            b'a'..=b'z' => LOWER,
            b'A'..=b'Z' => UPPER,
            b'0'..=b'9' => DIGIT,
            0x80.. => WIDE,
            _ => 0,
        };
        byte += 1;
    }
    classes
};

#[inline(always)]
pub fn class(byte: u8) -> u8 {
    CLASSES[usize::from(byte)]
}

/// Returns the byte at `at`, or 0 outside the text, so that callers need no bounds check.
#[inline(always)]
pub fn byte(text: &[u8], at: usize) -> u8 {
    text.get(at).copied().unwrap_or(0)
}

/// Returns the byte before `at`, or 0 at the start of the text.
pub fn before(text: &[u8], at: usize) -> u8 {
    byte(text, at.wrapping_sub(1))
}

/// Returns the end and the classes of the word at `start`. A word is ASCII letters and digits, or else wide
/// characters.
#[inline]
pub fn run(text: &[u8], start: usize) -> (usize, u8) {
    let wanted = if byte(text, start) < 0x80 { ALNUM } else { WIDE };
    let mut end = start;
    let mut classes = 0;
    // Most of the time of masking is spent here. A loop over single bytes would mispredict the end of every word.
    while wanted == ALNUM
        && let Some(&chunk) = text.get(end..).and_then(<[u8]>::first_chunk)
    {
        let (length, chunk_classes) = leading_alphanumerics(chunk);
        end += length;
        classes |= chunk_classes;
        if length < chunk.len() {
            return (end, classes);
        }
    }
    while end < text.len() && class(text[end]) & wanted != 0 {
        classes |= class(text[end]);
        end += 1;
    }
    (end, classes)
}

/// Returns how many ASCII letters and digits the chunk starts with, and their classes. It tests all bytes at once.
#[inline(always)]
fn leading_alphanumerics(chunk: [u8; 8]) -> (usize, u8) {
    let repeated = |byte: u8| u64::from_le_bytes([byte; 8]);
    let bytes = u64::from_le_bytes(chunk);
    let ascii = !bytes & repeated(0x80);
    let low_bits = bytes & repeated(0x7f);
    // Sets the top bit of each byte that is in the range. A sum reaches that bit when the byte passes a bound.
    let in_range =
        |first: u8, last: u8| (low_bits + repeated(0x80 - first)) & !(low_bits + repeated(0x7f - last)) & ascii;
    let (lower, upper, digits) = (in_range(b'a', b'z'), in_range(b'A', b'Z'), in_range(b'0', b'9'));
    let others = !(lower | upper | digits) & repeated(0x80);
    let before_first_other = others.wrapping_sub(1) & !others;
    let class_if_present = |found: u64, class: u8| if found & before_first_other == 0 { 0 } else { class };
    let classes = class_if_present(lower, LOWER) | class_if_present(upper, UPPER) | class_if_present(digits, DIGIT);
    (others.trailing_zeros() as usize / 8, classes)
}

/// Returns the first position from `start` on whose byte is not `wanted`.
#[inline]
pub fn skip(text: &[u8], start: usize, wanted: impl Fn(u8) -> bool) -> usize {
    start + text.get(start..).unwrap_or_default().iter().take_while(|&&byte| wanted(byte)).count()
}

/// Returns the start of the `wanted` bytes that end at `end`. It goes back by `limit` bytes at most.
#[inline]
pub fn skip_back(text: &[u8], end: usize, limit: usize, wanted: impl Fn(u8) -> bool) -> usize {
    end - text[..end].iter().rev().take(limit).take_while(|&&byte| wanted(byte)).count()
}

/// Returns the text up to `limit` bytes after `at`. This bounds a look ahead, and positions stay the same.
pub fn within(text: &[u8], at: usize, limit: usize) -> &[u8] {
    &text[..text.len().min(at + limit)]
}

/// Returns the position of the next line break, or the end of the text.
pub fn line_end(text: &[u8], start: usize) -> usize {
    let start = start.min(text.len());
    memchr::memchr2(b'\n', b'\r', &text[start..]).map_or(text.len(), |offset| start + offset)
}

/// Returns whether the text ends with `word`, ignoring ASCII case.
pub fn ends_with_word(text: &[u8], word: &str) -> bool {
    // Comparing the last byte alone is faster, and rejects most words.
    text.last().map(|last| last | 0x20) == word.bytes().last().map(|last| last | 0x20)
        && text.len() >= word.len()
        && text[text.len() - word.len()..].eq_ignore_ascii_case(word.as_bytes())
}

/// Returns whether the text starts with a UUID.
#[inline]
pub fn is_uuid(text: &[u8]) -> bool {
    let fits = |(at, byte): (usize, &u8)| {
        if matches!(at, 8 | 13 | 18 | 23) { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    text.len() >= UUID_LEN
        && text[8] == b'-'
        && text[..UUID_LEN].iter().enumerate().fold(true, |all, each| all & fits(each))
}

/// Returns whether a word is like `sMfoVEINDkE`. In a name such as `maxRetryCount`, most letters are in lower-case
/// syllables.
pub fn looks_random(word: &[u8]) -> bool {
    let mut in_syllables = 0;
    let mut numbers = 0;
    let mut humps = 0;
    for part in word.chunk_by(|&a, &b| class(a) == class(b)) {
        match class(part[0]) {
            LOWER if part.len() >= 3 && part.iter().any(|letter| b"aeiouy".contains(letter)) => {
                in_syllables += part.len()
            }
            DIGIT => numbers += 1,
            UPPER => humps += 1,
            _ => {}
        }
    }
    numbers >= 3 || (humps + numbers >= 2 && in_syllables * 2 < word.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_ends_at_the_first_other_byte_wherever_that_stands() {
        for at in 1..20 {
            for other in 0..=u8::MAX {
                let mut text = *b"aaaaaaaaaaaaaaaaaaaZ9";
                text[at] = other;
                let end = skip(&text, 0, |byte| byte.is_ascii_alphanumeric());
                let classes = text[..end].iter().fold(0, |classes, &byte| classes | class(byte));
                assert_eq!(run(&text, 0), (end, classes), "{other} at {at}");
            }
        }
    }
}
