//! Finds the queues in Redis.
//!
//! BullMQ keeps no list of its queues, so dlqd walks through all the keys with `SCAN` and looks for a queue's `meta`
//! and `events` keys. When the config lists the queues, only those are checked.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use foldhash::HashSet;
use redis::{Value, cmd, pipe};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, sleep_until};

use super::job::JobHash;
use super::listing::{Collection, ids_in};
use super::queue::BullQueue;
use super::stream::{JobEvent, StreamEntry, StreamId, StreamInfo};
use crate::model::Name;
use crate::sources::redis::{Connections, KeyWalk, Master, ReplyExt, command, concurrently, explain, refused_command};
use crate::sources::{SourceConfig, SourceError};

/// It matches both `:meta` and `:events`, since a queue can have either key without the other.
const KEY_PATTERN: &str = "*:[me][ev][te][an]*";
/// How many possible queues are checked in one round trip. Each check holds two events in memory.
const CHECKS_AT_ONCE: usize = 1000;
/// How many events of a queue with a doubtful name are searched for a worker. More would find one behind a longer line.
const EVENTS_TO_INSPECT: usize = 200;
/// How many such queues are inspected in one round trip. Each holds those events and one payload in memory.
const INSPECTIONS_AT_ONCE: usize = 50;
/// Bounds the memory for keys that dlqd may not read. Any further ones are tried again on each walk.
const MAX_UNREADABLE: usize = 1000;

// These are counted in poll intervals, which are 100 ms by default. Lower values find a new queue sooner, and cost
// Redis more.
/// The pause between two steps of a walk. By default the walk then takes 2% of Redis's time.
const STEP_PAUSE: f64 = 0.5;
/// The pause when workers' names also reveal new queues. By default the walk then takes 0.5% of Redis's time.
const RELAXED_STEP_PAUSE: f64 = 2.0;
/// The shortest time from the start of one walk to the start of the next.
const WALK_INTERVAL: f64 = 5.0;
/// When a walk takes longer than this, dlqd also reads the workers' names, about this often.
const SLOW_WALK: f64 = 10.0;

/// What `Discovery::keep_looking` reports.
pub enum Discovered {
    Queues(Vec<BullQueue>),
    /// Every queue that existed at the start has been reported.
    FirstWalkDone,
}

type QueueBases = Mutex<HashSet<Name>>;

/// The queues that a running watcher has found. They spare the daemon's audits and replays a walk of their own.
#[derive(Clone, Default)]
pub struct WatchedQueues(Arc<Mutex<Weak<QueueBases>>>);

pub struct Discovery {
    redis: Connections,
    config: Arc<SourceConfig>,
    /// The queues that need not be reported again.
    reported: Arc<QueueBases>,
    watched_queues: WatchedQueues,
    /// The queues for which `counted_among` has already said yes.
    counted: QueueBases,
    /// The queues with a doubtful name that have turned out to hold envelopes.
    with_envelopes: QueueBases,
    /// The labels of possible queues whose keys the Redis user may not read.
    unreadable: Mutex<HashSet<Name>>,
}

impl Discovery {
    pub fn new(redis: Connections, config: Arc<SourceConfig>, watched_queues: WatchedQueues) -> Self {
        Self {
            redis,
            config,
            reported: Arc::default(),
            watched_queues,
            counted: Mutex::default(),
            with_envelopes: Mutex::default(),
            unreadable: Mutex::default(),
        }
    }

    /// Describes the queue with this label or base, without asking Redis.
    pub fn queue(&self, name: &str) -> BullQueue {
        BullQueue::named(name, &self.config, |base| self.with_envelopes.lock().unwrap().contains(base))
    }

    /// Notes whether a queue with a doubtful name holds envelopes. `queue` describes it that way from now on.
    pub fn set_holds_envelopes(&self, base: &Name, holds_envelopes: bool) {
        let mut with_envelopes = self.with_envelopes.lock().unwrap();
        if holds_envelopes {
            with_envelopes.insert(base.clone());
            self.counted.lock().unwrap().remove(base);
        } else {
            with_envelopes.remove(base);
        }
    }

    /// Looks into each queue with a doubtful name, and describes it as an envelope queue if it is one.
    pub async fn resolve_doubts(&self, mut queues: Vec<BullQueue>) -> Result<Vec<BullQueue>, SourceError> {
        let doubtful: Vec<_> = queues.iter_mut().filter(|it| it.has_doubtful_name && !it.holds_envelopes).collect();
        let checks: Vec<_> = doubtful.iter().map(|queue| looks_like_envelope_queue(&self.redis, queue)).collect();
        let answers = concurrently(INSPECTIONS_AT_ONCE, checks).await?;
        for (queue, holds_envelopes) in doubtful.into_iter().zip(answers) {
            if holds_envelopes {
                self.set_holds_envelopes(&queue.base, true);
                *queue = self.queue(&queue.base);
            }
        }
        Ok(queues)
    }

    /// Whether the config lets dlqd watch this queue.
    pub fn is_selected(&self, queue: &BullQueue) -> bool {
        let listed = &self.config.bullmq.queues;
        self.config.watches(&queue.label)
            && (listed.is_empty() || listed.iter().any(|name| queue.label == &**name || queue.base == &**name))
    }

    /// Every selected queue, in order of label. Without a running watcher, it takes one walk at full speed.
    pub async fn all(&self) -> Result<Vec<BullQueue>, SourceError> {
        let watched = self.watched_queues.0.lock().unwrap().upgrade();
        let mut queues = Vec::new();
        if let Some(bases) = watched {
            queues.extend(bases.lock().unwrap().iter().map(|base| self.queue(base)));
            queues = self.resolve_doubts(queues).await?;
        } else {
            let mut walk = KeyWalk::default();
            while !walk.is_done {
                let mut candidates = Vec::new();
                while !walk.is_done && candidates.len() < 2 * CHECKS_AT_ONCE {
                    candidates.extend(self.next_candidates(&mut walk, true).await?);
                }
                queues.extend(self.confirm(candidates).await?);
            }
        }
        if queues.is_empty() && !self.unreadable.lock().unwrap().is_empty() {
            return Err(SourceError::Denied("the Redis user has no access to the keys of any queue".into()));
        }
        queues.sort_by(|a, b| a.label.cmp(&b.label));
        Ok(queues)
    }

    /// Walks through the keys again and again, and reports each queue once. It returns only with an error.
    pub async fn keep_looking(&self, reports: UnboundedSender<Discovered>) -> Result<(), SourceError> {
        let polls = |count| self.config.bullmq.polls(count);
        let mut is_first_walk = true;
        let mut last_walk_time = Duration::ZERO;
        let mut may_list_clients = true;
        let mut next_client_listing = Instant::now();
        loop {
            let started = Instant::now();
            let mut walk = KeyWalk::default();
            while !walk.is_done {
                let mut candidates = self.next_candidates(&mut walk, is_first_walk).await?;
                let is_slow = started.elapsed() > polls(SLOW_WALK);
                let uses_workers = may_list_clients && (is_slow || last_walk_time > polls(SLOW_WALK));
                if uses_workers && Instant::now() >= next_client_listing {
                    let asked = Instant::now();
                    match self.queues_of_workers().await {
                        Some(bases) => candidates.extend(bases),
                        None => may_list_clients = false,
                    }
                    // With many clients the list is slow to make, so it is then asked for less often.
                    let round_trips = self.redis.masters().iter().map(Master::round_trip).sum();
                    let work = asked.elapsed().saturating_sub(round_trips);
                    next_client_listing = asked + (work * 50).clamp(polls(SLOW_WALK), polls(3.0 * SLOW_WALK));
                }
                let queues = self.confirm(candidates).await?;
                if !queues.is_empty() {
                    _ = reports.send(Discovered::Queues(queues));
                }
                if !is_first_walk && !walk.is_done {
                    sleep(polls(if uses_workers && is_slow { RELAXED_STEP_PAUSE } else { STEP_PAUSE })).await;
                }
            }
            last_walk_time = started.elapsed();
            if is_first_walk {
                is_first_walk = false;
                *self.watched_queues.0.lock().unwrap() = Arc::downgrade(&self.reported);
                _ = reports.send(Discovered::FirstWalkDone);
            }
            sleep_until(started + polls(WALK_INTERVAL)).await;
        }
    }

    /// Marks a queue as reported. Returns false if it already was.
    pub fn mark_reported(&self, queue: &BullQueue) -> bool {
        self.reported.lock().unwrap().insert(queue.base.clone())
    }

    /// Lets a queue that is gone be reported again when it comes back.
    pub fn forget(&self, queue: &BullQueue) {
        self.reported.lock().unwrap().remove(&queue.base);
    }

    /// Picks the queues whose deaths dlqd counts directly. An envelope from such a queue is only a copy.
    pub async fn counted_among(&self, mut bases: BTreeSet<Name>) -> Result<BTreeSet<Name>, SourceError> {
        let is_counted = |base: &Name| self.counted.lock().unwrap().contains(base);
        let mut unchecked: Vec<_> =
            bases.iter().filter(|base| !is_counted(base)).map(|base| self.queue(base)).collect();
        unchecked.retain(|queue| !queue.holds_envelopes && self.is_selected(queue));
        let existing = self.existing(unchecked).await?;
        self.counted.lock().unwrap().extend(existing.into_iter().map(|queue| queue.base));
        bases.retain(is_counted);
        Ok(bases)
    }

    /// Picks the queues that exist.
    pub async fn existing(&self, queues: Vec<BullQueue>) -> Result<Vec<BullQueue>, SourceError> {
        let checks: Vec<_> = queues.iter().map(|queue| self.exists(queue)).collect();
        let answers = concurrently(CHECKS_AT_ONCE, checks).await?;
        Ok(queues.into_iter().zip(answers).filter_map(|(queue, exists)| exists.then_some(queue)).collect())
    }

    /// Whether BullMQ has created this queue. Other keys can have names like a queue's, so the content decides.
    pub async fn exists(&self, queue: &BullQueue) -> Result<bool, SourceError> {
        // On a cluster, a queue without a hash tag leaves a `meta` key behind, but can never hold a job.
        let slot = self.redis.slot(&queue.base);
        let is_in_one_slot = ["events", "meta"].iter().all(|suffix| self.redis.slot(&queue.key(suffix)) == slot);
        if !is_in_one_slot || self.unreadable.lock().unwrap().contains(&queue.label) {
            return Ok(false);
        }
        let mut commands = pipe();
        commands.add_command(command("HMGET", queue.key("meta"), "opts.maxLenEvents"));
        commands.add_command(StreamInfo::command(queue));
        match self.redis.master(queue).run(&mut commands).await {
            Ok(replies) => {
                let has_meta = *replies[0].item(0) != Value::Nil;
                let is_job_event = |end| {
                    let fields = replies[1].field(end).item(1);
                    fields.item(0).text() == Some("event") && fields.item(2).text() == Some("jobId")
                };
                Ok(has_meta || is_job_event("first-entry") || is_job_event("last-entry"))
            }
            Err(error) if error.code() == Some("NOPERM") && refused_command(&error).is_none() => {
                self.note_unreadable(queue);
                Ok(false)
            }
            Err(error) => Err(explain(&error, "looking for queues")),
        }
    }

    fn note_unreadable(&self, queue: &BullQueue) {
        let mut unreadable = self.unreadable.lock().unwrap();
        // The name is not logged. A key that cannot be read may be anything, and may hold a user's id.
        if unreadable.is_empty() {
            tracing::warn!("the Redis user has no access to some keys that may be queues; they are not watched");
        }
        if unreadable.len() < MAX_UNREADABLE {
            unreadable.insert(queue.label.clone());
        }
    }

    /// Takes one step of a walk, and returns the names that may be queues.
    /// `is_urgent` allows larger steps over a slow link.
    async fn next_candidates(&self, walk: &mut KeyWalk, is_urgent: bool) -> Result<Vec<String>, SourceError> {
        if !self.config.bullmq.queues.is_empty() {
            walk.is_done = true;
            return Ok(self.config.bullmq.queues.clone());
        }
        let keys = walk.step(&self.redis, KEY_PATTERN, is_urgent).await?;
        let bases = keys.iter().filter_map(|key| key.strip_suffix(":meta").or_else(|| key.strip_suffix(":events")));
        Ok(bases.filter(|base| base.contains(':')).map(String::from).collect())
    }

    /// The bases of the queues that have a worker. Returns `None` if Redis does not list its clients.
    async fn queues_of_workers(&self) -> Option<Vec<String>> {
        // A worker names its connection `prefix:BASE64_QUEUE_NAME`, and may add `:w:WORKER_NAME`.
        let base_in = |connection_name: &str| {
            let (prefix, encoded) = connection_name.split(":w:").next()?.rsplit_once(':')?;
            Some(format!("{prefix}:{}", String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?))
        };
        let mut bases = Vec::new();
        for master in self.redis.masters() {
            let mut list_clients = cmd("CLIENT");
            list_clients.arg("LIST");
            let clients = master.call(list_clients).await.ok()?;
            let words = clients.text().unwrap_or_default().split(' ');
            bases.extend(words.filter_map(|word| base_in(word.strip_prefix("name=")?)));
        }
        Some(bases)
    }

    /// Picks the candidates that are selected, real and new, and marks them as reported.
    async fn confirm(&self, mut candidates: Vec<String>) -> Result<Vec<BullQueue>, SourceError> {
        let is_new = |base: &str| !self.reported.lock().unwrap().contains(base);
        candidates.retain(|name| is_new(name));
        candidates.sort_unstable();
        candidates.dedup();
        let mut queues: Vec<_> = candidates.iter().map(|name| self.queue(name)).collect();
        // A name from the config may be a label, so the base is checked as well.
        queues.retain(|queue| self.is_selected(queue) && is_new(&queue.base));
        let mut queues = self.existing(queues).await?;
        queues.retain(|queue| self.mark_reported(queue));
        self.resolve_doubts(queues).await
    }
}

/// Whether the queue shows no sign of a worker, and its newest waiting job is clearly an envelope.
async fn looks_like_envelope_queue(redis: &Connections, queue: &BullQueue) -> Result<bool, SourceError> {
    let mut commands = pipe();
    commands.add_command(command("LRANGE", queue.key("wait"), (0, 1)));
    commands.add_command(StreamEntry::command(queue, StreamId::default(), StreamId::MAX, EVENTS_TO_INSPECT));
    for worked_on in [Collection::List("active"), Collection::SortedSet("completed"), Collection::SortedSet("failed")] {
        commands.add_command(worked_on.size(queue));
    }
    let replies = redis.run(queue, &mut commands).await?;
    let has_worker = StreamEntry::parse_all(&replies[1]).iter().any(|entry| entry.event == JobEvent::Active)
        || replies[2..].iter().any(|size| size.count() > Some(0));
    if has_worker {
        return Ok(false);
    }
    let newest = ids_in(vec![replies[0].clone()]).take(1).collect();
    let jobs = JobHash::fetch(redis, queue, newest, &["data"]).await?;
    Ok(jobs.iter().any(|job| queue.format.read_envelope(None, job.bytes("data")).reading.is_surely_dead_letter()))
}
