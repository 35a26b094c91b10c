//! Moments in time, and the many spellings that dlqd accepts for them.
//!
//! In JSON a time is RFC 3339 text. In binary encodings, such as a checkpoint, it is a number of milliseconds.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use chrono::{DateTime, FixedOffset, NaiveDateTime, SecondsFormat, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Span, clip};

/// The end of the year 9999, the last moment that RFC 3339 can spell.
const MAX_MILLIS: i64 = 253_402_300_799_999;

/// The smallest number that is read as milliseconds since 1970, and not as seconds.
/// As seconds it would be in the year 5138, and as milliseconds it is in 1973, so no real time is near it.
const FIRST_EPOCH_MILLIS: f64 = 1e11;

/// A moment between the years 1970 and 9999, to the millisecond. Arithmetic stops at those limits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, utoipa::ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(i64);

/// Why a text or number is not a time.
#[derive(Debug, thiserror::Error)]
pub enum TimeError {
    #[error("the time {0:?} has no zone: add Z or an offset such as +09:00")]
    NoZone(String),
    #[error("{0:?} is not a time: use RFC 3339 (2027-01-02T15:04:05Z), or epoch seconds or milliseconds")]
    Unreadable(String),
}

impl Time {
    pub const EPOCH: Self = Self(0);
    pub const ALL: std::ops::RangeInclusive<Self> = Self::EPOCH..=Self::MAX;
    pub const MAX: Self = Self(MAX_MILLIS);

    pub fn now() -> Self {
        Self::from_millis(Utc::now().timestamp_millis())
    }

    pub const fn from_millis(millis: i64) -> Self {
        // `clamp` cannot be called in a constant.
        match millis {
            ..0 => Self(0),
            0..MAX_MILLIS => Self(millis),
            MAX_MILLIS.. => Self(MAX_MILLIS),
        }
    }

    /// Reads seconds or milliseconds since 1970. The size of the number tells which.
    pub fn from_epoch(number: f64) -> Result<Self, TimeError> {
        let millis = if number < FIRST_EPOCH_MILLIS { number * 1000.0 } else { number };
        if (0.0..=MAX_MILLIS as f64).contains(&millis) {
            Ok(Self(millis.round() as i64))
        } else {
            Err(TimeError::Unreadable(number.to_string()))
        }
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    /// Rounds down to a multiple of `step`, such as the start of the minute.
    pub fn floor(self, step: Span) -> Self {
        Self(self.0 - self.0 % step.millis().max(1))
    }

    pub fn utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_millis(self.0).unwrap_or_default()
    }
}

impl AddAssign<Span> for Time {
    fn add_assign(&mut self, span: Span) {
        *self = *self + span;
    }
}

impl Add<Span> for Time {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self::from_millis(self.0.saturating_add(span.millis()))
    }
}

impl Sub<Span> for Time {
    type Output = Self;

    fn sub(self, span: Span) -> Self {
        Self::from_millis(self.0.saturating_sub(span.millis()))
    }
}

impl Sub for Time {
    type Output = Span;

    /// The time between two moments. It is zero when `earlier` is in fact the later one.
    fn sub(self, earlier: Self) -> Span {
        Span::from_millis(self.0 - earlier.0)
    }
}

impl FromStr for Time {
    type Err = TimeError;

    fn from_str(text: &str) -> Result<Self, TimeError> {
        let text = text.trim();
        let moment = DateTime::parse_from_rfc3339(text)
            .or_else(|_| text.parse::<DateTime<FixedOffset>>())
            .or_else(|_| DateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S%.f%#z"))
            .or_else(|_| DateTime::parse_from_rfc2822(text));
        if let Ok(moment) = moment {
            return Ok(Self::from_millis(moment.timestamp_millis()));
        }
        if let Ok(number) = text.parse() {
            return Self::from_epoch(number);
        }
        let shown = clip(text, 40).to_owned();
        match text.replacen(' ', "T", 1).parse::<NaiveDateTime>() {
            Ok(_) => Err(TimeError::NoZone(shown)),
            Err(_) => Err(TimeError::Unreadable(shown)),
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.utc().to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

impl fmt::Debug for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_i64(self.0) }
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(TimeVisitor)
        } else {
            i64::deserialize(deserializer).map(Self::from_millis)
        }
    }
}

/// Reads a time from either text or a number.
struct TimeVisitor;

impl de::Visitor<'_> for TimeVisitor {
    type Value = Time;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an RFC 3339 time, or epoch seconds or milliseconds")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Time, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Time, E> {
        Time::from_epoch(number).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Time, E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Time, E> {
        self.visit_f64(number as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_moment_reads_the_same() {
        for text in [
            "2027-01-02T06:00:00Z",
            "2027-01-02T15:00:00.000+09:00",
            "2027-01-02T15:00:00+0900",
            "2027-01-02 06:00:00 UTC",
            "2027-01-02 06:00:00+00",
            "Sat, 02 Jan 2027 06:00:00 GMT",
            " 1798869600 ",
            "1798869600000",
        ] {
            assert_eq!(text.parse::<Time>().unwrap().millis(), 1_798_869_600_000, "{text}");
        }
    }

    #[test]
    fn an_ambiguous_time_is_refused() {
        assert!(matches!("2027-01-02 06:00:00".parse::<Time>(), Err(TimeError::NoZone(_))));
        for text in ["01/02/2027", "NaN", "-5", "1e30"] {
            assert!(matches!(text.parse::<Time>(), Err(TimeError::Unreadable(_))), "{text}");
        }
    }
}
