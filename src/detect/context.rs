//! What every rule is given. It reads the config, the time and shared facts, and it writes to a `RuleOutput`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::active_alerts::ActiveAlerts;
use super::clock::SteadyClock;
use super::config::DetectConfig;
use super::deploys::DeployLog;
use super::observation::SourceObservation;
use super::scheduler::Scheduler;
use super::shares::Shares;
use super::throttles::AppliedThrottles;
use crate::model::{Name, Time};

/// The facts that the detector collects from events on behalf of all rules.
#[derive(Default, Serialize, Deserialize)]
pub struct SharedFacts {
    pub sources: BTreeMap<Name, SourceObservation>,
    pub deploys: DeployLog,
    pub throttles: AppliedThrottles,
    pub shares: Shares,
}

/// What a rule may read while it handles an event of one source, or reviews one of that source's alerts.
#[derive(Clone, Copy)]
pub struct RuleContext<'a> {
    pub config: &'a DetectConfig,
    pub clock: SteadyClock,
    pub observation: &'a SourceObservation,
    pub deploys: &'a DeployLog,
    pub throttles: &'a AppliedThrottles,
    pub shares: &'a Shares,
}

/// Where a rule raises and resolves its alerts, and asks for its next review.
#[derive(Default, Serialize, Deserialize)]
pub struct RuleOutput {
    pub alerts: ActiveAlerts,
    pub scheduler: Scheduler,
}

impl SharedFacts {
    /// The context for one source, or `None` if the source is not known.
    pub fn context<'a>(
        &'a self,
        config: &'a DetectConfig,
        clock: SteadyClock,
        source: &str,
    ) -> Option<RuleContext<'a>> {
        let Self { sources, deploys, throttles, shares } = self;
        Some(RuleContext { config, clock, observation: sources.get(source)?, deploys, throttles, shares })
    }
}

impl RuleContext<'_> {
    pub fn now(&self) -> Time {
        self.clock.now
    }
}
