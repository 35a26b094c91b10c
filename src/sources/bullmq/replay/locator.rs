//! How a plan refers to a job, and how a run finds that job again.
//!
//! A job's id may be personal data, so a plan stores only a keyed hash of it. To get the id back, dlqd lists the jobs
//! that could be the one, and hashes their ids.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use crate::model::Name;
use crate::sources::bullmq::listing::{IDS_PER_PAGE, JobLister, StampRange, failed_within};
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::redis::Connections;
use crate::sources::{Feed, SourceError};

/// How many ids of an envelope queue are kept between calls, at about 80 bytes each. With fewer, a run on a large
/// queue has to list it more often.
const MAX_KEPT_ENVELOPE_IDS: usize = 100_000;

/// One death in a plan. It may exist as a failed job, as an envelope, or as both.
#[derive(Serialize, Deserialize)]
pub struct DeathLocator {
    /// The base of the queue that the job goes back to.
    pub origin: Option<Name>,
    pub original: Option<JobRef>,
    pub envelope: Option<JobRef>,
    /// When only the envelope is left, a keyed hash of the job that the plan would make from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub new_job_hash: Option<u64>,
}

/// One failed job or envelope. The name of a receipt is a hash of these fields, so their order must not change.
#[derive(Serialize, Deserialize)]
pub struct JobRef {
    /// The base of the queue that holds it.
    pub queue: Name,
    #[serde(rename = "key")]
    pub id_hash: u64,
    /// When it became a dead letter. If the job dies again, it has another stamp and no longer matches.
    pub stamp: i64,
}

/// Finds the ids of planned jobs.
#[derive(Default)]
pub struct JobFinder {
    /// By the queue's base.
    queues: HashMap<Name, FoundIds>,
}

#[derive(Default)]
struct FoundIds {
    by_hash: HashMap<u64, Vec<u8>>,
    /// True when these are all the ids of the queue. A plan is older than its run, so a job that is not here is gone.
    is_whole_queue: bool,
}

impl DeathLocator {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn decode(text: &str) -> Result<Self, SourceError> {
        serde_json::from_str(text)
            .map_err(|_| SourceError::Refused("the plan was made for another kind of broker: make a new one".into()))
    }

    /// The failed job, and then the envelope.
    pub fn jobs(&self) -> impl Iterator<Item = &JobRef> {
        self.original.iter().chain(&self.envelope)
    }
}

impl JobFinder {
    pub fn has_searched(&self, queue: &BullQueue) -> bool {
        self.queues.contains_key(&queue.base)
    }

    /// The id of a job from the latest `search` of its queue. `None` means that the job is gone.
    /// An id does not prove that the job is still there, so the scripts check its stamp.
    pub fn id_of(&self, job: &JobRef) -> Option<&Vec<u8>> {
        self.queues.get(&job.queue)?.by_hash.get(&job.id_hash)
    }

    /// Looks for these jobs in `queue`, so that `id_of` knows them.
    pub async fn search(
        &mut self,
        redis: &Connections,
        feed: &Feed,
        queue: &BullQueue,
        jobs: &[&JobRef],
    ) -> Result<(), SourceError> {
        let found = self.queues.entry(queue.base.clone()).or_default();
        let wanted: HashSet<u64> = jobs.iter().map(|job| job.id_hash).collect();
        if found.is_whole_queue || wanted.iter().all(|hash| found.by_hash.contains_key(hash)) {
            return Ok(());
        }
        found.by_hash.clear();
        if queue.holds_envelopes {
            *found = search_envelopes(redis, feed, queue, wanted).await?;
        } else {
            let stamps = jobs.iter().map(|job| job.stamp).collect();
            found.by_hash = search_failed_set(redis, feed, queue, wanted, stamps).await?;
        }
        Ok(())
    }
}

pub fn hash_id(feed: &Feed, id: &[u8]) -> u64 {
    feed.identity(("locator", id)).0
}

/// The failed set is sorted by stamp, so only the jobs that died in the same milliseconds are read.
/// The page that follows them is read too. It usually holds the run's next jobs, which saves their round trip.
async fn search_failed_set(
    redis: &Connections,
    feed: &Feed,
    queue: &BullQueue,
    mut missing: HashSet<u64>,
    stamps: BTreeSet<i64>,
) -> Result<HashMap<u64, Vec<u8>>, SourceError> {
    let first_page = |from, to| StampRange { from, to, skip: 0, limit: IDS_PER_PAGE };
    let mut ranges: Vec<_> = stamps.iter().map(|&stamp| first_page(stamp, stamp)).collect();
    ranges.extend(stamps.last().map(|&last| first_page(last, i64::MAX)));
    let mut found = HashMap::default();
    while !ranges.is_empty() && !missing.is_empty() {
        let pages = failed_within(redis, queue, &ranges).await?;
        let mut next_ranges = Vec::new();
        for (range, page) in ranges.into_iter().zip(pages) {
            let is_page_ahead = range.from != range.to;
            if page.len() == range.limit && !is_page_ahead {
                next_ranges.push(StampRange { skip: range.skip + range.limit, ..range });
            }
            for job in page {
                let hash = hash_id(feed, &job.id);
                if missing.remove(&hash) || is_page_ahead {
                    found.insert(hash, job.id);
                }
            }
        }
        ranges = next_ranges;
    }
    Ok(found)
}

/// A list has no index, so it is read from its oldest job. The ids that follow the wanted ones are kept too, because
/// a run goes through its plan in the same order.
async fn search_envelopes(
    redis: &Connections,
    feed: &Feed,
    queue: &BullQueue,
    mut missing: HashSet<u64>,
) -> Result<FoundIds, SourceError> {
    let wanted_count = missing.len();
    let mut found = FoundIds { by_hash: HashMap::default(), is_whole_queue: true };
    let mut lister = JobLister::new(redis, queue);
    loop {
        let page = lister.next_jobs(1).await?;
        if page.is_empty() {
            return Ok(found);
        }
        if found.by_hash.len() >= MAX_KEPT_ENVELOPE_IDS {
            found.is_whole_queue = false;
            if missing.is_empty() {
                return Ok(found);
            }
            if missing.len() == wanted_count {
                found.by_hash.clear();
            }
        }
        let has_room = found.by_hash.len() < MAX_KEPT_ENVELOPE_IDS;
        for job in page {
            let hash = hash_id(feed, &job.id);
            if missing.remove(&hash) || has_room {
                found.by_hash.insert(hash, job.id);
            }
        }
    }
}
