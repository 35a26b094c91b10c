//! Keeps the status of a queue's dead letters in line with Redis.
//!
//! A retry and a removal each write an event that names the job. `clean`, `removeOnFail` and a consumer of envelopes
//! do not, and events can be missed. Then the depth is not what the events predict, and the queue's ids are listed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::context::{WatchContext, resume_panic};
use crate::letters::LetterStatus;
use crate::model::{LetterKey, Time};
use crate::sources::bullmq::dead_job::DeadBullJob;
use crate::sources::bullmq::listing::{IDS_PER_PAGE, JobLister};
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::stream::{JobEvent, StreamEntry};
use crate::sources::{Feed, SourceError};

/// After a listing, the next waits this many times as long as it took. With `removeOnFail`, each death needs another.
/// Less would show a removal sooner, and load Redis more.
const REST_FACTOR: u32 = 50;
const SHORTEST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_mins(2);

/// A dead job that an event has taken out of the queue.
pub struct JobDeparture {
    pub job_id: String,
    pub status: LetterStatus,
    pub at: Time,
    /// How many deaths of the same page came before it.
    pub deaths_before: usize,
}

impl JobDeparture {
    /// `entry` must be an event that takes its job out of the failed set.
    pub fn new(entry: &StreamEntry, at: Time, deaths_before: usize) -> Self {
        let was_removed = matches!(entry.event, JobEvent::Removed { .. });
        let status = if was_removed { LetterStatus::Gone } else { LetterStatus::Replayed };
        Self { job_id: String::from_utf8_lossy(&entry.job_id).into_owned(), status, at, deaths_before }
    }
}

/// Reports the departures of a page in their places between its deaths, since a job may leave and then die again.
pub struct DepartureReporter<'a> {
    pub queue: &'a BullQueue,
    pub unreported: &'a [JobDeparture],
}

impl DepartureReporter<'_> {
    /// Reports those that came before the death with this index.
    pub fn report_before(&mut self, death: usize, feed: &mut Feed) {
        while let Some((next, later)) = self.unreported.split_first()
            && next.deaths_before <= death
        {
            feed.left(&self.queue.label, &next.job_id, next.status, next.at);
            self.unreported = later;
        }
    }
}

/// Lists one queue's ids beside its follower, one listing at a time.
#[derive(Default)]
pub struct ListingRunner {
    running: Option<AbortOnDropHandle<Result<FinishedListing, SourceError>>>,
    /// The jobs that have died or left since the running listing began, and whether each is in the queue now.
    changed: HashMap<LetterKey, bool>,
    /// Whether the running listing may miss a removal, so that another is needed.
    is_outdated: bool,
    rests_until: Option<Instant>,
}

struct FinishedListing {
    keys: Vec<LetterKey>,
    took: Duration,
}

/// The keys of all the dead letters in a queue.
pub struct QueueListing {
    pub keys: Vec<LetterKey>,
    /// True when some may have left without an event while they were being listed.
    pub is_outdated: bool,
}

impl ListingRunner {
    /// Starts a listing, unless one is running or the last one ended too recently.
    pub fn start_if_free(&mut self, context: &Arc<WatchContext>, queue: &BullQueue) {
        if self.running.is_none() && self.rests_until.is_none_or(|until| until <= Instant::now()) {
            self.is_outdated = false;
            self.running = Some(AbortOnDropHandle::new(context.tasks.spawn(list(context.clone(), queue.clone()))));
        }
    }

    /// Notes the deaths and departures in a page of events, which a running listing may not show.
    pub fn on_page(&mut self, feed: &Feed, deaths: &[DeadBullJob], departures: &[JobDeparture]) {
        if self.running.is_none() {
            return;
        }
        let mut departures = departures.iter().peekable();
        for index in 0..=deaths.len() {
            while let Some(departure) = departures.next_if(|departure| departure.deaths_before <= index) {
                self.changed.insert(feed.key_of(&departure.job_id), false);
            }
            self.changed.extend(deaths.get(index).map(|job| (feed.key_of(&job.id), true)));
        }
    }

    pub fn on_unexplained_change(&mut self) {
        self.is_outdated = true;
    }

    pub fn cancel(&mut self) {
        self.running = None;
        self.changed = HashMap::default();
    }

    /// Waits for the running listing, and brings it up to date with what the follower has reported meanwhile.
    /// If none is running, it waits forever.
    pub async fn finished(&mut self) -> Result<QueueListing, SourceError> {
        let Some(task) = &mut self.running else { return std::future::pending().await };
        let FinishedListing { mut keys, took } = resume_panic(task.await)?;
        keys.retain(|key| !self.changed.contains_key(key));
        keys.extend(self.changed.iter().filter(|(_, is_in_queue)| **is_in_queue).map(|(key, _)| *key));
        self.cancel();
        self.rests_until = Some(Instant::now() + (took * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST));
        Ok(QueueListing { keys, is_outdated: self.is_outdated })
    }
}

async fn list(context: Arc<WatchContext>, queue: BullQueue) -> Result<FinishedListing, SourceError> {
    let _permit = context.listing_permits.acquire().await;
    let started = Instant::now();
    let mut lister = JobLister::new(&context.bulk_redis, &queue);
    let mut keys = Vec::new();
    loop {
        let jobs = lister.next_jobs(IDS_PER_PAGE).await?;
        keys.extend(jobs.iter().map(|job| context.feed.key_of(&String::from_utf8_lossy(&job.id))));
        if jobs.len() < IDS_PER_PAGE {
            break;
        }
    }
    // A job that moves while it is being listed can come twice.
    keys.sort_unstable();
    keys.dedup();
    Ok(FinishedListing { keys, took: started.elapsed() })
}
