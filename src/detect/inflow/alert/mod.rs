//! Stage 4 of the inflow pipeline: turns the anomalies of each problem into one `spike` or `regression` alert.
//!
//! `grouping` decides which anomalies of a job type are one problem, and `scope` records that. `explanation` chooses
//! the cause and the deploy that an alert names, and `summary` writes its sentences. `lifecycle` decides when it fires
//! and resolves.

mod explanation;
pub mod grouping;
pub mod lifecycle;
mod scope;
mod summary;
