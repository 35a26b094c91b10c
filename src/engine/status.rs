//! Read-only views of the engine's state, for the API, the commands and the page.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Engine, SourceView};
use crate::alerts::ReceiverHealth;
use crate::measures::{CauseView, Overall, QueueTotals, QueueView};
use crate::model::{Alert, CauseId, Death, Globs, Name, SourceStatus, Time};
use crate::throttle::Lease;

const DEFAULT_CAUSE_LIMIT: usize = 100;

/// Everything that `dlqd status` shows.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub at: Time,
    /// The version of dlqd.
    pub version: String,
    pub sources: Vec<SourceView>,
    pub totals: Overall,
    pub queues: Vec<QueueView>,
    pub alerts: Vec<AlertView>,
    pub throttles: Vec<Lease>,
    pub health: Health,
}

/// A firing alert, with what the config and the silences say about it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AlertView {
    #[serde(flatten)]
    pub alert: Alert,
    pub silenced: bool,
    pub owner: Option<String>,
    pub runbook: Option<String>,
}

/// The health of dlqd itself.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub receivers: Vec<ReceiverHealth>,
    pub ledger_bytes: Option<u64>,
    /// Why the ledger cannot be written, while it cannot.
    pub ledger_error: Option<String>,
    /// Why the latest reload of the config was refused, if it was.
    pub config_error: Option<String>,
}

/// One masked dead letter, kept as an example of its cause.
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
    /// The payload fields that the source's `keep` setting names.
    pub fields: BTreeMap<String, String>,
}

/// Selects causes. Each field that is given must match.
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
    /// The most causes to list. The default is 100.
    pub limit: Option<usize>,
}

impl Status {
    /// The totals of some queues, which are all that dlqd knows on `sources`.
    pub fn totals_of(queues: &[QueueView], sources: &[SourceView]) -> Overall {
        let mut totals = Overall::new(queues);
        // A source that dlqd cannot reach may have queues that it has never seen.
        if sources.iter().any(|source| source.sight != SourceStatus::Up) {
            totals.depth_complete = false;
            totals.last_hour_complete = false;
        }
        totals
    }
}

impl Engine {
    /// The firing alerts, the most severe first and then the newest.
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

    /// The causes in `queues` that match `filter`, busiest first.
    pub fn causes<'a>(&self, queues: impl Iterator<Item = &'a QueueTotals>, filter: &CauseFilter) -> Vec<CauseView> {
        let queue_names = Globs::new(&filter.queue);
        let job_types = Globs::new(&filter.job_type);
        let is_selected = |queue: &&QueueTotals| {
            filter.source.as_ref().is_none_or(|source| queue.source == *source) && queue_names.admits(&queue.queue)
        };
        let all_series = queues.filter(is_selected).flat_map(QueueTotals::series);
        let series = all_series.filter(|(_, job, _)| job_types.admits(&job.job_type));
        let limit = filter.limit.unwrap_or(DEFAULT_CAUSE_LIMIT);
        self.with_resolved_times(CauseView::list(series, filter.cause.as_ref(), limit, self.now))
    }

    /// Adds to each cause the time at which someone marked it as resolved, and how many are still dead.
    pub(super) fn with_resolved_times(&self, mut causes: Vec<CauseView>) -> Vec<CauseView> {
        for cause in &mut causes {
            cause.resolved_at = self.resolved.get(&cause.cause).copied();
            self.count_still_dead(cause);
        }
        causes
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
