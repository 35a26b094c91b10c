//! What a job library must provide to be watched and replayed by the polled driver.
//!
//! A `Library` connects and gives a `Finder`. That finds the library's `DeadList`s on the server. A list is a sorted
//! set or a table of dead jobs, and may hold the jobs of many queues. The driver keeps all the state.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;

use crate::model::{Finding, Name, Span, Time};
use crate::sources::SourceError;

/// A job library, or a family of them, with the address of its server.
#[async_trait]
pub trait Library: Send + Sync {
    /// The name that users see, such as "Sidekiq".
    fn name(&self) -> &'static str;

    /// Opens a new connection with the credentials for watching.
    async fn connect(&self) -> Result<Box<dyn Finder>, SourceError>;
}

/// Finds the lists on one connection.
#[async_trait]
pub trait Finder: Send {
    /// Returns every list that is known to exist now, also those of earlier calls.
    /// It fails when the connection is no longer the right one, as after a failover.
    async fn find(&mut self, search: ListSearch<'_>) -> Result<FoundLists, SourceError>;

    /// Finds the settings of the server itself that can lose dead jobs. It is called only if there is a list.
    async fn audit(&mut self) -> Result<Vec<Finding>, SourceError> {
        Ok(Vec::new())
    }
}

/// How much work one call of `Finder::find` should do.
#[derive(Clone, Copy, PartialEq)]
pub enum ListSearch<'a> {
    /// One cheap step. A watcher repeats it every few seconds.
    Routine,
    /// The whole search, however long it takes.
    Complete,
    /// Only the list with this key is wanted.
    Only(&'a str),
}

pub struct FoundLists {
    pub lists: Vec<Arc<dyn DeadList>>,
    /// False until the finder has looked everywhere once.
    pub is_complete: bool,
}

/// The dead jobs of one sorted set or table, in order of their positions.
#[async_trait]
pub trait DeadList: Send + Sync {
    fn info(&self) -> &ListInfo;

    /// The name under which users see one of the list's queues.
    fn label(&self, queue: &str) -> Name {
        queue.into()
    }

    /// The queues that exist, even if they have no dead job.
    async fn queues(&self) -> Result<Vec<String>, SourceError>;

    /// The first `limit` entries whose position is `from` or higher, in order of position.
    async fn entries(&self, from: i64, limit: usize) -> Result<Vec<Entry>, SourceError>;

    /// Describes the entries whose position is `up_to` or lower.
    async fn summary(&self, up_to: i64) -> Result<ListSummary, SourceError>;

    /// Reads the job of each entry. `None` means that it has left the list since it was listed.
    /// The payload may be left out unless `with_payload` is true.
    async fn read(&self, entries: &[Entry], with_payload: bool) -> Result<Vec<Option<ListedJob>>, SourceError>;

    /// How many jobs ended, well or badly, since the previous call. The first call only starts the count.
    async fn finished(&self) -> Result<Vec<FinishedJobs>, SourceError> {
        Ok(Vec::new())
    }

    /// Jobs that have failed once and wait for their first retry. The driver drops those that it has seen before.
    /// It is called only if `ListInfo::shows_first_failures` is set, and the list limits its own cost.
    async fn first_failures(&self) -> Result<Vec<Entry>, SourceError> {
        Ok(Vec::new())
    }

    /// Finds the settings that can lose this list's jobs, or that make it slow to watch.
    async fn audit(&self) -> Result<Vec<Finding>, SourceError>;

    /// Why no job of this list can be replayed now, if that is so.
    async fn replay_obstacle(&self) -> Result<Option<String>, SourceError> {
        Ok(None)
    }

    /// Gives each job one more attempt, with the replay credentials. Each move must be atomic, and must happen only if
    /// the job is still dead at that position.
    async fn retry(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError>;

    /// Deletes each job with the replay credentials, if it is still dead at that position.
    async fn delete(&self, jobs: &[SentJob]) -> Result<Vec<Moved>, SourceError>;

    /// What has become of each job that `retry` moved.
    async fn fates(&self, jobs: &[SentJob]) -> Result<Vec<Fate>, SourceError>;

    /// How many jobs wait for a worker in this queue, where that can be known.
    async fn waiting(&self, queue: &str) -> Result<Option<u64>, SourceError>;
}

/// The fixed facts about a list.
pub struct ListInfo {
    /// The name of the list within its source, such as `sidekiq` or `river/public`. It is stored, and never changes.
    pub key: String,
    /// The library's name as users see it.
    pub library: String,
    /// Any text that changes whenever `DeadList::label` does. The queues with the old labels are then reported as gone.
    pub naming: String,
    pub order: ListOrder,
    /// How many entries one request may list.
    pub page_size: usize,
    /// The time that the network adds to each request. It does not count as load on the server.
    pub round_trip: Duration,
    /// How long a replayed job must stay `Fate::Missing` to count as a success.
    pub settle: Span,
    /// False when a job that succeeds leaves no trace, so that success must be inferred.
    pub records_success: bool,
    pub shows_first_failures: bool,
    /// What dlqd can see, as a phrase for `QueueState::sees`.
    pub sees: String,
    /// Sentences for the person who approves a replay.
    pub replay_notes: Vec<String>,
}

/// What the positions in a list are made from.
#[derive(Clone, Copy, PartialEq)]
pub enum ListOrder {
    /// The time of death. A worker with a fast clock can put an entry far ahead of the others.
    Time,
    /// A counter, such as a serial column.
    Sequence,
}

/// Names one death of a job. It holds a user's id, so it is stored only in encrypted form.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
pub struct DeathRef {
    /// The queue, as the library names it.
    pub queue: String,
    /// The job's id. It stays the same when the job dies again.
    pub id: String,
    /// The place in the list. A later death usually has a higher one, and two jobs may share one.
    pub position: i64,
}

/// One dead job as a listing shows it.
pub struct Entry {
    pub job: DeathRef,
    pub died_at: Time,
    /// Whatever else the listing returned that `DeadList::read` needs. It may be empty.
    pub bytes: Vec<u8>,
}

pub struct ListSummary {
    pub count: u64,
    /// The lowest position, if there is an entry.
    pub lowest: Option<i64>,
    /// True when the whole list is at a limit, so that each new death deletes the oldest.
    pub is_full: bool,
}

/// The details of a dead job. They are not masked, so never store or log them.
#[derive(Default)]
pub struct ListedJob {
    pub job_type: Option<String>,
    pub error_class: Option<String>,
    pub message: Option<String>,
    pub stack: Option<String>,
    pub attempts: Option<u32>,
    pub enqueued_at: Option<Time>,
    pub first_failed_at: Option<Time>,
    /// The JSON that the user's lookups lead into.
    pub payload: Vec<u8>,
    /// Why this job cannot be replayed.
    pub obstacle: Option<&'static str>,
}

/// A number of jobs of one type that have ended.
pub struct FinishedJobs {
    pub queue: String,
    pub job_type: Option<String>,
    pub count: u64,
}

/// A job that a replay or a dismissal deals with.
pub struct SentJob {
    pub job: DeathRef,
    /// A unique id of letters, digits and hyphens.
    pub replay_id: String,
}

/// The result of retrying or deleting one job.
#[derive(Clone, Copy)]
pub enum Moved {
    Done,
    /// It is no longer dead at that position.
    NotThere,
    /// It is still in the list, for this reason.
    Left(&'static str),
}

/// Where a replayed job is now.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// It waits or runs.
    Live,
    Succeeded,
    Failed,
    /// It is nowhere. If it stays so, it has succeeded and was deleted.
    Missing,
    /// It has ended in a way that says nothing about the replay, such as being cancelled.
    Unknown,
}
