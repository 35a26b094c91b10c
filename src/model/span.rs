//! Lengths of time, and how they are read from and written to text.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A length of time, such as `30s`, `15m`, `2h` or `7d`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, schemars::JsonSchema, utoipa::ToSchema)]
#[schemars(with = "String")]
#[schema(value_type = String, example = "15m")]
pub struct Span(i64);

/// Why a text is not a length of time.
#[derive(Debug, thiserror::Error)]
pub enum SpanError {
    #[error("{0:?} is not a length of time: give a unit, as in 30s, 15m, 2h or 7d")]
    Malformed(String),
    #[error("{0:?} could mean minutes or months: write m for minutes, or give a number of days, as in 30d")]
    CapitalM(String),
}

impl Span {
    pub const ZERO: Self = Self(0);

    /// Makes a span. A span is never negative, so a negative number gives zero.
    pub const fn from_millis(millis: i64) -> Self {
        Self(if millis < 0 { 0 } else { millis })
    }

    pub const fn from_secs(seconds: i64) -> Self {
        Self::from_millis(seconds.saturating_mul(1000))
    }

    pub const fn from_mins(minutes: i64) -> Self {
        Self::from_secs(minutes * 60)
    }

    pub const fn from_hours(hours: i64) -> Self {
        Self::from_mins(hours * 60)
    }

    pub const fn from_days(days: i64) -> Self {
        Self::from_hours(days * 24)
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    pub const fn duration(self) -> Duration {
        Duration::from_millis(self.0 as u64)
    }

    /// The span in its two largest units, such as `3h 5m`. The rest is cut off.
    pub fn rounded(self) -> String {
        let seconds = self.0 / 1000;
        let two_units = |large: i64, large_unit: char, small: i64, small_unit: char| match small {
            0 => format!("{large}{large_unit}"),
            _ => format!("{large}{large_unit} {small}{small_unit}"),
        };
        match seconds {
            0 if self.0 > 0 => format!("{}ms", self.0),
            0..60 => format!("{seconds}s"),
            60..3600 => two_units(seconds / 60, 'm', seconds % 60, 's'),
            3600..86400 => two_units(seconds / 3600, 'h', seconds / 60 % 60, 'm'),
            _ => two_units(seconds / 86400, 'd', seconds / 3600 % 24, 'h'),
        }
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration.as_millis().try_into().unwrap_or(i64::MAX))
    }
}

impl FromStr for Span {
    type Err = SpanError;

    fn from_str(text: &str) -> Result<Self, SpanError> {
        let quoted = || super::clip(text, 40).to_owned();
        let duration = humantime::parse_duration(text.trim()).map_err(|_| SpanError::Malformed(quoted()))?;
        // The parser reads `M` as months, but most people who type it mean minutes.
        if text.contains('M') {
            return Err(SpanError::CapitalM(quoted()));
        }
        Ok(duration.into())
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.duration()).fmt(out)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_i64(self.0) }
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            i64::deserialize(deserializer).map(Self::from_millis)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capital_m_is_refused_and_spelt_out_months_are_read() {
        assert!(matches!("30M".parse::<Span>(), Err(SpanError::CapitalM(_))));
        assert_eq!("30m".parse::<Span>().unwrap(), Span::from_mins(30));
        let long = Span::from_days(90);
        assert_eq!(long.to_string().parse::<Span>().unwrap(), long);
    }
}
