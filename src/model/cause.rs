//! Errors and their causes. The `causes` module turns each [`Failure`] into a [`Cause`].

use serde::{Deserialize, Serialize};

use super::Name;

/// The id of a cause: a short hash of the masked error. Every instance of dlqd gives one error the same id.
pub type CauseId = Name;

/// The title that the classifier gives to a failure with nothing in it.
const NO_ERROR_TITLE: &str = "No error recorded";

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
}
