//! Tells the user how a queue's dead letters are read. It names fields, and never shows their values.

use serde::{Deserialize, Serialize};

use super::message::{Location, showable};
use super::original::{PayloadEncoding, Unwrapped};
use super::wrapper::BodyKind;
use super::{Field, Reading};

/// How many field names are listed when no error was found. More would not fit in a line of `dlqd status`.
const MAX_LISTED_NAMES: usize = 16;

/// The fields that are reported, under their names in the config.
const REPORTED: [(Field, &str); 10] = [
    (Field::Error, "error"),
    (Field::ErrorClass, "error_class"),
    (Field::Stack, "stack"),
    (Field::JobType, "job_type"),
    (Field::Origin, "origin"),
    (Field::Payload, "payload"),
    (Field::FailedAt, "failed_at"),
    (Field::Attempts, "attempts"),
    (Field::Retries, "retries"),
    (Field::Id, "id"),
];

/// How one dead letter was read. It holds no value from the message, so it may be stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FormatReport {
    pub has_error: bool,
    /// The framework, and the fields that were taken.
    pub taken: Option<String>,
    /// The fields that the message has, as lookups. It is empty when an error was found.
    pub field_names: Vec<String>,
}

impl FormatReport {
    /// What dlqd sees in a queue whose every dead letter it reads, for `QueueState::sees`.
    pub fn sees(&self) -> String {
        let taken = self.taken.as_ref().map(|taken| format!(" ({taken})")).unwrap_or_default();
        format!("every dead letter{taken}, {} its cause", if self.has_error { "with" } else { "without" })
    }

    /// What to do about a queue in whose dead letters no error was found, for `QueueState::advice`.
    pub fn advice(&self, queue: &str) -> Option<String> {
        if self.field_names.is_empty() {
            return None;
        }
        Some(format!(
            "no error was found in the fields {}. If one of them holds it, add this to the source's config: \
             formats.mine = {{ queue = {queue:?}, error = \"FIELD\" }}",
            self.field_names.join(", ")
        ))
    }
}

impl Reading<'_> {
    pub fn report(&self) -> FormatReport {
        let mut taken = Vec::new();
        // A hand-written format can share names with a framework, so its name is shown only if it gave the error.
        let error_is_guessed = self.values.error_parts().any(|part| matches!(part.location, Location::Guessed { .. }));
        if let Some(framework) = self.framework
            && !error_is_guessed
        {
            taken.push(format!("written by {}", framework.name));
        }
        let names_framework = !taken.is_empty();
        for (field, name) in REPORTED {
            if let Some(found) = self.values[field]
                && !(names_framework && matches!(found.location, Location::Framework(_)))
            {
                taken.push(format!("{name} from {}", found.location));
            }
        }
        FormatReport {
            has_error: self.has_error(),
            taken: (!taken.is_empty()).then(|| taken.join(", ")),
            field_names: if self.has_error() { Vec::new() } else { self.field_names() },
        }
    }

    /// A sentence for a plan, on what a replay sends of this dead letter. `None` if it surely sends the body as it
    /// was first sent.
    pub fn replay_note(&self, unwrapped: Option<&Unwrapped<'_>>) -> Option<String> {
        if self.body_kind == BodyKind::Merged {
            return Some("The writer added the error's fields to the message itself. They are sent with it.".into());
        }
        let Some(payload) = self.values[Field::Payload] else { return self.doubt_about_body() };
        let field = payload.location;
        let form = match unwrapped?.encoding {
            PayloadEncoding::Json => "the JSON in",
            PayloadEncoding::Text => "the text in",
            PayloadEncoding::Base64 => "the bytes that are in Base64 in",
            PayloadEncoding::Bytes => "the bytes in",
        };
        Some(format!("The dead letter is a wrapper. dlqd sends only {form} its field {field}."))
    }

    fn field_names(&self) -> Vec<String> {
        let members = self.message.members().iter().map(|member| (Location::BODY, member.name));
        let headers = self.message.headers.iter().map(|header| (Location::HEADERS, &*header.name));
        let mut names = Vec::new();
        for (parent, name) in members.chain(headers).filter(|(_, name)| showable(name).is_some()) {
            let lookup = parent.then(name).to_string();
            if !names.contains(&lookup) {
                names.push(lookup);
            }
            if names.len() == MAX_LISTED_NAMES {
                break;
            }
        }
        names
    }
}
