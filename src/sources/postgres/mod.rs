//! Job tables in PostgreSQL, as a library for the polled driver.
//!
//! Each supported library is a `preset` of SQL in `presets.toml`, and a user can write such a query in the `config`.
//!
//! - `server` connects and runs statements, and `sql` writes values into them.
//! - `discover` finds the tables. Each is a `table`, whose rows `decode` finishes reading.
//! - `replay` retries and deletes rows, and `audit` looks for losses and missing indexes.

mod audit;
mod config;
mod decode;
mod discover;
mod preset;
mod replay;
mod server;
mod sql;
mod table;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::OnceCell;

pub use config::PostgresConfig;
use discover::TableFinder;
use preset::{OWN_QUERIES, PRESETS, Preset};
use server::{Database, PostgresServer};

use super::polled::{Finder, Library, PolledSource, Presence};
use super::{Source, SourceConfig, SourceError};

struct PostgresLibraries(Arc<PostgresSettings>);

struct PostgresSettings {
    config: PostgresConfig,
    /// The presets and the user's own queries that `type` selects.
    presets: Vec<Arc<Preset>>,
    own_queries: Vec<Arc<Preset>>,
    server: PostgresServer,
    /// The same database with the replay credentials.
    replay_server: PostgresServer,
}

/// The connections that the tables of one watcher, scan or replay share.
struct DatabaseSession {
    settings: Arc<PostgresSettings>,
    database: Database,
    /// It is opened at first use, so that watching never logs in as the replay role.
    writer: OnceCell<Database>,
}

/// Checks the settings and builds the source, without connecting.
pub fn open(config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    config.postgres.validate()?;
    let endpoint = config.endpoint()?;
    let types: Vec<&str> = PRESETS.iter().map(|preset| preset.type_name.as_str()).chain([OWN_QUERIES]).collect();
    let wanted = endpoint.wanted_types(&types)?;
    let is_wanted = |preset: &Preset| wanted.contains(&preset.type_name.as_str());
    let own_queries = config.postgres.queries.iter().map(|(name, query)| Preset::of_query(name, query));
    let settings = PostgresSettings {
        config: config.postgres.clone(),
        presets: PRESETS.iter().filter(|preset| is_wanted(preset)).cloned().map(Arc::new).collect(),
        own_queries: own_queries.filter(is_wanted).map(Arc::new).collect(),
        server: PostgresServer::new(&endpoint)?,
        replay_server: PostgresServer::new(&config.replay_endpoint()?)?,
    };
    let library = Box::new(PostgresLibraries(Arc::new(settings)));
    Ok(Arc::new(PolledSource::new(library, config, Presence::Required)?))
}

#[async_trait]
impl Library for PostgresLibraries {
    fn name(&self) -> &'static str {
        "PostgreSQL"
    }

    async fn connect(&self) -> Result<Box<dyn Finder>, SourceError> {
        let database = self.0.server.connect().await?;
        Ok(Box::new(TableFinder::new(DatabaseSession { settings: self.0.clone(), database, writer: OnceCell::new() })))
    }
}

impl DatabaseSession {
    async fn writer(&self) -> Result<&Database, SourceError> {
        self.writer.get_or_try_init(|| self.settings.replay_server.connect()).await
    }
}
