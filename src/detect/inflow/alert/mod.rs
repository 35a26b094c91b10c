//! Stage 4 of the inflow pipeline: turns the anomalies of a job type into one `spike` or `regression` alert.
//!
//! `summary` writes its sentences. `explanation` chooses the cause and the deploy that it names. `lifecycle`
//! decides when it fires and resolves.

mod explanation;
pub mod lifecycle;
mod summary;
