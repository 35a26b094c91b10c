//! Runs the engine on a thread of its own, and lets async tasks reach it.
//!
//! A task sends a closure. The thread runs all the closures that are waiting, commits once, and then answers them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::{oneshot, watch};

use super::Engine;
use super::clock::JumpDetector;
use crate::config::Config;
use crate::ledger::{LedgerError, Reader};
use crate::model::{Identity, Name, Time};
use crate::sources::{Batch, Known, SourceError, Store};

/// How often an idle engine wakes to run its timers. A timed alert is late by at most this much.
const TICK: Duration = Duration::from_millis(200);
/// The pause between the steps of the ledger's background work, when no call arrives.
const MAINTENANCE_TICK: Duration = Duration::from_millis(2);
/// For how long the thread takes further waiting calls into one commit.
/// A longer time saves writes to the disk under load, and makes the first caller wait longer.
const GROUP_COMMIT: Duration = Duration::from_millis(20);

/// Answers a caller after the commit. It is told whether the commit succeeded.
type SendAnswer = Box<dyn FnOnce(bool) + Send>;

enum EngineMessage {
    Call(Box<dyn FnOnce(&mut Engine) -> SendAnswer + Send>),
    /// Close the ledger, and end the thread.
    Stop,
}

/// The error of a call to an engine whose thread has ended.
#[derive(Debug, thiserror::Error)]
#[error("dlqd is stopping")]
pub struct Stopped;

/// The way to the engine for async tasks. The public fields can be read and awaited without a call.
#[derive(Clone)]
pub struct EngineHandle {
    messages: mpsc::Sender<EngineMessage>,
    /// Two connections to the ledger, so that an export or a source's long query leaves one for the page.
    readers: Arc<[Mutex<Reader>; 2]>,
    /// Whether the latest commit succeeded.
    durable: watch::Receiver<bool>,
    pub config: watch::Receiver<Arc<Config>>,
    /// Changes when a notification is added to the outbox.
    pub notifications: watch::Receiver<u64>,
    /// Changes when producers should be told something new.
    pub throttle_revision: watch::Receiver<u64>,
    /// The ids of the replays that have work to do.
    pub active_replays: watch::Receiver<BTreeSet<String>>,
}

/// What the engine's thread owns: the engine, and the other end of each channel of the handle.
struct EngineThread {
    engine: Engine,
    messages: mpsc::Receiver<EngineMessage>,
    durable: watch::Sender<bool>,
    notifications: watch::Sender<u64>,
    throttle_revision: watch::Sender<u64>,
    active_replays: watch::Sender<BTreeSet<String>>,
    /// Fields are dropped in order. So when this channel closes, the engine has released the data folder.
    config: watch::Sender<Arc<Config>>,
}

impl EngineThread {
    fn run(mut self) {
        let mut clock = JumpDetector::start();
        let mut is_stopping = false;
        while !is_stopping {
            let mut next = self.wait_for_message();
            let reading = clock.read();
            self.engine.advance(reading.now, reading.jump_millis);
            let began = Instant::now();
            let mut answers = Vec::new();
            while let Some(message) = next {
                match message {
                    EngineMessage::Call(call) => answers.push(call(&mut self.engine)),
                    EngineMessage::Stop => is_stopping = true,
                }
                next = if began.elapsed() < GROUP_COMMIT { self.messages.try_recv().ok() } else { None };
            }
            self.engine.commit();
            // This comes before the answers, so that a caller then reads values that include its own change.
            self.publish_state();
            for answer in answers {
                answer(self.engine.is_durable());
            }
        }
        self.engine.close();
    }

    /// Returns `None` when it is time for a tick.
    fn wait_for_message(&self) -> Option<EngineMessage> {
        let timeout = if self.engine.has_maintenance_left() { MAINTENANCE_TICK } else { TICK };
        match self.messages.recv_timeout(timeout) {
            Ok(message) => Some(message),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(EngineMessage::Stop),
        }
    }

    fn publish_state(&self) {
        let engine = &self.engine;
        self.config.send_if_modified(|config| {
            let previous = mem::replace(config, engine.config.clone());
            !Arc::ptr_eq(&previous, config)
        });
        publish(&self.durable, engine.is_durable());
        publish(&self.notifications, engine.outbox.last_number());
        publish(&self.throttle_revision, engine.throttle_revision);
        publish(&self.active_replays, engine.replays.active());
    }
}

impl EngineHandle {
    /// Moves the engine to a new thread.
    pub fn spawn(engine: Engine) -> Result<Self, LedgerError> {
        let readers = [engine.ledger.open_reader()?, engine.ledger.open_reader()?];
        let (sender, receiver) = mpsc::channel();
        let thread = EngineThread {
            messages: receiver,
            durable: watch::Sender::new(engine.is_durable()),
            notifications: watch::Sender::new(0),
            throttle_revision: watch::Sender::new(engine.throttle_revision),
            active_replays: watch::Sender::new(engine.replays.active()),
            config: watch::Sender::new(engine.config.clone()),
            engine,
        };
        let handle = Self {
            messages: sender,
            readers: Arc::new(readers.map(Mutex::new)),
            durable: thread.durable.subscribe(),
            config: thread.config.subscribe(),
            notifications: thread.notifications.subscribe(),
            throttle_revision: thread.throttle_revision.subscribe(),
            active_replays: thread.active_replays.subscribe(),
        };
        let builder = std::thread::Builder::new().name("engine".into());
        builder.spawn(move || thread.run()).expect("the system can start a thread");
        Ok(handle)
    }

    /// Runs `job` on the engine. It answers after the engine has tried to commit what the job changed.
    pub async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        Ok(self.call_checked(job).await?.0)
    }

    /// Like `call`, but also says whether the commit succeeded. If not, the change waits in memory for one that does.
    pub async fn call_checked<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<(T, bool), Stopped> {
        let (sender, answer) = oneshot::channel();
        let call = move |engine: &mut Engine| -> SendAnswer {
            let value = job(engine);
            Box::new(move |is_durable| _ = sender.send((value, is_durable)))
        };
        self.messages.send(EngineMessage::Call(Box::new(call))).map_err(|_| Stopped)?;
        answer.await.map_err(|_| Stopped)
    }

    /// Queries the ledger on another thread, so that the engine is not held up.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Reader) -> Result<T, LedgerError> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let readers = self.readers.clone();
        let task = tokio::task::spawn_blocking(move || {
            let [first, second] = &*readers;
            let reader = first.try_lock().unwrap_or_else(|_| second.lock().unwrap_or_else(PoisonError::into_inner));
            query(&reader)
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

    /// Returns when the engine's thread has ended, for whatever reason.
    pub async fn ended(&self) {
        let mut config = self.config.clone();
        while config.changed().await.is_ok() {}
    }

    /// Makes the last commit, and waits for the thread to end.
    pub async fn close(&self) {
        _ = self.messages.send(EngineMessage::Stop);
        self.ended().await;
    }
}

/// Stores the latest value in a channel, and wakes its readers only if the value has changed.
fn publish<T: PartialEq>(channel: &watch::Sender<T>, latest: T) {
    channel.send_if_modified(|value| mem::replace(value, latest) != *value);
}

impl From<Stopped> for SourceError {
    fn from(_: Stopped) -> Self {
        Self::Stopping
    }
}

/// A feed names its source by the journal name, which differs from the config's after a rename.
#[async_trait]
impl Store for EngineHandle {
    async fn commit(&self, source: &Name, batch: Batch) -> Result<(), SourceError> {
        let source = source.clone();
        Ok(self.call(move |engine| _ = engine.ingest(&engine.journal_names.in_config(&source), batch)).await?)
    }

    fn is_durable(&self) -> bool {
        *self.durable.borrow()
    }

    async fn saved(&self, source: &Name) -> Result<BTreeMap<String, String>, SourceError> {
        let source = source.clone();
        Ok(self.call(move |engine| engine.cursors_of(&engine.journal_names.in_config(&source))).await?)
    }

    async fn known(&self, source: &Name, since: Time) -> Result<Known, SourceError> {
        Ok(self.read_known(source, since, usize::MAX, |_| true).await?.unwrap_or_default())
    }

    async fn known_if_few(&self, source: &Name, most: usize) -> Result<Option<Known>, SourceError> {
        self.read_known(source, Time::EPOCH, most, |_| true).await
    }

    async fn known_among(&self, source: &Name, wanted: Vec<Identity>) -> Result<Known, SourceError> {
        let wanted: foldhash::HashSet<Identity> = wanted.into_iter().collect();
        let is_wanted = move |identity: &Identity| wanted.contains(identity);
        Ok(self.read_known(source, Time::EPOCH, usize::MAX, is_wanted).await?.unwrap_or_default())
    }
}

impl EngineHandle {
    /// The wanted identities of a source's deaths that were seen since a time. `None` if there are more than `most`.
    async fn read_known(
        &self,
        source: &Name,
        since: Time,
        most: usize,
        is_wanted: impl Fn(&Identity) -> bool + Send + 'static,
    ) -> Result<Option<Known>, SourceError> {
        let source = source.clone();
        // What waits for room on the disk is taken first, so that a commit in between loses nothing.
        let name = source.clone();
        let mut identities =
            self.call(move |engine| engine.ledger.writes.identities(&name).collect::<Vec<_>>()).await?;
        let query = move |ledger: &Reader| {
            let mut has_room = true;
            ledger.identities(Some(&source), since, |_, batch| {
                let wanted: Vec<_> = batch.filter(&is_wanted).collect();
                has_room = identities.len() + wanted.len() <= most;
                if has_room {
                    identities.extend(wanted);
                }
                has_room
            })?;
            Ok(if has_room { Some(Known::new(identities, ledger.horizon()?)) } else { None })
        };
        self.read(query).await.map_err(|error| SourceError::Unavailable(format!("cannot read the ledger: {error}")))
    }
}
