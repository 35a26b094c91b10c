//! Filters on names, as users write them in the config, the API and on the command line.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use wildmatch::WildMatch;

/// The first character of an exact name in the journal's binary encoding.
const EXACT_MARK: char = '\0';

/// Patterns in which `*` stands for any text and `?` for one character. Written as one string or a list.
/// In a list, `{"exact": NAME}` matches only that name, even if it holds `*` or `?`.
#[derive(Clone, Debug, Default, PartialEq, utoipa::ToSchema)]
#[schema(value_type = Vec<WrittenPattern>)]
pub struct Globs(Vec<NamePattern>);

#[derive(Clone, Debug, PartialEq)]
enum NamePattern {
    Wildcards(WildMatch),
    Exact(String),
}

/// A pattern, or a name that must match exactly.
#[derive(Serialize, Deserialize, utoipa::ToSchema)]
#[serde(untagged, expecting = "a pattern such as \"billing-*\", or { exact = NAME }")]
enum WrittenPattern {
    Wildcards(String),
    Exact { exact: String },
}

impl NamePattern {
    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Wildcards(pattern) => pattern.matches(text),
            Self::Exact(name) => name == text,
        }
    }

    /// Whether it is certain to match every name that `other` matches.
    fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (_, Self::Exact(name)) => self.matches(name),
            (Self::Exact(_), Self::Wildcards(_)) => false,
            (Self::Wildcards(own), Self::Wildcards(wanted)) => {
                // A `?` matches the character `*`, but not all that the `*` stands for.
                let is_doubtful = own.pattern_chars().contains(&'?') && wanted.pattern_chars().contains(&'*');
                own == wanted || (!is_doubtful && own.matches(&wanted.pattern()))
            }
        }
    }

    /// The number of characters in a name that the pattern accounts for one by one.
    fn fixed_length(&self) -> usize {
        match self {
            Self::Wildcards(pattern) => pattern.pattern_chars().iter().filter(|&&c| c != '*').count(),
            Self::Exact(name) => name.chars().count(),
        }
    }
}

impl Globs {
    pub fn new<S: AsRef<str>>(patterns: impl IntoIterator<Item = S>) -> Self {
        Self(patterns.into_iter().map(|pattern| NamePattern::Wildcards(WildMatch::new(pattern.as_ref()))).collect())
    }

    /// A filter that matches exactly these names. Use it for any name that a person did not type as a pattern.
    pub fn literal<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> Self {
        let pattern = |name: S| match name.as_ref() {
            name if name.contains(['*', '?']) => NamePattern::Exact(name.into()),
            name => NamePattern::Wildcards(WildMatch::new(name)),
        };
        Self(names.into_iter().map(pattern).collect())
    }

    /// The same filter, with the text of each pattern and name replaced by `change`.
    pub fn map_text<S: std::ops::Deref<Target = str>>(&self, mut change: impl FnMut(&str) -> S) -> Self {
        let changed = |pattern: &NamePattern| match pattern {
            NamePattern::Wildcards(pattern) => NamePattern::Wildcards(WildMatch::new(&change(&pattern.pattern()))),
            NamePattern::Exact(name) => NamePattern::Exact(change(name).to_string()),
        };
        Self(self.0.iter().map(changed).collect())
    }

    /// Adds the patterns of `other`.
    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// The patterns as text, with `mark` before each exact name. A name that starts with `mark` gets it too.
    pub fn marked_patterns(&self, mark: &str) -> impl Iterator<Item = String> {
        self.0.iter().map(move |pattern| match pattern {
            NamePattern::Wildcards(pattern) if !pattern.pattern().starts_with(mark) => pattern.pattern(),
            NamePattern::Wildcards(pattern) => format!("{mark}{}", pattern.pattern()),
            NamePattern::Exact(name) => format!("{mark}{name}"),
        })
    }

    /// Writes null for no pattern, a string for one, and otherwise a list. JSON is read back from all three.
    pub fn serialize_shortest<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [] => serializer.serialize_none(),
            [NamePattern::Wildcards(only)] => serializer.serialize_str(&only.pattern()),
            _ => self.serialize(serializer),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether some pattern matches. False when there is none.
    pub fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(text))
    }

    /// Whether `text` passes the filter. With no pattern, everything passes.
    pub fn admits(&self, text: &str) -> bool {
        self.is_empty() || self.matches(text)
    }

    /// Whether every name passes the filter.
    pub fn admits_all(&self) -> bool {
        let is_star = |it: &NamePattern| matches!(it, NamePattern::Wildcards(it) if it.pattern_chars() == ['*']);
        self.is_empty() || self.0.iter().any(is_star)
    }

    /// Whether the filter is certain to admit every name that `other` admits.
    pub fn contains(&self, other: &Self) -> bool {
        let has_pattern = |wanted: &NamePattern| self.0.iter().any(|own| own.contains(wanted));
        self.admits_all() || (!other.is_empty() && other.0.iter().all(has_pattern))
    }

    /// A filter for each pattern. Together they admit the same names, so a filter with no pattern gives itself.
    pub fn each(&self) -> impl Iterator<Item = Self> {
        let whole = self.is_empty().then(Self::default);
        self.0.iter().map(|pattern| Self(vec![pattern.clone()])).chain(whole)
    }

    /// The same filter, without the patterns that match none of `names`.
    pub fn without_others(&self, names: &[&str]) -> Self {
        Self(self.0.iter().filter(|pattern| names.iter().any(|name| pattern.matches(name))).cloned().collect())
    }

    /// How many literal characters the best matching pattern has, so that the most exact rule can win.
    /// `None` when the filter does not admit `text`.
    pub fn specificity(&self, text: &str) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        self.0.iter().filter(|pattern| pattern.matches(text)).map(NamePattern::fixed_length).max()
    }

    /// The patterns as text to show. An exact name looks like a pattern here, so do not build a filter from these.
    pub fn patterns(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|pattern| match pattern {
            NamePattern::Wildcards(pattern) => pattern.pattern(),
            NamePattern::Exact(name) => name.clone(),
        })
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
        if !serializer.is_human_readable() {
            // A binary encoding needs one type for all elements. It marks an exact name with a first character.
            return serializer.collect_seq(self.0.iter().map(|pattern| match pattern {
                NamePattern::Wildcards(pattern) => pattern.pattern(),
                NamePattern::Exact(name) => format!("{EXACT_MARK}{name}"),
            }));
        }
        serializer.collect_seq(self.0.iter().map(|pattern| match pattern {
            NamePattern::Wildcards(pattern) => WrittenPattern::Wildcards(pattern.pattern()),
            NamePattern::Exact(name) => WrittenPattern::Exact { exact: name.clone() },
        }))
    }
}

impl<'de> Deserialize<'de> for Globs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(GlobsVisitor)
        } else {
            let pattern = |text: String| match text.strip_prefix(EXACT_MARK) {
                Some(name) => NamePattern::Exact(name.into()),
                None => NamePattern::Wildcards(WildMatch::new(&text)),
            };
            Ok(Self(Vec::<String>::deserialize(deserializer)?.into_iter().map(pattern).collect()))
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
        let written = Vec::<WrittenPattern>::deserialize(de::value::SeqAccessDeserializer::new(patterns))?;
        let pattern = |written: WrittenPattern| match written {
            WrittenPattern::Wildcards(pattern) => NamePattern::Wildcards(WildMatch::new(&pattern)),
            WrittenPattern::Exact { exact } => NamePattern::Exact(exact),
        };
        Ok(Globs(written.into_iter().map(pattern).collect()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_literal_name_is_no_pattern_even_after_it_was_stored() {
        let filter = Globs::literal(["sync*", "plain"]);
        let json = serde_json::to_string(&filter).unwrap();
        assert_eq!(json, r#"[{"exact":"sync*"},"plain"]"#);
        let binary = postcard::to_stdvec(&filter).unwrap();
        for filter in [filter, serde_json::from_str(&json).unwrap(), postcard::from_bytes(&binary).unwrap()] {
            assert!(filter.matches("sync*") && filter.matches("plain") && !filter.matches("syncs"));
        }
    }
}
