//! Lenient readers for the values in an event line. Senders often write a number as text, or text as a number.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use bstr::ByteSlice;
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

const MAX_KEPT_FIELDS: usize = 20;
const MAX_KEPT_NAME_BYTES: usize = 64;

/// A JSON string, or a JSON number exactly as it was written, so that the version 1.10 does not become 1.1.
pub(super) struct TextValue<'a>(Cow<'a, str>);

impl TextValue<'_> {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Reads a whole number that is not negative, whether it was written as `3`, `"3"` or `3.0`.
    pub fn whole_number(&self) -> Option<u64> {
        let text = self.0.trim();
        if let Ok(number) = text.parse() {
            return Some(number);
        }
        let number: f64 = text.parse().ok()?;
        (number.fract() == 0.0 && (0.0..u64::MAX as f64).contains(&number)).then_some(number as u64)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for TextValue<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let text = match json.as_bytes() {
            // A string with no escape can be borrowed.
            [b'"', inner @ .., b'"'] if memchr::memchr(b'\\', inner).is_none() => json[1..json.len() - 1].into(),
            [b'"', ..] => {
                let unescaped = serde_json::Deserializer::from_str(json).deserialize_bytes(LossyText);
                unescaped.map_err(de::Error::custom)?.into()
            }
            [b'-' | b'0'..=b'9', ..] => json.into(),
            _ => return Err(de::Error::custom("expected text or a number")),
        };
        Ok(Self(text))
    }
}

/// The `keep` object of a dead letter: the names and values that its sender wants stored.
#[derive(Default)]
pub(super) struct KeptValues(pub Vec<(String, String)>);

impl<'de> Deserialize<'de> for KeptValues {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Option::<BTreeMap<String, Option<TextValue<'de>>>>::deserialize(deserializer)?.unwrap_or_default();
        if fields.len() > MAX_KEPT_FIELDS {
            return Err(de::Error::custom(format!("`keep` is over its limit of {MAX_KEPT_FIELDS} fields")));
        }
        // Names are stored without masking, so they must not be able to hold an address.
        let is_in_name = |letter: char| letter.is_alphanumeric() || matches!(letter, '_' | '-' | '.');
        let is_name = |name: &String| name.starts_with(char::is_alphabetic) && name.chars().all(is_in_name);
        if !fields.keys().all(|name| is_name(name) && name.len() <= MAX_KEPT_NAME_BYTES) {
            let rule =
                format!("start with a letter, and have at most {MAX_KEPT_NAME_BYTES} letters, digits, _, - and .");
            return Err(de::Error::custom(format!("a name in `keep` must {rule}")));
        }
        Ok(Self(fields.into_iter().filter_map(|(name, value)| Some((name, value?.0.into_owned()))).collect()))
    }
}

/// Reads a string that may not be valid Unicode.
/// JavaScript writes half of a surrogate pair where a message was cut inside an emoji.
struct LossyText;

impl de::Visitor<'_> for LossyText {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(bytes.to_str_lossy().into_owned())
    }
}
