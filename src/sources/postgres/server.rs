//! Connects to PostgreSQL, and runs statements that leave nothing open.
//!
//! Each statement is sent together with its settings, as one transaction that the server ends by itself. So dlqd never
//! holds a transaction or a lock between two requests.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};
use tokio_postgres::config::{ChannelBinding, SslMode};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, SimpleQueryMessage, SimpleQueryRow};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::sql::identifier;
use crate::sources::tls::{client_tls, without_verification};
use crate::sources::{Endpoint, SourceError};

/// A longer wait suits a slower link, and delays the move to the next host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest that the server may work on a statement. It leaves room to read a large table that has no index.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long dlqd waits for any answer. It is longer, so that the server's own error comes first.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(35);
/// How many requests measure the round trip. The quickest counts.
const ROUND_TRIP_SAMPLES: usize = 3;

/// The address and credentials of one database.
pub struct PostgresServer {
    config: Config,
    tls: ClientConfig,
    /// The address without credentials, for messages.
    address: String,
}

/// One connection. It carries many requests at once, and closes when it is dropped.
pub struct Database {
    client: Client,
    task: AbortHandle,
    pub round_trip: Duration,
}

/// The result of a statement.
#[derive(Default)]
pub struct Rows {
    pub columns: Vec<String>,
    pub rows: Vec<SimpleQueryRow>,
    /// How many rows it selected or changed.
    pub affected: u64,
}

/// Why a statement failed.
pub enum StatementError {
    Postgres(tokio_postgres::Error),
    NoAnswer,
}

impl PostgresServer {
    /// Checks the URL and reads the certificate files. It does not connect.
    pub fn new(endpoint: &Endpoint) -> Result<Self, SourceError> {
        let wrong = |problem: &str| SourceError::Config(problem.into());
        let mut config = Config::new();
        config.application_name("dlqd").connect_timeout(CONNECT_TIMEOUT);
        config.user(
            endpoint
                .username
                .as_deref()
                .ok_or_else(|| wrong("the URL must name a user: postgres://USER@host/database"))?,
        );
        if let Some(password) = &endpoint.password {
            config.password(password.expose());
        }
        if !endpoint.path.is_empty() {
            config.dbname(&endpoint.path);
        }
        for (host, port) in &endpoint.hosts {
            config.host(host.trim_matches(['[', ']'])).port(port.unwrap_or(5432));
        }

        let mut files = endpoint.tls.clone();
        let mut ssl_mode = None;
        for (key, value) in endpoint.options() {
            match (key, value) {
                ("sslmode", mode) => ssl_mode = Some(mode),
                ("sslrootcert", "system") => ssl_mode = ssl_mode.or(Some("verify-full")),
                ("sslrootcert", path) => files.ca = Some(path.into()),
                ("sslcert", path) => files.cert = Some(path.into()),
                ("sslkey", path) => files.key = Some(path.into()),
                ("channel_binding", "require") => _ = config.channel_binding(ChannelBinding::Require),
                ("channel_binding", "prefer") => {}
                _ => {
                    return Err(wrong(&format!(
                        "unknown URL option {key}: use sslmode, sslrootcert, sslcert, sslkey, channel_binding, ca, replay or type"
                    )));
                }
            }
        }
        // As in PostgreSQL's own client, only the `verify-` modes or a certificate authority ask for verification.
        let has_authority = files.ca.is_some();
        let (mode, verifies) = match ssl_mode {
            Some("disable") => (SslMode::Disable, false),
            None | Some("prefer") if !has_authority => (SslMode::Prefer, false),
            None | Some("prefer" | "require") => (SslMode::Require, has_authority),
            Some("verify-ca" | "verify-full") => (SslMode::Require, true),
            Some(_) => return Err(wrong("sslmode must be disable, prefer, require, verify-ca or verify-full")),
        };
        config.ssl_mode(mode);
        let tls = Arc::unwrap_or_clone(client_tls(&files, verifies)?);
        Ok(Self { config, tls: if verifies { tls } else { without_verification(tls) }, address: endpoint.to_string() })
    }

    pub async fn connect(&self) -> Result<Database, SourceError> {
        let doing = format!("connecting to {}", self.address);
        let patience = CONNECT_TIMEOUT * (self.config.get_hosts().len() as u32 + 1);
        let (client, connection) = within(patience, self.config.connect(MakeRustlsConnect::new(self.tls.clone())))
            .await
            .map_err(|error| error.explain(&doing))?;
        // When the connection fails, every request on it reports that.
        let task = tokio::spawn(connection).abort_handle();
        let mut database = Database { client, task, round_trip: Duration::MAX };
        for _ in 0..ROUND_TRIP_SAMPLES {
            let sent = Instant::now();
            database.send("SELECT").await.map_err(|error| error.explain(&doing))?;
            database.round_trip = database.round_trip.min(sent.elapsed());
        }
        Ok(database)
    }
}

impl Database {
    /// Runs a statement that cannot change anything. `schema` is where it finds its tables, if not in the usual places.
    pub async fn read(&self, schema: Option<&str>, statement: &str) -> Result<Rows, StatementError> {
        self.send(&format!("SET TRANSACTION READ ONLY;{}{statement}", settings(schema))).await
    }

    pub async fn write(&self, schema: Option<&str>, statement: &str) -> Result<Rows, StatementError> {
        self.send(&format!("{}{statement}", settings(schema))).await
    }

    /// Returns the result of the last statement in the text.
    async fn send(&self, text: &str) -> Result<Rows, StatementError> {
        let mut result = Rows::default();
        for message in within(ANSWER_TIMEOUT, self.client.simple_query(text)).await? {
            match message {
                SimpleQueryMessage::RowDescription(columns) => {
                    result.columns = columns.iter().map(|column| column.name().to_owned()).collect();
                    result.rows.clear();
                }
                SimpleQueryMessage::Row(row) => result.rows.push(row),
                SimpleQueryMessage::CommandComplete(count) => result.affected = count,
                _ => {}
            }
        }
        Ok(result)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // The task says goodbye to the server once the client is gone, unless the server hangs.
        let task = self.task.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                tokio::time::sleep(CONNECT_TIMEOUT).await;
                task.abort();
            });
        }
    }
}

/// The settings for one statement. Without row security, a policy that would hide rows gives an error instead.
/// Parallel workers and compilation would make a poll of a large table cost more.
fn settings(schema: Option<&str>) -> String {
    let search_path = schema.map(|schema| format!("SET LOCAL search_path = {};", identifier(schema)));
    format!(
        "SET LOCAL statement_timeout = {}; SET LOCAL row_security = off; SET LOCAL jit = off; \
         SET LOCAL max_parallel_workers_per_gather = 0; {}",
        STATEMENT_TIMEOUT.as_millis(),
        search_path.unwrap_or_default()
    )
}

async fn within<T>(
    patience: Duration,
    request: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, StatementError> {
    timeout(patience, request).await.map_err(|_| StatementError::NoAnswer)?.map_err(StatementError::Postgres)
}

impl StatementError {
    pub fn is_unique_violation(&self) -> bool {
        matches!(self, Self::Postgres(error) if error.code() == Some(&SqlState::UNIQUE_VIOLATION))
    }

    /// Describes the error. `doing` says what dlqd was doing.
    pub fn explain(&self, doing: &str) -> SourceError {
        let Self::Postgres(error) = self else {
            return SourceError::Unavailable(format!("{doing}: PostgreSQL did not answer in time"));
        };
        let Some(refusal) = error.as_db_error() else {
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            return SourceError::Unavailable(format!("{doing}: {error}{cause}"));
        };
        let code = refusal.code().code();
        let message = refusal.message();
        match code.get(..2).unwrap_or_default() {
            "42" if message.contains("row-level security") => SourceError::Denied(format!(
                "{doing}: row security would hide rows from this role: give it BYPASSRLS ({message})"
            )),
            "42" if code == "42501" => SourceError::Denied(format!("{doing}: {message}")),
            "28" => SourceError::Denied(format!("{doing}: {message}")),
            "42" | "3D" | "25" | "0A" => SourceError::Config(format!("{doing}: {message}")),
            "08" | "40" | "53" | "55" | "57" => SourceError::Unavailable(format!("{doing}: {message}")),
            // The other messages can quote a job's data.
            _ => SourceError::Config(format!("{doing}: PostgreSQL gave the error {code}. Its log has the details")),
        }
    }
}
