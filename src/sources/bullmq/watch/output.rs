//! Collects what the followers of all queues have seen, and commits it to the ledger.
//!
//! A follower writes its facts and its cursor under one lock. So every commit holds both or neither, and a restart
//! goes on exactly where the counts end.

use std::sync::Mutex;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::saved::QueueCursor;
use crate::model::Name;
use crate::sources::{Feed, SourceError};

/// The first death is committed at once, and a flood this often. A shorter interval costs more writes to the disk.
const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
/// With this many facts waiting, followers pause until they are committed. A larger batch holds up the engine longer.
const MAX_PENDING_FACTS: usize = 4000;

pub struct SharedOutput {
    pending: Mutex<PendingOutput>,
    commit_wanted: Notify,
    is_full: watch::Sender<bool>,
}

/// What the next commit will hold.
pub struct PendingOutput {
    pub feed: Feed,
    /// The cursors that have moved, by the queue's base. They are encoded only once, at the commit.
    pub cursors: HashMap<Name, QueueCursor>,
    /// Set it to commit soon although there is no fact. A cursor that only moved can wait.
    pub is_urgent: bool,
}

/// Commits one batch while the caller fills the next.
pub struct BackgroundCommit {
    tasks: TaskTracker,
    running: Option<JoinHandle<Result<(), SourceError>>>,
}

impl SharedOutput {
    pub fn new(feed: Feed) -> Self {
        Self {
            pending: Mutex::new(PendingOutput { feed, cursors: HashMap::default(), is_urgent: false }),
            commit_wanted: Notify::new(),
            is_full: watch::Sender::new(false),
        }
    }

    /// Adds to the next commit. Everything that one call adds is committed together.
    pub fn write(&self, add: impl FnOnce(&mut PendingOutput)) {
        let mut pending = self.pending.lock().unwrap();
        add(&mut pending);
        if pending.is_urgent || pending.feed.pending() > 0 {
            self.commit_wanted.notify_one();
        }
        if pending.feed.pending() >= MAX_PENDING_FACTS {
            self.is_full.send_replace(true);
        }
    }

    /// Waits while the ledger is behind.
    pub async fn wait_for_room(&self) {
        _ = self.is_full.subscribe().wait_for(|is_full| !is_full).await;
    }

    /// Commits whenever there is a reason to. When `finish` is cancelled, it commits once more and returns.
    pub async fn keep_committing(&self, tasks: &TaskTracker, finish: &CancellationToken) -> Result<(), SourceError> {
        let mut commits = BackgroundCommit::new(tasks);
        let mut is_full = self.is_full.subscribe();
        loop {
            let is_last = finish.run_until_cancelled(self.commit_wanted.notified()).await.is_none();
            let next_commit = Instant::now() + COMMIT_INTERVAL;
            commits.start(self.take_batch()).await?;
            commits.finish().await?;
            if is_last {
                return Ok(());
            }
            tokio::select! {
                () = sleep_until(next_commit) => {}
                _ = is_full.wait_for(|is_full| *is_full) => {}
            }
        }
    }

    fn take_batch(&self) -> impl Future<Output = Result<(), SourceError>> + Send + use<> {
        let mut pending = self.pending.lock().unwrap();
        for (base, cursor) in std::mem::take(&mut pending.cursors) {
            pending.feed.save_cursor(QueueCursor::key(&base), &cursor);
        }
        pending.is_urgent = false;
        self.is_full.send_replace(false);
        pending.feed.start_commit()
    }
}

impl BackgroundCommit {
    /// The commits run in `tasks`, so that a session can wait for them even after their caller is gone.
    pub fn new(tasks: &TaskTracker) -> Self {
        Self { tasks: tasks.clone(), running: None }
    }

    /// Waits for the previous commit, and then starts this one.
    pub async fn start(
        &mut self,
        commit: impl Future<Output = Result<(), SourceError>> + Send + 'static,
    ) -> Result<(), SourceError> {
        self.finish().await?;
        self.running = Some(self.tasks.spawn(commit));
        Ok(())
    }

    /// Waits for the commit that is running, if there is one.
    pub async fn finish(&mut self) -> Result<(), SourceError> {
        match self.running.take() {
            Some(commit) => commit.await.unwrap_or(Err(SourceError::Stopping)),
            None => Ok(()),
        }
    }
}
