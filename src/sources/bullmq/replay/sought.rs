//! Finds a few known dead letters in a large queue, for a plan or for the view of a payload, without reading the rest.

use super::locator::{JobFinder, JobRef, hash_id};
use crate::sources::bullmq::job::JobHash;
use crate::sources::bullmq::listing::{CollectionMember, IDS_PER_PAGE, JobLister};
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::redis::Connections;
use crate::sources::{Feed, SoughtLetters, SourceError};

/// The payload of the one sought dead letter, or `None` if it has left the queue.
pub async fn read_payload(
    redis: &Connections,
    feed: &Feed,
    queue: &BullQueue,
    sought: &SoughtLetters,
) -> Result<Option<Vec<u8>>, SourceError> {
    let ids = find(redis, feed, queue, sought).await?.into_iter().map(|job| job.id).collect();
    let hashes = JobHash::fetch(redis, queue, ids, &["data"]).await?;
    let Some(data) = hashes.iter().find(|hash| hash.exists()).map(|hash| hash.bytes("data")) else { return Ok(None) };
    if queue.holds_envelopes
        && let Ok(payload) = queue.format.read_envelope(None, data).payload()
    {
        return Ok(Some(payload.into_owned()));
    }
    Ok(Some(data.to_vec()))
}

/// The sought dead letters that are in the queue now.
pub async fn find(
    redis: &Connections,
    feed: &Feed,
    queue: &BullQueue,
    sought: &SoughtLetters,
) -> Result<Vec<CollectionMember>, SourceError> {
    if !queue.holds_envelopes
        && let Some(ids) = sought.addresses(feed)
    {
        let ids: Vec<Vec<u8>> = ids.into_iter().map(Into::into).collect();
        let mut found = Vec::new();
        for page in ids.chunks(IDS_PER_PAGE) {
            found.extend(find_failed_by_id(redis, feed, queue, page.to_vec()).await?);
        }
        found.sort_by_key(|job| (job.stamp, job.id.len()));
        return Ok(found);
    }
    // The ledger has only a hash of some id. Listing all ids is still much quicker than reading all jobs.
    let mut lister = JobLister::new(redis, queue);
    let mut found = Vec::new();
    while found.len() < sought.keys.len() {
        let page = lister.next_jobs(1).await?;
        if page.is_empty() {
            break;
        }
        found.extend(page.into_iter().filter(|job| sought.contains(&String::from_utf8_lossy(&job.id), feed)));
    }
    Ok(found)
}

/// Those of these jobs that are in the failed set.
async fn find_failed_by_id(
    redis: &Connections,
    feed: &Feed,
    queue: &BullQueue,
    ids: Vec<Vec<u8>>,
) -> Result<Vec<CollectionMember>, SourceError> {
    let hashes = JobHash::fetch(redis, queue, ids, &["finishedOn"]).await?;
    let reference = |hash: &JobHash| {
        Some(JobRef { queue: queue.base.clone(), id_hash: hash_id(feed, &hash.id), stamp: hash.stamp(queue)? })
    };
    // A job that has completed has finished too, so the failed set must confirm each.
    let finished: Vec<_> = hashes.iter().filter_map(reference).collect();
    let mut finder = JobFinder::default();
    finder.search(redis, feed, queue, &Vec::from_iter(&finished)).await?;
    Ok(finished
        .iter()
        .filter_map(|job| Some(CollectionMember { id: finder.id_of(job)?.clone(), stamp: Some(job.stamp) }))
        .collect())
}
