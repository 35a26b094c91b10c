//! Replay and dismissal. A failed job goes back in place; a new job is made only where just an envelope is left.

mod outcome;
mod scripts;
mod survey;
mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::future::try_join_all;
use redis::pipe;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use scripts::{Answer, Sending};

use super::contents::{Place, all_members};
use super::discover::Directory;
use super::job::Job;
use super::letter::Letter;
use super::link::Link;
use super::queue::Queue;
use super::reply::Reply;
use super::server::Server;
use super::stream::StreamId;
use crate::model::{Name, Outcome};
use crate::sources::{Delivery, Feed, Item, Pending, Replayer, Selector, SourceConfig, SourceError, Survey};

const SENT_AT_ONCE: usize = 50;

pub struct Replay {
    config: Arc<SourceConfig>,
    queue: Queue,
    /// The base of the queue that envelopes go to, if not their own.
    target: Option<Name>,
    reader: Link,
    /// With the replay credentials. It runs the scripts and nothing else.
    writer: Link,
    directory: Directory,
    feed: Feed,
    /// For each queue, its job ids by their keyed hashes. A plan is older than its run, so one listing serves.
    ids: HashMap<Name, HashMap<u64, Vec<u8>>>,
}

/// Finds a death in both its forms. Job ids may be personal data, so it holds only hashes of them.
#[derive(Serialize, Deserialize)]
struct Locator {
    origin: Option<Name>,
    original: Option<Spot>,
    envelope: Option<Spot>,
}

#[derive(Serialize, Deserialize)]
struct Spot {
    queue: Name,
    key: u64,
    stamp: i64,
}

/// Names the hash that the script left in Redis, which holds the job's id.
#[derive(Serialize, Deserialize)]
struct Receipt {
    queue: Name,
    key: String,
    event: StreamId,
}

impl Replay {
    pub async fn open(
        config: &Arc<SourceConfig>,
        (reader, directory): (Link, Directory),
        queue: &str,
        target: Option<&str>,
        feed: Feed,
    ) -> Result<Self, SourceError> {
        let queue = directory.queue(queue);
        let target = target.map(|name| directory.queue(name));
        if !queue.holds_envelopes && target.as_ref().is_some_and(|target| *target != queue) {
            return Err(SourceError::Refused(
                "a failed BullMQ job can only go back to its own queue: leave out the target".into(),
            ));
        }
        for queue in std::iter::once(&queue).chain(&target) {
            if !directory.exists(queue).await? {
                return Err(SourceError::Refused(format!("there is no BullMQ queue {}", queue.label)));
            }
        }
        let writer = Link::open(&Server::new(&config.replay_endpoint()?, &config.bullmq)?).await?;
        let target = target.map(|target| target.base);
        Ok(Self { config: config.clone(), queue, target, reader, writer, directory, feed, ids: HashMap::default() })
    }

    fn key_of(&self, id: &[u8]) -> u64 {
        self.feed.identity(("locator", id)).0
    }

    /// Reads the locators, and lists the queues that they name.
    async fn locate(&mut self, items: &[Item]) -> Result<Vec<Locator>, SourceError> {
        let unreadable =
            |_| SourceError::Refused("the plan was made for another kind of broker: make a new one".into());
        let locators = items.iter().map(|item| serde_json::from_str(&item.locator).map_err(unreadable));
        let locators: Vec<Locator> = locators.collect::<Result<_, _>>()?;
        for base in locators.iter().flat_map(Locator::spots).map(|spot| spot.queue.clone()).collect::<BTreeSet<_>>() {
            if !self.ids.contains_key(&base) {
                let queue = self.directory.queue(&base);
                if queue.holds_envelopes {
                    scripts::check_remove(&self.writer, &queue).await?;
                }
                let members = all_members(&self.reader, &queue).await?.into_iter();
                let ids = members.map(|member| (self.key_of(&member.id), member.id)).collect();
                self.ids.insert(base, ids);
            }
        }
        Ok(locators)
    }

    fn id_at(&self, spot: &Spot) -> Option<&Vec<u8>> {
        self.ids.get(&spot.queue)?.get(&spot.key)
    }

    /// A crash between the two steps leaves the envelope, and the receipt then stops the job from being sent again.
    async fn send_one(&self, item: &Item, locator: &Locator) -> Result<Delivery, SourceError> {
        let (Some(origin), Some(spot)) = (&locator.origin, locator.spots().next()) else {
            return Ok(delivery(&Answer::Gone, String::new));
        };
        let held_in = self.directory.queue(&spot.queue);
        let target = self.directory.queue(origin);
        let fields = if held_in.holds_envelopes { &["timestamp", "data"] } else { &["finishedOn", "opts"] };
        let job = Job::fetch(&self.reader, &held_in, Vec::from_iter(self.id_at(spot).cloned()), fields).await?.pop();
        let job = job.filter(|job| Letter::stamp(&held_in, job) == Some(spot.stamp));
        let wrapped = job.as_ref().and_then(|envelope| self.unwrap(envelope));
        let sending = match (&job, &wrapped) {
            (_, Some((name, data))) => {
                let options = json!({"attempts": self.config.bullmq.envelope.replay_attempts}).to_string();
                Sending::Add { name, data, options: marked(options.as_bytes(), item, 1) }
            }
            (Some(job), None) if !held_in.holds_envelopes => Sending::Retry {
                id: &job.id,
                stamp: spot.stamp,
                lifo: job.options()["lifo"] == true,
                options: marked(job.get("opts").bytes().unwrap_or_default(), item, replays_of(job).saturating_add(1)),
            },
            _ => Sending::Absent,
        };
        let key = format!("dlqd:{:x}", self.feed.identity(("receipt", spot)).0);
        let answer = scripts::send(&self.writer, &target, &key, &item.replay_id, sending).await?;
        if let (Answer::Done(_) | Answer::Replayed, Some(envelope)) = (&answer, &locator.envelope) {
            self.remove(envelope).await?;
        }
        let event = if let Answer::Done(event) = answer { event } else { StreamId::default() };
        Ok(delivery(&answer, || json!(Receipt { queue: target.base, key, event }).to_string()))
    }

    async fn dismiss_one(&self, item: &Item, locator: &Locator) -> Result<Delivery, SourceError> {
        let mut outcome = if item.resent { Answer::Done(StreamId::default()) } else { Answer::Gone };
        for spot in locator.spots() {
            match self.remove(spot).await? {
                Answer::Gone => {}
                Answer::Child => return Ok(delivery(&Answer::Child, String::new)),
                answer => outcome = answer,
            }
        }
        Ok(delivery(&outcome, String::new))
    }

    async fn remove(&self, spot: &Spot) -> Result<Answer, SourceError> {
        let Some(id) = self.id_at(spot) else { return Ok(Answer::Gone) };
        scripts::remove(&self.writer, &self.directory.queue(&spot.queue), id, spot.stamp).await
    }
}

#[async_trait]
impl Replayer for Replay {
    async fn survey(&mut self, selector: &mut dyn Selector) -> Result<Survey, SourceError> {
        self.list(selector).await
    }

    async fn send(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let locators = self.locate(items).await?;
        let mut deliveries = Vec::new();
        // Requests on one connection keep their order, and so do the jobs.
        for (items, locators) in items.chunks(SENT_AT_ONCE).zip(locators.chunks(SENT_AT_ONCE)) {
            let sends: Vec<_> =
                items.iter().zip(locators).map(|(item, locator)| self.send_one(item, locator)).collect();
            deliveries.extend(try_join_all(sends).await?);
        }
        Ok(deliveries)
    }

    async fn infer(&mut self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        self.judge(pending).await
    }

    async fn waiting(&mut self, target: &str) -> Result<Option<u64>, SourceError> {
        let queue = self.directory.queue(target);
        let mut sizes = pipe();
        for place in [Place::List("wait"), Place::List("paused"), Place::Set("prioritized")] {
            sizes.add_command(place.size(&queue));
        }
        Ok(Some(self.reader.run(&queue, &mut sizes).await?.iter().filter_map(Reply::count).sum()))
    }

    async fn dismiss(&mut self, items: &[Item]) -> Result<Vec<Delivery>, SourceError> {
        let mut deliveries = Vec::new();
        for (item, locator) in items.iter().zip(self.locate(items).await?) {
            deliveries.push(self.dismiss_one(item, &locator).await?);
        }
        Ok(deliveries)
    }
}

impl Locator {
    fn encode(&self) -> String {
        json!(self).to_string()
    }

    /// The original first.
    fn spots(&self) -> impl Iterator<Item = &Spot> {
        self.original.iter().chain(&self.envelope)
    }
}

fn delivery(answer: &Answer, receipt: impl FnOnce() -> String) -> Delivery {
    let reason = match answer {
        Answer::Done(_) => return Delivery::Done { receipt: receipt() },
        Answer::Gone => "it has been retried or removed since the plan was made",
        Answer::Replayed => "another run has replayed it",
        Answer::Child => "its flow's parent still exists: remove the flow with BullMQ",
    };
    Delivery::Skipped { reason: reason.into() }
}

fn replays_of(job: &Job) -> u32 {
    job.options()["dlqd"]["replays"].as_u64().map_or(0, |replays| replays.try_into().unwrap_or(u32::MAX))
}

/// Adds `dlqd` to a job's options, where its handler can read it, and leaves each other value's text as it was.
fn marked(options: &[u8], item: &Item, replays: u32) -> String {
    let mut options: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(options).unwrap_or_default();
    let mark = to_raw_value(&json!({"replayId": item.replay_id, "replays": replays}));
    options.extend(mark.ok().map(|mark| ("dlqd".to_owned(), mark)));
    serde_json::to_string(&options).unwrap_or_default()
}
