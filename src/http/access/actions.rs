//! Everything that an admin can change. Each action is checked, carried out and recorded in one call to the engine.
//!
//! What the caller may not read is answered as if it did not exist. What they may read but not change is refused.

use std::collections::BTreeSet;

use axum::http::StatusCode;

use super::Caller;
use crate::alerts::{Matcher, Silence};
use crate::digest::Digest;
use crate::engine::{CauseFilter, Engine, TrailAction};
use crate::http::ApiError;
use crate::incidents::{IncidentSummary, TimelineEntry};
use crate::model::spelling::percent;
use crate::model::{CauseId, Globs, Name, PUSH, QueuePattern, QueuePatterns, Span};
use crate::replay::{Action, Command, Request, RunView};
use crate::throttle::{ManualThrottle, Throttle, ThrottleScope, ThrottleSelection};

/// Every alert is compared with every silence, so their number has a limit.
const MAX_SILENCES: usize = 1000;

impl Caller {
    /// Starts to plan a replay or a dismissal. The plan covers only the caller's queues, whatever the request selects.
    pub async fn plan_replay(&self, request: Request) -> Result<RunView, ApiError> {
        Ok(self.engine.plan_replay(request, self.rights.admin.clone(), self.name.clone()).await??)
    }

    /// Approves, pauses, resumes or cancels a replay. `accepted` are the other consumers that an approval accepts.
    pub async fn steer_replay(&self, id: String, command: Command, accepted: Vec<String>) -> Result<RunView, ApiError> {
        self.change(move |caller, engine| {
            let run = &caller.view(engine).replay(&id)?.view;
            caller.rights.check_admin_of(&run.named_queues(), "this replay takes from a queue that is not yours")?;
            if matches!(command, Command::Approve | Command::Resume) && run.request.action == Action::Replay {
                caller.check_may_send(run)?;
            }
            Ok(engine.steer_replay(&id, command, &caller.name, &accepted)?)
        })
        .await
    }

    /// Adds a silence. It applies only to the caller's queues, also if it names a cause or an incident that is shared.
    pub async fn silence(&self, mut matcher: Matcher, duration: Span, reason: String) -> Result<Silence, ApiError> {
        self.change(move |caller, engine| {
            matcher.queue = matcher.queue.map_text(|pattern| engine.queue_mask().name(pattern));
            let own = &caller.rights.admin;
            let is_narrow =
                if matcher.queue.is_empty() { matcher.names_a_problem() } else { own.contains_names(&matcher.queue) };
            let is_allowed = own.contains(&matcher.queues()) || (is_narrow && matcher.source.is_empty());
            if !is_allowed {
                return Err(caller.rights.refuse("this silence is wider than your queues"));
            }
            if engine.outbox().silences().count() >= MAX_SILENCES {
                return Err(ApiError::new(StatusCode::CONFLICT, format!("there are {MAX_SILENCES} silences already")));
            }
            let silence = engine.silence(matcher, own.clone(), duration, caller.name.clone(), reason);
            let text = format!("Silenced {silence} for {duration}.{}", because(&silence.reason));
            engine.record_action(&caller.name, TrailAction::Silence, &silence.id, &text, silence.queues());
            Ok(silence)
        })
        .await
    }

    /// Ends a silence early. Returns `None` if there is no such silence.
    pub async fn unsilence(&self, id: String) -> Result<Option<Silence>, ApiError> {
        self.change(move |caller, engine| {
            let Some(whole) = engine.outbox().silences().find(|it| it.id == id).cloned() else { return Ok(None) };
            let Some(visible) = caller.view(engine).silence(whole.clone()) else { return Ok(None) };
            caller.rights.check_admin_of(&whole.queues(), "this silence is wider than your queues")?;
            engine.unsilence(&id, &caller.name);
            let text = format!("Ended the silence of {visible}.");
            engine.record_action(&caller.name, TrailAction::Silence, &id, &text, whole.queues());
            Ok(Some(visible))
        })
        .await
    }

    /// Marks a cause as resolved. The cause must occur in none but the caller's queues.
    pub async fn resolve_cause(&self, id: CauseId) -> Result<(), ApiError> {
        self.change(move |caller, engine| {
            let filter = CauseFilter { cause: Some(id.clone()), ..CauseFilter::default() };
            let cause = caller.view(engine).causes(&filter).pop();
            let cause = cause.ok_or_else(|| ApiError::not_found(format!("there is no cause {id}")))?;
            let all = engine.totals().queues(engine.now());
            let occurring: Vec<_> = all.filter(|it| it.series().any(|(_, _, series)| series.cause.id == id)).collect();
            let queues = QueuePatterns::exactly(occurring.iter().map(|queue| (&*queue.source, &*queue.queue)));
            caller.rights.check_admin_of(&queues, "this cause also occurs in a queue that is not yours")?;
            // A team's mark must not turn another team's first dead letter into a regression.
            let is_team = !caller.rights.admin.is_all();
            let limited_to = is_team.then(|| occurring.iter().map(|queue| queue.queue.clone()).collect());
            engine.resolve_cause(id.clone(), limited_to);
            let text = format!("Marked the cause “{}” as resolved.", cause.title);
            engine.record_action(&caller.name, TrailAction::Resolve, &id, &text, queues);
            Ok(())
        })
        .await
    }

    /// Sets a throttle on the jobs of `which`. Its source may be left out if only one has such a queue.
    pub async fn set_throttle(
        &self,
        which: ThrottleSelection,
        admit: f64,
        duration: Span,
        reason: String,
    ) -> Result<Throttle, ApiError> {
        self.change(move |caller, engine| {
            let ThrottleSelection { source, queue, job_type, version } = which;
            let queue = engine.queue_mask().name(&queue);
            let scope = ThrottleScope { source: caller.source_of(engine, source, &queue)?, queue, job_type, version };
            let queues = caller.check_may_throttle(&scope.source, &scope.queue)?;
            caller.check_queue_exists(engine, &scope)?;
            let manual = ManualThrottle { scope, admit, duration, by: caller.name.clone(), reason: reason.clone() };
            let throttle = engine.set_throttle(manual).map_err(|error| ApiError::new(StatusCode::CONFLICT, error))?;
            let text =
                format!("Throttled {} to {} for {duration}.{}", jobs_of(&throttle), percent(admit), because(&reason));
            engine.record_action(&caller.name, TrailAction::Throttle, &throttle.lease.queue, &text, queues);
            Ok(throttle)
        })
        .await
    }

    /// Ends the selected throttles on the caller's queues, and returns them.
    pub async fn clear_throttles(
        &self,
        which: ThrottleSelection,
        hold_off: Span,
        reason: String,
    ) -> Result<Vec<Throttle>, ApiError> {
        self.change(move |caller, engine| {
            let which = ThrottleSelection { queue: engine.queue_mask().name(&which.queue), ..which };
            let selected = caller.view(engine).throttles().into_iter().filter(|it| which.covers(&it.lease.scope()));
            let sources: BTreeSet<Name> = selected.map(|throttle| throttle.lease.source).collect();
            for source in &sources {
                caller.check_may_throttle(source, &which.queue)?;
            }
            let mut ended = Vec::new();
            for source in sources {
                let on_source = ThrottleSelection { source: Some(source), ..which.clone() };
                ended.extend(engine.clear_throttles(&on_source, hold_off, &caller.name, &reason));
            }
            for throttle in &ended {
                let text = format!("Lifted the throttle on {}.{}", jobs_of(throttle), because(&reason));
                let queues = QueuePatterns::exactly([(&*throttle.lease.source, &*which.queue)]);
                engine.record_action(&caller.name, TrailAction::Throttle, &which.queue, &text, queues);
            }
            Ok(ended)
        })
        .await
    }

    /// Acknowledges an incident. That stops its reminders to everyone, so all its queues must be the caller's.
    /// If someone already has acknowledged it, nothing changes.
    pub async fn acknowledge(&self, id: Name) -> Result<IncidentSummary, ApiError> {
        self.change(move |caller, engine| {
            let incident = caller.view(engine).incident(&id)?;
            let queues = engine.incident(&id)?.map(|whole| whole.queues()).unwrap_or_default();
            caller.rights.check_admin_of(&queues, "this incident also concerns a queue that is not yours")?;
            if !incident.is_open() {
                return Err(ApiError::new(StatusCode::CONFLICT, format!("incident {id} has already resolved")));
            }
            if incident.acknowledged.is_none() {
                engine.acknowledge_incident(&id, &caller.name, !caller.rights.admin.is_all());
                let text = format!("Acknowledged the incident {id}.");
                engine.record_action(&caller.name, TrailAction::Incident, &id, &text, queues);
            }
            Ok(IncidentSummary::from(&caller.view(engine).incident(&id)?))
        })
        .await
    }

    /// Adds a note to an incident. It is shown to those who can see all that its writer could see of the incident.
    pub async fn add_note(&self, id: Name, note: String) -> Result<TimelineEntry, ApiError> {
        self.change(move |caller, engine| {
            let incident = caller.view(engine).incident(&id)?;
            let own = &caller.rights.admin;
            let has_own_place = incident.places.iter().any(|place| own.has_queue(&place.source, &place.queue));
            if !has_own_place && !own.contains(&incident.queues()) {
                return Err(caller.rights.refuse("this incident concerns none of your queues"));
            }
            let mut queues = incident.queues();
            if !caller.rights.read.contains(&queues) {
                queues = caller.rights.read.clone();
            }
            let entry = engine.add_note(&id, &note, &caller.name, queues.clone());
            let text = format!("Added a note to the incident {id}.");
            engine.record_action(&caller.name, TrailAction::Incident, &id, &text, queues);
            Ok(entry)
        })
        .await
    }

    /// Sends the digest to all its receivers now.
    pub async fn send_digest(&self) -> Result<Digest, ApiError> {
        self.rights.check_admin_of(&QueuePatterns::all(), "the digest is about all queues")?;
        if self.config().digest.receivers.is_empty() {
            return Err(ApiError::bad_request(
                "the digest has no receiver: name one in digest.receivers in the config",
            ));
        }
        let draft = self.engine.call(|engine| engine.draft_digest()).await?;
        let draft = self.engine.complete_digest(draft).await?;
        self.change(move |caller, engine| {
            engine.send_digest(&draft);
            engine.record_action(&caller.name, TrailAction::Digest, "digest", "Sent the digest.", QueuePatterns::all());
            Ok(draft.digest(|_| true))
        })
        .await
    }

    async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Self, &mut Engine) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let caller = self.clone();
        self.engine.call(move |engine| change(&caller, engine)).await?
    }

    /// A dead letter goes back to the queue that it came from, which may be another team's if they share a DLQ.
    fn check_may_send(&self, run: &RunView) -> Result<(), ApiError> {
        for queue in &run.queues {
            for target in queue.targets.keys() {
                let refusal = format!("this replay sends to {target:?}, which is not your queue");
                self.rights.check_admin_of(&QueuePattern::exactly(&queue.source, target).into(), &refusal)?;
            }
        }
        Ok(())
    }

    /// Producers obey a throttle on their queue's name, whichever source it is for. So a grant that is limited by
    /// source covers only the names that dlqd has seen on that source.
    fn check_queue_exists(&self, engine: &Engine, scope: &ThrottleScope) -> Result<(), ApiError> {
        let view = self.view(engine);
        let is_known = view
            .queues()
            .any(|known| known.source == scope.source && *known.origin.as_ref().unwrap_or(&known.queue) == scope.queue);
        if is_known {
            return Ok(());
        }
        let on_any_source = QueuePattern::on_any_source(&Globs::literal([&*scope.queue]));
        let refusal = format!("dlqd knows no queue {:?} on {}", scope.queue, scope.source);
        self.rights.check_admin_of(&on_any_source.into(), &refusal)
    }

    /// A grant must match the queue that producers write to. Its dead letter queue is not enough, because several
    /// teams' queues may feed one.
    fn check_may_throttle(&self, source: &str, queue: &str) -> Result<QueuePatterns, ApiError> {
        let queues = QueuePatterns::exactly([(source, queue)]);
        self.rights.check_admin_of(&queues, &format!("you may not throttle {queue:?}"))?;
        Ok(queues)
    }

    /// The source of a throttle on `queue`, which is the queue that producers write to.
    /// dlqd may not know a queue that has had no dead letter. Such a queue can still be throttled.
    fn source_of(&self, engine: &Engine, given: Option<Name>, queue: &Name) -> Result<Name, ApiError> {
        let configured = &engine.config().sources;
        if let Some(source) = given {
            let unknown = ApiError::bad_request(format!("there is no source named {source:?}"));
            return (source == PUSH || configured.contains_key(&source)).then_some(source).ok_or(unknown);
        }
        let view = self.view(engine);
        let matching = view.queues().filter(|known| known.origin.as_ref().unwrap_or(&known.queue) == queue);
        let mut sources: BTreeSet<&Name> = matching.map(|known| &known.source).collect();
        if sources.is_empty() {
            if let Some(origin) = view.queues().filter(|it| it.queue == *queue).find_map(|it| it.origin.as_ref()) {
                let advice = format!("{queue:?} is a dead letter queue: producers write to {origin:?}");
                return Err(ApiError::bad_request(advice));
            }
            let own: Vec<&Name> = configured.keys().filter(|source| self.rights.admin.reaches_source(source)).collect();
            if let [only] = own[..] {
                sources.insert(only);
            }
        }
        if sources.len() > 1 {
            return Err(ApiError::bad_request(format!("name the source: {queue:?} is on each of {sources:?}")));
        }
        Ok(sources.pop_first().map_or_else(|| PUSH.into(), Name::clone))
    }
}

/// The jobs that a throttle is on, such as "charge in billing on main".
fn jobs_of(Throttle { lease, .. }: &Throttle) -> String {
    let version = lease.version.as_ref().map(|version| format!(" at version {version}")).unwrap_or_default();
    format!("{} in {} on {}{version}", lease.job_type.as_deref().unwrap_or("every job type"), lease.queue, lease.source)
}

fn because(reason: &str) -> String {
    if reason.is_empty() { String::new() } else { format!(" Reason: {reason}") }
}
