//! Part of stage 3 of the inflow pipeline: checks whether a deploy can be guilty of a failing dependency.
//!
//! `blame` suspects a deploy because of its timing. That is enough for an error in the code or the data. But a
//! database can stop at any time, and a wrong connection string gives the same errors. What tells the two apart is
//! where else the dependency fails, and whether the server says that it is restarting.

use serde::{Deserialize, Serialize};

use super::anomaly::ongoing::{Anomaly, CLOCK_TOLERANCE};
use super::blame::Blame;
use super::context::SeriesContext;
use crate::detect::deploys::affects;
use crate::model::{Root, Span};

/// How long to wait for failures in other queues before blaming a deploy that names no queues. The alert fires as a
/// spike meanwhile. A longer time blames fewer innocent deploys, but names a guilty one later.
const WAIT_FOR_OTHER_QUEUES: Span = Span::from_secs(15);

/// Why a suspected deploy is not blamed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Doubt {
    /// Other queues have not had time to show the same failures. This is the only doubt that passes.
    TooEarly,
    ServerRestart,
    FailsOutsideScope,
    FailsInSeveralQueues,
    FailedBeforeDeploy,
}

/// The reason not to blame a suspect for an anomaly with this root, if there is one.
pub fn find_doubt(suspect: &Blame, root: &Root, anomaly: &Anomaly, context: &SeriesContext<'_>) -> Option<Doubt> {
    if !root.is_dependency() {
        return None;
    }
    let announced = context.deploys(suspect.at, suspect.at).find(|known| known.deploy.version == suspect.version);
    let scope = announced.map(|known| &known.deploy).filter(|deploy| !deploy.queues.is_empty());
    for (place, failures) in context.dependency_failures.around(root, anomaly.onset) {
        if failures.is_server_restart {
            return Some(Doubt::ServerRestart);
        }
        if place.source == *context.source && place.queue == *context.queue {
            continue;
        }
        let Some(deploy) = scope else { return Some(Doubt::FailsInSeveralQueues) };
        if !affects(deploy, &place.queue, place.origin.as_deref()) {
            return Some(Doubt::FailsOutsideScope);
        }
        if failures.period.start < suspect.at.min(anomaly.onset) - CLOCK_TOLERANCE {
            return Some(Doubt::FailedBeforeDeploy);
        }
    }
    let is_too_early = scope.is_none() && context.now - anomaly.found_at < WAIT_FOR_OTHER_QUEUES;
    is_too_early.then_some(Doubt::TooEarly)
}
