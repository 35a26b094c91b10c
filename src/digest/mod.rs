//! The daily digest: what is worth knowing about dead letters, but does not page anyone.
//!
//! The engine copies what it knows into a [`Draft`]. Another thread adds each cause's past from the ledger, and the
//! draft then gives a [`Digest`] for each receiver. [`DigestConfig`] says when. This module reads no clock.

mod config;
mod draft;
mod leaks;
mod report;
mod text;

pub use config::DigestConfig;
pub use draft::{Draft, period_start};
pub use report::{Digest, DigestBursts};
