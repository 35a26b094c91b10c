//! What was read from one dead letter, and how a broker's code asks for each fact.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::hash::Hasher;

use bstr::ByteSlice;
use percent_encoding::percent_decode_str;
use siphasher::sip::SipHasher13;

use super::clues::header_meaning;
use super::frameworks::{Framework, FrameworkKind};
use super::guess::is_job_type;
use super::json::Json;
use super::message::{Header, Location, MAX_MEMBERS, MessageValue, Occurrence, RawMessage};
use super::original::{self, OriginalKey, OriginalMessage, PayloadEncoding, Unwrapped};
use super::unread::UNREADABLE_WRAPPER;
use super::vocabulary::{FieldRole, NameMeaning};
use super::wrapper::BodyKind;
use super::{Field, FieldValues, Format};
use crate::model::Time;
use crate::sources::Lookup;

/// Headers that describe the body. On a wrapper they describe the wrapper, and not the message in it.
const BODY_HEADERS: [&str; 3] = ["__TypeId__", "content-type", "contentType"];

/// The facts that one dead letter records. It is unmasked: never store or log it.
pub struct Reading<'a> {
    /// The framework that wrote it, if dlqd knows that framework.
    pub framework: Option<&'static Framework>,
    pub body_kind: BodyKind,
    pub(super) format: &'a Format,
    pub(super) message: RawMessage<'a>,
    pub(super) values: FieldValues<'a>,
    /// The encoding that the config or the wrapper names.
    pub(super) payload_encoding: Option<PayloadEncoding>,
    /// The body has a form that only a writer of dead letters would give it.
    pub(super) has_proof: bool,
    /// The decoded payload of a wrapper, once something has looked inside it.
    payload: OnceCell<Option<Cow<'a, [u8]>>>,
}

impl<'a> Reading<'a> {
    pub(super) fn new(format: &'a Format, message: RawMessage<'a>, framework: Option<&'static Framework>) -> Self {
        Self {
            framework,
            body_kind: BodyKind::Message,
            format,
            message,
            values: FieldValues::default(),
            payload_encoding: format.payload_encoding,
            has_proof: false,
            payload: OnceCell::new(),
        }
    }

    /// Drops the guesses that cannot be true of a message which the broker itself dead-lettered.
    /// Its body is what the consumer got, so an `error` in it is the application's data, and it is no wrapper.
    pub fn take_as_unchanged(&mut self) {
        let job_type = self.values[Field::JobType];
        for value in &mut self.values.0 {
            value.take_if(|found| matches!(found.location, Location::Guessed { in_header: false, .. }));
        }
        self.values[Field::JobType] = job_type;
        // Such headers are from an earlier attempt. The broker knows where and when the last one failed.
        for field in [Field::Origin, Field::Exchange, Field::RoutingKey, Field::FailedAt] {
            self.values[field].take_if(|found| matches!(found.location, Location::Guessed { .. }));
        }
        if self.values[Field::Payload].is_none() {
            self.body_kind = BodyKind::Message;
        }
    }

    /// Whether the body only looks like a report of the failure, as a message `{key, error}` does.
    /// That is so if the writer recorded the failure in headers, and the body gave no fact about it.
    pub fn only_resembles_report(&self) -> bool {
        let has_fact_in_body = self.values.0.iter().flatten().any(|found| found.location.is_in_body());
        self.body_kind == BodyKind::ReportOnly && self.has_error() && !self.has_proof && !has_fact_in_body
    }

    /// Whether the dead letter has the field, even if it is empty.
    pub fn has(&self, field: Field) -> bool {
        self.values[field].is_some()
    }

    pub fn framework_kind(&self) -> Option<FrameworkKind> {
        self.framework.map(|framework| framework.kind)
    }

    /// Whether it records an error's message, class or stack trace.
    pub fn has_error(&self) -> bool {
        self.values.error_parts().next().is_some() || self.fixed_error().is_some()
    }

    /// Whether the message is surely a dead letter, and not a business event that mentions a failure.
    /// It is the evidence for a queue whose name leaves a doubt.
    pub fn is_surely_dead_letter(&self) -> bool {
        let has_error_header = self.values.error_parts().any(|part| !part.location.is_in_body());
        let has_origin = self.values[Field::Origin].is_some();
        has_error_header || (self.has_proof && self.has_error()) || (self.framework.is_some() && has_origin)
    }

    /// A field's text. For the job type, use `job_type`, which also knows the common conventions.
    pub fn text(&self, field: Field) -> Option<Cow<'a, str>> {
        let Some(found) = self.values[field] else {
            return if field == Field::Error { self.fixed_error().map(Cow::Borrowed) } else { None };
        };
        let mut text =
            if matches!(field, Field::Error | Field::Stack) { found.value.lines() } else { found.value.scalar() }?;
        if let (Some(framework), Location::Framework(_)) = (self.framework, found.location) {
            text = framework.rewrite(field, text);
        }
        if field == Field::Origin && text.contains("://") {
            text = queue_in_address(&text).into();
        }
        Some(text).filter(|text| !text.is_empty())
    }

    /// A field's whole number. A negative one counts as absent.
    pub fn number(&self, field: Field) -> Option<i64> {
        self.values[field]?.value.number()
    }

    pub fn time(&self, field: Field) -> Option<Time> {
        self.values[field]?.value.time()
    }

    /// A field as JSON, for one that is an object, such as `Field::Properties`.
    pub fn json(&self, field: Field) -> Option<Json<'a>> {
        Some(self.values[field]?.value.json())
    }

    /// How often the message was tried, counting the last failure.
    pub fn attempts(&self) -> Option<u32> {
        let attempts = self
            .number(Field::Attempts)
            .or_else(|| self.number(Field::Retries)?.checked_add(1))
            .or_else(|| Some(self.number(Field::NextAttempt)? - 1))?;
        attempts.try_into().ok()
    }

    /// The job type, from the config, the framework, a common header, or the payload, in that order.
    pub fn job_type(&self) -> Option<Cow<'_, str>> {
        self.declared_job_type().or_else(|| self.text(Field::JobType)).or_else(|| self.job_type_in_payload())
    }

    /// The job type from the config, the framework or a common header. It is never a guess.
    pub fn declared_job_type(&self) -> Option<Cow<'_, str>> {
        if let Some(job_type) = self.format.lookups.get(&Field::JobType).and_then(|lookup| self.look_up(lookup)) {
            return Some(job_type);
        }
        let is_guessed = self.values[Field::JobType].is_some_and(|it| matches!(it.location, Location::Guessed { .. }));
        let named = if is_guessed { None } else { self.text(Field::JobType) };
        named.or_else(|| self.conventional_job_type())
    }

    /// Where CloudEvents and Spring's JSON serializer put the type.
    fn conventional_job_type(&self) -> Option<Cow<'a, str>> {
        let header = |name| self.message.header(name, Occurrence::Last).filter(|value| !value.is_empty());
        if let Some(event_type) = header("ce_type") {
            return Some(event_type.to_str_lossy());
        }
        if header("content-type").is_some_and(|it| it.starts_with(b"application/cloudevents"))
            && let Some(event_type) = self.message.body.member("type").and_then(Json::string)
        {
            return Some(event_type);
        }
        if self.body_kind == BodyKind::Wrapper { None } else { header("__TypeId__").map(ByteSlice::to_str_lossy) }
    }

    fn job_type_in_payload(&self) -> Option<Cow<'_, str>> {
        let members = Json::new(self.payload_bytes()?).members().take(MAX_MEMBERS);
        let names_type = members.filter(|member| {
            let is_named_so = member.name == b"type" || member.name == b"pattern" || {
                let meaning = NameMeaning::of(member.name);
                meaning.role == FieldRole::JobType && !meaning.has_unknown_prefix
            };
            is_named_so && member.value.between_quotes().is_some_and(is_job_type)
        });
        names_type.min_by_key(|member| member.name == b"type")?.value.string()
    }

    /// The value at a user's lookup. It is looked for in the dead letter, and then in the message that a wrapper holds.
    pub fn look_up(&self, lookup: &Lookup) -> Option<Cow<'_, str>> {
        if let Some(value) = self.message.find(lookup, Occurrence::Last).and_then(MessageValue::scalar) {
            return Some(value).filter(|value| !value.is_empty());
        }
        match lookup {
            Lookup::Pointer(pointer) => Json::new(self.payload_bytes()?).at(pointer)?.scalar(),
            Lookup::Header(name) => self.kept_header(name).map(Cow::Owned),
            Lookup::InHeader { .. } => None,
        }
    }

    /// The values of the fields that the user asked to keep, by the names to show.
    pub fn kept(&self, keep: &BTreeMap<String, Lookup>) -> Vec<(String, String)> {
        keep.iter().filter_map(|(name, lookup)| Some((name.clone(), self.look_up(lookup)?.into_owned()))).collect()
    }

    /// The payload inside a wrapper, or else the whole body. It is where `look_up` finds a path.
    pub fn payload_or_body(&self) -> &[u8] {
        self.payload_bytes().unwrap_or(self.message.body.bytes())
    }

    /// The headers of the message that failed, if a wrapper kept them in its body. AMQP has them among the properties.
    pub fn kept_headers(&self) -> Option<Json<'a>> {
        self.json(Field::Headers).or_else(|| self.json(Field::Properties)?.member("headers"))
    }

    /// A header of the message that failed, if a wrapper kept it in its body.
    pub fn kept_header(&self, name: &str) -> Option<String> {
        let kept = self.kept_headers().filter(|kept| kept.bytes().contains_str(name))?;
        let encoding = self.unwrap_payload().ok().flatten().map(|payload| payload.encoding);
        let header = original::decode_headers(kept, encoding).into_iter().rfind(|it| *it.name == *name.as_bytes())?;
        Some(header.value?.to_str_lossy().into_owned())
    }

    /// The id at the user's lookup. A broker that has an id of its own for a dead letter uses that otherwise.
    pub fn configured_id(&self) -> Option<Cow<'_, str>> {
        self.look_up(self.format.lookups.get(&Field::Id)?)
    }

    /// The payload inside a wrapper, or `None` if the body is the message. The error says why it cannot be replayed.
    /// It is the quick part of `original`, for a plan.
    pub fn unwrapped(&self) -> Result<Option<Unwrapped<'a>>, &'static str> {
        if self.is_unreadable_wrapper() {
            return Err(UNREADABLE_WRAPPER);
        }
        let unwrapped = self.unwrap_payload()?;
        if let Some(payload) = &unwrapped {
            let guessing = Format::default();
            let inner = guessing.read(&[], &payload.bytes);
            if inner.body_kind == BodyKind::Wrapper && inner.has_error() && inner.values[Field::Origin].is_some() {
                return Err(original::WRAPPED_TWICE);
            }
        }
        Ok(unwrapped)
    }

    /// The message as it was before it failed, or why it cannot be known. A replay must send this and nothing else.
    pub fn original(&self) -> Result<OriginalMessage<'a>, &'static str> {
        let unwrapped = self.unwrapped()?;
        let encoding = unwrapped.as_ref().map(|payload| payload.encoding);
        let key = match self.values[Field::Key].map(|key| key.value) {
            None => OriginalKey::NotRecorded,
            Some(key) if key.is_blank() => OriginalKey::Absent,
            Some(MessageValue::Bytes(bytes)) => OriginalKey::Present(bytes.into()),
            Some(MessageValue::Json(json)) => {
                original::decode_small(json, encoding).map_or(OriginalKey::NotRecorded, OriginalKey::Present)
            }
        };
        let mut headers = match self.kept_headers() {
            Some(kept) if unwrapped.is_some() && !kept.is_null() => original::decode_headers(kept, encoding),
            _ => {
                let describes_wrapper = |header: &Header<'_>| {
                    unwrapped.is_some() && BODY_HEADERS.iter().any(|it| *header.name == *it.as_bytes())
                };
                self.message.headers.iter().filter(|header| !describes_wrapper(header)).cloned().collect()
            }
        };
        headers.retain(|header| !self.is_failure_header(&header.name));
        Ok(OriginalMessage { unwrapped, key, headers })
    }

    /// Whether the header was added because the message failed. A replay leaves it out, so that retries start afresh.
    pub fn is_failure_header(&self, name: &[u8]) -> bool {
        use FieldRole::*;
        let is_mapped = |(field, lookup): (&Field, &Lookup)| {
            !matches!(field, Field::JobType | Field::Id) && lookup.header_name().is_some_and(|it| it.as_bytes() == name)
        };
        if Framework::added(self.framework, name) || self.format.lookups.iter().any(is_mapped) {
            return true;
        }
        if self.framework.is_some_and(|framework| framework.is_certain() || framework.defines_body) {
            return false;
        }
        let meaning = header_meaning(name);
        let is_in_headers = |field| self.values[field].is_some_and(|it: super::Located<'_>| !it.location.is_in_body());
        match meaning.role {
            _ if meaning.says_dead_letter => true,
            _ if meaning.has_unknown_prefix => false,
            ErrorText | Error | FailureReason | Reason | ErrorClass | ErrorCode | Stack => true,
            FailedAt | FirstFailedAt | Attempts | Retries => true,
            Queue | Partition | Offset | Key | Group | Time => meaning.says_original && is_in_headers(Field::Origin),
            Exchange | RoutingKey => meaning.says_original,
            _ => false,
        }
    }

    /// A hash of the message that failed, which stays the same when it fails again and is written anew.
    /// It recognises a replay that comes back from a writer that drops headers.
    pub fn fingerprint(&self) -> u64 {
        let payload = self.payload_bytes().unwrap_or(self.message.body.bytes());
        let json = Json::new(payload);
        if !json.is_object() {
            return SipHasher13::new().hash(payload);
        }
        // A writer may add or change fields about the failure, and may change the order and the spacing of the others.
        let mut sum = 0u64;
        for member in json.members() {
            use FieldRole::*;
            let meaning = NameMeaning::of(member.name);
            let may_change = matches!(
                meaning.role,
                ErrorText
                    | Error
                    | FailureReason
                    | Reason
                    | ErrorClass
                    | ErrorCode
                    | Stack
                    | FailedAt
                    | FirstFailedAt
                    | Time
                    | Attempts
                    | Retries
                    | Status
                    | Partition
                    | Offset
                    | Context
                    | Bookkeeping
            );
            let is_mapped = self.format.mapped_members.iter().any(|name| member.is_named(name));
            if !may_change && !meaning.says_dead_letter && !is_mapped {
                let mut hasher = SipHasher13::new();
                hasher.write(member.name);
                for part in member.value.bytes().split(u8::is_ascii_whitespace) {
                    hasher.write(part);
                }
                sum = sum.wrapping_add(hasher.finish());
            }
        }
        sum
    }

    fn fixed_error(&self) -> Option<&'static str> {
        self.framework?.fixed_error.as_deref()
    }

    fn unwrap_payload(&self) -> Result<Option<Unwrapped<'a>>, &'static str> {
        match (self.body_kind, self.values[Field::Payload].map(|payload| payload.value)) {
            (BodyKind::Message | BodyKind::Merged, _) => Ok(None),
            (BodyKind::Unclear, _) => Err(original::UNCLEAR_BODY),
            (BodyKind::ReportOnly, _) | (BodyKind::Wrapper, None) => Err(original::NO_PAYLOAD),
            (BodyKind::Wrapper, Some(MessageValue::Json(json))) => {
                Unwrapped::decode(json, self.payload_encoding).map(Some)
            }
            (BodyKind::Wrapper, Some(MessageValue::Bytes(bytes))) => {
                Ok(Some(Unwrapped { bytes: bytes.into(), encoding: PayloadEncoding::Text }))
            }
        }
    }

    /// The payload inside a wrapper. `None` for any other body.
    fn payload_bytes(&self) -> Option<&[u8]> {
        self.payload.get_or_init(|| Some(self.unwrap_payload().ok()??.bytes)).as_deref()
    }
}

/// The queue's name in an address such as `rabbitmq://host/vhost/orders?durable=true`.
fn queue_in_address(address: &str) -> String {
    let path = address.split('?').next().unwrap_or_default();
    percent_decode_str(path.rsplit('/').next().unwrap_or_default()).decode_utf8_lossy().into_owned()
}
