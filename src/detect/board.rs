//! Which alerts are firing, and when each rule next wants to look.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::config::{DetectConfig, Settings};
use crate::model::{Alert, AlertState, Cause, Name, Rule, Span, Time};

const GRID: Span = Span::from_secs(1);

/// What an alert is about. `Rule::Spike` stands for both explanations of inflow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub rule: Rule,
    pub source: Name,
    pub queue: Option<Name>,
    pub job_type: Option<Name>,
}

impl Key {
    pub fn new(rule: Rule, source: &Name, queue: Option<&Name>, job_type: Option<&Name>) -> Self {
        let rule = if rule.is_inflow() { Rule::Spike } else { rule };
        Self { rule, source: source.clone(), queue: queue.cloned(), job_type: job_type.cloned() }
    }

    pub fn of(alert: &Alert) -> Self {
        Self::new(alert.rule, &alert.source, alert.queue.as_ref(), alert.job_type.as_ref())
    }

    /// Whether it concerns this source and, if one is given, this queue.
    pub fn is_within(&self, source: &Name, queue: Option<&Name>) -> bool {
        self.source == *source && queue.is_none_or(|queue| self.queue.as_ref() == Some(queue))
    }

    pub fn settings<'a>(&'a self, config: &'a DetectConfig, origin: Option<&'a Name>) -> Settings<'a> {
        config.settings(self.queue.as_deref(), origin.map(|name| &**name), self.job_type.as_deref())
    }

    /// An alert for [`Board::raise`], which sets its times and state.
    pub fn draft(&self, rule: Rule, settings: Settings<'_>, summary: String) -> Alert {
        Alert {
            at: Time::EPOCH,
            state: AlertState::Firing,
            rule,
            severity: settings.severity(rule),
            source: self.source.clone(),
            queue: self.queue.clone(),
            origin: None,
            job_type: self.job_type.clone(),
            cause: None,
            cause_title: None,
            nature: None,
            summary,
            service: None,
            version: None,
            deploy_url: None,
            ended_by: None,
            evidence: None,
            fired_at: Time::EPOCH,
            link: None,
        }
    }
}

/// Rules keep a steady timeline, which a jump of the wall clock does not break. Alerts carry wall time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Clock {
    wall_ahead_millis: i64,
}

impl Clock {
    pub fn jump(&mut self, by_millis: i64) {
        let limit = Time::MAX.millis();
        self.wall_ahead_millis = self.wall_ahead_millis.saturating_add(by_millis).clamp(-limit, limit);
    }

    pub fn steady(self, wall: Time) -> Time {
        Time::from_millis(wall.millis() - self.wall_ahead_millis)
    }

    pub fn wall(self, steady: Time) -> Time {
        Time::from_millis(steady.millis() + self.wall_ahead_millis)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Board {
    pub now: Time,
    pub clock: Clock,
    pub firing: BTreeMap<Key, Alert>,
    wakes: BTreeMap<Key, Time>,
    agenda: BTreeSet<(Time, Key)>,
    #[serde(skip)]
    pub changes: Vec<Alert>,
}

impl Board {
    pub fn is_firing(&self, key: &Key) -> bool {
        self.firing.contains_key(key)
    }

    /// Fires, or updates if the explanation has changed, or else only keeps the newer evidence.
    pub fn raise(&mut self, key: &Key, mut alert: Alert) {
        alert.at = self.clock.wall(self.now);
        alert.fired_at = self.clock.wall(self.now);
        if let Some(evidence) = &mut alert.evidence {
            evidence.since = self.clock.wall(evidence.since);
        }
        let Some(known) = self.firing.get_mut(key) else {
            self.changes.push(alert.clone());
            self.firing.insert(key.clone(), alert);
            return;
        };
        alert.severity = known.severity;
        alert.fired_at = known.fired_at;
        if key.rule.is_inflow() && explanation(known) != explanation(&alert) {
            alert.state = AlertState::Updated;
            self.changes.push(alert.clone());
        } else {
            alert.at = known.at;
            alert.state = known.state;
        }
        *known = alert;
    }

    /// Returns the resolved alert for the caller to add to, if it was firing.
    pub fn resolve(&mut self, key: &Key, summary: impl Into<String>) -> Option<&mut Alert> {
        let alert = self.firing.remove(key)?;
        let at = self.clock.wall(self.now);
        let state = AlertState::Resolved;
        self.changes.push(Alert { at, state, summary: summary.into(), ..alert });
        self.changes.last_mut()
    }

    pub fn switched_off(&mut self, key: &Key) {
        self.resolve(key, "The rule no longer applies here.");
    }

    /// Asks for a review at the first whole second from `at`, unless an earlier one is due.
    pub fn wake(&mut self, key: &Key, at: Time) {
        let at = (at.max(self.now) - Span::from_millis(1)).floor(GRID) + GRID;
        if self.wakes.get(key).is_some_and(|due| *due <= at) {
            return;
        }
        if let Some(later) = self.wakes.insert(key.clone(), at) {
            self.agenda.remove(&(later, key.clone()));
        }
        self.agenda.insert((at, key.clone()));
    }

    /// Moves the time to the next review that is due before `limit`.
    pub fn next_due(&mut self, limit: Time) -> Option<Key> {
        self.agenda.first().filter(|(at, _)| *at < limit)?;
        let (at, key) = self.agenda.pop_first()?;
        self.wakes.remove(&key);
        self.now = self.now.max(at);
        Some(key)
    }
}

pub fn name_cause(alert: &mut Alert, cause: &Cause) {
    alert.cause = Some(cause.id.clone());
    alert.cause_title = Some(cause.title.clone());
    alert.nature = Some(cause.nature);
}

fn explanation(alert: &Alert) -> (Rule, &Option<Name>, &Option<Name>, &Option<Name>) {
    (alert.rule, &alert.cause, &alert.service, &alert.version)
}
