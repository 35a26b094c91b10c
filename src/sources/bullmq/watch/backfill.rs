//! Finds the deaths that a queue's follower did not see: the backlog from before dlqd first watched, and the deaths
//! in a gap of the event stream.
//!
//! A backfill lists the queue's dead jobs and reports those that the ledger has not counted. It runs beside the
//! follower and on other connections, so that live deaths never wait for it.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::TryStreamExt;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::context::{WatchContext, resume_panic};
use super::copies::ReadBy;
use super::counted::{CountedDeaths, FoundDeath};
use super::deaths::{DeathEvent, DeathRegistry};
use super::output::BackgroundCommit;
use super::saved::QueueCursor;
use super::statuses::{DepartureReporter, JobDeparture};
use super::tracker::{JobHistory, JobTracker};
use crate::model::{Identity, Time};
use crate::sources::bullmq::dead_job::DeadBullJob;
use crate::sources::bullmq::job::plausible_time;
use crate::sources::bullmq::listing::{CollectionMember, JobLister, fetch_listed};
use crate::sources::bullmq::stream::{JobEvent, StreamEntry, StreamId, StreamInfo};
use crate::sources::{Feed, SourceError};

/// How much of a long stream is searched for old deaths whose jobs are gone. More would make a first start slower.
const MAX_BACKLOG_EVENTS: u64 = 100_000;
/// Larger commits are faster in all, and each holds up the engine for longer.
const FACTS_PER_COMMIT: usize = 2000;
/// After listing this many jobs, a backfill waits for the follower. More would mean fewer waits, and more memory.
const JOBS_PER_BATCH: usize = 20_000;
/// More would read several large queues sooner. Each holds a few megabytes of jobs in memory.
const LARGE_BACKFILLS_AT_ONCE: usize = 4;
/// A queue with fewer jobs and events than this is small, and does not wait behind the large ones.
const SMALL_QUEUE: u64 = 3000;
/// Small queues are read together up to this many jobs and events. More would save round trips, and take more memory.
const SMALL_BACKFILL_BUDGET: u64 = 12_000;
/// What even an empty queue takes from that budget, since each backfill has caches of its own.
const SMALLEST_BACKFILL_COST: u64 = 200;
/// After a gap, the next backfill waits this many times as long as the last one took. Less would find the deaths of
/// a stream that keeps overflowing sooner, and load Redis more.
const REST_FACTOR: u32 = 10;
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// How many envelopes are looked up in a large ledger at once. More would read it less often, and take more memory.
const ENVELOPES_PER_LOOKUP: usize = 5000;

/// Limits how many backfills of one session run at once.
pub struct BackfillLimits {
    large: Semaphore,
    small: Semaphore,
}

/// Runs the backfills of one queue, one at a time.
pub struct BackfillRunner {
    context: Arc<WatchContext>,
    deaths: Arc<DeathRegistry>,
    /// How many dead jobs and events the queue has.
    pub queue_size: u64,
    running: Option<AbortOnDropHandle<Result<BackfillResult, SourceError>>>,
    last_ended: Option<Instant>,
    rest: Duration,
}

pub struct BackfillResult {
    /// The cursor's `unobserved_until` when the backfill began. Later gaps need another backfill.
    pub covers_until: Time,
    /// The time since which the backlog holds every death, if there is such a time.
    pub backlog_complete_since: Option<Time>,
    /// How many jobs of the backlog `removeOnFail` had already deleted.
    pub deleted: u64,
    /// How long to wait before the queue's next backfill.
    rest: Duration,
}

/// One running backfill.
struct Backfill {
    context: Arc<WatchContext>,
    deaths: Arc<DeathRegistry>,
    feed: Feed,
    commits: BackgroundCommit,
    counted: CountedDeaths,
    /// When the oldest job in the queue died.
    oldest_death: Option<Time>,
    /// The time of the latest `failed` event whose job is no longer in the queue.
    latest_departed_death: Option<Time>,
}

impl BackfillLimits {
    pub fn new() -> Self {
        Self { large: Semaphore::new(LARGE_BACKFILLS_AT_ONCE), small: Semaphore::new(SMALL_BACKFILL_BUDGET as usize) }
    }
}

impl BackfillResult {
    pub fn nothing_found(cursor: &QueueCursor) -> Self {
        Self { covers_until: cursor.unobserved_until, backlog_complete_since: None, deleted: 0, rest: Duration::ZERO }
    }
}

impl BackfillRunner {
    pub fn new(context: Arc<WatchContext>, deaths: Arc<DeathRegistry>) -> Self {
        Self { context, deaths, queue_size: 0, running: None, last_ended: None, rest: Duration::ZERO }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Starts the backfill that `cursor` calls for, unless one is running or the last one ended too recently.
    pub fn start_if_free(&mut self, cursor: &QueueCursor) {
        if self.is_running() || self.last_ended.is_some_and(|ended| ended.elapsed() < self.rest) {
            return;
        }
        let backfill =
            Backfill::run(self.context.clone(), self.deaths.clone(), cursor.clone(), self.queue_size, self.last_ended);
        self.running = Some(AbortOnDropHandle::new(self.context.tasks.spawn(backfill)));
    }

    /// Waits for the running backfill. If none is running, it waits forever.
    pub async fn finished(&mut self) -> Result<BackfillResult, SourceError> {
        let Some(task) = &mut self.running else { return std::future::pending().await };
        let result = resume_panic(task.await)?;
        self.running = None;
        self.last_ended = Some(Instant::now());
        self.rest = result.rest;
        Ok(result)
    }

    pub fn cancel(&mut self) {
        if self.running.take().is_some() {
            self.last_ended = Some(Instant::now());
            self.rest = SHORTEST_REST;
        }
    }
}

impl Backfill {
    async fn run(
        context: Arc<WatchContext>,
        deaths: Arc<DeathRegistry>,
        cursor: QueueCursor,
        queue_size: u64,
        previous_ended: Option<Instant>,
    ) -> Result<BackfillResult, SourceError> {
        // Envelopes can be recognised as copies only after the failed jobs have been read.
        if deaths.queue.holds_envelopes {
            context.death_log.wait_for_backlogs().await;
        }
        let _permits = if queue_size < SMALL_QUEUE {
            context.backfill_limits.small.acquire_many(queue_size.max(SMALLEST_BACKFILL_COST) as u32).await
        } else {
            context.backfill_limits.large.acquire().await
        };
        let started = Instant::now();
        let mut backfill = Box::new(Self {
            context: context.clone(),
            deaths,
            feed: context.feed.fork(),
            commits: BackgroundCommit::new(&context.tasks),
            counted: CountedDeaths::NotRead { not_before: previous_ended },
            oldest_death: None,
            latest_departed_death: None,
        });
        let mut result = BackfillResult::nothing_found(&cursor);
        if let Some(backlog_end) = cursor.backlog_end {
            Box::pin(backfill.read_backlog(backlog_end, &mut result)).await?;
        } else {
            let earliest = cursor.unobserved_since.unwrap_or_default().max(context.feed.first_watched());
            Box::pin(backfill.read_dead_jobs(earliest)).await?;
            result.rest = (started.elapsed() * REST_FACTOR).max(SHORTEST_REST);
        }
        Ok(result)
    }

    /// Reports the deaths from before dlqd first watched. `backlog_end` is the last event of that time.
    async fn read_backlog(&mut self, backlog_end: StreamId, result: &mut BackfillResult) -> Result<(), SourceError> {
        let redis = self.context.bulk_redis.clone();
        let stream = StreamInfo::read(&redis, &self.deaths.queue).await?;
        let first_watched = self.feed.first_watched();
        let mut complete_since = first_watched;
        if let Some(stream) = stream
            && let Some(first_event) = stream.first
        {
            let start = stream.id_before_last(MAX_BACKLOG_EVENTS);
            complete_since = redis.master(&self.deaths.queue).time_of(first_event.max(start));
            if first_event <= backlog_end {
                result.deleted = self.read_old_events(start, backlog_end).await?;
            }
        }
        self.read_dead_jobs(Time::EPOCH).await?;

        // Retention deletes the oldest jobs first. So unless something else has removed a later job, the queue is
        // complete since its oldest job, which may be earlier than the stream's first event.
        if let Some(oldest) = self.oldest_death
            && self.latest_departed_death.is_none_or(|departed| departed <= oldest)
        {
            complete_since = complete_since.min(oldest);
        }
        if stream.is_none_or(|stream| stream.is_untrimmed()) {
            complete_since = complete_since.min(first_watched);
        }
        result.backlog_complete_since = (complete_since <= first_watched).then_some(complete_since);
        Ok(())
    }

    /// Reports the deaths among the events from `after` to `until`, also those whose jobs are gone.
    /// Returns how many of those jobs `removeOnFail` has deleted.
    async fn read_old_events(&mut self, mut after: StreamId, until: StreamId) -> Result<u64, SourceError> {
        let context = self.context.clone();
        let deaths = self.deaths.clone();
        let queue = &deaths.queue;
        let redis = &context.bulk_redis;
        let mut tracker = JobTracker::default();
        // The jobs whose latest event is `failed`, and those among all failed jobs whose hash is gone.
        let mut still_failed = HashSet::default();
        let mut deleted = HashSet::default();
        while after < until {
            let mut events = Vec::new();
            let mut departed = Vec::new();
            for entry in StreamEntry::read_page(redis, queue, &mut after, until).await? {
                if queue.holds_envelopes {
                    if matches!(entry.event, JobEvent::Added { .. }) {
                        events.push(DeathEvent { entry, history: JobHistory::default() });
                    }
                } else if let JobEvent::Cleaned { .. } = entry.event {
                    still_failed.clear();
                } else if entry.event != JobEvent::Other {
                    let job = context.job_hash(queue, &entry.job_id);
                    let was_failed = still_failed.remove(&job);
                    let at = redis.master(queue).time_of(entry.id);
                    if was_failed && tracker.leaves_failed_set(job, &entry.event) {
                        departed.push(JobDeparture::new(&entry, at, events.len()));
                    }
                    if let Some(ended) = tracker.handle(job, &entry.event, at)
                        && matches!(entry.event, JobEvent::Failed { .. })
                    {
                        still_failed.insert(job);
                        events.push(DeathEvent { entry, history: ended.history });
                    }
                }
            }
            let mut jobs = deaths.read_details(&context, redis, events).await?;
            for job in &mut jobs {
                job.backlog = true;
                if job.stamp.is_none() {
                    self.latest_departed_death = Some(job.at);
                }
                if job.is_deleted {
                    deleted.insert(context.job_hash(queue, job.id.as_bytes()));
                }
            }
            deaths.drop_copies(&context, &mut jobs, ReadBy::Backfill).await?;
            let in_ledger = self.look_up(&jobs).await?;
            self.report(jobs, in_ledger, &departed).await?;
        }
        Ok(deleted.intersection(&still_failed).count() as u64)
    }

    /// Reports the jobs in the queue that have not been counted. None of them died before `earliest`.
    async fn read_dead_jobs(&mut self, earliest: Time) -> Result<(), SourceError> {
        let context = self.context.clone();
        let deaths = self.deaths.clone();
        let queue = &deaths.queue;
        let redis = &context.bulk_redis;
        let mut lister = JobLister::new(redis, queue);
        loop {
            let listed = lister.next_jobs(JOBS_PER_BATCH).await?;
            if listed.is_empty() {
                break;
            }
            // Some of these may have events that the follower has yet to read. It must count those first.
            let last_event = StreamInfo::read(redis, queue).await?.map(|stream| stream.last).unwrap_or_default();
            let progress = deaths.wait_for_follower(last_event).await?;
            // A worker's clock can be wrong, but a death without an event must lie in the time that was not observed.
            let latest = progress.unobserved_until.max(earliest).min(Time::now());
            let earliest = earliest.min(latest);
            let first_watched = self.feed.first_watched();

            let uncounted = self.drop_counted(listed).await?;
            let mut pages = fetch_listed(redis, queue, uncounted, DeadBullJob::fields(queue, &context.config));
            let mut jobs = Vec::new();
            while let Some(page) = pages.try_next().await? {
                for mut hash in page {
                    let stamp = hash.stamp(queue).unwrap_or_default();
                    let identity = deaths.identity(&context, &hash.id, stamp);
                    self.note_stamp(stamp);
                    if deaths.was_seen_as_event(identity) {
                        continue;
                    }
                    let mut job = DeadBullJob::read(queue, &context.config, &mut hash, None);
                    job.set_time_of_death(job.at.clamp(earliest, latest));
                    job.identity = Some(identity);
                    job.backlog = job.at < first_watched;
                    jobs.push(job);
                }
                let shares_lookup = queue.holds_envelopes && matches!(self.counted, CountedDeaths::TooMany);
                if !shares_lookup || jobs.len() >= ENVELOPES_PER_LOOKUP {
                    self.report_listed(std::mem::take(&mut jobs)).await?;
                }
            }
            self.report_listed(jobs).await?;
        }
        self.commits.start(self.feed.start_commit()).await?;
        self.commits.finish().await
    }

    /// Drops the failed jobs that are counted already, so that their hashes need not be fetched.
    async fn drop_counted(&mut self, mut listed: Vec<CollectionMember>) -> Result<Vec<CollectionMember>, SourceError> {
        if self.deaths.queue.holds_envelopes {
            return Ok(listed);
        }
        let mut found = Vec::with_capacity(listed.len());
        for job in &listed {
            let stamp = job.stamp.unwrap_or_default();
            self.note_stamp(stamp);
            found.push(FoundDeath::new(self.deaths.identity(&self.context, &job.id, stamp), Time::from_millis(stamp)));
        }
        let in_ledger = self.counted.look_up(&self.context, &found).await?;
        let mut counted = found
            .iter()
            .zip(in_ledger)
            .map(|(death, is_in_ledger)| is_in_ledger || self.deaths.was_seen_as_event(death.identity));
        listed.retain(|_| counted.next() == Some(false));
        Ok(listed)
    }

    /// Reports jobs that were listed. `drop_counted` has dealt with failed jobs, but envelopes are listed without stamps.
    async fn report_listed(&mut self, mut jobs: Vec<DeadBullJob>) -> Result<(), SourceError> {
        self.deaths.drop_copies(&self.context, &mut jobs, ReadBy::Backfill).await?;
        let in_ledger =
            if self.deaths.queue.holds_envelopes { self.look_up(&jobs).await? } else { vec![false; jobs.len()] };
        self.report(jobs, in_ledger, &[]).await
    }

    /// For each job, whether the ledger has counted its death.
    async fn look_up(&mut self, jobs: &[DeadBullJob]) -> Result<Vec<bool>, SourceError> {
        let found = |job: &DeadBullJob| {
            FoundDeath::new(job.identity.unwrap_or(Identity(0)), job.stamp.map_or(job.at, Time::from_millis))
        };
        self.counted.look_up(&self.context, &jobs.iter().map(found).collect::<Vec<_>>()).await
    }

    /// Reports the jobs that are not in the ledger, and the departures between them.
    async fn report(
        &mut self,
        mut jobs: Vec<DeadBullJob>,
        in_ledger: Vec<bool>,
        departed: &[JobDeparture],
    ) -> Result<(), SourceError> {
        self.deaths.sample_data(&self.context, &self.context.bulk_redis, &mut jobs).await?;
        let queue = &self.deaths.queue;
        // If an earlier backfill got this far, it has reported the departures too.
        let is_repeated = !in_ledger.is_empty() && !in_ledger.contains(&false);
        let mut departures = DepartureReporter { queue, unreported: if is_repeated { &[] } else { departed } };
        for (index, (job, is_in_ledger)) in jobs.iter().zip(in_ledger).enumerate() {
            departures.report_before(index, &mut self.feed);
            if !is_in_ledger {
                job.report(queue, &mut self.feed);
            }
        }
        departures.report_before(usize::MAX, &mut self.feed);
        if self.feed.pending() >= FACTS_PER_COMMIT {
            self.commits.start(self.feed.start_commit()).await?;
        }
        Ok(())
    }

    fn note_stamp(&mut self, stamp: i64) {
        if let Some(at) = plausible_time(stamp) {
            self.oldest_death = Some(self.oldest_death.map_or(at, |oldest| oldest.min(at)));
        }
    }
}
