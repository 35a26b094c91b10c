//! The deaths of one job type, or of one cause within it, and the decision that they are trouble.

use serde::{Deserialize, Serialize};

use super::super::periods::Periods;
use super::baseline::{Baseline, PRIOR_BURSTINESS};
use super::gate::Gate;
use super::history::{History, RETENTION, SLOT, slot_of};
use super::incident::STALE;
use super::recent::Recent;
use super::scan::{LEAST_WATCHED_SECONDS, LONGEST_WINDOW, Scan, Window};
use super::schedule::Schedule;
use super::traffic::{self, Traffic};
use super::trouble::Trouble;
use super::{DEATHS, Scene};
use crate::model::{Death, Name, Span, Time};

/// The surprise that pages at normal sensitivity.
const SURPRISE: f64 = 9.5;
/// Trouble is likelier just after a deploy, so it takes less to believe in it.
const DEPLOY_DISCOUNT: f64 = 1.5;
const AFTER_DEPLOY: Span = Span::from_mins(15);
/// A rise in depth stands for the deaths since the last look, which is about this long ago.
const POLL: Span = Span::from_secs(15);
/// Blind spells shorter than this barely dent a slot.
const BRIEF: Span = Span::from_secs(30);
const RELEARN: Span = Span::from_hours(12);
/// For this long after watching begins, trouble may turn out to be a flow that was already running.
const OPENING: Span = Span::from_mins(15);
const CHANGED_SINCE_OPENING: f64 = 4.0;
const OPENING_BURST: u32 = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    pub history: History,
    pub recent: Recent,
    pub baseline: Option<Box<Baseline>>,
    pub trouble: Option<Box<Trouble>>,
    /// Nothing is known of the time before this, whatever is known of the queue.
    pub since: Time,
    /// The latest death, and when dlqd last heard of any.
    pub last: Time,
    pub last_heard: Time,
    last_backlog: Option<Time>,
    /// All past trouble, and the part of it that was no batch.
    pub troubles: Periods,
    pub incidents: Periods,
    /// Since when a verdict has waited for a throughput report.
    pub waiting: Option<Time>,
    gate: Gate,
    /// When a death last came far out of order, as in a catch-up over several partitions.
    disordered: Time,
    polled: bool,
    /// The version on most of the latest deaths, and its lead over the others.
    version: Option<Name>,
    version_lead: u8,
}

impl Series {
    pub fn since(since: Time) -> Self {
        Self { since, ..Self::default() }
    }

    /// Returns whether that took a new slot of history, and whether it is worth a new look.
    pub fn add(&mut self, death: &Death, at: Time, now: Time) -> (bool, bool) {
        let grew = now - at < RETENTION && self.history.add(at, death.count);
        let after = at - self.last;
        self.last = self.last.max(at);
        if death.backlog {
            self.last_backlog = self.last_backlog.max(Some(at));
            return (grew, false);
        }
        self.last_heard = now;
        self.polled = self.polled || death.count > 1;
        if self.last - at > STALE {
            self.disordered = now;
        }
        self.vote(&death.version);
        let before = self.recent.add(at, death.count);
        if let Some(trouble) = &mut self.trouble {
            trouble.deaths += f64::from(death.count);
            return (grew, false);
        }
        self.gate.pour([death.count.into(), f64::from(before == 0)], after);
        // Within a large clump, look again each time that it has grown by a sixteenth or so.
        let step = (before / 16).max(1).ilog2();
        (grew, self.gate.is_open(at) && (before == 0 || before.saturating_add(death.count) >> step != before >> step))
    }

    pub fn version(&self) -> Option<&Name> {
        self.version.as_ref().filter(|_| self.version_lead >= 2)
    }

    /// Whether its latest deaths are trouble, which it then keeps. A cause is given its job type as `whole`.
    pub fn examine(&mut self, whole: Option<&Series>, scene: &Scene<'_>) -> bool {
        let waiting = self.waiting.take();
        if self.recent.runs.len() < 3 && self.recent.runs.iter().map(|run| u64::from(run.deaths)).sum::<u64>() < 3 {
            return false;
        }
        self.relearn(whole, scene);
        let Some(baseline) = self.baseline.as_deref() else { return false };
        let caution = scene.settings.caution();
        let least = (SURPRISE - DEPLOY_DISCOUNT) * caution;
        let blind = &scene.world.watch.blind;
        let Some(scan) = Scan::new(&self.recent, baseline, blind, self.known_since(scene), self.delay()) else {
            return false;
        };
        if self.gate.is_stale(self.last) {
            scan.set_gate(&mut self.gate, least);
        }
        let windows = if self.gate.is_open(self.last) || waiting.is_some() { scan.windows(least) } else { Vec::new() };
        if windows.is_empty() {
            return false;
        }
        let min_deaths = scene.settings.min_deaths();
        let mut batch_from = None::<Time>;
        let mut wait = false;
        let found = windows.into_iter().filter(|window| window.seen[DEATHS] >= min_deaths).find_map(|mut window| {
            let deployed = scene.deploys(window.from - AFTER_DEPLOY, window.from + POLL).next().is_some();
            let needed = caution * if deployed { SURPRISE - DEPLOY_DISCOUNT } else { SURPRISE };
            if window.surprise < needed || (scene.now - self.disordered < LONGEST_WINDOW && self.has_passed(&window)) {
                return None;
            }
            let batch = self.schedule(baseline, whole, window.from).batch(window.from, window.until, window.rate);
            if batch.is_some_and(|size| Schedule::explains(size, &window, needed)) {
                batch_from = Some(batch_from.map_or(window.from, |from| from.max(window.from)));
                return None;
            }
            match traffic::judge(self, &mut window, needed, waiting, scene) {
                Traffic::Unexplained { usual_share } => return Some((window, batch, usual_share)),
                Traffic::Explained => {}
                Traffic::Unreported => wait = true,
            }
            None
        });
        let Some((window, batch, usual_share)) = found else {
            self.waiting = wait.then(|| waiting.unwrap_or(scene.now));
            if let Some(from) = batch_from {
                self.gate.explained(self.last);
                self.recent.runs.iter_mut().filter(|run| run.start >= from).for_each(|run| run.scheduled = true);
            }
            return false;
        };
        if self.was_already_flowing(baseline, scene) {
            self.since = scene.watched;
            self.baseline = None;
            return false;
        }
        let batch = batch.map_or(0.0, |size| size[DEATHS]);
        self.trouble = Some(Box::new(Trouble::new(self, &window, batch, usual_share)));
        true
    }

    /// The onset and size of a flood that came too soon after watching began to be told from a steady flow.
    pub fn opening_burst(&self, scene: &Scene<'_>) -> Option<(Time, f64)> {
        let is_opening = self.last >= scene.watched && (self.last - scene.since).seconds() < LEAST_WATCHED_SECONDS;
        let run =
            self.recent.runs.first().filter(|_| is_opening && self.trouble.is_none() && self.last_backlog.is_none())?;
        (run.deaths >= OPENING_BURST).then_some((run.start, run.deaths.into()))
    }

    /// Trouble is kept out of the baseline, and its deaths are not judged again.
    pub fn end_trouble(&mut self, ended: Time, incident: bool) {
        let Some(trouble) = self.trouble.take() else { return };
        let ended = ended.max(trouble.onset);
        self.troubles.push(trouble.onset, ended);
        if incident {
            self.incidents.push(trouble.onset, ended);
        }
        self.recent.runs.retain(|run| run.start > ended);
        self.recent.from = ended;
        self.gate = Gate::default();
    }

    /// Since when `recent` holds every death.
    pub fn known_since(&self, scene: &Scene<'_>) -> Time {
        scene.since.max(self.since).max(self.last_backlog.unwrap_or_default().min(scene.watched))
    }

    pub fn relearn(&mut self, whole: Option<&Series>, scene: &Scene<'_>) {
        let (from, until) = self.learnable(scene.since, scene.watched, scene.now);
        let is_fresh = |known: &Baseline| {
            let age = Span::from_millis((known.until - known.from).millis() / 4).clamp(SLOT, RELEARN);
            known.from <= from && from - known.from < RELEARN && until - known.until < age
        };
        if !self.baseline.as_deref().is_some_and(is_fresh) {
            self.baseline = Some(Box::new(self.learn((from, until), whole, &scene.world.watch.blind)));
        }
    }

    /// The past that is known and is too old to lie in a window.
    pub fn learnable(&self, known_since: Time, watched: Time, now: Time) -> (Time, Time) {
        let from = known_since.max(self.since).max(self.history.trimmed).max(now - RETENTION);
        (from, (self.last.max(self.last_heard - LONGEST_WINDOW).min(now) - LONGEST_WINDOW).max(watched).max(from))
    }

    pub fn learn(&self, stretch: (Time, Time), whole: Option<&Series>, blind: &Periods) -> Baseline {
        let blind = blind.touching(stretch.0, stretch.1).filter(|(start, end)| *end - *start >= BRIEF);
        let present = self.trouble.as_ref().map(|trouble| (trouble.onset, stretch.1));
        let left_out = blind.chain(self.troubles.touching(stretch.0, stretch.1)).chain(present);
        // A cause is taken to clump as its job type does, short of hiding a flood.
        let clumping = whole.and_then(|whole| whole.baseline.as_ref()).map_or(0.0, |baseline| baseline.clumping);
        Baseline::learn(&self.history, stretch, left_out, clumping.clamp(PRIOR_BURSTINESS, 5.0))
    }

    /// A cause whose own past is unknown, as after a regrouping, may be any part of its job type's batches.
    pub fn schedule<'a>(&'a self, baseline: &'a Baseline, whole: Option<&'a Series>, at: Time) -> Schedule<'a> {
        let whole = whole.filter(|whole| self.since > whole.since && at - self.since < Span::from_days(8));
        match whole.and_then(|whole| Some((whole, whole.baseline.as_deref()?))) {
            Some((whole, baseline)) => Schedule { history: &whole.history, baseline, incidents: &whole.incidents },
            None => Schedule { history: &self.history, baseline, incidents: &self.incidents },
        }
    }

    pub fn delay(&self) -> Span {
        if self.polled { POLL } else { Span::ZERO }
    }

    /// Whether the last third of a window holds next to none of its excess.
    fn has_passed(&self, window: &Window) -> bool {
        let third = Span::from_millis((window.until - window.from).millis() / 3);
        let tail = self.recent.between(window.until - third, window.until)[DEATHS];
        let usual = window.forecast.mean[DEATHS];
        tail - usual / 3.0 < (window.seen[DEATHS] - usual) / 6.0
    }

    /// Whether the backlog ends in this same flow, and nothing has changed since.
    fn was_already_flowing(&self, baseline: &Baseline, scene: &Scene<'_>) -> bool {
        let Some(last) = self.last_backlog else { return false };
        if scene.watched - last > SLOT || self.last - scene.watched > OPENING || self.since >= scene.watched {
            return false;
        }
        let live = self.recent.between(Time::EPOCH, last + SLOT)[DEATHS];
        let closing = self.history.sum(slot_of(last - SLOT), slot_of(last + SLOT) + 1)[DEATHS] - live;
        let usual = if baseline.watched > 0.0 { baseline.rate(DEATHS) * 2.0 * SLOT.seconds() } else { 0.0 };
        let blank = self.learn((last, last), None, &Periods::default());
        let scan = Scan::new(&self.recent, &blank, &scene.world.watch.blind, last, self.delay());
        closing > 2.0 * usual && scan.is_none_or(|scan| scan.windows(CHANGED_SINCE_OPENING).is_empty())
    }

    fn vote(&mut self, version: &Option<Name>) {
        if self.version == *version {
            self.version_lead = (self.version_lead + 1).min(4);
        } else if self.version_lead > 1 {
            self.version_lead = (self.version_lead - 1).min(1);
        } else {
            self.version = version.clone();
            self.version_lead = 1;
        }
    }
}
