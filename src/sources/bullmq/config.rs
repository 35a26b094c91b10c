//! The `[sources.NAME.bullmq]` table of the config file.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Globs, Secret, Span};
use crate::sources::format::Field;
use crate::sources::{Lookup, SourceError};

/// A shorter interval costs more commands, and a longer one can miss events.
/// At 10,000 jobs a second, BullMQ's default event stream holds only the last 250 ms.
const DEFAULT_POLL_INTERVAL: Span = Span::from_millis(100);
/// At this interval, a change that writes no event already takes about seven minutes to show.
const LONGEST_POLL_INTERVAL: Span = Span::from_secs(10);

/// The `bullmq` table of a source.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BullMqConfig {
    /// The queues to watch, as `name` or `prefix:name`. Setting it turns discovery off, so that the Redis user needs no SCAN.
    pub queues: Vec<String>,
    /// How often to ask Redis for new events, from 100ms (the default) to 10s. A longer interval sends fewer commands to an idle Redis, and delays alerts by as much.
    pub poll_interval: Option<Span>,
    pub envelope: EnvelopeConfig,
    /// The user name for the Sentinels, if they ask for one. The credentials in the URL are for the master.
    pub sentinel_username: Option<String>,
    /// The password for the Sentinels.
    pub sentinel_password: Option<Secret>,
}

/// How to read queues such as `jobs-dlq`. Each of their waiting jobs is an envelope: a copy of a job that died in another queue.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "BullMqEnvelopeConfig")]
pub struct EnvelopeConfig {
    /// Which queues hold envelopes. By default, those that are named like a dead letter queue.
    pub queues: Option<Globs>,
    /// For each envelope queue, the queues whose dead jobs it holds. Needed only when its name does not say.
    pub sources: BTreeMap<String, Vec<String>>,
    /// Set it if an envelope holds the whole payload of its job. A replay may then make a new job from the envelope when the original is gone.
    pub payload_complete: bool,
    /// The `attempts` option of a job that is made from an envelope.
    pub replay_attempts: u32,
    /// Where the envelope holds the name of the job. Without this and the next lookups, dlqd finds the fields itself.
    pub name: Option<Lookup>,
    /// Where it holds the job's payload.
    pub data: Option<Lookup>,
    /// Where it holds the error message.
    pub error: Option<Lookup>,
    /// Where it holds the stack trace.
    pub stack: Option<Lookup>,
    /// Where it holds the number of attempts.
    pub attempts: Option<Lookup>,
    /// Where it holds the time of death, as RFC 3339 or a number.
    pub failed_at: Option<Lookup>,
    /// Where it names the job's queue.
    pub queue: Option<Lookup>,
    /// Where it holds the job's id.
    pub id: Option<Lookup>,
}

impl BullMqConfig {
    pub(super) fn validate(&self) -> Result<(), SourceError> {
        let allowed = DEFAULT_POLL_INTERVAL..=LONGEST_POLL_INTERVAL;
        if self.poll_interval.is_some_and(|interval| !allowed.contains(&interval)) {
            return Err(SourceError::Config("bullmq.poll_interval must be from 100ms to 10s".into()));
        }
        Ok(())
    }

    /// The length of `count` poll intervals. Every routine check is timed in these, so one setting slows them all.
    pub(super) fn polls(&self, count: f64) -> Duration {
        self.poll_interval.unwrap_or(DEFAULT_POLL_INTERVAL).duration().mul_f64(count)
    }
}

impl EnvelopeConfig {
    /// The lookups that are set, each with the fact that it finds.
    pub(super) fn lookups(&self) -> impl Iterator<Item = (Field, &Lookup)> {
        let all = [
            (Field::JobType, &self.name),
            (Field::Payload, &self.data),
            (Field::Error, &self.error),
            (Field::Stack, &self.stack),
            (Field::Attempts, &self.attempts),
            (Field::FailedAt, &self.failed_at),
            (Field::Origin, &self.queue),
            (Field::Id, &self.id),
        ];
        all.into_iter().filter_map(|(field, lookup)| Some((field, lookup.as_ref()?)))
    }
}

impl Default for EnvelopeConfig {
    fn default() -> Self {
        Self {
            queues: None,
            sources: BTreeMap::new(),
            payload_complete: false,
            replay_attempts: 1,
            name: None,
            data: None,
            error: None,
            stack: None,
            attempts: None,
            failed_at: None,
            queue: None,
            id: None,
        }
    }
}
