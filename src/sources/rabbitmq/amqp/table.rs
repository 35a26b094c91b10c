//! Reads and writes AMQP field tables, the form in which a message carries its headers.
//!
//! A table is read in place, and nothing is decoded until it is asked for. So neither deep nesting nor a name that
//! is not UTF-8 can make a table unreadable.

use std::borrow::Cow;
use std::iter;

use amq_protocol::types::generation::gen_field_table;
use serde_json::Value;

use super::methods;

/// The bytes of a table: a name and a value for each entry.
#[derive(Clone, Copy, Default)]
pub struct HeaderTable<'a>(pub &'a [u8]);

/// A value as it is on the wire: a letter that gives its type, and then its bytes.
#[derive(Clone, Copy)]
pub struct TableValue<'a>(pub &'a [u8]);

impl<'a> HeaderTable<'a> {
    /// Returns the entries in order, repeated names included. It stops at the first entry that is malformed.
    pub fn entries(self) -> impl Iterator<Item = (&'a [u8], TableValue<'a>)> {
        let mut rest = self.0;
        iter::from_fn(move || Some((take_short(&mut rest)?, TableValue::take(&mut rest)?)))
    }

    pub fn get(self, name: &str) -> Option<TableValue<'a>> {
        self.entries().find(|(key, _)| *key == name.as_bytes()).map(|(_, field)| field)
    }

    pub fn text(self, name: &str) -> Option<Cow<'a, str>> {
        self.get(name)?.text()
    }

    /// Reads an integer, or a string that holds one.
    pub fn number<T: TryFrom<i64>>(self, name: &str) -> Option<T> {
        let field = self.get(name)?;
        field.integer().or_else(|| field.text()?.parse().ok())?.try_into().ok()
    }
}

impl<'a> TableValue<'a> {
    /// Takes one value off the start of `rest`. The letters are RabbitMQ's, which differ from the specification's.
    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let size = match rest.first()? {
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'u' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'l' | b'L' | b'd' | b'T' => 8,
            b'S' | b'x' | b'A' | b'F' => 4 + take_long(&mut &rest[1..])?.len(),
            _ => return None,
        };
        rest.split_off(..=size).map(Self)
    }

    /// Returns what follows the letter and the four bytes of length, if the value's type is one of `letters`.
    fn contents(self, letters: &[u8]) -> Option<&'a [u8]> {
        if letters.contains(self.0.first()?) { self.0.get(5..) } else { None }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        self.contents(b"Sx")
    }

    pub fn table(self) -> Option<HeaderTable<'a>> {
        self.contents(b"F").map(HeaderTable)
    }

    /// Returns the items of an array. Any other value has none.
    pub fn items(self) -> impl Iterator<Item = TableValue<'a>> {
        let mut rest = self.contents(b"A").unwrap_or_default();
        iter::from_fn(move || Self::take(&mut rest))
    }

    fn integer(self) -> Option<i64> {
        let (letter, bytes) = self.0.split_first()?;
        // The bits above the value are all ones for a negative number, and otherwise all zeros.
        let fill = match letter {
            b'B' | b'u' | b'i' | b'T' => 0,
            b'b' | b's' | b'I' | b'l' | b'L' => i64::from(bytes.first()?.cast_signed() >> 7),
            _ => return None,
        };
        Some(bytes.iter().fold(fill, |number, &byte| number << 8 | i64::from(byte)))
    }

    /// Whether it is a table or an array.
    pub fn is_nested(self) -> bool {
        self.contents(b"FA").is_some()
    }

    /// Converts the value to JSON in which every scalar is a string. What lies deeper than `depth` becomes null.
    pub fn to_json(self, depth: usize) -> Value {
        if !self.is_nested() || depth == 0 {
            return self.text().map_or(Value::Null, |text| Value::String(text.into_owned()));
        }
        match self.table() {
            Some(table) => {
                let members = table.entries();
                members.map(|(name, value)| (String::from_utf8_lossy(name), value.to_json(depth - 1))).collect()
            }
            None => self.items().map(|item| item.to_json(depth - 1)).collect(),
        }
    }

    /// Returns a string, number or boolean as text.
    pub fn text(self) -> Option<Cow<'a, str>> {
        Some(match self.0 {
            [b't', value] => (*value != 0).to_string().into(),
            [b'f', bytes @ ..] => f32::from_be_bytes(bytes.try_into().ok()?).to_string().into(),
            [b'd', bytes @ ..] => f64::from_be_bytes(bytes.try_into().ok()?).to_string().into(),
            _ => self.bytes().map(String::from_utf8_lossy).or_else(|| Some(self.integer()?.to_string().into()))?,
        })
    }
}

/// A table being written.
#[derive(Default)]
pub struct TableBuilder(pub Vec<u8>);

impl TableBuilder {
    pub fn field(&mut self, name: &[u8], field: TableValue<'_>) {
        put_short(&mut self.0, name);
        self.0.extend(field.0);
    }

    pub fn text(&mut self, name: impl AsRef<[u8]>, text: &[u8]) {
        self.field(name.as_ref(), TableValue(b"S"));
        put_long(&mut self.0, text);
    }

    /// Adds each member of a JSON object, with the AMQP type that matches its JSON type.
    pub fn members_of(&mut self, object: &Value) {
        if let Ok(written) = gen_field_table(&methods::table(object))(Vec::new().into()) {
            // The first four bytes are the table's length.
            self.0.extend(&written.write[4..]);
        }
    }

    pub fn integer(&mut self, name: &str, number: i64) {
        self.field(name.as_bytes(), TableValue(b"l"));
        self.0.extend(number.to_be_bytes());
    }
}

/// Takes `N` bytes off the start of `rest`.
pub fn take_array<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

/// Takes a short string off the start of `rest`: one byte of length, and then that many bytes.
pub fn take_short<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [size] = take_array(rest)?;
    rest.split_off(..usize::from(size))
}

/// Takes a long string off the start of `rest`: four bytes of length, and then that many bytes.
pub fn take_long<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = u32::from_be_bytes(take_array(rest)?);
    rest.split_off(..size as usize)
}

/// Writes a short string, cut to 255 bytes.
pub fn put_short(out: &mut Vec<u8>, bytes: &[u8]) {
    let size = u8::try_from(bytes.len()).unwrap_or(u8::MAX);
    out.push(size);
    out.extend(&bytes[..size.into()]);
}

pub fn put_long(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_be_bytes());
    out.extend(bytes);
}
