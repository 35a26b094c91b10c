//! Lookups: how the config names a value in a message's body or headers.

use std::fmt;

use serde::Deserialize;

/// The lookup for the key of a Kafka record. It is held as a header of this name, which no writer uses.
const KAFKA_KEY: &str = "kafka:key";

/// A path into a JSON payload (`order.id`, or the JSON Pointer `/order/id`), a header (`header:x-job-type`), or a JSON
/// Pointer into a header (`header:x-error#/message`). In `keep`, `kafka:key` is the key of a Kafka record.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(from = "String")]
#[schemars(with = "String")]
pub enum Lookup {
    Header(String),
    /// A value inside a header that holds JSON.
    InHeader {
        name: String,
        pointer: String,
    },
    /// A JSON Pointer into the body. An empty one is the whole body.
    Pointer(String),
}

impl From<String> for Lookup {
    fn from(text: String) -> Self {
        if let Some(header) = text.strip_prefix("header:").map(str::trim) {
            return match header.split_once("#/") {
                Some((name, path)) => Self::InHeader { name: name.to_owned(), pointer: format!("/{path}") },
                None => Self::Header(header.to_owned()),
            };
        }
        if text == KAFKA_KEY {
            return Self::Header(text);
        }
        if text == "$" {
            return Self::Pointer(String::new());
        }
        if text.starts_with('/') {
            return Self::Pointer(text);
        }
        let steps = text.strip_prefix("$.").unwrap_or(&text).split('.');
        Self::Pointer(steps.map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1"))).collect())
    }
}

/// The lookup as a user would write it.
impl fmt::Display for Lookup {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) if self.is_kafka_key() => out.write_str(name),
            Self::Header(name) => write!(out, "header:{name}"),
            Self::InHeader { name, pointer } => write!(out, "header:{name}#{pointer}"),
            Self::Pointer(pointer) if pointer.is_empty() => out.write_str("$"),
            Self::Pointer(pointer) if pointer.contains(['.', '~']) => out.write_str(pointer),
            Self::Pointer(pointer) => out.write_str(&pointer[1..].replace('/', ".")),
        }
    }
}

impl Lookup {
    pub fn is_whole_body(&self) -> bool {
        matches!(self, Self::Pointer(pointer) if pointer.is_empty())
    }

    pub fn is_kafka_key(&self) -> bool {
        matches!(self, Self::Header(name) if name == KAFKA_KEY)
    }

    /// The header that it reads, if it reads one.
    pub fn header_name(&self) -> Option<&str> {
        match self {
            Self::Header(name) | Self::InHeader { name, .. } => Some(name),
            Self::Pointer(_) => None,
        }
    }
}
