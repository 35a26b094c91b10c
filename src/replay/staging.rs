//! A sample, a batch, then a ramp. Each stage is judged on its own outcomes before the next begins.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ReplayConfig;
use crate::model::{Outcome, Time};

const LARGEST_STAGE: u64 = 5000;
/// One call to the broker, and so the most that a crash can leave in doubt.
const LARGEST_CHUNK: f64 = 100.0;
/// A stage in progress is judged as if at least this many were sent, so that one early failure does not end it.
const FEWEST_JUDGED: u64 = 30;
/// Trouble that begins late in a large stage is caught within this many neighbouring items.
const NEIGHBOURS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StageKind {
    Sample,
    Batch,
    Ramp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Stage {
    pub kind: StageKind,
    /// The position in the plan of its first item.
    pub first: u64,
    pub size: u64,
    /// Replays a second.
    pub rate: f64,
    pub sent: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub unknown: u64,
}

/// What the current stage needs beyond its counts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Staging {
    /// The stage halted the run, so a resume begins another.
    pub is_judged: bool,
    /// In order.
    failed_positions: Vec<u64>,
    tokens: f64,
    refilled_at: Time,
}

pub(super) enum Verdict {
    GoOn,
    Passed,
    Halt(String),
}

impl Stage {
    /// The stage after `previous`, or a sample. `left` items remain, from position `first`.
    pub(super) fn after(previous: Option<&Self>, first: u64, left: u64, config: &ReplayConfig) -> Self {
        let (kind, size, rate) = match previous {
            None => (StageKind::Sample, config.sample, config.max_rate / 8.0),
            // Nothing of it was there to send, so it proved nothing.
            Some(Self { kind, size, rate, sent: 0, .. }) => (*kind, *size, *rate),
            Some(Self { kind: StageKind::Sample, rate, .. }) => (StageKind::Batch, config.sample * 5, *rate),
            Some(Self { size, rate, .. }) => (StageKind::Ramp, (size * 3).min(LARGEST_STAGE), rate * 2.0),
        };
        Self {
            kind,
            first,
            size: size.min(left),
            rate: rate.min(config.max_rate),
            sent: 0,
            succeeded: 0,
            failed: 0,
            unknown: 0,
        }
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            StageKind::Sample => "sample",
            StageKind::Batch => "batch",
            StageKind::Ramp => "ramp",
        }
    }

    pub(super) fn count(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Succeeded => self.succeeded += 1,
            Outcome::Failed => self.failed += 1,
            Outcome::Unknown => self.unknown += 1,
        }
    }

    pub(super) fn end(&self) -> u64 {
        self.first + self.size
    }
}

impl Staging {
    pub fn on_failure(&mut self, position: u64) {
        self.failed_positions.insert(self.failed_positions.partition_point(|earlier| *earlier < position), position);
    }

    /// `is_over` when every item of the stage has been dealt with and has its outcome.
    pub fn judge(&self, stage: &Stage, is_over: bool, config: &ReplayConfig) -> Verdict {
        // The small addend keeps 1 - 0.9 from falling just short of a tenth.
        let tolerated = |among: u64| ((1.0 - config.min_success) * among as f64 + 1e-9) as u64;
        let among = if is_over { stage.sent } else { stage.sent.max(stage.size.min(FEWEST_JUDGED)) };
        let name = stage.name();
        let Stage { sent, failed, unknown, .. } = stage;
        let crowd = 2 * tolerated(NEIGHBOURS) as usize + 1;
        if *failed > tolerated(among) {
            Verdict::Halt(format!("{failed} of the {sent} replays in the {name} failed"))
        } else if self.failed_positions.windows(crowd).any(|failures| failures[crowd - 1] - failures[0] < NEIGHBOURS) {
            Verdict::Halt(format!("{crowd} of {NEIGHBOURS} consecutive replays in the {name} failed"))
        } else if !is_over {
            Verdict::GoOn
        } else if failed + unknown > tolerated(among) {
            Verdict::Halt(format!("the outcome of {unknown} of the {sent} replays in the {name} is unknown"))
        } else {
            Verdict::Passed
        }
    }

    /// How many of `wanted` the rate allows now. The bucket holds a quarter of a second, so a pause earns no burst.
    pub fn take(&mut self, wanted: u64, rate: f64, now: Time) -> u64 {
        let capacity = (rate / 4.0).clamp(1.0, LARGEST_CHUNK);
        self.tokens = (self.tokens + (now - self.refilled_at).seconds() * rate).min(capacity);
        self.refilled_at = now;
        let taken = (self.tokens as u64).min(wanted);
        self.tokens -= taken as f64;
        taken
    }
}
