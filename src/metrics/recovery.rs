//! The series on incidents, replay policies and halted replays.

use std::collections::BTreeMap;

use super::family::Families;
use crate::engine::Engine;
use crate::model::Severity;
use crate::recovery::{QueueRecoveryState, RecoveryResult};
use crate::replay::RunState;

/// The states of a queue's recovery that have a series, with their label values. The others need no attention.
const STATES: [(QueueRecoveryState, &str); 3] = [
    (QueueRecoveryState::Waiting, "waiting"),
    (QueueRecoveryState::Replaying, "replaying"),
    (QueueRecoveryState::GaveUp, "gave_up"),
];

pub fn add_incidents(out: &mut Families, engine: &Engine) {
    out.start_gauge("dlqd_incidents_open", "Incidents that are open now, silenced ones included.");
    let open: Vec<_> = engine.incidents().iter().filter(|incident| incident.is_open()).collect();
    for severity in Severity::ALL {
        for (is_acknowledged, label) in [(false, "false"), (true, "true")] {
            let count =
                open.iter().filter(|it| it.severity == severity && it.acknowledged.is_some() == is_acknowledged);
            out.add(&[("severity", severity.as_str())], &[("acknowledged", label)], count.count() as f64);
        }
    }
    out.start_counter("dlqd_incidents_total", "Incidents that have opened.");
    out.add(&[], &[], engine.incidents().opened_total() as f64);
}

pub fn add_policies(out: &mut Families, engine: &Engine) {
    let recoveries = engine.recoveries();
    let policies = || engine.config().replay.policies.keys();
    out.start_gauge("dlqd_recovery_queues", "Queues whose dead letters of an incident a replay policy has in hand.");
    for policy in policies() {
        for (state, label) in STATES {
            out.add(&[("policy", policy)], &[("state", label)], recoveries.count_queues(policy, state) as f64);
        }
    }
    out.start_counter("dlqd_recoveries_total", "Results that a replay policy has reported.");
    for policy in policies() {
        for (result, count) in RecoveryResult::ALL.into_iter().zip(recoveries.counts(policy).results) {
            out.add(&[("policy", policy)], &[("result", result.as_str())], count as f64);
        }
    }
    out.start_counter("dlqd_recovered_dead_letters_total", "Dead letters that succeeded when a policy replayed them.");
    for policy in policies() {
        out.add(&[("policy", policy)], &[], recoveries.counts(policy).succeeded as f64);
    }
}

pub fn add_halted_replays(out: &mut Families, engine: &Engine) {
    let mut counts: BTreeMap<_, f64> = engine.config().sources.keys().map(|source| (source, 0.0)).collect();
    for run in engine.replays().all().filter(|run| run.policy.is_none() && run.state == RunState::Halted) {
        *counts.entry(&run.source).or_default() += 1.0;
    }
    out.start_gauge("dlqd_replays_halted", "Replays that a person started, and that have halted.");
    for (source, count) in counts {
        out.add(&[("source", source)], &[], count);
    }
}
