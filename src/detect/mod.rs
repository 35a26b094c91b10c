//! Decides which alerts fire. It reads no clock and does no I/O.
//!
//! Each rule acts on events, and on reviews that it books on the [`Board`] for fixed moments. Nothing
//! runs between those, so idle time is free. Every map is ordered, so that two runs agree.

mod board;
mod checkpoint;
mod config;
mod context;
mod critical;
mod curve;
mod inflow;
mod levels;
mod periods;
mod replays;
mod shares;
mod sight;
mod stats;
#[cfg(test)]
mod tests;
mod words;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::board::{Board, Key};
pub use self::checkpoint::CheckpointError;
use self::checkpoint::SavedState;
pub use self::config::{DetectConfig, Override, Sensitivity};
use self::context::{Deploys, Throttles};
use self::critical::Criticals;
use self::inflow::Inflow;
use self::levels::{Contents, Levels};
use self::replays::Replays;
pub use self::shares::{Share, Shares};
use self::sight::Watch;
use crate::model::{Alert, AlertState, Event, Fact, Name, Outcome, Rule, SourceStatus, Span, Time};

/// A death that claims to be this late comes from a clock that was never set.
const ABSURDLY_LATE: Span = Span::from_days(3650);
/// No alert fires and resolves within this time.
const JUST_FIRED: Span = Span::from_secs(10);

/// Dead letters that are usual in an interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Band {
    pub expected: f64,
    pub upper: f64,
}

/// Call `handle` for each event in order of `seen_at`, and `advance` as time passes. The alerts
/// depend on the events alone, never on when or how often `advance` is called.
pub struct Detector {
    config: DetectConfig,
    reconfigured: bool,
    /// What `adopt` was given. It takes effect once the reviews from before the restart have run.
    told: Option<Vec<Alert>>,
    facts: Facts,
    rules: Rules,
    board: Board,
}

/// What the rules consult, and none of them changes.
#[derive(Default, Serialize, Deserialize)]
struct Facts {
    watches: BTreeMap<Name, Watch>,
    deploys: Deploys,
    throttles: Throttles,
    shares: Shares,
}

#[derive(Default, Serialize, Deserialize)]
struct Rules {
    inflow: Inflow,
    criticals: Criticals,
    levels: Levels,
    replays: Replays,
}

/// The facts as they concern one source.
#[derive(Clone, Copy)]
struct World<'a> {
    config: &'a DetectConfig,
    watch: &'a Watch,
    deploys: &'a Deploys,
    throttles: &'a Throttles,
    shares: &'a Shares,
}

impl Facts {
    fn world<'a>(&'a self, config: &'a DetectConfig, source: &str) -> Option<World<'a>> {
        let Self { watches, deploys, throttles, shares } = self;
        Some(World { config, watch: watches.get(source)?, deploys, throttles, shares })
    }
}

impl Detector {
    pub fn new(config: &DetectConfig) -> Self {
        Self::with_state(config, Default::default())
    }

    pub fn reconfigure(&mut self, config: &DetectConfig) {
        self.reconfigured |= self.config != *config;
        self.config = config.clone();
    }

    /// After a restart, makes the firing alerts exactly those that receivers were told of.
    pub fn adopt(&mut self, firing: &[Alert]) {
        self.told = Some(firing.to_vec());
    }

    pub fn handle(&mut self, event: &Event, changes: &mut Vec<Alert>) {
        if let Fact::ClockJumped { by_millis } = event.fact {
            self.board.clock.jump(by_millis);
        }
        let at = self.board.clock.steady(event.at);
        let seen_at = self.board.clock.steady(event.seen_at);
        // dlqd was not running after `at`, so no review took place.
        let reached =
            if matches!(event.fact, Fact::SourceStatus { sight: SourceStatus::Starting, .. }) { at } else { seen_at };
        self.run_until(reached);
        self.board.now = self.board.now.max(reached);
        let now = self.board.now;
        self.apply(event, if now - at > ABSURDLY_LATE { now } else { at.min(now) });
        changes.append(&mut self.board.changes);
    }

    /// Runs the reviews that are due before `now`, since an event may still come at `now` itself.
    pub fn advance(&mut self, now: Time, changes: &mut Vec<Alert>) {
        self.run_until(self.board.clock.steady(now));
        changes.append(&mut self.board.changes);
    }

    /// The firing alerts with their latest evidence, which moves on without a change of state.
    pub fn firing(&self) -> Vec<Alert> {
        self.told.clone().unwrap_or_else(|| self.board.firing.values().cloned().collect())
    }

    /// What is usual between two times for a queue, or one job type in it. `None` while it is not known.
    pub fn usual(&self, source: &str, queue: &str, job_type: Option<&str>, from: Time, to: Time) -> Option<Band> {
        let watch = self.facts.watches.get(source)?;
        let clock = self.board.clock;
        let interval = (clock.steady(from), clock.steady(to));
        self.rules.inflow.usual(source, queue, job_type, interval, watch, self.board.now)
    }

    fn with_state(config: &DetectConfig, state: SavedState) -> Self {
        let SavedState { facts, rules, board } = state;
        Self { config: config.clone(), reconfigured: false, told: None, facts, rules, board }
    }

    fn run_until(&mut self, limit: Time) {
        while let Some(key) = self.board.next_due(limit) {
            self.review(&key);
        }
        if let Some(told) = self.told.take() {
            self.board.now = self.board.now.max(limit);
            self.take_over(told);
        }
        if std::mem::take(&mut self.reconfigured) {
            self.board.now = self.board.now.max(limit);
            self.review_all(|_| true);
        }
    }

    fn review(&mut self, key: &Key) {
        let (Some(world), board) = (self.facts.world(&self.config, &key.source), &mut self.board) else { return };
        match key.rule {
            Rule::Spike | Rule::Regression => self.rules.inflow.review(key, world, board),
            Rule::ReplayDrop => self.rules.replays.review(key, world, board),
            Rule::Critical => self.rules.criticals.review(key, world, board),
            Rule::OldestAge | Rule::Depth | Rule::Expiring => self.rules.levels.review(key, world, board),
            Rule::SourceDown => world.watch.review(key, world.config, board),
        }
    }

    fn review_all(&mut self, wanted: impl Fn(&Key) -> bool) {
        let sources = self.facts.watches.keys().map(|source| Key::new(Rule::SourceDown, source, None, None));
        let open = self.board.firing.keys().chain(self.rules.inflow.open()).cloned();
        let keys: Vec<Key> = sources.chain(open).chain(self.rules.levels.keys()).filter(wanted).collect();
        keys.iter().for_each(|key| self.review(key));
    }

    fn review_incidents(&mut self, wanted: impl Fn(&Key) -> bool) {
        let keys: Vec<Key> = self.rules.inflow.open().filter(|key| wanted(key)).cloned().collect();
        keys.iter().for_each(|key| self.review(key));
    }

    fn apply(&mut self, event: &Event, at: Time) {
        let source = &event.source;
        let now = self.board.now;
        let clock = self.board.clock;
        self.facts.shares.handle_at(event, at, now);
        if let Fact::SourceStatus { sight, reason } = &event.fact {
            return self.sighted(source, *sight, reason, at);
        }
        match self.facts.watches.get_mut(source) {
            Some(watch) if watch.since.is_some() => {}
            Some(watch) => watch.since = matches!(event.fact, Fact::DeadLetter(_)).then_some(now),
            None => self.facts.watches.entry(source.clone()).or_default().since = Some(now),
        }
        let (Some(world), rules, board) = (self.facts.world(&self.config, source), &mut self.rules, &mut self.board)
        else {
            return;
        };
        match &event.fact {
            Fact::DeadLetter(death) => {
                rules.inflow.died(source, death, at, world, board);
                if !death.backlog && !self.config.rules.is_empty() {
                    rules.criticals.died(source, death, at, world, board);
                }
            }
            Fact::Deploy(deploy) => {
                self.facts.deploys.add(at, deploy);
                self.review_incidents(|_| true);
            }
            Fact::Replay { queue, job_type, outcome, .. } if *outcome != Outcome::Unknown => {
                let key = Key::new(Rule::ReplayDrop, source, Some(queue), job_type.as_ref());
                rules.replays.ended(key, *outcome == Outcome::Succeeded, world, board);
            }
            Fact::BacklogRead { queue, complete_since } => {
                rules.inflow.backlog_read(source, queue, complete_since.map(|at| clock.steady(at)), world.watch, now);
            }
            Fact::Depth { queue, depth, oldest_at, expires_at } => {
                let [oldest_at, expires_at] = [oldest_at, expires_at].map(|at| at.map(|at| clock.steady(at)));
                rules.inflow.depth(source, queue, *depth, world.watch, now);
                rules.levels.report(source, queue, Contents { depth: *depth, oldest_at, expires_at }, world, board);
            }
            Fact::Expired { queue, count } => rules.levels.expired(source, queue, *count),
            Fact::QueueGone { queue } => self.forget(source, Some(queue), "The queue is gone, or no longer watched."),
            Fact::Throttled { queue, job_type, version, admit, recovering, .. } => {
                self.facts.throttles.set(source, queue, (job_type.clone(), version.clone()), *admit, *recovering);
                self.review_incidents(|key| job_type.is_none() || key.job_type == *job_type);
            }
            Fact::CauseResolved { cause } => rules.inflow.fixed.mark(cause, at),
            Fact::Regrouped => rules.inflow.regrouped(now),
            Fact::Replay { .. }
            | Fact::Throughput { .. }
            | Fact::Missed { .. }
            | Fact::SourceStatus { .. }
            | Fact::ClockJumped { .. } => {}
        }
    }

    fn sighted(&mut self, source: &Name, sight: SourceStatus, reason: &Option<String>, at: Time) {
        if sight == SourceStatus::Removed {
            self.forget(source, None, "The source was removed from the config.");
            self.facts.watches.remove(source);
            return;
        }
        let watch = self.facts.watches.entry(source.clone()).or_default();
        let regained = sight == SourceStatus::Up && watch.is_blind();
        watch.report(sight, reason, at);
        if regained {
            self.review_all(|key| key.source == *source);
        } else {
            self.review(&Key::new(Rule::SourceDown, source, None, None));
        }
    }

    fn forget(&mut self, source: &Name, queue: Option<&Name>, why: &str) {
        let gone = |key: &Key| key.is_within(source, queue);
        let firing: Vec<Key> = self.board.firing.keys().filter(|key| gone(key)).cloned().collect();
        firing.iter().for_each(|key| _ = self.board.resolve(key, why));
        self.rules.end(gone, self.board.now);
        self.rules.levels.forget(source, queue);
        if queue.is_none() {
            self.rules.inflow.forget(source);
        }
    }

    fn take_over(&mut self, told: Vec<Alert>) {
        let now = self.board.now;
        let board = &mut self.board;
        let told: BTreeMap<Key, Alert> = told.into_iter().map(|alert| (Key::of(&alert), alert)).collect();
        let mut found = std::mem::take(&mut board.firing);
        board.changes.clear();
        for (key, alert) in told {
            let agreed = found.remove(&key);
            self.facts.watches.entry(key.source.clone()).or_default();
            let Some(world) = self.facts.world(&self.config, &key.source) else { continue };
            match key.rule {
                _ if agreed.is_some() => {}
                Rule::Spike | Rule::Regression => self.rules.inflow.adopt(&key, &alert, world, board),
                Rule::ReplayDrop => self.rules.replays.adopt(&key, &alert, board),
                Rule::Critical => self.rules.criticals.adopt(&key, &alert.origin, now),
                Rule::OldestAge | Rule::Depth | Rule::Expiring | Rule::SourceDown => {}
            }
            // The evidence has moved on since they were told.
            board.firing.insert(key, agreed.filter(|own| own.at == alert.at).unwrap_or(Alert { link: None, ..alert }));
        }
        // The rest were either resolved just before the restart, or fired too late to be told.
        found.retain(|key, alert| {
            let untold = now - board.clock.steady(alert.fired_at) < JUST_FIRED;
            if untold {
                let evidence = alert.evidence.clone().map(|mut evidence| {
                    evidence.since = board.clock.steady(evidence.since);
                    evidence
                });
                board.raise(key, Alert { state: AlertState::Firing, evidence, ..alert.clone() });
            }
            !untold
        });
        self.rules.end(|key| found.contains_key(key), now);
    }
}

impl Rules {
    /// Drops what is known of some alerts without a word, so that only new trouble fires them again.
    fn end(&mut self, ended: impl Fn(&Key) -> bool, now: Time) {
        self.inflow.end(&ended, now);
        self.criticals.forget(&ended);
        self.replays.forget(&ended);
    }
}
