//! The `critical` rule: any dead letter of a job type that the user marked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::board::{Board, Key, name_cause};
use super::curve::Curve;
use super::{World, words};
use crate::model::{Death, Evidence, Name, OTHER, Rule, Span, Time};

/// Past this many at once, further job types share one alert for each source.
const MAX_JOB_TYPES: usize = 1000;

#[derive(Default, Serialize, Deserialize)]
pub struct Criticals(BTreeMap<Key, Tally>);

#[derive(Default, Serialize, Deserialize)]
struct Tally {
    deaths: Curve,
    /// When the threshold was last met.
    met: Option<Time>,
    last_seen: Time,
    origin: Option<Name>,
}

impl Criticals {
    pub fn died(&mut self, source: &Name, death: &Death, at: Time, world: World<'_>, board: &mut Board) {
        let settings = world.config.settings(Some(&death.queue), death.origin.as_deref(), Some(&death.job_type));
        if !settings.critical() || !settings.is_on(Rule::Critical) {
            return;
        }
        let mut key = Key::new(Rule::Critical, source, Some(&death.queue), Some(&death.job_type));
        if self.0.len() >= MAX_JOB_TYPES && !self.0.contains_key(&key) {
            key.queue = Some(OTHER.into());
            key.job_type = Some(OTHER.into());
        }
        let tally = self.0.entry(key.clone()).or_default();
        let window = settings.critical_window();
        tally.last_seen = board.now;
        tally.origin = death.origin.clone();
        let at = tally.deaths.extent().map_or(at, |(_, last)| at.max(last));
        tally.deaths.add(at - Span::from_millis(1), at, death.count.into());
        board.wake(&key, board.now + window);
        let count = tally.deaths.between(at - window, at).round();
        let threshold = settings.critical_threshold() as f64;
        if count < threshold {
            return;
        }
        // A flood need not restate the alert for every death.
        if tally.met.replace(board.now) == Some(board.now) {
            return;
        }
        let told = board.firing.get(&key).and_then(|alert| alert.evidence.as_ref());
        let since = told.map_or(at, |told| board.clock.steady(told.since));
        let summary = match count {
            1.0 => "A job of this critical type was dead-lettered.".into(),
            _ => format!("{} of this critical job type within {}.", words::dead_letters(count), window.rounded()),
        };
        let mut alert = key.draft(Rule::Critical, settings, summary);
        name_cause(&mut alert, &death.cause);
        alert.origin = death.origin.clone();
        alert.evidence =
            Some(Evidence { window_seconds: Some(window.seconds()), ..Evidence::of_limit(count, threshold, since) });
        board.raise(&key, alert);
    }

    pub fn adopt(&mut self, key: &Key, origin: &Option<Name>, now: Time) {
        let tally = self.0.entry(key.clone()).or_insert_with(|| Tally { origin: origin.clone(), ..Tally::default() });
        tally.last_seen = tally.last_seen.max(*tally.met.get_or_insert(now));
    }

    pub fn forget(&mut self, gone: impl Fn(&Key) -> bool) {
        self.0.retain(|key, _| !gone(key));
    }

    pub fn review(&mut self, key: &Key, world: World<'_>, board: &mut Board) {
        let Some(tally) = self.0.get_mut(key) else { return };
        let settings = key.settings(world.config, tally.origin.as_ref());
        let window = settings.critical_window();
        let shared = key.job_type.as_deref() == Some(OTHER);
        if !shared && (!settings.critical() || !settings.is_on(Rule::Critical)) {
            board.switched_off(key);
        }
        let firing = board.is_firing(key);
        let calm = match tally.met {
            Some(met) if firing => world.watch.sighted(met, board.now),
            _ => board.now - tally.last_seen,
        };
        if calm < window {
            if !firing || !world.watch.is_blind() {
                board.wake(key, board.now + Span::from_millis(window.millis() - calm.millis()));
            }
            return;
        }
        let quiet = board.now - tally.last_seen >= window;
        let what = if quiet { "No more dead letters" } else { "Under the threshold" };
        board.resolve(key, format!("{what} for {}.", window.rounded()));
        if quiet {
            self.0.remove(key);
        } else {
            board.wake(key, board.now + window);
        }
    }
}
