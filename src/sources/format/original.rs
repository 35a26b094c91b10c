//! Gets back the bytes of the message that failed, from the JSON value in which a wrapper kept them.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use schemars::JsonSchema;
use serde::Deserialize;

use super::json::Json;
use super::message::{Header, MAX_MEMBERS};

/// Why a dead letter cannot be replayed as it is. Plans count dead letters by these phrases.
pub const UNCLEAR_BODY: &str = "it may be a wrapper: set payload in the config to the field that holds the message, or to \"$\" for the whole body";
pub const NO_PAYLOAD: &str = "it records the error, but not the message that failed";
pub const WRAPPED_TWICE: &str = "its wrapper holds another wrapper";
const UNCLEAR_ENCODING: &str = "its payload may be text or Base64: set payload_encoding in the config";
const CHANGED_BY_WRITER: &str = "its writer changed the payload, so the original bytes are lost";

/// A shorter text is too often valid Base64 by chance.
const MIN_BASE64_CHARS: usize = 8;

/// How a wrapper holds the message's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PayloadEncoding {
    /// The field's JSON is the message.
    Json,
    /// The field is a string whose text is the message.
    Text,
    /// The field is a string that holds the message in Base64.
    Base64,
    /// The field is a list of bytes, as Node writes a Buffer.
    Bytes,
}

/// The message to replay. It is unmasked: never store or log it.
pub struct OriginalMessage<'a> {
    /// The payload from inside the wrapper. `None` when the dead letter's own body is the message.
    pub unwrapped: Option<Unwrapped<'a>>,
    pub key: OriginalKey<'a>,
    /// The message's own headers, without those about its failure.
    pub headers: Vec<Header<'a>>,
}

/// A payload that was taken out of a wrapper.
pub struct Unwrapped<'a> {
    pub bytes: Cow<'a, [u8]>,
    pub encoding: PayloadEncoding,
}

/// The key of the message that failed.
#[derive(Debug, PartialEq)]
pub enum OriginalKey<'a> {
    /// The writer recorded none, so the dead letter's own key is the best guess.
    NotRecorded,
    Absent,
    Present(Cow<'a, [u8]>),
}

impl<'a> Unwrapped<'a> {
    /// Decodes a payload. Without a `known` encoding it works out which one was used, and fails if it cannot be sure.
    pub(super) fn decode(value: Json<'a>, known: Option<PayloadEncoding>) -> Result<Self, &'static str> {
        if value.is_null() {
            return Err(NO_PAYLOAD);
        }
        let unwrapped = |bytes, encoding| Ok(Self { bytes, encoding });
        if known != Some(PayloadEncoding::Json)
            && let Some(bytes) = node_buffer(value)
        {
            return unwrapped(bytes.into(), PayloadEncoding::Bytes);
        }
        if known == Some(PayloadEncoding::Json) || !value.is_string() {
            return unwrapped(value.bytes().into(), PayloadEncoding::Json);
        }
        let text = value.string().ok_or(CHANGED_BY_WRITER)?;
        match (known, base64(&text)) {
            (Some(PayloadEncoding::Base64), None) => Err("its payload is not Base64"),
            (Some(PayloadEncoding::Base64), Some(bytes)) => unwrapped(bytes.into(), PayloadEncoding::Base64),
            (Some(_), _) => unwrapped(into_bytes(text), PayloadEncoding::Text),
            (None, Some(bytes)) if Json::new(&bytes).is_object() => unwrapped(bytes.into(), PayloadEncoding::Base64),
            (None, Some(bytes)) if text.len() >= MIN_BASE64_CHARS => {
                if is_readable(&bytes) {
                    unwrapped(bytes.into(), PayloadEncoding::Base64)
                } else {
                    Err(UNCLEAR_ENCODING)
                }
            }
            (None, _) if was_changed(&text) => Err(CHANGED_BY_WRITER),
            (None, _) => unwrapped(into_bytes(text), PayloadEncoding::Text),
        }
    }
}

/// Decodes a key or a header's value. A writer that put the payload in Base64 may or may not have done so here.
pub(super) fn decode_small(value: Json<'_>, payload: Option<PayloadEncoding>) -> Option<Cow<'_, [u8]>> {
    if let Some(bytes) = node_buffer(value) {
        return Some(bytes.into());
    }
    let text = value.scalar()?;
    if payload == Some(PayloadEncoding::Base64)
        && let Some(bytes) = base64(&text)
        && is_readable(&bytes)
    {
        return Some(bytes.into());
    }
    Some(into_bytes(text))
}

/// The headers that a wrapper kept, as an object, a list of pairs, or a list of `{key, value}`.
pub(super) fn decode_headers<'a>(kept: Json<'a>, payload: Option<PayloadEncoding>) -> Vec<Header<'a>> {
    let mut headers = Vec::new();
    for member in kept.members().take(MAX_MEMBERS) {
        headers.push(Header { name: member.name.into(), value: decode_small(member.value, None) });
    }
    for item in kept.items().take(MAX_MEMBERS) {
        let part = |pointers: &[&str]| pointers.iter().find_map(|pointer| item.at(pointer));
        if let Some(name) = part(&["/0", "/key", "/Key", "/name"]).and_then(Json::string) {
            let value = part(&["/1", "/value", "/Value"]).and_then(|value| decode_small(value, payload));
            headers.push(Header { name: into_bytes(name), value });
        }
    }
    headers
}

/// The bytes of `{"type": "Buffer", "data": [1, 2]}`.
fn node_buffer(value: Json<'_>) -> Option<Vec<u8>> {
    let first = value.members().next()?;
    if first.name != b"type" || first.value.bytes() != b"\"Buffer\"" {
        return None;
    }
    serde_json::from_slice(value.member("data")?.bytes()).ok()
}

/// Ruby and Java's MIME encoder break Base64 into lines.
pub(super) fn base64(text: &str) -> Option<Vec<u8>> {
    if text.starts_with(['{', '[']) {
        return None;
    }
    BASE64.decode(text.replace(['\r', '\n'], "")).ok()
}

fn is_readable(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

/// Whether the text is a program's rendering of the message, or bytes that were not valid UTF-8.
fn was_changed(text: &str) -> bool {
    let renderings = ["b'", "b\"", "{'", "[object Object]", "[B@", "ConsumerRecord(", "<cimpl.Message"];
    renderings.iter().any(|start| text.starts_with(start)) || text.contains(char::REPLACEMENT_CHARACTER)
}

fn into_bytes(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match text {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}
