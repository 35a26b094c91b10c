//! `dlqd run`: starts the engine and the tasks around it, replaces tasks when the config is reloaded, and stops them.

mod digest;
mod impact;
mod notifier;
mod replayer;
mod task;
mod watcher;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing::{error, info, warn};

pub use self::task::StopSignals;
use self::task::Task;
use crate::causes::Classifier;
use crate::config::{Config, Overrides};
use crate::engine::{Engine, EngineHandle};
use crate::http::{self, App};
use crate::intake::{HashKey, Intake, MaskedStderr};
use crate::model::{Name, Time};
use crate::sources::{self, Feed, MaskedSource, OpenSource, Source, SourceConfig};
use crate::web;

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
    notifiers: Vec<Task>,
    /// The HTTP server, the replay drivers and the digest, which a reload leaves running.
    services: Vec<Task>,
}

/// Runs the daemon until SIGTERM or SIGINT. SIGHUP reloads the config.
pub async fn run(overrides: Overrides) -> anyhow::Result<()> {
    let mut config = overrides.load()?;
    let stop = StopSignals::listen()?;
    let mut hangup = signal(SignalKind::hangup())?;
    // The ledger is opened first. A second daemon then reports that the folder is in use, which says more than the port.
    let engine = Engine::open(Arc::new(config.clone()), Time::now())?;
    let listener = bind(&mut config).await?;
    let mut daemon = RunningDaemon::start(engine, config, listener, Arc::new(sources::open)).await?;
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
            notifiers: Vec::new(),
            services: Vec::new(),
        };
        info!("dlqd {} is serving http://{}", env!("CARGO_PKG_VERSION"), config.http.listen);
        if config.sources.is_empty() {
            info!("no broker was given, so only events pushed to /v1/events are watched");
        }
        daemon.apply(config).await?;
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
        Task::finish_all(self.notifiers).await;
        self.engine.close().await;
    }

    /// Loads the config again. If it is wrong, the old one stays in force and the reason is shown in the status.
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

    /// Makes the engine and the tasks follow `config`. A source whose settings are unchanged goes on undisturbed.
    async fn apply(&mut self, config: Config) -> anyhow::Result<()> {
        let config = Arc::new(config);
        self.stop_outdated_tasks(&config).await;

        let mut broker_kinds: BTreeMap<Name, &'static str> =
            self.sources.borrow().iter().map(|(name, open)| (name.clone(), open.source.broker())).collect();
        let mut new_sources = Vec::new();
        for (name, settings) in config.sources.iter().filter(|(name, _)| !self.watchers.contains_key(*name)) {
            let source = (self.open)(name, settings)?;
            broker_kinds.insert(name.clone(), source.broker());
            new_sources.push((name.clone(), source));
        }
        let classifier = Classifier::new(&config.causes)?;
        let applied = config.clone();
        let grouping = classifier.method();
        self.engine.call(move |engine| engine.configure(applied, &broker_kinds, &grouping)).await??;
        MaskedStderr::set_mask(self.engine.call(|engine| engine.queue_mask().clone()).await?);

        for (name, source) in new_sources {
            self.start_watcher(name, source, classifier.clone()).await?;
        }
        for (name, receiver) in config.receivers.clone() {
            let engine = self.engine.clone();
            let client = receiver.client()?;
            self.notifiers.push(Task::spawn(|stop| notifier::Notifier { engine, client, name, receiver }.run(stop)));
        }
        Ok(())
    }

    /// Stops every notifier, and each watcher whose source or grouping rules differ in `config`.
    async fn stop_outdated_tasks(&mut self, config: &Config) {
        let old = self.engine.config();
        let is_outdated =
            |name: &Name| old.causes != config.causes || old.sources.get(name) != config.sources.get(name);
        self.sources.send_modify(|sources| sources.retain(|name, _| !is_outdated(name)));
        let watchers: Vec<Task> =
            self.watchers.extract_if(.., |name, _| is_outdated(name)).map(|(_, task)| task).collect();
        Task::finish_all(watchers.into_iter().chain(self.notifiers.drain(..))).await;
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
