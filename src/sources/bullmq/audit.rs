//! `dlqd audit` on BullMQ: finds the settings with which BullMQ deletes dead letters, or dlqd misses them.

use foldhash::{HashMap, HashSet};
use redis::pipe;
use serde_json::Value;

use super::discover::Discovery;
use super::job::JobHash;
use super::listing::{Collection, ids_in};
use super::queue::BullQueue;
use super::snapshot::QueueSnapshot;
use super::stream::{JobEvent, StreamEntry, StreamId, StreamInfo};
use crate::model::{Finding, Name, Span, Time};
use crate::sources::SourceError;
use crate::sources::redis::{Connections, ReplyExt, check_eviction, command, concurrently};

/// More would finish sooner over a slow link. Each holds up to `EVENTS_TO_READ` events in memory.
const QUEUES_AT_ONCE: usize = 32;
/// Options are set on each job, so some jobs are read from every state. More would find rarer job types.
const JOBS_PER_STATE: usize = 20;
/// How many of the latest events are searched for deleted jobs. More would find rarer deletions.
const EVENTS_TO_READ: u64 = 2000;
/// A stream should span this long, so that dlqd can restart without missing events.
const WANTED_COVER_SECONDS: f64 = 60.0;
/// One burst of a few hundred jobs overflows a shorter stream.
const SHORTEST_STREAM: u64 = 1000;
/// One incident fills a smaller failed set.
const SMALLEST_FAILED_SET: u64 = 1000;
/// Dead letters should outlast a long weekend.
const SHORTEST_RETENTION: Span = Span::from_days(4);

const KEEP_FAILED_JOBS: &str = "Set removeOnFail: false, or a generous { age: 1209600 }, in the Queue's \
                                defaultJobOptions, on each add() and on the Worker.";

pub async fn audit(redis: &Connections, discovery: &Discovery) -> Result<Vec<Finding>, SourceError> {
    let queues = discovery.all().await?;
    let with_envelope_queue: HashSet<Name> = queues.iter().flat_map(|queue| queue.sources.clone()).collect();
    let mut findings = Vec::from_iter(check_eviction(redis).await);
    let audits: Vec<_> =
        queues.iter().map(|queue| audit_queue(redis, queue, with_envelope_queue.contains(&queue.base))).collect();
    findings.extend(concurrently(QUEUES_AT_ONCE, audits).await?.into_iter().flatten());
    Ok(findings)
}

async fn audit_queue(
    redis: &Connections,
    queue: &BullQueue,
    has_envelope_queue: bool,
) -> Result<Vec<Finding>, SourceError> {
    let read_max_length = command("HMGET", queue.key("meta"), "opts.maxLenEvents");
    let (snapshot, max_length) = QueueSnapshot::read(redis, queue, Some(read_max_length)).await?;
    let mut findings = Vec::from_iter(check_stream_length(queue, snapshot.stream, max_length.item(0).count()));
    if queue.holds_envelopes {
        return Ok(findings);
    }
    let mut removal = worst_remove_on_fail(redis, queue, snapshot.depth).await?;
    if removal.is_none()
        && let Some(stream) = snapshot.stream
    {
        removal = check_deleted_jobs(redis, queue, stream).await?;
    }
    // Where dead jobs are copied to an envelope queue, the application removes the originals on purpose.
    if has_envelope_queue && let Some(finding) = &mut removal {
        finding.advice_only = true;
        finding.problem += " Its envelope queue keeps a copy, unless the worker dies before it adds one.";
    }
    findings.extend(removal);
    Ok(findings)
}

fn finding(queue: &str, check: &str, problem: String, fix: &str) -> Finding {
    Finding { queue: queue.into(), check: check.into(), advice_only: false, problem, fix: fix.into() }
}

/// Reads the options of a few jobs in each state.
pub async fn sample_jobs(redis: &Connections, queue: &BullQueue) -> Result<Vec<JobHash>, SourceError> {
    let mut commands = pipe();
    for name in ["wait", "paused", "active"] {
        commands.add_command(Collection::List(name).oldest(queue, JOBS_PER_STATE));
    }
    for name in ["failed", "completed", "delayed", "prioritized"] {
        commands.add_command(command("ZRANGE", queue.key(name), (-(JOBS_PER_STATE as i64), -1)));
    }
    let ids = ids_in(redis.run(queue, &mut commands).await?).collect();
    JobHash::fetch(redis, queue, ids, &["opts"]).await
}

/// Checks the `removeOnFail` option of a few jobs, and returns the worst finding.
pub async fn worst_remove_on_fail(
    redis: &Connections,
    queue: &BullQueue,
    depth: u64,
) -> Result<Option<Finding>, SourceError> {
    let jobs = sample_jobs(redis, queue).await?;
    let removals = jobs.iter().filter_map(|job| check_remove_on_fail(queue, &job.options(), depth));
    Ok(removals.min_by_key(|finding| finding.advice_only))
}

/// How many failed jobs a job's `removeOnFail` keeps. It can be `true`, a count, or an object with a count and an age.
pub fn kept_failed_jobs(options: &Value) -> Option<u64> {
    let setting = &options["removeOnFail"];
    if *setting == true { Some(0) } else { setting.as_u64().or(setting["count"].as_u64()) }
}

fn check_remove_on_fail(queue: &BullQueue, options: &Value, depth: u64) -> Option<Finding> {
    let kept_count = kept_failed_jobs(options);
    let short_age =
        options["removeOnFail"]["age"].as_i64().map(Span::from_secs).filter(|&age| age < SHORTEST_RETENTION);
    let mut advice_only = false;
    let effect = match (kept_count, short_age) {
        (Some(0), _) => "deletes a job the moment that it dies, so it can be neither read nor replayed".into(),
        (_, Some(age)) => format!("deletes dead jobs after {}, whether or not anyone has seen them", age.rounded()),
        (Some(count), _) if depth >= count => format!("keeps {count} dead jobs, and each death now deletes the oldest"),
        (Some(count), _) => {
            advice_only = count >= SMALLEST_FAILED_SET;
            format!("keeps {count} dead jobs, and a flood deletes the rest")
        }
        (None, None) => return None,
    };
    let problem = format!("removeOnFail {effect}.");
    Some(Finding { advice_only, ..finding(&queue.label, "remove_on_fail", problem, KEEP_FAILED_JOBS) })
}

/// Looks for jobs that failed lately and are gone, with no event to say why.
/// This is the only trace of a `removeOnFail` on the Worker, since Redis does not store a Worker's options.
async fn check_deleted_jobs(
    redis: &Connections,
    queue: &BullQueue,
    stream: StreamInfo,
) -> Result<Option<Finding>, SourceError> {
    // The jobs whose latest event is `failed`, each with the id of that event.
    let mut dead = HashMap::default();
    let mut after = stream.id_before_last(EVENTS_TO_READ);
    while after < stream.last {
        for entry in StreamEntry::read_page(redis, queue, &mut after, stream.last).await? {
            match entry.event {
                JobEvent::Failed { .. } => _ = dead.insert(entry.job_id, entry.id),
                JobEvent::Cleaned { .. } => dead.clear(),
                _ => _ = dead.remove(&entry.job_id),
            }
        }
    }
    let jobs = JobHash::fetch(redis, queue, dead.keys().cloned().collect(), &["timestamp"]).await?;
    if jobs.iter().all(JobHash::exists) {
        return Ok(None);
    }
    // A job that someone removed or replayed during this check was not lost.
    for entry in StreamEntry::read_page(redis, queue, &mut after, StreamId::MAX).await? {
        match entry.event {
            JobEvent::Cleaned { .. } => dead.clear(),
            _ => _ = dead.remove(&entry.job_id),
        }
    }
    let died_lately = |job: &JobHash| {
        dead.get(&job.id).is_some_and(|&id| Time::now() - redis.master(queue).time_of(id) < SHORTEST_RETENTION)
    };
    let deleted = jobs.iter().filter(|job| died_lately(job) && !job.exists()).count();
    if deleted == 0 {
        return Ok(None);
    }
    let problem = format!(
        "removeOnFail, on the jobs or on the Worker, has deleted {deleted} of the last {} dead jobs, \
         which can be neither read nor replayed.",
        jobs.len()
    );
    Ok(Some(finding(&queue.label, "remove_on_fail", problem, KEEP_FAILED_JOBS)))
}

fn check_stream_length(queue: &BullQueue, stream: Option<StreamInfo>, max_length: Option<u64>) -> Option<Finding> {
    let length = stream.map_or(0, |stream| stream.length);
    let (holds, needed_length) = match (stream.and_then(|stream| stream.cover_seconds()), max_length) {
        (Some(cover), _) if cover < WANTED_COVER_SECONDS => {
            // Twice the wanted time leaves room for the traffic to grow.
            let events_per_second = length as f64 / cover.max(0.25);
            (format!("the last {cover:.1} s"), (events_per_second * 2.0 * WANTED_COVER_SECONDS) as u64)
        }
        (_, Some(max_length)) if max_length < SHORTEST_STREAM => (format!("{max_length} events"), SHORTEST_STREAM),
        _ => return None,
    };
    let problem = format!(
        "The event stream holds only {holds}. While dlqd restarts or cannot reach Redis, it misses replays, \
         and the deaths of jobs that are then removed."
    );
    let fix = format!(
        "Pass streams: {{ events: {{ maxLen: {} }} }} to every new Queue() for this queue. One without it resets the \
         length. An event takes about 50 bytes.",
        needed_length.max(1).next_multiple_of(10_000)
    );
    Some(finding(&queue.label, "short_event_stream", problem, &fix))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_removal_is_only_advice_while_it_loses_nothing() {
        let queue = BullQueue::named("jobs", &Default::default(), |_| false);
        for (setting, depth, advice_only) in [
            (json!(false), 0, None),
            (json!({"age": 1_209_600}), 0, None),
            (json!(true), 0, Some(false)),
            (json!({"count": 0}), 0, Some(false)),
            (json!({"age": 3600}), 0, Some(false)),
            (json!(100), 0, Some(false)),
            (json!(5000), 10, Some(true)),
            (json!(5000), 5000, Some(false)),
        ] {
            let found = check_remove_on_fail(&queue, &json!({"removeOnFail": setting}), depth);
            assert_eq!(found.map(|finding| finding.advice_only), advice_only, "{setting}");
        }
    }
}
