//! Turns the hash of a failed job, or of an envelope, into the dead letter that the rest of dlqd understands.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::job::{FieldNames, JobHash, plausible_time};
use super::queue::{BullQueue, label_of};
use super::reply::ReplyExt;
use crate::intake::DeadLetter;
use crate::model::{Failure, Identity, Name, Time};
use crate::sources::{Lookup, Payload, SourceConfig};

/// The fields to read from a failed job. `opts` is first and `data` is last, so that a slice can leave them out.
const FAILED_JOB_FIELDS: FieldNames =
    &["opts", "name", "finishedOn", "timestamp", "failedReason", "stacktrace", "atm", "attemptsMade", "data"];
const ENVELOPE_FIELDS: FieldNames = &["opts", "name", "timestamp", "data"];

/// One death of a job. It owns the text that a `DeadLetter` borrows. It is not masked, so never store or log it.
#[derive(Default)]
pub struct DeadBullJob {
    pub id: String,
    /// For an envelope, the base of the queue that its job died in.
    pub origin: Option<Name>,
    /// For an envelope, the id of the job that it copies.
    pub original_id: Option<String>,
    /// The time of death as a worker wrote it in the hash. `None` when the job has left the dead letter queue.
    pub stamp: Option<i64>,
    /// True when the whole hash was deleted before dlqd could read it.
    pub is_deleted: bool,
    pub at: Time,
    pub identity: Option<Identity>,
    pub backlog: bool,
    pub job_type: Option<String>,
    pub message: Option<String>,
    pub stack: Option<String>,
    pub attempts: Option<u32>,
    pub enqueued_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    version: Option<String>,
    kept_fields: Vec<(String, String)>,
}

impl DeadBullJob {
    /// The fields that `read` needs. A failed job's payload is among them only if the user names a part of it.
    pub fn fields(queue: &BullQueue, config: &SourceConfig) -> FieldNames {
        &Self::fields_with_options(queue, config)[1..]
    }

    /// The same as `fields`, plus the job's options.
    pub fn fields_with_options(queue: &BullQueue, config: &SourceConfig) -> FieldNames {
        if queue.holds_envelopes {
            ENVELOPE_FIELDS
        } else if reads_payload(config) {
            FAILED_JOB_FIELDS
        } else {
            &FAILED_JOB_FIELDS[..FAILED_JOB_FIELDS.len() - 1]
        }
    }

    /// Reads a job's hash. `reason` is the error in its `failed` event.
    /// That is preferred, since a retry changes the hash.
    pub fn read(queue: &BullQueue, config: &SourceConfig, hash: &mut JobHash, reason: Option<String>) -> Self {
        let stamp = hash.stamp(queue);
        let mut job = Self {
            id: String::from_utf8_lossy(&hash.id).into_owned(),
            stamp,
            is_deleted: !hash.exists(),
            at: Time::from_millis(stamp.unwrap_or_default()),
            job_type: hash.take("name").into_text(),
            ..Self::default()
        };
        if queue.holds_envelopes {
            job.read_envelope(queue, config, hash.bytes("data"));
            return job;
        }
        job.message = reason.or_else(|| hash.take("failedReason").into_text());
        job.stack = fatal_stack(hash.bytes("stacktrace"), job.message.as_deref());
        job.attempts = hash.attempts();
        job.enqueued_at = hash.get("timestamp").number().and_then(plausible_time);
        job.read_payload(config, hash.bytes("data"));
        job
    }

    /// Sets the time of death by dlqd's clock, and moves the job's other times to agree with it.
    pub fn set_time_of_death(&mut self, at: Time) {
        // The times in the hash come from other machines' clocks, so only the distance between them is trusted.
        let stamped_at = plausible_time(self.at.millis()).unwrap_or(at);
        self.enqueued_at = match self.enqueued_at {
            Some(enqueued_at) if enqueued_at <= stamped_at => Some(at - (stamped_at - enqueued_at)),
            _ => None,
        };
        let was_tried_once = self.attempts == Some(1) && !self.message.as_deref().is_some_and(is_written_by_bullmq);
        self.first_failed_at = was_tried_once.then_some(at);
        self.at = at;
    }

    pub fn as_dead_letter<'a>(&'a self, queue: &'a BullQueue) -> DeadLetter<'a> {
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
            fields: &self.kept_fields,
            backlog: self.backlog,
        }
    }

    fn read_envelope(&mut self, queue: &BullQueue, config: &SourceConfig, data: &[u8]) {
        let paths = &config.bullmq.envelope;
        let envelope = Payload::new(data, &|_| None);
        let text = |lookup| envelope.get(lookup).map(Cow::into_owned);
        self.job_type = text(&paths.name).or(self.job_type.take());
        self.message = text(&paths.error);
        self.stack = text(&paths.stack);
        self.attempts = text(&paths.attempts).and_then(|attempts| attempts.parse().ok());
        self.original_id = text(&paths.id);
        self.origin = match (text(&paths.queue), &queue.sources[..]) {
            (Some(name), _) => Some(queue.base_of_sibling(&name)),
            (None, [only_source]) => Some(only_source.clone()),
            (None, _) => None,
        };
        let failed_at = text(&paths.failed_at).and_then(|time| time.parse::<Time>().ok());
        self.at = failed_at.and_then(|time| plausible_time(time.millis())).unwrap_or(self.at);
        if reads_payload(config) {
            self.read_payload(config, raw_field(data, &paths.data).unwrap_or_default().as_bytes());
        }
    }

    /// Reads the parts of the payload that the user named in the config.
    fn read_payload(&mut self, config: &SourceConfig, data: &[u8]) {
        let payload = Payload::new(data, &|_| None);
        let text = |lookup: &Option<Lookup>| payload.get(lookup.as_ref()?).map(Cow::into_owned);
        self.job_type = text(&config.job_type).or(self.job_type.take());
        self.version = text(&config.version);
        self.kept_fields = payload.kept(&config.keep);
    }
}

/// The exact text of a value inside a JSON object. Parsing it and printing it again could change its numbers.
pub fn raw_field<'a>(json: &'a [u8], lookup: &Lookup) -> Option<&'a str> {
    let Lookup::Pointer(pointer) = lookup else { return None };
    let mut text = str::from_utf8(json).ok()?;
    for step in pointer.split('/').skip(1) {
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
        text = object.get(&step.replace("~1", "/").replace("~0", "~")).copied()?.get();
    }
    Some(text)
}

/// Whether this is BullMQ's message for a flow's parent that failed with its child: `child PREFIX:QUEUE:ID failed`.
pub fn is_failed_parent(message: &str) -> bool {
    let child_key = message.strip_prefix("child ").and_then(|rest| rest.strip_suffix(" failed"));
    child_key.is_some_and(|key| key.matches(':').count() >= 2)
}

fn reads_payload(config: &SourceConfig) -> bool {
    config.job_type.is_some() || config.version.is_some() || !config.keep.is_empty()
}

/// Picks the stack trace that belongs to `message`.
///
/// The hash keeps a JSON list with a trace for each attempt. A failure that no handler threw adds none.
fn fatal_stack(traces: &[u8], message: Option<&str>) -> Option<String> {
    let mut traces: Vec<Option<String>> = serde_json::from_slice(traces).ok()?;
    let message = message.unwrap_or_default();
    if traces.len() == 1 && !is_written_by_bullmq(message) {
        return traces.pop()?;
    }
    let matching = traces.iter().rposition(|trace| trace.as_ref().is_some_and(|trace| trace.contains(message)));
    match matching {
        Some(index) => traces.swap_remove(index),
        None if is_written_by_bullmq(message) => None,
        // The handler changed the message after the trace was taken.
        None => traces.pop()?,
    }
}

/// Whether BullMQ itself failed the job, without an error from its handler.
fn is_written_by_bullmq(message: &str) -> bool {
    message.starts_with("job stalled more than")
        || message.starts_with("job started more than")
        || is_failed_parent(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stack_is_that_of_the_fatal_error() {
        let traces = br#"["Error: first\n at a", "Error: second\n at b"]"#;
        assert_eq!(fatal_stack(traces, Some("first")).unwrap(), "Error: first\n at a");
        assert_eq!(fatal_stack(traces, Some("while sending: second")).unwrap(), "Error: second\n at b");
        assert_eq!(fatal_stack(traces, Some("job stalled more than allowable limit")), None);
        for broken in ["", "[]", "[null]", "{", "7"] {
            assert_eq!(fatal_stack(broken.as_bytes(), Some("x")), None);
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
        let mut job = DeadBullJob { at: at(-3600), enqueued_at: Some(at(-3605)), ..DeadBullJob::default() };
        job.set_time_of_death(at(0));
        assert_eq!(job.enqueued_at, Some(at(-5)));
    }
}
