//! Numbers and times as a summary spells them.

use crate::model::Span;
pub use crate::model::spelling::percent;
use crate::model::spelling::{count, counted};

pub fn dead_letters(count: f64) -> String {
    counted(count.round() as u64, "dead letter")
}

pub fn number(value: f64) -> String {
    count(value.round() as u64)
}

pub fn length(span: Span) -> String {
    span.max(Span::from_secs(1)).rounded()
}
