//! Turns the hash of a failed job, or of an envelope, into the dead letter that the rest of dlqd understands.

use std::borrow::Cow;

use super::envelope::value_at;
use super::job::{FieldNames, JobHash, plausible_time};
use super::queue::{BullQueue, label_of};
use crate::intake::DeadLetter;
use crate::model::{Failure, Identity, Name, Time};
use crate::sources::format::Field;
use crate::sources::redis::ReplyExt;
use crate::sources::{Feed, Lookup, SourceConfig};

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
    /// True when the envelope itself names `origin`. Otherwise that comes from its queue's name or the config.
    pub names_origin: bool,
    /// For an envelope, the id of the job that it copies.
    pub original_id: Option<String>,
    /// The time of death as a worker wrote it in the hash. `None` when the job has left the dead letter queue.
    pub stamp: Option<i64>,
    /// True when the whole hash was deleted before dlqd could read it.
    pub is_deleted: bool,
    pub at: Time,
    pub identity: Option<Identity>,
    pub backlog: bool,
    /// The job's name in BullMQ. For an envelope, it is set only if the envelope's data gives it.
    pub name: Option<String>,
    pub job_type: Option<String>,
    pub message: Option<String>,
    pub stack: Option<String>,
    pub attempts: Option<u32>,
    pub enqueued_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    /// The job's data, if it was read in order to list the names of its fields.
    pub data_sample: Option<Vec<u8>>,
    /// The id to show in place of `id`, if the user has set a lookup for it.
    shown_id: Option<String>,
    error_class: Option<String>,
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
        } else if reads_payload(queue, config) {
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
            name: hash.take("name").into_text(),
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
        job.job_type = job.name.clone();
        job.apply_lookups(queue, config, |lookup| value_at(hash.bytes("data"), lookup));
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

    /// Reports the death, and the names of the payload's fields if its data was read for them.
    pub fn report(&self, queue: &BullQueue, feed: &mut Feed) {
        feed.died(&self.as_dead_letter(queue));
        if let Some(data) = &self.data_sample {
            let payload =
                if queue.holds_envelopes { queue.format.read_envelope(None, data).payload() } else { Ok(data.into()) };
            feed.field_names(&queue.label, self.job_type.as_deref(), &payload.unwrap_or_default());
        }
    }

    pub fn as_dead_letter<'a>(&'a self, queue: &'a BullQueue) -> DeadLetter<'a> {
        DeadLetter {
            queue: &queue.label,
            origin: self.origin.as_deref().map(label_of),
            at: self.at,
            id: Some(self.shown_id.as_ref().unwrap_or(&self.id)),
            address: Some(&self.id),
            identity: self.identity,
            job_type: self.job_type.as_deref(),
            failure: Failure {
                class: self.error_class.as_deref(),
                message: self.message.as_deref(),
                stack: self.stack.as_deref(),
            },
            attempts: self.attempts,
            enqueued_at: self.enqueued_at,
            first_failed_at: self.first_failed_at,
            version: self.version.as_deref(),
            fields: &self.kept_fields,
            backlog: self.backlog,
        }
    }

    fn read_envelope(&mut self, queue: &BullQueue, config: &SourceConfig, data: &[u8]) {
        let own_name = self.name.take();
        let envelope = queue.format.read_envelope(own_name.as_deref(), data);
        let reading = &envelope.reading;
        let text = |field| reading.text(field).map(Cow::into_owned);
        self.name = envelope.recorded_name().map(Cow::into_owned);
        self.job_type = envelope.job_name().or_else(|| reading.job_type()).map(Cow::into_owned);
        self.message = text(Field::Error);
        self.error_class = text(Field::ErrorClass);
        self.stack = text(Field::Stack);
        self.attempts = reading.attempts();
        self.original_id = text(Field::Id);
        self.at = reading.time(Field::FailedAt).and_then(|time| plausible_time(time.millis())).unwrap_or(self.at);

        let named_origin = text(Field::Origin);
        self.names_origin = named_origin.is_some();
        self.origin = match (named_origin, &queue.sources[..]) {
            (Some(name), _) => Some(queue.base_of_sibling(&name)),
            (None, [only_source]) => Some(only_source.clone()),
            (None, _) => None,
        };
        if reads_payload(queue, config) {
            let payload = envelope.payload().unwrap_or_default();
            self.apply_lookups(queue, config, |lookup| envelope.look_up(&payload, lookup));
        }
    }

    /// Reads the parts of the payload that the user named in the config. `find` gives the value at a lookup.
    fn apply_lookups(&mut self, queue: &BullQueue, config: &SourceConfig, find: impl Fn(&Lookup) -> Option<String>) {
        self.job_type = queue.format.job_type.as_ref().and_then(&find).or(self.job_type.take());
        self.shown_id = queue.format.id.as_ref().and_then(&find);
        self.version = config.version.as_ref().and_then(&find);
        self.kept_fields =
            config.keep.iter().filter_map(|(name, lookup)| Some((name.clone(), find(lookup)?))).collect();
    }
}

/// Whether this is BullMQ's message for a flow's parent that failed with its child: `child PREFIX:QUEUE:ID failed`.
pub fn is_failed_parent(message: &str) -> bool {
    let child_key = message.strip_prefix("child ").and_then(|rest| rest.strip_suffix(" failed"));
    child_key.is_some_and(|key| key.matches(':').count() >= 2)
}

fn reads_payload(queue: &BullQueue, config: &SourceConfig) -> bool {
    queue.format.job_type.is_some() || queue.format.id.is_some() || config.version.is_some() || !config.keep.is_empty()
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
    fn a_skewed_clock_does_not_stretch_the_time_since_enqueue() {
        let at = |seconds: i64| Time::from_millis(1_800_000_000_000 + seconds * 1000);
        let mut job = DeadBullJob { at: at(-3600), enqueued_at: Some(at(-3605)), ..DeadBullJob::default() };
        job.set_time_of_death(at(0));
        assert_eq!(job.enqueued_at, Some(at(-5)));
    }
}
