//! The stages of a replay: a sample, a batch, and then a ramp of ever larger and faster stages.
//!
//! Each stage is judged on its own outcomes before the next one begins.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ReplayConfig;
use crate::model::{Outcome, Time};

/// The most items in a stage. Larger stages wait less often for outcomes, but keep more items in flight.
const LARGEST_STAGE: u64 = 5000;
/// The most items in one call to the broker. More would save round trips, but leave more in doubt after a crash.
const LARGEST_CHUNK: f64 = 100.0;
/// The fewest items that a stage in progress is judged on. With fewer, one early failure would halt a good run.
const FEWEST_JUDGED: u64 = 30;
/// The length of the window in which failures late in a large stage are caught. A shorter one would react to chance.
const WINDOW: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StageKind {
    Sample,
    Batch,
    Ramp,
}

/// A run of neighbouring items in the plan that are sent at one rate and judged together.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Stage {
    pub kind: StageKind,
    /// The position in the plan of its first item.
    pub first: u64,
    pub size: u64,
    /// The most replays a second.
    pub rate: f64,
    pub sent: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub unknown: u64,
}

/// The state that only the stage in progress needs: where its failures lie, and a token bucket for its rate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct CurrentStage {
    /// True once this stage has halted the run. A resume then begins another stage.
    #[serde(rename = "is_judged")]
    pub has_halted_run: bool,
    /// The positions of the items that failed, in order.
    failed_positions: Vec<u64>,
    tokens: f64,
    refilled_at: Time,
}

/// What the outcomes so far say about a stage.
pub(super) enum StageVerdict {
    Undecided,
    Passed,
    /// The run must halt, for this reason.
    Halt(String),
}

impl Stage {
    /// The stage that follows `previous`, or a sample. It starts at `first`, where `remaining` items are left.
    pub(super) fn after(previous: Option<&Self>, first: u64, remaining: u64, config: &ReplayConfig) -> Self {
        let (kind, size, rate) = match previous {
            None => (StageKind::Sample, config.sample, config.max_rate / 8.0),
            // The previous stage found nothing to send, so it proved nothing and is repeated.
            Some(Self { kind, size, rate, sent: 0, .. }) => (*kind, *size, *rate),
            Some(Self { kind: StageKind::Sample, rate, .. }) => (StageKind::Batch, config.sample * 5, *rate),
            Some(Self { size, rate, .. }) => (StageKind::Ramp, (size * 3).min(LARGEST_STAGE), rate * 2.0),
        };
        Self {
            kind,
            first,
            size: size.min(remaining),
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

    /// The position just after its last item.
    pub(super) fn end(&self) -> u64 {
        self.first + self.size
    }
}

impl CurrentStage {
    pub fn on_failure(&mut self, position: u64) {
        let index = self.failed_positions.partition_point(|earlier| *earlier < position);
        self.failed_positions.insert(index, position);
    }

    /// Judges the stage. `is_over` is true when all its items were dealt with and have their outcomes.
    pub fn judge(&self, stage: &Stage, is_over: bool, config: &ReplayConfig) -> StageVerdict {
        // The tiny extra keeps 1 - 0.9 from falling just short of a tenth in floating point.
        let tolerated = |among: u64| ((1.0 - config.min_success) * among as f64 + 1e-9) as u64;
        let judged = if is_over { stage.sent } else { stage.sent.max(stage.size.min(FEWEST_JUDGED)) };
        let name = stage.name();
        let Stage { sent, failed, unknown, .. } = stage;
        // A window may hold twice the tolerated share, because failures cluster by chance.
        let too_many = 2 * tolerated(WINDOW) as usize + 1;
        let fits_window = |failures: &[u64]| failures[too_many - 1] - failures[0] < WINDOW;
        if *failed > tolerated(judged) {
            StageVerdict::Halt(format!("{failed} of the {sent} replays in the {name} failed"))
        } else if self.failed_positions.windows(too_many).any(fits_window) {
            StageVerdict::Halt(format!("{too_many} of {WINDOW} consecutive replays in the {name} failed"))
        } else if !is_over {
            StageVerdict::Undecided
        } else if failed + unknown > tolerated(judged) {
            StageVerdict::Halt(format!("the outcome of {unknown} of the {sent} replays in the {name} is unknown"))
        } else {
            StageVerdict::Passed
        }
    }

    /// How many of `wanted` items the rate allows now.
    /// The bucket holds a quarter of a second's tokens, so that a pause earns no large burst.
    pub fn take(&mut self, wanted: u64, rate: f64, now: Time) -> u64 {
        let capacity = (rate / 4.0).clamp(1.0, LARGEST_CHUNK);
        self.tokens = (self.tokens + (now - self.refilled_at).seconds() * rate).min(capacity);
        self.refilled_at = now;
        let taken = (self.tokens as u64).min(wanted);
        self.tokens -= taken as f64;
        taken
    }
}
