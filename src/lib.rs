//! dlqd watches dead letter queues. ARCHITECTURE.md has the code map.

pub mod causes;
pub mod cli;
pub mod config;
pub mod detect;
pub mod intake;
pub mod model;
pub mod sources;
