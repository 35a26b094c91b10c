use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Globs, Secret};
use crate::sources::Lookup;

/// The `bullmq` table of a source.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BullMqConfig {
    /// The queues to watch, as `name` or `prefix:name`. Setting it turns discovery off, so that the Redis user needs no SCAN.
    pub queues: Vec<String>,
    pub envelope: EnvelopeConfig,
    /// The user for the Sentinels, where they ask for one. The URL's credentials are for the master.
    pub sentinel_username: Option<String>,
    pub sentinel_password: Option<Secret>,
}

/// Queues such as `jobs-dlq`, whose waiting jobs each wrap a job that died elsewhere.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "BullMqEnvelopeConfig")]
pub struct EnvelopeConfig {
    /// Which queues hold envelopes. Without it, those whose name starts or ends with `dlq` or `dead-letter`.
    pub queues: Option<Globs>,
    /// For each envelope queue, the queues whose dead jobs it holds, where its name does not say.
    pub sources: BTreeMap<String, Vec<String>>,
    /// The envelope's payload is the whole original, so a new job may be made from it when the original is gone.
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
