//! The engine's state as the API, the command line and the page show it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Engine;
use crate::alerts::ReceiverHealth;
use crate::measures::{CauseView, QueueView};
use crate::model::{Alert, CauseId, Death, Deploy, Finding, Globs, Name, PUSH, SourceStatus, Time};
use crate::throttle::Lease;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub at: Time,
    pub version: String,
    pub sources: Vec<SourceView>,
    pub queues: Vec<QueueView>,
    pub alerts: Vec<AlertView>,
    pub throttles: Vec<Lease>,
    pub health: Health,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SourceView {
    pub name: Name,
    pub broker: String,
    pub sight: SourceStatus,
    pub error: Option<String>,
    pub allows_replay: bool,
    /// From the latest audit. Null when none has succeeded.
    pub findings: Option<Vec<Finding>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AlertView {
    #[serde(flatten)]
    pub alert: Alert,
    pub silenced: bool,
    pub owner: Option<String>,
    pub runbook: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub receivers: Vec<ReceiverHealth>,
    pub ledger_bytes: Option<u64>,
    /// Why the ledger cannot be written, while it cannot.
    pub ledger_error: Option<String>,
    /// Why the latest reload was refused, if it was.
    pub config_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeployView {
    pub at: Time,
    #[serde(flatten)]
    pub deploy: Deploy,
}

/// One dead letter of a cause, masked.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SampleView {
    pub at: Time,
    pub source: Name,
    pub queue: Name,
    pub job_type: Name,
    pub id: Option<String>,
    pub error: String,
    pub stack: Option<String>,
    pub attempts: Option<u32>,
    pub version: Option<Name>,
    pub fields: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct CauseFilter {
    pub source: Option<Name>,
    /// A name or a pattern.
    pub queue: Option<String>,
    /// A name or a pattern.
    pub job_type: Option<String>,
    pub cause: Option<CauseId>,
    /// 100 by default.
    pub limit: Option<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Service {
    pub name: Name,
    pub deploys: u64,
    pub latest: Option<DeployView>,
}

impl Engine {
    pub fn status(&self) -> Status {
        Status {
            at: self.now,
            version: env!("CARGO_PKG_VERSION").into(),
            sources: self.sources(),
            queues: QueueView::list(self.totals.queues(self.now), self.now),
            alerts: self.alerts(),
            throttles: self.throttles.leases(self.now),
            health: self.health(),
        }
    }

    /// `push` is among them once something was pushed.
    pub fn sources(&self) -> Vec<SourceView> {
        let has_pushed = || self.totals.queues(self.now).any(|queue| queue.source == PUSH);
        (self
            .sources
            .values()
            .filter(|source| source.sight != SourceStatus::Removed && (source.name != PUSH || has_pushed())))
        .map(|source| SourceView {
            name: source.name.clone(),
            broker: source.broker.clone(),
            sight: source.sight,
            error: source.error.clone(),
            allows_replay: self.config.sources.get(&source.name).is_some_and(|source| source.allows_replay()),
            findings: source.findings.clone(),
        })
        .collect()
    }

    /// The firing alerts, the most severe and then the newest first.
    pub fn alerts(&self) -> Vec<AlertView> {
        let view = |alert: &Alert| {
            let info = alert.queue.as_ref().map(|queue| self.outbox.routing().queue_info(queue)).unwrap_or_default();
            let silenced = self.outbox.is_silenced(alert, self.now);
            AlertView { alert: alert.clone(), silenced, owner: info.owner, runbook: info.runbook }
        };
        let mut alerts: Vec<_> = self.outbox.firing().map(view).collect();
        alerts.sort_by_key(|view| Reverse((view.alert.severity, view.alert.fired_at)));
        alerts
    }

    pub fn health(&self) -> Health {
        Health {
            receivers: self.outbox.health(),
            ledger_bytes: self.ledger.used_bytes().ok().map(|bytes| bytes as u64),
            ledger_error: self.upkeep.write_error.clone(),
            config_error: self.config_error.clone(),
        }
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values()
    }

    pub fn causes(&self, filter: &CauseFilter) -> Vec<CauseView> {
        let queues = Globs::new(&filter.queue);
        let job_types = Globs::new(&filter.job_type);
        let series = (self.totals.queues(self.now))
            .filter(|queue| {
                filter.source.as_ref().is_none_or(|source| queue.source == *source) && queues.admits(&queue.queue)
            })
            .flat_map(|queue| queue.series())
            .filter(|(_, job, _)| job_types.admits(&job.job_type));
        let mut causes = CauseView::list(series, filter.cause.as_ref(), filter.limit.unwrap_or(100), self.now);
        causes.iter_mut().for_each(|cause| cause.resolved_at = self.resolved.get(&cause.cause).copied());
        causes
    }
}

impl DeployView {
    pub fn affects(&self, queue: &str, origin: Option<&str>) -> bool {
        self.deploy.queues.admits(queue) || origin.is_some_and(|origin| self.deploy.queues.matches(origin))
    }
}

impl Service {
    pub(super) fn new(name: Name) -> Self {
        Self { name, deploys: 0, latest: None }
    }

    /// The version most recently deployed to a dead letter's queue before `at`.
    pub(super) fn deployed_at<'a>(services: impl Iterator<Item = &'a Self>, death: &Death, at: Time) -> Option<Name> {
        (services.filter_map(|service| service.latest.as_ref()))
            .filter(|latest| latest.at <= at && latest.affects(&death.queue, death.origin.as_deref()))
            .max_by_key(|latest| latest.at)
            .map(|latest| latest.deploy.version.clone())
    }
}

impl SampleView {
    pub(super) fn new(source: &Name, death: &Death, at: Time) -> Self {
        Self {
            at,
            source: source.clone(),
            queue: death.queue.clone(),
            job_type: death.job_type.clone(),
            id: death.id.clone(),
            error: death.error.clone(),
            stack: death.sample.as_ref().and_then(|sample| sample.stack.clone()),
            attempts: death.attempts,
            version: death.version.clone(),
            fields: death.fields.clone(),
        }
    }
}
