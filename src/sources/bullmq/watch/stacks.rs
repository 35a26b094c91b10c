//! Supplies the stack trace of a job that was deleted before dlqd could read it.
//!
//! A `failed` event holds only the error's message, and the stack is in the job's hash. With `removeOnFail: 5`, a
//! burst of deaths deletes most hashes at once. A cause depends on the stack, so one error would become two causes:
//! one with a stack and one without. To prevent that, a deleted job gets the stack of another job of the same queue
//! and type whose message differs only in its variable parts, such as ids.

use std::sync::Mutex;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use crate::model::{CauseId, Failure, Name};
use crate::sources::bullmq::dead_job::DeadBullJob;
use crate::sources::bullmq::job::JobHash;
use crate::sources::bullmq::listing::ids_in;
use crate::sources::bullmq::queue::BullQueue;
use crate::sources::redis::{Connections, command};
use crate::sources::{Feed, SourceConfig, SourceError};

/// When the remembered stacks reach this size, all are dropped. More would keep rare errors for longer.
const MAX_REMEMBERED_BYTES: usize = 2 << 20;
/// Longer messages are not compared. They are rare, and each comparison would hold up all followers.
const MAX_MESSAGE_BYTES: usize = 16 << 10;
/// How many of the newest failed jobs are read in search of a stack. More would find rarer errors, at more cost.
const JOBS_TO_SEARCH: i64 = 50;
/// The shortest time between two searches of one queue. With `removeOnFail: true`, no search ever finds anything.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// The latest stack of each kind of error, for all queues. It is not masked, and stays in memory only.
pub struct StackMemory(Mutex<RememberedStacks>);

struct RememberedStacks {
    /// A feed for its classifier. Nothing is written to it.
    feed: Feed,
    examples: HashMap<ErrorKey, StackExample>,
    bytes: usize,
    /// When each queue was last searched, by its base. Only recent searches are kept.
    searched_at: HashMap<Name, Instant>,
}

#[derive(PartialEq, Eq, Hash)]
struct ErrorKey {
    queue: Name,
    job_name: Option<String>,
    /// The cause that the message has without any stack.
    cause_of_message: CauseId,
}

struct StackExample {
    message: String,
    stack: String,
}

impl StackMemory {
    pub fn new(feed: Feed) -> Self {
        Self(Mutex::new(RememberedStacks {
            feed,
            examples: HashMap::default(),
            bytes: 0,
            searched_at: HashMap::default(),
        }))
    }

    /// Remembers the stacks that these jobs have, and gives one to each deleted job where it can.
    pub async fn fill_in(
        &self,
        config: &SourceConfig,
        redis: &Connections,
        queue: &BullQueue,
        jobs: &mut [DeadBullJob],
    ) -> Result<(), SourceError> {
        if jobs.is_empty() {
            return Ok(());
        }
        {
            let mut stacks = self.0.lock().unwrap();
            stacks.remember(queue, jobs);
            if stacks.lend(queue, jobs) || !stacks.may_search(queue) {
                return Ok(());
            }
        }
        // The jobs that survived may be so new that their events have not been read yet.
        let newest = redis.call(queue, command("ZRANGE", queue.key("failed"), (-JOBS_TO_SEARCH, -1))).await?;
        let fields = &["name", "failedReason", "stacktrace"];
        let mut hashes = JobHash::fetch(redis, queue, ids_in(vec![newest]).collect(), fields).await?;
        let survivors: Vec<_> = hashes.iter_mut().map(|hash| DeadBullJob::read(queue, config, hash, None)).collect();

        let mut stacks = self.0.lock().unwrap();
        stacks.remember(queue, &survivors);
        stacks.lend(queue, jobs);
        Ok(())
    }
}

impl RememberedStacks {
    fn remember(&mut self, queue: &BullQueue, jobs: &[DeadBullJob]) {
        for job in jobs {
            let (Some(message), Some(stack)) = (&job.message, &job.stack) else { continue };
            if self.bytes > MAX_REMEMBERED_BYTES {
                self.examples.clear();
                self.bytes = 0;
            }
            let Some(key) = self.key(queue, job) else { continue };
            let example = StackExample { message: message.clone(), stack: stack.clone() };
            self.bytes += example.size();
            if let Some(replaced) = self.examples.insert(key, example) {
                self.bytes -= replaced.size();
            }
        }
    }

    /// Gives a stack to each deleted job that has none. Returns true if none is left without.
    fn lend(&mut self, queue: &BullQueue, jobs: &mut [DeadBullJob]) -> bool {
        let mut all_have_stacks = true;
        for job in jobs.iter_mut().filter(|job| job.is_deleted && job.stack.is_none()) {
            let Some(key) = self.key(queue, job) else { continue };
            let message = job.message.as_deref().unwrap_or_default();
            // A stack begins with its own message, which is replaced by this job's.
            job.stack = self.examples.get(&key).map(|example| example.stack.replacen(&example.message, message, 1));
            all_have_stacks &= job.stack.is_some();
        }
        all_have_stacks
    }

    /// Whether the queue may be searched now. If so, the search is noted.
    fn may_search(&mut self, queue: &BullQueue) -> bool {
        self.searched_at.retain(|_, at| at.elapsed() < SEARCH_INTERVAL);
        if self.searched_at.contains_key(&queue.base) {
            return false;
        }
        self.searched_at.insert(queue.base.clone(), Instant::now());
        true
    }

    /// Returns `None` for a job whose message is missing or too long.
    fn key(&mut self, queue: &BullQueue, job: &DeadBullJob) -> Option<ErrorKey> {
        let message = job.message.as_deref().filter(|message| message.len() <= MAX_MESSAGE_BYTES)?;
        let failure = Failure { message: Some(message), ..Failure::default() };
        Some(ErrorKey {
            queue: queue.base.clone(),
            job_name: job.name.clone(),
            cause_of_message: self.feed.cause_of(&failure),
        })
    }
}

impl StackExample {
    /// Its size in memory, with a rough allowance for its key.
    fn size(&self) -> usize {
        self.message.len() + self.stack.len() + 200
    }
}
