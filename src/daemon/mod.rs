//! `dlqd run`: starts the engine and the tasks around it, replaces tasks when the config is reloaded, and stops them.

mod digest;
mod impact;
mod notifier;
mod reloader;
mod replayer;
mod task;
mod watcher;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use self::notifier::Notifier;
use self::reloader::{POLL_INTERVAL, ReloadedConfig, Reloader};
pub use self::task::StopSignals;
use self::task::Task;
use crate::alerts::CALL_TIMEOUT;
use crate::causes::Classifier;
use crate::config::{Config, Overrides};
use crate::engine::{Engine, EngineHandle};
use crate::http::{self, App};
use crate::intake::{HashKey, Intake, MaskedStderr};
use crate::model::{Name, Time};
use crate::sources::{self, Feed, MaskedSource, OpenSource, Source, SourceConfig};
use crate::web;

/// How long a reload waits for a notifier. It is longer than a call can take, because a call that is cut off may
/// have arrived, and would be made again.
const NOTIFIER_GRACE_PERIOD: Duration = CALL_TIMEOUT.saturating_add(Duration::from_secs(2));

/// Builds a source from its config. The demo supplies its own.
pub type Opener = Arc<dyn Fn(&Name, &SourceConfig) -> Result<Arc<dyn Source>, sources::SourceError> + Send + Sync>;

/// The running daemon: the engine's thread and every task around it.
pub struct RunningDaemon {
    pub engine: EngineHandle,
    key: HashKey,
    open: Opener,
    /// The sources of the current config. The replay drivers and the HTTP server read this too.
    sources: watch::Sender<BTreeMap<Name, OpenSource>>,
    /// One task for each source.
    watchers: BTreeMap<Name, Task>,
    /// One task for each receiver.
    notifiers: BTreeMap<Name, NotifierTask>,
    /// The HTTP server, the replay drivers and the digest, which a reload leaves running.
    services: Vec<Task>,
}

/// The task of one receiver, with its `Notifier::replaced`.
struct NotifierTask {
    task: Task,
    replaced: CancellationToken,
}

/// A config, with the parts that it needs anew. They are built before any task is stopped, because building can fail.
struct PreparedConfig {
    config: Arc<Config>,
    classifier: Classifier,
    /// The sources that are new or have changed.
    sources: BTreeMap<Name, Arc<dyn Source>>,
    /// The clients of the receivers that are new or have changed.
    clients: BTreeMap<Name, reqwest::Client>,
}

/// Runs the daemon until SIGTERM or SIGINT. It reloads the config on SIGHUP, and when the config's files change.
pub async fn run(overrides: Overrides) -> anyhow::Result<()> {
    let (mut reloader, mut config) = Reloader::start(overrides)?;
    let stop = StopSignals::listen()?;
    let mut hangup = signal(SignalKind::hangup())?;
    // The ledger is opened first. A second daemon then reports that the folder is in use, which says more than the port.
    let engine = Engine::open(Arc::new(config.clone()), Time::now())?;
    let listener = bind(&mut config).await?;
    let mut daemon = RunningDaemon::start(engine, config, listener, Arc::new(sources::open)).await?;
    let mut stop = std::pin::pin!(stop.wait());
    loop {
        let loaded = tokio::select! {
            () = &mut stop => break,
            () = daemon.engine.ended() => bail!("the engine stopped unexpectedly; the ledger is as of its last commit"),
            _ = hangup.recv() => Some(reloader.load()),
            () = tokio::time::sleep(POLL_INTERVAL) => reloader.poll(),
        };
        if let Some(loaded) = loaded {
            daemon.reload(loaded, &mut reloader).await?;
        }
    }
    daemon.stop().await;
    Ok(())
}

/// Every route that the daemon serves.
fn routes() -> axum::Router<App> {
    http::routes().merge(web::routes())
}

/// The router's own account of its routes. A test uses it to make sure that it tries them all.
pub fn describe_routes() -> String {
    format!("{:?}", routes())
}

/// Binds the HTTP address. If the config has port 0, this writes the port that the system chose into it.
pub async fn bind(config: &mut Config) -> anyhow::Result<TcpListener> {
    let address = config.http.listen;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    config.http.listen = listener.local_addr()?;
    Ok(listener)
}

impl RunningDaemon {
    /// Starts the engine and all tasks. `open` builds each source of the config.
    pub async fn start(engine: Engine, config: Config, listener: TcpListener, open: Opener) -> anyhow::Result<Self> {
        let mut daemon = Self {
            key: engine.hash_key(),
            engine: EngineHandle::spawn(engine)?,
            open,
            sources: watch::Sender::default(),
            watchers: BTreeMap::new(),
            notifiers: BTreeMap::new(),
            services: Vec::new(),
        };
        info!("dlqd {} is serving http://{}", env!("CARGO_PKG_VERSION"), config.http.listen);
        if config.sources.is_empty() {
            info!("no broker was given, so only events pushed to /v1/events are watched");
        }
        let prepared = daemon.prepare(config, &BTreeSet::new())?;
        daemon.apply(prepared).await?;
        let engine = daemon.engine.clone();
        let sources = daemon.sources.subscribe();
        daemon.services.push(Task::spawn(|stop| replayer::drive_all(engine, sources, stop)));
        daemon.services.push(Task::spawn(|stop| digest::run(daemon.engine.clone(), stop)));
        let engine = daemon.engine.clone();
        daemon.services.push(Task::spawn(|stop| impact::keep_final_counts(engine, stop)));
        let engine = daemon.engine.clone();
        let key = daemon.key;
        let sources = daemon.sources.subscribe();
        daemon.services.push(Task::spawn(|stop| {
            let app = App::new(engine, sources, key, stop.clone());
            http::serve(listener, routes().with_state(app), stop)
        }));
        Ok(daemon)
    }

    /// Stops the tasks and then the engine. Notifications that were not delivered in time are sent at the next start.
    pub async fn stop(self) {
        info!("stopping");
        Task::finish_all(self.services.into_iter().chain(self.watchers.into_values())).await;
        Task::finish_all(self.notifiers.into_values().map(|notifier| notifier.task)).await;
        self.engine.close().await;
    }

    /// Applies a config that was loaded again. If it is wrong, the old one stays in force and the status shows why.
    async fn reload(&mut self, loaded: anyhow::Result<ReloadedConfig>, reloader: &mut Reloader) -> anyhow::Result<()> {
        let prepared = loaded.and_then(|ReloadedConfig { mut config, changed_files }| {
            self.keep_start_settings(&mut config);
            self.prepare(config, &changed_files)
        });
        let problem = match prepared {
            Ok(prepared) => {
                self.apply(prepared).await?;
                reloader.mark_applied();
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

    /// Copies into `config` the settings that cannot change while dlqd runs.
    fn keep_start_settings(&self, config: &mut Config) {
        let old = self.engine.config();
        let moved = config.http.listen != old.http.listen && config.http.listen.port() != 0;
        if moved || config.ledger.data_dir != old.ledger.data_dir {
            warn!("http.listen and ledger.data_dir change only at a restart");
        }
        config.http.listen = old.http.listen;
        config.ledger.data_dir = old.ledger.data_dir.clone();
    }

    /// Builds each source and receiver that is not already running with the same settings and certificates.
    fn prepare(&self, config: Config, changed_files: &BTreeSet<PathBuf>) -> anyhow::Result<PreparedConfig> {
        let old = self.engine.config();
        let mut sources = BTreeMap::new();
        for (name, settings) in &config.sources {
            let is_unchanged = self.watchers.contains_key(name)
                && old.sources.get(name) == Some(settings)
                && old.causes == config.causes
                && !settings.tls_files().iter().any(|path| changed_files.contains(path));
            if !is_unchanged {
                sources.insert(name.clone(), (self.open)(name, settings)?);
            }
        }
        let mut clients = BTreeMap::new();
        for (name, receiver) in &config.receivers {
            let is_unchanged = self.notifiers.contains_key(name)
                && old.receivers.get(name) == Some(receiver)
                && !receiver.ca.as_ref().is_some_and(|path| changed_files.contains(path));
            if !is_unchanged {
                clients.insert(name.clone(), receiver.client()?);
            }
        }
        let classifier = Classifier::new(&config.causes)?;
        Ok(PreparedConfig { config: Arc::new(config), classifier, sources, clients })
    }

    /// Makes the engine and the tasks follow a config. Unchanged sources and receivers go on undisturbed.
    async fn apply(&mut self, prepared: PreparedConfig) -> anyhow::Result<()> {
        // A notifier can take long to finish its call, so the sources are watched until it has.
        self.stop_outdated_notifiers(&prepared).await;
        self.stop_outdated_watchers(&prepared).await;
        let PreparedConfig { config, classifier, sources, clients } = prepared;

        let mut broker_kinds: BTreeMap<Name, &'static str> =
            self.sources.borrow().iter().map(|(name, open)| (name.clone(), open.source.broker())).collect();
        broker_kinds.extend(sources.iter().map(|(name, source)| (name.clone(), source.broker())));
        let applied = config.clone();
        let grouping = classifier.method();
        self.engine.call(move |engine| engine.configure(applied, &broker_kinds, &grouping)).await??;
        MaskedStderr::set_mask(self.engine.call(|engine| engine.queue_mask().clone()).await?);

        for (name, source) in sources {
            self.start_watcher(name, source, classifier.clone()).await?;
        }
        for (name, client) in clients {
            let replaced = CancellationToken::new();
            let notifier = Notifier {
                engine: self.engine.clone(),
                client,
                name: name.clone(),
                receiver: config.receivers[&name].clone(),
                replaced: replaced.clone(),
            };
            self.notifiers.insert(name, NotifierTask { task: Task::spawn(|stop| notifier.run(stop)), replaced });
        }
        Ok(())
    }

    /// Stops the notifier of each receiver that has changed or is gone.
    async fn stop_outdated_notifiers(&mut self, new: &PreparedConfig) {
        let is_outdated = |name: &Name| new.clients.contains_key(name) || !new.config.receivers.contains_key(name);
        let mut tasks = Vec::new();
        for (name, notifier) in self.notifiers.extract_if(.., |name, _| is_outdated(name)) {
            if new.clients.contains_key(&name) {
                notifier.replaced.cancel();
            }
            tasks.push(notifier.task);
        }
        Task::finish_all_within(NOTIFIER_GRACE_PERIOD, tasks).await;
    }

    /// Stops the watcher of each source that has changed or is gone.
    async fn stop_outdated_watchers(&mut self, new: &PreparedConfig) {
        let is_outdated = |name: &Name| new.sources.contains_key(name) || !new.config.sources.contains_key(name);
        self.sources.send_modify(|sources| sources.retain(|name, _| !is_outdated(name)));
        let watchers: Vec<Task> =
            self.watchers.extract_if(.., |name, _| is_outdated(name)).map(|(_, task)| task).collect();
        Task::finish_all(watchers).await;
    }

    /// Puts the masking of queue names around a source, gives it a feed, and starts watching it.
    async fn start_watcher(
        &mut self,
        name: Name,
        source: Arc<dyn Source>,
        classifier: Classifier,
    ) -> anyhow::Result<()> {
        let engine = self.engine.clone();
        let key = self.key;
        let source_name = name.clone();
        let store = Arc::new(engine.clone());
        let prepare = move |engine: &mut Engine| {
            let source = Arc::new(MaskedSource::new(source, engine.queue_mask().clone(), engine.seal_key()));
            let intake = Intake::with_queue_mask(classifier, engine.queue_mask().clone());
            let journal_name = engine.journal_names().in_journal(&source_name);
            let feed = Feed::new(journal_name, store, intake.clone(), key, engine.first_watched(&source_name));
            OpenSource { source, feed: Arc::new(feed), intake }
        };
        let open = engine.call(prepare).await?;
        self.sources.send_modify(|sources| _ = sources.insert(name.clone(), open.clone()));
        self.watchers.insert(name.clone(), Task::spawn(|stop| watcher::run(engine, name, open, stop)));
        Ok(())
    }
}
