//! The two units in which inflow is counted: single dead letters, and clumps.
//!
//! A *clump* is a dead letter together with all that follow it within ten seconds. One bad batch or one short
//! network fault is one clump, however many jobs it hits. So the number of dead letters shows a flood, and the
//! number of clumps shows a slow, steady rise. Every test is made in both units.

use crate::model::Span;

/// The length of a clump. A longer one ignores longer faults, but needs more time to see a steady rise.
/// The value is an estimate.
pub const CLUMP: Span = Span::from_secs(10);

/// One number for each unit, at the indexes `DEATHS` and `CLUMPS`.
pub type Counts = [f64; 2];
pub const DEATHS: usize = 0;
pub const CLUMPS: usize = 1;
pub const UNITS: [usize; 2] = [DEATHS, CLUMPS];

/// Calls `value` with each unit.
#[inline(always)]
pub fn per_unit(value: impl Fn(usize) -> f64) -> Counts {
    [value(DEATHS), value(CLUMPS)]
}

pub fn add(a: Counts, b: Counts) -> Counts {
    per_unit(|unit| a[unit] + b[unit])
}

/// The difference in each unit, or zero if it would be negative.
pub fn subtract(a: Counts, b: Counts) -> Counts {
    per_unit(|unit| (a[unit] - b[unit]).max(0.0))
}
