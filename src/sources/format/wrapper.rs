//! Decides whether a body is the message that failed, or a wrapper that holds it beside the error.
//!
//! A wrong answer either way would replay something that the consumer never got. So when the names allow both
//! readings, the answer is `Unclear`, and the user must say in the config which one is right.

use super::clues::Clue;
use super::guess::BodySigns;
use super::json::Json;
use super::message::{Located, MAX_MEMBERS, MessageValue};
use super::vocabulary::FieldRole::*;
use super::{Field, FieldValues};

/// What a dead letter's body is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyKind {
    /// The message as it was sent.
    #[default]
    Message,
    /// The message, with the error's fields added to its own.
    Merged,
    /// A wrapper. `Field::Payload` is the message inside it.
    Wrapper,
    /// A report of the failure that does not hold the message.
    ReportOnly,
    /// It may be a wrapper, or a message with the error's fields added.
    Unclear,
}

/// What is known about a body before its payload is looked for.
pub struct BodyFacts<'c, 'a> {
    pub clues: &'c [Clue<'a>],
    pub signs: &'c BodySigns,
    pub has_error: bool,
    /// The members of the body that the user's config maps, whatever their names.
    pub mapped: &'c [String],
    /// The message is a job whose data may hold another whole job.
    pub holds_jobs: bool,
}

impl<'c, 'a> BodyFacts<'c, 'a> {
    /// Says what the body is. For a wrapper, it also sets the payload, key and headers in `values`.
    pub fn classify(&self, values: &mut FieldValues<'a>) -> BodyKind {
        let payload = self.payload();
        let is_payload = |clue: &Clue<'_>| payload.is_some_and(|payload| payload.name == clue.name);
        let others: Vec<_> = self.members().filter(|clue| !is_payload(clue) && !self.is_about_failure(clue)).collect();
        // Among several fields of a message, `originalAddress` is no payload. So such a name counts only beside ids and
        // names.
        let is_explicit = payload.is_some_and(|payload| {
            payload.meaning.says_original
                && (payload.role() != Unknown || others.iter().all(|clue| is_about_processing(clue)))
        });
        let has_failure_time = values[Field::FailedAt].is_some() || self.members().any(|clue| clue.role() == FailedAt);
        if !self.has_error && !self.signs.is_proven && !(is_explicit && (others.is_empty() || has_failure_time)) {
            return BodyKind::Message;
        }

        let Some(payload) = payload else {
            // The payload may be there under a name of the application's own, such as `order` or `receivedPayload`.
            let may_hide_payload =
                others.len() == 1 || values[Field::Origin].is_some_and(|it| it.location.is_in_body());
            let is_named_like_payload = |clue: &&Clue<'_>| matches!(clue.role(), Payload | Message);
            let may_hide_payload = may_hide_payload || others.iter().any(is_named_like_payload);
            let has_object = others.iter().any(|clue| clue.is_structured() && !clue.found.value.json().is_array());
            return if others.is_empty() {
                BodyKind::ReportOnly
            } else if has_object && may_hide_payload {
                BodyKind::Unclear
            } else {
                BodyKind::Merged
            };
        };
        // Many messages are themselves envelopes, such as `{id, type, data}`. Unwrapping one would lose its id and
        // type.
        let may_be_envelope = others.iter().any(|clue| matches!(clue.role(), Id | Type | JobType | Name | Version));
        let is_serialized = payload.is_structured() && payload.text().is_some();
        let is_wrapper = is_explicit
            || others.is_empty()
            || (self.signs.is_proven
                && (is_serialized || self.holds_jobs || (payload.is_structured() && !may_be_envelope)));
        if is_wrapper {
            self.take_original(payload, values);
            BodyKind::Wrapper
        } else if payload.is_structured() || self.signs.is_proven {
            BodyKind::Unclear
        } else {
            BodyKind::Merged
        }
    }

    fn members(&self) -> impl Iterator<Item = &'c Clue<'a>> {
        self.clues.iter().filter(|clue| clue.is_in_body() && clue.depth == 0)
    }

    /// The member that most probably holds the message that failed.
    fn payload(&self) -> Option<&'c Clue<'a>> {
        let may_be_payload = |clue: &&Clue<'_>| {
            // An object called `originalOrder` is the payload too, but only beside an error.
            let is_own_original =
                clue.role() == Unknown && clue.meaning.says_original && clue.is_structured() && self.has_error;
            let is_named_so = is_own_original || matches!(clue.role(), Payload | Message | Original);
            is_named_so && (clue.meaning.says_original || !clue.meaning.has_unknown_prefix) && !self.is_mapped(clue)
        };
        let is_error = |clue: &Clue<'_>| clue.role() == Message && self.signs.accepts(clue);
        let candidates = self.members().filter(may_be_payload).filter(|clue| !is_error(clue));
        // The smallest rank wins. Text keeps the exact bytes, so it is better than the same message as an object.
        candidates.min_by_key(|clue| {
            let is_exact = clue.meaning.says_base64 || (clue.is_structured() && clue.text().is_some());
            (
                clue.found.value.is_blank(),
                clue.role() == Unknown,
                !clue.meaning.says_original,
                !is_exact,
                !clue.is_structured(),
            )
        })
    }

    fn is_mapped(&self, clue: &Clue<'_>) -> bool {
        self.mapped.iter().any(|name| name.as_bytes() == clue.name)
    }

    /// Whether the member is something that a writer of dead letters adds, and not a part of the message.
    fn is_about_failure(&self, clue: &Clue<'_>) -> bool {
        if clue.meaning.says_dead_letter || clue.meaning.says_original || self.is_mapped(clue) {
            return true;
        }
        match clue.role() {
            Id | Type | JobType | Name | Version | Code | Payload | Unknown => false,
            Message | Details => self.signs.accepts(clue),
            ErrorText | Error | Time | Bookkeeping => true,
            _ => !clue.meaning.has_unknown_prefix,
        }
    }

    /// Sets the payload, and whatever else the wrapper kept of the message.
    fn take_original(&self, payload: &Clue<'a>, values: &mut FieldValues<'a>) {
        values[Field::Payload] = Some(payload.found);
        take_key_and_headers(self.clues, values);
        // Beside a job's data, `name` is that job's name.
        if self.holds_jobs && values[Field::JobType].is_none() {
            values[Field::JobType] = self.members().find(|clue| clue.name == b"name").map(|clue| clue.found);
        }

        // Some writers keep the client library's whole message object, which holds the payload in turn.
        let object = payload.found.value.json();
        if !object.is_object() {
            return;
        }
        let Some(payload_name) = self.payload_name_in(object) else { return };
        let inner = [
            (payload_name, Field::Payload),
            ("key", Field::Key),
            ("headers", Field::Headers),
            ("properties", Field::Properties),
            ("topic", Field::Origin),
            ("partition", Field::Partition),
            ("offset", Field::Offset),
            ("name", Field::JobType),
            ("id", Field::Id),
        ];
        for (name, field) in inner {
            if let Some(value) = object.member(name)
                && (field == Field::Payload || values[field].is_none())
            {
                let location = payload.found.location.then(name.as_bytes());
                values[field] = Some(Located { value: MessageValue::Json(value), location });
            }
        }
    }

    /// The member that holds the payload, if the object is a Kafka record, an AMQP message or a job.
    fn payload_name_in(&self, object: Json<'_>) -> Option<&'static str> {
        let shapes: [(&str, &[&str]); 5] = [
            ("value", &["offset", "key"]),
            ("value", &["offset", "partition"]),
            ("value", &["key", "headers"]),
            ("content", &["fields", "properties"]),
            ("data", if self.holds_jobs { &["name"] } else { &["name", "opts"] }),
        ];
        let names: Vec<_> = object.members().take(MAX_MEMBERS).map(|member| member.name).collect();
        let has = |name: &&str| names.contains(&name.as_bytes());
        shapes.into_iter().find(|(payload, beside)| has(payload) && beside.iter().all(has)).map(|(payload, _)| payload)
    }
}

/// Whether the field is an id or a name, such as `pipelineName`, which a wrapper may have beside its payload.
fn is_about_processing(clue: &Clue<'_>) -> bool {
    matches!(clue.role(), Id | Name)
}

/// Sets the key, headers and properties that a wrapper kept beside the payload.
pub fn take_key_and_headers<'a>(clues: &[Clue<'a>], values: &mut FieldValues<'a>) {
    for (role, field) in [(Key, Field::Key), (Headers, Field::Headers), (Properties, Field::Properties)] {
        let kept =
            clues.iter().filter(|clue| clue.is_in_body() && clue.role() == role && !clue.meaning.has_unknown_prefix);
        if let Some(clue) = kept.min_by_key(|clue| !clue.meaning.says_original) {
            values[field] = Some(clue.found);
        }
    }
}

/// Whether the wrapper says that its payload is in Base64, in the payload's name or in a field such as `encoding`.
pub fn names_base64(clues: &[Clue<'_>], payload: Option<Located<'_>>) -> bool {
    let Some(payload) = payload else { return false };
    clues.iter().filter(|clue| clue.is_in_body()).any(|clue| {
        let is_payload = std::ptr::eq(payload.value.json().bytes(), clue.found.value.json().bytes());
        (is_payload && clue.meaning.says_base64) || (clue.role() == Encoding && clue.text() == Some(b"base64"))
    })
}
