//! Finds out about the jobs whose `added` event the tracker did not see.

use foldhash::HashSet;
use redis::pipe;

use super::Context;
use super::tracker::Tracker;
use crate::model::{Identity, Span, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::contents::{Place, ids_in};
use crate::sources::bullmq::job::Job;
use crate::sources::bullmq::queue::Queue;
use crate::sources::bullmq::reply::Reply;
use crate::sources::bullmq::stream::{Entry, Event, Info, StreamId};

const MAX_RECALLED_EVENTS: u64 = 20_000;
/// Few jobs run longer.
const LONGEST_RUN: Span = Span::from_mins(1);

/// Rereads the events before the cursor, so that a restart loses no names. It is put off until a job
/// fails, since it would be costly for every queue at once. Answers since when the tracker has seen everything.
pub async fn recall(
    cx: &Context,
    queue: &Queue,
    tracker: &mut Tracker,
    info: Info,
    until: StreamId,
) -> Result<Time, SourceError> {
    let master = cx.live.master(queue);
    let mut longer = Tracker::default();
    let start = Info { last: until.min(info.last), ..info }.id_before_last(MAX_RECALLED_EVENTS);
    let mut after = start;
    while after < until {
        for entry in Entry::page(&cx.live, queue, &mut after, until).await? {
            longer.handle(cx.job_key(queue, &entry.job), &entry.event, master.time_of(entry.id));
        }
    }
    tracker.adopt(longer);
    let from_creation = info.is_whole() && start == StreamId::default();
    Ok(if from_creation { Time::EPOCH } else { master.time_of(info.first.unwrap_or(info.last).max(start)) })
}

/// Reads the hashes of the jobs in `page` that the tracker cannot name. It has seen every event since `seen_since`.
pub async fn look_up(
    cx: &Context,
    queue: &Queue,
    tracker: &mut Tracker,
    page: &[(Identity, Entry)],
    seen_since: Time,
) -> Result<(), SourceError> {
    let mut met = HashSet::default();
    let mut strangers = Vec::new();
    let mut revived = Vec::new();
    let mut started_unseen = 0;
    for (key, entry) in page.iter().filter(|(key, _)| met.insert(*key)) {
        let life = tracker.life(*key);
        match entry.event {
            Event::Added { .. } | Event::Revived { name: Some(_), .. } | Event::Removed => continue,
            Event::Revived { .. } if life.is_none_or(|life| life.running.is_none()) => revived.push(entry.job.clone()),
            _ if life.is_none_or(|life| life.name.is_none()) => strangers.push(entry.job.clone()),
            _ => {}
        }
        started_unseen += usize::from(entry.event == Event::Active && life.is_none_or(|life| !life.whole));
    }
    // The jobs next in line are likely strangers too, and with removeOnComplete or removeOnFail their hashes will not wait.
    if started_unseen > 0 {
        let count = (started_unseen * 4).clamp(100, 2000);
        let mut heads = pipe();
        heads.add_command(Place::List("wait").head(queue, count));
        heads.add_command(Place::Set("prioritized").head(queue, count));
        let next_in_line = ids_in(cx.live.run(queue, &mut heads).await?);
        strangers.extend(next_in_line.filter(|id| tracker.life(cx.job_key(queue, id)).is_none()));
    }
    for job in Job::fetch(&cx.live, queue, strangers, &["name"]).await?.iter().filter(|job| job.exists()) {
        tracker.learn(cx.job_key(queue, &job.id), job.get("name").text(), false);
    }
    let fields = &["name", "timestamp", "failedReason", "opts", "atm", "attemptsMade"];
    for job in Job::fetch(&cx.live, queue, revived, fields).await? {
        tracker.learn(cx.job_key(queue, &job.id), job.get("name").text(), was_running(&job, seen_since));
    }
    Ok(())
}

/// Whether a job that was revived out of the blue was in fact retried, having started before `seen_since`.
fn was_running(job: &Job, seen_since: Time) -> bool {
    let Some(created) = job.get("timestamp").number() else { return Time::now() - seen_since < LONGEST_RUN };
    // A replay deletes the reason, and if it fails again it exceeds the attempts.
    let allowed = job.options()["attempts"].as_u64().unwrap_or_default();
    Time::from_millis(created) < seen_since
        && job.get("failedReason").bytes().is_some()
        && allowed > 1
        && job.attempts().is_some_and(|made| u64::from(made) <= allowed)
}
