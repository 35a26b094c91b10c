//! The `replay_drop` rule: a test of proportions between the latest replays and those before.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::board::{Board, Key};
use super::stats::proportion_fell;
use super::{World, words};
use crate::model::{Alert, Evidence, Rule, Span, Time};

const MAX_SERIES: usize = 4096;
/// How many of the latest outcomes are set against the rest.
const WINDOWS: [u32; 8] = [10, 15, 20, 30, 40, 50, 75, 120];
const MARK_EVERY: u64 = 5;
const MIN_EARLIER: f64 = 10.0;
/// Older outcomes fade once there are this many, so that the usual rate can change.
const MEMORY: f64 = 1000.0;
const MIN_FALL: f64 = 0.25;
const SURPRISE: f64 = 9.5;
const RECOVERY_WINDOW: u32 = 30;
const IDLE: Span = Span::from_hours(1);

#[derive(Default, Serialize, Deserialize)]
pub struct Replays(BTreeMap<Key, Outcomes>);

#[derive(Default, Serialize, Deserialize)]
struct Outcomes {
    /// A bit for each of the latest outcomes, set for a success. The newest is the lowest.
    latest: u128,
    held: u32,
    /// Successes and trials that have left `latest`.
    older: (f64, f64),
    count: u64,
    /// When every `MARK_EVERY`th outcome came, newest last.
    marks: Vec<Time>,
    last: Time,
    fall: Option<Fall>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Fall {
    usual: f64,
    since: Time,
}

impl Replays {
    /// A job type is judged alone and as part of its queue, since pushed outcomes often name no job type.
    pub fn ended(&mut self, key: Key, succeeded: bool, world: World<'_>, board: &mut Board) {
        let whole_queue = Key { job_type: None, ..key.clone() };
        if key.job_type.is_some() {
            self.record(&key, succeeded, board.is_firing(&whole_queue), world, board);
        }
        let next = board.firing.range(&whole_queue..).find(|(other, _)| other.job_type.is_some());
        let told = next.is_some_and(|(other, _)| Key { job_type: None, ..other.clone() } == whole_queue);
        self.record(&whole_queue, succeeded, told, world, board);
    }

    pub fn adopt(&mut self, key: &Key, alert: &Alert, board: &Board) {
        let outcomes = self.0.entry(key.clone()).or_insert_with(|| Outcomes { last: board.now, ..Outcomes::default() });
        let told = alert.evidence.as_ref().map(|told| (told.expected, board.clock.steady(told.since)));
        let (usual, since) = told.unwrap_or((1.0, board.now));
        outcomes.fall.get_or_insert(Fall { usual, since });
    }

    pub fn forget(&mut self, gone: impl Fn(&Key) -> bool) {
        self.0.retain(|key, _| !gone(key));
    }

    pub fn review(&mut self, key: &Key, world: World<'_>, board: &mut Board) {
        let Some(outcomes) = self.0.get_mut(key).filter(|outcomes| outcomes.fall.is_some()) else { return };
        if !key.settings(world.config, None).is_on(Rule::ReplayDrop) {
            board.switched_off(key);
        }
        let idle = world.watch.sighted(outcomes.last, board.now);
        if idle >= IDLE {
            board.resolve(key, format!("No replay for {}, so whether they succeed again is unknown.", IDLE.rounded()));
            outcomes.end_fall();
        } else if !world.watch.is_blind() {
            board.wake(key, board.now + Span::from_millis(IDLE.millis() - idle.millis()));
        }
    }

    fn record(&mut self, key: &Key, succeeded: bool, told_otherwise: bool, world: World<'_>, board: &mut Board) {
        if self.0.len() >= MAX_SERIES && !self.0.contains_key(key) {
            self.make_room();
        }
        let outcomes = self.0.entry(key.clone()).or_default();
        let settings = key.settings(world.config, None);
        outcomes.push(succeeded, board.now);
        if let Some(Fall { usual, .. }) = outcomes.fall {
            let (successes, trials) = outcomes.newest(RECOVERY_WINDOW);
            if outcomes.held >= RECOVERY_WINDOW && successes / trials >= usual - MIN_FALL / 2.5 {
                board.resolve(key, format!("Replays succeed again: {successes} of the last {trials}."));
                outcomes.end_fall();
            }
            return;
        }
        let Some((window, usual)) = outcomes.find_fall(SURPRISE * settings.caution()) else { return };
        let (successes, trials) = outcomes.newest(window);
        let mark = outcomes.marks.len().saturating_sub(window as usize / MARK_EVERY as usize);
        let since = outcomes.marks.get(mark).copied().unwrap_or(board.now);
        outcomes.begin_fall(window, Fall { usual, since });
        board.wake(key, board.now + IDLE);
        if told_otherwise || !settings.is_on(Rule::ReplayDrop) {
            return;
        }
        let rate = successes / trials;
        let took = board.now - since;
        let summary = format!(
            "Only {successes} of the last {trials} replays succeeded ({}), over {}. Before that, {} did.",
            words::percent(rate),
            words::length(took),
            words::percent(usual),
        );
        let mut alert = key.draft(Rule::ReplayDrop, settings, summary);
        alert.evidence =
            Some(Evidence { window_seconds: Some(took.seconds()), ..Evidence::of_limit(rate, usual, since) });
        board.raise(key, alert);
    }

    /// Forgets the half that has seen the fewest replays, but never one whose rate has fallen.
    fn make_room(&mut self) {
        let mut ranks: Vec<_> = self.0.values().map(|outcomes| (outcomes.count, outcomes.last)).collect();
        let middle = *ranks.select_nth_unstable(MAX_SERIES / 2).1;
        self.0.retain(|_, outcomes| outcomes.fall.is_some() || (outcomes.count, outcomes.last) > middle);
    }
}

impl Outcomes {
    fn push(&mut self, succeeded: bool, now: Time) {
        if self.held < u128::BITS {
            self.held += 1;
        } else if self.fall.is_none() {
            let fade = (MEMORY / self.older.1.max(1.0)).min(1.0);
            self.older = (self.older.0 * fade + (self.latest >> 127) as f64, self.older.1 * fade + 1.0);
        }
        self.latest = self.latest << 1 | u128::from(succeeded);
        if self.count.is_multiple_of(MARK_EVERY) {
            self.marks.drain(..self.marks.len().saturating_sub((u128::BITS as u64 / MARK_EVERY) as usize));
            self.marks.push(now);
        }
        self.count += 1;
        self.last = now;
    }

    fn newest(&self, window: u32) -> (f64, f64) {
        let window = window.min(self.held);
        (self.latest.unbounded_shl(u128::BITS - window).count_ones().into(), window.into())
    }

    fn before(&self, window: u32) -> (f64, f64) {
        let all = self.newest(self.held);
        let newest = self.newest(window);
        (self.older.0 + all.0 - newest.0, self.older.1 + all.1 - newest.1)
    }

    /// The window with the clearest fall, and the success rate before it.
    fn find_fall(&self, needed: f64) -> Option<(u32, f64)> {
        let falls = WINDOWS.into_iter().filter(|&window| window <= self.held).filter_map(|window| {
            let before = self.before(window);
            let newest = self.newest(window);
            let usual = before.0 / before.1;
            (before.1 >= MIN_EARLIER && usual - newest.0 / newest.1 >= MIN_FALL)
                .then(|| (proportion_fell(before, newest), window, usual))
        });
        let (surprise, window, usual) = falls.max_by(|a, b| a.0.total_cmp(&b.0))?;
        (surprise >= needed).then_some((window, usual))
    }

    /// The outcomes of a fall are kept out of the usual rate.
    fn begin_fall(&mut self, window: u32, fall: Fall) {
        self.older = self.before(window);
        self.held = window;
        self.fall = Some(fall);
    }

    fn end_fall(&mut self) {
        self.held = 0;
        self.fall = None;
    }
}
