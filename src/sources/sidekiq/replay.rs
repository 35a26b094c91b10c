//! Moves dead Sidekiq jobs back to their queues or deletes them, and finds out where replayed jobs are.
//!
//! A replayed job carries its replay id. Sidekiq keeps no record of a success, so dlqd looks for that id in every
//! place where a job can be.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use redis::{Value, cmd, pipe};
use regex::bytes::Regex;
use tokio::sync::OnceCell;

use super::SidekiqSettings;
use super::job::{NOT_A_JOB, REPLAY_FIELD, SidekiqJob};
use super::keys::{ScoredMember, SidekiqKeys, score_at, score_text, scored_members};
use crate::model::Time;
use crate::sources::SourceError;
use crate::sources::polled::{Fate, Moved, SentJob};
use crate::sources::redis::{Connections, ReplyExt, command};

const RETRY_SCRIPT: &str = include_str!("retry.lua");
/// How many members with the same score are searched for a job.
const MAX_TIES: usize = 10_000;
/// A queue that is longer than this is not searched. Its replayed jobs are taken to be waiting until it is shorter.
const MAX_SEARCHED_QUEUE: u64 = 5000;
/// Larger steps need fewer round trips. This many members hold Redis for about a millisecond.
const MEMBERS_PER_STEP: usize = 500;

/// A worker's heartbeat holds the job as a string inside JSON, so the quotes may be escaped.
static REPLAY_ID: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r#"{REPLAY_FIELD}\\?":\\?"([A-Za-z0-9-]+)"#)).expect("the pattern is valid"));

/// Changes the dead set, with the replay credentials.
pub struct JobMover {
    settings: Arc<SidekiqSettings>,
    /// It is opened at first use, so that watching never logs in as that user.
    connection: OnceCell<Connections>,
}

impl JobMover {
    pub fn new(settings: Arc<SidekiqSettings>) -> Self {
        Self { settings, connection: OnceCell::new() }
    }

    pub async fn retry(&self, keys: &SidekiqKeys, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        self.change_each(keys, jobs, |sent, member| {
            let job = SidekiqJob::parse(&member.bytes).for_replay(&sent.replay_id, Time::now()).ok_or(NOT_A_JOB)?;
            let queue = &sent.job.queue;
            let mut script = cmd("EVAL");
            script.arg((RETRY_SCRIPT, 3, keys.key("dead"), queue_key(keys, queue), keys.key("queues")));
            script.arg(&member.bytes).arg(score_text(member.score)).arg(job).arg(queue);
            Ok(script)
        })
        .await
    }

    pub async fn delete(&self, keys: &SidekiqKeys, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        // A job that has died again has other bytes, so the member alone names this death.
        self.change_each(keys, jobs, |_, member| Ok(command("ZREM", keys.key("dead"), &member.bytes))).await
    }

    /// Finds each job's member, and sends the command that `change` makes for it. That must answer 1 or 0.
    async fn change_each(
        &self,
        keys: &SidekiqKeys,
        jobs: &[SentJob],
        change: impl Fn(&SentJob, &ScoredMember) -> Result<redis::Cmd, &'static str>,
    ) -> Result<Vec<Moved>, SourceError> {
        let members = find_members(keys, jobs).await?;
        let mut moves = vec![Moved::NotThere; jobs.len()];
        let mut commands = pipe();
        let mut changed = Vec::new();
        for (index, (sent, member)) in jobs.iter().zip(members).enumerate() {
            match member.map(|member| change(sent, &member)) {
                Some(Ok(command)) => {
                    commands.add_command(command);
                    changed.push(index);
                }
                Some(Err(reason)) => moves[index] = Moved::Left(reason),
                None => {}
            }
        }
        let redis = self.connection.get_or_try_init(|| Connections::open(&self.settings.replay_server)).await?;
        let writer = SidekiqKeys { redis: redis.clone(), namespace: keys.namespace.clone() };
        for (index, reply) in changed.into_iter().zip(writer.run(&mut commands).await?) {
            moves[index] = match reply.number() {
                Some(1) => Moved::Done,
                Some(_) => Moved::NotThere,
                None => Moved::Left("the key of its queue is not a list"),
            };
        }
        Ok(moves)
    }
}

/// The member of each job that is still in the dead set at its position.
async fn find_members(keys: &SidekiqKeys, jobs: &[SentJob]) -> Result<Vec<Option<ScoredMember>>, SourceError> {
    let mut lookups = pipe();
    for position in jobs.iter().map(|sent| sent.job.position).collect::<BTreeSet<_>>() {
        lookups.add_command(keys.range_command("dead", score_at(position), score_at(position), MAX_TIES));
    }
    let mut by_id = foldhash::HashMap::default();
    for member in keys.run(&mut lookups).await?.into_iter().flat_map(scored_members) {
        by_id.insert((SidekiqJob::parse(&member.bytes).id(), member.score.to_bits()), member);
    }
    Ok(jobs.iter().map(|sent| by_id.remove(&(sent.job.id.clone(), score_at(sent.job.position).to_bits()))).collect())
}

fn queue_key(keys: &SidekiqKeys, queue: &str) -> String {
    keys.key(&format!("queue:{queue}"))
}

pub async fn queue_length(keys: &SidekiqKeys, queue: &str) -> Result<u64, SourceError> {
    let mut length = cmd("LLEN");
    length.arg(queue_key(keys, queue));
    Ok(keys.call(length).await?.count().unwrap_or_default())
}

/// Looks for the jobs in the order in which they move: the queue, the workers, and the sets of failed jobs.
pub async fn fates(keys: &SidekiqKeys, jobs: &[SentJob]) -> Result<Vec<Fate>, SourceError> {
    let mut unsearched_queues = BTreeSet::new();
    let mut live_places = pipe();
    for queue in jobs.iter().map(|sent| &sent.job.queue).collect::<BTreeSet<_>>() {
        if queue_length(keys, queue).await? > MAX_SEARCHED_QUEUE {
            unsearched_queues.insert(queue);
        } else {
            live_places.cmd("LRANGE").arg((queue_key(keys, queue), 0, -1));
        }
    }
    for process in keys.names_in("processes").await? {
        // Early releases of Sidekiq 6 have the first name.
        for hash in ["workers", "work"] {
            live_places.cmd("HVALS").arg(keys.key(&format!("{process}:{hash}")));
        }
    }
    let live: HashSet<String> = keys.run(&mut live_places).await?.iter().flat_map(replay_ids_in).collect();
    let mut failed = replay_ids_in_set(keys, "retry").await?;
    failed.extend(replay_ids_in_set(keys, "dead").await?);

    let fate = |sent: &SentJob| {
        if failed.contains(&sent.replay_id) {
            Fate::Failed
        } else if live.contains(&sent.replay_id) || unsearched_queues.contains(&sent.job.queue) {
            Fate::Live
        } else {
            Fate::Missing
        }
    };
    Ok(jobs.iter().map(fate).collect())
}

/// The replay ids of the jobs in a sorted set. Redis does the search, so only replayed jobs cross the network.
async fn replay_ids_in_set(keys: &SidekiqKeys, set: &str) -> Result<HashSet<String>, SourceError> {
    let pattern = format!("*{REPLAY_FIELD}*");
    let mut ids = HashSet::default();
    let mut cursor = "0".to_owned();
    loop {
        let step = command("ZSCAN", keys.key(set), (&cursor, "MATCH", &pattern, "COUNT", MEMBERS_PER_STEP));
        let page = keys.call(step).await?;
        ids.extend(replay_ids_in(page.item(1)));
        cursor = page.item(0).text().unwrap_or("0").to_owned();
        if cursor == "0" {
            return Ok(ids);
        }
    }
}

/// The replay ids in a list of jobs.
fn replay_ids_in(jobs: &Value) -> impl Iterator<Item = String> {
    let matches = jobs.items().iter().filter_map(ReplyExt::bytes).flat_map(|job| REPLAY_ID.captures_iter(job));
    matches.map(|found| String::from_utf8_lossy(&found[1]).into_owned())
}
