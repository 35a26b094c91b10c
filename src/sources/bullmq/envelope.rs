//! Reads an envelope: a job in a queue such as `jobs-dlq`, whose data describes a job that died in another queue.
//!
//! The format layer finds the facts in the data. This file adds what only BullMQ has: the `bullmq.envelope` settings,
//! and the envelope's own job name, which may or may not be the name of the job that died.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use crate::sources::format::queue_names::{self, NameVerdict};
use crate::sources::format::{Field, Format, Json, PayloadEncoding, Reading};
use crate::sources::{Lookup, SourceConfig};

/// Fields that envelopes often have, and whose meaning leaves no doubt. They are tried before any guess.
const USUAL_FIELDS: [(Field, &str); 10] = [
    (Field::JobType, "originalJobName"),
    (Field::JobType, "originalName"),
    (Field::JobType, "jobName"),
    (Field::Payload, "originalData"),
    (Field::Error, "errorMessage"),
    (Field::Stack, "errorStack"),
    (Field::Attempts, "attemptsMade"),
    (Field::FailedAt, "failedAt"),
    (Field::Origin, "originalQueue"),
    (Field::Id, "originalJobId"),
];
/// A job name that has only these words says that the job is an envelope, and not what kind of job died.
const GENERIC_WORDS: &str = "dead failed failure failures error errors exhausted parked quarantine quarantined \
    permanent permanently final max retry retries exceeded job jobs task message event entry item record letter \
    default add move moved to store save handle process";

const NO_NAME: &str = "the envelope does not name its job: set bullmq.envelope.name to the field that does";

/// How to read the jobs of one queue.
#[derive(Debug)]
pub struct JobFormat {
    /// The format of an envelope. Its `Field::JobType` is the name that the job had in BullMQ.
    envelope: Format,
    /// Where a job's payload names its job type, if the user has set that.
    pub job_type: Option<Lookup>,
    /// Where a job's payload holds the id to show, if the user has set that.
    pub id: Option<Lookup>,
}

/// One envelope. It is not masked, so never store or log it.
pub struct Envelope<'a> {
    pub reading: Reading<'a>,
    format: &'a JobFormat,
    data: &'a [u8],
    /// The name of the envelope itself, as a job.
    own_name: Option<&'a str>,
}

/// The job that an envelope stands for, as a replay would add it.
pub struct JobFromEnvelope {
    pub name: String,
    /// The payload, as JSON.
    pub data: Vec<u8>,
    /// A sentence for the plan, on which part of the envelope this is.
    pub note: Option<String>,
}

impl JobFormat {
    /// Combines the lookups for this queue. A lookup of the source or of a `formats` table outranks `bullmq.envelope`.
    pub fn of_queue(config: &SourceConfig, label: &str) -> Self {
        let mut envelope = Format::of_queue(config, label).holding_jobs().trying_first(&USUAL_FIELDS);
        let job_type = envelope.take_job_type_lookup();
        let id = envelope.lookup(Field::Id).cloned();
        for (field, lookup) in config.bullmq.envelope.lookups() {
            if envelope.lookup(field).is_none() {
                envelope.set_lookup(field, lookup.clone());
            }
        }
        Self { envelope, job_type, id }
    }

    pub fn read_envelope<'a>(&'a self, own_name: Option<&'a str>, data: &'a [u8]) -> Envelope<'a> {
        Envelope { reading: self.envelope.read(&[], data), format: self, data, own_name }
    }
}

impl<'a> Envelope<'a> {
    /// The name of the job that died, if the envelope's data gives it.
    pub fn recorded_name(&self) -> Option<Cow<'a, str>> {
        self.reading.text(Field::JobType)
    }

    /// The name of the job that died. Many applications give it to the envelope too, so that is the second choice.
    pub fn job_name(&self) -> Option<Cow<'a, str>> {
        self.recorded_name().or_else(|| self.own_name.filter(|name| !is_generic(name)).map(Cow::Borrowed))
    }

    /// The payload of the job that died, as JSON. The error says why it cannot be known.
    pub fn payload(&self) -> Result<Cow<'a, [u8]>, &'static str> {
        let Some(unwrapped) = self.reading.unwrapped()? else { return Ok(self.data.into()) };
        let inner = Json::new(&unwrapped.bytes);
        let is_serialized_json = (inner.is_object() || inner.is_array()) && is_json(&unwrapped.bytes);
        if unwrapped.encoding == PayloadEncoding::Json || is_serialized_json {
            return Ok(unwrapped.bytes);
        }
        // A job's data is always JSON. So any other text was not encoded by the writer: the data was that string.
        Ok(self.reading.json(Field::Payload).map_or(self.data, Json::bytes).into())
    }

    /// The value at a user's lookup. It is looked for in `payload`, and then in the envelope around that.
    pub fn look_up(&self, payload: &[u8], lookup: &Lookup) -> Option<String> {
        value_at(payload, lookup).or_else(|| value_at(self.data, lookup))
    }

    /// The job that a replay would add. The error says why there is none. It never holds a wrapper as its payload.
    pub fn to_job(&self) -> Result<JobFromEnvelope, &'static str> {
        let data = self.payload()?.into_owned();
        // A job type that the user finds in the envelope itself, and not in the payload, is the job's name.
        let mapped_name = || value_at(self.data, self.format.job_type.as_ref()?);
        let name = self.job_name().map(Cow::into_owned).or_else(mapped_name).ok_or(NO_NAME)?;
        let note = self.reading.replay_note(self.reading.unwrapped()?.as_ref());
        Ok(JobFromEnvelope { name, data, note })
    }
}

/// The text, number or boolean at a lookup in a job's data.
pub fn value_at(data: &[u8], lookup: &Lookup) -> Option<String> {
    let Lookup::Pointer(pointer) = lookup else { return None };
    Some(Json::new(data).at(pointer)?.scalar()?.into_owned())
}

fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
}

/// Whether a job name only says that the job is an envelope, as `failed-job` and `deadLetter` do.
fn is_generic(name: &str) -> bool {
    let is_generic_word = |word: &str| GENERIC_WORDS.split(' ').any(|generic| word.eq_ignore_ascii_case(generic));
    let has_only_generic_words =
        name.is_ascii() && queue_names::words(name).into_iter().all(|it| is_generic_word(&name[it]));
    has_only_generic_words || queue_names::judge(name) == NameVerdict::DeadLetters
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The name and payload that a replay would add, or why it would add none.
    fn job(config: &SourceConfig, own_name: &str, data: &str) -> Result<(String, String), &'static str> {
        let format = JobFormat::of_queue(config, "jobs-dlq");
        let job = format.read_envelope(Some(own_name), data.as_bytes()).to_job()?;
        Ok((job.name, String::from_utf8(job.data).unwrap()))
    }

    fn config(mut settings: Value) -> SourceConfig {
        settings["url"] = "redis://a".into();
        serde_json::from_value(settings).unwrap()
    }

    #[test]
    fn a_payload_leaves_its_envelope_byte_for_byte() {
        let payload = r#"{"z": 1.10, "a": 12345678901234567890123}"#;
        for (own_name, envelope) in [
            ("failed-job", r#"{"originalJobName": "send mail", "originalData": $}"#),
            ("send mail", r#"{"originalJobId": "7", "errorMessage": "boom", "data": $}"#),
            ("exhausted", r#"{"jobId": "7", "jobName": "send mail", "data": $, "error": "boom"}"#),
            ("dead", r#"{"jobId": "7", "name": "send mail", "payload": $, "failedReason": "boom"}"#),
            ("dlq", r#"{"originalJob": {"id": "7", "name": "send mail", "data": $}, "error": {"message": "boom"}}"#),
        ] {
            let found = job(&config(json!({})), own_name, &envelope.replace('$', payload));
            assert_eq!(found, Ok(("send mail".into(), payload.into())), "{envelope}");
        }
    }

    #[test]
    fn a_payload_is_always_json() {
        let with_data = |data: Value| {
            let envelope = json!({"originalJobName": "mail", "originalData": data}).to_string();
            job(&config(json!({})), "dead", &envelope).unwrap().1
        };
        assert_eq!(with_data(json!(r#"{"to": 1}"#)), r#"{"to": 1}"#);
        assert_eq!(with_data(json!("plain text")), r#""plain text""#);
        assert_eq!(with_data(json!(7)), "7");
    }

    #[test]
    fn no_job_is_made_without_a_name_or_from_what_may_be_a_wrapper() {
        let plain = config(json!({}));
        assert_eq!(job(&plain, "dead-letter-job", r#"{"originalData": {}, "error": "boom"}"#), Err(NO_NAME));
        let unclear = job(&plain, "mail", r#"{"id": 1, "type": "a", "data": {}, "error": "boom"}"#);
        assert!(unclear.unwrap_err().contains("may be a wrapper"));
        assert!(job(&plain, "mail", r#"{"originalJobName": "mail", "errorMessage": "boom"}"#).is_err());
    }

    #[test]
    fn a_queues_format_outranks_the_envelope_settings() {
        let envelope = r#"{"what": {"kind": "mail"}, "old": {"a": 1}, "new": {"b": 2}}"#;
        let mut settings = json!({"bullmq": {"envelope": {"name": "what.kind", "data": "old"}}});
        assert_eq!(job(&config(settings.clone()), "dead", envelope), Ok(("mail".into(), r#"{"a": 1}"#.into())));
        settings["formats"] = json!({"mine": {"queue": "*-dlq", "payload": "new"}});
        assert_eq!(job(&config(settings), "dead", envelope), Ok(("mail".into(), r#"{"b": 2}"#.into())));
    }

    #[test]
    fn a_generic_name_is_told_from_a_job_type() {
        for name in ["failed-job", "dead-letter-job", "deadLetter", "DLQ", "exhausted", "__default__", "failedJob"] {
            assert!(is_generic(name), "{name}");
        }
        for name in ["invoice.send", "payment.failed", "process-order", "retry-payment", "письмо"] {
            assert!(!is_generic(name), "{name}");
        }
    }
}
