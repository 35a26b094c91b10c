//! Polls the management API, and hands each vhost to a task of its own.

mod dlq;
mod plan;
mod recent;
mod tally;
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

pub use dlq::{Saved, state};
pub use plan::{Plan, at_least_once_exchanges, sight};
pub use tap::DURABLE_PREFIX;

use self::vhost::{Round, VhostWatcher};
use super::RabbitMq;
use super::topology::Vhost;
use crate::sources::{Feed, SourceError};

/// The management API is slowest in a storm, so working taps outlast its failures for this long.
const API_GRACE: Duration = Duration::from_secs(60);
const API_RETRY: Duration = Duration::from_secs(1);
const LEAVING: Duration = Duration::from_secs(4);

struct Worker {
    rounds: mpsc::Sender<Round>,
    tapping: Arc<AtomicBool>,
}

struct Poller<'a> {
    source: &'a RabbitMq,
    feed: &'a mut Feed,
    workers: BTreeMap<String, Worker>,
    tasks: JoinSet<Result<(), SourceError>>,
}

pub async fn watch(source: &RabbitMq, feed: &mut Feed, stop: &CancellationToken) -> Result<(), SourceError> {
    let mut poller = Poller { source, feed, workers: BTreeMap::new(), tasks: JoinSet::new() };
    let mut ended = stop.run_until_cancelled(poller.run()).await.unwrap_or(Ok(()));
    // Without rounds, each worker takes its taps off and ends.
    poller.workers.clear();
    _ = timeout(LEAVING, async {
        while let Some(joined) = poller.tasks.join_next().await {
            if let (Ok(Err(error)), false) = (joined, stop.is_cancelled()) {
                ended = Err(error);
            }
        }
    })
    .await;
    ended
}

impl Poller<'_> {
    async fn run(&mut self) -> Result<(), SourceError> {
        let saved = self.feed.saved().await?;
        for (_, Saved { vhost, .. }) in Saved::all(&saved) {
            self.start_worker(&vhost, &saved);
        }
        drop(saved);
        let mut answered = Instant::now();
        loop {
            let tapping = |workers: &BTreeMap<_, Worker>| workers.values().any(|w| w.tapping.load(Ordering::Relaxed));
            let pause = match self.source.vhosts().await {
                Ok(vhosts) => {
                    self.round(vhosts).await?;
                    answered = Instant::now();
                    self.source.settings.config().poll.duration()
                }
                Err(SourceError::Unavailable(_)) if tapping(&self.workers) && answered.elapsed() < API_GRACE => {
                    API_RETRY
                }
                Err(error) => return Err(error),
            };
            tokio::select! {
                () = sleep(pause) => {}
                Some(joined) = self.tasks.join_next() => joined.map_err(|_| stopped())??,
            }
        }
    }

    /// The source is up only once the taps are bound.
    async fn round(&mut self, mut vhosts: Vec<Vhost>) -> Result<(), SourceError> {
        let is_gone = |name: &&String| vhosts.iter().all(|vhost| vhost.name != **name);
        let gone: Vec<_> = self.workers.keys().filter(is_gone).cloned().collect();
        vhosts.extend(gone.iter().map(|name| Vhost { name: name.clone(), ..Vhost::default() }));
        let mut answers = Vec::new();
        for vhost in vhosts {
            let (done, answer) = oneshot::channel();
            let worker = self.start_worker(&vhost.name, &BTreeMap::new());
            worker.rounds.send(Round { vhost, done }).await.map_err(|_| stopped())?;
            answers.push(answer);
        }
        for answer in answers {
            answer.await.map_err(|_| stopped())?;
        }
        self.workers.retain(|name, _| !gone.contains(name));
        self.feed.up();
        self.feed.commit().await
    }

    fn start_worker(&mut self, vhost: &str, saved: &BTreeMap<String, String>) -> &Worker {
        self.workers.entry(vhost.to_owned()).or_insert_with(|| {
            let (rounds, incoming) = mpsc::channel(1);
            let watcher = VhostWatcher::new(self.source.settings.clone(), vhost, self.feed.fork(), saved);
            let tapping = watcher.tapping.clone();
            self.tasks.spawn(watcher.run(incoming));
            Worker { rounds, tapping }
        })
    }
}

/// Stands in until the worker's own error is collected.
fn stopped() -> SourceError {
    SourceError::Unavailable("the watcher of a vhost stopped".into())
}
