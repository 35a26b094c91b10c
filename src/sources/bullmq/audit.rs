//! The settings with which BullMQ loses dead letters, or dlqd loses sight of them.

use foldhash::{HashMap, HashSet};
use redis::{cmd, pipe};
use serde_json::Value;

use super::contents::{Gauge, Place, ids_in};
use super::discover::Directory;
use super::job::Job;
use super::link::{Link, on};
use super::queue::Queue;
use super::reply::Reply;
use super::stream::{Entry, Event, Info, StreamId};
use crate::model::{Finding, Span, Time};
use crate::sources::SourceError;

/// Options are set on each job, so a few are read from every state.
const JOBS_PER_STATE: usize = 20;
const EVENTS_READ: u64 = 2000;
/// Enough for dlqd to restart.
const WANTED_COVER_SECONDS: f64 = 60.0;
const SHORTEST_STREAM: u64 = 1000;
/// One incident fills a failed set this small.
const SMALLEST_FAILED_SET: u64 = 1000;
/// A long weekend.
const SHORTEST_RETENTION: Span = Span::from_days(4);

const KEEP_FAILED: &str = "Set removeOnFail: false, or a generous { age: 1209600 }, in the Queue's defaultJobOptions, \
                           on each add() and on the Worker.";

pub async fn audit(link: &Link, directory: &Directory) -> Result<Vec<Finding>, SourceError> {
    let queues = directory.all().await?;
    let copied: HashSet<_> = queues.iter().flat_map(|queue| queue.sources.clone()).collect();
    let mut findings = Vec::from_iter(eviction(link).await);
    for queue in &queues {
        let (gauge, meta) = Gauge::read(link, queue, Some(on(queue.key("meta"), "HMGET", "opts.maxLenEvents"))).await?;
        findings.extend(short_stream(queue, gauge.stream, meta.item(0).count()));
        if queue.holds_envelopes {
            continue;
        }
        let by_options = sample(link, queue)
            .await?
            .iter()
            .filter_map(|job| removal(queue, &job.options(), gauge.depth))
            .min_by_key(|finding| finding.advice_only);
        let finding = match (by_options, gauge.stream) {
            (None, Some(info)) => silent_removal(link, queue, info).await?,
            (finding, _) => finding,
        };
        // Where dead jobs are copied to an envelope queue, removing the original is the design.
        findings.extend(finding.map(|finding| if copied.contains(&queue.base) { softened(finding) } else { finding }));
    }
    Ok(findings)
}

fn finding(queue: &str, check: &str, advice_only: bool, problem: String, fix: &str) -> Finding {
    Finding { queue: queue.into(), check: check.into(), advice_only, problem, fix: fix.into() }
}

fn softened(finding: Finding) -> Finding {
    let problem = finding.problem + " Its envelope queue keeps a copy, unless the worker dies before it adds one.";
    Finding { advice_only: true, problem, ..finding }
}

async fn sample(link: &Link, queue: &Queue) -> Result<Vec<Job>, SourceError> {
    let mut commands = pipe();
    for name in ["wait", "paused", "active"] {
        commands.add_command(Place::List(name).head(queue, JOBS_PER_STATE));
    }
    for name in ["failed", "completed", "delayed", "prioritized"] {
        commands.add_command(on(queue.key(name), "ZRANGE", (-(JOBS_PER_STATE as i64), -1)));
    }
    Job::fetch(link, queue, ids_in(link.run(queue, &mut commands).await?).collect(), &["opts"]).await
}

fn removal(queue: &Queue, options: &Value, depth: u64) -> Option<Finding> {
    let setting = &options["removeOnFail"];
    let count = setting.as_u64().or(setting["count"].as_u64()).or((*setting == true).then_some(0));
    let age = setting["age"].as_i64().map(Span::from_secs).filter(|&age| age < SHORTEST_RETENTION);
    let (advice_only, effect) = match (count, age) {
        (Some(0), _) => (false, "deletes a job the moment that it dies, so it can be neither read nor replayed".into()),
        (_, Some(age)) => {
            (false, format!("deletes dead jobs after {}, whether or not anyone has seen them", age.rounded()))
        }
        (Some(count), _) if depth >= count => {
            (false, format!("keeps {count} dead jobs, and each death now deletes the oldest"))
        }
        (Some(count), _) => {
            (count >= SMALLEST_FAILED_SET, format!("keeps {count} dead jobs, and a flood deletes the rest"))
        }
        (None, None) => return None,
    };
    Some(finding(&queue.label, "remove_on_fail", advice_only, format!("removeOnFail {effect}."), KEEP_FAILED))
}

/// The Worker's own `removeOnFail` is stored nowhere. It shows only as deaths whose jobs are gone with no event to say why.
async fn silent_removal(link: &Link, queue: &Queue, info: Info) -> Result<Option<Finding>, SourceError> {
    let mut after = info.id_before_last(EVENTS_READ);
    let mut dead = HashMap::default();
    while after < info.last {
        for entry in Entry::page(link, queue, &mut after, info.last).await? {
            match entry.event {
                Event::Failed { .. } => _ = dead.insert(entry.job, entry.id),
                Event::Cleaned => dead.clear(),
                _ => _ = dead.remove(&entry.job),
            }
        }
    }
    let jobs = Job::fetch(link, queue, dead.keys().cloned().collect(), &["timestamp"]).await?;
    // What a person removed or replayed meanwhile is not lost.
    for entry in Entry::page(link, queue, &mut after, StreamId::MAX).await? {
        dead.retain(|id, _| entry.event != Event::Cleaned && *id != entry.job);
    }
    let lately = |job: &&Job| {
        dead.get(&job.id).is_some_and(|&id| Time::now() - link.master(queue).time_of(id) < SHORTEST_RETENTION)
    };
    let gone = jobs.iter().filter(lately).filter(|job| !job.exists()).count();
    let problem = format!(
        "removeOnFail, on the jobs or on the Worker, has deleted {gone} of the last {} dead jobs, \
         which can be neither read nor replayed.",
        jobs.len()
    );
    Ok((gone > 0).then(|| finding(&queue.label, "remove_on_fail", false, problem, KEEP_FAILED)))
}

fn short_stream(queue: &Queue, info: Option<Info>, max_length: Option<u64>) -> Option<Finding> {
    let length = info.map_or(0, |info| info.length);
    let (holds, needed) = match (info.and_then(|info| info.cover_seconds()), max_length) {
        (Some(cover), _) if cover < WANTED_COVER_SECONDS => {
            (format!("the last {cover:.1} s"), (length as f64 * 2.0 * WANTED_COVER_SECONDS / cover.max(0.25)) as u64)
        }
        (_, Some(max_length)) if max_length < SHORTEST_STREAM => (format!("{max_length} events"), 0),
        _ => return None,
    };
    let problem = format!(
        "The event stream holds only {holds}. While dlqd restarts or is cut off, it misses replays, and deaths whose jobs are removed."
    );
    let fix = format!(
        "Pass streams: {{ events: {{ maxLen: {} }} }} to every new Queue() for this queue; one without it resets the length. \
         An event takes about 50 bytes.",
        needed.max(1).next_multiple_of(10_000)
    );
    Some(finding(&queue.label, "short_event_stream", false, problem, &fix))
}

/// Skipped where the user may not run INFO.
async fn eviction(link: &Link) -> Option<Finding> {
    for master in link.masters() {
        let mut ask = cmd("INFO");
        ask.arg("memory");
        let info = master.call(ask).await.ok()?;
        let value = |name| info.text()?.lines().find_map(|line: &str| line.strip_prefix(name));
        if let Some(policy) = value("maxmemory_policy:").filter(|policy| policy.starts_with("allkeys"))
            && value("maxmemory:") != Some("0")
        {
            let problem =
                format!("maxmemory-policy is {policy}: when memory is full, Redis deletes jobs and whole failed sets.");
            return Some(finding("*", "key_eviction", false, problem, "CONFIG SET maxmemory-policy noeviction"));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_removal_that_bites_is_more_than_advice() {
        let queue = Queue::named("jobs", &Default::default());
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
            let found = removal(&queue, &json!({"removeOnFail": setting}), depth);
            assert_eq!(found.map(|finding| finding.advice_only), advice_only, "{setting}");
        }
    }
}
