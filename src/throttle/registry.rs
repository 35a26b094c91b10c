//! The list of all throttles. It merges those that policies ask for with those that people set by hand, keeps one
//! throttle for each scope, and reports what changed since the last step.

use std::collections::BTreeMap;

use super::{Change, Lease, Throttle, ThrottleScope, Transition, shift};
use crate::model::{Name, Span, Time};

/// Every poll of every producer lists all the leases, so their number is limited.
const MAX_MANUAL: usize = 1000;

/// A throttle that a person sets. It replaces an automatic throttle of the same scope.
/// With an `admit` of 1 it is an exemption, which lifts every automatic throttle within its scope.
pub struct ManualThrottle {
    pub scope: ThrottleScope,
    pub admit: f64,
    pub duration: Span,
    pub by: String,
    pub reason: String,
}

/// Selects the throttles on one queue. A field that is `None` matches everything.
#[derive(Clone, Debug)]
pub struct ThrottleSelection {
    pub source: Option<Name>,
    pub queue: Name,
    pub job_type: Option<Name>,
    pub version: Option<Name>,
}

/// The error when no more throttles can be set by hand.
#[derive(Debug, thiserror::Error)]
#[error("{MAX_MANUAL} throttles are set by hand already")]
pub struct TooManyThrottles;

/// Identifies a throttle. One that only reports can exist beside a real one of the same scope.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ThrottleKey {
    scope: ThrottleScope,
    report_only: bool,
}

/// A throttle as it was after the last step.
struct PublishedThrottle {
    throttle: Throttle,
    /// When webhooks were last told of it.
    last_notified: Time,
}

#[derive(Default)]
pub struct ThrottleRegistry {
    manual: BTreeMap<ThrottleScope, Throttle>,
    published: BTreeMap<ThrottleKey, PublishedThrottle>,
    /// Why each throttle that has ended since the last step did so.
    end_reasons: BTreeMap<ThrottleKey, String>,
}

impl ThrottleRegistry {
    /// Restores the throttles after a restart. Webhooks are told of each one again at the next step.
    pub fn restore(throttles: Vec<Throttle>) -> Self {
        let mut registry = Self::default();
        for throttle in throttles {
            if throttle.by.is_some() {
                registry.manual.insert(throttle.lease.scope(), throttle.clone());
            }
            let key = ThrottleKey::of(&throttle);
            registry.published.insert(key, PublishedThrottle { throttle, last_notified: Time::EPOCH });
        }
        registry
    }

    /// The throttles after the last step, with exemptions and those that only report.
    pub fn throttles(&self) -> impl Iterator<Item = &Throttle> {
        self.published.values().map(|published| &published.throttle)
    }

    pub fn set(&mut self, manual: ManualThrottle, now: Time) -> Result<Throttle, TooManyThrottles> {
        if self.manual.len() >= MAX_MANUAL && !self.manual.contains_key(&manual.scope) {
            return Err(TooManyThrottles);
        }
        let action = if manual.admit < 1.0 { "set" } else { "exempted" };
        let reason = reason_with_author(action, &manual.by, &manual.reason);
        Ok(self.insert_manual(ManualThrottle { reason, ..manual }, now))
    }

    /// Ends the selected throttles, and returns them.
    /// An automatic throttle would come straight back, so its scope is exempted for `hold_off`.
    pub fn clear(
        &mut self,
        which: &ThrottleSelection,
        hold_off: Span,
        by: &str,
        reason: &str,
        now: Time,
    ) -> Vec<Throttle> {
        let reason = reason_with_author("cleared", by, reason);
        let mut ended = Vec::new();
        for (_, throttle) in self.manual.extract_if(.., |scope, _| which.covers(scope)) {
            self.end_reasons.insert(ThrottleKey::of(&throttle), reason.clone());
            ended.push(throttle);
        }
        let is_selected = |throttle: &&Throttle| throttle.by.is_none() && which.covers(&throttle.lease.scope());
        let automatic: Vec<Throttle> = self.throttles().filter(is_selected).cloned().collect();
        for throttle in automatic {
            let scope = throttle.lease.scope();
            let exemption =
                ManualThrottle { scope, admit: 1.0, duration: hold_off, by: by.to_owned(), reason: reason.clone() };
            self.insert_manual(exemption, now);
            ended.push(throttle);
        }
        ended
    }

    pub fn on_clock_jump(&mut self, by_millis: i64) {
        for until in self.manual.values_mut().filter_map(|throttle| throttle.until.as_mut()) {
            shift(until, by_millis);
        }
        for published in self.published.values_mut() {
            shift(&mut published.throttle.since, by_millis);
            published.last_notified = Time::EPOCH;
        }
    }

    /// Takes one step: it replaces the automatic throttles with `requested`, and returns what changed.
    /// A requested throttle that admits everything only gives the reason why its scope is no longer throttled.
    pub fn publish(&mut self, requested: Vec<Throttle>, lease_length: Span, now: Time) -> Vec<Change> {
        for (_, expired) in self.manual.extract_if(.., |_, throttle| throttle.until <= Some(now)) {
            self.end_reasons.insert(ThrottleKey::of(&expired), format!("expired: {}", expired.lease.reason));
        }
        let wanted = self.merge(requested);
        let change = |throttle: &Throttle, transition| Change {
            at: now,
            transition,
            report_only: throttle.report_only,
            recovering: throttle.recovering,
            lease: throttle.lease_at(lease_length, now),
        };

        let mut changes = Vec::new();
        for (key, published) in self.published.extract_if(.., |key, _| !wanted.contains_key(key)) {
            let mut ended = published.throttle;
            ended.lease.admit = 1.0;
            ended.recovering = false;
            ended.lease.reason =
                self.end_reasons.remove(&key).unwrap_or_else(|| "no policy asks for it any longer".into());
            changes.push(change(&ended, Transition::Released));
        }
        self.end_reasons.clear();

        for (key, mut throttle) in wanted {
            let previous = self.published.remove(&key);
            let transition = transition(previous.as_ref(), &throttle, lease_length, now);
            let mut last_notified = now;
            if let Some(previous) = previous {
                if transition.is_none() {
                    last_notified = previous.last_notified;
                }
                if previous.throttle.admits_everything() == throttle.admits_everything() {
                    throttle.since = previous.throttle.since;
                }
            }
            if let Some(transition) = transition {
                changes.push(change(&throttle, transition));
            }
            self.published.insert(key, PublishedThrottle { throttle, last_notified });
        }
        changes
    }

    /// Picks one throttle for each key. One set by hand wins, and otherwise the strictest that is not exempted.
    fn merge(&mut self, requested: Vec<Throttle>) -> BTreeMap<ThrottleKey, Throttle> {
        let exemptions: Vec<(ThrottleSelection, &Throttle)> = (self.manual.iter())
            .filter(|(_, throttle)| throttle.admits_everything())
            .map(|(scope, throttle)| (ThrottleSelection::from(scope), throttle))
            .collect();
        let mut wanted: BTreeMap<ThrottleKey, Throttle> = BTreeMap::new();
        for throttle in requested {
            let key = ThrottleKey::of(&throttle);
            if let Some((_, exemption)) = exemptions.iter().find(|(exempted, _)| exempted.covers(&key.scope)) {
                self.end_reasons.entry(key).or_insert_with(|| exemption.lease.reason.clone());
            } else if throttle.admits_everything() {
                self.end_reasons.entry(key).or_insert(throttle.lease.reason);
            } else if wanted.get(&key).is_none_or(|other| throttle.lease.admit < other.lease.admit) {
                wanted.insert(key, throttle);
            }
        }
        wanted.extend(self.manual.values().map(|throttle| (ThrottleKey::of(throttle), throttle.clone())));
        wanted
    }

    fn insert_manual(&mut self, manual: ManualThrottle, now: Time) -> Throttle {
        let throttle = Throttle {
            lease: Lease::new(manual.scope.clone(), manual.admit, manual.reason),
            report_only: false,
            recovering: false,
            since: now,
            until: Some(now + manual.duration),
            by: Some(manual.by),
            policy: None,
            effect: None,
        };
        self.manual.insert(manual.scope, throttle.clone());
        throttle
    }
}

/// How often a lease is renewed. At a third of its length, it outlasts one lost renewal.
pub fn renewal_interval(lease_length: Span) -> Span {
    Span::from_millis(lease_length.millis() / 3)
}

/// How a throttle differs from the last step. `None` when nobody needs to be told.
fn transition(
    previous: Option<&PublishedThrottle>,
    throttle: &Throttle,
    lease_length: Span,
    now: Time,
) -> Option<Transition> {
    if let Some(PublishedThrottle { throttle: old, last_notified }) = previous
        && old.lease.admit == throttle.lease.admit
        && old.recovering == throttle.recovering
        && old.until == throttle.until
    {
        let needs_renewal = !old.admits_everything() && now - *last_notified >= renewal_interval(lease_length);
        return needs_renewal.then_some(Transition::Renewed);
    }
    if throttle.admits_everything() {
        Some(Transition::Released)
    } else if previous.is_some_and(|previous| !previous.throttle.admits_everything()) {
        Some(Transition::Changed)
    } else {
        Some(Transition::Engaged)
    }
}

/// A reason such as "set by ana: database migration".
fn reason_with_author(action: &str, by: &str, reason: &str) -> String {
    if reason.is_empty() { format!("{action} by {by}") } else { format!("{action} by {by}: {reason}") }
}

impl ThrottleKey {
    fn of(throttle: &Throttle) -> Self {
        Self { scope: throttle.lease.scope(), report_only: throttle.report_only }
    }
}

impl ThrottleSelection {
    pub fn covers(&self, scope: &ThrottleScope) -> bool {
        self.queue == scope.queue
            && self.source.as_ref().is_none_or(|source| *source == scope.source)
            && (self.job_type.is_none() || self.job_type == scope.job_type)
            && (self.version.is_none() || self.version == scope.version)
    }
}

impl From<&ThrottleScope> for ThrottleSelection {
    fn from(scope: &ThrottleScope) -> Self {
        let ThrottleScope { source, queue, job_type, version } = scope.clone();
        Self { source: Some(source), queue, job_type, version }
    }
}
