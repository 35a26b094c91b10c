//! Reads a dead letter out of a failed job or an envelope.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::job::{Fields, Job, plausible};
use super::queue::{Queue, label_of};
use super::reply::Reply;
use crate::intake::DeadLetter;
use crate::model::{Failure, Identity, Name, Time};
use crate::sources::{Lookup, Payload, SourceConfig};

/// `opts` and `data` are at the ends, so that they can be left out.
const FAILED_JOB: Fields =
    &["opts", "name", "finishedOn", "timestamp", "failedReason", "stacktrace", "atm", "attemptsMade", "data"];
const ENVELOPE: Fields = &["opts", "name", "timestamp", "data"];

/// Unmasked, like the `DeadLetter` that it lends.
#[derive(Default)]
pub struct Letter {
    pub id: String,
    /// The base of the queue that an envelope came from.
    pub origin: Option<Name>,
    /// The id that an envelope gives for the job that it wraps.
    pub original_id: Option<String>,
    /// See `Letter::stamp`. `None` when the job has left the queue.
    pub stamp: Option<i64>,
    pub at: Time,
    pub identity: Option<Identity>,
    pub backlog: bool,
    pub job_type: Option<String>,
    pub message: Option<String>,
    pub attempts: Option<u32>,
    pub enqueued_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    stack: Option<String>,
    version: Option<String>,
    fields: Vec<(String, String)>,
}

impl Letter {
    /// A failed job's payload is not even fetched, unless the user names a part of it.
    pub fn fields(queue: &Queue, config: &SourceConfig) -> Fields {
        &Self::fields_with_options(queue, config)[1..]
    }

    pub fn fields_with_options(queue: &Queue, config: &SourceConfig) -> Fields {
        match queue.holds_envelopes {
            true => ENVELOPE,
            false if reads_payload(config) => FAILED_JOB,
            false => &FAILED_JOB[..FAILED_JOB.len() - 1],
        }
    }

    /// Tells this death from another of the same job id: the time in the hash, by a client's clock.
    pub fn stamp(queue: &Queue, job: &Job) -> Option<i64> {
        job.get(queue.stamp_field()).number()
    }

    /// `reason` is the error of a `failed` event, which outlasts the one in the hash.
    pub fn read(queue: &Queue, config: &SourceConfig, job: &mut Job, reason: Option<String>) -> Self {
        let stamp = Self::stamp(queue, job);
        let mut letter = Self {
            id: String::from_utf8_lossy(&job.id).into_owned(),
            stamp,
            at: Time::from_millis(stamp.unwrap_or_default()),
            job_type: job.take("name").into_text(),
            ..Self::default()
        };
        if queue.holds_envelopes {
            letter.open_envelope(queue, config, job.get("data").bytes().unwrap_or_default());
            return letter;
        }
        letter.message = reason.or_else(|| job.take("failedReason").into_text());
        letter.stack = stack_of(job.get("stacktrace").bytes().unwrap_or_default(), letter.message.as_deref());
        letter.attempts = job.attempts();
        letter.enqueued_at = job.get("timestamp").number().and_then(plausible);
        letter.look_up(config, job.get("data").bytes().unwrap_or_default());
        letter
    }

    /// Sets the time of death, and makes the other times agree with it.
    pub fn died_at(&mut self, at: Time) {
        // The hash's two times are by clients' clocks, so it is their distance that carries over.
        let own_end = plausible(self.at.millis()).unwrap_or(at);
        self.enqueued_at = self.enqueued_at.filter(|&start| start <= own_end).map(|start| at - (own_end - start));
        let tried_once = self.attempts == Some(1) && !self.message.as_deref().is_some_and(is_bullmqs_own);
        self.first_failed_at = tried_once.then_some(at);
        self.at = at;
    }

    pub fn view<'a>(&'a self, queue: &'a Queue) -> DeadLetter<'a> {
        DeadLetter {
            queue: &queue.label,
            origin: self.origin.as_deref().map(label_of),
            at: self.at,
            id: Some(&self.id),
            identity: self.identity,
            job_type: self.job_type.as_deref(),
            failure: Failure { class: None, message: self.message.as_deref(), stack: self.stack.as_deref() },
            attempts: self.attempts,
            enqueued_at: self.enqueued_at,
            first_failed_at: self.first_failed_at,
            version: self.version.as_deref(),
            fields: &self.fields,
            backlog: self.backlog,
        }
    }

    fn open_envelope(&mut self, queue: &Queue, config: &SourceConfig, data: &[u8]) {
        let paths = &config.bullmq.envelope;
        let envelope = Payload::new(data, &|_| None);
        let text = |lookup| envelope.get(lookup).map(Cow::into_owned);
        self.job_type = text(&paths.name).or(self.job_type.take());
        self.message = text(&paths.error);
        self.stack = text(&paths.stack);
        self.attempts = text(&paths.attempts).and_then(|attempts| attempts.parse().ok());
        self.original_id = text(&paths.id);
        let only_source = queue.sources.first().filter(|_| queue.sources.len() == 1).cloned();
        self.origin = text(&paths.queue).map(|name| queue.neighbour(&name)).or(only_source);
        let failed_at = text(&paths.failed_at).and_then(|time| time.parse::<Time>().ok());
        self.at = failed_at.and_then(|time| plausible(time.millis())).unwrap_or(self.at);
        if reads_payload(config) {
            self.look_up(config, raw_field(data, &paths.data).unwrap_or_default().as_bytes());
        }
    }

    fn look_up(&mut self, config: &SourceConfig, data: &[u8]) {
        let payload = Payload::new(data, &|_| None);
        let text = |lookup: &Option<Lookup>| payload.get(lookup.as_ref()?).map(Cow::into_owned);
        self.job_type = text(&config.job_type).or(self.job_type.take());
        self.version = text(&config.version);
        self.fields = payload.kept(&config.keep);
    }
}

/// The very text of a value inside a JSON object.
pub fn raw_field<'a>(json: &'a [u8], lookup: &Lookup) -> Option<&'a str> {
    let Lookup::Pointer(pointer) = lookup else { return None };
    pointer.split('/').skip(1).try_fold(str::from_utf8(json).ok()?, |json, step| {
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
        object.get(&step.replace("~1", "/").replace("~0", "~")).map(|value| value.get())
    })
}

fn reads_payload(config: &SourceConfig) -> bool {
    config.job_type.is_some() || config.version.is_some() || !config.keep.is_empty()
}

/// The hash keeps a trace for each attempt and replay, and none for a death that no handler threw.
fn stack_of(traces: &[u8], message: Option<&str>) -> Option<String> {
    let mut traces: Vec<Option<String>> = serde_json::from_slice(traces).ok()?;
    let message = message.unwrap_or_default();
    if traces.len() == 1 && !is_bullmqs_own(message) {
        return traces.pop()?;
    }
    let matching = traces.iter().rposition(|trace| trace.as_ref().is_some_and(|trace| trace.contains(message)));
    match matching {
        Some(index) => traces.swap_remove(index),
        None if is_bullmqs_own(message) => None,
        // The handler changed the message after the trace was taken.
        None => traces.pop()?,
    }
}

fn is_bullmqs_own(message: &str) -> bool {
    message.starts_with("job stalled more than")
        || message.starts_with("job started more than")
        || is_failed_parent(message)
}

/// BullMQ's words are `child PREFIX:QUEUE:ID failed`.
pub fn is_failed_parent(message: &str) -> bool {
    let child = message.strip_prefix("child ").and_then(|rest| rest.strip_suffix(" failed"));
    child.is_some_and(|key| key.matches(':').count() >= 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stack_is_that_of_the_fatal_error() {
        let traces = br#"["Error: first\n at a", "Error: second\n at b"]"#;
        assert_eq!(stack_of(traces, Some("first")).unwrap(), "Error: first\n at a");
        assert_eq!(stack_of(traces, Some("while sending: second")).unwrap(), "Error: second\n at b");
        assert_eq!(stack_of(traces, Some("job stalled more than allowable limit")), None);
        for broken in ["", "[]", "[null]", "{", "7"] {
            assert_eq!(stack_of(broken.as_bytes(), Some("x")), None);
        }
    }

    #[test]
    fn a_payload_leaves_its_envelope_byte_for_byte() {
        let envelope = br#"{"job": {"data": {"z": 1.10, "a": 12345678901234567890123}}}"#;
        let found = raw_field(envelope, &Lookup::from("job.data".to_owned()));
        assert_eq!(found, Some(r#"{"z": 1.10, "a": 12345678901234567890123}"#));
    }

    #[test]
    fn a_skewed_clock_does_not_stretch_the_time_since_enqueue() {
        let at = |seconds: i64| Time::from_millis(1_800_000_000_000 + seconds * 1000);
        let mut letter = Letter { at: at(-3600), enqueued_at: Some(at(-3605)), ..Letter::default() };
        letter.died_at(at(0));
        assert_eq!(letter.enqueued_at, Some(at(-5)));
    }
}
