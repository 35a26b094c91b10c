//! Splits the header of a stack trace, such as `java.io.IOException: disk full`, into the exception's class and its
//! message. A message may itself start with a class, when one exception wraps another.

use super::PHRASES;
use crate::causes::chars::{ALNUM, byte, class, skip, skip_back, within};

/// The length beyond which a name is not taken for a class, with its package.
pub const MAX_CLASS_BYTES: usize = 200;

/// One exception of a chain.
#[derive(Clone, Copy, Default)]
pub struct Exception<'a> {
    /// The class without its package. It is empty when there is none.
    pub class: &'a str,
    pub message: &'a str,
}

impl<'a> Exception<'a> {
    /// Reads the header of a trace, in which any name before the colon is a class.
    pub fn from_header(header: &'a str) -> Self {
        Self::split(header.trim_ascii(), true).unwrap_or(Self { class: "", message: header.trim_ascii() })
    }

    /// Returns the exception that this one names in its message, as in "a.Wrapper: b.Root: text".
    pub fn wrapped(self) -> Option<Self> {
        const NESTED: &str = "; nested exception is ";
        // This quick test rejects most messages.
        if memchr::memchr2(b':', b'*', self.message.as_bytes()).is_none() && self.message.contains(' ') {
            return None;
        }
        if let Some(inner) = Self::split(self.message, false) {
            return Some(inner);
        }
        // `contains` is much faster than a search that fails.
        if !self.message.contains(NESTED) {
            return None;
        }
        Self::split(self.message.rsplit_once(NESTED)?.1, true)
    }

    /// Returns the class and the message, if the text starts with a class. Outside a header, the name must look like
    /// one.
    fn split(text: &'a str, is_header: bool) -> Option<Self> {
        // Elixir writes `** (Class) message`.
        if let Some((class, message)) = text.strip_prefix("** (").and_then(|rest| rest.split_once(')')) {
            return Some(Self { class: short_class(class), message: message.trim_ascii() });
        }
        let near = within(text.as_bytes(), 0, MAX_CLASS_BYTES);
        let is_name = |byte: u8| class(byte) & ALNUM != 0 || matches!(byte, b'.' | b'_' | b'$' | b'\\');
        let mut end = skip(near, 0, is_name);
        while near[end..].starts_with(b"::") {
            end = skip(near, end + 2, is_name);
        }
        // Node adds " [ERR_CODE]" and .NET " (0x80004005)".
        let colon = match near[end..] {
            [b' ', b'[' | b'(', ..] => skip(near, end + 2, |byte| is_name(byte) || byte == b'-') + 1,
            _ => end,
        };
        let is_ended = |at: usize| matches!(text.as_bytes().get(at), None | Some(b' ' | b'\n' | b'\r'));
        if !(byte(near, colon) == b':' && is_ended(colon + 1)
            || end == text.len()
            || is_header && matches!(byte(near, end), b'\n' | b'\r'))
        {
            return None;
        }
        let class = short_class(&text[..end]);
        let is_capital = class.starts_with(|first: char| first.is_ascii_uppercase());
        let is_qualified =
            is_capital && end < text.len() && (text[..end].matches('.').count() > 1 || text[..end].contains("::"));
        let is_class = is_header && (is_capital || end < text.len())
            || is_qualified
            || is_capital && PHRASES.class_endings.any_ends(class);
        if !is_class || class.is_empty() {
            return None;
        }
        Some(Self { class, message: text.get(colon + 1..).unwrap_or_default().trim_ascii() })
    }
}

pub fn starts_with_class(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_uppercase()) && Exception::split(text, true).is_some()
}

/// Returns `ValidationError` for `pydantic_core.ValidationError`. Packages move, and not every broker records them.
pub fn short_class(name: &str) -> &str {
    let name = name.trim_ascii();
    let start = skip_back(name.as_bytes(), name.len(), usize::MAX, |byte| {
        class(byte) & ALNUM != 0 || byte == b'_' || byte == b'$'
    });
    let is_qualified =
        name[..start].ends_with(['.', ':', '\\', '+']) && memchr::memchr3(b' ', b'@', b'=', name.as_bytes()).is_none();
    if is_qualified && start < name.len() { &name[start..] } else { name }
}
