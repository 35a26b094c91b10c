//! The state machine of one policy on one alert. It decides `admit`, the share of jobs to let through.
//!
//! When the job type fails, `admit` is cut at once. A trickle of jobs goes on, to show when the fault is fixed. Then
//! `admit` rises in steps. If a step fails, that is a relapse: `admit` is cut again, and the next try waits longer.

use serde::{Deserialize, Serialize};

use super::config::ThrottlePolicy;
use super::health::{HealthCheck, JobHealth};
use super::shift;
use crate::detect::Share;
use crate::model::{Name, Span, Time};

/// A trickle aims at one dead letter a second, within these two shares. A smaller share would show a fix too late.
const SMALLEST_TRICKLE: f64 = 0.01;
const LARGEST_TRICKLE: f64 = 0.5;
/// Above this many dead letters a second, measured over `FAST_WINDOW`, the trickle is cut further.
const TOO_FAST: f64 = 3.0;
const FAST_WINDOW: Span = Span::from_secs(3);
/// Below this many dead letters a second, measured over `SLOW_WINDOW`, the trickle is doubled.
const TOO_SLOW: f64 = 0.25;
const SLOW_WINDOW: Span = Span::from_secs(30);
/// The jobs a second that the trickle always allows, even if producers that ignore it keep the dead letters coming.
const SLOWEST_RATE: f64 = 0.2;
/// Recovery goes 10%, 40%, 100%. More steps would lose fewer jobs to a relapse, but take longer.
const FIRST_STEP: f64 = 0.1;
const STEP_FACTOR: f64 = 4.0;
/// The shortest time of a step. It lets producers hear of the step, and report on it.
const STEP_TIME: Span = Span::from_secs(2);
/// A step that has failed waits this long before the next try, and twice as long after each further relapse.
const RETRY_TIME: Span = Span::from_secs(15);
const LONGEST_RETRY_TIME: Span = Span::from_mins(10);
/// Failures that return within this time after a release are a relapse. Later ones are a new problem.
const RELAPSE_TIME: Span = Span::from_mins(5);
/// With no deploy to blame, deaths must go on for this long. A shorter burst may be one customer's batch.
const BURST_TIME: Span = Span::from_secs(2);
/// The default length of a pause before a trickle tests for a fix.
const PROBE_AFTER: Span = Span::from_mins(1);
/// The deaths that end such a test. One or two may be everyday failures.
const FAILED_PROBE_DEATHS: u64 = 3;
/// From this failure share, it is assumed that every job failed.
const NEARLY_ALL: f64 = 0.9;

/// Where a policy is on its way from cut to release. The ledger stores the variants' names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Phase {
    /// It has not throttled during this alert.
    Armed,
    /// It throttles to the policy's share, or to a trickle.
    Cut,
    /// It is a pause that lets a trickle through, to test for a fix.
    Probing,
    /// It is raising `admit` in steps.
    #[serde(rename = "Climbing")]
    Recovering,
    Released,
    /// dlqd could not see the source for longer than a lease. Only new deaths make it throttle again.
    Lapsed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyState {
    /// The policy's name. `None` is the default policy.
    pub policy: Option<Name>,
    /// The version that it throttles. `None` means all.
    pub version: Option<Name>,
    pub admit: f64,
    /// Why `admit` is what it is. It is empty until the policy first throttles.
    #[serde(rename = "note")]
    pub reason: String,
    phase: Phase,
    #[serde(rename = "changed")]
    phase_began: Time,
    /// Only jobs after this time say anything about the present `admit`.
    evidence_from: Time,
    /// The share that gives about one dead letter a second.
    trickle: f64,
    /// The most dead letters a second that were seen.
    peak_rate: f64,
    /// The highest failure share that was seen.
    peak_share: f64,
    /// The dead letters since `counted_from`.
    deaths: u64,
    counted_from: Time,
    /// The number of relapses in a row.
    relapses: u32,
    /// The `admit` at which it last relapsed.
    #[serde(rename = "failed_at")]
    relapse_admit: f64,
    /// Whether there was a deploy in this phase.
    deployed: bool,
}

/// What is known of the alert at one step.
pub struct AlertFacts<'a> {
    pub now: Time,
    pub is_firing: bool,
    /// Whether a deploy or a version is blamed.
    pub is_regression: bool,
    /// The dead letters a second when it fired.
    pub rate: f64,
    pub health: HealthCheck<'a>,
}

/// Whether the policy's condition holds. A share is given when the assessment rests on one.
enum Assessment {
    Failing(Option<Share>),
    Healthy(Option<Share>),
    Unclear,
}

impl PolicyState {
    /// `onset` is when the alert's failures began.
    pub fn new(policy: Option<Name>, version: Option<Name>, onset: Time, now: Time) -> Self {
        Self {
            policy,
            version,
            admit: 1.0,
            reason: String::new(),
            phase: Phase::Armed,
            phase_began: now,
            evidence_from: onset,
            trickle: LARGEST_TRICKLE,
            peak_rate: 0.0,
            peak_share: 0.0,
            deaths: 0,
            counted_from: now,
            relapses: 0,
            relapse_admit: 1.0,
            deployed: false,
        }
    }

    /// Prepares for an alert that has fired again. Relapses are kept, so that a fault that load causes does not flap.
    pub fn rearm(&mut self, onset: Time) {
        if !self.is_throttling() {
            self.phase = Phase::Armed;
            self.evidence_from = self.evidence_from.max(onset);
        }
    }

    pub fn is_throttling(&self) -> bool {
        self.admit < 1.0
    }

    pub fn has_throttled(&self) -> bool {
        !self.reason.is_empty()
    }

    pub fn is_recovering(&self) -> bool {
        self.phase == Phase::Recovering
    }

    pub fn on_death(&mut self, version: Option<&Name>, count: u32) {
        if self.version.is_none() || self.version.as_ref() == version {
            self.deaths += u64::from(count);
        }
    }

    /// A deploy may be the fix, so the next step is tried without the wait that relapses add.
    pub fn on_deploy(&mut self) {
        self.deployed = true;
        self.relapses = 0;
    }

    pub fn on_clock_jump(&mut self, by_millis: i64) {
        for time in [&mut self.phase_began, &mut self.evidence_from, &mut self.counted_from] {
            shift(time, by_millis);
        }
    }

    /// Stops throttling, because dlqd has not seen the source for a whole lease.
    pub fn lapse(&mut self, now: Time) {
        if self.is_throttling() {
            self.reason = "the lease ran out while dlqd could not see the queue".into();
        }
        self.phase = Phase::Lapsed;
        self.admit = 1.0;
        self.phase_began = now;
        self.evidence_from = now;
        self.deaths = 0;
    }

    /// Assesses the job type, and changes `admit` if that is called for.
    pub fn step(&mut self, policy: &ThrottlePolicy, alert: &AlertFacts<'_>) {
        let assessment = self.assess(policy, alert);
        if let Assessment::Failing(Some(share)) = &assessment {
            self.peak_share = self.peak_share.max(share.failing().unwrap_or_default());
        }
        match (self.phase, assessment) {
            (Phase::Cut | Phase::Probing | Phase::Recovering, Assessment::Healthy(share)) => {
                self.step_up(&share.map_or_else(|| "the alert has resolved".into(), describe_share), alert);
            }
            (Phase::Cut | Phase::Probing, _) => self.keep_throttling(policy, alert),
            (_, Assessment::Failing(share)) => self.cut(policy, share, alert),
            // The traffic has stopped, so no evidence will come.
            (Phase::Recovering, _)
                if alert.now - self.phase_began >= SLOW_WINDOW && self.death_rate(alert.now) < TOO_SLOW =>
            {
                self.step_up("hardly any jobs die", alert);
            }
            _ => {}
        }
    }

    fn assess(&self, policy: &ThrottlePolicy, alert: &AlertFacts<'_>) -> Assessment {
        if !alert.is_firing {
            return Assessment::Healthy(None);
        }
        // A policy without a threshold applies for as long as the alert fires.
        let Some(threshold) = policy.failure_share else {
            let waits_for_new_deaths = self.phase == Phase::Lapsed && self.deaths == 0;
            return if waits_for_new_deaths { Assessment::Unclear } else { Assessment::Failing(None) };
        };
        let may_be_burst = self.phase == Phase::Armed
            && !alert.is_regression
            && !alert.health.is_releasing
            && alert.now - self.evidence_from < BURST_TIME;
        match alert.health.judge(self.evidence_from, threshold, self.peak_share >= NEARLY_ALL) {
            Some(JobHealth::Failing(share)) if !may_be_burst => Assessment::Failing(Some(share)),
            // Throughput has no version, so the other versions' successes would pass for this one's.
            Some(JobHealth::Healthy(share)) if self.version.is_none() => Assessment::Healthy(Some(share)),
            _ if self.phase == Phase::Armed => {
                // The time before the onset is included, so that a short burst is diluted by the healthy jobs in it.
                let share = alert.health.failing_since(self.evidence_from - BURST_TIME, threshold);
                if share.is_some() { Assessment::Failing(share) } else { Assessment::Unclear }
            }
            _ => Assessment::Unclear,
        }
    }

    /// Starts to throttle, for the first time or after a relapse.
    fn cut(&mut self, policy: &ThrottlePolicy, share: Option<Share>, alert: &AlertFacts<'_>) {
        let was_recovering = self.phase != Phase::Lapsed && self.has_throttled() && !self.deployed;
        let is_relapse = was_recovering && (self.is_throttling() || alert.now - self.phase_began < RELAPSE_TIME);
        self.relapses = if is_relapse { self.relapses + 1 } else { 0 };
        self.relapse_admit = self.admit;
        let measured_rate = share.map_or(0.0, |share| share.deaths / (share.until - share.from).seconds().max(0.1));
        self.peak_rate = self.peak_rate.max(alert.rate).max(measured_rate);
        self.trickle = to_trickle(1.0 / self.peak_rate);
        let reason = share.map_or_else(|| "its dead letters are far above the usual".into(), describe_share);
        self.enter(Phase::Cut, policy.admit.unwrap_or(self.trickle), reason, alert);
    }

    /// Takes the next step of the recovery, once the present step has lasted long enough.
    fn step_up(&mut self, evidence: &str, alert: &AlertFacts<'_>) {
        let next_admit = (self.admit * STEP_FACTOR).clamp(FIRST_STEP, 1.0);
        let wait = if self.relapses > 0 && next_admit >= self.relapse_admit {
            let doublings = (self.relapses - 1).min(16);
            Span::from_millis(RETRY_TIME.millis() << doublings).min(LONGEST_RETRY_TIME)
        } else {
            STEP_TIME
        };
        if alert.now - self.phase_began < wait {
            return;
        }
        if next_admit < 1.0 {
            self.enter(Phase::Recovering, next_admit, format!("recovering: {evidence}"), alert);
        } else {
            self.enter(Phase::Released, next_admit, format!("recovered: {evidence}"), alert);
        }
    }

    /// Runs while the job type still fails. It adjusts a trickle, and moves a pause in and out of its probes.
    fn keep_throttling(&mut self, policy: &ThrottlePolicy, alert: &AlertFacts<'_>) {
        if self.phase == Phase::Probing && policy.pauses() {
            if self.deaths >= FAILED_PROBE_DEATHS {
                self.enter(Phase::Cut, 0.0, "the probe failed".into(), alert);
            } else {
                self.adjust_trickle(alert.now);
            }
            return;
        }
        let is_probe_due = self.deployed || alert.now - self.phase_began >= policy.probe_after.unwrap_or(PROBE_AFTER);
        match policy.admit {
            None => self.adjust_trickle(alert.now),
            // A reload has changed the policy's share.
            Some(admit) if admit != self.admit => self.enter(Phase::Cut, admit, self.reason.clone(), alert),
            Some(_) if policy.pauses() && is_probe_due => {
                self.enter(Phase::Probing, self.trickle, "probing with a trickle".into(), alert);
            }
            Some(_) => {}
        }
    }

    /// Keeps the trickle near one dead letter a second when the traffic changes.
    fn adjust_trickle(&mut self, now: Time) {
        let counted_for = now - self.counted_from;
        let rate = self.death_rate(now);
        let is_too_fast = counted_for >= FAST_WINDOW && rate > TOO_FAST;
        if is_too_fast {
            self.peak_rate = self.peak_rate.max(rate);
            let smaller = (self.trickle / rate).max(SLOWEST_RATE / self.peak_rate);
            self.trickle = self.trickle.min(to_trickle(smaller));
        } else if counted_for >= SLOW_WINDOW && rate < TOO_SLOW {
            self.trickle = to_trickle(2.0 * self.trickle);
        }
        if is_too_fast || counted_for >= SLOW_WINDOW {
            self.deaths = 0;
            self.counted_from = now;
        }
        self.admit = self.trickle;
    }

    /// The dead letters a second since `counted_from`.
    fn death_rate(&self, now: Time) -> f64 {
        self.deaths as f64 / (now - self.counted_from).seconds().max(1.0)
    }

    /// Starts a phase, and starts to gather its evidence afresh.
    fn enter(&mut self, phase: Phase, admit: f64, reason: String, alert: &AlertFacts<'_>) {
        self.phase = phase;
        self.admit = admit;
        self.reason = reason;
        self.phase_began = alert.now;
        self.evidence_from = alert.health.latest_report().unwrap_or(alert.now);
        self.deaths = 0;
        self.counted_from = alert.now;
        self.deployed = false;
    }
}

/// Limits a share to the range of a trickle, and rounds it to a whole percent for people to read.
fn to_trickle(share: f64) -> f64 {
    (share.clamp(SMALLEST_TRICKLE, LARGEST_TRICKLE) * 100.0).round() / 100.0
}

fn describe_share(share: Share) -> String {
    format!("{:.0} of the last {:.0} jobs failed", share.deaths.min(share.jobs), share.jobs)
}
