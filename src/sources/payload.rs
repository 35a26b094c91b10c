//! Lookups: how the config names a value in a message's body or headers.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;

use super::format::Json;

/// A path into a JSON payload (`order.id`, or the JSON Pointer `/order/id`), a header (`header:x-job-type`), or a JSON
/// Pointer into a header (`header:x-error#/message`).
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

    /// The header that it reads, if it reads one.
    pub fn header_name(&self) -> Option<&str> {
        match self {
            Self::Header(name) | Self::InHeader { name, .. } => Some(name),
            Self::Pointer(_) => None,
        }
    }
}

/// A message's body and headers, for code that needs only the user's lookups and not the whole format layer.
pub struct Payload<'a> {
    body: Json<'a>,
    header: &'a dyn Fn(&str) -> Option<Cow<'a, str>>,
}

impl<'a> Payload<'a> {
    pub fn new(body: &'a [u8], header: &'a dyn Fn(&str) -> Option<Cow<'a, str>>) -> Self {
        Self { body: Json::new(body), header }
    }

    /// The value at a lookup. Only text, numbers and booleans count, so that a lookup cannot store a whole object.
    pub fn get(&self, lookup: &Lookup) -> Option<Cow<'_, str>> {
        match lookup {
            Lookup::Header(name) => (self.header)(name),
            Lookup::InHeader { name, pointer } => {
                let header = (self.header)(name)?;
                Some(Json::new(header.as_bytes()).at(pointer)?.scalar()?.into_owned().into())
            }
            Lookup::Pointer(pointer) => self.body.at(pointer)?.scalar(),
        }
    }

    /// The values of the fields that the user asked to keep, by the names to show.
    pub fn kept(&self, keep: &BTreeMap<String, Lookup>) -> Vec<(String, String)> {
        keep.iter().filter_map(|(name, lookup)| Some((name.clone(), self.get(lookup)?.into_owned()))).collect()
    }
}
