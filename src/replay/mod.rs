//! Staged replay: which dead letters a plan holds, who approved it, and how fast its run may go.
//!
//! This module reads no clock and calls no broker. `daemon::replayer` asks it for the next step and carries that out.

mod advice;
mod config;
mod items;
mod plan;
mod policy;
mod queues;
mod request;
mod run;
mod runs;
mod staging;
#[cfg(test)]
mod tests;
mod view;

pub use config::ReplayConfig;
pub use items::{PlannedItem, PlannedItems};
pub use plan::{Plan, Planner};
pub use policy::ReplayPolicy;
pub use queues::{LeftOutQueue, RunQueue};
pub use request::{Action, Request};
pub use run::{Command, PendingReplay, PlanOrder, Run, Step};
pub use runs::{ReplayError, Runs};
pub use staging::Stage;
pub use view::{PolicyOrigin, RunResult, RunState, RunView, StateChange};
