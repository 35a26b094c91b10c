//! Stage 1 of the inflow pipeline: what is usual for a series of dead letters.
//!
//! `history` and `recent` record the series. `model` learns a baseline from the history, with help from
//! `training`. A `forecast` is the count to expect in some interval. `batches` recognises scheduled batch jobs.
//! `tail` measures the bursts that come at no fixed time.

pub mod batches;
pub mod forecast;
pub mod history;
pub mod model;
pub mod recent;
pub mod tail;
mod training;
