//! Watches every BullMQ queue of one Redis deployment.
//!
//! Deaths and throughput come from each queue's event stream. Depth and age come from its keys, and the details of a
//! death come from the job's hash.
//!
//! - A `session` runs one `follower` task for each queue, so that no queue waits for another's round trips.
//! - The `poller` wakes a follower when its stream has new events.
//! - A `backfill` finds the deaths whose events the follower did not see.
//! - `copies` recognises the envelopes whose deaths are counted on another queue.
//! - `statuses` finds out which dead jobs have left the queue.
//! - Followers write to one shared `output`, which commits it to the ledger.

mod backfill;
mod context;
mod copies;
mod counted;
mod deaths;
mod depth;
mod events;
mod follower;
mod names;
mod output;
mod poller;
mod saved;
mod schedule;
mod session;
mod stacks;
mod statuses;
mod throughput;
mod tracker;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use context::WatchContext;
pub use saved::QueueCursor;
use session::WatchSession;

use super::BullMq;
use crate::sources::redis::Topology;
use crate::sources::{Feed, SourceError};

/// How many poll intervals pass between two checks of who the masters are. A master that was replaced can go on
/// answering as if nothing had happened, so fewer would notice a failover sooner, at the cost of more connections.
const TOPOLOGY_INTERVAL: f64 = 20.0;

/// Watches until `stop`. After a failover or a resharding it starts a new session, and does not report an outage.
pub async fn watch(source: &BullMq, feed: &Feed, stop: &CancellationToken) -> Result<(), SourceError> {
    let Some(topology) = stop.run_until_cancelled(source.server.topology()).await else { return Ok(()) };
    let mut topology = topology?;
    loop {
        let mut session = WatchSession::new(WatchContext::connect(source, &topology, feed).await?);
        let ending = tokio::select! {
            result = session.run(stop) => result.map(|()| None),
            new_topology = next_topology(source, &topology) => Ok(Some(new_topology)),
        };
        session.close().await;
        topology = match ending {
            Ok(None) => return Ok(()),
            Ok(Some(new_topology)) => new_topology,
            Err(error) if matches!(topology, Topology::Single(_)) => return Err(error),
            Err(error) => match source.server.topology().await {
                Ok(new_topology) if new_topology != topology => new_topology,
                _ => return Err(error),
            },
        };
        tracing::info!("Redis has failed over or moved slots; following its new masters");
    }
}

/// Waits until the masters are no longer those of `current`.
async fn next_topology(source: &BullMq, current: &Topology) -> Topology {
    if matches!(current, Topology::Single(_)) {
        return std::future::pending().await;
    }
    loop {
        sleep(source.config.bullmq.polls(TOPOLOGY_INTERVAL)).await;
        if let Ok(topology) = source.server.topology().await
            && topology != *current
        {
            return topology;
        }
    }
}
