//! The spike or regression alert of one job type, as the throttle controller follows it. It picks the policies that
//! apply to the alert, runs a [`PolicyState`] for each, and works out which jobs each policy throttles. If the job type
//! has several alerts, it follows the one that fired with the highest rate, until the last has resolved.
//!
//! A policy usually throttles the alert's own job type. A policy that "sheds" throttles other job types in its place.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::config::{ThrottleConfig, ThrottlePolicy, is_pattern, names_exactly};
use super::effects::Effects;
use super::health::{DeathProfile, HealthCheck};
use super::policy_state::{AlertFacts, PolicyState};
use super::{Lease, Throttle, ThrottleScope, shift};
use crate::detect::{DetectConfig, Shares};
use crate::model::{Alert, AlertState, Name, Nature, Rule, Span, Time, UNKNOWN};

/// An alert is remembered for this long after it has resolved, so that its relapses still count if it fires again.
const KEEP_RESOLVED: Span = Span::from_mins(15);
/// The limit on the failing versions of one alert. Each can get a throttle of its own.
const MAX_VERSIONS: usize = 8;
/// An alert's rate is taken over at least this many seconds, so that a burst in one instant does not look endless.
const SHORTEST_RATE_SECONDS: f64 = 0.25;

/// The policy of an alert that no configured policy matches: a trickle while more than half of the jobs fail.
static DEFAULT_POLICY: LazyLock<ThrottlePolicy> =
    LazyLock::new(|| ThrottlePolicy { failure_share: Some(0.5), ..ThrottlePolicy::default() });

/// The job type that an alert is about. The ledger stores it as a list of the three names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "[Name; 3]", into = "[Name; 3]")]
pub struct WatchedJobType {
    pub source: Name,
    pub dead_letter_queue: Name,
    pub job_type: Name,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatchedAlert {
    pub key: WatchedJobType,
    /// The queue that producers write to.
    pub queue: Name,
    pub firing: bool,
    /// One state for each policy that applies, and for each version if the policy is by version.
    #[serde(rename = "holds")]
    pub policies: Vec<PolicyState>,
    headline: String,
    /// Whether a deploy or a version is blamed.
    regression: bool,
    nature: Option<Nature>,
    /// The event versions that are failing.
    versions: BTreeSet<Name>,
    /// When the failures began.
    onset: Time,
    /// The dead letters a second when it fired.
    rate: f64,
    /// When it last changed or throttled.
    #[serde(rename = "active")]
    last_active: Time,
    /// The job type's firing alerts, by their `problem`. They are given again after a restart.
    #[serde(skip)]
    problems: BTreeMap<Option<Name>, FiringProblem>,
}

/// One firing alert, and its dead letters a second when it fired.
#[derive(Clone, Debug)]
struct FiringProblem {
    alert: Alert,
    rate: f64,
}

/// What every alert needs to know at one step of the controller.
pub struct StepContext<'a> {
    pub config: &'a ThrottleConfig,
    pub detect: &'a DetectConfig,
    /// The pairs of queue and job type that some policy's `shed` pattern matches.
    pub sheddable: &'a BTreeSet<(Name, Name)>,
    pub effects: &'a Effects,
    pub now: Time,
}

/// A policy that should have a state, and the version that it throttles.
struct ChosenPolicy {
    /// `None` is the default policy.
    name: Option<Name>,
    version: Option<Name>,
}

/// How exactly a policy matches an alert. The fields are compared in order, and the greatest wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Exactness {
    job_type: usize,
    queue: usize,
    has_version: bool,
    has_nature: bool,
}

impl WatchedAlert {
    pub fn new(key: WatchedJobType) -> Self {
        Self {
            queue: key.dead_letter_queue.clone(),
            key,
            firing: false,
            policies: Vec::new(),
            headline: String::new(),
            regression: false,
            nature: None,
            versions: BTreeSet::new(),
            onset: Time::EPOCH,
            rate: 0.0,
            last_active: Time::EPOCH,
            problems: BTreeMap::new(),
        }
    }

    /// Takes in a change of one of the job type's alerts: it has fired, been updated or resolved.
    pub fn on_alert(&mut self, changed: &Alert) {
        let earlier = self.problems.remove(&changed.problem);
        if changed.state != AlertState::Resolved {
            let rate = earlier.map_or_else(|| death_rate(changed), |earlier| earlier.rate);
            self.problems.insert(changed.problem.clone(), FiringProblem { alert: changed.clone(), rate });
        }
        let largest = self.problems.values().max_by(|a, b| a.rate.total_cmp(&b.rate));
        let firing = largest.is_some();
        let alert = largest.map_or(changed, |problem| &problem.alert);
        if let Some(problem) = largest
            && (!self.firing || self.problems.len() > 1)
        {
            self.rate = problem.rate;
        }
        if firing && !self.firing {
            self.onset = alert.evidence.as_ref().map_or(alert.fired_at, |evidence| evidence.since);
            for state in &mut self.policies {
                state.rearm(self.onset);
            }
            self.versions.clear();
        }
        // If the alert names a service, its version is that of a deploy and not that of the events.
        if alert.service.is_none() && self.versions.len() < MAX_VERSIONS {
            self.versions.extend(alert.version.clone());
        }
        self.queue = alert.origin.clone().unwrap_or_else(|| self.key.dead_letter_queue.clone());
        self.firing = firing;
        self.last_active = changed.at;
        self.headline = alert.headline();
        self.regression = alert.rule == Rule::Regression;
        self.nature = alert.nature;
    }

    pub fn on_clock_jump(&mut self, by_millis: i64) {
        shift(&mut self.onset, by_millis);
        shift(&mut self.last_active, by_millis);
        for state in &mut self.policies {
            state.on_clock_jump(by_millis);
        }
    }

    pub fn can_be_forgotten(&self, now: Time) -> bool {
        !self.firing && !self.is_throttling() && now - self.last_active > KEEP_RESOLVED
    }

    /// Gives a state to each policy that applies, and drops the states of those that no longer do.
    pub fn choose_policies(&mut self, recent_deaths: &DeathProfile, context: &StepContext<'_>) {
        // The version is taken only once. Under the throttle, the healthy versions' few deaths become the majority.
        if self.versions.is_empty() {
            self.versions.extend(recent_deaths.version().cloned());
        }
        let chosen = self.policies_that_apply(context);
        self.policies.retain(|state| chosen.iter().any(|policy| policy.has_state(state)));
        for policy in chosen {
            if !self.policies.iter().any(|state| policy.has_state(state)) {
                self.policies.push(PolicyState::new(policy.name, policy.version, self.onset, context.now));
            }
        }
    }

    /// Lets each policy assess the job type, and change its share.
    pub fn step(&mut self, shares: &Shares, recent_deaths: &DeathProfile, context: &StepContext<'_>) {
        let WatchedJobType { source, job_type, .. } = &self.key;
        let now = context.now;
        let is_releasing =
            !self.is_throttling() && context.effects.has_deferred_jobs(source, &self.queue, job_type, now);
        let health = HealthCheck { shares, source, queue: &self.queue, job_type, recent_deaths, is_releasing };
        let facts = AlertFacts { now, is_firing: self.firing, is_regression: self.regression, rate: self.rate, health };
        for state in &mut self.policies {
            state.step(policy_of(state, context.config), &facts);
        }
        if self.is_throttling() {
            self.last_active = now;
        }
    }

    /// The throttles that the policies ask for. One that admits everything only says why it has ended.
    pub fn requested_throttles(&self, context: &StepContext<'_>) -> Vec<Throttle> {
        let mut throttles = Vec::new();
        for state in self.policies.iter().filter(|state| state.has_throttled()) {
            let policy = policy_of(state, context.config);
            let suffix = state.policy.as_ref().map(|name| format!(" (policy {name})")).unwrap_or_default();
            let reason = format!("{}: {}{suffix}", self.headline, state.reason);
            let scopes =
                if policy.sheds() { self.shed_scopes(policy, context) } else { vec![self.own_scope(context.detect)] };
            for scope in scopes {
                let scope = ThrottleScope { version: state.version.clone(), ..scope };
                throttles.push(Throttle {
                    lease: Lease::new(scope, state.admit, reason.clone()),
                    report_only: context.config.report_only || policy.report_only,
                    recovering: state.is_recovering(),
                    since: context.now,
                    until: None,
                    by: None,
                    policy: state.policy.clone(),
                    effect: None,
                });
            }
        }
        throttles
    }

    fn is_throttling(&self) -> bool {
        self.policies.iter().any(PolicyState::is_throttling)
    }

    /// The most exact policy, or else the default. Policies that shed or only report apply in addition to it.
    fn policies_that_apply(&self, context: &StepContext<'_>) -> Vec<ChosenPolicy> {
        let job_type = &self.key.job_type;
        let is_critical = self.queue_names().iter().any(|queue| context.detect.is_critical(queue, job_type));
        let mut best = None;
        let mut best_exactness = None;
        let mut additional = Vec::new();
        for (name, policy) in &context.config.policies {
            if is_critical && !policy.sheds() && !names_exactly(&policy.job_type, job_type) {
                continue;
            }
            let Some(exactness) = self.exactness(policy) else { continue };
            if policy.sheds() || policy.report_only {
                additional.push((name, policy));
            } else if best_exactness.as_ref().is_none_or(|best| exactness > *best) {
                best = Some((name, policy));
                best_exactness = Some(exactness);
            }
        }

        let mut chosen = Vec::new();
        if best.is_none() && context.config.automatic && !is_critical {
            chosen.push(ChosenPolicy { name: None, version: None });
        }
        for (name, policy) in best.into_iter().chain(additional) {
            if policy.admit == Some(1.0) {
                continue;
            }
            for version in self.versions.iter().filter(|version| policy.version.matches(version)) {
                chosen.push(ChosenPolicy { name: Some(name.clone()), version: Some(version.clone()) });
            }
            if policy.version.is_empty() {
                chosen.push(ChosenPolicy { name: Some(name.clone()), version: None });
            }
        }
        chosen
    }

    /// How exactly a policy matches this alert. `None` when it does not apply.
    fn exactness(&self, policy: &ThrottlePolicy) -> Option<Exactness> {
        let has_version = self.versions.iter().any(|version| policy.version.matches(version));
        let version_fits = has_version || policy.version.is_empty();
        let nature_fits = policy.nature.is_none_or(|nature| nature == self.nature.unwrap_or_default());
        // A job type that is shed gives no evidence of a fix, so its own alert could never end the shedding.
        let sheds_itself = policy.shed.matches(&self.key.job_type)
            && policy.shed_queue.as_ref().is_none_or(|queue| *queue == self.queue);
        if !version_fits || !nature_fits || sheds_itself {
            return None;
        }
        Some(Exactness {
            job_type: policy.job_type.specificity(&self.key.job_type)?,
            queue: self.queue_names().iter().filter_map(|queue| policy.queue.specificity(queue)).max()?,
            has_version,
            has_nature: policy.nature.is_some(),
        })
    }

    /// The alert's own jobs. Dead letters without a job type stand for the whole queue, unless it has critical jobs.
    fn own_scope(&self, detect: &DetectConfig) -> ThrottleScope {
        let has_critical_jobs = || {
            let mut critical_rules = detect.rules.values().filter(|rule| rule.critical == Some(true));
            critical_rules.any(|rule| self.queue_names().iter().any(|queue| rule.queue.admits(queue)))
        };
        if self.key.job_type == UNKNOWN && !has_critical_jobs() {
            self.scope(&self.queue, None)
        } else {
            self.scope(&self.queue, Some(self.key.job_type.clone()))
        }
    }

    /// The job types that a policy sheds: those that it names exactly, and those that dlqd has seen match a pattern.
    fn shed_scopes(&self, policy: &ThrottlePolicy, context: &StepContext<'_>) -> Vec<ThrottleScope> {
        let queue = policy.shed_queue.as_ref().unwrap_or(&self.queue);
        let is_critical = |job_type: &Name| {
            context.detect.is_critical(queue, job_type)
                || (*queue == self.queue && context.detect.is_critical(&self.key.dead_letter_queue, job_type))
        };
        let seen = (context.sheddable.range((queue.clone(), Name::default())..))
            .take_while(|(seen_queue, _)| seen_queue == queue)
            .map(|(_, job_type)| job_type.clone())
            .filter(|job_type| policy.shed.matches(job_type) && !is_critical(job_type));
        let named = policy.shed.patterns().filter(|pattern| !is_pattern(pattern)).map(Name::from);
        named.chain(seen).map(|job_type| self.scope(queue, Some(job_type))).collect()
    }

    fn scope(&self, queue: &Name, job_type: Option<Name>) -> ThrottleScope {
        ThrottleScope { source: self.key.source.clone(), queue: queue.clone(), job_type, version: None }
    }

    /// The two names that a policy or rule can know the queue by.
    pub fn queue_names(&self) -> [&Name; 2] {
        [&self.key.dead_letter_queue, &self.queue]
    }
}

/// The dead letters a second that an alert's evidence shows.
fn death_rate(alert: &Alert) -> f64 {
    let Some(evidence) = &alert.evidence else { return 0.0 };
    evidence.observed / evidence.window_seconds.unwrap_or_default().max(SHORTEST_RATE_SECONDS)
}

fn policy_of<'a>(state: &PolicyState, config: &'a ThrottleConfig) -> &'a ThrottlePolicy {
    state.policy.as_ref().and_then(|name| config.policies.get(name)).unwrap_or(&DEFAULT_POLICY)
}

impl ChosenPolicy {
    fn has_state(&self, state: &PolicyState) -> bool {
        self.name == state.policy && self.version == state.version
    }
}

impl WatchedJobType {
    /// The job type of an alert on inflow. Other alerts throttle nothing, so they have none.
    pub fn of(alert: &Alert) -> Option<Self> {
        if !alert.rule.is_inflow() {
            return None;
        }
        let job_type = alert.job_type.clone().unwrap_or_else(|| UNKNOWN.into());
        Some(Self { source: alert.source.clone(), dead_letter_queue: alert.queue.clone()?, job_type })
    }
}

impl From<[Name; 3]> for WatchedJobType {
    fn from([source, dead_letter_queue, job_type]: [Name; 3]) -> Self {
        Self { source, dead_letter_queue, job_type }
    }
}

impl From<WatchedJobType> for [Name; 3] {
    fn from(key: WatchedJobType) -> Self {
        [key.source, key.dead_letter_queue, key.job_type]
    }
}
