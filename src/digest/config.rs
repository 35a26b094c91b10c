//! The `[digest]` table of the config: who gets the digest, and at what time of day.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::alerts::{ReceiverConfig, ReceiverKind};
use crate::model::{Name, Span, Time};

const DAY: Span = Span::from_days(1);

/// The `[digest]` table. The digest is off until it names a receiver.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DigestConfig {
    /// The Slack and webhook receivers that get the digest. Each gets the part that passes its own filters.
    pub receivers: Vec<Name>,
    /// The time of day at which it is sent, such as "08:30" in UTC or "08:30+09:00". The default is "09:00".
    #[schemars(with = "String", default = "default_time")]
    pub at: TimeOfDay,
}

/// A time of day, held as the time since midnight in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct TimeOfDay(Span);

fn default_time() -> String {
    "09:00".into()
}

impl DigestConfig {
    pub fn validate(&self, receivers: &BTreeMap<Name, ReceiverConfig>) -> Result<(), String> {
        for name in &self.receivers {
            match receivers.get(name).map(|receiver| receiver.kind) {
                Some(ReceiverKind::Slack | ReceiverKind::Webhook) => {}
                Some(_) => return Err(format!("digest.receivers: {name:?} must have the type slack or webhook")),
                None => return Err(format!("digest.receivers: there is no receiver named {name:?}")),
            }
        }
        Ok(())
    }

    /// Whether the time of day has passed since `previous`. Several days that were missed give one digest.
    pub fn is_due(&self, previous: Time, now: Time) -> bool {
        let today = now.floor(DAY) + self.at.0;
        let latest = if today <= now { today } else { today - DAY };
        latest > previous
    }
}

impl Default for TimeOfDay {
    fn default() -> Self {
        default_time().try_into().expect("the default is a time of day")
    }
}

impl TryFrom<String> for TimeOfDay {
    type Error = &'static str;

    /// Reads hours and minutes, with optional seconds and an optional offset from UTC.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (clock, offset) = match text.find(['+', '-', 'Z']) {
            Some(index) => text.split_at(index),
            None => (text.as_str(), "Z"),
        };
        let seconds = if clock.matches(':').count() == 1 { ":00" } else { "" };
        let moment: Time = format!("2000-01-01T{clock}{seconds}{offset}")
            .parse()
            .map_err(|_| "expected a time of day such as 08:30, or 08:30+09:00 with an offset from UTC")?;
        Ok(Self(moment - moment.floor(DAY)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(at: &str) -> Result<DigestConfig, &'static str> {
        Ok(DigestConfig { receivers: Vec::new(), at: at.to_owned().try_into()? })
    }

    #[test]
    fn a_digest_is_due_once_its_local_time_has_passed() {
        let time = |text: &str| format!("2027-01-{text}:00Z").parse::<Time>().unwrap();
        let cases = [
            ("08:30", "04T08:30", "05T08:29", false),
            ("08:30", "04T08:30", "05T08:30", true),
            ("08:30", "05T08:30", "05T23:59", false),
            ("08:30", "01T08:30", "05T01:00", true),
            ("08:30+09:00", "04T12:00", "04T23:29", false),
            ("08:30+09:00", "04T12:00", "04T23:30", true),
            ("20:00-05:00", "04T12:00", "05T00:59", false),
            ("20:00-05:00", "04T12:00", "05T01:00", true),
        ];
        for (at, previous, now, is_due) in cases {
            assert_eq!(config(at).unwrap().is_due(time(previous), time(now)), is_due, "{at} {previous} {now}");
        }
    }

    #[test]
    fn only_a_time_of_day_is_accepted() {
        for text in ["", "9", "25:00", "9am", "08:30 Asia/Tokyo", "08:30+"] {
            assert!(config(text).is_err(), "{text}");
        }
    }
}
