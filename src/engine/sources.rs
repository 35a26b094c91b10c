//! What the engine knows about each source: its status, the gaps in observing it, its cursors and its latest audit.

use std::collections::BTreeMap;
use std::mem;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use utoipa::ToSchema;

use super::Engine;
use super::privacy::CursorValue;
use crate::config::BrokerAddress;
use crate::ledger::Record;
use crate::measures::{AuditProgress, Gap, GapLog, GapReason};
use crate::model::{Fact, Finding, Name, PUSH, SourceStatus, Time};

/// The state of one source. The ledger stores the fields that are not marked `skip`.
#[derive(Serialize, Deserialize)]
pub(super) struct SourceState {
    pub name: Name,
    /// When the source was first configured. What died earlier is backlog.
    pub first_watched: Time,
    /// The name that the source has in the journal, where that differs. See the `rename` module.
    #[serde(default)]
    pub journal_name: Option<Name>,
    /// The broker that the source was last configured to watch.
    #[serde(default)]
    pub address: Option<BrokerAddress>,
    #[serde(default)]
    pub gaps: GapLog,
    /// The kind of broker, such as "Kafka".
    #[serde(skip)]
    pub broker: String,
    #[serde(skip, default = "removed")]
    pub status: SourceStatus,
    /// Why the source is down, while it is.
    #[serde(skip)]
    pub error: Option<String>,
    /// The ledger stores each cursor as a record of its own.
    #[serde(skip)]
    pub cursors: BTreeMap<String, CursorValue>,
    /// `None` until the first audit, and while audits fail.
    #[serde(skip)]
    pub findings: Option<Vec<Finding>>,
}

/// A source counts as removed until the config names it.
fn removed() -> SourceStatus {
    SourceStatus::Removed
}

impl SourceState {
    pub fn new(name: Name, first_watched: Time) -> Self {
        Self {
            name,
            first_watched,
            journal_name: None,
            address: None,
            gaps: GapLog::never_watched(),
            broker: String::new(),
            status: removed(),
            error: None,
            cursors: BTreeMap::new(),
            findings: None,
        }
    }

    pub fn has_address(&self, address: &BrokerAddress) -> bool {
        // A ledger may hold a source with no address. If it came from the command line, its name is its address.
        self.address.clone().or_else(|| BrokerAddress::in_source_name(&self.name)).as_ref() == Some(address)
    }
}

/// A source, as the API and the page show it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SourceView {
    pub name: Name,
    pub broker: String,
    pub sight: SourceStatus,
    /// Why the source is down, while it is.
    pub error: Option<String>,
    pub allows_replay: bool,
    /// The findings of the latest audit. Null before the first audit, and while audits fail.
    pub findings: Option<Vec<Finding>>,
}

impl Engine {
    /// The sources in the config. `push` is among them once something has been pushed.
    pub fn sources(&self) -> Vec<SourceView> {
        let view = |source: &SourceState| SourceView {
            name: source.name.clone(),
            broker: source.broker.clone(),
            sight: source.status,
            error: source.error.clone(),
            allows_replay: self.config.sources.get(&source.name).is_some_and(|source| source.allows_replay()),
            findings: source.findings.clone(),
        };
        self.shown_sources().map(view).collect()
    }

    pub fn first_watched(&self, source: &str) -> Time {
        self.sources.get(source).map_or(self.now, |source| source.first_watched)
    }

    /// The gaps since `from` of the sources that `is_wanted` selects, oldest first.
    pub fn gaps_of(&self, is_wanted: impl Fn(&Name) -> bool, from: Time) -> Vec<Gap> {
        let sources: Vec<_> = self.shown_sources().filter(|source| is_wanted(&source.name)).collect();
        let oldest_source = sources.iter().min_by_key(|source| source.first_watched).map(|source| &source.name);
        let mut gaps: Vec<_> = sources.iter().flat_map(|it| it.gaps.since(&it.name, from, self.now)).collect();
        // Adding a source must not mark the whole past of the others as unobserved.
        gaps.retain(|gap| gap.reason != GapReason::NotWatchedYet || Some(&gap.source) == oldest_source);
        gaps.sort_by_key(|gap| gap.from);
        gaps
    }

    pub fn set_source_status(&mut self, source: &Name, status: SourceStatus, reason: Option<String>) {
        self.note(source, Fact::SourceStatus { sight: status, reason });
    }

    /// Whether the source has reported a queue that its latest audit did not cover.
    pub fn has_unaudited_queues(&self, source: &Name) -> bool {
        let mut queues = self.totals.queues(self.now).filter(|queue| queue.source == *source);
        queues.any(|queue| queue.state.is_some() && queue.audit == AuditProgress::NotAudited)
    }

    /// Notes which queues an audit that starts now will cover. It may miss a queue that is found later.
    pub fn start_audit(&mut self, source: &Name) {
        for queue in self.totals.queues_of(source) {
            if queue.gone_at.is_none() && queue.audit == AuditProgress::NotAudited {
                queue.audit = AuditProgress::Running;
            }
        }
    }

    /// Takes in the result of the audit that `start_audit` announced. `findings` is `None` if it failed.
    pub fn finish_audit(&mut self, name: &Name, findings: Option<Vec<Finding>>) {
        let Some(source) = self.sources.get_mut(name) else { return };
        for queue in self.totals.queues_of(name) {
            let was_covered = findings.is_some() && queue.audit != AuditProgress::NotAudited;
            queue.audit = if was_covered { AuditProgress::Audited } else { AuditProgress::NotAudited };
        }
        let known = source.findings.as_deref().unwrap_or_default();
        let new_losses = findings.iter().flatten().filter(|it| !it.advice_only && !known.contains(it)).count();
        if new_losses > 0 {
            warn!("{new_losses} settings on {name} can lose dead letters: dlqd audit shows them, each with its fix");
        }
        source.findings = findings;
    }

    /// Applies a `Fact::SourceStatus`. Returns false if the status has not changed.
    pub(super) fn apply_source_status(&mut self, name: &Name, status: SourceStatus, reason: Option<String>) -> bool {
        let Some(source) = self.sources.get_mut(name) else { return false };
        source.error = reason;
        if mem::replace(&mut source.status, status) == status {
            return false;
        }
        let was_watched_before = source.gaps.current_reason() != Some(GapReason::NotWatchedYet);
        source.gaps.on_status(status, self.now);
        self.ledger.writes.put(Record::Source, name, source);
        if status == SourceStatus::Up {
            if *name != PUSH {
                info!("watching {} on {name}", source.broker);
            }
            for queue in self.totals.queues_of(name) {
                queue.unobserved = false;
                queue.last_gap_ended_at = was_watched_before.then_some(self.now);
            }
        } else {
            self.depths.forget_source(name);
            for queue in self.totals.queues_of(name) {
                queue.set_unobserved();
                if status == SourceStatus::Removed {
                    queue.set_gone(self.now);
                }
            }
        }
        true
    }

    fn shown_sources(&self) -> impl Iterator<Item = &SourceState> {
        let has_pushes = self.totals.queues(self.now).any(|queue| queue.source == PUSH);
        self.sources.values().filter(move |it| it.status != SourceStatus::Removed && (it.name != PUSH || has_pushes))
    }
}
