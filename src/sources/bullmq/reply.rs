//! Lenient access to Redis's replies: a value of another shape reads as absent.

use bstr::ByteVec;
use redis::Value;

pub trait Reply {
    fn bytes(&self) -> Option<&[u8]>;
    fn items(&self) -> &[Value];
    fn into_bytes(self) -> Option<Vec<u8>>;
    fn into_items(self) -> Vec<Value>;
    /// An integer, or text that holds one, as a score does.
    fn number(&self) -> Option<i64>;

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

    /// Looks into a list of alternating names and values.
    fn field(&self, name: &str) -> &Value {
        let pair = self.items().chunks_exact(2).find(|pair| pair[0].bytes() == Some(name.as_bytes()));
        pair.map_or(&Value::Nil, |pair| &pair[1])
    }
}

impl Reply for Value {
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
