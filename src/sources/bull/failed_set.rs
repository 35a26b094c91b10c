//! The `failed` set of one Bull queue, as a list for the polled driver.
//!
//! Each member is a job's id, and its score is the time of death in milliseconds. That is also its position.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use redis::{Cmd, pipe};

use super::{BullConnections, replay};
use crate::model::{Finding, Name, Span, Time};
use crate::sources::SourceError;
use crate::sources::bullmq::{BullQueue, DeadBullJob, JobHash, kept_failed_jobs, worst_remove_on_fail};
use crate::sources::polled::{
    DeadList, DeathRef, Entry, Fate, ListInfo, ListOrder, ListSummary, ListedJob, Moved, SentJob,
};
use crate::sources::redis::{ReplyExt, command};

/// Larger pages need fewer round trips. This many ids hold Redis for well under a millisecond.
const PAGE_SIZE: usize = 1000;
/// The fields to read from a job. `data` is last, so that a slice can leave it out.
const JOB_FIELDS: &[&str] = &["opts", "name", "timestamp", "failedReason", "stacktrace", "attemptsMade", "data"];
/// The name that Bull gives to a job that was added without one.
const NO_NAME: &str = "__default__";

const REPLAY_NOTE: &str = "A job that is deleted after its replay, as with removeOnComplete, counts as a success.";

pub struct FailedSet {
    redis: Arc<BullConnections>,
    queue: BullQueue,
    info: ListInfo,
    /// How many failed jobs the `removeOnFail` of the job that was read last keeps. It is `u64::MAX` without a limit.
    size_limit: AtomicU64,
}

impl FailedSet {
    pub fn new(redis: Arc<BullConnections>, mut queue: BullQueue) -> Self {
        // On Bull, a queue with a name such as `jobs-dlq` is an ordinary one.
        queue.holds_envelopes = false;
        let info = ListInfo {
            key: queue.base.to_string(),
            library: "Bull".into(),
            naming: String::new(),
            order: ListOrder::Time,
            page_size: PAGE_SIZE,
            round_trip: redis.reader.master(&queue).round_trip(),
            // Bull moves a job in one step, so a job that is nowhere will not show up again.
            settle: Span::ZERO,
            records_success: true,
            shows_first_failures: false,
            sees: "each job that Bull keeps in its failed set".into(),
            replay_notes: vec![REPLAY_NOTE.into()],
        };
        Self { redis, queue, info, size_limit: AtomicU64::new(u64::MAX) }
    }

    /// The command that lists the first `limit` members whose score is `from` or higher.
    fn range(&self, from: i64, limit: usize) -> Cmd {
        command("ZRANGEBYSCORE", self.queue.key("failed"), (from, "+inf", "WITHSCORES", "LIMIT", 0, limit))
    }

    fn details(&self, mut hash: JobHash) -> ListedJob {
        let payload = hash.take("data").into_bytes().unwrap_or_default();
        let job = DeadBullJob::read(&self.queue, &self.redis.settings.config, &mut hash, None);
        let name = job.name.filter(|name| name != NO_NAME);
        ListedJob {
            // Jobs without a name all go to the queue's one handler.
            job_type: Some(name.unwrap_or_else(|| self.queue.label.to_string())),
            message: job.message,
            stack: job.stack,
            attempts: job.attempts,
            enqueued_at: job.enqueued_at,
            payload,
            ..ListedJob::default()
        }
    }
}

#[async_trait]
impl DeadList for FailedSet {
    fn info(&self) -> &ListInfo {
        &self.info
    }

    fn label(&self, _queue: &str) -> Name {
        self.queue.label.clone()
    }

    async fn queues(&self) -> Result<Vec<String>, SourceError> {
        Ok(vec![self.queue.label.to_string()])
    }

    async fn entries(&self, from: i64, limit: usize) -> Result<Vec<Entry>, SourceError> {
        let reply = self.redis.reader.call(&self.queue, self.range(from, limit)).await?;
        let entry = |pair: &[redis::Value]| {
            let bytes = pair[0].bytes().unwrap_or_default().to_vec();
            let position = pair[1].number().unwrap_or_default();
            let id = String::from_utf8_lossy(&bytes).into_owned();
            let job = DeathRef { queue: self.queue.label.to_string(), id, position };
            Entry { job, died_at: Time::from_millis(position), bytes }
        };
        Ok(reply.items().chunks_exact(2).map(entry).collect())
    }

    async fn summary(&self, up_to: i64) -> Result<ListSummary, SourceError> {
        let failed = self.queue.key("failed");
        let mut commands = pipe();
        commands.add_command(command("ZCOUNT", &failed, ("-inf", format!("({}", up_to.saturating_add(1)))));
        commands.cmd("ZCARD").arg(&failed);
        commands.add_command(self.range(i64::MIN, 1));
        let replies = self.redis.reader.run(&self.queue, &mut commands).await?;
        Ok(ListSummary {
            count: replies[0].count().unwrap_or_default(),
            lowest: replies[2].item(1).number(),
            is_full: replies[1].count() >= Some(self.size_limit.load(Ordering::Relaxed)),
        })
    }

    async fn read(&self, entries: &[Entry], with_payload: bool) -> Result<Vec<Option<ListedJob>>, SourceError> {
        let fields = if with_payload { JOB_FIELDS } else { &JOB_FIELDS[..JOB_FIELDS.len() - 1] };
        let ids = entries.iter().map(|entry| entry.bytes.clone()).collect();
        let hashes = JobHash::fetch(&self.redis.reader, &self.queue, ids, fields).await?;
        if let Some(newest) = hashes.iter().rfind(|hash| hash.exists()) {
            self.size_limit.store(kept_failed_jobs(&newest.options()).unwrap_or(u64::MAX), Ordering::Relaxed);
        }
        Ok(hashes.into_iter().map(|hash| if hash.exists() { Some(self.details(hash)) } else { None }).collect())
    }

    async fn audit(&self) -> Result<Vec<Finding>, SourceError> {
        let depth = self.summary(i64::MAX).await?.count;
        let mut finding = worst_remove_on_fail(&self.redis.reader, &self.queue, depth).await?;
        if let Some(finding) = &mut finding {
            finding.problem += " dlqd cannot count a death that Bull deletes before dlqd has seen it.";
            finding.fix = "Set removeOnFail: false in the Queue's defaultJobOptions, and on each add().".into();
        }
        Ok(finding.into_iter().collect())
    }

    async fn retry(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        replay::change(self.redis.writer().await?, &self.queue, "retry", jobs).await
    }

    async fn delete(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError> {
        replay::change(self.redis.writer().await?, &self.queue, "delete", jobs).await
    }

    async fn fates(&self, jobs: &[SentJob]) -> Result<Vec<Fate>, SourceError> {
        replay::fates(&self.redis.reader, &self.queue, jobs).await
    }

    async fn waiting(&self, _queue: &str) -> Result<Option<u64>, SourceError> {
        let mut commands = pipe();
        commands.cmd("LLEN").arg(self.queue.key("wait"));
        commands.cmd("LLEN").arg(self.queue.key("paused"));
        Ok(self.redis.reader.run(&self.queue, &mut commands).await?.iter().map(ReplyExt::count).sum())
    }
}
