//! dlqd watches dead letter queues. ARCHITECTURE.md has the code map.

pub mod alerts;
pub mod causes;
pub mod cli;
pub mod config;
pub mod daemon;
pub mod demo;
pub mod detect;
pub mod engine;
pub mod http;
pub mod intake;
pub mod ledger;
pub mod measures;
pub mod metrics;
pub mod model;
pub mod net;
pub mod replay;
pub mod sources;
pub mod throttle;
pub mod web;
