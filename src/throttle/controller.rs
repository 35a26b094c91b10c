//! The engine's entry point to throttling. It passes events and alerts on to the alerts that it watches, asks them
//! which throttles they want, and publishes the result.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::effects::Effects;
use super::health::DeathProfile;
use super::registry::{ManualThrottle, ThrottleRegistry, ThrottleSelection, TooManyThrottles, renewal_interval};
use super::watched_alert::{StepContext, WatchedAlert, WatchedJobType};
use super::{Change, Lease, Throttle, ThrottleConfig, ThrottleScope, shift};
use crate::detect::{DetectConfig, Shares};
use crate::model::{Alert, Death, Deploy, Event, Fact, Name, SourceStatus, Span, Time};

/// Alerts beyond this limit throttle nothing. Each watched alert costs time in every step.
const MAX_ALERTS: usize = 2000;
/// Job types beyond this limit are shed only by a policy that names them exactly.
const MAX_SHEDDABLE: usize = 2000;
/// At this many job types with recent deaths, those without an alert are forgotten.
const MAX_RECENT_DEATHS: usize = 4096;
/// The time between steps. A shorter time would throttle sooner, and take more of the engine's thread.
const STEP_INTERVAL: Span = Span::from_millis(100);

/// The state that must outlive a restart. The ledger stores it as JSON after each change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedThrottles {
    #[serde(rename = "watches")]
    alerts: Vec<WatchedAlert>,
    throttles: Vec<Throttle>,
    sheddable: BTreeSet<(Name, Name)>,
    /// The throttles that ended lately, each with the time of its end.
    ended: Vec<(ThrottleScope, Time)>,
}

/// Decides the throttles. Call `handle` for each event and `on_alert` for each change of an alert. Call `poll` several
/// times a second.
pub struct Controller {
    config: ThrottleConfig,
    detect: DetectConfig,
    /// The jobs and deaths of every job type.
    shares: Shares,
    recent_deaths: HashMap<WatchedJobType, DeathProfile>,
    /// The pairs of queue and job type that some policy's `shed` pattern matches.
    sheddable: BTreeSet<(Name, Name)>,
    alerts: BTreeMap<WatchedJobType, WatchedAlert>,
    /// The sources that dlqd cannot see, each with the time since when.
    unobserved_since: BTreeMap<Name, Time>,
    registry: ThrottleRegistry,
    effects: Effects,
    /// The time of the last step. `None` when something has happened that should not wait for the next one.
    last_step: Option<Time>,
}

impl Controller {
    /// Carries on from the saved state. `firing` has the alerts that fire now.
    pub fn new(config: &ThrottleConfig, detect: &DetectConfig, saved: SavedThrottles, firing: &[Alert]) -> Self {
        let still_firing: BTreeSet<WatchedJobType> = firing.iter().filter_map(WatchedJobType::of).collect();
        let mut alerts = BTreeMap::new();
        for mut alert in saved.alerts {
            alert.firing &= still_firing.contains(&alert.key);
            alerts.insert(alert.key.clone(), alert);
        }
        let in_force = saved.throttles.iter().filter(|throttle| throttle.is_in_force());
        let effects = Effects::restore(in_force.map(|throttle| throttle.lease.scope()), saved.ended);
        let mut controller = Self {
            config: config.clone(),
            detect: detect.clone(),
            shares: Shares::default(),
            recent_deaths: HashMap::default(),
            sheddable: saved.sheddable,
            alerts,
            unobserved_since: BTreeMap::new(),
            registry: ThrottleRegistry::restore(saved.throttles),
            effects,
            last_step: None,
        };
        for alert in firing {
            controller.on_alert(alert);
        }
        controller
    }

    pub fn reconfigure(&mut self, config: &ThrottleConfig, detect: &DetectConfig) {
        self.config = config.clone();
        self.detect = detect.clone();
        self.last_step = None;
    }

    pub fn handle(&mut self, event: &Event) {
        self.shares.handle(event);
        match &event.fact {
            Fact::DeadLetter(death) if !death.backlog => self.on_death(&event.source, death, event.at),
            Fact::Throughput { queue, job_type: Some(job_type), .. } => self.remember_if_sheddable(queue, job_type),
            Fact::Deploy(deploy) => self.on_deploy(deploy),
            Fact::SourceStatus { sight: SourceStatus::Up, .. } => {
                self.lapse_unobserved(event.seen_at);
                self.unobserved_since.remove(&event.source);
            }
            Fact::SourceStatus { sight: SourceStatus::Removed, .. } => {
                self.alerts.retain(|key, _| key.source != event.source);
            }
            Fact::SourceStatus { .. } => {
                self.unobserved_since.entry(event.source.clone()).or_insert(event.at);
            }
            Fact::ClockJumped { by_millis } => self.on_clock_jump(*by_millis),
            _ => {}
        }
    }

    pub fn on_alert(&mut self, alert: &Alert) {
        let Some(key) = WatchedJobType::of(alert) else { return };
        if self.alerts.len() < MAX_ALERTS || self.alerts.contains_key(&key) {
            self.alerts.entry(key.clone()).or_insert_with(|| WatchedAlert::new(key)).on_alert(alert);
            self.last_step = None;
        }
    }

    /// Sets a throttle by hand. It takes effect at the next `poll`.
    pub fn set(&mut self, manual: ManualThrottle, now: Time) -> Result<Throttle, TooManyThrottles> {
        self.last_step = None;
        let throttle = self.registry.set(manual, now)?;
        Ok(self.view(&throttle, now))
    }

    /// Ends the selected throttles at the next `poll`, and returns them. Automatic ones stay off for `hold_off`.
    pub fn clear(
        &mut self,
        which: &ThrottleSelection,
        hold_off: Span,
        by: &str,
        reason: &str,
        now: Time,
    ) -> Vec<Throttle> {
        self.last_step = None;
        self.registry.clear(which, hold_off, by, reason, now)
    }

    /// Takes a step if one is due, and returns how the throttles changed.
    pub fn poll(&mut self, now: Time) -> Vec<Change> {
        if self.last_step.is_some_and(|last| (last..last + STEP_INTERVAL).contains(&now)) {
            return Vec::new();
        }
        self.last_step = Some(now);
        self.lapse_unobserved(now);
        self.alerts.retain(|_, alert| !alert.can_be_forgotten(now));
        self.effects.expire(now);

        let context = StepContext {
            config: &self.config,
            detect: &self.detect,
            sheddable: &self.sheddable,
            effects: &self.effects,
            now,
        };
        let no_deaths = DeathProfile::default();
        let mut requested = Vec::new();
        for (key, alert) in &mut self.alerts {
            let recent_deaths = self.recent_deaths.get(key).unwrap_or(&no_deaths);
            alert.choose_policies(recent_deaths, &context);
            if !self.unobserved_since.contains_key(&key.source) {
                alert.step(&self.shares, recent_deaths, &context);
            }
            requested.extend(alert.requested_throttles(&context));
        }
        let changes = self.registry.publish(requested, self.config.lease, now);
        for change in &changes {
            self.effects.on_change(change);
        }
        changes
    }

    /// The leases that producers are told of.
    pub fn leases(&self, now: Time) -> Vec<Lease> {
        let in_force = self.registry.throttles().filter(|throttle| throttle.is_in_force());
        in_force.map(|throttle| throttle.lease_at(self.config.lease, now)).collect()
    }

    /// The throttles that operators are shown: those in force, those that only report, and exemptions.
    pub fn list(&self, now: Time) -> Vec<Throttle> {
        self.registry.throttles().map(|throttle| self.view(throttle, now)).collect()
    }

    /// What producers have reported.
    pub fn effects(&self) -> &Effects {
        &self.effects
    }

    pub fn effects_mut(&mut self) -> &mut Effects {
        &mut self.effects
    }

    /// How soon a producer that holds a lease must hear of it again.
    pub fn renewal(&self) -> Span {
        renewal_interval(self.config.lease)
    }

    pub fn saved(&self) -> SavedThrottles {
        let has_throttled = |alert: &&WatchedAlert| alert.policies.iter().any(|state| state.has_throttled());
        SavedThrottles {
            alerts: self.alerts.values().filter(has_throttled).cloned().collect(),
            throttles: self.registry.throttles().cloned().collect(),
            sheddable: self.sheddable.clone(),
            ended: self.effects.saved(),
        }
    }

    /// A copy of a throttle with the present length of its lease, and with its effect.
    fn view(&self, throttle: &Throttle, now: Time) -> Throttle {
        let effect = throttle.is_in_force().then(|| self.effects.effect(&throttle.lease.scope(), now));
        Throttle { lease: throttle.lease_at(self.config.lease, now), effect, ..throttle.clone() }
    }

    fn on_death(&mut self, source: &Name, death: &Death, at: Time) {
        let key = WatchedJobType {
            source: source.clone(),
            dead_letter_queue: death.queue.clone(),
            job_type: death.job_type.clone(),
        };
        if let Some(alert) = self.alerts.get_mut(&key) {
            for state in &mut alert.policies {
                state.on_death(death.version.as_ref(), death.count);
            }
        }
        if self.recent_deaths.len() >= MAX_RECENT_DEATHS {
            self.recent_deaths.retain(|key, _| self.alerts.contains_key(key));
        }
        self.recent_deaths.entry(key).or_default().add(death, at);
        self.remember_if_sheddable(death.producer_queue(), &death.job_type);
    }

    fn on_deploy(&mut self, deploy: &Deploy) {
        for alert in self.alerts.values_mut() {
            if alert.queue_names().iter().any(|queue| deploy.queues.admits(queue)) {
                for state in &mut alert.policies {
                    state.on_deploy();
                }
            }
        }
    }

    fn on_clock_jump(&mut self, by_millis: i64) {
        for alert in self.alerts.values_mut() {
            alert.on_clock_jump(by_millis);
        }
        for since in self.unobserved_since.values_mut() {
            shift(since, by_millis);
        }
        self.registry.on_clock_jump(by_millis);
        self.effects.on_clock_jump(by_millis);
        self.last_step = None;
    }

    fn remember_if_sheddable(&mut self, queue: &Name, job_type: &Name) {
        let is_sheddable = self.config.policies.values().any(|policy| policy.shed.matches(job_type));
        if is_sheddable && self.sheddable.len() < MAX_SHEDDABLE {
            self.sheddable.insert((queue.clone(), job_type.clone()));
        }
    }

    /// Ends the automatic throttles of each source that dlqd has not seen for a whole lease, because no lease is
    /// renewed without evidence. The time when dlqd itself was not running counts too.
    fn lapse_unobserved(&mut self, now: Time) {
        for (key, alert) in &mut self.alerts {
            if self.unobserved_since.get(&key.source).is_some_and(|since| now - *since >= self.config.lease) {
                for state in &mut alert.policies {
                    state.lapse(now);
                }
            }
        }
    }
}
