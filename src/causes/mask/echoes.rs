//! Finds the payloads that databases, parsers and frameworks repeat in their errors. A payload may hold anything, so
//! all of it is masked. `keys.rs` finds the phrase that introduces one, and this file finds where it starts and ends.

use std::ops::Range;

use serde::Deserialize;

use super::values::{self, KeySeparator};
use super::{LOOK_BACK, MaskKind, MaskedSpan, PHRASES, sql};
use crate::causes::chars::{before, byte, line_end, skip, skip_back, within};

/// The forms in which a payload is repeated.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Echo {
    /// PostgreSQL: `Failing row contains (…).`
    Row,
    /// SQLAlchemy: `[parameters: …]`
    Parameters,
    /// Jackson: `[Source: (String)"…"; line: 1]`
    Source,
    /// Pydantic: `input_value=…, input_type=str`
    Input,
    /// Whatever follows in quotes or brackets.
    Enclosed,
    /// A job's data or arguments, after a key such as `payload`.
    Payload,
    /// Elixir: `not found in: %Order{…}` and `exited in: GenServer.call(…)`
    Term,
    /// Spring AMQP: `(Body:'…' MessageProperties`
    AmqpBody,
    /// A statement with its values filled in.
    SqlValues,
    /// Kafka: `ConsumerRecord(…, value = …)`
    RecordValue,
    /// V8 quotes a few characters around the fault, which may be half of a secret.
    JsonSnippet,
}

/// Returns the payload that belongs to the phrase `key`.
pub fn find(text: &[u8], key: Range<usize>, echo: Echo) -> Option<MaskedSpan> {
    let after = |expected: &str| text[key.end..].starts_with(expected.as_bytes()).then_some(key.end + expected.len());
    // Returns the start of the value, if the key stands between these two texts.
    let between = |opener: &str, closer: &str| {
        if text[..key.start].ends_with(opener.as_bytes()) { after(closer) } else { None }
    };
    let enclosed = |start: usize| values::quoted(text, start).or_else(|| values::bracketed(text, start));
    MaskKind::Data.at(match echo {
        Echo::Row => closed_by(text, after(" (")?, &PHRASES.row_endings, ")."),
        Echo::Parameters => values::until_last(text, between("[", ": ")?, "]"),
        Echo::Source => {
            let start = between("[", ": ")?;
            if text[start..].starts_with(b"REDACTED") || text[start..].starts_with(b"UNKNOWN") {
                return None;
            }
            closed_by(text, start, &["; line: ", "; byte offset"], "]")
        }
        Echo::Input => closed_by(text, after("=")?, &[", input_type="], "]"),
        Echo::Enclosed => enclosed(values::separator(text, key.end)?.1)?,
        Echo::Payload => match values::separator(text, key.end)? {
            (KeySeparator::Assignment, start) if before(text, key.start) == b'[' => {
                closed_by(text, start, &[", headers={"], "]")
            }
            (KeySeparator::Assignment, start) => {
                let name_end = skip(within(text, start, 128), start, |byte| byte.is_ascii_alphanumeric());
                values::bracketed(text, name_end).unwrap_or_else(|| values::any(text, start))
            }
            (_, start) if byte(text, start) == b'(' => return None,
            (_, start) => enclosed(start)?,
        },
        Echo::Term => {
            let start = after(": ")?;
            let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"%._:".contains(&byte);
            values::bracketed(text, skip(within(text, start, 128), start, is_name))?
        }
        Echo::AmqpBody => closed_by(text, between("(", ":'")?, &["' MessageProperties"], "'"),
        Echo::SqlValues => sql::inserted_rows(text, key.clone())?,
        Echo::RecordValue => values::until_last(text, between(", ", " = ")?, ")"),
        Echo::JsonSnippet => {
            let floor = key.start.saturating_sub(LOOK_BACK);
            let lead = floor + memchr::memmem::rfind(&text[floor..key.start], b"Unexpected token '")?;
            let start = lead + memchr::memmem::find(&text[lead..key.start], b"', ")? + 3;
            start..skip_back(text, key.start, 1, |byte| byte == b' ')
        }
    })
}

/// Returns the text up to the first of `closers`, even on a later line. Without one, it ends at the last `fallback`.
fn closed_by(text: &[u8], start: usize, closers: &[impl AsRef<[u8]>], fallback: &str) -> Range<usize> {
    let mut at = start;
    while at < text.len() {
        let rest = &text[at..];
        let is_frame = rest[0] == b'\n' && values::is_before_frame(text, at);
        if closers.iter().any(|closer| rest.starts_with(closer.as_ref())) {
            return start..at;
        }
        if is_frame {
            break;
        }
        at += 1;
    }
    let last_line = start + text[start..at].iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
    start..values::until_last(text, last_line, fallback).end
}

/// Returns the values in PostgreSQL's `Key (email)=(…) already exists`. The names of the columns stay.
pub fn key_values(text: &[u8], equals: usize) -> Option<MaskedSpan> {
    if before(text, equals) != b')' || byte(text, equals + 1) != b'(' {
        return None;
    }
    let start = equals + 2;
    let is_closer = |&at: &usize| PHRASES.key_value_endings.any_starts(&text[at..]);
    let end = (start..text.len()).find(|at| text[*at] == b'\n' || is_closer(at)).unwrap_or(text.len());
    MaskKind::Data.at(if byte(text, end) == b')' {
        start..end
    } else {
        start..values::until_last(&text[..line_end(text, start)], start, ")").end
    })
}
