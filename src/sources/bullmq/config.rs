//! The `[sources.NAME.bullmq]` table of the config file.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Globs, Secret, Span};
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
    /// Which queues hold envelopes. By default, those whose name starts or ends with `dlq` or `dead-letter`.
    pub queues: Option<Globs>,
    /// For each envelope queue, the queues whose dead jobs it holds. Needed only when its name does not say.
    pub sources: BTreeMap<String, Vec<String>>,
    /// Set it if an envelope holds the whole payload of its job. A replay may then make a new job from the envelope when the original is gone.
    pub payload_complete: bool,
    /// The `attempts` option of a job that is made from an envelope.
    pub replay_attempts: u32,
    /// Where the envelope holds the name of the job.
    pub name: Lookup,
    /// Where it holds the job's payload.
    pub data: Lookup,
    /// Where it holds the error message.
    pub error: Lookup,
    /// Where it holds the stack trace, if at all.
    pub stack: Lookup,
    /// Where it holds the number of attempts.
    pub attempts: Lookup,
    /// Where it holds the time of death, as RFC 3339 or a number.
    pub failed_at: Lookup,
    /// Where it names the job's queue, if at all.
    pub queue: Lookup,
    /// Where it holds the job's id, if at all.
    pub id: Lookup,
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

impl Default for EnvelopeConfig {
    fn default() -> Self {
        let field = |name: &str| Lookup::from(name.to_owned());
        Self {
            queues: None,
            sources: BTreeMap::new(),
            payload_complete: false,
            replay_attempts: 1,
            name: field("originalJobName"),
            data: field("originalData"),
            error: field("errorMessage"),
            stack: field("errorStack"),
            attempts: field("attemptsMade"),
            failed_at: field("failedAt"),
            queue: field("originalQueue"),
            id: field("originalJobId"),
        }
    }
}
