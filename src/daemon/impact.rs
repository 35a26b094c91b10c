//! Stores the final counts of each incident that has resolved.
//!
//! An incident is kept for longer than the rows of its dead letters. With these counts, its page stays true after
//! retention has deleted the rows. Counting can take a while, so it is done here and not on the engine's thread.

use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::engine::EngineHandle;

/// The pause between two looks for a resolved incident. In a longer one, a full ledger could delete rows first.
const PAUSE: Duration = Duration::from_secs(5);

pub async fn keep_final_counts(engine: EngineHandle, stop: CancellationToken) {
    let work = async {
        loop {
            // A failed read is tried again. The page and the status report a ledger that cannot be read.
            if !engine.keep_next_impact().await.unwrap_or(false) {
                sleep(PAUSE).await;
            }
        }
    };
    stop.run_until_cancelled(work).await;
}
