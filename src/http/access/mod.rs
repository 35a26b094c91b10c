//! Decides who is calling, and what they may see and do. This is the only place where rights are enforced.
//!
//! No handler can reach the engine by itself, because the fields that lead to it are private to this module. A handler
//! gets a [`Caller`] from an extractor such as `CanRead`. The caller's methods return only what its grants cover, and
//! refuse to change anything else. They also write the audit trail.
//!
//! `identify` makes the caller, `visibility` holds the rules for what it sees, and `actions` those for what it does.

mod actions;
mod identify;
mod oidc;
mod payloads;
mod producers;
mod reads;
mod rights;
mod sessions;
mod view;
mod visibility;

use std::sync::Arc;

pub use identify::{
    Can, CanAdmin, CanPush, CanRead, CanReadThrottles, CanScrape, NamedToken, USER_HEADER, is_same_site,
};
pub use oidc::{PendingSignIn, Person, Provider};
pub use producers::Leases;
pub use reads::HistoryRange;
pub use sessions::{Credential, Sessions, cookie};
use tokio_util::sync::CancellationToken;
pub use view::View;
pub use visibility::Focus;

use super::ApiError;
use super::events::BatchParser;
use crate::config::Config;
use crate::engine::EngineHandle;
use crate::intake::HashKey;
use crate::metrics;
use crate::sources::OpenSources;
use rights::Rights;

/// The state that every HTTP handler shares.
#[derive(Clone)]
pub struct App {
    /// Cancelled at shutdown, so that a long poll does not hold it up.
    pub stopping: CancellationToken,
    pub sessions: Arc<Sessions>,
    pub(super) batch_parser: BatchParser,
    engine: EngineHandle,
    sources: OpenSources,
}

/// Whoever sent a request, and their way to the engine.
#[derive(Clone)]
pub struct Caller {
    /// The name under which their actions are recorded, such as `ann (token oncall)`.
    pub name: String,
    rights: Arc<Rights>,
    focus: Focus,
    engine: EngineHandle,
    sources: OpenSources,
}

impl App {
    pub fn new(engine: EngineHandle, sources: OpenSources, key: HashKey, stopping: CancellationToken) -> Self {
        let sessions = Arc::new(Sessions::new(engine.clone(), key));
        Self { engine, stopping, sessions, sources, batch_parser: BatchParser::new(key) }
    }

    pub fn config(&self) -> Arc<Config> {
        self.engine.config()
    }

    /// Returns once the engine has answered a call.
    pub async fn ping(&self) -> Result<(), ApiError> {
        Ok(self.engine.call(|_| ()).await?)
    }

    /// The metrics of all queues, in the text format of Prometheus.
    pub async fn metrics(&self, _: CanScrape) -> Result<String, ApiError> {
        let families = self.engine.call(|engine| metrics::gather(engine)).await?;
        metrics::encode(&families).map_err(ApiError::internal)
    }

    fn caller(&self, name: String, rights: Rights) -> Caller {
        let engine = self.engine.clone();
        Caller { name, rights: Arc::new(rights), focus: Focus::default(), engine, sources: self.sources.clone() }
    }
}

impl Caller {
    pub fn config(&self) -> Arc<Config> {
        self.engine.config()
    }

    /// Whether they may change anything at all.
    pub fn is_admin(&self) -> bool {
        !self.rights.admin.is_empty()
    }

    pub fn is_admin_of(&self, source: &str, queue: &str) -> bool {
        self.rights.admin.has_queue(source, queue)
    }

    /// The queues that they may read, in words. `None` if they may read all.
    pub fn read_limit(&self) -> Option<String> {
        (!self.rights.read.is_all()).then(|| self.rights.read.to_string())
    }

    /// The same caller, who sees only those of their queues that are in focus.
    pub fn focused(&self, focus: Focus) -> Self {
        Self { focus, ..self.clone() }
    }
}
