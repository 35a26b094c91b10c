//! Recognises the framework that wrote a dead letter. The frameworks themselves are data, in `frameworks.toml`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use bstr::ByteSlice;
use foldhash::HashMap;
use regex::Regex;
use serde::{Deserialize, Deserializer};

use super::message::{Located, Location, Occurrence, RawMessage};
use super::{Field, FieldValues, built_in_table};
use crate::model::Globs;
use crate::sources::Lookup;

/// One framework's way to record a failure.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Framework {
    /// The name that users see.
    pub name: String,
    #[serde(default)]
    pub kind: FrameworkKind,
    /// The dead letter has the timestamp of the message that failed, not of the failure.
    #[serde(default)]
    pub keeps_timestamp: bool,
    /// The body is the message itself or has a fixed form, so nothing is guessed.
    #[serde(default)]
    pub(super) defines_body: bool,
    /// The error of a framework that has only one reason to write such a dead letter.
    pub(super) fixed_error: Option<String>,
    /// Headers of which any one shows this framework. By default, those of its origin and its error.
    #[serde(default)]
    marks: Vec<String>,
    /// Lookups that must all be present, for a framework whose names are too common to be marks.
    #[serde(default)]
    requires: Vec<Lookup>,
    /// The headers that it adds to a dead letter. A replay removes them.
    #[serde(default)]
    own_headers: Globs,
    /// After a second death, the new headers stand before the old ones.
    #[serde(default)]
    newest_first: bool,
    /// The message went through retry queues, and each added headers. The oldest ones name the origin.
    #[serde(default)]
    has_retry_hops: bool,
    #[serde(default)]
    rewrites: Vec<Rewrite>,
    fields: BTreeMap<Field, Vec<Lookup>>,
}

/// The frameworks for which a broker's code has a rule of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FrameworkKind {
    Spring,
    SpringRetry,
    CloudStream,
    SmallRyeRetry,
    ShareGroup,
    OldKarafka,
    /// Lambda or EventBridge.
    AwsService,
    AmazonSns,
    #[default]
    Other,
}

/// A change to a field's text: every match of `pattern` is replaced.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rewrite {
    field: Field,
    #[serde(deserialize_with = "regex")]
    pattern: Regex,
    with: String,
}

fn regex<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Regex, D::Error> {
    Regex::new(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

#[derive(Deserialize)]
struct FrameworkTable {
    frameworks: Vec<Framework>,
}

static TABLE: LazyLock<FrameworkTable> = LazyLock::new(|| built_in_table(include_str!("frameworks.toml")));

static BY_MARK: LazyLock<HashMap<&'static [u8], &'static Framework>> = LazyLock::new(|| {
    let marks =
        |framework: &'static Framework| framework.marks().into_iter().map(move |name| (name.as_bytes(), framework));
    TABLE.frameworks.iter().flat_map(marks).collect()
});

impl Framework {
    /// The framework that wrote the message's latest failure, if dlqd knows it.
    pub(super) fn recognise(message: &RawMessage<'_>) -> Option<&'static Self> {
        // A message that died before still has the headers of that death.
        let mut marked = message.headers.iter().filter_map(|header| BY_MARK.get(&*header.name).copied());
        match marked.next() {
            Some(first) if first.newest_first => Some(first),
            Some(first) => marked.next_back().or(Some(first)),
            None => TABLE.frameworks.iter().find(|framework| {
                let is_present = |lookup| message.find(lookup, Occurrence::Last).is_some();
                !framework.is_certain() && framework.requires.iter().all(is_present)
            }),
        }
    }

    /// Whether its names are its own, so that no application would write them by chance.
    pub fn is_certain(&self) -> bool {
        self.requires.is_empty()
    }

    /// Sets the value of each field that the framework records.
    pub(super) fn read<'a>(&'static self, message: &RawMessage<'a>, values: &mut FieldValues<'a>) {
        for (&field, lookups) in &self.fields {
            let wants_oldest = self.has_retry_hops && field.is_of_first_delivery();
            let occurrence = if self.newest_first == wants_oldest { Occurrence::Last } else { Occurrence::First };
            values[field] = lookups.iter().find_map(|lookup| {
                // An empty key says that the message had none, and the default exchange has an empty name.
                let may_be_blank = matches!(field, Field::Key | Field::Exchange | Field::RoutingKey);
                let value = message.find(lookup, occurrence).filter(|value| may_be_blank || !value.is_blank())?;
                Some(Located { value, location: Location::Framework(lookup) })
            });
        }
    }

    pub(super) fn rewrite<'a>(&self, field: Field, mut text: Cow<'a, str>) -> Cow<'a, str> {
        for rewrite in self.rewrites.iter().filter(|rewrite| rewrite.field == field) {
            if let Cow::Owned(changed) = rewrite.pattern.replace_all(&text, rewrite.with.as_str()) {
                text = changed.into();
            }
        }
        text
    }

    /// Whether a framework added the header: the one that was recognised, or one with unmistakable names at an earlier
    /// death.
    pub(super) fn added(recognised: Option<&Self>, header: &[u8]) -> bool {
        let name = header.to_str_lossy();
        let mut certain = TABLE.frameworks.iter().filter(|framework| framework.is_certain());
        recognised.is_some_and(|framework| framework.own_headers.matches(&name))
            || certain.any(|framework| framework.own_headers.matches(&name))
    }

    fn marks(&self) -> Vec<&str> {
        if !self.marks.is_empty() || !self.is_certain() {
            return self.marks.iter().map(String::as_str).collect();
        }
        let telling = [Field::Origin, Field::Partition, Field::Offset, Field::Error, Field::ErrorClass, Field::Stack];
        let lookups = telling.iter().filter_map(|field| self.fields.get(field)).flatten();
        lookups
            .filter_map(|lookup| if let Lookup::Header(name) = lookup { Some(name.as_str()) } else { None })
            .collect()
    }
}
