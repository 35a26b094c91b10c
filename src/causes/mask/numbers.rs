//! Phone, card, account and national id numbers. A bare number is an id unless its form or its label says otherwise.

use std::ops::Range;

use super::{Found, Kind};
use crate::causes::chars::{before, byte, skip, skip_back, within};

const MAX_GROUPS: usize = 7;
const MAX_DIGITS: usize = 24;

/// Words that, shortly before a number, say what it is; with the fewest and most digits that it then has.
#[rustfmt::skip]
const LABELS: [(Kind, Range<usize>, &[&str]); 4] = [
    (Kind::Phone, 7..16, &[
        "phone", "tel", "mobile", "msisdn", "whatsapp", "fax", "telephone", "telefon", "sms to", "call to",
        "text to", "전화", "연락처", "휴대폰", "핸드폰", "수신번호", "電話", "手机",
    ]),
    (Kind::Card, 13..20, &["card", "pan", "visa", "mastercard", "amex", "karte", "카드"]),
    (
        Kind::NationalId,
        8..19,
        &["ssn", "social security", "passport", "national id", "tax id", "rrn", "aadhaar", "cpf", "주민", "여권"],
    ),
    (Kind::Account, 8..20, &["bank account", "account number", "routing number", "계좌"]),
];

/// Groups of digits with one separator between each two.
#[derive(Default)]
struct Number {
    digits: [u8; MAX_DIGITS],
    lens: [u8; MAX_GROUPS],
    ends: [usize; MAX_GROUPS],
    groups: usize,
}

/// `word` is a run of letters and digits that has a digit.
#[inline]
pub fn find(text: &[u8], word: Range<usize>) -> Option<Found> {
    let start = skip(&text[..word.end], word.start, |byte| byte.is_ascii_alphabetic());
    let prefix = &text[word.start..start];
    if prefix.len() == 2 && prefix.iter().all(u8::is_ascii_uppercase) {
        return iban(text, word.start);
    }
    // Digits that follow letters belong to an id, unless the letters spell a word.
    let is_word = prefix.len() >= 3 && prefix.iter().any(|letter| (b'g'..=b'z').contains(letter));
    let goes_on = byte(text, word.end + separator_len(&text[word.end..]).unwrap_or(1)).is_ascii_digit();
    if !(prefix.is_empty() || is_word) || word.end - start < 7 && !goes_on {
        return None;
    }
    let number = Number::read(text, start)?;
    let opened = start - usize::from(before(text, start) == b'(' && byte(text, number.ends[0]) == b')');
    if before(text, start) == b'+'
        && let Some(groups) = number.international(text, start - 1)
    {
        return Kind::Phone.at(start - 1..number.ends[groups - 1]);
    }
    let (kind, groups) = number.by_form(text, start).or_else(|| number.by_label(text, start))?;
    kind.at(opened..number.ends[groups - 1] + usize::from(byte(text, number.ends[groups - 1]) == b'X'))
}

impl Number {
    fn read(text: &[u8], mut at: usize) -> Option<Self> {
        let mut number = Self::default();
        let mut count = 0;
        while number.groups < MAX_GROUPS {
            let end = skip(within(text, at, MAX_DIGITS + 1), at, |byte| byte.is_ascii_digit());
            let next = byte(text, end);
            // An extension, or the check character of a Chinese id, may follow.
            let is_glued =
                next.is_ascii_alphabetic() && !(next == b'x' && number.groups > 0 || next == b'X' && end - at == 17);
            if end == at || is_glued || count + end - at > MAX_DIGITS {
                break;
            }
            number.digits[count..count + end - at].copy_from_slice(&text[at..end]);
            count += end - at;
            number.lens[number.groups] = (end - at) as u8;
            number.ends[number.groups] = end;
            number.groups += 1;
            let is_after_german_area_code =
                next == b'/' && number.groups == 1 && number.digits[0] == b'0' && count >= 3;
            at = match separator_len(&text[end..]) {
                Some(len) => end + len,
                None if is_after_german_area_code => end + 1,
                None => break,
            };
        }
        (count >= 7).then_some(number)
    }

    fn digits(&self, groups: usize) -> &[u8] {
        &self.digits[..self.lens[..groups].iter().map(|&len| usize::from(len)).sum()]
    }

    /// The most groups that together have a count of digits in `range`.
    fn groups_with(&self, range: Range<usize>) -> Option<usize> {
        (1..=self.groups).rev().find(|&groups| range.contains(&self.digits(groups).len()))
    }

    fn international(&self, text: &[u8], plus: usize) -> Option<usize> {
        let groups = self.groups_with(8..16).filter(|_| self.digits[0] != b'0')?;
        // A version's build number also follows a plus.
        let version =
            &text[skip_back(text, plus, 32, |byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))..plus];
        (!version.windows(3).any(|three| three[0].is_ascii_digit() && three[1] == b'.' && three[2].is_ascii_digit()))
            .then_some(groups)
    }

    fn by_form(&self, text: &[u8], start: usize) -> Option<(Kind, usize)> {
        let digits = &self.digits;
        let gap = byte(text, self.ends[0]);
        let is_mobile = digits.starts_with(b"01") && b"016789".contains(&digits[2]);
        // The middle of a date, a version or a longer id can look like a short phone number.
        let is_tail = b"-.:".contains(&before(text, start)) && before(text, start - 1).is_ascii_digit();
        Some(match self.lens[..self.groups] {
            [4, 4, 4, 4, 3, ..] if luhn(self.digits(5)) => (Kind::Card, 5),
            [4, 4, 4, 4, ..] if b"34569".contains(&digits[0]) || is_card(self.digits(4)) => (Kind::Card, 4),
            [4, 6, 4 | 5, ..] if digits[0] == b'3' => (Kind::Card, 3),
            [14..=16, ..] if is_card(self.digits(1)) && !(is_tail && text[start - 1] == b'.') => (Kind::Card, 1),
            [3, 2, 4, ..] if gap == b'-' && !is_tail && !digits.starts_with(b"000") => (Kind::NationalId, 3),
            [6, 7, ..] if is_date(&digits[2..]) && (b'1'..=b'8').contains(&digits[6]) => (Kind::NationalId, 2),
            [13, ..] if is_korean_id(self.digits(1)) => (Kind::NationalId, 1),
            [17 | 18, ..] if is_chinese_id(&text[start..]) => (Kind::NationalId, 1),
            [3, 3, 3, 2, ..] if gap == b'.' && text[self.ends[2]] == b'-' => (Kind::NationalId, 4),
            [3, 3 | 4, 4, ..] if is_mobile || !is_tail && digits[0] >= b'2' => (Kind::Phone, 3),
            [3, 4, 4, ..] if digits[0] == b'1' && digits[1] >= b'3' && !is_tail => (Kind::Phone, 3),
            [3, 3, 4, ..] if digits[0] >= b'2' && gap == b'-' => (Kind::Phone, 3),
            [1, 3, 3, 4, ..] if digits[0] == b'1' && digits[1] >= b'2' && !is_tail => (Kind::Phone, 4),
            [3, 7, ..] if gap == b')' => (Kind::Phone, 2),
            [10, ..] if is_mobile && digits[2] != b'0' => (Kind::Phone, 1),
            [11, ..] if digits[0] == b'0' && digits[1] != b'0' && (is_mobile || !is_tail) => (Kind::Phone, 1),
            [12, ..] if digits.starts_with(b"8210") => (Kind::Phone, 1),
            [2, 2, 4, ..] => return None,
            [2, 2, 2, 2, 2, ..] if digits[0] == b'0' && digits[1] != b'0' && !is_tail => (Kind::Phone, 5),
            [2..=5, 3..=9, ..] if digits[0] == b'0' && digits[1] != b'0' && !is_tail => {
                (Kind::Phone, self.groups_with(9..13)?)
            }
            [4, 1..=4, 3..=9, ..] if digits.starts_with(b"00") && digits[2] != b'0' && gap == b' ' => {
                (Kind::Phone, self.groups_with(11..17)?)
            }
            _ => return None,
        })
    }

    fn by_label(&self, text: &[u8], start: usize) -> Option<(Kind, usize)> {
        if matches!(self.lens[..self.groups], [4, 2, 2, ..] | [2, 2, 4, ..]) {
            return None;
        }
        let end = skip_back(text, start, 5, |byte| b" :=\"'#(-_\\".contains(&byte));
        if !before(text, end).is_ascii_alphabetic() && before(text, end) < 0x80 && before(text, end) != b'.' {
            return None;
        }
        // In a name such as `gift-card-1700000000000`, the word is part of an id.
        let is_in_name = end + 1 == start && b"-_".contains(&text[end]);
        let without = |end: usize, filler: &str| match ends_with(&text[..end], filler) {
            true => skip_back(text, end - filler.len(), 1, |byte| b" _-".contains(&byte)),
            false => end,
        };
        let labelled = |end: usize| {
            let starts_word = |at: usize| !before(text, at).is_ascii_alphabetic() || text[at].is_ascii_uppercase();
            let is_label = |label: &&str| ends_with(&text[..end], label) && starts_word(end - label.len());
            LABELS.iter().find(|(_, _, labels)| labels.iter().any(is_label))
        };
        let end = without(end, "is");
        let bare = ["number", "no.", "no", "번호"].into_iter().fold(end, without);
        let (kind, range, _) = labelled(end).or_else(|| (bare < end).then(|| labelled(bare))?)?;
        let groups = self.groups_with(range.clone())?;
        (!is_in_name || *kind != Kind::Card || luhn(self.digits(groups)) && self.digits[0] != b'1')
            .then_some((*kind, groups))
    }
}

/// Returns the length of the separator between two groups of digits, if `text` starts with one.
fn separator_len(text: &[u8]) -> Option<usize> {
    match text {
        [b')', b' ' | b'-', ..] | [b' ' | b'-', b'(', ..] => Some(2),
        // The second pattern is the Unicode hyphens and the en dash.
        [b' ', b'-', b' ', ..] | [0xe2, 0x80, 0x90..=0x93, ..] => Some(3),
        [b' ' | b'-' | b'.' | b'(' | b')', ..] => Some(1),
        _ => None,
    }
}

fn ends_with(text: &[u8], word: &str) -> bool {
    // Most labels differ in their last letter.
    text.last().map(|last| last | 0x20) == word.bytes().last().map(|last| last | 0x20)
        && text.len() >= word.len()
        && text[text.len() - word.len()..].eq_ignore_ascii_case(word.as_bytes())
}

fn values(digits: &[u8]) -> impl DoubleEndedIterator<Item = u32> {
    digits.iter().map(|digit| u32::from(digit - b'0'))
}

fn luhn(digits: &[u8]) -> bool {
    let doubled = |(place, value): (usize, u32)| if place % 2 == 1 { value * 2 % 10 + value / 5 } else { value };
    values(digits).rev().enumerate().map(doubled).sum::<u32>() % 10 == 0
}

/// A card scheme's prefix and length, and a right check digit.
fn is_card(digits: &[u8]) -> bool {
    let prefix = values(&digits[..4]).fold(0, |number, value| number * 10 + value);
    let is_issued = match digits.len() {
        14 => matches!(prefix, 3000..=3059 | 3600..=3699 | 3800..=3999),
        15 => matches!(prefix, 3400..=3499 | 3700..=3799),
        _ => matches!(prefix, 2200..=2720 | 3528..=3589 | 4000..=5599 | 6011 | 6200..=6299 | 6440..=6599),
    };
    is_issued && luhn(digits)
}

/// Starts with a month and a day.
fn is_date(digits: &[u8]) -> bool {
    (&b"01"[..]..=b"12").contains(&&digits[..2]) && (&b"01"[..]..=b"31").contains(&&digits[2..4])
}

/// A resident registration number. One that starts with 1 cannot be told from a time in milliseconds.
fn is_korean_id(digits: &[u8]) -> bool {
    let sum: u32 = values(&digits[..12]).zip((2..=9).cycle()).map(|(value, weight)| value * weight).sum();
    digits[0] != b'1'
        && is_date(&digits[2..])
        && (b'1'..=b'4').contains(&digits[6])
        && (11 - sum % 11) % 10 == u32::from(digits[12] - b'0')
}

/// `text` starts with at least 17 digits.
fn is_chinese_id(text: &[u8]) -> bool {
    let sum = values(&text[..17]).fold(0, |sum, value| (sum + value) * 2 % 11);
    matches!(&text[6..8], b"19" | b"20") && is_date(&text[10..]) && b"10X98765432"[sum as usize] == byte(text, 17)
}

fn iban(text: &[u8], start: usize) -> Option<Found> {
    let fold = |rest: u32, byte: u8| {
        char::from(byte).to_digit(36).map_or(rest, |value| (rest * if value < 10 { 10 } else { 100 } + value) % 97)
    };
    let head = text.get(start..start + 4).filter(|head| head[3].is_ascii_digit())?;
    let mut rest = 0;
    let mut count = 4;
    let mut end = None;
    for at in start + 4..text.len().min(start + 42) {
        if text[at].is_ascii_digit() || text[at].is_ascii_uppercase() {
            rest = fold(rest, text[at]);
            count += 1;
            if (15..=34).contains(&count)
                && !byte(text, at + 1).is_ascii_alphanumeric()
                && head.iter().copied().fold(rest, fold) == 1
            {
                end = Some(at + 1);
            }
        } else if text[at] != b' ' || count % 4 != 0 {
            break;
        }
    }
    Kind::Account.at(start..end?)
}
