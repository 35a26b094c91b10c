//! One inflow alert: which policies apply to it, and which jobs they throttle.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::config::{Policy, ThrottleConfig, is_pattern, spells_out};
use super::effects::Effects;
use super::gauge::{Gauge, Traits};
use super::hold::{Hold, Situation};
use super::{Scope, Throttle, shift};
use crate::detect::{self, Shares};
use crate::model::{Alert, AlertState, Name, Nature, Rule, Span, Time, UNKNOWN};

/// Relapses are remembered for this long after the alert has resolved.
const MEMORY: Span = Span::from_mins(15);
const MAX_VERSIONS: usize = 8;

static DEFAULT: LazyLock<Policy> = LazyLock::new(|| Policy { failure_share: Some(0.5), ..Policy::default() });

/// Source, dead letter queue and job type.
pub type Key = (Name, Name, Name);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watch {
    pub key: Key,
    /// The queue that producers write to.
    pub queue: Name,
    pub firing: bool,
    pub holds: Vec<Hold>,
    headline: String,
    regression: bool,
    nature: Option<Nature>,
    /// The event versions that are failing.
    versions: BTreeSet<Name>,
    onset: Time,
    rate: f64,
    /// When it last fired or throttled.
    active: Time,
}

pub struct Context<'a> {
    pub config: &'a ThrottleConfig,
    pub detect: &'a detect::DetectConfig,
    /// Queues and job types that some `shed` pattern matches.
    pub sheddable: &'a BTreeSet<(Name, Name)>,
    pub effects: &'a Effects,
    pub now: Time,
}

impl Watch {
    /// `None` unless the alert is on inflow.
    pub fn key_of(alert: &Alert) -> Option<Key> {
        let job_type = alert.job_type.clone().unwrap_or_else(|| UNKNOWN.into());
        alert.queue.clone().filter(|_| alert.rule.is_inflow()).map(|queue| (alert.source.clone(), queue, job_type))
    }

    pub fn new(key: Key) -> Self {
        let (queue, holds, headline, versions, onset, active) = Default::default();
        Self {
            key,
            queue,
            firing: false,
            holds,
            headline,
            regression: false,
            nature: None,
            versions,
            onset,
            rate: 0.0,
            active,
        }
    }

    pub fn on_alert(&mut self, alert: &Alert) {
        let firing = alert.state != AlertState::Resolved;
        if firing && !self.firing {
            let evidence = alert.evidence.as_ref();
            self.onset = evidence.map_or(alert.fired_at, |evidence| evidence.since);
            self.rate = evidence.map_or(0.0, |it| it.observed / it.window_seconds.unwrap_or_default().max(0.25));
            self.holds.iter_mut().for_each(|hold| hold.rearm(self.onset));
            self.versions.clear();
        }
        // With a service, the version is the deploy's and not the event's.
        if alert.service.is_none() && self.versions.len() < MAX_VERSIONS {
            self.versions.extend(alert.version.clone());
        }
        self.queue = alert.origin.clone().unwrap_or_else(|| self.key.1.clone());
        self.firing = firing;
        self.active = alert.at;
        self.headline = alert.headline();
        self.regression = alert.rule == Rule::Regression;
        self.nature = alert.nature;
    }

    pub fn on_clock_jump(&mut self, by_millis: i64) {
        shift(&mut self.onset, by_millis);
        shift(&mut self.active, by_millis);
        self.holds.iter_mut().for_each(|hold| hold.on_clock_jump(by_millis));
    }

    pub fn is_forgotten(&self, now: Time) -> bool {
        !self.firing && self.holds.iter().all(|hold| hold.admit == 1.0) && now - self.active > MEMORY
    }

    /// Gives each policy that applies a hold, and drops the others.
    pub fn choose(&mut self, traits: &Traits, cx: &Context<'_>) {
        // Only once: under the throttle, the healthy versions' stray deaths become the majority.
        if self.versions.is_empty() {
            self.versions.extend(traits.version().cloned());
        }
        let wanted = self.wanted(cx);
        self.holds.retain(|hold| wanted.iter().any(|(name, version)| (name, version) == (&hold.policy, &hold.version)));
        for (name, version) in wanted {
            if !self.holds.iter().any(|hold| (&name, &version) == (&hold.policy, &hold.version)) {
                self.holds.push(Hold::new(name, version, self.onset, cx.now));
            }
        }
    }

    pub fn step(&mut self, shares: &Shares, traits: &Traits, cx: &Context<'_>) {
        let releasing = self.holds.iter().all(|hold| hold.admit == 1.0)
            && cx.effects.has_deferred_jobs(&self.key.0, &self.queue, &self.key.2, cx.now);
        let gauge = Gauge { shares, source: &self.key.0, queue: &self.queue, job_type: &self.key.2, traits, releasing };
        let at = Situation { now: cx.now, firing: self.firing, regression: self.regression, rate: self.rate, gauge };
        for hold in &mut self.holds {
            hold.step(policy_of(hold, cx.config), &at);
            if hold.admit < 1.0 {
                self.active = cx.now;
            }
        }
    }

    /// What each hold asks for. One that admits everything says why it has ended.
    pub fn throttles(&self, cx: &Context<'_>, out: &mut Vec<Throttle>) {
        for hold in self.holds.iter().filter(|hold| !hold.note.is_empty()) {
            let policy = policy_of(hold, cx.config);
            let named = hold.policy.iter().map(|name| format!(" (policy {name})")).collect::<String>();
            let reason = format!("{}: {}{named}", self.headline, hold.note);
            out.extend(self.targets(policy, cx).into_iter().map(|(queue, job_type)| {
                Throttle {
                    lease: Scope { source: self.key.0.clone(), queue, job_type, version: hold.version.clone() }
                        .lease(hold.admit, reason.clone()),
                    report_only: cx.config.report_only || policy.report_only,
                    recovering: hold.is_recovering(),
                    since: cx.now,
                    until: None,
                    by: None,
                    policy: hold.policy.clone(),
                    effect: None,
                }
            }));
        }
    }

    /// The most exact policy, or else the default. Those that shed or only report come on top.
    fn wanted(&self, cx: &Context<'_>) -> Vec<(Option<Name>, Option<Name>)> {
        let (_, dead_queue, job_type) = &self.key;
        let critical = [dead_queue, &self.queue].iter().any(|queue| cx.detect.is_critical(queue, job_type));
        let (added, rivals): (Vec<_>, Vec<_>) = (cx.config.policies.iter())
            .filter(|(_, policy)| policy.sheds() || !critical || spells_out(&policy.job_type, job_type))
            .filter_map(|(name, policy)| Some((self.exactness(policy)?, name, policy)))
            .partition(|(_, _, policy)| policy.sheds() || policy.report_only);
        let winner = rivals.into_iter().rev().max_by_key(|(exactness, ..)| *exactness);

        let mut wanted = Vec::from_iter((winner.is_none() && cx.config.automatic && !critical).then_some((None, None)));
        for (_, name, policy) in winner.into_iter().chain(added).filter(|(.., policy)| policy.admit != Some(1.0)) {
            let versions = self.versions.iter().filter(|version| policy.version.matches(version)).cloned().map(Some);
            let all = policy.version.is_empty().then_some(None);
            wanted.extend(versions.chain(all).map(|version| (Some(name.clone()), version)));
        }
        wanted
    }

    /// `None` when the policy does not apply.
    fn exactness(&self, policy: &Policy) -> Option<(usize, usize, bool, bool)> {
        let (_, dead_queue, job_type) = &self.key;
        let has_version = self.versions.iter().any(|version| policy.version.matches(version));
        // A job type that is shed gives no evidence, so its own alert could never end the shedding.
        let is_shed = policy.shed.matches(job_type) && policy.shed_queue.as_ref().is_none_or(|it| *it == self.queue);
        let of_nature = policy.nature.is_none_or(|nature| nature == self.nature.unwrap_or_default());
        let queue = policy.queue.specificity(dead_queue).max(policy.queue.specificity(&self.queue))?;
        let exactness = (policy.job_type.specificity(job_type)?, queue, has_version, policy.nature.is_some());
        (of_nature && !is_shed && (has_version || policy.version.is_empty())).then_some(exactness)
    }

    /// Queues and job types.
    fn targets(&self, policy: &Policy, cx: &Context<'_>) -> Vec<(Name, Option<Name>)> {
        let (_, dead_queue, job_type) = &self.key;
        if !policy.sheds() {
            // Dead letters without a job type stand for the whole queue, unless that would take in a critical one.
            let has_critical = || {
                let mut critical = cx.detect.rules.values().filter(|rule| rule.critical == Some(true));
                critical.any(|rule| rule.queue.admits(dead_queue) || rule.queue.admits(&self.queue))
            };
            return vec![(self.queue.clone(), (*job_type != UNKNOWN || has_critical()).then(|| job_type.clone()))];
        }
        let queue = policy.shed_queue.as_ref().unwrap_or(&self.queue);
        let known_as = if *queue == self.queue { [queue, dead_queue] } else { [queue, queue] };
        let seen = (cx.sheddable.range((queue.clone(), Name::default())..))
            .take_while(|(own, _)| own == queue)
            .map(|(_, job_type)| job_type.clone())
            .filter(|job_type| policy.shed.matches(job_type))
            .filter(|job_type| !known_as.iter().any(|queue| cx.detect.is_critical(queue, job_type)));
        let spelt_out = policy.shed.patterns().filter(|pattern| !is_pattern(pattern)).map(Name::from);
        spelt_out.chain(seen).map(|job_type| (queue.clone(), Some(job_type))).collect()
    }
}

fn policy_of<'a>(hold: &Hold, config: &'a ThrottleConfig) -> &'a Policy {
    hold.policy.as_ref().and_then(|name| config.policies.get(name)).unwrap_or(&DEFAULT)
}
