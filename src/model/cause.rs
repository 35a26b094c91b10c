use serde::{Deserialize, Serialize};

use super::Name;

/// A short hash of masked content, the same on every instance.
pub type CauseId = Name;

/// What a broker recorded of an error. Unmasked: never store or log it.
#[derive(Clone, Copy, Default)]
pub struct Failure<'a> {
    pub class: Option<&'a str>,
    pub message: Option<&'a str>,
    pub stack: Option<&'a str>,
}

/// One thing that an engineer would fix. Every field is masked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    #[serde(rename = "cause")]
    pub id: CauseId,
    #[serde(rename = "cause_title")]
    pub title: String,
    pub nature: Nature,
    /// The class of the root exception.
    #[serde(rename = "cause_class")]
    pub class: Option<String>,
    /// The innermost application function.
    #[serde(rename = "cause_function")]
    pub function: Option<String>,
}

/// Whether an unchanged retry may succeed.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema, utoipa::ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Nature {
    Transient,
    Persistent,
    #[default]
    Unknown,
}

impl Nature {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Transient => "transient",
            Self::Persistent => "persistent",
            Self::Unknown => "unknown",
        }
    }
}
