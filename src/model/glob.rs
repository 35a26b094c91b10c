use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use wildmatch::WildMatch;

/// Patterns in which `*` stands for any text and `?` for one character. Written as one string or a list.
#[derive(Clone, Debug, Default, PartialEq, utoipa::ToSchema)]
#[schema(value_type = Vec<String>)]
pub struct Globs(Vec<WildMatch>);

impl Globs {
    pub fn new<S: AsRef<str>>(patterns: impl IntoIterator<Item = S>) -> Self {
        Self(patterns.into_iter().map(|pattern| WildMatch::new(pattern.as_ref())).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether some pattern matches. False when there is none.
    pub fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(text))
    }

    /// As a filter: with no pattern, everything passes.
    pub fn admits(&self, text: &str) -> bool {
        self.is_empty() || self.matches(text)
    }

    /// How many literal characters the best matching pattern has, so that the most exact rule can win.
    /// `None` when the filter does not admit `text`.
    pub fn specificity(&self, text: &str) -> Option<usize> {
        let literals = |pattern: &WildMatch| pattern.pattern_chars().iter().filter(|&&c| c != '*').count();
        if self.is_empty() { Some(0) } else { self.0.iter().filter(|p| p.matches(text)).map(literals).max() }
    }

    pub fn patterns(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(WildMatch::pattern)
    }
}

impl fmt::Display for Globs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            out.write_str("*")
        } else {
            out.write_str(&self.patterns().collect::<Vec<_>>().join(", "))
        }
    }
}

impl Serialize for Globs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.patterns())
    }
}

impl<'de> Deserialize<'de> for Globs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(GlobsVisitor)
        } else {
            deserializer.deserialize_seq(GlobsVisitor)
        }
    }
}

struct GlobsVisitor;

impl<'de> de::Visitor<'de> for GlobsVisitor {
    type Value = Globs;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a pattern such as \"billing-*\", or a list of them")
    }

    fn visit_str<E: de::Error>(self, pattern: &str) -> Result<Globs, E> {
        Ok(Globs::new([pattern]))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Globs, E> {
        Ok(Globs::default())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, patterns: A) -> Result<Globs, A::Error> {
        Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(patterns)).map(Globs::new)
    }
}

impl JsonSchema for Globs {
    fn schema_name() -> Cow<'static, str> {
        "Globs".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "One pattern or a list. * stands for any text and ? for one character.",
            "type": ["string", "array"],
            "items": { "type": "string" },
        })
    }
}
