//! `dlqd scan` on BullMQ: reports every queue, and every dead letter in it now.
//!
//! Many queues are read at once, so that a slow link costs a few round trips in all, and not a few for each queue.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use futures_util::TryStreamExt;
use futures_util::stream::select_all;

use super::dead_job::DeadBullJob;
use super::discover::Discovery;
use super::listing::fetch_all;
use super::queue::BullQueue;
use super::snapshot::{OldestJob, QueueSnapshot, check_permissions};
use crate::model::{Name, Time};
use crate::sources::redis::{Connections, concurrently};
use crate::sources::{Inventory, Reach, SourceConfig, SourceError};

/// How many queues' states are read in one round trip. Each takes a few kilobytes meanwhile.
const SNAPSHOTS_AT_ONCE: usize = 1000;
/// Queues are read together until they add up to this many jobs. More would save round trips, and take more memory.
const JOBS_AT_ONCE: u64 = 4000;

/// A queue, and what the scan has learned of it.
struct ScannedQueue {
    queue: BullQueue,
    snapshot: QueueSnapshot,
    oldest: OldestJob,
    /// How many dead letters were read.
    read: u64,
    /// How many envelopes come from a queue that is scanned too.
    from_scanned_queues: u64,
    /// How many envelopes are copies of failed jobs that still exist.
    copies: u64,
}

/// How many failed jobs there are of each kind.
///
/// An envelope is reported only when no failed job is left to account for it. With `removeOnFail`, the envelope is
/// all that remains of a death.
#[derive(Default)]
struct FailedJobCounts {
    /// How many jobs of each kind no envelope has used up.
    left: BTreeMap<FailedJobKind, u32>,
    /// By the hash of an error, how many of those are used up by envelopes that fit any queue and any name.
    /// They take no particular job, since a later envelope may fit only that one.
    promised: HashMap<u64, u32>,
}

/// Hashes of a failed job's error, queue and name. The error is first, so that one error's kinds are neighbours.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FailedJobKind {
    error: u64,
    queue: u32,
    name: u32,
}

pub async fn scan(
    redis: &Connections,
    discovery: &Discovery,
    config: &SourceConfig,
    reach: Reach,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    let mut queues = discovery.all().await?;
    // Failed jobs must be counted before their envelopes are read.
    queues.sort_by_key(|queue| queue.holds_envelopes);
    if reach == Reach::Queues
        && let Some(queue) = queues.first()
    {
        check_permissions(redis, queue).await?;
    }
    let ordinary_queues: HashSet<Name> =
        queues.iter().filter(|queue| !queue.holds_envelopes).map(|queue| queue.base.clone()).collect();
    let reads: Vec<_> = queues.into_iter().map(|queue| ScannedQueue::read(redis, queue)).collect();
    let mut scanned = concurrently(SNAPSHOTS_AT_ONCE, reads).await?;

    if reach != Reach::Queues {
        read_dead_letters(redis, config, &mut scanned, &ordinary_queues, inventory).await?;
    }
    for ScannedQueue { queue, snapshot, oldest, read, from_scanned_queues, copies } in scanned {
        let has_scanned_source = queue.sources.iter().any(|base| ordinary_queues.contains(base));
        let only_copies = has_scanned_source || (read > 0 && from_scanned_queues == read);
        let mut state = snapshot.state(&queue, &oldest, only_copies);
        state.copies = copies.min(snapshot.depth);
        inventory.queue(state);
    }
    Ok(())
}

async fn read_dead_letters(
    redis: &Connections,
    config: &SourceConfig,
    scanned: &mut [ScannedQueue],
    ordinary_queues: &HashSet<Name>,
    inventory: &mut dyn Inventory,
) -> Result<(), SourceError> {
    let has_envelopes = scanned.iter().any(|it| it.queue.holds_envelopes && it.snapshot.depth > 0);
    let mut failed_jobs = FailedJobCounts::default();
    for group in groups_to_read_together(scanned) {
        let mut streams = Vec::new();
        for index in group {
            let queue = &scanned[index].queue;
            streams.push(fetch_all(redis, queue, DeadBullJob::fields(queue, config)).map_ok(move |page| (index, page)));
        }
        let mut pages = select_all(streams);
        while let Some((index, page)) = pages.try_next().await? {
            let ScannedQueue { queue, read, from_scanned_queues, copies, .. } = &mut scanned[index];
            let now = Time::now();
            for mut hash in page {
                let mut job = DeadBullJob::read(queue, config, &mut hash, None);
                job.set_time_of_death(job.at.min(now));
                *read += 1;
                let is_copy = queue.holds_envelopes && failed_jobs.take_original(queue, &job, ordinary_queues);
                if is_copy || job.origin.as_ref().is_some_and(|origin| ordinary_queues.contains(origin)) {
                    *from_scanned_queues += 1;
                }
                if is_copy {
                    *copies += 1;
                    continue;
                }
                if has_envelopes && !queue.holds_envelopes {
                    failed_jobs.add(queue, &job);
                }
                inventory.dead_letter(&job.as_dead_letter(queue));
            }
        }
    }
    Ok(())
}

/// Splits the queues that hold jobs into groups of indices. No group mixes envelope queues with ordinary ones.
fn groups_to_read_together(scanned: &[ScannedQueue]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut jobs_in_group = 0;
    for (index, next) in scanned.iter().enumerate().filter(|(_, it)| it.snapshot.depth > 0) {
        jobs_in_group += next.snapshot.depth;
        let is_same_kind = |group: &[usize]| scanned[group[0]].queue.holds_envelopes == next.queue.holds_envelopes;
        match groups.last_mut() {
            Some(group) if jobs_in_group <= JOBS_AT_ONCE && is_same_kind(group) => group.push(index),
            _ => {
                groups.push(vec![index]);
                jobs_in_group = next.snapshot.depth;
            }
        }
    }
    groups
}

impl ScannedQueue {
    async fn read(redis: &Connections, queue: BullQueue) -> Result<Self, SourceError> {
        let (snapshot, _) = QueueSnapshot::read(redis, &queue, None).await?;
        let mut oldest = OldestJob::default();
        oldest.update(redis, &queue, &snapshot, true).await?;
        Ok(Self { queue, snapshot, oldest, read: 0, from_scanned_queues: 0, copies: 0 })
    }
}

impl FailedJobCounts {
    fn add(&mut self, queue: &BullQueue, job: &DeadBullJob) {
        let kind =
            FailedJobKind { error: hash(&job.message), queue: hash(&queue.base) as u32, name: hash(&job.name) as u32 };
        *self.left.entry(kind).or_default() += 1;
    }

    /// Uses up one failed job that this envelope could be a copy of. Returns false when none is left.
    fn take_original(&mut self, queue: &BullQueue, envelope: &DeadBullJob, ordinary_queues: &HashSet<Name>) -> bool {
        let origins = envelope.origin.as_ref().map_or(&queue.sources[..], std::slice::from_ref);
        let may_be_from_any_queue =
            !envelope.names_origin && !origins.iter().any(|base| ordinary_queues.contains(base));
        let fits = |kind: &FailedJobKind| {
            (may_be_from_any_queue || origins.iter().any(|base| hash(base) as u32 == kind.queue))
                && (envelope.name.is_none() || hash(&envelope.name) as u32 == kind.name)
        };
        let error = hash(&envelope.message);
        let same_error =
            FailedJobKind { error, queue: 0, name: 0 }..=FailedJobKind { error, queue: u32::MAX, name: u32::MAX };
        let jobs_left: u32 = self.left.range(same_error.clone()).map(|(_, count)| count).sum();
        if jobs_left <= self.promised.get(&error).copied().unwrap_or(0) {
            return false;
        }
        if may_be_from_any_queue && envelope.name.is_none() {
            *self.promised.entry(error).or_default() += 1;
            return true;
        }
        let Some((_, count)) = self.left.range_mut(same_error).find(|(kind, count)| **count > 0 && fits(kind)) else {
            return false;
        };
        *count -= 1;
        true
    }
}

fn hash(value: &impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}
