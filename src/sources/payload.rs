//! Finds the values that the user named in a message.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

/// A larger body is not parsed for fields.
const MAX_PARSED_BYTES: usize = 4 << 20;

/// A path into a JSON payload (`order.id`, or the JSON Pointer `/order/id`), or a header (`header:x-job-type`).
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(from = "String")]
#[schemars(with = "String")]
pub enum Lookup {
    Header(String),
    Pointer(String),
}

impl From<String> for Lookup {
    fn from(text: String) -> Self {
        if let Some(header) = text.strip_prefix("header:") {
            return Self::Header(header.trim().to_owned());
        }
        if text.starts_with('/') {
            return Self::Pointer(text);
        }
        let steps = text.strip_prefix("$.").unwrap_or(&text).split('.');
        Self::Pointer(steps.map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1"))).collect())
    }
}

/// A message's body and headers. The body is parsed once, and only if a lookup needs it.
pub struct Payload<'a> {
    body: &'a [u8],
    header: &'a dyn Fn(&str) -> Option<Cow<'a, str>>,
    json: OnceCell<Value>,
}

impl<'a> Payload<'a> {
    pub fn new(body: &'a [u8], header: &'a dyn Fn(&str) -> Option<Cow<'a, str>>) -> Self {
        Self { body, header, json: OnceCell::new() }
    }

    /// `Null` when the body is not JSON.
    pub fn json(&self) -> &Value {
        let parse = || (self.body.len() <= MAX_PARSED_BYTES).then(|| serde_json::from_slice(self.body).ok()).flatten();
        self.json.get_or_init(|| parse().unwrap_or_default())
    }

    /// Only text, numbers and booleans count, so that a lookup cannot store a whole object.
    pub fn get(&self, lookup: &Lookup) -> Option<Cow<'_, str>> {
        match lookup {
            Lookup::Header(name) => (self.header)(name),
            Lookup::Pointer(pointer) => match self.json().pointer(pointer)? {
                Value::String(text) => Some(text.into()),
                scalar @ (Value::Number(_) | Value::Bool(_)) => Some(scalar.to_string().into()),
                _ => None,
            },
        }
    }

    pub fn kept(&self, keep: &BTreeMap<String, Lookup>) -> Vec<(String, String)> {
        keep.iter().filter_map(|(name, lookup)| Some((name.clone(), self.get(lookup)?.into_owned()))).collect()
    }
}
