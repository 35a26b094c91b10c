//! Looks at a body in which no wrapper was found, before a replay sends it whole.
//!
//! The format layer unwraps only a JSON object. A wrapper may also come in Base64, in a list, behind the header of a
//! schema registry, as XML, or compressed. This file tells whether a body shows signs of that, or cannot be seen into.

use std::borrow::Cow;

use bstr::ByteSlice;

use super::json::Json;
use super::original::base64;
use super::vocabulary::{FieldRole, NameMeaning};
use super::{BodyKind, Field, Format, Reading};

/// Why such a body is not replayed. Plans count dead letters by this phrase.
pub const UNREADABLE_WRAPPER: &str = "it looks like a wrapper in a form that dlqd cannot unwrap: if the whole body is \
                                      the message, set payload in the config to \"$\"";

/// The first bytes of gzip, Zstandard, LZ4, Snappy and bzip2, and of zlib at its usual levels.
const COMPRESSED_STARTS: [&[u8]; 9] = [
    b"\x1f\x8b\x08",
    b"\x28\xb5\x2f\xfd",
    b"\x04\x22\x4d\x18",
    b"\x82SNAPPY",
    b"\xff\x06\x00\x00sNaPpY",
    b"BZh9",
    b"\x78\x01",
    b"\x78\x9c",
    b"\x78\xda",
];

impl Reading<'_> {
    /// Whether the body is a wrapper by the user's config or by its content, although dlqd found no payload in it.
    pub(super) fn is_unreadable_wrapper(&self) -> bool {
        let body = self.message.body;
        // An object beside a recorded error has been read like any other, and its deeper fields are its own.
        if !self.may_hide_wrapper() || (body.is_object() && self.has_error()) {
            return false;
        }
        let mut lookups = [Field::Error, Field::Payload].into_iter().filter_map(|field| self.format.lookup(field));
        let expects_json = lookups.any(|lookup| lookup.header_name().is_none());
        if expects_json && !body.is_object() && !self.has_error() {
            return true;
        }
        let decoded = decoded(body);
        holds_json_wrapper(&decoded) || has_names_of_wrapper(&decoded)
    }

    /// A sentence for a plan, if the body is sent whole and nothing shows that it is the message.
    pub(super) fn doubt_about_body(&self) -> Option<String> {
        if !self.may_hide_wrapper() {
            return None;
        }
        let body = decoded(self.message.body);
        let reason = if COMPRESSED_STARTS.iter().any(|start| body.starts_with(start)) {
            "The body is compressed"
        } else if self.has_error() {
            return None;
        } else {
            "No error was found in the dead letter"
        };
        Some(format!(
            "{reason}, so dlqd cannot tell whether it is the message or a wrapper around it. It is sent whole. \
             If it is the message, set payload = \"$\" in the config to remove this note."
        ))
    }

    /// Whether the body was taken as the message only for lack of other signs.
    fn may_hide_wrapper(&self) -> bool {
        let is_declared_whole = self.format.lookup(Field::Payload).is_some_and(|lookup| lookup.is_whole_body());
        let is_message = self.body_kind == BodyKind::Message && !self.message.body.bytes().is_empty();
        is_message && self.framework.is_none() && !is_declared_whole
    }
}

/// Undoes the quoting of a JSON string, and then Base64, where the body has them.
fn decoded(body: Json<'_>) -> Cow<'_, [u8]> {
    let Some(text) = body.string().or_else(|| body.bytes().to_str().ok().map(Cow::Borrowed)) else {
        return body.bytes().into();
    };
    base64(&text).unwrap_or_else(|| text.into_owned().into_bytes()).into()
}

/// Whether the first JSON object in the bytes is a wrapper that records an error.
fn holds_json_wrapper(bytes: &[u8]) -> bool {
    let object = bytes.find(b"{").zip(bytes.rfind(b"}")).and_then(|(start, end)| bytes.get(start..=end));
    let guessing = Format::default();
    let reading = guessing.read(&[], object.unwrap_or_default());
    reading.body_kind == BodyKind::Wrapper && reading.has_error()
}

/// Whether the bytes have the name of an error, and a name such as `originalTopic` or `originalMessage`.
/// This needs no parser, so it works for XML, YAML and MessagePack, and for JSON that is nested or cut short.
fn has_names_of_wrapper(bytes: &[u8]) -> bool {
    use FieldRole::*;
    let mut names_error = false;
    let mut names_original = false;
    for name in bytes.split(|byte| !byte.is_ascii_alphanumeric() && !b"_-".contains(byte)) {
        let meaning = NameMeaning::of(name);
        // `rawData` and `sourceEvent` are common in business payloads.
        let is_original = name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b"orig"));
        match meaning.role {
            ErrorText | Error | FailureReason | Stack => names_error = true,
            Queue | Payload | Message => names_original |= is_original && !meaning.has_unknown_prefix,
            _ => {}
        }
    }
    names_error && names_original
}
