//! Secrets in the config, and the three ways of giving one.

use std::borrow::Cow;
use std::{env, fmt, fs};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, de};

/// A password, token or URL that must never be printed.
/// The config gives it as text, `{ env = "NAME" }` or `{ file = "path" }`.
#[derive(Clone, Debug, Default)]
pub struct Secret(SecretString);

impl Secret {
    /// The secret itself. Never put it in a log line or an error.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl PartialEq for Secret {
    /// Compares in constant time, so that the time taken does not reveal how much of a guess is right.
    fn eq(&self, other: &Self) -> bool {
        subtle::ConstantTimeEq::ct_eq(self.expose().as_bytes(), other.expose().as_bytes()).into()
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SecretVisitor)
    }
}

/// Reads a secret from the config, and from the variable or file that the config names.
struct SecretVisitor;

const FORMS: &str = r#"quoted text, { env = "NAME" } or { file = "path" }"#;

impl<'de> de::Visitor<'de> for SecretVisitor {
    type Value = Secret;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(FORMS)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Secret, E> {
        Ok(text.into())
    }

    // Serde's own message for a wrong type would print the number, which may be a password.
    fn visit_i64<E: de::Error>(self, _: i64) -> Result<Secret, E> {
        Err(E::custom(format_args!("expected {FORMS}")))
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<Secret, E> {
        self.visit_i64(0)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut table: A) -> Result<Secret, A::Error> {
        let text = match (table.next_entry::<String, String>()?, table.next_key::<String>()?) {
            (Some((key, name)), None) if key == "env" => {
                env::var(&name).map_err(|_| format!("the environment variable {name} is not set"))
            }
            (Some((key, path)), None) if key == "file" => {
                fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))
            }
            _ => Err(format!("expected {FORMS}")),
        };
        let text = text.map_err(de::Error::custom)?;
        // Editors add a byte order mark or a final line break, which are no part of the secret.
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
    }
}

impl JsonSchema for Secret {
    fn schema_name() -> Cow<'static, str> {
        "Secret".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "The value itself, or the environment variable or file that holds it.",
            "type": ["string", "object"],
            "properties": { "env": { "type": "string" }, "file": { "type": "string" } },
            "additionalProperties": false,
            "minProperties": 1,
            "maxProperties": 1,
        })
    }
}
