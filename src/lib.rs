//! dlqd watches dead letter queues. ARCHITECTURE.md has the code map.
//!
//! This library is the body of the `dlqd` binary, and not an API for other programs.

mod alerts;
mod causes;
mod cli;
mod config;
mod daemon;
mod demo;
mod detect;
mod digest;
mod engine;
mod http;
mod incidents;
mod intake;
mod ledger;
mod letters;
mod measures;
mod metrics;
mod model;
mod net;
mod recovery;
mod replay;
mod sources;
mod throttle;
mod web;

pub use cli::main;

/// The few items that the tests in `tests/it` use directly. Everything else is private, so unused code is reported.
#[doc(hidden)]
pub mod testing {
    pub use crate::causes::Classifier;
    pub use crate::cli::Cli;
    pub use crate::daemon::describe_routes;
    pub use crate::http::openapi;
    pub use crate::intake::{HashKey, Intake};
    pub use crate::model::{Name, Rule, Span, Time};
    pub use crate::net::client_for;
    pub use crate::sources::{
        Batch, Candidate, Delivery, Feed, Item, Known, Replayer, Selector, SourceConfig, SourceError, Store, Survey,
        open as open_source,
    };
}
