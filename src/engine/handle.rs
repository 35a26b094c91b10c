//! How async tasks reach the engine's thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::{oneshot, watch};

use super::Engine;
use super::clock::Clock;
use crate::config::Config;
use crate::ledger::{LedgerError, Reader};
use crate::model::{Name, Time};
use crate::sources::{Batch, Known, SourceError, Store};

const TICK: Duration = Duration::from_millis(200);
/// The pause between the steps of the ledger's background work, when no job arrives.
const MAINTENANCE_TICK: Duration = Duration::from_millis(2);
/// Jobs that are already waiting share a commit, for up to this long.
const GROUP_COMMIT: Duration = Duration::from_millis(20);

/// Told whether the commit succeeded.
type Reply = Box<dyn FnOnce(bool) + Send>;
type Job = Box<dyn FnOnce(&mut Engine) -> Reply + Send>;

#[derive(Debug, thiserror::Error)]
#[error("dlqd is stopping")]
pub struct Stopped;

#[derive(Clone)]
pub struct EngineHandle {
    /// `None` asks the thread to close the ledger and end.
    jobs: mpsc::Sender<Option<Job>>,
    readers: Arc<Readers>,
    pub config: watch::Receiver<Arc<Config>>,
    /// Changes when a notification is added to the outbox.
    pub notifications: watch::Receiver<u64>,
    /// Changes when producers should be told something new.
    pub throttle_revision: watch::Receiver<u64>,
    /// The replays that need a driver.
    pub active_replays: watch::Receiver<BTreeSet<String>>,
}

/// Two connections, so that an export or a source's long query leaves one for the page.
struct Readers([Mutex<Reader>; 2]);

impl EngineHandle {
    pub fn spawn(mut engine: Engine) -> Result<Self, LedgerError> {
        let readers = Arc::new(Readers([engine.ledger.open_reader()?, engine.ledger.open_reader()?].map(Mutex::new)));
        let (jobs, inbox) = mpsc::channel::<Option<Job>>();
        let (config_out, config) = watch::channel(engine.config.clone());
        let (notifications_out, notifications) = watch::channel(0);
        let (throttles_out, throttle_revision) = watch::channel(engine.throttle_revision);
        let (replays_out, active_replays) = watch::channel(engine.replays.active());
        let run = move || {
            let mut clock = Clock::start();
            let mut open = true;
            while open {
                let patience = if engine.has_maintenance_left() { MAINTENANCE_TICK } else { TICK };
                let first = match inbox.recv_timeout(patience) {
                    Ok(job) => Some(job),
                    Err(RecvTimeoutError::Timeout) => None,
                    Err(RecvTimeoutError::Disconnected) => Some(None),
                };
                let (now, jump) = clock.read();
                engine.advance(now, jump);
                let began = Instant::now();
                let mut replies = Vec::new();
                let waiting =
                    std::iter::from_fn(|| (began.elapsed() < GROUP_COMMIT).then(|| inbox.try_recv().ok()).flatten());
                for job in first.into_iter().chain(waiting) {
                    open &= job.is_some();
                    replies.extend(job.map(|job| job(&mut engine)));
                }
                engine.commit();
                config_out
                    .send_if_modified(|config| !Arc::ptr_eq(&std::mem::replace(config, engine.config.clone()), config));
                publish(&notifications_out, engine.outbox.last_number());
                publish(&throttles_out, engine.throttle_revision);
                publish(&replays_out, engine.replays.active());
                replies.into_iter().for_each(|reply| reply(engine.is_durable()));
            }
            engine.close();
            drop(engine);
        };
        std::thread::Builder::new().name("engine".into()).spawn(run).expect("the system can start a thread");
        Ok(Self { jobs, readers, config, notifications, throttle_revision, active_replays })
    }

    /// Runs `job` on the engine, and answers once what it changed has been committed.
    pub async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        Ok(self.call_checked(job).await?.0)
    }

    /// Also says whether the commit succeeded. If it did not, the change holds in memory until one does.
    pub async fn call_checked<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<(T, bool), Stopped> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(move |engine| {
            let value = job(engine);
            Box::new(move |durable| _ = reply.send((value, durable)))
        });
        self.jobs.send(Some(job)).map_err(|_| Stopped)?;
        answer.await.map_err(|_| Stopped)
    }

    /// Queries the ledger without holding up the engine.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Reader) -> Result<T, LedgerError> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let readers = self.readers.clone();
        let task = tokio::task::spawn_blocking(move || {
            let [first, second] = &readers.0;
            query(&first.try_lock().unwrap_or_else(|_| second.lock().unwrap_or_else(PoisonError::into_inner)))
        });
        match task.await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        }
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    /// Resolves when the engine's thread has ended, for whatever reason.
    pub async fn ended(&self) {
        let mut config = self.config.clone();
        while config.changed().await.is_ok() {}
    }

    pub async fn close(&self) {
        _ = self.jobs.send(None);
        self.ended().await;
    }
}

fn publish<T: PartialEq>(channel: &watch::Sender<T>, latest: T) {
    channel.send_if_modified(|value| std::mem::replace(value, latest) != *value);
}

impl From<Stopped> for SourceError {
    fn from(_: Stopped) -> Self {
        Self::Stopping
    }
}

#[async_trait]
impl Store for EngineHandle {
    async fn commit(&self, source: &Name, batch: Batch) -> Result<(), SourceError> {
        let source = source.clone();
        Ok(self.call(move |engine| _ = engine.ingest(&source, batch)).await?)
    }

    async fn saved(&self, source: &Name) -> Result<BTreeMap<String, String>, SourceError> {
        let source = source.clone();
        Ok(self
            .call(move |engine| engine.sources.get(&source).map(|source| source.cursors.clone()).unwrap_or_default())
            .await?)
    }

    async fn known(&self, source: &Name, since: Time) -> Result<Known, SourceError> {
        let source = source.clone();
        // What waits for room on the disk is taken first, so that a commit in between loses nothing.
        let name = source.clone();
        let mut identities =
            self.call(move |engine| engine.ledger.writes.identities(&name).collect::<foldhash::HashSet<_>>()).await?;
        let query = move |ledger: &Reader| {
            ledger.identities(Some(&source), since, |_, batch| {
                identities.extend(batch);
                true
            })?;
            Ok(Known { identities, horizon: ledger.horizon()? })
        };
        self.read(query).await.map_err(|error| SourceError::Unavailable(format!("cannot read the ledger: {error}")))
    }
}
