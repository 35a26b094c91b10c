//! Writes values into SQL text.
//!
//! dlqd sends its settings and its statement as one text, so that they form one short transaction, also behind a
//! pooler such as PgBouncer. That protocol has no parameters. A quoted value also takes the type of the column that it
//! is compared with, so one statement serves an id of any type and can use its index.

use std::fmt::Write;
use std::sync::LazyLock;

use chrono::{DateTime, Datelike};
use regex::{Captures, Regex};

use super::preset::MarkKind;
use crate::model::Time;

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{(\w+)\}").expect("the pattern is valid"));

/// A string constant. Every ASCII sign in it is escaped, so it stays text even in a comment or inside other quotes.
pub fn literal(text: &str) -> String {
    let mut quoted = String::from("E'");
    for character in text.chars() {
        if character.is_ascii() && !character.is_ascii_alphanumeric() {
            _ = write!(quoted, "\\x{:02x}", character as u32);
        } else {
            quoted.push(character);
        }
    }
    quoted + "'"
}

/// The constants of a list such as `IN (...)`, each once.
pub fn literals<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let distinct: std::collections::BTreeSet<&str> = texts.collect();
    distinct.into_iter().map(literal).collect::<Vec<_>>().join(",")
}

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Replaces each `{name}` that has a value. What a value holds is not replaced again.
pub fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let value_of = |found: &Captures<'_>| {
        let value = values.iter().find(|(name, _)| *name == &found[1]);
        value.map_or(&found[0], |(_, value)| value).to_owned()
    };
    PLACEHOLDER.replace_all(template, value_of).into_owned()
}

/// A position in the list is the mark itself, or for a timestamp its microseconds since 1970.
impl MarkKind {
    /// The expression that gives a mark's text for `position`.
    pub fn select(self, column: &str) -> String {
        if self == Self::Timestamp { format!("extract(epoch FROM {column})") } else { column.to_owned() }
    }

    pub fn position(self, text: &str) -> Option<i64> {
        if self == Self::Timestamp { Some((text.parse::<f64>().ok()? * 1e6).round() as i64) } else { text.parse().ok() }
    }

    /// The position of a mark that is made at this time. A serial mark has none, and gives the highest.
    pub fn position_at(self, time: Time) -> i64 {
        match self {
            Self::Timestamp => time.millis() * 1000,
            Self::Millis => time.millis(),
            Self::Serial => i64::MAX,
        }
    }

    /// The constant for the mark at a position.
    pub fn literal(self, position: i64) -> String {
        if self != Self::Timestamp {
            return format!("'{position}'::bigint");
        }
        match DateTime::from_timestamp_micros(position).filter(|time| (1..=9999).contains(&time.year())) {
            Some(time) => time.format("'%Y-%m-%d %H:%M:%S%.6f+00'").to_string(),
            None if position < 0 => "'-infinity'".into(),
            None => "'infinity'".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_one_constant() {
        let id = literal("a'; --{mark}\\é");
        assert_eq!(id, r"E'a\x27\x3b\x20\x2d\x2d\x7bmark\x7d\x5cé'");
        assert_eq!(fill("{id} {mark} '{}' {other}", &[("id", "{mark}"), ("mark", "1")]), "{mark} 1 '{}' {other}");
    }

    #[test]
    fn a_timestamp_keeps_its_microseconds() {
        let mark = MarkKind::Timestamp;
        let constant = |text| mark.literal(mark.position(text).unwrap());
        assert_eq!(constant("1798869600.999999"), "'2027-01-02 06:00:00.999999+00'");
        assert_eq!([constant("Infinity"), constant("-Infinity")], ["'infinity'", "'-infinity'"]);
    }
}
