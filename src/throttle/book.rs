//! The throttles in force: one for each scope, whoever asks for it.

use std::collections::BTreeMap;

use super::{Change, Lease, Scope, Throttle, Transition, shift};
use crate::model::{Name, Span, Time};

const MAX_MANUAL: usize = 1000;

/// A throttle set by hand. It replaces an automatic one of the same scope.
/// With an `admit` of 1 it is an exemption, which lifts every automatic throttle within its scope.
pub struct Manual {
    pub scope: Scope,
    pub admit: f64,
    pub duration: Span,
    pub by: String,
    pub reason: String,
}

/// What is left out matches everything.
#[derive(Clone, Debug)]
pub struct Selection {
    pub source: Option<Name>,
    pub queue: Name,
    pub job_type: Option<Name>,
    pub version: Option<Name>,
}

#[derive(Debug, thiserror::Error)]
#[error("{MAX_MANUAL} throttles are set by hand already")]
pub struct TooMany;

/// With whether it only reports.
type Key = (Scope, bool);

#[derive(Default)]
pub struct Book {
    manual: BTreeMap<Scope, Throttle>,
    /// Each with when webhooks were last told of it.
    published: BTreeMap<Key, (Throttle, Time)>,
    /// Why those set by hand have ended, until that is published.
    cleared: BTreeMap<Key, String>,
}

impl Book {
    pub fn restore(throttles: Vec<Throttle>) -> Self {
        let by_hand = throttles.iter().filter(|it| it.by.is_some()).map(|it| (it.lease.scope(), it.clone())).collect();
        let published = throttles.into_iter().map(|it| (key(&it), (it, Time::EPOCH))).collect();
        Self { manual: by_hand, published, cleared: BTreeMap::new() }
    }

    pub fn throttles(&self) -> impl Iterator<Item = &Throttle> {
        self.published.values().map(|(throttle, _)| throttle)
    }

    pub fn set(&mut self, manual: Manual, now: Time) -> Result<Throttle, TooMany> {
        if self.manual.len() >= MAX_MANUAL && !self.manual.contains_key(&manual.scope) {
            return Err(TooMany);
        }
        let reason = signed(if manual.admit < 1.0 { "set" } else { "exempted" }, &manual.by, &manual.reason);
        Ok(self.insert(Manual { reason, ..manual }, now))
    }

    /// Returns those that it ended. An automatic throttle would come straight back, so its scope is exempted for a time.
    pub fn clear(&mut self, which: &Selection, hold_off: Span, by: &str, reason: &str, now: Time) -> Vec<Throttle> {
        let reason = signed("cleared", by, reason);
        let mut ended: Vec<Throttle> =
            self.manual.extract_if(.., |scope, _| which.covers(scope)).map(|it| it.1).collect();
        self.cleared.extend(ended.iter().map(|throttle| (key(throttle), reason.clone())));
        let automatic = self.throttles().filter(|it| it.by.is_none() && which.covers(&it.lease.scope()));
        for throttle in automatic.cloned().collect::<Vec<_>>() {
            let scope = throttle.lease.scope();
            let by = by.to_owned();
            let reason = reason.clone();
            self.insert(Manual { scope, admit: 1.0, duration: hold_off, by, reason }, now);
            ended.push(throttle);
        }
        ended
    }

    pub fn on_clock_jump(&mut self, by_millis: i64) {
        self.manual.values_mut().filter_map(|it| it.until.as_mut()).for_each(|until| shift(until, by_millis));
        for (throttle, told) in self.published.values_mut() {
            shift(&mut throttle.since, by_millis);
            *told = Time::EPOCH;
        }
    }

    /// Of several that ask for one scope, the strictest wins. Those that admit everything only explain an end.
    pub fn publish(&mut self, asked: Vec<Throttle>, lease: Span, now: Time) -> Vec<Change> {
        let mut endings = std::mem::take(&mut self.cleared);
        for (_, expired) in self.manual.extract_if(.., |_, throttle| throttle.until <= Some(now)) {
            endings.insert(key(&expired), format!("expired: {}", expired.lease.reason));
        }
        let exemptions: Vec<(Selection, &Throttle)> =
            (self.manual.iter().filter(|(_, it)| it.lease.admit == 1.0).map(|(scope, it)| (scope.into(), it)))
                .collect();
        let mut wanted: BTreeMap<Key, Throttle> = BTreeMap::new();
        for throttle in asked {
            let key = key(&throttle);
            if let Some((_, exemption)) = exemptions.iter().find(|(within, _)| within.covers(&key.0)) {
                endings.entry(key).or_insert_with(|| exemption.lease.reason.clone());
            } else if throttle.lease.admit == 1.0 {
                endings.entry(key).or_insert(throttle.lease.reason);
            } else if wanted.get(&key).is_none_or(|other| throttle.lease.admit < other.lease.admit) {
                wanted.insert(key, throttle);
            }
        }
        wanted.extend(self.manual.values().map(|throttle| (key(throttle), throttle.clone())));

        let mut changes = Vec::new();
        let mut tell = |throttle: &Throttle, transition| {
            let lease = throttle.lease_at(lease, now);
            let Throttle { report_only, recovering, .. } = *throttle;
            changes.push(Change { at: now, transition, report_only, recovering, lease });
        };
        for (key, (mut ended, _)) in self.published.extract_if(.., |key, _| !wanted.contains_key(key)) {
            ended.lease.admit = 1.0;
            ended.recovering = false;
            ended.lease.reason = endings.remove(&key).unwrap_or_else(|| "no policy asks for it any longer".into());
            tell(&ended, Transition::Released);
        }
        for (key, mut throttle) in wanted {
            let before = self.published.remove(&key);
            let terms = |it: &Throttle| (it.lease.admit, it.recovering, it.until);
            let transition = match &before {
                Some((old, told)) if terms(old) == terms(&throttle) => {
                    (old.lease.admit < 1.0 && now - *told >= renewal(lease)).then_some(Transition::Renewed)
                }
                _ if throttle.lease.admit == 1.0 => Some(Transition::Released),
                Some((old, _)) if old.lease.admit < 1.0 => Some(Transition::Changed),
                _ => Some(Transition::Engaged),
            };
            let mut told = now;
            if let Some((old, last)) = before {
                told = if transition.is_some() { now } else { last };
                if (old.lease.admit < 1.0) == (throttle.lease.admit < 1.0) {
                    throttle.since = old.since;
                }
            }
            transition.into_iter().for_each(|transition| tell(&throttle, transition));
            self.published.insert(key, (throttle, told));
        }
        changes
    }

    fn insert(&mut self, Manual { scope, admit, duration, by, reason }: Manual, now: Time) -> Throttle {
        let lease = scope.clone().lease(admit, reason);
        let until = Some(now + duration);
        let throttle = Throttle {
            lease,
            report_only: false,
            recovering: false,
            since: now,
            until,
            by: Some(by),
            policy: None,
            effect: None,
        };
        self.manual.insert(scope, throttle.clone());
        throttle
    }
}

/// A lease then outlasts one lost renewal.
pub fn renewal(lease: Span) -> Span {
    Span::from_millis(lease.millis() / 3)
}

impl Throttle {
    pub(super) fn lease_at(&self, length: Span, now: Time) -> Lease {
        let left = self.until.filter(|_| self.lease.admit < 1.0).map_or(length, |until| (until - now).min(length));
        Lease { ttl_seconds: left.seconds().ceil() as u32, ..self.lease.clone() }
    }
}

impl Selection {
    fn covers(&self, scope: &Scope) -> bool {
        self.queue == scope.queue
            && self.source.as_ref().is_none_or(|source| *source == scope.source)
            && (self.job_type.is_none() || self.job_type == scope.job_type)
            && (self.version.is_none() || self.version == scope.version)
    }
}

impl From<&Scope> for Selection {
    fn from(scope: &Scope) -> Self {
        let Scope { source, queue, job_type, version } = scope.clone();
        Self { source: Some(source), queue, job_type, version }
    }
}

fn key(throttle: &Throttle) -> Key {
    (throttle.lease.scope(), throttle.report_only)
}

fn signed(action: &str, by: &str, reason: &str) -> String {
    if reason.is_empty() { format!("{action} by {by}") } else { format!("{action} by {by}: {reason}") }
}
