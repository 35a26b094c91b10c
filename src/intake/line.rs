//! The public event format, with one JSON object on each line. `POST /v1/events`, `backtest` and `classify` read it.
//!
//! A line that `dlqd export` wrote has more fields. Only `Line::event`, which reads history files, believes them.

use std::sync::Arc;

use serde::{Deserialize, de};

use super::values::{KeptValues, TextValue};
use super::{DeadLetter, Intake, MAX_NAME_BYTES};
use crate::model::{Cause, Deploy, Event, Fact, Failure, Globs, Nature, NatureBasis, Outcome, PUSH, Time, printable};

pub const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_DEPLOY_QUEUES: usize = 1000;
pub const MAX_URL_BYTES: usize = 2000;

/// Why a line is not a valid event.
#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("longer than {MAX_LINE_BYTES} bytes")]
    TooLong,
    #[error("not UTF-8 text: save or send it as UTF-8")]
    NotUtf8,
    #[error("not a JSON object: give one event on each line")]
    NotAnObject,
    #[error("{0}")]
    Json(String),
    #[error("`{0}` is missing")]
    Missing(&'static str),
    #[error("`{0}` must be a whole number, 0 or more")]
    NotAWholeNumber(&'static str),
    #[error("`{0}` is over its limit of {1}")]
    OverLimit(&'static str, usize),
    #[error("`type` must be dead_letter, deploy, replay or throughput")]
    UnknownType,
    #[error("`url` must start with http:// or https://")]
    BadUrl,
    #[error("too far out of order: sort the lines by `at`, oldest first")]
    OutOfOrder,
}

/// The `type` of a line.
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

/// One parsed line, with the fields of every type. It is not masked, so never store or log it.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Line<'a> {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub at: Option<Time>,
    queue: Option<TextValue<'a>>,
    id: Option<TextValue<'a>>,
    job_type: Option<TextValue<'a>>,
    error: Option<TextValue<'a>>,
    error_class: Option<TextValue<'a>>,
    stack: Option<TextValue<'a>>,
    attempts: Option<TextValue<'a>>,
    enqueued_at: Option<Time>,
    first_failed_at: Option<Time>,
    version: Option<TextValue<'a>>,
    #[serde(default)]
    keep: KeptValues,
    service: Option<TextValue<'a>>,
    #[serde(default)]
    queues: Globs,
    url: Option<TextValue<'a>>,
    outcome: Option<Outcome>,
    count: Option<TextValue<'a>>,
    /// Only its presence matters here. It marks a line that `export` wrote.
    seen_at: Option<de::IgnoredAny>,
    /// The whole line, from which the fields of an export are read.
    #[serde(skip)]
    json: &'a str,
}

/// The fields that `export` adds to the public types.
#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct ExportedFields<'a> {
    seen_at: Time,
    source: Option<TextValue<'a>>,
    origin: Option<TextValue<'a>>,
    #[serde(default)]
    backlog: bool,
    cause: Option<TextValue<'a>>,
    cause_title: Option<String>,
    #[serde(default)]
    nature: Nature,
    nature_basis: Option<NatureBasis>,
    cause_class: Option<String>,
    cause_function: Option<String>,
}

impl<'a> Line<'a> {
    /// Parses one line. Returns `None` for a blank line.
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

    pub fn queue(&self) -> Result<&str, LineError> {
        required_name(&self.queue, "queue")
    }

    pub fn failure(&self) -> Failure<'_> {
        Failure { class: text(&self.error_class), message: text(&self.error), stack: text(&self.stack) }
    }

    pub fn is_exported(&self) -> bool {
        self.seen_at.is_some()
    }

    /// Masks a line of one of the four public types. `at` is when it happened.
    pub fn fact(&self, intake: &mut Intake, at: Time) -> Result<Fact, LineError> {
        Ok(match self.kind {
            Kind::DeadLetter => Fact::DeadLetter(intake.death(&self.dead_letter(at)?)),
            Kind::Deploy => Fact::Deploy(self.deploy(intake)?),
            Kind::Replay => Fact::Replay {
                queue: intake.queue_name(self.queue()?),
                job_type: text(&self.job_type).map(|name| intake.masked_name(name)),
                id: self.id().map(|id| intake.masked_value(id)),
                outcome: self.outcome.ok_or(LineError::Missing("outcome"))?,
                replay_id: None,
            },
            Kind::Throughput => Fact::Throughput {
                queue: intake.queue_name(self.queue()?),
                job_type: text(&self.job_type).map(|name| intake.masked_name(name)),
                count: whole_number(&self.count, "count")?.ok_or(LineError::Missing("count"))?,
            },
            Kind::Other => return Err(LineError::UnknownType),
        })
    }

    /// Reads a line of a history file. It may be of a public type, or any line that `export` wrote.
    pub fn event(&self, intake: &mut Intake) -> Result<Event, LineError> {
        let at = self.at.ok_or(LineError::Missing("at"))?;
        if !self.is_exported() {
            return Ok(Event { fact: self.fact(intake, at)?, at, seen_at: at, source: PUSH.into() });
        }
        if self.kind == Kind::Other {
            return Ok(serde_json::from_str(self.json)?);
        }
        let exported: ExportedFields<'_> = serde_json::from_str(self.json)?;
        let fact = match (self.kind, text(&exported.cause), exported.cause_title) {
            // An export has no stack traces, so classifying the error again could give another cause.
            (Kind::DeadLetter, Some(id), Some(title)) => {
                let cause = Cause {
                    id: id.into(),
                    title,
                    nature: exported.nature,
                    nature_basis: exported.nature_basis,
                    class: exported.cause_class,
                    function: exported.cause_function,
                };
                let letter =
                    DeadLetter { origin: text(&exported.origin), backlog: exported.backlog, ..self.dead_letter(at)? };
                let error = text(&self.error).unwrap_or_default().to_owned();
                let mut death = intake.death_with_cause(&letter, Arc::new(cause), error);
                death.count = whole_number(&self.count, "count")?.map_or(1, saturate);
                Fact::DeadLetter(death)
            }
            _ => self.fact(intake, at)?,
        };
        let source = text(&exported.source).unwrap_or(PUSH).into();
        Ok(Event { fact, at: at.min(exported.seen_at), seen_at: exported.seen_at, source })
    }

    fn dead_letter(&self, at: Time) -> Result<DeadLetter<'_>, LineError> {
        Ok(DeadLetter {
            queue: self.queue()?,
            at,
            id: self.id(),
            job_type: text(&self.job_type),
            failure: self.failure(),
            attempts: whole_number(&self.attempts, "attempts")?.map(saturate),
            enqueued_at: self.enqueued_at,
            first_failed_at: self.first_failed_at,
            version: text(&self.version),
            fields: &self.keep.0,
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
            service: intake.masked_name(required_name(&self.service, "service")?),
            version: intake.masked_name(required_name(&self.version, "version")?),
            queues: self.queues.map_text(|pattern| intake.queue_name(pattern)),
            url: url.map(|url| printable(&intake.classifier.mask(url)).into()),
        })
    }
}

/// An empty value counts as missing.
fn text<'a>(field: &'a Option<TextValue<'_>>) -> Option<&'a str> {
    field.as_ref().map(TextValue::as_str).filter(|text| !text.is_empty())
}

fn required_name<'a>(field: &'a Option<TextValue<'_>>, key: &'static str) -> Result<&'a str, LineError> {
    match text(field) {
        None => Err(LineError::Missing(key)),
        Some(value) if value.len() > MAX_NAME_BYTES => Err(LineError::OverLimit(key, MAX_NAME_BYTES)),
        Some(value) => Ok(value),
    }
}

fn whole_number(field: &Option<TextValue<'_>>, key: &'static str) -> Result<Option<u64>, LineError> {
    let given = field.as_ref().filter(|value| !value.as_str().is_empty());
    given.map(|value| value.whole_number().ok_or(LineError::NotAWholeNumber(key))).transpose()
}

fn saturate(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl From<serde_json::Error> for LineError {
    fn from(error: serde_json::Error) -> Self {
        // The parser sees one line at a time, so its own line number would mislead.
        let mut problem = error.to_string().replace(" at line 1 column ", " at column ");
        if problem.starts_with("trailing characters") {
            problem.push_str(": give one event on each line, ended by LF or CRLF");
        }
        Self::Json(problem)
    }
}
