//! When each source could be seen, and the `source_down` rule.

use serde::{Deserialize, Serialize};

use super::board::{Board, Key};
use super::periods::Periods;
use super::{DetectConfig, words};
use crate::model::{Evidence, Rule, SourceStatus, Span, Time};

#[derive(Default, Serialize, Deserialize)]
pub struct Watch {
    /// When the source was first seen.
    pub since: Option<Time>,
    pub blind: Periods,
    blind_since: Option<Time>,
    down: Option<(Time, Option<String>)>,
}

impl Watch {
    pub fn is_blind(&self) -> bool {
        self.blind_since.is_some()
    }

    /// The time between two past moments in which the source could be seen.
    pub fn sighted(&self, from: Time, to: Time) -> Span {
        let to = self.blind_since.map_or(to, |since| to.min(since));
        Span::from_millis((to - from).millis() - self.blind.overlap(from, to).millis())
    }

    /// When the source last came back into sight.
    pub fn regained(&self) -> Time {
        self.blind.last().map_or(Time::EPOCH, |(_, end)| end)
    }

    pub fn report(&mut self, sight: SourceStatus, reason: &Option<String>, at: Time) {
        if sight == SourceStatus::Up {
            if let Some(from) = self.blind_since.take().filter(|_| self.since.is_some()) {
                self.blind.push(from, at.max(from));
            }
            self.since.get_or_insert(at);
        } else {
            self.blind_since.get_or_insert(at);
        }
        let down_since = self.down.take().map_or(at, |(since, _)| since);
        self.down = (sight == SourceStatus::Down).then(|| (down_since, reason.clone()));
    }

    pub fn review(&self, key: &Key, config: &DetectConfig, board: &mut Board) {
        let settings = key.settings(config, None);
        let grace = config.source_grace();
        let told = board.firing.get(key).and_then(|alert| alert.evidence.as_ref());
        let told_since = told.map(|evidence| board.clock.steady(evidence.since));
        if !settings.is_on(Rule::SourceDown) {
            board.switched_off(key);
        } else if let Some((since, reason)) = &self.down {
            let since = told_since.unwrap_or(*since);
            let down_for = board.now - since;
            if down_for < grace && !board.is_firing(key) {
                return board.wake(key, since + grace);
            }
            let why = reason.as_ref().map(|why| format!(": {}", why.trim_end_matches('.'))).unwrap_or_default();
            let summary = format!("Out of reach for {}{why}. Its dead letters go unwatched.", words::length(down_for));
            let mut alert = key.draft(Rule::SourceDown, settings, summary);
            alert.evidence = Some(Evidence::of_limit(down_for.seconds(), grace.seconds(), since));
            board.raise(key, alert);
        } else if !self.is_blind() {
            let away = told_since.map(|since| format!(" after {}", words::length(board.now - since)));
            board.resolve(key, format!("Back in reach{}.", away.unwrap_or_default()));
        }
    }
}

impl Evidence {
    pub(super) fn of_limit(observed: f64, limit: f64, since: Time) -> Self {
        Self { observed, expected: limit, window_seconds: None, since, failure_share: None }
    }
}
