//! Decides which alerts fire. It reads no clock and does no I/O.
//!
//! The [`Detector`] passes each event to the rules: `inflow` (`spike` and `regression`), `critical`, `levels`
//! (`depth`, `oldest_age` and `expiring`), `replay_drop` and `source_down`. A rule reads a `RuleContext`, raises
//! and resolves alerts in `ActiveAlerts`, and asks the `Scheduler` for a *review* when it must look again later.
//!
//! Every map is ordered, so the same events always give the same alerts in the same order.

mod active_alerts;
mod alert_key;
mod checkpoint;
mod clock;
mod config;
mod context;
mod critical;
mod deploys;
mod inflow;
mod levels;
mod observation;
mod periods;
mod replay_drop;
mod roots;
mod running_total;
mod scheduler;
mod shares;
mod source_down;
mod state;
mod stats;
#[cfg(test)]
mod tests;
mod throttles;
mod words;

use std::collections::BTreeMap;

use self::alert_key::AlertKey;
pub use self::checkpoint::CheckpointError;
pub use self::config::{DetectConfig, Sensitivity};
use self::context::RuleOutput;
pub use self::inflow::{Band, QuietBursts};
use self::levels::ReportedContents;
use self::periods::TimeRange;
pub use self::roots::root_of;
pub use self::shares::{Share, Shares};
use self::state::DetectorState;
use self::throttles::ThrottledJobs;
use crate::model::{Alert, AlertState, Event, Fact, Name, Outcome, Rule, SourceStatus, Span, Time};

/// An event that claims to be this old comes from a machine whose clock was never set. It counts as happening now.
const IMPOSSIBLE_AGE: Span = Span::from_days(3650);
/// The shortest time in which a spike can fire and resolve. A younger alert that receivers do not know of after a
/// restart was never sent to them. An older one was resolved just before the restart.
const MIN_ALERT_LIFETIME: Span = Span::from_secs(10);

/// Turns events into alerts.
///
/// Call `handle` for each event in order of `seen_at`, and call `advance` as time passes. The alerts depend only
/// on the events, and not on when or how often `advance` is called.
pub struct Detector {
    config: DetectConfig,
    /// Whether the config has changed since the last step.
    config_changed: bool,
    /// The alerts that were given to `adopt`. They take effect after the reviews from before the restart have run.
    alerts_to_adopt: Option<Vec<Alert>>,
    state: DetectorState,
}

impl Detector {
    pub fn new(config: &DetectConfig) -> Self {
        Self { config: config.clone(), config_changed: false, alerts_to_adopt: None, state: DetectorState::default() }
    }

    /// Restores a checkpoint that this release or an earlier one wrote.
    pub fn from_checkpoint(config: &DetectConfig, checkpoint: &[u8]) -> Result<Self, CheckpointError> {
        Ok(Self { state: checkpoint::decode(checkpoint)?, ..Self::new(config) })
    }

    pub fn checkpoint(&self) -> Vec<u8> {
        checkpoint::encode(&self.state)
    }

    /// Sets a new config. The next step applies it to the alerts that are firing.
    pub fn reconfigure(&mut self, config: &DetectConfig) {
        self.config_changed |= self.config != *config;
        self.config = config.clone();
    }

    /// After a restart, makes the firing alerts agree with those that receivers were notified of.
    pub fn adopt(&mut self, notified: &[Alert]) {
        self.alerts_to_adopt = Some(notified.to_vec());
    }

    /// Handles one event, and appends the alerts that fired, were updated or resolved to `changes`.
    pub fn handle(&mut self, event: &Event, changes: &mut Vec<Alert>) {
        if let Fact::ClockJumped { by_millis } = event.fact {
            self.state.clock.on_jump(by_millis);
        }
        let at = self.state.clock.to_steady(event.at);
        let seen_at = self.state.clock.to_steady(event.seen_at);
        // At a restart, `at` is when dlqd stopped. No review ran between then and `seen_at`.
        let is_restart = matches!(event.fact, Fact::SourceStatus { sight: SourceStatus::Starting, .. });
        let running_until = if is_restart { at } else { seen_at };
        self.run_until(running_until);
        self.state.clock.advance_to(running_until);
        let now = self.state.clock.now;
        let at = if now - at > IMPOSSIBLE_AGE { now } else { at.min(now) };
        self.apply(event, at);
        changes.append(&mut self.state.output.alerts.changes);
    }

    /// Runs the reviews that are due before `now`. Those due at `now` wait, because an event may still arrive then.
    pub fn advance(&mut self, now: Time, changes: &mut Vec<Alert>) {
        self.run_until(self.state.clock.to_steady(now));
        changes.append(&mut self.state.output.alerts.changes);
    }

    /// The firing alerts with their latest evidence. Evidence can change without the alert appearing in `changes`.
    pub fn firing(&self) -> Vec<Alert> {
        self.alerts_to_adopt.clone().unwrap_or_else(|| self.state.output.alerts.firing.values().cloned().collect())
    }

    /// How many dead letters are usual between two times for a queue, or for one job type in it. It is `None`
    /// until enough is known.
    pub fn usual(&self, source: &str, queue: &str, job_type: Option<&str>, from: Time, to: Time) -> Option<Band> {
        let DetectorState { facts, rules, clock, .. } = &self.state;
        let period = TimeRange { start: clock.to_steady(from), end: clock.to_steady(to) };
        rules.inflow.usual(source, queue, job_type, period, facts.context(&self.config, *clock, source)?)
    }

    /// The bursts that have ended since a time without an alert, because they were no larger or longer than usual.
    pub fn quiet_bursts(&self, since: Time) -> Vec<QuietBursts> {
        self.state.rules.inflow.quiet_bursts.since(since, self.state.clock)
    }

    /// Runs the reviews that are due before `limit`, and then applies any waiting `adopt` or `reconfigure`.
    fn run_until(&mut self, limit: Time) {
        while let Some((at, key)) = self.state.output.scheduler.pop_due(limit) {
            self.state.clock.advance_to(at);
            self.review(&key);
        }
        if let Some(notified) = self.alerts_to_adopt.take() {
            self.state.clock.advance_to(limit);
            self.reconcile(notified);
        }
        if self.config_changed {
            self.config_changed = false;
            self.state.clock.advance_to(limit);
            self.review_all(|_| true);
        }
    }

    fn review(&mut self, key: &AlertKey) {
        let DetectorState { facts, rules, clock, output } = &mut self.state;
        let Some(context) = facts.context(&self.config, *clock, &key.source) else { return };
        match key.rule {
            Rule::Spike | Rule::Regression => rules.inflow.review(key, context, output),
            Rule::ReplayDrop => rules.replay_drop.review(key, context, output),
            Rule::Critical => rules.critical.review(key, context, output),
            Rule::OldestAge | Rule::Depth | Rule::Expiring => rules.levels.review(key, context, output),
            Rule::SourceDown => source_down::review(key, context, output),
        }
    }

    /// Reviews every wanted key that is firing, or that could fire without a new event.
    fn review_all(&mut self, is_wanted: impl Fn(&AlertKey) -> bool) {
        let DetectorState { facts, rules, output: RuleOutput { alerts, .. }, .. } = &self.state;
        let sources = facts.sources.keys().map(|source| AlertKey::new(Rule::SourceDown, source, None, None));
        let open = alerts.firing.keys().chain(rules.inflow.open_keys()).cloned();
        let keys: Vec<AlertKey> = sources.chain(open).chain(rules.levels.keys()).filter(is_wanted).collect();
        for key in &keys {
            self.review(key);
        }
    }

    /// Reviews the wanted job types that have an anomaly.
    fn review_inflow(&mut self, is_wanted: impl Fn(&AlertKey) -> bool) {
        let keys: Vec<AlertKey> = self.state.rules.inflow.open_keys().filter(|key| is_wanted(key)).cloned().collect();
        for key in &keys {
            self.review(key);
        }
    }

    /// Gives an event to the facts and rules that need it. `at` is its steady time.
    fn apply(&mut self, event: &Event, at: Time) {
        let DetectorState { facts, rules, clock, output } = &mut self.state;
        let source = &event.source;
        let now = clock.now;
        facts.shares.handle_at(event, at, now);
        if let Fact::SourceStatus { sight: status, reason } = &event.fact {
            self.on_source_status(source, *status, reason, at);
            return;
        }
        // A backtest's file may have no status events, and a source may send dead letters before it reports "up".
        match facts.sources.get_mut(source) {
            None => facts.sources.entry(source.clone()).or_default().first_observed = Some(now),
            Some(observation) if matches!(event.fact, Fact::DeadLetter(_)) => {
                observation.first_observed.get_or_insert(now);
            }
            Some(_) => {}
        }
        let Some(context) = facts.context(&self.config, *clock, source) else { return };
        match &event.fact {
            Fact::DeadLetter(death) => {
                rules.inflow.on_death(source, death, at, context, output);
                if !death.backlog && !self.config.rules.is_empty() {
                    rules.critical.on_death(source, death, at, context, output);
                }
            }
            Fact::FirstFailure(failure) => rules.inflow.on_death(source, failure, at, context, output),
            Fact::ReplayReturned { queue, job_type } => rules.inflow.failed_replays.add(source, queue, job_type, now),
            Fact::Deploy(deploy) => {
                facts.deploys.add(at, deploy);
                self.review_inflow(|_| true);
            }
            Fact::Replay { queue, job_type, outcome, replay_id, .. } if *outcome != Outcome::Unknown => {
                if let (Outcome::Failed, Some(_), Some(job_type)) = (outcome, replay_id, job_type) {
                    rules.inflow.failed_replays.add(source, queue, job_type, now);
                }
                let key = AlertKey::new(Rule::ReplayDrop, source, Some(queue), job_type.as_ref());
                rules.replay_drop.on_outcome(key, *outcome == Outcome::Succeeded, context, output);
            }
            Fact::BacklogRead { queue, complete_since } => {
                rules.inflow.on_backlog_read(source, queue, complete_since.map(|at| clock.to_steady(at)), context);
            }
            Fact::Depth { queue, depth, oldest_at, expires_at } => {
                let contents = ReportedContents {
                    depth: *depth,
                    oldest_at: oldest_at.map(|at| clock.to_steady(at)),
                    expires_at: expires_at.map(|at| clock.to_steady(at)),
                };
                rules.inflow.on_depth(source, queue, *depth, context);
                rules.levels.on_contents(source, queue, contents, context, output);
            }
            Fact::Expired { queue, count } => rules.levels.on_expired(source, queue, *count),
            Fact::QueueGone { queue } => self.forget(source, Some(queue), "The queue is gone, or no longer watched."),
            Fact::Throttled { queue, job_type, version, admit, recovering, .. } => {
                let jobs = ThrottledJobs { job_type: job_type.clone(), version: version.clone() };
                facts.throttles.set(source, queue, jobs, *admit, *recovering);
                self.review_inflow(|key| job_type.is_none() || key.job_type == *job_type);
            }
            Fact::CauseResolved { cause, queues } => rules.inflow.on_cause_resolved(cause, queues.clone(), at),
            Fact::Regrouped => rules.inflow.on_regrouped(now),
            Fact::Replay { .. }
            | Fact::Throughput { .. }
            | Fact::Missed { .. }
            | Fact::SourceStatus { .. }
            | Fact::ClockJumped { .. } => {}
        }
    }

    fn on_source_status(&mut self, source: &Name, status: SourceStatus, reason: &Option<String>, at: Time) {
        if status == SourceStatus::Removed {
            self.forget(source, None, "The source was removed from the config.");
            self.state.facts.sources.remove(source);
            return;
        }
        let observation = self.state.facts.sources.entry(source.clone()).or_default();
        let is_back = status == SourceStatus::Up && !observation.is_observed();
        observation.on_status(status, reason, at);
        if is_back {
            self.review_all(|key| key.source == *source);
        } else {
            self.review(&AlertKey::new(Rule::SourceDown, source, None, None));
        }
    }

    /// Resolves the alerts of a queue, or of a whole source, and drops their state. A queue keeps its baselines,
    /// because it may come back.
    fn forget(&mut self, source: &Name, queue: Option<&Name>, summary: &str) {
        let DetectorState { rules, clock, output: RuleOutput { alerts, .. }, .. } = &mut self.state;
        let is_gone = |key: &AlertKey| key.is_within(source, queue);
        let firing: Vec<AlertKey> = alerts.firing.keys().filter(|key| is_gone(key)).cloned().collect();
        for key in &firing {
            alerts.resolve(key, summary, *clock);
        }
        rules.discard_alerts(is_gone, clock.now);
        rules.levels.forget(source, queue);
        if queue.is_none() {
            rules.inflow.forget_source(source);
        }
    }

    /// Replaces the alerts that the restored state has as firing with those that receivers were notified of.
    fn reconcile(&mut self, notified: Vec<Alert>) {
        let DetectorState { facts, rules, clock, output: RuleOutput { alerts, .. } } = &mut self.state;
        let notified: BTreeMap<AlertKey, Alert> =
            notified.into_iter().map(|alert| (AlertKey::of(&alert), alert)).collect();
        let mut restored = std::mem::take(&mut alerts.firing);
        alerts.changes.clear();
        for (key, alert) in notified {
            facts.sources.entry(key.source.clone()).or_default();
            let Some(context) = facts.context(&self.config, *clock, &key.source) else { continue };
            let own = restored.remove(&key);
            if own.is_none() {
                match key.rule {
                    Rule::Spike | Rule::Regression => rules.inflow.adopt(&key, &alert, context),
                    Rule::ReplayDrop => rules.replay_drop.adopt(&key, &alert, context),
                    Rule::Critical => rules.critical.adopt(&key, &alert.origin, clock.now),
                    Rule::OldestAge | Rule::Depth | Rule::Expiring | Rule::SourceDown => {}
                }
            }
            // If both have the same latest change, the restored alert has the newer evidence.
            let alert = own.filter(|own| own.at == alert.at).unwrap_or(Alert { link: None, ..alert });
            alerts.firing.insert(key, alert);
        }

        // Receivers do not know of the remaining alerts. The young ones fire now, and the others had resolved.
        let never_sent =
            |_: &AlertKey, alert: &mut Alert| clock.now - clock.to_steady(alert.fired_at) < MIN_ALERT_LIFETIME;
        for (key, mut alert) in restored.extract_if(.., never_sent) {
            alert.state = AlertState::Firing;
            if let Some(evidence) = &mut alert.evidence {
                evidence.since = clock.to_steady(evidence.since);
            }
            alerts.raise(&key, alert, *clock);
        }
        rules.discard_alerts(|key| restored.contains_key(key), clock.now);
    }
}
