//! Reads a dead letter's headers and body, in the same way on every broker.
//!
//! `Format::read` gives a `Reading`: the error, job type, origin, attempts, times and original payload. Each fact comes
//! from the first of three places that has it:
//!
//! 1. a lookup in the user's config (`config`),
//! 2. the table of a known framework (`frameworks`),
//! 3. a guess from the names of the fields (`vocabulary`, `clues`, `guess` and `wrapper`).
//!
//! The layer knows no broker and does no I/O. `unread` checks a body before a replay sends it whole, and `queue_names`
//! holds the rule that finds dead letter queues by name.

mod clues;
mod config;
mod frameworks;
mod guess;
mod json;
mod message;
mod original;
pub mod queue_names;
mod reading;
mod report;
mod unread;
mod vocabulary;
mod wrapper;

use std::ops::{Index, IndexMut};

use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use self::config::{FieldLookups, Format, FormatConfig};
pub use self::frameworks::{Framework, FrameworkKind};
use self::guess::BodySigns;
pub use self::json::Json;
pub use self::message::Header;
use self::message::{Located, Location, Occurrence, RawMessage};
pub use self::original::{OriginalKey, PayloadEncoding, Unwrapped};
pub use self::reading::Reading;
pub use self::report::FormatReport;
use self::wrapper::BodyFacts;
pub use self::wrapper::BodyKind;

/// A fact that a dead letter may record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    /// The error's message.
    Error,
    ErrorClass,
    Stack,
    JobType,
    /// The queue or topic on which the message failed.
    Origin,
    /// The message that failed, inside a wrapper.
    Payload,
    /// The id of the message that failed.
    Id,
    /// Writers count in three ways: `Attempts`, `Retries` and `NextAttempt`. `Reading::attempts` evens them out.
    Attempts,
    Retries,
    NextAttempt,
    FailedAt,
    FirstFailedAt,
    /// When the first retry was due.
    FirstRetryAt,
    /// When the message that failed was published.
    EnqueuedAt,
    /// The key, headers and AMQP properties of the message that failed.
    Key,
    Headers,
    Properties,
    /// Where the message was on Kafka, and the consumer group in which it failed.
    Partition,
    Offset,
    Group,
    /// How the message was published on RabbitMQ.
    Exchange,
    RoutingKey,
}

const FIELD_COUNT: usize = Field::RoutingKey as usize + 1;

impl Field {
    /// Whether the fact is about the message's first delivery, and not about its last failure.
    fn is_of_first_delivery(self) -> bool {
        use Field::*;
        matches!(self, Origin | Partition | Offset | Group | EnqueuedAt | FirstFailedAt | FirstRetryAt)
    }
}

/// The value of each field, where one was found.
#[derive(Default)]
struct FieldValues<'a>([Option<Located<'a>>; FIELD_COUNT]);

impl<'a> Index<Field> for FieldValues<'a> {
    type Output = Option<Located<'a>>;

    fn index(&self, field: Field) -> &Self::Output {
        &self.0[field as usize]
    }
}

impl IndexMut<Field> for FieldValues<'_> {
    fn index_mut(&mut self, field: Field) -> &mut Self::Output {
        &mut self.0[field as usize]
    }
}

impl<'a> FieldValues<'a> {
    /// The values that describe the error.
    fn error_parts(&self) -> impl Iterator<Item = Located<'a>> + use<'a> {
        [self[Field::Error], self[Field::ErrorClass], self[Field::Stack]].into_iter().flatten()
    }
}

impl Format {
    /// Reads one dead letter. The headers are in the order in which they were written.
    pub fn read<'a>(&'a self, headers: &'a [Header<'a>], body: &'a [u8]) -> Reading<'a> {
        let message = RawMessage::new(headers, body);
        let framework = Framework::recognise(&message);
        let mut reading = Reading::new(self, message, framework);
        if let Some(framework) = framework {
            framework.read(&reading.message, &mut reading.values);
        }
        if reading.values[Field::Payload].is_some() {
            reading.body_kind = BodyKind::Wrapper;
        }
        // A later lookup replaces what an earlier one found.
        let usual = self.usual_lookups.iter().rev().filter(|(field, _)| !self.lookups.contains_key(field));
        for (&field, lookup) in usual.map(|(field, lookup)| (field, lookup)).chain(&self.lookups) {
            if let Some(value) = reading.message.find(lookup, Occurrence::Last).filter(|value| !value.is_blank()) {
                reading.values[field] = Some(Located { value, location: Location::Config(lookup) });
            }
        }
        // A known framework has said all there is, and its dead letters are read faster without a look at the body.
        let is_complete = framework.is_some_and(|framework| framework.is_certain() || framework.defines_body);
        if !is_complete {
            self.add_guesses(&mut reading);
        }
        self.apply_payload_lookup(&mut reading);
        reading
    }

    fn add_guesses<'a>(&self, reading: &mut Reading<'a>) {
        let clues = clues::collect(&reading.message);
        let signs = BodySigns::of(&clues, self.holds_jobs);
        let mut guessed = guess::choose(&clues, &signs);
        let has_error = clues.iter().any(|clue| clue.is_in_body() && signs.accepts(clue))
            || reading.values.error_parts().any(|part| part.location.is_in_body());
        let facts = BodyFacts {
            clues: &clues,
            signs: &signs,
            has_error,
            mapped: &self.mapped_members,
            holds_jobs: self.holds_jobs,
        };
        reading.body_kind = facts.classify(&mut guessed);
        if reading.body_kind == BodyKind::Merged && !signs.is_proven {
            // Among a message's own fields, `topic` may mean anything.
            guessed[Field::Origin].take_if(|origin| origin.location.is_in_body());
        }
        if self.lookups.get(&Field::Payload).is_some_and(|lookup| !lookup.is_whole_body()) {
            wrapper::take_key_and_headers(&clues, &mut guessed);
        }
        // A lookup replaces the guess even where it finds nothing, so that it can stop a wrong guess.
        for &field in self.lookups.keys().filter(|&&field| field != Field::JobType) {
            guessed[field] = None;
        }
        for (value, guess) in reading.values.0.iter_mut().zip(&guessed.0) {
            if value.is_none() && guess.is_some() {
                *value = *guess;
            }
        }
        reading.has_proof = signs.is_proven || reading.body_kind == BodyKind::Wrapper;
        if reading.payload_encoding.is_none() && wrapper::names_base64(&clues, reading.values[Field::Payload]) {
            reading.payload_encoding = Some(PayloadEncoding::Base64);
        }
    }

    /// The user's word on the payload outranks a framework's and a guess.
    fn apply_payload_lookup(&self, reading: &mut Reading<'_>) {
        let lookup = self.lookups.get(&Field::Payload);
        let is_found = reading.values[Field::Payload].is_some_and(|it| matches!(it.location, Location::Config(_)));
        if lookup.is_some_and(|lookup| lookup.is_whole_body()) {
            reading.values[Field::Payload] = None;
            reading.body_kind = BodyKind::Message;
        } else if is_found {
            reading.body_kind = BodyKind::Wrapper;
        } else if lookup.is_some() && reading.body_kind != BodyKind::Message && reading.values[Field::Payload].is_none()
        {
            reading.body_kind = BodyKind::Unclear;
        }
    }
}

/// Parses one of the TOML files that are built into the binary. A test reads each of them.
pub fn built_in_table<T: DeserializeOwned>(text: &str) -> T {
    let file = ::config::File::from_str(text, ::config::FileFormat::Toml);
    let table = ::config::Config::builder().add_source(file).build().and_then(::config::Config::try_deserialize);
    table.expect("a built-in table is valid")
}

#[cfg(test)]
mod tests;
