//! Rebuilds a message as it was before it failed: its body out of a wrapper, its properties, and its headers.
//! `outgoing` then adds the marks of a replay.

use std::borrow::Cow;

use bstr::ByteSlice;
use foldhash::HashSet;
use serde_json::{Value, json};

use super::outgoing::must_be_set_aside;
use crate::sources::format::{Field, Header, Json, Reading};
use crate::sources::rabbitmq::amqp::{HeaderTable, Properties, Property, TableBuilder};
use crate::sources::rabbitmq::letter::RawLetter;

/// Why a message cannot be replayed when its properties do not fit in one frame.
pub const HEADERS_TOO_LARGE: &str = "its headers are larger than the broker accepts from a publisher";
/// The most JSON that is read as a message's headers. It is far above a frame's size, and it bounds memory.
const MAX_KEPT_HEADER_BYTES: usize = 1 << 20;

/// The properties that are text, by their names in lower case and without separators.
/// `expiration` is left out, as the broker leaves it out of its own dead letters.
const TEXT_PROPERTIES: [(&str, Property); 8] = [
    ("contenttype", Property::ContentType),
    ("contentencoding", Property::ContentEncoding),
    ("correlationid", Property::CorrelationId),
    ("replyto", Property::ReplyTo),
    ("messageid", Property::MessageId),
    ("type", Property::Type),
    ("userid", Property::UserId),
    ("appid", Property::AppId),
];

/// The message that failed. It is not masked, so never store it or log it.
pub struct RestoredMessage<'a> {
    pub properties: Vec<u8>,
    pub body: Cow<'a, [u8]>,
    /// Whether the body was taken out of a wrapper.
    pub is_unwrapped: bool,
    /// A sentence for the plan, if the body is not simply the one that was first published.
    pub note: Option<String>,
}

impl<'a> RestoredMessage<'a> {
    /// The error says why the dead letter cannot be replayed.
    pub fn new(raw: &RawLetter<'a>, reading: &Reading<'_>) -> Result<Self, &'static str> {
        let message = raw.message;
        let own_body = Cow::Borrowed(message.body.as_slice());
        if raw.is_from_broker(reading) {
            return Ok(Self {
                properties: message.properties.clone(),
                body: own_body,
                is_unwrapped: false,
                note: None,
            });
        }
        let original = reading.original()?;
        let note = reading.replay_note(original.unwrapped.as_ref());
        let is_unwrapped = original.unwrapped.is_some();
        let headers = match reading.kept_headers() {
            Some(kept) if is_unwrapped && !kept.is_null() => headers_from_wrapper(kept, &original.headers)?,
            _ => own_headers(message.properties().headers(), &original.headers),
        };
        let body = original.unwrapped.map_or(own_body, |payload| Cow::Owned(payload.bytes.into_owned()));

        let kept = if is_unwrapped { reading.json(Field::Properties).filter(|kept| kept.is_object()) } else { None };
        let kept_values = kept.map(kept_properties);
        let mut properties = message.properties();
        if let Some(values) = &kept_values {
            properties = Properties::default();
            for (property, bytes) in values {
                properties.set(*property, Some(bytes.as_slice()));
            }
        } else if is_unwrapped {
            drop_wrapper_properties(&mut properties, &body);
        }
        properties.set(Property::Headers, Some(&headers.0));
        Ok(Self { properties: properties.write(), body, is_unwrapped, note })
    }
}

/// Returns the dead letter's own headers with their types, but only the `wanted` ones and those that are set aside.
fn own_headers(table: HeaderTable<'_>, wanted: &[Header<'_>]) -> TableBuilder {
    let wanted: HashSet<&[u8]> = wanted.iter().map(|header| &*header.name).collect();
    let mut headers = TableBuilder::default();
    for (name, value) in table.entries() {
        if wanted.contains(name) || must_be_set_aside(name) {
            headers.field(name, value);
        }
    }
    headers
}

/// Writes the `wanted` headers. They come as text, so the type of each is looked up in the wrapper's JSON.
fn headers_from_wrapper(kept: Json<'_>, wanted: &[Header<'_>]) -> Result<TableBuilder, &'static str> {
    if kept.bytes().len() > MAX_KEPT_HEADER_BYTES {
        return Err(HEADERS_TOO_LARGE);
    }
    let typed: Value = serde_json::from_slice(kept.bytes()).unwrap_or_default();
    let mut headers = TableBuilder::default();
    for header in wanted {
        let name = header.name.to_str_lossy().into_owned();
        let value = &typed[name.as_str()];
        match header.value.as_deref() {
            Some(bytes) if !value.is_number() && !value.is_boolean() => headers.text(&*header.name, bytes),
            _ => headers.members_of(&json!({ name: value })),
        }
    }
    Ok(headers)
}

/// Reads the properties that a wrapper kept. Zero counts as absent, because .NET writes it for a missing number.
fn kept_properties(kept: Json<'_>) -> Vec<(Property, Vec<u8>)> {
    let text = |wanted: &str| {
        let mut members = kept.members();
        let member = members.find(|member| member.name.replace("_", "").eq_ignore_ascii_case(wanted.as_bytes()))?;
        member.value.scalar().filter(|text| !text.is_empty())
    };
    let mut values = Vec::new();
    for (name, property) in TEXT_PROPERTIES {
        if let Some(text) = text(name) {
            values.push((property, text.into_owned().into_bytes()));
        }
    }
    if let Some(priority @ 1..) = text("priority").and_then(|text| text.parse::<u8>().ok()) {
        values.push((Property::Priority, vec![priority]));
    }
    if let Some(timestamp @ 1..) = text("timestamp").and_then(|text| text.parse::<u64>().ok()) {
        values.push((Property::Timestamp, timestamp.to_be_bytes().to_vec()));
    }
    values
}

/// Removes the properties of a wrapper that would be wrong for the `body` inside it.
fn drop_wrapper_properties(properties: &mut Properties<'_>, body: &[u8]) {
    properties.set(Property::Expiration, None);
    let json = Json::new(body);
    let claims_json = properties.get(Property::ContentType).is_some_and(|name| name.contains_str("json"));
    if claims_json && !json.is_object() && !json.is_array() {
        properties.set(Property::ContentType, None);
        properties.set(Property::ContentEncoding, None);
    }
}
