//! Finishes reading a row, for the libraries whose errors or payloads SQL cannot take apart safely.
//!
//! PostgreSQL refuses JSON that holds `\u0000`, and would fail the whole query for one such row.

use std::borrow::Cow;

use serde::Deserialize;

use crate::model::Time;
use crate::sources::format::Json;
use crate::sources::polled::ListedJob;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decoder {
    /// The columns say it all.
    #[default]
    Plain,
    /// `error` is a printed exception, with its stack trace.
    ErrorWithStack,
    /// The same, and the payload names the job.
    Laravel,
    /// `error` is JSON, and the payload counts the attempts.
    SolidQueue,
    /// `stack` is a JSON array of lines.
    GoodJob,
}

impl Decoder {
    pub fn needs_payload(self) -> bool {
        matches!(self, Self::Laravel | Self::SolidQueue)
    }

    pub fn apply(self, job: &mut ListedJob) {
        let payload = Json::new(&job.payload);
        match self {
            Self::Plain => {}
            Self::ErrorWithStack => job.stack = job.message.clone(),
            Self::Laravel => {
                job.job_type = text(payload, "displayName").or_else(|| text(payload, "job"));
                job.enqueued_at = text(payload, "createdAt").and_then(|time| time.parse::<Time>().ok());
                job.stack = job.message.clone();
            }
            Self::SolidQueue => {
                // Active Job's count is from before the attempt that failed.
                job.attempts = text(payload, "executions").and_then(|count| count.parse::<u32>().ok()?.checked_add(1));
                let stored = job.message.clone().unwrap_or_default();
                let error = Json::new(stored.as_bytes());
                if error.is_object() {
                    job.error_class = text(error, "exception_class");
                    job.message = text(error, "message");
                    job.stack = error.member("backtrace").and_then(lines);
                }
            }
            Self::GoodJob => job.stack = job.stack.as_ref().and_then(|stack| lines(Json::new(stack.as_bytes()))),
        }
    }
}

fn text(object: Json<'_>, name: &str) -> Option<String> {
    object.member(name)?.scalar().map(Cow::into_owned)
}

fn lines(array: Json<'_>) -> Option<String> {
    let lines: Vec<_> = array.items().filter_map(Json::scalar).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
