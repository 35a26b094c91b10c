//! Formats numbers and durations for the summaries of alerts.

pub use crate::model::spelling::percent;
use crate::model::spelling::{count, counted};
use crate::model::{RETRYING, Span};

/// A rounded count with its noun, such as "1 dead letter" or "12 dead letters".
pub fn dead_letters(count: f64) -> String {
    counted(count.round() as u64, "dead letter")
}

/// Corrects the noun in the summary of an alert whose queue holds first failures. The rules treat those as deaths.
pub fn for_queue(summary: String, queue: Option<&str>) -> String {
    let is_retrying = queue.is_some_and(|queue| queue.ends_with(RETRYING));
    if is_retrying { summary.replace("dead letter", "first failure") } else { summary }
}

/// A number, rounded to a whole one.
pub fn number(value: f64) -> String {
    count(value.round() as u64)
}

/// A duration such as "3h 5m". Anything shorter than a second is written as "1s".
pub fn duration(span: Span) -> String {
    span.max(Span::from_secs(1)).rounded()
}
