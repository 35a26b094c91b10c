//! The dead set of one Sidekiq namespace, as a list for the polled driver.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use redis::pipe;
use tokio::sync::Mutex;

use super::job::SidekiqJob;
use super::keys::{ScoredMember, SidekiqKeys, position_of, score_at, score_text, scored_members};
use super::replay::JobMover;
use super::retry_set::RetrySetReader;
use super::{SidekiqSettings, audit, replay};
use crate::model::{Finding, Name, Time};
use crate::sources::SourceError;
use crate::sources::polled::{
    DeadList, DeathRef, Entry, Fate, ListInfo, ListOrder, ListSummary, ListedJob, Moved, SentJob,
};
use crate::sources::redis::ReplyExt;

/// A listing returns whole jobs. This many small ones hold Redis for well under a millisecond.
const PAGE_SIZE: usize = 500;
/// What the key of each list starts with. The namespace follows.
const KEY_PREFIX: &str = "dead:";

const REPLAY_NOTES: [&str; 2] = [
    "Sidekiq records no success. A job counts as one when it has left its queue and its worker, and has not failed again.",
    "Jobs skip Sidekiq's client middleware, so the locks of unique-job gems and the counts of batches are not renewed.",
];

pub struct DeadSet {
    pub keys: SidekiqKeys,
    /// The queues whose plain label another library's queue has.
    pub names_in_use: BTreeSet<String>,
    info: ListInfo,
    retry_set: Mutex<RetrySetReader>,
    mover: JobMover,
}

/// The namespace of the list with this key.
pub fn namespace_in_key(key: &str) -> &str {
    key.strip_prefix(KEY_PREFIX).unwrap_or(key)
}

/// Whether a dead set of this size is at its limit. Sidekiq stops one below `dead_max_jobs`, and does not store that
/// setting, so dlqd takes every multiple of 1,000 for a limit.
pub fn is_at_limit(size: u64) -> bool {
    (size + 1).is_multiple_of(1000)
}

impl DeadSet {
    pub fn new(settings: Arc<SidekiqSettings>, keys: SidekiqKeys, names_in_use: BTreeSet<String>) -> Self {
        let info = ListInfo {
            key: format!("{KEY_PREFIX}{}", keys.namespace),
            library: "Sidekiq".into(),
            naming: format!("{names_in_use:?}"),
            order: ListOrder::Time,
            page_size: PAGE_SIZE,
            round_trip: keys.redis.masters()[0].round_trip(),
            settle: settings.config.settle,
            records_success: false,
            shows_first_failures: true,
            sees: "each job in Sidekiq's dead set, and first failures in its retry set".into(),
            replay_notes: REPLAY_NOTES.map(String::from).into(),
        };
        Self { keys, names_in_use, info, retry_set: Mutex::new(RetrySetReader::new()), mover: JobMover::new(settings) }
    }
}

fn entry(member: ScoredMember) -> Entry {
    let job = SidekiqJob::parse(&member.bytes);
    Entry {
        job: DeathRef { queue: job.queue(), id: job.id(), position: position_of(member.score) },
        died_at: Time::from_millis((member.score * 1000.0) as i64),
        bytes: member.bytes,
    }
}

#[async_trait]
impl DeadList for DeadSet {
    fn info(&self) -> &ListInfo {
        &self.info
    }

    fn label(&self, queue: &str) -> Name {
        let label = self.keys.key(queue);
        if self.names_in_use.contains(queue) { format!("sidekiq:{label}").into() } else { label.into() }
    }

    async fn queues(&self) -> Result<Vec<String>, SourceError> {
        self.keys.names_in("queues").await
    }

    async fn entries(&self, from: i64, limit: usize) -> Result<Vec<Entry>, SourceError> {
        let members = self.keys.range("dead", score_at(from), f64::INFINITY, limit).await?;
        Ok(members.into_iter().map(entry).collect())
    }

    async fn summary(&self, up_to: i64) -> Result<ListSummary, SourceError> {
        let dead = self.keys.key("dead");
        let mut commands = pipe();
        commands.cmd("ZCOUNT").arg((&dead, "-inf", score_text(score_at(up_to))));
        commands.cmd("ZCARD").arg(&dead);
        commands.add_command(self.keys.range_command("dead", f64::NEG_INFINITY, f64::INFINITY, 1));
        let mut replies = self.keys.run(&mut commands).await?;
        let oldest = scored_members(replies.pop().unwrap_or_default());
        Ok(ListSummary {
            count: replies[0].count().unwrap_or_default(),
            lowest: oldest.first().map(|member| position_of(member.score)),
            is_full: replies[1].count().is_some_and(is_at_limit),
        })
    }

    async fn read(&self, entries: &[Entry], with_payload: bool) -> Result<Vec<Option<ListedJob>>, SourceError> {
        Ok(entries.iter().map(|entry| Some(SidekiqJob::parse(&entry.bytes).details(with_payload))).collect())
    }

    async fn first_failures(&self) -> Result<Vec<Entry>, SourceError> {
        self.retry_set.lock().await.first_failures(&self.keys).await
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        audit::audit(self).await
    }

    async fn retry(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        self.mover.retry(&self.keys, jobs).await
    }

    async fn delete(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        self.mover.delete(&self.keys, jobs).await
    }

    async fn fates(&self, jobs: &[SentJob]) -> Result<Vec<Fate>, SourceError> {
        replay::fates(&self.keys, jobs).await
    }

    async fn waiting(&self, queue: &str) -> Result<Option<u64>, SourceError> {
        replay::queue_length(&self.keys, queue).await.map(Some)
    }
}
