//! Makes users' text safe to store and to show.
//!
//! A control character can move a terminal's cursor, and a bidirectional override can make text read as something
//! else. Both are replaced once, where text enters dlqd, so that no page, metric or message needs to think of them.

use std::borrow::Cow;

/// Cuts `text` to at most `max_bytes`, at a character boundary.
pub fn clip(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Makes text safe to show on one line. A tab or line break becomes a space, and other unsafe characters become `�`.
pub fn printable(text: &str) -> Cow<'_, str> {
    replace_unsafe(text, |character| Some(if character.is_whitespace() { ' ' } else { char::REPLACEMENT_CHARACTER }))
}

/// Like `printable`, but keeps tabs and line breaks. Use it for error messages and stack traces.
pub fn printable_lines(text: &str) -> Cow<'_, str> {
    replace_unsafe(text, |character| match character {
        '\n' | '\t' => Some(character),
        '\r' => None,
        _ => Some(char::REPLACEMENT_CHARACTER),
    })
}

fn replace_unsafe(text: &str, replacement: impl Fn(char) -> Option<char>) -> Cow<'_, str> {
    // This runs for every dead letter. A loop with no early exit lets the compiler check many bytes at once.
    // Outside ASCII, each unsafe character has one of these bytes: the first of U+0080 to U+00BF, the last of U+2028
    // to U+202E, or the middle one of U+2066 to U+2069. The `…` in a title has none.
    let is_suspect = |byte: u8| matches!(byte, ..b' ' | 0x7f | 0xc2 | 0xa8..=0xae | 0x81);
    let is_plain = !text.bytes().fold(false, |has_suspect, byte| has_suspect | is_suspect(byte));
    let convert = |character| if is_unsafe(character) { replacement(character) } else { Some(character) };
    if is_plain || text.chars().all(|character| convert(character) == Some(character)) {
        return text.into();
    }
    text.chars().filter_map(convert).collect()
}

/// Control characters, the Unicode line and paragraph separators, and the bidirectional overrides and isolates.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_unsafe_character_passes_the_quick_check() {
        for character in (char::MIN..=char::MAX).filter(|&character| is_unsafe(character)) {
            assert!(!printable(&character.to_string()).contains(character), "{character:?}");
        }
    }

    #[test]
    fn controls_and_overrides_are_replaced_and_every_script_is_kept() {
        assert_eq!(printable("a\u{1b}[2J\u{7}b\u{202e}c\u{9b}\td\n"), "a�[2J�b�c� d ");
        assert_eq!(printable_lines("one\r\n\ttwo\u{2066}"), "one\n\ttwo�");
        for text in ["결제", "שגיאה", "خطأ", "👩‍💻"] {
            assert_eq!(printable(text), text);
        }
    }
}
