//! A message's headers and body as the format layer takes them, and the values that it finds there.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;

use bstr::ByteSlice;
use chrono::NaiveDateTime;

use super::json::{Json, Member, unescape_step};
use crate::model::Time;
use crate::sources::Lookup;

/// How many members of one object are looked at to guess a format. No wrapper has more, and this bounds the memory.
pub const MAX_MEMBERS: usize = 128;
/// How many fields most dead letters have at most. Room for them is reserved at once, which saves reallocations.
pub const USUAL_MEMBERS: usize = 16;
/// How many lines of a stack trace are read, where it is a list. The classifier needs far fewer.
const MAX_LINES: usize = 500;
/// A longer field name is more likely data than a name, so it is not shown.
const MAX_SHOWN_NAME_BYTES: usize = 48;

/// One header. A broker whose headers have types gives each number or time as text.
#[derive(Clone, Debug, PartialEq)]
pub struct Header<'a> {
    pub name: Cow<'a, [u8]>,
    pub value: Option<Cow<'a, [u8]>>,
}

impl Header<'static> {
    pub fn new(name: &str, value: impl Into<Vec<u8>>) -> Self {
        Self { name: name.as_bytes().to_vec().into(), value: Some(value.into().into()) }
    }
}

/// Which of several headers with one name to read.
#[derive(Clone, Copy, PartialEq)]
pub enum Occurrence {
    First,
    Last,
}

/// The headers and body of one dead letter. It is unmasked: never store or log it.
pub struct RawMessage<'a> {
    pub headers: &'a [Header<'a>],
    pub body: Json<'a>,
    /// The first members of the body. They are found once, and only if something needs them.
    members: OnceCell<Vec<Member<'a>>>,
}

/// A value in a message.
#[derive(Clone, Copy)]
pub enum MessageValue<'a> {
    /// A header's bytes.
    Bytes(&'a [u8]),
    Json(Json<'a>),
}

/// A value, and where it was found.
#[derive(Clone, Copy)]
pub struct Located<'a> {
    pub value: MessageValue<'a>,
    pub location: Location<'a>,
}

/// Where a value is in a message. It displays as the lookup that would find it.
#[derive(Clone, Copy)]
pub enum Location<'a> {
    /// A framework's table names the place.
    Framework(&'a Lookup),
    /// The user's config names the place.
    Config(&'a Lookup),
    /// The place was guessed. `steps` leads to it from the body, or from the header that the first step names.
    Guessed { in_header: bool, steps: [Option<&'a [u8]>; 4] },
}

impl<'a> RawMessage<'a> {
    pub fn new(headers: &'a [Header<'a>], body: &'a [u8]) -> Self {
        Self { headers, body: Json::new(body), members: OnceCell::new() }
    }

    pub fn members(&self) -> &[Member<'a>] {
        self.members.get_or_init(|| {
            let mut members = Vec::with_capacity(USUAL_MEMBERS);
            members.extend(self.body.members().take(MAX_MEMBERS));
            members
        })
    }

    /// The value at a lookup. A header with a null value gives empty bytes.
    pub fn find(&self, lookup: &Lookup, occurrence: Occurrence) -> Option<MessageValue<'a>> {
        match lookup {
            Lookup::Header(name) => self.header(name, occurrence).map(MessageValue::Bytes),
            Lookup::InHeader { name, pointer } => {
                let json = Json::new(self.header(name, occurrence)?);
                json.at(pointer).map(MessageValue::Json)
            }
            Lookup::Pointer(pointer) => self.in_body(pointer).map(MessageValue::Json),
        }
    }

    pub fn header(&self, name: &str, occurrence: Occurrence) -> Option<&'a [u8]> {
        let mut named = self.headers.iter().filter(|header| *header.name == *name.as_bytes());
        let header = if occurrence == Occurrence::First { named.next() } else { named.next_back() };
        header.map(|header| header.value.as_deref().unwrap_or_default())
    }

    fn in_body(&self, pointer: &str) -> Option<Json<'a>> {
        let members = self.members();
        if pointer.is_empty() || !(1..MAX_MEMBERS).contains(&members.len()) {
            return self.body.at(pointer);
        }
        let (name, rest) = split_first_step(pointer);
        members.iter().find(|member| member.is_named(&name))?.value.at(rest)
    }
}

/// The name of the top-level member that a JSON Pointer leads into, and the pointer from there on.
pub fn split_first_step(pointer: &str) -> (Cow<'_, str>, &str) {
    let steps = pointer.strip_prefix('/').unwrap_or(pointer);
    let (name, rest) = steps.split_at(steps.bytes().position(|byte| byte == b'/').unwrap_or(steps.len()));
    (unescape_step(name), rest)
}

impl<'a> MessageValue<'a> {
    /// The value as JSON. A header's bytes are taken as JSON text.
    pub fn json(self) -> Json<'a> {
        match self {
            Self::Bytes(bytes) => Json::new(bytes),
            Self::Json(json) => json,
        }
    }

    /// The bytes of a header or a string, with any escapes still in them. It is enough for a quick look.
    pub fn raw_text(self) -> Option<&'a [u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Json(json) => json.between_quotes(),
        }
    }

    pub fn is_blank(self) -> bool {
        match self.raw_text() {
            Some(text) => text.is_empty(),
            None => self.json().is_null(),
        }
    }

    /// Text, a number or a boolean. An object gives `None`, so that a lookup cannot store a whole payload.
    pub fn scalar(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Bytes(bytes) => Some(bytes.to_str_lossy()),
            Self::Json(json) => json.scalar(),
        }
    }

    /// Like `scalar`, but a list of texts gives one line for each.
    pub fn lines(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Json(json) if json.is_array() => {
                let lines: Vec<_> = json.items().take(MAX_LINES).filter_map(Json::scalar).collect();
                Some(lines.join("\n").into())
            }
            _ => self.scalar(),
        }
    }

    /// A whole number that is not negative. A header may also hold it in binary, as Java's producers write it.
    pub fn number(self) -> Option<i64> {
        let text = self.raw_text().unwrap_or_else(|| self.json().bytes());
        let decimal = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
        let number = match self {
            Self::Bytes(bytes) => decimal.or_else(|| big_endian(bytes)),
            Self::Json(_) => decimal,
        };
        number.filter(|&number| number >= 0)
    }

    /// A time in epoch seconds or milliseconds, or as text with a time zone. Without a zone it could be hours off.
    pub fn time(self) -> Option<Time> {
        if let Some(number) = self.number() {
            return Time::from_epoch(number as f64).ok();
        }
        let text = self.scalar()?;
        if let Ok(seconds) = text.parse() {
            return Time::from_epoch(seconds).ok();
        }
        // NServiceBus writes a colon before the microseconds.
        if text.ends_with(" Z")
            && let Ok(time) = NaiveDateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S:%6f Z")
        {
            return Some(Time::from_millis(time.and_utc().timestamp_millis()));
        }
        let after_date = text.get("2000-01-01".len()..)?;
        if after_date.contains(['Z', 'z', '+', '-']) { text.parse().ok() } else { None }
    }
}

/// Java's `int`, `long` and `BigInteger` alike. Bytes that start like text are not a number that anyone would write.
fn big_endian(bytes: &[u8]) -> Option<i64> {
    let is_binary = (1..=8).contains(&bytes.len()) && bytes[0] < 0x80 && !bytes.iter().all(u8::is_ascii_graphic);
    is_binary.then(|| bytes.iter().fold(0, |number, &byte| number << 8 | i64::from(byte)))
}

impl<'a> Location<'a> {
    pub const BODY: Self = Self::Guessed { in_header: false, steps: [None; 4] };
    pub const HEADERS: Self = Self::Guessed { in_header: true, steps: [None; 4] };

    /// The location of a member or a header that is inside this one.
    pub fn then(mut self, name: &'a [u8]) -> Self {
        if let Self::Guessed { steps, .. } = &mut self
            && let Some(free) = steps.iter_mut().find(|step| step.is_none())
        {
            *free = Some(name);
        }
        self
    }

    pub fn is_in_body(&self) -> bool {
        match self {
            Self::Framework(lookup) | Self::Config(lookup) => matches!(lookup, Lookup::Pointer(_)),
            Self::Guessed { in_header, .. } => !in_header,
        }
    }
}

impl fmt::Display for Location<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (in_header, steps) = match self {
            Self::Framework(lookup) | Self::Config(lookup) => return lookup.fmt(out),
            Self::Guessed { in_header, steps } => (*in_header, steps),
        };
        let mut names = steps.iter().flatten().map(|name| showable(name).unwrap_or("*"));
        let header = if in_header { names.next() } else { None };
        let pointer: String = names.map(|name| format!("/{name}")).collect();
        let lookup = match header {
            Some(name) if pointer.is_empty() => Lookup::Header(name.into()),
            Some(name) => Lookup::InHeader { name: name.into(), pointer },
            None => Lookup::Pointer(pointer),
        };
        lookup.fmt(out)
    }
}

/// A field's name, if it looks like one that a programmer chose. Some payloads use ids or addresses as names.
pub fn showable(name: &[u8]) -> Option<&str> {
    let is_plain = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(byte));
    let digits = name.iter().filter(|byte| byte.is_ascii_digit()).count();
    if is_plain && digits <= 2 && (1..=MAX_SHOWN_NAME_BYTES).contains(&name.len()) {
        str::from_utf8(name).ok()
    } else {
        None
    }
}
