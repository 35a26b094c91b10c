//! Numbers and times as a summary spells them.

use crate::model::Span;

pub fn dead_letters(count: f64) -> String {
    if count.round() == 1.0 { "1 dead letter".into() } else { format!("{} dead letters", number(count)) }
}

/// Whole, with commas between thousands.
pub fn number(value: f64) -> String {
    let mut digits = format!("{value:.0}");
    for index in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(index, ',');
    }
    digits
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.01 { "under 1%".into() } else { format!("{:.0}%", share * 100.0) }
}

pub fn length(span: Span) -> String {
    span.max(Span::from_secs(1)).rounded()
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_grouped() {
        assert_eq!([0.2, 999.0, 1000.0, 1234567.0].map(super::number), ["0", "999", "1,000", "1,234,567"]);
    }
}
