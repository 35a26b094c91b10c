//! One policy's answer to one alert: cut at once, keep a trickle as a probe, and recover in steps.

use serde::{Deserialize, Serialize};

use super::config::Policy;
use super::gauge::{Gauge, Verdict};
use super::shift;
use crate::detect::Share;
use crate::model::{Name, Span, Time};

/// A trickle aims at one dead letter a second, within these shares.
const LEAST_TRICKLE: f64 = 0.01;
const MOST_TRICKLE: f64 = 0.5;
/// Dead letters a second beyond which the trickle is cut further, and below which it is doubled.
const TOO_FAST: f64 = 3.0;
const TOO_SLOW: f64 = 0.25;
const FAST_WINDOW: Span = Span::from_secs(3);
const SLOW_WINDOW: Span = Span::from_secs(30);
/// Producers that ignore the throttle must not get those who obey it cut below this many jobs a second.
const LEAST_RATE: f64 = 0.2;
/// Recovery goes 10%, 40%, 100%.
const FIRST_STEP: f64 = 0.1;
const STEP_FACTOR: f64 = 4.0;
const STEP_TIME: Span = Span::from_secs(2);
/// A step that has failed before waits this long, and twice as long after each further relapse.
const RETRY_TIME: Span = Span::from_secs(15);
const LONGEST_RETRY_TIME: Span = Span::from_mins(10);
/// Trouble that returns later than this after a release is new trouble.
const RELAPSE_TIME: Span = Span::from_mins(5);
/// With no deploy to blame, a burst of deaths must last this long to show that it is more than one customer's batch.
const BURST_TIME: Span = Span::from_secs(2);
const PROBE_AFTER: Span = Span::from_mins(1);
const FAILED_PROBE_DEATHS: u64 = 3;
const NEARLY_ALL: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Phase {
    /// It has not engaged during this alert.
    Armed,
    Cut,
    /// A pause lets a trickle through.
    Probing,
    Climbing,
    Released,
    /// dlqd could not see for longer than a lease, so only new deaths engage it again.
    Lapsed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    /// `None` is the default.
    pub policy: Option<Name>,
    pub version: Option<Name>,
    pub admit: f64,
    /// Why `admit` is what it is.
    pub note: String,
    phase: Phase,
    changed: Time,
    /// Only later jobs say anything about the present `admit`.
    evidence_from: Time,
    trickle: f64,
    /// The most dead letters a second, and the highest failure share, that were seen.
    peak_rate: f64,
    peak_share: f64,
    /// Dead letters since `counted_from`.
    deaths: u64,
    counted_from: Time,
    relapses: u32,
    /// The `admit` at which it last relapsed.
    failed_at: f64,
    deployed: bool,
}

/// What is known of the alert.
pub struct Situation<'a> {
    pub now: Time,
    pub firing: bool,
    pub regression: bool,
    /// Dead letters a second when it fired.
    pub rate: f64,
    pub gauge: Gauge<'a>,
}

enum Reading {
    Bad(Option<Share>),
    Good(Option<Share>),
    Unclear,
}

impl Hold {
    pub fn new(policy: Option<Name>, version: Option<Name>, onset: Time, now: Time) -> Self {
        Self {
            policy,
            version,
            admit: 1.0,
            note: String::new(),
            phase: Phase::Armed,
            changed: now,
            evidence_from: onset,
            trickle: MOST_TRICKLE,
            peak_rate: 0.0,
            peak_share: 0.0,
            deaths: 0,
            counted_from: now,
            relapses: 0,
            failed_at: 1.0,
            deployed: false,
        }
    }

    /// The alert has fired again. Relapses are remembered, so that trouble which comes with the load does not flap.
    pub fn rearm(&mut self, onset: Time) {
        if self.admit == 1.0 {
            self.phase = Phase::Armed;
            self.evidence_from = self.evidence_from.max(onset);
        }
    }

    pub fn is_recovering(&self) -> bool {
        self.phase == Phase::Climbing
    }

    pub fn on_death(&mut self, version: Option<&Name>, count: u32) {
        if self.version.is_none() || self.version.as_ref() == version {
            self.deaths += u64::from(count);
        }
    }

    /// A deploy may be the fix, so it is tried without delay.
    pub fn on_deploy(&mut self) {
        self.deployed = true;
        self.relapses = 0;
    }

    pub fn on_clock_jump(&mut self, by_millis: i64) {
        for time in [&mut self.changed, &mut self.evidence_from, &mut self.counted_from] {
            shift(time, by_millis);
        }
    }

    pub fn lapse(&mut self, now: Time) {
        if self.admit < 1.0 {
            self.note = "the lease ran out while dlqd could not see the queue".into();
        }
        self.phase = Phase::Lapsed;
        self.admit = 1.0;
        self.changed = now;
        self.evidence_from = now;
        self.deaths = 0;
    }

    pub fn step(&mut self, policy: &Policy, at: &Situation<'_>) {
        let reading = self.read(policy, at);
        if let Reading::Bad(Some(share)) = &reading {
            self.peak_share = self.peak_share.max(share.failing().unwrap_or_default());
        }
        match (self.phase, reading) {
            (Phase::Cut | Phase::Probing | Phase::Climbing, Reading::Good(share)) => {
                self.climb(&share.map_or_else(|| "the alert has resolved".into(), failing), at);
            }
            (Phase::Cut | Phase::Probing, _) => self.keep(policy, at),
            (_, Reading::Bad(share)) => self.cut(policy, share, at),
            // The traffic has gone, and the evidence with it.
            (Phase::Climbing, _) if at.now - self.changed >= SLOW_WINDOW && self.death_rate(at.now) < TOO_SLOW => {
                self.climb("hardly any jobs die", at);
            }
            _ => {}
        }
    }

    fn read(&self, policy: &Policy, at: &Situation<'_>) -> Reading {
        if !at.firing {
            return Reading::Good(None);
        }
        let Some(threshold) = policy.failure_share else {
            return if self.phase == Phase::Lapsed && self.deaths == 0 { Reading::Unclear } else { Reading::Bad(None) };
        };
        let may_be_burst = self.phase == Phase::Armed
            && !at.regression
            && !at.gauge.releasing
            && at.now - self.evidence_from < BURST_TIME;
        match at.gauge.verdict(self.evidence_from, threshold, self.peak_share >= NEARLY_ALL) {
            Some(Verdict::Failing(share)) if !may_be_burst => Reading::Bad(Some(share)),
            // Throughput has no version, so the other versions' successes would pass for this one's.
            Some(Verdict::Healthy(share)) if self.version.is_none() => Reading::Good(Some(share)),
            _ if self.phase == Phase::Armed => (at.gauge.overall(self.evidence_from - BURST_TIME, threshold))
                .map_or(Reading::Unclear, |share| Reading::Bad(Some(share))),
            _ => Reading::Unclear,
        }
    }

    fn cut(&mut self, policy: &Policy, share: Option<Share>, at: &Situation<'_>) {
        let was_recovering = self.phase != Phase::Lapsed && !self.note.is_empty() && !self.deployed;
        let relapsed = was_recovering && (self.admit < 1.0 || at.now - self.changed < RELAPSE_TIME);
        self.relapses = if relapsed { self.relapses + 1 } else { 0 };
        self.failed_at = self.admit;
        let measured = share.map_or(0.0, |share| share.deaths / (share.until - share.from).seconds().max(0.1));
        self.peak_rate = self.peak_rate.max(at.rate).max(measured);
        self.trickle = trickle(1.0 / self.peak_rate);
        let note = share.map_or_else(|| "its dead letters are far above the usual".into(), failing);
        self.enter(Phase::Cut, policy.admit.unwrap_or(self.trickle), note, at);
    }

    fn climb(&mut self, why: &str, at: &Situation<'_>) {
        let next = (self.admit * STEP_FACTOR).clamp(FIRST_STEP, 1.0);
        let wait = match self.relapses {
            1.. if next >= self.failed_at => {
                Span::from_millis(RETRY_TIME.millis() << (self.relapses - 1).min(16)).min(LONGEST_RETRY_TIME)
            }
            _ => STEP_TIME,
        };
        if at.now - self.changed >= wait {
            let (phase, state) =
                if next < 1.0 { (Phase::Climbing, "recovering") } else { (Phase::Released, "recovered") };
            self.enter(phase, next, format!("{state}: {why}"), at);
        }
    }

    /// While the trouble lasts.
    fn keep(&mut self, policy: &Policy, at: &Situation<'_>) {
        let pauses = policy.admit == Some(0.0) && !policy.sheds();
        let is_due = self.deployed || at.now - self.changed >= policy.probe_after.unwrap_or(PROBE_AFTER);
        match (self.phase, policy.admit) {
            (Phase::Probing, _) if pauses && self.deaths >= FAILED_PROBE_DEATHS => {
                self.enter(Phase::Cut, 0.0, "the probe failed".into(), at);
            }
            (Phase::Probing, _) if pauses => self.regulate(at),
            (_, None) => self.regulate(at),
            // The config has changed.
            (_, Some(admit)) if admit != self.admit => self.enter(Phase::Cut, admit, self.note.clone(), at),
            _ if pauses && is_due => self.enter(Phase::Probing, self.trickle, "probing with a trickle".into(), at),
            _ => {}
        }
    }

    /// Keeps the trickle small, yet large enough to show a recovery when traffic changes.
    fn regulate(&mut self, at: &Situation<'_>) {
        let counted = at.now - self.counted_from;
        let rate = self.death_rate(at.now);
        if counted >= FAST_WINDOW && rate > TOO_FAST {
            self.peak_rate = self.peak_rate.max(rate);
            self.trickle = self.trickle.min(trickle((self.trickle / rate).max(LEAST_RATE / self.peak_rate)));
        } else if counted < SLOW_WINDOW {
            self.admit = self.trickle;
            return;
        } else if rate < TOO_SLOW {
            self.trickle = trickle(2.0 * self.trickle);
        }
        self.admit = self.trickle;
        self.deaths = 0;
        self.counted_from = at.now;
    }

    fn death_rate(&self, now: Time) -> f64 {
        self.deaths as f64 / (now - self.counted_from).seconds().max(1.0)
    }

    fn enter(&mut self, phase: Phase, admit: f64, note: String, at: &Situation<'_>) {
        self.phase = phase;
        self.admit = admit;
        self.note = note;
        self.changed = at.now;
        self.evidence_from = at.gauge.latest().unwrap_or(at.now);
        self.deaths = 0;
        self.counted_from = at.now;
        self.deployed = false;
    }
}

/// In whole percent, which people can read.
fn trickle(share: f64) -> f64 {
    (share.clamp(LEAST_TRICKLE, MOST_TRICKLE) * 100.0).round() / 100.0
}

fn failing(share: Share) -> String {
    format!("{:.0} of the last {:.0} jobs failed", share.deaths.min(share.jobs), share.jobs)
}
