//! Watches a broker: polls the management API, and passes each vhost's snapshot to a task of its own.
//!
//! That task is `vhost`. It uses `plan` to decide which dead letter queues (DLQs) may have a tap, and `tapping` to
//! create and remove the taps. `dlq` counts the deaths of one DLQ, from its tap or else from rises in its depth.
//! Where the user allows it, `peeking` reads a DLQ that has no tap.

mod copies;
mod cursor;
mod dlq;
mod opening;
mod peeking;
mod placement;
mod plan;
mod steady;
mod tap;
mod tapping;
mod vhost;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use cursor::DlqCursor;
pub use dlq::queue_state;
pub use peeking::{depth_obstacle, peek_visibility};
pub use placement::{Fit, TapPlacement};
pub use plan::{TapPlanner, Visibility};
pub use tap::{DURABLE_PREFIX, is_lasting_tap, watched_queue};
pub use vhost::BODY_LIMIT;

use self::vhost::{VhostPoll, VhostWatcher};
use super::RabbitMq;
use super::topology::Vhost;
use crate::sources::{Feed, SourceError};

/// How long working taps are kept while the management API fails. The API is slowest in a storm of dead letters, and
/// it hangs for up to 75 seconds when a node of a cluster freezes. Meanwhile depths are not updated.
const API_GRACE: Duration = Duration::from_secs(90);
/// The pause before the API is tried again during that time.
const API_RETRY: Duration = Duration::from_secs(1);
/// How long the vhosts' tasks may take to remove their taps when the watch ends. It delays dlqd's exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(4);

/// The poller's handle on the task of one vhost.
struct VhostTask {
    polls: mpsc::Sender<VhostPoll>,
    has_taps: Arc<AtomicBool>,
}

struct Poller<'a> {
    source: &'a RabbitMq,
    feed: &'a mut Feed,
    stop: &'a CancellationToken,
    /// By the name of the vhost.
    vhost_tasks: BTreeMap<String, VhostTask>,
    running: JoinSet<Result<(), SourceError>>,
}

pub async fn watch(source: &RabbitMq, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
    let mut poller = Poller { source, feed, stop, vhost_tasks: BTreeMap::new(), running: JoinSet::new() };
    let mut result = stop.run_until_cancelled(poller.run()).await.unwrap_or(Ok(()));
    // A task whose handle is dropped removes its taps and ends.
    poller.vhost_tasks.clear();
    let join_all = async {
        while let Some(joined) = poller.running.join_next().await {
            if let Ok(Err(error)) = joined
                && !stop.is_cancelled()
            {
                result = Err(error);
            }
        }
    };
    _ = timeout(SHUTDOWN_TIMEOUT, join_all).await;
    result
}

impl Poller<'_> {
    async fn run(&mut self) -> Result<(), SourceError> {
        self.resume_saved_vhosts().await?;
        let mut answered_at = Instant::now();
        loop {
            let pause = match self.source.vhosts().await {
                Ok(vhosts) => {
                    self.pass_on(vhosts).await?;
                    answered_at = Instant::now();
                    self.source.settings.config().poll.duration()
                }
                Err(SourceError::Unavailable(_)) if self.has_taps() && answered_at.elapsed() < API_GRACE => API_RETRY,
                Err(error) => return Err(error),
            };
            tokio::select! {
                () = sleep(pause) => {}
                Some(joined) = self.running.join_next() => joined.map_err(|_| task_stopped())??,
            }
        }
    }

    /// Starts a task for each vhost in which an earlier watch knew a DLQ.
    async fn resume_saved_vhosts(&mut self) -> Result<(), SourceError> {
        let saved = self.feed.saved().await?;
        self.source.awaited().restore(&saved)?;
        let mut by_vhost = BTreeMap::<String, Vec<_>>::new();
        for (label, cursor) in DlqCursor::load_all(&saved)? {
            by_vhost.entry(cursor.vhost.clone()).or_default().push((label, cursor));
        }
        for (vhost, cursors) in by_vhost {
            let mut watcher = VhostWatcher::new(self.source.clone(), self.feed.fork());
            watcher.resume(&vhost, cursors, &saved)?;
            self.start_task(vhost, watcher);
        }
        Ok(())
    }

    /// Gives each task its snapshot, and waits for them all. So the source is up only once the taps are bound.
    async fn pass_on(&mut self, mut vhosts: Vec<Vhost>) -> Result<(), SourceError> {
        let is_deleted = |name: &&String| vhosts.iter().all(|vhost| vhost.name != **name);
        let deleted: Vec<_> = self.vhost_tasks.keys().filter(is_deleted).cloned().collect();
        // The task of a deleted vhost gets one empty snapshot, so that it reports its queues as gone.
        vhosts.extend(deleted.iter().map(|name| Vhost { name: name.clone(), ..Vhost::default() }));
        self.source.turns.drop_unused(|label| vhosts.iter().any(|vhost| vhost.labelled(label).is_some()));
        let mut completions = Vec::new();
        for vhost in vhosts {
            if !self.vhost_tasks.contains_key(&vhost.name) {
                self.start_task(vhost.name.clone(), VhostWatcher::new(self.source.clone(), self.feed.fork()));
            }
            let (done, completion) = oneshot::channel();
            let task = &self.vhost_tasks[&vhost.name];
            task.polls.send(VhostPoll { vhost, done }).await.map_err(|_| task_stopped())?;
            completions.push(completion);
        }
        for completion in completions {
            completion.await.map_err(|_| task_stopped())?;
        }
        self.vhost_tasks.retain(|name, _| !deleted.contains(name));
        self.feed.up();
        self.feed.commit().await
    }

    fn start_task(&mut self, vhost: String, watcher: VhostWatcher) {
        let (polls, incoming) = mpsc::channel(1);
        self.vhost_tasks.insert(vhost, VhostTask { polls, has_taps: watcher.has_taps.clone() });
        self.running.spawn(watcher.run(incoming, self.stop.clone()));
    }

    fn has_taps(&self) -> bool {
        self.vhost_tasks.values().any(|task| task.has_taps.load(Ordering::Relaxed))
    }
}

/// The error for a task that has ended. `watch` replaces it with the task's own error.
fn task_stopped() -> SourceError {
    SourceError::Unavailable("the watcher of a vhost stopped".into())
}
