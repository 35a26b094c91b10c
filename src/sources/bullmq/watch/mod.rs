//! Watching: flows come from each queue's event stream, depth and age from its keys, details from the jobs' hashes.

mod backfill;
mod bookmark;
mod deaths;
mod follower;
mod names;
mod session;
mod tally;
mod tracker;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

pub use bookmark::Bookmark;
use session::Session;

use super::BullMq;
use super::discover::Directory;
use super::link::Link;
use super::queue::Queue;
use super::server::{Server, Topology};
use crate::model::{Identity, Time};
use crate::sources::{Feed, Known, SourceConfig, SourceError};

/// A deposed master can go on answering as if nothing had happened.
const TOPOLOGY_INTERVAL: Duration = Duration::from_secs(2);

/// What the followers and backfills of one session share.
struct Context {
    config: Arc<SourceConfig>,
    live: Link,
    /// For backfills, so that their large replies do not hold up the followers'.
    bulk: Link,
    directory: Directory,
    /// Only for identities, reading and forking.
    feed: Feed,
    reading: Mutex<Option<(Instant, Arc<Known>)>>,
}

/// Commits one batch while the next is filled, because a stream does not wait for the disk.
#[derive(Default)]
struct Committer(Option<JoinHandle<Result<(), SourceError>>>);

/// Starts over after a failover or resharding, which is no outage.
pub async fn watch(source: &BullMq, feed: &Feed, stop: &CancellationToken) -> Result<(), SourceError> {
    let server = &source.server;
    let Some(topology) = stop.run_until_cancelled(server.topology()).await else { return Ok(()) };
    let mut topology = topology?;
    loop {
        let mut session = Session::start(Context::connect(source, &topology, feed).await?).await?;
        let ending = tokio::select! {
            result = session.run(stop) => result.map(|()| None),
            successor = next_topology(server, &topology) => Ok(Some(successor)),
        };
        session.close().await?;
        topology = match ending {
            Ok(Some(successor)) => successor,
            Ok(None) => return Ok(()),
            Err(error) if matches!(topology, Topology::Alone(_)) => return Err(error),
            Err(error) => server.topology().await.ok().filter(|now| *now != topology).ok_or(error)?,
        };
        tracing::info!("Redis has failed over or moved slots; following its new masters");
    }
}

async fn next_topology(server: &Server, current: &Topology) -> Topology {
    if matches!(current, Topology::Alone(_)) {
        return std::future::pending().await;
    }
    loop {
        sleep(TOPOLOGY_INTERVAL).await;
        if let Some(other) = server.topology().await.ok().filter(|now| now != current) {
            return other;
        }
    }
}

impl Context {
    async fn connect(source: &BullMq, topology: &Topology, feed: &Feed) -> Result<Self, SourceError> {
        let BullMq { server, config, roster } = source;
        let live = Link::to(server, topology).await?;
        live.compare_clocks().await?;
        let bulk = live.twin(server, topology).await?;
        let directory = Directory::new(live.clone(), config.clone(), roster.clone());
        Ok(Self { config: config.clone(), live, bulk, directory, feed: feed.fork(), reading: Mutex::default() })
    }

    fn job_key(&self, queue: &Queue, id: &[u8]) -> Identity {
        self.feed.identity((&queue.base, id))
    }

    /// Changes with the settings that decide which queues are watched.
    fn selection(&self) -> String {
        let SourceConfig { include, exclude, bullmq, .. } = &*self.config;
        let address = self.config.endpoint().map(|endpoint| endpoint.to_string()).ok();
        self.feed.identity((address, include, exclude, &bullmq.queues)).0.to_string()
    }

    /// The ledger's identities. Backfills that start at about the same time share one reading.
    async fn known(&self) -> Result<Arc<Known>, SourceError> {
        let mut reading = self.reading.lock().await;
        match reading.as_ref().filter(|(taken, _)| taken.elapsed() < deaths::RECENT / 3) {
            Some((_, known)) => Ok(known.clone()),
            None => Ok(reading.insert((Instant::now(), Arc::new(self.feed.known(Time::EPOCH).await?))).1.clone()),
        }
    }

    fn forget_old_reading(&self) {
        if let Ok(mut reading) = self.reading.try_lock() {
            reading.take_if(|(taken, _)| taken.elapsed() >= deaths::RECENT / 3);
        }
    }
}

impl Committer {
    fn is_idle(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    async fn submit(&mut self, feed: &mut Feed) -> Result<(), SourceError> {
        self.finish().await?;
        self.0 = Some(tokio::spawn(feed.start_commit()));
        Ok(())
    }

    async fn finish(&mut self) -> Result<(), SourceError> {
        let Some(commit) = &mut self.0 else { return Ok(()) };
        let result = commit.await.unwrap_or(Err(SourceError::Stopping));
        self.0 = None;
        result
    }
}
