//! The rules on what a queue holds: `depth`, `oldest_age` and `expiring`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::board::{Board, Key};
use super::config::Settings;
use super::{World, words};
use crate::model::{Evidence, Name, Rule, Span, Time};

const RULES: [Rule; 3] = [Rule::Depth, Rule::OldestAge, Rule::Expiring];
const MAX_QUEUES: usize = 20_000;
/// A figure that hovers about its limit must not flap, so just within it resolves only after this long.
const LINGER: Span = Span::from_mins(1);
/// This far within a limit resolves at once.
const CLEARLY_WITHIN: f64 = 0.8;
/// After blind time, a source gets this long to correct the figures from before.
const REFRESH: Span = Span::from_secs(10);
const RESTATE: Span = Span::from_mins(1);

#[derive(Default, Serialize, Deserialize)]
pub struct Levels(BTreeMap<(Name, Name), Level>);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Contents {
    pub depth: Option<u64>,
    pub oldest_at: Option<Time>,
    pub expires_at: Option<Time>,
}

#[derive(Default, Serialize, Deserialize)]
struct Level {
    contents: Contents,
    reported: Time,
    /// For each of `RULES`, since when a firing figure has been within its limit.
    within: [Option<Time>; 3],
    expired: u64,
}

enum Verdict {
    Off,
    Unknown,
    Beyond(String, Evidence),
    Within { summary: String, clearly: bool, until: Option<Time> },
}

impl Levels {
    pub fn report(&mut self, source: &Name, queue: &Name, contents: Contents, world: World<'_>, board: &mut Board) {
        let place = (source.clone(), queue.clone());
        if self.0.len() < MAX_QUEUES || self.0.contains_key(&place) {
            let level = self.0.entry(place).or_default();
            level.contents = contents;
            level.reported = board.now;
            RULES.iter().for_each(|&rule| self.review(&Key::new(rule, source, Some(queue), None), world, board));
        }
    }

    pub fn expired(&mut self, source: &Name, queue: &Name, count: u64) {
        if let Some(level) = self.0.get_mut(&(source.clone(), queue.clone())) {
            level.expired = level.expired.saturating_add(count);
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.0.keys().flat_map(|(source, queue)| RULES.map(|rule| Key::new(rule, source, Some(queue), None)))
    }

    pub fn forget(&mut self, source: &Name, queue: Option<&Name>) {
        match queue {
            Some(queue) => _ = self.0.remove(&(source.clone(), queue.clone())),
            None => self.0.retain(|place, _| place.0 != *source),
        }
    }

    pub fn review(&mut self, key: &Key, world: World<'_>, board: &mut Board) {
        let level = self.0.get_mut(&(key.source.clone(), key.queue.clone().unwrap_or_default()));
        let (Some(level), Some(index)) = (level, RULES.iter().position(|rule| *rule == key.rule)) else { return };
        let now = board.now;
        let regained = world.watch.regained();
        let settings = key.settings(world.config, None);
        if world.watch.is_blind() {
            return;
        }
        if level.reported < regained && now < regained + REFRESH {
            return board.wake(key, regained + REFRESH);
        }
        let verdict = match key.rule {
            Rule::Depth => level.depth(settings, now),
            Rule::OldestAge => level.oldest_age(settings, now),
            _ => level.expiring(settings, now),
        };
        match verdict {
            Verdict::Off => board.switched_off(key),
            Verdict::Unknown => {}
            Verdict::Beyond(summary, mut evidence) => {
                level.within[index] = None;
                match board.firing.get(key).and_then(|alert| alert.evidence.as_ref()) {
                    Some(told) => evidence.since = board.clock.steady(told.since),
                    None if key.rule == Rule::Expiring => level.expired = 0,
                    None => {}
                }
                if key.rule != Rule::Depth {
                    // Ages move on by themselves. Restating them ever more seldom keeps idle time cheap.
                    board.wake(key, now + RESTATE.max(Span::from_millis((now - level.reported).millis() / 50)));
                }
                let mut alert = key.draft(key.rule, settings, summary);
                alert.evidence = Some(evidence);
                board.raise(key, alert);
            }
            Verdict::Within { summary, clearly, until } => {
                if board.is_firing(key) {
                    let since = *level.within[index].get_or_insert(now);
                    if !clearly && world.watch.sighted(since, now) < LINGER {
                        return board.wake(key, now + REFRESH);
                    }
                    board.resolve(key, summary);
                }
                if let Some(until) = until {
                    board.wake(key, until);
                }
            }
        }
    }
}

impl Level {
    fn depth(&self, settings: Settings<'_>, now: Time) -> Verdict {
        let Some(limit) = settings.depth() else { return Verdict::Off };
        let Some(depth) = self.contents.depth else { return Verdict::Unknown };
        let depth = depth as f64;
        let limit = limit as f64;
        let holds =
            |side| format!("Holds {}, {side} the limit of {}.", words::dead_letters(depth), words::number(limit));
        if depth > limit {
            Verdict::Beyond(holds("over"), Evidence::of_limit(depth, limit, now))
        } else {
            Verdict::Within { summary: holds("within"), clearly: depth <= CLEARLY_WITHIN * limit, until: None }
        }
    }

    fn oldest_age(&self, settings: Settings<'_>, now: Time) -> Verdict {
        let Some(limit) = settings.oldest_age() else { return Verdict::Off };
        let oldest = match self.contents {
            Contents { depth: Some(0), .. } => {
                return Verdict::Within { summary: "The queue is empty.".into(), clearly: true, until: None };
            }
            Contents { oldest_at: None, .. } => return Verdict::Unknown,
            Contents { oldest_at: Some(oldest), .. } => oldest,
        };
        let age = now - oldest;
        let waited = |side| {
            format!(
                "The oldest dead letter has waited {}, {side} the limit of {}.",
                words::length(age),
                limit.rounded()
            )
        };
        if age >= limit {
            Verdict::Beyond(waited("past"), Evidence::of_limit(age.seconds(), limit.seconds(), oldest + limit))
        } else {
            let clearly = age.seconds() <= CLEARLY_WITHIN * limit.seconds();
            Verdict::Within { summary: waited("within"), clearly, until: Some(oldest + limit) }
        }
    }

    fn expiring(&self, settings: Settings<'_>, now: Time) -> Verdict {
        let Some(notice) = settings.expiring() else { return Verdict::Off };
        let lost = match self.expired {
            0 => String::new(),
            count => format!(" It has deleted {} since this fired.", words::dead_letters(count as f64)),
        };
        match self.contents.expires_at.filter(|_| self.contents.depth != Some(0)) {
            None if self.contents.depth.is_none() => Verdict::Unknown,
            Some(expiry) if expiry - now <= notice => {
                let when = if expiry > now { format!("in {}", words::length(expiry - now)) } else { "now".into() };
                let summary = format!("Retention or a TTL starts deleting unresolved dead letters {when}.");
                Verdict::Beyond(summary, Evidence::of_limit((expiry - now).seconds(), notice.seconds(), now))
            }
            expiry => Verdict::Within {
                summary: format!("Retention is no longer about to delete anything.{lost}"),
                clearly: expiry.is_none_or(|expiry| CLEARLY_WITHIN * (expiry - now).seconds() >= notice.seconds()),
                until: expiry.map(|expiry| expiry - notice),
            },
        }
    }
}
