//! Helpers for reading Redis's replies.
//!
//! Any program can write to Redis, so a value of an unexpected shape is read as absent. It is never an error.

use bstr::ByteVec;
use redis::Value;

/// Accessors for `redis::Value`.
pub trait ReplyExt {
    fn bytes(&self) -> Option<&[u8]>;
    fn items(&self) -> &[Value];
    fn into_bytes(self) -> Option<Vec<u8>>;
    fn into_items(self) -> Vec<Value>;
    /// The value as an integer. Text that holds a number, such as a score, is accepted too.
    fn number(&self) -> Option<i64>;

    /// The value as an integer that is not negative.
    fn count(&self) -> Option<u64> {
        self.number()?.try_into().ok()
    }

    fn text(&self) -> Option<&str> {
        str::from_utf8(self.bytes()?).ok()
    }

    fn into_text(self) -> Option<String>
    where
        Self: Sized,
    {
        self.into_bytes().map(ByteVec::into_string_lossy)
    }

    fn item(&self, index: usize) -> &Value {
        self.items().get(index).unwrap_or(&Value::Nil)
    }

    /// The value that follows `name` in a list of alternating names and values.
    fn field(&self, name: &str) -> &Value {
        let pair = self.items().chunks_exact(2).find(|pair| pair[0].bytes() == Some(name.as_bytes()));
        pair.map_or(&Value::Nil, |pair| &pair[1])
    }
}

impl ReplyExt for Value {
    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::BulkString(bytes) => Some(bytes),
            Self::SimpleString(text) => Some(text.as_bytes()),
            _ => None,
        }
    }

    fn items(&self) -> &[Value] {
        if let Self::Array(items) = self { items } else { &[] }
    }

    fn into_bytes(self) -> Option<Vec<u8>> {
        if let Self::BulkString(bytes) = self { Some(bytes) } else { None }
    }

    fn into_items(self) -> Vec<Value> {
        if let Self::Array(items) = self { items } else { Vec::new() }
    }

    fn number(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            _ => self.text()?.parse::<f64>().ok().map(|number| number as i64),
        }
    }
}
