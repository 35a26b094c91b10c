//! The public event format: one JSON object a line.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bstr::ByteSlice;
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

use super::{DeadLetter, Intake, MAX_NAME_BYTES};
use crate::model::{Cause, Deploy, Event, Fact, Failure, Globs, Nature, NatureBasis, Outcome, PUSH, Time};

pub const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_DEPLOY_QUEUES: usize = 1000;
const MAX_URL_BYTES: usize = 2000;

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("longer than {MAX_LINE_BYTES} bytes")]
    TooLong,
    #[error("not UTF-8 text: save or send it as UTF-8")]
    NotUtf8,
    #[error("not a JSON object: give one event a line")]
    NotAnObject,
    #[error("{0}")]
    Json(String),
    #[error("`{0}` is missing")]
    Missing(&'static str),
    #[error("`{0}` is over its limit of {1}")]
    OverLimit(&'static str, usize),
    #[error("`type` must be dead_letter, deploy, replay or throughput")]
    UnknownType,
    #[error("`url` must start with http:// or https://")]
    BadUrl,
    #[error("too far out of order: sort the lines by `at`, oldest first")]
    OutOfOrder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    DeadLetter,
    Deploy,
    Replay,
    Throughput,
    /// One of the types that only `export` writes, or a mistake.
    #[serde(other)]
    Other,
}

/// One parsed line. Unmasked: never store or log it.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Line<'a> {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub at: Option<Time>,
    queue: Option<Text<'a>>,
    id: Option<Text<'a>>,
    job_type: Option<Text<'a>>,
    error: Option<Text<'a>>,
    error_class: Option<Text<'a>>,
    stack: Option<Text<'a>>,
    attempts: Option<u32>,
    enqueued_at: Option<Time>,
    first_failed_at: Option<Time>,
    version: Option<Text<'a>>,
    service: Option<Text<'a>>,
    #[serde(default)]
    queues: Globs,
    url: Option<Text<'a>>,
    outcome: Option<Outcome>,
    count: Option<u64>,
    /// Only its presence is read here: it marks a line that `export` wrote.
    seen_at: Option<de::IgnoredAny>,
    #[serde(skip)]
    json: &'a str,
}

/// What `export` adds to the public types.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Exported<'a> {
    seen_at: Time,
    source: Option<Text<'a>>,
    origin: Option<Text<'a>>,
    #[serde(default)]
    backlog: bool,
    cause: Option<Text<'a>>,
    cause_title: Option<String>,
    #[serde(default)]
    nature: Nature,
    nature_basis: Option<NatureBasis>,
    cause_class: Option<String>,
    cause_function: Option<String>,
}

impl<'a> Line<'a> {
    /// `None` for a blank line.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<Self>, LineError> {
        if bytes.len() > MAX_LINE_BYTES {
            return Err(LineError::TooLong);
        }
        let json = str::from_utf8(bytes).map_err(|_| LineError::NotUtf8)?.trim_start_matches('\u{feff}').trim();
        match json.bytes().next() {
            None => Ok(None),
            Some(b'{') => Ok(Some(Self { json, ..serde_json::from_str(json)? })),
            Some(_) => Err(LineError::NotAnObject),
        }
    }

    pub fn id(&self) -> Option<&str> {
        text(&self.id)
    }

    pub fn failure(&self) -> Failure<'_> {
        Failure { class: text(&self.error_class), message: text(&self.error), stack: text(&self.stack) }
    }

    /// Reads one of the four public types.
    pub fn fact(&self, intake: &mut Intake, at: Time) -> Result<Fact, LineError> {
        let job_type = |intake: &mut Intake| text(&self.job_type).map(|name| intake.masked_name(name));
        Ok(match self.kind {
            Kind::DeadLetter => Fact::DeadLetter(intake.death(&self.dead_letter(at)?)),
            Kind::Deploy => Fact::Deploy(self.deploy(intake)?),
            Kind::Replay => Fact::Replay {
                queue: intake.name(self.queue()?),
                job_type: job_type(intake),
                id: self.id().map(|id| intake.masked(id)),
                outcome: self.outcome.ok_or(LineError::Missing("outcome"))?,
                replay_id: None,
            },
            Kind::Throughput => Fact::Throughput {
                queue: intake.name(self.queue()?),
                job_type: job_type(intake),
                count: self.count.ok_or(LineError::Missing("count"))?,
            },
            Kind::Other => return Err(LineError::UnknownType),
        })
    }

    pub fn is_exported(&self) -> bool {
        self.seen_at.is_some()
    }

    /// Reads a line of a history file, where what `export` added is believed.
    pub fn event(&self, intake: &mut Intake) -> Result<Event, LineError> {
        let at = self.at.ok_or(LineError::Missing("at"))?;
        if !self.is_exported() {
            return Ok(Event { fact: self.fact(intake, at)?, at, seen_at: at, source: intake.name(PUSH) });
        }
        if self.kind == Kind::Other {
            return Ok(serde_json::from_str(self.json)?);
        }
        let added: Exported<'_> = serde_json::from_str(self.json)?;
        let fact = match (self.kind, text(&added.cause), added.cause_title) {
            (Kind::DeadLetter, Some(id), Some(title)) => {
                let nature = added.nature;
                let nature_basis = added.nature_basis;
                let class = added.cause_class;
                let function = added.cause_function;
                let cause = Arc::new(Cause { id: intake.name(id), title, nature, nature_basis, class, function });
                let letter =
                    DeadLetter { origin: text(&added.origin), backlog: added.backlog, ..self.dead_letter(at)? };
                let mut death = intake.death_of(&letter, cause, text(&self.error).unwrap_or_default().to_owned());
                death.count = self.count.map_or(1, |count| count.try_into().unwrap_or(u32::MAX));
                Fact::DeadLetter(death)
            }
            _ => self.fact(intake, at)?,
        };
        let source = intake.name(text(&added.source).unwrap_or(PUSH));
        Ok(Event { fact, at: at.min(added.seen_at), seen_at: added.seen_at, source })
    }

    pub fn queue(&self) -> Result<&str, LineError> {
        required(&self.queue, "queue")
    }

    fn dead_letter(&self, at: Time) -> Result<DeadLetter<'_>, LineError> {
        Ok(DeadLetter {
            queue: self.queue()?,
            at,
            id: self.id(),
            job_type: text(&self.job_type),
            failure: self.failure(),
            attempts: self.attempts,
            enqueued_at: self.enqueued_at,
            first_failed_at: self.first_failed_at,
            version: text(&self.version),
            ..DeadLetter::default()
        })
    }

    fn deploy(&self, intake: &mut Intake) -> Result<Deploy, LineError> {
        let url = text(&self.url);
        if url.is_some_and(|url| url.len() > MAX_URL_BYTES) {
            return Err(LineError::OverLimit("url", MAX_URL_BYTES));
        }
        if url.is_some_and(|url| !url.starts_with("http://") && !url.starts_with("https://")) {
            return Err(LineError::BadUrl);
        }
        if self.queues.patterns().count() > MAX_DEPLOY_QUEUES {
            return Err(LineError::OverLimit("queues", MAX_DEPLOY_QUEUES));
        }
        Ok(Deploy {
            service: intake.masked_name(required(&self.service, "service")?),
            version: intake.masked_name(required(&self.version, "version")?),
            queues: self.queues.clone(),
            url: url.map(|url| intake.classifier.mask(url).into_owned()),
        })
    }
}

fn text<'a>(field: &'a Option<Text<'_>>) -> Option<&'a str> {
    field.as_ref().map(|text| &*text.0).filter(|text| !text.is_empty())
}

fn required<'a>(field: &'a Option<Text<'_>>, name: &'static str) -> Result<&'a str, LineError> {
    match text(field) {
        None => Err(LineError::Missing(name)),
        Some(value) if value.len() > MAX_NAME_BYTES => Err(LineError::OverLimit(name, MAX_NAME_BYTES)),
        Some(value) => Ok(value),
    }
}

impl From<serde_json::Error> for LineError {
    /// The parser sees one line at a time, so its own line number would mislead.
    fn from(error: serde_json::Error) -> Self {
        let problem = error.to_string().replace(" at line 1 column ", " at column ");
        let advice = if problem.starts_with("trailing characters") {
            ": give one event a line, ended by LF or CRLF"
        } else {
            ""
        };
        Self::Json(problem + advice)
    }
}

/// Text, or a number as it was spelt, so that the version 1.10 is not 1.1.
struct Text<'a>(Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let text = match json.as_bytes() {
            [b'"', inner @ .., b'"'] if memchr::memchr(b'\\', inner).is_none() => json[1..json.len() - 1].into(),
            [b'"', ..] => {
                serde_json::Deserializer::from_str(json).deserialize_bytes(Lossy).map_err(de::Error::custom)?.into()
            }
            [b'-' | b'0'..=b'9', ..] => json.into(),
            _ => return Err(de::Error::custom("expected text or a number")),
        };
        Ok(Self(text))
    }
}

/// JavaScript writes half of a surrogate pair where a message was cut inside an emoji.
struct Lossy;

impl de::Visitor<'_> for Lossy {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(bytes.to_str_lossy().into_owned())
    }
}
