//! Finds the value of a sensitive key in documents that do not put the value right after the key.
//!
//! There are three such forms: an XML element, a YAML block, and a pair such as
//! `{"name": "password", "value": "x"}`. `keys.rs` has already decided that the key is sensitive.

use std::ops::Range;

use super::{LOOK_BACK, PHRASES, values};
use crate::causes::chars::{before, byte, ends_with_word, line_end, skip, skip_back, within};

/// Returns the value of `key`, if the key is in one of the three forms.
pub fn value(text: &[u8], key: &Range<usize>) -> Option<Range<usize>> {
    element_text(text, key).or_else(|| yaml_block(text, key.end)).or_else(|| value_of_pair(text, key))
}

/// Returns the text of `<prefix:Password Type="x">text</prefix:Password>`.
fn element_text(text: &[u8], key: &Range<usize>) -> Option<Range<usize>> {
    let name_start = skip_back(text, key.start, 48, |byte| byte.is_ascii_alphanumeric() || b":_-.".contains(&byte));
    if before(text, name_start) != b'<' || !b"> \n".contains(&byte(text, key.end)) {
        return None;
    }
    let tag_end = skip(within(text, key.end, 2 * LOOK_BACK), key.end, |byte| byte != b'>' && byte != b'<');
    if byte(text, tag_end) != b'>' || before(text, tag_end) == b'/' {
        return None;
    }
    let start = tag_end + 1;
    if text[start..].starts_with(b"<![CDATA[") {
        return Some(start..memchr::memmem::find(&text[start..], b"]]>").map_or(text.len(), |len| start + len + 3));
    }
    // Without a closing tag this is no element. It may be a placeholder in a usage text, as in `AUTH <password>`.
    let end = skip(text, start, |byte| byte != b'<');
    text[end..].starts_with(b"</").then_some(start..end)
}

/// Returns the indented lines after `key: |` or `key: >`.
fn yaml_block(text: &[u8], key_end: usize) -> Option<Range<usize>> {
    let [b':', b' ', b'|' | b'>', ..] = text[key_end..] else { return None };
    let header_end = skip(within(text, key_end, 5), key_end + 3, |byte| b"+-123456789".contains(&byte));
    let start = skip(text, header_end, |byte| byte.is_ascii_whitespace());
    if start == header_end {
        return None;
    }
    let indent = start - skip_back(text, start, LOOK_BACK, |byte| byte == b' ');
    let mut end = line_end(text, start);
    loop {
        let next = skip(text, end, |byte| byte.is_ascii_whitespace());
        let next_indent = next - skip_back(text, next, LOOK_BACK, |byte| byte == b' ');
        if next == text.len() || next_indent < indent.max(1) || text[next..].starts_with(b"at ") {
            return Some(start..end);
        }
        end = line_end(text, next);
    }
}

/// Returns the `value` that stands in the same object as `"name": "key"`, before or after it.
fn value_of_pair(text: &[u8], key: &Range<usize>) -> Option<Range<usize>> {
    let name_start = skip_back(text, key.start, 48, |byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let label_end = skip_back(text, name_start, 8, |byte| b" \\\"':=>".contains(&byte));
    let has_sign = text[label_end..name_start].iter().any(|byte| b":=>".contains(byte));
    if !has_sign || !PHRASES.pair_labels.iter().any(|label| ends_with_word(&text[..label_end], label)) {
        return None;
    }
    let object_end = skip(within(text, key.end, LOOK_BACK), key.end, |byte| byte != b'}');
    let object_start = skip_back(text, label_end, LOOK_BACK, |byte| byte != b'{');
    let mut word_ends =
        (key.end..object_end).chain(if before(text, object_start) == b'{' { object_start..label_end } else { 0..0 });
    word_ends.find_map(|end| {
        if !ends_with_word(&text[..end], "value") {
            return None;
        }
        let word = end - "value".len()..end;
        let (separator, start) = values::separator(text, end)?;
        let after_sign = || (separator != values::KeySeparator::Space).then(|| values::any(text, start));
        element_text(text, &word).or_else(|| yaml_block(text, end)).or_else(after_sign)
    })
}
