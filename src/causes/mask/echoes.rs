//! Payloads that databases, parsers and frameworks repeat in their errors.

use std::ops::Range;

use super::values::{self, Link};
use super::{Found, Kind, LOOK_BACK};
use crate::causes::chars::{before, byte, line_end, skip, skip_back, within};

#[derive(Clone, Copy)]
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
    Payload,
    /// Spring AMQP: `(Body:'…' MessageProperties`
    AmqpBody,
    /// A statement with its values filled in.
    SqlValues,
    /// Kafka: `ConsumerRecord(…, value = …)`
    RecordValue,
    /// V8 quotes a few characters around the fault, which may be half of a secret.
    JsonSnippet,
}

pub fn find(text: &[u8], key: Range<usize>, echo: Echo) -> Option<Found> {
    let after = |expected: &str| text[key.end..].starts_with(expected.as_bytes()).then_some(key.end + expected.len());
    let opened_by = |opener: &str| text[..key.start].ends_with(opener.as_bytes()).then_some(());
    let enclosed = |start: usize| values::quoted(text, start).or_else(|| values::bracketed(text, start));
    Kind::Data.at(match echo {
        Echo::Row => closed_by(text, after(" (")?, &[").\n", ").\r", ").\\n", ").\"", ").'", ").]", ").;"], ")."),
        Echo::Parameters => opened_by("[").and(after(": ")).map(|start| values::until_last(text, start, "]"))?,
        Echo::Source => {
            let start = opened_by("[").and(after(": "))?;
            if text[start..].starts_with(b"REDACTED") || text[start..].starts_with(b"UNKNOWN") {
                return None;
            }
            closed_by(text, start, &["; line: ", "; byte offset"], "]")
        }
        Echo::Input => closed_by(text, after("=")?, &[", input_type="], "]"),
        Echo::Enclosed => enclosed(values::link(text, key.end)?.1)?,
        Echo::Payload => match values::link(text, key.end)? {
            (Link::Assignment, start) if before(text, key.start) == b'[' => {
                closed_by(text, start, &[", headers={"], "]")
            }
            (Link::Assignment, start) => {
                let name_end = skip(within(text, start, 128), start, |byte| byte.is_ascii_alphanumeric());
                values::bracketed(text, name_end).unwrap_or_else(|| values::any(text, start))
            }
            (_, start) if byte(text, start) == b'(' => return None,
            (_, start) => enclosed(start)?,
        },
        Echo::AmqpBody => {
            opened_by("(").and(after(":'")).map(|start| closed_by(text, start, &["' MessageProperties"], "'"))?
        }
        Echo::SqlValues => super::sql::inserted_rows(text, key.clone())?,
        Echo::RecordValue => opened_by(", ").and(after(" = ")).map(|start| values::until_last(text, start, ")"))?,
        Echo::JsonSnippet => {
            let floor = key.start.saturating_sub(LOOK_BACK);
            let lead = floor + memchr::memmem::rfind(&text[floor..key.start], b"Unexpected token '")?;
            let start = lead + memchr::memmem::find(&text[lead..key.start], b"', ")? + 3;
            start..skip_back(text, key.start, 1, |byte| byte == b' ')
        }
    })
}

/// Up to the first of `closers`, even on a later line. Without one, up to the line's last `fallback`.
fn closed_by(text: &[u8], start: usize, closers: &[&str], fallback: &str) -> Range<usize> {
    let mut at = start;
    while at < text.len() {
        let rest = &text[at..];
        let is_frame = rest[0] == b'\n' && values::is_before_frame(text, at);
        if closers.iter().any(|closer| rest.starts_with(closer.as_bytes())) {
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

/// PostgreSQL: `Key (email)=(…) already exists.` The column names stay.
pub fn key_values(text: &[u8], equals: usize) -> Option<Found> {
    if before(text, equals) != b')' || byte(text, equals + 1) != b'(' {
        return None;
    }
    let start = equals + 2;
    let closers =
        [") already exists", ") is not present", ") is still referenced", ") conflicts with", ") is duplicated"];
    let is_closer = |&at: &usize| closers.iter().any(|closer| text[at..].starts_with(closer.as_bytes()));
    let end = (start..text.len()).find(|at| text[*at] == b'\n' || is_closer(at)).unwrap_or(text.len());
    Kind::Data.at(if byte(text, end) == b')' {
        start..end
    } else {
        start..values::until_last(&text[..line_end(text, start)], start, ")").end
    })
}
