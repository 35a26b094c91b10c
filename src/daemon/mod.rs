//! Starts the tasks around the engine, replaces them on reload, and stops them.

mod notifier;
mod replayer;
mod watcher;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use crate::causes::Classifier;
use crate::config::{Config, Overrides};
use crate::engine::{Engine, EngineHandle};
use crate::http::{self, App};
use crate::intake::{HashKey, Intake, MaskedStderr};
use crate::model::{Name, Time};
use crate::sources::{self, Feed, MaskedSource, Source, SourceConfig};
use crate::{net, web};

/// How long each kind of task gets to finish its work at a stop or reload.
const GRACE: Duration = Duration::from_secs(8);
/// The signal for a file over its size limit, whose default is to kill the process.
const SIGXFSZ: i32 = 25;

/// Builds a source from its config. The demo supplies its own.
pub type Opener = Arc<dyn Fn(&Name, &SourceConfig) -> Result<Arc<dyn Source>, sources::SourceError> + Send + Sync>;

/// A source with what is needed to make feeds for it.
#[derive(Clone)]
struct Watched {
    source: Arc<dyn Source>,
    feed: Arc<Feed>,
    intake: Intake,
}

struct Task {
    stop: CancellationToken,
    done: JoinHandle<()>,
}

impl Task {
    fn spawn<F: Future<Output = ()> + Send + 'static>(work: impl FnOnce(CancellationToken) -> F) -> Self {
        let stop = CancellationToken::new();
        Self { done: tokio::spawn(work(stop.clone())), stop }
    }

    async fn finish_all(tasks: impl IntoIterator<Item = Self>) {
        let finish = async |mut task: Self| {
            task.stop.cancel();
            if tokio::time::timeout(GRACE, &mut task.done).await.is_err() {
                task.done.abort();
            }
        };
        futures_util::future::join_all(tasks.into_iter().map(finish)).await;
    }
}

pub struct Daemon {
    pub engine: EngineHandle,
    key: HashKey,
    open: Opener,
    watched: watch::Sender<BTreeMap<Name, Watched>>,
    watchers: BTreeMap<Name, Task>,
    notifiers: Vec<Task>,
    /// The HTTP server and the replay driver.
    services: Vec<Task>,
}

pub async fn run(overrides: Overrides) -> anyhow::Result<()> {
    let mut config = overrides.load()?;
    let stop = StopSignals::listen()?;
    let mut hangup = signal(SignalKind::hangup())?;
    // The ledger comes first, so that a second daemon is told of the folder and not of the port.
    let engine = Engine::open(Arc::new(config.clone()), Time::now())?;
    let listener = bind(&mut config).await?;
    let mut daemon = Daemon::start(engine, config, listener, Arc::new(sources::open)).await?;
    let mut stop = std::pin::pin!(stop.wait());
    loop {
        tokio::select! {
            () = &mut stop => break,
            () = daemon.engine.ended() => bail!("the engine stopped unexpectedly; the ledger is as of its last commit"),
            _ = hangup.recv() => daemon.reload(&overrides).await?,
        }
    }
    daemon.stop().await;
    Ok(())
}

/// Fills in the port, where the config left it to the system.
pub async fn bind(config: &mut Config) -> anyhow::Result<TcpListener> {
    let address = config.http.listen;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    config.http.listen = listener.local_addr()?;
    Ok(listener)
}

pub struct StopSignals([tokio::signal::unix::Signal; 2]);

impl StopSignals {
    pub fn listen() -> std::io::Result<Self> {
        // Once handled, that signal turns into a write error like any full disk.
        drop(signal(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn wait(mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

impl Daemon {
    pub async fn start(engine: Engine, config: Config, listener: TcpListener, open: Opener) -> anyhow::Result<Self> {
        let mut daemon = Self {
            key: engine.hash_key(),
            engine: EngineHandle::spawn(engine)?,
            open,
            watched: watch::Sender::default(),
            watchers: BTreeMap::new(),
            notifiers: Vec::new(),
            services: Vec::new(),
        };
        info!("dlqd {} is serving http://{}", env!("CARGO_PKG_VERSION"), config.http.listen);
        if config.sources.is_empty() {
            info!("no broker was given, so only events pushed to /v1/events are watched");
        }
        daemon.apply(config).await?;
        let engine = daemon.engine.clone();
        let watched = daemon.watched.subscribe();
        daemon.services.push(Task::spawn(|stop| replayer::drive_all(engine, watched, stop)));
        let engine = daemon.engine.clone();
        let key = daemon.key;
        daemon.services.push(Task::spawn(|stop| {
            http::serve(
                listener,
                http::routes().merge(web::routes()).with_state(App::new(engine, key, stop.clone())),
                stop,
            )
        }));
        Ok(daemon)
    }

    /// What is still in the outbox after the notifiers' grace is sent at the next start.
    pub async fn stop(self) {
        info!("stopping");
        Task::finish_all(self.services.into_iter().chain(self.watchers.into_values())).await;
        Task::finish_all(self.notifiers).await;
        self.engine.close().await;
    }

    async fn reload(&mut self, overrides: &Overrides) -> anyhow::Result<()> {
        let problem = match overrides.load() {
            Ok(mut config) => {
                let old = self.engine.config();
                let moved = config.http.listen != old.http.listen && config.http.listen.port() != 0;
                if moved || config.ledger.data_dir != old.ledger.data_dir {
                    warn!("http.listen and ledger.data_dir change only at a restart");
                }
                config.http.listen = old.http.listen;
                config.ledger.data_dir = old.ledger.data_dir.clone();
                self.apply(config).await?;
                info!("reloaded the config");
                None
            }
            Err(problem) => {
                error!("keeping the old config: {problem}");
                Some(problem.to_string())
            }
        };
        Ok(self.engine.call(move |engine| engine.set_config_error(problem)).await?)
    }

    /// Sources whose settings are unchanged go on undisturbed.
    async fn apply(&mut self, config: Config) -> anyhow::Result<()> {
        let old = self.engine.config();
        let config = Arc::new(config);
        let is_stale = |name: &Name| old.causes != config.causes || old.sources.get(name) != config.sources.get(name);
        self.watched.send_modify(|watched| watched.retain(|name, _| !is_stale(name)));
        let stale: Vec<Task> = self.watchers.extract_if(.., |name, _| is_stale(name)).map(|(_, task)| task).collect();
        Task::finish_all(stale.into_iter().chain(self.notifiers.drain(..))).await;

        let mut brokers: BTreeMap<Name, &'static str> =
            self.watched.borrow().iter().map(|(name, watched)| (name.clone(), watched.source.broker())).collect();
        let mut opened = Vec::new();
        for (name, settings) in config.sources.iter().filter(|(name, _)| !self.watchers.contains_key(*name)) {
            let source = (self.open)(name, settings)?;
            brokers.insert(name.clone(), source.broker());
            opened.push((name.clone(), source));
        }
        let classifier = Classifier::new(&config.causes)?;
        let applied = config.clone();
        let grouping = classifier.method();
        self.engine.call(move |engine| engine.configure(applied, &brokers, &grouping)).await??;

        let (queue_mask, seal_key) =
            self.engine.call(|engine| (engine.queue_mask().clone(), engine.seal_key())).await?;
        MaskedStderr::set_mask(queue_mask.clone());

        for (name, source) in opened {
            let source = Arc::new(MaskedSource::new(source, queue_mask.clone(), seal_key));
            let intake = Intake::with_queue_mask(classifier.clone(), queue_mask.clone());
            let asked = name.clone();
            let read =
                move |engine: &mut Engine| (engine.journal_names().in_journal(&asked), engine.first_watched(&asked));
            let (journal_name, first_watched) = self.engine.call(read).await?;
            let feed = Feed::new(journal_name, Arc::new(self.engine.clone()), intake.clone(), self.key, first_watched);
            let watched = Watched { source, feed: Arc::new(feed), intake };
            self.watched.send_modify(|all| _ = all.insert(name.clone(), watched.clone()));
            let engine = self.engine.clone();
            self.watchers.insert(name.clone(), Task::spawn(|stop| watcher::run(engine, name, watched, stop)));
        }
        for (name, receiver) in config.receivers.clone() {
            let engine = self.engine.clone();
            let client = net::client_for(receiver.url()).build()?;
            self.notifiers.push(Task::spawn(|stop| notifier::Notifier { engine, client, name, receiver }.run(stop)));
        }
        Ok(())
    }
}
