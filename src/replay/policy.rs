//! The `[replay.policies.NAME]` tables of the config. The `recovery` module carries them out.

use serde::Deserialize;

use crate::model::{Globs, Name, Span};

/// The most attempts that a policy may ask for. The pause before one more would be weeks long.
const MAX_ATTEMPTS: u32 = 10;
/// How much longer each pause is than the one before. With a large factor, a few attempts cover a long time.
const BACKOFF_FACTOR: i64 = 4;

/// One `[replay.policies.NAME]` table. It declares that these jobs are safe to run again, and lets dlqd replay their
/// dead letters by itself after an incident.
#[derive(Clone, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReplayPolicy {
    /// The dead letter queues, or the queues that feed them. "*" is every queue.
    pub queue: Globs,
    /// The job types. The default is all of them.
    #[serde(default)]
    pub job_type: Globs,
    /// The sources. The default is all of them. Each must also allow replay.
    #[serde(default)]
    pub source: Globs,
    /// How many replays of one queue may fail after an incident before dlqd gives up and leaves it to a person.
    #[serde(default = "default_attempts")]
    pub attempts: u32,
    /// The pause after the first replay that failed. Each further pause is four times as long.
    #[serde(default = "default_backoff")]
    pub backoff: Span,
}

fn default_attempts() -> u32 {
    3
}

fn default_backoff() -> Span {
    Span::from_mins(1)
}

impl ReplayPolicy {
    /// A policy for every source, with the default attempts.
    pub fn new(queue: Globs, job_type: Globs) -> Self {
        Self { queue, job_type, source: Globs::default(), attempts: default_attempts(), backoff: default_backoff() }
    }

    /// Checks the settings. `replay_sources` are the sources that allow replay. The error starts with the wrong key.
    pub fn validate(&self, replay_sources: &[&Name]) -> Result<(), String> {
        if self.queue.is_empty() {
            return Err("queue is empty: name the queues, or write \"*\" for all of them".into());
        }
        if !(1..=MAX_ATTEMPTS).contains(&self.attempts) {
            return Err(format!("attempts must be from 1 to {MAX_ATTEMPTS}"));
        }
        if !(Span::from_secs(1)..=Span::from_days(1)).contains(&self.backoff) {
            return Err("backoff must be from 1s to 1d".into());
        }
        if !replay_sources.iter().any(|name| self.source.admits(name)) {
            return Err("source matches no source that allows replay: add ?replay=on to a source's URL, \
                        or set replay.allow in its config"
                .into());
        }
        Ok(())
    }

    /// The pause before the next attempt, when this many have failed.
    pub fn pause_after(&self, failed_attempts: u32) -> Span {
        Span::from_millis(self.backoff.millis() * BACKOFF_FACTOR.pow(failed_attempts.clamp(1, MAX_ATTEMPTS) - 1))
    }
}
