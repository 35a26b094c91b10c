//! Replays and dismisses BullMQ's dead letters.
//!
//! A failed job goes back to its own queue, with its id. If only an envelope is left of it, a new job is made from that.
//!
//! - `survey` lists the dead letters for a plan. `matcher` pairs each failed job with its envelope.
//! - `sought` finds single dead letters without listing the others.
//! - `locator` finds a planned job again, and `scripts` moves it.
//! - `outcome` works out how a replay ended, when the watcher cannot.

mod locator;
mod matcher;
mod outcome;
mod scripts;
mod sought;
mod survey;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use redis::pipe;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use locator::{DeathLocator, JobFinder, JobRef};
use scripts::{JobToSend, ScriptResult};
pub use sought::read_payload;

use super::dead_job::is_failed_parent;
use super::discover::Discovery;
use super::envelope::JobFromEnvelope;
use super::job::{FieldNames, JobHash};
use super::listing::{PAUSED, PRIORITIZED, WAIT};
use super::queue::BullQueue;
use super::stream::StreamId;
use super::watch::QueueCursor;
use crate::model::{Name, Outcome};
use crate::sources::redis::{Connections, RedisServer, ReplyExt, concurrently};
use crate::sources::{Delivery, Feed, Item, Pending, Replayer, Selector, SourceConfig, SourceError, Survey};

/// How many jobs are sent or dismissed in one round trip. Each holds its options or its envelope in memory meanwhile.
const JOBS_AT_ONCE: usize = 200;

/// One dead letter queue, opened for replay.
pub struct BullMqReplayer {
    config: Arc<SourceConfig>,
    queue: BullQueue,
    /// The base of the queue that envelopes are sent to, when the user has chosen one.
    target: Option<Name>,
    /// Connections with the credentials for watching.
    reader: Connections,
    /// Connections with the credentials for replay. They run the scripts and nothing else.
    writer: Connections,
    discovery: Discovery,
    feed: Feed,
    finder: JobFinder,
}

/// What dlqd stores about a job that it has sent. The job's id is not here, but in the Redis hash that this names.
#[derive(Serialize, Deserialize)]
struct JobReceipt {
    /// The base of the queue that the job went to.
    queue: Name,
    /// The end of the name of the hash that the script left in that queue.
    key: String,
    /// The event that announced the replay.
    event: StreamId,
}

impl BullMqReplayer {
    pub async fn open(
        config: &Arc<SourceConfig>,
        reader: Connections,
        discovery: Discovery,
        queue: &str,
        target: Option<&str>,
        feed: Feed,
    ) -> Result<Self, SourceError> {
        let queue = queue_as_watched(&discovery, queue, &feed).await?;
        let target = target.map(|name| discovery.queue(name));
        if !queue.holds_envelopes && target.as_ref().is_some_and(|target| target.base != queue.base) {
            return Err(SourceError::Refused(
                "a failed BullMQ job can only go back to its own queue: leave out the target".into(),
            ));
        }
        for queue in std::iter::once(&queue).chain(&target) {
            if !discovery.exists(queue).await? {
                return Err(SourceError::Refused(format!("there is no BullMQ queue {}", queue.label)));
            }
        }
        let writer = Connections::open(&RedisServer::new(&config.replay_endpoint()?, config)?).await?;
        let target = target.map(|target| target.base);
        Ok(Self {
            config: config.clone(),
            queue,
            target,
            reader,
            writer,
            discovery,
            feed,
            finder: JobFinder::default(),
        })
    }

    /// Reads the items' locators, and finds the ids of their jobs.
    async fn locate(&mut self, items: &[Item]) -> Result<Vec<DeathLocator>, SourceError> {
        let locators = items.iter().map(|item| DeathLocator::decode(&item.locator)).collect::<Result<Vec<_>, _>>()?;
        for envelope in locators.iter().filter_map(|locator| locator.envelope.as_ref()) {
            self.discovery.set_holds_envelopes(&envelope.queue, true);
        }
        let mut by_queue: BTreeMap<&Name, Vec<&JobRef>> = BTreeMap::new();
        for job in locators.iter().flat_map(DeathLocator::jobs) {
            by_queue.entry(&job.queue).or_default().push(job);
        }
        for (base, jobs) in by_queue {
            let queue = self.discovery.queue(base);
            // An envelope is removed after its job is sent, which is too late to learn that a permission is missing.
            if queue.holds_envelopes && !self.finder.has_searched(&queue) {
                scripts::check_remove(&self.writer, &queue).await?;
            }
            self.finder.search(&self.reader, &self.feed, &queue, &jobs).await?;
        }
        Ok(locators)
    }

    /// Sends a job, and then removes its envelope.
    ///
    /// A crash between the two steps leaves the envelope. The receipt then stops the job from being sent twice.
    async fn send_one(&self, item: &Item, locator: &DeathLocator) -> Result<Delivery, SourceError> {
        let (Some(origin), Some(job)) = (&locator.origin, locator.jobs().next()) else {
            return Ok(ScriptResult::Gone.into_delivery(String::new()));
        };
        let stored_in = self.discovery.queue(&job.queue);
        let target = self.discovery.queue(origin);
        let fields: FieldNames = if stored_in.holds_envelopes {
            &["timestamp", "name", "data"]
        } else {
            &["finishedOn", "opts", "failedReason"]
        };
        let ids = Vec::from_iter(self.finder.id_of(job).cloned());
        let hashes = JobHash::fetch(&self.reader, &stored_in, ids, fields).await?;
        let hash = hashes.iter().find(|hash| hash.stamp(&stored_in) == Some(job.stamp));
        let to_send = match hash {
            Some(envelope) if stored_in.holds_envelopes => self.new_job_from(&stored_in, envelope, item, locator),
            Some(failed) => JobToSend::Failed {
                id: &failed.id,
                stamp: job.stamp,
                lifo: failed.options()["lifo"] == true,
                needs_children: failed.get("failedReason").text().is_some_and(is_failed_parent),
                options: with_replay_mark(failed.bytes("opts"), item, replay_count(failed).saturating_add(1)),
            },
            None => JobToSend::Missing,
        };
        let is_unlike_plan = hash.is_some() && matches!(to_send, JobToSend::Missing);
        let receipt_key = format!("dlqd:{:x}", self.feed.identity(("receipt", job)).0);
        let result = scripts::send(&self.writer, &target, &receipt_key, &item.replay_id, to_send).await?;
        if is_unlike_plan && result == ScriptResult::Gone {
            return Ok(Delivery::Left { reason: "it would not be sent as the plan shows: make a new plan".into() });
        }
        if let (ScriptResult::Done(_) | ScriptResult::SentByAnotherRun, Some(envelope)) = (result, &locator.envelope) {
            self.remove(envelope).await?;
        }
        let event = if let ScriptResult::Done(event) = result { event } else { StreamId::default() };
        Ok(result.into_delivery(json!(JobReceipt { queue: target.base, key: receipt_key, event }).to_string()))
    }

    /// The job to add for an envelope. It is `Missing` if a change of the config has made it differ from the plan.
    fn new_job_from(
        &self,
        queue: &BullQueue,
        envelope: &JobHash,
        item: &Item,
        locator: &DeathLocator,
    ) -> JobToSend<'static> {
        match job_in_envelope(queue, envelope) {
            Ok(job) if locator.new_job_hash.is_none_or(|planned| planned == self.hash_of(&job)) => {
                let options = json!({"attempts": self.config.bullmq.envelope.replay_attempts}).to_string();
                JobToSend::New {
                    name: job.name,
                    data: job.data,
                    options: with_replay_mark(options.as_bytes(), item, 1),
                }
            }
            _ => JobToSend::Missing,
        }
    }

    /// A keyed hash of a new job, which a plan can store.
    fn hash_of(&self, job: &JobFromEnvelope) -> u64 {
        self.feed.identity(("new job", &job.name, &job.data)).0
    }

    /// Deletes a failed job, and then its envelope.
    async fn dismiss_one(&self, item: &Item, locator: &DeathLocator) -> Result<Delivery, SourceError> {
        let mut overall = ScriptResult::Gone;
        for job in locator.jobs() {
            match self.remove(job).await? {
                ScriptResult::Gone => {}
                ScriptResult::HasParent => return Ok(ScriptResult::HasParent.into_delivery(String::new())),
                result => overall = result,
            }
        }
        // A dismissal leaves no receipt, so nothing shows whether the earlier call or someone else removed the job.
        if item.resent && overall == ScriptResult::Gone {
            return Ok(Delivery::Unconfirmed);
        }
        Ok(overall.into_delivery(String::new()))
    }

    async fn remove(&self, job: &JobRef) -> Result<ScriptResult, SourceError> {
        let Some(id) = self.finder.id_of(job) else { return Ok(ScriptResult::Gone) };
        scripts::remove(&self.writer, &self.discovery.queue(&job.queue), id, job.stamp).await
    }
}

#[async_trait]
impl Replayer for BullMqReplayer {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        self.list_candidates(selector).await
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let locators = self.locate(items).await?;
        // Requests on one connection keep their order, so the jobs do too.
        let sends: Vec<_> = items.iter().zip(&locators).map(|(item, locator)| self.send_one(item, locator)).collect();
        concurrently(JOBS_AT_ONCE, sends).await
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        self.find_outcomes(pending).await
    }

    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError> {
        let queue = self.discovery.queue(target);
        let mut sizes = pipe();
        for collection in [WAIT, PAUSED, PRIORITIZED] {
            sizes.add_command(collection.size(&queue));
        }
        Ok(Some(self.reader.run(&queue, &mut sizes).await?.iter().filter_map(ReplyExt::count).sum()))
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let locators = self.locate(items).await?;
        let dismissals: Vec<_> =
            items.iter().zip(&locators).map(|(item, locator)| self.dismiss_one(item, locator)).collect();
        concurrently(JOBS_AT_ONCE, dismissals).await
    }
}

/// The queue with this label, as the watcher understands it.
pub async fn queue_as_watched(discovery: &Discovery, label: &str, feed: &Feed) -> Result<BullQueue, SourceError> {
    let mut queue = discovery.queue(label);
    // For a doubtful name, the watcher has decided what the queue holds.
    if queue.has_doubtful_name
        && let Some(text) = feed.saved().await?.get(&QueueCursor::key(&queue.base))
        && let Some(cursor) = QueueCursor::read(text)?
    {
        discovery.set_holds_envelopes(&queue.base, cursor.has_shown_envelopes);
        queue = discovery.queue(&queue.base);
    }
    Ok(queue)
}

/// The job that a replay would add for this envelope, or why there is none.
fn job_in_envelope(queue: &BullQueue, envelope: &JobHash) -> Result<JobFromEnvelope, &'static str> {
    queue.format.read_envelope(envelope.get("name").text(), envelope.bytes("data")).to_job()
}

/// How often dlqd has replayed this job, according to the mark in its options.
fn replay_count(job: &JobHash) -> u32 {
    job.options()["dlqd"]["replays"].as_u64().map_or(0, |replays| replays.try_into().unwrap_or(u32::MAX))
}

/// Adds `dlqd` to a job's options, where its handler can read it. Every other value keeps its exact text.
fn with_replay_mark(options: &[u8], item: &Item, replays: u32) -> String {
    let mut options: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(options).unwrap_or_default();
    if let Ok(mark) = to_raw_value(&json!({"replayId": item.replay_id, "replays": replays})) {
        options.insert("dlqd".into(), mark);
    }
    serde_json::to_string(&options).unwrap_or_default()
}
