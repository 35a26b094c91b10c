//! Tells an exception's class from its message.

use crate::causes::chars::{ALNUM, byte, class, skip, skip_back, within};

const MAX_CLASS_BYTES: usize = 200;
#[rustfmt::skip]
const ENDINGS: [&str; 10] = [
    "Error", "Exception", "Timeout", "Failure", "Fault", "Violation", "Exceeded", "NotFound", "DoesNotExist",
    "Throwable",
];

#[derive(Clone, Copy, Default)]
pub struct Exception<'a> {
    /// Without its package. Empty when there is none.
    pub class: &'a str,
    pub message: &'a str,
}

impl<'a> Exception<'a> {
    /// Reads a trace's header, where any name before the colon is a class.
    pub fn from_header(header: &'a str) -> Self {
        Self::split(header.trim_ascii(), true).unwrap_or(Self { class: "", message: header.trim_ascii() })
    }

    /// Follows the classes that wrappers spell out in their messages, as in "a.Wrapper: b.Root: text".
    pub fn wrapped(self) -> Option<Self> {
        const NESTED: &str = "; nested exception is ";
        // Nearly every message is ruled out by this one look.
        if memchr::memchr(b':', self.message.as_bytes()).is_none() && self.message.contains(' ') {
            return None;
        }
        let nested = || self.message.contains(NESTED).then(|| self.message.rsplit_once(NESTED))?;
        Self::split(self.message, false).or_else(|| Self::split(nested()?.1, true))
    }

    fn split(text: &'a str, is_header: bool) -> Option<Self> {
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
            || is_capital && ENDINGS.iter().any(|ending| class.ends_with(ending));
        (is_class && !class.is_empty())
            .then(|| Self { class, message: text.get(colon + 1..).unwrap_or_default().trim_ascii() })
    }
}

pub fn starts_with_class(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_uppercase()) && Exception::split(text, true).is_some()
}

/// `ValidationError` for `pydantic_core.ValidationError`: packages move, and not every source names them.
pub fn short_class(name: &str) -> &str {
    let name = name.trim_ascii();
    let start = skip_back(name.as_bytes(), name.len(), usize::MAX, |byte| {
        class(byte) & ALNUM != 0 || byte == b'_' || byte == b'$'
    });
    let is_qualified =
        name[..start].ends_with(['.', ':', '\\', '+']) && memchr::memchr3(b' ', b'@', b'=', name.as_bytes()).is_none();
    if is_qualified && start < name.len() { &name[start..] } else { name }
}
