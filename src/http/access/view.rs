//! The engine's present state, as one caller may see it.

use std::collections::BTreeMap;

use super::visibility::{HIDDEN_REASON, Visibility};
use crate::alerts::{NO_CAUSE, QueueInfo, ReceiverHealth, Silence};
use crate::engine::{AlertView, CauseFilter, ChartPlan, ChartQuery, Engine, Health, SourceView, Status};
use crate::http::ApiError;
use crate::incidents::Incident;
use crate::measures::{CauseView, Gap, QueueTotals, QueueView};
use crate::model::{CauseId, Finding, Name, QueuePatterns, Time};
use crate::replay::{ReplayError, Run, RunView};
use crate::throttle::{EndedThrottle, Lease, Throttle};

/// The engine, without what one caller may not see. What is hidden looks as if it did not exist.
pub struct View<'a> {
    pub(super) engine: &'a Engine,
    pub(super) visible: Visibility,
}

impl<'a> View<'a> {
    pub fn now(&self) -> Time {
        self.engine.now()
    }

    pub fn queues(&self) -> impl Iterator<Item = &'a QueueTotals> {
        let all = self.engine.totals().queues(self.now());
        all.filter(|queue| self.visible.has_queue(&queue.source, &queue.queue))
    }

    pub fn queue(&self, source: &Name, queue: &Name) -> Option<&'a QueueTotals> {
        self.engine.totals().find(source, queue).filter(|_| self.visible.has_queue(source, queue))
    }

    /// The owner and runbook that the config gives a queue.
    pub fn queue_info(&self, queue: &str) -> QueueInfo {
        self.engine.outbox().routing().queue_info(queue)
    }

    pub fn status(&self) -> Status {
        let sources = self.sources();
        let queues = QueueView::list(self.queues(), self.now());
        let mut throttles = self.engine.throttles().leases(self.now());
        throttles.retain(|lease| self.has_lease(lease));
        Status {
            at: self.now(),
            version: env!("CARGO_PKG_VERSION").into(),
            totals: Status::totals_of(&queues, &sources),
            sources,
            queues,
            alerts: self.alerts(),
            throttles,
            health: self.health(),
        }
    }

    pub fn sources(&self) -> Vec<SourceView> {
        let mut sources = self.engine.sources();
        sources.retain(|source| self.visible.has_source(&source.name));
        for source in sources.iter_mut().filter(|source| !self.visible.allowed().has_whole_source(&source.name)) {
            if source.error.is_some() {
                source.error = Some(HIDDEN_REASON.into());
            }
            let is_visible =
                |it: &Finding| it.queue == "*" || self.visible.has_queue_or_origin(&source.name, &it.queue);
            if let Some(findings) = &mut source.findings {
                findings.retain(is_visible);
            }
        }
        sources
    }

    /// The periods since `from` in which one source, or any source, was not observed.
    pub fn unobserved_since(&self, source: Option<&str>, from: Time) -> Vec<Gap> {
        self.engine.gaps_of(|name| self.visible.has_source(name) && source.is_none_or(|it| it == &**name), from)
    }

    /// The health of dlqd, with the receivers that get the alerts of the visible queues.
    pub fn health(&self) -> Health {
        let mut health = self.engine.health();
        if self.visible.allowed().is_all() {
            return health;
        }
        let is_own = |receiver: &ReceiverHealth| {
            let Some(config) = self.engine.config().receivers.get(&receiver.name) else { return false };
            self.queues().any(|queue| config.wants_queue_of(&queue.source, &queue.queue, queue.origin.as_ref()))
        };
        health.receivers.retain(is_own);
        if health.config_error.is_some() {
            health.config_error = Some("Only someone who may read all queues sees why.".into());
        }
        health
    }

    /// The firing alerts, the most severe first and then the newest.
    pub fn alerts(&self) -> Vec<AlertView> {
        let visible = |view: AlertView| Some(AlertView { alert: self.visible.alert(view.alert)?, ..view });
        self.engine.alerts().into_iter().filter_map(visible).collect()
    }

    /// The causes that match `filter`, busiest first. Their figures count only the visible queues.
    pub fn causes(&self, filter: &CauseFilter) -> Vec<CauseView> {
        self.engine.causes(self.queues(), filter)
    }

    /// Every cause that `query` selects, including those with no dead letter in its range.
    pub fn charted_causes(&self, query: &ChartQuery) -> Vec<CauseView> {
        self.engine.charted_causes(self.queues(), query)
    }

    /// The title of each of these causes that occurs in a visible queue.
    pub fn cause_titles<'b>(&self, causes: impl IntoIterator<Item = &'b CauseId>) -> BTreeMap<CauseId, String> {
        let wanted: foldhash::HashSet<&CauseId> = causes.into_iter().collect();
        let mut titles = BTreeMap::new();
        if wanted.is_empty() {
            return titles;
        }
        for (_, _, series) in self.queues().flat_map(QueueTotals::series) {
            if wanted.contains(&series.cause.id) {
                titles.insert(series.cause.id.clone(), series.cause.title.clone());
            }
        }
        titles
    }

    /// Whether dlqd has ever been told of a deploy.
    pub fn knows_deploys(&self) -> bool {
        self.engine.services().next().is_some()
    }

    pub fn throttles(&self) -> Vec<Throttle> {
        let mut throttles = self.engine.throttles().list(self.now());
        throttles.retain(|throttle| self.has_lease(&throttle.lease));
        throttles
    }

    pub fn ended_throttles(&self) -> Vec<EndedThrottle> {
        let mut ended = self.engine.throttles().effects().ended(self.now());
        ended.retain(|throttle| self.visible.has_queue_or_origin(&throttle.scope.source, &throttle.scope.queue));
        ended
    }

    /// The number of producers that ask for throttles. It is not known which queues they write to.
    pub fn connected_producers(&self) -> u64 {
        self.engine.throttles().effects().connected_producers()
    }

    /// The replays, newest first.
    pub fn replays(&self) -> Vec<RunView> {
        let mut runs = self.engine.replays().views();
        runs.retain(|run| self.visible.has_replay(run));
        runs
    }

    pub fn replay(&self, id: &str) -> Result<&'a Run, ReplayError> {
        let run = self.engine.replays().get(id)?;
        if self.visible.has_replay(&run.view) { Ok(run) } else { Err(ReplayError::NotFound(id.into())) }
    }

    pub fn silences(&self) -> Vec<Silence> {
        self.engine.outbox().silences().filter_map(|silence| self.silence(silence.clone())).collect()
    }

    /// A silence that can hold back an alert of a visible queue, without its patterns for anything else.
    pub(super) fn silence(&self, mut silence: Silence) -> Option<Silence> {
        let allowed = self.visible.allowed();
        if !allowed.contains(&silence.queues()) {
            let silenced: Vec<&QueueTotals> = self.queues().filter(|queue| self.applies_to(&silence, queue)).collect();
            if silenced.is_empty() {
                return None;
            }
            let sources: Vec<&str> = silenced.iter().map(|queue| &*queue.source).collect();
            let names = silenced.iter().flat_map(|queue| queue.origin.iter().chain([&queue.queue]));
            silence.matcher.source = silence.matcher.source.without_others(&sources);
            silence.matcher.queue = silence.matcher.queue.without_others(&names.map(|it| &**it).collect::<Vec<_>>());
            let job_types = silenced.iter().flat_map(|queue| queue.job_types.values()).map(|job| &*job.job_type);
            silence.matcher.job_type = silence.matcher.job_type.without_others(&job_types.collect::<Vec<_>>());
        }
        if !allowed.contains(&silence.limited_to) {
            // The queues of whoever added it are none of this caller's business.
            silence.limited_to = QueuePatterns::all();
        }
        Some(silence)
    }

    /// The visible part of an incident.
    pub(super) fn incident(&self, id: &str) -> Result<Incident, ApiError> {
        let missing = || format!("there is no incident {id}: dlqd keeps an incident for 92 days after it resolves");
        let incident = self.engine.incident(id)?.and_then(|incident| self.visible.incident(incident));
        incident.ok_or_else(|| ApiError::not_found(missing()))
    }

    pub(super) fn plan_chart(&self, query: &ChartQuery) -> ChartPlan {
        self.engine.plan_chart(self.queues(), |source| self.visible.has_source(source), query)
    }

    pub(super) fn has_lease(&self, lease: &Lease) -> bool {
        self.visible.has_queue_or_origin(&lease.source, &lease.queue)
    }

    /// Whether a silence names a queue, and only job types, causes and incidents that the queue has had.
    fn applies_to(&self, silence: &Silence, queue: &QueueTotals) -> bool {
        let matcher = &silence.matcher;
        let has_job_type = || queue.job_types.values().any(|job| matcher.job_type.matches(&job.job_type));
        let has_cause = |id: &CauseId| *id == NO_CAUSE || queue.series().any(|(_, _, series)| series.cause.id == *id);
        let has_incident = |id: &Name| {
            self.incident(id).is_ok_and(|incident| incident.queues().has_queue(&queue.source, &queue.queue))
        };
        silence.limited_to.has_queue(&queue.source, &queue.queue)
            && matcher.source.admits(&queue.source)
            && queue.origin.iter().chain([&queue.queue]).any(|name| matcher.queue.admits(name))
            && (matcher.job_type.is_empty() || has_job_type())
            && matcher.cause.as_ref().is_none_or(has_cause)
            && matcher.incident.as_ref().is_none_or(has_incident)
    }
}
