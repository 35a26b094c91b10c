//! Finds values in JSON text without building a tree.
//!
//! A value is a slice of the original bytes, so a payload can be cut out of its wrapper unchanged. Skipping a value
//! takes time in proportion to its length and no memory, however deep it is. The reader checks only what it needs to
//! find where a value ends, so it also accepts the `NaN` that Python writes.

use std::borrow::Cow;

use bstr::ByteSlice;
use memchr::{memchr, memchr_iter};

/// The bytes of one JSON value.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a [u8]);

/// A member of an object, or an item of an array. An item has an empty name.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// The name as it is written, without its quotes.
    pub name: &'a [u8],
    pub value: Json<'a>,
}

/// The members of an object, or the items of an array. It ends early where the text is not JSON.
pub struct Members<'a> {
    rest: &'a [u8],
    have_names: bool,
}

impl<'a> Json<'a> {
    /// Takes the bytes as a value, without checking them.
    pub fn new(bytes: &'a [u8]) -> Self {
        let byte_order_mark = b"\xef\xbb\xbf";
        Self(bytes.strip_prefix(byte_order_mark).unwrap_or(bytes).trim_ascii())
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with(b"{") && self.0.ends_with(b"}")
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with(b"[") && self.0.ends_with(b"]")
    }

    pub fn is_string(self) -> bool {
        self.0.len() >= 2 && self.0.starts_with(b"\"")
    }

    pub fn is_null(self) -> bool {
        self.0 == b"null"
    }

    /// The members of an object. Any other value has none.
    pub fn members(self) -> Members<'a> {
        Members { rest: if self.is_object() { &self.0[1..] } else { &[] }, have_names: true }
    }

    /// The items of an array. Any other value has none.
    pub fn items(self) -> impl Iterator<Item = Json<'a>> {
        let items = Members { rest: if self.is_array() { &self.0[1..] } else { &[] }, have_names: false };
        items.map(|item| item.value)
    }

    pub fn member(self, name: &str) -> Option<Self> {
        self.members().find(|member| member.is_named(name)).map(|member| member.value)
    }

    /// Follows a JSON Pointer such as `/errors/0/message`. In an array, the step `-` is the last item.
    pub fn at(self, pointer: &str) -> Option<Self> {
        pointer.split('/').skip(1).try_fold(self, |value, step| match step {
            _ if !value.is_array() => value.member(&unescape_step(step)),
            "-" => value.items().last(),
            index => value.items().nth(index.parse().ok()?),
        })
    }

    /// What stands between a string's quotes, with its escapes still in it.
    pub fn between_quotes(self) -> Option<&'a [u8]> {
        self.is_string().then(|| &self.0[1..self.0.len() - 1])
    }

    /// The exact text of a string. `None` for any other value, and for a string that is not valid Unicode.
    pub fn string(self) -> Option<Cow<'a, str>> {
        let inner = str::from_utf8(self.between_quotes()?).ok()?;
        if memchr(b'\\', inner.as_bytes()).is_none() {
            return Some(inner.into());
        }
        undo_common_escapes(inner).or_else(|| serde_json::from_slice(self.0).ok()).map(Cow::Owned)
    }

    /// A string, a number or a boolean, as text.
    pub fn scalar(self) -> Option<Cow<'a, str>> {
        match self.0.first()? {
            b'"' => self.string().or_else(|| Some(self.between_quotes()?.to_str_lossy())),
            b'0'..=b'9' | b'-' | b't' | b'f' => Some(self.0.to_str_lossy()),
            _ => None,
        }
    }
}

impl Member<'_> {
    pub fn is_named(&self, name: &str) -> bool {
        // An escape only makes a name longer. This test rejects most names without a search for one.
        let may_match = self.name.len() >= name.len()
            && (self.name.first() == name.as_bytes().first() || self.name.starts_with(b"\\"));
        if !may_match || !self.name.contains(&b'\\') {
            return self.name == name.as_bytes();
        }
        Json(&[b"\"", self.name, b"\""].concat()).string().is_some_and(|own| own == name)
    }
}

/// Undoes the escapes that stack traces and JSON text have. `None` if the text has any other.
/// On a stack trace this is much faster than `serde_json`, which grows a buffer and then copies it.
fn undo_common_escapes(escaped: &str) -> Option<String> {
    let mut text = String::with_capacity(escaped.len());
    let mut copied = 0;
    for backslash in memchr_iter(b'\\', escaped.as_bytes()) {
        if backslash < copied {
            continue;
        }
        text.push_str(&escaped[copied..backslash]);
        text.push(match *escaped.as_bytes().get(backslash + 1)? {
            b'n' => '\n',
            b't' => '\t',
            b'r' => '\r',
            itself @ (b'"' | b'\\' | b'/') => itself.into(),
            _ => return None,
        });
        copied = backslash + 2;
    }
    text.push_str(&escaped[copied..]);
    Some(text)
}

/// One step of a JSON Pointer, as the name that it stands for.
pub fn unescape_step(step: &str) -> Cow<'_, str> {
    if step.contains('~') { step.replace("~1", "/").replace("~0", "~").into() } else { step.into() }
}

impl<'a> Iterator for Members<'a> {
    type Item = Member<'a>;

    fn next(&mut self) -> Option<Member<'a>> {
        let mut rest = std::mem::take(&mut self.rest).trim_ascii_start();
        let mut name: &[u8] = &[];
        if self.have_names {
            let (quoted, after) = rest.split_at(string_length(rest)?);
            name = &quoted[1..quoted.len() - 1];
            rest = after.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
        }
        let (value, after) = rest.split_at(value_length(rest)?);
        self.rest = after.trim_ascii_start().strip_prefix(b",").unwrap_or_default();
        Some(Member { name, value: Json(value) })
    }
}

/// The length of the string at the start of `text`, with its quotes.
fn string_length(text: &[u8]) -> Option<usize> {
    if !text.starts_with(b"\"") {
        return None;
    }
    let mut length = 1;
    loop {
        let quote = length + memchr(b'"', &text[length..])?;
        let backslashes = text[length..quote].iter().rev().take_while(|&&byte| byte == b'\\').count();
        length = quote + 1;
        if backslashes % 2 == 0 {
            return Some(length);
        }
    }
}

/// The length of the value at the start of `text`.
fn value_length(text: &[u8]) -> Option<usize> {
    match text.first()? {
        b'"' => string_length(text),
        b'{' | b'[' => container_length(text),
        _ => {
            let ends_value = |byte: &u8| matches!(byte, b',' | b'}' | b']') || byte.is_ascii_whitespace();
            text.iter().position(ends_value).filter(|&length| length > 0)
        }
    }
}

fn container_length(text: &[u8]) -> Option<usize> {
    let mut depth = 0usize;
    let mut length = 0;
    loop {
        let byte = *text.get(length)?;
        length += if byte == b'"' { string_length(&text[length..])? } else { 1 };
        match byte {
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return Some(length),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
}
