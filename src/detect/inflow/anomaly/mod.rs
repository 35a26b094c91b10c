//! Stage 2 of the inflow pipeline: finds the anomalies of a series, and finds when they end.
//!
//! An *anomaly* is a period in which a series has far more dead letters than its baseline allows.
//!
//! - `window`, `gate` and `scan` find the intervals, ending with the latest dead letter, that are surprising.
//! - `ongoing` is the record of an anomaly, and `series` holds it together with the series' past.
//! - `traffic`, `bursts` and `search` decide whether a surprising window is an anomaly, and whether it is a usual one.
//! - `recovery` decides whether an anomaly has ended.
//! - `job_series` holds all series of one job type.

pub mod bursts;
mod gate;
pub mod job_series;
pub mod ongoing;
pub mod recovery;
mod scan;
mod search;
pub mod series;
mod traffic;
mod window;
