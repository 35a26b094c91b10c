//! Figures, spelt alike in alerts, commands and pages.

use super::Span;

/// With commas between thousands.
pub fn count(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

/// "1 queue", "2 queues".
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

/// Only none is 0%, and only all is 100%.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 1.0 => "<1%".into(),
        percent if percent > 99.0 && percent < 100.0 => ">99%".into(),
        percent => format!("{percent:.0}%"),
    }
}

pub fn seconds(seconds: f64) -> String {
    Span::from_millis((seconds * 1000.0).round() as i64).rounded()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_grouped() {
        assert_eq!([0, 999, 1000, 1_234_067].map(count), ["0", "999", "1,000", "1,234,067"]);
    }

    #[test]
    fn a_share_is_never_rounded_to_none_or_all() {
        assert_eq!([0.0, 0.001, 0.5, 0.999, 1.0].map(percent), ["0%", "<1%", "50%", ">99%", "100%"]);
    }
}
