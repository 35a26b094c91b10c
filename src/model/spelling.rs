//! Formats numbers for people, in the same way in alerts, commands and pages.

use super::Span;

/// A number with commas between the thousands: "1,234".
pub fn count(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

/// A number with its noun in the singular or the plural: "1 queue", "2 queues".
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

/// A share from 0 to 1 as a whole percentage. Only exactly 0 gives "0%", and only exactly 1 gives "100%".
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 1.0 => "<1%".into(),
        percent if percent > 99.0 && percent < 100.0 => ">99%".into(),
        percent => format!("{percent:.0}%"),
    }
}

/// A length of time in its two largest units: "3h 5m". The rest is cut off.
pub fn seconds(seconds: f64) -> String {
    Span::from_millis((seconds * 1000.0).round() as i64).rounded()
}

/// A length of time to within 2%, for a figure such as a percentile: "2.97s", "1m 5s" or "1d 2h".
pub fn precise_seconds(seconds: f64) -> String {
    let decimals = |places: i32| (seconds * 10f64.powi(places)).round() / 10f64.powi(places);
    match seconds {
        ..1.0 => self::seconds(seconds),
        ..10.0 => format!("{}s", decimals(2)),
        ..60.0 => format!("{}s", decimals(1)),
        // The smaller unit is cut off. Adding half of it first rounds to the nearest.
        ..3600.0 => self::seconds(seconds + 0.5),
        ..86_400.0 => self::seconds(seconds + 30.0),
        _ => self::seconds(seconds + 1800.0),
    }
}

/// Cuts the middle out of a text that has more than `max_chars` characters. The end is kept, because it is often
/// what tells two names or titles apart.
pub fn shorten(text: &str, max_chars: usize) -> String {
    let length = text.chars().count();
    if length <= max_chars {
        return text.into();
    }
    let end_chars = max_chars / 2;
    let start: String = text.chars().take(max_chars.saturating_sub(end_chars + 1)).collect();
    let end: String = text.chars().skip(length - end_chars).collect();
    format!("{start}…{end}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_grouped() {
        assert_eq!([0, 999, 1000, 1_234_067].map(count), ["0", "999", "1,000", "1,234,067"]);
    }

    #[test]
    fn a_precise_time_is_rounded_and_not_cut() {
        let texts = [0.25, 2.971, 20.0, 64.9, 93_500.0].map(precise_seconds);
        assert_eq!(texts, ["250ms", "2.97s", "20s", "1m 5s", "1d 2h"]);
    }

    #[test]
    fn a_long_text_keeps_its_start_and_its_end() {
        assert_eq!(shorten("결제 failed in toCents", 15), "결제 fail…toCents");
        assert_eq!(shorten("short", 5), "short");
    }

    #[test]
    fn a_share_is_never_rounded_to_none_or_all() {
        assert_eq!([0.0, 0.001, 0.5, 0.999, 1.0].map(percent), ["0%", "<1%", "50%", ">99%", "100%"]);
    }
}
