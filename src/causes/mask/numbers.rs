//! Finds phone numbers, card numbers, bank accounts and national ids.
//!
//! Most numbers in an error are harmless ids, which an engineer needs. So a number is masked only if its form shows
//! what it is (the lengths of its groups, a prefix, a check digit), or if a label such as "phone" comes before it.

use std::ops::Range;

use super::{MaskKind, MaskedSpan, PHRASES};
use crate::causes::chars::{before, byte, ends_with_word, skip, skip_back, within};

/// The most groups of digits that are read. A French phone number with its country code has six.
const MAX_GROUPS: usize = 7;
/// The most digits that are read. Cards and accounts have up to 19.
const MAX_DIGITS: usize = 24;

/// A number as groups of digits, with one separator between each two groups.
#[derive(Default)]
struct DigitGroups {
    /// The digits of all groups, as ASCII.
    digits: [u8; MAX_DIGITS],
    /// The length of each group.
    lens: [u8; MAX_GROUPS],
    /// Where each group ends in the text.
    ends: [usize; MAX_GROUPS],
    /// How many groups there are.
    groups: usize,
}

/// Returns the number to mask that starts in `word`, which has at least one digit.
#[inline]
pub fn find(text: &[u8], word: Range<usize>) -> Option<MaskedSpan> {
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
    let number = DigitGroups::read(text, start)?;
    let opened = start - usize::from(before(text, start) == b'(' && byte(text, number.ends[0]) == b')');
    if before(text, start) == b'+'
        && let Some(groups) = number.international(text, start - 1)
    {
        return MaskKind::Phone.at(start - 1..number.ends[groups - 1]);
    }
    let (kind, groups) = number.by_form(text, start).or_else(|| number.by_label(text, start))?;
    kind.at(opened..number.ends[groups - 1] + usize::from(byte(text, number.ends[groups - 1]) == b'X'))
}

impl DigitGroups {
    /// Reads the number at `at`. Returns `None` if it has fewer than seven digits, too few to be personal.
    fn read(text: &[u8], mut at: usize) -> Option<Self> {
        let mut number = Self::default();
        let mut count = 0;
        while number.groups < MAX_GROUPS {
            let end = skip(within(text, at, MAX_DIGITS + 1), at, |byte| byte.is_ascii_digit());
            let next = byte(text, end);
            // An extension, or the check character of a Chinese id, may follow.
            let touches_letter =
                next.is_ascii_alphabetic() && !(next == b'x' && number.groups > 0 || next == b'X' && end - at == 17);
            if end == at || touches_letter || count + end - at > MAX_DIGITS {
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

    /// Returns the digits of the first `groups` groups.
    fn digits(&self, groups: usize) -> &[u8] {
        &self.digits[..self.lens[..groups].iter().map(|&len| usize::from(len)).sum()]
    }

    /// Returns the largest number of groups whose total count of digits is in `range`.
    fn groups_with(&self, range: Range<usize>) -> Option<usize> {
        (1..=self.groups).rev().find(|&groups| range.contains(&self.digits(groups).len()))
    }

    /// Returns how many groups are a phone number with a country code. `plus` is the position of its plus sign.
    fn international(&self, text: &[u8], plus: usize) -> Option<usize> {
        if self.digits[0] == b'0' {
            return None;
        }
        let groups = self.groups_with(8..16)?;
        // A version's build number also follows a plus.
        let version =
            &text[skip_back(text, plus, 32, |byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))..plus];
        (!version.windows(3).any(|three| three[0].is_ascii_digit() && three[1] == b'.' && three[2].is_ascii_digit()))
            .then_some(groups)
    }

    /// Returns what the number is and how many groups belong to it, if the lengths of the groups show that.
    fn by_form(&self, text: &[u8], start: usize) -> Option<(MaskKind, usize)> {
        let digits = &self.digits;
        let gap = byte(text, self.ends[0]);
        let is_mobile = digits.starts_with(b"01") && b"016789".contains(&digits[2]);
        // The middle of a date, a version or a longer id can look like a short phone number.
        let follows_number = b"-.:".contains(&before(text, start)) && before(text, start - 1).is_ascii_digit();
        Some(match self.lens[..self.groups] {
            // Cards: 19 digits, 16 digits, American Express or Diners Club, and with no separators.
            [4, 4, 4, 4, 3, ..] if passes_luhn_check(self.digits(5)) => (MaskKind::Card, 5),
            [4, 4, 4, 4, ..] if b"34569".contains(&digits[0]) || is_card(self.digits(4)) => (MaskKind::Card, 4),
            [4, 6, 4 | 5, ..] if digits[0] == b'3' => (MaskKind::Card, 3),
            [14..=16, ..] if is_card(self.digits(1)) && !(follows_number && text[start - 1] == b'.') => {
                (MaskKind::Card, 1)
            }
            // National ids: the US, Korea with and without a hyphen, China, and Brazil.
            [3, 2, 4, ..] if gap == b'-' && !follows_number && !digits.starts_with(b"000") => (MaskKind::NationalId, 3),
            [6, 7, ..] if is_date(&digits[2..]) && (b'1'..=b'8').contains(&digits[6]) => (MaskKind::NationalId, 2),
            [13, ..] if is_korean_id(self.digits(1)) => (MaskKind::NationalId, 1),
            [17 | 18, ..] if is_chinese_id(&text[start..]) => (MaskKind::NationalId, 1),
            [3, 3, 3, 2, ..] if gap == b'.' && text[self.ends[2]] == b'-' => (MaskKind::NationalId, 4),
            // Phones in groups: Korea, China and North America.
            [3, 3 | 4, 4, ..] if is_mobile || !follows_number && digits[0] >= b'2' => (MaskKind::Phone, 3),
            [3, 4, 4, ..] if digits[0] == b'1' && digits[1] >= b'3' && !follows_number => (MaskKind::Phone, 3),
            [3, 3, 4, ..] if digits[0] >= b'2' && gap == b'-' => (MaskKind::Phone, 3),
            [1, 3, 3, 4, ..] if digits[0] == b'1' && digits[1] >= b'2' && !follows_number => (MaskKind::Phone, 4),
            [3, 7, ..] if gap == b')' => (MaskKind::Phone, 2),
            // Phones with no separators.
            [10, ..] if is_mobile && digits[2] != b'0' => (MaskKind::Phone, 1),
            [11, ..] if digits[0] == b'0' && digits[1] != b'0' && (is_mobile || !follows_number) => {
                (MaskKind::Phone, 1)
            }
            [12, ..] if digits.starts_with(b"8210") => (MaskKind::Phone, 1),
            // A date.
            [2, 2, 4, ..] => return None,
            // Phones: France, any other with a leading 0, and with 00 before a country code.
            [2, 2, 2, 2, 2, ..] if digits[0] == b'0' && digits[1] != b'0' && !follows_number => (MaskKind::Phone, 5),
            [2..=5, 3..=9, ..] if digits[0] == b'0' && digits[1] != b'0' && !follows_number => {
                (MaskKind::Phone, self.groups_with(9..13)?)
            }
            [4, 1..=4, 3..=9, ..] if digits.starts_with(b"00") && digits[2] != b'0' && gap == b' ' => {
                (MaskKind::Phone, self.groups_with(11..17)?)
            }
            _ => return None,
        })
    }

    /// Returns what the number is and how many groups belong to it, if a label before it says that.
    fn by_label(&self, text: &[u8], start: usize) -> Option<(MaskKind, usize)> {
        // These are dates.
        if matches!(self.lens[..self.groups], [4, 2, 2, ..] | [2, 2, 4, ..]) {
            return None;
        }
        let end = skip_back(text, start, 5, |byte| b" :=\"'#(-_\\".contains(&byte));
        if !before(text, end).is_ascii_alphabetic() && before(text, end) < 0x80 && before(text, end) != b'.' {
            return None;
        }
        // In a name such as `gift-card-1700000000000`, the word is part of an id.
        let is_in_name = end + 1 == start && b"-_".contains(&text[end]);
        // Returns where the text ends without this last word.
        let without = |end: usize, word: &str| {
            if !ends_with_word(&text[..end], word) {
                return end;
            }
            skip_back(text, end - word.len(), 1, |byte| b" _-".contains(&byte))
        };
        let labels_ending_at = |end: usize| {
            let starts_word = |at: usize| !before(text, at).is_ascii_alphabetic() || text[at].is_ascii_uppercase();
            let is_label = |label: &String| ends_with_word(&text[..end], label) && starts_word(end - label.len());
            PHRASES.number_labels.iter().find(|group| group.labels.iter().any(is_label))
        };
        let end = without(end, "is");
        let shorter_end = PHRASES.number_words.iter().fold(end, |end, word| without(end, word));
        let label = match labels_ending_at(end) {
            None if shorter_end < end => labels_ending_at(shorter_end)?,
            label => label?,
        };
        let groups = self.groups_with(label.min_digits..label.max_digits + 1)?;
        if is_in_name
            && label.hides == MaskKind::Card
            && (!passes_luhn_check(self.digits(groups)) || self.digits[0] == b'1')
        {
            return None;
        }
        Some((label.hides, groups))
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

/// Returns the value of each digit.
fn values(digits: &[u8]) -> impl DoubleEndedIterator<Item = u32> {
    digits.iter().map(|digit| u32::from(digit - b'0'))
}

/// Returns whether the last digit is the right check digit for a card.
fn passes_luhn_check(digits: &[u8]) -> bool {
    let doubled = |(place, value): (usize, u32)| if place % 2 == 1 { value * 2 % 10 + value / 5 } else { value };
    values(digits).rev().enumerate().map(doubled).sum::<u32>() % 10 == 0
}

/// Returns whether the digits have a card scheme's prefix and length, and the right check digit.
fn is_card(digits: &[u8]) -> bool {
    let prefix = values(&digits[..4]).fold(0, |number, value| number * 10 + value);
    let is_issued = match digits.len() {
        14 => matches!(prefix, 3000..=3059 | 3600..=3699 | 3800..=3999),
        15 => matches!(prefix, 3400..=3499 | 3700..=3799),
        _ => matches!(prefix, 2200..=2720 | 3528..=3589 | 4000..=5599 | 6011 | 6200..=6299 | 6440..=6599),
    };
    is_issued && passes_luhn_check(digits)
}

/// Returns whether the digits start with a month and a day.
fn is_date(digits: &[u8]) -> bool {
    (&b"01"[..]..=b"12").contains(&&digits[..2]) && (&b"01"[..]..=b"31").contains(&&digits[2..4])
}

/// Returns whether this is a resident registration number. One that starts with 1 looks like a time in milliseconds,
/// and is left.
fn is_korean_id(digits: &[u8]) -> bool {
    let sum: u32 = values(&digits[..12]).zip((2..=9).cycle()).map(|(value, weight)| value * weight).sum();
    digits[0] != b'1'
        && is_date(&digits[2..])
        && (b'1'..=b'4').contains(&digits[6])
        && (11 - sum % 11) % 10 == u32::from(digits[12] - b'0')
}

/// Returns whether this is a Chinese resident id, by its birth date and check character. `text` starts with 17 digits.
fn is_chinese_id(text: &[u8]) -> bool {
    let sum = values(&text[..17]).fold(0, |sum, value| (sum + value) * 2 % 11);
    matches!(&text[6..8], b"19" | b"20") && is_date(&text[10..]) && b"10X98765432"[sum as usize] == byte(text, 17)
}

/// Returns the IBAN at `start`: the longest text there whose checksum, modulo 97, is 1.
fn iban(text: &[u8], start: usize) -> Option<MaskedSpan> {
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
    MaskKind::Account.at(start..end?)
}
