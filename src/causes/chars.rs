//! Byte classes and small scanning steps that masking and grouping share.

pub const LOWER: u8 = 1;
pub const UPPER: u8 = 2;
pub const DIGIT: u8 = 4;
/// Any byte of a character beyond ASCII.
pub const WIDE: u8 = 8;
pub const ALNUM: u8 = LOWER | UPPER | DIGIT;
pub const UUID_LEN: usize = 36;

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

/// Zero beyond either end, so that `at.wrapping_sub(1)` needs no check.
#[inline(always)]
pub fn byte(text: &[u8], at: usize) -> u8 {
    text.get(at).copied().unwrap_or(0)
}

pub fn before(text: &[u8], at: usize) -> u8 {
    byte(text, at.wrapping_sub(1))
}

/// The end and the classes of the ASCII letters and digits at `start`, or else of the wide characters there.
#[inline]
pub fn run(text: &[u8], start: usize) -> (usize, u8) {
    let wanted = if byte(text, start) < 0x80 { ALNUM } else { WIDE };
    let mut end = start;
    let mut classes = 0;
    while end < text.len() && class(text[end]) & wanted != 0 {
        classes |= class(text[end]);
        end += 1;
    }
    (end, classes)
}

/// The first place from `start` on whose byte is not `wanted`.
#[inline]
pub fn skip(text: &[u8], start: usize, wanted: impl Fn(u8) -> bool) -> usize {
    start + text.get(start..).unwrap_or_default().iter().take_while(|&&byte| wanted(byte)).count()
}

/// The start of the `wanted` bytes that end at `end`, looking at `limit` at most.
#[inline]
pub fn skip_back(text: &[u8], end: usize, limit: usize, wanted: impl Fn(u8) -> bool) -> usize {
    end - text[..end].iter().rev().take(limit).take_while(|&&byte| wanted(byte)).count()
}

/// The text, up to `limit` bytes beyond `at`: it bounds a look ahead and keeps positions.
pub fn within(text: &[u8], at: usize, limit: usize) -> &[u8] {
    &text[..text.len().min(at + limit)]
}

pub fn line_end(text: &[u8], start: usize) -> usize {
    let start = start.min(text.len());
    memchr::memchr2(b'\n', b'\r', &text[start..]).map_or(text.len(), |offset| start + offset)
}

#[inline]
pub fn is_uuid(text: &[u8]) -> bool {
    let fits = |(at, byte): (usize, &u8)| {
        if matches!(at, 8 | 13 | 18 | 23) { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    text.len() >= UUID_LEN
        && text[8] == b'-'
        && text[..UUID_LEN].iter().enumerate().fold(true, |all, each| all & fits(each))
}

/// Tells `sMfoVEINDkE` from `maxRetryCount`: most letters of a name stand in lower-case syllables.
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
