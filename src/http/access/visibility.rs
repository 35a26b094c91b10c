//! The rules for what a caller sees of each kind of thing.
//!
//! A dead letter queue is visible if a grant matches its own name. Everything else follows from the visible queues.

use std::sync::Arc;

use foldhash::HashSet;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::engine::{DeployView, Engine};
use crate::incidents::Incident;
use crate::measures::QueueTotals;
use crate::model::{Alert, Deploy, Event, Fact, Name, QueuePattern, QueuePatterns, SourceStatus, without_retrying};
use crate::replay::RunView;

/// Stands in for the error of a source, which may name any queue on it.
pub const HIDDEN_REASON: &str = "Only someone who may read the whole source sees why.";

/// Narrows a view to the queues of one owner or one source.
#[derive(Clone, Default, PartialEq, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Focus {
    /// Show only the queues that the config gives this owner.
    #[param(required = false)]
    pub owner: String,
    /// Show only the queues of this source.
    #[param(required = false)]
    pub source: String,
}

/// What one caller can see at one moment. It does not borrow the engine, so it can also filter reads of the ledger.
#[derive(Clone)]
pub struct Visibility {
    allowed: QueuePatterns,
    /// `None` if everything is visible.
    known: Option<Arc<KnownQueues>>,
}

/// The visible queues that dlqd knows now. Each is named with its source.
#[derive(Default)]
struct KnownQueues {
    queues: HashSet<(Name, Name)>,
    /// The allowed queues that feed them.
    origins: HashSet<(Name, Name)>,
    sources: HashSet<Name>,
    /// Whether allowed queues beyond these are hidden, because they are out of focus.
    is_focused: bool,
}

impl Focus {
    fn has_source(&self, source: &str) -> bool {
        self.source.is_empty() || self.source == source
    }

    fn has_queue(&self, engine: &Engine, queue: &QueueTotals) -> bool {
        let owner = || engine.outbox().routing().queue_info(&queue.queue).owner;
        self.has_source(&queue.source) && (self.owner.is_empty() || owner().as_ref() == Some(&self.owner))
    }
}

impl Visibility {
    pub fn new(engine: &Engine, allowed: &QueuePatterns, focus: &Focus) -> Self {
        let is_focused = *focus != Focus::default();
        if allowed.is_all() && !is_focused {
            return Self { allowed: allowed.clone(), known: None };
        }
        let mut known = KnownQueues { is_focused, ..KnownQueues::default() };
        for queue in engine.totals().queues(engine.now()) {
            if allowed.has_queue(&queue.source, &queue.queue) && focus.has_queue(engine, queue) {
                known.queues.insert((queue.source.clone(), queue.queue.clone()));
                // Several teams' queues may feed one dead letter queue, so the grant must match an origin too.
                let origin = queue.origin.clone().filter(|origin| allowed.has_queue(&queue.source, origin));
                known.origins.extend(origin.map(|origin| (queue.source.clone(), origin)));
                known.sources.insert(queue.source.clone());
            }
        }
        for source in engine.sources().into_iter().filter(|source| focus.has_source(&source.name)) {
            // A source that dlqd cannot see may hold the caller's queues. Hiding it would be a false all-clear.
            let may_hide_queues = source.sight != SourceStatus::Up && allowed.reaches_source(&source.name);
            if may_hide_queues || (allowed.has_whole_source(&source.name) && focus.owner.is_empty()) {
                known.sources.insert(source.name);
            }
        }
        Self { allowed: allowed.clone(), known: Some(Arc::new(known)) }
    }

    pub fn allowed(&self) -> &QueuePatterns {
        &self.allowed
    }

    pub fn has_queue(&self, source: &Name, queue: &Name) -> bool {
        match &self.known {
            None => true,
            Some(known) if known.is_focused => known.queues.contains(&(source.clone(), without_retrying(queue).into())),
            Some(_) => self.allowed.has_queue(source, queue),
        }
    }

    /// Like `has_queue`, but a queue is also in focus if it feeds one that is. Throttles are on those.
    pub fn has_queue_or_origin(&self, source: &Name, queue: &Name) -> bool {
        let is_origin = |known: &Arc<KnownQueues>| known.origins.contains(&(source.clone(), queue.clone()));
        self.has_queue(source, queue) || self.known.as_ref().is_some_and(is_origin)
    }

    pub fn has_source(&self, source: &Name) -> bool {
        self.known.as_ref().is_none_or(|known| known.sources.contains(source))
    }

    /// A replay's figures are sums over its queues, so it is visible only as a whole.
    pub fn has_replay(&self, run: &RunView) -> bool {
        let is_in_focus = || run.queues.iter().any(|it| self.has_queue(&it.source, &it.queue));
        match &self.known {
            None => true,
            Some(known) => self.allowed.contains(&run.named_queues()) && (!known.is_focused || is_in_focus()),
        }
    }

    pub fn alert(&self, mut alert: Alert) -> Option<Alert> {
        if let Some(queue) = &alert.queue {
            return self.has_queue(&alert.source, queue).then_some(alert);
        }
        if !self.allowed.has_whole_source(&alert.source) {
            alert.summary = HIDDEN_REASON.into();
        }
        self.has_source(&alert.source).then_some(alert)
    }

    /// The visible part of an incident.
    pub fn incident(&self, incident: Incident) -> Option<Incident> {
        if self.allowed.is_all() {
            return Some(incident);
        }
        incident.part(&self.allowed, |alert| self.alert(alert))
    }

    /// A deploy that can affect a visible queue, without its patterns for other queues.
    pub fn deploy(&self, deploy: Deploy) -> Option<Deploy> {
        let Some(known) = self.known.as_ref().filter(|_| !deploy.queues.is_empty()) else { return Some(deploy) };
        let names: Vec<&str> = known.queues.iter().chain(&known.origins).map(|(_, name)| &**name).collect();
        let mut queues = deploy.queues.without_others(&names);
        if queues.is_empty()
            && !known.is_focused
            && self.allowed.contains(&QueuePattern::on_any_source(&deploy.queues).into())
        {
            // None of its queues has had a dead letter yet.
            queues = deploy.queues.clone();
        }
        (!queues.is_empty()).then_some(Deploy { queues, ..deploy })
    }

    pub fn deploy_view(&self, view: DeployView) -> Option<DeployView> {
        Some(DeployView { at: view.at, deploy: self.deploy(view.deploy)? })
    }

    /// An event of the export. Its source must have its name from the config.
    pub fn event(&self, mut event: Event) -> Option<Event> {
        let source = &event.source;
        let is_visible = match &mut event.fact {
            Fact::DeadLetter(death) | Fact::FirstFailure(death) => self.has_queue(source, &death.queue),
            Fact::Replay { queue, .. }
            | Fact::ReplayReturned { queue, .. }
            | Fact::BacklogRead { queue, .. }
            | Fact::Depth { queue, .. }
            | Fact::QueueGone { queue }
            | Fact::Missed { queue, .. }
            | Fact::Expired { queue, .. } => self.has_queue(source, queue),
            Fact::Throughput { queue, .. } | Fact::Throttled { queue, .. } => self.has_queue_or_origin(source, queue),
            Fact::Deploy(deploy) => {
                *deploy = self.deploy(deploy.clone())?;
                true
            }
            Fact::SourceStatus { reason, .. } => {
                if !self.allowed.has_whole_source(source) {
                    *reason = None;
                }
                self.has_source(source)
            }
            // The cause may be another team's.
            Fact::CauseResolved { .. } => self.allowed.is_all(),
            Fact::Regrouped | Fact::ClockJumped { .. } => true,
        };
        is_visible.then_some(event)
    }
}
