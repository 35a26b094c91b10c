//! Errors and their causes. The `causes` module turns each [`Failure`] into a [`Cause`].

use serde::{Deserialize, Serialize};

use super::Name;

/// The id of a cause: a short hash of the masked error. Every instance of dlqd gives one error the same id.
pub type CauseId = Name;

/// The title that the classifier gives to a failure with nothing in it.
pub const NO_ERROR_TITLE: &str = "No error recorded";

/// An error as the broker recorded it. It is not masked, so never store or log it.
#[derive(Clone, Copy, Default)]
pub struct Failure<'a> {
    pub class: Option<&'a str>,
    pub message: Option<&'a str>,
    pub stack: Option<&'a str>,
}

/// A group of errors that one fix would end. Every field is masked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    #[serde(rename = "cause")]
    pub id: CauseId,
    /// The error in one line, without the parts that vary.
    #[serde(rename = "cause_title")]
    pub title: String,
    pub nature: Nature,
    /// What the nature is based on. `None` when nothing speaks for one, and for a cause stored before dlqd recorded this.
    #[serde(default, with = "only_in_text_formats")]
    pub nature_basis: Option<NatureBasis>,
    /// The class of the root exception, which is the one that the others wrap.
    #[serde(rename = "cause_class")]
    pub class: Option<String>,
    /// The innermost function in the stack trace that is the application's own.
    #[serde(rename = "cause_function")]
    pub function: Option<String>,
}

impl Cause {
    /// False for the cause of dead letters that came with no error at all.
    pub fn has_error(&self) -> bool {
        self.title != NO_ERROR_TITLE
    }
}

/// Whether a job that failed with a cause may succeed if it is simply tried again.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema, utoipa::ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Nature {
    /// It may, as after a timeout.
    Transient,
    /// It will not, until the code or the data is fixed.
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

    /// What the nature means for a retry, as a sentence.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Transient => "An unchanged retry may succeed.",
            Self::Persistent => "A retry will fail until the code or the data is fixed.",
            Self::Unknown => "dlqd cannot tell whether a retry would help.",
        }
    }
}

/// What the nature of a cause is based on, from the most certain to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NatureBasis {
    /// A rule in the user's config.
    Rule,
    /// A class that declares its nature, such as `RetryableError`.
    Declared,
    /// A status or an error code, such as 503 or `ECONNRESET`.
    Code,
    /// The class of the exception, such as `NullPointerException`.
    Class,
    /// Only the wording of the message.
    Wording,
}

impl NatureBasis {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rule => "rule",
            Self::Declared => "declared",
            Self::Code => "code",
            Self::Class => "class",
            Self::Wording => "wording",
        }
    }

    /// The basis in words for people. It fits after "based on".
    pub fn description(self) -> &'static str {
        match self {
            Self::Rule => "a rule in your config",
            Self::Declared => "a class that declares it",
            Self::Code => "a status or error code",
            Self::Class => "the class of the exception",
            Self::Wording => "the wording alone",
        }
    }
}

/// Stores a field in JSON, and leaves it out of binary formats.
///
/// The detector's checkpoint is binary and holds a cause's fields by position, so a new field there would make every
/// stored checkpoint unreadable.
mod only_in_text_formats {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<T: Serialize, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { value.serialize(serializer) } else { serializer.serialize_unit() }
    }

    pub fn deserialize<'de, T, D>(deserializer: D) -> Result<T, D::Error>
    where
        T: Deserialize<'de> + Default,
        D: Deserializer<'de>,
    {
        if deserializer.is_human_readable() {
            return T::deserialize(deserializer);
        }
        <()>::deserialize(deserializer)?;
        Ok(T::default())
    }
}
