//! Makes sure that each death in a queue is counted once.
//!
//! dlqd can meet a death twice: the follower reads its event, and a backfill finds its job in the queue. Both give it
//! the same identity, a keyed hash of the job's id and its time of death. An event always counts, because the cursor
//! passes it only once. A job in the queue counts only if no event has had its identity, once the follower has caught
//! up with the moment at which the job was listed.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use foldhash::HashSet;
use tokio::sync::watch;
use tokio::time::Instant;

use super::context::WatchContext;
use super::copies::ReadBy;
use super::saved::QueueCursor;
use super::tracker::JobHistory;
use crate::model::{Identity, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::dead_job::DeadBullJob;
use crate::sources::bullmq::job::JobHash;
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::stream::{JobEvent, StreamEntry, StreamId};
use crate::sources::redis::Connections;

/// The identities of events stay in memory at least this long. They cover the deaths that are newer than a backfill's
/// reading of the ledger. Longer would let backfills share a reading for longer, and take more memory.
pub const REMEMBER_IDENTITIES_FOR: Duration = Duration::from_secs(30);
/// Of each page of deaths, this many are looked at for a job type whose field names are due, and at most
/// `MAX_SAMPLES_AT_ONCE` payloads are read. More would find a rare job type sooner, and slow down a flood.
const JOBS_TO_CONSIDER: usize = 50;
const MAX_SAMPLES_AT_ONCE: usize = 4;

/// What a queue's follower and its backfill share.
pub struct DeathRegistry {
    pub queue: BullQueue,
    pub progress: watch::Sender<FollowerProgress>,
    recent: Mutex<RecentIdentities>,
    /// For an envelope queue, hashes of the watched queues that its envelopes are known to come from.
    origins: Mutex<BTreeSet<u64>>,
}

#[derive(Clone, Copy)]
pub struct FollowerProgress {
    /// Every death up to this event has been given its identity.
    read_until: StreamId,
    /// The end of the latest time whose events were not read.
    pub unobserved_until: Time,
}

/// Two generations of identities. The older is dropped as a whole, so that no identity needs a time of its own.
struct RecentIdentities {
    current: HashSet<Identity>,
    previous: HashSet<Identity>,
    current_since: Instant,
}

/// A `failed` event, or the `added` event of an envelope.
pub struct DeathEvent {
    pub entry: StreamEntry,
    pub history: JobHistory,
}

impl FollowerProgress {
    pub fn of(cursor: &QueueCursor) -> Self {
        Self { read_until: cursor.stream.id, unobserved_until: cursor.unobserved_until }
    }
}

impl DeathRegistry {
    pub fn new(queue: BullQueue, cursor: &QueueCursor) -> Self {
        let recent = RecentIdentities {
            current: HashSet::default(),
            previous: HashSet::default(),
            current_since: Instant::now(),
        };
        Self {
            queue,
            progress: watch::Sender::new(FollowerProgress::of(cursor)),
            recent: Mutex::new(recent),
            origins: Mutex::new(cursor.origins.clone()),
        }
    }

    /// Gives each death its identity, and the details from its job's hash if that still exists.
    pub async fn read_details(
        &self,
        context: &WatchContext,
        redis: &Connections,
        events: Vec<DeathEvent>,
    ) -> Result<Vec<DeadBullJob>, SourceError> {
        let ids = events.iter().map(|event| event.entry.job_id.clone()).collect();
        let hashes = JobHash::fetch(redis, &self.queue, ids, DeadBullJob::fields(&self.queue, &context.config)).await?;
        let mut jobs = Vec::with_capacity(events.len());
        for (event, hash) in events.into_iter().zip(hashes) {
            let at = redis.master(&self.queue).time_of(event.entry.id);
            jobs.push(self.combine(context, event, hash, at));
        }
        if !self.queue.holds_envelopes {
            context.stacks.fill_in(&context.config, redis, &self.queue, &mut jobs).await?;
        }
        Ok(jobs)
    }

    /// While the source keeps no field, reads the data of one job of each type now and then, for its field names.
    pub async fn sample_data(
        &self,
        context: &WatchContext,
        redis: &Connections,
        jobs: &mut [DeadBullJob],
    ) -> Result<(), SourceError> {
        if jobs.is_empty() || !context.config.keep.is_empty() {
            return Ok(());
        }
        let mut samples = Vec::new();
        context.output.write(|output| {
            let existing = jobs.iter_mut().filter(|job| !job.is_deleted).take(JOBS_TO_CONSIDER);
            let wanted =
                existing.filter(|job| output.feed.wants_field_names(&self.queue.label, job.job_type.as_deref()));
            samples.extend(wanted.take(MAX_SAMPLES_AT_ONCE));
        });
        if !samples.is_empty() {
            let ids = samples.iter().map(|job| job.id.clone().into_bytes()).collect();
            for (job, hash) in samples.into_iter().zip(JobHash::fetch(redis, &self.queue, ids, &["data"]).await?) {
                job.data_sample = Some(hash.bytes("data").to_vec());
            }
        }
        Ok(())
    }

    /// Makes sure that a death with both a failed job and an envelope is counted once, as the failed job.
    ///
    /// In an ordinary queue it logs the deaths. In an envelope queue it drops the copies, and returns true if there
    /// were any.
    pub async fn drop_copies(
        &self,
        context: &WatchContext,
        jobs: &mut Vec<DeadBullJob>,
        read_by: ReadBy,
    ) -> Result<bool, SourceError> {
        if !self.queue.holds_envelopes {
            context.death_log.add(context.queue_hash(&self.queue.base), jobs, read_by);
            return Ok(false);
        }
        let origins = jobs.iter().filter_map(|job| job.origin.clone()).collect();
        let counted = context.discovery.counted_among(origins).await?;
        jobs.retain(|job| job.origin.as_ref().is_none_or(|origin| !counted.contains(origin)));
        self.origins.lock().unwrap().extend(counted.iter().map(|base| context.queue_hash(base)));
        let has_matches = context.death_log.drop_copies(jobs, &self.origins, read_by).await;
        Ok(has_matches || !counted.is_empty())
    }

    /// The hashes of the watched queues that `drop_copies` has found envelopes to come from.
    pub fn origins(&self) -> BTreeSet<u64> {
        self.origins.lock().unwrap().clone()
    }

    /// Waits until the follower has read the event `id`.
    pub async fn wait_for_follower(&self, id: StreamId) -> Result<FollowerProgress, SourceError> {
        let mut updates = self.progress.subscribe();
        let progress = updates.wait_for(|progress| progress.read_until >= id).await.map(|progress| *progress);
        progress.map_err(|_| SourceError::Stopping)
    }

    pub fn identity(&self, context: &WatchContext, job_id: &[u8], stamp: i64) -> Identity {
        context.feed.identity(("job", &self.queue.base, job_id, stamp))
    }

    /// Whether a recent event had this identity.
    pub fn was_seen_as_event(&self, identity: Identity) -> bool {
        let recent = self.recent.lock().unwrap();
        recent.current.contains(&identity) || recent.previous.contains(&identity)
    }

    /// Drops old identities. Do not call it during a backfill, whose reading of the ledger lacks them.
    pub fn forget_old_identities(&self) {
        let mut recent = self.recent.lock().unwrap();
        if recent.current_since.elapsed() >= REMEMBER_IDENTITIES_FOR {
            recent.previous = std::mem::take(&mut recent.current);
            recent.current_since = Instant::now();
        }
    }

    /// Combines what a death's event says with what its job's hash says.
    fn combine(&self, context: &WatchContext, event: DeathEvent, mut hash: JobHash, at: Time) -> DeadBullJob {
        let DeathEvent { entry, history } = event;
        let reason = if let JobEvent::Failed { reason } = entry.event { reason } else { None };
        let mut job = DeadBullJob::read(&self.queue, &context.config, &mut hash, reason);
        // A job that is gone, or has died twice since the last read, has no stamp of its own for this event.
        job.identity = Some(match job.stamp.map(|stamp| self.identity(context, &hash.id, stamp)) {
            Some(identity) if self.remember(identity) => identity,
            _ => context.feed.identity(("event", &self.queue.base, entry.id)),
        });
        job.set_time_of_death(at);
        if !self.queue.holds_envelopes {
            job.name = job.name.take().or_else(|| history.name.as_deref().map(String::from));
            job.job_type = job.job_type.take().or_else(|| job.name.clone());
            job.enqueued_at = history.added_at.or(job.enqueued_at);
        }
        // The hash's count of attempts comes first, since a job that delays itself looks like a retry in the events.
        if history.is_complete && job.first_failed_at.is_none() {
            job.first_failed_at = history.first_failed_at.or(Some(at));
        }
        job
    }

    /// Remembers the identity of an event. Returns false if an earlier event has it.
    fn remember(&self, identity: Identity) -> bool {
        let mut recent = self.recent.lock().unwrap();
        !recent.previous.contains(&identity) && recent.current.insert(identity)
    }
}
