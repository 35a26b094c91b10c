//! What the tasks of one watch session share: connections, limits on concurrent work, and the way to the ledger.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::Semaphore;
use tokio::task::JoinError;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::backfill::BackfillLimits;
use super::copies::DeathLog;
use super::deaths::REMEMBER_IDENTITIES_FOR;
use super::output::SharedOutput;
use super::poller::StreamPoller;
use super::stacks::StackMemory;
use crate::model::Identity;
use crate::sources::bullmq::BullMq;
use crate::sources::bullmq::discover::Discovery;
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::redis::{Connections, Topology};
use crate::sources::{Feed, Known, SourceConfig, SourceError};

/// How many events all followers together may be reading. More would catch up sooner, and take more memory.
const EVENTS_AT_ONCE: usize = 16_000;
/// How many queues may have their ids listed at once. Each listing holds 8 bytes for each dead job.
const LISTINGS_AT_ONCE: usize = 8;
/// How many jobs all followers together may track, which takes about 10 MB. Other jobs cost a read of their hash.
const MAX_TRACKED_JOBS: usize = 100_000;
/// How long backfills may share one reading of the ledger. It must be well within the time for which followers
/// remember the deaths that they have counted since.
const LEDGER_READING_LIFE: Duration = Duration::from_secs(REMEMBER_IDENTITIES_FOR.as_secs() / 3);
/// How many poll intervals an envelope that does not name its queue waits for its job's death to be counted there.
/// Longer would be safer on a slow link, and would delay the alerts of an envelope queue that holds no copies.
const WAIT_FOR_OTHER_QUEUES: f64 = 10.0;

pub struct WatchContext {
    pub config: Arc<SourceConfig>,
    /// The connections for followers.
    pub redis: Connections,
    /// The connections for backfills, so that their large replies do not delay the followers'.
    pub bulk_redis: Connections,
    pub discovery: Discovery,
    /// A feed for hashing, reading and forking. Nothing is written to this one.
    pub feed: Feed,
    pub output: SharedOutput,
    pub poller: StreamPoller,
    pub stacks: StackMemory,
    pub death_log: DeathLog,
    /// A follower takes one permit for each event that it asks for.
    pub event_permits: Semaphore,
    pub backfill_limits: BackfillLimits,
    /// A listing of a queue's ids takes one permit.
    pub listing_permits: Semaphore,
    /// The backfills and commits that must end before another session starts.
    pub tasks: TaskTracker,
    /// The latest depth of each queue that is followed, by `queue_hash`.
    pub depths: Mutex<HashMap<u64, u64>>,
    tracked_jobs: AtomicUsize,
    ledger_reading: tokio::sync::Mutex<Option<LedgerReading>>,
}

/// The deaths that the ledger had counted at one moment.
struct LedgerReading {
    taken_at: Instant,
    /// `None` when they were too many to hold.
    counted: Option<Arc<Known>>,
}

impl WatchContext {
    pub async fn connect(source: &BullMq, topology: &Topology, feed: &Feed) -> Result<Self, SourceError> {
        let BullMq { server, config, watched_queues } = source;
        let redis = Connections::to(server, topology).await?;
        let (bulk_redis, ()) = tokio::try_join!(redis.open_second(server, topology), redis.compare_clocks())?;
        Ok(Self {
            config: config.clone(),
            discovery: Discovery::new(redis.clone(), config.clone(), watched_queues.clone()),
            redis,
            bulk_redis,
            feed: feed.fork(),
            output: SharedOutput::new(feed.fork()),
            poller: StreamPoller::default(),
            stacks: StackMemory::new(feed.fork()),
            death_log: DeathLog::new(config.bullmq.polls(WAIT_FOR_OTHER_QUEUES)),
            event_permits: Semaphore::new(EVENTS_AT_ONCE),
            backfill_limits: BackfillLimits::new(),
            listing_permits: Semaphore::new(LISTINGS_AT_ONCE),
            tasks: TaskTracker::new(),
            depths: Mutex::default(),
            tracked_jobs: AtomicUsize::new(0),
            ledger_reading: tokio::sync::Mutex::default(),
        })
    }

    /// A keyed hash that stands for a job, and is safe to store.
    pub fn job_hash(&self, queue: &BullQueue, id: &[u8]) -> Identity {
        self.feed.identity((&queue.base, id))
    }

    /// A keyed hash that stands for the queue with this base.
    pub fn queue_hash(&self, base: &str) -> u64 {
        self.feed.identity(("queue", base)).0
    }

    /// A keyed hash of the settings that decide which queues are watched.
    pub fn selection_hash(&self) -> u64 {
        let SourceConfig { include, exclude, bullmq, .. } = &*self.config;
        let address = self.config.endpoint().map(|endpoint| endpoint.to_string()).ok();
        self.feed.identity((address, include, exclude, &bullmq.queues)).0
    }

    /// Notes that a follower now tracks `after` jobs in place of `before`.
    /// Returns true when all followers together track too many, and this one has more than an even share.
    pub fn update_tracked_jobs(&self, before: usize, after: usize) -> bool {
        self.tracked_jobs.fetch_add(after, Ordering::Relaxed);
        let total = self.tracked_jobs.fetch_sub(before, Ordering::Relaxed) - before;
        total > MAX_TRACKED_JOBS && after * self.depths.lock().unwrap().len() >= total
    }

    /// The deaths that the ledger has counted, as of `not_before` or later. `None` when they are too many to hold.
    /// Reading them is slow, so backfills that start at about the same time share one reading.
    pub async fn counted_deaths(&self, not_before: Option<Instant>) -> Result<Option<Arc<Known>>, SourceError> {
        let mut shared = self.ledger_reading.lock().await;
        if let Some(reading) = shared.as_ref()
            && reading.taken_at.elapsed() < LEDGER_READING_LIFE
            && Some(reading.taken_at) >= not_before
        {
            return Ok(reading.counted.clone());
        }
        // The old reading is freed first, so that the two are not in memory together.
        *shared = None;
        let taken_at = Instant::now();
        let counted = self.feed.known_if_few().await?.map(Arc::new);
        *shared = Some(LedgerReading { taken_at, counted: counted.clone() });
        Ok(counted)
    }

    /// Frees a reading of the ledger that is too old to share.
    pub fn forget_old_ledger_reading(&self) {
        if let Ok(mut shared) = self.ledger_reading.try_lock() {
            shared.take_if(|reading| reading.taken_at.elapsed() >= LEDGER_READING_LIFE);
        }
    }
}

/// Returns the result of a task that was not cancelled. If the task panicked, the caller panics too.
pub fn resume_panic<T>(ended: Result<Result<T, SourceError>, JoinError>) -> Result<T, SourceError> {
    match ended.map_err(JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_cancelled)) => Err(SourceError::Stopping),
    }
}
