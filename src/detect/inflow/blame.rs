//! Which deploy or version began some trouble, and which ended it.

use serde::{Deserialize, Serialize};

use super::Scene;
use super::series::Series;
use super::trouble::{CLOCK_SLACK, Trouble};
use crate::model::{Deploy, Name, Span, Time};

/// How long a change may take to show, or its notice to follow.
const REACH: Span = Span::from_mins(30);
/// How long after a deploy the last failures of the old version may still come.
const ROLLOUT: Span = Span::from_mins(10);
const MAX_VERSIONS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Blame {
    /// `None` when only the dead letters tell of the version.
    pub service: Option<Name>,
    pub version: Name,
    pub url: Option<String>,
    pub at: Time,
}

impl Blame {
    fn of((at, deploy): (Time, &Deploy)) -> Self {
        Self { service: Some(deploy.service.clone()), version: deploy.version.clone(), url: deploy.url.clone(), at }
    }
}

/// The latest versions on dead letters, each with its first death. To carry none is a version too.
#[derive(Default, Serialize, Deserialize)]
pub struct Versions(Vec<(Option<Name>, Time)>);

impl Versions {
    pub fn saw(&mut self, version: &Option<Name>, at: Time) {
        match self.0.iter().rposition(|known| known.0 == *version) {
            Some(index) => {
                self.0[index].1 = self.0[index].1.min(at);
                self.0[index..].rotate_left(1);
            }
            None => {
                self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_VERSIONS));
                self.0.push((version.clone(), at));
            }
        }
    }

    fn first(&self, version: &Name) -> Option<Time> {
        self.0.iter().find(|known| known.0.as_ref() == Some(version)).map(|known| known.1)
    }

    /// Whether `version` appeared with the trouble. `None` when no earlier one is known to compare with.
    fn is_new(&self, version: &Name, onset: Time) -> Option<bool> {
        let first = self.first(version)?;
        if onset - first > REACH {
            return Some(false);
        }
        let earliest = self.0.iter().map(|known| known.1).min().filter(|earliest| *earliest < first.min(onset))?;
        Some(onset - first < first - earliest)
    }
}

/// `cutoff` is when the job type was already known to be in this trouble.
pub fn find(series: &Series, trouble: &Trouble, cutoff: Time, versions: &Versions, scene: &Scene<'_>) -> Option<Blame> {
    let onset = trouble.onset;
    let version = trouble.version.as_ref();
    let is_new = version.and_then(|version| versions.is_new(version, onset).or(scene.versions.is_new(version, onset)));
    let announced = version.and_then(|version| {
        scene.deploys(Time::EPOCH, scene.now).filter(|(_, deploy)| deploy.version == *version).last()
    });
    // The dead letters carry the deploy's own version, so the notice may be stamped after they began. But
    // a later deploy of a version that was on them all along is a rollback.
    let by_version = announced.filter(|&(at, _)| match at <= onset {
        true => onset - at <= REACH,
        false => at - trouble.found <= REACH && is_new != Some(false),
    });
    let by_time = || {
        let before = scene.deploys(onset - REACH, cutoff + CLOCK_SLACK);
        let mut suspects = before.filter(|&(at, _)| !trouble.began_before(series, at, scene)).peekable();
        // One that names this queue is a better suspect than a later one that names none.
        let latest = suspects.peek().copied();
        suspects.find(|(_, deploy)| !deploy.queues.is_empty()).or(latest)
    };
    let unannounced = || {
        let version = version.filter(|_| is_new == Some(true) && announced.is_none())?.clone();
        Some(Blame { service: None, at: versions.first(&version).unwrap_or(onset), version, url: None })
    };
    by_version.or_else(by_time).map(Blame::of).or_else(unannounced)
}

/// The deploy that trouble stopped with, and whether it went back to an earlier version.
/// `gap` is the usual time between its deaths.
pub fn remedy(
    blame: Option<&Blame>,
    (onset, ended): (Time, Time),
    gap: Span,
    scene: &Scene<'_>,
) -> Option<(Blame, bool)> {
    let grace = Span::from_millis(5 * gap.millis()).clamp(Span::from_secs(30), ROLLOUT);
    let is_culprit = |deploy: &Deploy| blame.is_some_and(|blame| blame.version == deploy.version);
    let candidates = scene.deploys((ended - ROLLOUT).max(onset), ended + grace);
    let mut candidates = candidates.filter(|(_, deploy)| !is_culprit(deploy)).peekable();
    let latest = candidates.peek().copied();
    let culprit = blame.and_then(|blame| blame.service.as_ref());
    let (at, deploy) = candidates.find(|(_, deploy)| Some(&deploy.service) == culprit).or(latest)?;
    let mut earlier = scene.deploys(Time::EPOCH, onset);
    let rollback = earlier.any(|(_, old)| old.service == deploy.service && old.version == deploy.version)
        || scene.versions.first(&deploy.version).is_some_and(|first| first < onset);
    Some((Blame::of((at, deploy)), rollback))
}
