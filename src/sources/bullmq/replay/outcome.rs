//! Works out how replays ended, for those that the watcher does not report.
//!
//! The watcher reports an outcome when it reads the job's `completed` or `failed` event. It cannot do so for a queue
//! that it does not watch, or when it has missed events since the job was sent.

use foldhash::HashMap;
use redis::{Value, pipe};

use super::{BullMqReplayer, JobReceipt};
use crate::model::{Name, Outcome, Span, Time};
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::bullmq::stream::{JobEvent, StreamEntry, StreamInfo};
use crate::sources::bullmq::watch::QueueCursor;
use crate::sources::redis::{ReplyExt, command, concurrently};
use crate::sources::{Pending, SourceError};

/// How long after a send to begin looking. Most outcomes come from the watcher sooner, which costs Redis nothing.
const WAIT_FOR_WATCHER: Span = Span::from_secs(1);
/// How many of the latest events are searched for the end of a deleted job. More would make each search slower.
const MAX_SEARCHED_EVENTS: u64 = 100_000;
/// How many jobs are looked up in one round trip.
const JOBS_AT_ONCE: usize = 1000;

/// A replay that has no outcome yet.
struct OpenSend {
    /// Its place among the pending items.
    index: usize,
    receipt: JobReceipt,
}

enum SentJobState {
    Ended(Outcome),
    InProgress,
    /// BullMQ deleted the job when it ended, so only the event stream can say how it ended.
    Deleted {
        job_id: Vec<u8>,
    },
}

impl BullMqReplayer {
    /// Returns an outcome for each item. `None` means that it is too early, or that the watcher will report it.
    pub(super) async fn find_outcomes(&self, pending: &[Pending]) -> Result<Vec<Option<Outcome>>, SourceError> {
        let mut outcomes = vec![None; pending.len()];
        let mut by_queue: HashMap<Name, Vec<OpenSend>> = HashMap::default();
        for (index, item) in pending.iter().enumerate() {
            if Time::now() - item.sent_at < WAIT_FOR_WATCHER {
                continue;
            }
            match serde_json::from_str::<JobReceipt>(&item.receipt) {
                Ok(receipt) => by_queue.entry(receipt.queue.clone()).or_default().push(OpenSend { index, receipt }),
                Err(_) => outcomes[index] = Some(Outcome::Unknown),
            }
        }
        if by_queue.is_empty() {
            return Ok(outcomes);
        }
        let saved = self.feed.saved().await?;
        for (base, mut sends) in by_queue {
            let queue = self.discovery.queue(&base);
            let is_watched = self.discovery.is_selected(&queue) && !queue.holds_envelopes;
            if is_watched {
                let Some(text) = saved.get(&QueueCursor::key(&base)) else { continue };
                let Some(cursor) = QueueCursor::read(text)? else { continue };
                sends.retain(|send| send.receipt.event < cursor.no_gap_since);
            }
            self.find_outcomes_in(&queue, &sends, &mut outcomes).await?;
        }
        Ok(outcomes)
    }

    async fn find_outcomes_in(
        &self,
        queue: &BullQueue,
        sends: &[OpenSend],
        outcomes: &mut [Option<Outcome>],
    ) -> Result<(), SourceError> {
        let reads: Vec<_> = sends.iter().map(|send| self.state_of(queue, &send.receipt)).collect();
        let mut deleted = HashMap::default();
        for (send, state) in sends.iter().zip(concurrently(JOBS_AT_ONCE, reads).await?) {
            match state {
                SentJobState::Ended(outcome) => outcomes[send.index] = Some(outcome),
                SentJobState::InProgress => {}
                SentJobState::Deleted { job_id } => {
                    outcomes[send.index] = Some(Outcome::Unknown);
                    deleted.insert(job_id, send);
                }
            }
        }
        let Some(first_send) = deleted.values().map(|send| send.receipt.event).min() else { return Ok(()) };
        let Some(stream) = StreamInfo::read(&self.reader, queue).await? else { return Ok(()) };
        let mut after = first_send.max(stream.id_before_last(MAX_SEARCHED_EVENTS));
        while after < stream.last && !deleted.is_empty() {
            for entry in StreamEntry::read_page(&self.reader, queue, &mut after, stream.last).await? {
                let outcome = match entry.event {
                    JobEvent::Completed { .. } => Outcome::Succeeded,
                    JobEvent::Failed { .. } => Outcome::Failed,
                    _ => continue,
                };
                if let Some(send) = deleted.get(&entry.job_id)
                    && entry.id > send.receipt.event
                {
                    outcomes[send.index] = Some(outcome);
                    deleted.remove(&entry.job_id);
                }
            }
        }
        Ok(())
    }

    async fn state_of(&self, queue: &BullQueue, receipt: &JobReceipt) -> Result<SentJobState, SourceError> {
        let stored = self.reader.call(queue, command("HMGET", queue.key(&receipt.key), "jobId")).await?;
        // Without the receipt's hash, Redis has lost the send itself.
        let Some(job_id) = stored.item(0).bytes() else { return Ok(SentJobState::Ended(Outcome::Unknown)) };
        // The hash is read last. A job that ends between these reads is then seen as in progress or as deleted, and
        // neither gives a wrong outcome.
        let mut commands = pipe();
        commands.add_command(command("ZSCORE", queue.key("completed"), job_id));
        commands.add_command(command("ZSCORE", queue.key("failed"), job_id));
        commands.add_command(command("HMGET", queue.job_key(job_id), "timestamp"));
        let replies = self.reader.run(queue, &mut commands).await?;
        Ok(if replies[0] != Value::Nil {
            SentJobState::Ended(Outcome::Succeeded)
        } else if replies[1] != Value::Nil {
            SentJobState::Ended(Outcome::Failed)
        } else if *replies[2].item(0) != Value::Nil {
            SentJobState::InProgress
        } else {
            SentJobState::Deleted { job_id: job_id.to_vec() }
        })
    }
}
