//! Finds the names of jobs that were added before dlqd began to read their queue's events.
//!
//! Only the `added` event holds a job's name. For a job whose `added` was not seen, the name comes from earlier
//! events that are still in the stream, or else from the job's hash.

use foldhash::HashSet;
use redis::pipe;

use super::context::WatchContext;
use super::tracker::{JobActivity, JobTracker};
use crate::model::{Identity, Span, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::job::JobHash;
use crate::sources::bullmq::listing::{PRIORITIZED, WAIT, ids_in};
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::stream::{JobEvent, StreamEntry, StreamId, StreamInfo};
use crate::sources::redis::ReplyExt;

/// How many earlier events are reread. More would name older jobs, and delay the first death after a restart.
const MAX_REREAD_EVENTS: u64 = 20_000;
/// Few jobs run longer than this. It decides whether a deleted job could have been running when dlqd started.
const LONGEST_RUN: Span = Span::from_mins(1);
/// The least and the most waiting jobs that are named in advance. More would cost Redis more for each page.
const MIN_NAMED_AHEAD: usize = 100;
const MAX_NAMED_AHEAD: usize = 2000;

/// A page of events, each with the hash that stands for its job.
type HashedPage = [(Identity, StreamEntry)];

/// Whether earlier events are needed to understand this page.
///
/// Rereading them for every queue at the start would be costly. So it waits until a job that was added earlier
/// fails or is retried, or a replay is open.
pub fn needs_earlier_events(tracker: &JobTracker, page: &HashedPage) -> bool {
    let mut added = HashSet::default();
    for (job, entry) in page {
        match entry.event {
            JobEvent::Added { .. } => _ = added.insert(job),
            JobEvent::Failed { .. } if added.contains(job) || tracker.has_complete_history(*job) => {}
            JobEvent::Failed { .. } | JobEvent::Requeued { .. } => return true,
            _ => {}
        }
    }
    tracker.has_replays()
}

/// Rereads the events up to `until` into the tracker. Returns the time since which it has now seen every event.
pub async fn reread_events(
    context: &WatchContext,
    queue: &BullQueue,
    tracker: &mut JobTracker,
    stream: StreamInfo,
    until: StreamId,
) -> Result<Time, SourceError> {
    let master = context.redis.master(queue);
    let start = StreamInfo { last: until.min(stream.last), ..stream }.id_before_last(MAX_REREAD_EVENTS);
    let mut longer_tracker = JobTracker::default();
    let mut after = start;
    while after < until {
        for entry in StreamEntry::read_page(&context.redis, queue, &mut after, until).await? {
            longer_tracker.handle(context.job_hash(queue, &entry.job_id), &entry.event, master.time_of(entry.id));
        }
    }
    tracker.merge(longer_tracker);
    if stream.is_untrimmed() && start == StreamId::default() {
        return Ok(Time::EPOCH);
    }
    Ok(master.time_of(stream.first.unwrap_or(stream.last).max(start)))
}

/// Reads the hashes of the jobs in `page` that the tracker cannot name. It has seen every event since `complete_since`.
pub async fn read_hashes(
    context: &WatchContext,
    queue: &BullQueue,
    tracker: &mut JobTracker,
    page: &HashedPage,
    complete_since: Time,
) -> Result<(), SourceError> {
    let mut unnamed = Vec::new();
    // For these jobs it is not known whether `Requeued` means a replay or an automatic retry.
    let mut requeued = Vec::new();
    let mut unknown_starts = 0;
    let mut jobs_met = HashSet::default();
    for (job, entry) in page {
        let is_first_event_of_job = jobs_met.insert(*job);
        if !is_first_event_of_job {
            continue;
        }
        let history = tracker.history(*job);
        match entry.event {
            JobEvent::Added { .. } | JobEvent::Requeued { name: Some(_), .. } | JobEvent::Removed { .. } => continue,
            JobEvent::Requeued { .. } if history.is_none_or(|history| history.activity == JobActivity::Unknown) => {
                requeued.push(entry.job_id.clone());
            }
            _ if history.is_none_or(|history| history.name.is_none()) => unnamed.push(entry.job_id.clone()),
            _ => {}
        }
        if entry.event == JobEvent::Active && !tracker.has_complete_history(*job) {
            unknown_starts += 1;
        }
    }
    // The jobs that are next in line are probably unnamed too. They are read now, because `removeOnComplete` and
    // `removeOnFail` delete a hash as soon as its job ends.
    if unknown_starts > 0 {
        let count = (unknown_starts * 4).clamp(MIN_NAMED_AHEAD, MAX_NAMED_AHEAD);
        let mut commands = pipe();
        commands.add_command(WAIT.oldest(queue, count));
        commands.add_command(PRIORITIZED.oldest(queue, count));
        let next_in_line = ids_in(context.redis.run(queue, &mut commands).await?);
        unnamed.extend(next_in_line.filter(|id| tracker.history(context.job_hash(queue, id)).is_none()));
    }
    for hash in JobHash::fetch(&context.redis, queue, unnamed, &["name"]).await? {
        if hash.exists() {
            tracker.learn(context.job_hash(queue, &hash.id), hash.get("name").text(), JobActivity::Unknown);
        }
    }
    let fields = &["name", "timestamp", "failedReason", "opts", "atm", "attemptsMade"];
    for hash in JobHash::fetch(&context.redis, queue, requeued, fields).await? {
        let activity = if was_running(&hash, complete_since) { JobActivity::Running } else { JobActivity::Unknown };
        tracker.learn(context.job_hash(queue, &hash.id), hash.get("name").text(), activity);
    }
    Ok(())
}

/// Whether a requeued job had been running since before `complete_since`. If so, it was retried and not replayed.
fn was_running(hash: &JobHash, complete_since: Time) -> bool {
    let Some(created) = hash.get("timestamp").number() else { return Time::now() - complete_since < LONGEST_RUN };
    // A replay deletes `failedReason`. If the replayed job fails again, it has run more often than its options allow.
    let allowed_attempts = hash.options()["attempts"].as_u64().unwrap_or_default();
    Time::from_millis(created) < complete_since
        && hash.get("failedReason").bytes().is_some()
        && allowed_attempts > 1
        && hash.attempts().is_some_and(|attempts| u64::from(attempts) <= allowed_attempts)
}
