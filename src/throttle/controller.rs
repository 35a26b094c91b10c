//! Routes events and alerts to the watches, and gathers what they ask for.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::book::{Book, Manual, Selection, TooMany, renewal};
use super::effects::Effects;
use super::gauge::Traits;
use super::watch::{Context, Key, Watch};
use super::{Change, Lease, Scope, Throttle, ThrottleConfig, shift};
use crate::detect::{self, Shares};
use crate::model::{Alert, Death, Event, Fact, Name, SourceStatus, Span, Time};

/// Alerts beyond this throttle nothing, and job types beyond it are shed only by name.
const MAX_WATCHES: usize = 2000;
const MAX_TRAITS: usize = 4096;
const REVIEW_INTERVAL: Span = Span::from_millis(100);

/// What must outlive a restart. The ledger stores it as JSON after each change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    watches: Vec<Watch>,
    throttles: Vec<Throttle>,
    sheddable: BTreeSet<(Name, Name)>,
    /// The throttles that ended lately, each with the time of its end.
    ended: Vec<(Scope, Time)>,
}

/// Call `handle` for each event and `on_alert` for each change of an alert, then `poll`, several times a second.
pub struct Controller {
    config: ThrottleConfig,
    detect: detect::DetectConfig,
    shares: Shares,
    traits: HashMap<Key, Traits>,
    sheddable: BTreeSet<(Name, Name)>,
    watches: BTreeMap<Key, Watch>,
    /// Since when each source that dlqd cannot see has been out of sight.
    blind: BTreeMap<Name, Time>,
    book: Book,
    effects: Effects,
    /// `None` when something has happened that should not wait.
    reviewed: Option<Time>,
}

impl Controller {
    pub fn new(config: &ThrottleConfig, detect: &detect::DetectConfig, saved: Saved, firing: &[Alert]) -> Self {
        let still_firing: BTreeSet<Key> = firing.iter().filter_map(Watch::key_of).collect();
        let restore = |mut watch: Watch| {
            watch.firing &= still_firing.contains(&watch.key);
            (watch.key.clone(), watch)
        };
        let in_force = saved.throttles.iter().filter(|throttle| throttle.is_in_force());
        let effects = Effects::restore(in_force.map(|throttle| throttle.lease.scope()), saved.ended);
        let mut controller = Self {
            effects,
            config: config.clone(),
            detect: detect.clone(),
            shares: Shares::default(),
            traits: HashMap::default(),
            sheddable: saved.sheddable,
            watches: saved.watches.into_iter().map(restore).collect(),
            blind: BTreeMap::new(),
            book: Book::restore(saved.throttles),
            reviewed: None,
        };
        firing.iter().for_each(|alert| controller.on_alert(alert));
        controller
    }

    pub fn reconfigure(&mut self, config: &ThrottleConfig, detect: &detect::DetectConfig) {
        self.config = config.clone();
        self.detect = detect.clone();
        self.reviewed = None;
    }

    pub fn handle(&mut self, event: &Event) {
        self.shares.handle(event);
        match &event.fact {
            Fact::DeadLetter(death) if !death.backlog => self.on_death(&event.source, death, event.at),
            Fact::Throughput { queue, job_type: Some(job_type), .. } => self.note_sheddable(queue, job_type),
            Fact::Deploy(deploy) => {
                let concerns =
                    |watch: &&mut Watch| deploy.queues.admits(&watch.key.1) || deploy.queues.admits(&watch.queue);
                self.watches.values_mut().filter(concerns).flat_map(|it| &mut it.holds).for_each(|it| it.on_deploy());
            }
            Fact::SourceStatus { sight: SourceStatus::Up, .. } => {
                self.lapse_unseen(event.seen_at);
                self.blind.remove(&event.source);
            }
            Fact::SourceStatus { sight: SourceStatus::Removed, .. } => {
                self.watches.retain(|key, _| key.0 != event.source)
            }
            Fact::SourceStatus { .. } => _ = self.blind.entry(event.source.clone()).or_insert(event.at),
            &Fact::ClockJumped { by_millis } => {
                self.watches.values_mut().for_each(|watch| watch.on_clock_jump(by_millis));
                self.blind.values_mut().for_each(|since| shift(since, by_millis));
                self.book.on_clock_jump(by_millis);
                self.effects.on_clock_jump(by_millis);
                self.reviewed = None;
            }
            _ => {}
        }
    }

    pub fn on_alert(&mut self, alert: &Alert) {
        let has_room = |key: &Key| self.watches.len() < MAX_WATCHES || self.watches.contains_key(key);
        if let Some(key) = Watch::key_of(alert).filter(has_room) {
            self.watches.entry(key.clone()).or_insert_with(|| Watch::new(key)).on_alert(alert);
            self.reviewed = None;
        }
    }

    /// It takes effect at the next `poll`.
    pub fn set(&mut self, manual: Manual, now: Time) -> Result<Throttle, TooMany> {
        self.reviewed = None;
        let throttle = self.book.set(manual, now)?;
        Ok(self.view(&throttle, now))
    }

    /// Ends the selected throttles at the next `poll`, and returns them. Automatic ones stay off for `hold_off`.
    pub fn clear(&mut self, which: &Selection, hold_off: Span, by: &str, reason: &str, now: Time) -> Vec<Throttle> {
        self.reviewed = None;
        self.book.clear(which, hold_off, by, reason, now)
    }

    pub fn poll(&mut self, now: Time) -> Vec<Change> {
        if self.reviewed.is_some_and(|last| (last..last + REVIEW_INTERVAL).contains(&now)) {
            return Vec::new();
        }
        self.reviewed = Some(now);
        self.lapse_unseen(now);
        self.watches.retain(|_, watch| !watch.is_forgotten(now));
        self.effects.expire(now);
        let cx = Context {
            config: &self.config,
            detect: &self.detect,
            sheddable: &self.sheddable,
            effects: &self.effects,
            now,
        };
        let mut asked = Vec::new();
        let no_traits = Traits::default();
        for (key, watch) in &mut self.watches {
            let traits = self.traits.get(key).unwrap_or(&no_traits);
            watch.choose(traits, &cx);
            if !self.blind.contains_key(&key.0) {
                watch.step(&self.shares, traits, &cx);
            }
            watch.throttles(&cx, &mut asked);
        }
        let changes = self.book.publish(asked, self.config.lease, now);
        for change in &changes {
            self.effects.on_change(change);
        }
        changes
    }

    /// What producers have reported.
    pub fn effects(&self) -> &Effects {
        &self.effects
    }

    pub fn effects_mut(&mut self) -> &mut Effects {
        &mut self.effects
    }

    /// What producers are told.
    pub fn leases(&self, now: Time) -> Vec<Lease> {
        let in_force = self.book.throttles().filter(|throttle| throttle.is_in_force());
        in_force.map(|throttle| throttle.lease_at(self.config.lease, now)).collect()
    }

    /// What operators are shown: the leases, report-only throttles and exemptions.
    pub fn list(&self, now: Time) -> Vec<Throttle> {
        self.book.throttles().map(|throttle| self.view(throttle, now)).collect()
    }

    /// How soon a producer that holds a lease must hear of it again.
    pub fn renewal(&self) -> Span {
        renewal(self.config.lease)
    }

    pub fn saved(&self) -> Saved {
        let has_throttled = |watch: &&Watch| watch.holds.iter().any(|hold| !hold.note.is_empty());
        Saved {
            watches: self.watches.values().filter(has_throttled).cloned().collect(),
            throttles: self.book.throttles().cloned().collect(),
            sheddable: self.sheddable.clone(),
            ended: self.effects.saved(),
        }
    }

    fn view(&self, throttle: &Throttle, now: Time) -> Throttle {
        let effect = throttle.is_in_force().then(|| self.effects.effect(&throttle.lease.scope(), now));
        Throttle { lease: throttle.lease_at(self.config.lease, now), effect, ..throttle.clone() }
    }

    fn on_death(&mut self, source: &Name, death: &Death, at: Time) {
        let key = (source.clone(), death.queue.clone(), death.job_type.clone());
        for hold in self.watches.get_mut(&key).into_iter().flat_map(|watch| &mut watch.holds) {
            hold.on_death(death.version.as_ref(), death.count);
        }
        if self.traits.len() >= MAX_TRAITS {
            self.traits.retain(|key, _| self.watches.contains_key(key));
        }
        self.traits.entry(key).or_default().add(death, at);
        self.note_sheddable(death.producer_queue(), &death.job_type);
    }

    fn note_sheddable(&mut self, queue: &Name, job_type: &Name) {
        if self.sheddable.len() < MAX_WATCHES && self.config.policies.values().any(|it| it.shed.matches(job_type)) {
            self.sheddable.insert((queue.clone(), job_type.clone()));
        }
    }

    /// No lease is renewed without evidence. That covers the time when dlqd itself was not running.
    fn lapse_unseen(&mut self, now: Time) {
        for (source, _) in self.blind.iter().filter(|(_, since)| now - **since >= self.config.lease) {
            let watches = self.watches.values_mut().filter(|watch| watch.key.0 == *source);
            watches.flat_map(|watch| &mut watch.holds).for_each(|hold| hold.lapse(now));
        }
    }
}
