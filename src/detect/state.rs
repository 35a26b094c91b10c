//! Everything that the detector remembers. A checkpoint stores these types field by field, so read
//! `checkpoint.rs` before you change them or any type inside them.

use serde::{Deserialize, Serialize};

use super::alert_key::AlertKey;
use super::clock::SteadyClock;
use super::context::{RuleOutput, SharedFacts};
use super::critical::CriticalRule;
use super::inflow::InflowRules;
use super::levels::LevelRules;
use super::replay_drop::ReplayDropRule;
use crate::model::Time;

#[derive(Default, Serialize, Deserialize)]
pub struct DetectorState {
    pub facts: SharedFacts,
    pub rules: RuleStates,
    pub clock: SteadyClock,
    pub output: RuleOutput,
}

/// The state of each rule. `source_down` needs none of its own.
#[derive(Default, Serialize, Deserialize)]
pub struct RuleStates {
    pub inflow: InflowRules,
    pub critical: CriticalRule,
    pub levels: LevelRules,
    pub replay_drop: ReplayDropRule,
}

impl RuleStates {
    /// Drops the state behind some alerts without reporting anything, so that only a new problem fires them again.
    pub fn discard_alerts(&mut self, should_discard: impl Fn(&AlertKey) -> bool, now: Time) {
        self.inflow.discard_alerts(&should_discard, now);
        self.critical.forget(&should_discard);
        self.replay_drop.forget(&should_discard);
    }
}
