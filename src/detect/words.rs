//! Numbers and times as a summary spells them.

use crate::model::Span;
use crate::model::spelling::count;
pub use crate::model::spelling::percent;

pub fn dead_letters(count: f64) -> String {
    if count.round() == 1.0 { "1 dead letter".into() } else { format!("{} dead letters", number(count)) }
}

pub fn number(value: f64) -> String {
    count(value.round() as u64)
}

pub fn length(span: Span) -> String {
    span.max(Span::from_secs(1)).rounded()
}
