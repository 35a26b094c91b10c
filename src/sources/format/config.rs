//! The lookups that a user sets for a source or for some of its queues, and the `Format` that follows from them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Field;
use super::message::split_first_step;
use super::original::PayloadEncoding;
use crate::model::Globs;
use crate::sources::{Lookup, SourceConfig};

/// One `[sources.NAME.formats.NAME]` table: where the dead letters of some queues keep each fact.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FormatConfig {
    /// The dead letter queues that have this format. When several formats match a queue, the most exact pattern wins.
    pub queue: Globs,
    #[serde(flatten)]
    pub fields: FieldLookups,
}

/// The keys that say where a dead letter keeps each fact. A source has them, and so does each of its formats.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
pub struct FieldLookups {
    /// Where a message names its job type, if not in the framework's usual place.
    pub job_type: Option<Lookup>,
    /// Where a dead letter holds the error's message. Without this and the next lookups, dlqd finds the fields itself.
    pub error: Option<Lookup>,
    /// Where it holds the error's class.
    pub error_class: Option<Lookup>,
    /// Where it holds the stack trace.
    pub stack: Option<Lookup>,
    /// Where it names the queue or topic on which the message failed.
    pub origin: Option<Lookup>,
    /// Where it holds the message that failed. "$" says that the whole body is the message.
    pub payload: Option<Lookup>,
    /// How the payload is written there. Without it, dlqd works that out.
    pub payload_encoding: Option<PayloadEncoding>,
    /// Where it holds the time of the failure.
    pub failed_at: Option<Lookup>,
    /// Where it holds the number of attempts.
    pub attempts: Option<Lookup>,
    /// Where it holds the id of the message that failed.
    pub id: Option<Lookup>,
}

impl FieldLookups {
    /// The lookups that are set, each with the fact that it finds.
    fn iter(&self) -> impl Iterator<Item = (Field, &Lookup)> {
        let all = [
            (Field::JobType, &self.job_type),
            (Field::Error, &self.error),
            (Field::ErrorClass, &self.error_class),
            (Field::Stack, &self.stack),
            (Field::Origin, &self.origin),
            (Field::Payload, &self.payload),
            (Field::FailedAt, &self.failed_at),
            (Field::Attempts, &self.attempts),
            (Field::Id, &self.id),
        ];
        all.into_iter().filter_map(|(field, lookup)| Some((field, lookup.as_ref()?)))
    }
}

/// How to read the dead letters of one queue. Make it once for the queue, and call `read` for each dead letter.
#[derive(Clone, Debug, Default)]
pub struct Format {
    pub(super) lookups: BTreeMap<Field, Lookup>,
    pub(super) payload_encoding: Option<PayloadEncoding>,
    /// The top-level members of the body that the lookups lead into, but for the payload and the job type.
    pub(super) mapped_members: Vec<String>,
    pub(super) holds_jobs: bool,
    /// Lookups that are tried before a guess, for the fields that the user has not set. The first that finds a value wins.
    pub(super) usual_lookups: Vec<(Field, Lookup)>,
}

impl Format {
    /// The source's lookups, overridden by those of the format that matches the queue best.
    pub fn of_queue(source: &SourceConfig, queue: &str) -> Self {
        let matching = source.formats.values().filter_map(|format| Some((format.queue.specificity(queue)?, format)));
        let none = FieldLookups::default();
        let own = matching.max_by_key(|&(specificity, _)| specificity).map_or(&none, |(_, format)| &format.fields);
        let payload_encoding = own.payload_encoding.or(source.fields.payload_encoding);
        let mut format = Self { payload_encoding, ..Self::default() };
        for (field, lookup) in own.iter().chain(source.fields.iter()) {
            if format.lookup(field).is_none() {
                format.set_lookup(field, lookup.clone());
            }
        }
        format
    }

    /// For a queue of jobs, as on BullMQ. There `{name, data}` inside a wrapper is a job, and its `data` is the
    /// payload.
    pub fn holding_jobs(self) -> Self {
        Self { holds_jobs: true, ..self }
    }

    /// Adds the paths at which a broker's dead letters usually keep some facts. They are tried before a guess.
    pub fn trying_first(self, paths: &[(Field, &str)]) -> Self {
        let usual_lookups = paths.iter().map(|&(field, path)| (field, Lookup::from(path.to_owned()))).collect();
        Self { usual_lookups, ..self }
    }

    /// The user's lookup for a field.
    pub fn lookup(&self, field: Field) -> Option<&Lookup> {
        self.lookups.get(&field)
    }

    /// Sets a lookup as if the user had.
    pub fn set_lookup(&mut self, field: Field, lookup: Lookup) {
        if let Lookup::Pointer(pointer) = &lookup
            && !matches!(field, Field::Payload | Field::JobType | Field::Id)
        {
            self.mapped_members.push(split_first_step(pointer).0.into_owned());
        }
        self.lookups.insert(field, lookup);
    }

    /// Removes the user's lookup for the job type, for a broker that applies it in a way of its own.
    pub fn take_job_type_lookup(&mut self) -> Option<Lookup> {
        self.lookups.remove(&Field::JobType)
    }
}

impl SourceConfig {
    /// Every lookup that is set on the source or in one of its formats.
    pub fn lookups(&self) -> impl Iterator<Item = &Lookup> {
        let of_formats = self.formats.values().flat_map(|format| format.fields.iter());
        let of_fields = self.fields.iter().chain(of_formats).map(|(_, lookup)| lookup);
        of_fields.chain(&self.version).chain(self.keep.values())
    }
}
