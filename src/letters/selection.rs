//! The selection of dead letters that `letters`, `replay`, the API and the page share, and its form in a URL.

use std::fmt;
use std::str::FromStr;

use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::LetterStatus;
use crate::intake::QueueMask;
use crate::model::{CauseId, Globs, Name, Nature, Span, Time};

/// The most values in one selection. It is far more than a page has rows to tick.
const MAX_VALUES: usize = 1000;
const MAX_SEARCH_BYTES: usize = 2000;
/// Marks a queue or job type in a URL as a name, in which `*` and `?` stand for themselves.
const EXACT_PREFIX: &str = "exact:";

/// A choice of dead letters. A dead letter must match every filter that is given, and one value of each list.
///
/// It may hold personal data, such as an address to search for. Store or log only the result of `masked`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Selection {
    pub source: Option<Name>,
    /// The dead letter queue.
    #[serde(serialize_with = "Globs::serialize_shortest")]
    pub queue: Globs,
    pub job_type: Globs,
    pub causes: Vec<CauseId>,
    pub nature: Option<Nature>,
    /// The id of an incident. It selects the incident's queues, job types, causes and period.
    pub incident: Option<String>,
    /// Ids of rows, such as `dl_42`, or the ids that the jobs or messages themselves have.
    pub ids: Vec<String>,
    /// Values of kept fields, each as `FIELD=VALUE`. Every field that is named must have one of its values.
    #[serde(rename = "where")]
    #[schema(value_type = Vec<String>)]
    pub fields: Vec<FieldValue>,
    pub status: Vec<LetterStatus>,
    /// Selects those that died at or after this time.
    pub since: Option<Time>,
    /// Selects those that died before this time.
    pub until: Option<Time>,
    /// An id, the value of any kept field, or words that the error must all have.
    pub search: Option<String>,
}

/// A kept field and a value for it, written as `FIELD=VALUE`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct FieldValue {
    pub field: String,
    pub value: String,
}

/// Why a selection cannot be used. The message never repeats an id or a value, which may be personal data.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SelectionError(pub String);

impl Selection {
    /// Reads one parameter of a URL or a form. Returns false if it is not one of a selection's.
    /// An empty value is ignored, because a form sends its empty boxes too.
    pub fn set(&mut self, name: &str, value: &str, now: Time) -> Result<bool, SelectionError> {
        let invalid = |expected: &str| SelectionError(format!("the parameter {name:?} takes {expected}"));
        let time = || parse_time(value, now).ok_or_else(|| invalid("a time such as 2026-03-01T12:00:00Z, or 2h"));
        match name {
            _ if value.trim().is_empty() => return Ok(Self::PARAMETERS.contains(&name)),
            "source" => self.source = Some(value.into()),
            "queue" => add_pattern(&mut self.queue, value),
            "job_type" => add_pattern(&mut self.job_type, value),
            "cause" => self.causes.push(value.into()),
            "nature" => self.nature = Some(parse_nature(value)?),
            "incident" => self.incident = Some(value.into()),
            "id" => self.ids.push(value.into()),
            "where" => self.fields.push(value.parse()?),
            "status" => self.status.push(value.parse()?),
            "since" => self.since = Some(time()?),
            "until" => self.until = Some(time()?),
            "search" => self.search = Some(value.trim().into()),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The names that `set` takes.
    pub const PARAMETERS: [&str; 12] = [
        "source", "queue", "job_type", "cause", "nature", "incident", "id", "where", "status", "since", "until",
        "search",
    ];

    /// The parameters from which `set` makes this selection again.
    pub fn to_pairs(&self) -> Vec<(&'static str, String)> {
        let mut pairs = Vec::new();
        pairs.extend(self.source.iter().map(|source| ("source", source.to_string())));
        pairs.extend(self.queue.marked_patterns(EXACT_PREFIX).map(|pattern| ("queue", pattern)));
        pairs.extend(self.job_type.marked_patterns(EXACT_PREFIX).map(|pattern| ("job_type", pattern)));
        pairs.extend(self.causes.iter().map(|cause| ("cause", cause.to_string())));
        pairs.extend(self.nature.map(|nature| ("nature", nature.as_str().to_owned())));
        pairs.extend(self.incident.clone().map(|incident| ("incident", incident)));
        pairs.extend(self.ids.iter().map(|id| ("id", id.clone())));
        pairs.extend(self.fields.iter().map(|field| ("where", field.to_string())));
        pairs.extend(self.status.iter().map(|status| ("status", status.as_str().to_owned())));
        pairs.extend(self.since.map(|since| ("since", since.to_string())));
        pairs.extend(self.until.map(|until| ("until", until.to_string())));
        pairs.extend(self.search.clone().map(|search| ("search", search)));
        pairs
    }

    /// The same selection with its personal data masked, as it is in the rows. It selects the same dead letters, and
    /// is safe to store and show. Masking it again changes nothing.
    pub fn masked(&self, mask: &QueueMask) -> Self {
        let masked_field = |it: &FieldValue| FieldValue { field: it.field.clone(), value: mask.value(&it.value) };
        Self {
            queue: self.queue.map_text(|pattern| mask.searched_name(pattern)),
            ids: self.ids.iter().map(|id| mask.value(id)).collect(),
            fields: self.fields.iter().map(masked_field).collect(),
            search: self.search.as_deref().map(|search| mask.value(search.trim())),
            ..self.clone()
        }
    }

    /// Refuses a selection that is too large, or that can match nothing by mistake.
    pub fn validate(&self) -> Result<(), SelectionError> {
        if self.ids.len() + self.fields.len() + self.causes.len() > MAX_VALUES {
            return Err(SelectionError(format!("a selection holds at most {MAX_VALUES} ids, values and causes")));
        }
        if self.search.as_ref().is_some_and(|search| search.len() > MAX_SEARCH_BYTES) {
            return Err(SelectionError(format!("a search is at most {MAX_SEARCH_BYTES} bytes long")));
        }
        if self.since.zip(self.until).is_some_and(|(since, until)| since >= until) {
            return Err(SelectionError("since must be earlier than until".into()));
        }
        Ok(())
    }
}

pub fn parse_nature(name: &str) -> Result<Nature, SelectionError> {
    choice(name).ok_or_else(|| SelectionError("the nature must be transient, persistent or unknown".into()))
}

fn add_pattern(patterns: &mut Globs, text: &str) {
    patterns.append(match text.strip_prefix(EXACT_PREFIX) {
        Some(name) => Globs::literal([name]),
        None => Globs::new([text]),
    });
}

/// Reads a time, or a length of time such as `2h`, which means so long ago.
fn parse_time(text: &str, now: Time) -> Option<Time> {
    text.parse().ok().or_else(|| Some(now - text.parse::<Span>().ok()?))
}

/// Reads the name of one of an enum's variants.
pub(super) fn choice<T: DeserializeOwned>(name: &str) -> Option<T> {
    T::deserialize(IntoDeserializer::<serde::de::value::Error>::into_deserializer(name)).ok()
}

impl FromStr for FieldValue {
    type Err = SelectionError;

    fn from_str(text: &str) -> Result<Self, SelectionError> {
        match text.split_once('=') {
            Some((field, value)) if !field.is_empty() => Ok(Self { field: field.into(), value: value.into() }),
            _ => Err(SelectionError("where takes FIELD=VALUE, such as order=ORD-1150".into())),
        }
    }
}

impl TryFrom<String> for FieldValue {
    type Error = SelectionError;

    fn try_from(text: String) -> Result<Self, SelectionError> {
        text.parse()
    }
}

impl From<FieldValue> for String {
    fn from(pair: FieldValue) -> Self {
        pair.to_string()
    }
}

impl fmt::Display for FieldValue {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}={}", self.field, self.value)
    }
}
