//! One job type's inflow: a series for the whole and one for each cause, under one alert.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::super::board::{Board, Key};
use super::blame::Versions;
use super::incident::Incident;
use super::series::Series;
use super::trouble::Trouble;
use super::{Scene, Usage};
use crate::model::{Cause, Death, Name, Span, Time};

const MAX_CAUSES: usize = 64;
/// A burst that is followed by this much quiet was no steady flow.
const NO_FLOW: Span = Span::from_secs(6);
const LONGEST_TIME_TO_DIE: Span = Span::from_mins(5);

#[derive(Default, Serialize, Deserialize)]
pub struct Job {
    pub whole: Series,
    pub causes: Vec<(Arc<Cause>, Series)>,
    /// A cause that is not in `causes` may have had deaths up to this time.
    pub forgot: Time,
    pub origin: Option<Name>,
    pub versions: Versions,
    /// About how long a job takes from being published to dying.
    pub time_to_die: Span,
    pub incident: Option<Box<Incident>>,
    /// The last death of the last incident, and the calm that it took to resolve.
    pub resolved: Option<(Time, Span)>,
}

/// Which of a job type's series a death should have examined.
#[derive(Clone, Copy, Default)]
pub struct Touched {
    pub whole: bool,
    pub cause: Option<usize>,
    /// The cause's place, when it is back after being marked as fixed at this time.
    pub returned: Option<(usize, Time)>,
}

impl Job {
    pub fn since(since: Time) -> Self {
        Self { whole: Series::since(since), forgot: since, ..Self::default() }
    }

    pub fn add(&mut self, death: &Death, at: Time, fixed_at: Option<Time>, now: Time, usage: &mut Usage) -> Touched {
        if self.origin != death.origin && (death.origin.is_some() || !death.backlog) {
            self.origin = death.origin.clone();
        }
        if let Some(enqueued) = death.enqueued_at.filter(|_| !death.backlog) {
            let took = (at - enqueued).min(LONGEST_TIME_TO_DIE);
            self.time_to_die = Span::from_millis((3 * self.time_to_die.millis() + took.millis()) / 4);
        }
        self.versions.saw(&death.version, at);
        let (grew, whole) = self.whole.add(death, at, now);
        usage.slots += usize::from(grew);
        let Some(place) = self.place_of(&death.cause, at, usage) else {
            return Touched { whole, ..Touched::default() };
        };
        let (grew, look) = self.causes[place].1.add(death, at, now);
        usage.slots += usize::from(grew);
        Touched { whole, cause: look.then_some(place), returned: fixed_at.map(|fixed_at| (place, fixed_at)) }
    }

    /// Whether the job type needs a review now.
    pub fn examine(&mut self, touched: Touched, scene: &Scene<'_>) -> bool {
        let mut found = touched.whole && self.whole.examine(None, scene);
        let mut waits = self.whole.waiting == Some(scene.now);
        if let Some((_, series)) = touched.cause.map(|place| &mut self.causes[place]) {
            found |= series.examine(Some(&self.whole), scene);
            waits |= series.waiting == Some(scene.now);
        }
        if let Some((place, fixed_at)) = touched.returned {
            let series = &mut self.causes[place].1;
            let times = (series.last, series.last);
            declare(series, Some(&self.whole), times, 1.0, scene).fixed_at = Some(fixed_at);
            found = true;
        }
        found
            || waits
            || self.whole.opening_burst(scene).is_some()
            || self.incident.as_ref().is_some_and(|incident| incident.wants_review(&self.whole, scene.now))
    }

    /// Returns whether any of its series is still in trouble.
    pub fn review(&mut self, key: &Key, scene: &Scene<'_>, board: &mut Board) -> bool {
        if self.whole.waiting.is_some() {
            self.whole.examine(None, scene);
        }
        for (_, series) in self.causes.iter_mut().filter(|(_, series)| series.waiting.is_some()) {
            series.examine(Some(&self.whole), scene);
        }
        if let Some((onset, deaths)) = self.whole.opening_burst(scene) {
            let last = self.whole.last;
            if scene.now - last >= NO_FLOW {
                declare(&mut self.whole, None, (onset, last), deaths, scene);
            } else {
                board.wake(key, last + NO_FLOW);
            }
        }
        if self.series().any(|series| series.waiting.is_some()) {
            board.wake(key, scene.now + Span::from_secs(1));
        }
        let Some(mut incident) = self.incident.take().or_else(|| Incident::open(self, scene).map(Box::new)) else {
            return false;
        };
        if incident.review(self, key, scene, board) {
            self.incident = Some(incident);
        }
        self.incident.is_some()
    }

    pub fn series(&self) -> impl Iterator<Item = &Series> {
        std::iter::once(&self.whole).chain(self.causes.iter().map(|(_, series)| series))
    }

    pub fn series_mut(&mut self) -> impl Iterator<Item = &mut Series> {
        std::iter::once(&mut self.whole).chain(self.causes.iter_mut().map(|(_, series)| series))
    }

    /// Causes may come under other ids from now on, so only the whole carries the past and any trouble.
    pub fn regrouped(&mut self, now: Time) {
        let troubled = self.causes.iter_mut().filter_map(|(_, series)| series.trouble.take());
        if let Some(earliest) = troubled.min_by_key(|trouble| trouble.onset).filter(|_| self.whole.trouble.is_none()) {
            let usual = self.whole.baseline.as_deref();
            self.whole.trouble = usual
                .map(|usual| Box::new(Trouble::declared(usual, (earliest.onset, earliest.found), earliest.deaths)));
        }
        self.causes = Vec::new();
        self.forgot = now;
    }

    fn place_of(&mut self, cause: &Arc<Cause>, at: Time, usage: &mut Usage) -> Option<usize> {
        // A source shares one copy of each cause, so the ids seldom need comparing.
        let shared = self.causes.iter().position(|known| Arc::ptr_eq(&known.0, cause));
        if let Some(place) = shared.or_else(|| self.causes.iter().position(|known| known.0.id == cause.id)) {
            return Some(place);
        }
        if self.causes.len() >= MAX_CAUSES || usage.is_full() {
            // One-off errors make way first, so that a flood of them does not wipe out what is known.
            let calm = self.causes.iter().enumerate().filter(|(_, known)| known.1.trouble.is_none());
            let Some((place, _)) = calm.min_by_key(|(_, known)| (known.1.history.len() > 1, known.1.last)) else {
                self.forgot = self.forgot.max(at);
                return None;
            };
            self.forgot = self.forgot.max(self.causes.swap_remove(place).1.last);
        } else {
            usage.series += 1;
            self.causes.reserve_exact(1);
        }
        self.causes.push((cause.clone(), Series::since(self.forgot)));
        Some(self.causes.len() - 1)
    }
}

/// Puts a series in trouble, unless it is already.
pub fn declare<'a>(
    series: &'a mut Series,
    whole: Option<&Series>,
    times: (Time, Time),
    deaths: f64,
    scene: &Scene<'_>,
) -> &'a mut Trouble {
    let stretch = series.learnable(scene.since, scene.watched, scene.now);
    let baseline = series.learn((stretch.0, stretch.1.min(times.0).max(stretch.0)), whole, &scene.world.watch.blind);
    series
        .trouble
        .get_or_insert_with(|| Box::new(Trouble::declared(series.baseline.insert(Box::new(baseline)), times, deaths)))
}
